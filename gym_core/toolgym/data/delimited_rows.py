"""Rows from CSV or TSV, as spreadsheets save them and people type them. Every cell stays text."""

import csv
import functools
from array import array
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import islice
from typing import TextIO

from toolgym.data.sources import OnDemand
from toolgym.data.task import Task
from toolgym.errors import InputError

MAX_CELL_CHARACTERS = 2**30
MAX_TITLE_LINES = 20
_SEPARATORS = ",;\t|"
_USUAL_NAMES = {"question", "problem", "prompt", "answer", "text", "contents"}


def read_delimited(file: TextIO, name: str, expected_names: Collection[str]) -> Iterable[Task]:
    """`expected_names`, in lower case, help to tell the header from a title above it."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    known = {*_USUAL_NAMES, *expected_names}
    titles, separator = _find_header(list(islice(file, MAX_TITLE_LINES + 1)), known, name)
    file.seek(0)
    reader = csv.reader(islice(file, titles, None), delimiter=separator, skipinitialspace=True, strict=True)
    records: list[tuple[str, ...]] = []
    numbers = array("Q")
    number = titles
    try:
        names = _column_names(next(reader), f"{name}, row {titles + 1}")
        for number, cells in enumerate(reader, titles + 2):
            if len(cells) > len(names) and "".join(cells[len(names) :]).strip():
                raise InputError(
                    f"{name}, row {number} has {len(cells)} cells, and the header {len(names)}; "
                    f"put quotes around a cell that holds {separator!r}"
                )
            if any(map(str.strip, cells)):
                records.append(tuple(cells))
                numbers.append(number)
    except csv.Error as error:
        raise InputError(
            f"{name}, row {max(number, titles + 1) + 1}: a quote does not end with its cell ({error}); "
            'write a quote inside a quoted cell as ""'
        ) from None
    return OnDemand(functools.partial(_row, name, names), records, numbers)


def _find_header(lines: list[str], known: set[str], name: str) -> tuple[int, str]:
    """The first line with a column name that tasks use, or else with several cells, or else with any."""
    separators = sorted(_SEPARATORS, key=lambda each: each != "\t" or ".tsv" not in name.lower())
    options = []
    for place, line in enumerate(lines):
        for separator in separators:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            names = [cell.strip().lower() for cell in cells if cell.strip(_SEPARATORS + " \n")]
            if names:
                rank = known.isdisjoint(names), len(names) == 1 and names[0] not in known, place, -len(names)
                options.append((rank, place, separator))
    if not options:
        raise InputError(f"{name} has no header in its first {MAX_TITLE_LINES + 1} lines")
    return min(options, key=lambda option: option[0])[1:]


def _column_names(header: list[str], origin: str) -> tuple[str, ...]:
    names = [cell.strip().lower() for cell in header]
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise InputError(f"{origin}: {count} columns are named {name!r}")
    # A column with no name at the start is an index. One further on is more likely a cell that was split.
    while not names[-1]:
        names.pop()
    return tuple(names)


def _row(name: str, names: tuple[str, ...], cells: tuple[str, ...], number: int) -> Task:
    fields = dict.fromkeys(names, "") | {
        key: cell if "\n" in cell else cell.strip() for key, cell in zip(names, cells, strict=False)
    }
    fields.pop("", None)
    return Task(fields, f"{name}, row {number}")
