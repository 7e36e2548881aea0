"""Llama's decoder block in few operations, for a CPU, where each one costs a pass over memory.

It serves the families that have that block, and only on a prefix tree. transformers' own block is its twin.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear
from torch.nn.functional import silu

from toolgym_trainer.modeling.fast_paths.native.attention import NativeBatch, attend
from toolgym_trainer.modeling.fast_paths.native.layers import Kernels
from toolgym_trainer.modeling.fast_paths.packed import MIN_WEIGHTS, PackedWeights
from toolgym_trainer.modeling.tree import Batch

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_CLASSES = {f"{family.title()}DecoderLayer" for family in FAMILIES}


def can_fuse(block: Any) -> bool:
    if type(block).__name__ not in _CLASSES or block.mlp.config.hidden_act != "silu":
        return False
    return all(type(layer) is Linear for name, layer in block.named_modules() if name.endswith("_proj"))


class FusedBlock:
    """A block's `forward`. The residual stream, the norms and RoPE are in float32.

    With `kernels`, those do the work between the products in sampling.
    """

    def __init__(self, block: Any, packed: PackedWeights | None) -> None:
        attention, mlp = block.self_attn, block.mlp
        self.kernels: Kernels | None = None
        self._stock: Callable[..., Tensor] = block.forward
        self._qkv = _Projection((attention.q_proj, attention.k_proj, attention.v_proj), packed)
        self._output = _Projection((attention.o_proj,), packed)
        self._gate_up = _Projection((mlp.gate_proj, mlp.up_proj), packed)
        self._down = _Projection((mlp.down_proj,), packed)
        self._norms = block.input_layernorm, block.post_attention_layernorm
        self._bypassed = attention, mlp, *self._norms
        self._head_norms = (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else None
        self._width, self._scale = attention.head_dim, attention.scaling
        is_mistral = type(block).__name__.startswith("Mistral")
        self._window = getattr(attention.config if is_mistral else attention, "sliding_window", None)

    def __call__(self, states: Tensor, *others: Any, tree: Batch | None = None, **keywords: Any) -> Tensor:
        if tree is None:
            return self._stock(states, *others, **keywords)
        if any(part._forward_hooks for part in self._bypassed):
            return self._stock(states, *others, tree=tree, **keywords)
        states = states.float()
        if self.kernels and isinstance(tree, NativeBatch) and torch.is_inference_mode_enabled():
            return self._natively(self.kernels, states.contiguous(), tree, *keywords["position_embeddings"])
        query, key, value = (
            each.unflatten(2, (-1, self._width)) for each in self._qkv.apart(rms_norm(self._norms[0], states))
        )
        if self._head_norms:
            query, key = map(rms_norm, self._head_norms, (query.float(), key.float()))
        cos, sin = _signed(*keywords["position_embeddings"])
        query, key = (_Rotation.apply(each, cos, sin) for each in (query, key))  # type: ignore[no-untyped-call]
        query, key, value = (each.transpose(1, 2) for each in (query, key, value))
        attended = tree.attend(query, key, value, self._scale, self._window)
        states = states + self._output.joined(attended.flatten(2))
        gate, up = self._gate_up.apart(rms_norm(self._norms[1], states))
        return states + self._down.joined(silu(gate) * up)

    def _natively(
        self, kernels: Kernels, states: Tensor, tree: NativeBatch, cos: Tensor, sin: Tensor
    ) -> Tensor:
        (first, second), head_norms = self._norms, self._head_norms or ()
        joined = self._qkv.joined(kernels.rms_norm(states, first.weight.float(), first.variance_epsilon))
        weights = [each.weight.float() for each in head_norms]
        query, key, value = kernels.rotate(joined, *_signed(cos, sin), weights, first.variance_epsilon)
        attended, _ = attend(query, *tree.stored(key, value), tree.paths, self._scale, self._window)
        states = kernels.add(states, self._output.joined(attended.flatten(2)))
        joined = self._gate_up.joined(
            kernels.rms_norm(states, second.weight.float(), second.variance_epsilon)
        )
        return kernels.add(states, self._down.joined(kernels.swiglu(joined)))


@functools.lru_cache(1)  # every block of a pass gets the same two tensors
def _signed(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Return both as (1, rows, 1, width), with the first half of the sines negated."""
    first, second = sin.float().chunk(2, -1)
    return cos.float().contiguous()[:, :, None], torch.cat([-first, second], -1)[:, :, None]


class _Rotation(torch.autograd.Function):
    """RoPE on (1, rows, heads, width). A head's halves have the same angles, so the gradient turns back."""

    @staticmethod
    def forward(context: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        context.save_for_backward(cos, sin)
        return _turned(heads.float(), cos, sin, 1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = context.saved_tensors
        return _turned(gradient, cos, sin, -1), None, None


def _turned(heads: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    result = heads * cos
    for own, other, sines in zip(
        result.chunk(2, -1), heads.chunk(2, -1)[::-1], sin.chunk(2, -1), strict=True
    ):
        own.addcmul_(other, sines, value=direction)
    return result


class _Projection:
    """Linear layers with one input. In sampling they are one product, unless a hook adds an adapter."""

    def __init__(self, layers: tuple[Linear, ...], packed: PackedWeights | None) -> None:
        self._sizes = [layer.out_features for layer in layers]
        self._layers = layers
        self._packed = packed if sum(layer.weight.numel() for layer in layers) >= MIN_WEIGHTS else None

    def joined(self, rows: Tensor) -> Tensor:
        if (outputs := self._at_once(rows)) is not None:
            return outputs
        return torch.cat(self._each(rows), -1) if self._layers[1:] else self._each(rows)[0]

    def apart(self, rows: Tensor) -> list[Tensor]:
        outputs = self._at_once(rows)
        return self._each(rows) if outputs is None else [*outputs.split_with_sizes(self._sizes, -1)]

    def _at_once(self, rows: Tensor) -> Tensor | None:
        if not self._packed or any(layer._forward_hooks for layer in self._layers):
            return None
        return self._packed.product(self._layers, rows)

    def _each(self, rows: Tensor) -> list[Tensor]:
        rows = rows.bfloat16() if torch.is_autocast_enabled("cpu") else rows  # once, and not by each layer
        return [layer(rows) for layer in self._layers]


def rms_norm(layer: Any, states: Tensor) -> Tensor:
    weight, epsilon = layer.weight.float(), layer.variance_epsilon
    if not torch.is_grad_enabled():
        return (states * _inverse_rms(states, epsilon)).mul_(weight)
    result: Tensor = _RmsNorm.apply(states, weight, epsilon)  # type: ignore[no-untyped-call]
    return result


def _inverse_rms(states: Tensor, epsilon: float) -> Tensor:
    length = torch.linalg.vector_norm(states, dim=-1, keepdim=True)
    return torch.addcmul(_scalar(epsilon), length, length, value=1 / states.shape[-1]).rsqrt_()


@functools.cache
def _scalar(value: float) -> Tensor:
    return torch.tensor(value)


class _RmsNorm(torch.autograd.Function):
    """torch has a fused backward pass on a CPU only for a layer norm.

    With a mean of 0, that differs from an RMS norm's by one term: `scale * mean(gradient * weight)`.
    """

    @staticmethod
    def forward(context: Any, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        context.save_for_backward(states, weight, scale := _inverse_rms(states, epsilon))
        return (states * scale).mul_(weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        states, weight, scale = context.saved_tensors
        gradient, scale, wanted = gradient.contiguous(), scale.contiguous(), context.needs_input_grad[1]
        of_states, of_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient,
            states,
            weight.shape,
            torch.zeros_like(scale),
            scale,
            weight,
            None,
            [True, wanted, False],
        )
        return of_states.addcmul_(scale, gradient @ weight[:, None], value=1 / len(weight)), of_weight, None
