"""Turning what a user gives as `data=` into rows."""

import functools
import gzip
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from toolgym.data.sources import Row, RowGenerator, Rows, as_task
from toolgym.data.task import Task
from toolgym.errors import InputError, describe

Data = str | os.PathLike[str] | Iterable[Row] | RowGenerator

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*/[\w.-]+)(?::(?P<config>[\w.-]+))?")
_FILE_NAME = re.compile(r".*\.(jsonl?|ndjson|gz|csv|tsv|parquet|txt|xlsx?)", re.IGNORECASE)
_SPACE = re.compile(r"\s*")


def load_rows(data: str | os.PathLike[str] | Iterable[Row], split: str = "train") -> Rows:
    """Return the rows of a list, a file or a hub data set. Only the hub has splits to choose from."""
    if isinstance(data, Rows):
        return data
    if isinstance(data, str | os.PathLike):
        return _load_named(os.fspath(data), split)
    if isinstance(data, Mapping) or not isinstance(data, Iterable):
        raise InputError(f"data must be a list of rows, a path or a hub id, not {type(data).__name__}")
    return Rows((as_task(row, f"data[{index}]") for index, row in enumerate(data)), "data")


def _load_named(name: str, split: str) -> Rows:
    path = Path(name).expanduser()
    if path.is_file():
        status = path.stat()
        return _load_file(name, path.resolve(), (status.st_mtime_ns, status.st_size))
    if path.is_dir():
        raise InputError(f"{name} is a folder; name a data file in it")
    if (hub_id := _HUB_ID.fullmatch(name)) and not _FILE_NAME.fullmatch(name):
        return _load_hub(hub_id["repository"], hub_id["config"], split)
    raise InputError(f"there is no data file {name}")


@functools.lru_cache(maxsize=16)
def _load_file(name: str, path: Path, revision: tuple[int, int]) -> Rows:
    if not name.lower().removesuffix(".gz").endswith(_JSON_SUFFIXES):
        raise InputError(f"{name}: data files must be JSON Lines or JSON (.jsonl, .json, or either as .gz)")
    opener = gzip.open if name.lower().endswith(".gz") else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            text = file.read()
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 text; save it as UTF-8") from error
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {name}: {describe(error)}") from error
    return Rows(_json_rows(text, name), name)


def _json_rows(text: str, name: str) -> Iterator[Task]:
    """Read JSON values one after another: a row each, or a list of rows."""
    decoder = json.JSONDecoder()
    line, counted, end = 1, 0, 0
    while (space := _SPACE.match(text, end)) and (start := space.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            place = f"line {error.lineno}, column {error.colno}"
            raise InputError(f"{name}, line {line} is not valid JSON: {error.msg} ({place})") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name}, line {line} cannot be read: {describe(error, 100)}") from None
        if isinstance(value, list):
            yield from (as_task(row, f"{name}, row {number}") for number, row in enumerate(value, 1))
        else:
            yield as_task(value, f"{name}, line {line}")


@functools.lru_cache(maxsize=16)
def _load_hub(repository: str, config: str | None, split: str) -> Rows:
    import datasets

    try:
        splits: Mapping[str, Any] = datasets.load_dataset(repository, config)
    except Exception as error:
        raise InputError(
            f"{repository} is no file, and the hub did not give it: {describe(error, 200)}"
        ) from error
    test_split = next((name for name in ("test", "validation") if name in splits), None)
    has_splits = "train" in splits and test_split is not None
    if has_splits:
        chosen = "train" if split == "train" else str(test_split)
    elif len(splits) == 1:
        (chosen,) = splits
    else:
        raise InputError(f"{repository} has the splits {', '.join(splits)}; load one and pass it as data")
    name = f"{repository} ({chosen})"
    tasks = (as_task(row, f"{name}, row {number}") for number, row in enumerate(splits[chosen], 1))
    return Rows(tasks, name, has_splits)
