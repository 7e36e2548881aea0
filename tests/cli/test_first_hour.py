"""`doctor` and `train --dry-run`."""

import importlib.metadata
import json
import os
import pkgutil
import subprocess
import sys

import pytest

import learning  # noqa: F401  it registers tasks
from toolgym import InfrastructureError, InputError, register
from toolgym_cli.commands.dry_run import show_dry_run
from toolgym_cli.trials import CHECKS
from toolgym_trainer import Datum, LoraParams, load_recipe, make_backend
from toolgym_trainer.diagnostics import checks
from toolgym_trainer.diagnostics.dry_run import dry_run
from toolgym_trainer.hardware.memory import estimate_memory
from toolgym_trainer.modeling.micro_batches import plan_micro_batches
from toolgym_trainer.run.folder import RunFolder


def toolgym(*arguments, cwd=None, **environment):
    command = [sys.executable, "-m", "toolgym_cli", *arguments]
    return subprocess.run(command, env=os.environ | environment, cwd=cwd, capture_output=True, text=True)


def test_doctor_runs_a_script_in_each_sandbox(backend):
    result = toolgym("doctor", backend.replace("local", "sandbox"))
    assert (result.returncode, result.stdout.split()[1], "ran a script" in result.stdout) == (
        0,
        "works",
        True,
    )


def test_doctor_tells_missing_from_broken_and_gives_each_a_fix(tmp_path):
    (tmp_path / "torch.py").write_text("import os; os.abort()")
    result = toolgym(
        *("doctor", "sandbox", "docker", "torch", "--json"),
        PATH=str(tmp_path),
        PYTHONPATH=os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]),
        DOCKER_HOST=f"unix://{tmp_path}/no.sock",
    )
    found = json.loads(result.stdout)
    assert [each["state"] for each in found.values()] == ["missing", "broken", "broken"]
    assert "apt install bubblewrap" in found["sandbox"]["fix"]
    assert ("DOCKER_HOST" in found["docker"]["fix"], "SIGABRT" in found["torch"]["detail"]) == (True, True)
    assert result.returncode == 1


def test_nothing_is_broken_without_the_train_extra(tmp_path):
    absent = "import sys; sys.modules |= dict.fromkeys(['torch', 'transformers', 'peft', 'ray'])"
    (tmp_path / "sitecustomize.py").write_text(absent)
    result = toolgym("doctor", "torch", "vllm", "ray", "tinker", "--json", PYTHONPATH=str(tmp_path))
    assert [each["state"] for each in json.loads(result.stdout).values()] == ["missing"] * 4


def test_doctor_knows_the_trainers_checks():
    assert tuple(checks.CHECKS) == CHECKS


@pytest.mark.slow
def test_a_crash_or_a_failing_fast_path_hides_no_other_check(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "if sys.orig_argv[-2] == 'sampling': os.abort()\n"
        "if sys.orig_argv[-2] == 'kernels': import torch; torch.nn.functional.rms_norm = None\n"
    )
    names = "sampling", "kernels", "lora"
    result = toolgym("doctor", "--train", *names, "--json", PYTHONPATH=str(tmp_path))
    found = json.loads(result.stdout)
    crashed, failing, sound = (found["checks"][name] for name in names)
    assert ([each["state"] for each in (crashed, failing, sound)], result.returncode) == (
        ["broken", "broken", "works"],
        1,
    )
    assert ("SIGABRT" in crashed["detail"], "without a fused norm" in failing["detail"]) == (True, True)
    assert ("Traceback" in failing["log"], found["machine"]["torch"]) == (
        True,
        importlib.metadata.version("torch"),
    )


@pytest.mark.parametrize(
    ("check", "target", "fault"),
    [
        (
            "sampling",
            "samplers.engine.cache.PrefixCache.store",
            lambda true: lambda *given: [1.1 * each for each in true(*given)],
        ),
        (
            "gradients",
            "modeling.logits._TargetScores.backward",
            lambda true: lambda context, grad: true(context, 1.1 * grad),
        ),
        (
            "graphs",
            "samplers.engine.graph_runner._FixedBatch.attend",
            lambda true: lambda *given: 1.1 * true(*given),
        ),
        (
            "flex-attention",
            "modeling.fast_paths.flex.FlexBatch.block_mask",
            lambda true: lambda batch, window: true(batch, None),
        ),
        ("lora", "modeling.lora.Adapter.adapted", lambda true: lambda *given: 1.01 * true(*given)),
        ("learning", "backends.optimizer.Optimizer.step", lambda true: lambda *_: 0.0),
    ],
)
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_each_check_fails_on_a_wrong_result(monkeypatch, tmp_path, check, target, fault):
    target = f"toolgym_trainer.{target}"
    monkeypatch.setattr(target, fault(pkgutil.resolve_name(target)))
    with pytest.raises(
        (InfrastructureError, ArithmeticError), match=r"differs from|from transformers|to only"
    ):
        checks.run_check(check, tmp_path)


def test_a_dry_run_that_does_not_fit_exits_with_1(tiny_model):
    result = toolgym("train", "--dry-run", f"model={tiny_model('talker')}", "steps=1", "--gpu-memory", "1")
    assert (result.returncode, "valid" in result.stdout, "and has 1.0 GiB" in result.stdout) == (
        1,
        False,
        True,
    )


def test_a_dry_run_plays_each_task_and_writes_nothing(tiny_model, tmp_path):
    mix = "mix.a.id=toolgym/Math-v0", "mix.b.id=toolgym/FrozenLake-v0", "mix.b.max_reply_tokens=64"
    settings = f"model={tiny_model('talker')}", "steps=1", *mix
    result = toolgym("train", "--dry-run", "--json", "--out", "run", *settings, cwd=tmp_path)
    found = json.loads(result.stdout)
    assert ([each["task"] for each in found["episodes"]], found["notes"]) == (["a", "b"], [])
    assert (found["memory"]["total"], [*tmp_path.iterdir()]) == (sum(found["memory"]["parts"].values()), [])


@pytest.fixture
def recipe(tiny_model):
    return lambda *more: load_recipe(None, [f"model={tiny_model('talker')}", "env.id=test/Digits-v0", *more])


def test_a_dry_run_finds_what_would_end_the_run(recipe, tiny_model, tmp_path):
    register("test/Crash-v0", data=[{"question": "a"}, {"question": "b"}], verifier=lambda *_: 1 / 0)
    with pytest.raises(InfrastructureError, match="ZeroDivisionError"):
        dry_run(recipe("env.id=test/Crash-v0"))
    with pytest.raises(InputError, match="micro_batch_tokens"):
        dry_run(recipe("backend.kwargs.micro_batch_tokens=many"))
    with pytest.raises(InputError, match="there is no device mps"):
        dry_run(recipe("backend.kwargs.device=mps"))
    (folder := RunFolder(tmp_path)).create(recipe(), "rows")
    with pytest.raises(InputError, match="seed differs"):
        dry_run(recipe("seed=1"), folder)
    assert "cut off" in dry_run(recipe("env.max_reply_tokens=1", f"model={tiny_model('llama')}")).unchecked[0]
    with pytest.raises(InputError, match="there is no command"):
        dry_run(recipe("sampler=vllm", "sampler.command=absent"))


def test_a_gpu_recipe_can_be_tried_without_one(recipe, monkeypatch, capsys):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    show_dry_run(recipe("backend=fsdp", "backend.kwargs={device: cuda, ranks: 4}"), as_json=False)
    out, notes = capsys.readouterr()
    assert ("on cuda, for each of 4 ranks" in out, "no GPU" in notes, "fixed reply" in notes) == (True,) * 3


@pytest.mark.anyio
@pytest.mark.parametrize("rank", [None, 4])
async def test_the_estimate_counts_the_parameters_that_a_backend_has(recipe, tiny_model, rank):
    backend = make_backend("local", tiny_model("talker"), {})
    trained = (await backend.open(rank and LoraParams(rank=rank))).weights.parameters.values()
    await backend.close()
    estimate = estimate_memory(recipe(*[f"lora.rank={rank}"] * bool(rank)), 100)
    frozen = estimate.model.parameters if rank else 0
    assert estimate.parts["weights and optimizer"] == 16 * sum(each.numel() for each in trained) + 4 * frozen


def test_the_estimate_counts_what_shares_a_pass_with_a_long_episode(recipe):
    data = [Datum([1] * 400 + [first] * 101, [500]) for first in range(2, 10)]
    largest = max(each.size for (each,) in plan_micro_batches(data, 200))
    found, expected = (
        estimate_memory(recipe(f"backend.kwargs.micro_batch_tokens={limit}"), episode).parts
        for limit, episode in [(200, 500), (largest, 1)]
    )
    assert (largest, found) == (600, expected)
