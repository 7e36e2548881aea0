"""OpenEnv's WebSocket, on which each frame gets one answer."""

import json
import socket
from contextlib import ExitStack, suppress
from typing import Any, Literal

from pydantic import BaseModel
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection, connect

from toolgym.errors import InfrastructureError
from toolgym_tasks.remote.server import CONNECT_SECONDS, RefusedError, Server, UnavailableError, tls
from toolgym_tasks.remote.wire import MAX_BYTES_WITH_IMAGES, MAX_MESSAGE_BYTES


class Frame(BaseModel):
    type: Literal["observation", "error"]
    data: dict[str, Any]


class Result(BaseModel):
    observation: dict[str, Any]
    reward: float | None = None
    done: bool = False


class FrameError(InfrastructureError):
    """The server answered with an error. `data` has its `code`, `message` and whatever else it sent."""

    def __init__(self, message: str, data: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.data = data or {}


class Session:
    """Only `reset` connects, so a step can never reach another session than the one that was reset."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._connection: ClientConnection | None = None
        self._closing = ExitStack()

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, (self._server,)

    def reset(self, arguments: dict[str, Any]) -> Result:
        if self._connection:
            with suppress(UnavailableError):  # the server may have closed it while it was idle
                return self._ask("reset", arguments)

        def attempt() -> Result:
            self._connect()
            return self._ask("reset", arguments)

        return self._server.when_available(attempt)

    def step(self, action: dict[str, Any]) -> Result:
        return self._ask("step", action)

    def close(self) -> None:
        self._connection = None
        self._closing.close()

    def interrupt(self) -> None:
        """Wake the thread that waits for an answer, without waiting for the server."""
        if connection := self._connection:
            with suppress(OSError):
                connection.socket.shutdown(socket.SHUT_RDWR)

    def _connect(self) -> None:
        server = self._server
        try:
            opening = connect(
                f"ws{server.url.removeprefix('http')}/ws",
                ssl=tls() if server.url.startswith("https") else None,
                additional_headers=server.headers(),
                proxy=None,
                compression=None,
                ping_interval=None,  # it would take one more thread, and the server's pings are answered
                open_timeout=min(server.timeout, CONNECT_SECONDS),
                close_timeout=1,
                max_size=MAX_BYTES_WITH_IMAGES,
            )
            self._connection = self._closing.enter_context(opening)
        except InvalidStatus as error:
            server.check_status(status := error.response.status_code)
            raise RefusedError(f"{server.url}/ws is no OpenEnv WebSocket (HTTP {status})") from None
        except (OSError, WebSocketException) as error:
            raise server.unreachable(error) from error

    def _ask(self, kind: str, data: dict[str, Any]) -> Result:
        server = self._server
        frame = server.read(Frame, self._exchange(json.dumps({"type": kind, "data": data})))
        if frame.type == "observation":
            return server.read(Result, frame.data)
        code, message = frame.data.get("code"), frame.data.get("message")
        if code == "CAPACITY_REACHED":
            self.close()
            raise UnavailableError(
                f"{server.url} is full, so raise its --max-sessions or max_concurrent_envs: {message}"
            )
        raise FrameError(f"{server.url} answered {code}: {message}", frame.data)

    def _exchange(self, text: str) -> str | bytes:
        server, connection = self._server, self._connection
        if connection is None:
            raise InfrastructureError(f"the session with {server.url} is closed")
        if len(text) > MAX_MESSAGE_BYTES:
            raise InfrastructureError(
                f"a message may have {MAX_MESSAGE_BYTES} bytes, and this has {len(text)}"
            )
        try:
            with suppress(ConnectionClosed):  # the server may have said why before it closed
                connection.send(text)
            return connection.recv(server.timeout)
        except TimeoutError:
            self.close()
            raise server.late() from None
        except ConnectionClosed as error:
            self.close()
            raise server.unreachable(error) from error
        except BaseException:  # after Ctrl-C too, a late answer must not be taken for the next one
            self.close()
            raise
