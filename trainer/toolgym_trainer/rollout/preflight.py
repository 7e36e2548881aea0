"""Finding bad input before weights load, and not hours into a run."""

import asyncio
import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

from toolgym import ChatVectorEnv, InputError
from toolgym.chat.messages import Message, ToolSchema, image_urls, message_text
from toolgym.checks.subject import GIVING_UP, spread
from toolgym.data.sources import too_many_bad, warn_of_bad_rows
from toolgym.errors import BadRowError, describe
from toolgym.vector.slot import ResetResult
from toolgym_agent import Renderer
from toolgym_agent.failures import RETRIES, RetryableError, refuse_rows, with_retries
from toolgym_agent.image_tokens import NoVisionError
from toolgym_agent.policies.tokens import check_prompt_fits
from toolgym_trainer.config.recipe import Recipe
from toolgym_trainer.config.sections import EnvSettings
from toolgym_trainer.rollout.tasks import TaskPlan, naming

MAX_PROMPTS = 10_000
_MAX_IMAGE_PROMPTS = 256  # each new size of image takes a run of the processor
_SAMPLE = 1000
_MOST_FAILURES = 3
_GRADING_SECONDS = 60


@dataclass
class Prompts:
    """The test tasks' questions, the tokens of each task's longest prompt, and whether any shows images."""

    eval_questions: set[str]
    longest: dict[str, int]
    show_images: bool = False


async def check_plan(plan: TaskPlan, steps: int, renderer: Renderer, context_length: int) -> Prompts:
    prompts = Prompts(set(), {})
    count = min(steps * plan.tasks_per_step, MAX_PROMPTS) if plan.sources else 0
    draws = [*map(plan.draw, range(count))]
    for source in plan.eval_sets:
        with naming(source.name, "eval.sets"):
            window = min(context_length, source.settings.max_context_tokens or context_length)
            test = await check_tasks(source.eval_envs, source.eval_tasks, renderer, window, every=True)
        prompts.show_images |= test.shows_images
        warn_of_bad_rows(test.faults, f"eval.sets.{source.name}")
        prompts.eval_questions.update(test.questions)
    for source in plan.sources:
        train_tasks = (draw.index for draw in draws if draw.source is source)
        window = min(context_length, source.settings.max_context_tokens or context_length)
        with naming(source.name):
            test = await check_tasks(source.eval_envs, source.eval_tasks, renderer, window, every=True)
            train = await check_tasks(source.train_envs, train_tasks, renderer, window)
            for split, found in (("eval", test), ("train", train)):
                new = {row: why for row, why in found.faults.items() if ("train", row) not in source.skipped}
                warn_of_bad_rows(new, f"{source.name or source.settings.id}'s {split} tasks")
                source.skip(split, found.faults)
        prompts.eval_questions.update(test.questions)
        prompts.show_images |= test.shows_images or train.shows_images
        prompts.longest[source.name] = max(test.longest, train.longest)
    return prompts


def episode_tokens(task: EnvSettings, prompt: int, turns: int = 1) -> int:
    """A prompt, and as much as the task's limits let the model add. `turns` counts where it has no limit."""
    sampled = task.max_episode_tokens or task.max_reply_tokens * (task.max_turns or turns)
    return min(prompt + sampled, task.max_context_tokens or prompt + sampled)


def unreachable_reply_limits(recipe: Recipe, context_length: int) -> list[str]:
    """Name each reply limit that the context would cut short, whatever the prompt."""
    return [
        f"{f'mix.{name}' if name else 'env'}.max_reply_tokens is {task.max_reply_tokens}"
        for name, task in recipe.tasks.items()
        if episode_tokens(task.model_copy(update={"max_turns": 1}), prompt=1) > context_length
        and task.max_reply_tokens >= context_length
    ]


def agents_with_a_model(plan: TaskPlan, recipe: Recipe) -> list[str]:
    """Return a name for each model to train. Without `lora.per_seat` there is one, and its name is empty."""
    per_agent = bool(recipe.lora and recipe.lora.per_seat)
    envs = [each.task_env for source in plan.sources for each in (source.train_envs, source.eval_envs)]
    if (per_agent or recipe.algorithm.critic == "central") and not (envs and all(env.seats for env in envs)):
        raise InputError(
            f"{'lora.per_seat' if per_agent else 'a central critic'} needs a game with several agents"
        )
    return sorted({agent for env in envs for agent in env.seats}) if per_agent else [""]


@dataclass
class _Found:
    """The prompts' last messages, the tokens of the longest that fits, and why other rows cannot be used."""

    questions: set[str] = field(default_factory=set)
    longest: int = 0
    faults: dict[int, str] = field(default_factory=dict)
    shows_images: bool = False


async def check_tasks(
    envs: ChatVectorEnv, tasks: Iterable[int], renderer: Renderer, context_length: int, every: bool = False
) -> _Found:
    """Check that enough prompts fit, and that one reply can be graded. Every wait has a deadline.

    Only the first prompts with images are measured. With `every`, the others' questions are still read.
    """
    env = envs.task_env
    try:
        if env.shows_images:
            renderer.require_images()
        found = await _check_tasks(envs, tasks, renderer, context_length, every)
    except NoVisionError as error:
        raise NoVisionError(f"{error}. The task shows images; images=false would leave them out") from None
    found.shows_images |= env.shows_images
    return found


async def _check_tasks(
    envs: ChatVectorEnv, tasks: Iterable[int], renderer: Renderer, context_length: int, every: bool
) -> _Found:
    env = envs.task_env
    indices = list(dict.fromkeys(islice(tasks, 1 if env.runs_a_program else MAX_PROMPTS)))
    found = await _read_prompts(envs, indices, renderer, context_length, every)
    if found.faults and not env.skip_bad_rows:
        raise InputError(found.faults[min(found.faults)])
    if env.runs_a_program:  # each reset would run it, and its own requests would follow
        return found
    if found.faults:  # a few draws say little about the share in the whole file
        sample = spread(env.num_tasks, _SAMPLE)
        faults = (await _read_prompts(envs, sample, renderer, context_length)).faults
        if too_many_bad(len(faults), len(sample)):
            refuse_rows(faults[min(faults)], len(faults), len(sample))
        found.faults |= faults
    await _grade_one(envs, [index for index in indices if index not in found.faults][:_MOST_FAILURES])
    return found


async def _grade_one(envs: ChatVectorEnv, indices: list[int]) -> None:
    """An `InputError` may be one row's alone, so it is raised only if all of these rows give one."""
    for index in indices:
        try:
            async with asyncio.timeout(_GRADING_SECONDS):
                await envs.reset_slot(0, seed=0, options={"index": index})
                await envs.step_slot(0, GIVING_UP)
            return
        except InputError:
            if index == indices[-1]:
                raise
        except Exception:  # noqa: BLE001  the agent loop will retry it, and report it if it lasts
            envs.discard_slot(0)
            return


async def _read_prompts(
    envs: ChatVectorEnv, indices: list[int], renderer: Renderer, context: int, every: bool = True
) -> _Found:
    found, failed_in_a_row, with_images = _Found(), 0, 0
    for index in indices:
        if with_images >= _MAX_IMAGE_PROMPTS and not every:
            break
        try:
            messages, info = await with_retries(functools.partial(_reset, envs, index), RETRIES)
            found.questions.add(message_text(messages[-1]))
            failed_in_a_row, with_images = 0, with_images + bool(image_urls(messages))
            if with_images <= _MAX_IMAGE_PROMPTS:
                check_prompt_fits(index, length := _length(renderer, messages, info["tools"]), context)
                found.longest = max(found.longest, length)
        except BadRowError as error:
            found.faults[index] = describe(error)
        except RetryableError:  # the agent loop will meet it too, and report it
            if (failed_in_a_row := failed_in_a_row + 1) == _MOST_FAILURES:
                break
    found.shows_images = with_images > 0
    return found


async def _reset(envs: ChatVectorEnv, index: int, tries: int) -> ResetResult:
    try:
        return await envs.reset_slot(0, seed=0, options={"index": index})
    except InputError:
        raise
    except Exception as error:
        envs.discard_slot(0)
        raise RetryableError(error) from error


def _length(renderer: Renderer, messages: list[Message], tools: list[ToolSchema]) -> int:
    try:
        return len(renderer.prompt(messages, tools))
    except NoVisionError:
        raise
    except InputError as error:
        raise BadRowError(str(error)) from error
