"""Images in the engine and the learner, against stock transformers given the same pixels."""

import asyncio
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from peft import PeftModel

from learning import assert_alike, flat, gradients_of, moving, step_and_read_gradients
from support import stock_model
from toolgym import InputError
from toolgym_agent import SamplingParams
from toolgym_agent.image_tokens import images_in
from toolgym_trainer import AdamParams, Datum, LoraParams, make_backend
from toolgym_trainer.modeling import tree
from toolgym_trainer.modeling.fallback import FastPath
from toolgym_trainer.modeling.fast_paths import flex
from toolgym_trainer.modeling.pretrained import inspect_model
from toolgym_trainer.samplers.engine.graph_engine import GraphEngine
from toolgym_trainer.samplers.engine.graph_runner import GraphRunner
from vision import SEEING, noise, saying, stock_image_logprobs, stock_processor

pytestmark = pytest.mark.anyio

MAIN_FAMILIES = ["idefics3", "qwen3_5", "gemma3", "gemma4_large"]


@pytest.fixture(params=["cpu", *["cuda"] * torch.cuda.is_available()])
async def opened(seeing_model, request):
    """A function that opens a tiny model, and returns it with its renderer."""
    backends = []

    async def open_model(architecture, lora=None, backend="local", **kwargs):
        kwargs = {"device": request.param, "bfloat16": False, **kwargs}
        backends.append(make_backend(backend, folder := seeing_model(architecture), kwargs))
        return await backends[-1].open(lora), inspect_model(folder).renderer()

    yield open_model
    for backend in backends:
        await backend.close()


def conversations(renderer):
    """Two turns with three images. They part at a reply, at a later image and at the first; one has none."""
    rng, data = random.Random(0), []
    for first, reply, second in (
        (0, "one", 1),
        (0, "two", 1),
        (0, "one", 2),
        (3, "one", 1),
        (None, "x", None),
    ):
        messages = [
            {"role": "user", "content": "Hello"} if first is None else saying("user", noise(first), "Look."),
            {"role": "assistant", "content": reply},
            saying("user", "And", *([] if second is None else [noise(second, 16, 32), noise(0)]), "?"),
        ]
        opening = len(renderer.prompt(messages[:1], []))
        tokens = renderer.prompt(messages, []) + rng.choices(range(256), k=4)
        positions = [opening - 1, opening, *range(len(tokens) - 4, len(tokens))]
        data.append(Datum(tokens, positions, {"weights": [rng.uniform(-1, 1) for _ in positions]}))
    return data


def stock_results(module, folder, data):
    processor = stock_processor(folder)
    logprobs = torch.cat([stock_image_logprobs(module, processor, datum) for datum in data])
    (-logprobs @ torch.tensor(flat(datum.inputs["weights"] for datum in data))).backward()
    gradients = {name.replace(".default", ""): each.grad for name, each in module.named_parameters()}
    return logprobs.tolist(), moving(gradients)


def of_the_language_model(gradients):
    names = {"language_model", "text_model", "lm_head"}
    return {name: each for name, each in gradients.items() if names & {*name.split(".")}}


def vision_of(model):
    return model.engine._network.vision


async def sample(model, prompt, seed=0, max_tokens=5):
    """Stock transformers refuses a sampled placeholder, so a rare seed that gives one is passed over."""
    while True:
        found = await model.sample(prompt, SamplingParams(max_tokens=max_tokens, seed=seed))
        if max(found.tokens[:-1], default=0) < 257:
            return found
        seed += 1000


def scored(prompt, found):
    return Datum(prompt + found.tokens, range(len(prompt), len(prompt) + len(found.tokens)))


@pytest.mark.parametrize("architecture", SEEING)
@pytest.mark.parametrize("weights", ["full", "lora", "tower too", "plain"])
async def test_logprobs_and_gradients_are_those_of_stock(
    opened, seeing_model, tmp_path, architecture, weights
):
    lora = LoraParams(rank=4) if weights == "lora" else None
    model, renderer = await opened(
        architecture, lora, train_vision=weights == "tower too", plain=weights == "plain"
    )
    data = conversations(renderer)
    await model.forward_backward(data, "cross_entropy")
    await model.optim_step(AdamParams(learning_rate=0.01))
    await model.save(tmp_path)
    stock = stock_model(seeing_model(architecture) if lora else tmp_path)
    stock = PeftModel.from_pretrained(stock, tmp_path, is_trainable=True).eval() if lora else stock

    logprobs, gradients = stock_results(stock, seeing_model(architecture), data)
    assert flat(await model.forward(data)) == pytest.approx(logprobs, abs=3e-4)
    output = await model.forward_backward(data, "cross_entropy")
    assert flat(output.logprobs) == pytest.approx(logprobs, abs=3e-4)
    assert (gradients.keys() == of_the_language_model(gradients).keys()) == bool(lora)
    expected = gradients if weights == "tower too" else of_the_language_model(gradients)
    assert_alike(moving(gradients_of(model)), expected, 3e-4)


@pytest.mark.parametrize("architecture", SEEING)
@pytest.mark.parametrize("plain", [False, True], ids=["fast", "plain"])
async def test_samples_over_several_turns_have_stocks_logprobs(opened, seeing_model, architecture, plain):
    model, renderer = await opened(architecture, plain=plain)
    stock, processor = stock_model(folder := seeing_model(architecture)), stock_processor(folder)

    async def play(seed, image):
        messages = [saying("user", image, "Look.") if image else {"role": "user", "content": "Hello"}]
        prompt = renderer.prompt(messages, [])
        for turn in range(3):
            found = await sample(model, prompt, seed, max_tokens=3 + seed)
            expected = stock_image_logprobs(stock, processor, scored(prompt, found))
            assert found.logprobs == pytest.approx(expected.tolist(), abs=3e-4)
            more = renderer.prompt([saying("user", "And", noise(10 + turn, 16, 32), "?")], [])
            prompt = prompt + found.tokens + more

    await asyncio.gather(*map(play, range(4), [noise(0), noise(0), noise(1), None]))


@pytest.mark.parametrize("architecture", MAIN_FAMILIES)
async def test_prompts_that_differ_only_in_their_image_share_nothing_from_there_on(opened, architecture):
    model, renderer = await opened(architecture)
    first, second = (renderer.prompt([saying("user", "See", noise(n), "and tell.")], []) for n in (0, 1))
    assert first == second
    start = first.index(renderer.require_images().placeholder)
    greedy = SamplingParams(max_tokens=1, temperature=0)
    await model.sample(first, greedy)
    before = model.engine.tokens_computed
    found = await model.sample(second, greedy)
    assert model.engine.tokens_computed - before >= len(second) - start
    fresh, _ = await opened(architecture)
    assert found.logprobs == pytest.approx((await fresh.sample(second, greedy)).logprobs, abs=1e-4)

    data = [Datum([*each, 5], [len(each)]) for each in (first, second)]
    together, alone = await model.forward(data), [(await fresh.forward([each]))[0] for each in data]
    assert flat(together) == pytest.approx(flat(alone), abs=1e-4)
    assert abs(together[0][0] - together[1][0]) > 1e-3


async def test_a_groups_image_is_encoded_once_for_sampling_and_learning(opened):
    model, renderer = await opened("idefics3")
    prompts = [renderer.prompt([saying("user", noise(n // 8), "Look.")], []) for n in range(16)]
    for _ in range(2):
        samples = await asyncio.gather(*(sample(model, each, seed) for seed, each in enumerate(prompts)))
        data = [scored(*pair) for pair in zip(prompts, samples, strict=True)]
        data = [Datum(each.tokens, each.positions, {"weights": [1.0] * 5}) for each in data]
        await model.forward_backward(data, "cross_entropy")
        await model.optim_step(AdamParams(learning_rate=0.01))
    assert vision_of(model).images_encoded == 2


async def test_features_are_forgotten_when_the_tower_changes(opened, seeing_model, tmp_path):
    trained, renderer = await opened("idefics3", train_vision=True)
    frozen, _ = await opened("idefics3")
    data, prompt = conversations(renderer), renderer.prompt([saying("user", noise(0), "Look.")], [])
    for model in (trained, frozen):
        await sample(model, prompt)
    await trained.forward_backward(data, "cross_entropy")
    await trained.optim_step(AdamParams(learning_rate=0.05))
    await trained.save(tmp_path)
    await frozen.load(tmp_path, optimizer=False)
    for model in (trained, frozen):
        found = await sample(model, prompt)
        expected = stock_image_logprobs(
            stock_model(tmp_path), stock_processor(tmp_path), scored(prompt, found)
        )
        assert found.logprobs == pytest.approx(expected.tolist(), abs=3e-4)


@pytest.mark.parametrize("architecture", ["qwen3_vl", "gemma3", "gemma4_large"])
async def test_images_survive_short_spans_a_small_cache_and_recomputation(
    opened, seeing_model, monkeypatch, architecture
):
    monkeypatch.setattr(tree, "_MAX_SPAN", 7)
    stock, processor = stock_model(folder := seeing_model(architecture)), stock_processor(folder)
    renderer = inspect_model(folder).renderer()
    prompts = [renderer.prompt([saying("user", noise(n), "Look.")], []) for n in (0, 1)]
    first_image_token = prompts[0].index(renderer.require_images().placeholder)
    room = len(prompts[0]) + 3  # so that only the start of the other prompt's image stays
    model, _ = await opened(architecture, cache_tokens=room, activation_checkpointing=True)
    for prompt in prompts * 2:
        before, found = model.engine.tokens_computed, await sample(model, prompt, max_tokens=1)
        expected = stock_image_logprobs(stock, processor, scored(prompt, found))
        assert found.logprobs == pytest.approx(expected.tolist(), abs=3e-4)
    assert 0 < model.engine.tokens_computed - before < len(prompt) - first_image_token

    logprobs, gradients = stock_results(stock, folder, data := conversations(renderer))
    assert flat((await model.forward_backward(data, "cross_entropy")).logprobs) == pytest.approx(
        logprobs, abs=3e-4
    )
    assert_alike(moving(gradients_of(model)), of_the_language_model(gradients), 3e-4)


async def test_the_gpus_paths_keep_the_positions_of_images(opened, seeing_model):
    model, renderer = await opened("qwen3_vl")
    network, stock = model.engine._network, stock_model(folder := seeing_model("qwen3_vl"))
    runner, path = GraphRunner(network, lambda: lambda step: step), FastPath("graphs")
    with ThreadPoolExecutor(1) as thread:
        model.engine = GraphEngine(network, thread, 4096, runner, path)
        prompt = renderer.prompt([saying("user", noise(0, 32, 48), "Look.")], [])
        found = await sample(model, prompt, max_tokens=6)
    assert runner._prepared
    assert not path.failed
    expected = stock_image_logprobs(stock, stock_processor(folder), scored(prompt, found))
    assert found.logprobs == pytest.approx(expected.tolist(), abs=3e-4)

    network.training_batch = lambda spans, device: flex.FlexBatch(spans, device, flex.dense_attention)
    data = conversations(renderer)
    assert flat(await model.forward(data)) == pytest.approx(stock_results(stock, folder, data)[0], abs=3e-4)


@pytest.mark.parametrize("plain", [False, True], ids=["fast", "plain"])
async def test_a_sampled_placeholder_is_a_token_like_any_other(opened, plain):
    model, renderer = await opened("qwen3_5", plain=plain)
    prompt = renderer.prompt([saying("user", noise(0), "Look.")], [])
    prompt += [renderer.require_images().placeholder] * 3
    found = await sample(model, prompt)
    whole = prompt + found.tokens
    (logprobs,) = await model.forward([Datum(whole, range(len(prompt) - 3, len(whole)))])
    assert logprobs[3:] == pytest.approx(found.logprobs, abs=3e-4)


@pytest.mark.parametrize("architecture", MAIN_FAMILIES)
@pytest.mark.parametrize("lora", [None, LoraParams(rank=4)], ids=["full", "lora"])
async def test_bfloat16_rounds_images_about_as_stock_does(opened, seeing_model, architecture, lora):
    model, renderer = await opened(architecture, lora, bfloat16=True)
    prompt = renderer.prompt([saying("user", noise(0), "Look.")], [])
    found = await sample(model, prompt)
    tokens = prompt + found.tokens[:-1] + random.Random(0).choices(range(256), k=200)
    positions = range(len(prompt), len(tokens))
    datum = Datum(tokens, positions, {"weights": [1] * len(positions)})
    (learned,) = (await model.forward_backward([datum], "cross_entropy")).logprobs
    stock, processor = stock_model(folder := seeing_model(architecture)), stock_processor(folder)
    exact = stock_image_logprobs(stock, processor, datum).tolist()
    with torch.autocast("cpu", torch.bfloat16):
        rounded = stock_image_logprobs(stock.bfloat16() if lora else stock, processor, datum).tolist()
    own, theirs = (np.abs(np.subtract(each, exact)) for each in (learned, rounded))
    assert own.mean() < 2 * theirs.mean()
    assert found.logprobs[:-1] == pytest.approx(exact[:4], abs=2 * theirs.max())


@pytest.mark.parametrize("architecture", MAIN_FAMILIES)
async def test_a_4_bit_base_scores_what_it_sampled(opened, architecture):
    model, renderer = await opened(architecture, LoraParams(rank=4), load_in_4bit=True)
    prompts = [renderer.prompt([saying("user", noise(n), "Look.")], []) for n in (0, 1)]
    found = await sample(model, prompts[0])
    own, other = await model.forward([scored(prompt, found) for prompt in prompts])
    assert own == pytest.approx(found.logprobs, abs=3e-4)
    assert other != pytest.approx(found.logprobs, abs=3e-3)


async def test_tokens_that_lost_their_image_or_a_part_of_it_are_refused(opened, open_backend):
    model, renderer = await opened("idefics3")
    datum = conversations(renderer)[0]
    copied = pickle.loads(pickle.dumps(datum))
    assert images_in(copied.tokens) == images_in(datum.tokens)
    with pytest.raises(InputError, match="placeholders as plain ids"):
        await model.forward([Datum([*map(int, datum.tokens)], datum.positions)])
    start = datum.tokens.index(renderer.require_images().placeholder)
    with pytest.raises(InputError, match="only a part of an image"):
        await model.sample(datum.tokens[start + 1 :], SamplingParams(max_tokens=1))
    blind = await open_backend("llama").open()
    tokens = [each if type(each) is not int else 0 for each in datum.tokens]
    with pytest.raises(InputError, match=r"text-only model|outside the vocabulary"):
        await blind.forward([Datum(tokens, datum.positions)])


async def test_a_tower_is_trained_only_with_full_weights_of_a_model_that_has_one(opened, open_backend):
    with pytest.raises(InputError, match="needs full weights"):
        await opened("idefics3", LoraParams(rank=4), train_vision=True)
    with pytest.raises(InputError, match="text-only model"):
        await open_backend("llama", train_vision=True).open()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "weights"),
    [("idefics3", "tower too"), ("qwen3_5", "full"), ("gemma4_large", "lora"), ("gemma3", "tower too")],
)
async def test_two_ranks_with_unequal_images_learn_as_one_does(opened, tmp_path, architecture, weights):
    lora, results = LoraParams(rank=4) if weights == "lora" else None, []
    for name, kwargs in (("local", {}), ("fsdp", {"ranks": 2, "timeout": 120})):
        kwargs |= {"train_vision": weights == "tower too", "micro_batch_tokens": 64, "device": "cpu"}
        model, renderer = await opened(architecture, lora, name, **kwargs)
        data = conversations(renderer)
        for part in (data, data[:1], data[-1:]):  # with one datum, a rank is idle
            await model.forward_backward(part, "cross_entropy")
        _, gradients = await step_and_read_gradients(model, tmp_path / name)
        found = await sample(model, list(data[0].tokens))
        results.append((moving(gradients), flat(await model.forward(data)) + found.logprobs))
    assert_alike(results[1][0], results[0][0], 3e-4)
    assert results[1][1] == pytest.approx(results[0][1], abs=1e-3)
