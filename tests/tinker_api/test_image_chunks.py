"""Image chunks: from the SDK and the cookbook's renderer, and from toolgym's own clients."""

import io
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import numpy as np
import pytest
import tinker
from PIL import Image
from tinker_cookbook.completers import TinkerTokenCompleter
from tinker_cookbook.image_processing_utils import get_image_processor
from tinker_cookbook.renderers import get_renderer
from tinker_cookbook.rl.data_processing import trajectory_to_data
from tinker_cookbook.supervised.data import conversation_to_datum

from learning import flat, metrics_of
from serving import KEY, serve
from support import stock_model
from toolgym import InputError
from toolgym.chat.images import MAX_IMAGE_BYTES, MAX_IMAGES
from toolgym_agent import SamplingParams
from toolgym_tinker.chunks import model_input
from toolgym_tinker.cookbook import TaskDatasetBuilder
from toolgym_tinker.server import serving
from toolgym_tinker.server.prompts import Prompts, chunks_of
from toolgym_trainer import Datum, LoraParams, load_recipe, make_backend, train
from toolgym_trainer.modeling.pretrained import inspect_model
from vision import SEEING, noise, saying, stock_image_logprobs, stock_processor

pytestmark = pytest.mark.anyio

SHORT = tinker.SamplingParams(max_tokens=4, stop=[], seed=0)
TEXT = tinker.EncodedTextChunk(tokens=[40, 41, 42])
ONE_TILE = {"do_image_splitting": False}


@pytest.fixture(scope="module")
def qwen(seeing_model, tmp_path_factory):
    with serve(seeing_model("qwen3_5"), tmp_path_factory.mktemp("qwen")) as running:
        yield running
        assert "Traceback" not in running.log.read_text()


@pytest.fixture(scope="module")
def smol(seeing_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("smol")
    with serve(seeing_model("idefics3"), folder, "image_kwargs.do_image_splitting=false") as running:
        yield running


@pytest.fixture(scope="module")
def clients(qwen):
    with qwen.connect() as service:
        trainer = service.create_lora_training_client(qwen.model, rank=4, seed=0).result()
        yield trainer, service.create_sampling_client(base_model=qwen.model).result()


def file_of(image, kind="PNG"):
    image.save(file := io.BytesIO(), kind)
    return file.getvalue()


def chunk_of(data, **fields):
    return tinker.types.ImageChunk(data=data, format="png", **fields)


def two_turns(first=None):
    return [
        saying("user", first or noise(0), "Look."),
        {"role": "assistant", "content": "One"},
        saying("user", "And", noise(1, 16, 32), noise(0), "?"),
    ]


def stock_logprobs(model, tokens, positions):
    datum = Datum(tokens, positions)
    return stock_image_logprobs(stock_model(model), stock_processor(model), datum).tolist()


@pytest.mark.parametrize("architecture", SEEING)
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_chunks_give_back_the_tokens_that_they_were_made_from(seeing_model, architecture, kind):
    pretrained = inspect_model(seeing_model(architecture))
    tokens = pretrained.renderer().prompt(two_turns(file_of(noise(5), kind)), [])
    sent = model_input(tokens)
    texts = flat(chunk.tokens for chunk in sent.chunks if chunk.type == "encoded_text")
    assert (sent.length, pretrained.placeholder in texts) == (len(tokens), False)
    read = Prompts(pretrained, {}).tokens(chunks_of(sent))
    assert read == tokens
    for own, other in zip(read, tokens, strict=True):
        if own == pretrained.placeholder and not own.row:
            assert own.image.file.pixels().tobytes() == other.image.file.pixels().tobytes()


def test_samples_and_prompt_logprobs_are_those_of_stock(qwen, clients):
    tokens, sampler = inspect_model(qwen.model).renderer().prompt(two_turns(), []), clients[1]
    expected = stock_logprobs(qwen.model, [*tokens, 0], range(1, len(tokens)))
    assert sampler.compute_logprobs(model_input(tokens)).result()[1:] == pytest.approx(expected, abs=3e-4)

    uncounted = [chunk_of(each.data) if each.type == "image" else each for each in model_input(tokens).chunks]
    (found,) = sampler.sample(tinker.ModelInput(chunks=uncounted), 1, SHORT).result().sequences
    expected = stock_logprobs(qwen.model, tokens + found.tokens, range(len(tokens), len(tokens) + 4))
    assert found.logprobs == pytest.approx(expected, abs=3e-4)


def test_the_cookbooks_renderer_and_data_line_up_and_learn(qwen, clients):
    trainer, pretrained = clients[0], inspect_model(qwen.model)
    renderer = get_renderer("qwen3_vl_instruct", pretrained.tokenizer, get_image_processor(qwen.model))
    parts = [{"type": "image", "image": noise(0)}, {"type": "text", "text": "Or"}]
    parts.append({"type": "image", "image": noise(1, 16, 32)})
    messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": "Two."}]
    datum = conversation_to_datum(messages, renderer, None)
    (rows,) = datum.loss_fn_inputs["weights"].to_numpy().nonzero()

    files = [each.data for each in datum.model_input.chunks if each.type == "image"]  # it made JPEGs of them
    tokens = pretrained.renderer().prompt([saying("user", files[0], "Or", files[1])], [])[: rows[0] + 1]
    tokens += datum.loss_fn_inputs["target_tokens"].to_numpy()[rows].tolist()
    expected = stock_logprobs(qwen.model, tokens, (rows + 1).tolist())
    for method in (trainer.forward, trainer.forward_backward):
        before = method([datum], "cross_entropy").result()
        assert before.loss_fn_outputs[0]["logprobs"].to_numpy()[rows] == pytest.approx(expected, abs=3e-4)
    trainer.optim_step(tinker.AdamParams(learning_rate=0.002)).result()
    after = trainer.forward([datum], "cross_entropy").result()
    assert after.metrics["loss:sum"] < before.metrics["loss:sum"]


def assert_refused(trainer, sampler, chunks, cause):
    prompt = tinker.ModelInput(chunks=[TEXT, *chunks, TEXT])
    datum = tinker.Datum(prompt, {"target_tokens": np.zeros(prompt.length, np.int64)})
    with pytest.raises(tinker.RequestFailedError, match=cause):
        sampler.sample(prompt, 1, SHORT).result()
    with pytest.raises(tinker.RequestFailedError, match=cause):
        trainer.forward_backward([datum], "cross_entropy").result()
    assert sampler.sample(tinker.ModelInput(chunks=[TEXT]), 1, SHORT).result().sequences


@pytest.mark.parametrize(
    ("data", "expected", "count", "cause"),
    [
        (lambda: file_of(noise(0)), 7, 1, "expected_tokens=7, and takes 6 tokens"),
        (lambda: file_of(noise(0))[:200], 6, 1, "cannot be decoded"),
        (lambda: b"no image", 6, 1, "damaged"),
        (lambda: bytes(MAX_IMAGE_BYTES + 1), 6, 1, "at most 20 MiB"),
        (lambda: file_of(Image.new("1", (9000, 9000))), 6, 1, "pixels"),
        (lambda: file_of(noise(0)), 6, MAX_IMAGES + 1, f"at most {MAX_IMAGES} images"),
        (lambda: file_of(noise(0)), 6, 200, "more than the model's 1024 tokens"),
    ],
)
def test_a_bad_image_fails_its_request(clients, data, expected, count, cause):
    assert_refused(*clients, [chunk_of(data(), expected_tokens=expected)] * count, cause)


def test_a_pointer_is_never_followed(clients):
    class Counting(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

    requests = []
    with HTTPServer(("127.0.0.1", 0), Counting) as own:
        threading.Thread(target=own.serve_forever, daemon=True).start()
        url, size = f"http://127.0.0.1:{own.server_port}/a.png", {"width": 24, "height": 16}
        pointer = tinker.types.ImageAssetPointerChunk(format="png", location=url, expected_tokens=6, **size)
        assert_refused(*clients, [pointer], "fetches no image")
        own.shutdown()
    assert not requests


def test_a_text_model_refuses_images_and_their_settings(server, service, new_client, tmp_path):
    sampler = service.create_sampling_client(base_model=server.model).result()
    assert_refused(new_client(), sampler, [chunk_of(file_of(noise(0)), expected_tokens=6)], "text-only model")
    with pytest.raises(AssertionError, match="image_kwargs does not apply"):
        serve(server.model, tmp_path, "image_kwargs.do_resize=false").__enter__()
    assert serving._read_settings(["image_kwargs={a: 1}", "backend=fsdp"]).image_kwargs == {"a": 1}


def test_the_server_answers_while_it_decodes(qwen, clients):
    large = [chunk_of(file_of(Image.new("RGB", (6000, 6000 + number)))) for number in range(2)]
    waits = []
    with ThreadPoolExecutor(1) as thread, qwen.http() as http:
        started = time.monotonic()
        sampling = thread.submit(
            lambda: clients[1].sample(tinker.ModelInput(chunks=large), 1, SHORT).result()
        )
        while not sampling.done():
            waits.append(http.get("healthz").elapsed.total_seconds())
            time.sleep(0.02)
    assert sampling.result().sequences
    assert max(waits) < (time.monotonic() - started) / 5


def test_the_openai_route_sees_images(qwen, server):
    def ask(served, image):
        body = {"model": served.model, "messages": [saying("user", image)], "temperature": 0, "max_tokens": 8}
        url, key = f"{served.url}/oai/api/v1/chat/completions", {"X-API-Key": KEY}
        return httpx.post(url, json=body, headers=key, timeout=60, trust_env=False)

    first, second = (ask(qwen, noise(seed)).raise_for_status().json() for seed in (0, 1))
    prompt = inspect_model(qwen.model).renderer().prompt([saying("user", noise(0))], [])
    assert first["usage"]["prompt_tokens"] == len(prompt)
    assert first["choices"][0]["message"] != second["choices"][0]["message"]
    refused = ask(server, noise(0))
    assert (refused.status_code, "text-only model" in refused.text) == (400, True)


async def test_the_backend_agrees_with_the_local_one(smol):
    pretrained = inspect_model(smol.model)
    prompt = pretrained.renderer(image_kwargs=ONE_TILE).prompt(two_turns(), [])
    remote, local = (
        make_backend("tinker", smol.model, {"base_url": smol.url}),
        make_backend("local", smol.model, {}),
    )
    model, twin = await remote.open(LoraParams(rank=4)), await local.open(LoraParams(rank=4))
    sample = await model.sample(prompt, SamplingParams(max_tokens=4))
    inside = prompt.index(pretrained.placeholder) + 1  # this datum's last position cuts an image in two
    data = [Datum(prompt + sample.tokens, range(len(prompt), len(prompt) + 4)), Datum(prompt, [1, inside])]
    expected = flat(await twin.forward(data))
    assert sample.logprobs == pytest.approx(expected[:4], abs=3e-4)
    for scorer in (model, await remote.reference(smol.model)):
        assert flat(await scorer.forward(data)) == pytest.approx(expected, abs=3e-4)
        with pytest.raises(InputError, match="placeholders as plain ids"):
            await scorer.forward([Datum([*map(int, prompt)], [len(prompt) - 1])])
    with pytest.raises(InputError, match=r"image_kwargs is \{'do_image_splitting': False\}"):
        await model.sample(pretrained.renderer().prompt(two_turns(), []), SamplingParams(max_tokens=1))
    for backend in (remote, local):
        await backend.close()


def test_a_run_with_images_steps_through_the_server(smol, tmp_path):
    task = f"model={smol.model}", "env.id=test/Slides-v0", "env.max_reply_tokens=8", "env.unfinished=grade"
    remote = "backend=tinker", f"backend.kwargs.base_url={smol.url}", "lora.rank=4"
    short = "steps=2", "tasks_per_step=2", "group_size=4", "eval.tasks=1", f"image_kwargs={ONE_TILE}"
    train(load_recipe(None, [*task, *remote, *short]), tmp_path)
    lines = metrics_of(tmp_path)
    assert [(line["unscored"], line["logprob_gap_max"] < 1e-3) for line in lines] == [(0, True)] * 2


async def test_a_task_with_images_gives_the_cookbook_chunks(smol):
    sizes = {"batches": 1, "batch_size": 1, "group_size": 2, "test_tasks": 1, "image_kwargs": ONE_TILE}
    task = {"task": "test/Slides-v0", "task_kwargs": {}}
    (group,) = (await TaskDatasetBuilder(model_name=smol.model, **task, **sizes)())[0].get_batch(0)
    service = smol.connect()
    trainer = await service.create_lora_training_client(smol.model, rank=4)
    sampler = await service.create_sampling_client(base_model=smol.model)
    played = await group.run(TinkerTokenCompleter(sampler, max_tokens=6))
    for datum in flat(trajectory_to_data(each, 1.0) for each in played.trajectories_G):
        assert any(chunk.type == "image" for chunk in datum.model_input.chunks)
        sampled = datum.loss_fn_inputs.pop("mask").to_numpy() > 0
        (found,) = (await trainer.forward([datum], "importance_sampling")).loss_fn_outputs
        expected = datum.loss_fn_inputs["logprobs"].to_numpy()[sampled]
        assert found["logprobs"].to_numpy()[sampled] == pytest.approx(expected, abs=3e-4)
