"""From the output layer to the targets' logprobs, with few tensors the size of the logits."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from toolgym_trainer.modeling.network import Network
from toolgym_trainer.modeling.softmax import LEAST_LOGPROB, Softmax, tempered

MAX_LOGITS = 2**27  # held at once: 512 MiB
Indices = NDArray[np.int64]
_TINY, _HUGE = 2.0**-20, 2.0**40  # where a cap changes nothing, and where it is all that is left


def target_scores(
    logits: Tensor, rows: Indices, targets: Indices, temperature: float, softmax: Softmax | None = None
) -> Tensor:
    """(targets, 2): `tempered_logprobs(logits, temperature)[rows, targets]`, and those rows' entropies.

    The backward pass overwrites `logits`.
    """
    places = (torch.as_tensor(each, device=logits.device) for each in (rows, targets))
    scores: Tensor = _TargetScores.apply(logits, *places, temperature or 1, softmax or Softmax())  # type: ignore[no-untyped-call]
    return scores


class _TargetScores(torch.autograd.Function):
    """Its gradient takes the logits' place, where autograd would make three more tensors of their size.

    With p as a row's probabilities and H its entropy, dH / dlogits = -p * (log(p) + H) / temperature.
    """

    @staticmethod
    def forward(
        context: Any, logits: Tensor, rows: Tensor, targets: Tensor, temperature: float, softmax: Softmax
    ) -> Tensor:
        log_sums, entropies = softmax.statistics(logits, temperature)
        logprobs = (tempered(logits[rows, targets], temperature) - log_sums[rows]).clamp_(LEAST_LOGPROB, 0)
        context.save_for_backward(logits, log_sums, entropies, logprobs, rows, targets)
        context.temperature, context.softmax = temperature, softmax
        return torch.stack([logprobs, entropies[rows]], 1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None]:
        logits, log_sums, entropies, logprobs, rows, targets = context.saved_tensors
        gradient, result = gradient / context.temperature, logits.detach()
        totals = gradient.new_zeros(len(logits), 2).index_add_(0, rows, -gradient)
        context.softmax.spread(result, log_sums, entropies, totals, context.temperature)
        # A likely target's two terms nearly cancel, so they are added before either is rounded.
        pairs, pair_of = (rows * logits.shape[1] + targets).unique(return_inverse=True)
        direct = gradient.new_zeros(len(pairs)).index_add_(0, pair_of, gradient[:, 0])[pair_of]
        factors = totals[rows, 0] + totals[rows, 1] * (logprobs + entropies[rows])
        result[rows, targets] = (direct + logprobs.exp() * factors).to(result.dtype)
        return result, None, None, None, None


@dataclass(frozen=True)
class LogitTransform:
    """What a model does after its output layer: `cap * tanh(scale * x / cap)`, on `width` logits."""

    width: int
    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.width < logits.shape[-1]:
            logits = logits[..., : self.width]
        if self.cap:
            return torch.tanh(logits.float() * (self.scale / self.cap)) * self.cap
        return logits if self.scale == 1 else logits.float() * self.scale


@torch.no_grad()
def find_logit_transform(network: Network) -> LogitTransform | None:
    """Put known values in place of the output layer's, and see what the model makes of them.

    Each family has its own names for a scale and a cap, so its config is no guide. Return None if the model
    follows another formula.
    """
    layer, known = network.module.get_output_embeddings(), []

    def replace(layer: torch.nn.Module, inputs: Any, output: Tensor) -> Tensor:
        values = torch.linspace(-100, 100, output.shape[-1], device=output.device)
        values[:2] = values.new_tensor([_TINY, _HUGE])
        known.append(values)
        return values.expand_as(output).clone()

    with layer.register_forward_hook(replace):
        found = network.reference_logits([0, 1])[-1]
    if len(known) != 1:
        return None
    scale, largest = float(found[0]) / _TINY, float(found[1])
    cap = None if math.isclose(largest, scale * _HUGE, rel_tol=1e-4) else largest
    transform = LogitTransform(len(found), 1.0 if math.isclose(scale, 1, rel_tol=1e-6) else scale, cap)
    return transform if torch.allclose(transform(known[0]), found, 1e-5, 1e-5) else None


@dataclass(frozen=True)
class ChunkedHead:
    """The output layer, applied to so few states at a time that their logits stay within `MAX_LOGITS`."""

    layer: torch.nn.Module
    transform: LogitTransform
    softmax: Softmax

    @property
    def chunk_rows(self) -> int:
        return max(MAX_LOGITS // self.transform.width, 1)

    def logits(self, states: Tensor) -> Iterator[Tensor]:
        """(rows, width) to chunks of (rows, vocabulary)."""
        return map(self._logits, states.split(self.chunk_rows))

    def target_scores(self, states: Tensor, rows: Indices, targets: Indices, temperature: float) -> Tensor:
        """As the function `target_scores`. The backward pass computes each chunk's logits again."""

        def scores(chunk: Tensor, rows: Indices, targets: Indices) -> Tensor:
            return target_scores(self._logits(chunk), rows, targets, temperature, self.softmax)

        chunk_of, within = np.divmod(rows, self.chunk_rows)
        pieces = [
            checkpoint(scores, chunk, within[own], targets[own], use_reentrant=False)
            for number, chunk in enumerate(states.split(self.chunk_rows))
            for own in [chunk_of == number]
        ]
        return torch.cat(pieces)[np.argsort(np.argsort(chunk_of, kind="stable"))]

    def _logits(self, states: Tensor) -> Tensor:
        return self.transform(self.layer(states[None]).squeeze(0))
