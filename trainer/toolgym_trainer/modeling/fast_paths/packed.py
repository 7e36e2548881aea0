"""Copies of the linear layers' weights for sampling, in the arithmetic's type and a kernel's layout.

A product of a few rows would otherwise spend as long on rounding and rearranging its weight as on the work.
Training has many rows, and needs the memory.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import Linear

from toolgym_trainer.modeling.fast_paths.rounding import Rounding

MIN_WEIGHTS = 2**16  # below this, setting a product up costs more than it saves
MAX_BYTES = 2**30  # of the copies that are not also rounded
Product = Callable[[Tensor], Tensor]
Pack = Callable[[Tensor, Tensor | None], Product]  # from a weight and a bias


class PackedWeights:
    """Each is made at its first use, and lasts until `forget`."""

    def __init__(self, dtype: torch.dtype, pack: Pack, rounded: Rounding) -> None:
        self._rounded = rounded if dtype == torch.bfloat16 else Tensor.detach
        self._dtype = dtype
        self._pack = pack
        self.forget()

    def forget(self) -> None:
        self._products: dict[tuple[Linear, ...], Product | None] = {}
        self._room = MAX_BYTES

    def product(self, layers: tuple[Linear, ...], rows: Tensor) -> Tensor | None:
        """Return the layers' outputs side by side, or None outside sampling and for want of room."""
        is_sampling = torch.is_inference_mode_enabled()
        if not is_sampling or torch.is_autocast_enabled("cpu") != (self._dtype == torch.bfloat16):
            return None
        if layers not in self._products:
            self._products[layers] = self._joined(layers)
        product = self._products[layers]
        return product(rows if rows.dtype == self._dtype else rows.to(self._dtype)) if product else None

    def _joined(self, layers: Sequence[Linear]) -> Product | None:
        if layers[0].in_features % 2:  # bfloat16 is multiplied in pairs
            return None
        if layers[0].weight.dtype == self._dtype:
            if (size := sum(layer.weight.nbytes for layer in layers)) > self._room:
                return None
            self._room -= size
        weights, bias = [self._rounded(layer.weight) for layer in layers], None
        if any(layer.bias is not None for layer in layers):
            biases = [torch.zeros(each.out_features) if each.bias is None else each.bias for each in layers]
            bias = torch.cat([*biases]).to(self._dtype)
        return self._pack(torch.cat(weights) if weights[1:] else weights[0], bias)


def linear(packed: PackedWeights, layer: Linear, otherwise: Product, inputs: Tensor) -> Tensor:
    outputs = packed.product((layer,), inputs)
    return otherwise(inputs) if outputs is None else outputs
