"""Rounding trained weights to bfloat16, so that small updates still have their effect.

A published weight is a bfloat16 number, and an update moves it by a small part of the way to the next one.
Rounding to the nearest would undo dozens of updates. So each weight has a threshold of its own: one that
has gone a tenth of the way rounds onwards with a chance of a tenth. The thresholds are fixed, so the
sampler and the learner round alike, and a weight that has not moved stays exact.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Rounding = Callable[[Tensor], Tensor]
_ROWS = 256  # the thresholds repeat after so many, and a piece stays in the cache


def dithered(weight: Tensor) -> Tensor:
    """(outputs, inputs). A bfloat16 is the upper half of a float32's bits."""
    if weight.dtype != torch.float32:
        return weight
    bits, own = weight.detach().contiguous().view(torch.int32), thresholds(weight.shape[1])
    result = torch.empty_like(bits, dtype=torch.int16)
    for piece, target in zip(bits.split(_ROWS), result.split(_ROWS), strict=True):
        target.copy_((piece + own[: len(piece)]).bitwise_right_shift_(16))
    return result.view(torch.bfloat16)


@functools.cache
def thresholds(width: int) -> Tensor:
    return torch.randint(2**16, (_ROWS, width), generator=torch.Generator().manual_seed(0), dtype=torch.int32)


def linear(rounded: Rounding, layer: torch.nn.Linear, inputs: Tensor) -> Tensor:
    is_rounded = torch.is_autocast_enabled("cpu") and layer.weight.dtype == torch.float32
    weight = _Rounded.apply(layer.weight, rounded) if is_rounded else layer.weight  # type: ignore[no-untyped-call]
    return torch.nn.functional.linear(inputs, weight, layer.bias)


class _Rounded(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, weight: Tensor, rounded: Rounding) -> Tensor:
        return rounded(weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.float(), None
