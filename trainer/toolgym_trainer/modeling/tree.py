"""Attention over a prefix tree of tokens, in which each token sees its ancestors.

A batch is one flat row of new tokens. Each token has a slot, where its key and value are found: a place in
the cache when sampling, and its own row when training. Neighbouring tokens that share most of their
ancestors form a block, and attention runs block by block, so no mask spans the whole batch.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from toolgym_trainer.modeling.image_layout import ImageLayout
from toolgym_trainer.modeling.recurrence import ROOT, Recurrence, States

ATTENTION = "toolgym_tree"

_MAX_SPAN = 512
# Costs, in units of one query attending to one key.
_COST_OF_FETCHING_A_KEY = 8
_COST_OF_A_BLOCK = {"cpu": 1_000}
_COST_OF_A_KERNEL_LAUNCH = 1_000_000
# Elsewhere a mask with shared key heads gets a kernel that keeps every score for the backward pass.
_SHARES_KEY_HEADS = {"cpu"}
_UNSUPPORTED_OPTIONS = ("sinks", "position_bias", "alibi")

AttentionShape = tuple[Any, ...]  # (heads, width) of the queries, keys and values, and the window
Slots = NDArray[np.int64]
Store = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Span:
    """New tokens in a row. `path` holds the slots from the root down, and ends with theirs.

    Spans of different `owner`s never share a block, since no mask keeps a NaN out.
    `layout` is that of its whole sequence.
    """

    tokens: Sequence[int]
    path: Slots
    owner: int = 0
    layout: ImageLayout | None = None

    @property
    def positions(self) -> range:
        return range(len(self.path) - len(self.tokens), len(self.path))

    @property
    def parent(self) -> int:
        return int(self.path[self.positions.start - 1]) if self.positions.start else ROOT


class Batch(Protocol):
    """A flat row of tokens, and the attention among them."""

    tokens: Tensor
    positions: Tensor

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """(1, heads, rows, width) in, as transformers gives them; (1, rows, heads, width) out."""


def inputs_of(spans: Sequence[Span], device: torch.device) -> tuple[Tensor, Tensor]:
    tokens = [token for span in spans for token in span.tokens]
    positions = [position for span in spans for position in span.positions]
    return torch.tensor([tokens], device=device), torch.tensor([positions], device=device)


@dataclass
class _Block:
    spans: list[Span] = field(default_factory=list)
    queries: int = 0
    keys: int = 0


class TreeBatch:
    """The tensors for one forward pass over spans. Spans that share a prefix should be neighbours.

    `store` takes a layer's number and new keys and values, and returns those of every slot. `states`
    does as much for recurrent layers. A span comes after any that holds its parent.
    """

    def __init__(
        self,
        spans: Sequence[Span],
        device: torch.device,
        store: Store | None = None,
        states: States | None = None,
    ) -> None:
        self._spans, self._states = spans, states
        self.adjusts_scores = False
        self.tokens, self.positions = inputs_of(spans, device)
        self.layers_seen = 0
        self.shapes_seen: set[AttentionShape] = set()
        self._store = store
        self._masks: dict[tuple[int | None, torch.dtype], list[Tensor]] = {}

    @functools.cached_property
    def _blocks(self) -> list[_Block]:
        return _pack(self._spans, _COST_OF_A_BLOCK.get(self.tokens.device.type, _COST_OF_A_KERNEL_LAUNCH))

    @functools.cached_property
    def _slots(self) -> list[Slots]:
        return [np.unique(np.concatenate([span.path for span in block.spans])) for block in self._blocks]

    @functools.cached_property
    def _fetch(self) -> Tensor:
        return torch.from_numpy(np.concatenate(self._slots)).to(self.tokens.device)

    @functools.cached_property
    def recurrence(self) -> Recurrence:
        runs = [(span.parent, span.path[span.positions.start :]) for span in self._spans]
        return Recurrence(runs, self.tokens.device, self._states)

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        window: int | None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        self.shapes_seen.add((*((each.shape[1], each.shape[3]) for each in (query, key, value)), window))
        key, value = self.stored(key[0].transpose(0, 1).to(value.dtype), value[0].transpose(0, 1))
        if softcap is None and sinks is None:
            return self.attend_to_slots(query, key, value, scale, window)
        self.adjusts_scores = True
        attention = functools.partial(_adjusted_attention, scale=scale, softcap=softcap, sinks=sinks)
        if torch.is_grad_enabled():  # or every score would be kept for the backward pass
            attention = functools.partial(checkpoint, attention, use_reentrant=False)
        return self._by_block(attention, query, key, value, window)

    def stored(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """From the next layer's (rows, heads, width) keys and values to those of every slot."""
        self.layers_seen += 1
        return self._store(self.layers_seen - 1, key, value) if self._store else (key, value)

    def attend_to_slots(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """`keys` and `values` are (slots, heads, width)."""
        shares_heads = query.device.type in _SHARES_KEY_HEADS
        attention = functools.partial(scaled_dot_product_attention, scale=scale, enable_gqa=shares_heads)
        return self._by_block(attention, query, keys, values, window)

    def _by_block(
        self, attention: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, window: int | None
    ) -> Tensor:
        sizes = [len(slots) for slots in self._slots]
        dtype = torch.float32 if value.is_cpu else value.dtype  # a CPU's kernels are slower in bfloat16
        tables = (key, value) if self._store else (key.to(dtype), value.to(dtype))
        fetched = [each.index_select(0, self._fetch).to(dtype) for each in tables]
        if query.device.type not in _SHARES_KEY_HEADS:
            fetched = [each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in fetched]
        keys, values = (each.transpose(0, 1)[None].split(sizes, 2) for each in fetched)
        queries = query.to(dtype).split([block.queries for block in self._blocks], 2)
        with torch.autocast("cpu", enabled=False):
            outputs = [
                attention(*inputs).transpose(1, 2)
                for inputs in zip(queries, keys, values, self._masks_for(window, dtype), strict=True)
            ]
        return torch.cat(outputs, 1).to(value.dtype)

    def _masks_for(self, window: int | None, dtype: torch.dtype) -> list[Tensor]:
        if (window, dtype) not in self._masks:
            visible = (
                _visible(block.spans, slots, window)
                for block, slots in zip(self._blocks, self._slots, strict=True)
            )
            self._masks[window, dtype] = [
                torch.where(torch.from_numpy(each).to(self._fetch.device), 0.0, -torch.inf).to(dtype)
                for each in visible
            ]
        return self._masks[window, dtype]


def _adjusted_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """A soft cap bounds the scores. A sink is a head's extra score, which has no value."""
    _, heads, rows, width = query.shape
    grouped = query.reshape(1, key.shape[1], -1, width)
    scores = (grouped @ key.mT).view(1, heads, rows, -1).float() * (width**-0.5 if scale is None else scale)
    scores = (scores if softcap is None else softcap * (scores / softcap).tanh()) + mask
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(1, heads, 1, 1).expand(1, heads, rows, 1)], -1)
    weights = scores.softmax(-1)[..., : key.shape[2]].to(value.dtype)
    return (weights.reshape(*grouped.shape[:3], -1) @ value).view(1, heads, rows, -1)


def common_length(first: Slots, second: Slots) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def _pack(spans: Sequence[Span], block_cost: int) -> list[_Block]:
    """Add each span to the block before it, where that costs less than a block of its own."""

    def cost(queries: int, keys: int) -> int:
        return block_cost + keys * (queries + _COST_OF_FETCHING_A_KEY)

    blocks: list[_Block] = []
    for span in _shortened(spans):
        queries, keys = len(span.tokens), len(span.path)
        if blocks and blocks[-1].spans[-1].owner == span.owner:
            last = blocks[-1]
            joint = last.queries + queries, last.keys + keys - common_length(last.spans[-1].path, span.path)
            if cost(*joint) <= cost(last.queries, last.keys) + cost(queries, keys):
                last.spans.append(span)
                last.queries, last.keys = joint
                continue
        blocks.append(_Block([span], queries, keys))
    return blocks


def _shortened(spans: Sequence[Span]) -> Iterator[Span]:
    for span in spans:
        start, depths = 0, span.positions
        while start < len(depths):
            end = min(start + _MAX_SPAN, len(depths))
            if span.layout:  # tokens that see each other stay together
                end += int(span.layout.ahead_at([depths[end - 1]])[0])
            yield Span(span.tokens[start:end], span.path[: depths.start + end], span.owner, span.layout)
            start = end


def _visible(spans: Sequence[Span], slots: Slots, window: int | None) -> NDArray[np.bool_]:
    """(queries, keys): whether a key is within the window, and the query, an ancestor or in its image."""
    rows = []
    for span in spans:
        depth = np.full(len(slots), len(span.path))  # past every query, for the keys of other branches
        depth[np.searchsorted(slots, span.path)] = np.arange(len(span.path))
        distance = np.asarray(span.positions)[:, None] - depth
        looks_ahead = span.layout and (window or not span.layout.only_in_windows)
        ahead = span.layout.ahead_at(span.positions)[:, None] if span.layout and looks_ahead else 0
        rows.append((distance >= -ahead) & (distance < (window or len(span.path))))
    return np.concatenate(rows)


def _tree_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree: Batch,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    for name in _UNSUPPORTED_OPTIONS:
        if options.get(name) is not None:
            raise NotImplementedError(f"its attention uses {name}")
    if attention_mask is not None:
        raise NotImplementedError("it builds its own attention mask")
    if isinstance(tree, TreeBatch):  # `Support` keeps other batches from a model that has these
        return tree.attend(query, key, value, scaling, sliding_window, softcap, s_aux), None
    return tree.attend(query, key, value, scaling, sliding_window), None


AttentionInterface.register(ATTENTION, _tree_attention)
