"""What the verifier needs of an engine other than SQLite."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from toolgym_tasks.sql.database import DUCKDB, MAX_RESULT_ROWS, Result, collect, quoted
from toolgym_tasks.sql.syntax import Path, tables_at, without_schemas
from toolgym_tasks.workers.server import CpuBudget

SECONDS_ON_A_VARIANT = 1.0  # for the reference and its mutants, since recursion may never end on other rows
_SINGLE_PRECISION = ("real", "float")
_SINGLE_NOISE = 1e-6


@dataclass(frozen=True)
class Field:
    """A column. `type` is as the engine writes it, `labels` are an enum's, and `formula` generates it."""

    name: str
    type: str
    nullable: bool
    labels: Sequence[str] = ()
    formula: str = ""


@dataclass(frozen=True)
class Relation:
    """A table, or a view with its `query`. `constraints` are clauses of a CREATE TABLE."""

    schema: str
    name: str
    is_on_path: bool  # whether its name alone finds it
    fields: list[Field]
    constraints: list[str]
    query: str = ""

    def written(self, spelled: Callable[[str], str] = quoted) -> str:
        return spelled(self.name) if self.is_on_path else f"{spelled(self.schema)}.{spelled(self.name)}"

    @property
    def stored(self) -> list[Field]:
        return [field for field in self.fields if not field.formula]


class Engine(ABC):
    """A read-only connection. A variant is a set of temporary tables, which hide the real ones."""

    dialect: str
    _catalog: str  # the database's own name
    _listed: list[Relation]  # read on connecting, while no variant hides anything

    def __init__(self) -> None:
        self._is_on_variant = False

    @functools.cached_property
    def relations(self) -> dict[str, Relation]:
        """Those that can be varied, by name in lower case. A view follows those that it reads.

        Temporary tables share one schema. So of two with one name, only the one on the search path is here.
        """
        chosen: dict[str, Relation] = {}
        for relation in sorted(self._listed, key=lambda relation: not relation.is_on_path):
            chosen.setdefault(relation.name.lower(), relation)
        return {own.name.lower(): own for own in self._listed if chosen[own.name.lower()] is own}

    def unqualified(self, sql: str) -> str:
        return without_schemas(sql, self.dialect, self._varied_paths)

    def unvaried_in(self, sql: str) -> str | None:
        """The first table that the query names which no variant can hide."""
        others = self._paths(own for own in self._listed if self.relations[own.name.lower()] is not own)
        return next(
            (".".join(name.text for name in own) for own in tables_at(sql, self.dialect, others)), None
        )

    def run(self, sql: str, max_rows: int = MAX_RESULT_ROWS) -> Result:
        """Numbers come as int or float, and dates and the like as text."""
        sql = self.unqualified(sql) if self._is_on_variant else sql
        with self._query(sql, max_rows + 1) as (columns, rows):
            result = collect(columns, (tuple(map(_plain, row)) for row in rows), max_rows)
        return replace(result, noise=_SINGLE_NOISE) if self._has_single_precision else result

    def budget(self, seconds: float) -> CpuBudget:
        return CpuBudget(seconds)

    def definitions(self) -> list[str]:
        """The schema, as the model is shown it."""
        return [_definition(relation, self.spelled) for relation in self._listed]

    @contextmanager
    def on_variants(self, names: Iterable[str]) -> Iterator[None]:
        """In the block, these tables are empty until `fill`, and these views read them."""
        wanted = set(names)
        relations = [
            replace(relation, query=self.unqualified(relation.query))
            for name, relation in self.relations.items()
            if name in wanted
        ]
        with self._hidden(sorted(relations, key=lambda relation: bool(relation.query))):
            self._is_on_variant = True
            try:
                yield
            finally:
                self._is_on_variant = False

    @abstractmethod
    def spelled(self, name: str) -> str:
        """The name, quoted only if the engine needs it."""

    @abstractmethod
    def fill(self, tables: Sequence[tuple[str, str]]) -> bool:
        """Give each temporary table its rows, from what follows its name in an INSERT. False if refused."""

    @abstractmethod
    def _query(self, sql: str, count: int) -> AbstractContextManager[tuple[list[str], Iterable[Any]]]: ...

    @abstractmethod
    def _hidden(self, relations: list[Relation]) -> AbstractContextManager[None]: ...

    def _paths(self, relations: Iterable[Relation]) -> set[Path]:
        paths: set[Path] = set()
        for own in relations:
            paths |= {(own.schema, own.name), (self._catalog, own.schema, own.name)}
            paths |= {(self._catalog, own.name)} if own.is_on_path and self.dialect == DUCKDB else set()
        return {tuple(map(str.lower, path)) for path in paths}

    @functools.cached_property
    def _varied_paths(self) -> set[Path]:
        return self._paths(self.relations.values())

    @functools.cached_property
    def _has_single_precision(self) -> bool:
        fields = (field for relation in self._listed for field in relation.fields)
        return any(field.type.lower() in _SINGLE_PRECISION for field in fields)


def filling(schema: str, tables: Sequence[tuple[str, str]]) -> str:
    """The script for `Engine.fill`. `schema` is where the engine keeps temporary tables."""
    return "".join(
        f"DELETE FROM {schema}.{quoted(name)};" + f"INSERT INTO {schema}.{quoted(name)} {rows};" * bool(rows)
        for name, rows in tables
    )


def _plain(value: Any) -> Any:
    if isinstance(value, Decimal):
        value = int(value) if value.is_finite() and value == value.to_integral_value() else float(value)
    if isinstance(value, float) and math.isnan(value):
        return "NaN"  # which equals itself, as in the engines
    return value if isinstance(value, str | int | float | bytes | None) else str(value)


def _definition(relation: Relation, spelled: Callable[[str], str]) -> str:
    if relation.query:
        return f"CREATE VIEW {relation.written(spelled)} AS {' '.join(relation.query.split())}"
    columns = (
        f"{spelled(field.name)} {field.type}{' NOT NULL' * (not field.nullable)}"
        + f" GENERATED ALWAYS AS ({field.formula})" * bool(field.formula)
        for field in relation.fields
    )
    return f"CREATE TABLE {relation.written(spelled)} ({', '.join([*columns, *relation.constraints])})"
