"""Decoding in fixed shapes, which a CUDA graph can replay with no work or wait on the host for a token.

Each request has a row, which lists its pages of the prefix cache. Attention reads them in place. A graph's
shape depends only on the number of rows, and not on their lengths.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from toolgym_trainer.modeling.fast_paths.flex import BLOCK, Attention, dense_attention
from toolgym_trainer.modeling.network import Network
from toolgym_trainer.modeling.recurrence import Kernel, States
from toolgym_trainer.modeling.weights import FullWeights, Weights
from toolgym_trainer.samplers.engine.cache import IDLE_SLOT, PrefixCache
from toolgym_trainer.samplers.engine.request import Request, choose, race_side

Step = Callable[[], None]
Prepare = Callable[[Step], Step]
PAGE = 64
_SMALLEST = 8
_MAX_PREPARED = 128
_STOP_TOKENS = 8  # a graph knows so many of a request's; past the others it decodes in vain


def bucket(size: int) -> int:
    """The next of 8, 12, 16, 24, 32, 48 and so on."""
    power = max(1 << (size - 1).bit_length(), _SMALLEST)
    return 3 * power // 4 if _SMALLEST < 3 * power // 4 >= size else power


@dataclass(frozen=True)
class Burst:
    """A request's part of a burst: a slot for each token that it reads, and its row of recurrent states."""

    request: Request
    slots: list[int]
    state: int = 0


def graph_stops(request: Request) -> list[int]:
    return sorted(request.params.stop_tokens)[:_STOP_TOKENS]


class _Rows:
    """All that a step reads and writes, but for the weights and the caches. It starts with idle rows."""

    def __init__(self, count: int, slots: int, vocabulary: int, device: torch.device) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.long) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        self.tokens, self.depths, self.shifts, self.states, self.top_k = (zeros(count) for _ in range(5))
        self.temperatures, self.top_p, self.logprobs = (zeros(count, dtype=torch.float32) for _ in range(3))
        self.slots = zeros(count) + IDLE_SLOT
        self.stops = zeros(count, _STOP_TOKENS)
        self.is_running = zeros(count, dtype=torch.bool)
        self.times = zeros(count, 2, race_side(vocabulary), dtype=torch.float32) + 1
        self.page_counts = zeros(count, 1, 1, dtype=torch.int32)
        self.pages = zeros(count, 1, 1, slots // PAGE, dtype=torch.int32)
        self.holds = zeros(count, slots, dtype=torch.bool)
        self.slot_depths = zeros(slots)

    def load(self, bursts: Sequence[Burst]) -> None:
        """A row with no request decodes token 0 and sees no key, and nobody reads it."""
        requests = [each.request for each in bursts]
        pages = [[*each.path.pages] for each in requests]
        for buffer, values in (
            (self.tokens, [each.tokens[-1] for each in requests]),
            (self.depths, [len(each.path) for each in requests]),
            (self.shifts, [int(each.layout.shifts[0, -1]) if each.layout else 0 for each in requests]),
            (self.states, [each.state for each in bursts]),
            (self.top_k, [min(each.params.top_k or 0, 2**31) for each in requests]),
            (self.temperatures, [each.params.temperature for each in requests]),
            (self.top_p, [each.params.top_p for each in requests]),
            (self.stops, _padded([*map(graph_stops, requests)], _STOP_TOKENS, -1)),
            (self.is_running, [True] * len(requests)),
            (self.page_counts[:, 0, 0], [*map(len, pages)]),
            (self.pages[:, 0, 0, : max(map(len, pages))], _padded(pages, max(map(len, pages)), 0)),
        ):
            buffer.zero_()[: len(requests)] = buffer.new_tensor(values)
        paths = [np.concatenate([each.request.path.slots, each.slots]) for each in bursts]
        rows = np.repeat(np.arange(len(paths)), [*map(len, paths)])
        depths = np.concatenate([np.arange(len(path)) for path in paths])
        places = torch.from_numpy(np.stack([rows, np.concatenate(paths), depths])).to(self.holds.device)
        self.holds.zero_()[places[0], places[1]] = True
        self.slot_depths[places[1]] = places[2]

    def block_mask(self, queries: int, window: int | None) -> BlockMask:
        holds, slot_depths, depths = self.holds, self.slot_depths, self.depths

        def sees(row: Tensor, head: Tensor, query: Tensor, slot: Tensor) -> Tensor:
            distance = depths[row] - slot_depths[slot]
            is_ancestor = holds[row, slot] & (distance >= 0)
            return is_ancestor & (distance < window) if window else is_ancestor

        return BlockMask.from_kv_blocks(
            self.page_counts,
            self.pages,
            BLOCK_SIZE=(BLOCK, PAGE),
            mask_mod=sees,
            seq_lengths=(queries, len(slot_depths)),
            compute_q_blocks=False,
        )


class _FixedBatch:
    """One token for each row. It is also that pass's recurrence, which stands still in a row that ended."""

    def __init__(self, rows: _Rows, cache: PrefixCache, states: States | None, attention: Attention) -> None:
        self.tokens, self.positions = rows.tokens[None], (rows.depths + rows.shifts)[None]
        self.recurrence = self
        self._rows, self._cache, self._states, self._attention = rows, cache, states, attention
        self._mask = functools.cache(rows.block_mask)
        self._layers_seen = self._scans_seen = 0

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        new = (each[0].transpose(0, 1).to(value.dtype) for each in (key, value))
        stored = self._cache.store(self._rows.slots, self._layers_seen, *new)
        self._layers_seen += 1
        keys, values = (each.transpose(0, 1)[None] for each in stored)
        # The heads that share a key are its queries. The decoding kernel would take only a power of two.
        queries = query[0].transpose(0, 1).unflatten(1, (keys.shape[1], -1)).to(keys.dtype).contiguous()
        mask = self._mask(queries.shape[2], window)
        output: Tensor = self._attention(queries, keys, values, block_mask=mask, scale=scale)
        return output.flatten(1, 2)[None]

    def scan(self, kernel: Kernel, *inputs: Tensor) -> Tensor:
        assert self._states
        layer, rows = self._scans_seen, self._rows
        self._scans_seen += 1
        first = None if (table := self._states.table(layer)) is None else table.index_select(0, rows.states)
        output, last = kernel([each[:, None] for each in inputs], rows.is_running[:, None], first)
        table = self._states.table(layer, last)
        assert table is not None
        table.index_copy_(0, rows.states, last)[0].zero_()  # idle rows have written there
        return output[:, 0]


class GraphRunner:
    """`preparer` gives a function that makes steps quicker to repeat, and may run them to do so."""

    def __init__(
        self,
        network: Network,
        preparer: Callable[[], Prepare],
        attention: Attention = dense_attention,
        chooser: Callable[..., tuple[Tensor, Tensor]] = choose,
    ) -> None:
        self._network = network
        self._preparer = preparer
        self._attention = attention
        self._choose = chooser
        self._rounded: dict[str, Tensor] = {}
        self._rounded_root: int | None = None
        self.forget_steps()

    def decode(
        self, bursts: Sequence[Burst], cache: PrefixCache, states: States | None = None
    ) -> list[list[tuple[int, float]]]:
        """Return each request's next tokens and logprobs. Its path must hold all but its last token."""
        requests, device = [each.request for each in bursts], self._network.device
        self._round_weights(requests[0])
        requests[0].source.weights.activate()
        rows, step = self._step_for(requests, cache, states)
        rows.load(bursts)
        slots = np.full((len(bursts[0].slots), len(rows.slots)), IDLE_SLOT)
        times = np.ones((len(slots), *rows.times.shape), np.float32)
        for row, burst in enumerate(bursts):
            slots[:, row] = burst.slots
            times[:, row] = burst.request.random.standard_exponential(times[:, row].shape)
        history = []
        for own in zip(*(torch.from_numpy(each).to(device) for each in (slots, times)), strict=True):
            rows.slots[:], rows.times[:] = own
            step()
            history.append((rows.tokens.clone(), rows.logprobs.clone()))
        tokens, logprobs = (
            torch.stack(each, 1)[: len(bursts)].tolist() for each in zip(*history, strict=True)
        )
        return [[*zip(*own, strict=True)] for own in zip(tokens, logprobs, strict=True)]

    def forget_steps(self) -> None:
        """All go together: destroying one CUDA graph can free a workspace that its neighbours use."""
        self._steps = weakref.WeakKeyDictionary[Weights, dict[tuple[int, bool], Step]]()
        self._prepared: list[Step] = []
        self._prepare: Prepare | None = None
        self._rows: dict[int, _Rows] = {}
        self._addresses: list[int] = []

    def _step_for(
        self, requests: Sequence[Request], cache: PrefixCache, states: States | None
    ) -> tuple[_Rows, Step]:
        if self._addresses != _addresses(cache, states) or len(self._prepared) >= _MAX_PREPARED:
            self.forget_steps()
        count, truncates = shape = bucket(len(requests)), any(each.truncates for each in requests)
        if count not in self._rows:
            self._rows[count] = _Rows(count, cache.size, self._network.vocabulary_size, self._network.device)
        rows, steps = self._rows[count], self._steps.setdefault(requests[0].source.weights, {})
        if shape not in steps:
            for buffer in (rows.is_running, rows.states, rows.depths, rows.shifts):  # so that it can be run
                buffer.zero_()
            rows.slots.fill_(IDLE_SLOT)
            self._prepare = self._prepare or self._preparer()
            steps[shape] = self._prepare(lambda: self._step(rows, truncates, cache, states))
            self._prepared.append(steps[shape])
            self._addresses = _addresses(cache, states)
        return rows, steps[shape]

    def _step(self, rows: _Rows, truncates: bool, cache: PrefixCache, states: States | None) -> None:
        batch = _FixedBatch(rows, cache, states, self._attention)
        every_row = torch.arange(len(rows.tokens), device=self._network.device)
        logits = self._network.tree_logits(batch, every_row, self._rounded)
        limits = (rows.top_k, rows.top_p) if truncates else None
        rows.tokens[:], rows.logprobs[:] = self._choose(logits, rows.temperatures, rows.times, limits)
        rows.depths += rows.is_running
        rows.is_running &= (rows.tokens[:, None] != rows.stops).all(1)

    def _round_weights(self, request: Request) -> None:
        """Autocast would round every matrix again for each token. An adapter's base never changes."""
        root = request.source.root if isinstance(request.source.weights, FullWeights) else 0
        if self._network.bfloat16 and root != self._rounded_root:
            self._rounded_root = root
            for name, layer in self._network.module.named_modules():
                is_rounded = isinstance(layer, torch.nn.Linear) and layer not in self._network.unrounded
                if is_rounded and layer.weight.dtype == torch.float32:
                    if (key := f"{name}.weight") not in self._rounded:
                        self._rounded[key] = torch.empty_like(layer.weight, dtype=torch.bfloat16)
                    self._rounded[key].copy_(layer.weight)


def _addresses(cache: PrefixCache, states: States | None) -> list[int]:
    """A graph holds these and the cache's size, so it is stale once a cache has grown or been freed."""
    tensors = [*(each for layer in cache.layers for each in layer), *(states.tables if states else ())]
    return [cache.size, *(number for each in tensors for number in (each.data_ptr(), len(each)))]


def _padded(lists: Sequence[list[int]], length: int, filler: int) -> list[list[int]]:
    return [each + [filler] * (length - len(each)) for each in lists]
