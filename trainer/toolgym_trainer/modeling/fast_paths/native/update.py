"""The kernels of update.c: twins of `logits.Softmax` and `rounding.dithered`."""

import ctypes
import functools

import torch
from torch import Tensor

from toolgym_trainer.modeling.fast_paths import rounding
from toolgym_trainer.modeling.fast_paths.native.library import address, compiled
from toolgym_trainer.modeling.softmax import Softmax

_FUNCTIONS = {"statistics": (3, 2, 1), "spread": (4, 2, 1), "dither": (3, 2, 0)}


@functools.cache
def _library(dtype: torch.dtype) -> ctypes.CDLL:
    return compiled("update", dtype, _FUNCTIONS)


class NativeSoftmax(Softmax):
    def statistics(self, logits: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        if not _is_served(logits):
            return super().statistics(logits, temperature)
        log_sums, entropies = torch.empty(len(logits)), torch.empty(len(logits))
        tensors = logits.data_ptr(), address(log_sums), address(entropies)
        _library(logits.dtype).statistics(*tensors, *logits.shape, 1 / temperature)
        return log_sums, entropies

    def spread(
        self, logits: Tensor, log_sums: Tensor, entropies: Tensor, factors: Tensor, temperature: float
    ) -> None:
        if not _is_served(logits):
            super().spread(logits, log_sums, entropies, factors, temperature)
            return
        by_row = [address(each, count=len(logits)) for each in (log_sums, entropies)]
        tensors = logits.data_ptr(), *by_row, address(factors, count=2 * len(logits))
        _library(logits.dtype).spread(*tensors, *logits.shape, 1 / temperature)


def _is_served(logits: Tensor) -> bool:
    """A model may cut its logits from a wider output layer's."""
    return logits.is_contiguous() and logits.dtype in (torch.float32, torch.bfloat16)


def dithered(weight: Tensor) -> Tensor:
    if weight.dtype != torch.float32:
        return weight
    weight, thresholds = weight.detach().contiguous(), rounding.thresholds(weight.shape[1])
    result = torch.empty_like(weight, dtype=torch.bfloat16)
    tensors = address(weight), address(thresholds, torch.int32), result.data_ptr()
    _library(torch.bfloat16).dither(*tensors, weight.numel(), thresholds.numel())
    return result
