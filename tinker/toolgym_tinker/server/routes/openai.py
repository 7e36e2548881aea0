"""OpenAI's and Anthropic's routes, where `model` is a checkpoint's path or the base model's name."""

import asyncio
import dataclasses
from collections.abc import Collection

from fastapi import Request, Response
from tinker import types

from toolgym_agent import Sample
from toolgym_agent.serving.http import read_json
from toolgym_agent.serving.routes import as_response, chat_router
from toolgym_agent.serving.wire import (
    MAX_CHARACTERS_PER_TOKEN,
    Answer,
    ChatRequest,
    SamplingRequest,
    TooLongError,
    as_events,
    completion,
)
from toolgym_tinker.server import limits
from toolgym_tinker.server.routes.sampling import draw, read_params
from toolgym_tinker.server.service import Service, TheService, service_of
from toolgym_tinker.server.store import Address


class _TextRequest(SamplingRequest):
    prompt: str | list[int]


def _list_models(request: Request) -> dict[str, int]:
    service = service_of(request)
    rows = service.store.checkpoints("kind = 'sampler_weights'")
    return {service.name: 0} | {str(Address(*row[:3])): int(row["created"]) for row in rows}


async def _answer_chat(request: Request, body: ChatRequest) -> Answer:
    service = service_of(request)
    renderer, tools, prompt = service.prompts.renderer, body.offered_tools(), await _prompt(service, body)
    if len(prompt) >= service.pretrained.context_length:
        raise TooLongError(service.pretrained.context_length, len(prompt))
    samples = await _sample(request, service, body, prompt, renderer.end_tokens)
    replies = [
        renderer.parse(sample.tokens, tools, len(body.messages) * 100, prompt=prompt)
        | {"cut_off": sample.cut_off}
        for sample in samples
    ]
    return Answer(replies, len(prompt), _count_tokens(samples))


async def _count_chat(request: Request, body: ChatRequest) -> int:
    return len(await _prompt(service_of(request), body))


async def _prompt(service: Service, body: ChatRequest) -> list[int]:
    body.require_room(service.pretrained.context_length)
    renderer, given = service.prompts.renderer, (body.conversation(), body.offered_tools())
    if not body.image_count:
        return renderer.prompt(*given)
    renderer.require_images()
    return await asyncio.to_thread(renderer.prompt, *given)


router = chat_router(_answer_chat, _count_chat, _list_models)


@router.post("/completions")
async def complete(request: Request, service: TheService) -> Response:
    body, tokenizer = await read_json(request, _TextRequest), service.pretrained.tokenizer
    prompt = body.prompt
    if isinstance(prompt, str):
        _check_length(prompt, service)
        prompt = tokenizer.encode(prompt)
    samples = await _sample(request, service, body, prompt)
    choices = [
        {
            "text": body.cut(str(tokenizer.decode(sample.tokens, skip_special_tokens=True))),
            "finish_reason": "length" if sample.cut_off else "stop",
        }
        for sample in samples
    ]
    reply = completion(body, "text_completion", choices, len(prompt), _count_tokens(samples))
    return as_response(as_events([reply]) if body.stream else reply)


async def _sample(
    request: Request, service: Service, body: SamplingRequest, prompt: list[int], ends: Collection[int] = ()
) -> list[Sample]:
    limits.require_at_most("samples", body.n or 1, limits.SAMPLES)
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


def _count_tokens(samples: list[Sample]) -> int:
    return sum(len(sample.tokens) for sample in samples)


def _check_length(text: str, service: Service) -> None:
    limit = MAX_CHARACTERS_PER_TOKEN * service.pretrained.context_length
    limits.require_at_most("characters", len(text), limit)
