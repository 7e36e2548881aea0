"""Trying a recipe without training: its checks, an episode of each task, and its need for memory."""

import asyncio
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass

import psutil

from toolgym import InputError
from toolgym.checks.subject import GIVING_UP
from toolgym_agent import Policy, Renderer, Reply, TokenPolicy, Trajectory
from toolgym_trainer.assembly import check_hardware, check_recipe
from toolgym_trainer.backend import make_backend
from toolgym_trainer.memory import Estimate, estimate_memory
from toolgym_trainer.playing import Players
from toolgym_trainer.recipe import Recipe
from toolgym_trainer.run_folder import RunFolder, model_location
from toolgym_trainer.task_plan import TaskPlan, plan_tasks

_OWN_BACKENDS = ("local", "fsdp")


@dataclass(frozen=True)
class Rehearsal:
    """`unchecked` says what this machine could not try."""

    episodes: list[Trajectory]
    memory: Estimate | None
    unchecked: list[str]


class _Shrug:
    """In place of a model that is not to be loaded here."""

    async def reply(self, episode: Trajectory, *, max_tokens: int, seed: int) -> Reply:
        return Reply(GIVING_UP)


def rehearse(recipe: Recipe, resumed: RunFolder | None = None) -> Rehearsal:
    """It writes no run, and starts no rank, server or tracker."""
    one_slot = recipe.model_copy(update={"rollout": recipe.rollout.model_copy(update={"slots": 1})})
    with plan_tasks(one_slot) as plan:
        if resumed:
            try:
                resumed.check_resumable(recipe, plan.fingerprint)
            finally:
                resumed.unlock()
        return asyncio.run(_rehearse(recipe, plan))


async def _rehearse(recipe: Recipe, plan: TaskPlan) -> Rehearsal:
    checked, unchecked = check_recipe(recipe, plan), []
    location, is_own = model_location(recipe.model), recipe.backend.name in _OWN_BACKENDS
    memory = estimate_memory(recipe, 0) if is_own else None
    async with AsyncExitStack() as stack:
        if memory and memory.available is None:
            unchecked.append("This machine has no GPU, so the backend and the sampler were not checked.")
        else:
            stack.push_async_callback(check_hardware(recipe).close)
        policy: Policy = _Shrug()
        if (
            memory
            and 4 * memory.parameters < min(psutil.virtual_memory().available, memory.available or 0) / 2
        ):
            backend = make_backend("local", location, {"device": memory.device})
            stack.push_async_callback(backend.close)
            model, context = await backend.open(), checked.pretrained.context_length
            policy = TokenPolicy(
                model, checked.renderer, context_length=context, temperature=recipe.temperature
            )
        else:
            unchecked.append("The model was not loaded here, so a fixed reply took its place.")
        episodes = await Players(plan, policy, 1, lambda episode: None).play_one_of_each()
    if any(each.cut_off for each in episodes):
        unchecked.append("A reply was cut off at its limit, so that episode's verifiers did not see it.")
    if memory:
        longest = max(_tokens(each, recipe, checked.renderer) for each in episodes)
        memory = estimate_memory(recipe, min(longest, checked.pretrained.context_length))
    return Rehearsal(episodes, memory, unchecked)


def _tokens(episode: Trajectory, recipe: Recipe, renderer: Renderer) -> int:
    """Its prompt, and as much as its limits let the model add in as many turns."""
    task, prompt = recipe.tasks[episode.task], 0
    with suppress(InputError):
        prompt = len(renderer.prompt(episode.messages[: episode.opening], episode.tools))
    sampled = task.max_episode_tokens or task.max_reply_tokens * (task.max_turns or len(episode.rewards))
    return min(prompt + sampled, task.max_context_tokens or prompt + sampled)
