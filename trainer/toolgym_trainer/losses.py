"""The named losses. Each takes one datum's tensors, all of shape (positions,), and returns their sum."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor

from toolgym.errors import InputError, suggestion


def cross_entropy(current: Tensor, weights: Tensor) -> Tensor:
    return -(weights * current).sum()


def importance_sampling(current: Tensor, logprobs: Tensor, advantages: Tensor) -> Tensor:
    """The policy gradient, corrected for a sampler whose `logprobs` differ from the `current` ones."""
    return -((current - logprobs).exp() * advantages).sum()


def ppo(
    current: Tensor,
    logprobs: Tensor,
    advantages: Tensor,
    *,
    clip_low_threshold: float = 0.8,
    clip_high_threshold: float = 1.2,
) -> Tensor:
    """The clipped objective of Schulman et al. (2017), "Proximal Policy Optimization Algorithms"."""
    ratio = (current - logprobs).exp()
    clipped = ratio.clamp(clip_low_threshold, clip_high_threshold)
    return -torch.minimum(ratio * advantages, clipped * advantages).sum()


LOSSES: dict[str, Callable[..., Tensor]] = {
    loss.__name__: loss for loss in (cross_entropy, importance_sampling, ppo)
}


def bind_loss(name: str, settings: Mapping[str, float]) -> tuple[Callable[..., Tensor], Collection[str]]:
    """Return the named loss with its settings in place, and the names of the inputs that it takes."""
    if name not in LOSSES:
        raise InputError(f"there is no loss {name}; {suggestion(name, LOSSES)}")
    _, *parameters = inspect.signature(LOSSES[name]).parameters.values()
    known = {parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}
    if unknown := settings.keys() - known:
        raise InputError(f"the loss {name} has no setting {min(unknown)}")
    inputs = [parameter.name for parameter in parameters if parameter.name not in known]
    return functools.partial(LOSSES[name], **settings), inputs
