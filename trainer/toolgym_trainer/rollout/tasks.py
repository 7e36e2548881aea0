"""Which tasks a run trains on at each step, and which it is tested on."""

import functools
import hashlib
import logging
import math
import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from toolgym import ChatEnv, ChatVectorEnv, Task, ToolgymError
from toolgym.data.sources import too_many_bad
from toolgym.env import GENERATED_INDICES
from toolgym.errors import BadRowError, InputError
from toolgym.registry import open_task, open_test_task
from toolgym_agent.failures import refuse_rows
from toolgym_agent.sampling import derive_seed
from toolgym_trainer.config.recipe import Recipe, validate_recipe
from toolgym_trainer.config.sections import MixedTask
from toolgym_trainer.run.folder import SkippedRow

logger = logging.getLogger(__name__)

_Opener = Callable[[str, int, dict[str, Any]], ChatVectorEnv]
_ADDRESS = re.compile(r" at 0x\w+")


@dataclass
class TaskSource:
    """One task of a run. Its name is empty unless it is part of a mix."""

    name: str
    settings: MixedTask
    seed: int
    train_envs: ChatVectorEnv
    eval_envs: ChatVectorEnv
    train_rows: Sequence[int] | None  # None for a generator
    eval_tasks: Sequence[int]
    fingerprint: str
    keys: Mapping[str, list[int] | None]  # by split: a hash of each row
    skipped: dict[tuple[str, int], str]  # by split and index: why the row was left out
    withheld: set[int] = field(default_factory=set)  # training rows that are in one of `eval.sets`

    def __post_init__(self) -> None:
        self._epoch = functools.lru_cache(maxsize=2)(self._shuffled)

    def skip(self, split: str, reasons: Mapping[int, str]) -> None:
        self.skipped |= {(split, index): reason for index, reason in reasons.items()}
        rows = self.train_rows
        if rows and len(self.skipped) >= len(rows) and all(("train", row) in self.skipped for row in rows):
            raise InputError(f"no training row can be used: {self.skipped['train', rows[0]]}")

    def task_at(self, place: int) -> int:
        if self.train_rows is None:
            return derive_seed(self.seed, "task", place) % GENERATED_INDICES
        return self._epoch(place // len(self.train_rows))[place % len(self.train_rows)]

    def _shuffled(self, epoch: int) -> list[int]:
        rows = self.train_rows or ()
        return random.Random(derive_seed(self.seed, "epoch", epoch)).sample(rows, len(rows))


@dataclass(frozen=True)
class Draw:
    """A task to play, and what its group's seeds follow from."""

    source: TaskSource
    index: int
    seed: int
    group: int


@dataclass
class TaskPlan:
    """An endless sequence of tasks, each of which follows from the seed and its number alone."""

    sources: list[TaskSource]
    tasks_per_step: int
    eval_sets: list[TaskSource] = field(default_factory=list)
    eval_samples: int = 1

    @property
    def eval_episodes(self) -> dict[str, int]:
        """By set. The run's own tasks, if it has any, are the set with no name."""
        counts = {"": self.eval_count} | {source.name: len(source.eval_tasks) for source in self.eval_sets}
        return {name: count * self.eval_samples for name, count in counts.items() if count}

    @property
    def fingerprint(self) -> str:
        """It changes if the rows do."""
        return "-".join(source.fingerprint for source in self.sources)

    @property
    def eval_count(self) -> int:
        return sum(len(source.eval_tasks) for source in self.sources)

    def skipped(self) -> list[SkippedRow]:
        return [
            SkippedRow(
                source.name, split, index, reason, keys[index] if (keys := source.keys[split]) else None
            )
            for source in self.sources
            for (split, index), reason in source.skipped.items()
        ]

    def draw(self, number: int) -> Draw:
        weights = [source.settings.weight for source in self.sources]
        batch = number // self.tasks_per_step
        start, before, after = (
            apportion(weights, total) for total in (batch * self.tasks_per_step, number, number + 1)
        )
        (own,) = (place for place in range(len(weights)) if after[place] > before[place])
        source = self.sources[own]
        return Draw(
            source, source.task_at(before[own]), derive_seed(source.seed, batch + 1), before[own] - start[own]
        )


def apportion(weights: Sequence[float], total: int) -> list[int]:
    """Split `total` by Sainte-Laguë's method, under which no share shrinks as the total grows."""
    exact = [Fraction(weight) for weight in weights]
    shares = [max(int(weight / sum(exact) * (total - len(exact))), 0) for weight in exact]
    for _ in range(total - sum(shares)):
        shares[max(range(len(exact)), key=lambda place: exact[place] / (2 * shares[place] + 1))] += 1
    return shares


@contextmanager
def plan_tasks(
    recipe: Recipe, make_wrapper: Callable[[], Any] | None = None, skipped: Sequence[SkippedRow] = ()
) -> Iterator[TaskPlan]:
    """Open the envs. The tasks of a mix share `eval.tasks` equally, so that a rare one is measured too.

    `make_wrapper` gives a slot wrapper for each vector env. The rows that a resumed run had `skipped` keep
    their places in it, even if they have been mended since.
    """
    tasks, rollout = recipe.tasks, recipe.rollout
    groups_in_flight = recipe.tasks_per_step * (rollout.batches_ahead + 1)
    total_weight = sum(task.weight for task in tasks.values())

    def open_envs(opener: _Opener, env_id: str, episodes: int, kwargs: dict[str, Any]) -> ChatVectorEnv:
        slots = min(episodes * (recipe.eval.samples if opener is open_test_task else 1), rollout.slots)
        ours: dict[str, Any] = {"max_threads": slots, "slot_timeout": rollout.timeout}
        if make_wrapper:
            ours["slot_wrappers"] = [make_wrapper()]
        return stack.enter_context(closing(opener(env_id, slots, ours | kwargs)))

    with ExitStack() as stack:
        sources = []
        shares = apportion([1] * len(tasks), recipe.eval.tasks) if tasks else []
        for (name, task), tests in zip(sorted(tasks.items()), shares, strict=True):
            groups = math.ceil(groups_in_flight * task.weight / total_weight)
            with naming(name):
                sources.append(
                    _open(open_envs, name, task, recipe.seed, groups * recipe.group_size, tests, skipped)
                )
        sets = []
        for name, task in recipe.eval_sets.items():
            with naming(name, "eval.sets"):
                tests = recipe.eval.sets[name].tasks or recipe.eval.tasks
                sets.append(
                    _open_set(
                        open_envs(open_test_task, task.id, tests, task.kwargs), name, task, recipe.seed, tests
                    )
                )
                for source in sources:
                    _withhold(source, sets[-1])
        yield TaskPlan(sources, recipe.tasks_per_step, sets, recipe.eval.samples)


def plan_one_task(task: str, kwargs: Mapping[str, Any], **settings: Any) -> AbstractContextManager[TaskPlan]:
    """For another library's trainer, which then gets the same split as `toolgym train` makes."""
    return plan_tasks(
        validate_recipe({"model": "theirs", "env": {"id": task, "kwargs": {**kwargs}}, **settings})
    )


@contextmanager
def naming(name: str, section: str = "mix") -> Iterator[None]:
    """Say which task of a mix, or which evaluation set, an error is about."""
    try:
        yield
    except ToolgymError as error:
        if name:
            error.args = (f"{section}.{name}: {error}",)
        raise


def _open(
    open_envs: Callable[..., ChatVectorEnv],
    name: str,
    task: MixedTask,
    seed: int,
    episodes: int,
    tests: int,
    skipped: Sequence[SkippedRow],
) -> TaskSource:
    """Test tasks are the evaluation's own `data`, the test split, or else a held-out tenth."""
    train_envs = open_envs(open_task, task.id, episodes, task.kwargs)
    source, has_eval_data = train_envs.task_env, "data" in task.eval_kwargs
    if source.has_splits and source.split == "test" and not has_eval_data:
        raise InputError("split=test would train on the tasks that the run is tested on")
    eval_kwargs = {key: value for key, value in task.kwargs.items() if key != "split"} | task.eval_kwargs
    with naming("kwargs" * (has_eval_data and not name), "eval"):
        eval_envs = open_envs(open_test_task, task.id, tests, eval_kwargs)
    hold_out = not (source.has_splits or has_eval_data)
    earlier = [row for row in skipped if row.task == name]
    train_keys, unread = _keys(source, [row for row in earlier if hold_out or row.split == "train"])
    eval_keys = train_keys
    if not hold_out or task.eval_kwargs:
        eval_keys, _ = _keys(eval_envs.task_env, [row for row in earlier if hold_out or row.split == "eval"])
    # Two tasks of a mix that read one file hold out the same rows, but walk through the others differently.
    train_rows, eval_tasks = _split(seed, tests, train_keys, eval_keys, hold_out)
    fingerprint = hashlib.sha256(repr((train_keys, eval_keys)).encode()).hexdigest()[:16]
    own_seed = derive_seed(seed, name) if name else seed
    keys, faults = (
        {"train": train_keys, "eval": eval_keys},
        {("train", row): why for row, why in unread.items()},
    )
    return TaskSource(
        name, task, own_seed, train_envs, eval_envs, train_rows, eval_tasks, fingerprint, keys, faults
    )


def _open_set(envs: ChatVectorEnv, name: str, task: MixedTask, seed: int, tests: int) -> TaskSource:
    keys, _ = _keys(envs.task_env, [])
    _, eval_tasks = _split(seed, tests, None, keys, hold_out=False)
    own_seed = derive_seed(seed, "eval.sets", name)
    return TaskSource(name, task, own_seed, envs, envs, None, eval_tasks, "", {"eval": keys}, {})


def _withhold(source: TaskSource, eval_set: TaskSource) -> None:
    """They are passed over when drawn, and not removed, so that a set can be added on a resume."""
    keys, theirs = source.keys["train"], set(eval_set.keys["eval"] or ())
    if keys and source.train_rows and (shared := {row for row in source.train_rows if keys[row] in theirs}):
        source.withheld |= shared
        if len(source.withheld) == len(source.train_rows):
            raise InputError("every training row is also in an evaluation set")
        logger.warning(
            "%d training rows are in eval.sets.%s, and are left out of training.", len(shared), eval_set.name
        )


def _split(
    seed: int, tests: int, train_keys: list[int] | None, eval_keys: list[int] | None, hold_out: bool
) -> tuple[Sequence[int] | None, Sequence[int]]:
    """Split by content, so that no copy of a test row is trained on."""
    if eval_keys is None:
        return None if train_keys is None else range(len(train_keys)), range(tests)
    rows_of = defaultdict(list)
    for row, key in enumerate(eval_keys):
        rows_of[key].append(row)
    reserved = random.Random(derive_seed(seed, "split")).sample(list(rows_of), len(rows_of))
    if hold_out:
        reserved = reserved[: max(len(reserved) // 10, 1)]
    copies = slice(-1, None) if hold_out else slice(None)  # a given test set is scored as it stands
    eval_tasks = sorted([row for key in reserved[:tests] for row in rows_of[key][copies]][:tests])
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


def _keys(env: ChatEnv, earlier: Sequence[SkippedRow]) -> tuple[list[int] | None, dict[int, str]]:
    """Return a hash of each row, and the faults of those that cannot be read."""
    if env.num_tasks is None:
        return None, {}
    keys, faults = [], {}
    for row in range(env.num_tasks):
        try:
            keys.append(row_key(env.task_at(row), env))
        except BadRowError as error:
            keys.append(row_key(Task({"row": row, "fault": str(error)})))
            faults[row] = str(error)
            if not env.skip_bad_rows or too_many_bad(len(faults), env.num_tasks):
                refuse_rows(faults[min(faults)], len(faults), env.num_tasks)
    for skipped in earlier:
        if skipped.key is not None and skipped.index < len(keys):
            keys[skipped.index] = skipped.key
    return keys, faults


def row_key(task: Task, env: ChatEnv | None = None) -> int:
    """Rows that show, ask and answer the same are one task, whatever their ids. `env` finds its images."""
    prompt = task.get("question") or task.get("prompt")
    text = repr((prompt, task["answer"])) if prompt and "answer" in task else _ADDRESS.sub("", repr(task))
    text += env.images_key(task) if env else ""
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:12])
