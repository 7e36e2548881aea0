"""Writing a task's rows as JSON Lines that the task loads."""

import base64
import dataclasses
import datetime
import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from toolgym import ChatEnv, InfrastructureError, InputError, Task, image_part
from toolgym.chat.images import is_pil_image, starts_as_image
from toolgym.data.images import FIELDS
from toolgym.data.task import unpacked
from toolgym.errors import describe
from toolgym.registry import open_task
from toolgym_cli.options import new_jsonl_file
from toolgym_trainer.rollout.tasks import row_key

_PATH_FIELDS = (*FIELDS, "database")
_OF_GENERATORS = ("level",)  # a task refuses it beside data=


def row_line(row: Mapping[str, Any]) -> str:
    return json.dumps(dict(row), default=_as_json) + "\n"


def write_rows(
    task_id: str, kwargs: Mapping[str, Any], env: ChatEnv, indices: Sequence[int], out: Path
) -> list[str]:
    """Return the `key=value`s that load the file. It is kept only if the task reads the same tasks from it.

    The rows are first written as they were given. A generator has no such rows, and a CSV file's may mean
    something else without their column, so the task's own reading of them is tried next.
    """
    given = env._given_rows
    dropped = ("data", "split", *(_OF_GENERATORS if given is None else ()))
    kept = {key: value for key, value in kwargs.items() if key not in dropped} | {"data": str(out)}
    kept = {**env._as_generated, **kept} if given is None else kept
    folder = given.file.parent if given is not None and given.file else None
    is_moved = folder is not None and folder.resolve() != out.parent.resolve()
    as_read = env.task_at, {key: value for key, value in kept.items() if key != "columns"}
    ways: list[tuple[Callable[[int], Task], Mapping[str, Any]]] = (
        [as_read] if given is None else [(given.__getitem__, kept), as_read]
    )
    keys, faults = [row_key(env.task_at(index)) for index in indices], []
    for row_at, arguments in ways:
        with new_jsonl_file(out, "--rows") as file:
            assert file
            rows = (_with_whole_paths(row_at(index), folder if is_moved else None) for index in indices)
            file.write("".join(map(row_line, rows)))
        try:
            _require_same_tasks(task_id, arguments, keys)
        except InputError as error:
            out.unlink()
            faults.append(describe(error))
        else:
            return [
                f"{key}={value if isinstance(value, str) else json.dumps(value)}"
                for key, value in arguments.items()
            ]
    advice = f". If the rows name files beside them, write the new rows to {folder} too" * is_moved
    raise InputError(
        f"{task_id} cannot load the chosen rows from a file, so none is written: {faults[0]}{advice}"
    )


def _require_same_tasks(task_id: str, kwargs: Mapping[str, Any], keys: list[int]) -> None:
    with closing(open_task(task_id, 1, kwargs)) as envs:
        env = envs.task_env
        if [row_key(env.task_at(index)) for index in range(env.num_tasks or 0)] != keys:
            raise InputError("it reads other tasks from them")
        with suppress(InfrastructureError):  # this machine may lack the task's sandbox or server
            envs.envs[0].reset(seed=0, options={"index": 0})


def _with_whole_paths(row: Task, folder: Path | None) -> Mapping[str, Any]:
    """A relative path starts at its file's folder."""

    def whole(cell: Any) -> Any:
        if isinstance(cell, list):
            return [*map(whole, cell)]
        is_path = folder and isinstance(cell, str) and os.path.isfile(folder / cell)  # noqa: PTH113  it never raises
        return str(folder / cell) if folder and is_path else cell

    return {
        name: whole(unpacked(cell)) if folder and str(name).casefold() in _PATH_FIELDS else cell
        for name, cell in row.items()
    }


def _as_json(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if isinstance(value, datetime.date | datetime.time | Decimal | Path):
        return str(value)
    if isinstance(value, bytes) and starts_as_image(value):
        return f"data:;base64,{base64.b64encode(value).decode()}"
    if is_pil_image(value):
        return image_part(value)["image_url"]["url"]
    raise InputError(f"these rows hold a {type(value).__name__}, which JSON Lines cannot")
