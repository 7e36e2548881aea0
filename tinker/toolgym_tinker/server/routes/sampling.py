"""A sampling client's calls."""

import uuid
from typing import Any

from fastapi import APIRouter, Request
from tinker import types

from toolgym_tinker.server import limits
from toolgym_tinker.server.requests import read_json
from toolgym_tinker.server.sampling import run_sample
from toolgym_tinker.server.service import TheService
from toolgym_tinker.server.sessions import Sampler

router = APIRouter()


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
    body = await read_json(request, types.SampleRequest)
    count = max(limits.require_at_most("samples in one request", body.num_samples, limits.SAMPLES), 1)
    sampler = service.sessions.sampler(sampler_id := body.sampling_session_id or "")
    request_id = f"{sampler_id}:{uuid.uuid4() if body.seq_id is None else body.seq_id}"

    async def work() -> bytes:
        async with service.pool.use(sampler.saved) as model:
            return await run_sample(model, body, service.pretrained)

    service.futures.start(request_id, work, request.state.size, count)
    return {
        "request_id": request_id,
        "sample_sequence_ids": [f"{request_id}:{number}" for number in range(count)],
    }
