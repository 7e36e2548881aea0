"""The course of a run: its curriculum, its evaluations, stopping it, changing it and branching off it."""

import json
import subprocess
import sys
from collections import Counter

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from by_hand import episode
from learning import TESTS, episodes_of, flat, metrics_of
from support import share_of_digits
from toolgym import InputError, register
from toolgym_agent import load_episodes
from toolgym_trainer import Monitor, export, train
from toolgym_trainer.reporting import monitor
from toolgym_trainer.rollout.curriculum import Curriculum
from toolgym_trainer.rollout.tasks import plan_tasks
from toolgym_trainer.run.folder import RunFolder

ROWS = [{"question": f"Q{n}", "kind": ("easy", "mixed", "hard")[n % 3]} for n in range(13)]
QUICK = "env.unfinished=grade", "env.max_reply_tokens=8", "eval.tasks=2"


def by_kind(response, task):
    return {"easy": 1, "hard": 0, "mixed": sum(response.encode()) % 2}[task["kind"]]


register("test/Kinds-v0", data=ROWS, verifier=by_kind)


def weights_of(folder, step):
    return load_file(folder / f"checkpoints/step-{step:06d}/model.safetensors")


def changes_of(folder):
    return [json.loads(line) for line in (folder / "changes.jsonl").read_text().splitlines()]


def test_a_solved_task_is_played_once_and_a_resume_keeps_everything(recipe, tmp_path):
    settings = *QUICK, "algorithm=scalerl", "algorithm.prefer_mixed=3", "algorithm.minibatches=2"
    settings += "algorithm.epochs=2", "algorithm.overlong_buffer=4", "optimizer.warmup_steps=9"
    settings += "tasks_per_step=3", "optimizer.learning_rate=1e-4"
    train(recipe(*settings, "steps=9", task="test/Kinds-v0"), whole := tmp_path / "whole")
    for steps in (2, 5, 9):
        train(
            recipe(*settings, f"steps={steps}", task="test/Kinds-v0"),
            parts := tmp_path / "parts",
            resume=steps > 2,
        )
    played = [[each.index for each in flat(episodes_of(run)) if not each.member] for run in (whole, parts)]
    assert played[0] == played[1]
    easy = Counter(index for index in played[0] if ROWS[index]["kind"] == "easy")
    assert ({*easy.values()}, metrics_of(whole)[-1]["retired"] >= len(easy) >= 4) == ({1}, True)
    assert_close(weights_of(parts, 9), weights_of(whole, 9), rtol=0, atol=0)


def test_tasks_that_are_sometimes_solved_are_drawn_more_often(recipe):
    with plan_tasks(settings := recipe("algorithm.prefer_mixed=4", task="test/Kinds-v0")) as plan:
        curriculum = Curriculum(settings, plan, {})
        for index, row in enumerate(ROWS):
            group = [
                episode([reward]) for reward in {"easy": (1, 1), "hard": (0, 0), "mixed": (0, 1)}[row["kind"]]
            ]
            group[0].index = index
            curriculum.record(group)
        kinds = [(ROWS[plan.draw(n).index]["kind"], curriculum.accepts(n)) for n in range(3000)]
    shares = {kind: kinds.count((kind, True)) / sum(own == kind for own, _ in kinds) for kind, _ in {*kinds}}
    assert shares == pytest.approx({"mixed": 1, "easy": 0.25, "hard": 0.25}, abs=0.05)


def test_a_run_ends_in_good_order_once_every_task_is_retired(recipe, tmp_path):
    register("test/Solved-v0", data=ROWS[:5], verifier=lambda response, task: 1 + len(response.encode()) % 2)
    summary = train(recipe(*QUICK, "algorithm.retire_at=1", "steps=9", task="test/Solved-v0"), tmp_path)
    assert (summary["steps"], summary["checkpoint"]) == (2, "checkpoints/step-000002")


def test_each_evaluation_set_is_scored_by_name_and_never_trained_on(recipe, tmp_path, caplog):
    sets = {
        "kinds": {"id": "test/Kinds-v0", "kwargs": {"data": ROWS[:6]}, "tasks": 9},
        "digits": {"id": "test/Digits-v0"},
    }
    settings = f"eval.sets={json.dumps(sets)}", "eval.samples=4", "eval.temperature=1", "eval.top_p=0.9"
    summary = train(
        recipe(*QUICK, *settings, "eval.every=2", "tasks_per_step=6", task="test/Kinds-v0"), tmp_path
    )
    assert {each.index for each in flat(episodes_of(tmp_path))}.isdisjoint(range(6))
    assert "training rows are in eval.sets.kinds" in caplog.text
    played = load_episodes(tmp_path / "episodes/sets/kinds/eval-000002.jsonl")
    solved = {each.index for each in played if each.reward}
    kinds = summary["eval_after_sets"]["kinds"]
    assert (len(played), kinds["reward"]) == (24, pytest.approx(sum(each.reward for each in played) / 24))
    assert (kinds["pass_at"]["4"], [*kinds["pass_at"]]) == (pytest.approx(len(solved) / 6), ["1", "2", "4"])
    assert metrics_of(tmp_path)[-1]["eval_reward_sets"] == summary["eval_after_sets"]
    assert ([*summary["eval_before_sets"]], "4" in summary["eval_after_pass_at"]) == (
        ["kinds", "digits"],
        True,
    )
    assert summary == json.loads((tmp_path / "summary.json").read_text())


def test_the_starting_weights_can_be_the_best(recipe, tiny_model, tmp_path):
    def opposite(response, task):
        return share_of_digits(response, task) * (-1 if task.get("is_test") else 1)

    register("test/Opposite-v0", data=ROWS, verifier=opposite)
    test = "eval.kwargs.data=[{question: T, is_test: true}]", "eval.samples=32", "eval.temperature=1"
    summary = train(recipe(*QUICK, *test, "steps=8", task="test/Opposite-v0"), run := tmp_path / "run")
    assert summary["eval_after"] < summary["eval_before"]
    assert (summary["best_step"], summary["best_checkpoint"]) == (0, tiny_model("talker"))
    export(run, tmp_path / "best", best=True)
    assert_close(
        *(load_file(f"{each}/model.safetensors") for each in (tmp_path / "best", tiny_model("talker")))
    )


class Impatient(Monitor):
    steps = 0

    def on_step(self, metrics):
        self.steps = metrics["step"]

    def should_stop(self):
        return self.steps == 2


def test_a_monitor_of_the_recipe_stops_a_run_that_can_go_on(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(monitor, "Impatient", Impatient, raising=False)
    summary = train(recipe(*QUICK, "steps=4", f"monitors={monitor.__name__}:Impatient"), tmp_path)
    assert (summary["steps"], summary["checkpoint"], "eval_after" in summary) == (
        2,
        "checkpoints/step-000002",
        True,
    )
    assert train(recipe(*QUICK, "steps=4"), tmp_path, resume=True)["steps"] == 4
    with pytest.raises(InputError, match="not a subclass"):
        train(recipe("monitors=builtins:dict"), tmp_path / "other")


def test_a_resume_takes_another_rate_and_evaluation_and_records_that(recipe, tmp_path):
    train(recipe(*QUICK, "eval.tasks=1"), tmp_path)
    changed = *QUICK, "optimizer.learning_rate=0.5", "eval.sets.more.id=test/Kinds-v0"
    summary = train(recipe(*changed), tmp_path, resume=True)
    assert (len(load_episodes(tmp_path / "episodes/eval-000002.jsonl")), summary["best_step"]) == (2, 2)
    assert ("eval_before_sets" in summary, [*summary["eval_after_sets"]]) == (False, ["more"])
    assert len(load_episodes(tmp_path / "set-aside/1/episodes/eval-000002.jsonl")) == 1
    train(recipe(*changed, "steps=3"), tmp_path, resume=True)
    assert [line["learning_rate"] for line in metrics_of(tmp_path)] == [0.01, 0.01, 0.5]
    assert {"step": 2, "key": "optimizer.learning_rate", "from": 0.01, "to": 0.5} in changes_of(tmp_path)
    assert {"eval.tasks", "eval.sets.more.id", "steps"} < {each["key"] for each in changes_of(tmp_path)}
    for override, advice in (
        ("algorithm.epochs=2", "--from"),
        ("eval.kwargs.max_turns=1", "eval.sets"),
        ("seed=1", "new run"),
    ):
        with pytest.raises(InputError, match=advice):
            train(recipe(*changed, "steps=4", override), tmp_path, resume=True)


def test_a_branch_goes_on_as_its_parent_did_or_in_another_way(recipe, tmp_path):
    settings = *QUICK, "steps=4", "checkpoint.every=2", "checkpoint.keep=2"
    train(recipe(*settings), parent := tmp_path / "parent")
    before = {path: path.read_bytes() for path in parent.rglob("*") if path.is_file()}
    train(
        recipe(*settings),
        same := tmp_path / "same",
        branch_from=(start := parent / "checkpoints/step-000002"),
    )
    assert_close(weights_of(same, 4), weights_of(parent, 4), rtol=0, atol=0)
    assert [line["reward"] for line in metrics_of(same)] == [line["reward"] for line in metrics_of(parent)]

    code = "import support; from toolgym_cli.main import main; main()"
    arguments = (
        "train",
        "--from",
        start,
        "--out",
        (other := tmp_path / "other"),
        "algorithm=cispo",
        "group_size=3",
    )
    subprocess.run([sys.executable, "-c", code, *arguments], cwd=TESTS, check=True, capture_output=True)
    assert [line["episodes"] for line in metrics_of(other)] == [16, 16, 6, 6]
    assert {each.index for each in episodes_of(other)[0]} == {each.index for each in episodes_of(parent)[2]}
    assert {"run", "algorithm.loss", "group_size"} < {each["key"] for each in changes_of(other)}
    assert before == {path: path.read_bytes() for path in parent.rglob("*") if path.is_file()}

    for source, override, message in [
        (start, "lora.rank=4", "cannot change"),
        (start, "algorithm=ppo", "cannot change"),
        (parent, "seed=0", "at step 4 already"),
        (parent / "checkpoints/step-000003", "seed=0", "those of steps 2, 4"),
    ]:
        with pytest.raises(InputError, match=message):
            train(recipe(*settings, override), tmp_path / "refused", branch_from=source)
    assert not (tmp_path / "refused").exists()
    with pytest.raises(InputError, match="there is no loss"):
        train(recipe(*settings, "algorithm.loss=poo"), tmp_path / "mended", branch_from=start)
    assert train(recipe(*settings, "steps=3"), tmp_path / "mended", branch_from=start)["steps"] == 3


def test_a_branch_does_not_take_what_a_later_resume_changed(recipe, tmp_path):
    settings = *QUICK, "checkpoint.every=1", "checkpoint.keep=9", "optimizer.schedule=linear"
    first = recipe(*settings, "steps=2", task="test/Kinds-v0")
    train(first, tmp_path)
    later = recipe(*settings, "steps=3", "optimizer.learning_rate=1e-6", task="test/Kinds-v0")
    train(later, tmp_path, resume=True)
    assert [RunFolder(tmp_path).recipe_after(step) for step in (1, 2, 3)] == [first, later, later]
