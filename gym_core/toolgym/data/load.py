"""Turning what a user gives as `data=` into rows."""

import functools
import gzip
import os
import re
import zlib
from collections.abc import Iterable, Mapping, MutableMapping
from pathlib import Path
from typing import Any

from toolgym.data.delimited_rows import read_delimited
from toolgym.data.json_rows import read_json
from toolgym.data.sources import Row, RowGenerator, Rows, as_task, numbered
from toolgym.data.task import Task
from toolgym.errors import InputError, describe

Table = str | os.PathLike[str] | Iterable[Row]
Data = Table | RowGenerator

_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_SAVED_DATASET = ("dataset_dict.json", "dataset_info.json")  # what `save_to_disk` writes
_HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*/[\w.-]+)(?::(?P<config>[\w.-]+))?")
_FILE_NAME = re.compile(r".*\.(jsonl?|ndjson|gz|csv|tsv|parquet|txt|xlsx?)", re.IGNORECASE)


def load_rows(data: Table, split: str = "train", expected_names: Iterable[str] = ()) -> Rows:
    """Return the rows of a list, a file or a hub data set. Only a data set has splits to choose from."""
    if isinstance(data, str | os.PathLike):
        return _load_named(os.fspath(data), split, frozenset(name.lower() for name in expected_names))
    return in_memory(data, "data")


def share_rows(arguments: MutableMapping[str, Any]) -> None:
    """Replace lists of rows in an env's arguments with `Rows`, which Gymnasium does not copy per env."""
    for name in ("data", "corpus"):
        if isinstance(rows := arguments.get(name), Iterable) and not isinstance(rows, str | Mapping):
            arguments[name] = in_memory(rows, name)


def in_memory(data: Any, name: str) -> Rows:
    if isinstance(data, Rows):
        return data
    if hasattr(data, "column_names") and hasattr(data, "select"):
        return Rows(_of_dataset(data, name), name)
    if hasattr(data, "itertuples"):  # a pandas frame would give its column names
        data = data.to_dict("records")
    if isinstance(data, Mapping) or not isinstance(data, Iterable):
        raise InputError(f"{name} must be a list of rows, a path or a hub id, not {type(data).__name__}")
    rows = ({"text": row} if name == "corpus" and isinstance(row, str) else row for row in data)
    return Rows((as_task(row, f"{name}[{index}]") for index, row in enumerate(rows)), name)


def _of_dataset(data: Any, name: str) -> Iterable[Task]:
    from toolgym.data.arrow_rows import ArrowRows

    table = data.with_format("arrow")[:] if hasattr(data, "with_format") else data
    return numbered(ArrowRows(table), name)


def _load_named(name: str, split: str, expected_names: frozenset[str]) -> Rows:
    path = Path(name).expanduser()
    if path.is_file():
        return _load_file(name, path.absolute(), file_revision(path), expected_names)
    if marker := next((path / each for each in _SAVED_DATASET if (path / each).is_file()), None):
        return _load_saved(name, marker.absolute(), file_revision(marker), split)
    if path.is_dir():
        raise InputError(f"{name} is a folder; name a data file in it")
    if (hub_id := _HUB_ID.fullmatch(name)) and not _FILE_NAME.fullmatch(name):
        return _load_hub(hub_id["repository"], hub_id["config"], split)
    raise InputError(f"there is no data file {name}")


def file_revision(path: Path) -> tuple[int, ...]:
    """Return a cache key that changes when the file does."""
    status = path.stat()
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size


@functools.lru_cache(maxsize=16)
def _load_file(name: str, path: Path, revision: tuple[int, ...], expected_names: frozenset[str]) -> Rows:
    return read_file(name, path, expected_names)


def read_file(name: str, path: Path, expected_names: frozenset[str]) -> Rows:
    """Read a file without caching its rows."""
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    if suffix not in _FORMATS:
        raise InputError(f"{name}: a data file's name must end in {', '.join(_FORMATS)}, with or without .gz")
    opener: Any = gzip.open if name.lower().endswith(".gz") else open
    try:
        if suffix == ".parquet":
            from toolgym.data.arrow_rows import read_parquet  # pyarrow is slow to import

            with opener(path, "rb") as file:
                return Rows(numbered(read_parquet(file, name), name), name, file=path)
        with opener(path, "rt", encoding="utf-8-sig") as file:
            is_json = "json" in suffix
            tasks = read_json(file, name) if is_json else read_delimited(file, name, expected_names)
            return _not_by_column(Rows(tasks, name, file=path))
    except UnicodeDecodeError as error:
        advice = (
            "it is damaged, or not UTF-8 text" if opener is gzip.open else "not UTF-8 text; save it as UTF-8"
        )
        raise InputError(f"cannot read {name}: {advice}") from error
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {name}: {describe(error)}") from error


def _not_by_column(rows: Rows) -> Rows:
    only = rows[0] if len(rows) == 1 else {}
    is_nested = all(isinstance(value, list | dict) for value in only.values())
    if is_nested and ("question" in only or "text" in only) and len(only) > 1:
        raise InputError(f'{rows.name} holds columns, not rows; in pandas, save it with orient="records"')
    return rows


@functools.lru_cache(maxsize=16)
def _load_hub(repository: str, config: str | None, split: str) -> Rows:
    import datasets

    try:
        splits: Mapping[str, Any] = datasets.load_dataset(repository, config)
    except Exception as error:
        raise InputError(
            f"{repository} is no file, and the hub did not give it. To use a local copy, name it in data=, "
            f"which in a recipe is env.kwargs.data. The hub said: {describe(error, 200)}"
        ) from error
    return _of_split(splits, repository, split)


@functools.lru_cache(maxsize=16)
def _load_saved(name: str, marker: Path, revision: tuple[int, ...], split: str) -> Rows:
    import datasets

    try:
        saved = datasets.load_from_disk(str(marker.parent))
    except Exception as error:
        raise InputError(f"cannot read {name} as a saved data set: {describe(error, 200)}") from error
    return _of_split(saved, name, split) if isinstance(saved, Mapping) else in_memory(saved, name)


def _of_split(splits: Mapping[str, Any], repository: str, split: str) -> Rows:
    test_split = next((name for name in ("test", "validation") if name in splits), None)
    has_splits = "train" in splits and test_split is not None
    if has_splits:
        chosen = "train" if split == "train" else str(test_split)
    elif len(splits) == 1:
        (chosen,) = splits
    else:
        raise InputError(f"{repository} has the splits {', '.join(splits)}; load one and pass it as data")
    name = f"{repository} ({chosen})"
    return Rows(_of_dataset(splits[chosen], name), name, has_splits)
