"""Opening what a recipe names, and joining it into a run. All that can be checked is, before weights load."""

import asyncio
import functools
import logging
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace

from toolgym.errors import InputError, require_extra
from toolgym.lookup import find_function
from toolgym_agent import Renderer, Sampler, TokenPolicy, Trajectory
from toolgym_agent.sampling import derive_seed
from toolgym_trainer.algorithms.advantages import ESTIMATORS
from toolgym_trainer.algorithms.losses import ENTROPY, LOSS_INPUTS, bind_loss, try_loss
from toolgym_trainer.algorithms.per_agent import PerAgentUpdater, agent_folder
from toolgym_trainer.algorithms.update import Updater
from toolgym_trainer.config.recipe import Recipe
from toolgym_trainer.config.sections import OWN_BACKENDS, AlgorithmSettings
from toolgym_trainer.hardware.memory import model_size
from toolgym_trainer.hardware.precision import with_precision
from toolgym_trainer.interface import Backend, LoraParams, Model, Scorer, lora_of, make_backend
from toolgym_trainer.loop import TrainingLoop
from toolgym_trainer.modeling.pretrained import Pretrained, inspect_model, require_trainable
from toolgym_trainer.modeling.targets import choose_targets
from toolgym_trainer.reporting.evaluation import Evaluator
from toolgym_trainer.reporting.monitor import Monitor
from toolgym_trainer.reporting.recorder import Recorder
from toolgym_trainer.reporting.trackers import Trackers
from toolgym_trainer.rollout import preflight
from toolgym_trainer.rollout.buffer import Buffer, Pace, RolloutBuffer
from toolgym_trainer.rollout.curriculum import Curriculum
from toolgym_trainer.rollout.mix import Mix
from toolgym_trainer.rollout.sft import Demonstrations, hold_out, mean_loss, read_demonstrations, tokenised
from toolgym_trainer.rollout.solutions import Solutions
from toolgym_trainer.rollout.tasks import TaskPlan
from toolgym_trainer.run.checkpoints import Position
from toolgym_trainer.run.folder import RunFolder, model_location
from toolgym_trainer.run.signals import Stop
from toolgym_trainer.samplers.base import TrainingSampler, make_sampler
from toolgym_trainer.system import files

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checked:
    pretrained: Pretrained
    renderer: Renderer
    sampler: TrainingSampler
    agents: list[str]
    demonstrations: list[Trajectory]
    held_out: list[Trajectory]
    longest_prompts: dict[str, int]
    longest_episode: int


async def check_recipe(recipe: Recipe, plan: TaskPlan) -> Checked:
    """All that needs no weights and no particular hardware."""
    for name in recipe.trackers:
        require_extra(name, f"trackers=[{name}]", [name])
    algorithm, agents = recipe.algorithm, preflight.agents_with_a_model(plan, recipe)
    pretrained = inspect_model(model_location(recipe.model))
    renderer = pretrained.renderer(recipe.template_kwargs, recipe.image_kwargs)
    if recipe.backend.name in OWN_BACKENDS:
        require_trainable(model_location(recipe.model))
    _check_algorithm(algorithm, pretrained)
    if (lora := lora_of(recipe)) and lora.targets:
        choose_targets(model_size(recipe.model).targets, lora)
    sampler = make_sampler(recipe, pretrained.context_length)
    prompts = await preflight.check_plan(plan, recipe.steps, renderer, sampler.context_length)
    sampler.takes_images = prompts.show_images
    saved: list[Trajectory] = []
    held_out: list[Trajectory] = []
    if algorithm.trains_on_solutions:
        solutions = Solutions(recipe, plan, renderer, pretrained.context_length, Position())
        await asyncio.to_thread(solutions.check)
    elif algorithm.episodes:
        saved = read_demonstrations(algorithm.episodes, algorithm.min_reward, prompts.eval_questions)
        saved = tokenised(saved, renderer, pretrained.context_length)
        saved, held_out = (saved, []) if recipe.tasks else hold_out(saved, recipe.seed, recipe.eval.tasks)
    lengths = [preflight.episode_tokens(task, prompts.longest[name]) for name, task in recipe.tasks.items()]
    longest = max([*lengths, *(len(branch.tokens) for episode in saved for branch in episode.branches)])
    return Checked(pretrained, renderer, sampler, agents, saved, held_out, prompts.longest, longest)


async def assemble(
    stack: AsyncExitStack, recipe: Recipe, plan: TaskPlan, folder: RunFolder, monitor: Monitor, stop: Stop
) -> tuple[TrainingLoop, str]:
    """Return the loop at its last checkpoint, and a description of what it runs on."""
    recipe = with_precision(recipe, folder.checkpoints)
    backend = make_backend(recipe.backend.name, model_location(recipe.model), recipe.backend.kwargs)
    stack.push_async_callback(backend.close)
    checked = await check_recipe(recipe, plan)
    pretrained, renderer, sampler = checked.pretrained, checked.renderer, checked.sampler
    sampler.prepare(min(checked.longest_episode, sampler.context_length))
    steps_done = folder.checkpoints.last
    position = folder.checkpoints.position(steps_done) if steps_done else Position()
    buffer = _supervised_buffer(recipe, plan, checked, position)
    trackers = Trackers(stack, recipe, folder)

    models = {agent: await _open_model(backend, recipe, folder, agent) for agent in checked.agents}
    reference = await _open_reference(backend, recipe)
    stack.push_async_callback(sampler.close)
    await _start_sampler(recipe, plan, checked, models[checked.agents[0]], folder)

    read_state = functools.partial(_read_state, renderer, sampler.context_length)
    central = read_state if recipe.algorithm.critic == "central" else None
    updaters = {agent: Updater(recipe, model, reference, central) for agent, model in models.items()}
    updater = updaters.get("") or PerAgentUpdater(updaters)
    source: Sampler | dict[str, Model] = sampler if "" in models else models
    policy_at = functools.partial(TokenPolicy, source, renderer, context_length=sampler.context_length)
    mix = Mix(
        plan, policy_at(temperature=recipe.temperature), recipe.group_size, monitor.on_episode, recipe.model
    )
    curriculum = Curriculum(recipe, plan, position.pass_rates)
    buffer = buffer or RolloutBuffer(mix.play_group, _pace(recipe), steps_done, position, curriculum)
    stack.push_async_callback(buffer.close)
    eval_policy = policy_at(temperature=recipe.eval.temperature, top_p=recipe.eval.top_p)
    evaluator = Evaluator(
        folder=folder,
        monitor=monitor,
        plan=plan,
        play=lambda name: stop.unless_stopped(mix.evaluate(eval_policy, name)),
        held_out_loss=functools.partial(mean_loss, models[""], checked.held_out)
        if checked.held_out
        else None,
    )
    recorder = Recorder(
        recipe=recipe,
        folder=folder,
        monitor=monitor,
        trackers=trackers,
        model=updater,
        buffer=buffer,
        evaluator=evaluator,
        plan=plan,
    )
    if core := getattr(pretrained.tokenizer, "backend_tokenizer", None):
        files.write_text(folder.tokenizer, core.to_str())
    loop = TrainingLoop(
        recipe, buffer, curriculum, mix, updater, sampler, recorder, monitor, stop, steps_done
    )
    return loop, "; ".join(filter(None, [backend.description, sampler.description]))


def _supervised_buffer(recipe: Recipe, plan: TaskPlan, checked: Checked, position: Position) -> Buffer | None:
    if recipe.algorithm.trains_on_solutions:
        return Solutions(recipe, plan, checked.renderer, checked.pretrained.context_length, position)
    size = recipe.tasks_per_step * recipe.group_size
    return (
        Demonstrations(checked.demonstrations, size, recipe.seed, position)
        if checked.demonstrations
        else None
    )


async def _open_model(backend: Backend, recipe: Recipe, folder: RunFolder, agent: str) -> Model:
    lora = lora_of(recipe, derive_seed(recipe.seed, f"lora{agent}"))
    has_critic = recipe.algorithm.advantages == "gae"
    model = await (backend.open(lora, value_head=True) if has_critic else backend.open(lora))
    if step := folder.checkpoints.last:
        await model.load(agent_folder(folder.checkpoints.path(step), agent))
    return model


async def _start_sampler(
    recipe: Recipe, plan: TaskPlan, checked: Checked, model: Model, folder: RunFolder
) -> None:
    """A server's context is known only once it runs, so the prompts may need a second check."""
    sampler, assumed = checked.sampler, checked.sampler.context_length
    await sampler.start(model, folder.path)
    if (context := sampler.context_length) < assumed:
        await preflight.check_plan(plan, recipe.steps, checked.renderer, context)
    if context < checked.pretrained.context_length:
        for limit in preflight.unreachable_reply_limits(recipe, context):
            logger.warning("%s, and the sampler's context of %d will cut replies sooner.", limit, context)


def _read_state(renderer: Renderer, context_length: int, state: str) -> list[int]:
    return renderer.prompt([{"role": "user", "content": state}], [])[-context_length:]


def _pace(recipe: Recipe) -> Pace:
    return Pace(
        groups=recipe.tasks_per_step,
        steps=recipe.steps,
        staleness=recipe.rollout.staleness,
        lookahead=recipe.rollout.batches_ahead,
        refill=recipe.algorithm.refill,
    )


def _check_algorithm(algorithm: AlgorithmSettings, student: Pretrained) -> None:
    if algorithm.advantages != "gae":
        find_function("advantage estimator", algorithm.advantages, ESTIMATORS)
    inputs = {
        name for name, required in bind_loss(algorithm.loss, algorithm.loss_settings)[1].items() if required
    }
    offered = {*LOSS_INPUTS, ENTROPY} - ({"logprobs"} if algorithm.episodes else set())
    if not _needs_reference(algorithm) and (algorithm.reference or algorithm.advantages == "zero"):
        raise InputError("the loss takes no reference_logprobs, so algorithm.kl must be above 0")
    if unknown := inputs - offered:
        raise InputError(
            f"the loss {algorithm.loss} takes {min(unknown)}, and this run has {', '.join(sorted(offered))}"
        )
    if "advantages" not in inputs and algorithm.advantages != "one":
        raise InputError(f"the loss {algorithm.loss} takes no advantages, so it would ignore the rewards")
    try_loss(algorithm.loss, algorithm.loss_settings)
    if algorithm.reference:
        reference = inspect_model(model_location(algorithm.reference))
        if not student.tokenizer.get_vocab().items() <= reference.tokenizer.get_vocab().items():
            raise InputError(
                f"{algorithm.reference} has another vocabulary, so it cannot score the model's tokens"
            )


def _needs_reference(algorithm: AlgorithmSettings) -> bool:
    return bool(algorithm.kl) or "reference_logprobs" in bind_loss(algorithm.loss, algorithm.loss_settings)[1]


async def _open_reference(backend: Backend, recipe: Recipe) -> Scorer | None:
    algorithm = recipe.algorithm
    if not _needs_reference(algorithm):
        return None
    if (lora := lora_of(recipe)) and not algorithm.reference:
        return await backend.open(replace(lora, rank=1, alpha=LoraParams.alpha))  # new, it equals the base
    return await backend.reference(model_location(algorithm.reference or recipe.model))
