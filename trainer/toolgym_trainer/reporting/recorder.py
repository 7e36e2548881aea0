"""A run's bookkeeping: evaluations, metrics, checkpoints and the summary, and who is told of them."""

import functools
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from toolgym import InputError
from toolgym_agent import Trajectory
from toolgym_agent.storage import load_without_images
from toolgym_trainer.config.recipe import Recipe
from toolgym_trainer.reporting.alerts import Alert, Alerts
from toolgym_trainer.reporting.evaluation import Evaluation, Evaluator
from toolgym_trainer.reporting.monitor import Monitor
from toolgym_trainer.reporting.trackers import Trackers
from toolgym_trainer.rollout.buffer import Buffer
from toolgym_trainer.rollout.tasks import TaskPlan
from toolgym_trainer.run.checkpoints import Savable
from toolgym_trainer.run.folder import FORMAT, RunFolder


@dataclass(kw_only=True)
class Recorder:
    """`can_save` is false from the start of an update until its step is in the log."""

    recipe: Recipe
    folder: RunFolder
    monitor: Monitor
    trackers: Trackers
    model: Savable
    buffer: Buffer
    evaluator: Evaluator
    plan: TaskPlan
    can_save: bool = True
    _skips_saved: int = 0

    async def evaluate(self, key: str, step: int, *, is_past: bool = False) -> dict[str, Any]:
        """Return the evaluation's rewards under `key`."""
        self._report_evaluation(step, evaluation := await self._evaluate(step, is_past))
        if step and self.folder.checkpoints.eval_reward(step) != evaluation.merit:
            self.folder.checkpoints.note_eval_reward(step, evaluation.merit)
        return evaluation.metrics(key)

    async def finish_interrupted_evaluation(self, step: int) -> None:
        if self._is_eval_step(step) and self.folder.checkpoints.eval_reward(step) is None:
            self.folder.add_to_line(step, await self.evaluate("eval_reward", step))

    async def record_step(self, metrics: dict[str, Any], episodes: list[Trajectory]) -> None:
        """Evaluate, log and save, in that order, so that a checkpoint's step is always in the log."""
        step, settings = metrics["step"], self.recipe.checkpoint
        self.folder.save_episodes("step", step, episodes)
        self._save_skipped()
        started, evaluated = time.perf_counter(), None
        try:
            if self._is_eval_step(step):
                evaluated = await self._evaluate(step)
                metrics |= evaluated.metrics("eval_reward")
                metrics["test_seconds"] = time.perf_counter() - started
        finally:
            self.folder.log(metrics)
            self.can_save = True
            self.monitor.on_step(metrics)
            self.trackers.send(step, {key: metrics[key] for key in metrics if not key.startswith("eval_")})
            if not self.recipe.algorithm.episodes:
                self._warn("step", step, self._alerts.after_step(metrics, episodes), episodes)
        if evaluated:
            self._report_evaluation(step, evaluated)
        reward = evaluated.merit if evaluated else None
        is_best = reward is not None and settings.best and self.folder.checkpoints.would_be_best(reward)
        if step % settings.every == 0 or step == self.recipe.steps or is_best:
            await self.save(step, reward)

    async def save(self, step: int, eval_reward: float | None = None) -> None:
        checkpoints = self.folder.checkpoints
        self._save_skipped()
        if self.can_save and step > checkpoints.last:
            self.monitor.on_phase("saving", None)
            await checkpoints.save(self.model, step, self.buffer.position, eval_reward)
            checkpoints.prune(self.recipe.checkpoint)

    def summarise(self, step: int, rewards: dict[str, Any]) -> dict[str, Any]:
        checkpoints, settings = self.folder.checkpoints, self.recipe.checkpoint
        checkpoints.prune(settings)

        def relative(number: int | None) -> str | None:
            return checkpoints.path(number).relative_to(self.folder.path).as_posix() if number else None

        best_step, best = (settings.best and self.folder.best_model()) or (None, None)
        paths = {"checkpoint": relative(checkpoints.last), "best_checkpoint": relative(best_step) or best}
        summary = {"format": FORMAT, "steps": step} | rewards | {"eval_tasks": self.plan.eval_count} | paths
        summary["best_step"] = best_step
        # One file may serve as both splits, and its rows count once.
        if rows := {(row.task, row.index, row.reason) for row in self.folder.skipped()}:
            summary["skipped_rows"] = len(rows)
        return summary

    def _save_skipped(self) -> None:
        if (count := sum(len(source.skipped) for source in self.plan.sources)) > self._skips_saved:
            self.folder.add_skipped(self.plan.skipped())
            self._skips_saved = count

    def _is_eval_step(self, step: int) -> bool:
        every = self.recipe.eval.every
        return bool(every and step and step % every == 0)

    async def _evaluate(self, step: int, is_past: bool = False) -> Evaluation:
        evaluation = await self.evaluator.evaluate(step, is_past=is_past)
        self._save_skipped()
        return evaluation

    def _report_evaluation(self, step: int, evaluation: Evaluation) -> None:
        """A saved evaluation is read again at a resume and at the end. Trackers get it only once."""
        rewards, episodes = evaluation.metrics("eval_reward"), evaluation.episodes
        if evaluation.is_new:
            self.trackers.send(step, rewards)
        by_task = rewards.get("eval_reward_by_task", {"": rewards["eval_reward"]})
        if not self.recipe.algorithm.episodes:
            self._warn("eval", step, self._alerts.after_evaluation(step, by_task, episodes), episodes)

    def _warn(self, kind: str, step: int, alerts: Iterable[Alert], episodes: Sequence[Trajectory]) -> None:
        lines = {id(episode): line for line, episode in enumerate(episodes)}
        name = self.folder.episodes(kind, step).stem
        for alert in alerts:
            examples = [{"file": name, "line": lines[id(each)]} for each in alert.examples]
            warning = {"step": step, "kind": alert.kind, "task": alert.task, "text": alert.text}
            self.folder.add_warning(warning | {"examples": examples})
            self.monitor.on_warning(warning, alert.examples)

    @functools.cached_property
    def _alerts(self) -> Alerts:
        """They are made at the first evaluation, since a resumed folder has been rewound by then."""
        folder = self.folder
        alerts = Alerts(folder.metrics(), folder.warnings(), self.recipe.algorithm.compares_within_groups)
        with suppress(InputError):  # old episodes may have been deleted, to save room
            alerts.recall(lambda step: load_without_images(folder.episodes("step", step)))
        return alerts
