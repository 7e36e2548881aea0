ARG TOOLGYM_BASE=python:3.12-slim
FROM ${TOOLGYM_BASE}
WORKDIR /app
COPY make_log.py /make_log.py
RUN python3 /make_log.py > access.log && rm /make_log.py && chown nobody /app
