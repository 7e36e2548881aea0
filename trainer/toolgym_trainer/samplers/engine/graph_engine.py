"""The engines that sample every token with the graph runner, and use prefix trees only to read prompts."""

from collections.abc import Sequence
from concurrent.futures import Executor

from toolgym_trainer.modeling.fallback import FastPath
from toolgym_trainer.modeling.network import Network
from toolgym_trainer.samplers.engine.cache import PrefixCache
from toolgym_trainer.samplers.engine.graph_runner import PAGE, Burst, GraphRunner, graph_stops
from toolgym_trainer.samplers.engine.request import Request
from toolgym_trainer.samplers.engine.scheduler import HybridEngine, TreeEngine

_BURST_TOKENS = 16
_FIRST_SLOTS = 2**16  # each size of the cache costs a compilation and a capture for each batch size


class GraphEngine(TreeEngine):
    """A step reads a chunk of prompts, each but for its last token. Once all are read, it decodes a burst.

    With requests for several adapters, it steps as a `TreeEngine`. So it does for good if the runner
    fails, even for want of memory.
    """

    def __init__(
        self,
        network: Network,
        thread: Executor,
        cache_tokens: int,
        runner: GraphRunner,
        path: FastPath,
        **options: int,
    ) -> None:
        super().__init__(network, thread, cache_tokens, **options)
        self._cache = PrefixCache(cache_tokens, PAGE)
        self._runner: GraphRunner | None = runner
        self._path = path

    def drop_cache(self) -> None:
        if self._runner and not self._keeps_memory():
            self._runner.forget_steps()
        super().drop_cache()

    def _keeps_memory(self) -> bool:
        """A small cache does, since capturing its graphs again would cost more."""
        return bool(self._runner) and self._cache.size <= self._cache.capacity // 4

    def _make_room(self) -> None:
        self._cache.make_room(max(_FIRST_SLOTS, 4 * self._cache.size))

    def _advance(self) -> None:
        if not self._runner or len({request.source for request in self.running}) > 1:
            super()._advance()
            return
        fresh = self._schedule(unread=1)
        self._read(fresh, needs_logits=False)
        is_all_read = sum(fresh.values()) < self._max_new_prompt_tokens
        if is_all_read and len({request.source for request in self.running}) == 1:
            try:
                self._decode(self._runner, min(_BURST_TOKENS, *(each.remaining for each in self.running)))
            except Exception as error:  # noqa: BLE001  whatever failed, the prefix tree remains
                self._path.give_up(error)
                self._runner = None
                self.drop_cache()  # it may have slots that were never filled

    def _decode(self, runner: GraphRunner, count: int) -> None:
        bursts = self._reserve(count)
        for burst, drawn in zip(bursts, runner.decode(bursts, self._cache), strict=True):
            self._take(burst.request, drawn)

    def _reserve(self, count: int) -> list[Burst]:
        bursts = [Burst(request, self._cache.reserve(request.path, count)) for request in self.running]
        self._make_room()
        self.tokens_computed += count * len(bursts)
        return bursts

    def _take(self, request: Request, drawn: Sequence[tuple[int, float]]) -> None:
        for token, logprob in drawn:
            if not request.future.done():
                request.append(token, logprob)
        self._cache.adopt(request.source.root, request.path, request.keys[len(request.path) : -1])


class HybridGraphEngine(GraphEngine, HybridEngine):
    """In a burst, each request has a state of its own, which then passes to the last token that it read."""

    def _decode(self, runner: GraphRunner, count: int) -> None:
        bursts = self._reserve(count)
        self._states.forget(slot for burst in bursts for slot in burst.slots)
        tips = [request.path.tip if request.path else None for request in self.running]
        rows = self._states.fork(tips, [burst.slots[0] for burst in bursts])
        bursts = [Burst(each.request, each.slots, row) for each, row in zip(bursts, rows, strict=True)]
        moves = {}
        for burst, drawn in zip(bursts, runner.decode(bursts, self._cache, self._states), strict=True):
            request, before = burst.request, len(burst.request.path)
            self._take(request, drawn)
            read = len(request.path) - before
            # After a stop that only the host knows, such as a string, the state has gone too far.
            has_stood_still = read == count or (read and request.tokens[-1] in graph_stops(request))
            moves[burst.slots[0]] = request.path.tip if has_stood_still else None
        self._states.move(moves)
