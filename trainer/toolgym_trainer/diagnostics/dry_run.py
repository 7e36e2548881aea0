"""Trying a recipe without training: its checks, an episode of each task, and its need for memory."""

import asyncio
import operator
import re
from collections.abc import Iterator
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

import psutil
import torch

from toolgym import InputError
from toolgym.checks.subject import GIVING_UP
from toolgym.errors import require_extra
from toolgym_agent import Policy, Reply, TokenPolicy, Trajectory
from toolgym_trainer.assembly import Checked, check_recipe
from toolgym_trainer.config.recipe import Recipe, with_default_loss
from toolgym_trainer.config.sections import OWN_BACKENDS
from toolgym_trainer.diagnostics.fitting import Fitting, MemoryReport
from toolgym_trainer.hardware.memory import GIB, DeviceMemory, device_memory, model_size
from toolgym_trainer.hardware.placement import Placement, place_learner
from toolgym_trainer.hardware.precision import with_precision
from toolgym_trainer.interface import make_backend
from toolgym_trainer.reporting.monitor import Monitor, Monitors
from toolgym_trainer.rollout.mix import Mix
from toolgym_trainer.rollout.preflight import episode_tokens, unreachable_reply_limits
from toolgym_trainer.rollout.tasks import TaskPlan, plan_tasks
from toolgym_trainer.run.folder import RunFolder, model_location
from toolgym_trainer.samplers.vllm import checks as vllm_checks

USUAL_GPU_GIB = 80
_CLOSE = 0.9
_USUAL_MAXIMUM = {"optimizer.learning_rate": 0.1, "temperature": 2.0}


@dataclass
class DryRun:
    """`problems` would spoil the run, and `ways_to_fit` mend those of memory. `unchecked` are only notes."""

    episodes: list[Trajectory] = field(default_factory=list)
    memory: MemoryReport | None = None
    unchecked: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    ways_to_fit: list[str] = field(default_factory=list)


class _FixedReply:
    """In place of a model that is not to be loaded here."""

    async def reply(self, episode: Trajectory, *, max_tokens: int, seed: int) -> Reply:
        return Reply(GIVING_UP)


def dry_run(recipe: Recipe, resumed: RunFolder | None = None, gpu_gib: float | None = None) -> DryRun:
    """It writes no run, and starts no rank, server or tracker. `gpu_gib` means another machine's GPUs."""
    recipe = with_default_loss(recipe, resumed.recipe() if resumed else None)
    one_slot = recipe.model_copy(update={"rollout": recipe.rollout.model_copy(update={"slots": 1})})
    with plan_tasks(one_slot, skipped=resumed.skipped() if resumed else ()) as plan:
        if resumed:
            try:
                resumed.check_resumable(recipe, plan.fingerprint)
            finally:
                resumed.unlock()
        if gpu_gib is None:
            recipe = with_precision(recipe, resumed.checkpoints if resumed else None)
        return asyncio.run(_dry_run(recipe, plan, gpu_gib))


async def _dry_run(recipe: Recipe, plan: TaskPlan, gpu_gib: float | None) -> DryRun:
    found, assume_gpu = DryRun(), gpu_gib is not None
    placement = place_learner(recipe.backend, assume_gpu) if recipe.backend.name in OWN_BACKENDS else None
    on_gpu = placement is not None and placement.device == "cuda"
    if assume_gpu and not on_gpu:
        raise InputError("--gpu-memory is for a recipe whose local or fsdp backend is on a GPU")
    elsewhere = assume_gpu or (on_gpu and not torch.cuda.device_count())
    await (_check_for_another_machine(recipe, found) if elsewhere else _check_this_machine(recipe))
    Monitors(Monitor(), recipe.monitors)
    checked = await check_recipe(recipe, plan)
    _check_cluster_and_sampler(recipe, checked, found)
    found.unchecked += _likely_slips(recipe, checked)
    if skipped := plan.skipped():
        found.unchecked.append(
            f"{len(skipped)} of the tasks will be left out. The first: {skipped[0].reason}"
        )

    device = None if elsewhere or not placement else device_memory(placement)
    found.episodes = await _play(recipe, plan, checked, placement, device, found)
    if any(each.hides_its_last_reply for each in found.episodes):
        found.unchecked.append(
            "A reply was cut off at its limit, so that episode's verifiers did not see it."
        )
    if placement:
        if not device:
            device = DeviceMemory(size := int((gpu_gib or USUAL_GPU_GIB) * GIB), size)
            if not assume_gpu:
                found.unchecked.append(
                    f"GPUs of {USUAL_GPU_GIB} GiB were assumed. State yours with --gpu-memory."
                )
        saved = (len(branch.tokens) for episode in checked.demonstrations for branch in episode.branches)
        longest = max([*(_tokens(each, recipe, checked) for each in found.episodes), *saved])
        _check_memory(
            recipe, Fitting(device, min(longest, checked.sampler.context_length), assume_gpu), found
        )
    return found


async def _check_this_machine(recipe: Recipe) -> None:
    await make_backend(recipe.backend.name, model_location(recipe.model), recipe.backend.kwargs).close()
    if recipe.sampler.name == "vllm":
        vllm_checks.check_this_machine(recipe.sampler)
        vllm_checks.check_transfer(recipe.sampler, recipe.backend)


async def _check_for_another_machine(recipe: Recipe, found: DryRun) -> None:
    """A backend checks its arguments as it is made, and for a CPU it can be made anywhere."""
    backend = recipe.backend
    await make_backend(backend.name, model_location(recipe.model), backend.kwargs | {"device": "cpu"}).close()
    if backend.name == "fsdp" and backend.kwargs.get("device") not in (None, "cuda"):
        raise InputError(f"the backend fsdp takes the device cpu or cuda, not {backend.kwargs['device']}")
    if backend.name == "fsdp" and not backend.kwargs.get("ranks"):
        found.unchecked.append("The estimate is for this machine's number of GPUs: set backend.kwargs.ranks.")
    vllm_checks.check_transfer(recipe.sampler, backend, assume_gpu=True)
    where = (
        "--gpu-memory stands for another machine" if torch.cuda.device_count() else "This machine has no GPU"
    )
    found.unchecked.append(f"{where}, so the settings were checked and the devices were not.")


def _check_cluster_and_sampler(recipe: Recipe, checked: Checked, found: DryRun) -> None:
    sampler, context = recipe.sampler, checked.sampler.context_length
    on_vllm = sampler.name == "vllm"
    if recipe.rollout.workers or recipe.ray_address:
        require_extra("ray", "running on Ray", ["ray"])
    if sampler.urls or recipe.ray_address:
        found.unchecked.append("No server or cluster was contacted.")
    if on_vllm and sampler.args and not sampler.urls and not vllm_checks.check_flags(sampler):
        found.unchecked.append("vLLM does not run here, so the names in sampler.args were not checked.")
    stated = vllm_checks.stated_context(sampler) if on_vllm else None
    for limit in unreachable_reply_limits(recipe, context):
        if stated:
            found.problems.append(
                f"{limit}, and sampler.args.max_model_len is {stated}, so no reply can reach it. "
                "Raise max_model_len to hold a prompt and its replies, or lower the limit."
            )
        else:
            found.unchecked.append(f"{limit}, and the model's context of {context} will cut replies sooner.")
    if stated and (longest := checked.longest_episode) > stated and not found.problems:
        found.unchecked.append(
            f"An episode may take {longest} tokens, and max_model_len ends it at {stated}."
        )


def _likely_slips(recipe: Recipe, checked: Checked) -> Iterator[str]:
    """A run accepts these, and would seldom do what was meant."""
    for key, maximum in _USUAL_MAXIMUM.items():
        if (value := operator.attrgetter(key)(recipe)) > maximum:
            yield f"{key} is {value:g}, and more than {maximum:g} is unusual."
    template = str(checked.pretrained.tokenizer.chat_template)
    for key in recipe.template_kwargs:
        if not re.search(rf"\b{re.escape(key)}\b", template):
            yield f"The chat template never reads template_kwargs.{key}."


async def _play(
    recipe: Recipe,
    plan: TaskPlan,
    checked: Checked,
    placement: Placement | None,
    device: DeviceMemory | None,
    found: DryRun,
) -> list[Trajectory]:
    async with AsyncExitStack() as stack:
        policy: Policy = _FixedReply()
        room = min(psutil.virtual_memory().available, device.free if device else 0)
        if placement and 4 * model_size(recipe.model).parameters < room / 2:
            name = f"cuda:{placement.gpus[0]}" if placement.gpus else "cpu"
            backend = make_backend("local", model_location(recipe.model), {"device": name})
            stack.push_async_callback(backend.close)
            model, context = await backend.open(), checked.sampler.context_length
            policy = TokenPolicy(
                model, checked.renderer, context_length=context, temperature=recipe.temperature
            )
        else:
            found.unchecked.append("The model was not loaded here, so a fixed reply took its place.")
        return await Mix(plan, policy, 1, lambda episode: None).play_one_of_each()


def _check_memory(recipe: Recipe, fitting: Fitting, found: DryRun) -> None:
    found.memory = fitting.report(recipe)
    learner, free = found.memory.learner, found.memory.device.free
    if _CLOSE * free < learner.total <= free:
        found.unchecked.append(
            "The learner fits by less than a tenth, and the estimate can be that far out. To need less, set "
            "backend.kwargs.activation_checkpointing=true or lower backend.kwargs.micro_batch_tokens."
        )
    if problems := found.memory.problems:
        found.problems += [f"{problem}." for problem in problems]
        found.ways_to_fit = fitting.ways_to_fit(recipe)
        if not found.ways_to_fit:
            found.problems.append(
                "No setting makes it fit: take shorter episodes, a smaller model or larger devices."
            )


def _tokens(episode: Trajectory, recipe: Recipe, checked: Checked) -> int:
    """The longest episode of its task, in as many turns as it had."""
    prompt = checked.longest_prompts[episode.task]
    return episode_tokens(recipe.tasks[episode.task], prompt, turns=len(episode.rewards))
