"""What a task's tools have changed, seen from outside: the plain values that its env and its tools hold."""

import dataclasses
import datetime
import enum
import functools
import inspect
import re
import sqlite3
import sysconfig
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from types import SimpleNamespace
from typing import Any

import numpy as np

from toolgym.env import ChatEnv

MAX_VALUES = 50_000
ITEM = "*"  # stands for any place in a list or a set, since their order seldom matters
RECORD = "**"  # an item of a list as a whole, which tells whose fields have which values
_MAX_DEPTH = 12
_FILE_BYTES = 4096
_PLAIN = (
    str,
    bytes,
    int,
    float,
    Decimal,
    Fraction,
    datetime.date,
    datetime.time,
    datetime.timedelta,
    enum.Enum,
)
_HOLDERS = frozenset({"state", "task", "world", "db", "data"})
_BOOKKEEPING = frozenset(
    {
        *("log", "logs", "history", "calls", "actions", "trace", "audit", "journal", "ledger", "transcript"),
        *("seen", "visited", "looked", "lookups", "viewed", "cache", "last", "next", "steps", "turns"),
        *("tries", "attempts", "errors"),
    }
)

Place = tuple[Any, ...]  # the names and keys that lead to a value
Snapshot = Counter[tuple[Place, Any]]


def snapshot(env: ChatEnv) -> Snapshot:
    """It does not see into another process, a sandbox or a library's objects."""
    roots = {name: value for name, value in vars(env).items() if name not in _framework_attributes()}
    roots["task"] = roots.pop("task")  # last, so that a value that the env also holds is named as there
    for tool in env._toolbox.given:
        roots |= {name: value for name, value in _reached_by(tool) if name not in roots}
    seen: dict[int, object] = {id(env): env}  # it holds each object, so that no id is used again
    leaves = (leaf for name, value in roots.items() for leaf in _leaves(value, (name,), seen))
    found: Snapshot = Counter()
    with suppress(RuntimeError, OSError, sqlite3.Error):  # it changed meanwhile, or has been closed
        found.update(islice(leaves, MAX_VALUES))
    return found


def fields_only(state: Snapshot) -> Snapshot:
    return Counter({leaf: count for leaf, count in state.items() if leaf[0][-1] != RECORD})


def root_of(place: Place) -> Place:
    """The attribute that a value is in. In `state` and its like, the key below it."""
    depth = next((at for at, name in enumerate(place) if str(name).strip("_") not in _HOLDERS), 0)
    return place[: depth + 1]


def field_of(place: Place) -> Place:
    """What the same field of every record has in common."""
    root = root_of(place)
    return (*root, place[-1]) if len(place) > len(root) + 1 else root


def is_bookkeeping(place: Place) -> bool:
    return _names_bookkeeping(str(root_of(place)[-1]))


@functools.lru_cache(maxsize=4096)
def _names_bookkeeping(name: str) -> bool:
    return not _BOOKKEEPING.isdisjoint(words_of(name))


def words_of(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


@functools.cache
def _framework_attributes() -> frozenset[str]:
    plain = ChatEnv([{"question": "?"}], verifier=lambda response, task: 0)
    return frozenset({*vars(plain), "spec", "_np_random", "_np_random_seed", "_wanted"} - {"task"})


def _reached_by(tool: object) -> Iterator[tuple[str, object]]:
    if isinstance(tool, functools.partial):
        yield from tool.keywords.items()
        yield from (("state", value) for value in tool.args[:1])
    elif inspect.ismethod(tool):
        yield "state", tool.__self__
    elif inspect.isfunction(tool) and _is_the_users(tool.__code__.co_filename):
        with suppress(ValueError):  # an empty cell
            reached = inspect.getclosurevars(tool)
            yield from (reached.nonlocals | reached.globals).items()  # type: ignore[operator]


def _leaves(value: Any, place: Place, seen: dict[int, object]) -> Iterator[tuple[Place, Any]]:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist() if value.size < MAX_VALUES else None
    if isinstance(value, _PLAIN):
        yield place, round(value, 9) if isinstance(value, float) else value
    elif len(place) < _MAX_DEPTH and (id(value) not in seen or isinstance(value, tuple | frozenset)):
        seen[id(value)] = value
        parts = list(islice(_parts(value) or (), MAX_VALUES))
        if place[-1] == ITEM:
            yield (*place, RECORD), frozenset(part for part in parts if isinstance(part[1], str | int))
        for key, inner in parts:
            yield from _leaves(inner, (*place, key), seen)
            is_empty = inner is None or (isinstance(inner, dict | list | set) and not inner)
            if is_empty and isinstance(value, Mapping):
                yield (*place, key), None


def _parts(value: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple | set | frozenset | deque):
        return ((ITEM, item) for item in value)
    if isinstance(value, sqlite3.Connection):
        return _tables(value)
    if isinstance(value, Path | TemporaryDirectory):
        return _files(Path(value.name) if isinstance(value, TemporaryDirectory) else value)
    kind: Any = type(value)
    is_record = isinstance(value, SimpleNamespace) or hasattr(kind, "model_fields")
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return ((field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value))
    return getattr(value, "__dict__", {}).items() if is_record or _is_the_users_class(kind) else None


def _tables(connection: sqlite3.Connection) -> Iterator[tuple[str, Any]]:
    for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
        cursor = connection.execute('SELECT * FROM "{}"'.format(name.replace('"', '""')))
        columns = [column[0] for column in cursor.description]
        yield name, [dict(zip(columns, row, strict=True)) for row in cursor.fetchmany(MAX_VALUES)]


def _files(folder: Path) -> Iterator[tuple[str, Any]]:
    """Only a temporary folder is taken for an episode's own, and not one that holds the user's work."""
    is_temporary = Path(gettempdir()).resolve() in folder.resolve().parents
    if is_temporary and folder.is_dir() and not Path.cwd().is_relative_to(folder.resolve()):
        for path in islice(folder.rglob("*"), MAX_VALUES):
            if path.is_file():
                with path.open("rb") as file:
                    yield str(path.relative_to(folder)), file.read(_FILE_BYTES)


@functools.lru_cache(maxsize=1024)
def _is_the_users_class(kind: type) -> bool:
    try:
        return not kind.__module__.startswith("toolgym") and _is_the_users(inspect.getfile(kind))
    except (TypeError, OSError):  # it is built in, or was typed at a prompt
        return kind.__module__ == "__main__"


def _is_the_users(file: str) -> bool:
    return not file.startswith((sysconfig.get_path("stdlib"), sysconfig.get_path("purelib")))
