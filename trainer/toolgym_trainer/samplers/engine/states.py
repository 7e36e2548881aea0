"""The engine's recurrent states. One is as large as thousands of keys, so only some slots have one."""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping, Sequence

import torch
from torch import Tensor


class StateCache:
    """A running sequence has the state at its tip. A marked slot keeps its state while there is room."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.reads: Mapping[int, int] = {}
        self.writes: Mapping[int, int] = {}
        self._rows: OrderedDict[int, int] = OrderedDict()  # by slot, least recently used first
        self._marked: set[int] = set()
        self._free: list[int] = []
        self._size = 1  # row 0 is zeros
        self.tables: list[Tensor] = []

    def __contains__(self, slot: int) -> bool:
        return slot in self._rows

    def mark(self, slot: int) -> None:
        if slot in self._rows:
            self._marked.add(slot)

    def forget(self, slots: Iterable[int]) -> None:
        for slot in slots:
            if slot in self._rows:
                self._free.append(self._rows.pop(slot))
                self._marked.discard(slot)

    def plan(self, parents: Iterable[int], tips: Collection[int], marks: Collection[int]) -> None:
        """Prepare for a pass that starts from those `parents` that have states, and computes the others."""
        self.reads = {slot: self._rows[slot] for slot in parents if slot in self._rows}
        kept = dict.fromkeys([*marks, *tips])
        self.forget([slot for slot in self.reads if slot not in self._marked and slot not in kept])
        for slot in (*self.reads, *kept):
            if slot in self._rows:
                self._rows.move_to_end(slot)
        self.writes = {slot: self._row_for(slot, kept) for slot in kept}
        self._marked.update(marks)

    def fork(self, parents: Sequence[int | None], children: Sequence[int]) -> list[int]:
        """Give each child a copy of its parent's state, or zeros for None, and return their rows."""
        self.plan([slot for slot in parents if slot is not None], children, ())
        reads = [0 if slot is None else self.reads[slot] for slot in parents]
        writes = [self.writes[slot] for slot in children]
        if self.tables:
            sources, targets = torch.tensor([reads, writes], device=self.tables[0].device)
            for layer in range(len(self.tables)):
                table = self._with_room(layer)
                table.index_copy_(0, targets, table.index_select(0, sources))
        return writes

    def move(self, moves: Mapping[int, int | None]) -> None:
        """Hand states to other slots. One is dropped if its slot is None, or has a state already."""
        rows = [self._rows.pop(slot) for slot in moves]
        for row, slot in zip(rows, moves.values(), strict=True):
            if slot is None or slot in self._rows:
                self._free.append(row)
            else:
                self._rows[slot] = row

    def table(self, layer: int, like: Tensor | None = None) -> Tensor | None:
        if layer == len(self.tables):
            if like is None:
                return None
            self.tables.append(like.new_zeros(1, *like.shape[1:]))
        return self._with_room(layer)

    def _with_room(self, layer: int) -> Tensor:
        if len(old := self.tables[layer]) < self._size:
            size = max(self._size, min(2 * self._size, self.capacity + 1))
            self.tables[layer] = old.new_zeros(size, *old.shape[1:])
            self.tables[layer][: len(old)] = old
        return self.tables[layer]

    def _row_for(self, slot: int, kept: Collection[int]) -> int:
        if slot not in self._rows:
            if (
                not self._free
                and self._size > self.capacity
                and (oldest := next(iter(self._rows))) not in kept
            ):
                self.forget([oldest])
            if not self._free:
                self._free.append(self._size)
                self._size += 1
            self._rows[slot] = self._free.pop()
        return self._rows[slot]
