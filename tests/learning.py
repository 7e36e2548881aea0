"""Data, tasks and comparisons that the trainer's tests share. Other processes import it as `learning`."""

import itertools
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version
from torch.testing import assert_close

from support import share_of_digits
from toolgym import ChatEnv, Turn, register
from toolgym_agent import load_episodes
from toolgym_trainer import AdamParams, Datum
from toolgym_trainer.backends.optimizer import read_state

TESTS = Path(__file__).parent
TORCHRUN = (
    *("-m", "torch.distributed.run", "--nproc-per-node", "2"),
    *("--master-addr", "127.0.0.1", "--master-port", "29555"),
)
HYBRID_PATH = "fast" if Version(transformers.__version__) >= Version("5.25") else "padded"


def require_exact_decoding(architecture):
    if architecture == "nemotron_h" and HYBRID_PATH == "padded":
        pytest.skip("this transformers clamps Nemotron-H's time step in a prompt, but not when decoding")


class Talk(ChatEnv):
    """Three turns, each paid for its digits. A turn takes `delay` seconds on average, with a long tail."""

    def __init__(self, rows=5, delay=0.0, max_turns=3, **kwargs):
        super().__init__([{"question": f"Q{n}"} for n in range(rows)], max_turns=max_turns, **kwargs)
        self.delay = delay

    def respond(self, response):
        time.sleep(self.delay * random.lognormvariate(-0.5, 1))
        return Turn("More.", share_of_digits(response, self.task))


register("test/Talk-v0", Talk)
register("test/Tied-v0", data=[{"question": "a"}, {"question": "b"}], verifier=lambda *_: 0.1)


def family(seed=0, count=12, longest=30):
    """Sequences that branch off one another, with duplicates and whole prefixes among them."""
    rng = random.Random(seed)
    sequences = [[rng.randrange(256) for _ in range(longest)]]
    while len(sequences) < count:
        parent = rng.choice(sequences)
        sequences.append(
            parent[: rng.randrange(len(parent) + 1)] + rng.choices(range(256), k=rng.randint(2, 20))
        )
    data = []
    for tokens in [*sequences, sequences[1], sequences[0][:9]]:
        positions = sorted(rng.sample(range(1, len(tokens)), max(len(tokens) // 3, 1)))
        draws = {name: [rng.uniform(-1, 1) for _ in positions] for name in ("weights", "advantages")}
        data.append(Datum(tokens, positions, {**draws, "logprobs": [rng.uniform(-7, -5) for _ in positions]}))
    return data


def flat(nested):
    return [value for values in nested for value in values]


async def step_and_read_gradients(model, folder):
    """On any backend. With no momentum, Adam's first moment is the gradient."""
    norm = await model.optim_step(AdamParams(learning_rate=1e-2, beta1=0, eps=1e-1))
    await model.save(folder)
    state = read_state(folder)
    return norm, {name: value for name, value in state.items() if name.endswith("/exp_avg")}


def stock_logprobs(module, datum):
    logprobs = module(torch.tensor([datum.tokens]), use_cache=False).logits[0].log_softmax(-1)
    return logprobs[[each - 1 for each in datum.positions], [datum.tokens[each] for each in datum.positions]]


def stock_gradients(module, data):
    """Return the logprobs, and the cross entropy's gradients that are not zero."""
    logprobs = torch.cat([stock_logprobs(module, datum) for datum in data])
    (-logprobs @ torch.tensor(flat(datum.inputs["weights"] for datum in data))).backward()
    gradients = {name.replace(".default", ""): each.grad for name, each in module.named_parameters()}
    return logprobs.tolist(), moving(gradients)


def moving(gradients):
    named = ((name.removesuffix("/exp_avg"), each) for name, each in gradients.items() if each is not None)
    return {name: each.cpu() for name, each in named if each.any()}


def gradients_of(model):
    return {name: each.grad for name, each in model.weights.parameters.items() if each.grad is not None}


def assert_alike(found, expected, share=2e-5):
    largest = max(tensor.abs().max() for tensor in expected.values())
    assert largest > 0
    assert_close(found, expected, rtol=0, atol=share * largest)


def metrics_of(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def steps_logged(folder):
    path = folder / "metrics.jsonl"
    return path.read_text().count("\n") if path.exists() else 0


def episodes_of(folder):
    return [load_episodes(path) for path in sorted(folder.glob("episodes/step-*.jsonl"))]


def start_training(recipe, out, *arguments, launcher=()):
    """The real command, in a process group of its own."""
    (file := out.with_suffix(".yaml")).write_text(recipe.model_dump_json())
    command = [sys.executable, *launcher, "-m", "toolgym_cli", "train", file, "--out", out, *arguments]
    return subprocess.Popen(
        command,
        env=os.environ
        | {"PYTHONPATH": os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def failing(function, after, error=RuntimeError):
    calls = itertools.count()

    def call(*arguments, **keywords):
        if next(calls) >= after:
            raise error("a kernel broke")
        return function(*arguments, **keywords)

    return call
