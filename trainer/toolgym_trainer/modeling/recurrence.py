"""Recurrences over a prefix tree: a token's state comes from its parent, not from the row before it.

The tree is cut into segments with no branch. Segments of one depth and of about one length form a wave,
which a kernel takes as a padded batch. Their last states are the first states of the next depth.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# From (segments, length, ...) inputs, which places are real, and first states (None for zeros), to the
# outputs and the states after the last real places.
Kernel = Callable[[list[Tensor], Tensor, Tensor | None], tuple[Tensor, Tensor]]
ROOT = -1  # the parent of a first token


class States(Protocol):
    """States that outlive a pass. Both mappings are from a slot to a row of a table, whose row 0 is zeros."""

    reads: Mapping[int, int]
    writes: Mapping[int, int]
    tables: list[Tensor]

    def table(self, layer: int, like: Tensor | None = None) -> Tensor | None:
        """A layer has no table until it is given a batch of states to be `like`."""


class _Segment(NamedTuple):
    row: int
    length: int
    parent: int
    end: int


@dataclass(frozen=True)
class _Wave:
    rows: Tensor  # (segments, length)
    is_real: Tensor
    parents: Tensor  # among the last states of the depth before
    kept: Tensor
    kept_in: Tensor


class Recurrence:
    """`runs` are the batch's rows in order, each as its parent's slot and its own slots."""

    def __init__(
        self, runs: Sequence[tuple[int, NDArray[np.int64]]], device: torch.device, states: States | None
    ) -> None:
        self.state_sizes: list[int] = []  # one for each call of `scan` so far
        self._states = states
        self._depths: list[list[_Wave]] = []
        self._device = device
        writes = states.writes if states else {}
        places = {ROOT: 0, **(states.reads if states else {})}
        padded_rows, size = np.empty(sum(len(slots) for _, slots in runs), np.int64), 0
        for segments in _by_depth(_segments(runs, writes)):
            by_length = defaultdict(list)
            for segment in segments:
                by_length[(segment.length - 1).bit_length()].append(segment)
            self._depths.append([self._wave(wave, places, writes) for wave in by_length.values()])
            places = {}
            for wave in by_length.values():
                longest = max(segment.length for segment in wave)
                for row, length, _, end in wave:
                    padded_rows[row : row + length] = range(size, size + length)
                    places[end], size = len(places), size + longest
        self._padded_rows = torch.from_numpy(padded_rows).to(device)

    def scan(self, kernel: Kernel, *inputs: Tensor) -> Tensor:
        """(rows, ...) in and out."""
        layer, outputs = len(self.state_sizes), []
        before = self._states.table(layer) if self._states else None
        for waves in self._depths:
            lasts = []
            for wave in waves:
                padded = [
                    each.index_select(0, wave.rows.flatten()).unflatten(0, wave.rows.shape) for each in inputs
                ]
                first = None if before is None else before.index_select(0, wave.parents)
                output, last = kernel(padded, wave.is_real, first)
                outputs.append(output.flatten(0, 1))
                lasts.append(last)
            for wave, last in zip(waves, lasts, strict=True):  # only now, since a row may be read and written
                if self._states and len(wave.kept) and (table := self._states.table(layer, last)) is not None:
                    table.index_copy_(
                        0, wave.kept_in, last if len(last) == len(wave.kept) else last[wave.kept]
                    )
            before = torch.cat(lasts) if len(lasts) > 1 and waves is not self._depths[-1] else lasts[0]
        self.state_sizes.append(lasts[0][0].numel())
        return torch.cat(outputs).index_select(0, self._padded_rows)

    def _wave(self, segments: list[_Segment], places: Mapping[int, int], writes: Mapping[int, int]) -> _Wave:
        starts, lengths = np.array([segment[:2] for segment in segments]).T[..., None]
        steps = np.arange(lengths.max())
        kept = [number for number, segment in enumerate(segments) if segment.end in writes]
        arrays = (
            starts + np.minimum(steps, lengths - 1),  # its own row, since another's might hold a NaN
            steps < lengths,
            np.array([places[segment.parent] for segment in segments]),
            np.array(kept, np.int64),
            np.array([writes[segments[number].end] for number in kept], np.int64),
        )
        return _Wave(*(torch.from_numpy(each).to(self._device) for each in arrays))


def _segments(runs: Sequence[tuple[int, NDArray[np.int64]]], kept: Mapping[int, int]) -> Iterator[_Segment]:
    cuts, row = {*kept, *(parent for parent, _ in runs)}, 0
    for parent, slots in runs:
        start = 0
        for end, slot in enumerate(slots.tolist(), 1):
            if slot in cuts or end == len(slots):
                yield _Segment(row + start, end - start, parent, slot)
                start, parent = end, slot
        row += len(slots)


def _by_depth(segments: Iterator[_Segment]) -> list[list[_Segment]]:
    depth_of: dict[int, int] = {}
    depths = defaultdict(list)
    for segment in segments:
        depth_of[segment.end] = depth_of.get(segment.parent, -1) + 1
        depths[depth_of[segment.end]].append(segment)
    return [*depths.values()]
