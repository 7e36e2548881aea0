"""APPS: the hub's rows, the publisher's folders, or rows with a `test_list`."""

import functools
import logging
import os
import re
from pathlib import Path
from typing import Any

from toolgym import InputError, Task
from toolgym.data.load import Data
from toolgym.data.sources import Row, Rows
from toolgym.data.task import BadRow
from toolgym.errors import describe
from toolgym_tasks.code.contests import read_apps, reading_tests, with_starter
from toolgym_tasks.code.env import CodeEnv, setting_fields

logger = logging.getLogger(__name__)

_FILES = {
    "question": "question.txt",
    "input_output": "input_output.json",
    "solutions": "solutions.json",
    "starter_code": "starter_code.py",
}


class APPSEnv(CodeEnv):
    """Contest and interview problems, as programs or as functions (Hendrycks et al., 2021)."""

    def __init__(
        self, data: Data | None = None, *, timeout: float = 30.0, tolerance: float = 1e-6, **kwargs: Any
    ) -> None:
        if data is None:
            data = _from_hub(kwargs.get("split", "train"))
        elif isinstance(data, str | os.PathLike) and Path(data).expanduser().is_dir():
            data = _from_folders(Path(data).expanduser().resolve())
        super().__init__(data, timeout=timeout, tolerance=tolerance, **kwargs)

    @classmethod
    def read_row(cls, row: Task) -> Row:
        with reading_tests(row):
            mapped = _read_listed(row) if "test_list" in row else read_apps(row)
        return super().read_row(Task({**setting_fields(row), **mapped}, row.origin))


def _read_listed(row: Task) -> Row:
    """In MapCoder's rows a function's problem is a program too: it reads an argument a line, and prints."""
    return {
        "question": with_starter(row.text("question", "description"), ""),
        "tests": [
            {"input": test["input"], "output": [*map(str, test["output"])]} for test in row["test_list"]
        ],
        "difficulty": row.get("difficulty"),
    }


@functools.lru_cache(maxsize=4)
def _from_folders(root: Path) -> Rows:
    folders = [root] if (root / _FILES["question"]).exists() else sorted(root.glob(f"*/{_FILES['question']}"))
    tasks = []
    for folder in (path if path.is_dir() else path.parent for path in folders):
        paths = {field: folder / name for field, name in _FILES.items() if (folder / name).is_file()}
        try:
            tasks.append(
                Task({field: path.read_text("utf-8-sig") for field, path in paths.items()}, str(folder))
            )
        except (OSError, UnicodeDecodeError) as error:
            tasks.append(BadRow(f"cannot read {folder} as UTF-8 text: {describe(error)}", str(folder)))
    return _usable(tasks, str(root), has_splits=False)


@functools.lru_cache(maxsize=2)
def _from_hub(split: str) -> Rows:
    import datasets

    # The repository's own loader is a script, which the library no longer runs.
    address = f"hf://datasets/codeparrot/apps/{split}.jsonl"
    try:
        rows = datasets.load_dataset("json", data_files=address, split="train")
    except Exception as error:
        raise InputError(f"the hub did not give {address}: {describe(error, 200)}") from error
    return _usable(
        [Task(row, f"{address}, row {number}") for number, row in enumerate(rows, 1)], address, True
    )


def _usable(tasks: list[Task], name: str, has_splits: bool) -> Rows:
    """APPS publishes some problems with no tests, which cannot be graded."""
    tested = [
        task
        for task in tasks
        if isinstance(task, BadRow)
        or re.search(r'"inputs"\s*:\s*\[\s*[^\s\]]', task.get("input_output") or "")
    ]
    if untested := len(tasks) - len(tested):
        logger.warning(
            "%d of the %d problems in %s have no tests, and are left out.", untested, len(tasks), name
        )
    return Rows(tested, name, has_splits)
