ARG TOOLGYM_BASE=python:3.12-slim
FROM ${TOOLGYM_BASE}
WORKDIR /app
COPY repository /app
