"""Compares a query with the reference query, on the task's database and on its variants."""

import re
import time
from contextlib import closing
from dataclasses import dataclass

import cachetools

from toolgym import InputError, Verdict
from toolgym_tasks.sql.database import MAX_RESULT_ROWS, SQLITE, Database, QueryError, Result
from toolgym_tasks.sql.engines.opening import declared_types, reader_of, statement
from toolgym_tasks.sql.syntax import parse, require_query
from toolgym_tasks.sql.translation import roughly_in_sqlite
from toolgym_tasks.sql.variants.catalog import Catalog, catalog_of
from toolgym_tasks.sql.variants.hints import Hints, Literal, read_hints
from toolgym_tasks.sql.variants.mirror import mirrored_catalog
from toolgym_tasks.sql.verifier.reference import MAX_TIED_ROWS, Match, Reference
from toolgym_tasks.sql.verifier.suite import EngineSuite, Suite, choose_variants
from toolgym_tasks.workers.server import CpuBudget

_CACHED_VALUES = 2**21
_CACHED_BYTES = 2**27
_SLOWER_THAN_REFERENCE = 3
_SECONDS_TO_FILL = 5.0  # another engine takes far longer than SQLite to load the variants
_LITERAL = re.compile(r"""['"`]|\b\d""")
_EXTREME = re.compile(r"\b(?:min|max)\s*\(", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class _Goal:
    """A reference query, its result on the database, the tables that it reads and its CPU time."""

    database: Database
    catalog: Catalog
    reference: Reference
    result: Result
    read: frozenset[str]
    hints: Hints
    seconds: float


def judge(
    database: Database,
    reference: str,
    response: str,
    dialect: str,
    timeout: float,
    vary: bool,
    observed: bool = False,
) -> Verdict:
    """`vary` compares on variants too. With `observed`, they keep the constraints that the rows show."""
    goal = _goal(database, reference, dialect, observed)
    reader, seconds = reader_of(database), max(timeout, _SLOWER_THAN_REFERENCE * goal.seconds)
    result = _result(database, goal.reference.sql) if database.is_live else goal.result
    budget = reader.budget(seconds)
    try:
        with budget.charged():
            sql = statement(database, response, dialect)
            if database.engine == SQLITE:
                require_query(sql)
            given = reader.run(sql, len(result.rows) + MAX_TIED_ROWS)
        match = goal.reference.match(reader, result, given)
        if match is Match.NO:
            return Verdict(0.0, _difference(result, given))
        matches = [(match, result)]
        budget = budget if database.engine == SQLITE else reader.budget(seconds + _SECONDS_TO_FILL)
        for match, expected, other in _on_variants(goal, sql, budget) if vary else ():
            if match is Match.NO:
                return Verdict(0.0, f"right on these rows only; on others, {_difference(expected, other)}")
            matches.append((match, expected))
    except QueryError as error:
        return Verdict(0.0, str(error)[:300])
    agreed = [expected.rows for match, expected in matches if match is Match.YES]
    if any(rows != agreed[0] for rows in agreed) or (len(agreed) == len(matches) == 1):
        return Verdict(1.0, "the same result")
    # The reference gave one result throughout, or ties left the others open, so a constant would match too.
    if len(agreed) == len(matches) and _literals(sql) >= _literals(goal.reference.sql):
        return Verdict(1.0, "the same result")
    return Verdict(0.0, "no variant tells it from a constant, and it is not written as the reference is")


def _literals(sql: str) -> set[Literal]:
    return {literal for _, literal in read_hints(sql, None, ()).literals} - {0, 1}


def _on_variants(goal: _Goal, sql: str, budget: CpuBudget) -> list[tuple[Match, Result, Result]]:
    """Compare on the reference's variants first, so that a response's own literals cannot dilute them."""
    read = goal.read | goal.catalog.named_in(sql)
    with budget.charged():  # parsing is the slowest step, and only literals need it
        hints = _hints(goal.database, goal.catalog, sql, read) if _LITERAL.search(sql) else Hints()
    own_suite = _variants(goal, read, goal.hints, search=True)
    with budget.charged():
        outcomes = _on_suite(goal.reference, sql, own_suite)
        if not goal.hints.covers(hints) and all(match is not Match.NO for match, *_ in outcomes):
            # The response determines how costly these variants are, so making them is charged to it.
            outcomes += _on_suite(
                goal.reference, sql, _variants(goal, read, goal.hints | hints, search=False)
            )
    return outcomes


def _on_suite(
    reference: Reference, sql: str, suite: Suite | EngineSuite
) -> list[tuple[Match, Result, Result]]:
    """Stop at the first mismatch. No authorizer is needed, as both queries have passed the database's."""
    # On no rows, MAX gives NULL where ORDER BY and LIMIT give nothing. Both mean that there is none.
    takes_extreme = any(map(_EXTREME.search, (sql, reference.sql)))
    outcomes = []
    with closing(iter(suite)) as variants:
        for reader, expected in variants:
            given = reader.run(sql, len(expected.rows) + MAX_TIED_ROWS)
            if not (takes_extreme and _is_nothing(given) and _is_nothing(expected)):
                outcomes.append((match := reference.match(reader, expected, given), expected, given))
                if match is Match.NO:
                    break
    return outcomes


def _is_nothing(result: Result) -> bool:
    return result.rows in ([], [(None,) * len(result.columns)])


def _difference(expected: Result, given: Result) -> str:
    if len(given.columns) != len(expected.columns):
        return f"expected {len(expected.columns)} columns, got {len(given.columns)}"
    if len(given.rows) != len(expected.rows):
        return (
            f"expected {len(expected.rows)} rows, got {len(given.rows)}{'' if given.is_whole else ' or more'}"
        )
    place = next((at for at, row in enumerate(given.rows) if row != expected.rows[at]), 0)
    return f"expected {expected.rows[place : place + 3]!r:.150}, got {given.rows[place : place + 3]!r:.150}"


@cachetools.cached(
    cachetools.LRUCache(_CACHED_VALUES, lambda goal: 1000 + len(goal.result.rows) * len(goal.result.columns))
)
def _goal(database: Database, reference: str, dialect: str, observed: bool) -> _Goal:
    reader_of(database)  # opening it is no part of the reference's time
    clock = time.monotonic if database.url else time.process_time
    try:
        sql, started = statement(database, reference, dialect), clock()
    except QueryError as error:
        raise InputError(f"the reference query {error}") from None
    result, seconds = _result(database, sql), clock() - started
    catalog = (catalog_of if database.engine == SQLITE else mirrored_catalog)(database, observed)
    read = catalog.named_in(sql)
    hints = _hints(database, catalog, sql, read)
    return _Goal(database, catalog, Reference(sql, database.engine), result, read, hints, seconds)


def _result(database: Database, reference: str) -> Result:
    try:
        result = reader_of(database).run(reference)
    except QueryError as error:
        raise InputError(f"the reference query fails: {error}") from None
    if not result.is_whole:
        raise InputError(f"the reference query gives over {MAX_RESULT_ROWS} rows, or too much text")
    return result


def _hints(database: Database, catalog: Catalog, sql: str, read: frozenset[str]) -> Hints:
    if database.engine != SQLITE:
        sql = roughly_in_sqlite(sql, database.engine, declared_types(catalog.reader))
    return read_hints(sql, parse(sql), catalog.column_names(read), catalog.computed_columns(read))


def _size(suite: Suite | EngineSuite) -> int:
    return suite.size + sum(500 + 200 * len(result.rows) for result in suite.expected)


@cachetools.cached(cachetools.LRUCache(_CACHED_BYTES, _size))
def _variants(goal: _Goal, read: frozenset[str], hints: Hints, search: bool) -> Suite | EngineSuite:
    return choose_variants(goal.database, goal.catalog, goal.reference, read, hints, search)
