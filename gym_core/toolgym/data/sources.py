"""The two kinds of task source: a fixed list of rows, and a generator with no end."""

import functools
import logging
import random
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from toolgym.data.task import BadRow, MissingFieldError, Task
from toolgym.errors import BadRowError, InfrastructureError, InputError, describe

logger = logging.getLogger(__name__)

T = TypeVar("T")
Row = Mapping[str, Any]
RowReader = Callable[[Task], Row]
RowGenerator = Callable[[random.Random, str], Row]

SPLITS = ("train", "test")
CHECKED_AT_ONCE = 10_000
_NAMED_ROWS = 20


class OnDemand(Sequence[Task]):
    """A lazy sequence whose item `i` is `build(*(source[i] for source in sources))`."""

    def __init__(self, build: Callable[..., Task], *sources: Sequence[Any]) -> None:
        self._build = build
        self._sources = sources

    def __len__(self) -> int:
        return len(self._sources[0])

    def __getitem__(self, index: Any) -> Any:
        return self._build(*(source[index] for source in self._sources))

    def __iter__(self) -> Iterator[Task]:
        return map(self._build, *self._sources)


class Rows(Sequence[Task]):
    """Tasks in order. They never change, so envs and copies of envs share them."""

    def __init__(
        self, tasks: Iterable[Task], name: str, has_splits: bool = False, file: Path | None = None
    ) -> None:
        self._tasks = tasks if isinstance(tasks, OnDemand) else list(tasks)
        self._derived: dict[Hashable, Any] = {}
        self.name = name
        self.has_splits = has_splits
        self.file = file
        if not self._tasks:
            raise InputError(f"{name} has no rows")

    def __len__(self) -> int:
        return len(self._tasks)

    def __getitem__(self, index: Any) -> Any:
        return self._tasks[index]

    def __iter__(self) -> Iterator[Task]:
        return iter(self._tasks)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows, (self._tasks, self.name, self.has_splits, self.file)

    def __repr__(self) -> str:
        return f"<{len(self)} rows of {self.name}>"

    def replaced(self, tasks: Iterable[Task]) -> "Rows":
        return Rows(tasks, self.name, self.has_splits, self.file)

    def derive(self, work: Callable[..., T], *arguments: Hashable) -> T:
        """Return `work(self, *arguments)`, cached for all envs that share these rows."""
        if (key := (work, *arguments)) not in self._derived:
            self._derived[key] = work(self, *arguments)
        result: T = self._derived[key]
        return result

    def read_with(self, reader: RowReader, skip_bad: bool) -> "Rows":
        """Check and map the first `CHECKED_AT_ONCE` rows now, and any others when they are used."""
        return self.derive(_read_all, reader, skip_bad)


def too_many_bad(bad: int, total: int) -> bool:
    return bad > total / 10


def warn_of_bad_rows(faults: Mapping[int, str], name: str) -> None:
    if faults:
        indices = ", ".join(map(str, sorted(faults)[:_NAMED_ROWS])) + " and more" * (
            len(faults) > _NAMED_ROWS
        )
        count = f"{len(faults)} task{'s' * (len(faults) > 1)}"
        logger.warning(
            "Leaving out %s of %s (index %s). The first: %s", count, name, indices, faults[min(faults)]
        )


def _read_all(rows: Rows, reader: RowReader, skip_bad: bool) -> Rows:
    count = min(len(rows), CHECKED_AT_ONCE)
    faults: dict[int, Exception] = {}

    def attempt(index: int, read: Callable[[], Task]) -> Task:
        try:
            return read()
        except InfrastructureError:
            raise
        except Exception as error:  # noqa: BLE001  `read_row` may raise anything on an odd row
            faults[index] = error
            if not skip_bad or too_many_bad(len(faults), count):
                first = faults[min(faults)]
                if len(faults) > 1 and isinstance(first, InputError):
                    first.args = (f"{first} (over a tenth of the rows are unusable)",)
                if isinstance(first, MissingFieldError):
                    first.args = (f"{first}. If a column has another name, map it with columns=",)
                raise first from first.__cause__
            return _bad_row(rows, index, error)

    tasks = [attempt(index, functools.partial(_read, rows, reader, index)) for index in range(count)]
    good = [index for index in range(count) if index not in faults]
    has_answers = any("answer" in tasks[index] for index in good)
    for index in good if has_answers else ():
        tasks[index] = attempt(index, functools.partial(_with_answer, tasks[index]))
    warn_of_bad_rows(
        {index: task.fault for index, task in enumerate(tasks) if isinstance(task, BadRow)}, rows.name
    )
    later = OnDemand(functools.partial(_read_later, rows, reader, has_answers), range(len(rows)))
    return rows.replaced(tasks if count == len(rows) else later)


def _read(rows: Rows, reader: RowReader, index: int) -> Task:
    if isinstance(task := rows[index], BadRow):
        raise BadRowError(task.fault)
    return Task(reader(task), task.origin)


def _with_answer(task: Task) -> Task:
    task["answer"]  # raises now if it is missing, and not in the verifier mid-run
    return task


def _read_later(rows: Rows, reader: RowReader, needs_answer: bool, index: int) -> Task:
    try:
        task = _read(rows, reader, index)
        return _with_answer(task) if needs_answer else task
    except InfrastructureError:
        raise
    except Exception as error:  # noqa: BLE001  as above
        return _bad_row(rows, index, error)


def _bad_row(rows: Rows, index: int, error: Exception) -> BadRow:
    origin = f"{rows.name}, task {index}"
    return BadRow(
        describe(error) if isinstance(error, InputError) else f"{origin}: {describe(error)}", origin
    )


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


def numbered(rows: Sequence[Any], name: str) -> OnDemand:
    return OnDemand(functools.partial(_numbered_row, name), rows, range(1, len(rows) + 1))


def _numbered_row(name: str, row: object, number: int) -> Task:
    return as_task(row, f"{name}, row {number}")


def as_task(row: object, origin: str) -> Task:
    if not isinstance(row, Mapping):
        raise InputError(f"{origin} must be an object with named fields, not {type(row).__name__}")
    return Task(dict(row), origin)
