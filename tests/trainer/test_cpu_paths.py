"""A CPU's fast paths against their twins, and the precision that a run chooses there."""

import asyncio
import json
import math
import platform
import random

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from learning import assert_alike, family, gradients_of
from sampling import PROMPT, conversation, sample, scored
from support import make_tokenizer, tiny_module
from toolgym_trainer import AdamParams, LoraParams, make_backend, train
from toolgym_trainer.hardware import precision
from toolgym_trainer.modeling import logits
from toolgym_trainer.modeling.fast_paths import blocks, cpu, onednn, packed, rounding
from toolgym_trainer.modeling.fast_paths.native import attention, layers, library, products, update
from toolgym_trainer.modeling.tree import Span, TreeBatch

pytestmark = pytest.mark.anyio
needs_gcc = pytest.mark.skipif(not library.can_compile(), reason="the C kernels need Linux and gcc")
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])


@pytest.fixture
def as_if_large(monkeypatch):
    for module in (packed, blocks):
        monkeypatch.setattr(module, "MIN_WEIGHTS", 0)


def packed_products(model):
    return model.engine._network.forget_copies.__self__._products


async def assert_samples_agree(model, plain):
    found, expected = [
        await asyncio.gather(*(conversation(each, seed) for seed in range(8))) for each in (model, plain)
    ]
    assert found == [(tokens, pytest.approx(logprobs, abs=2e-4)) for tokens, logprobs in expected]


@needs_gcc
@pytest.mark.parametrize("lora", [None, LoraParams(rank=4, output=True)], ids=["full", "lora"])
@pytest.mark.parametrize("architecture", ["llama", "mistral", "qwen2", "qwen3", "gemma4_text", "qwen3_moe"])
async def test_the_c_kernels_change_no_token_through_updates(
    open_backend, as_if_large, caplog, architecture, lora
):
    models = [await open_backend(architecture, device="cpu", plain=each).open(lora) for each in (False, True)]
    network = models[0].engine._network
    assert network.sampling_batch is attention.sampling_batch
    assert bool(getattr(network.blocks[0].forward, "kernels", None)) == (architecture in blocks.FAMILIES)
    for _ in range(2):
        await assert_samples_agree(*models)
        assert any(packed_products(models[0]).values())
        for model in models:
            await model.forward_backward(family(), "cross_entropy")
        assert not packed_products(models[0])
        assert_alike(*map(gradients_of, models), share=1e-3)
        await sample(models[0])  # it packs the weights that are about to change
        for model in models:
            await model.optim_step(AdamParams(learning_rate=1e-2, eps=1e-1))
    assert "Going on without" not in caplog.text


@pytest.mark.parametrize("lora", [None, LoraParams(rank=4)], ids=["full", "lora"])
@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma4_text"])
async def test_bfloat16_rounds_no_more_than_transformers(
    open_backend, as_if_large, caplog, architecture, lora
):
    settings = {"bfloat16": True}, {"bfloat16": True, "plain": True}, {"plain": True}
    models = [await open_backend(architecture, device="cpu", **each).open(lora) for each in settings]
    samples = await asyncio.gather(*(sample(models[0], max_tokens=30, seed=seed) for seed in range(8)))
    data = [scored(PROMPT, each) for each in samples]
    own, stock, exact = [
        np.array((await each.forward_backward(data, "cross_entropy")).logprobs) for each in models
    ]
    for found in (own, np.array([each.logprobs for each in samples])):
        assert 0 < np.abs(found - exact).mean() < 1.3 * np.abs(stock - exact).mean()
    own, stock, exact = (torch.cat([*map(torch.flatten, gradients_of(each).values())]) for each in models)
    assert (own - exact).norm() < 1.5 * (stock - exact).norm()
    assert "Going on without" not in caplog.text


def test_rounding_keeps_a_small_update_on_average():
    torch.manual_seed(0)
    weight = (0.9 * torch.rand(700, 300) + 1).mul(torch.randn(700, 300).sign()).bfloat16()
    assert torch.equal(rounding.dithered(weight.float()), weight)
    change = 2e-4 * torch.randn(700, 300).sign()
    assert torch.equal((weight + change).bfloat16(), weight)
    moved = rounding.dithered(weight + change).float() - weight
    if library.can_compile():
        assert torch.equal(update.dithered(weight + change), rounding.dithered(weight + change))
    assert (moved / change).mean() == pytest.approx(1, abs=0.05)
    assert ((moved * change >= 0).all(), moved.abs().max()) == (True, 2**-7)


async def test_a_small_step_in_bfloat16_changes_the_sampler_and_the_learner_as_in_float32(
    as_if_large, tmp_path
):
    tiny_module("llama", hidden_size=256, initializer_range=0.1).bfloat16().save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    gains = []
    for bfloat16 in (False, True):
        backend = make_backend("local", str(tmp_path), {"device": "cpu", "bfloat16": bfloat16})
        model = await backend.open()
        before = await sample(model, temperature=0, max_tokens=4)
        await model.forward_backward(data := [scored(PROMPT, before)], "cross_entropy")
        await model.optim_step(AdamParams(learning_rate=1e-5))
        after = (await sample(model, temperature=0, max_tokens=4)).logprobs, (await model.forward(data))[0]
        gains.append([sum(each) - sum(before.logprobs) for each in after])
        await backend.close()
    assert gains[1] == pytest.approx(gains[0], rel=0.2)


@pytest.mark.parametrize("fault", ["no compiler", "a compiler that fails", "no room"])
async def test_sampling_needs_neither_a_compiler_nor_packed_weights(
    open_backend, as_if_large, monkeypatch, caplog, fault
):
    for cached in (products._library, attention._library, update._library, layers.kernels_for):
        cached.cache_clear()
    if fault == "no compiler":
        monkeypatch.setenv("PATH", "")
    elif fault == "no room":
        monkeypatch.setattr(packed, "MAX_BYTES", 30_000)
    else:
        monkeypatch.setattr(library, "_FLAGS", "-fno-such-flag")
    await assert_samples_agree(
        *[await open_backend("qwen2", device="cpu", plain=each).open() for each in (False, True)]
    )
    assert ("gcc failed" in caplog.text) == (fault == "a compiler that fails" and library.can_compile())


async def test_loaded_weights_replace_the_packed_ones(open_backend, as_if_large, tmp_path):
    model = await open_backend(device="cpu").open()
    await model.save(tmp_path)
    before = await sample(model)
    await model.forward_backward([scored(PROMPT, before)], "cross_entropy")
    await model.optim_step(AdamParams(learning_rate=0.05))
    assert (await sample(model)).logprobs != pytest.approx(before.logprobs, abs=1e-2)
    await model.load(tmp_path)
    assert (await sample(model)).logprobs == pytest.approx(before.logprobs, abs=1e-5)


@pytest.mark.parametrize("bfloat16", [False, True])
@pytest.mark.parametrize("name", ["self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj"])
async def test_a_weight_that_is_not_a_number_is_noticed(open_backend, as_if_large, name, bfloat16):
    model = await open_backend(device="cpu", bfloat16=bfloat16).open()
    model.weights.parameters[f"model.layers.1.{name}.weight"].data[3, 3] = math.nan
    with pytest.raises(Exception, match="diverged"):
        await sample(model)


async def test_a_block_that_differs_from_llamas_is_left_as_it_is(open_backend, monkeypatch, caplog):
    mlp = type(tiny_module("llama").model.layers[0].mlp)
    monkeypatch.setattr(mlp, "forward", lambda layer, states, stock=mlp.forward: 2 * stock(layer, states))
    models = [await open_backend(device="cpu", plain=each).open() for each in (False, True)]
    assert "without fused blocks" in caplog.text
    await assert_samples_agree(*models)


@needs_gcc
@DTYPES
@pytest.mark.parametrize("flags", ["", " -mno-avx512f"], ids=["native", "avx2"])
def test_the_c_product_of_any_shape_is_the_plain_one(monkeypatch, dtype, flags):
    if not products.serves(dtype) or (flags and (dtype != torch.float32 or not onednn.SUPPORTED)):
        pytest.skip("this CPU has no such product")
    monkeypatch.setattr(library, "_FLAGS", library._FLAGS + flags)
    products._library.cache_clear()
    rng = random.Random(0)
    torch.manual_seed(0)
    for count in (*range(20), 191, 192, 193, 500):
        outputs, inputs = rng.choice([1, 16, 31, 32, 33, 100]), rng.choice([2, 24, 130])
        rows, weight, bias = (
            torch.randn(shape).to(dtype) for shape in ((1, count, inputs), (outputs, inputs), (outputs,))
        )
        expected = torch.nn.functional.linear(rows.double(), weight.double(), bias.double())
        assert_close(products.NativeProduct(weight, bias)(rows), expected.to(dtype), atol=1e-4, rtol=8e-3)
    products._library.cache_clear()


@needs_gcc
@DTYPES
@pytest.mark.parametrize(("heads", "key_heads", "widths"), [(7, 1, (64, 64)), (4, 4, (24, 10))])
def test_the_c_attention_has_the_blocks_results_and_gradients(monkeypatch, dtype, heads, key_heads, widths):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)  # for the number of parts
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    lengths = (1, 1), (2, 1), (9, 9), (256, 1), (257, 3), (700, 40)
    spans = [
        Span([0] * new, rng.permutation(800)[:length], owner) for owner, (length, new) in enumerate(lengths)
    ]
    query = 4 * torch.randn(1, heads, 55, widths[0])
    keys, values = (torch.randn(800, key_heads, width).to(dtype) for width in widths)
    inputs = [each.requires_grad_() for each in (query, keys, values)]
    for scale, window in ((None, None), (0.3, 5), (1.0, 300)):
        found, expected = (
            kind(spans, torch.device("cpu")).attend_to_slots(query, keys, values, scale, window)
            for kind in (attention.NativeBatch, TreeBatch)
        )
        assert_close(found, expected, atol=1e-4, rtol=8e-3 if dtype == torch.bfloat16 else 1e-4)
        gradient = torch.randn_like(found)
        for own, theirs in zip(
            *(torch.autograd.grad(each, inputs, gradient) for each in (found, expected)), strict=True
        ):
            assert (own - theirs).norm() < (2e-2 if dtype == torch.bfloat16 else 1e-4) * theirs.norm()


@needs_gcc
def test_the_c_swiglu_is_exact_over_its_whole_range():
    gates = torch.cat([torch.linspace(-100, 100, 9999), torch.tensor([-1e4, 1e4, math.nan])])
    found = layers.kernels_for(64, 2, torch.float32).swiglu(torch.cat([gates, gates * 0 + 2])[None, None])
    assert_close(found[0, 0], 2 * torch.nn.functional.silu(gates), atol=1e-12, rtol=1e-5, equal_nan=True)


@needs_gcc
def test_a_c_kernel_refuses_what_it_would_misread():
    kernels, states = layers.kernels_for(64, 2, torch.float32), torch.ones(1, 4, 8)
    for change in (states[:, :3], states.double(), torch.ones(1, 8, 4).mT):
        with pytest.raises(ValueError, match="a kernel needs"):
            kernels.add(states, change)
    paths, table = attention.Paths([Span([0], np.array([0, 5]))]), torch.ones(5, 1, 64)
    with pytest.raises(IndexError, match="slot 5"):
        attention.attend(torch.ones(1, 2, 64), table, table, paths, None, None)
    with pytest.raises(ArithmeticError):
        cpu.try_packing(lambda weight, bias: products.NativeProduct(weight, None), torch.float32)


@DTYPES
@pytest.mark.parametrize(
    "softmax", [None, pytest.param(update.NativeSoftmax(), marks=needs_gcc)], ids=["torch", "C"]
)
def test_target_scores_have_autograds_gradient(dtype, softmax):
    torch.manual_seed(0)
    values = torch.randn(30, 40_000).mul(3).index_fill(1, torch.tensor(7), 24).to(dtype).requires_grad_()
    rows, targets = np.array([29, 0, 0, 0, 14]), np.array([7, 7, 7, 9, 3])
    for factors in (torch.randn(5, 2), torch.randn(5, 2) * torch.tensor([1, 0])):
        logprobs = (values.double() / 1.3).log_softmax(-1)
        expected = torch.stack([logprobs[rows, targets], -(logprobs.exp() * logprobs).sum(-1)[rows]], 1)
        found = logits.target_scores(values.clone(), rows, targets, 1.3, softmax)
        assert_close(found, expected.float(), atol=1e-4, rtol=1e-5)
        gradients = [torch.autograd.grad((each * factors).sum(), values) for each in (found, expected)]
        assert_close(*gradients, atol=5e-5, rtol=8e-3)
    odd = torch.tensor([[0, -math.inf, 0], [0, math.nan, 0], [0, math.inf, 0]], dtype=dtype)
    ruled_out, *diverged = logits.target_scores(odd, np.arange(3), np.zeros(3, int), 1, softmax).tolist()
    assert (ruled_out, np.isnan(diverged).all()) == (pytest.approx([-math.log(2), math.log(2)]), True)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN's products are for x86")
@pytest.mark.parametrize("lora", [None, LoraParams(rank=4, output=True)], ids=["full", "lora"])
@pytest.mark.parametrize("checkpointing", [False, True])
async def test_onednn_changes_no_token_or_gradient(open_backend, monkeypatch, lora, checkpointing):
    sizes, product = [], onednn._product
    monkeypatch.setattr(packed, "MIN_WEIGHTS", 0)
    monkeypatch.setattr(packed, "MAX_BYTES", 0)
    monkeypatch.setattr(
        onednn, "_product", lambda *factors: sizes.append(len(factors[0])) or product(*factors)
    )
    settings = {"device": "cpu", "activation_checkpointing": checkpointing}
    models = [await open_backend("qwen2", plain=plain, **settings).open(lora) for plain in (False, True)]
    for _ in range(2):
        sizes.clear()
        assert len({tuple((await sample(model)).tokens) for model in models}) == 1
        for model in models:
            await model.forward_backward(family(count=20), "ppo")
        assert_alike(*map(gradients_of, models))
        for model in models:
            await model.optim_step(AdamParams(learning_rate=1e-2, eps=1e-1))
    assert min(sizes) < onednn._FEW_ROWS < max(sizes)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN's products are for x86")
@pytest.mark.parametrize("count", [0, 1, 7, 300, 9000])
@pytest.mark.parametrize("shape", [(1, 40), (40, 1), (200, 24), (24, 1000)])
def test_a_product_of_any_shape_has_the_plain_gradients(count, shape):
    torch.manual_seed(0)
    layer, rows = torch.nn.Linear(*shape), torch.randn(count, shape[0], requires_grad=True)
    for gradient in (torch.randn(count, shape[1]), torch.ones(()).expand(count, shape[1])):
        found, expected = (
            torch.autograd.grad(output, [rows, *layer.parameters()], gradient)
            for output in (onednn.linear(layer, rows), layer(rows))
        )
        assert_close(found, expected, rtol=1e-4, atol=1e-3)


@pytest.fixture
def cpu_with_bfloat16(monkeypatch):
    monkeypatch.setattr(precision, "cpu_has_bfloat16", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.mark.parametrize(
    ("architecture", "width", "overrides", "expected"),
    [
        ("llama", 512, [], True),
        ("qwen3", 512, ["lora.rank=4"], True),
        ("llama", 256, [], None),
        ("qwen3_moe", 512, [], None),
        ("llama", 512, ["backend.kwargs.bfloat16=false"], False),
        ("llama", 512, ["backend.kwargs.plain=true"], None),
        ("llama", 512, ["backend=fsdp"], None),
        ("llama", 512, ["sampler=vllm"], None),
    ],
)
def test_a_run_takes_bfloat16_where_it_gains(
    recipe, tmp_path, monkeypatch, cpu_with_bfloat16, architecture, width, overrides, expected
):
    tiny_module(architecture, hidden_size=width).config.save_pretrained(tmp_path)
    settings = recipe(f"model={tmp_path}", *overrides)
    assert precision.with_precision(settings, None).backend.kwargs.get("bfloat16") is expected
    monkeypatch.setattr(precision, "cpu_has_bfloat16", lambda: False)
    assert precision.with_precision(settings, None) == settings


@pytest.mark.parametrize("first", ["bfloat16", "float32", "version 1"])
def test_a_resumed_run_keeps_its_precision(recipe, tmp_path, monkeypatch, cpu_with_bfloat16, first):
    monkeypatch.setattr(precision, "MIN_WIDTH", 0)
    monkeypatch.setattr(precision, "cpu_has_bfloat16", lambda: first == "bfloat16")
    summaries = [train(recipe("steps=1"), run := tmp_path / "run")]
    if first == "version 1":
        (run / "checkpoints/step-000001/toolgym.json").write_text(json.dumps({"format": 1, "version": 1}))
    monkeypatch.setattr(precision, "cpu_has_bfloat16", lambda: first != "bfloat16")
    summaries.append(train(recipe("steps=2"), run, resume=True))
    summaries.append(train(recipe("steps=3"), tmp_path / "branch", branch_from=run))
    assert {"bfloat16" in each["backend"] for each in summaries} == {first == "bfloat16"}
    asked = recipe("steps=3", f"backend.kwargs.bfloat16={str(first != 'bfloat16').lower()}")
    assert ("bfloat16" in train(asked, run, resume=True)["backend"]) == (first != "bfloat16")
