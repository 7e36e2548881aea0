"""Which tasks a run trains on at each step, and which it is tested on."""

import functools
import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from toolgym import ChatVectorEnv
from toolgym.errors import InputError
from toolgym.registry import open_task
from toolgym_agent import Renderer
from toolgym_agent.policies.tokens import check_prompt_fits
from toolgym_agent.sampling import derive_seed
from toolgym_trainer.recipe import Recipe

_MAX_SLOTS = 256
_MAX_PROMPTS_CHECKED = 10_000
_GENERATED_INDICES = 2**31


@dataclass
class TaskPlan:
    """A step's tasks follow from the seed and the step alone, so a resumed run needs no saved position."""

    recipe: Recipe
    train_envs: ChatVectorEnv
    eval_envs: ChatVectorEnv
    train_rows: Sequence[int] | None  # None for a generator
    eval_tasks: Sequence[int]

    def __post_init__(self) -> None:
        self._epoch = functools.lru_cache(maxsize=2)(self._shuffled)

    def tasks_at(self, step: int) -> list[int]:
        count = self.recipe.tasks_per_step
        places = range((step - 1) * count, step * count)
        if self.train_rows is None:
            return [derive_seed(self.recipe.seed, "task", place) % _GENERATED_INDICES for place in places]
        return [self._epoch(place // len(self.train_rows))[place % len(self.train_rows)] for place in places]

    def check_prompts(self, renderer: Renderer, context_length: int) -> None:
        """Find a prompt that is too long now, and not hours into the run."""
        steps = range(1, min(self.recipe.steps, _MAX_PROMPTS_CHECKED // self.recipe.tasks_per_step) + 1)
        train_tasks = sorted({index for step in steps for index in self.tasks_at(step)})
        for envs, tasks in ((self.eval_envs, self.eval_tasks), (self.train_envs, train_tasks)):
            check_prompts(envs, tasks, renderer, context_length)

    def _shuffled(self, epoch: int) -> list[int]:
        rows = self.train_rows or ()
        return random.Random(derive_seed(self.recipe.seed, "epoch", epoch)).sample(rows, len(rows))


def check_prompts(envs: ChatVectorEnv, tasks: Sequence[int], renderer: Renderer, context_length: int) -> None:
    for index in tasks[:_MAX_PROMPTS_CHECKED]:
        try:
            messages, info = envs.envs[0].reset(seed=0, options={"index": index})
        except InputError:
            raise
        except Exception:  # noqa: BLE001  the agent loop will retry it, and report it if it lasts
            envs.discard_slot(0)
            return
        check_prompt_fits(index, len(renderer.prompt(messages, info.get("tools", []))), context_length)


@contextmanager
def plan_tasks(recipe: Recipe) -> Iterator[TaskPlan]:
    """Open the envs. Test tasks are `eval.kwargs.data`, the test split, or else a held-out tenth."""
    env, evaluation = recipe.env, recipe.eval
    rng = random.Random(derive_seed(recipe.seed, "split"))
    with ExitStack() as stack:
        slots = min(recipe.tasks_per_step * recipe.group_size, _MAX_SLOTS)
        train_envs = stack.enter_context(closing(open_task(env.id, slots, env.kwargs)))
        train_rows = _rows(train_envs)
        has_splits = train_envs.envs[0].get_wrapper_attr("has_splits")
        if has_splits and "data" not in evaluation.kwargs and env.kwargs.get("split") == "test":
            raise InputError("env.kwargs.split=test would train on the tasks that the run is tested on")
        eval_kwargs = {**env.kwargs, **({"split": "test"} if has_splits else {}), **evaluation.kwargs}
        eval_envs = stack.enter_context(
            closing(open_task(env.id, min(evaluation.tasks, _MAX_SLOTS), eval_kwargs))
        )
        eval_rows = _rows(eval_envs)
        if train_rows is not None and not has_splits and "data" not in evaluation.kwargs:
            if len(train_rows) < 2:
                raise InputError(
                    "one row cannot be both trained and tested on; add rows, or set eval.kwargs.data"
                )
            shuffled = rng.sample(train_rows, len(train_rows))
            held_out = max(len(shuffled) // 10, 1)
            eval_rows, train_rows = shuffled[:held_out], shuffled[held_out:]
        if eval_rows is None:
            eval_tasks: Sequence[int] = range(evaluation.tasks)
        else:
            eval_tasks = sorted(rng.sample(eval_rows, min(evaluation.tasks, len(eval_rows))))
        yield TaskPlan(recipe, train_envs, eval_envs, train_rows, eval_tasks)


def _rows(envs: ChatVectorEnv) -> Sequence[int] | None:
    count = envs.envs[0].get_wrapper_attr("num_tasks")
    return None if count is None else range(count)
