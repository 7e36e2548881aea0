"""What `sync: nccl` and `ipc` send, against real vLLM's loaders; and a server that sleeps during updates."""

import asyncio
import contextlib
import os
import shutil
import sys
from pathlib import Path

import httpx
import pytest
import torch

from learning import family
from support import VLLM_ARGS, make_tokenizer, tiny_module
from toolgym_agent import SamplingParams
from toolgym_trainer import AdamParams, Datum, LoraParams, export, make_backend
from toolgym_trainer.config.recipe import Recipe
from toolgym_trainer.config.sections import SamplerSettings
from toolgym_trainer.modeling.adapter_files import has_fused_experts, unfuse_for_vllm
from toolgym_trainer.modeling.load import load_module
from toolgym_trainer.samplers.vllm.replica import Replica
from toolgym_trainer.samplers.vllm.sampler import VllmSampler
from toolgym_trainer.samplers.vllm.server import GpuShare, Server
from toolgym_trainer.samplers.vllm.transfer import CheckpointStream
from vision import save_seeing_model

pytestmark = pytest.mark.anyio

HERE = Path(__file__).parent
SAMPLER = {"name": "vllm", "command": os.environ["TOOLGYM_TEST_VLLM"], "sync": "nccl", "tolerance": 1e-3}
FAMILIES = [
    *("llama", "qwen2", "qwen3", "mistral", "granite", "gpt2", "gemma2", "bloom", "gemma4_text", "gemma4"),
    *("qwen3_5", "qwen3_5_moe", "qwen3_moe", "glm4_moe", "deepseek_v3", "nemotron_h"),
    *("qwen3_next", "qwen3_vl", "gemma4_moe", "gpt_oss", "lfm2", "granitemoehybrid"),
]
PROMPT = [*range(40, 90)]


@pytest.fixture(scope="module")
def base(tiny_model):
    return tiny_model("qwen3_for_vllm")


@pytest.fixture(scope="module")
def url(base, tmp_path_factory):
    args = VLLM_ARGS | {"worker_extension_cls": "vllm_extension.Extension"}
    del args["max_model_len"]  # so that it takes the flags of a server that was sized
    settings = SamplerSettings(**SAMPLER, args=args)
    server = Server(
        settings, 0, base, None, tmp_path_factory.mktemp("vllm") / "log", GpuShare(0.5, sleeps=False)
    )
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONPATH", str(HERE))
            asyncio.run((replica := Replica(settings, server=server)).start())
        yield replica.url
    finally:
        server.end()


def in_the_worker(url, method, **kwargs):
    call = {"method": method, "kwargs": {name: str(value) for name, value in kwargs.items()}}
    response = httpx.post(f"{url}/collective_rpc", json=call, timeout=300, trust_env=False)
    return response.raise_for_status().json()["results"][0]


def save_checkpoint(architecture, folder, seed):
    """Every tensor depends on the seed, norms and buffers too."""
    module, random = tiny_module(architecture), torch.Generator().manual_seed(seed)
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.1, 1, generator=random)
    module.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def update_in_vllm(url, architecture, folder, tensors_of):
    old, new = (save_checkpoint(architecture, folder / str(seed), seed) for seed in (0, 1))
    torch.save(list(tensors_of(load_module(str(new)))), sent := folder / "sent.pt")
    return in_the_worker(url, "update_and_compare", old=old, new=new, sent=sent, dtype="bfloat16")


@pytest.mark.parametrize("architecture", FAMILIES)
def test_an_update_leaves_vllm_as_loading_the_checkpoint_would(url, tmp_path, architecture):
    def tensors_of(module):
        stream = CheckpointStream(module, torch.device("cpu"), torch.bfloat16)
        sent = list(stream.tensors())
        declared = [(name, each.shape, each.dtype) for name, each in stream.shapes()]
        assert declared == [(name, each.shape, each.dtype) for name, each in sent]
        return sent

    found = update_in_vllm(url, architecture, tmp_path, tensors_of)
    assert (found.get("error"), found.get("after")) == (None, [])
    assert len(found["before"]) > 10


@pytest.mark.parametrize("architecture", ["idefics3", "qwen3_5", "qwen3_vl", "qwen2_5_vl", "gemma4"])
def test_an_update_reaches_a_tower_that_is_loaded(url, tmp_path, architecture):
    old = save_seeing_model(tmp_path, architecture)
    module = load_module(str(shutil.copytree(old, new := tmp_path / "new")))
    for tensor in module.state_dict().values():
        tensor.uniform_(0.1, 1)
    module.save_pretrained(new)
    shutil.copy(Path(old, "config.json"), new)  # vLLM takes a tower's dtype from it
    stream = CheckpointStream(module, torch.device("cpu"), torch.bfloat16)
    torch.save(list(stream.tensors()), sent := tmp_path / "sent.pt")
    found = in_the_worker(
        url, "update_and_compare", old=old, new=new, sent=sent, dtype="bfloat16", tower=True
    )
    assert (found.get("error"), found.get("after")) == (None, [])
    assert any("vis" in name for name in found["before"])


@pytest.mark.parametrize(
    ("architecture", "cause"),
    [("gemma4", "layer_scalar"), ("glm4_moe", "did not load")],
)
def test_the_parameters_under_their_own_names_would_not_do(url, tmp_path, architecture, cause):
    def tensors_of(module):
        return [(name, each.detach()) for name, each in module.named_parameters()]

    assert cause in update_in_vllm(url, architecture, tmp_path, tensors_of)["error"]


@pytest.mark.parametrize(
    "architecture",
    ["qwen3_5", "gemma4", "qwen3_moe", "qwen3_5_moe", "glm4_moe", "gemma4_moe", "gpt_oss", "nemotron_h"],
)
async def test_vllm_reads_an_adapter_as_peft_merges_it(url, tmp_path, architecture):
    """Its CPU build loads an adapter on experts, and has no kernel to run one."""
    base, adapter = save_checkpoint(architecture, tmp_path / "base", 0), tmp_path / "adapter"
    backend = make_backend("local", str(base), {"device": "cpu"})
    model = await backend.open(LoraParams(rank=4))
    for name, parameter in model.weights.parameters.items():
        if "lora_B" in name:
            parameter.data.normal_()
    await model.save(adapter, optimizer=False)
    await backend.close()
    export(adapter, merged := tmp_path / "merged", merge=True)
    has_experts = has_fused_experts(adapter)
    unfuse_for_vllm(adapter)
    found = in_the_worker(
        url,
        "adapt_and_compare",
        base=base,
        adapter=adapter,
        merged=merged,
        is_fused=has_fused_experts(adapter),
    )
    assert (found.get("error"), found.get("unused")) == (None, [])
    assert (found["used"] >= 4, bool(found["gaps"])) == (True, has_experts)
    assert max(found["gaps"], default=0) < 1e-4


@pytest.fixture
async def attach(base, url, tmp_path, monkeypatch):
    """The trainer and its ranks take vLLM's library from the server's environment."""
    (tmp_path / "sitecustomize.py").write_text("import vllm_extension")
    monkeypatch.setattr(
        sys, "path", [str(tmp_path), *sys.path, str(HERE), in_the_worker(url, "site_packages")]
    )
    monkeypatch.setenv("VLLM_TARGET_DEVICE", "cpu")
    import vllm_extension  # noqa: F401

    async with contextlib.AsyncExitStack() as stack:

        async def start_sampler(backend_name="local", sleeps=False):
            backend = make_backend(backend_name, base, {"device": "cpu"})
            stack.push_async_callback(backend.close)
            recipe = Recipe(model=base, env={"id": "any"}, sampler=SAMPLER | {"urls": [url]})
            replica = Replica(recipe.sampler, url)
            replica.sleeps = sleeps
            monkeypatch.setattr("toolgym_trainer.samplers.vllm.sampler.make_replicas", lambda *_: [replica])
            stack.push_async_callback((sampler := VllmSampler(recipe, 512)).close)
            await sampler.start(await backend.open(), tmp_path)
            return sampler

        yield start_sampler


async def gap_to_the_learner(model, sample, start=0):
    datum = Datum(PROMPT + sample.tokens, range(len(PROMPT) + start, len(PROMPT) + len(sample.tokens)))
    (expected,) = await model.forward([datum])
    return max(abs(own - theirs) for own, theirs in zip(sample.logprobs[start:], expected, strict=True))


@pytest.mark.parametrize("backend_name", ["local", "fsdp"])
async def test_weights_travel_through_vllms_own_library_and_past_a_proxy(attach, monkeypatch, backend_name):
    for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, "http://127.0.0.1:9")
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    sampler = await attach(backend_name)
    for _ in range(2):
        sample = await sampler.sample(PROMPT, SamplingParams(max_tokens=12))
        assert await gap_to_the_learner(sampler.model, sample) < 1e-3
        async with sampler.updating():
            await sampler.model.forward_backward(family(), "cross_entropy")
            await sampler.model.optim_step(AdamParams(learning_rate=1e-2))
        assert await gap_to_the_learner(sampler.model, sample) > 0.05


@pytest.mark.parametrize("steps", [True, False], ids=["update", "every-group-tied"])
async def test_a_sharing_server_sleeps_while_the_learner_works_and_loses_no_sample(attach, url, steps):
    def is_sleeping():
        return httpx.get(f"{url}/is_sleeping", trust_env=False).json()["is_sleeping"]

    sampler = await attach(sleeps=True)
    running = asyncio.create_task(sampler.sample(PROMPT, SamplingParams(max_tokens=400)))
    await sampler.sample(PROMPT, SamplingParams(max_tokens=4))
    async with sampler.updating():
        late = asyncio.create_task(sampler.sample(PROMPT, SamplingParams(max_tokens=4)))
        await sampler.model.forward_backward(family(), "cross_entropy")
        assert (is_sleeping(), running.done(), late.done()) == (True, False, False)
        if steps:
            await sampler.model.optim_step(AdamParams(learning_rate=1e-2))
    sample = await running
    assert (is_sleeping(), len(sample.tokens), {*sample.versions}) == (False, 400, {0, int(steps)})
    assert await gap_to_the_learner(sampler.model, sample, sample.versions.index(int(steps))) < 1e-3
    assert (await late).versions == [int(steps)] * 4
