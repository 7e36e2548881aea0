"""Each device's fast paths against their twins. The GPU's run on a CPU too, uncompiled and with no graph."""

import asyncio
import logging
import platform

import pytest
import torch
from torch.nn.attention.flex_attention import create_mask, flex_attention
from torch.testing import assert_close

from learning import assert_alike, family, flat
from sampling import PROMPT, conversation, sample, scored
from toolgym_trainer import AdamParams, Datum, LoraParams
from toolgym_trainer.local import backend, flex, kernels, products, scoring
from toolgym_trainer.local.engine import LaneEngine, TreeEngine
from toolgym_trainer.local.lanes import Lanes, bucket
from toolgym_trainer.local.network import Network
from toolgym_trainer.local.request import choose
from toolgym_trainer.local.self_check import check_tuned_path
from toolgym_trainer.local.tree import TreeBatch
from toolgym_trainer.local.weights import load_module

pytestmark = pytest.mark.anyio


@pytest.fixture
def in_lanes(monkeypatch):
    """Gives a CPU's backends the GPU's engine, and counts its bursts."""
    bursts, decode = [], Lanes.decode
    monkeypatch.setattr(Lanes, "decode", lambda *arguments: bursts.append(1) or decode(*arguments))
    monkeypatch.setattr(backend, "TreeEngine", kernels.make_engine)
    if not torch.cuda.is_available():
        monkeypatch.setattr(kernels, "graphs", lambda: lambda step: step() or step)
        monkeypatch.setattr(kernels, "compiled_choice", lambda: choose)
    return bursts


@pytest.mark.parametrize(
    ("architecture", "cache_tokens"), [("qwen3", None), ("gpt2", None), ("mistral", None), ("llama", 600)]
)
async def test_lanes_agree_with_the_plain_engine(open_backend, in_lanes, architecture, cache_tokens):
    model = await open_backend(architecture, cache_tokens=cache_tokens).open()
    plain = await open_backend(architecture, plain=True).open()
    in_lanes.clear()
    for seeds in (range(3), range(3, 24), range(24, 26)):
        found, expected = [
            await asyncio.gather(*(conversation(each, n) for n in seeds)) for each in (model, plain)
        ]
        assert [tokens for tokens, _ in found] == [tokens for tokens, _ in expected]
        assert flat(own for _, own in found) == pytest.approx(flat(own for _, own in expected), abs=1e-4)
    assert (len(in_lanes) > 3, model.engine._cache.held) == (True, 0)


async def test_a_burst_ends_at_a_stop_and_leaves_its_keys_to_the_next_turn(open_backend, in_lanes):
    model = await open_backend().open()
    whole = (await sample(model, max_tokens=40)).tokens
    last = next(place for place in range(20, 40) if whole[place] not in whole[:place])
    model = await open_backend().open()
    assert (await sample(model, max_tokens=40, stop_tokens=frozenset([whole[last]]))).tokens == whole[
        : last + 1
    ]
    before, prompt = model.engine.tokens_computed, [*PROMPT, *whole[: last + 1]]
    result = await sample(model, prompt, max_tokens=1)
    assert model.engine.tokens_computed - before == 1
    assert (await model.forward([scored(prompt, result)]))[0] == pytest.approx(result.logprobs, abs=1e-4)


@pytest.mark.parametrize("lora", [None, LoraParams(rank=4, output=True)], ids=["full", "lora"])
@pytest.mark.parametrize(("bfloat16", "gap"), [(False, 1e-4), (True, 0.1)])
async def test_lanes_follow_the_weights(open_backend, in_lanes, lora, bfloat16, gap):
    model = await open_backend("qwen2", bfloat16=bfloat16).open(lora)
    assert isinstance(model.engine, LaneEngine)
    for _ in range(3):
        result = await sample(model, max_tokens=20)
        (logprobs,) = (await model.forward_backward([scored(PROMPT, result)], "cross_entropy")).logprobs
        assert logprobs == pytest.approx(result.logprobs, abs=gap)
        await model.optim_step(AdamParams(learning_rate=0.02))


async def test_a_path_that_fails_its_trial_is_left_out(open_backend, in_lanes, monkeypatch, caplog):
    monkeypatch.setattr(kernels, "graphs", lambda: lambda step: step() or (lambda: None))
    with caplog.at_level(logging.WARNING):
        model = await open_backend().open()
    assert (type(model.engine), "without CUDA graphs" in caplog.text) == (TreeEngine, True)
    assert len((await sample(model)).tokens) == 8


def test_buckets_waste_a_third_at_most():
    assert sorted({bucket(size) for size in range(1, 65)}) == [8, 12, 16, 24, 32, 48, 64]
    assert all(size <= bucket(size) <= 1.5 * size for size in range(8, 5000))


def long_tree(seed):
    sequences = sorted([7] * 300 + datum.tokens for datum in family(seed, count=30, longest=500))
    return scoring._tree([Datum(tokens, [len(tokens) - 1]) for tokens in sequences])[0]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("window", [None, 50])
@pytest.mark.parametrize("seed", range(3))
def test_flex_attention_sees_what_blocks_see_and_skips_nothing_that_is_seen(seed, window):
    runs, cpu = long_tree(seed), torch.device("cpu")
    batch = flex.FlexBatch(runs, cpu, flex_attention)
    size, mask = batch.tokens.shape[1], batch.block_mask(window)
    inputs = [
        torch.randn(1, heads, size, 16, generator=torch.Generator().manual_seed(heads)) for heads in (4, 2, 2)
    ]
    assert_close(batch.attend(*inputs, 0.3, window), TreeBatch(runs, cpu).attend(*inputs, 0.3, window))
    padded = -(-size // flex.BLOCK) * flex.BLOCK
    tiles = (
        create_mask(mask.mask_mod, 1, 1, padded, padded, cpu)[0, 0]
        .unflatten(0, (-1, flex.BLOCK))
        .unflatten(2, (-1, flex.BLOCK))
    )
    for row in range(len(tiles)):
        partial = mask.kv_indices[0, 0, row, : mask.kv_num_blocks[0, 0, row]].tolist()
        whole = mask.full_kv_indices[0, 0, row, : mask.full_kv_num_blocks[0, 0, row]].tolist()
        assert {*tiles[row].any(0).any(1).nonzero()[:, 0].tolist()} <= {*partial, *whole} <= {*range(row + 1)}
        assert all(tiles[row, :, block].all() and block not in partial for block in whole)
    assert bool(mask.full_kv_num_blocks.any()) == (window is None)


@pytest.mark.parametrize("lora", [None, LoraParams(rank=4, output=True)], ids=["full", "lora"])
async def test_a_chunked_head_gives_the_same_logprobs_and_gradients(open_backend, monkeypatch, lora):
    monkeypatch.setattr(scoring, "MAX_LOGITS", 7 * 260)
    models = [await open_backend("qwen2", plain=plain).open(lora, value_head=True) for plain in (False, True)]
    rows = []
    layer = models[0]._learner._network.module.get_output_embeddings()
    layer.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[1]))
    data = [
        Datum(
            each.tokens,
            each.positions,
            each.inputs | dict.fromkeys(("returns", "value_weights"), [1.0] * len(each.positions)),
        )
        for each in family()
    ]
    for _ in range(2):
        found, expected = [await model.forward_backward(data, "ppo", temperature=0.7) for model in models]
        assert flat(found.logprobs) == pytest.approx(flat(expected.logprobs), abs=1e-4)
        assert_alike(
            *({name: each.grad for name, each in model.weights.parameters.items()} for model in models)
        )
        for model in models:
            await model.optim_step(AdamParams(learning_rate=1e-2, eps=1e-1))
    assert max(rows) == 7


async def test_a_model_that_scales_its_logits_keeps_them_whole(open_backend, monkeypatch):
    monkeypatch.setattr(scoring, "MAX_LOGITS", 7 * 260)
    tuned, plain = [
        await (await open_backend("granite", plain=plain).open()).forward(family()) for plain in (False, True)
    ]
    assert flat(tuned) == pytest.approx(flat(plain), abs=1e-4)


async def test_fused_norms_change_no_gradient(open_backend):
    models = [await open_backend("qwen3", plain=plain).open() for plain in (False, True)]
    assert kernels.fuse_norms(models[0]._learner._network.module) == 9
    for model in models:
        await model.forward_backward(family(), "cross_entropy")
    assert_alike(*({name: each.grad for name, each in model.weights.parameters.items()} for model in models))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("bfloat16", [False, True])
async def test_on_a_gpu_every_trial_passes(open_backend, caplog, bfloat16):
    model = await open_backend("qwen3", bfloat16=bfloat16).open()
    data = family(count=120, longest=500)
    found, expected = (
        await model.forward(data),
        await (await open_backend("qwen3", plain=True).open()).forward(data),
    )
    assert flat(found) == pytest.approx(flat(expected), abs=0.2 if bfloat16 else 1e-3)
    assert "trial failed" not in caplog.text


@pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN's products are for x86")
@pytest.mark.parametrize("lora", [None, LoraParams(rank=4, output=True)], ids=["full", "lora"])
@pytest.mark.parametrize("checkpointing", [False, True])
async def test_onednn_changes_no_token_or_gradient(open_backend, monkeypatch, lora, checkpointing):
    sizes, product = [], products._product
    monkeypatch.setattr(products, "MIN_WEIGHTS", 0)
    monkeypatch.setattr(
        products, "_product", lambda *factors: sizes.append(len(factors[0])) or product(*factors)
    )
    settings = {"device": "cpu", "activation_checkpointing": checkpointing}
    models = [await open_backend("qwen2", plain=plain, **settings).open(lora) for plain in (False, True)]
    for _ in range(2):
        sizes.clear()
        assert len({tuple((await sample(model)).tokens) for model in models}) == 1
        for model in models:
            await model.forward_backward(family(count=20), "ppo")
        assert_alike(*({name: each.grad for name, each in own.weights.parameters.items()} for own in models))
        for model in models:
            await model.optim_step(AdamParams(learning_rate=1e-2, eps=1e-1))
    assert min(sizes) < products._FEW_ROWS < max(sizes)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN's products are for x86")
@pytest.mark.parametrize("count", [0, 1, 7, 300, 9000])
@pytest.mark.parametrize("shape", [(1, 40), (40, 1), (200, 24), (24, 1000)])
def test_a_product_of_any_shape_has_the_plain_gradients(count, shape):
    torch.manual_seed(0)
    layer, rows = torch.nn.Linear(*shape), torch.randn(count, shape[0], requires_grad=True)
    for gradient in (torch.randn(count, shape[1]), torch.ones(()).expand(count, shape[1])):
        found, expected = (
            torch.autograd.grad(output, [rows, *layer.parameters()], gradient)
            for output in (products.linear(layer, rows), layer(rows))
        )
        assert_close(found, expected, rtol=1e-4, atol=1e-3)


def test_flex_attentions_trial_passes_a_sound_kernel_and_no_other(tiny_model, monkeypatch):
    """The CPU's FlexAttention has no backward pass, so a dense mask stands in for it."""

    def dense(query, key, value, block_mask, scale, enable_gqa):
        mask = create_mask(block_mask.mask_mod, 1, 1, query.shape[2], query.shape[2], "cpu")
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)

    network = Network(load_module(tiny_model("mistral")), torch.device("cpu"), bfloat16=False)
    monkeypatch.setattr(flex, "compiled_attention", lambda: dense)
    kernels._try_flex(network, fit := check_tuned_path(network))
    monkeypatch.setattr(
        flex, "compiled_attention", lambda: lambda *given, **named: 1.01 * dense(*given, **named)
    )
    with pytest.raises(ArithmeticError):
        kernels._try_flex(network, fit)
