"""Another dialect's SQL as SQLite's. sqlglot does most of it. What it is known to get wrong is here."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress

import sqlglot
from sqlglot import exp

from toolgym_tasks.sql.database import SQLITE, QueryError

_LIKE_IGNORES_CASE = ("mysql", "singlestore", "tsql", "fabric")
_CAST_TRUNCATES = ("tsql", "fabric", "hive", "spark", "spark2", "databricks", "clickhouse")
_DATE_PARTS = {
    "YEAR": "%Y",
    "MONTH": "%m",
    "DAY": "%d",
    "HOUR": "%H",
    "MINUTE": "%M",
    "DOW": "%w",
    "DOY": "%j",
}
_NOW = (exp.CurrentDate, exp.CurrentTimestamp)
_GLOB = {"%": "*", "_": "?", "*": "[*]", "?": "[?]", "[": "[[]"}

Types = Mapping[str, str]  # each column's declared type, by its name in lower case


def to_sqlite(sql: str, dialect: str, types: Types) -> str:
    """Raise `QueryError` for a query that SQLite would answer otherwise than the dialect's own engine."""
    trees = [_changed(tree, lambda node: _exact(node, dialect, types)) for tree in _parsed(sql, dialect)]
    try:
        return ";\n".join(tree.sql(SQLITE, unsupported_level=sqlglot.ErrorLevel.RAISE) for tree in trees)
    except Exception as error:  # noqa: BLE001  sqlglot raises all kinds of error on nonsense
        raise _refusal(_first_line(error)) from None


def script_to_sqlite(script: str, dialect: str) -> str:
    trees = _parsed(script, dialect)
    try:
        return ";\n".join(tree.sql(SQLITE) for tree in trees)
    except Exception as error:  # noqa: BLE001  as above
        raise QueryError(f"cannot be written for SQLite: {_first_line(error)}") from None


def roughly_in_sqlite(sql: str, dialect: str, types: Types) -> str:
    """Near enough to tell which values would test the query. It is never run in the query's place."""
    with suppress(Exception):  # sqlglot raises all kinds of error on nonsense
        return _changed(_parsed(sql, dialect)[0], lambda node: _rough(node, types)).sql(SQLITE)
    return sql


def _parsed(sql: str, dialect: str) -> list[exp.Expr]:
    try:
        return [tree for tree in sqlglot.parse(sql, read=dialect) if tree is not None]
    except Exception as error:  # noqa: BLE001  as above
        raise QueryError(f"cannot be read as {dialect}: {_first_line(error)}") from None


def _changed(tree: exp.Expr, change: Callable[[exp.Expr], exp.Expr | None]) -> exp.Expr:
    """Children come first, so that a node sees what they have become."""
    for node in reversed(list(tree.dfs())[1:]):
        if (other := change(node)) is not None:
            node.replace(other)
    return tree


def _exact(node: exp.Expr, dialect: str, types: Types) -> exp.Expr | None:
    if isinstance(node, exp.Like) and dialect not in _LIKE_IGNORES_CASE:
        return _as_glob(node)
    if isinstance(node, exp.Add | exp.Sub) and isinstance(node.right, exp.Interval):
        if (shifted := _shifted(node, ("DAY", "HOUR", "MINUTE", "SECOND"), types)) is None:
            raise _refusal("only a fixed number of days, hours, minutes or seconds can be added to a date")
        return shifted
    if isinstance(node, exp.Add | exp.Sub) and (_is_date(node.left, types) or _is_date(node.right, types)):
        raise _refusal("it adds to a date, or subtracts one")
    if isinstance(node, exp.Cast) and _would_round(node, dialect, types):
        raise _refusal("its cast rounds, and SQLite's does not; use ROUND")
    if isinstance(node, exp.Extract) and node.name.upper() not in _DATE_PARTS:
        raise _refusal(f"it extracts {node.name:.20}")
    return _date_part(node)


def _rough(node: exp.Expr, types: Types) -> exp.Expr | None:
    if isinstance(node, exp.ILike):
        return exp.Like(**node.args)
    if isinstance(node, exp.Cast) and isinstance(node.this, exp.Literal | exp.Column | exp.Array):
        return node.this
    if isinstance(node, exp.EQ) and isinstance(node.right, exp.Any) and (array := node.right.find(exp.Array)):
        return exp.In(this=node.left, expressions=array.expressions)
    if isinstance(node, exp.Add | exp.Sub) and isinstance(node.right, exp.Interval):
        return _shifted(node, ("DAY", "HOUR", "MINUTE", "SECOND", "MONTH", "YEAR"), types)
    if isinstance(node, exp.Add | exp.Sub) and _is_date(node.left, types):
        if node.right.is_int:
            return _call(
                "date", node.left, f"{'-' if isinstance(node, exp.Sub) else '+'}{node.right.name} days"
            )
        return exp.paren(
            exp.Sub(this=_call("julianday", node.left), expression=_call("julianday", node.right))
        )
    return _date_part(node)


def _as_glob(like: exp.Like) -> exp.Expr | None:
    """SQLite's LIKE ignores case. GLOB does not."""
    pattern = like.expression
    if not pattern.is_string or "\\" in pattern.name or isinstance(like.parent, exp.Escape):
        raise _refusal("SQLite's LIKE ignores case, so its pattern must be plain text with no escapes")
    if pattern.name.lower() == pattern.name.upper() or (
        isinstance(like.this, exp.Lower) and pattern.name.islower()
    ):
        return None
    text = "".join(_GLOB.get(character, character) for character in pattern.name)
    glob = exp.Glob(this=like.this, expression=exp.Literal.string(text))
    return exp.not_(glob) if like.args.get("negate") else glob


def _date_part(node: exp.Expr) -> exp.Expr | None:
    if isinstance(node, exp.Extract) and node.name.upper() in _DATE_PARTS:
        part, date = node.name.upper(), node.expression
    elif isinstance(node, exp.Year | exp.Month | exp.Day):
        part, date = node.key.upper(), node.this
    else:
        return None
    return exp.cast(_call("strftime", _DATE_PARTS[part], date), "INT")


def _shifted(node: exp.Add | exp.Sub, units: tuple[str, ...], types: Types) -> exp.Expr | None:
    """A shifted date is written as a date, where the engine would give a timestamp at midnight."""
    count, unit = node.right.name, node.right.text("unit").upper().removesuffix("S")
    if not re.fullmatch(r"\d{1,9}", count) or unit not in units:
        return None
    has_time = unit in ("HOUR", "MINUTE", "SECOND") or isinstance(node.left, exp.CurrentTimestamp)
    has_time |= "TIME" in types.get(node.left.name.lower(), "")
    sign = "-" if isinstance(node, exp.Sub) else "+"
    return _call("datetime" if has_time else "date", node.left, f"{sign}{count} {unit.lower()}s")


def _is_date(node: exp.Expr, types: Types) -> bool:
    node = node.unnest()
    if isinstance(node, exp.Min | exp.Max | exp.Window | exp.Lag | exp.Lead | exp.Coalesce):
        return _is_date(node.this, types)
    if isinstance(node, exp.Cast):
        return node.is_type(*exp.DataType.TEMPORAL_TYPES)
    if isinstance(node, exp.Anonymous):
        return node.name in ("date", "datetime")
    return isinstance(node, _NOW) or (isinstance(node, exp.Column) and _is_of(node, "DATE|TIME", types))


def _would_round(cast: exp.Cast, dialect: str, types: Types) -> bool:
    if cast.is_type("decimal"):
        return bool(cast.to.expressions) and not isinstance(cast.this, exp.Count)
    is_fraction = not isinstance(cast.this.unnest(), exp.Predicate | exp.Round | exp.Floor | exp.Ceil) and (
        cast.this.find(exp.Avg)
        or any(own.is_number and not own.is_int for own in cast.this.find_all(exp.Literal))
        or any(_is_of(own, "REAL|FLOA|DOUB|DEC|NUM", types) for own in cast.this.find_all(exp.Column))
    )
    return bool(is_fraction) and cast.is_type(*exp.DataType.INTEGER_TYPES) and dialect not in _CAST_TRUNCATES


def _is_of(column: exp.Column, kinds: str, types: Types) -> bool:
    return bool(re.search(kinds, types.get(column.name.lower(), "")))


def _call(name: str, *arguments: exp.Expr | str) -> exp.Expr:
    listed = [exp.Literal.string(own) if isinstance(own, str) else own for own in arguments]
    return exp.Anonymous(this=name, expressions=listed)


def _refusal(cause: str) -> QueryError:
    return QueryError(f"cannot be run on SQLite with the same meaning: {cause}")


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:200]
