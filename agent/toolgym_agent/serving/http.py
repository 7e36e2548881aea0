"""What the proxy and the Tinker server share: listening, keys, body limits and error replies."""

import ipaddress
import secrets
import socket
from collections.abc import AsyncIterator
from typing import Any, TypeVar

import pydantic
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, HTTPConnection

from toolgym.errors import InputError, ToolgymError, describe
from toolgym_agent.serving.wire import CodedError

MIN_KEY_LENGTH = 16
T = TypeVar("T", bound=pydantic.BaseModel)


class NotFoundError(InputError):
    pass


class TooLargeError(InputError):
    pass


class BusyError(InputError):
    """The client should wait and try again."""


_STATUSES: dict[type[Exception], int] = {NotFoundError: 404, TooLargeError: 413, BusyError: 429}
_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}


def new_app(*, body_bytes: int, openai_prefix: str, **settings: Any) -> FastAPI:
    """Return an app with no routes. Errors under `openai_prefix` suit OpenAI's and Anthropic's clients."""
    handlers: dict[Any, Any] = {ToolgymError: error_reply, ClientDisconnect: error_reply}
    app = FastAPI(openapi_url=None, exception_handlers=handlers, **settings)
    app.state.body_bytes, app.state.openai_prefix = body_bytes, openai_prefix
    return app


async def error_reply(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    else:
        status = _STATUSES.get(type(error), 400 if isinstance(error, InputError) else 500)
        message = describe(error, 1000)
    if not request.url.path.startswith(request.app.state.openai_prefix):
        return JSONResponse({"detail": message}, status)
    kind = _KINDS.get(status, "invalid_request_error" if status < 500 else "api_error")
    fields = error.fields if isinstance(error, CodedError) else {"code": None}
    return JSONResponse({"type": "error", "error": {"message": message, "type": kind, **fields}}, status)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def listen(host: str, port: int, key: str | None) -> tuple[socket.socket, str]:
    """Return a listening socket and its URL. Any host but loopback needs a key."""
    if key and len(key) < MIN_KEY_LENGTH:
        raise InputError(f"TOOLGYM_API_KEY must have {MIN_KEY_LENGTH} characters or more")
    if not key and not is_loopback(host):
        raise InputError(f"others could reach {host}, so set TOOLGYM_API_KEY to a key for clients to give")
    is_v6 = ":" in host
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if is_v6 else socket.AF_INET, backlog=4096
        )
    except OSError as error:
        raise InputError(f"cannot listen on {host}:{port}: {describe(error)}") from error
    return listener, f"http://{f'[{host}]' if is_v6 else host}:{listener.getsockname()[1]}"


def quiet_server(app: Any) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        access_log=False,  # the URLs of episodes and downloads are secrets
        log_level="error",
        lifespan="off",
        backlog=4096,
        timeout_keep_alive=120,
        timeout_graceful_shutdown=1,
    )
    return uvicorn.Server(config)


def bearer_key(request: HTTPConnection) -> str:
    return request.headers.get("authorization", "").removeprefix("Bearer ")


def given_key(request: Request) -> str:
    return request.headers.get("x-api-key") or bearer_key(request)


def require_key(given: str, key: str, advice: str) -> None:
    if not secrets.compare_digest(given.encode(), key.encode()):
        raise HTTPException(401, f"the key is wrong: {advice}")


async def stream_body(request: Request, limit: int) -> AsyncIterator[bytes]:
    size = int(request.headers.get("content-length", 0))
    pieces, received = request.stream(), 0
    while max(size, received) <= limit:
        if (piece := await anext(pieces, None)) is None:
            return
        received += len(piece)
        yield piece
    raise TooLargeError(f"this request's body may have at most {limit} bytes")


async def read_body(request: Request) -> bytes:
    """Read a body within the app's limit, and keep its length in `request.state.size`."""
    body = b"".join([piece async for piece in stream_body(request, request.app.state.body_bytes)])
    request.state.size = len(body)
    return body


async def read_json(request: Request, shape: type[T]) -> T:
    return parse_json(await read_body(request), shape)


def parse_json(body: bytes, shape: type[T]) -> T:
    """Validate a body. Unknown fields are ignored, since a newer client may send them."""
    try:
        return shape.model_validate_json(body, extra="ignore")
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{'.'.join(map(str, fault['loc'])) or 'the body'}: {fault['msg']}") from None
