"""A task's MCP servers, reached from inside its container. So they need no port or network of the host's."""

import asyncio
import contextlib
import functools
import tempfile
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, TypeVar
from urllib.parse import urlsplit

import pydantic
import tenacity

from toolgym import InfrastructureError
from toolgym.chat.messages import Part
from toolgym.concurrency import SERVICES, start_task, start_thread
from toolgym.tools.mcp import START_SECONDS, Client
from toolgym.tools.toolbox import ToolError
from toolgym_sandboxes.connection import Connection
from toolgym_sandboxes.container import PRINT_INPUT
from toolgym_sandboxes.interface import MIB
from toolgym_tasks.terminal.config import McpServer
from toolgym_tasks.terminal.launching import CHORE_SECONDS, Deployment

T = TypeVar("T")

_MAX_BYTES = 64 * MIB  # from one connection, since the agent may have replaced the server
_IDLE_SECONDS = 86_400
_LISTENING_SECONDS = 20
_SHOWN = 300
_SERVE = 'log=$1; shift; exec "$@" 2>"$log"'
_DIAL = (
    'exec 2>"$1"; exec bash -c \'exec 3<>"/dev/tcp/$1/$2" || exit; '
    'cat <&0 >&3 & cat <&3 & wait -n; kill $(jobs -p) 2>/dev/null; wait\' bash "$2" "$3"'
)


class TaskServer:
    """One server, for one episode."""

    def __init__(
        self, config: McpServer, headers: Mapping[str, str], deployment: Deployment, user: str | None
    ) -> None:
        self._config, self._headers, self._deployment = config, dict(headers), deployment
        self._user = user or deployment.main.container.image_user
        self._log = f"/dev/shm/.mcp-{uuid.uuid4().hex}"
        self._client = Client(config.name, self._over_http if config.url else self._over_stdio)

    def list_tools(self) -> list[dict[str, Any]]:
        retrying = tenacity.Retrying(  # a service with no health check may not be listening yet
            retry=tenacity.retry_if_exception_type(InfrastructureError),
            wait=tenacity.wait_fixed(0.5),
            stop=tenacity.stop_after_delay(_LISTENING_SECONDS if self._config.url else 0),
            reraise=True,
        )
        try:
            tools: list[dict[str, Any]] = retrying(
                lambda: self._wait(self._client.list_tools(), START_SECONDS)
            )
            return tools
        except (InfrastructureError, TimeoutError) as error:
            log = self._deployment.main.run(
                f"{{ {PRINT_INPUT}; }} <{self._log}", timeout=CHORE_SECONDS
            ).stdout
            cause = str(error) or f"the MCP server {self._config.name} did not list its tools"
            raise InfrastructureError(f"{cause}. {log.strip()[-_SHOWN:]}".strip()) from error

    def call(self, name: str, arguments: dict[str, Any], timeout: float) -> str | list[str | Part]:
        """Raise `InfrastructureError` if the server is lost."""
        try:
            return self._wait(self._client.call(name, arguments), timeout)
        except TimeoutError:
            raise ToolError(f"the call was stopped after {timeout:.3g} s") from None

    def close(self) -> None:
        self._client.close()

    @staticmethod
    def _wait(work: Awaitable[T], timeout: float) -> T:
        return start_task(asyncio.wait_for(work, timeout), SERVICES).result()

    @asynccontextmanager
    async def _process(self, script: str, arguments: Sequence[str]) -> AsyncIterator[Connection]:
        command = ["sh", "-c", script, "sh", self._log, *arguments]
        connection = await _on_thread(self._deployment.main.container.connect, command, self._user)
        try:
            yield connection
        finally:
            connection.close()

    @asynccontextmanager
    async def _over_stdio(self) -> AsyncIterator[Any]:
        import anyio
        from mcp.shared.message import SessionMessage
        from mcp.types import JSONRPCMessage

        parse = pydantic.TypeAdapter[Any](JSONRPCMessage).validate_json
        to_session, incoming = anyio.create_memory_object_stream[Any]()
        outgoing, from_session = anyio.create_memory_object_stream[Any]()

        async def read(connection: Connection) -> None:
            pending = bytearray()
            with to_session, contextlib.suppress(anyio.BrokenResourceError):
                async for chunk in _output(connection):
                    pending += chunk
                    *lines, pending = pending.split(b"\n") if b"\n" in chunk else [pending]
                    for line in lines:
                        with contextlib.suppress(pydantic.ValidationError):  # a server's stray print
                            await to_session.send(SessionMessage(parse(line)))

        async def write(connection: Connection) -> None:
            with from_session:
                async for item in from_session:
                    line = item.message.model_dump_json(by_alias=True, exclude_unset=True) + "\n"
                    await _send(connection, line.encode())

        command = [self._config.command or "", *self._config.args]
        async with self._process(_SERVE, command) as connection, anyio.create_task_group() as group:
            group.start_soon(read, connection)
            group.start_soon(write, connection)
            with incoming, outgoing:
                yield incoming, outgoing
            group.cancel_scope.cancel()

    @asynccontextmanager
    async def _over_http(self) -> AsyncIterator[Any]:
        """Every request goes to a private socket, whose connections are relayed to the server's address."""
        from mcp.client.sse import sse_client
        from mcp.client.streamable_http import streamable_http_client
        from mcp.shared import _httpx_utils

        httpx = vars(_httpx_utils).get("httpx2") or vars(_httpx_utils)["httpx"]  # the one that this SDK takes
        url = self._config.url or ""
        async with AsyncExitStack() as stack:
            path = stack.enter_context(tempfile.TemporaryDirectory(prefix="toolgym-mcp-")) + "/socket"
            stack.callback((await asyncio.start_unix_server(self._relay, path)).close)

            def client(headers: Any = None, timeout: Any = None, auth: Any = None) -> Any:
                transport = httpx.AsyncHTTPTransport(uds=path)
                return httpx.AsyncClient(transport=transport, headers=self._headers, timeout=None)

            if self._config.transport == "sse":
                streams: Any = sse_client(url, httpx_client_factory=client)
            else:
                streams = streamable_http_client(url, http_client=await stack.enter_async_context(client()))
            yield await stack.enter_async_context(streams)

    async def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async def upward(connection: Connection) -> None:
            with contextlib.closing(connection), contextlib.suppress(OSError):
                while data := await reader.read(2**16):
                    await _send(connection, data)

        url = urlsplit(self._config.url or "")
        address = [url.hostname or "", str(url.port or (443 if url.scheme == "https" else 80))]
        # The client sees a closed connection, and reports that.
        with contextlib.closing(writer), contextlib.suppress(OSError, InfrastructureError):
            async with self._process(_DIAL, address) as connection:
                sending = asyncio.create_task(upward(connection))
                async for chunk in _output(connection):
                    writer.write(chunk)
                sending.cancel()


async def _output(connection: Connection) -> AsyncIterator[bytes]:
    count = 0
    while count < _MAX_BYTES:
        try:
            await _on_thread(connection.receive, time.monotonic() + _IDLE_SECONDS, _MAX_BYTES)
        except (EOFError, OSError):
            return
        chunk, connection.received = bytes(connection.received), bytearray()
        count += len(chunk)
        yield chunk


async def _send(connection: Connection, data: bytes) -> None:
    """A failure shows as the end of the output."""
    with contextlib.suppress(OSError):
        await _on_thread(connection.send, data, time.monotonic() + _IDLE_SECONDS)


async def _on_thread(work: Callable[..., T], *arguments: Any) -> T:
    """Not the loop's own pool, which has fewer threads than there may be idle connections."""
    return await asyncio.wrap_future(start_thread(functools.partial(work, *arguments)))
