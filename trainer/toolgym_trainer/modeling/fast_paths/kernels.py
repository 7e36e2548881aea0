"""Choosing a device's fast paths. The GPU's are here, with their trials against the reference path."""

import copy
import functools
from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toolgym_trainer.modeling.fallback import FastPath, require_alike, require_same_gradients
from toolgym_trainer.modeling.fast_paths import cpu, flex
from toolgym_trainer.modeling.network import Network
from toolgym_trainer.modeling.support import Support
from toolgym_trainer.modeling.tree import Batch, Span, TreeBatch

_MIN_FLEX_TOKENS = 1024  # below this, one block of plain attention holds a whole pass


def speed_up(network: Network, support: Support) -> None:
    """Before FSDP2 or an adapter takes the network."""
    if network.device.type == "cuda":
        fuse_norms(network.module)
        if support.is_plain_attention:
            use_flex_attention(network, support, flex.compiled_attention)
    elif network.device.type == "cpu":
        cpu.speed_up(network, support)


def fuse_norms(module: Any) -> int:
    """Give torch's one kernel to each layer that is a plain RMS norm, and return how many there were."""
    path, count = FastPath("a fused norm"), 0
    for layer in filter(_looks_like_an_rms_norm, module.modules()):
        if path.passes(functools.partial(_try_norm, layer)):
            layer.forward = path.or_else(functools.partial(_rms_norm, layer), layer.forward)
            count += 1
    return count


def _looks_like_an_rms_norm(layer: Any) -> bool:
    """A norm with no weight, as Gemma 4 has on its values, does not tell its width."""
    has_weight = getattr(layer, "weight", None) is not None
    return type(layer).__name__.endswith("RMSNorm") and hasattr(layer, "variance_epsilon") and has_weight


@torch.no_grad()
def _try_norm(layer: Any) -> None:
    """On a copy, since the layer's own weight may be a shard."""
    states = torch.linspace(-1, 2, len(layer.weight), device=layer.weight.device)[None]
    (layer := copy.deepcopy(layer)).weight = torch.nn.Parameter(states[0].cos())
    require_alike(_rms_norm(layer, states), layer(states), False)


def _rms_norm(layer: Any, states: Tensor) -> Tensor:
    return torch.nn.functional.rms_norm(
        states.float(), layer.weight.shape, layer.weight.float(), layer.variance_epsilon
    )


def use_flex_attention(
    network: Network, support: Support, make_attention: Callable[[], flex.Attention]
) -> None:
    path = FastPath("FlexAttention")

    def batch(spans: list[Span], device: torch.device) -> Batch:
        looks_ahead = any(span.layout and span.layout.ahead.any() for span in spans)
        if path.failed or looks_ahead or sum(len(span.tokens) for span in spans) < _MIN_FLEX_TOKENS:
            return TreeBatch(spans, device)
        return flex.GuardedBatch(spans, device, make_attention(), path)

    if path.passes(lambda: try_flex(network, support, make_attention())):
        network.training_batch = batch


def try_flex(network: Network, support: Support, attention: flex.Attention) -> None:
    """As training calls it, and at two lengths, so that whatever must be compiled is compiled here."""
    random = torch.Generator(network.device).manual_seed(0)
    dtype = torch.bfloat16 if network.bfloat16 else torch.float32
    for (*shapes, window), size, learns in product(support.attention_shapes, (1200, 1500), (True, False)):
        spans = [Span([0] * 900, np.arange(900)), Span([0] * (size - 900), np.r_[:500, 900:size])]
        inputs = [
            torch.randn(1, size, *shape, generator=random, device=network.device, dtype=dtype).requires_grad_(
                learns
            )
            for shape in shapes
        ]
        with torch.set_grad_enabled(learns):
            query, key, value = (each.transpose(1, 2) for each in inputs)
            batches = flex.FlexBatch(spans, network.device, attention), TreeBatch(spans, network.device)
            with network.autocast():
                found, expected = (each.attend(query, key, value, None, window) for each in batches)
            if learns:
                require_same_gradients([found, expected], inputs, network.bfloat16)
            else:
                require_alike(found, expected, network.bfloat16)
