"""DuckDB, in the worker's own process, with no access to files or the network."""

import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import chain
from typing import Any

import duckdb

from toolgym import InfrastructureError, InputError
from toolgym_tasks.sql.database import DUCKDB, MEMORY_BYTES, Database, QueryError, literal, quoted
from toolgym_tasks.sql.engines.base import SECONDS_ON_A_VARIANT, Engine, Field, Relation, filling

_SETTINGS: dict[str, Any] = {
    "threads": 1,  # so that CPU time is counted, and rows come in the same order
    "memory_limit": f"{MEMORY_BYTES}B",
    "temp_directory": "",
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
}
# Other table functions change settings, write, or run SQL that no check has seen.
_TABLE_FUNCTIONS = frozenset(
    {
        *("range", "generate_series", "unnest", "repeat", "glob", "histogram", "json_each", "json_tree"),
        *("pragma_table_info", "duckdb_tables", "duckdb_views", "duckdb_columns", "duckdb_constraints"),
    }
)
_CALLED = re.compile(r"""(\w+)(?="?[^\w(),;'"]*?(?:\(|/\*|--))""", re.ASCII)
_OWN = "database_name = current_database()"


class DuckDB(Engine):
    dialect = DUCKDB

    def __init__(self, database: Database) -> None:
        super().__init__()
        self._connection = connection = duckdb.connect(config=_SETTINGS)
        try:
            if database.path:
                connection.execute(f"ATTACH {literal(database.path)} (READ_ONLY)")
                (name,) = self._ask("SELECT database_name FROM duckdb_databases() WHERE path IS NOT NULL")[0]
                connection.execute(f"USE {quoted(name)}")
            connection.execute("SET enable_external_access = false; SET GLOBAL TimeZone = 'UTC'")
            connection.execute("SET lock_configuration = true")
            connection.execute(database.script)
        except duckdb.Error as error:
            kind = InfrastructureError if "lock" in str(error) and database.path else InputError
            raise kind(f"{database.name} cannot be opened in DuckDB: {_cause(error)}") from None
        self._catalog, self._schema = self._ask("SELECT current_database(), current_schema()")[0]
        listed = self._ask("SELECT function_name FROM duckdb_functions() WHERE function_type = 'table'")
        self._refused = {name.lower() for (name,) in listed} - _TABLE_FUNCTIONS | {"write_log", "setseed"}
        self._keywords = {
            word
            for (word,) in self._ask(
                "SELECT keyword_name FROM duckdb_keywords() WHERE keyword_category = 'reserved'"
            )
        }
        self._listed = list(self._relations())

    def close(self) -> None:
        self._connection.close()

    def spelled(self, name: str) -> str:
        return (
            name
            if re.fullmatch(r"[A-Za-z_]\w*", name) and name.lower() not in self._keywords
            else quoted(name)
        )

    def fill(self, tables: Sequence[tuple[str, str]]) -> bool:
        with suppress(duckdb.Error):
            self._connection.execute(filling("temp.main", tables))
            return True
        return False

    @contextmanager
    def _query(self, sql: str, count: int) -> Iterator[tuple[list[str], Iterable[Any]]]:
        connection = self._connection
        if refused := self._refused.intersection(_CALLED.findall(sql.lower())):
            raise QueryError(f"only reading is allowed, so {min(refused)} is not")
        timer = threading.Timer(SECONDS_ON_A_VARIANT, connection.interrupt)
        try:
            if [statement.type for statement in connection.extract_statements(sql)] != [
                duckdb.StatementType.SELECT
            ]:
                raise QueryError("only reading is allowed, with one query")
            if "random" in sql.lower():
                connection.execute("SELECT setseed(0)")
            connection.execute("BEGIN TRANSACTION READ ONLY")
            if self._is_on_variant and "recursive" in sql.lower():
                timer.start()
            try:
                columns, kinds, *_ = zip(*connection.execute(sql).description, strict=True)
                rows = chain.from_iterable(iter(lambda: connection.fetchmany(64), []))
                if any(zoned := ["TIME ZONE" in str(kind) for kind in kinds]):  # Python's values need pytz
                    connection.abort()
                    as_text = ", ".join(f"#{at}{'::VARCHAR' * own}" for at, own in enumerate(zoned, 1))
                    rows = chain(connection.sql(sql).project(as_text).limit(count).fetchall())
                yield list(columns), rows
            finally:
                timer.cancel()
                connection.abort()  # of the rows that were not read
                connection.execute("ROLLBACK")
        except (duckdb.FatalException, duckdb.InternalException) as error:
            raise InfrastructureError(f"DuckDB failed: {_cause(error)}") from None
        except (duckdb.Error, ValueError, TypeError, OverflowError, MemoryError) as error:
            raise QueryError(_cause(error)) from None

    @contextmanager
    def _hidden(self, relations: list[Relation]) -> Iterator[None]:
        real = self._connection
        with closing(real.cursor()) as self._connection:  # temporary tables end with their connection
            try:
                self._connection.execute(f"USE {quoted(self._catalog)}.{quoted(self._schema)}")
                self._connection.execute(";".join(map(_temporary, relations)))
                yield
            finally:
                self._connection = real

    def _relations(self) -> Iterator[Relation]:
        tables = {
            table: rest
            for table, *rest in self._ask(
                f"SELECT table_oid, schema_name, table_name, sql FROM duckdb_tables() WHERE {_OWN} ORDER BY 1"
            )
        }
        fields, constraints = defaultdict(list), defaultdict(list)
        for table, name, kind, nullable, default in self._ask(
            "SELECT table_oid, column_name, data_type, is_nullable, column_default "
            f"FROM duckdb_columns() WHERE {_OWN} ORDER BY column_index"
        ):
            own = rf'[(,] ?"?{re.escape(name)}"? (?:(?!, \D).)*GENERATED ALWAYS'
            labels = [text.replace("''", "'") for text in re.findall(r"'((?:[^']|'')*)'", kind)]
            formula = default if table in tables and re.search(own, tables[table][2]) else ""
            fields[table].append(
                Field(name, kind, nullable, labels if kind.startswith("ENUM") else (), formula)
            )
        for table, text in self._ask(
            f"SELECT table_oid, constraint_text FROM duckdb_constraints() WHERE {_OWN} "
            "AND constraint_type <> 'NOT NULL' ORDER BY constraint_index"
        ):
            constraints[table].append(text)
        for table, text in self._ask(
            f"SELECT table_oid, sql FROM duckdb_indexes() WHERE {_OWN} AND is_unique"
        ):
            constraints[table].append(f"UNIQUE {text[text.index('(') :].rstrip(';')}")
        for table, (schema, name, _) in tables.items():
            yield Relation(schema, name, schema == self._schema, fields[table], constraints[table])
        for view, schema, name, sql in self._ask(
            "SELECT view_oid, schema_name, view_name, sql FROM duckdb_views() "
            f"WHERE {_OWN} AND NOT internal ORDER BY 1"
        ):
            query = re.split(r'(?s)^(?:"[^"]*"|[^"])*? AS ', sql, maxsplit=1)[1].rstrip("; \n")
            yield Relation(schema, name, schema == self._schema, fields[view], [], query)

    def _ask(self, sql: str) -> list[Any]:
        return self._connection.execute(sql).fetchall()


def _temporary(relation: Relation) -> str:
    """Keys are left out: the generator keeps them, and indexes would slow every variant."""
    name = quoted(relation.name)
    if relation.query:
        names = ", ".join(quoted(field.name) for field in relation.fields)
        return f"CREATE TEMP VIEW {name} ({names}) AS {relation.query}"
    columns = [
        f"{quoted(field.name)} {field.type}" + f" GENERATED ALWAYS AS ({field.formula})" * bool(field.formula)
        for field in relation.fields
    ]
    checks = [text for text in relation.constraints if text.startswith("CHECK")]
    return f"CREATE TEMP TABLE {name} ({', '.join([*columns, *checks])})"


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
