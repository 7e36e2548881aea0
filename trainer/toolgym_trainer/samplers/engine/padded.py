"""The engines that use a model's own attention and cache: in padded batches, or one request at a time."""

from concurrent.futures import Executor
from itertools import chain, islice

import numpy as np

from toolgym_trainer.modeling.network import Network, PaddedDecoder
from toolgym_trainer.samplers.engine.request import Request, sample_next
from toolgym_trainer.samplers.engine.scheduler import MAX_NEW_PROMPT_TOKENS, MAX_RUNNING, Engine

_PROMPT_STEPS = 4  # a batch reads its prompts at once, and may hold this many steps' worth


class PaddedEngine(Engine):
    """A batch cannot be joined. So it starts again when that at least doubles its requests.

    A request that may grow past `longest` tokens runs alone. With 0, this is the reference engine.
    """

    def __init__(self, network: Network, thread: Executor, cache_tokens: int, longest: int) -> None:
        super().__init__(network, thread)
        self._cache_tokens = cache_tokens
        self._longest = longest
        self._batch: list[Request] = []
        self._decoder: PaddedDecoder | None = None

    def _release(self, request: Request) -> None:
        """Its row stays until the batch ends."""

    def _send_back(self, requests: list[Request]) -> None:
        super()._send_back(requests)
        if not self.running:
            self._batch, self._decoder = [], None

    def _advance(self) -> None:
        while self.waiting and self.waiting[0].future.done():
            self.waiting.popleft()
        if self.waiting and (count := self._fitting()) >= 2 * len(self.running):
            self.running += [self.waiting.popleft() for _ in range(count - len(self.running))]
            self._batch, self._decoder = [*self.running], PaddedDecoder(self._network)
        if not self.running or not self._decoder:
            return
        self.running[0].source.weights.activate()
        before, running = self._decoder.tokens_computed, set(self.running)
        rows = [row for row, request in enumerate(self._batch) if request in running]
        with (routers := self._network.routers).recording(bool(routers.shape)):
            logits = self._decoder.next_logits(
                [each.tokens if each in running else None for each in self._batch]
            )
            by_row = np.split(routers.chosen(), len(self._batch)) if routers.shape else []
        for request, routing in zip(self._batch, by_row, strict=False):
            if request in running:  # its new tokens end its row
                request.add_routing(routing[request.routed - len(request.tokens) :])
        self.tokens_computed += self._decoder.tokens_computed - before
        sample_next(self.running, logits[rows])

    def _fitting(self) -> int:
        """How many of the running requests, and then of the waiting ones, could be one batch."""
        requests = [*islice(chain(self.running, self.waiting), MAX_RUNNING)]
        room = _PROMPT_STEPS * MAX_NEW_PROMPT_TOKENS[self._network.device.type]
        width = remaining = 0
        for count, request in enumerate(requests, 1):
            width, remaining = max(width, len(request.tokens)), max(remaining, request.remaining)
            fits = count * width <= room and count * (width + remaining) <= self._cache_tokens
            if not fits or width + remaining > self._longest or request.source is not requests[0].source:
                return max(count - 1, 1)
        return len(requests)
