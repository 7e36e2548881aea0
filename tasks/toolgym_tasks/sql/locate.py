"""Finding a row's database."""

from collections.abc import Iterator
from pathlib import Path

from toolgym import InputError, Task

# Where Spider's, BIRD's and SkyRL's downloads keep `<db_id>/<db_id>.sqlite`.
_FOLDERS = (".", "database", "test_database", "dev_databases", "train_databases")
_SKYRL_FOLDERS = {
    "spider": "spider/database",
    "bird": "bird/train/train_databases",
    "synsql": "SynSQL-2.5M/databases",
}


def find_database(task: Task, roots: list[Path]) -> Path:
    for path in _places(task, roots):
        if path.is_file():
            return path
    field = "database" if task.get("database") else "db_id"
    raise InputError(
        f"{task.origin}: there is no database {task.text(field)} in {' or '.join(map(str, roots))}; "
        "name their folder with databases="
    )


def _places(task: Task, roots: list[Path]) -> Iterator[Path]:
    for root in roots:
        if task.get("database"):
            yield root / Path(task["database"]).expanduser()
            continue
        name = task.text("db_id")
        for folder in filter(None, (_SKYRL_FOLDERS.get(str(task.get("data"))), *_FOLDERS)):
            yield root / folder / name / f"{name}.sqlite"
        yield root / f"{name}.sqlite"
