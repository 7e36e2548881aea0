"""Choosing the variants on which two queries are compared."""

import sqlite3
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from toolgym_tasks.sql.catalog import Catalog
from toolgym_tasks.sql.database import QueryError, Reader, Result
from toolgym_tasks.sql.hints import Hints
from toolgym_tasks.sql.mutants import mutants
from toolgym_tasks.sql.reference import Match, Reference
from toolgym_tasks.sql.variants import Variants

ALWAYS_KEPT = 20
CANDIDATES = 160
_MAX_STEPS = 2_000_000  # of SQLite's machine, since a recursive query may never end on other rows
_MAX_ROWS = 20_000


@dataclass(frozen=True)
class Variant:
    image: bytes
    expected: Result


def choose_variants(
    catalog: Catalog, reference: Reference, read: frozenset[str], hints: Hints, search: bool
) -> list[Variant]:
    """Keep the first few. With `search`, also keep any that is the first to expose a near miss."""
    unexposed = mutants(reference.tree) if search and reference.tree else []
    kept: list[Variant] = []
    for reader, variant in _candidates(catalog, reference, read, hints):
        survivors = [sql for sql in unexposed if not _is_exposed(sql, reader, reference, variant.expected)]
        if len(kept) < ALWAYS_KEPT or len(survivors) < len(unexposed):
            kept.append(variant)
        if not (unexposed := survivors) and len(kept) >= ALWAYS_KEPT:
            break
    return kept


def _candidates(
    catalog: Catalog, reference: Reference, read: frozenset[str], hints: Hints
) -> Iterator[tuple[Reader, Variant]]:
    if not (tables := catalog.tables_for(read)):
        return
    try:
        variants = Variants(tables, catalog.views_for(read), hints | catalog.own_hints(read))
    except sqlite3.Error:
        return
    for number in range(CANDIDATES):
        reader = Reader(variants.make(f"{number}/{reference.sql}"))
        reader.connection.set_progress_handler(lambda: True, _MAX_STEPS)
        with suppress(QueryError):
            if (expected := reader.run(reference.sql, _MAX_ROWS)).is_whole:
                yield reader, Variant(reader.connection.serialize(), expected)


def _is_exposed(sql: str, reader: Reader, reference: Reference, expected: Result) -> bool:
    try:
        return reference.match(reader, expected, reader.run(sql, _MAX_ROWS)) is Match.NO
    except QueryError:
        return True
