"""The reader of any database, and the text that it is given for a query."""

import functools
from typing import TYPE_CHECKING

import cachetools

from toolgym_tasks.sql.clock import with_clock_stopped
from toolgym_tasks.sql.database import DUCKDB, SQLITE, Database, QueryError, Reader, open_database, quoted
from toolgym_tasks.sql.engines.base import Engine
from toolgym_tasks.sql.syntax import MAX_QUERY_CHARACTERS
from toolgym_tasks.sql.translation import to_sqlite

if TYPE_CHECKING:
    from toolgym_tasks.sql.engines.duck import DuckDB
    from toolgym_tasks.sql.engines.postgres import Postgres

_MOST_OPEN = 12  # in each worker


class _Open(cachetools.LRUCache[Database, "DuckDB | Postgres"]):
    def popitem(self) -> tuple[Database, "DuckDB | Postgres"]:
        database, engine = super().popitem()
        engine.close()
        return database, engine


@cachetools.cached(_Open(_MOST_OPEN))
def engine_of(database: Database) -> Engine:
    """Each engine's library is an extra, so it is imported on first use."""
    if database.engine == DUCKDB:
        from toolgym_tasks.sql.engines.duck import DuckDB

        return DuckDB(database)
    from toolgym_tasks.sql.engines.postgres import Postgres

    return Postgres(database)


def reader_of(database: Database) -> Reader | Engine:
    return open_database(database) if database.engine == SQLITE else engine_of(database)


def statement(database: Database, sql: str, dialect: str, stop_clock: bool = True) -> str:
    """Only a SQLite database is given queries in another dialect."""
    if len(sql) > MAX_QUERY_CHARACTERS:
        raise QueryError(f"the query is over {MAX_QUERY_CHARACTERS} characters")
    if database.engine == SQLITE != dialect:
        sql = to_sqlite(sql, dialect, declared_types(open_database(database)))
    sql = sql.strip("; \t\r\n\ufeff")
    return with_clock_stopped(sql, database.engine) if stop_clock else sql


@functools.lru_cache(maxsize=32)
def declared_types(reader: Reader) -> dict[str, str]:
    """Each column's type in upper case, by its name in lower case."""
    ask = reader.connection.execute
    tables = ask("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
    return {
        row[1].lower(): row[2].upper()
        for (table,) in tables
        for row in ask(f"PRAGMA table_info({quoted(table)})")
    }
