"""Stops the clock, so that two queries that read the time see the same moment."""

import datetime
import re
from contextlib import suppress

import sqlglot
from sqlglot import TokenType
from sqlglot.errors import SqlglotError

# One moment for a worker's whole life, so that cached results stay valid.
NOW = datetime.datetime.now(datetime.UTC)

_MOMENT = f"'{NOW:%Y-%m-%d %H:%M:%S}'"
_KEYWORDS = {
    "current_timestamp": _MOMENT,
    "current_date": f"'{NOW:%Y-%m-%d}'",
    "current_time": f"'{NOW:%H:%M:%S}'",
}
_FUNCTIONS = ("date", "time", "datetime", "julianday", "unixepoch", "strftime", "timediff")
_MAY_READ_CLOCK = re.compile(r"""(?i)['"]now['"]|current_(?:date|time)|\(\s*\)|strftime\s*\([^,()]*\)""")
_QUOTED = (TokenType.STRING, TokenType.IDENTIFIER)
# In PostgreSQL and DuckDB.
_TYPED = {
    "current_date": f"DATE '{NOW:%Y-%m-%d}'",
    "localtimestamp": f"TIMESTAMP {_MOMENT}",
    **dict.fromkeys(("current_timestamp", "now()"), f"TIMESTAMPTZ '{NOW:%Y-%m-%d %H:%M:%S}+00'"),
    "today()": f"DATE '{NOW:%Y-%m-%d}'",
}
_TYPED_OR_QUOTED = re.compile(
    rf"""'(?:[^']|'')*+'|"[^"]*+"|--.*|(?<![\w.])(?P<clock>{"|".join(map(re.escape, _TYPED))})(?![\w(])""",
    re.IGNORECASE,
)


def with_clock_stopped(sql: str, engine: str = "sqlite") -> str:
    """Return `sql` with a literal for each 'now', CURRENT_DATE and the like, and in each `date()`."""
    if engine != "sqlite":
        return _TYPED_OR_QUOTED.sub(
            lambda found: f"({_TYPED[found[0].lower()]})" if found["clock"] else found[0], sql
        )
    tokens = []
    with suppress(SqlglotError):
        tokens = sqlglot.tokenize(sql, read="sqlite") if _MAY_READ_CLOCK.search(sql) else []
    pieces: list[str] = []
    calls: list[tuple[str, int]] = []  # each open bracket's function, and its place among the tokens
    copied = 0
    for place, token in enumerate(tokens):
        text, kind, before = token.text.lower(), token.token_type, tokens[place - 1]
        literal = None
        if kind is TokenType.L_PAREN:
            calls.append((before.text.lower(), place))
        elif kind is TokenType.R_PAREN and calls:
            function, opened = calls.pop()
            if function in _FUNCTIONS and place - opened == 1 + (function == "strftime"):
                literal = f"{', ' * (function == 'strftime')}{_MOMENT})"
        elif kind in _QUOTED:
            is_time = text == "now" and any(function in _FUNCTIONS for function, _ in calls[-4:])
            literal = _MOMENT if is_time else None
        elif before.token_type not in (TokenType.DOT, TokenType.ALIAS):
            literal = _KEYWORDS.get(text)
        if literal:
            pieces += sql[copied : token.start], literal
            copied = token.end + 1
    return "".join([*pieces, sql[copied:]])
