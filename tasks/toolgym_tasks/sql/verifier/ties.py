"""Rewrites a query to break its ties both ways, which shows whether its result depends on them."""

from collections.abc import Iterator

from sqlglot import exp

from toolgym_tasks.sql.database import SQLITE
from toolgym_tasks.sql.syntax import written

_DIRECTIONS = ("ASC", "DESC")
_NO_ROWS = "SELECT 1 WHERE 1 = 0"


def in_both_orders(query: exp.Query, width: int, rows: int | None, dialect: str) -> list[str]:
    """Return two queries for the first `rows` rows, with ties broken in ascending and descending order."""
    trees = [_with_ties_broken(query.copy(), width, direction, dialect) for direction in _DIRECTIONS]
    for tree in trees:
        tree.set("offset", None)
        if rows is not None:
            tree.limit(rows, copy=False)
    return [written(tree, dialect) for tree in trees]


def inner_choices(tree: exp.Query, dialect: str) -> list[list[str]]:
    """Return pairs of queries. If a pair's rows differ, a tie in a subquery, window or MAX matters."""
    pairs = [[_with_choices_forced(tree.copy(), direction, dialect) for direction in _DIRECTIONS]]
    for query in _choosing_subqueries(tree):  # a correlated one cannot run alone, so it has no effect
        taken = query if query.args.get("limit") else query.limit(1)
        pairs.append(
            [_with_ties_broken(taken.copy(), len(query.selects), way, dialect) for way in _DIRECTIONS]
        )
    texts = [[written(query, dialect) for query in pair] for pair in pairs]
    if dialect == SQLITE:
        texts += [[probe, _NO_ROWS] for query in tree.find_all(exp.Select) for probe in _tied_extremes(query)]
    return [pair for pair in texts if pair[0] != pair[1]]


def _with_ties_broken(query: exp.Query, width: int, direction: str, dialect: str) -> exp.Query:
    keys = (f"{place}{' COLLATE BINARY' * (dialect == SQLITE)} {direction}" for place in range(1, width + 1))
    return query.order_by(*keys, append=True, dialect=dialect, copy=False)


def _choosing_subqueries(tree: exp.Query) -> list[exp.Query]:
    """The subqueries that keep only some rows: those with a LIMIT, and scalar subqueries."""
    return [
        query
        for query in tree.find_all(exp.Select, exp.SetOperation)
        if query is not tree and (query.args.get("limit") or _is_one_value(query))
    ]


def _is_one_value(query: exp.Query) -> bool:
    outside = query.parent.parent if isinstance(query.parent, exp.Subquery) else None
    if isinstance(outside, exp.In):
        return outside.this is query.parent
    return outside is not None and not isinstance(outside, exp.From | exp.Join)


def _with_choices_forced(tree: exp.Query, direction: str, dialect: str) -> exp.Query:
    for query in _choosing_subqueries(tree):
        _with_ties_broken(query, len(query.selects), direction, dialect)
    for window in list(tree.find_all(exp.Window)):
        if isinstance(window.this, exp.RowNumber) and window.args.get("order") and window.parent_select:
            for column in (item.unalias() for item in window.parent_select.selects):
                if isinstance(column, exp.Column) and not column.is_star:
                    key = exp.Ordered(this=column.copy(), desc=direction == "DESC")
                    window.args["order"].append("expressions", key)
    return tree


def _tied_extremes(query: exp.Select) -> Iterator[str]:
    """In `SELECT name, MAX(age)`, SQLite takes the name from any row with that age. Look for equal ages."""
    selected = [item.unalias() for item in query.selects]
    group = query.args["group"].expressions if query.args.get("group") else []
    grouped = {key.name.lower() for key in group}
    if not any(isinstance(item, exp.Column) and item.name.lower() not in grouped for item in selected):
        return
    for extreme in selected:
        if isinstance(extreme, exp.Min | exp.Max) and not extreme.expressions:
            probe = query.select("1", append=False).group_by(extreme.this.copy(), copy=False)
            probe.set("order", None)
            yield written(probe.having("COUNT(*) > 1", append=False, copy=False).limit(1, copy=False))
