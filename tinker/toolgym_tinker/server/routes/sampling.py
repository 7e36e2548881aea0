"""A sampling client's routes: sampling, and the logprobs of a prompt."""

import asyncio
import dataclasses
import secrets
import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np
from fastapi import APIRouter, Request
from numpy.typing import NDArray
from tinker import types
from tinker.proto import tinker_public_pb2 as proto
from tinker.types.topk_logprobs import MASK_LOGPROB

from toolgym.arguments import Count, Natural, check
from toolgym.concurrency import all_of
from toolgym.errors import InputError
from toolgym_agent import Sample, SamplingParams
from toolgym_agent.image_tokens import content_keys
from toolgym_agent.sampling import derive_seed
from toolgym_agent.serving.http import parse_json, read_body, read_json
from toolgym_tinker.server import limits, wire
from toolgym_tinker.server.prompts import Image, chunks_of
from toolgym_tinker.server.service import TheService
from toolgym_tinker.server.sessions import Sampler
from toolgym_trainer import Datum, Model
from toolgym_trainer.modeling.pretrained import Pretrained

router = APIRouter()

_TINY = 1e-6  # a much smaller temperature or top_p would overflow or underflow float32
_SMALL_BODY_BYTES = 2**20


@router.post("/create_sampling_session")
async def create_sampling_session(request: Request, service: TheService) -> Any:
    body = await read_json(request, types.CreateSamplingSessionRequest)
    service.require_base(body.base_model)
    sampler = Sampler(service.saved_at(body.model_path), body.model_path)
    session = service.sessions.of(body.session_id)
    return {"sampling_session_id": session.add_sampler(body.sampling_session_seq_id, sampler)}


@router.get("/samplers/{sampler}")
async def get_sampler(sampler: str, service: TheService) -> Any:
    return {
        "sampler_id": sampler,
        "base_model": service.name,
        "model_path": service.sessions.sampler(sampler).path,
    }


@router.post("/asample")
async def sample(request: Request, service: TheService) -> Any:
    body = await _read_request(request)
    count = max(limits.require_at_most("samples in one request", body.num_samples, limits.SAMPLES), 1)
    sampler = service.sessions.sampler(sampler_id := body.sampling_session_id or "")
    request_id = f"{sampler_id}:{uuid.uuid4() if body.seq_id is None else body.seq_id}"

    async def work() -> bytes:
        chunks, read = chunks_of(body.prompt), service.prompts.tokens
        has_images = any(isinstance(chunk, Image) for chunk in chunks)
        prompt = await asyncio.to_thread(read, chunks) if has_images else read(chunks)
        async with service.pool.use(sampler.saved) as model:
            return await _run_sample(model, body, prompt, service.pretrained)

    service.futures.start(request_id, work, request.state.size, count)
    return {
        "request_id": request_id,
        "sample_sequence_ids": [f"{request_id}:{number}" for number in range(count)],
    }


async def _read_request(request: Request) -> types.SampleRequest:
    if len(body := await read_body(request)) < _SMALL_BODY_BYTES:
        return parse_json(body, types.SampleRequest)
    return await asyncio.to_thread(parse_json, body, types.SampleRequest)


def read_params(given: types.SamplingParams, prompt: Sequence[int], pretrained: Pretrained) -> SamplingParams:
    """The model's end tokens stop a sample unless `stop` is an empty list."""
    stops = [given.stop] if isinstance(given.stop, str) else [*(given.stop or ())]
    limits.require_at_most("stops", len(stops), limits.STOPS)
    strings = tuple(stop for stop in stops if isinstance(stop, str) and stop)
    limits.require_at_most("characters in a stop", max(map(len, strings), default=0), limits.STOP_LENGTH)
    tokens = {stop for stop in stops if isinstance(stop, int)}
    if not all(0 <= token < pretrained.vocabulary_size for token in tokens):
        raise InputError(f"a stop token is outside the vocabulary of {pretrained.vocabulary_size}")
    ends = {*pretrained.end_tokens, pretrained.tokenizer.eos_token_id} if stops or given.stop is None else ()
    return SamplingParams(
        max_tokens=max(pretrained.context_length - len(prompt), 1)
        if given.max_tokens is None
        else given.max_tokens,
        temperature=0 if 0 < given.temperature < _TINY else given.temperature,
        top_k=None if given.top_k in (-1, 0) else given.top_k,
        top_p=_TINY if 0 < given.top_p < _TINY else given.top_p,
        seed=secrets.randbits(63) if given.seed is None else given.seed,
        stop_tokens=frozenset(tokens | {end for end in ends if isinstance(end, int)}),
        stop_strings=strings,
        affinity=hash(tuple(content_keys(prompt[:256]))),
    )


async def draw(model: Model, prompt: list[int], params: SamplingParams, count: int) -> list[Sample]:
    limits.require_at_most("samples in one request", check("num_samples", count, Count), limits.SAMPLES)
    others = (
        dataclasses.replace(params, seed=derive_seed(params.seed, number)) for number in range(1, count)
    )
    return await all_of(model.sample(prompt, seeded) for seeded in (params, *others))


async def _run_sample(
    model: Model, request: types.SampleRequest, prompt: list[int], pretrained: Pretrained
) -> bytes:
    params = read_params(request.sampling_params, prompt, pretrained)
    for name in ("topk_prompt_logprobs", "topk_sample_logprobs", "prompt_alt_tokens_k"):
        check(name, getattr(request, name), Natural)
    scores = len(prompt) * (request.topk_prompt_logprobs + request.prompt_alt_tokens_k)
    scores += request.num_samples * params.max_tokens * request.topk_sample_logprobs
    limits.require_at_most("scores in one request", scores, limits.SCORES)

    response = proto.SampleResponse()
    await _score_prompt(model, request, prompt, params, response)
    if request.prompt_logprobs and (len(prompt), params.max_tokens) == (pretrained.context_length, 1):
        samples = [Sample([], [], [], cut_off=True)] * request.num_samples  # `compute_logprobs` sends this
    else:
        samples = await draw(model, prompt, params, request.num_samples)
    for sample in samples:
        sequence = response.sequences.add(
            stop_reason=proto.STOP_REASON_LENGTH if sample.cut_off else proto.STOP_REASON_STOP,
            tokens=wire.packed(sample.tokens, np.int32),
            logprobs=wire.packed(sample.logprobs, np.float32),
        )
        if count := request.topk_sample_logprobs:
            datum = Datum(whole := prompt + sample.tokens, range(len(prompt), len(whole)))
            sequence.topk_sampled_logprobs.CopyFrom(
                await _top_logprobs(model, datum, count, params.temperature)
            )
    return response.SerializeToString()


async def _score_prompt(
    model: Model,
    request: types.SampleRequest,
    prompt: list[int],
    params: SamplingParams,
    response: proto.SampleResponse,
) -> None:
    last = request.prompt_logprobs_last_n
    if last is not None and not 0 < last < len(prompt):
        raise InputError(f"prompt_logprobs_last_n must lie between 1 and {len(prompt) - 1}")
    first = len(prompt) - last if last else 1
    datum = Datum(prompt, range(first, len(prompt)))
    if request.prompt_logprobs:
        (logprobs,) = await model.forward([datum])
        response.prompt_logprobs = wire.packed([np.nan] * first + logprobs, np.float32)
    if count := request.topk_prompt_logprobs:
        response.topk_prompt_logprobs.CopyFrom(await _top_logprobs(model, datum, count, 1.0, unscored=first))
    if count := request.prompt_alt_tokens_k:
        whole, greedy = Datum(prompt, range(1, len(prompt))), params.temperature == 0
        drawn = await model.alternatives(
            whole,
            1 if greedy else count,
            temperature=params.temperature,
            seed=None if greedy else params.seed,
        )
        for name in ("tokens", "logprobs"):
            values = np.broadcast_to(getattr(drawn, name), (len(prompt) - 1, count))
            getattr(response.prompt_alt_tokens, name).CopyFrom(wire.dense_tensor(values))
    if request.target_prompt_logprobs:
        response.target_prompt_logprobs.CopyFrom(await _score_targets(model, request, prompt))


async def _top_logprobs(
    model: Model, datum: Datum, count: int, temperature: float, unscored: int = 0
) -> proto.TopkLogprobs:
    best, padding = await model.alternatives(datum, count, temperature=temperature), ((unscored, 0), (0, 0))
    return proto.TopkLogprobs(
        token_ids=wire.packed(np.pad(best.tokens, padding), np.int32),
        logprobs=wire.packed(np.pad(best.logprobs, padding, constant_values=MASK_LOGPROB), np.float32),
        k=count,
        length=unscored + len(best.tokens),
    )


async def _score_targets(model: Model, request: types.SampleRequest, prompt: list[int]) -> proto.Tensor:
    """Return the targets' logprobs, dense or sparse like the request. A target of -1 gets 0."""
    given = request.target_prompt_logprobs
    assert given is not None
    values, starts, columns = (
        _integers(part or []) for part in (given.data, given.sparse_crow_indices, given.sparse_col_indices)
    )
    if given.sparse_crow_indices is None:
        targets = wire.shaped(values, given.shape)
    else:
        targets = wire.densified(values, starts, columns, shape=given.shape or (), fill=-1)
    if targets.ndim != 2 or len(targets) != len(prompt) - 1:
        raise InputError(f"target_prompt_logprobs must have {len(prompt) - 1} rows of token ids")
    asked, logprobs = targets != -1, np.zeros(targets.shape, np.float32)
    datum = Datum(prompt, (asked.nonzero()[0] + 1).tolist(), targets=targets[asked].tolist())
    (logprobs[asked],) = await model.forward([datum])
    tensor = wire.dense_tensor(logprobs)
    if given.sparse_crow_indices is not None:
        listed = logprobs[np.repeat(np.arange(len(targets)), np.diff(starts)), columns]
        sparse: dict[str, NDArray[Any]] = {"values": listed, "crow_indices": starts, "col_indices": columns}
        tensor.sparse_csr.CopyFrom(proto.SparseCsr(**{name: part.tobytes() for name, part in sparse.items()}))
    return tensor


def _integers(values: Sequence[float]) -> NDArray[np.int64]:
    if not all(isinstance(value, int) and abs(value) < 2**62 for value in values):
        raise InputError("target_prompt_logprobs must hold token ids")
    return np.array(values, np.int64)
