"""OpenAI's routes. The model's name is a checkpoint's path, or the base's name."""

import dataclasses
import json
import time
import uuid
from collections.abc import Collection
from typing import Any, Literal

import pydantic
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from tinker import types

from toolgym.chat.messages import Message, is_message
from toolgym.errors import InputError
from toolgym_agent import Sample
from toolgym_tinker.server import limits
from toolgym_tinker.server.requests import read_json
from toolgym_tinker.server.sampling import draw, read_params
from toolgym_tinker.server.service import Service, TheService
from toolgym_tinker.server.store import Address

router = APIRouter()


class _Asking(pydantic.BaseModel):
    """The fields with one allowed value are those that it would be wrong to ignore."""

    model: str
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    n: int | None = pydantic.Field(None, ge=1, le=limits.SAMPLES)
    stream: bool | None = None
    logprobs: Literal[False] | None = None
    echo: Literal[False] | None = None
    logit_bias: dict[str, float] | None = pydantic.Field(None, max_length=0)
    frequency_penalty: float | None = pydantic.Field(None, ge=0, le=0)
    presence_penalty: float | None = pydantic.Field(None, ge=0, le=0)

    def cut(self, text: str) -> str:
        for stop in [self.stop] if isinstance(self.stop, str) else self.stop or ():
            text = text.partition(stop)[0] if stop else text
        return text


class _Completion(_Asking):
    prompt: str | list[int]


class _Chat(_Asking):
    messages: list[dict[str, Any]] = pydantic.Field(min_length=1)
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none"] | None = None
    response_format: dict[Literal["type"], Literal["text"]] | None = None


@router.get("/models")
async def models(service: TheService) -> Any:
    rows = service.store.checkpoints("kind = 'sampler_weights'")
    made = {service.name: 0} | {str(Address(*row[:3])): int(row["created"]) for row in rows}
    data = [{"id": name, "object": "model", "created": made[name], "owned_by": "local"} for name in made]
    return {"object": "list", "data": data}


@router.post("/completions")
async def complete(request: Request, service: TheService) -> Response:
    body, pretrained = await read_json(request, _Completion), service.pretrained
    prompt = (
        pretrained.tokenizer.encode(_short(body.prompt, service))
        if isinstance(body.prompt, str)
        else body.prompt
    )
    samples = await _sample(request, service, body, prompt)
    texts = (str(pretrained.tokenizer.decode(sample.tokens, skip_special_tokens=True)) for sample in samples)
    return _respond(body, "text_completion", prompt, samples, [{"text": body.cut(text)} for text in texts])


@router.post("/chat/completions")
async def chat(request: Request, service: TheService) -> Response:
    body, renderer = await read_json(request, _Chat), service.renderer
    tools = body.tools or [] if body.tool_choice != "none" else []
    _short(json.dumps([body.messages, tools], ensure_ascii=False), service)
    if not all(isinstance(tool.get("function"), dict) and "name" in tool["function"] for tool in tools):
        raise InputError("each tool must have a function with a name")
    prompt = renderer.prompt([_as_text(message) for message in body.messages], tools)
    samples, choices = await _sample(request, service, body, prompt, renderer.end_tokens), []
    for sample in samples:
        message = renderer.parse(sample.tokens, tools, first_call=len(body.messages) * 100)
        message["content"] = body.cut(message["content"])
        for index, call in enumerate(calls := message.get("tool_calls", ())):
            call["index"] = index
        choices.append(
            {"delta" if body.stream else "message": message}
            | ({"finish_reason": "tool_calls"} if calls else {})
        )
    return _respond(body, "chat.completion" + ".chunk" * bool(body.stream), prompt, samples, choices)


async def _sample(
    request: Request, service: Service, body: _Asking, prompt: list[int], ends: Collection[int] = ()
) -> list[Sample]:
    if not (is_path := body.model.startswith("tinker://")):
        service.require_base(body.model)
    given = body.model_dump(include={*types.SamplingParams.model_fields}, exclude_none=True)
    if body.max_completion_tokens is not None:
        given["max_tokens"] = body.max_completion_tokens
    params = read_params(
        types.SamplingParams.model_validate(given | {"stop": body.stop or None}), prompt, service.pretrained
    )
    params = dataclasses.replace(params, stop_tokens=params.stop_tokens | {*ends})
    with service.futures.reserved(request.state.size, count := body.n or 1):
        async with service.pool.use(service.saved_at(body.model if is_path else None)) as model:
            return await draw(model, prompt, params, count)


def _respond(
    body: _Asking, kind: str, prompt: list[int], samples: list[Sample], choices: list[Any]
) -> Response:
    """A stream has the whole reply as its one event."""
    sampled = sum(len(sample.tokens) for sample in samples)
    reply = {
        "id": uuid.uuid4().hex,
        "object": kind,
        "created": int(time.time()),
        "model": body.model,
        "choices": [
            {"index": index, "finish_reason": "length" if samples[index].cut_off else "stop", **choice}
            for index, choice in enumerate(choices)
        ],
        "usage": {
            "prompt_tokens": len(prompt),
            "completion_tokens": sampled,
            "total_tokens": len(prompt) + sampled,
        },
    }
    if body.stream:
        return Response(f"data: {json.dumps(reply)}\n\ndata: [DONE]\n\n", media_type="text/event-stream")
    return JSONResponse(reply)


def _as_text(message: dict[str, Any]) -> Message:
    if isinstance(parts := message.get("content"), list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts
    ):
        message = message | {"content": "".join(part["text"] for part in parts)}
    if not is_message(message):
        raise InputError("each message must have a known role and text content")
    return message


def _short(text: str, service: Service) -> str:
    """Refuse what no tokenizer could fit in the context, before one spends seconds on it."""
    limits.require_at_most("characters", len(text), 32 * service.pretrained.context_length)
    return text
