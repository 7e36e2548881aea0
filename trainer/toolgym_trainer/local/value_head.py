"""A critic that shares the policy's network."""

import torch
from torch import Tensor
from torch.nn import Parameter


class ValueHead:
    """Linear in the last hidden state, scaled to length one so that one learning rate suits any model."""

    def __init__(self, width: int, device: torch.device) -> None:
        self._weight = Parameter(torch.zeros(width, device=device))
        self._bias = Parameter(torch.zeros(1, device=device))
        self.parameters = {"value_head.weight": self._weight, "value_head.bias": self._bias}

    def __call__(self, states: Tensor) -> Tensor:
        """(rows, width) to (rows,)."""
        return torch.nn.functional.normalize(states.float(), dim=-1) @ self._weight + self._bias
