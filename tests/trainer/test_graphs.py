"""The GPU's engine. On a CPU, a graph is a recording of torch's operations, which is replayed as it is."""

import asyncio
import logging
import math
import random
import time
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from learning import HYBRID_PATH, failing, flat
from sampling import PROMPT, conversation, sample, scored
from toolgym_agent import SamplingParams
from toolgym_trainer import AdamParams, LoraParams, load_recipe, make_backend
from toolgym_trainer.backends import local
from toolgym_trainer.modeling.fast_paths import flex, packed
from toolgym_trainer.modeling.routing import Routers
from toolgym_trainer.modeling.support import Support
from toolgym_trainer.samplers.engine import cuda
from toolgym_trainer.samplers.engine.cache import PrefixCache
from toolgym_trainer.samplers.engine.graph_engine import GraphEngine, HybridGraphEngine
from toolgym_trainer.samplers.engine.graph_runner import PAGE, GraphRunner, _Rows, bucket
from toolgym_trainer.samplers.engine.request import Request, Source, choose
from toolgym_trainer.samplers.engine.scheduler import TreeEngine

pytestmark = pytest.mark.anyio
fast_hybrids = pytest.mark.skipif(HYBRID_PATH != "fast", reason="needs transformers 5.25")
QWEN3_5, LFM2, GRANITE = (
    pytest.param(n, marks=fast_hybrids) for n in ("qwen3_5", "lfm2", "granitemoehybrid")
)


class Recording(TorchDispatchMode):
    """As in a CUDA graph, no Python runs at a replay, and nothing may pass between the host and tensors."""

    def __init__(self, step):
        super().__init__()
        self.calls = []
        step()
        with self:
            step()

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        name = operation.overloadpacket.__name__
        assert name not in ("_local_scalar_dense", "item", "is_nonzero", "nonzero", "lift_fresh", "equal"), (
            name
        )
        self.calls.append((operation, (arguments, keywords or {}), operation(*arguments, **keywords or {})))
        return self.calls[-1][2]

    def __call__(self):
        now = {}
        for operation, given, result in self.calls:
            arguments, keywords = tree_map_only(torch.Tensor, lambda each: now.get(id(each), each), given)
            found = tree_leaves(operation(*arguments, **keywords))
            now.update(zip(map(id, tree_leaves(result)), found, strict=True))


def listed_pages_attention(query, key, value, block_mask, scale):
    """A kernel reads only the listed pages, and a NaN in one of those reaches it through any mask."""
    rows, slots = torch.arange(len(query))[:, None], torch.arange(key.shape[2])[None]
    pages = block_mask.kv_indices[:, 0, 0].long()
    is_listed = torch.arange(pages.shape[1]) < block_mask.kv_num_blocks[:, 0]
    reads = torch.zeros_like(pages).scatter_add(1, pages, is_listed.long()).repeat_interleave(PAGE, 1) > 0
    sees = (reads & block_mask.mask_mod(rows, 0, 0, slots))[:, None, None]
    scores = (query @ key.mT * (scale or query.shape[-1] ** -0.5)).masked_fill(~sees, -1e30)
    return scores.softmax(-1).to(value.dtype) @ torch.where(reads[:, None, :, None], value, 0)


@pytest.fixture
def with_graphs(monkeypatch):
    """Gives a CPU's backends the GPU's engine, and lists the tokens of each burst."""
    bursts, decode = [], GraphRunner.decode

    def counted(runner, own, *caches):
        bursts.append(sum(len(each.slots) for each in own))
        return decode(runner, own, *caches)

    monkeypatch.setattr(GraphRunner, "decode", counted)
    monkeypatch.setattr(local, "without_graphs", cuda.make_engine)
    monkeypatch.setattr("toolgym_trainer.samplers.engine.graph_engine._FIRST_SLOTS", 256)
    monkeypatch.setattr(packed, "MIN_WEIGHTS", math.inf)  # no recording would hold a C kernel's work
    if not torch.cuda.is_available():
        monkeypatch.setattr(cuda, "graphs", lambda: Recording)
        monkeypatch.setattr(cuda, "paged_attention", lambda: listed_pages_attention)
        monkeypatch.setattr(cuda, "compiled_choice", lambda: choose)
    return bursts


async def assert_agrees(model, plain, seeds):
    found, expected = [
        await asyncio.gather(*(conversation(each, n) for n in seeds)) for each in (model, plain)
    ]
    assert [tokens for tokens, _ in found] == [tokens for tokens, _ in expected]
    assert flat(own for _, own in found) == pytest.approx(flat(own for _, own in expected), abs=2e-4)
    assert model.engine._runner


@pytest.mark.parametrize("architecture", ["qwen3", "gpt2", "mistral", QWEN3_5, LFM2, GRANITE])
@pytest.mark.parametrize("is_cramped", [False, True], ids=["roomy", "cramped"])
async def test_graphs_agree_with_the_reference_engine(open_backend, with_graphs, architecture, is_cramped):
    model = await open_backend(architecture, cache_tokens=600 if is_cramped else None).open()
    plain = await open_backend(architecture, plain=True).open()
    if is_cramped:
        model.engine._max_new_prompt_tokens = 7
    for seeds in (range(3), range(3, 14), range(14, 16)):
        await assert_agrees(model, plain, seeds)
    assert (len(with_graphs) > 3, model.engine._cache.held) == (True, 0)


@pytest.mark.parametrize("architecture", ["llama", QWEN3_5])
async def test_samples_that_agree_share_their_keys_after_a_burst(open_backend, with_graphs, architecture):
    model, plain = [await open_backend(architecture, plain=each).open() for each in (False, True)]
    settings = [{"max_tokens": 70, "temperature": 0.02 * (seed % 4), "seed": seed} for seed in range(8)]
    found, expected = [
        await asyncio.gather(*(sample(each, **own) for own in settings)) for each in (model, plain)
    ]
    assert [each.tokens for each in found] == [each.tokens for each in expected]
    assert 1 < len({tuple(each.tokens) for each in found}) < 8
    for each in found:
        before, prompt = model.engine.tokens_computed, [*PROMPT, *each.tokens]
        result = await sample(model, prompt, max_tokens=1)
        assert model.engine.tokens_computed - before == 1
        assert (await plain.forward([scored(prompt, result)]))[0] == pytest.approx(result.logprobs, abs=2e-4)


@pytest.mark.parametrize("architecture", ["llama", QWEN3_5, GRANITE])
@pytest.mark.parametrize("is_known", [True, False], ids=["to the graph", "to the host"])
async def test_a_burst_ends_at_a_stop_and_leaves_its_work_to_the_next_turn(
    open_backend, with_graphs, architecture, is_known
):
    whole = (await sample(await open_backend(architecture).open(), max_tokens=40)).tokens
    last = next(place for place in range(20, 40) if whole[place] not in whole[:place])
    stops = frozenset([whole[last], *([] if is_known else range(-8, 0))])
    model = await open_backend(architecture).open()
    assert (await sample(model, max_tokens=40, stop_tokens=stops)).tokens == whole[: last + 1]
    before, prompt = model.engine.tokens_computed, [*PROMPT, *whole[: last + 1]]
    result = await sample(model, prompt, max_tokens=1)
    assert model.engine.tokens_computed - before == (1 if is_known or architecture == "llama" else last + 2)
    assert (await model.forward([scored(prompt, result)]))[0] == pytest.approx(result.logprobs, abs=2e-4)


async def test_top_k_and_top_p_are_applied_in_the_graph(open_backend, with_graphs):
    models = [await open_backend(plain=plain).open() for plain in (False, True)]
    limits = {}, {"top_k": 3}, {"top_p": 0.2}, {"top_k": 9, "top_p": 0.5}, {"top_k": 9999}, {"top_k": 1}
    settings = [{"temperature": each, "seed": n, **own} for n, own in enumerate(limits) for each in (0, 0.5)]
    with_graphs.clear()
    found, expected = [await asyncio.gather(*(sample(each, **own) for own in settings)) for each in models]
    assert [each.tokens for each in found] == [each.tokens for each in expected]
    assert flat(each.logprobs for each in found) == pytest.approx(
        flat(each.logprobs for each in expected), abs=1e-4
    )
    assert sum(with_graphs) == 8 * len(settings)


@pytest.mark.parametrize("architecture", ["qwen2", QWEN3_5])
@pytest.mark.parametrize("lora", [None, LoraParams(rank=4, output=True)], ids=["full", "lora"])
@pytest.mark.parametrize(("bfloat16", "gap"), [(False, 2e-4), (True, 0.15)])
async def test_graphs_follow_the_weights(open_backend, with_graphs, architecture, lora, bfloat16, gap):
    model = await open_backend(architecture, bfloat16=bfloat16).open(lora)
    for _ in range(3):
        result = await sample(model, max_tokens=20)
        (logprobs,) = (await model.forward_backward([scored(PROMPT, result)], "cross_entropy")).logprobs
        assert logprobs == pytest.approx(result.logprobs, abs=gap)
        await model.optim_step(AdamParams(learning_rate=0.02))
    assert model.engine._runner


@pytest.mark.parametrize("architecture", ["llama", QWEN3_5])
async def test_an_adapter_that_diverged_leaves_nothing_to_the_others(open_backend, with_graphs, architecture):
    backend = open_backend(architecture, cache_tokens=4 * PAGE)
    sound, diverged = [await backend.open(LoraParams(rank=2)) for _ in range(2)]
    plain = await open_backend(architecture, plain=True).open()
    for parameter in diverged.weights.parameters.values():
        parameter.data.fill_(math.nan)
    for seed in range(3):
        failure, _ = await asyncio.gather(
            sample(diverged, PROMPT[seed:]), sample(sound), return_exceptions=True
        )
        assert "diverged" in str(failure)
        with pytest.raises(Exception, match="diverged"):
            await sample(diverged, PROMPT[seed + 9 :])
        await assert_agrees(sound, plain, [seed, seed + 9])


async def test_a_path_that_fails_its_trial_is_left_out(open_backend, with_graphs, monkeypatch, caplog):
    monkeypatch.setattr(cuda, "graphs", lambda: lambda step: step() or (lambda: None))
    with caplog.at_level(logging.WARNING):
        model = await open_backend().open()
    assert (type(model.engine), "without CUDA graphs" in caplog.text) == (TreeEngine, True)
    assert len((await sample(model)).tokens) == 8


@pytest.mark.parametrize("error", [RuntimeError, torch.OutOfMemoryError])
@pytest.mark.parametrize(
    ("owner", "method"), [(GraphRunner, "_step_for"), (_Rows, "load"), (PrefixCache, "adopt")]
)
async def test_graphs_that_fail_in_use_cost_no_sample(
    open_backend, with_graphs, monkeypatch, caplog, owner, method, error
):
    model = await open_backend().open()
    monkeypatch.setattr(owner, method, failing(getattr(owner, method), 1, error))
    samples = await asyncio.gather(*(sample(model, max_tokens=40, seed=seed) for seed in range(3)))
    expected = await model.forward([scored(PROMPT, each) for each in samples])
    assert flat(each.logprobs for each in samples) == pytest.approx(flat(expected), abs=1e-4)
    assert (len(flat(expected)), caplog.text.count("without CUDA graphs")) == (120, 1)


async def test_a_failed_step_gives_its_pages_back(open_backend, with_graphs, monkeypatch):
    model = await open_backend().open()
    for _ in range(3):
        with monkeypatch.context() as patch:
            patch.setattr(GraphEngine, "_advance", failing(GraphEngine._advance, 2, torch.OutOfMemoryError))
            batch = [sample(model, max_tokens=60, seed=seed) for seed in range(8)]
            model._thread.submit(time.sleep, 0.1)  # so that all join the first step
            results = await asyncio.gather(*batch, return_exceptions=True)
        assert ({type(each) for each in results}, model.engine._cache.held) == ({torch.OutOfMemoryError}, 0)
    with_graphs.clear()
    assert (len((await sample(model, max_tokens=40)).tokens), bool(with_graphs)) == (40, True)


def test_buckets_waste_a_third_at_most():
    assert sorted({bucket(size) for size in range(1, 65)}) == [8, 12, 16, 24, 32, 48, 64]
    assert all(size <= bucket(size) <= 1.5 * size for size in range(8, 5000))


@pytest.mark.long
async def test_compiled_flex_attention_reads_the_pages(open_backend, with_graphs, monkeypatch):
    """torch's kernel for a CPU, which takes the same page lists and mask as the GPU's."""
    monkeypatch.setattr(cuda, "paged_attention", lambda: flex.compiled_attention(dynamic=False))
    monkeypatch.setattr(cuda, "graphs", lambda: lambda step: step)
    model, plain = [await open_backend("mistral", plain=each).open() for each in (False, True)]
    await assert_agrees(model, plain, range(8))


class StubNetwork:
    """It has the sizes of Qwen3.5-4B, and ends a reply with token 0 after `mean_length` tokens on average."""

    device, bfloat16, vocabulary_size = torch.device("cuda"), False, 64
    routers, sampling_batch = Routers([]), staticmethod(lambda *_: None)
    SUPPORT = Support(None, 8 * 2 * 4 * 256, state_values=24 * (32 * 128 * 128 + 3 * 8192))

    def __init__(self, mean_length):
        self.module = SimpleNamespace(num_parameters=lambda: 4.5e9)
        self.logits = torch.tensor([math.log(63 / mean_length)] + [0.0] * 63)
        self.largest_read = 0

    def tree_logits(self, batch, rows, weights=None, spans=()):
        self.largest_read = max(self.largest_read, sum(len(span.tokens) for span in spans))
        return self.logits.expand(len(rows), -1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "prompt_length", "result_length"),
    [("gsm8k", 150, 0), ("code", 900, 0), ("search", 400, 600), ("sql", 1500, 200), ("repo", 1500, 1000)],
)
def test_the_one_gpu_recipes_sample_through_graphs(
    tiny_model, monkeypatch, name, prompt_length, result_length
):
    recipe, rng = load_recipe(f"{name}-1gpu"), random.Random(0)
    env, network = recipe.env, StubNetwork(recipe.env.max_reply_tokens / 3)
    engine = engine_on_an_80_gb_gpu(tiny_model, monkeypatch, network)
    sampled, append = Counter(), Request.append
    take = engine._take
    monkeypatch.setattr(Request, "append", lambda *given: sampled.update(["all"]) or append(*given))

    def from_a_graph(request, drawn):
        before = len(request.tokens)
        take(request, drawn)
        sampled["graphs"] += len(request.tokens) - before

    def ask(tokens, turn):
        params = SamplingParams(
            max_tokens=env.max_reply_tokens, seed=rng.randrange(2**32), stop_tokens=frozenset([0])
        )
        turns[request := Request(source, tokens, params, str)] = turn
        engine.waiting.append(request)

    def text(mean):
        return rng.choices(range(1, 64), k=rng.randint(mean // 2, mean * 3 // 2))

    engine._take, source, turns = from_a_graph, Source(Activated()), {}
    for prompt in [text(prompt_length) for _ in range(recipe.tasks_per_step)] * recipe.group_size:
        ask(prompt, 1)
    while engine.busy:
        engine.step()
        assert engine._cache.held <= engine._cache.capacity
        for request in [each for each in turns if each.future.done()]:
            request.future.result()
            turn, tokens = turns.pop(request), request.tokens + text(result_length)
            if turn < (env.max_turns or 1) and len(tokens) < (env.max_context_tokens or math.inf):
                ask(tokens, turn + 1)
    assert sampled["graphs"] == sampled["all"] > 30_000
    assert network.largest_read <= 2 * 8192


class Activated:
    def activate(self):
        pass


def engine_on_an_80_gb_gpu(tiny_model, monkeypatch, network):
    """The backend chooses the engine and its cache's size, with the base's 9 GB in use."""
    backend = make_backend("local", tiny_model("llama"), {"device": "cpu", "bfloat16": True})
    backend._device = network.device
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (70 * 2**30, 80 * 2**30))
    monkeypatch.setattr(cuda, "try_engine", lambda *_: None)
    monkeypatch.setattr(cuda, "graphs", lambda: lambda step: step)
    monkeypatch.setattr(cuda, "compiled_choice", lambda: choose)
    engine = backend._make_engine(SimpleNamespace(network=network, support=network.SUPPORT), trains_all=False)
    network.device = torch.device("cpu")
    assert type(engine) is HybridGraphEngine
    return engine
