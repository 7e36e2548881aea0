"""Telling a run's monitor and trackers of its steps and tests, and recording what those warn of."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from toolgym import InputError
from toolgym_agent import Trajectory, load_episodes
from toolgym_trainer.metrics import eval_rewards
from toolgym_trainer.monitor import Monitor
from toolgym_trainer.recipe import Recipe
from toolgym_trainer.run_folder import RunFolder
from toolgym_trainer.trackers import Trackers
from toolgym_trainer.watching import Sign, Watch


class Reporter:
    def __init__(self, recipe: Recipe, folder: RunFolder, monitor: Monitor, trackers: Trackers) -> None:
        self._folder = folder
        self._monitor = monitor
        self._trackers = trackers
        # The loop reads a saved test again, at a resume and at the end.
        self._last_test_sent = max(
            (step for kind, step, _ in folder.episode_files() if kind == "eval"), default=-1
        )
        self._samples = not recipe.algorithm.episodes
        self._watch = Watch(folder.metrics(), folder.warnings(), recipe.algorithm.compares_within_groups)
        with suppress(InputError):  # old episodes may have been deleted, to save room
            self._watch.recall(lambda step: load_episodes(folder.episodes("step", step)))

    def step(self, metrics: Mapping[str, Any], episodes: Sequence[Trajectory]) -> None:
        self._monitor.on_step(metrics)
        self._trackers.send(
            metrics["step"], {key: metrics[key] for key in metrics if not key.startswith("eval_")}
        )
        if self._samples:
            self._warn("step", metrics["step"], self._watch.after_step(metrics, episodes), episodes)

    def test(self, step: int, episodes: Sequence[Trajectory]) -> None:
        """After the step's own report."""
        rewards = eval_rewards("eval_reward", episodes)
        if step > self._last_test_sent:
            self._last_test_sent = step
            self._trackers.send(step, rewards)
        by_task = rewards.get("eval_reward_by_task", {"": rewards["eval_reward"]})
        if self._samples:
            self._warn("eval", step, self._watch.after_test(step, by_task, episodes), episodes)

    def _warn(self, kind: str, step: int, signs: Iterable[Sign], episodes: Sequence[Trajectory]) -> None:
        lines = {id(episode): line for line, episode in enumerate(episodes)}
        name = self._folder.episodes(kind, step).stem
        for sign in signs:
            examples = [{"file": name, "line": lines[id(each)]} for each in sign.examples]
            warning = {"step": step, "kind": sign.kind, "task": sign.task, "text": sign.text}
            self._folder.add_warning(warning | {"examples": examples})
            self._monitor.on_warning(warning, sign.examples)
