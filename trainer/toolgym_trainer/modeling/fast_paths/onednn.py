"""Linear layers by oneDNN, which torch has on x86 and does not use for float32."""

import platform
from typing import Any

import torch
from torch import Tensor

from toolgym_trainer.modeling.fallback import FastPath
from toolgym_trainer.modeling.fast_paths.packed import Product

SUPPORTED = platform.machine() == "x86_64"
_FEW_ROWS = 96
_MAX_TRANSPOSED = 2**23


def pack(weight: Tensor, bias: Tensor | None) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 32)  # the layout for about so many rows
    return lambda rows: torch.ops.mkldnn._linear_pointwise.default(rows, packed, bias, "none", [], "")


def linear(layer: torch.nn.Linear, inputs: Tensor) -> Tensor:
    rows = inputs.reshape(-1, layer.in_features)
    outputs: Tensor = (_Product.apply if torch.is_grad_enabled() else _product)(rows, layer.weight)
    if layer.bias is not None:
        outputs = outputs + layer.bias
    return outputs.view(*inputs.shape[:-1], layer.out_features)


def _onednn_product(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T`. oneDNN rearranges its second factor, which should be the smaller one."""
    multiply = torch.ops.mkldnn._linear_pointwise
    if len(rows) <= _FEW_ROWS and weight.is_contiguous():
        transposed = multiply(weight, rows.contiguous(), None, "none", [], "")
        result: Tensor = transposed.T.clone(memory_format=torch.contiguous_format)
    else:
        result = multiply(rows, weight, None, "none", [], "")
    return result


_product = FastPath("oneDNN").or_else(_onednn_product, lambda rows, weight: rows @ weight.T)


def _weight_gradient(gradient: Tensor, rows: Tensor) -> Tensor:
    """oneDNN needs its first factor transposed in memory. For logits, it is cheaper to transpose the rest."""
    if not len(rows):  # it refuses a sum of no rows
        return gradient.T @ rows
    if gradient.numel() > _MAX_TRANSPOSED:
        return _transposed(_product(_transposed(rows), gradient.T))
    return _product(_transposed(gradient), rows.T)


def _transposed(matrix: Tensor) -> Tensor:
    """torch copies a transposed matrix on one thread, and a tensor of three dimensions on all."""
    return matrix.T[None].contiguous()[0]


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(rows if context.needs_input_grad[1] else None, weight)
        return _product(rows, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        rows, weight = context.saved_tensors
        return (
            _product(gradient, weight.T) if context.needs_input_grad[0] else None,
            None if rows is None else _weight_gradient(gradient, rows),
        )
