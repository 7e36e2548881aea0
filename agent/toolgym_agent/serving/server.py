"""The proxy's HTTP server. It routes requests to episodes, which clients may also open and finish."""

import asyncio
import secrets
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

import pydantic
from fastapi import Depends, Request
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from toolgym.errors import InputError
from toolgym_agent.serving import http
from toolgym_agent.serving.http import BusyError, NotFoundError, read_json
from toolgym_agent.serving.recording import Recording
from toolgym_agent.serving.routes import chat_router
from toolgym_agent.serving.wire import Answer, ChatRequest
from toolgym_agent.trajectory import Trajectory

BODY_BYTES = 64 * 2**20  # two images of the largest size, in base64
MODEL_NAME = "policy"

MAX_OPEN = 16_384


class Handler(NamedTuple):
    """`count` gives a prompt's tokens. It is called on a thread of its own."""

    answer: Callable[[ChatRequest], Awaitable[Answer]]
    count: Callable[[ChatRequest], int]


class ChatServer:
    """Runs on its own thread and event loop, so it still answers an agent that blocks the caller's loop."""

    def __init__(self, host: str, port: int, key: str | None) -> None:
        self._listener, self.url = http.listen(host, port, key)
        self._key = key
        self._handlers: dict[str, Handler] = {}
        self.default_handler: Handler | None = None
        self.app = http.new_app(body_bytes=BODY_BYTES, openai_prefix="", dependencies=[Depends(self._admit)])
        self.app.add_exception_handler(HTTPException, http.error_reply)
        routes = chat_router(self._answer, self._count, lambda _: {MODEL_NAME: 0})
        for prefix in ("/v1", "/episodes/{episode}/v1"):
            self.app.include_router(routes, prefix=prefix)
        self._server = http.quiet_server(self.app)
        self._thread = threading.Thread(target=self._serve, name="toolgym-proxy", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join()
        self._listener.close()

    @contextmanager
    def episode(self, handler: Handler) -> Iterator[str]:
        """Serve `handler` at an unguessable base URL, and yield that URL."""
        self._handlers[name := secrets.token_urlsafe(16)] = handler
        try:
            yield f"{self.url}/episodes/{name}/v1"
        finally:
            del self._handlers[name]

    def _serve(self) -> None:
        asyncio.run(self._server.serve([self._listener]))

    async def _admit(self, request: Request) -> None:
        if self._key:
            http.require_key(http.given_key(request), self._key, "give the server's TOOLGYM_API_KEY")
        elif not http.is_loopback(request.url.hostname or "") or "origin" in request.headers:  # a browser
            raise HTTPException(403, "with no TOOLGYM_API_KEY, only programs on localhost are answered")

    def _handler_of(self, request: Request) -> Handler:
        name = request.path_params.get("episode")
        if not (handler := self._handlers.get(name) if name else self.default_handler):
            raise http.NotFoundError("there is no such episode, or it is over")
        return handler

    async def _count(self, request: Request, body: ChatRequest) -> int:
        return await asyncio.to_thread(self._handler_of(request).count, body)

    async def _answer(self, request: Request, body: ChatRequest) -> Answer:
        handler = self._handler_of(request)
        if (body.n or 1) > 1:
            raise InputError("n must be 1: ask again for another reply")
        answering = asyncio.ensure_future(handler.answer(body))
        hanging_up = asyncio.ensure_future(request.receive())
        try:  # stop if the client hangs up, or a reply that it never saw would be trained on
            await asyncio.wait([answering, hanging_up], return_when=asyncio.FIRST_COMPLETED)
            if not answering.done():
                raise ClientDisconnect
            return answering.result()
        finally:
            answering.cancel()
            hanging_up.cancel()


class _Finishing(pydantic.BaseModel):
    reward: pydantic.FiniteFloat | None


class RemoteEpisodes:
    def __init__(
        self,
        server: ChatServer,
        open_episode: Callable[[], AbstractContextManager[Recording]],
        on_finish: Callable[[Trajectory], None],
    ) -> None:
        self._open_episode = open_episode
        self._on_finish = on_finish
        self._open: dict[str, tuple[Recording, ExitStack]] = {}
        server.app.add_api_route("/v1/episodes", self._begin, methods=["POST"])
        server.app.add_api_route("/episodes/{episode}/v1/finish", self._finish, methods=["POST"])

    def close(self) -> None:
        for name in list(self._open):
            self._end(name, None)

    async def _begin(self, request: Request) -> dict[str, Any]:
        if len(self._open) >= MAX_OPEN:
            raise BusyError(f"{MAX_OPEN} episodes are open already; finish some")
        recording = (stack := ExitStack()).enter_context(self._open_episode())
        name = recording.base_url.split("/")[-2]
        self._open[name] = recording, stack
        own_url = request.base_url  # with the host name that the client used
        return {"base_url": f"{own_url}episodes/{name}/v1"}

    async def _finish(self, episode: str, request: Request) -> dict[str, Any]:
        body = await read_json(request, _Finishing)
        if episode not in self._open:
            raise NotFoundError("there is no such episode, or it is over")
        finished = self._end(episode, body.reward)
        return {"reward": finished.reward, "turns": len(finished.rewards), "branches": len(finished.branches)}

    def _end(self, name: str, reward: float | None) -> Trajectory:
        recording, stack = self._open[name]
        if (episode := recording.finish(reward)).rewards:
            self._on_finish(episode)
        del self._open[name]
        stack.close()
        return episode
