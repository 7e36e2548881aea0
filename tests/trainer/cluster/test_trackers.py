import json

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from learning import metrics_of
from toolgym_trainer import train


def test_tensorboard_has_each_step_once_after_a_resume(recipe, tmp_path):
    summary = train(recipe("trackers=tensorboard", "eval.every=2"), tmp_path)
    train(recipe("trackers=[tensorboard]", "eval.every=2", "steps=3"), tmp_path, resume=True)
    events = EventAccumulator(str(tmp_path / "logs/tensorboard")).Reload()
    rewards = [(line["step"], pytest.approx(line["reward"])) for line in metrics_of(tmp_path)]
    assert [(each.step, each.value) for each in events.Scalars("reward")] == rewards
    tests = [(each.step, each.value) for each in events.Scalars("eval_reward")]
    assert ([step for step, _ in tests], tests[0][1]) == ([0, 2, 3], pytest.approx(summary["eval_before"]))
    assert "stops/done" in events.Tags()["scalars"]


def test_wandb_offline_holds_the_rewards(recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    train(recipe("trackers=wandb"), tmp_path)
    (record,) = tmp_path.glob("logs/wandb/offline-run-*/*.wandb")
    stored = record.read_bytes()
    assert all(json.dumps(line["loss"]).encode() in stored for line in metrics_of(tmp_path))
    assert (b"eval_reward" in stored, b"test/Digits-v0" in stored) == (True, True)


def test_a_tracker_that_fails_does_not_end_the_run(recipe, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("torch.utils.tensorboard.SummaryWriter.add_scalar", lambda *_: 1 / 0)
    assert train(recipe("trackers=tensorboard"), tmp_path)["steps"] == 2
    assert caplog.text.count("Going on without tensorboard") == 1
