"""PostgreSQL. Every transaction is rolled back, and a query's is read-only."""

import itertools
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psutil
import psycopg
from psycopg.adapt import AdaptersMap
from psycopg.conninfo import make_conninfo
from psycopg.types import TypesRegistry
from psycopg.types.string import TextLoader

from toolgym import InfrastructureError, InputError
from toolgym_tasks.sql.database import POSTGRES, Database, QueryError, quoted
from toolgym_tasks.sql.engines.base import SECONDS_ON_A_VARIANT, Engine, Field, Relation, filling
from toolgym_tasks.sql.engines.server import OWNER
from toolgym_tasks.workers.server import TASK_SECONDS, CpuBudget, stop_at_limit

_CONNECT_SECONDS = 15
_NATIVE_TYPES = ("bool", "bytea", "int2", "int4", "int8", "float4", "float8", "numeric")
# Lost connections, a full server or disk, waits for a lock, and faults of the system, by SQLSTATE.
_OUTAGES = ("08", "40", "53100", "53300", "55P03", "57P", "58", "XX")
_CANCELLED = "57014"
_SESSION = "SET jit = off; SET cursor_tuple_fraction = 1; SET DateStyle = ISO; SET lock_timeout = '1s'"
_COPIED = "INCLUDING CONSTRAINTS INCLUDING INDEXES INCLUDING GENERATED"  # no default may draw on a sequence
_AS_A_READER = "SET LOCAL ROLE pg_read_all_data; SET LOCAL row_security = off;"
# A function may act if it is volatile and not written in a trusted language. A foreign table is elsewhere.
_MAY_ACT = """
SELECT proname FROM pg_proc JOIN pg_language l ON l.oid = prolang
WHERE provolatile = 'v' AND (pronamespace = 'pg_catalog'::regnamespace OR NOT lanpltrusted)
   OR NOT lanpltrusted AND lanname NOT IN ('c', 'internal')
UNION SELECT relname FROM pg_class WHERE relkind = 'f'"""
_HARMLESS = frozenset({"random", "clock_timestamp", "gen_random_uuid", "pg_sleep", "system", "bernoulli"})
# These run SQL that no check has seen, read files or passwords, or show other queries, such as the reference.
_REFUSED = re.compile(
    r"\w+_to_xml\w*|crosstab\d?|connectby|pg_\w*file\w*|pg_largeobject\w*|pg_stat(?:_\w+|istic\w*)"
    r"|pg_(?:authid|shadow|user_mappings?|subscription|cursors|prepared_statements|config)"
)
_OWN = """
c.relkind IN ('r', 'p', 'v', 'm') AND NOT c.relispartition
AND c.relnamespace::regnamespace::text !~ '^(pg_|information_schema$)'
AND has_schema_privilege(c.relnamespace, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')
AND c.oid NOT IN (SELECT objid FROM pg_depend WHERE classid = 'pg_class'::regclass AND deptype = 'e')"""
_FIELDS = f"""
SELECT c.oid, attname, format_type(atttypid, atttypmod), NOT attnotnull,
       (SELECT string_agg(enumlabel, E'\\n' ORDER BY enumsortorder) FROM pg_enum WHERE enumtypid = atttypid),
       CASE WHEN attgenerated <> '' THEN pg_get_expr(adbin, adrelid, true) ELSE '' END
FROM pg_class c JOIN pg_attribute ON attrelid = c.oid
LEFT JOIN pg_attrdef ON (adrelid, adnum) = (c.oid, attnum)
WHERE {_OWN} AND attnum > 0 AND NOT attisdropped ORDER BY attnum"""
_CONSTRAINTS = f"""
SELECT c.oid, pg_get_constraintdef(k.oid, true), k.oid
FROM pg_class c JOIN pg_constraint k ON conrelid = c.oid
WHERE {_OWN} AND contype IN ('p', 'u', 'f', 'c')
UNION ALL
SELECT c.oid, 'UNIQUE ' || substring(pg_get_indexdef(indexrelid) FROM ' USING \\w+ (.*)'), indexrelid
FROM pg_class c JOIN pg_index ON indrelid = c.oid
WHERE {_OWN} AND indisunique
  AND NOT EXISTS (SELECT FROM pg_constraint WHERE conindid = indexrelid AND contype <> 'f')
ORDER BY 3"""
_RELATIONS = f"""
SELECT c.oid, nspname, relname, pg_table_is_visible(c.oid),
       CASE WHEN relkind IN ('v', 'm') THEN pg_get_viewdef(c.oid, true) ELSE '' END
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE {_OWN} ORDER BY c.oid"""

_numbers = itertools.count()


class Postgres(Engine):
    dialect = POSTGRES

    def __init__(self, database: Database) -> None:
        super().__init__()
        self._name = database.name
        self._address = _built(database) if database.script else database.url
        self._connection = _connect(self._address, self._name)
        self._seconds_left: float | None = None
        ((is_superuser,),) = self._ask("SELECT rolsuper FROM pg_roles WHERE rolname = current_user")
        if self._connection.info.server_version < 140_000:
            raise InputError(f"{self._name} is older than PostgreSQL 14")
        self._role = _AS_A_READER if is_superuser else ""
        self._refused = {name.lower() for (name,) in self._ask(_MAY_ACT)} - _HARMLESS
        self._keywords = {
            word for (word,) in self._ask("SELECT word FROM pg_get_keywords() WHERE catcode IN ('R', 'T')")
        }
        self._catalog, self._listed = self._connection.info.dbname, list(self._relations())

    def close(self) -> None:
        self._connection.close()

    def budget(self, seconds: float) -> CpuBudget:
        return _ServerBudget(self, seconds)

    def spelled(self, name: str) -> str:
        return (
            name if re.fullmatch(r"[a-z_][a-z0-9_]*", name) and name not in self._keywords else quoted(name)
        )

    def definitions(self) -> list[str]:
        fields = (field for relation in self._listed for field in relation.fields)
        enums = {field.type: ", ".join(map(repr, field.labels)) for field in fields if field.labels}
        return [
            *(f"CREATE TYPE {name} AS ENUM ({labels})" for name, labels in enums.items()),
            *super().definitions(),
        ]

    def fill(self, tables: Sequence[tuple[str, str]]) -> bool:
        try:
            with self._translating():
                self._connection.execute(f"SAVEPOINT f; {filling('pg_temp', tables)} RELEASE f")
        except QueryError:
            self._ask("ROLLBACK TO f; RELEASE f")
            return False
        return True

    @contextmanager
    def _query(self, sql: str, count: int) -> Iterator[tuple[list[str], Iterable[Any]]]:
        self._require_harmless(sql)
        if self._connection.closed and not self._is_on_variant:
            self._connection = _connect(self._address, self._name)
        own_limit = SECONDS_ON_A_VARIANT if self._is_on_variant else TASK_SECONDS
        limit = own_limit if self._seconds_left is None else self._seconds_left
        begin, end = (
            ("SAVEPOINT q", "ROLLBACK TO q; RELEASE q") if self._is_on_variant else ("BEGIN", "ROLLBACK")
        )
        settings = f"SET TRANSACTION READ ONLY; SET LOCAL statement_timeout = {int(1000 * max(limit, 0)) + 1}"
        connection, started = self._connection, time.monotonic()
        try:
            with self._translating():
                connection.execute(f"{begin}; {self._role} SELECT setseed(0); {settings}")
                # A cursor takes nothing but a query, and the binary protocol only one statement.
                connection.execute(f"DECLARE q NO SCROLL CURSOR FOR {sql}", binary=True)
                columns = [column.name for column in connection.execute("FETCH 0 FROM q").description or ()]
                yield columns, (rows := connection.cursor().stream(f"FETCH {count} FROM q"))
                for _ in rows:  # cancelling them instead could hit the next statement
                    pass
        finally:
            if self._seconds_left is not None:
                self._seconds_left -= time.monotonic() - started
            if not connection.closed:
                self._ask(end)

    def _require_harmless(self, sql: str) -> None:
        """It reads the raw text, strings and comments too, so that no trick of quoting can hide a name."""
        text = sql.lower()
        if 'u&"' in text or "\0" in text:
            raise QueryError("a query may hold no NUL, and no name with Unicode escapes")
        for word in re.findall(r"[a-z_][a-z0-9_]*", text):
            if word in self._refused or (len(word) < 64 and _REFUSED.fullmatch(word)):
                raise QueryError(f"only reading the tables is allowed, so {word} is not")

    @contextmanager
    def _hidden(self, relations: list[Relation]) -> Iterator[None]:
        statements = [
            f"CREATE TEMP VIEW {name} AS {relation.query}"
            if relation.query
            else f"CREATE TEMP TABLE {name} (LIKE {relation.written()} {_COPIED})"
            for relation in relations
            for name in [quoted(relation.name)]
        ]
        try:
            try:
                with self._translating():
                    self._connection.execute(f"BEGIN READ WRITE; {'; '.join(statements)}")
            except QueryError as error:
                raise InputError(
                    f"variants need temporary tables, and {self._name} refuses them ({error}); use match=rows"
                ) from None
            yield
        finally:
            if not self._connection.closed:
                self._ask("ROLLBACK")

    def _relations(self) -> Iterator[Relation]:
        fields, constraints = defaultdict(list), defaultdict(list)
        for table, name, kind, nullable, labels, formula in self._ask(_FIELDS):
            fields[table].append(Field(name, kind, nullable, labels.split("\n") if labels else (), formula))
        for table, text, _ in self._ask(_CONSTRAINTS):
            constraints[table].append(text)
        for table, schema, name, is_on_path, query in self._ask(_RELATIONS):
            yield Relation(schema, name, is_on_path, fields[table], constraints[table], query.strip("; \n"))

    def _ask(self, sql: str) -> list[Any]:
        try:
            cursor = self._connection.execute(sql)
            return cursor.fetchall() if cursor.description else []
        except psycopg.Error as error:
            self._connection.close()
            raise InfrastructureError(f"{self._name} failed: {_cause(error)}") from None

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            state = error.sqlstate or ""
            is_late = state == _CANCELLED and "timeout" in str(error)
            if is_late and self._seconds_left is not None:
                stop_at_limit()
            if self._connection.closed or state.startswith(_OUTAGES) or (state == _CANCELLED and not is_late):
                raise InfrastructureError(f"{self._name} failed: {_cause(error)}") from None
            raise QueryError(_cause(error)) from None


class _ServerBudget(CpuBudget):
    """The server's CPU time cannot be seen, so the wait for each query counts too."""

    def __init__(self, engine: Postgres, seconds: float) -> None:
        super().__init__(seconds)
        self._engine, self._left = engine, seconds

    @contextmanager
    def charged(self) -> Iterator[None]:
        self._engine._seconds_left = self._left
        try:
            with super().charged():
                yield
        finally:
            self._left, self._engine._seconds_left = self._engine._seconds_left, None


def _connect(address: str, name: str) -> psycopg.Connection[Any]:
    adapters = AdaptersMap(types=TypesRegistry())
    adapters.register_loader(0, TextLoader)  # for every type that has no loader
    for oid in (psycopg.adapters.types[kind].oid for kind in _NATIVE_TYPES):
        adapters.register_loader(oid, psycopg.adapters.get_loader(oid, psycopg.pq.Format.TEXT))  # type: ignore[arg-type]
    settings: dict[str, Any] = {"connect_timeout": _CONNECT_SECONDS, "client_encoding": "utf8"}
    try:
        connection = psycopg.connect(
            address, autocommit=True, prepare_threshold=None, context=adapters, **settings
        )
        connection.execute(_SESSION)
    except psycopg.ProgrammingError:  # its message would quote the password
        raise InputError(f"{name} is not a valid URL") from None
    except psycopg.Error as error:
        is_wrong = re.search("does not exist|authentication failed|no password|pg_hba", str(error))
        raise (InputError if is_wrong else InfrastructureError)(
            f"cannot connect to {name}: {_cause(error)}"
        ) from None
    return connection


def _built(database: Database) -> str:
    """Run a script in a new database of the throw-away server, as a role with no rights beyond it."""
    name = f"task_{os.getpid()}_{next(_numbers)}"
    address = make_conninfo(database.url, dbname=name, user=OWNER)
    try:
        with _connect(database.url, "the PostgreSQL server") as admin:
            _drop_unused(admin)
            admin.execute(f"CREATE DATABASE {name} OWNER {OWNER}")
    except psycopg.Error as error:
        raise InfrastructureError(f"the PostgreSQL server failed: {_cause(error)}") from None
    with _connect(address, database.name) as connection:
        try:
            connection.execute(f"SET statement_timeout = {int(1000 * TASK_SECONDS)}")
            connection.execute(database.script)
        except psycopg.Error as error:
            kind = InfrastructureError if (error.sqlstate or "08").startswith(_OUTAGES) else InputError
            raise kind(f"{database.name} cannot be run in PostgreSQL: {_cause(error)}") from None
    return address


def _drop_unused(admin: psycopg.Connection[Any]) -> None:
    """Those that this worker has closed, and those of workers that are gone."""
    unused = admin.execute(
        "SELECT datname FROM pg_database d WHERE datname LIKE 'task%' "
        "AND NOT EXISTS (SELECT FROM pg_stat_activity WHERE datid = d.oid)"
    )
    for (name,) in unused.fetchall():
        if (pid := int(name.split("_")[1])) == os.getpid() or not psutil.pid_exists(pid):
            with suppress(psycopg.errors.ObjectInUse):
                admin.execute(f"DROP DATABASE IF EXISTS {name}")


def _cause(error: psycopg.Error) -> str:
    return error.diag.message_primary or " ".join(str(error).split())
