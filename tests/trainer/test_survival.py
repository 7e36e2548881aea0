"""Kills, signals, failing envs, a full disk and a diverging model."""

import collections
import itertools
import json
import multiprocessing
import os
import random
import resource
import signal
import threading
import time

import psutil
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from learning import Talk, episodes_of, metrics_of, start_training, steps_logged
from support import eventually, share_of_digits
from toolgym import InfrastructureError, InputError, register
from toolgym_trainer import Monitor, load_recipe, train
from toolgym_trainer.algorithms import losses
from toolgym_trainer.backends.learner import Learner
from toolgym_trainer.rollout.tasks import plan_tasks
from toolgym_trainer.run.folder import RunFolder
from toolgym_trainer.samplers.engine.scheduler import TreeEngine

KILLS = 20
faults = {}


class Faulty(Talk):
    def reset(self, **kwargs):
        faults.get("reset", bool)()
        return super().reset(**kwargs)

    def respond(self, response):
        faults.get("step", bool)()
        return super().respond(response)

    def close(self):
        if self.task is not None:
            faults.get("close", bool)()
        super().close()


def faulty_verifier(response, task):
    faults.get("verify", bool)()
    return share_of_digits(response, task)


register("test/Faulty-v0", Faulty)
register("test/FaultyVerifier-v0", data=[{"question": f"Q{n}"} for n in range(9)], verifier=faulty_verifier)


def crash():
    raise OSError("the tool is down")


def once(action):
    calls = itertools.count()
    return lambda: next(calls) or action()


class After(Monitor):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, metrics):
        if metrics["step"] == self.step:
            self.action()


@pytest.fixture(autouse=True)
def no_faults_left():
    yield
    faults.clear()


@pytest.fixture(scope="module")
def run_in_process():
    """Forked from a server that has imported everything, so that a kill lands in the run, not the imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["learning", "toolgym_trainer.assembly", "transformers.models.llama.modeling_llama"]
    )

    def run(settings, out, kill_after=None):
        process = context.Process(target=train, args=(settings, out), kwargs={"resume": True})
        process.start()
        started = time.monotonic()
        process.join(kill_after)
        process.kill()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        return process.exitcode == 0, time.monotonic() - started

    return run


def killed_runs(run_in_process, settings, folder, seconds):
    """Yield finished runs, each killed once or more, until there have been enough kills."""
    rng, kills = random.Random(0), 0
    while kills < KILLS:
        out, before = folder / f"after-{kills}-{rng.random()}", kills
        while not run_in_process(settings, out, rng.uniform(0, seconds))[0]:
            kills += 1
        if kills > before:
            yield out


def history(folder):
    lines = [(line["step"], line["reward"], line.get("eval_reward")) for line in metrics_of(folder)]
    return lines, [[each.messages for each in step] for step in episodes_of(folder)]


def assert_same_result(found, expected):
    summary = json.loads((expected / "summary.json").read_text())
    assert json.loads((found / "summary.json").read_text()) == summary
    assert history(found) == history(expected)
    assert RunFolder(found).warnings() == RunFolder(expected).warnings()
    assert sorted(path.relative_to(found) for path in found.rglob("*")) == sorted(
        path.relative_to(expected) for path in expected.rglob("*")
    )
    for file in (expected / summary["checkpoint"]).glob("*.safetensors"):
        assert_close(load_file(found / file.relative_to(expected)), load_file(file), rtol=0, atol=0)


@pytest.mark.long
def test_after_kills_at_random_moments_a_run_ends_with_the_same_bits(recipe, run_in_process, tmp_path):
    settings = recipe(
        *("steps=6", "checkpoint.every=2", "eval.every=3", "backend.kwargs.device=cpu", "group_size=4"),
        task="learning:test/Talk-v0",
    )
    _, seconds = run_in_process(settings, tmp_path / "whole")
    for out in killed_runs(run_in_process, settings, tmp_path, seconds):
        assert_same_result(out, tmp_path / "whole")


@pytest.mark.long
def test_after_kills_an_asynchronous_run_has_trained_each_task_once(recipe, run_in_process, tmp_path):
    settings = recipe(
        *("steps=8", "checkpoint.every=1", "rollout.staleness=3", "group_size=2"),
        "env.kwargs={rows: 50, delay: 0.02}",
        task="learning:test/Talk-v0",
    )
    with plan_tasks(settings) as plan:
        expected = collections.Counter(2 * [plan.draw(number).index for number in range(16)])
    _, seconds = run_in_process(settings, tmp_path / "whole")
    for out in killed_runs(run_in_process, settings, tmp_path, seconds):
        assert collections.Counter(each.index for step in episodes_of(out) for each in step) == expected
        assert [line["step"] for line in metrics_of(out)] == [*range(1, 9)]
        assert 0 < max(line["staleness_max"] for line in metrics_of(out)) <= 3


@pytest.mark.parametrize("extra", [[], ["algorithm=ppo", "lora.rank=4"]], ids=["full", "lora-critic"])
def test_resuming_from_every_step_of_two_epochs_gives_the_unbroken_run(recipe, tmp_path, extra):
    settings = recipe(
        "steps=4", "checkpoint.every=9", "backend.kwargs.device=cpu", *extra, task="test/Talk-v0"
    )
    train(settings, tmp_path / "whole")
    for step in range(1, 5):
        interrupt = After(step, lambda: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            train(settings, tmp_path / "broken", resume=True, monitor=interrupt)
        assert [path.name for path in (tmp_path / "broken/checkpoints").iterdir()] == [f"step-{step:06d}"]
    train(settings, tmp_path / "broken", resume=True)
    assert_same_result(tmp_path / "broken", tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "status", "backend"),
    [(signal.SIGINT, 130, "local"), (signal.SIGTERM, 143, "fsdp"), (signal.SIGKILL, -9, "fsdp")],
)
def test_a_signal_saves_if_it_can_and_leaves_no_process(recipe, tmp_path, number, status, backend):
    settings = "steps=9999", "checkpoint.every=9999", "rollout.staleness=1", f"backend={backend}"
    with start_training(recipe(*settings, task="learning:test/Talk-v0"), out := tmp_path / "run") as process:
        assert eventually(lambda: steps_logged(out) > 1, 180)
        children = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, number)
        if number == signal.SIGTERM:  # as a scheduler does
            for child in children:
                child.terminate()
        _, errors = process.communicate(timeout=60)
    assert (process.returncode, "Traceback" in errors) == (status, False), errors
    assert psutil.wait_procs(children, 30)[1] == []
    if number != signal.SIGKILL:
        assert (out / f"checkpoints/step-{steps_logged(out):06d}/optimizer.state").is_file()


def test_the_last_checkpoints_and_the_best_are_kept(recipe, tmp_path):
    worth = [0.0]
    register("test/Peak-v0", data=[{"question": "a"}, {"question": "b"}], verifier=lambda *_: worth[0])

    class Peak(Monitor):
        def on_step(self, metrics):
            worth[0] = float(metrics["step"] == 2)

    settings = "steps=8", "eval.every=1", "checkpoint={every: 2, keep: 2}", "env.max_reply_tokens=400"
    summary = train(recipe(*settings, task="test/Peak-v0"), tmp_path, monitor=Peak())
    assert sorted(int(path.name[5:]) for path in (tmp_path / "checkpoints").iterdir()) == [3, 6, 8]
    assert summary["best_checkpoint"] == "checkpoints/step-000003"


@pytest.mark.parametrize("limit", [20_000, 200_000], ids=["episodes", "optimizer"])
def test_a_disk_that_takes_no_more_leaves_the_last_checkpoint_whole(recipe, tmp_path, limit):
    settings = recipe("steps=3", "checkpoint.every=1", "backend.kwargs.device=cpu", task="test/Talk-v0")
    train(settings, tmp_path / "whole")
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    fill = After(2, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, usual[1])))
    try:
        with pytest.raises(InfrastructureError, match=r"cannot write .*step-000002.*File too large"):
            train(settings, tmp_path / "broken", monitor=fill)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert [path.name for path in (tmp_path / "broken/checkpoints").iterdir()] == ["step-000001"]
    train(settings, tmp_path / "broken", resume=True)
    assert_same_result(tmp_path / "broken", tmp_path / "whole")


@pytest.mark.parametrize(("owner", "method"), [(TreeEngine, "_advance"), (Learner, "run_micro_batch")])
def test_running_out_of_memory_saves_the_last_step(recipe, tmp_path, monkeypatch, owner, method):
    class Hog(Monitor):
        def on_step(self, metrics):
            if metrics["step"] == 2:
                monkeypatch.setattr(owner, method, lambda *_: torch.empty(2**50))

    with pytest.raises(InfrastructureError, match=r"out of memory .*Step 2 is saved.*cache_tokens"):
        train(recipe("steps=4"), tmp_path / "broken", monitor=Hog())
    monkeypatch.undo()
    train(recipe("steps=4"), tmp_path / "broken", resume=True)
    train(recipe("steps=4"), tmp_path / "whole")
    assert (
        len(
            {
                (tmp_path / run / "checkpoints/step-000004/model.safetensors").read_bytes()
                for run in ("broken", "whole")
            }
        )
        == 1
    )


def test_a_gradient_that_is_not_finite_leaves_the_last_checkpoint_whole(recipe, tmp_path, monkeypatch):
    settings = recipe("steps=3", "checkpoint.every=1", "backend.kwargs.device=cpu", task="test/Talk-v0")
    train(settings, tmp_path / "whole")
    diverge = After(1, lambda: monkeypatch.setitem(losses.LOSSES, "ppo", lambda now: now.sum() / 0))
    with pytest.raises(InfrastructureError, match="the gradient is not finite"):
        train(settings, tmp_path / "broken", monitor=diverge)
    monkeypatch.undo()
    train(load_recipe(tmp_path / "broken/config.yaml"), tmp_path / "broken", resume=True)
    assert_same_result(tmp_path / "broken", tmp_path / "whole")


@pytest.mark.parametrize("place", ["reset", "step", "verify", "close", "hang"])
def test_a_failing_or_hanging_env_is_retried_and_changes_no_reward(recipe, tmp_path, place):
    task = "test/FaultyVerifier-v0" if place == "verify" else "test/Faulty-v0"
    settings = recipe("rollout.timeout=3", "backend.kwargs.device=cpu", task=task)
    train(settings, tmp_path / "whole")
    planted = {
        "hang": {"step": once(lambda: threading.Event().wait(60))},
        "close": {"step": once(crash), "close": once(crash)},
    }.get(place, {place: once(crash)})
    train(settings, tmp_path / "broken", monitor=After(1, lambda: faults.update(planted)))
    assert [(line["retries"], line["unscored"]) for line in metrics_of(tmp_path / "broken")] == [
        (0, 0),
        (1, 0),
    ]
    assert_same_result(tmp_path / "broken", tmp_path / "whole")


@pytest.mark.parametrize("staleness", [0, 2])
@pytest.mark.parametrize(
    ("fault", "cause"), [(crash, "the tool is down"), (lambda: threading.Event().wait(60), r"0\.5 s")]
)
def test_sustained_failure_ends_the_run_and_names_the_cause(recipe, tmp_path, fault, cause, staleness):
    settings = recipe(
        "steps=50", "rollout.timeout=0.5", f"rollout.staleness={staleness}", task="test/Faulty-v0"
    )
    with pytest.raises(InfrastructureError, match=f"failed: .*{cause}"):
        train(settings, tmp_path, monitor=After(1, lambda: faults.update(reset=fault)))
    assert 1 <= steps_logged(tmp_path) <= 3
    assert (tmp_path / f"checkpoints/step-{steps_logged(tmp_path):06d}").is_dir()


def test_a_test_that_a_stop_cut_short_is_played_on_resuming(recipe, tmp_path):
    class StopInTest(Monitor):
        def on_phase(self, name, episodes):
            if name == "testing" and steps_logged(tmp_path / "broken"):
                signal.raise_signal(signal.SIGINT)

    settings = recipe("steps=3", "eval.every=2", "backend.kwargs.device=cpu", task="test/Talk-v0")
    train(settings, tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        train(settings, tmp_path / "broken", monitor=StopInTest())
    train(settings, tmp_path / "broken", resume=True)
    assert_same_result(tmp_path / "broken", tmp_path / "whole")


def test_a_run_does_not_resume_on_another_base_or_over_its_own_history(recipe, tmp_path):
    train(recipe("steps=1"), base := tmp_path / "base")
    settings = recipe(f"model={base}", "lora.rank=2", "checkpoint={every: 1, keep: 2}")
    train(settings, run := tmp_path / "run")
    (run / "checkpoints/step-000001/progress.json").write_text('{"format": 1}')
    with pytest.raises(InputError, match="lacks drawn"):
        train(settings, run, resume=True)
    (run / "checkpoints").rename(tmp_path / "moved")
    with pytest.raises(InputError, match="resuming would erase them"):
        train(settings, run, resume=True)
    train(recipe("steps=2"), base, resume=True)
    with pytest.raises(InputError, match=r"model was .*step-000001 when the run began"):
        train(settings, run, resume=True)
    assert steps_logged(run) == 2
