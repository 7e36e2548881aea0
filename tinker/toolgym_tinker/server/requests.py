"""What every request passes through: its key, its size, and its shape."""

import ipaddress
import secrets
from collections.abc import AsyncIterator
from typing import TypeVar

import pydantic
from fastapi import HTTPException, Request

from toolgym.errors import InputError
from toolgym_tinker.server import limits
from toolgym_tinker.server.service import TheService

KEY_PREFIX = "tml-"
T = TypeVar("T", bound=pydantic.BaseModel)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


async def require_key(request: Request, service: TheService) -> None:
    headers = request.headers
    key = headers.get("x-api-key") or headers.get("authorization", "").removeprefix("Bearer ")
    if service.key:
        if not secrets.compare_digest(key.encode(), service.key.encode()):
            raise HTTPException(401, "the key is wrong: set TINKER_API_KEY to the server's TOOLGYM_API_KEY")
    elif not key.startswith(KEY_PREFIX):
        raise HTTPException(401, f"give any key that begins with {KEY_PREFIX}")
    elif not is_loopback(request.url.hostname or ""):  # a web page can point a name of its own at loopback
        raise HTTPException(403, "with no TOOLGYM_API_KEY, this server answers only as localhost")


async def stream(request: Request, limit: int) -> AsyncIterator[bytes]:
    size = int(request.headers.get("content-length", 0))
    pieces, received = request.stream(), 0
    while max(size, received) <= limit:
        if (piece := await anext(pieces, None)) is None:
            return
        received += len(piece)
        yield piece
    raise limits.TooLargeError(f"this request's body may have at most {limit} bytes")


async def read_bytes(request: Request) -> bytes:
    request.state.size = len(body := b"".join([piece async for piece in stream(request, limits.BODY_BYTES)]))
    return body


async def read_json(request: Request, shape: type[T]) -> T:
    return parse_json(await read_bytes(request), shape)


def parse_json(body: bytes, shape: type[T]) -> T:
    """A newer SDK may send fields that the installed one lacks."""
    try:
        return shape.model_validate_json(body, extra="ignore")
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{'.'.join(map(str, fault['loc'])) or 'the body'}: {fault['msg']}") from None
