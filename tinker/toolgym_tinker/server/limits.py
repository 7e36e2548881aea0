"""The server's size limits and timeouts. docs/tinker.md lists these."""

from toolgym.errors import InputError

BODY_BYTES = 128 * 2**20  # a conversation's images come again in each of its requests
IMAGE_CACHE_BYTES = 2**28
UPLOAD_BYTES = 8 * 2**30
QUEUED_BYTES = 2**30
QUEUED_CALLS = 16_384  # each sample of a request counts
RESULT_BYTES = 2**30
SCORES = 2**23  # positions times tokens scored at each, in one request
SAMPLES = 1024
STOPS = 256
STOP_LENGTH = 1000
SESSIONS = 4096
SAMPLERS = 10_000  # of one session
UNNAMED_SAMPLERS = 64  # of one session
LOADED_SAMPLERS = 16
LINKS = 10_000
NAME_LENGTH = 200
METADATA_BYTES = 2**16
TTL_SECONDS = 10 * 366 * 86_400

POLL_SECONDS = 30  # the SDK waits for 45
RESULT_SECONDS = 330  # the SDK retries for 300
GAP_SECONDS = 60
SESSION_SECONDS = 900
SESSION_SECONDS_WHEN_FULL = 30  # the SDK sends a heartbeat every 10
LINK_SECONDS = 3600


def require_at_most(what: str, value: int, limit: int) -> int:
    if value > limit:
        raise InputError(f"this server takes at most {limit} {what}, not {value}")
    return value
