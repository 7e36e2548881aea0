"""Parses queries with sqlglot. A query that sqlglot cannot parse still runs."""

from collections.abc import Collection
from contextlib import suppress
from itertools import pairwise

import sqlglot
from sqlglot import exp
from sqlglot.errors import SqlglotError

from toolgym_tasks.sql.database import SQLITE, QueryError

MAX_QUERY_CHARACTERS = 100_000
DIALECTS = [dialect.value for dialect in sqlglot.Dialects if dialect.value]


def parse(sql: str, dialect: str = SQLITE) -> exp.Expr | None:
    with suppress(Exception):  # sqlglot raises all kinds of error on nonsense
        statements = [tree for tree in sqlglot.parse(sql, read=dialect) if tree is not None]
        return statements[0]
    return None


def require_query(sql: str) -> None:
    """SQLite's authorizer refuses a write. This also keeps a pragma or EXPLAIN from being an answer."""
    tree = None if sql[:6].upper() == "SELECT" else parse(sql)
    if isinstance(tree, exp.DML | exp.DDL | exp.Drop | exp.Alter | exp.Pragma | exp.Command):
        kind = tree.name if isinstance(tree, exp.Command) else tree.key
        raise QueryError(f"only a query counts, not {kind.upper()[:20]}")


def tokens(sql: str, dialect: str = SQLITE) -> list[sqlglot.Token]:
    with suppress(SqlglotError):
        return sqlglot.tokenize(sql, read=dialect)
    return []


def written(tree: exp.Expr, dialect: str = SQLITE) -> str:
    return tree.sql(dialect=dialect, copy=dialect != SQLITE, comments=False)


def without_schemas(sql: str, dialect: str, schemas: Collection[str]) -> str:
    """Write `public.orders` as `orders`, so that a temporary table of that name takes its place."""
    if not any(name in sql.lower() for name in schemas):
        return sql
    listed, characters = tokens(sql, dialect), list(sql)
    followed = [
        (name, after) for name, after in pairwise([*listed, *listed[-1:]]) if name.text.lower() in schemas
    ]
    aliases = {
        name.text.lower()
        for name, after in followed
        if after.token_type is not sqlglot.TokenType.DOT and name.token_type is not sqlglot.TokenType.STRING
    }
    for name, after in followed:
        if after.token_type is sqlglot.TokenType.DOT and name.text.lower() not in aliases:
            characters[name.start : after.end + 1] = " " * (after.end + 1 - name.start)
    return "".join(characters)
