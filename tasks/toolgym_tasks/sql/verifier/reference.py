"""The reference query, and which results match it once ties and rounding noise are allowed for."""

import enum
import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

from sqlglot import exp

from toolgym_tasks.sql.database import SQLITE, QueryError, Reader, Record, Result
from toolgym_tasks.sql.engines.base import Engine
from toolgym_tasks.sql.syntax import parse, tokens
from toolgym_tasks.sql.verifier.ties import in_both_orders, inner_choices

MAX_TIED_ROWS = 10_000  # how far past a LIMIT a tie is followed
_NEAR_ZERO = 0.01  # below it, noise is taken as absolute


class Match(enum.Enum):
    YES = enum.auto()
    NO = enum.auto()
    AMBIGUOUS = enum.auto()  # the reference's result on this database depends on how ties are broken


class Reference:
    def __init__(self, sql: str, dialect: str = SQLITE) -> None:
        self.sql, self.dialect = sql, dialect
        self.tree = parse(sql, dialect)
        query = self.tree if isinstance(self.tree, exp.Query) else None
        self.ordered = bool(query.args.get("order")) if query else _ends_in_order(sql)
        self._limit = _count(query, "limit")
        self._offset = _count(query, "offset") or 0
        self._in_both_orders = functools.cache(self._rewrite)

    def match(self, reader: Reader | Engine, expected: Result, given: Result) -> Match:
        if not given.is_whole or len(given.columns) != len(expected.columns):
            return Match.NO
        if same_rows(expected.rows, given.rows, self.ordered, expected.noise):
            return Match.YES
        if self._differs_only_in_ties(reader, expected, given):
            return Match.YES
        return Match.AMBIGUOUS if any(_differ(reader, *pair) for pair in self._inner_choices) else Match.NO

    def _differs_only_in_ties(self, reader: Reader | Engine, expected: Result, given: Result) -> bool:
        with suppress(QueryError):
            if probes := [reader.run(sql).rows for sql in self._in_both_orders(len(expected.columns))]:
                own, rows, low, high = without_noise([expected.rows, given.rows, *probes], expected.noise)
                # If the reference's own rows do not fit, the rewrite changed its meaning and proves nothing.
                return self._fits(own, low, high) and self._fits(rows, low, high)
        return False

    def _fits(self, rows: list[Record], low: list[Record], high: list[Record]) -> bool:
        """Tied rows may come in any order. A LIMIT that falls among them may keep any, or all."""
        groups = list(_tied_groups(low, high)) if self.ordered else [(len(low), Counter(low) | Counter(high))]
        end = len(low) if self._limit is None else min(self._offset + self._limit, len(low))
        start = 0
        for stop, members in groups:
            if (kept := min(stop, end) - max(start, self._offset)) > 0:
                taken = rows[max(start - self._offset, 0) :]
                if stop < end:
                    taken = taken[:kept]
                # Identical rows do not show where one tie ends and the next begins.
                fewest = kept if len(members) == 1 else stop - start
                is_whole_tie = self.ordered and stop >= end and fewest <= len(taken) <= stop - start
                if not (len(taken) == kept or is_whole_tie) or Counter(taken) - members:
                    return False
            start = stop
        return end > self._offset or not rows

    def _rewrite(self, width: int) -> list[str]:
        if not isinstance(self.tree, exp.Query) or not (self.ordered or self._limit):
            return []
        rows = None if self._limit is None else self._offset + self._limit + MAX_TIED_ROWS
        return in_both_orders(self.tree, width, rows, self.dialect)

    @functools.cached_property
    def _inner_choices(self) -> list[list[str]]:
        return inner_choices(self.tree, self.dialect) if isinstance(self.tree, exp.Query) else []


def _differ(reader: Reader | Engine, first: str, second: str) -> bool:
    with suppress(QueryError):
        one, other = reader.run(first), reader.run(second)
        return not same_rows(one.rows, other.rows, False, one.noise)
    return False


def _tied_groups(low: list[Record], high: list[Record]) -> Iterator[tuple[int, Counter[Record]]]:
    """Yield the end index and rows of each tie. A tie ends where both orders have listed the same rows."""
    unmatched: Counter[Record] = Counter()
    start = 0
    for stop, pair in enumerate(zip(low, high, strict=False), 1):
        for row, step in zip(pair, (1, -1), strict=True):
            unmatched[row] += step
            if not unmatched[row]:
                del unmatched[row]
        is_all_alike = pair[0] == pair[1] and low[stop : stop + 1] == high[stop : stop + 1] == [pair[0]]
        if stop == len(low) or not (unmatched or is_all_alike):
            yield stop, Counter(low[start:stop]) | Counter(high[start:stop])
            start = stop


def _count(query: exp.Query | None, clause: str) -> int | None:
    number = query.args[clause].expression if query and query.args.get(clause) else None
    return int(number.name) if isinstance(number, exp.Literal) and number.is_int else None


def _ends_in_order(sql: str) -> bool:
    """Whether there is an outermost ORDER BY, for a query that sqlglot can tokenize but not parse."""
    depth, ordered = 0, False
    for token in tokens(sql):
        depth += {"L_PAREN": 1, "R_PAREN": -1}.get(token.token_type.name, 0)
        ordered |= not depth and token.token_type.name == "ORDER_BY"
    return ordered


def same_rows(first: list[Record], second: list[Record], ordered: bool, noise: float) -> bool:
    if first == second or len(first) != len(second):
        return first == second
    if not ordered and Counter(first) == Counter(second):
        return True
    first, second = without_noise([first, second], noise)
    return first == second if ordered else Counter(first) == Counter(second)


def without_noise(results: Sequence[list[Record]], noise: float) -> list[list[Record]]:
    """Make numbers equal that differ only by rounding. Two integers are never merged."""
    values = [value for rows in results for row in rows for value in row]
    floats = {value for value in values if isinstance(value, float)}
    if not floats:
        return list(results)
    standing_for: dict[object, float] = {}
    anchor = math.nan
    for number in sorted({value for value in values if isinstance(value, int | float)}):
        may_be_noise = number % 1 or anchor % 1 or (number in floats and abs(number) > 2**53)
        if not (may_be_noise and math.isclose(number, anchor, rel_tol=noise, abs_tol=noise * _NEAR_ZERO)):
            anchor = number
        standing_for[number] = anchor
    return [[tuple(standing_for.get(value, value) for value in row) for row in rows] for rows in results]
