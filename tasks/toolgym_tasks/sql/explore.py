"""Formats a database's schema and a query's rows for the model. This runs in a worker."""

from typing import Any

from toolgym import InputError
from toolgym_tasks.sql.database import SQLITE, Database, QueryError
from toolgym_tasks.sql.engines.opening import engine_of, reader_of, statement
from toolgym_tasks.sql.translation import script_to_sqlite
from toolgym_tasks.sql.variants.catalog import catalog_of

MAX_CELL_CHARACTERS = 500
MAX_SHOWN_CHARACTERS = 8000
_SHOWN_BYTES = 16
_ESCAPES = str.maketrans({"\n": r"\n", "\r": r"\r", "|": r"\|"})


def schema_of(database: Database) -> str:
    is_sqlite = database.engine == SQLITE
    definitions = (
        catalog_of(database).definitions.values() if is_sqlite else engine_of(database).definitions()
    )
    if not definitions:
        raise InputError(f"{database.name} has no tables")
    return "\n".join(f"{sql.strip()};".replace("\r\n", "\n") for sql in definitions)


def script_in_sqlite(script: str, dialect: str) -> str:
    try:
        return script_to_sqlite(script, dialect)
    except QueryError as error:
        raise InputError(f"the schema {error}") from None


def show_rows(
    database: Database, query: str, dialect: str, max_rows: int, timeout: float
) -> tuple[str, bool]:
    """Return the first rows as a table, or else the error; and whether it is an error."""
    reader = reader_of(database)
    try:
        with reader.budget(timeout).charged():
            result = reader.run(statement(database, query, dialect, stop_clock=False), max_rows)
    except QueryError as error:
        return str(error), True
    lines, room = [], MAX_SHOWN_CHARACTERS
    for row in (result.columns, *result.rows):
        if room <= 0:
            break
        line = " | ".join(map(_cell, row))
        lines.append(line if len(line) <= room else line[:room] + "…")
        room -= len(line) + 1
    if not result.is_whole or len(lines) <= len(result.rows):
        lines.append(f"[only the first {len(lines) - 1} rows are shown]")
    return "\n".join(lines if len(lines) > 1 else [*lines, "[no rows]"]), False


def _cell(value: Any) -> str:
    if isinstance(value, bytes):
        return f"x'{value[:_SHOWN_BYTES].hex()}{'…' * (len(value) > _SHOWN_BYTES)}'"
    text = "NULL" if value is None else str(value)
    if isinstance(value, str) and (value != value.strip() or value in ("", "NULL")):
        text = f"'{text}'"  # unquoted, it would look like NULL or lose its spaces
    return text[:MAX_CELL_CHARACTERS].translate(_ESCAPES) + "…" * (len(text) > MAX_CELL_CHARACTERS)
