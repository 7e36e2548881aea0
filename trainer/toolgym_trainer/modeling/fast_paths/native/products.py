"""A weight in the layout of products.c."""

import ctypes
import functools

import torch
from torch import Tensor
from torch.nn.functional import pad

from toolgym_trainer.modeling.fast_paths.native.library import address, can_compile, compiled


def serves(dtype: torch.dtype) -> bool:
    """With AMX, oneDNN's products in bfloat16 are quicker than any vector code."""
    cpu = torch.cpu.get_capabilities()
    return can_compile() and bool(
        dtype == torch.float32 or (cpu.get("avx512_bf16") and not cpu.get("amx_bf16"))
    )


@functools.cache
def _library(dtype: torch.dtype) -> ctypes.CDLL:
    return compiled("products", dtype, {"product": (4, 3, 0)})


class NativeProduct:
    """Called on rows, it gives `linear(rows, weight, bias)`. In bfloat16, the inputs' width must be even."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._dtype, (self._outputs, self._inputs) = weight.dtype, weight.shape
        self._product, columns = _library(weight.dtype).product, _library(weight.dtype).columns()
        padding = -self._outputs % columns
        words = (pad(weight, (0, 0, 0, padding)) if padding else weight.contiguous()).view(torch.int32)
        self._depth = words.shape[1]
        self._panels = words.view(-1, columns, self._depth).transpose(1, 2).contiguous()
        self._bias = pad(torch.zeros(self._outputs) if bias is None else bias.float(), (0, padding))
        self._addresses = (
            address(self._panels, torch.int32),
            address(self._bias, count=self._outputs + padding),
        )

    def __call__(self, rows: Tensor) -> Tensor:
        rows = rows.contiguous()
        outputs = rows.new_empty(*rows.shape[:-1], self._outputs)
        count = outputs.numel() // self._outputs
        inputs = address(rows, self._dtype, count * self._inputs)
        self._product(inputs, *self._addresses, outputs.data_ptr(), count, self._depth, self._outputs)
        return outputs
