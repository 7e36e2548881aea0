"""Which tasks a run trains on at each step, and which it is tested on."""

import functools
import hashlib
import logging
import random
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from toolgym import ChatEnv, ChatVectorEnv, Task
from toolgym.env import GENERATED_INDICES
from toolgym.errors import InputError
from toolgym.registry import open_task, open_test_task
from toolgym_agent.sampling import derive_seed
from toolgym_trainer.recipe import Recipe

logger = logging.getLogger(__name__)

_MAX_SLOTS = 256
_ADDRESS = re.compile(r" at 0x\w+")


@dataclass
class TaskPlan:
    """A step's tasks follow from the seed and the step alone, so a resumed run needs no saved position.

    `fingerprint` changes if the rows do.
    """

    recipe: Recipe
    train_envs: ChatVectorEnv
    eval_envs: ChatVectorEnv
    train_rows: Sequence[int] | None  # None for a generator
    eval_tasks: Sequence[int]
    fingerprint: str

    def __post_init__(self) -> None:
        self._epoch = functools.lru_cache(maxsize=2)(self._shuffled)

    def tasks_at(self, step: int) -> list[int]:
        count = self.recipe.tasks_per_step
        places = range((step - 1) * count, step * count)
        if self.train_rows is None:
            return [derive_seed(self.recipe.seed, "task", place) % GENERATED_INDICES for place in places]
        return [self._epoch(place // len(self.train_rows))[place % len(self.train_rows)] for place in places]

    def _shuffled(self, epoch: int) -> list[int]:
        rows = self.train_rows or ()
        return random.Random(derive_seed(self.recipe.seed, "epoch", epoch)).sample(rows, len(rows))


@contextmanager
def plan_tasks(recipe: Recipe) -> Iterator[TaskPlan]:
    """Open the envs. Test tasks are `eval.kwargs.data`, the test split, or else a held-out tenth."""
    env, evaluation = recipe.env, recipe.eval
    with ExitStack() as stack:
        slots = min(recipe.tasks_per_step * recipe.group_size, _MAX_SLOTS)
        train_envs = stack.enter_context(closing(open_task(env.id, slots, env.kwargs)))
        source, has_eval_data = train_envs.task_env, "data" in evaluation.kwargs
        if source.has_splits and source.split == "test" and not has_eval_data:
            raise InputError("split=test would train on the tasks that the run is tested on")
        shared_kwargs = {key: value for key, value in env.kwargs.items() if key != "split"}
        eval_envs = open_test_task(
            env.id, min(evaluation.tasks, _MAX_SLOTS), shared_kwargs | evaluation.kwargs
        )
        stack.enter_context(closing(eval_envs))
        train_keys, eval_keys = _keys(source), _keys(eval_envs.task_env)
        train_rows, eval_tasks = _split(
            recipe, train_keys, eval_keys, not (source.has_splits or has_eval_data)
        )
        fingerprint = hashlib.sha256(_ADDRESS.sub("", repr((train_keys, eval_keys))).encode()).hexdigest()[
            :16
        ]
        yield TaskPlan(recipe, train_envs, eval_envs, train_rows, eval_tasks, fingerprint)


def _split(
    recipe: Recipe, train_keys: list[str] | None, eval_keys: list[str] | None, hold_out: bool
) -> tuple[Sequence[int] | None, Sequence[int]]:
    """Split by content, so that no copy of a test row is trained on."""
    if eval_keys is None:
        return None if train_keys is None else range(len(train_keys)), range(recipe.eval.tasks)
    row_of = {key: row for row, key in enumerate(eval_keys)}
    reserved = random.Random(derive_seed(recipe.seed, "split")).sample(list(row_of), len(row_of))
    if hold_out:
        reserved = reserved[: max(len(reserved) // 10, 1)]
    eval_tasks = sorted(row_of[key] for key in reserved[: recipe.eval.tasks])
    if train_keys is None:
        return None, eval_tasks
    kept_out = set(reserved)
    train_rows = [row for row, key in enumerate(train_keys) if key not in kept_out]
    if not train_rows:
        raise InputError(
            "every training row is also a test row; add rows, or name others in eval.kwargs.data"
        )
    if not hold_out and (shared := len(train_keys) - len(train_rows)):
        logger.warning("%d training rows are also test rows, and are left out of training.", shared)
    return train_rows, eval_tasks


def _keys(env: ChatEnv) -> list[str] | None:
    return None if env.num_tasks is None else [_key(env.task_at(row)) for row in range(env.num_tasks)]


def _key(task: Task) -> str:
    """Rows that ask and answer the same are one task, whatever their ids."""
    prompt = task.get("question") or task.get("prompt")
    return repr((prompt, task["answer"]) if prompt and "answer" in task else task)
