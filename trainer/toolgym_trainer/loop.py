"""The training loop."""

import asyncio
import os
import time
from collections.abc import Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolgym_agent import Renderer, TokenPolicy, Trajectory, load_episodes
from toolgym_agent.sampling import derive_seed
from toolgym_trainer import grpo, run_folder
from toolgym_trainer.backend import AdamParams, LoraParams, Model, make_backend
from toolgym_trainer.extra import require_train_extra
from toolgym_trainer.metrics import episode_metrics, eval_rewards, gap_metrics
from toolgym_trainer.monitor import Monitor
from toolgym_trainer.playing import Player
from toolgym_trainer.preflight import check_plan
from toolgym_trainer.recipe import Recipe, load_recipe, validate_recipe
from toolgym_trainer.run_folder import RunFolder
from toolgym_trainer.task_plan import TaskPlan, plan_tasks


def train(
    recipe: Recipe | Mapping[str, Any] | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    resume: bool = False,
    monitor: Monitor | None = None,
) -> dict[str, Any]:
    """Train with GRPO, fill the run folder `out`, and return what its summary.json holds.

    Args:
        recipe: The settings, a YAML file of them, or a shipped recipe's name.
        resume: Continue the run in `out` from its last checkpoint. Otherwise `out` must be new or empty.
    """
    if not isinstance(recipe, Recipe):
        recipe = validate_recipe(recipe) if isinstance(recipe, Mapping) else load_recipe(recipe)
    folder = RunFolder(Path(out).expanduser())
    if not resume:
        folder.check_unused()
    with ExitStack() as stack:
        stack.callback(folder.unlock)
        plan = stack.enter_context(plan_tasks(recipe))
        if resume:
            folder.check_resumable(recipe, plan.fingerprint)
        return _run_to_end(_set_up_and_run(recipe, plan, folder, resume, monitor or Monitor()))


def _run_to_end(work: Coroutine[Any, Any, dict[str, Any]]) -> dict[str, Any]:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # a notebook has a loop of its own on this thread
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, work).result()
    return asyncio.run(work)


async def _set_up_and_run(
    recipe: Recipe, plan: TaskPlan, folder: RunFolder, resume: bool, monitor: Monitor
) -> dict[str, Any]:
    monitor.on_phase("loading", None)
    require_train_extra()
    from toolgym_trainer.pretrained import inspect_model  # seconds of imports, so after the quick checks

    location = run_folder.model_location(recipe.model)
    backend = make_backend(recipe.backend.name, location, recipe.backend.kwargs)
    try:
        pretrained = inspect_model(location)
        renderer = pretrained.renderer(recipe.template_kwargs)
        check_plan(plan, recipe.steps, renderer, pretrained.context_length)
        lora_seed = derive_seed(recipe.seed, "lora")
        model = await backend.open(LoraParams(**dict(recipe.lora), seed=lora_seed) if recipe.lora else None)
        steps_done = folder.saved_step
        if steps_done:
            await model.load(folder.checkpoint(steps_done))
        (folder.rewind if resume else folder.create)(recipe, plan.fingerprint)
        names = ", ".join(source.name or source.settings.id for source in plan.sources)
        monitor.on_start(f"{recipe.model} on {names} ({backend.description})", steps_done, recipe.steps)
        run = _Run(recipe, plan, folder, model, renderer, pretrained.context_length, monitor)
        summary = {**await run.train_from(steps_done), "backend": backend.description}
        folder.save_summary(summary)
        return summary
    finally:
        await backend.close()


@dataclass
class _Run:
    recipe: Recipe
    plan: TaskPlan
    folder: RunFolder
    model: Model
    renderer: Renderer
    context_length: int
    monitor: Monitor

    def __post_init__(self) -> None:
        self._player = Player(self.plan, self.recipe.group_size, self.monitor.on_episode)

    async def train_from(self, steps_done: int) -> dict[str, Any]:
        recipe = self.recipe
        before = await self._evaluate(0, "eval_before")
        for step in range(steps_done + 1, recipe.steps + 1):
            metrics = await self._step(step)
            if recipe.eval.every and step % recipe.eval.every == 0:
                metrics |= await self._evaluate(step, "eval_reward")
            self.folder.log(metrics)
            self.monitor.on_step(metrics)
            if step % recipe.checkpoint.every == 0 or step == recipe.steps:
                self.monitor.on_phase("saving", None)
                await self.folder.save_checkpoint(self.model, step)
        return {
            "format": run_folder.FORMAT,
            "steps": recipe.steps,
            **before,
            **await self._evaluate(recipe.steps, "eval_after"),
            "eval_tasks": self.plan.test_count,
            "checkpoint": self.folder.checkpoint(recipe.steps).relative_to(self.folder.path).as_posix(),
        }

    async def _step(self, step: int) -> dict[str, Any]:
        started = time.perf_counter()
        self.monitor.on_phase("sampling", self.recipe.tasks_per_step * self.recipe.group_size)
        episodes = await self._player.train(self._policy(self.recipe.temperature), step)
        sampled = time.perf_counter()
        self.monitor.on_phase("learning", None)
        advantages = grpo.advantages(episodes)
        update = await self._update(episodes, advantages)
        seconds = {"sample_seconds": sampled - started, "learn_seconds": time.perf_counter() - sampled}
        self.folder.save_episodes("step", step, episodes)
        return {"step": step, **episode_metrics(episodes, advantages), **update, **seconds}

    async def _update(self, episodes: list[Trajectory], advantages: list[float]) -> dict[str, float]:
        temperature = self.recipe.temperature
        if data := grpo.training_data(episodes, advantages):
            output = await self.model.forward_backward(data, "ppo", temperature=temperature)
            grad_norm = await self.model.optim_step(AdamParams(**self.recipe.optimizer.model_dump()))
            return {"loss": output.loss, "grad_norm": grad_norm, **gap_metrics(data, output.logprobs)}
        # With every group tied there is no update, and one episode is enough to measure the gap.
        probe = grpo.training_data([next(each for each in episodes if each.reward is not None)], [1.0])
        logprobs = await self.model.forward(probe, temperature=temperature)
        return {"loss": 0.0, "grad_norm": 0.0, **gap_metrics(probe, logprobs)}

    async def _evaluate(self, step: int, key: str) -> dict[str, Any]:
        saved = self.folder.episodes("eval", step)
        if saved.exists():
            return eval_rewards(key, load_episodes(saved))
        self.monitor.on_phase("testing", self.plan.test_count)
        episodes = await self._player.test(self._policy(self.recipe.eval.temperature))
        self.folder.save_episodes("eval", step, episodes)
        self.monitor.on_eval(step, episodes)
        return eval_rewards(key, episodes)

    def _policy(self, temperature: float) -> TokenPolicy:
        return TokenPolicy(
            self.model, self.renderer, context_length=self.context_length, temperature=temperature
        )
