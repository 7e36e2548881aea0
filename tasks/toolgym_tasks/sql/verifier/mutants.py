"""Mutants: copies of a query with one small mistake. A good test suite tells each from the query."""

import re
from collections.abc import Iterator

from sqlglot import exp

from toolgym_tasks.sql.database import POSTGRES, SQLITE
from toolgym_tasks.sql.syntax import written

MAX_MUTANTS = 60

_CONFUSED: dict[type[exp.Expr], tuple[type[exp.Expr], ...]] = {
    exp.GT: (exp.GTE, exp.NEQ),
    exp.GTE: (exp.GT, exp.EQ),
    exp.LT: (exp.LTE, exp.NEQ),
    exp.LTE: (exp.LT, exp.EQ),
    exp.EQ: (exp.GTE, exp.LTE),
    exp.NEQ: (exp.GT, exp.LT),
    exp.Like: (exp.EQ,),
    exp.And: (exp.Or,),
    exp.Or: (exp.And,),
    exp.Max: (exp.Min, exp.Avg),
    exp.Min: (exp.Max, exp.Avg),
    exp.Sum: (exp.Max,),
    exp.Avg: (exp.Max, exp.Min),
    exp.Intersect: (exp.Union,),
    exp.Except: (exp.Union,),
}


def mutants(tree: exp.Expr, dialect: str) -> list[str]:
    found: dict[str, None] = {}
    for place, node in enumerate(tree.walk()):
        for changed in _changes(node, dialect):
            copy = tree.copy()
            list(copy.walk())[place].replace(changed)
            found[written(copy if place else changed, dialect)] = None
            if len(found) == MAX_MUTANTS:
                return list(found)
    return list(found)


def _changes(node: exp.Expr, dialect: str) -> Iterator[exp.Expr]:
    for kind in _CONFUSED.get(type(node), ()):
        yield kind(**node.copy().args)
    if isinstance(node, exp.Like | exp.ILike) and dialect != SQLITE:
        yield (exp.Like if isinstance(node, exp.ILike) else exp.ILike)(**node.copy().args)
    if isinstance(node, exp.Predicate):
        yield from (exp.true(), exp.false())
    if isinstance(node, exp.Between):
        for kind, bound in ((exp.NEQ, "low"), (exp.NEQ, "high")):
            yield exp.and_(node.copy(), kind(this=node.this.copy(), expression=node.args[bound].copy()))
    if isinstance(node, exp.Select):
        yield _with(node, distinct=None if node.args.get("distinct") else exp.Distinct())
    if isinstance(node, exp.Group) and (select := node.parent_select):
        shown = [item.unalias().copy() for item in select.selects if not item.find(exp.AggFunc, exp.Star)]
        yield from [_with(node, expressions=shown)] if shown else []
        for row in _row_ids(select, dialect):
            yield _with(node, expressions=[*node.copy().expressions, row])
    if isinstance(node, exp.Count) and node.parent_select:
        yield from (
            exp.Count(this=exp.Distinct(expressions=[row])) for row in _row_ids(node.parent_select, dialect)
        )
    if isinstance(node, exp.Union):
        yield _with(node, distinct=not node.args.get("distinct"))
    if isinstance(node, exp.Join):
        yield _with(node, side=None if node.side else "LEFT", kind=None)
    if isinstance(node, exp.Ordered):
        yield _with(node, desc=not node.args.get("desc"), nulls_first=bool(node.args.get("desc")))
    if isinstance(node, exp.Count) and not isinstance(node.this, exp.Star | None):
        yield exp.Count(this=exp.Star())
        is_distinct = isinstance(node.this, exp.Distinct)
        yield exp.Count(
            this=node.this.expressions[0].copy()
            if is_distinct
            else exp.Distinct(expressions=[node.this.copy()])
        )
    if isinstance(node, exp.Literal) and node.is_int and isinstance(node.parent, exp.Limit | exp.Offset):
        yield from (exp.Literal.number(int(node.name) + step) for step in (-1, 1))
    if isinstance(node, exp.Literal) and _bounds_several_columns(node):
        yield from _nudged(node)


def _bounds_several_columns(literal: exp.Literal) -> bool:
    comparison = literal.find_ancestor(exp.Predicate, exp.Select)
    if not isinstance(comparison, exp.Predicate) or comparison.find(exp.Select):
        return False
    return len({*comparison.find_all(exp.Column)}) > 1


def _nudged(literal: exp.Literal) -> Iterator[exp.Expr]:
    """Yield a number, or a modifier such as '+60 days', a little lower and a little higher."""
    if shift := re.fullmatch(r"([-+]?\d{1,9})( \w+)", literal.name):
        yield from (exp.Literal.string(f"{int(shift[1]) + step}{shift[2]}") for step in (-1, 1))
    elif literal.is_number:
        step = "1" if literal.is_int else "0.005"
        yield from (
            exp.paren(kind(this=literal.copy(), expression=exp.Literal.number(step)))
            for kind in (exp.Sub, exp.Add)
        )


def _row_ids(select: exp.Select, dialect: str) -> list[exp.Column]:
    """The `rowid` of each joined table, for mutants that count or group the wrong table's rows."""
    tables = [table for table in select.find_all(exp.Table) if table.parent_select is select]
    name = "ctid" if dialect == POSTGRES else "rowid"
    return [exp.column(name, table.alias_or_name) for table in tables] if len(tables) > 1 else []


def _with(node: exp.Expr, **arguments: object) -> exp.Expr:
    node = node.copy()
    for name, value in arguments.items():
        node.set(name, value)
    return node
