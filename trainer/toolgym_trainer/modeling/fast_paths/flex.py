"""A training pass's prefix tree under FlexAttention, which skips the blocks that no query sees.

Rows are in depth-first order, so a token's descendants are the rows that follow it, up to its `end`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_mask, flex_attention

from toolgym_trainer.modeling.fallback import FastPath
from toolgym_trainer.modeling.tree import Slots, Span, TreeBatch, inputs_of

BLOCK = 128
Attention = Callable[..., Any]
_MAX_COMPILATIONS = 256


@functools.cache
def compiled_attention(dynamic: bool | None = None) -> Attention:
    """Past its limit torch would fall back, silently but for `fullgraph`, to attention over all pairs.

    The backward pass is compiled with the forward one, so that it fails before any gradient is added.
    """
    compiled = torch.compile(flex_attention, fullgraph=True, dynamic=dynamic)

    def attention(*arguments: Any, **keywords: Any) -> Any:
        with (
            torch._dynamo.config.patch(recompile_limit=_MAX_COMPILATIONS),
            torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        ):
            return compiled(*arguments, **keywords)

    return attention


def dense_attention(
    query: Tensor, key: Tensor, value: Tensor, block_mask: BlockMask, **options: Any
) -> Tensor:
    """What FlexAttention computes, from the whole mask. On a CPU only this has a backward pass."""
    mask = create_mask(block_mask.mask_mod, len(query), 1, query.shape[2], key.shape[2], query.device)
    key, value = (each.expand(len(query), -1, -1, -1) for each in (key, value))
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, **options)


class FlexBatch:
    """Its spans' slots are their rows."""

    def __init__(self, spans: Sequence[Span], device: torch.device, attention: Attention) -> None:
        self.tokens, self.positions = inputs_of(spans, device)
        self._size = self.tokens.shape[1]
        self._ends = np.zeros(-(-self._size // BLOCK) * BLOCK, np.int64)
        for span in spans:
            self._ends[span.path] = span.path[-1] + 1
        self._attention = attention
        self._masks: dict[int | None, BlockMask] = {}

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        if window not in self._masks:
            self._masks[window] = self.block_mask(window)
        inputs = query.to(value.dtype), key.to(value.dtype), value
        output: Tensor = self._attention(
            *inputs, block_mask=self._masks[window], scale=scale, enable_gqa=True
        )
        return output.transpose(1, 2)

    def block_mask(self, window: int | None) -> BlockMask:
        device = self.tokens.device
        ends = torch.from_numpy(self._ends).to(device)
        depths = torch.nn.functional.pad(self.positions[0], (0, len(ends) - self._size))

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            is_ancestor = (key <= query) & (query < ends[key])
            return is_ancestor & (depths[query] - depths[key] < window) if window else is_ancestor

        by_block, starts = self._ends.reshape(-1, BLOCK), np.arange(0, len(ends), BLOCK)
        some = (starts <= starts[:, None]) & (starts[:, None] < by_block.max(1))
        whole = (starts < starts[:, None]) & (starts[:, None] + BLOCK <= by_block.min(1)) & (not window)
        lists = (*_listed(some & ~whole, device), *_listed(whole, device))
        return BlockMask.from_kv_blocks(*lists, BLOCK, sees, (self._size, self._size))


class GuardedBatch:
    """A `FlexBatch` whose layers take the reference attention if FlexAttention fails on their shapes."""

    def __init__(
        self, spans: Sequence[Span], device: torch.device, attention: Attention, path: FastPath
    ) -> None:
        self._flex = FlexBatch(spans, device, attention)
        self._reference = functools.cache(lambda: TreeBatch(spans, device))
        self._path = path
        self._by_kind: dict[tuple[Any, ...], Callable[..., Tensor]] = {}
        self.tokens, self.positions = self._flex.tokens, self._flex.positions

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        # A layer that has run keeps its way, since activation checkpointing must repeat it exactly.
        kind = scale, window, *((each.shape, each.requires_grad) for each in (query, key, value))
        if kind not in self._by_kind:
            reference = self._reference
            self._by_kind[kind] = self._path.or_else(self._flex.attend, lambda *own: reference().attend(*own))
        return self._by_kind[kind](query, key, value, scale, window)


def _listed(chosen: Slots, device: torch.device) -> tuple[Tensor, Tensor]:
    """For each block of queries, how many blocks of keys it has, and their numbers first."""
    counts, numbers = chosen.sum(1), np.argsort(~chosen, axis=1, kind="stable")
    return tuple(
        torch.tensor(each[None, None], dtype=torch.int32, device=device) for each in (counts, numbers)
    )  # type: ignore[return-value]
