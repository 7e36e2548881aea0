"""Questions and their databases, made from a seed, in four levels, with disjoint train and test splits."""

import random
import re
import zlib
from collections.abc import Sequence

import sqlglot

from toolgym.data.sources import Row
from toolgym_tasks.sql.database import DUCKDB, SQLITE
from toolgym_tasks.sql.templates import KINDS, THEMES, Theme

LEVELS = (1, 2, 3, 4)
_TEST_SHARE = 4  # one question in this many
_NAMES = "Ada Bo Cleo Dev Eli Fay Gus Hana Ivo Jun Kit Lea Mo Nia Odo Pia Rex Sol Tam Uma".split()  # noqa: SIM905
_CITIES = ("Lyon", "Porto", "Ghent", "Turin", "Graz")


def make_problem(rng: random.Random, split: str, level: int | None = None, dialect: str = SQLITE) -> Row:
    """A hash of the question decides its split. The schema is always SQLite's."""
    level = level or rng.choice(LEVELS)
    kind = rng.choice(
        [kind for kind in KINDS if kind.level == level and (split == "test" or not kind.test_only)]
    )
    while True:
        theme = rng.choice(THEMES)
        low, names = rng.randint(20, 50), rng.sample(_NAMES, rng.randint(12, 20))
        words = {
            **theme.words,
            "label": rng.choice(theme.labels),
            "city": rng.choice(_CITIES),
            "who": rng.choice(names),
            "n": low,
            "high": low + rng.randint(5, 25),
            "k": rng.randint(2, 4),
            "year": rng.randint(2021, 2024),
        }
        question = kind.question.format(**words)
        if kind.test_only or (zlib.crc32(question.encode()) % _TEST_SHARE == 0) == (split == "test"):
            break
    answer = query = kind.query.format(**words)
    if dialect != SQLITE:
        # DuckDB does not know that a key decides the other columns.
        spelled = re.sub(r"GROUP BY (\w)\.id", r"\g<0>, \1.name", query) if dialect == DUCKDB else query
        answer = sqlglot.transpile(spelled, SQLITE, dialect, unsupported_level=sqlglot.ErrorLevel.IGNORE)[0]
    return {
        "question": question,
        "answer": answer,
        "schema": _script(theme, names, rng, needed=query),
        "kind": kind.name,
        "level": level,
    }


def _script(theme: Theme, names: list[str], rng: random.Random, needed: str) -> str:
    """Up to three tables: groups, their items, and the items' events. Only those that a question needs."""
    has_events = f"{theme.event}s " in needed
    has_groups = has_events or f"{theme.group}s " in needed
    group_count, item_count = rng.randint(4, 6), len(names)
    key = f", {theme.group}_id INTEGER NOT NULL REFERENCES {theme.group}s(id)" * has_groups
    items = [
        (
            number,
            name,
            rng.choice(theme.labels),
            rng.randint(15, 80),
            *[rng.randint(1, group_count - 1)] * has_groups,
        )
        for number, name in enumerate(names, 1)
    ]
    script = _table(
        f"{theme.item}s",
        f"name TEXT NOT NULL UNIQUE, {theme.sort} TEXT NOT NULL, {theme.size} INTEGER NOT NULL{key}",
        items,
    )
    if has_groups:
        groups = [
            (number, f"{name} House", rng.choice(_CITIES))
            for number, name in enumerate(rng.sample(_NAMES, group_count), 1)
        ]
        script = _table(f"{theme.group}s", "name TEXT NOT NULL UNIQUE, city TEXT NOT NULL", groups) + script
    if has_events:
        events = [
            (number, rng.randint(1, item_count - 2), _day(rng), rng.randint(5, 90)) for number in range(1, 41)
        ]
        owner = f"{theme.item}_id INTEGER NOT NULL REFERENCES {theme.item}s(id)"
        script += _table(
            f"{theme.event}s", f"{owner}, day TEXT NOT NULL, {theme.amount} INTEGER NOT NULL", events
        )
    return script


def _day(rng: random.Random) -> str:
    return f"{rng.randint(2021, 2024)}-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}"


def _table(name: str, columns: str, rows: Sequence[tuple[object, ...]]) -> str:
    values = ", ".join(map(repr, rows))
    return f"CREATE TABLE {name} (id INTEGER PRIMARY KEY, {columns});\nINSERT INTO {name} VALUES {values};\n"
