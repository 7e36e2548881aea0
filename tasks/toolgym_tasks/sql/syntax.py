"""Parses queries with sqlglot. A query that sqlglot cannot parse still runs."""

from collections.abc import Collection
from contextlib import suppress
from itertools import pairwise

import sqlglot
from sqlglot import TokenType, exp
from sqlglot.errors import SqlglotError

from toolgym_tasks.sql.database import SQLITE, QueryError

MAX_QUERY_CHARACTERS = 100_000
DIALECTS = [dialect.value for dialect in sqlglot.Dialects if dialect.value]
_BEFORE_A_TABLE = (TokenType.FROM, TokenType.JOIN)
_BEFORE_AN_ALIAS = (*_BEFORE_A_TABLE, TokenType.ALIAS, TokenType.VAR, TokenType.IDENTIFIER, TokenType.R_PAREN)

Path = tuple[str, ...]  # a qualified name in lower case, such as ("public", "orders")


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


def without_schemas(sql: str, dialect: str, paths: Collection[Path]) -> str:
    """Write `public.orders` as `orders`, so that a temporary table of that name takes its place."""
    characters = list(sql)
    for found in tables_at(sql, dialect, paths):
        start, end = found[0].start, found[-1].start
        characters[start:end] = " " * (end - start)
    return "".join(characters)


def tables_at(sql: str, dialect: str, paths: Collection[Path]) -> list[list[sqlglot.Token]]:
    """Each place where the query writes one of these paths, as the tokens of its names."""
    text = sql.lower()
    if not any(name in text for name in {path[0] for path in paths}):
        return []
    dotted: list[list[sqlglot.Token]] = []
    follows_a_dot = False
    for token in tokens(sql, dialect):
        if token.token_type is not TokenType.DOT:
            dotted.append([*dotted.pop()[:3], token] if follows_a_dot and dotted else [token])
        follows_a_dot = token.token_type is TokenType.DOT
    placed = [(before[-1].token_type, own) for before, own in pairwise(dotted)]
    aliases = {own[0].text.lower() for before, own in placed if not own[1:] and before in _BEFORE_AN_ALIAS}
    found = []
    for before, own in placed:
        names = tuple(token.text.lower() for token in own[:3])
        if before in _BEFORE_A_TABLE or names[2:] or names[0] not in aliases:  # or it is an alias's column
            found += [own[:count] for count in (3, 2) if names[:count] in paths][:1]
    return found
