"""Comparing rows, with rounding noise forgiven."""

import math
from collections import Counter
from collections.abc import Sequence

from toolgym_tasks.sql.database import Record

_RELATIVE_NOISE, _ABSOLUTE_NOISE = 1e-9, 1e-11


def same_rows(first: list[Record], second: list[Record], ordered: bool) -> bool:
    if first == second or len(first) != len(second):
        return first == second
    if not ordered and Counter(first) == Counter(second):
        return True
    first, second = without_noise([first, second])
    return first == second if ordered else Counter(first) == Counter(second)


def without_noise(results: Sequence[list[Record]]) -> list[list[Record]]:
    """Make numbers equal that differ only by rounding. Two integers are never merged."""
    values = [value for rows in results for row in rows for value in row]
    floats = {value for value in values if isinstance(value, float)}
    if not floats:
        return list(results)
    standing_for: dict[object, float] = {}
    anchor = math.nan
    for number in sorted({value for value in values if isinstance(value, int | float)}):
        may_be_noise = number % 1 or anchor % 1 or (number in floats and abs(number) > 2**53)
        if not (
            may_be_noise and math.isclose(number, anchor, rel_tol=_RELATIVE_NOISE, abs_tol=_ABSOLUTE_NOISE)
        ):
            anchor = number
        standing_for[number] = anchor
    return [[tuple(standing_for.get(value, value) for value in row) for row in rows] for rows in results]
