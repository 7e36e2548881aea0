"""The host's routes, and who may use them."""

import asyncio
import dataclasses
from contextlib import suppress
from typing import Annotated, Any
from urllib.parse import urlsplit

import uvicorn
from fastapi import Depends, FastAPI, Query, Request, WebSocket, WebSocketDisconnect
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection

from toolgym_agent.serving.http import (
    BusyError,
    bearer_key,
    is_loopback,
    new_app,
    quiet_server,
    read_json,
    require_key,
)
from toolgym_cli.hosting.session import ACTION_SCHEMA, STATE_SCHEMA, Session, error_frame
from toolgym_cli.hosting.task import FullError, HostedTask
from toolgym_tasks.remote.wire import (
    MAX_BYTES_WITH_IMAGES,
    MAX_MESSAGE_BYTES,
    Group,
    Observation,
    Page,
    Reset,
    Split,
)

MAX_CONNECTIONS = 10_000
_PONG_SECONDS = 120.0  # a trainer's process may be busy for a long while


def host_server(task: HostedTask, key: str | None, idle_timeout: float) -> uvicorn.Server:
    app = new_app(body_bytes=MAX_BYTES_WITH_IMAGES, openai_prefix="/v1/")
    _add_routes(app, task, key)
    connections: set[Session] = set()

    async def episodes(socket: WebSocket) -> None:
        try:
            _admit(socket, key)
        except HTTPException:
            await socket.close()  # before the handshake, this is a 403
            return
        connections.add(session := Session(task))
        try:
            with suppress(WebSocketDisconnect):
                is_over_the_limit = len(connections) > MAX_CONNECTIONS
                await socket.accept()
                if is_over_the_limit:
                    await socket.send_text(error_frame(FullError(f"it has {MAX_CONNECTIONS} connections")))
                    await socket.close()
                else:
                    await _converse(socket, session, idle_timeout)
        finally:
            connections.remove(session)
            await session.release()

    app.router.add_websocket_route("/ws", episodes)
    server = quiet_server(app)
    config = server.config
    config.ws, config.ws_max_size, config.ws_ping_timeout = (
        "websockets-sansio",
        MAX_MESSAGE_BYTES,
        _PONG_SECONDS,
    )
    config.ws_per_message_deflate = False
    return server


async def _converse(socket: WebSocket, session: Session, idle_timeout: float) -> None:
    answer = None
    while True:
        try:
            async with asyncio.timeout(idle_timeout):  # a client that does not read is idle too
                if answer:
                    await socket.send_text(answer)
                event = await socket.receive()
        except TimeoutError:
            await session.release()
            await socket.close(1008, f"the session was idle for {idle_timeout:g} s (--idle-timeout)")
            return
        if event["type"] == "websocket.disconnect":
            return
        if not (answer := await session.answer(event.get("text") or event.get("bytes") or "")):
            await session.release()
            await socket.close()
            return


def _admit(connection: HTTPConnection, key: str | None) -> None:
    """With no key, a web page on another site must not reach loopback through its visitor's browser."""
    if key:
        require_key(bearer_key(connection), key, "send the host's TOOLGYM_API_KEY as a bearer token")
    elif origin := connection.headers.get("origin"):
        with suppress(ValueError):
            if is_loopback(urlsplit(origin).hostname or ""):
                return
        raise HTTPException(403, "a page on another site needs a key")


def _add_routes(app: FastAPI, task: HostedTask, key: str | None) -> None:
    async def admit(request: Request) -> None:
        _admit(request, key)

    guarded = [Depends(admit)]

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "healthy"}

    @app.get("/metadata", dependencies=guarded)
    async def metadata() -> dict[str, Any]:
        about = {"name": task.id, "description": f"The toolgym task {task.id}"}
        return about | {"toolgym": task.description, "sessions": task.sessions}

    @app.get("/schema", dependencies=guarded)
    async def schema() -> dict[str, Any]:
        seen = Observation.model_json_schema()
        return {
            "action": ACTION_SCHEMA,
            "observation": seen,
            "reset_observation": seen,
            "state": STATE_SCHEMA,
            "reset": Reset.model_json_schema(),
        }

    @app.get("/rows", dependencies=guarded)
    async def rows(split: Split, start: Annotated[int, Query(ge=0)] = 0) -> Page:
        return task.page(split, start)

    @app.post("/score_group", dependencies=guarded)
    async def score_group(request: Request, fingerprint: str | None = None) -> list[dict[str, Any]]:
        task.require_same(fingerprint)
        try:
            verdicts = await task.score_group(await read_json(request, Group))
        except FullError as error:
            raise BusyError(str(error)) from None
        return [dataclasses.asdict(verdict) for verdict in verdicts]

    @app.post("/reset")
    @app.post("/step")
    async def stateless() -> None:
        raise HTTPException(501, "an episode has state, so play it over the WebSocket at /ws")
