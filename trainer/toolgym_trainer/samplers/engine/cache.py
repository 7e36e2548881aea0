"""The engine's keys and values: one slot for each token, shared by every sequence with the same prefix.

Slots are handed out, held and evicted in pages. A page is filled by one sequence, so that a kernel which
reads whole pages in place finds few keys of others there.
"""

import itertools
from array import array
from collections import Counter, OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from toolgym_agent.sampling import Routing

IDLE_SLOT = 0  # with pages of several slots, the first page is for the writes that nobody reads


@dataclass
class Path:
    """A sequence's slots from the root down, the pages that it holds, and the unfilled slots of its own."""

    slots: array = field(default_factory=lambda: array("q"))  # type: ignore[type-arg]
    pages: dict[int, None] = field(default_factory=dict)
    spare: deque[int] = field(default_factory=deque)

    def __len__(self) -> int:
        return len(self.slots)

    @property
    def tip(self) -> int:
        return int(self.slots[-1])


class PrefixCache:
    """A trie of tokens under each root. Sequences hold their pages; the others stay while there is room.

    Attributes:
        size: The slots in each layer's tensors, which grow towards `capacity` as they are needed.
        layers: Each layer's keys and values, as (size, heads, width).
    """

    def __init__(self, capacity: int, page_size: int = 1) -> None:
        self.capacity = capacity
        self.page_size = page_size
        self.size = 0
        self.layers: list[list[Tensor]] = []
        self._routing: Routing | None = None
        self._new_nodes = itertools.count()
        self.clear()

    def clear(self, *, keep_memory: bool = False) -> None:
        unused = self.page_size if self.page_size > 1 else 0
        # A node's number is never given again, so what hung below an evicted token cannot be found.
        self._children: dict[tuple[int, int], int] = {}  # (parent's node, token) to slot
        self._edges: list[tuple[int, int] | None] = [None] * unused  # the reverse
        self._nodes = [0] * unused
        self._holders: Counter[int] = Counter()
        self._released: OrderedDict[int, None] = OrderedDict()  # oldest first
        self._taken: list[int] = []
        if not keep_memory:
            self.size, self.layers, self._routing = 0, [], None

    @property
    def held(self) -> int:
        return len(self._holders) * self.page_size

    def whole_pages(self, tokens: int) -> int:
        return -(-tokens // self.page_size) * self.page_size

    def held_prefix(self, root: int, tokens: Sequence[int]) -> int:
        """How many of the first tokens some sequence holds already."""
        node = root
        for length, token in enumerate(tokens):
            slot = self._children.get((node, token))
            if slot is None or slot // self.page_size not in self._holders:
                return length
            node = self._nodes[slot]
        return len(tokens)

    def extend(self, root: int, path: Path, tokens: Sequence[int], most_fresh: int | None = None) -> int:
        """Add `tokens` to `path`, and return how many, at its end, are not cached and must be computed."""
        fresh = 0
        for token in tokens:
            edge = self._nodes[path.tip] if path else root, token
            if (slot := self._children.get(edge)) is None:
                if fresh == most_fresh:
                    break
                slot, fresh = self.reserve(path, 1)[0], fresh + 1
                self._link(edge, path.spare.popleft())
            self._hold(path, slot // self.page_size)
            path.slots.append(slot)
        return fresh

    def reserve(self, path: Path, count: int) -> list[int]:
        """Return slots for the next tokens of `path`, which need not be known yet."""
        while len(path.spare) < count:
            self._hold(path, page := self._take_page())
            path.spare += range(page * self.page_size, (page + 1) * self.page_size)
        return [*itertools.islice(path.spare, count)]

    def adopt(self, root: int, path: Path, tokens: Sequence[int]) -> None:
        """Add tokens that were computed in the reserved slots. Those that were cached give theirs back."""
        cached = len(path)
        self.extend(root, path, tokens, most_fresh=0)
        cached = len(path) - cached
        unused = [path.spare.popleft() for _ in range(cached)]
        self.extend(root, path, tokens[cached:])
        path.spare += unused

    def release(self, path: Path) -> None:
        for page in reversed(path.pages):  # so that a prefix outlasts what follows it
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                self._released[page] = None
        del path.slots[:]
        path.pages.clear()
        path.spare.clear()

    def make_room(self, least: int = 0) -> None:
        """Call it before a pass, once its slots are taken. Tensors that grow get `least` slots or more."""
        if self.size < (used := len(self._edges)):
            self.size = self.whole_pages(max(used, min(max(2 * used, least), self.capacity)))
            for layer in self.layers:
                layer[:] = [self._grown(each) for each in layer]
        if self.page_size > 1 and self.layers and self._taken:  # no mask keeps out a NaN that was left there
            pages = torch.tensor(self._taken, device=self.layers[0][0].device)
            for _, values in self.layers:
                values.unflatten(0, (-1, self.page_size)).index_fill_(0, pages, 0)
        self._taken = []

    def store(self, slots: Tensor, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Write a layer's (rows, heads, width) keys and values, and return those of every slot."""
        if layer == len(self.layers):
            self.layers.append([self._grown(key[:0]), self._grown(value[:0])])
        keys, values = self.layers[layer]
        return keys.index_copy_(0, slots, key), values.index_copy_(0, slots, value)

    def store_routing(self, slots: list[int], routing: Routing) -> Routing:
        """Write a mixture's choices for some slots, and return those of every slot."""
        table = routing[:0] if self._routing is None else self._routing
        if len(table) < self.size:
            table = np.resize(table, (self.size, *table.shape[1:]))
        table[slots], self._routing = routing, table
        return table

    def _grown(self, old: Tensor) -> Tensor:
        new = (old.new_zeros if self.page_size > 1 else old.new_empty)(self.size, *old.shape[1:])
        new[: len(old)] = old
        return new

    def _link(self, edge: tuple[int, int], slot: int) -> None:
        self._children[edge], self._edges[slot], self._nodes[slot] = slot, edge, next(self._new_nodes)

    def _hold(self, path: Path, page: int) -> None:
        if page not in path.pages:
            path.pages[page] = None
            self._holders[page] += 1
            self._released.pop(page, None)

    def _take_page(self) -> int:
        if len(self._edges) + self.page_size > self.capacity and self._released:
            page, _ = self._released.popitem(last=False)
            for slot in range(page * self.page_size, (page + 1) * self.page_size):
                if edge := self._edges[slot]:
                    del self._children[edge]
                    self._edges[slot] = None
        else:
            page = len(self._edges) // self.page_size
            self._edges += [None] * self.page_size
            self._nodes += [0] * self.page_size
        self._taken.append(page)
        return page
