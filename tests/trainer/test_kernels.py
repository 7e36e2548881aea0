"""The GPU's fast paths for training against their twins. They run on a CPU too, uncompiled."""

import asyncio
import ctypes
import resource

import pytest
import torch
from torch.nn.attention.flex_attention import create_mask, flex_attention
from torch.testing import assert_close

from learning import assert_alike, failing, family, flat, gradients_of
from sampling import PROMPT, sample
from support import ARCHITECTURES, tiny_module
from toolgym import InfrastructureError
from toolgym_trainer import Datum
from toolgym_trainer.modeling import scoring, tree
from toolgym_trainer.modeling.fallback import FastPath, is_out_of_memory
from toolgym_trainer.modeling.fast_paths import flex, kernels
from toolgym_trainer.modeling.load import load_module
from toolgym_trainer.modeling.network import Network
from toolgym_trainer.modeling.support import check_support
from toolgym_trainer.modeling.tree import TreeBatch
from toolgym_trainer.samplers.vllm.fleet import Fleet

pytestmark = pytest.mark.anyio


def test_opening_a_backend_and_a_fleet_leaves_the_process_as_it_was(monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", None)
    network = Network(tiny_module("llama", intermediate_size=4096), torch.device("cpu"), bfloat16=False)
    kernels.speed_up(network, check_support(network, plain=False))
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1000, before[1]))
    try:
        fleet = Fleet([], None, None)
        asyncio.run(fleet.start())
        during, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        asyncio.run(fleet.close())
        assert (during > 1000, resource.getrlimit(resource.RLIMIT_NOFILE)[0]) == (True, 1000)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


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


@pytest.mark.parametrize(("architecture", "norms"), [("qwen3", 9), ("gemma4_text", 28), ("gemma4", 40)])
async def test_fused_norms_change_no_gradient(open_backend, caplog, architecture, norms):
    models = [await open_backend(architecture, plain=plain).open() for plain in (False, True)]
    module = models[0]._learner._network.module
    norms *= hasattr(module.get_decoder().norm, "variance_epsilon")  # Gemma 4's has none in transformers 5.17
    assert (kernels.fuse_norms(module), caplog.text) == (norms, "")
    for model in models:
        await model.forward_backward(family(), "cross_entropy")
    assert_alike(*map(gradients_of, models), share=1e-3)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_architecture_opens_as_it_would_on_cuda(architecture):
    module = tiny_module(architecture)
    network = Network(module, torch.device("cpu"), bfloat16=False)
    expected = network.reference_logits(PROMPT)
    kernels.fuse_norms(module)
    assert_close(network.reference_logits(PROMPT), expected, rtol=0, atol=1e-3)


async def test_repeated_key_heads_change_no_token_or_gradient(open_backend, monkeypatch):
    monkeypatch.setattr(tree, "_SHARES_KEY_HEADS", set())
    models = [await open_backend("qwen3", plain=plain).open() for plain in (False, True)]
    assert len({tuple((await sample(model)).tokens) for model in models}) == 1
    for model in models:
        await model.forward_backward(family(), "cross_entropy")
    assert_alike(*map(gradients_of, models))


@pytest.mark.parametrize("checkpointing", [False, True])
async def test_a_norm_that_fails_in_use_costs_no_gradient(open_backend, monkeypatch, caplog, checkpointing):
    settings = {"activation_checkpointing": checkpointing}
    models = [await open_backend("qwen3", plain=plain, **settings).open() for plain in (False, True)]
    kernels.fuse_norms(models[0]._learner._network.module)
    for warnings in (0, 1):
        for model in models:
            await model.forward_backward(family(), "cross_entropy")
        assert_alike(*map(gradients_of, models))
        assert caplog.text.count("without a fused norm") == warnings
        monkeypatch.setattr(torch.nn.functional, "rms_norm", failing(None, 0))


@pytest.mark.parametrize("checkpointing", [False, True])
async def test_flex_attention_that_fails_on_one_kind_of_layer_costs_no_gradient(
    open_backend, caplog, checkpointing
):
    widths = []

    def attention(query, *others, **keywords):
        widths.append(query.shape[-1])
        if query.shape[-1] == 64 and query.shape[2] not in (1200, 1500):  # the trial's lengths
            raise RuntimeError("it cannot be compiled")
        return flex.dense_attention(query, *others, **keywords)

    settings = {"activation_checkpointing": checkpointing, "micro_batch_tokens": 4096}
    models = [await open_backend("gemma4_text", plain=plain, **settings).open() for plain in (False, True)]
    network, data = models[0]._learner._network, family(count=160, longest=200)
    kernels.use_flex_attention(network, check_support(network, plain=False), lambda: attention)
    for expected_widths in ({32, 64}, set()):
        widths.clear()
        for model in models:
            await model.forward_backward(data, "cross_entropy")
        assert_alike(*map(gradients_of, models), share=1e-3)
        assert ({*widths}, caplog.text.count("without FlexAttention")) == (expected_widths, 1)


def test_running_out_of_memory_is_not_blamed_on_a_fast_path():
    path = FastPath("a kernel")
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        path.or_else(lambda: torch.empty(2**50), lambda: None)()
    assert not path.failed
    assert not is_out_of_memory(InfrastructureError("vLLM did not start: CUDA out of memory"))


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


def test_flex_attentions_trial_passes_a_sound_kernel_and_no_other(tiny_model):
    network = Network(load_module(tiny_model("mistral")), torch.device("cpu"), bfloat16=False)
    kernels.try_flex(network, fit := check_support(network, plain=False), flex.dense_attention)
    with pytest.raises(ArithmeticError):
        kernels.try_flex(network, fit, lambda *given, **named: 1.01 * flex.dense_attention(*given, **named))
