"""Reaching a server: its address, key and deadlines, and what each kind of failure is."""

import functools
import json
import os
import ssl
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any, TypeVar

import httpx
import pydantic
import tenacity

from toolgym.errors import InfrastructureError, InputError, describe
from toolgym_tasks.remote.wire import MAX_BYTES_WITH_IMAGES

T = TypeVar("T")

KEY_VARIABLE = "TOOLGYM_REMOTE_KEY"  # not TOOLGYM_API_KEY, which must never reach somebody else's server
CONNECT_SECONDS = 30.0
_BUSY = (429, 502, 503, 504)


class UnavailableError(InfrastructureError):
    """The server is down or full. An episode that has not begun may wait for it."""


class RefusedError(InfrastructureError):
    """The key or the server is the wrong one. Outside an episode, it is raised as an `InputError`."""


@dataclass(frozen=True)
class Reply:
    status: int
    text: str
    cookies: dict[str, str]


@dataclass(frozen=True)
class Server:
    """`timeout` is for one answer, and `wait` for a server that is down or full. Both are seconds."""

    url: str
    timeout: float
    wait: float

    def headers(self) -> dict[str, str]:
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise RefusedError(f"{KEY_VARIABLE} must be printable ASCII")
        return {"Authorization": f"Bearer {key}"} if key else {}

    def request(self, path: str, body: object = None, cookies: Mapping[str, str] | None = None) -> Reply:
        """POST if there is a body, and else GET."""
        headers = self.headers() | {"Content-Type": "application/json"}
        if cookies:
            headers["Cookie"] = "; ".join(f"{name}={value}" for name, value in cookies.items())
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        timeout = httpx.Timeout(self.timeout, connect=min(self.timeout, CONNECT_SECONDS))
        received = bytearray()
        try:
            with _client(os.getpid()).stream(
                method, self.url + path, content=content, headers=headers, timeout=timeout
            ) as response:
                self.check_status(response.status_code)
                for piece in response.iter_bytes():
                    received += piece
                    if len(received) > MAX_BYTES_WITH_IMAGES:
                        raise InfrastructureError(f"{self.url}{path} sent over {MAX_BYTES_WITH_IMAGES} bytes")
        except httpx.ReadTimeout:
            raise self.late() from None
        except httpx.HTTPError as error:
            raise self.unreachable(error) from error
        given = (
            header.partition(";")[0].partition("=") for header in response.headers.get_list("set-cookie")
        )
        cookies = {name.strip(): value for name, _, value in given}
        return Reply(response.status_code, received.decode(errors="replace"), cookies)

    def fetch(self, shape: type[T], path: str, body: object = None) -> T:
        if (reply := self.request(path, body)).status != 200:
            raise InfrastructureError(f"{self.url}{path} answered {reply.status}: {reply.text:.300}")
        return self.read(shape, reply.text)

    def read(self, shape: type[T], sent: object) -> T:
        """Check what the server sent, as JSON text or decoded."""
        adapter = _adapter(shape)  # type: ignore[arg-type]
        try:
            value: T = adapter.validate_python(json.loads(sent) if isinstance(sent, str | bytes) else sent)
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(map(str, fault["loc"])) or "its answer"
            raise InfrastructureError(f"{self.url} broke its protocol: {place}: {fault['msg']}") from None
        except (ValueError, RecursionError):
            raise InfrastructureError(f"{self.url} did not answer in JSON: {sent!r:.80}") from None
        return value

    def check_status(self, status: int) -> None:
        if status in (401, 403):
            raise RefusedError(f"{self.url} refused the key (HTTP {status}); set {KEY_VARIABLE} to its key")
        if status in _BUSY:
            raise UnavailableError(f"{self.url} is busy or down (HTTP {status})")

    def when_available(self, work: Callable[[], T]) -> T:
        """Only for work that can be repeated, such as starting an episode."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(UnavailableError),
            wait=tenacity.wait_random_exponential(0.05, max=2),
            stop=tenacity.stop_after_delay(self.wait),
            reraise=True,
        )
        return retrying(work)

    def unreachable(self, error: Exception) -> UnavailableError:
        return UnavailableError(f"no connection to {self.url}: {describe(error)}")

    def late(self) -> InfrastructureError:
        return InfrastructureError(f"{self.url} did not answer within {self.timeout:g} s; raise timeout=")


def base_url(url: str) -> str:
    """Return an `http` or `https` URL with no slash at its end."""
    try:
        parts = httpx.URL(url)
    except httpx.InvalidURL as error:
        raise InputError(f"url is not valid: {error}") from None
    if parts.userinfo:
        raise InputError(f"url must hold no password, since it is saved with a run; set {KEY_VARIABLE}")
    scheme = {"ws": "http", "wss": "https"}.get(parts.scheme, parts.scheme)
    is_address = scheme in ("http", "https") and parts.host and (parts.port or 0) < 2**16
    if not is_address or parts.query or parts.fragment:
        raise InputError(f"url must look like http://127.0.0.1:8000, not {url!r}")
    return str(parts.copy_with(scheme=scheme)).rstrip("/")


@functools.cache
def tls() -> ssl.SSLContext:
    return httpx.create_ssl_context()


@functools.cache
def _adapter(shape: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(shape)


@functools.cache
def _client(process: int) -> httpx.Client:
    """All episodes share it, so it keeps no cookie. It drops an idle connection before uvicorn would."""
    return httpx.Client(
        verify=tls(),
        trust_env=False,
        cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=32, keepalive_expiry=2),
    )
