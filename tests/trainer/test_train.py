import asyncio
import json
import shutil

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from learning import episodes_of, metrics_of
from support import share_of_digits
from toolgym import ChatEnv, InputError, register
from toolgym_agent import Budget, TokenPolicy, load_episodes, rollout
from toolgym_trainer import Monitor, load_recipe, make_backend, train
from toolgym_trainer.algorithms.update import Updater
from toolgym_trainer.backends import local as backend
from toolgym_trainer.modeling.pretrained import inspect_model
from toolgym_trainer.rollout.tasks import plan_tasks


class Unsplit(ChatEnv):
    def __init__(self):
        super().__init__(lambda rng, split: {"question": split}, verifier=share_of_digits)


register("test/Unsplit-v0", Unsplit)
register("test/OnTest-v0", "toolgym_tasks.math:MathEnv", split="test")
register(
    "test/Mislabelled-v0", data=[{"question": "a"}, {"question": "b"}], verifier=lambda _, task: task["label"]
)


@pytest.mark.parametrize(
    ("architecture", "overrides"),
    [
        ("talker", ""),
        ("talker", "lora.rank=16"),
        ("qwen3_5_text", "env.max_reply_tokens=8 env.unfinished=grade temperature=1"),
        ("qwen3_moe", "env.max_reply_tokens=8 env.unfinished=grade temperature=1 lora.targets=experts"),
    ],
    ids=["full", "lora", "hybrid", "experts"],
)
def test_a_tiny_model_learns(recipe, tiny_model, tmp_path, architecture, overrides):
    # An adapter cannot enlarge the frozen output layer's logits, so a low temperature gives it the range.
    settings = "steps=20", "tasks_per_step=4", "optimizer.learning_rate=0.003", "temperature=0.5"
    train(recipe(*settings, f"model={tiny_model(architecture)}", *overrides.split()), tmp_path)
    rewards = [line["reward"] for line in metrics_of(tmp_path)]
    assert rewards[0] < 0.15
    assert sum(rewards[-5:]) / 5 > 0.7


def test_the_run_folder_holds_the_whole_run(recipe, tmp_path):
    settings = recipe("eval.every=1", "checkpoint.every=1", "temperature=0.8", task="test/Talk-v0")
    summary = train(settings, tmp_path)
    assert summary == json.loads((tmp_path / "summary.json").read_text())
    assert (summary["format"], summary["steps"], summary["backend"].endswith("fast path")) == (1, 2, True)
    assert load_recipe(tmp_path / "config.yaml") == settings
    assert "torch: " in (tmp_path / "config.yaml").read_text()
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000002"]
    for step, line in enumerate(metrics_of(tmp_path), 1):
        episodes = load_episodes(tmp_path / "episodes" / f"step-{step:06d}.jsonl")
        assert (line["step"], line["reward"]) == (
            step,
            pytest.approx(sum(each.reward for each in episodes) / 16),
        )
        assert line["turns"] > 1
        assert line["grad_norm"] > 0
        assert line["logprob_gap_max"] < 1e-3
        assert {version for each in episodes for version in each.branches[0].versions} == {step - 1}
    assert line["eval_reward"] == summary["eval_after"]


@pytest.mark.anyio
async def test_a_bound_of_zero_is_the_plain_synchronous_loop(recipe, tmp_path):
    settings = recipe("steps=3", "rollout.staleness=0", "backend.kwargs.device=cpu", task="test/Talk-v0")
    train(settings, tmp_path)
    local = make_backend("local", settings.model, settings.backend.kwargs)
    model = await local.open()
    policy = TokenPolicy(model, inspect_model(settings.model).renderer(), context_length=1024)
    with plan_tasks(settings) as plan:
        for step in range(3):
            draws = [plan.draw(number) for number in (2 * step, 2 * step + 1)]
            tasks, how = [draw.index for draw in draws], {"seed": draws[0].seed, "group_size": 8}
            budget = Budget(max_reply_tokens=24)
            episodes = await rollout(plan.sources[0].train_envs, policy, tasks, budget=budget, **how)
            await Updater(settings, model).update(episodes)
    await local.close()
    saved = load_file(tmp_path / "checkpoints/step-000003/model.safetensors")
    assert_close(saved, model.weights.state(), rtol=0, atol=0)


def test_an_update_reaches_running_episodes_and_none_passes_the_bound(recipe, tmp_path):
    train(recipe("steps=8", "rollout.staleness=3", "env.kwargs.delay=0.1", task="test/Talk-v0"), tmp_path)
    versions = [[{*each.branches[0].versions} for each in step] for step in episodes_of(tmp_path)]
    assert any(len(own) > 1 for step in versions for own in step)
    for updates, step in enumerate(versions):
        assert (len(step), {*range(updates - 3, updates + 1)} >= set().union(*step)) == (16, True)


def test_tied_groups_make_no_update_and_still_log_the_gap(recipe, tmp_path):
    train(recipe("steps=1", "env.max_reply_tokens=400", task="test/Tied-v0"), tmp_path)
    (line,) = metrics_of(tmp_path)
    assert (line["groups_trained"], line["grad_norm"]) == (0, 0)
    assert line["logprob_gap"] < 1e-4
    assert json.loads((tmp_path / "checkpoints/step-000001/toolgym.json").read_text())["version"] == 0


def test_a_run_is_never_overwritten_or_resumed_with_other_settings(recipe, tmp_path):
    train(recipe(), tmp_path / "run")
    (tmp_path / "notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for out, settings, resume, message in [
        ("run", recipe(), False, "holds a run already"),
        (".", recipe(), False, "not an empty folder"),
        ("notes.txt", recipe(), False, "not an empty folder"),
        ("notes.txt/run", recipe(), False, "cannot start a run"),
        ("run", recipe("seed=1"), True, "seed differs"),
        ("run", recipe("steps=1"), True, "has taken 2 steps"),
        (".", recipe(), True, "not an empty folder"),
    ]:
        with pytest.raises(InputError, match=message):
            train(settings, tmp_path / out, resume=resume)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("env.id=test/Digit-v0", "there is no task"),
        ("env.kwargs.dta=1", "takes no argument dta"),
        ("env.kwargs.data=[{question: a}, {text: b}]", r"data\[1\] has no field 'question'"),
        ("env.kwargs.data=[{question: a}]", "every training row is also a test row"),
        ("env.id=test/Mislabelled-v0", "has no field 'label'"),
        ("env.id=test/Unsplit-v0", "must pass split= on"),
        ("env.id=test/OnTest-v0", "would train on the tasks"),
        (
            f"env.kwargs.data=[{{question: a}}, {{question: {'x' * 2000}}}]",
            "prompt of task 1 takes 2019 tokens.*1024",
        ),
        ("model=./no/such/model", "there is no model folder"),
        ("model=runs/no--hub", "there is no such folder, and the hub did not give it"),
        ("backend.name=locl", r"did you mean local\?"),
        ("backend.name=no_such_module:Backend", "cannot load the backend"),
        ("backend.kwargs.devise=cpu", "devise"),
        ("algorithm.advantages=gpro", r"did you mean grpo\?"),
        ("algorithm.loss=cross_entropy", "would ignore the rewards"),
        ("algorithm.loss_settings.clip=0.2", "has no setting clip"),
        ("algorithm={name: sft, episodes: nowhere}", "holds no saved episodes"),
        ("sampler={name: vllm, command: no-such-vllm}", "there is no command no-such-vllm"),
        ("backend.kwargs.device=tpu", "there is no device tpu"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_input_is_found_before_weights_load(recipe, tmp_path, monkeypatch, override, message):
    monkeypatch.setattr(backend, "load_module", lambda name: pytest.fail("the weights were loaded"))
    with pytest.raises(InputError, match=message):
        train(recipe(override), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("lost", "message"), [("model.*", "cannot load the model"), ("tokenizer*", "tokenizer")]
)
def test_an_incomplete_model_folder_is_refused(recipe, tiny_model, tmp_path, lost, message):
    shutil.copytree(tiny_model("qwen2"), tmp_path / "model", ignore=shutil.ignore_patterns(lost))
    with pytest.raises(InputError, match=message):
        train(recipe(f"model={tmp_path / 'model'}"), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_one_file_is_split_and_each_epoch_serves_every_other_row_once(recipe):
    with plan_tasks(recipe("tasks_per_step=3")) as plan, plan_tasks(recipe("seed=1")) as other:
        epochs = [[plan.draw(number).index for number in range(start, start + 18)] for start in (0, 18)]
        assert len(plan.sources[0].eval_tasks) == 2
        assert plan.sources[0].eval_tasks != other.sources[0].eval_tasks
    assert epochs[0] != epochs[1]
    assert all(sorted([*epoch, *plan.sources[0].eval_tasks]) == list(range(20)) for epoch in epochs)


def test_no_copy_of_a_test_row_is_trained_on(recipe, caplog):
    rows = [{"id": n, "question": f"Q{n % 20}", "answer": "a"} for n in range(40)]
    with plan_tasks(recipe(f"env.kwargs.data={json.dumps(rows)}")) as plan:
        assert (len(plan.sources[0].train_rows), len(plan.sources[0].eval_tasks)) == (36, 2)
        assert not {row % 20 for row in plan.sources[0].train_rows} & {
            row % 20 for row in plan.sources[0].eval_tasks
        }
    with plan_tasks(recipe("eval.kwargs.data=[{question: Q3}]")) as plan:
        assert 3 not in plan.sources[0].train_rows
        assert "1 training rows are also test rows" in caplog.text


def test_a_run_resumes_only_on_the_same_rows_and_once_it_has_stopped(recipe, tmp_path):
    rows, run = tmp_path / "rows.jsonl", tmp_path / "run"
    rows.write_text('{"question": "a"}\n{"question": "b"}\n')
    settings = recipe(f"env.kwargs.data={rows}")

    class Intruder(Monitor):
        def on_step(self, metrics):
            with pytest.raises(InputError, match="another process is training"):
                train(settings, run, resume=True)

    train(settings, run, monitor=Intruder())
    assert train(recipe(f"model={run}", "steps=1"), tmp_path / "next")["steps"] == 1
    rows.write_text(rows.read_text() + '{"question": "c"}\n')
    with pytest.raises(InputError, match="rows have changed"):
        train(settings, run, resume=True)


def test_test_tasks_come_from_the_test_split_or_their_own_data(recipe):
    with plan_tasks(recipe("eval.kwargs.data=[{question: held}]")) as plan:
        assert (len(plan.sources[0].train_rows), plan.sources[0].eval_envs.reset()[0][0][0]["content"]) == (
            20,
            "held",
        )
    with plan_tasks(recipe(task="toolgym/Math-v0")) as plan:
        assert len(plan.sources[0].eval_tasks) == 64
        assert (
            plan.sources[0].eval_envs.reset(options={"index": 0})[0][0]
            != plan.sources[0].train_envs.reset(options={"index": 0})[0][0]
        )


def test_train_takes_plain_settings_and_runs_inside_an_event_loop(recipe, tmp_path):
    async def notebook_cell():
        return train(recipe("steps=1").model_dump(), tmp_path)

    assert asyncio.run(notebook_cell())["steps"] == 1
