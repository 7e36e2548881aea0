"""A database's tables, keys and a few of its rows."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from sqlglot import exp

from toolgym_tasks.sql.clock import with_clock_stopped
from toolgym_tasks.sql.database import Database, Reader, open_database, quoted
from toolgym_tasks.sql.syntax import parse
from toolgym_tasks.sql.variants.hints import Hints, aliases_in, read_hints
from toolgym_tasks.sql.variants.values import Column, Kind

OBSERVED_ROWS = 100_000
SAMPLE_ROWS = 40
_LONGEST_SAMPLE = 2000


@dataclass(frozen=True)
class ForeignKey:
    columns: tuple[str, ...]
    parent: str
    parent_columns: tuple[str, ...]


@dataclass(frozen=True)
class Table:
    """Names are in lower case. `spelled` is the quoted name. `unique` has the columns of every key.

    `distinct` has the columns that repeat no value in the real rows, though no constraint says so.
    """

    name: str
    spelled: str
    statements: list[str]
    columns: list[Column]
    unique: set[str]
    foreign_keys: list[ForeignKey]
    samples: list[dict[str, Any]]
    distinct: frozenset[str] = frozenset()


class Catalog:
    """With `observed`, a column is also unique or NOT NULL if the real rows show it to be."""

    def __init__(self, reader: Reader, observed: bool) -> None:
        self.reader = reader
        self._entries = self._ask(
            "SELECT type, tbl_name, sql FROM sqlite_master "
            "WHERE sql IS NOT NULL AND substr(name, 1, 7) <> 'sqlite_' ORDER BY rowid"
        )
        self.definitions = {
            name.lower(): sql for kind, name, sql in self._entries if kind in ("table", "view")
        }
        self._views = {name.lower() for kind, name, _ in self._entries if kind == "view"}
        self.table = functools.cache(self._observed_table if observed else self._table)
        self.computed_columns = functools.cache(self._computed_columns)
        self.column_names = functools.cache(self._column_names)

    def named_in(self, sql: str) -> frozenset[str]:
        """The tables and views that a query may read. The authorizer would miss those joined with USING."""
        text = sql.lower().replace('""', '"')
        named = {
            name
            for name in self.definitions
            if name in text and re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text)
        }
        views = [view for view in named & self._views if self.definitions[view] not in sql]
        return (
            self.named_in("\n".join([sql, *(self.definitions[view] for view in views)]))
            if views
            else frozenset(named)
        )

    def tables_for(self, read: Iterable[str]) -> list[Table] | None:
        """The tables that were read, and those that link them. None if one is virtual."""
        wanted = set(read) - self._views
        if any(self.definitions[name].upper().startswith("CREATE VIRTUAL") for name in wanted):
            return None
        linking = {name for name in self._ancestors(wanted) if self._ancestors({name}) & wanted}
        return [self.table(name) for name in sorted(wanted | linking)]

    def views_for(self, read: Iterable[str]) -> list[str]:
        return [with_clock_stopped(self.definitions[name]) for name in sorted(self._views.intersection(read))]

    def own_hints(self, read: frozenset[str]) -> Hints:
        """The literals of views and CHECK constraints."""
        hints = Hints()
        for name in read:
            if name in self._views or "CHECK" in self.definitions[name].upper():
                sql = with_clock_stopped(self.definitions[name])
                hints |= read_hints(sql, parse(sql), self.column_names(read))
        return hints

    def _column_names(self, read: frozenset[str]) -> frozenset[str]:
        tables = read - self._views
        return frozenset(column.name for name in tables for column in self.table(name).columns)

    def _computed_columns(self, read: frozenset[str]) -> dict[str, exp.Expr]:
        """The expression behind each generated column, and each column of a view."""
        definitions = (self.definitions[name] for name in sorted(read))
        trees = (parse(with_clock_stopped(sql)) for sql in definitions if re.search(r"(?i)\bAS\b", sql))
        return {name: value for tree in trees if tree for name, value in aliases_in(tree).items()}

    def _observed_table(self, name: str) -> Table:
        table = self._table(name)
        # Keys and checks leave too few values for every row to have its own.
        bound = {column for key in table.foreign_keys for column in key.columns} | self._checked_columns(name)
        rows = f"(SELECT * FROM {table.spelled} LIMIT {OBSERVED_ROWS})"
        spellings = {row[1].lower(): quoted(row[1]) for row in self._pragma("table_xinfo", name)}
        columns, distinct = [], set()
        for column in table.columns:
            spelled = spellings[column.name]
            ((count, filled, different),) = self._ask(
                f"SELECT COUNT(*), COUNT({spelled}), COUNT(DISTINCT {spelled}) FROM {rows}"
            )
            columns.append(replace(column, nullable=column.nullable and not 0 < count == filled))
            if 1 < filled == different and column.name not in bound and column.kind is not Kind.FLAG:
                distinct.add(column.name)
        return replace(table, columns=columns, distinct=frozenset(distinct))

    def _checked_columns(self, name: str) -> set[str]:
        tree = parse(self.definitions[name]) if "CHECK" in self.definitions[name].upper() else None
        checks = tree.find_all(exp.CheckColumnConstraint) if tree else ()
        return {column.name.lower() for check in checks for column in check.find_all(exp.Column)}

    def _ancestors(self, names: set[str]) -> set[str]:
        found: set[str] = set()
        while names := {key.parent for name in names for key in self.table(name).foreign_keys} - found:
            found |= names
        return found

    def _table(self, name: str) -> Table:
        stored = [row for row in self._pragma("table_xinfo", name) if not row[6]]  # not generated
        names = [row[1].lower() for row in stored]
        listed = ", ".join(quoted(row[1]) for row in stored)
        rows = self._ask(f"SELECT {listed} FROM {self._spelled(name)} LIMIT {SAMPLE_ROWS}")
        samples = [dict(zip(names, map(_shortened, row), strict=True)) for row in rows]
        columns = [
            Column.of(
                column.lower(), declared, not (not_null or in_key), [row[column.lower()] for row in samples]
            )
            for _, column, declared, not_null, _, in_key, _ in stored
        ]
        unique = set(self._primary_key(name))
        for _, index, is_unique, *_ in self._pragma("index_list", name):
            indexed = (
                [row[2] for row in self._ask(f"PRAGMA index_info({quoted(index)})")] if is_unique else []
            )
            unique.update(names if None in indexed else map(str.lower, indexed))  # None is an expression
        indexes = [
            sql
            for kind, table, sql in self._entries
            if kind == "index" and table.lower() == name and sql.upper().startswith("CREATE UNIQUE")
        ]
        return Table(
            name,
            self._spelled(name),
            [self.definitions[name], *indexes],
            columns,
            unique,
            self._foreign_keys(name),
            samples,
        )

    def _foreign_keys(self, name: str) -> list[ForeignKey]:
        keys = []
        for _, group in groupby(self._pragma("foreign_key_list", name), key=lambda row: row[0]):
            parts = list(group)
            parent = parts[0][2].lower()
            if parent not in self.definitions or parent in self._views:
                continue
            targets = [row[4].lower() for row in parts if row[4]] or self._primary_key(parent)
            existing = {row[1].lower() for row in self._pragma("table_info", parent)}
            # SQLite accepts a foreign key to columns that do not exist.
            if len(targets) == len(parts) and existing.issuperset(targets):
                keys.append(ForeignKey(tuple(row[3].lower() for row in parts), parent, tuple(targets)))
        return keys

    def _primary_key(self, name: str) -> list[str]:
        rows = sorted(self._pragma("table_info", name), key=lambda row: row[5])
        return [row[1].lower() for row in rows if row[5]]

    def _pragma(self, pragma: str, table: str) -> list[Any]:
        return self._ask(f"PRAGMA {pragma}({self._spelled(table)})")

    def _spelled(self, name: str) -> str:
        """The quoted name in its original case, since SQLite ignores case only in ASCII letters."""
        return quoted(next(table for _, table, _ in self._entries if table.lower() == name))

    def _ask(self, sql: str) -> list[Any]:
        return self.reader.connection.execute(sql).fetchall()


def _shortened(value: Any) -> Any:
    return value[:_LONGEST_SAMPLE] if isinstance(value, str | bytes) else value


@functools.lru_cache(maxsize=32)
def catalog_of(database: Database, observed: bool = False) -> Catalog:
    return Catalog(open_database(database), observed)
