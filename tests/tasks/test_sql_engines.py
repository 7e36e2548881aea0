"""PostgreSQL and DuckDB tasks run on the real engines, which a query can neither change nor leave."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import unquote

import duckdb
import gymnasium as gym
import psutil
import psycopg
import pytest

from support import eventually
from toolgym import InfrastructureError, InputError
from toolgym.chat.calls import call_text
from toolgym.chat.markup import fenced
from toolgym_tasks.sql.engines.server import server_url
from toolgym_tasks.sql.syntax import without_schemas

CASES = [json.loads(line) for line in Path(__file__).with_name("sql_cases.jsonl").read_text().splitlines()]
LIBRARY = """
CREATE TYPE genre AS ENUM ('poem', 'novel', 'play');
CREATE SEQUENCE tickets;
CREATE TABLE book (id UUID PRIMARY KEY, title VARCHAR(12) NOT NULL UNIQUE, kind genre NOT NULL,
    price NUMERIC(8, 2) NOT NULL CHECK (price > 0), rare BOOLEAN NOT NULL, tags TEXT[]);
CREATE TABLE "Loan" (id INTEGER PRIMARY KEY, book UUID NOT NULL REFERENCES book (id), taken DATE NOT NULL,
    back DATE, noted TIMESTAMPTZ, state TEXT NOT NULL CHECK (state IN ('out', 'in')));
CREATE VIEW dear AS SELECT title, price FROM book WHERE price > 20;
INSERT INTO book VALUES ('00000000-0000-0000-0000-000000000001', 'Apples', 'poem', 9.5, true, ARRAY['a']),
    ('00000000-0000-0000-0000-000000000002', 'Bees', 'novel', 31, false, NULL);
INSERT INTO "Loan" VALUES
    (1, '00000000-0000-0000-0000-000000000001', '2023-01-05', '2023-03-20', '2023-01-05 10:00+00', 'in'),
    (2, '00000000-0000-0000-0000-000000000002', '2024-02-01', '2024-02-03', NULL, 'in');
"""
TITLES, LOANS = "SELECT title FROM book", 'SELECT id FROM "Loan"'
SAME = [
    (
        f"{LOANS} WHERE EXTRACT(YEAR FROM taken) = 2023",
        f"{LOANS} WHERE taken BETWEEN '2023-01-01' AND '2023-12-31'",
    ),
    (f"{LOANS} WHERE back - taken > 30", f"{LOANS} WHERE back >= taken + 31"),
    (f"{TITLES} WHERE title ILIKE 'a%'", f"{TITLES} WHERE lower(title) LIKE 'a%'"),
    (f"{TITLES} WHERE price > 20", "SELECT DISTINCT title FROM dear"),
    (f"{LOANS} WHERE state = 'in'", f"{LOANS} WHERE state <> 'out'"),
    (f"{TITLES} WHERE kind = 'poem'", f"{TITLES} WHERE kind NOT IN ('novel', 'play')"),
    ('SELECT COUNT(*) FROM "Loan"', 'SELECT COUNT(*) FROM "Loan" JOIN book ON book = book.id'),
    ('SELECT noted, id, id FROM "Loan" ORDER BY id DESC', 'SELECT noted, id, id FROM "Loan" ORDER BY -id'),
    ('SELECT now() - taken FROM "Loan"', 'SELECT CURRENT_TIMESTAMP - taken FROM "Loan"'),
    ("SELECT AVG(price) FROM book", "SELECT SUM(price)::float8 / COUNT(*) FROM book"),
]
DIFFERENT = [
    (f"{TITLES} WHERE title ILIKE 'A%'", f"{TITLES} WHERE title LIKE 'A%'"),
    (f"{TITLES} WHERE title LIKE 'A%'", f"{TITLES} WHERE title ILIKE 'A%'"),
    (f"{LOANS} WHERE back - taken > 30", f"{LOANS} WHERE back - taken >= 30"),
    (f"{LOANS} WHERE EXTRACT(YEAR FROM taken) = 2023", f"{LOANS} WHERE taken < '2024-01-01'"),
    (f"{LOANS} WHERE back > taken + INTERVAL '60 days'", f"{LOANS} WHERE back >= taken + INTERVAL '60 days'"),
    ("SELECT title FROM dear", f"{TITLES} WHERE price >= 20"),
    (f"{TITLES} WHERE kind = 'poem'", f"{TITLES} WHERE kind <> 'novel'"),
    (f"{TITLES} WHERE rare", "SELECT 'Apples'"),
    (f"{TITLES} ORDER BY price", f"{TITLES} ORDER BY title"),
]


def opened(reference="SELECT COUNT(*) FROM book", source=None, **settings):
    row = {"question": "q", "answer": reference, **(source or {"schema": LIBRARY})}
    env = gym.make("toolgym/SQL-v0", data=[row], max_turns=100, **settings)
    return env, env.reset()[0][-1]["content"]


def grade(reference, response, source=None, **settings):
    _, reward, _, _, info = opened(reference, source, **settings)[0].step(fenced(response, "sql"))
    return reward, info["reason"]


def ask(env, query):
    return env.step(call_text("sql", {"query": query}))[0][0]["content"]


@pytest.fixture
def own_database(sql_engine, tmp_path):
    """A user's database, and a function that reads it. On PostgreSQL the URL is a superuser's."""
    if sql_engine == "duckdb":
        with duckdb.connect(path := tmp_path / "library.duckdb") as connection:
            connection.execute(LIBRARY)
        return {"database": str(path)}, path.read_bytes
    with psycopg.connect(server_url(), autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {(name := f'own_{time.time_ns()}')}")
    with psycopg.connect(url := server_url().replace("/postgres?", f"/{name}?")) as connection:
        connection.execute(LIBRARY)

    def contents():
        queries = (
            "TABLE book",
            'TABLE "Loan"',
            "TABLE tickets",
            "SELECT count(*) FROM pg_class",
            "TABLE pg_largeobject",
        )
        with psycopg.connect(url) as connection:
            return [connection.execute(query).fetchall() for query in queries]

    return {"database": url}, contents


@pytest.mark.parametrize(("reference", "response"), SAME)
def test_a_right_query_passes(sql_engine, reference, response):
    assert grade(reference, response, dialect=sql_engine) == (1, "the same result")


@pytest.mark.parametrize(("reference", "response"), DIFFERENT)
def test_a_lucky_query_fails(sql_engine, reference, response):
    reward, reason = grade(reference, response, engine=sql_engine)
    assert (reward, reason.partition(";")[0]) == (0, "right on these rows only")


def is_valid(engine, case, query):
    """Whether the engine itself takes the schema and the query, with none of our code between."""
    if engine == "duckdb":
        connection = duckdb.connect(
            config={"enable_external_access": False, "autoinstall_known_extensions": False}
        )
    else:
        connection = psycopg.connect(server_url())
    try:
        connection.execute(case["schema"])
        connection.execute(query)
    except (duckdb.Error, psycopg.Error):
        return False
    finally:
        connection.close()
    return True


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=[f"{case['id']}-{case['kind']}" for case in CASES])
def test_labelled_cases_get_sqlite_s_verdicts(sql_engine, case):
    needed = [case["reference"], *[case["response"]] * case["correct"]]
    if not all(is_valid(sql_engine, case, query) for query in needed):
        pytest.skip("its SQL is SQLite's own")
    reward, reason = grade(
        case["reference"], case["response"], {"schema": case["schema"]}, engine=sql_engine, timeout=2
    )
    divides_exactly = sql_engine == "duckdb" and case["id"] == "sql-024"  # there, SUM / COUNT is the mean
    assert reward == (case["correct"] or divides_exactly), reason


@pytest.mark.long
def test_each_generated_kind_pays_its_answer(sql_engine):
    env = gym.make("toolgym/SQL-v0", split="test", engine=sql_engine)
    for index in {env.unwrapped.task_at(index)["kind"]: index for index in range(300)}.values():
        env.reset(options={"index": index})
        assert env.step(env.unwrapped.solution())[1] == 1, env.unwrapped.task["answer"]


def test_a_user_s_database_is_graded_on_variants_and_never_changed(sql_engine, own_database, tmp_path):
    source, contents = own_database
    before, secret = contents(), tmp_path / "secret.txt"
    secret.write_text("hidden")
    env, prompt = opened(source=source)
    assert "CREATE VIEW dear AS SELECT title, price FROM book" in prompt.replace("book.", "")
    assert ("PostgreSQL query" if sql_engine == "postgres" else "DuckDB query") in prompt
    assert ask(env, "SELECT title, price, rare FROM book ORDER BY 1 LIMIT 1").endswith("Apples | 9.5 | True")
    assert ask(env, "SELECT * FROM generate_series(1, 9999)").endswith("[only the first 20 rows are shown]")
    for query in (
        *(
            "DELETE FROM book",
            'DROP TABLE "Loan"',
            "CREATE TEMP TABLE t (n INT)",
            "SELECT nextval('tickets')",
        ),
        *('SELECT 1; COMMIT; DELETE FROM "Loan"', 'WITH gone AS (DELETE FROM "Loan" RETURNING 1) TABLE gone'),
        *("SELECT * INTO copied FROM book", f"COPY book TO '{tmp_path}/out.csv'", "SET threads = 8"),
        *(
            f"SELECT pg_read_file('{secret}')",
            f"SELECT ('{secret}'::text).pg_read_file",
            "SELECT lo_create(0)",
        ),
        *(f"FROM read_text('{secret}')", f"FROM '{secret}'", f"ATTACH '{tmp_path}/new.db'", "INSTALL httpfs"),
        *("SELECT set_config('role', 'none', false)", "SELECT query_to_xml('SELECT 1', true, true, '')"),
        *(r'SELECT U&"pg\005fls_dir"($$.$$)', "SELECT query FROM pg_stat_activity", "TABLE pg_authid"),
        *("FROM enable_logging()", "FROM \"query\" /**/ ('SELECT 1')"),
    ):
        assert ask(env, query).startswith("Error"), query
    qualified = f"SELECT title FROM {'public' if sql_engine == 'postgres' else 'main'}.book WHERE price > 20"
    assert grade("SELECT title FROM dear", qualified, source)[0] == 1
    assert grade("SELECT title FROM dear", "SELECT 'Bees'", source)[0] == 0
    assert grade("SELECT title FROM dear", "SELECT 'Bees'", source, match="bird")[0] == 1
    assert contents() == before
    assert {path.name for path in tmp_path.iterdir()} <= {"secret.txt", "library.duckdb"}


def test_a_slow_query_scores_nothing_and_the_next_is_graded(sql_engine):
    slow = "SELECT COUNT(*) FROM generate_series(1, 99999) a, generate_series(1, 99999) b WHERE random() < 2"
    assert grade(TITLES, slow, engine=sql_engine, timeout=0.3) == (0, "the query ran out of time")
    assert grade(TITLES, TITLES, engine=sql_engine)[0] == 1


def test_a_script_reaches_no_file(sql_engine, tmp_path):
    with pytest.raises(InputError, match=r"the schema cannot be \w+ in"):
        opened(source={"schema": f"{LIBRARY} COPY book TO '{tmp_path}/out.csv'"}, engine=sql_engine)
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize("sql_engine", ["postgres"], indirect=True)
def test_a_live_database_may_change_and_its_outage_is_no_reward(own_database):
    source, _ = own_database
    assert grade(TITLES, TITLES, source)[0] == 1
    with psycopg.connect(source["database"], autocommit=True) as admin:
        admin.execute("UPDATE book SET title = upper(title)")
        assert grade(TITLES, TITLES, source)[0] == 1
        others = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
        admin.execute(f"SELECT pg_terminate_backend(pid, 5000) {others}")
    with pytest.raises(InfrastructureError, match="failed"):
        grade(TITLES, TITLES, source)
    assert grade(TITLES, TITLES, source)[0] == 1


def test_a_password_is_in_no_message(postgres):
    url = server_url().replace("toolgym@/postgres", "toolgym:hunter2@/nowhere")
    with pytest.raises(InputError, match='"nowhere" does not exist') as error:
        opened(source={"database": url})
    assert "hunter2" not in str(error.value)


def test_the_server_ends_with_a_process_that_is_killed(postgres):
    program = (
        "from toolgym_tasks.sql.engines.server import server_url as url; print(url(), flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        folder = Path(unquote(child.stdout.readline().decode().partition("host=")[2].partition("&")[0]))
        server = psutil.Process(int((folder / "data/postmaster.pid").read_text().split()[0]))
        os.kill(child.pid, signal.SIGKILL)
    eventually(lambda: not folder.exists())
    assert (folder.exists(), server.is_running()) == (False, False)


def test_settings_that_contradict_each_other_are_refused(own_database):
    with pytest.raises(InputError, match="dialect=mysql does not apply"):
        opened(source=own_database[0], dialect="mysql")
    with pytest.raises(InputError, match="database, and engine=sqlite"):
        opened(source=own_database[0], engine="sqlite")


DATES = {
    "schema": "CREATE TABLE t (s TEXT, a DATE, b DATE, x REAL);"
    "INSERT INTO t VALUES ('Ab', '2023-01-31', '2023-03-02', 2.7)"
}


@pytest.mark.parametrize(
    "query",
    [
        "SELECT COUNT(*) FROM t WHERE s LIKE 'a%'",
        "SELECT COUNT(*) FROM t WHERE s NOT LIKE 'A_'",
        "SELECT COUNT(*) FROM t WHERE s ILIKE 'a%'",
        "SELECT EXTRACT(YEAR FROM a), EXTRACT(DOW FROM b) FROM t",
        "SELECT COUNT(*) FROM t WHERE a + INTERVAL '30 days' = b",
    ],
)
def test_a_transpiled_query_gives_what_postgres_gives(postgres, query):
    envs = (
        opened("SELECT 1", DATES, dialect="postgres", engine=engine)[0] for engine in ("sqlite", "postgres")
    )
    transpiled, real = (ask(env, query).splitlines()[1:] for env in envs)
    assert transpiled == real != []


@pytest.mark.parametrize(
    "part",
    [
        "b - a",
        "a + 1",
        "MAX(b) - MIN(a)",
        "a + INTERVAL '1 month'",
        "x::int",
        "s LIKE s",
        "EXTRACT(WEEK FROM a)",
    ],
)
def test_what_would_change_its_meaning_in_sqlite_is_refused(part):
    query, settings = f"SELECT {part} FROM t", {"dialect": "postgres", "engine": "sqlite"}
    assert "with the same meaning" in grade("SELECT 1", query, DATES, **settings)[1]
    with pytest.raises(InputError, match="the reference query cannot be run on SQLite"):
        grade(query, "SELECT 1", DATES, **settings)


def test_only_a_schema_s_name_is_taken_from_a_query():
    def plain(sql):
        return " ".join(without_schemas(sql, "duckdb", {("main", "t"), ("db", "main", "t")}).split())

    assert plain("SELECT 'main.t' FROM \"main\" . t") == "SELECT 'main.t' FROM t"
    assert plain("SELECT main.t FROM main.t AS main") == "SELECT main.t FROM t AS main"
    assert plain("SELECT main.t.n, main.f(1) FROM db.main.t, x.t") == "SELECT t.n, main.f(1) FROM t, x.t"


SCHEMAS = {
    "schema": """
    CREATE TABLE item (id INT PRIMARY KEY); INSERT INTO item VALUES (1);
    CREATE SCHEMA old; CREATE TABLE old.item (id INT PRIMARY KEY, note TEXT);
    INSERT INTO old.item VALUES (1, '');
    CREATE SCHEMA shop; CREATE TABLE shop.shop (id INT PRIMARY KEY, size INT NOT NULL);
    CREATE TABLE shop.sale (id INT PRIMARY KEY, shop INT NOT NULL REFERENCES shop.shop (id));
    CREATE VIEW shop.big AS SELECT id FROM shop.shop WHERE size > 5;
    INSERT INTO shop.shop VALUES (1, 9), (2, 3); INSERT INTO shop.sale VALUES (1, 1);"""
}


@pytest.mark.parametrize(
    ("reference", "response", "reward"),
    [
        ("SELECT id FROM shop.big", "SELECT shop.id FROM shop.shop WHERE size >= 6", 1),
        ("SELECT id FROM shop.big", "SELECT id FROM shop.shop WHERE size >= 5", 0),
        ("SELECT id FROM shop.sale", "SELECT s.id FROM shop.sale s JOIN shop.shop ON s.shop = shop.id", 1),
        ("SELECT id FROM shop.sale", "SELECT 1", 0),
        ("SELECT id FROM item", "SELECT id FROM old.item", 0),
    ],
)
def test_tables_off_the_search_path_are_varied(sql_engine, reference, response, reward):
    earned, reason = grade(reference, response, SCHEMAS, engine=sql_engine)
    assert (earned, reason.partition(";")[0]) == (
        reward,
        "the same result" if reward else "right on these rows only",
    )


def test_a_table_with_a_namesake_is_shown_and_needs_match_rows(sql_engine):
    query = "SELECT note FROM old.item"
    assert "CREATE TABLE old.item (id" in opened(query, SCHEMAS, engine=sql_engine)[1].replace('"', "")
    with pytest.raises(InputError, match=r"old\.item cannot be varied"):
        grade(query, query, SCHEMAS, engine=sql_engine)
    assert grade(query, query, SCHEMAS, engine=sql_engine, match="rows")[0] == 1
