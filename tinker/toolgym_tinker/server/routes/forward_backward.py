"""The route of both `forward` and `forward_backward`: reading the data and the loss, and running them."""

import asyncio
import functools
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from fastapi import APIRouter, Request
from google.protobuf.message import DecodeError
from tinker.proto import tinker_public_pb2 as proto

from toolgym.errors import InputError, require_choice
from toolgym_agent.serving.http import read_body
from toolgym_tinker.server import limits, wire
from toolgym_tinker.server.prompts import Prompts
from toolgym_tinker.server.routes.training import queue_call
from toolgym_tinker.server.service import Service, TheService
from toolgym_trainer import Datum, LossOutput, Model
from toolgym_trainer.algorithms.losses import LOSSES, bind_loss

logger = logging.getLogger(__name__)
router = APIRouter()

STAND_IN = "cispo"
_LARGEST = 1e38  # in float32


@router.post("/forward_backward")
async def forward_backward(request: Request, service: TheService) -> Any:
    try:
        body = proto.ForwardBackwardRequest.FromString(await read_body(request))
    except DecodeError:
        raise InputError(
            "the body is not a protobuf ForwardBackwardRequest; the SDK must be 0.25 or newer"
        ) from None
    return queue_call(service, request, body, lambda run: _compute(run.model, body, service))


async def _compute(model: Model, request: proto.ForwardBackwardRequest, service: Service) -> bytes:
    loss, settings = _choose_loss(request, service.stand_in)
    data, shapes = await asyncio.to_thread(_read_data, request, bind_loss(loss, settings)[1], service.prompts)
    if request.forward_only:
        logprobs = await model.forward(data)
        output = LossOutput(await asyncio.to_thread(_loss_of, data, logprobs, loss, settings), logprobs)
    else:
        output = await model.forward_backward(data, loss, settings)
    return await asyncio.to_thread(wire.loss_output, output.loss, output.logprobs, shapes)


def _choose_loss(request: proto.ForwardBackwardRequest, stand_in: bool) -> tuple[str, dict[str, float]]:
    settings = dict(request.loss_fn_config)
    for name, value in request.loss_fn_config_v2.items():
        is_clip = name.startswith("clip_")
        if value.HasField("text") or not (abs(value.number) < _LARGEST or (is_clip and value.number > 0)):
            raise InputError(f"the loss's setting {name} must be a finite number")
        settings[name] = min(value.number, _LARGEST)
    if settings.get("clip_low_threshold", 0) > settings.get("clip_high_threshold", _LARGEST):
        raise InputError("clip_low_threshold is above clip_high_threshold")
    if request.head_losses:
        raise InputError("this server has no extra heads")
    if request.loss_fn != "stable_reinforce":
        # Only built-in names, since `module:attr` would let a client run code here.
        return require_choice("loss", request.loss_fn, LOSSES), settings
    if not stand_in:
        raise InputError(
            "stable_reinforce has no public formula, and this server refuses it: use another loss_fn"
        )
    if settings.pop("kl_coeff", 0):
        raise InputError(
            "the stand-in for stable_reinforce has no kl_coeff: put the penalty in the advantages"
        )
    _announce_stand_in()
    return STAND_IN, settings


@functools.cache
def _announce_stand_in() -> None:
    logger.warning(
        "stable_reinforce has no public formula, so %s stands in for it. --no-stand-in refuses it instead.",
        STAND_IN,
    )


@functools.lru_cache(100)
def _announce_unused(name: str) -> None:
    logger.warning("A client's loss_fn_inputs has %s, which its loss does not take.", name)


def _read_data(
    request: proto.ForwardBackwardRequest, inputs: Mapping[str, bool], prompts: Prompts
) -> tuple[list[Datum], list[tuple[int, ...]]]:
    data, shapes, scores = [], [], 0
    for number, message in enumerate(request.data):
        try:
            datum, shape = _read_datum(message, inputs, prompts)
        except InputError as error:
            raise InputError(f"datum {number}: {error}") from None
        scores = limits.require_at_most("scores in one request", scores + math.prod(shape), limits.SCORES)
        data.append(datum)
        shapes.append(shape)
    return data, shapes


def _read_datum(
    message: proto.Datum, names: Mapping[str, bool], prompts: Prompts
) -> tuple[Datum, tuple[int, ...]]:
    """Return a datum and its targets' shape. Targets arrive shifted: row `i` follows token `i`."""
    tokens, given = prompts.tokens([*map(wire.read_chunk, message.model_input)]), message.loss_fn_inputs
    if clips := [name for name in given if name.startswith("clip_")]:
        raise InputError(f"{min(clips)} belongs in loss_fn_config")
    needed = ["target_tokens", *(name for name in names if names[name] and name != "weights")]
    if missing := [name for name in needed if name not in given]:
        raise InputError(f"loss_fn_inputs lacks {missing[0]}")
    targets = wire.read_tensor(given["target_tokens"])
    if targets.dtype.kind != "i" or len(targets) != len(tokens) or not targets.size:
        raise InputError(
            f"target_tokens must be integers, with a row for each of the {len(tokens)} input tokens"
        )
    inputs = {name: wire.read_tensor(given[name]) for name in names if name in given}
    if unused := sorted(set(given) - {"target_tokens", *names}):
        if "weights" in names and "weights" not in given:
            raise InputError(f"loss_fn_inputs has {unused[0]}, which this loss does not take, and no weights")
        _announce_unused(unused[0][:100])
    if "weights" in names:
        inputs.setdefault("weights", np.ones(targets.shape))
    if "sequence_ratio_mask" in names:
        inputs.setdefault("sequence_ratio_mask", inputs["advantages"] != 0)
    for name, values in inputs.items():
        if values.shape != targets.shape or not np.isfinite(values).all():
            raise InputError(f"{name} must be finite, and of the shape of target_tokens, {[*targets.shape]}")
    positions = np.arange(1, len(tokens) + 1).repeat(targets.size // len(tokens))
    lists = {name: values.astype(float).ravel().tolist() for name, values in inputs.items()}
    return Datum(tokens, positions.tolist(), lists, targets.ravel().tolist()), targets.shape


def _loss_of(
    data: Sequence[Datum], logprobs: list[list[float]], name: str, settings: Mapping[str, float]
) -> float:
    loss, _ = bind_loss(name, settings)
    return sum(
        loss(
            torch.tensor(current), **{key: torch.tensor(values) for key, values in datum.inputs.items()}
        ).item()
        for datum, current in zip(data, logprobs, strict=True)
    )
