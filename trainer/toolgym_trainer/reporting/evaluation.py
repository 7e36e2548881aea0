"""Scoring the model during a run: on its own task, on each of `eval.sets`, or by a held-out loss."""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from toolgym_agent import Trajectory, score
from toolgym_agent.storage import load_without_images
from toolgym_trainer.reporting.metrics import eval_rewards
from toolgym_trainer.reporting.monitor import Monitor
from toolgym_trainer.rollout.tasks import TaskPlan
from toolgym_trainer.run.folder import RunFolder
from toolgym_trainer.system import files


@dataclass(frozen=True)
class Evaluation:
    """`episodes` are those of the run's own tasks. `is_new` is false if all was read from the folder."""

    episodes: list[Trajectory]
    sets: dict[str, list[Trajectory]]
    loss: float | None
    is_new: bool

    @property
    def merit(self) -> float:
        """By which the best checkpoint is chosen."""
        return score(self.episodes).mean if self.loss is None else -self.loss

    def metrics(self, key: str) -> dict[str, Any]:
        """`key` is eval_reward, eval_before or eval_after."""
        if self.loss is None:
            metrics = eval_rewards(key, self.episodes)
        else:
            metrics = {key: None, key.replace("eval", "eval_loss").removesuffix("_reward"): self.loss}
        if self.sets:
            metrics[f"{key}_sets"] = {
                name: {
                    field.removeprefix("reward_"): value
                    for field, value in eval_rewards("reward", own).items()
                }
                for name, own in self.sets.items()
            }
        return metrics


@dataclass(kw_only=True)
class Evaluator:
    """`play` takes a set's name, or "" for the run's own tasks. A run with no task has a `held_out_loss`."""

    folder: RunFolder
    monitor: Monitor
    plan: TaskPlan
    play: Callable[[str], Awaitable[list[Trajectory]]]
    held_out_loss: Callable[[], Awaitable[float]] | None = None

    async def evaluate(self, step: int, *, is_past: bool = False) -> Evaluation:
        """What is saved is read. If the weights of `step` are past, a set that it lacks is left out."""
        is_new, found, loss = False, {}, None
        for name, count in self.plan.eval_episodes.items():
            if (path := self.folder.episodes("eval", step, name)).exists():
                found[name] = load_without_images(path)
            elif not (is_past and name):
                self.monitor.on_phase("testing", count)
                is_new, found[name] = True, await self.play(name)
                self.folder.save_episodes("eval", step, found[name], name)
                if not name:
                    self.monitor.on_eval(step, found[name])
        if self.held_out_loss:
            if not (path := self.folder.held_out_loss(step)).exists():
                self.monitor.on_phase("testing", None)
                is_new = True
                files.write_text(path, json.dumps(await self.held_out_loss()))
            loss = float(json.loads(path.read_bytes()))
        return Evaluation(found.pop("", []), found, loss, is_new)
