"""Images through real vLLM servers. Each family's tests share one, since a start takes most of the time."""

import asyncio
import contextlib
import io
import json
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from unittest.mock import patch

import httpx
import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

from learning import metrics_of
from support import VLLM_ARGS
from toolgym import InfrastructureError, InputError
from toolgym_agent import SamplingParams
from toolgym_agent.image_tokens import NoVisionError
from toolgym_trainer import AdamParams, Datum, LoraParams, make_backend, train
from toolgym_trainer.config.recipe import Recipe
from toolgym_trainer.config.sections import SamplerSettings
from toolgym_trainer.modeling.pretrained import inspect_model, read_config
from toolgym_trainer.samplers.vllm.images import flags_in, image_flags
from toolgym_trainer.samplers.vllm.replica import Replica
from toolgym_trainer.samplers.vllm.sampler import VllmSampler
from toolgym_trainer.samplers.vllm.server import Server
from vision import SEEING, noise, save_seeing_model, saying

pytestmark = pytest.mark.anyio

SAMPLER = {"name": "vllm", "command": os.environ["TOOLGYM_TEST_VLLM"], "args": VLLM_ARGS}
BOTH = pytest.mark.parametrize("lora", [None, LoraParams(rank=4)], ids=["full", "lora"])
ONE_FAMILY = pytest.mark.parametrize("served", ["idefics3"], indirect=True)


@dataclass(frozen=True)
class Family:
    """`tolerance` is for the mean gap between vLLM's logprobs and the learner's."""

    shape: dict = field(default_factory=dict)
    processor: dict = field(default_factory=dict)
    args: dict = field(default_factory=dict)
    tolerance: float = 1e-3
    change: Callable[[str], None] | None = None


def as_qwen3_is_published(path):
    """vLLM interleaves an image's positions only if the config says so, and transformers always does."""
    config = json.loads((file := Path(path, "config.json")).read_text())
    config["text_config"]["rope_parameters"]["mrope_interleaved"] = True
    file.write_text(json.dumps(config))


def as_gemma3_is_published(path):
    """vLLM needs its publisher's names for the tower's tensors, and its tokens for line breaks."""
    tensors = load_file(file := Path(path, "model.safetensors"))
    renamed = {name.replace("tower.", "tower.vision_model."): each.clone() for name, each in tensors.items()}
    save_file(renamed, file, {"format": "pt"})
    tokenizer = inspect_model(path).tokenizer
    tokenizer.add_tokens(["\n" * count for count in range(1, 5)])
    tokenizer.save_pretrained(path)


def with_placeholders_as_padding(path):
    """transformers reads a placeholder that Gemma 4 sampled as padding, and vLLM reads it as itself."""
    file = Path(path, "model.safetensors")
    tensors = {name: each.clone() for name, each in load_file(file).items()}
    config = read_config(path)
    placeholders = [config.image_token_id, config.video_token_id, config.audio_token_id]
    for table in (each for name, each in tensors.items() if "embed_tokens" in name):
        table[placeholders] = table[config.text_config.pad_token_id].clone()
    save_file(tensors, file, {"format": "pt"})


UNTIED = {"tie_word_embeddings": False}
FAMILIES = {
    "idefics3": Family(),
    # The CPU's kernels for its recurrent layers take only bfloat16.
    "qwen3_5": Family(
        {"text_config": {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "initializer_range": 0.05}},
        args={"dtype": "bfloat16"},
        tolerance=0.02,
        change=as_qwen3_is_published,
    ),
    "qwen3_vl": Family(change=as_qwen3_is_published),
    # On a CPU, vLLM does not let an image's tokens see each other. So each image is one token.
    "gemma3": Family(
        {"mm_tokens_per_image": 1, "text_config": {"initializer_range": 0.04}},
        {"image_seq_length": 1},
        change=as_gemma3_is_published,
    ),
    # Tied to the output layer, the placeholders' embeddings would be trained away from the padding's.
    "gemma4": Family(
        {"vision_config": {"default_output_length": 70}, "text_config": UNTIED, **UNTIED},
        change=with_placeholders_as_padding,
    ),
}


def save_model(folder, name):
    (shape, *rest, processor), family = SEEING[name], FAMILIES[name]
    changes = {key: shape[key] | new if isinstance(new, dict) else new for key, new in family.shape.items()}
    with patch.dict(SEEING, {name: (shape | changes, *rest, processor | family.processor)}):
        path = save_seeing_model(folder, name)
    if family.change:
        family.change(path)
    ends = {"eos_token_id": [*range(216, 256)]}  # so that a random reply ends, and a second turn follows
    Path(path, "generation_config.json").write_text(json.dumps(ends))
    return path


@pytest.fixture(scope="module", autouse=True)
def without_torchvision(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text("import vllm_on_cpu\nvllm_on_cpu.see_without_torchvision()")
    with pytest.MonkeyPatch.context() as changes:
        changes.setenv("PYTHONPATH", os.pathsep.join(map(str, [folder, Path(__file__).parent])))
        yield


@pytest.fixture(scope="module", params=FAMILIES)
def served(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    family, model = FAMILIES[request.param], save_model(folder, request.param)
    settings = SamplerSettings(**SAMPLER | {"args": VLLM_ARGS | family.args})
    server = Server(settings, 0, model, LoraParams(rank=4), folder / "log", None, image_flags({}))
    try:
        asyncio.run((replica := Replica(settings, server=server)).start())
        yield model, replica.url, family.tolerance
    finally:
        server.end()


@pytest.fixture
async def attach(served, tmp_path):
    base, url, tolerance = served
    async with contextlib.AsyncExitStack() as stack:

        async def start_sampler(lora=None, image_kwargs=None, takes_images=True, **kwargs):
            backend = make_backend("local", base, {"device": "cpu", **kwargs})
            stack.push_async_callback(backend.close)
            settings = {
                "sampler": SAMPLER | {"urls": [url], "tolerance": tolerance},
                "lora": lora and {"rank": lora.rank},
                "image_kwargs": image_kwargs or {},
            }
            sampler = VllmSampler(Recipe(model=base, env={"id": "any"}, **settings), 512)
            sampler.takes_images = takes_images
            stack.push_async_callback(sampler.close)
            await sampler.start(await backend.open(lora), tmp_path)
            return sampler

        restore(base, url)
        yield start_sampler


def post(url, **body):
    return httpx.post(url, json=body, timeout=120, trust_env=False)


def restore(base, url):
    """Undo an earlier test's training."""
    post(f"{url}/collective_rpc", method="reload_weights", kwargs={"weights_path": base}).raise_for_status()
    post(f"{url}/update_weight_version", new_version="base").raise_for_status()


def prompt_of(sampler, *parts):
    return sampler._renderer.prompt([saying("user", *parts)], [])


def scored(prompt, sample):
    places = range(len(prompt), len(prompt) + len(sample.tokens))
    return Datum(prompt + sample.tokens, places, {"weights": [1.0] * len(places)})


async def gap_of(sampler, prompt, sample):
    (expected,) = await sampler.model.forward([scored(prompt, sample)])
    return np.abs(np.subtract(sample.logprobs, expected)).mean()


def test_a_launched_server_gets_the_recipes_image_settings(recipe, tmp_path):
    launched = f"model={save_model(tmp_path, 'idefics3')}", f"sampler={json.dumps(SAMPLER)}"
    short = "group_size=6", "eval.tasks=1"
    settings = recipe(*launched, *short, "image_kwargs.do_image_splitting=false", task="test/Slides-v0")
    train(settings, tmp_path / "run")
    lines = metrics_of(tmp_path / "run")
    assert [(line["unscored"], line["logprob_gap_max"] < 1e-3) for line in lines] == [(0, True)] * 2


async def test_a_server_for_text_says_what_to_set(tmp_path):
    base = save_model(tmp_path, "idefics3")
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback((backend := make_backend("local", base, {"device": "cpu"})).close)
        model, settings = await backend.open(), SAMPLER
        for advice in ("set sampler.args.language_model_only=false", "without --language-model-only"):
            sampler = VllmSampler(Recipe(model=base, env={"id": "any"}, sampler=settings), 512)
            stack.push_async_callback(sampler.close)
            await sampler.start(model, tmp_path)
            with pytest.raises(NoVisionError, match=advice):
                await sampler.sample(prompt_of(sampler, noise(0)), SamplingParams(max_tokens=1))
            settings = SAMPLER | {"urls": [sampler.fleet.replicas[0].url]}


@pytest.mark.parametrize("flag", [{"language_model_only": True}, {"data_parallel_size": 2}])
def test_flags_that_rule_out_images_are_refused_before_a_launch(seeing_model, flag):
    recipe = Recipe(model=seeing_model("idefics3"), env={"id": "any"}, sampler=SAMPLER | {"args": flag})
    sampler = VllmSampler(recipe, 512)
    sampler.takes_images = True
    with pytest.raises(InputError, match=f"sampler.args.{min(flag)}"):
        sampler.prepare(100)


@ONE_FAMILY
async def test_a_sample_keeps_its_stop_and_follows_its_seed(attach):
    sampler = await attach(takes_images=False)  # somebody else's server is asked all the same
    prompt, decode = prompt_of(sampler, noise(0)), sampler._pretrained.decode
    first, again, other = await asyncio.gather(
        *(sampler.sample(prompt, SamplingParams(max_tokens=24, seed=seed)) for seed in (1, 1, 2))
    )
    assert first.tokens == again.tokens != other.tokens
    stop = next(token for token in first.tokens[3:] if decode([token]).isalnum())
    for how in ({"stop_tokens": frozenset([stop])}, {"stop_strings": (decode([stop]),)}):
        stopped = await sampler.sample(prompt, SamplingParams(max_tokens=24, seed=1, **how))
        assert (stopped.tokens, stopped.cut_off) == (first.tokens[: first.tokens.index(stop) + 1], False)


@ONE_FAMILY
async def test_an_image_is_upright_and_on_white(attach):
    sampler, exif = await attach(), Image.Exif()
    exif[0x0112] = 6  # it lies on its side
    clear = noise(0)
    clear.putalpha(noise(1).convert("L"))
    clear.save(file := io.BytesIO(), "WEBP", exif=exif)
    prompt = prompt_of(sampler, file.getvalue())
    sample = await sampler.sample(prompt, SamplingParams(max_tokens=8))
    assert await gap_of(sampler, prompt, sample) < 1e-4


@ONE_FAMILY
async def test_a_groups_image_is_sent_once_and_again_if_vllm_drops_it(attach, served, monkeypatch):
    sampler, sent, upload = await attach(), [], Replica._upload
    monkeypatch.setattr(Replica, "_upload", lambda *given: sent.append(1) or upload(*given))
    prompt = prompt_of(sampler, noise(0))
    await asyncio.gather(*(sampler.sample(prompt, SamplingParams(max_tokens=4, seed=n)) for n in range(8)))
    assert len(sent) == 1
    await asyncio.to_thread(post, f"{served[1]}/reset_mm_cache")
    sample = await sampler.sample(prompt, SamplingParams(max_tokens=4))
    assert (len(sent), sampler.fleet.replicas[0].life) == (2, 1)
    assert await gap_of(sampler, prompt, sample) < 1e-3


@BOTH
@ONE_FAMILY
async def test_weights_enter_in_flight(attach, lora):
    sampler = await attach(lora)
    prompt = prompt_of(sampler, noise(0), "Look.")
    first = await sampler.sample(prompt, SamplingParams(max_tokens=8))
    await sampler.model.forward_backward([scored(prompt, first)], "cross_entropy")
    sampling = asyncio.gather(
        *(sampler.sample(prompt, SamplingParams(max_tokens=300, seed=n)) for n in range(4))
    )
    await sampler.sample(prompt, SamplingParams(max_tokens=8))
    async with sampler.updating():
        await sampler.model.optim_step(AdamParams(learning_rate=1e-2))
    for sample in await sampling:
        (expected,) = await sampler.model.forward([scored(prompt, sample)])
        assert 0 < (old := sample.versions.count(0)) < 300 == len(sample.tokens)
        assert sample.logprobs[old:] == pytest.approx(expected[old:], abs=1e-3)


@ONE_FAMILY
async def test_other_image_settings_than_the_learners_are_refused_at_the_start(attach):
    with pytest.raises(InputError, match="mm-processor-kwargs must hold the image_kwargs"):
        await attach(image_kwargs={"do_image_splitting": False})
    with pytest.raises(InfrastructureError, match="does not see an image as the learner does"):
        await attach(image_kwargs={"image_mean": [0.9, 0.1, 0.9]})


@ONE_FAMILY
@pytest.mark.parametrize(
    ("part", "setting", "value", "flag"),
    [
        ("multimodal", "mm_processor_cache_gb", 0, "mm-processor-cache-gb"),
        ("parallel", "data_parallel_size", 2, "data-parallel-size"),
        ("parallel", "_api_process_count", 2, "api-server-count"),
    ],
)
async def test_a_server_that_keeps_no_images_is_refused(attach, monkeypatch, part, setting, value, flag):
    def changed(config):
        section = (config if part == "parallel" else config["model_config"])[f"{part}_config"]
        assert setting in section
        section[setting] = value
        return flags_in(config)

    monkeypatch.setattr("toolgym_trainer.samplers.vllm.replica.flags_in", changed)
    with pytest.raises(NoVisionError, match=f"start it without --{flag}"):
        await attach()


@ONE_FAMILY
def test_the_server_fetches_no_url_and_opens_no_file(served, tmp_path):
    class Counting(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

    requests, marker = [], inspect_model(served[0]).placeholder
    noise(0).save(path := tmp_path / "image.png")
    with HTTPServer(("127.0.0.1", 0), Counting) as own:
        threading.Thread(target=own.serve_forever, daemon=True).start()
        causes = {f"http://127.0.0.1:{own.server_port}/a.png": "allowed domains", path.as_uri(): "local"}
        for url, cause in causes.items():
            parts = {"token_ids": [marker], "content_parts": [{"type": "image_url", "url": url}]}
            response = post(f"{served[1]}/inference/v1/generate", **parts, sampling_params={})
            assert (response.is_success, cause in response.text) == (False, True)
        own.shutdown()
    assert not requests


async def test_turns_with_several_images_have_the_learners_logprobs(attach, served):
    sampler = await attach()

    async def play(seed):
        prompt = prompt_of(sampler, noise(seed // 2), "Look.")
        for turn in range(3):
            sample = await sampler.sample(prompt, SamplingParams(max_tokens=8, seed=seed))
            assert await gap_of(sampler, prompt, sample) < served[2]
            prompt += [*sample.tokens, sampler._pretrained.placeholder]  # as if it were sampled
            prompt += prompt_of(sampler, "And", noise(10 + turn, 16, 32), *[noise(0)] * (not turn), "?")

    await asyncio.gather(*map(play, range(3)))


async def test_prompts_that_differ_only_in_their_image_share_no_cache(attach, served):
    sampler = await attach()
    first, second = (prompt_of(sampler, noise(n), "Look. " * 25, noise(2)) for n in (0, 1))
    assert first == second  # and longer than a block of the prefix cache
    for prompt, other in ((first, second), (second, first)):
        sample = await sampler.sample(prompt, SamplingParams(max_tokens=16))
        own = await gap_of(sampler, prompt, sample)
        assert own < served[2]
        assert await gap_of(sampler, other, sample) > 2 * own + 1e-3


async def test_a_trained_tower_replaces_the_cached_features(attach, served):
    sampler = await attach(train_vision=True)
    for name, parameter in sampler.model.weights.parameters.items():  # so that only the tower moves
        if {"language_model", "text_model", "lm_head"} & {*name.split(".")}:
            parameter.register_hook(lambda gradient: gradient * 0)
    prompt, params = prompt_of(sampler, "Look. " * 25, noise(0)), SamplingParams(max_tokens=16)
    before = await sampler.sample(prompt, params)
    async with sampler.updating():
        await sampler.model.forward_backward([scored(prompt, before)], "cross_entropy")
        await sampler.model.optim_step(AdamParams(learning_rate=0.1))
    after = await sampler.sample(prompt, params)
    assert await gap_of(sampler, prompt, after) < served[2] < await gap_of(sampler, prompt, before)


@pytest.mark.parametrize("weights", ["lora=null", "lora.rank=4"])
def test_a_run_steps(recipe, served, tmp_path, weights):
    base, url, tolerance = served
    restore(base, url)
    attached = f"model={base}", f"sampler={json.dumps({'name': 'vllm', 'urls': [url]})}", weights
    short = "steps=3", "group_size=16", "eval.tasks=1"
    train(recipe(*attached, *short, "optimizer.learning_rate=0.002", task="test/Slides-v0"), tmp_path)
    lines = metrics_of(tmp_path)
    assert [(line["unscored"], line["turns"] > 1.5) for line in lines] == [(0, True)] * 3
    assert sum(line["groups_trained"] for line in lines) > 2
    assert max(line["logprob_gap"] for line in lines if line["groups_trained"]) < tolerance
