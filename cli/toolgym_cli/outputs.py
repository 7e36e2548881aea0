"""The file that --out names."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from toolgym.errors import InputError, describe


@contextmanager
def new_episodes_file(path: Path | None) -> Iterator[TextIO | None]:
    if path is None:
        yield None
        return
    if path.suffix != ".jsonl":
        raise InputError(f"--out must name a .jsonl file, not {path}")
    if path.exists():
        raise InputError(f"{path} exists already; name another file")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("x", encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {describe(error)}") from error
    try:
        with file:
            yield file
    finally:
        if not path.stat().st_size:  # so that the corrected command can use the same name
            path.unlink()
