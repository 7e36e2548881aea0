"""No rank holds a whole model while it loads or saves."""

import asyncio
import json
import sys

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file

from learning import family, flat
from support import make_tokenizer, stock_model, tiny_module
from toolgym import InfrastructureError, InputError
from toolgym_trainer import AdamParams, export, make_backend
from toolgym_trainer.backends.fsdp.ranks import Lost, Ranks, Reply

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

# The allocator is to return small tensors to the system, as it does those of a real model.
SCALED_DOWN = """
from toolgym_trainer.modeling import shards
from toolgym_trainer.system import process
shards.MAX_FILE_BYTES, process._MALLOC_OPTIONS = {}, {{-3: 2**16}}
"""


@pytest.fixture
async def open_with_small_files(tmp_path, monkeypatch):
    """The ranks are other processes, so the limit is lowered as they start."""
    backends = []

    async def make(name, model, file_bytes=1, **kwargs):
        (tmp_path / "sitecustomize.py").write_text(SCALED_DOWN.format(file_bytes))
        monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
        backends.append(make_backend(name, str(model), {"device": "cpu", **kwargs}))
        return backends[-1], await backends[-1].open()

    yield make
    for backend in backends:
        await backend.close()


async def step(model, seed):
    await model.forward_backward(family(seed, count=4), "cross_entropy")
    await model.optim_step(AdamParams(learning_rate=1e-2, eps=1e-1))
    return flat(await model.forward(family(9, count=2)))


def tensors_in(folder):
    return {name: each for path in folder.glob("*.safetensors") for name, each in load_file(path).items()}


async def test_a_checkpoint_in_pieces_is_the_same_model_at_any_number_of_ranks(
    open_with_small_files, tiny_model, tmp_path
):
    base, pieces, whole = tiny_model("qwen3_5_moe"), tmp_path / "pieces", tmp_path / "whole"
    (_, two), (_, one) = [await open_with_small_files(name, base) for name in ("fsdp", "local")]
    for model, folder in ((two, pieces), (one, whole)):
        await step(model, 0)
        await one.save(folder)  # over which the pieces are written
        await model.save(folder)
    assert min(len([*pieces.glob(each)]) for each in ("model-*.safetensors", "optimizer.state*")) > 3
    torch.testing.assert_close(tensors_in(pieces), tensors_in(whole), atol=1e-4, rtol=0)
    assert json.loads((pieces / "config.json").read_bytes()) == json.loads(
        (whole / "config.json").read_bytes()
    )
    export(pieces, tmp_path / "exported")
    assert type(stock_model(tmp_path / "exported")) is type(stock_model(pieces)) is type(stock_model(base))

    expected = await step(one, 1)
    _, three = await open_with_small_files("fsdp", base, ranks=3)  # which do not divide the four experts
    for model in (one, three):
        await model.load(pieces)
        assert await step(model, 1) == pytest.approx(expected, abs=2e-4)

    (pieces / "optimizer.state.2").unlink()
    with pytest.raises(InputError, match=r"optimizer\.state\.2"):
        await three.load(pieces)
    (pieces / "optimizer.state.2").mkdir()  # so that rank 1 alone cannot write
    with pytest.raises(InfrastructureError, match="cannot write"):
        await two.save(pieces)
    assert await step(two, 1) == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize(
    ("other", "message"), [(Lost(crash="killed"), "rank 1 was lost"), (Reply(crash="reset"), "cannot write")]
)
def test_a_save_that_fails_names_its_first_cause(other, message):
    class Failing(Ranks):
        start = close = _send = lambda *_: None

        def _receive(self, ranks, seconds):
            return {0: Reply(refusal=InfrastructureError("cannot write")), 1: other}

    with pytest.raises(InfrastructureError, match=message):
        Failing(2, "cpu", 5).call("save")


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says which pages are shared")
async def test_no_rank_holds_a_whole_model(open_with_small_files, tiny_model, tmp_path):
    """Pages that only map the checkpoint's files are not counted, since the system can drop them."""
    module = tiny_module("qwen3_moe", num_hidden_layers=24, num_experts=16, moe_intermediate_size=1024)
    size = 4 * module.num_parameters()
    module.to(torch.bfloat16).save_pretrained(base := tmp_path / "base")
    make_tokenizer().save_pretrained(base)
    backend, _ = await open_with_small_files("fsdp", tiny_model("qwen3_moe"), ranks=4)

    def held():
        ranks = (psutil.Process(child.pid).memory_info() for child in backend._ranks._children)
        return np.array([each.rss - each.shared for each in ranks])

    async def load_and_save():
        await (await backend.reference(str(base))).save(tmp_path / "saved", optimizer=False)

    idle = peak = held()
    working = asyncio.create_task(load_and_save())
    while not (await asyncio.wait([working], timeout=0.005))[0]:
        peak = np.maximum(peak, held())
    working.result()
    shares = (peak - idle) / size
    assert 1 / 5 < shares.min() <= shares.max() < 3 / 5  # a quarter, and the layers in passing
