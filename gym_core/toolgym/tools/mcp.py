"""An MCP server's tools, through the official SDK."""

import asyncio
import atexit
import functools
import json
import os
import shlex
import threading
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from concurrent import futures
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, closing, nullcontext
from typing import Any

from toolgym.chat.images import FORMATS
from toolgym.chat.messages import Part
from toolgym.concurrency import SERVICES, on_service_loop, start_task
from toolgym.errors import InfrastructureError, InputError, describe, require_choice, require_extra
from toolgym.tools.toolbox import DeclaredTool, ToolError

START_SECONDS = 120.0
_IMAGE_TYPES = frozenset(f"image/{name.lower()}" for name in (*FORMATS, "jpg"))
_CONNECTION_CLOSED = -32000  # JSON-RPC's code, as the SDK reports a lost server

_servers: dict[tuple[int, str], "_Server"] = {}  # by process id too, since a forked child has no connection
_finding = threading.Lock()


def mcp_tools(
    server: str | Sequence[str],
    *,
    only: Collection[str] | None = None,
    env: Mapping[str, str] | None = None,
    headers: Mapping[str, str] | None = None,
    per_episode: bool = False,
    images: bool = True,
) -> list[DeclaredTool]:
    """Connect to an MCP server, and return its tools for a task's `tools=`.

    A call that the server rejects is the model's mistake. A lost server fails the episode, and the next call
    connects again.

    Args:
        server: The URL of a streamable HTTP server, or the command that starts one on stdio.
        only: The tools to keep.
        env: More environment variables for the command.
        headers: For each HTTP request, such as `Authorization`.
        per_episode: Start the command, or a session at the URL, for each episode, and end it afterwards.
            Otherwise all episodes of a process share one connection, and any state that the server keeps.
        images: Show the model the images in results. For a text-only model, False puts a note in their place.
    """
    require_extra("mcp", "mcp_tools", ["mcp"])
    words = shlex.split(server) if isinstance(server, str) else [*map(str, server)]
    if not words:
        raise InputError("mcp_tools needs a server's URL or command")
    settings = json.dumps([words, dict(env or {}), dict(headers or {}), bool(images)])
    with closing(_Server(settings)) if per_episode else nullcontext(_find_server(settings)) as found:
        listed = {tool["name"]: tool for tool in start_task(found.list_tools(), SERVICES).result()}
    start = functools.partial(_Server, settings) if per_episode else None
    names = listed if only is None else [only] if isinstance(only, str) else only
    tools = (listed[require_choice("tool", name, listed)] for name in names)
    return [
        DeclaredTool(
            tool["name"],
            tool.get("description") or "",
            tool["inputSchema"],
            None if per_episode else functools.partial(found.call, tool["name"]),
            start,
        )
        for tool in tools
    ]


def _find_server(settings: str) -> "_Server":
    with _finding:
        return _servers.setdefault((os.getpid(), settings), _Server(settings))


class Client:
    """A connection on the background loop. One task holds it, as the SDK must open and close in one task.

    `transport` opens the SDK's pair of streams. It is called again after the server was lost.
    """

    _images = True

    def __init__(self, name: str, transport: Callable[[], AbstractAsyncContextManager[Any]]) -> None:
        self._name = f"the MCP server {name}"
        self._transport = transport
        self._holder: asyncio.Task[None] | None = None
        self._is_closed = False
        self._session: asyncio.Future[Any]

    def close(self) -> None:
        self._is_closed = True
        if self._holder:
            _close(self._holder)

    async def list_tools(self) -> list[dict[str, Any]]:
        from mcp.types import PaginatedRequestParams

        tools, cursor = [], None
        while True:
            page = await self._ask("list_tools", params=PaginatedRequestParams(cursor=cursor))
            tools += page["tools"]
            if not (cursor := page.get("nextCursor")):
                return tools

    async def call(self, name: str, arguments: dict[str, Any]) -> str | list[str | Part]:
        result = await on_service_loop(self._ask("call_tool", name=name, arguments=arguments))
        text = "\n".join(map(_text_of, result["content"]))
        if result["isError"]:
            raise ToolError(text)
        if self._images and any(map(image_in_block, result["content"])):
            return pieces_of_blocks(result["content"])
        return text or json.dumps(result.get("structuredContent") or "", ensure_ascii=False).strip('"')

    async def _ask(self, method: str, **arguments: Any) -> dict[str, Any]:
        if self._is_closed:  # a call that outlived its episode must not start a server that nothing ends
            raise InfrastructureError(f"{self._name} has ended with its episode")
        if self._holder is None or self._holder.done() or self._holder.cancelling():
            self._session = asyncio.get_running_loop().create_future()
            self._holder = asyncio.create_task(self._hold(self._session))
        holder, session = self._holder, await asyncio.shield(self._session)
        try:
            answer = await getattr(session, method)(**arguments)
        except Exception as error:
            code = getattr(getattr(error, "error", None), "code", _CONNECTION_CLOSED)
            if code != _CONNECTION_CLOSED and method == "call_tool" and await _answers(session):
                raise ToolError(str(error)) from error
            holder.cancel()
            raise InfrastructureError(f"{self._name} failed: {describe(error)}") from error
        return dict(answer.model_dump(by_alias=True, mode="json"))

    async def _hold(self, session: asyncio.Future[Any]) -> None:
        atexit.register(at_exit := functools.partial(_close, asyncio.current_task()))
        try:
            async with self._connected() as connected:
                session.set_result(connected)
                await asyncio.Event().wait()
        except Exception as error:  # noqa: BLE001  whoever waits for the session raises it
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            if not session.done():
                session.set_exception(InfrastructureError(f"cannot reach {self._name}: {describe(error)}"))
        finally:
            atexit.unregister(at_exit)

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[Any]:
        from mcp import ClientSession

        async with self._transport() as streams, ClientSession(*streams[:2]) as session:
            await asyncio.wait_for(session.initialize(), START_SECONDS)
            yield session


class _Server(Client):
    """A command on this machine, or a URL."""

    def __init__(self, settings: str) -> None:
        self._settings = settings
        self._words, self._env, self._headers, self._images = json.loads(settings)
        super().__init__(self._words[0].partition("?")[0].rpartition("@")[2], self._streams)

    def __reduce__(self) -> tuple[Any, ...]:
        return _find_server, (self._settings,)

    @asynccontextmanager
    async def _streams(self) -> AsyncIterator[Any]:
        from mcp import StdioServerParameters, stdio_client
        from mcp.client.streamable_http import create_mcp_http_client, streamable_http_client  # type: ignore[attr-defined]

        first, *rest = self._words
        async with AsyncExitStack() as stack:
            if first.startswith(("http://", "https://")):
                http = await stack.enter_async_context(create_mcp_http_client(self._headers))
                transport: Any = streamable_http_client(first, http_client=http)
            else:
                transport = stdio_client(StdioServerParameters(command=first, args=rest, env=self._env))
            yield await stack.enter_async_context(transport)


async def _answers(session: Any) -> bool:
    """Ping the server, since the SDK raises the same error for an HTTP failure and a rejected call."""
    outcome, *_ = await asyncio.gather(session.send_ping(), return_exceptions=True)
    return not isinstance(outcome, BaseException)


def _close(holder: Any) -> None:
    async def cancel() -> None:
        holder.cancel()
        await asyncio.wait([holder])

    futures.wait([start_task(cancel(), SERVICES)], 10)


def pieces_of_blocks(blocks: Sequence[dict[str, Any]]) -> list[str | Part]:
    return [image_in_block(block) or _text_of(block) for block in blocks]


def image_in_block(block: object) -> Part | None:
    """Return an image block, or an embedded image resource, as a part that is not checked yet."""
    if not isinstance(block, dict) or block.get("type") not in ("image", "resource"):
        return None
    holder = block.get("resource") or block
    if not isinstance(holder, dict) or not isinstance(data := holder.get("blob") or holder.get("data"), str):
        return None
    media_type = str(holder.get("mimeType") or holder.get("mime_type")).lower()
    if media_type not in _IMAGE_TYPES:
        return None
    return {"type": "image_url", "image_url": {"url": f"data:{media_type};base64,{data}"}}


def _text_of(block: dict[str, Any]) -> str:
    text = block.get("text", (block.get("resource") or {}).get("text"))
    return str(text if text is not None else block.get("uri") or f"[{block['type']} content is not shown]")
