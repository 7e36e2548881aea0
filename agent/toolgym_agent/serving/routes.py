"""The routes of OpenAI's and Anthropic's APIs, for both the proxy and the Tinker server."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from toolgym_agent.serving.http import read_json
from toolgym_agent.serving.messages import MessagesRequest, messages_reply
from toolgym_agent.serving.responses import ResponsesRequest, responses_reply
from toolgym_agent.serving.wire import Answer, ChatRequest, chat_reply


def chat_router(
    answer: Callable[[Request, ChatRequest], Awaitable[Answer]],
    count: Callable[[Request, ChatRequest], Awaitable[int]],
    list_models: Callable[[Request], Mapping[str, int]],
) -> APIRouter:
    """Every API's request becomes a `ChatRequest`, for `answer` to sample or `count` to measure.

    `list_models` maps each model's name to the time it was created.
    """
    router = APIRouter()

    @router.post("/chat/completions")
    async def chat(request: Request) -> Response:
        body = await _decoded(await read_json(request, ChatRequest))
        return as_response(chat_reply(body, await answer(request, body)))

    @router.post("/responses")
    async def responses(request: Request) -> Response:
        body = await read_json(request, ResponsesRequest)
        return as_response(responses_reply(body, await answer(request, await _decoded(body.as_chat()))))

    @router.post("/responses/input_tokens")
    async def input_tokens(request: Request) -> Any:
        body = await _decoded((await read_json(request, ResponsesRequest)).as_chat())
        return {"object": "response.input_tokens", "input_tokens": await count(request, body)}

    # Anthropic's clients add /v1 themselves. With both paths, one base URL serves every client.
    @router.post("/messages")
    @router.post("/v1/messages")
    async def messages(request: Request) -> Response:
        body = await _decoded((await read_json(request, MessagesRequest)).as_chat())
        return as_response(messages_reply(body, await answer(request, body)))

    @router.post("/messages/count_tokens")
    @router.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Any:
        body = await _decoded((await read_json(request, MessagesRequest)).as_chat())
        return {"input_tokens": await count(request, body)}

    @router.get("/models")
    async def models(request: Request) -> Any:
        data = [
            {"id": name, "object": "model", "created": created, "owned_by": "local"}
            for name, created in list_models(request).items()
        ]
        return {"object": "list", "data": data}

    return router


async def _decoded(body: ChatRequest) -> ChatRequest:
    """Check its images on a thread, since a large one would hold up every other request."""
    if body.image_count:
        await asyncio.to_thread(body.conversation)
    return body


def as_response(reply: dict[str, Any] | str) -> Response:
    return Response(reply, media_type="text/event-stream") if isinstance(reply, str) else JSONResponse(reply)
