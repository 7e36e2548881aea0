"""A batch whose attention is that of attention.c, and when to use one."""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toolgym_trainer.modeling.fast_paths.native.library import address, compiled
from toolgym_trainer.modeling.recurrence import States
from toolgym_trainer.modeling.tree import Span, Store, TreeBatch

# Past these, blocks are quicker: their queries share each read of a key, and their threads share no sum.
_MAX_SAMPLED_SPAN = 256
_MAX_TRAINED_PATH = 512
_MAX_TRAINING_THREADS = 8


def sampling_batch(
    spans: Sequence[Span], device: torch.device, store: Store | None, states: States | None
) -> TreeBatch:
    is_short = all(len(span.tokens) <= _MAX_SAMPLED_SPAN for span in spans)
    return (NativeBatch if is_short and _is_causal(spans) else TreeBatch)(spans, device, store, states)


def training_batch(spans: Sequence[Span], device: torch.device) -> TreeBatch:
    is_short = all(len(span.path) <= _MAX_TRAINED_PATH for span in spans)
    gains = is_short and torch.get_num_threads() <= _MAX_TRAINING_THREADS
    return (NativeBatch if gains and _is_causal(spans) else TreeBatch)(spans, device)


def _is_causal(spans: Sequence[Span]) -> bool:
    return not any(span.layout and span.layout.ahead_at(span.positions).any() for span in spans)


class NativeBatch(TreeBatch):
    """It gathers no key, and computes no score that a mask would hide."""

    def __init__(self, spans: Sequence[Span], *others: Any) -> None:
        super().__init__(spans, *others)
        self.paths = Paths(spans)

    def attend_to_slots(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        inputs = (each.contiguous() for each in (query[0].transpose(0, 1).float(), keys, values))
        output: Tensor = _Attention.apply(*inputs, self.paths, scale, window)  # type: ignore[no-untyped-call]
        return output


class Paths:
    """The slots that each row of a batch sees: `slots[starts[row] : ends[row]]`."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self.slots = np.concatenate([span.path for span in spans], dtype=np.int64)
        offsets = np.cumsum([0, *(len(span.path) for span in spans[:-1])], dtype=np.int64)
        self.starts = np.repeat(offsets, [len(span.tokens) for span in spans])
        self.ends = self.starts + [position + 1 for span in spans for position in span.positions]
        self.last_slot = int(self.slots.max())
        self.addresses = [each.ctypes.data for each in (self.slots, self.starts, self.ends)]


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, paths: Paths, scale: float | None, window: int | None
) -> tuple[Tensor, Tensor]:
    """From (rows, heads, width) and (slots, key heads, width) to (1, rows, heads, width) and the log-sums."""
    library, inputs = _bound(queries, keys, values, paths)
    rows, heads, width = queries.shape
    output, log_sums = values.new_empty(1, rows, heads, values.shape[2]), queries.new_empty(rows, heads)
    sizes = rows, keys.shape[1], window or 0
    library.attend(
        *inputs, output.data_ptr(), log_sums.data_ptr(), *sizes, width**-0.5 if scale is None else scale
    )
    return output, log_sums


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, queries: Tensor, keys: Tensor, values: Tensor, *settings: Any) -> Tensor:
        output, log_sums = attend(queries, keys, values, *settings)
        context.save_for_backward(queries, keys, values, output, log_sums)
        context.settings = settings
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, values, output, log_sums = context.saved_tensors
        (paths, scale, window), gradient = context.settings, gradient.contiguous()
        library, inputs = _bound(queries, keys, values, paths)
        (rows, _, width), (slots, key_heads, _), threads = queries.shape, keys.shape, torch.get_num_threads()
        parts = threads // math.gcd(threads, key_heads)
        sums = torch.zeros_like(queries), *(queries.new_zeros(parts, *each.shape) for each in (keys, values))
        given = output.data_ptr(), log_sums.data_ptr(), address(gradient, output.dtype, output.numel())
        sizes = rows, key_heads, window or 0, parts, slots
        library.attend_backward(
            *inputs, *given, *map(address, sums), *sizes, width**-0.5 if scale is None else scale
        )
        return sums[0], sums[1].sum(0), sums[2].sum(0), None, None, None


def _bound(queries: Tensor, keys: Tensor, values: Tensor, paths: Paths) -> tuple[ctypes.CDLL, list[int]]:
    """Return the kernels for these shapes, and the arguments that both begin with."""
    (slots, key_heads, width), dtype = keys.shape, keys.dtype
    if paths.last_slot >= slots:
        raise IndexError(f"a path has the slot {paths.last_slot}, and there are {slots}")
    group, value_width = queries.shape[1] // key_heads, values.shape[2]
    return _library(width, value_width, group, dtype), [
        address(queries, count=len(paths.ends) * key_heads * group * width),
        address(keys, dtype),
        address(values, dtype, slots * key_heads * value_width),
        *paths.addresses,
    ]


@functools.cache
def _library(key_width: int, value_width: int, group: int, dtype: torch.dtype) -> ctypes.CDLL:
    functions = {"attend": (8, 3, 1), "attend_backward": (12, 5, 1)}
    return compiled("attention", dtype, functions, KEY_WIDTH=key_width, VALUE_WIDTH=value_width, GROUP=group)
