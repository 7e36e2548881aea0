"""A CPU's fast paths, and their trials against the reference path."""

import functools

import numpy as np
import torch
from torch import Tensor

from toolgym_trainer.modeling.fallback import FastPath, require_alike, require_same_gradients
from toolgym_trainer.modeling.fast_paths import onednn, packed, rounding
from toolgym_trainer.modeling.fast_paths.blocks import FusedBlock, can_fuse
from toolgym_trainer.modeling.fast_paths.native import attention, layers, products, update
from toolgym_trainer.modeling.fast_paths.native.library import can_compile
from toolgym_trainer.modeling.fast_paths.packed import PackedWeights
from toolgym_trainer.modeling.logits import target_scores
from toolgym_trainer.modeling.network import Network
from toolgym_trainer.modeling.shards import mesh_of
from toolgym_trainer.modeling.softmax import Softmax
from toolgym_trainer.modeling.support import Support
from toolgym_trainer.modeling.tree import AttentionShape, Span, TreeBatch
from toolgym_trainer.modeling.wrappers import text_modules

_SPANS = [Span([0, 1, 2], np.arange(3)), Span([1], np.array([0, 3]))]


def speed_up(network: Network, support: Support) -> None:
    """A small model gets only fused blocks, since it would not repay the compiler's second."""
    linear = [each for each in network.module.modules() if type(each) is torch.nn.Linear]
    large = [layer for layer in linear if layer.weight.numel() >= packed.MIN_WEIGHTS]
    if large and not network.bfloat16 and onednn.SUPPORTED and FastPath("oneDNN").passes(try_products):
        for layer in large:
            layer.forward = functools.partial(onednn.linear, layer)  # type: ignore[method-assign]
    if mesh_of(dict(network.module.named_parameters())):  # shards never sample, and cannot be tried yet
        return
    dtype, rounded = _dtype(network), rounding.dithered
    is_native = bool(large) and can_compile()
    if is_native and FastPath("the C kernels").passes(functools.partial(try_native_update, dtype)):
        network.softmax, rounded = update.NativeSoftmax(), update.dithered
    if large and network.bfloat16:
        for layer in linear:
            layer.forward = functools.partial(rounding.linear, rounded, layer)  # type: ignore[method-assign]
    weights = _pack_for_sampling(network, large, rounded) if large else None
    if not support.obstacle:
        fused = (
            _fuse_blocks(network, weights) if network.blocks and all(map(can_fuse, network.blocks)) else []
        )
        if is_native:
            _use_native_attention(network, support, fused)


def _pack_for_sampling(
    network: Network, large: list[torch.nn.Linear], rounded: rounding.Rounding
) -> PackedWeights | None:
    dtype = _dtype(network)
    has_onednn = onednn.SUPPORTED and (not network.bfloat16 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
    ways: list[tuple[str, packed.Pack, bool]] = [
        ("the C products", products.NativeProduct, products.serves(dtype)),
        ("oneDNN's packed weights", onednn.pack, has_onednn),
    ]
    for name, pack, is_there in ways:
        if is_there and FastPath(name).passes(functools.partial(try_packing, pack, dtype)):
            weights = PackedWeights(dtype, pack, rounded)
            network.forget_copies = weights.forget
            decoding = text_modules(network.module).values()  # a tower reads many rows at once
            for layer in {*large}.intersection(decoding):
                layer.forward = functools.partial(packed.linear, weights, layer, layer.forward)  # type: ignore[method-assign]
            return weights
    return None


def _fuse_blocks(network: Network, weights: PackedWeights | None) -> list[FusedBlock]:
    def run() -> tuple[Tensor, set[AttentionShape]]:
        batch = TreeBatch(_SPANS, network.device)
        with torch.no_grad(), network.exact():
            return network.tree_logits(batch, [2, 3]), batch.shapes_seen

    def trial() -> None:
        found, shapes = run()
        require_alike(found, expected, False)
        if shapes != expected_shapes:
            raise ArithmeticError("its attention has another shape or window")

    expected, expected_shapes = run()
    fused = [FusedBlock(block, weights) for block in network.blocks]
    for block, forward in zip(network.blocks, fused, strict=True):
        block.forward = forward
    if FastPath("fused blocks").passes(trial):
        return fused
    for block in network.blocks:
        del block.forward
    return []


def _use_native_attention(network: Network, support: Support, fused: list[FusedBlock]) -> None:
    def trial() -> None:
        for shape in support.attention_shapes:
            try_native_attention(shape, _dtype(network))
        if fused:
            (heads, width), (key_heads, _), *_ = next(iter(support.attention_shapes))
            for block in fused:
                block.kernels = layers.kernels_for(width, heads // key_heads, _dtype(network))
            _try_native_block(network, fused[0], width)

    if FastPath("the C attention").passes(trial):
        network.sampling_batch, network.training_batch = attention.sampling_batch, attention.training_batch
    network.forget_copies()


def _dtype(network: Network) -> torch.dtype:
    return torch.bfloat16 if network.bfloat16 else torch.float32


@torch.enable_grad()
def try_products() -> None:
    layer = torch.nn.Linear(24, 40, bias=False, device="meta")
    layer.weight = torch.nn.Parameter(_varied(40, 24))
    for count in (3, 300):
        rows = _varied(count, 24).cos().requires_grad_()
        require_same_gradients([onednn.linear(layer, rows), layer(rows)], [rows, layer.weight], False)


@torch.inference_mode()
def try_packing(pack: packed.Pack, dtype: torch.dtype) -> None:
    rows, weight, bias = (_varied(*shape).to(dtype) for shape in ((15, 24), (40, 24), (40,)))
    expected = torch.nn.functional.linear(rows.float(), weight.float(), bias.float())
    require_alike(pack(weight, bias)(rows), expected, dtype == torch.bfloat16)


@torch.enable_grad()
def try_native_attention(shape: AttentionShape, dtype: torch.dtype) -> None:
    *sizes, window = shape
    inputs = [
        _varied(1, heads, 4, width).roll(turn).to(dtype).requires_grad_()
        for turn, (heads, width) in enumerate(sizes)
    ]
    batches = (kind(_SPANS, torch.device("cpu")) for kind in (attention.NativeBatch, TreeBatch))
    outputs = [batch.attend(inputs[0], inputs[1], inputs[2], None, window) for batch in batches]
    require_same_gradients(outputs, inputs, dtype == torch.bfloat16)


@torch.enable_grad()
def try_native_update(dtype: torch.dtype) -> None:
    logits, places = _varied(3, 100).to(dtype).requires_grad_(), np.arange(3)
    scores = [
        target_scores(logits.clone(), places, places, 0.7, each()) for each in (update.NativeSoftmax, Softmax)
    ]
    require_same_gradients(scores, [logits], dtype == torch.bfloat16)
    if dtype == torch.bfloat16:
        require_alike(update.dithered(weight := _varied(300, 5)), rounding.dithered(weight), False)


@torch.inference_mode()
def _try_native_block(network: Network, block: FusedBlock, head_width: int) -> None:
    states = _varied(1, 4, network.module.get_input_embeddings().embedding_dim)
    angles = _varied(1, 4, head_width)
    with network.autocast():
        found, expected = (
            block(states, tree=kind(_SPANS, network.device), position_embeddings=(angles.cos(), angles.sin()))
            for kind in (attention.NativeBatch, TreeBatch)
        )
    require_alike(found - states, expected - states, network.bfloat16)


def _varied(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
