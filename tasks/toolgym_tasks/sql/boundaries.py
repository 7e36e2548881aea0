"""Where a condition on an expression of one column, such as `pay * 12 > 9000`, turns from false to true."""

import datetime
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise

from toolgym_tasks.sql.hints import Literal
from toolgym_tasks.sql.values import Column, Kind

_NUMBERS = sorted({sign * 10.0**power for sign in (-1, 0, 1) for power in range(-2, 13, 2)})
_SECONDS = [0.0, 150 * 365 * 86400.0, 300 * 365 * 86400.0]
_EPOCH = datetime.datetime(1850, 1, 1)
_HALVINGS = 60


def boundaries(connection: sqlite3.Connection, condition: str, column: Column) -> set[Literal]:
    """SQLite evaluates `condition`, with `:value` for the column, and bisection finds where it changes."""
    spell = _SPELLINGS.get(column.kind, lambda point: round(point, 6))

    def holds(point: float) -> object:
        return connection.execute(f"SELECT {condition}", {"value": spell(point)}).fetchone()[0]

    found: set[Literal] = set()
    with suppress(sqlite3.Error):
        for low, high in pairwise(_SECONDS if column.kind is Kind.DATE else _NUMBERS):
            if (at_low := holds(low)) != holds(high):
                for _ in range(_HALVINGS):
                    middle = (low + high) / 2
                    low, high = (middle, high) if holds(middle) == at_low else (low, middle)
                found.add(spell(high))
    return found


def _moment(seconds: float) -> str:
    return str(_EPOCH + datetime.timedelta(seconds=int(seconds)))


_SPELLINGS: dict[Kind, Callable[[float], Literal]] = {Kind.DATE: _moment, Kind.INTEGER: round}
