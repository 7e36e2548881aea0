"""The continuous-batching engine against the plain one, and against the learner."""

import asyncio
import math
import random
from collections import Counter

import numpy as np
import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from sampling import PROMPT, conversation, sample, scored
from toolgym import InfrastructureError, InputError
from toolgym_agent import SamplingParams
from toolgym_trainer import AdamParams, Datum, LoraParams
from toolgym_trainer.samplers.engine.cache import Path, PrefixCache
from toolgym_trainer.samplers.engine.request import Request, Source, sample_next

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("architecture", "cache_tokens"),
    [
        *((name, None) for name in ("llama", "qwen2", "qwen3", "gpt2", "mistral")),
        ("llama", 120),
        ("llama", 5),
    ],
)
async def test_batched_sampling_agrees_with_the_reference_engine(open_backend, architecture, cache_tokens):
    models = (
        await open_backend(architecture, cache_tokens=cache_tokens).open(),
        await open_backend(architecture, plain=True).open(),
    )
    tuned, plain = [
        await asyncio.gather(*(conversation(model, seed) for seed in range(16))) for model in models
    ]
    for (tokens, logprobs), (plain_tokens, plain_logprobs) in zip(tuned, plain, strict=True):
        assert tokens == plain_tokens
        assert logprobs == pytest.approx(plain_logprobs, abs=1e-4)
    if cache_tokens == 120:
        assert len(models[0].engine._cache._edges) == 120


@pytest.mark.parametrize("architecture", ["mistral", "qwen3_5", "qwen3_moe"])
async def test_prompts_that_are_read_in_chunks_give_the_same_samples(open_backend, architecture):
    whole, chunked = [await open_backend(architecture).open() for _ in range(2)]
    chunked.engine._max_new_prompt_tokens = 7
    expected, found = [
        await asyncio.gather(*(conversation(model, seed) for seed in range(8))) for model in (whole, chunked)
    ]
    assert found == [(tokens, pytest.approx(logprobs, abs=2e-4)) for tokens, logprobs in expected]
    expected, found = [await sample(model, PROMPT[::-1]) for model in (whole, chunked)]
    assert np.array_equal(found.routing, expected.routing)


@pytest.mark.parametrize("page_size", [1, 4])
@pytest.mark.parametrize("seed", range(10))
def test_a_cached_slot_holds_what_its_prefix_computed(seed, page_size):
    rng, cache, content, running = random.Random(seed), PrefixCache(60, page_size), {}, []
    for _ in range(400):
        if len(running) < 3:
            running.append((Path(), []))
        path, tokens = running[number := rng.randrange(3) % len(running)]
        before, new = len(tokens), rng.choices([0, 1], [4, 1], k=rng.randint(1, 5))
        tokens += new
        if rng.random() < 0.5:
            slots = cache.reserve(path, len(new) + 2)
            content |= {slot: tokens[: before + n] for n, slot in enumerate(slots, 1)}
            cache.adopt(-1, path, new)
        else:
            fresh = cache.extend(-1, path, new)
            content |= {path.slots[n]: tokens[: n + 1] for n in range(len(tokens) - fresh, len(tokens))}
        for path, tokens in running:
            assert [content[slot] for slot in path.slots] == [tokens[: n + 1] for n in range(len(tokens))]
            assert {slot // page_size for slot in path.slots} <= path.pages.keys()
        if len(running[number][1]) > 10:
            cache.release(running.pop(number)[0])
    assert len(cache._edges) < 120


@pytest.mark.parametrize("temperature", [0, 0.6, 1, 1.3])
async def test_sampler_and_learner_mean_the_same_logprobs(open_backend, temperature):
    model = await open_backend().open()
    result = await sample(model, temperature=temperature, max_tokens=20)
    (logprobs,) = await model.forward([scored(PROMPT, result)], temperature=temperature)
    assert logprobs == pytest.approx(result.logprobs, abs=1e-4)


async def test_tokens_are_drawn_as_often_as_their_logprobs_say(open_backend):
    model = await open_backend().open()
    results = await asyncio.gather(
        *(sample(model, max_tokens=1, temperature=0.3, seed=n) for n in range(2000))
    )
    chances = {result.tokens[0]: math.exp(result.logprobs[0]) for result in results}
    for token, count in Counter(result.tokens[0] for result in results).most_common(5):
        assert count == pytest.approx(2000 * chances[token], abs=4 * math.sqrt(2000 * chances[token]))


async def test_a_group_differs_within_and_repeats_on_a_rerun(open_backend):
    model = await open_backend().open()
    together = [result.tokens for result in await asyncio.gather(*(sample(model, seed=n) for n in range(8)))]
    assert len(set(map(tuple, together))) == 8
    assert together == [(await sample(model, seed=n)).tokens for n in range(8)]


def test_rounding_in_the_logits_does_not_change_what_is_drawn():
    logits = torch.randn(50_000, generator=torch.Generator().manual_seed(0))
    noise = 1e-5 * torch.linspace(-1, 1, 50_000)
    drawn = []
    for each in (logits, logits + noise):
        requests = [
            Request(Source(None), [1], SamplingParams(max_tokens=1, seed=seed), str) for seed in range(300)
        ]
        sample_next(requests, each.expand(300, -1))
        drawn.append([request.tokens[-1] for request in requests])
    assert drawn[0] == drawn[1]
    assert len(set(drawn[0])) > 250


async def test_a_shared_prompt_is_read_once_and_a_later_turn_reads_only_what_is_new(open_backend):
    model = await open_backend().open()
    results = await asyncio.gather(*(sample(model, seed=n) for n in range(8)))
    first_turn = model.engine.tokens_computed
    assert first_turn <= len(PROMPT) + 8 * 8
    await sample(model, [*PROMPT, *results[3].tokens, 1, 2, 3], max_tokens=1)
    assert model.engine.tokens_computed - first_turn == 1 + 3


async def test_a_short_request_does_not_wait_for_a_long_one(open_backend):
    model = await open_backend().open()
    long = asyncio.create_task(sample(model, max_tokens=900))
    await sample(model, seed=1)
    await sample(model, seed=2)
    assert not long.done()
    long.cancel()
    await sample(model, seed=3)
    await model.forward([])
    assert (model.engine.busy, model.engine._cache.held) == (False, 0)


@pytest.mark.parametrize("lora", [None, LoraParams(rank=4)], ids=["full", "lora"])
async def test_no_cache_outlives_its_weights(open_backend, tmp_path, lora):
    model = await open_backend().open(lora)
    await model.save(tmp_path)
    await model.forward_backward([scored(PROMPT, await sample(model))], "cross_entropy")
    before = await sample(model)
    await model.optim_step(AdamParams(learning_rate=0.05))
    after = await sample(model)
    assert after.logprobs == pytest.approx((await model.forward([scored(PROMPT, after)]))[0], abs=1e-4)
    assert after.logprobs != pytest.approx(before.logprobs, abs=1e-2)
    assert (set(before.versions), set(after.versions)) == ({0}, {1})
    await model.load(tmp_path)
    assert (await sample(model)).logprobs == pytest.approx(before.logprobs, abs=1e-4)


@pytest.mark.parametrize("plain", [False, True])
async def test_a_running_sample_goes_on_with_the_new_weights(open_backend, plain):
    model = await open_backend(plain=plain).open()
    await model.forward_backward([scored(PROMPT, await sample(model))], "cross_entropy")
    running = asyncio.create_task(sample(model, max_tokens=400))
    while not model.engine.running:  # noqa: ASYNC110  the engine has no event for this
        await asyncio.sleep(0)
    await model.optim_step(AdamParams(learning_rate=0.05))
    result = await running
    switch = result.versions.index(1)
    (logprobs,) = await model.forward([scored(PROMPT, result)])
    assert switch > 0
    assert result.logprobs[switch:] == pytest.approx(logprobs[switch:], abs=1e-3)


@pytest.mark.parametrize("architecture", ["qwen2", "gpt2"])
async def test_adapters_in_one_batch_sample_as_each_does_alone(open_backend, architecture):
    backend = open_backend(architecture)
    kinds = [{"rank": 2}, {"rank": 8, "output": True}, {"rank": 3, "mlp": False}, {"rank": 2, "seed": 1}]
    models = [await backend.open(LoraParams(**kind)) for kind in kinds]
    for model in models:
        await model.forward_backward([scored(PROMPT, await sample(model))], "cross_entropy")
        await model.optim_step(AdamParams(learning_rate=0.02))
    alone = [await conversation(model, seed) for seed in range(3) for model in models]
    assert len({tuple(logprobs) for _, logprobs in alone}) == 12

    diverged = await backend.open(LoraParams(rank=2))
    for parameter in diverged.weights.parameters.values():
        parameter.data.fill_(math.nan)
    engine, widths = diverged.engine, []
    step = engine._activate
    engine._activate = lambda tokens, rows: (widths.append(len(tokens)), step(tokens, rows))
    failure, *together = await asyncio.gather(
        sample(diverged),
        *(conversation(model, seed) for seed in range(3) for model in models),
        return_exceptions=True,
    )
    assert ("diverged" in str(failure), max(widths) >= 4) == (True, True)
    assert together == [(tokens, pytest.approx(logprobs, abs=1e-4)) for tokens, logprobs in alone]


@pytest.mark.parametrize(
    "limits", [{"top_k": 3}, {"top_p": 0.2}, {"top_k": 9, "top_p": 0.5}, {"top_k": 9999}]
)
async def test_top_k_and_top_p_keep_what_transformers_keeps(open_backend, limits):
    model = await open_backend().open()
    every = await model.alternatives(Datum(PROMPT, [len(PROMPT)], targets=[0]), 260, temperature=0.5)
    scores = torch.empty(1, 260).scatter(1, torch.tensor(every.tokens), torch.tensor(every.logprobs))
    for warper in (TopKLogitsWarper(limits.get("top_k", 260)), TopPLogitsWarper(limits.get("top_p", 1))):
        scores = warper(None, scores)
    expected = scores[0].log_softmax(-1)
    for result in await asyncio.gather(
        *(sample(model, max_tokens=1, temperature=0.5, seed=n, **limits) for n in range(60))
    ):
        assert result.logprobs == pytest.approx([expected[result.tokens[0]].item()], abs=1e-4)


async def test_stops_are_part_of_the_sample(open_backend):
    model = await open_backend().open()
    free = await sample(model, max_tokens=60)
    decode = model._pretrained.tokenizer.decode
    place = next(
        n
        for n in range(3, 60)
        if (pair := decode(free.tokens[n - 1 : n + 1])).isascii() and pair.isprintable()
    )
    by_string = await sample(model, max_tokens=60, stop_strings=(decode(free.tokens[place - 1 : place + 1]),))
    by_token = await sample(model, max_tokens=3, stop_tokens=frozenset(free.tokens[2:3]))
    assert free.cut_off
    assert (by_string.tokens, by_string.cut_off) == (free.tokens[: place + 1], False)
    assert (by_token.tokens, by_token.cut_off) == (free.tokens[:3], False)


@pytest.mark.parametrize(
    ("prompt", "cause"), [([], "0 tokens"), ([-1], "vocabulary"), ([1] * 1020, "exceed the context")]
)
async def test_a_bad_prompt_is_refused(open_backend, prompt, cause):
    with pytest.raises(InputError, match=cause):
        await sample(await open_backend().open(), prompt)


async def test_a_failed_step_reaches_its_callers_and_the_engine_goes_on(open_backend):
    model = await open_backend().open()
    expected = await sample(model, [7, 8, 9])
    hook = model._learner._network.module.lm_head.register_forward_hook(
        lambda _, inputs, output: output * math.nan
    )
    with pytest.raises(InfrastructureError, match="not finite"):
        await sample(model)
    hook.remove()
    assert (await sample(model, [7, 8, 9])).tokens == expected.tokens


async def test_closing_the_backend_ends_running_samples(open_backend):
    backend = open_backend()
    running = asyncio.create_task(sample(await backend.open(), max_tokens=900))
    await asyncio.sleep(0)
    await backend.close()
    with pytest.raises(InfrastructureError, match="closed"):
        await asyncio.wait_for(running, 30)
