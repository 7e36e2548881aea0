"""The kernels of layers.c, for one shape of attention. They have no backward pass."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from toolgym_trainer.modeling.fast_paths.native.library import address, compiled

_FUNCTIONS = {
    "rms_norm": (3, 2, 1),
    "add": (3, 1, 0),
    "swiglu": (2, 2, 0),
    "rotate": (8, 2, 1),
}


class Kernels:
    """`dtype` is that of the products and the cache. Other tensors are float32, and all are contiguous."""

    def __init__(self, key_width: int, group: int, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._key_width, self._group = key_width, group
        self._library = compiled("layers", dtype, _FUNCTIONS, KEY_WIDTH=key_width, GROUP=group)

    def rms_norm(self, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        output, width = torch.empty_like(states, dtype=self.dtype), states.shape[-1]
        tensors = address(states), address(weight, count=width), output.data_ptr()
        self._library.rms_norm(*tensors, states.numel() // width, width, epsilon)
        return output

    def add(self, states: Tensor, change: Tensor) -> Tensor:
        output, count = torch.empty_like(states), states.numel()
        self._library.add(address(states), address(change, self.dtype, count), output.data_ptr(), count)
        return output

    def swiglu(self, joined: Tensor) -> Tensor:
        _, rows, width = joined.shape
        output = joined.new_empty(1, rows, width // 2)
        self._library.swiglu(
            address(joined, self.dtype, 2 * output.numel()), output.data_ptr(), rows, width // 2
        )
        return output

    def rotate(
        self, joined: Tensor, cos: Tensor, sin: Tensor, norms: Sequence[Tensor], epsilon: float
    ) -> list[Tensor]:
        """(1, rows, all heads * width) to queries, keys and values, each (rows, heads, width)."""
        rows, width, group = joined.shape[1], self._key_width, self._group
        key_heads = joined.shape[2] // width // (group + 2)
        outputs = [torch.empty(rows, group * key_heads, width), *joined.new_empty(2, rows, key_heads, width)]
        self._library.rotate(
            address(joined, self.dtype, rows * (group + 2) * key_heads * width),
            *(address(each, count=rows * width) for each in (cos, sin)),
            *([address(each, count=width) for each in norms] or (None, None)),
            *map(Tensor.data_ptr, outputs),
            rows,
            key_heads,
            epsilon,
        )
        return outputs


kernels_for = functools.cache(Kernels)
