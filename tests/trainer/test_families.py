"""Each family in the docs' table of models, against stock transformers and peft."""

import asyncio
import re
from pathlib import Path

import pytest
import torch
from peft import PeftModel

from learning import (
    HYBRID_PATH,
    assert_alike,
    family,
    flat,
    gradients_of,
    moving,
    require_exact_decoding,
    step_and_read_gradients,
    stock_gradients,
    stock_logprobs,
)
from sampling import PROMPT, conversation, sample, scored
from support import stock_model
from toolgym_trainer import AdamParams, LoraParams, make_backend
from toolgym_trainer.modeling.load import load_module
from toolgym_trainer.modeling.micro_batches import plan_micro_batches
from toolgym_trainer.samplers.engine.states import StateCache

pytestmark = pytest.mark.anyio

FAMILIES = {
    "llama": ("Llama", "fast"),
    "qwen2": ("Qwen2", "fast"),
    "qwen3": ("Qwen3", "fast"),
    "gpt2": ("GPT-2", "fast"),
    "granite": ("Granite", "fast"),
    "mistral": ("Mistral", "fast"),
    "gemma2": ("Gemma 2", "fast"),
    "gemma4_text": ("Gemma 4", "fast"),
    "gemma4": ("Gemma 4", "fast"),
    "mistral3": ("Mistral 3", "fast"),
    "qwen3_vl": ("Qwen3-VL", "fast"),
    "gemma4_moe": ("Gemma 4 MoE", "fast"),
    "qwen3_moe": ("Qwen3 MoE", "fast"),
    "glm4_moe": ("GLM-4 MoE", "fast"),
    "deepseek_v3": ("DeepSeek V3", "fast"),
    "gpt_oss": ("gpt-oss", "fast"),
    "qwen3_5": ("Qwen3.5", HYBRID_PATH),
    "qwen3_5_moe": ("Qwen3.5 MoE", HYBRID_PATH),
    "qwen3_next": ("Qwen3-Next", HYBRID_PATH),
    "lfm2": ("LFM2", HYBRID_PATH),
    "granitemoehybrid": ("Granite hybrid", HYBRID_PATH),
    "nemotron_h": ("Nemotron-H", HYBRID_PATH),
    "llama4_text": ("Llama 4", "padded"),
    "bloom": ("BLOOM", "padded"),
    "mamba": ("Mamba", "padded"),
}
HYBRIDS = ["qwen3_5", "lfm2", "granitemoehybrid"]
with_fast_hybrids = pytest.mark.skipif(HYBRID_PATH != "fast", reason="needs transformers 5.25")


def stock_of(base, saved, lora):
    if lora:
        return PeftModel.from_pretrained(stock_model(base), saved, is_trainable=True).eval()
    return stock_model(saved)


@with_fast_hybrids
def test_the_docs_list_these_families():
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    rows = re.findall(r"^\| [^|]+ \| ([^|]+) \| (fast|padded) \|$", page, re.MULTILINE)
    assert {(name, path) for names, path in rows for name in names.split(", ")} == {*FAMILIES.values()}


@pytest.mark.parametrize("architecture", FAMILIES)
@pytest.mark.parametrize("lora", [None, LoraParams(rank=4)], ids=["full", "lora"])
async def test_it_samples_learns_and_loads_as_stock_does(
    open_backend, tiny_model, tmp_path, architecture, lora
):
    backend = open_backend(architecture)
    model = await backend.open(lora)
    assert backend.description.endswith(f"{FAMILIES[architecture][1]} path")
    await model.forward_backward(family(1, count=3), "cross_entropy")
    await model.optim_step(AdamParams(learning_rate=0.01))
    await model.save(tmp_path)
    await (reopened := await open_backend(architecture).open(lora)).load(tmp_path)
    stock = stock_of(tiny_model(architecture), tmp_path, lora)

    logprobs, gradients = stock_gradients(stock, data := family(count=5))
    output = await reopened.forward_backward(data, "cross_entropy")
    assert flat(output.logprobs) == pytest.approx(logprobs, abs=2e-4)
    assert_alike(moving(gradients_of(reopened)), gradients, 2e-4)

    require_exact_decoding(architecture)
    prompts = [PROMPT, PROMPT, PROMPT[:-3], PROMPT[2:]]
    results = await asyncio.gather(
        *(sample(model, prompt, seed=seed, max_tokens=3 + seed) for seed, prompt in enumerate(prompts))
    )
    for prompt, result in zip(prompts, results, strict=True):
        assert result.logprobs == pytest.approx(
            stock_logprobs(stock, scored(prompt, result)).tolist(), abs=2e-4
        )


@pytest.mark.long
@pytest.mark.parametrize("lora", [None, LoraParams(rank=4)], ids=["full", "lora"])
async def test_every_family_learns_and_loads_on_two_ranks_as_stock_does(tiny_model, tmp_path, subtests, lora):
    """One pair of ranks takes them in turn, since starting it is most of the work."""
    backend = make_backend("fsdp", tiny_model("llama"), {"device": "cpu", "ranks": 2})
    try:
        for architecture, (_, path) in FAMILIES.items():
            with subtests.test(architecture):
                backend._name, backend._base = tiny_model(architecture), None
                model = await backend.open(lora)
                assert backend.description.endswith(f"{path} path")
                await model.forward_backward(family(1, count=3), "cross_entropy")
                await model.optim_step(AdamParams(learning_rate=0.01))
                await model.save(saved := tmp_path / architecture)
                await model.forward_backward(family(2, count=2), "cross_entropy")
                await model.optim_step(AdamParams(learning_rate=0.01))
                await model.load(saved)

                stock = stock_of(tiny_model(architecture), saved, lora)
                logprobs, gradients = stock_gradients(stock, data := family(count=5))
                output = await model.forward_backward(data, "cross_entropy")
                assert flat(output.logprobs) == pytest.approx(logprobs, abs=2e-4)
                _, found = await step_and_read_gradients(model, tmp_path / f"{architecture}-stepped")
                assert_alike(moving(found), gradients, 2e-4)
    finally:
        await backend.close()


@pytest.mark.parametrize("architecture", [*HYBRIDS, "bloom"])
@pytest.mark.parametrize("is_cramped", [False, True], ids=["roomy", "cramped"])
async def test_conversations_agree_with_the_reference_engine(open_backend, architecture, is_cramped):
    model = await open_backend(architecture, cache_tokens=120 if is_cramped else None).open()
    if is_cramped and architecture in HYBRIDS:
        model.engine._states = StateCache(3)
    models = model, await open_backend(architecture, plain=True).open()
    tuned, plain = [await asyncio.gather(*(conversation(each, seed) for seed in range(8))) for each in models]
    for (tokens, logprobs), (plain_tokens, plain_logprobs) in zip(tuned, plain, strict=True):
        assert tokens == plain_tokens
        assert logprobs == pytest.approx(plain_logprobs, abs=2e-4)


@with_fast_hybrids
@pytest.mark.parametrize("architecture", HYBRIDS)
async def test_a_hybrid_reads_a_prompt_once_and_then_only_what_is_new(open_backend, architecture):
    model, prompt = await open_backend(architecture).open(), [*range(100)]

    async def cost(prompt, **params):
        before = model.engine.tokens_computed
        result = await sample(model, prompt, max_tokens=4, **params)
        return model.engine.tokens_computed - before - 3, result.tokens

    first, said = await cost(prompt)
    assert (first, (await cost(prompt, seed=1))[0]) == (100, 1)
    assert (await cost([*prompt, *said, 7, 8]))[0] == 3
    # The state where a prompt leaves the others is found once, and kept.
    assert [(await cost([*prompt[:60], other, 5]))[0] for other in (200, 201)] == [62, 2]


@pytest.mark.parametrize("architecture", [*HYBRIDS, "gpt_oss"])
async def test_long_sequences_agree_with_recomputation_and_in_bfloat16(open_backend, architecture):
    data = family(count=4, longest=600)
    settings = {"activation_checkpointing": True}, {"plain": True}, {"bfloat16": True}
    models = [await open_backend(architecture, **each).open() for each in settings]
    outputs = [await model.forward_backward(data, "cross_entropy") for model in models]
    gradients = [{name: each.grad for name, each in model.weights.parameters.items()} for model in models]
    assert_alike(gradients[0], gradients[1], 2e-4)
    exact, rounded = (torch.tensor(flat(output.logprobs)) for output in outputs[1:])
    assert 0 < (exact - rounded).abs().mean() < 0.1
    assert len((await sample(models[2], max_tokens=3)).tokens) == 3


@pytest.mark.parametrize("is_version_1", [False, True])
async def test_an_adapter_on_mamba_layers_merges(open_backend, tmp_path, is_version_1):
    model = await open_backend("nemotron_h").open(LoraParams(rank=4))
    if is_version_1:  # it began every layer at random
        for name, each in model.weights.parameters.items():
            if "out_proj.lora_A" in name:
                each.data.normal_(std=0.1)
    await model.forward_backward(data := family(count=2), "cross_entropy")
    await model.optim_step(AdamParams(learning_rate=0.02))
    await model.save(tmp_path)
    assert ("out_proj" in (tmp_path / "adapter_config.json").read_text()) == is_version_1
    await (reopened := await open_backend("nemotron_h").open(LoraParams(rank=4))).load(tmp_path)
    merged = stock_logprobs(load_module(str(tmp_path)), data[0]).tolist()
    for each in (model, reopened):
        assert (await each.forward(data))[0] == pytest.approx(merged, abs=2e-4)


async def test_a_padded_model_samples_a_group_in_one_batch(open_backend):
    model, rows = await open_backend("bloom").open(), []
    model._learner._network.module.lm_head.register_forward_hook(lambda _, __, out: rows.append(out.shape[1]))
    await asyncio.gather(*(sample(model, seed=seed, max_tokens=40) for seed in range(8)))
    assert (max(rows), len(rows) < 2 * 40) == (8, True)


@pytest.mark.parametrize("longest", [0, 25, 1000])
def test_padded_micro_batches_keep_their_limits(longest):
    data = family(count=30)
    planned = flat(plan_micro_batches(data, 100, 2, longest))
    assert sorted(flat(each.numbers for each in planned)) == [*range(len(data))]
    shared = [
        [max(data[number].positions) for number in each.numbers] for each in planned if each.numbers[1:]
    ]
    assert bool(shared) == bool(longest)
    assert all(max(each) <= longest and len(each) * max(each) <= 100 for each in shared)
