"""Spider's and BIRD's own rules for a match, for comparable scores."""

import re
from collections import Counter
from itertools import pairwise
from pathlib import Path

from sqlglot import TokenType

from toolgym import InputError, Verdict
from toolgym_tasks.sql.database import Database, QueryError, Record
from toolgym_tasks.sql.engines.opening import reader_of, statement
from toolgym_tasks.sql.syntax import tokens


def judge_as_bird(database: Database, reference: str, response: str, dialect: str, timeout: float) -> Verdict:
    """The same set of rows: neither order nor duplicates count."""
    expected, budget = _expected(database, reference, dialect), reader_of(database).budget(timeout)
    try:
        with budget.charged():
            return _verdict(set(_rows(database, response, dialect)) == set(expected))
    except QueryError as error:
        return Verdict(0.0, str(error)[:300])


def judge_as_spider(
    database: Database, reference: str, response: str, dialect: str, timeout: float
) -> Verdict:
    """DISTINCT is dropped, columns may come in any order, and every database in the folder must agree."""
    neighbours = sorted(Path(database.path).parent.glob("*.sqlite")) if database.path else []
    is_own_folder = Path(database.path).stem == Path(database.path).parent.name
    reference = _as_spider_runs_it(reference)
    for candidate in [*map(Database.at, neighbours)] if is_own_folder and neighbours else [database]:
        expected = _expected(candidate, reference, dialect)
        try:
            with reader_of(candidate).budget(timeout).charged():
                given = _rows(candidate, _as_spider_runs_it(response), dialect)
                if not same_in_some_column_order(expected, given, "order by" in reference.lower()):
                    return _verdict(False)
        except QueryError as error:
            return Verdict(0.0, str(error)[:300])
    return _verdict(True)


def same_in_some_column_order(expected: list[Record], given: list[Record], ordered: bool) -> bool:
    if not expected or len(expected) != len(given) or len(expected[0]) != len(given[0]):
        return expected == given
    collect = list if ordered else Counter

    def can_finish(chosen: list[int]) -> bool:
        if collect(row[: len(chosen)] for row in expected) != collect(
            tuple(row[at] for at in chosen) for row in given
        ):
            return False
        left = {tuple(row[at] for row in given): at for at in range(len(given[0])) if at not in chosen}
        return not left or any(can_finish([*chosen, at]) for at in left.values())

    return can_finish([])


def _as_spider_runs_it(sql: str) -> str:
    sql = re.sub(r"([<>!]) =", r"\1=", sql)
    sql = re.sub(r"(?i)YEAR\s*\(\s*CURDATE\s*\(\s*\)\s*\)", "2020", sql)
    characters = list(sql)
    for token, following in pairwise(tokens(sql)):
        if token.token_type is TokenType.DISTINCT and following.token_type is not TokenType.FROM:
            characters[token.start : token.end + 1] = " " * len(token.text)
    return "".join(characters)


def _rows(database: Database, sql: str, dialect: str) -> list[Record]:
    result = reader_of(database).run(statement(database, sql, dialect))
    if not result.is_whole:
        raise QueryError("the result is too large")
    return result.rows


def _expected(database: Database, reference: str, dialect: str) -> list[Record]:
    try:
        return _rows(database, reference, dialect)
    except QueryError as error:
        raise InputError(f"the reference query fails: {error}") from None


def _verdict(matches: bool) -> Verdict:
    return Verdict(float(matches), "the same result" if matches else "the rows differ")
