"""One sample in progress, and how its next token is chosen."""

import itertools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from toolgym.errors import InfrastructureError
from toolgym_agent import Sample, SamplingParams
from toolgym_agent.image_tokens import content_keys
from toolgym_agent.sampling import Routing
from toolgym_trainer.modeling.image_layout import ImageLayout
from toolgym_trainer.modeling.softmax import tempered
from toolgym_trainer.modeling.weights import Weights
from toolgym_trainer.samplers.engine.cache import Path

_roots = itertools.count(-1, -1)


@dataclass(eq=False)
class Source:
    """Weights to sample from. `root` is where the cache keeps what they computed, and is no slot's number."""

    weights: Weights
    version: int = 0
    root: int = field(default_factory=_roots.__next__)

    def renew(self, version: int) -> None:
        self.version, self.root = version, next(_roots)


class Request:
    """It draws from its own random stream, so its tokens do not depend on the rest of the batch."""

    def __init__(
        self,
        source: Source,
        prompt: Sequence[int],
        params: SamplingParams,
        decode: Callable[[list[int]], str],
    ) -> None:
        self.source = source
        self.tokens = list(prompt)
        self.keys = content_keys(prompt)  # what the cache knows its tokens by
        self.layout: ImageLayout | None = None
        self.params = params
        self.random = np.random.default_rng(params.seed % 2**64)
        self.future: Future[Sample] = Future()
        self.path = Path()  # in the fast engine's cache
        self.routed = 0  # how many of its tokens have a recorded routing
        self._routing: list[Routing] = []
        self._decode = decode
        self._logprobs: list[float] = []
        self._versions: list[int] = []

    @property
    def remaining(self) -> int:
        return self.params.max_tokens - len(self._logprobs)

    @property
    def truncates(self) -> bool:
        return bool(self.params.top_k) or self.params.top_p < 1

    def add_routing(self, routing: Routing) -> None:
        self._routing.append(routing)
        self.routed += len(routing)

    def append(self, token: int, logprob: float) -> None:
        """Add a sampled token, and deliver the sample if that ends it."""
        if not math.isfinite(logprob):
            self.fail(InfrastructureError("the model's output is not finite, so its weights have diverged"))
            return
        self.tokens.append(token)
        self.keys.append(token)
        self._logprobs.append(logprob)
        self._versions.append(self.source.version)
        stopped = token in self.params.stop_tokens or self._ends_with_stop_string()
        if (stopped or not self.remaining) and self.future.set_running_or_notify_cancel():
            sampled = self.tokens[-len(self._logprobs) :]
            routing = np.concatenate(self._routing) if self._routing else None
            self.future.set_result(Sample(sampled, self._logprobs, self._versions, not stopped, routing))

    def fail(self, error: Exception) -> None:
        if not self.future.done() and self.future.set_running_or_notify_cancel():
            self.future.set_exception(error)

    def _ends_with_stop_string(self) -> bool:
        if not (stops := self.params.stop_strings):
            return False
        longest = max(len(stop.encode()) for stop in stops)  # a token is a byte or more
        span = min(longest + 1, len(self._logprobs))
        tail = self._decode(self.tokens[-span:])
        return any(stop in tail for stop in stops)


def sample_next(requests: Sequence[Request], logits: Tensor) -> None:
    """Give each request a token from its row of the (requests, vocabulary) logits."""
    for temperature in {request.params.temperature for request in requests}:
        rows = [row for row, request in enumerate(requests) if request.params.temperature == temperature]
        scaled = tempered(logits if len(rows) == len(requests) else logits[rows], temperature)
        chances = scaled.softmax(-1)
        if temperature == 0:
            tokens = scaled.argmax(-1, keepdim=True)
        else:
            for place, row in enumerate(rows):
                if requests[row].truncates:
                    chances[place] = _truncated(scaled[place], requests[row].params)
            side = race_side(chances.shape[1])
            times = np.stack([requests[row].random.standard_exponential((2, side)) for row in rows])
            tokens = _draw(chances, torch.from_numpy(times).to(chances))
        chosen = chances.gather(-1, tokens).log()
        for row, [token], [logprob] in zip(rows, tokens.tolist(), chosen.tolist(), strict=True):
            requests[row].append(token, logprob)


def choose(
    logits: Tensor, temperatures: Tensor, times: Tensor, limits: tuple[Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """What `sample_next` draws, with no branch on the host: tokens and logprobs.

    `limits` are each row's top-k, or 0, and top-p.
    """
    is_greedy = temperatures[:, None] == 0
    logprobs = (logits.float() / temperatures[:, None].masked_fill(is_greedy, 1)).log_softmax(-1)
    if limits:
        logprobs = torch.where(is_greedy, logprobs, _truncated_rows(logprobs, *limits))
    tokens = torch.where(is_greedy, logprobs.argmax(-1, keepdim=True), _draw(logprobs.exp(), times))
    return tokens[:, 0], logprobs.gather(-1, tokens)[:, 0]


def race_side(vocabulary: int) -> int:
    return math.isqrt(vocabulary - 1) + 1


def _truncated(logits: Tensor, params: SamplingParams) -> Tensor:
    """Keep the `top_k` likeliest tokens, and of those the fewest that hold `top_p` of their probability."""
    best, tokens = logits.topk(min(params.top_k or len(logits), len(logits)))
    chances = best.softmax(-1)
    kept = best.masked_fill(chances.cumsum(-1) - chances >= params.top_p, -torch.inf)
    return torch.zeros_like(logits).scatter(-1, tokens, kept.softmax(-1))


def _truncated_rows(logprobs: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    best, tokens = logprobs.sort(descending=True)
    ranks, top_k, top_p = torch.arange(best.shape[1], device=best.device), top_k[:, None], top_p[:, None]
    best = best.masked_fill((ranks >= top_k) & (top_k > 0), -torch.inf)
    chances = best.softmax(-1)
    kept = best.masked_fill((chances.cumsum(-1) - chances >= top_p) & (top_p < 1), -torch.inf)
    return torch.empty_like(logprobs).scatter(-1, tokens, kept.log_softmax(-1))


def _draw(probabilities: Tensor, times: Tensor) -> Tensor:
    """(rows, vocabulary) to (rows, 1), by an exponential race among blocks of tokens and then within one.

    A race changes its winner only at a near tie. Searching the cumulative sum instead would let the rounding
    that depends on a row's batch pick a neighbouring token, and a seeded run would not repeat.
    `times` is (rows, 2, side).
    """
    vocabulary, side, times = probabilities.shape[1], times.shape[2], times.clamp(min=1e-30)
    whole = (vocabulary - 1) // side * side
    sums = (
        probabilities[:, :whole].unflatten(1, (whole // side, side)).sum(-1),
        probabilities[:, whole:].sum(1, True),
    )
    block = (torch.cat(sums, 1) / times[:, 0, : whole // side + 1]).argmax(-1, keepdim=True)
    members = block * side + torch.arange(side, device=block.device)
    tokens = members.clamp(max=vocabulary - 1)
    within = probabilities.gather(1, tokens) * (members < vocabulary)
    return tokens.gather(1, (within / times[:, 1]).argmax(-1, keepdim=True))
