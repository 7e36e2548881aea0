"""The task's own query, and which results it allows.

SQL leaves some things open: the order of tied rows, which of them a LIMIT keeps, and the row that a bare
column or a subquery takes its value from. To see what is open, the query runs with each choice forced.
"""

import enum
import functools
from collections import Counter
from collections.abc import Iterator

from sqlglot import exp

from toolgym_tasks.sql.database import QueryError, Reader, Record, Result
from toolgym_tasks.sql.results import same_rows, without_noise
from toolgym_tasks.sql.syntax import SQLITE, parse, tokens, written

MAX_TIED_ROWS = 10_000  # how far past a LIMIT a tie is followed


class Match(enum.Enum):
    YES = enum.auto()
    NO = enum.auto()
    OPEN = enum.auto()  # the reference has no one result on this database


class Reference:
    def __init__(self, sql: str) -> None:
        self.sql = sql
        self.tree = parse(sql)
        query = self.tree if isinstance(self.tree, exp.Query) else None
        self.ordered = bool(query.args.get("order")) if query else _ends_in_order(sql)
        self._limit = _count(query, "limit")
        self._offset = _count(query, "offset") or 0
        self._forced = functools.cache(self._force)

    def match(self, reader: Reader, expected: Result, given: Result) -> Match:
        if not given.is_whole or len(given.columns) != len(expected.columns):
            return Match.NO
        if same_rows(expected.rows, given.rows, self.ordered):
            return Match.YES
        try:
            probes = [reader.run(sql).rows for sql in self._forced(len(expected.columns))]
        except QueryError:
            return Match.NO
        if not probes:
            return Match.NO
        own, rows, low, high, *others = without_noise([expected.rows, given.rows, *probes])
        if not self._fits(own, low, high):  # rewriting changed the meaning, so the probes say nothing
            return Match.NO
        if self._fits(rows, low, high):
            return Match.YES
        if all(other == low for other in others):
            return Match.NO
        settled = [
            place
            for place in range(len(expected.columns))
            if all(Counter(_only(other, [place])) == Counter(_only(low, [place])) for other in others)
        ]
        if settled and all(
            same_rows(_only(each, settled), _only(low, settled), self.ordered) for each in others
        ):
            return (
                Match.OPEN if self._fits(*(_only(each, settled) for each in (rows, low, high))) else Match.NO
            )
        return Match.OPEN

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
                is_whole_tie = self.ordered and stop >= end and len(taken) == stop - start
                if not (len(taken) == kept or is_whole_tie) or Counter(taken) - members:
                    return False
            start = stop
        return end > self._offset or not rows

    def _force(self, width: int) -> list[str]:
        """The whole result with ties broken up, then down; then with its inner choices made each way."""
        if not isinstance(self.tree, exp.Query) or (self.tree.args.get("limit") and self._limit is None):
            return []
        queries = []
        for inner, outer in ((None, "ASC"), (None, "DESC"), ("ASC", "ASC"), ("DESC", "ASC")):
            tree = self.tree.copy()
            if inner:
                _force_inner_choices(tree, inner)
            _break_ties(tree, width, outer)
            tree.set("offset", None)
            if self._limit is not None:
                tree.limit(self._offset + self._limit + MAX_TIED_ROWS, copy=False)
            queries.append(written(tree))
        return list(dict.fromkeys(queries))


def _tied_groups(low: list[Record], high: list[Record]) -> Iterator[tuple[int, Counter[Record]]]:
    """Yield each group's end and rows. One ends where both orders have listed the same rows so far."""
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


def _break_ties(query: exp.Query, width: int, direction: str) -> None:
    keys = (f"{place} COLLATE BINARY {direction}" for place in range(1, width + 1))
    query.order_by(*keys, append=True, dialect=SQLITE, copy=False)


def _force_inner_choices(tree: exp.Query, direction: str) -> None:
    for query in list(tree.find_all(exp.Query)):
        if isinstance(query, exp.Select):
            _force_bare_columns(query, exp.Min if direction == "ASC" else exp.Max)
            for window in query.find_all(exp.Window):
                if (
                    isinstance(window.this, exp.RowNumber)
                    and window.parent_select is query
                    and window.args.get("order")
                ):
                    for column in (each.unalias() for each in query.selects):
                        if isinstance(column, exp.Column) and not column.is_star:
                            key = exp.Ordered(this=column.copy(), desc=direction == "DESC")
                            window.args["order"].append("expressions", key)
        is_one_value = isinstance(query.parent, exp.Subquery) and not isinstance(
            query.parent.parent, exp.From | exp.Join | exp.In
        )
        if (
            query is not tree
            and not isinstance(query, exp.Subquery)
            and (is_one_value or query.args.get("limit"))
        ):
            _break_ties(query, len(query.selects), direction)


def _force_bare_columns(query: exp.Select, pick: type[exp.Expr]) -> None:
    """Beside MIN or MAX, SQLite defines a bare column as that row's."""
    aggregates = [
        each
        for each in query.find_all(exp.AggFunc)
        if each.parent_select is query and not each.find_ancestor(exp.Window)
    ]
    if (query.args.get("group") or aggregates) and not any(
        isinstance(each, exp.Min | exp.Max) for each in aggregates
    ):
        grouped = (
            {each.name.lower() for each in query.args["group"].find_all(exp.Column)}
            if query.args.get("group")
            else ()
        )
        for column in query.selects:
            if isinstance(column, exp.Column) and not column.is_star and column.name.lower() not in grouped:
                column.replace(exp.alias_(pick(this=column.copy()), column.this.copy()))


def _only(rows: list[Record], places: list[int]) -> list[Record]:
    return [tuple(row[place] for place in places) for row in rows]


def _count(query: exp.Query | None, clause: str) -> int | None:
    number = query.args[clause].expression if query and query.args.get(clause) else None
    return int(number.name) if isinstance(number, exp.Literal) and number.is_int else None


def _ends_in_order(sql: str) -> bool:
    """For a query that sqlglot can only split into words."""
    depth, ordered = 0, False
    for token in tokens(sql):
        depth += {"L_PAREN": 1, "R_PAREN": -1}.get(token.token_type.name, 0)
        ordered |= not depth and token.token_type.name == "ORDER_BY"
    return ordered
