"""Variants for another engine: made in a SQLite copy of its schema, and then written as its own rows."""

import functools
import re
import sqlite3
import uuid
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from toolgym_tasks.sql.database import Database, QueryError, Reader, connect, literal, quoted
from toolgym_tasks.sql.engines.base import Engine, Field, Relation
from toolgym_tasks.sql.engines.opening import engine_of
from toolgym_tasks.sql.translation import roughly_in_sqlite
from toolgym_tasks.sql.variants.catalog import OBSERVED_ROWS, SAMPLE_ROWS, Catalog, Table
from toolgym_tasks.sql.variants.generator import Values

_SQLITE_TYPES = {
    "INT": re.compile(r"u?(tiny|small|big|huge)?int(eger)?|(numeric|decimal)\(\d+, ?0\)"),
    "REAL": re.compile(r"real|float|double( precision)?|(numeric|decimal)(\(.*\))?"),
    "BOOLEAN": re.compile("boolean"),
    "DATE": re.compile("date"),
    "DATETIME": re.compile(r"timestamp[^\[]*"),
    "TEXT": re.compile(r"(ci)?text|varchar|character( varying)?(\(\d+\))?"),
}


@functools.lru_cache(maxsize=32)
def mirrored_catalog(database: Database, observed: bool) -> Catalog:
    engine, connection = engine_of(database), connect(":memory:")
    for relation in engine.relations.values():
        if relation.query:
            _add_view(connection, engine, relation)
        elif relation.stored:
            _add_table(connection, engine, relation, OBSERVED_ROWS if observed else SAMPLE_ROWS)
    return Catalog(Reader(connection), observed)


def rows_in_sql(relation: Relation, table: Table, rows: list[Values]) -> str:
    """What follows the table's name in an INSERT of these rows. It is empty if there are none."""
    fields = relation.stored
    samples = {column.name: column.samples for column in table.columns}
    values = (
        ", ".join(
            literal(_fitted(row[field.name.lower()], field, samples[field.name.lower()])) for field in fields
        )
        for row in rows
    )
    return f"({', '.join(quoted(field.name) for field in fields)}) VALUES ({'), ('.join(values)})" * bool(
        rows
    )


def _add_table(connection: sqlite3.Connection, engine: Engine, relation: Relation, count: int) -> None:
    """Keep each constraint that the real rows pass in SQLite. The engine checks the rest."""
    name, fields = quoted(relation.name), relation.stored
    rows = []
    with suppress(QueryError):  # such as for a column that the role may not read
        listed = ", ".join(quoted(field.name) for field in fields)
        found = engine.run(f"SELECT {listed} FROM {relation.written()} LIMIT {count}")
        rows = [[*map(_storable, row)] for row in found.rows]
    parts = [
        f"{quoted(field.name)} {_sqlite_type(field) or 'TEXT'}{' NOT NULL' * (not field.nullable)}"
        for field in fields
    ]
    types = {field.name.lower(): _sqlite_type(field) for field in fields}
    constraints = [
        _in_sqlite(engine.unqualified(text), engine.dialect, types) for text in relation.constraints
    ]

    def create(kept: list[str], rows: list[list[Any]]) -> None:
        connection.execute(f"DROP TABLE IF EXISTS {name}")
        connection.execute(f"CREATE TABLE {name} ({', '.join(parts + kept)})")
        connection.executemany(f"INSERT INTO {name} VALUES ({', '.join('?' * len(fields))})", rows)

    kept = []
    for constraint in constraints:
        with suppress(sqlite3.Error):
            create([constraint], rows[:SAMPLE_ROWS])
            kept.append(constraint)
    with suppress(sqlite3.IntegrityError):  # the rows before the one that fails are there
        create(kept, rows)


def _in_sqlite(constraint: str, dialect: str, types: Mapping[str, str]) -> str:
    if not constraint.startswith("CHECK"):
        return constraint
    query = roughly_in_sqlite(f"SELECT {constraint.removeprefix('CHECK')}", dialect, types)
    return f"CHECK ({query.removeprefix('SELECT')})"


def _add_view(connection: sqlite3.Connection, engine: Engine, relation: Relation) -> None:
    """It never runs. Its text tells which tables it reads, and which values matter to it."""
    try:
        query = roughly_in_sqlite(engine.unqualified(relation.query), engine.dialect, {})
        connection.execute(f"CREATE VIEW {quoted(relation.name)} AS {query}")
    except sqlite3.Error:
        connection.execute(f"CREATE VIEW {quoted(relation.name)} AS SELECT {literal(relation.query)}")


def _sqlite_type(field: Field) -> str:
    """It is empty for a type that SQLite has nothing like."""
    return next((name for name, types in _SQLITE_TYPES.items() if types.fullmatch(field.type.lower())), "")


def _storable(value: Any) -> Any:
    return float(value) if isinstance(value, int) and abs(value) >= 2**63 else value


def _fitted(value: Any, field: Field, samples: list[Any]) -> Any:
    """Equal values stay equal, so that foreign keys hold."""
    if value is None or (kind := _sqlite_type(field)) not in ("TEXT", ""):
        return value
    text = str(value)
    if kind == "TEXT":
        return text[: int(size[0])] if (size := re.search(r"\d+", field.type)) else text
    if field.type.lower() == "uuid":
        with suppress(ValueError):
            return str(uuid.UUID(text))
        return str(uuid.uuid5(uuid.NAMESPACE_OID, text))
    choices = list(field.labels) or samples
    if value in choices or (field.type.lower() in ("json", "jsonb") and text.startswith('{"')):
        return value
    return choices[zlib.crc32(text.encode()) % len(choices)] if choices else None if field.nullable else text
