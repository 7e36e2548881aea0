"""From the output layer to the targets' logprobs, with few tensors the size of the logits."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from toolgym_trainer.local.network import tempered_logprobs

Indices = NDArray[np.int64]


def target_logprobs(logits: Tensor, rows: Indices, targets: Indices, temperature: float) -> Tensor:
    """`tempered_logprobs(logits, temperature)[rows, targets]`."""
    places = (torch.as_tensor(each, device=logits.device) for each in (rows, targets))
    logprobs: Tensor = _TargetLogprobs.apply(logits, *places, temperature or 1)  # type: ignore[no-untyped-call]
    return logprobs


class _TargetLogprobs(torch.autograd.Function):
    """Its gradient takes the place of the distributions, where autograd would make two more of their size."""

    @staticmethod
    def forward(context: Any, logits: Tensor, rows: Tensor, targets: Tensor, temperature: float) -> Tensor:
        context.save_for_backward(distributions := tempered_logprobs(logits, temperature), rows, targets)
        context.temperature = temperature
        return distributions[rows, targets]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        distributions, rows, targets = context.saved_tensors
        gradient = gradient / context.temperature
        totals = gradient.new_zeros(len(distributions)).index_add_(0, rows, gradient)
        result = distributions.exp_().mul_(-totals[:, None])
        return result.index_put_((rows, targets), gradient, accumulate=True), None, None, None


class ChunkedHead(torch.nn.Module):
    """It gives each target's logprob at its row. The backward pass computes each chunk's logits again."""

    def __init__(
        self, layer: torch.nn.Module, rows: Indices, targets: Indices, temperature: float, chunk_rows: int
    ) -> None:
        super().__init__()
        self.layer = layer
        self._rows = rows
        self._targets = targets
        self._temperature = temperature
        self._chunk_rows = chunk_rows

    @contextmanager
    def in_place_of_the_layer(self, module: Any) -> Iterator[None]:
        """Inside the model's own forward pass, where FSDP has gathered the layer's weights."""
        module.set_output_embeddings(self)
        try:
            yield
        finally:
            module.set_output_embeddings(self.layer)

    def forward(self, states: Tensor) -> Tensor:
        """(1, rows, width) to (1, targets)."""
        chunk_of, within = np.divmod(self._rows, self._chunk_rows)
        pieces = [
            checkpoint(self._logprobs, chunk, within[own], self._targets[own], use_reentrant=False)
            for number, chunk in enumerate(states.split(self._chunk_rows, 1))
            for own in [chunk_of == number]
        ]
        return torch.cat(pieces)[np.argsort(np.argsort(chunk_of, kind="stable"))][None]

    def _logprobs(self, states: Tensor, rows: Indices, targets: Indices) -> Tensor:
        return target_logprobs(self.layer(states).squeeze(0).float(), rows, targets, self._temperature)
