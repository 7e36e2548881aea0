"""Saved episodes as each task's rewards, and pairing the tasks of two results."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from statistics import fmean

from toolgym_agent import Trajectory
from toolgym_agent.scoring.intervals import Interval, difference_interval
from toolgym_cli.evaluation.saved import question_of

_NO_CHANGE = 1e-9  # sums of the same rewards may differ in their last bits


@dataclasses.dataclass(eq=False)
class Attempts:
    """One task's scored episodes. `row` is its row's hash, if an evaluation's settings have that."""

    task: str
    index: int
    question: str
    row: int | None
    rewards: list[float] = dataclasses.field(default_factory=list)

    @property
    def mean(self) -> float:
        return fmean(self.rewards)


Pair = tuple[Attempts, Attempts]


@dataclasses.dataclass(frozen=True)
class Difference:
    """`b - a`, over the paired tasks. `better` and `worse` count tasks."""

    a: float
    b: float
    difference: float
    interval: Interval | None
    tasks: int
    better: int
    worse: int


def attempts_of(episodes: Iterable[Trajectory], rows: Mapping[str, int], name: str = "") -> list[Attempts]:
    """`name` is for episodes that do not name their task."""
    found: dict[tuple[str, int], Attempts] = {}
    for episode in episodes:
        key = episode.task or name or episode.task_id, episode.index
        if key not in found:
            found[key] = Attempts(*key, question_of(episode), rows.get(str(episode.index)))
        if episode.reward is not None:
            found[key].rewards.append(episode.reward)
    return [found[key] for key in sorted(found) if found[key].rewards]


def pair_up(first: Sequence[Attempts], second: Sequence[Attempts], by_index: bool = False) -> list[Pair]:
    """Tasks are the same if their rows are, or else their questions. Their place tells repeats apart."""
    has_rows = all(any(each.row is not None for each in side) for side in (first, second))

    def identity(task: Attempts) -> Hashable:
        return None if by_index else task.row if has_rows and task.row is not None else task.question

    keys: list[Callable[[Attempts], Hashable]] = [
        lambda task: (identity(task), task.task, task.index),
        lambda task: (identity(task), task.index),
        *([] if by_index else [identity]),
    ]
    partners: dict[Attempts, Attempts] = {}
    for key in keys:
        taken = {*partners, *partners.values()}
        left, right = (_unique([each for each in side if each not in taken], key) for side in (first, second))
        partners |= {task: right[own] for own, task in left.items() if own in right}
    return [(task, partners[task]) for task in first if task in partners]


def change_of(pair: Pair) -> float:
    change = pair[1].mean - pair[0].mean
    return change if abs(change) > _NO_CHANGE else 0.0


def difference_of(pairs: Sequence[Pair]) -> Difference:
    first, second = zip(*pairs, strict=True)
    changes = [*map(change_of, pairs)]
    return Difference(
        a=fmean(task.mean for task in first),
        b=fmean(task.mean for task in second),
        difference=fmean(changes),
        interval=difference_interval([task.rewards for task in first], [task.rewards for task in second]),
        tasks=len(pairs),
        better=sum(change > 0 for change in changes),
        worse=sum(change < 0 for change in changes),
    )


def _unique(tasks: Sequence[Attempts], key: Callable[[Attempts], Hashable]) -> dict[Hashable, Attempts]:
    counts = Counter(map(key, tasks))
    return {key(task): task for task in tasks if counts[key(task)] == 1}
