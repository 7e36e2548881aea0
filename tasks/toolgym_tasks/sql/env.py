"""The env of every SQL task."""

import functools
import importlib.util
import logging
import os
import re
import sqlite3
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from toolgym import InputError, Task, Turn, Verdict
from toolgym.arguments import Count, Flag, Seconds, checked
from toolgym.chat.markup import fenced, inert, last_fence, last_tag
from toolgym.chat.messages import Message
from toolgym.data.fields import own_prompt
from toolgym.data.load import Data
from toolgym.data.sources import CHECKED_AT_ONCE, Row, Rows
from toolgym.data.task import BadRow
from toolgym.errors import install_command, require_choice, require_extra
from toolgym.tools.toolbox import ToolError
from toolgym_tasks.levels import generated_unless
from toolgym_tasks.python_tool import PythonToolEnv
from toolgym_tasks.sql.database import DUCKDB, ENGINES, MEMORY_BYTES, POSTGRES, SQLITE, Database
from toolgym_tasks.sql.engines.server import binaries, server_url
from toolgym_tasks.sql.explore import schema_of, script_in_sqlite, show_rows
from toolgym_tasks.sql.problems import LEVELS, make_problem
from toolgym_tasks.sql.syntax import DIALECTS
from toolgym_tasks.sql.verifier.judge import judge
from toolgym_tasks.sql.verifier.published import judge_as_bird, judge_as_spider
from toolgym_tasks.workers.pool import LimitError, Pool

logger = logging.getLogger(__name__)

INSTRUCTION = "Answer with one {dialect} query in a ```sql block."
_LIBRARIES = {DUCKDB: "duckdb", POSTGRES: "psycopg"}
_NAMES = {SQLITE: "SQLite", DUCKDB: "DuckDB", POSTGRES: "PostgreSQL"}
_URL = re.compile(r"\s*postgres(?:ql)?(?:\+\w+)?://", re.IGNORECASE)
_LANGUAGE = re.compile(r"\w*sql\w*|postgres|duckdb", re.IGNORECASE)
_EXAMPLE = (
    "CREATE TABLE films (id INTEGER PRIMARY KEY, title TEXT NOT NULL, minutes INTEGER NOT NULL);",
    "List the title of films whose minutes is at least 90.",
    "SELECT title FROM films WHERE minutes >= 90",
)
_JUDGES: dict[str, Callable[..., Verdict]] = {
    "variants": functools.partial(judge, vary=True),
    "observed": functools.partial(judge, vary=True, observed=True),
    "rows": functools.partial(judge, vary=False),
    "spider": judge_as_spider,
    "bird": judge_as_bird,
}
# Where Spider's, BIRD's and SkyRL's downloads keep `<db_id>/<db_id>.sqlite`.
_FOLDERS = (".", "database", "test_database", "dev_databases", "train_databases")
_SKYRL_FOLDERS = {
    "spider": "spider/database",
    "bird": "bird/train/train_databases",
    "synsql": "SynSQL-2.5M/databases",
}


def _prepare_worker() -> None:
    sqlite3.connect(":memory:").execute(f"PRAGMA hard_heap_limit = {MEMORY_BYTES}")
    logging.getLogger("sqlglot").setLevel(logging.ERROR)  # its warnings would print the model's text


POOL = Pool("SQL", prepare=_prepare_worker)


def _fenced_answer(task: Task) -> str:
    return fenced(task["answer"], "sql")


class SQLEnv(PythonToolEnv):
    """Questions about a database in four levels, or your own rows of `question`, `answer` and `database`.

    Args:
        level: 1 to 4, for generated questions. By default, all levels.
        databases: The folder that rows' databases are in. By default the data file's, or the working folder.
        match: "variants", "observed", "rows", "spider" or "bird".
        dialect: The dialect of the model's queries, and of the rows' answers and schemas.
        engine: What runs a row's `schema`: "sqlite", "duckdb" or "postgres". By default the dialect's own,
            if it is installed. A row's `database` runs on the engine whose file or URL it is.
        timeout: Seconds of CPU time for a query, or on PostgreSQL of waiting.
        max_rows: How many rows the tool shows.
        example: Open with a worked example, which small models need. By default, for generated questions.
    """

    _as_generated: Mapping[str, Any] = {"example": True}

    @checked
    def __init__(
        self,
        data: Data | None = None,
        *,
        level: int | None = None,
        databases: str | os.PathLike[str] | None = None,
        match: str = "variants",
        dialect: str = SQLITE,
        engine: str | None = None,
        timeout: Seconds = 5.0,
        max_rows: Count = 20,
        example: Flag | None = None,
        instruction: str = INSTRUCTION,
        **kwargs: Any,
    ) -> None:
        self._match = require_choice("match", match, _JUDGES)
        self._dialect = require_choice("dialect", dialect, DIALECTS)
        self._engine = engine and require_choice("engine", engine, ENGINES)
        if self._engine and self._engine != SQLITE:
            self._dialect = dialect = _own_dialect(dialect, self._engine, "engine")
            _require_library(self._engine)
        self._is_generated = data is None
        self._timeout = timeout
        self._max_rows = max_rows
        self._instruction = instruction
        self._example = data is None if example is None else example
        self._database = Database()
        generate = functools.partial(make_problem, dialect=dialect)
        defaults: dict[str, Any] = {"verifier": self._verify, "solution": _fenced_answer}
        tools = [self.sql, *kwargs.pop("tools", ())]
        super().__init__(generated_unless(data, level, LEVELS, generate), tools=tools, **defaults | kwargs)
        file = self._tasks.file if isinstance(self._tasks, Rows) else None
        beside_data = [*([file.parent] if file else []), Path.cwd()]
        self._roots = (
            [Path(databases).expanduser().absolute()] if databases else list(dict.fromkeys(beside_data))
        )
        if isinstance(self._tasks, Rows):
            self._tasks.derive(_require_databases, *self._roots)

    @classmethod
    def read_row(cls, row: Task) -> Row:
        if not any(row.get(name) for name in ("database", "db_id", "schema")):
            raise InputError(
                f"{row.origin} needs a 'database' (a path or URL), a 'db_id' or a 'schema' (a script)"
            )
        return {**row, "question": row.text("question"), "answer": row.text("answer", "query", "sql")}

    def begin(self, task: Task) -> str | list[Message]:
        try:
            self._database = self._database_of(task)
            schema = _schema(self._database)
        except InputError as error:
            raise InputError(f"{task.origin}: {str(error).removeprefix(task.origin + ': ')}") from error
        hint = f"Hint: {task['evidence']}" if task.get("evidence") else ""
        example = [self._asked(*_EXAMPLE[:2]), {"role": "assistant", "content": fenced(_EXAMPLE[2], "sql")}]
        return own_prompt(task) or [*example * self._example, self._asked(schema, task["question"], hint)]

    def sql(self, query: str) -> str:
        """Run a read-only query, and see its first rows."""
        try:
            text, failed = POOL.call(
                show_rows, self._database, query, self._dialect, self._max_rows, self._timeout
            )
        except LimitError:
            text, failed = f"stopped after {self._timeout:g} s", True
        if failed:
            raise ToolError(inert(text))
        return inert(text)

    def respond(self, response: str) -> Turn:
        """Also answer a <sql> tag, which SkyRL's prompts ask for in place of a tool call."""
        if own_prompt(self.task) and "<solution>" not in response and (query := last_tag(response, "sql")):
            try:
                return Turn(f"<observation>{self.sql(query)}</observation>")
            except ToolError as error:
                return Turn(f"<observation>Error: {error}</observation>")
        return super().respond(response)

    def _database_of(self, task: Task) -> Database:
        if url := _url_of(task):
            database = Database(engine=POSTGRES, url=url)
        elif _names_a_file(task):
            database = Database.at(find_database(task, self._roots))
        else:
            engine = self._engine or _installed_engine(self._dialect)
            # Generated schemas are written so that all three engines read them.
            dialect = SQLITE if self._is_generated or engine != SQLITE else self._dialect
            script = _in_sqlite(task.text("schema"), dialect)
            return Database(script=script, engine=engine, url=server_url() if engine == POSTGRES else "")
        if self._engine not in (None, database.engine):
            raise InputError(
                f"{database.name} is a {_NAMES[database.engine]} database, and engine={self._engine}"
            )
        if database.engine != SQLITE:
            _own_dialect(self._dialect, database.engine, database.name)
            _require_library(database.engine)
        return database

    def _asked(self, schema: str, *lines: str) -> Message:
        engine = self._database.engine
        name = _NAMES[engine] if engine != SQLITE or self._dialect == SQLITE else self._dialect
        parts = fenced(inert(schema), "sql"), *lines, self._instruction.replace("{dialect}", name)
        return {"role": "user", "content": "\n".join(filter(None, parts))}

    def _verify(self, response: str, task: Task) -> Verdict:
        tagged = last_tag(response, "solution") if own_prompt(task) else None
        if (query := last_fence(tagged or response, _LANGUAGE) or tagged) is None:
            return Verdict(0.0, "no SQL code block")
        arguments = self._database, task["answer"], query, self._dialect, self._timeout
        try:
            return POOL.call(_JUDGES[self._match], *arguments, topic=task["answer"])
        except LimitError:
            return Verdict(0.0, "the query ran out of time")
        except InputError as error:
            raise InputError(f"{task.origin}: {error}") from error


class SpiderEnv(SQLEnv):
    """Questions about databases from many fields (Yu et al., 2018). `databases=` names their folder."""

    def __init__(self, data: Data = "xlangai/spider", **kwargs: Any) -> None:
        super().__init__(data, **kwargs)

    @classmethod
    def read_row(cls, row: Task) -> Row:
        # Spider's parsed forms are most of a row, and each episode would copy them.
        kept = {name: value for name, value in row.items() if name != "sql" and "_toks" not in name}
        return super().read_row(Task({**kept, "answer": row.text("query", "answer", "sql")}, row.origin))


def _names_a_file(task: Task) -> bool:
    return bool(task.get("database") or not task.get("schema")) and not _url_of(task)


def _url_of(task: Task) -> str:
    """SQLAlchemy's `postgresql+psycopg://` names a driver too."""
    text = str(task.get("database") or "")
    return f"postgresql://{text[scheme.end() :].strip()}" if (scheme := _URL.match(text)) else ""


def _own_dialect(dialect: str, engine: str, what: str) -> str:
    """The default dialect stands for the engine's own."""
    if dialect not in (SQLITE, engine):
        raise InputError(f"{what} runs {_NAMES[engine]}'s own SQL, so dialect={dialect} does not apply")
    return engine


def _require_library(engine: str) -> None:
    require_extra(engine, f"a {_NAMES[engine]} task", [_LIBRARIES[engine]])


@functools.cache
def _installed_engine(dialect: str) -> str:
    if dialect not in _LIBRARIES:
        return SQLITE
    if importlib.util.find_spec(_LIBRARIES[dialect]) and (dialect == DUCKDB or binaries()):
        return dialect
    server = ", and install PostgreSQL" * (dialect == POSTGRES)
    logger.warning(
        "Queries are transpiled to SQLite, which refuses some. To run them on %s: %s%s.",
        *(_NAMES[dialect], install_command(dialect), server),
    )
    return SQLITE


def _require_databases(rows: Rows, *roots: Path) -> None:
    tasks = (
        row for row in islice(rows, CHECKED_AT_ONCE) if not isinstance(row, BadRow) and _names_a_file(row)
    )
    for task in {str(task.get("database") or task["db_id"]): task for task in reversed(list(tasks))}.values():
        find_database(task, list(roots))


@functools.lru_cache(maxsize=256)
def _schema(database: Database) -> str:
    return POOL.call(schema_of, database)


@functools.lru_cache(maxsize=256)
def _in_sqlite(script: str, dialect: str) -> str:
    return script if dialect == SQLITE else POOL.call(script_in_sqlite, script, dialect)


def find_database(task: Task, roots: list[Path]) -> Path:
    for path in _places(task, roots):
        if path.is_file():
            return path
    field = "database" if task.get("database") else "db_id"
    raise InputError(
        f"{task.origin}: there is no database {task.text(field)} in {' or '.join(map(str, roots))}; "
        "name their folder with databases="
    )


def _places(task: Task, roots: list[Path]) -> Iterator[Path]:
    for root in roots:
        if task.get("database"):
            yield root / Path(task["database"]).expanduser()
            continue
        name = task.text("db_id")
        for folder in filter(None, (_SKYRL_FOLDERS.get(str(task.get("data"))), *_FOLDERS)):
            yield root / folder / name / f"{name}.sqlite"
        yield root / f"{name}.sqlite"
