"""The two kinds of task source: a fixed list of rows, and a generator with no end."""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, overload

from toolgym.data.task import Task
from toolgym.errors import InputError

Row = Mapping[str, Any]
RowReader = Callable[[Task], Row]
RowGenerator = Callable[[random.Random, str], Row]

SPLITS = ("train", "test")


class Rows(Sequence[Task]):
    """Tasks in order. They never change, so envs and copies of envs share them."""

    def __init__(self, tasks: Iterable[Task], name: str, has_splits: bool = False) -> None:
        self._tasks = list(tasks)
        self._name = name
        self._checked: set[str] = set()
        self._read: dict[RowReader, Rows] = {}
        self.has_splits = has_splits
        if not self._tasks:
            raise InputError(f"{name} has no rows")

    def __len__(self) -> int:
        return len(self._tasks)

    @overload
    def __getitem__(self, index: int) -> Task: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Task]: ...
    def __getitem__(self, index: int | slice) -> Task | Sequence[Task]:
        return self._tasks[index]

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows, (self._tasks, self._name, self.has_splits)

    def __repr__(self) -> str:
        return f"<{len(self)} rows of {self._name}>"

    def require_in_all_or_none(self, name: str) -> None:
        if name not in self._checked and any(name in task for task in self._tasks):
            for task in self._tasks:
                task[name]
        self._checked.add(name)

    def read_with(self, reader: RowReader) -> "Rows":
        """Check and map every row, once for each reader."""
        if reader not in self._read:
            tasks = (Task(reader(task), task.origin) for task in self._tasks)
            self._read[reader] = Rows(tasks, self._name, self.has_splits)
        return self._read[reader]


class Generated:
    """Tasks made on demand. The split and the index alone decide each one."""

    has_splits = True

    def __init__(self, generate: RowGenerator, split: str, reader: RowReader) -> None:
        self._generate = generate
        self._split = split
        self._reader = reader

    def __getitem__(self, index: int) -> Task:
        origin = f"generated task {index}"
        row = self._generate(random.Random(f"{self._split}/{index}"), self._split)
        return Task(self._reader(as_task(row, origin)), origin)


def as_task(row: object, origin: str) -> Task:
    if not isinstance(row, Mapping):
        raise InputError(f"{origin} must be an object with named fields, not {type(row).__name__}")
    return Task(dict(row), origin)
