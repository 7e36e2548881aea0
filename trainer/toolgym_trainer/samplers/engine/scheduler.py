"""The engine's scheduler: continuous batching over a prefix cache."""

import functools
import traceback
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor

import numpy as np
import torch
from torch import Tensor

from toolgym_trainer.modeling.lora import Adapter, Share
from toolgym_trainer.modeling.network import Network
from toolgym_trainer.modeling.tree import Batch, Span, Store
from toolgym_trainer.samplers.engine.cache import PrefixCache
from toolgym_trainer.samplers.engine.request import Request, Source, sample_next
from toolgym_trainer.samplers.engine.states import StateCache

MAX_RUNNING = 256
MAX_NEW_PROMPT_TOKENS = {"cpu": 2048, "mps": 2048, "cuda": 8192}  # in a step


class Engine(ABC):
    """It serves every model of one base. Any thread may `submit`; the rest belongs to the models' thread."""

    def __init__(self, network: Network, thread: Executor) -> None:
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.tokens_computed = 0
        self._network = network
        self._thread = thread
        self._stepping = False

    def submit(self, request: Request) -> None:
        request.layout = self._network.layout_of(request.tokens)
        self.waiting.append(request)
        self._thread.submit(self._wake)

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    @torch.inference_mode()
    def step(self) -> None:
        """Read prompts, and give running requests their next tokens. A failure goes to those requests."""
        try:
            self._retire()
            self._advance()
            self._retire()
        except Exception as error:  # noqa: BLE001  their callers raise it
            # With none running, the waiting ones would meet the same failure for ever.
            failed = self.running or [self.waiting.popleft() for _ in range(len(self.waiting))]
            self.running = []
            for request in failed:
                self._release(request)
            self.drop_cache()
            traceback.clear_frames(error.__traceback__)  # they hold the step's tensors
            for request in failed:
                request.fail(error)

    def renew(self, source: Source, version: int) -> None:
        """After `source`'s weights change, requeue its running requests to prefill their tokens again."""
        source.renew(version)
        if isinstance(source.weights, Adapter):
            self._send_back([request for request in self.running if request.source is source])
        else:
            self.drop_cache()

    def drop_cache(self) -> None:
        self._send_back(self.running)

    def _send_back(self, requests: list[Request]) -> None:
        for request in requests:
            self._release(request)
        self.waiting.extendleft(reversed(requests))
        sent = set(requests)
        self.running = [request for request in self.running if request not in sent]

    def _wake(self) -> None:
        if not self._stepping:
            self._stepping = True
            self._thread.submit(self._take_a_turn)

    def _take_a_turn(self) -> None:
        """Run one step and then requeue, so that the learner can use the thread."""
        self.step()
        self._stepping = False
        if self.busy:
            self._wake()

    def _retire(self) -> None:
        requests, self.running = self.running, []
        for request in requests:
            if request.future.done():
                self._release(request)
            else:
                self.running.append(request)

    @abstractmethod
    def _release(self, request: Request) -> None: ...

    @abstractmethod
    def _advance(self) -> None:
        """Admit waiting requests, and bring the running ones nearer to their ends."""


class TreeEngine(Engine):
    """Requests join and leave between steps, and a step reads a chunk of prompts beside the running samples.

    Tokens that requests share are computed once, whether they come from a prompt, from an earlier turn, or
    from samples that have agreed so far. Requests for different adapters run in one batch.
    """

    def __init__(self, network: Network, thread: Executor, cache_tokens: int) -> None:
        super().__init__(network, thread)
        self._cache = PrefixCache(cache_tokens)
        self._max_running = MAX_RUNNING
        self._max_new_prompt_tokens = MAX_NEW_PROMPT_TOKENS[network.device.type]

    def drop_cache(self) -> None:
        super().drop_cache()
        self._cache.clear(keep_memory=self._keeps_memory())

    def _keeps_memory(self) -> bool:
        return False

    def _make_room(self) -> None:
        self._cache.make_room()

    def _release(self, request: Request) -> None:
        self._cache.release(request.path)

    def _advance(self) -> None:
        logits, row_of = self._read(self._schedule(unread=0), needs_logits=True)
        ready = [request for request in self.running if len(request.path) == len(request.keys)]
        if logits is not None and ready:
            rows = [row_of[request.path.tip] for request in ready]
            sample_next(ready, logits if rows == [*range(len(logits))] else logits[rows])

    def _schedule(self, unread: int) -> dict[Request, int]:
        """Admit requests, and extend each path towards all but `unread` tokens. Count each one's fresh slots.

        A prompt that does not fit in this step's chunk goes on in the next, before any other is admitted.
        """
        fresh, room = {}, self._max_new_prompt_tokens
        for request in self.running:
            is_sampling = len(request.path) >= len(request.keys) - 1
            fresh[request] = self._extend(request, unread, None if is_sampling else room)
            room -= 0 if is_sampling else fresh[request]
        promised = sum(map(self._still_needed, self.running))
        while room > 0 and self._may_admit(promised):
            self.running.append(request := self.waiting.popleft())
            fresh[request] = self._extend(request, unread, room)
            room -= fresh[request]
            promised += self._still_needed(request)
        return fresh

    def _extend(self, request: Request, unread: int, most_fresh: int | None) -> int:
        root, path, keys = request.source.root, request.path, request.keys
        fresh = self._cache.extend(root, path, keys[len(path) : len(keys) - unread], most_fresh)
        if request.layout and fresh:  # tokens that see each other are read together
            end = min(len(path) + int(request.layout.ahead_at([len(path) - 1])[0]), len(keys) - unread)
            fresh += self._cache.extend(root, path, keys[len(path) : end])
        return fresh

    def _still_needed(self, request: Request) -> int:
        tokens = len(request.keys) - len(request.path) + request.remaining
        return self._cache.whole_pages(max(tokens - len(request.path.spare), 0))

    def _may_admit(self, promised: int) -> bool:
        """Start only what can finish within the cache, so that no request is ever pushed out."""
        while self.waiting and self.waiting[0].future.done():
            self.waiting.popleft()
        if not self.waiting or len(self.running) >= self._max_running:
            return False
        request = self.waiting[0]
        held = self._cache.held_prefix(request.source.root, request.keys)
        needed = self._cache.whole_pages(len(request.tokens) - held + request.remaining)
        return not self.running or self._cache.held + promised + needed <= self._cache.capacity

    def _read(self, fresh: Mapping[Request, int], needs_logits: bool) -> tuple[Tensor | None, dict[int, int]]:
        """Compute what the paths lack. Return the logits after their tips, and each tip's row of those."""
        self.running.sort(key=lambda request: (request.source.root, request.keys))
        spans, slots = [], list[int]()
        tokens: Counter[Source] = Counter()
        for request, count in self._to_compute(fresh, needs_logits):
            path, end = np.array(request.path.slots), len(request.path)
            spans.append(Span(request.tokens[end - count : end], path, request.source.root, request.layout))
            tokens[request.source] += count
            slots += request.path.slots[-count:]
        if not spans:
            return None, {}
        self.tokens_computed += len(slots)
        self._make_room()
        store = functools.partial(self._cache.store, torch.tensor(slots, device=self._network.device))
        batch = self._batch(spans, store)
        row_of = {slot: row for row, slot in enumerate(slots)}
        tips = {each.path.tip: each.source for each in self.running if each.path and each.path.tip in row_of}
        rows = sorted(row_of[tip] for tip in tips)
        self._activate(tokens, Counter(tips.values()))
        with (routers := self._network.routers).recording(bool(routers.shape)):
            logits = self._network.tree_logits(batch, rows, spans=spans)
            if routers.shape:
                by_slot = self._cache.store_routing(slots, routers.chosen())
                for request in self.running:
                    request.add_routing(by_slot[request.path.slots[request.routed :].tolist()])
        return logits, {slots[row]: place for place, row in enumerate(rows)}

    def _to_compute(self, fresh: Mapping[Request, int], needs_logits: bool) -> Iterator[tuple[Request, int]]:
        """Yield the requests that have tokens to compute, and how many at the end of their paths."""
        computed = self._fresh_slots(fresh)
        for request in self.running:
            if fresh[request]:
                yield request, fresh[request]
            elif needs_logits and request.path.tip not in computed:  # the cache holds no logits
                computed.add(request.path.tip)
                yield request, 1

    def _batch(self, spans: list[Span], store: Store) -> Batch:
        return self._network.sampling_batch(spans, self._network.device, store, None)

    def _fresh_slots(self, fresh: Mapping[Request, int]) -> set[int]:
        return {slot for each in self.running for slot in each.path.slots[len(each.path) - fresh[each] :]}

    def _activate(self, tokens: Mapping[Source, int], rows: Mapping[Source, int]) -> None:
        """`tokens` counts each source's part of the batch, in order, and `rows` its part of the logits."""
        shares = [
            Share(each.weights, tokens[each], rows[each])
            for each in tokens
            if isinstance(each.weights, Adapter)
        ]
        if shares:
            shares[0].adapter.adapters.active = shares


class HybridEngine(TreeEngine):
    """For a model that also has recurrent layers. A request goes on from the last state on its path.

    States are kept where others are likely to go on: after a sample, for its next turn; before a prompt's
    last token, for the rest of its group; and where a prompt left the cached tokens.
    """

    def __init__(self, network: Network, thread: Executor, cache_tokens: int, states: int) -> None:
        super().__init__(network, thread, cache_tokens)
        self._states = StateCache(states)
        self._max_running = min(MAX_RUNNING, max(states * 3 // 4, 1))
        self._marks: list[int] = []

    def drop_cache(self) -> None:
        super().drop_cache()
        self._states = StateCache(self._states.capacity)

    def _release(self, request: Request) -> None:
        if request.path:
            self._states.mark(request.path.tip)
        super()._release(request)

    def _to_compute(self, fresh: Mapping[Request, int], needs_logits: bool) -> Iterator[tuple[Request, int]]:
        new = self._fresh_slots(fresh)
        self._states.forget(new)  # they may have been other tokens' slots
        computed: set[int] = set()
        self._marks = []
        for request in self.running:
            path = request.path.slots
            if not path or path[-1] in computed or (path[-1] in self._states and not needs_logits):
                continue
            start = len(path) - 1
            while start and path[start - 1] not in computed and path[start - 1] not in self._states:
                start -= 1
            computed.update(path[start:])
            before_last = path[start : len(request.keys) - 1]
            self._marks += [slot for slot in before_last if slot not in new][-1:]
            self._marks += before_last[-1:] if len(path) >= len(request.keys) - 1 else []
            yield request, len(path) - start

    def _batch(self, spans: list[Span], store: Store) -> Batch:
        tips = [request.path.tip for request in self.running if request.path]
        self._states.plan((span.parent for span in spans), tips, self._marks)
        return self._network.sampling_batch(spans, self._network.device, store, self._states)


def without_graphs(network: Network, thread: Executor, cache_tokens: int, states: int = 0) -> TreeEngine:
    if states:
        return HybridEngine(network, thread, cache_tokens, states)
    return TreeEngine(network, thread, cache_tokens)
