"""Finding bad input before weights load, and not hours into a run."""

from collections.abc import Iterable
from itertools import islice

from toolgym import ChatVectorEnv, InputError
from toolgym.chat.messages import message_text
from toolgym.checks.subject import GIVING_UP
from toolgym_agent import Renderer
from toolgym_agent.policies.tokens import check_prompt_fits
from toolgym_trainer.recipe import Recipe
from toolgym_trainer.task_plan import TaskPlan, naming

MAX_PROMPTS = 10_000


def check_plan(plan: TaskPlan, steps: int, renderer: Renderer, context_length: int) -> set[str]:
    """Return the test tasks' questions."""
    questions: set[str] = set()
    draws = [plan.draw(number) for number in range(min(steps * plan.tasks_per_step, MAX_PROMPTS))]
    for source in plan.sources:
        train_tasks = (draw.index for draw in draws if draw.source is source)
        with naming(source.name):
            questions |= check_tasks(source.eval_envs, source.eval_tasks, renderer, context_length)
            check_tasks(source.train_envs, train_tasks, renderer, context_length)
    return questions


def check_seats(plan: TaskPlan, recipe: Recipe) -> list[str]:
    """Return the seats that need an adapter of their own."""
    per_seat = bool(recipe.lora and recipe.lora.per_seat)
    envs = [each.task_env for source in plan.sources for each in (source.train_envs, source.eval_envs)]
    if (per_seat or recipe.algorithm.critic == "central") and not all(env.seats for env in envs):
        raise InputError(
            f"{'lora.per_seat' if per_seat else 'a central critic'} needs a game with several seats"
        )
    return sorted({seat for env in envs for seat in env.seats}) if per_seat else []


def check_tasks(
    envs: ChatVectorEnv, tasks: Iterable[int], renderer: Renderer, context_length: int
) -> set[str]:
    """Check that the tasks' prompts fit, and that one reply can be graded. Return their last messages."""
    env, questions = envs.envs[0], set()
    try:
        for index in dict.fromkeys(islice(tasks, 1 if envs.task_env.runs_a_program else MAX_PROMPTS)):
            messages, info = env.reset(seed=0, options={"index": index})
            check_prompt_fits(index, len(renderer.prompt(messages, info["tools"])), context_length)
            questions.add(message_text(messages[-1]))
        if not envs.task_env.runs_a_program:  # whose own requests would follow
            env.step(GIVING_UP)
    except InputError:
        raise
    except Exception:  # noqa: BLE001  the agent loop will retry it, and report it if it lasts
        envs.discard_slot(0)
    return questions
