"""What names a database, what a query gives, and read-only access to SQLite."""

import functools
import random
import re
import sqlite3
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolgym import InfrastructureError, InputError
from toolgym.data.load import file_revision
from toolgym_tasks.sql.clock import with_clock_stopped
from toolgym_tasks.workers.server import CpuBudget

SQLITE, DUCKDB, POSTGRES = "sqlite", "duckdb", "postgres"
ENGINES = (SQLITE, DUCKDB, POSTGRES)
MEMORY_BYTES = 2**29
MAX_RESULT_ROWS = 1_000_000
MAX_RESULT_CHARACTERS = 2**27
MAX_VALUE_BYTES = 2**26

Record = tuple[Any, ...]

_READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_RECURSIVE, sqlite3.SQLITE_FUNCTION}
_REFUSED_FUNCTIONS = {"load_extension", "fts3_tokenizer"}
# Their argument names what to describe. For any other pragma, an argument is a new value.
_DESCRIBING_PRAGMAS = {
    "table_info",
    "table_xinfo",
    "table_list",
    "index_list",
    "index_info",
    "index_xinfo",
    "foreign_key_list",
}
_READ_BY_FULL_TEXT_SEARCH = {"data_version", "page_size"}
_OUTAGES = {sqlite3.SQLITE_BUSY, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_CORRUPT}


class QueryError(Exception):
    """A query is refused, wrong or too large. The caller knows if it was the model's or the task's."""


@dataclass(frozen=True)
class Database:
    """A file at one revision, a server's database, or a script. It is the key of the workers' caches.

    With a `script`, `url` is that of the throw-away server on which to run it.
    """

    path: str = ""
    revision: tuple[int, ...] = ()
    script: str = ""
    engine: str = SQLITE
    url: str = ""

    @classmethod
    def at(cls, path: Path) -> "Database":
        path = path.resolve()
        files = (path, log) if (log := Path(f"{path}-wal")).exists() else (path,)
        with path.open("rb") as opened:
            engine = DUCKDB if opened.read(12)[8:] == b"DUCK" else SQLITE
        return cls(str(path), tuple(part for file in files for part in file_revision(file)), engine=engine)

    @property
    def is_live(self) -> bool:
        """Whether its rows may change at any time."""
        return bool(self.url and not self.script)

    @property
    def name(self) -> str:
        """A URL is named without its user, password and options."""
        return re.sub(r"(?s)(?<=//).*@|\?.*", "", self.url) if self.is_live else self.path or "the schema"


@dataclass(frozen=True)
class Result:
    columns: list[str]
    rows: list[Record]
    is_whole: bool
    noise: float = 1e-9  # the relative difference between two numbers that rounding may explain


def collect(columns: list[str], rows: Iterable[Record], max_rows: int) -> Result:
    kept: list[Record] = []
    size = 0
    for row in rows:
        for value in row:
            size += len(value) + 8 if isinstance(value, str | bytes) else 8
        if len(kept) == max_rows or size > MAX_RESULT_CHARACTERS:
            return Result(columns, kept, is_whole=False)
        kept.append(row)
    return Result(columns, kept, is_whole=True)


class Reader:
    """Runs queries. `random()` is seeded anew for each, so that episodes are reproducible."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection = connection
        self._draws: list[random.Random] = []
        connection.create_function("random", 0, functools.partial(_draw, self._draws))

    def budget(self, seconds: float) -> CpuBudget:
        return CpuBudget(seconds)

    def run(self, sql: str, max_rows: int = MAX_RESULT_ROWS) -> Result:
        self._draws.clear()
        try:
            cursor = self.connection.execute(sql)
            if cursor.description is None:
                raise QueryError("that is not a query")
            with closing(cursor):
                return collect([column[0] for column in cursor.description], cursor, max_rows)
        except MemoryError:
            raise QueryError("the query needs too much memory") from None
        except (sqlite3.Error, ValueError) as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in _OUTAGES:
                raise InfrastructureError(f"the database cannot be read: {error}") from error
            raise QueryError(
                "only reading is allowed" if code == sqlite3.SQLITE_AUTH else str(error)
            ) from None


def _draw(draws: list[random.Random]) -> int:
    draws += [] if draws else [random.Random(0)]
    return draws[0].getrandbits(64) - 2**63


def _authorize(action: int, first: str | None, second: str | None, *_: object) -> int:
    if action == sqlite3.SQLITE_UPDATE and first == "sqlite_master":
        return sqlite3.SQLITE_IGNORE  # older versions ask this before a function such as json_each
    if action == sqlite3.SQLITE_PRAGMA:
        pragma = str(first).lower()
        allowed = pragma in _DESCRIBING_PRAGMAS or (pragma in _READ_BY_FULL_TEXT_SEARCH and not second)
    else:
        allowed = action in _READING and not (
            action == sqlite3.SQLITE_FUNCTION and second in _REFUSED_FUNCTIONS
        )
    return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY


def from_image(image: bytes) -> sqlite3.Connection:
    """Always a new connection: SQLite 3.40 crashes if one that has used json_each is given another image."""
    connection = connect(":memory:")
    connection.deserialize(image)
    return connection


def connect(address: str) -> sqlite3.Connection:
    connection = sqlite3.connect(address, uri=True, isolation_level=None)
    connection.text_factory = functools.partial(str, encoding="utf-8", errors="replace")
    connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
    connection.execute("PRAGMA temp_store = MEMORY")  # where the limit on memory covers it
    return connection


@functools.lru_cache(maxsize=32)
def open_database(database: Database) -> Reader:
    try:
        connection = _open_file(database) if database.path else _build(database.script)
        _stop_clock_in_views(connection)
        connection.execute("PRAGMA query_only = ON")
    except (sqlite3.Error, ValueError, MemoryError) as error:
        kind = InfrastructureError if "locked" in str(error) else InputError
        raise kind(f"{database.name} cannot be opened as a SQLite database: {error}") from error
    connection.set_authorizer(_authorize)
    return Reader(connection)


def _stop_clock_in_views(connection: sqlite3.Connection) -> None:
    """A temporary view hides the database's own. All are copied, since one may read another."""
    views = [sql for (sql,) in connection.execute("SELECT sql FROM sqlite_master WHERE type = 'view'")]
    if (stopped := [*map(with_clock_stopped, views)]) != views:
        for sql in stopped:
            connection.execute(re.sub("^CREATE", "CREATE TEMP", sql))


def _open_file(database: Database) -> sqlite3.Connection:
    # Even a reader leaves two files beside a database in WAL mode, unless it is told that nobody is writing.
    with Path(database.path).open("rb") as file:
        is_idle_wal = file.read(20)[18:] == b"\2\2" and not Path(f"{database.path}-wal").exists()
    return connect(f"{Path(database.path).as_uri()}?mode=ro{'&immutable=1' * is_idle_wal}")


def _build(script: str) -> sqlite3.Connection:
    connection = connect(":memory:")
    connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)  # a data set's script must not reach files
    connection.executescript(script)
    return connection


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(value: Any) -> str:
    """As text, which PostgreSQL and DuckDB read as whatever type the column has."""
    return "NULL" if value is None else "'" + str(value).replace("'", "''") + "'"
