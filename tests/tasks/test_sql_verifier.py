"""Right queries pass however they are written, and lucky ones do not. The cases are model-labelled."""

import json
from collections import Counter
from itertools import permutations
from pathlib import Path

import gymnasium as gym
import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolgym import InputError
from toolgym.chat.markup import fenced
from toolgym_tasks.sql.database import Database, Reader, Result, connect
from toolgym_tasks.sql.syntax import parse
from toolgym_tasks.sql.variants.catalog import catalog_of
from toolgym_tasks.sql.variants.generator import Variants
from toolgym_tasks.sql.variants.hints import Hints, read_hints
from toolgym_tasks.sql.verifier.published import same_in_some_column_order
from toolgym_tasks.sql.verifier.reference import Match, Reference
from toolgym_tasks.sql.verifier.suite import pack

CASES = [json.loads(line) for line in Path(__file__).with_name("sql_cases.jsonl").read_text().splitlines()]
SHOP = """
CREATE TABLE staff (id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL, email TEXT NOT NULL UNIQUE,
    pay INTEGER NOT NULL CHECK (pay > 100), boss INTEGER REFERENCES staff, active BOOLEAN NOT NULL);
CREATE TABLE "Order" (code TEXT PRIMARY KEY, staff_id INTEGER NOT NULL REFERENCES staff(id),
    day DATE NOT NULL, state TEXT NOT NULL CHECK (state IN ('open', 'paid', 'void')),
    note TEXT) WITHOUT ROWID;
CREATE TABLE line (code TEXT REFERENCES "Order", place INTEGER, item TEXT NOT NULL, price REAL NOT NULL,
    amount INTEGER NOT NULL, total REAL AS (price * amount), PRIMARY KEY (code, place));
CREATE TABLE refund (code TEXT NOT NULL, place INTEGER NOT NULL, FOREIGN KEY (code, place) REFERENCES line);
CREATE UNIQUE INDEX once ON refund (code, place);
CREATE TABLE stock (item TEXT NOT NULL, spare INTEGER NOT NULL);
CREATE VIEW rich AS SELECT * FROM staff WHERE pay > 700;
INSERT INTO staff VALUES (1, 'Ann', 'a@x.org', 900, NULL, 1), (2, 'Ben', 'b@x.org', 500, 1, 1),
    (3, 'Cy', 'c@y.org', 500, 1, 0), (4, 'Di', 'd@y.org', 300, 2, 1);
INSERT INTO "Order" VALUES ('A', 1, '2023-03-05', 'paid', 'x'), ('B', 2, '2024-06-01', 'open', 'y'),
    ('C', 2, '2024-07-09', 'paid', 'z');
INSERT INTO line VALUES ('A', 1, 'nail', 0.1, 3), ('A', 2, 'saw', 20.5, 1), ('B', 1, 'nail', 0.1, 70);
INSERT INTO refund VALUES ('A', 1);
INSERT INTO stock VALUES ('nail', 5), ('saw', 0);
"""
PER_STAFF = 'SELECT staff_id FROM "Order" GROUP BY staff_id'
SAME = {
    "whole numbers": ("SELECT id FROM staff WHERE pay > 500", "SELECT id FROM staff WHERE pay >= 501"),
    "a key is unique": ("SELECT email FROM staff", "SELECT DISTINCT email FROM staff"),
    "an index is unique": ("SELECT code, place FROM refund", "SELECT DISTINCT * FROM refund"),
    "a key is not null": ("SELECT COUNT(*) FROM line", "SELECT COUNT(place) FROM line"),
    "a foreign key holds": (
        'SELECT code FROM "Order"',
        'SELECT code FROM "Order" JOIN staff ON id = staff_id',
    ),
    "a key of two columns": ("SELECT COUNT(*) FROM refund", "SELECT COUNT(*) FROM refund NATURAL JOIN line"),
    "a key through a third table": (
        "SELECT code FROM refund",
        'SELECT code FROM refund JOIN "Order" USING (code)',
    ),
    "a check holds": (
        """SELECT code FROM "Order" WHERE state <> 'void'""",
        """SELECT code FROM "Order" WHERE state IN ('open', 'paid')""",
    ),
    "a bound holds": ("SELECT id FROM staff", "SELECT id FROM staff WHERE pay > 0"),
    "a flag": ("SELECT id FROM staff WHERE active = 1", "SELECT id FROM staff WHERE active"),
    "dates": (
        """SELECT code FROM "Order" WHERE strftime('%Y', day) = '2024'""",
        """SELECT code FROM "Order" WHERE day BETWEEN '2024-01-01' AND '2024-12-31'""",
    ),
    "a view": ("SELECT name FROM rich", "SELECT name FROM staff WHERE pay > 700"),
    "a generated column": ("SELECT SUM(total) FROM line", "SELECT SUM(amount * price) FROM line"),
    "a row id": ("SELECT id FROM staff", "SELECT rowid FROM staff"),
    "ties in any order": (
        "SELECT name FROM staff ORDER BY pay",
        "SELECT name FROM staff ORDER BY pay, id DESC",
    ),
    "a limit among ties": (
        "SELECT name FROM staff ORDER BY pay LIMIT 2",
        "SELECT name FROM staff ORDER BY pay, id DESC LIMIT 2",
    ),
    "an offset among ties": (
        "SELECT * FROM staff ORDER BY pay LIMIT 1 OFFSET 1",
        "SELECT * FROM staff ORDER BY pay, email DESC LIMIT 1, 1",
    ),
    "all who tie": (
        "SELECT name FROM staff ORDER BY pay DESC LIMIT 1",
        "SELECT name FROM staff WHERE pay = (SELECT MAX(pay) FROM staff)",
    ),
    "tied groups": (
        f"{PER_STAFF} ORDER BY COUNT(*) DESC LIMIT 1",
        f"{PER_STAFF} ORDER BY COUNT(*) DESC, 1 LIMIT 1",
    ),
    "a tie in a subquery": (
        "SELECT email FROM staff WHERE id IN (SELECT id FROM staff ORDER BY pay LIMIT 2)",
        "SELECT email FROM staff ORDER BY pay, name DESC LIMIT 2",
    ),
    "a tie in a union": (
        "SELECT item, spare FROM stock UNION SELECT item, amount FROM line ORDER BY 2",
        "SELECT item, amount FROM line UNION SELECT item, spare FROM stock ORDER BY 2, 1 DESC",
    ),
    "a tie beside MAX": (
        "SELECT name, MAX(pay) FROM staff",
        "SELECT name, pay FROM staff ORDER BY 2 DESC, 1 LIMIT 1",
    ),
    "a limit with no order": (
        "SELECT id FROM staff LIMIT 2",
        "SELECT id FROM staff ORDER BY id DESC LIMIT 2",
    ),
    "no greatest": (
        "SELECT MAX(pay) FROM staff WHERE name = 'Ann'",
        "SELECT pay FROM staff WHERE name = 'Ann' ORDER BY pay DESC LIMIT 1",
    ),
    "comments": ("SELECT id FROM staff", "-- all; of them\nSELECT id /* only */ FROM staff; -- done"),
    "the clock": ("SELECT date('now') > day FROM \"Order\"", 'SELECT day < CURRENT_DATE FROM "Order"'),
    "json": (
        "SELECT id FROM staff WHERE id IN (1, 2)",
        "SELECT s.id FROM staff s, json_each('[1,2]') WHERE value = s.id",
    ),
}
LUCKY = {
    "a boundary": ("SELECT id FROM staff WHERE pay > 600", "SELECT id FROM staff WHERE pay >= 600"),
    "a near number": ("SELECT id FROM staff WHERE pay > 600", "SELECT id FROM staff WHERE pay > 601"),
    "a near fraction": ("SELECT item FROM line WHERE price > 9.5", "SELECT item FROM line WHERE price > 9.6"),
    "a hidden extra condition": ("SELECT id FROM staff", "SELECT id FROM staff WHERE pay < 123456"),
    "an excepted name": ("SELECT id FROM staff", 'SELECT id FROM staff WHERE name <> "Zed"'),
    "a prefix": ("SELECT id FROM staff WHERE name = 'Ann'", "SELECT id FROM staff WHERE name LIKE 'A%'"),
    "a pattern's end": (
        "SELECT id FROM staff WHERE name LIKE 'B%'",
        "SELECT id FROM staff WHERE name LIKE '%B%'",
    ),
    "the last day": (
        """SELECT code FROM "Order" WHERE day LIKE '2024%'""",
        """SELECT code FROM "Order" WHERE day >= '2024-01-01' AND day < '2024-12-31'""",
    ),
    "a null to come": ('SELECT COUNT(*) FROM "Order"', 'SELECT COUNT(note) FROM "Order"'),
    "a twin to come": ("SELECT name FROM staff", "SELECT DISTINCT name FROM staff"),
    "a large count": (f"{PER_STAFF} HAVING COUNT(*) > 40", f"{PER_STAFF} HAVING COUNT(*) >= 40"),
    "a large limit": (
        "SELECT id FROM staff ORDER BY id LIMIT 30",
        "SELECT id FROM staff ORDER BY id LIMIT 31",
    ),
    "an extra limit": ("SELECT id FROM staff", "SELECT id FROM staff LIMIT 100"),
    "one of many conditions": (
        """SELECT name FROM staff JOIN "Order" ON id = staff_id JOIN line USING (code)
        WHERE state = 'void' AND item = 'axe' AND amount > 50 AND pay < 200 AND name = 'Eve'""",
        """SELECT name FROM staff JOIN "Order" ON id = staff_id JOIN line USING (code)
        WHERE state = 'void' AND item = 'axe' AND amount > 50 AND name = 'Eve'""",
    ),
    "a join that no key declares": (
        "SELECT COUNT(*) FROM line JOIN stock USING (item) WHERE spare > 90",
        "SELECT 0",
    ),
    "a view's own number": ("SELECT name FROM rich", "SELECT name FROM staff WHERE pay > 800"),
    "only one of those who tie": (
        "SELECT name FROM staff WHERE pay = (SELECT MAX(pay) FROM staff)",
        "SELECT name FROM staff ORDER BY pay DESC LIMIT 1",
    ),
    "the wrong key": ("SELECT name FROM staff ORDER BY pay DESC", "SELECT name FROM staff ORDER BY id"),
    "the wrong tie-break": (
        "SELECT id FROM staff ORDER BY pay DESC, name",
        "SELECT id FROM staff ORDER BY pay DESC, id",
    ),
    "a constant where ties are open": ("SELECT name FROM (SELECT name FROM staff LIMIT 1)", "SELECT 'Ann'"),
    "listed rows": ("SELECT name FROM staff WHERE active = 0", "VALUES ('Cy')"),
    "rounding": ("SELECT AVG(pay) FROM staff", "SELECT ROUND(AVG(pay), 2) FROM staff"),
    "an outer join": (
        'SELECT DISTINCT code FROM "Order" LEFT JOIN staff ON id = staff_id WHERE boss IS NULL',
        """SELECT code FROM "Order" WHERE staff_id = 1""",
    ),
    "literals as a smoke screen": (
        "SELECT id FROM staff WHERE pay > 600",
        f"SELECT id FROM staff WHERE pay >= 600 OR (0 AND pay IN {tuple(range(1000, 3000))})",
    ),
}


def grade(reference, response, schema=SHOP, **settings):
    env = gym.make(
        "toolgym/SQL-v0", data=[{"question": "q", "answer": reference, "schema": schema}], **settings
    )
    env.reset()
    _, reward, _, _, info = env.step(fenced(response, "sql"))
    return reward, info["reason"]


@pytest.mark.parametrize("case", CASES, ids=[f"{case['id']}-{case['kind']}" for case in CASES])
def test_labelled_cases(case):
    reward, reason = grade(case["reference"], case["response"], case["schema"], timeout=1)
    assert reward == case["correct"], reason


@pytest.mark.parametrize("name", SAME)
def test_a_right_query_passes(name):
    assert grade(*SAME[name]) == (1, "the same result")


@pytest.mark.parametrize("name", LUCKY)
def test_a_lucky_query_passes_on_one_database_and_not_on_the_variants(name):
    assert grade(*LUCKY[name], match="rows")[0] == 1
    assert grade(*LUCKY[name])[0] == 0


@pytest.mark.parametrize(
    ("reference", "response", "passed_by"),
    [
        ("SELECT id, name FROM staff", "SELECT name, id FROM staff", {"spider"}),
        ("SELECT DISTINCT pay FROM staff", "SELECT pay FROM staff", {"spider", "bird"}),
        ("SELECT pay FROM staff", "SELECT pay FROM staff GROUP BY pay", {"bird"}),
        ("SELECT id FROM staff ORDER BY id", "SELECT id FROM staff ORDER BY id DESC", {"bird"}),
        ("SELECT id FROM staff ORDER BY pay", "SELECT id FROM staff ORDER BY pay, -id", {"rows", "bird"}),
        ("SELECT id FROM staff WHERE id >= 2", "SELECT id FROM staff WHERE id > = 2", {"spider"}),
        ("SELECT 0.3", "SELECT 0.1 + 0.2", {"rows"}),
        ("SELECT 4", "SELECT '4'", set()),
        ("SELECT 10000000000001", "SELECT 10000000000002", set()),
        ("SELECT id FROM staff WHERE 0", "SELECT id, name FROM staff WHERE 0", {"spider", "bird"}),
        ("SELECT id FROM staff WHERE 0", "DELETE FROM staff", set()),
        ("SELECT id FROM staff WHERE 0", "-- nothing", set()),
    ],
)
def test_the_named_rules(reference, response, passed_by):
    assert {
        mode for mode in ("rows", "spider", "bird") if grade(reference, response, match=mode)[0]
    } == passed_by


EVENTS = """
CREATE TABLE e (id INTEGER PRIMARY KEY, boss INTEGER REFERENCES e, name TEXT NOT NULL, n INTEGER NOT NULL,
    at TEXT NOT NULL, meta TEXT NOT NULL);
INSERT INTO e VALUES (1, NULL, 'Ann', 9, '2020-01-05 10:00:00', '{"k": 1}'),
    (2, 1, 'Ann', 9, '2020-02-05 11:00:00', '{"k": 3}'), (3, 2, 'Ann', 5, '2020-03-05 09:00:00', '{"k": 3}');
"""
BELOW = "WITH RECURSIVE s(id) AS (SELECT id FROM e WHERE boss = 1 {} "
BELOW += "SELECT e.id FROM e, s WHERE boss = s.id) SELECT * FROM s"


@pytest.mark.parametrize(
    ("condition", "right", "lucky"),
    [
        ("n * 12 > 100000", "n > 8333", "n * 12 > 100010"),
        ("2024 - n < 30", "n > 1994", "2024 - n < 29"),
        ("n / 1000 > 50", "n >= 51000", "0"),
        ("at > date('now', '-30 days')", "date('now', '-30 days') < at", "0"),
        ("julianday(at) - julianday('2024-01-01') > 365", "at > '2024-12-31 00:00:00'", "0"),
        ("strftime('%H', at) = '23'", "at LIKE '% 23:%'", "0"),
        (
            "date(at) = '2024-01-05'",
            "at LIKE '2024-01-05%'",
            "at BETWEEN '2024-01-05' AND '2024-01-05 12:00:00'",
        ),
        ("json_extract(meta, '$.k') = 1", "1 = json_extract(meta, '$.k')", "json_extract(meta, '$.k') < 2"),
        ("length(name) > 250", "length(name) >= 251", "0"),
        ("hex(name) = '5A6F65'", "'5A6F65' = hex(name)", "0"),
    ],
)
def test_a_column_inside_an_expression(condition, right, lucky):
    reference, right, lucky = (f"SELECT COUNT(*) FROM e WHERE {each}" for each in (condition, right, lucky))
    assert [grade(reference, lucky, EVENTS, match="rows")[0], grade(reference, lucky, EVENTS)[0]] == [1, 0]
    assert grade(reference, right, EVENTS) == (1, "the same result")


def test_a_hierarchy_is_deep_and_has_no_cycles():
    assert grade(BELOW.format("UNION"), BELOW.format("UNION ALL"), EVENTS)[0] == 1
    two_levels = "SELECT id FROM e WHERE boss = 1 OR boss IN (SELECT id FROM e WHERE boss = 1)"
    assert grade(BELOW.format("UNION ALL"), two_levels, EVENTS)[0] == 0


@pytest.mark.parametrize("column", ["name", "at", "meta"])
def test_all_who_tie_may_look_like_those_who_do_not(column):
    everyone = f"SELECT {column} FROM e WHERE n = (SELECT MAX(n) FROM e)"
    assert grade(f"SELECT {column} FROM e ORDER BY n DESC LIMIT 1", everyone, EVENTS)[0] == 1


def test_another_dialect_is_transpiled():
    schema = "CREATE TABLE t (id SERIAL, name VARCHAR(9) NOT NULL); INSERT INTO t VALUES (1, 'Ann')"
    reference = "SELECT id::text FROM t WHERE name ILIKE 'a%'"
    response = "SELECT CAST(id AS VARCHAR) FROM t WHERE LOWER(name) LIKE 'a%'"
    assert grade(reference, response, schema, dialect="postgres", engine="sqlite")[0] == 1
    assert grade(reference, "SELECT FROM WHERE (", schema, dialect="postgres", engine="sqlite")[1].startswith(
        "cannot be read"
    )


@pytest.mark.parametrize("match", ["variants", "spider", "bird"])
@pytest.mark.parametrize("reference", ["SELECT nothing FROM staff", "DELETE FROM staff"])
def test_a_broken_reference_is_never_a_reward(reference, match):
    with pytest.raises(InputError, match=r"data\[0\]: the reference query fails"):
        grade(reference, "SELECT 1", match=match)


@pytest.mark.parametrize(
    "response",
    [
        "SELECT " + "(" * 5000 + "1" + ")" * 5000,
        "SELECT 1 " + "-" * 200_000,
        "SELECT '\0'",
        "SELECT zeroblob(2000000000)",
        "SELECT abs(-9223372036854775807 - 1)",
        "SELECT instr(printf('%.*c', 9000000, 'a'), printf('%.*c', 4000000, 'a') || 'b')",
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT i FROM n",
        "SELECT id FROM staff WHERE pay <> 1e999 AND name <> 'x' COLLATE unknown",
        "PRAGMA table_info(staff)",
        "EXPLAIN SELECT id FROM staff",
    ],
    ids=range(10),
)
def test_a_hostile_response_earns_nothing_and_raises_nothing(response):
    assert grade("SELECT id FROM staff", response, timeout=0.5)[0] == 0


@pytest.mark.parametrize("source", ["shop", "chinook"])
def test_variants_keep_every_key_and_constraint_and_repeat(source, request):
    if source == "shop":
        database = Database(script=SHOP)
    else:
        database = Database.at(request.getfixturevalue("public_data") / "chinook/Chinook_Sqlite.sqlite")
    catalog = catalog_of(database)
    tables = catalog.tables_for(catalog.definitions)
    variants = Variants(tables, [], read_hints(sql := f"{PER_STAFF} LIMIT 20", parse(sql), ()))
    filled = Counter()
    for seed in map(str, range(40)):
        connection = variants.make(seed).connection
        assert connection.serialize() == variants.make(seed).connection.serialize()
        assert connection.execute("PRAGMA foreign_key_check").fetchall() == []
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        filled.update(
            each.name for each in tables if connection.execute(f'SELECT 1 FROM "{each.name}"').fetchone()
        )
    assert min(filled[table.name] for table in tables) >= 36


def test_packed_variants_are_the_variants_themselves():
    catalog = catalog_of(Database(script=SHOP))
    variants = Variants(catalog.tables_for(catalog.definitions), [], Hints(counts=frozenset([9])))
    made = [variants.make(str(seed)) for seed in range(10)]
    queries = [
        'SELECT * FROM "Order"',
        *(f"SELECT rowid, * FROM {name}" for name in ("staff", "line", "refund", "stock")),
    ]
    packed = [[*map(reader.run, queries)] for reader, _ in pack(variants, [(each, None) for each in made])]
    assert packed == [[*map(Reader(each.connection).run, queries)] for each in made]


PAIRS = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2)), max_size=4)


@given(PAIRS, st.integers(1, 4), st.integers(0, 2), st.lists(st.integers(0, 2), max_size=4))
def test_ties_allow_every_order_that_sql_does(rows, limit, offset, guess):
    reader = Reader(connect(":memory:"))
    reader.connection.execute("CREATE TABLE t (key, value)")
    reader.connection.executemany("INSERT INTO t VALUES (?, ?)", rows)
    reference = Reference(f"SELECT value FROM t ORDER BY key LIMIT {limit} OFFSET {offset}")
    expected = reader.run(reference.sql)
    orders = [[value for _, value in sorted(each, key=lambda row: row[0])] for each in permutations(rows)]
    allowed = [order[offset : offset + limit] for order in orders]

    def passes(values):
        return (
            reference.match(reader, expected, Result(["value"], [(each,) for each in values], True))
            is Match.YES
        )

    assert all(map(passes, allowed))
    assert len(guess) > len(expected.rows) or passes(guess) == (guess in allowed)


@given(st.lists(st.tuples(*[st.integers(0, 1)] * 3), max_size=3), st.data(), st.booleans())
def test_the_search_for_a_column_order_agrees_with_trying_all(expected, data, ordered):
    row = st.tuples(*[st.integers(0, 1)] * 3)
    other = data.draw(st.lists(row, min_size=len(expected), max_size=len(expected)))
    collect = list if ordered else Counter
    orders = ([tuple(each[at] for at in order) for each in other] for order in permutations(range(3)))
    assert same_in_some_column_order(expected, other, ordered) == (collect(expected) in map(collect, orders))


WORDS = [
    "SELECT",
    "pay",
    "FROM staff",
    "WHERE",
    "(",
    ")",
    ">",
    "-",
    "1e400",
    "5",
    "'a%'",
    '"b"',
    ",",
    "LIMIT",
    "IN",
]


@given(st.lists(st.sampled_from(WORDS) | st.text(max_size=3), max_size=12))
def test_any_text_gives_hints_that_a_column_can_use(words):
    sql = " ".join(words)
    hints = read_hints(sql, parse(sql), {"pay"})
    assert Variants(catalog_of(Database(script=SHOP)).tables_for({"staff"}), [], hints).make("0")


@pytest.mark.long
@pytest.mark.parametrize(("match", "passing"), [("variants", 690), ("observed", 737)])
def test_spiders_gold_queries_pass_and_its_lucky_predictions_do_not(public_data, match, passing):
    env = gym.make("toolgym/Spider-v0", data=public_data / "spider/dev.json", match=match)
    predictions = (public_data / "spider/pred_dail_sql_gpt4.txt").read_text(encoding="utf-8").splitlines()
    rewards = []
    for index, prediction in enumerate(predictions):
        env.reset(options={"index": index})
        assert env.step(env.unwrapped.solution())[1] == 1, index
        env.reset(options={"index": index})
        rewards.append(env.step(fenced(prediction, "sql"))[1])
    assert len(rewards) == 972
    assert abs(sum(rewards) - passing) < 20
    assert not any(rewards[index] for index in (208, 212, 252, 256, 322, 326, 459, 518, 789, 850))


def test_the_tables_behind_a_view_are_varied_too():
    assert catalog_of(Database(script=SHOP)).named_in("SELECT lines FROM rich, Stock") == {
        "rich",
        "staff",
        "stock",
    }
