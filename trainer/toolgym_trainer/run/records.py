"""A run's logs: JSON Lines, in which every record has a number, usually its step."""

import json
import operator
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from toolgym.errors import InputError, describe
from toolgym_trainer.system import files


def write_records(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    files.write_text(path, "".join(json.dumps(record) + "\n" for record in records))


def read_records(path: Path, number_key: str = "step") -> list[dict[str, Any]]:
    """A number that is not finite is read as None."""
    records, faults = salvage_records(path, number_key, lambda _: None)
    if faults:
        raise InputError(faults[0])
    return records


def salvage_records(
    path: Path, number_key: str = "step", parse_constant: Callable[[str], object] | None = None
) -> tuple[list[dict[str, Any]], list[str]]:
    """Return the sound records, and each damaged line's fault. An unended last line may be half-written."""
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    records, faults = [], []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                record = dict(json.loads(line, parse_constant=parse_constant))
                operator.index(record.get(number_key, ""))
                records.append(record)
        except (ValueError, TypeError, RecursionError) as error:
            if line.endswith(b"\n"):
                faults.append(f"{path}, line {number} is not a step's record: {describe(error)}")
    return records, faults
