"""AdamW, with its settings given at each step and its state in safetensors."""

import math
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn import Parameter

from toolgym.errors import InfrastructureError, InputError
from toolgym_trainer.backend import AdamParams


class Optimizer:
    def __init__(self, parameters: dict[str, Parameter]) -> None:
        self._parameters = parameters
        self._adam = torch.optim.AdamW(parameters.values(), fused=True)

    def step(self, adam: AdamParams) -> float:
        """Apply and clear the gradients, and return their norm. One that is not finite changes nothing."""
        parameters = list(self._parameters.values())
        try:
            norm = torch.nn.utils.get_total_norm([each.grad for each in parameters if each.grad is not None])
            if not math.isfinite(norm):
                raise InfrastructureError("the gradient is not finite, so the weights were left as they were")
            if 0 < adam.grad_clip_norm < norm:
                torch.nn.utils.clip_grads_with_norm_(parameters, adam.grad_clip_norm, norm)
            self._adam.param_groups[0].update(
                lr=adam.learning_rate,
                betas=(adam.beta1, adam.beta2),
                eps=adam.eps,
                weight_decay=adam.weight_decay,
            )
            self._adam.step()
        finally:
            self._adam.zero_grad()
        return float(norm)

    def reset(self) -> None:
        self._adam.zero_grad()
        self._adam.state.clear()

    def save(self, path: Path) -> None:
        named = ((name, self._adam.state.get(parameter, {})) for name, parameter in self._parameters.items())
        save_file({f"{name}/{key}": value for name, state in named for key, value in state.items()}, path)

    def load(self, path: Path) -> None:
        for entry, value in load_file(path).items():
            name, _, key = entry.rpartition("/")
            if name not in self._parameters:
                raise InputError(f"{path} holds the state of {name}, which this model lacks")
            parameter = self._parameters[name]
            self._adam.state[parameter][key] = value.to(parameter.device, copy=True)
