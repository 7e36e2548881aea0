"""The test suite: the variants on which two queries are compared, chosen by mutation testing."""

import sqlite3
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from toolgym import InputError
from toolgym_tasks.sql.database import SQLITE, Database, QueryError, Reader, Result, from_image
from toolgym_tasks.sql.engines.base import Engine
from toolgym_tasks.sql.engines.opening import engine_of
from toolgym_tasks.sql.variants.catalog import Catalog
from toolgym_tasks.sql.variants.generator import Variant, Variants
from toolgym_tasks.sql.variants.hints import Hints
from toolgym_tasks.sql.variants.mirror import rows_in_sql
from toolgym_tasks.sql.verifier.mutants import mutants
from toolgym_tasks.sql.verifier.reference import Match, Reference

T = TypeVar("T")
Filling = tuple[tuple[str, str], ...]  # a variant, as `Engine.fill` takes it

ALWAYS_KEPT = 20
CANDIDATES = 160
_FEWEST_ACCEPTED = 10
_MAX_STEPS = 2_000_000  # of SQLite's bytecode, since a recursive query may never end on other rows
_MAX_ROWS = 20_000


@dataclass(frozen=True)
class Suite:
    """Variants packed into one database. Refilling its tables is faster than recompiling the query."""

    image: bytes = b""
    refills: tuple[tuple[str, str], ...] = ()
    expected: tuple[Result, ...] = ()

    @property
    def size(self) -> int:
        return len(self.image)

    def __iter__(self) -> Generator[tuple[Reader | Engine, Result]]:
        """Yield a reader on each variant, and the reference's result there."""
        if not self.expected:
            return
        reader = Reader(from_image(self.image))
        execute = reader.connection.execute
        execute("BEGIN")
        for number, expected in enumerate(self.expected):
            for empty, fill in self.refills:
                execute(empty)
                execute(fill, (number,))
            yield reader, expected


@dataclass(frozen=True)
class EngineSuite:
    """Variants as rows for another engine's temporary tables. `names` are those tables, and the views."""

    database: Database
    names: frozenset[str]
    fillings: tuple[Filling, ...]
    expected: tuple[Result, ...]

    @property
    def size(self) -> int:
        return sum(len(rows) for filling in self.fillings for _, rows in filling)

    def __iter__(self) -> Generator[tuple[Reader | Engine, Result]]:
        engine = engine_of(self.database)
        with engine.on_variants(self.names):
            for filling, expected in zip(self.fillings, self.expected, strict=True):
                if not engine.fill(filling):
                    raise InputError(f"the schema of {self.database.name} has changed; start again")
                yield engine, expected


def choose_variants(
    database: Database,
    catalog: Catalog,
    reference: Reference,
    read: frozenset[str],
    hints: Hints,
    search: bool,
) -> Suite | EngineSuite:
    """Keep the first `ALWAYS_KEPT` variants and, with `search`, any other that kills a new mutant."""
    if not (tables := catalog.tables_for(read)):
        return Suite()
    try:
        variants = Variants(tables, catalog.views_for(read), hints | catalog.own_hints(read))
    except sqlite3.Error:
        return Suite()
    if database.engine == SQLITE:
        return pack(variants, _chosen(_candidates(variants, reference), reference, search))
    engine, names = engine_of(database), read | variants.tables.keys()
    views = (engine.relations[name].query for name in catalog.named_in(reference.sql))
    if table := engine.unvaried_in("\n".join([reference.sql, *views])):
        raise InputError(
            f"{table} cannot be varied, as another schema has a table of its name; use match=rows"
        )
    with engine.on_variants(names):
        kept = _chosen(_engine_candidates(engine, variants, reference), reference, search)
    if search and len(kept) < _FEWEST_ACCEPTED:
        raise InputError(
            f"only {len(kept)} of {CANDIDATES} variants suit the schema and the reference; use match=rows"
        )
    return EngineSuite(
        database, frozenset(names), tuple(own for own, _ in kept), tuple(own for _, own in kept)
    )


def _chosen(
    candidates: Iterable[tuple[T, Reader | Engine, Result]], reference: Reference, search: bool
) -> list[tuple[T, Result]]:
    unexposed = mutants(reference.tree, reference.dialect) if search and reference.tree else []
    kept: list[tuple[T, Result]] = []
    for variant, reader, expected in candidates:
        survivors = [sql for sql in unexposed if not _is_exposed(sql, reader, reference, expected)]
        if len(kept) < ALWAYS_KEPT or len(survivors) < len(unexposed):
            kept.append((variant, expected))
        if not (unexposed := survivors) and len(kept) >= ALWAYS_KEPT:
            break
    return kept


def pack(variants: Variants, kept: list[tuple[Variant, Result]]) -> Suite:
    connection, refills = from_image(variants.empty), []
    for place, table in enumerate(variants.tables.values()):
        store, names = f'"toolgym variants {place}"', [f"c{at}" for at in range(len(table.columns))]
        listed = ", ".join(names)
        connection.execute(
            f"CREATE TABLE {store} (variant, place, {listed}, PRIMARY KEY (variant, place)) WITHOUT ROWID"
        )
        rows = (
            [number, at, *(row[column.name] for column in table.columns)]
            for number, (variant, _) in enumerate(kept)
            for at, row in enumerate(variant.rows[table.name])
        )
        connection.executemany(f"INSERT INTO {store} VALUES (?, ?{', ?' * len(names)})", rows)
        fill = f"INSERT INTO {table.spelled} SELECT {listed} FROM {store} WHERE variant = ?"
        refills.append((f"DELETE FROM {table.spelled}", fill))
    return Suite(connection.serialize(), tuple(refills), tuple(expected for _, expected in kept))


def _candidates(variants: Variants, reference: Reference) -> Iterator[tuple[Variant, Reader, Result]]:
    for number in range(CANDIDATES):
        variant = variants.make(f"{number}/{reference.sql}")
        reader = Reader(variant.connection)
        reader.connection.set_progress_handler(lambda: True, _MAX_STEPS)
        with suppress(QueryError):
            if (expected := reader.run(reference.sql, _MAX_ROWS)).is_whole:
                yield variant, reader, expected


def _engine_candidates(
    engine: Engine, variants: Variants, reference: Reference
) -> Iterator[tuple[Filling, Engine, Result]]:
    for number in range(CANDIDATES):
        rows = variants.make(f"{number}/{reference.sql}").rows
        filling = tuple(
            (engine.relations[name].name, rows_in_sql(engine.relations[name], table, rows[name]))
            for name, table in variants.tables.items()
        )
        with suppress(QueryError):
            if engine.fill(filling) and (expected := engine.run(reference.sql, _MAX_ROWS)).is_whole:
                yield filling, engine, expected


def _is_exposed(sql: str, reader: Reader | Engine, reference: Reference, expected: Result) -> bool:
    try:
        return reference.match(reader, expected, reader.run(sql, _MAX_ROWS)) is Match.NO
    except QueryError:
        return True
