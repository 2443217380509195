"""Reducers for connections to SQLite and DuckDB. A database in memory is copied, and one in a file is opened again."""

from __future__ import annotations

import concurrent.futures
import contextlib
import gc
import importlib
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .base import Reduction, Refused, attributes_of, context, reduces, refuse_in_fork, set_state

_PRAGMAS = (
    *("foreign_keys", "recursive_triggers", "busy_timeout", "synchronous", "cache_size", "journal_mode"),
    *("ignore_check_constraints", "reverse_unordered_selects", "query_only"),
)
_PROBE = "raykernels_probe"
_TRANSACTION = "it is or holds a database connection with an open transaction; commit or roll back"
# These settings follow from how a database was opened.
_NOT_SETTINGS = ("temp_directory", "access_mode", "schema", "allowed_paths", "allowed_directories", "duckdb_api")


def is_about_a_database(reason: str) -> bool:
    return any(f"{kind} connection" in reason for kind in ("database", "SQLite", "DuckDB"))


@contextlib.contextmanager
def _scratch_file(data: bytes | None = None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "copy.db")
        if data is not None:
            path.write_bytes(data)
        yield path


def _quoted(name: str, mark: str = '"') -> str:
    return mark + name.replace(mark, mark * 2) + mark


def _literal(text: str) -> str:
    return _quoted(text, "'")


def _existing(place: tuple[str, bool]) -> str:
    """Connecting to a file that is missing would make an empty database."""
    path = context.locate(*place)
    os.stat(path)
    return path


@reduces("sqlite3", "Connection")
def _sqlite(connection: Any) -> Reduction:
    sqlite3 = sys.modules["sqlite3"]
    try:
        if connection.in_transaction:
            raise Refused(_TRANSACTION)
    except sqlite3.ProgrammingError:
        return closed_connection, ("sqlite3",)
    factories = {name: getattr(connection, name) for name in ("row_factory", "text_factory", "isolation_level")}
    connection.row_factory = None
    connection.text_factory = str
    try:
        arguments = _describe_sqlite(sqlite3, connection)
    finally:
        for name, value in factories.items():
            setattr(connection, name, value)
    return (
        open_sqlite,
        (type(connection), *arguments, factories),
        attributes_of(connection) or None,
        None,
        None,
        set_state,
    )


def _describe_sqlite(sqlite3: Any, connection: Any) -> tuple[Any, ...]:
    def rows(query: str, source: Any = connection) -> list[Any]:
        return sqlite3.Cursor(source).execute(query).fetchall()

    listed = rows("PRAGMA database_list")  # which reads no file
    if any(file for _, _, file in listed):
        refuse_in_fork("an SQLite connection to a file")
    with contextlib.closing(sqlite3.connect(":memory:")) as new:
        for query in ("SELECT name FROM pragma_function_list", "SELECT name FROM pragma_collation_list"):
            if added := sorted(set(rows(query)) - set(rows(query, new))):
                raise Refused(f"it is or holds an SQLite connection with a function of its own, {added[0][0]}")
    databases = {}
    for _, name, file in listed:
        if file:
            databases[name] = context.place(file)
        elif name == "main":
            with _scratch_file() as path:
                with contextlib.closing(sqlite3.connect(path)) as copy:
                    connection.backup(copy)
                databases[name] = path.read_bytes()  # type: ignore[assignment]
        elif name != "temp":
            raise Refused(f"it is or holds an SQLite connection with a second database in memory, {name}")
    temporary = [
        (
            sql.replace("CREATE ", "CREATE TEMP ", kind != "index"),
            name,
            kind == "table" and rows(f"SELECT * FROM temp.{_quoted(name)}"),
        )
        for kind, name, sql in rows("SELECT type, name, sql FROM sqlite_temp_master WHERE name NOT LIKE 'sqlite_%'")
    ]
    pragmas = {name: rows(f"PRAGMA {name}")[0][0] for name in _PRAGMAS}
    with concurrent.futures.ThreadPoolExecutor(1) as other_thread:
        is_bound = other_thread.submit(sqlite3.Connection.cursor, connection).exception() is not None
    options = {"check_same_thread": is_bound, "detect_types": _detected_types(sqlite3, connection)}
    return databases, temporary, pragmas, options


def _detected_types(sqlite3: Any, connection: Any) -> int:
    """A connection does not show its `detect_types`, so a converter is registered to see where it is called."""
    connection.execute(f"CREATE TEMP TABLE {_PROBE} AS SELECT CAST(1 AS TEXT) AS a, 1 AS b")
    converters = dict(sqlite3.converters)
    sqlite3.converters["TEXT"] = lambda _: None
    try:
        declared, in_name = connection.execute(f'SELECT a, b AS "b [TEXT]" FROM {_PROBE}').fetchall()[0]
    finally:
        sqlite3.converters.clear()
        sqlite3.converters.update(converters)
        connection.execute(f"DROP TABLE temp.{_PROBE}")
    return sqlite3.PARSE_DECLTYPES * (declared is None) | sqlite3.PARSE_COLNAMES * (in_name is None)


@reduces("sqlite3", "Cursor")
def _cursor(cursor: Any) -> Reduction:
    sqlite3 = sys.modules["sqlite3"]
    has_rows = cursor.description and any(type(part).__name__ == "Statement" for part in gc.get_referents(cursor))
    try:
        cursor.connection.total_changes  # noqa: B018
        if has_rows:
            raise Refused("it is or holds a cursor with rows that have not been fetched")
        sqlite3.Cursor.fetchall(cursor)
    except sqlite3.ProgrammingError:
        return closed_connection, ("sqlite3", True)
    columns = [column[0] for column in cursor.description or ()]
    attributes = {"row_factory": cursor.row_factory, "arraysize": cursor.arraysize}
    return sqlite_cursor, (type(cursor), cursor.connection, columns, cursor.lastrowid, cursor.rowcount, attributes)


@reduces("sqlite3", "Row")
def _row(row: Any) -> Reduction:
    return sqlite_row, (row.keys(), tuple(row))


@reduces("duckdb", "DuckDBPyConnection")
def _duckdb(connection: Any) -> Reduction:
    duckdb = sys.modules["duckdb"]

    def rows(query: str) -> list[Any]:
        return connection.sql(query).fetchall()

    try:
        if rows("SELECT txid_current()") == rows("SELECT txid_current()"):
            raise Refused(_TRANSACTION)
    except duckdb.ConnectionException:
        return closed_connection, ("duckdb",)
    except duckdb.Error as error:
        raise Refused(f"it is or holds a DuckDB connection that is in use ({error})") from None
    if rows("SELECT path FROM duckdb_databases() WHERE path IS NOT NULL"):
        refuse_in_fork("a DuckDB connection to a file")
    with duckdb.connect() as new:
        _refuse_additions(connection, new)
        defaults = dict(new.sql("SELECT name, value FROM duckdb_settings()").fetchall())
    settings = [
        f"SET {_quoted(name)} = {_literal(value)}"
        for name, value in rows("SELECT name, value FROM duckdb_settings() ORDER BY name = 'lock_configuration'")
        if value != defaults.get(name, value) and name not in _NOT_SETTINGS
    ]
    session = [
        f"SET VARIABLE {_quoted(name)} = CAST({_literal(value)} AS {kind})"
        for name, value, kind in rows("SELECT name, value, type FROM duckdb_variables() WHERE value IS NOT NULL")
    ]
    session += [f"PREPARE {_quoted(name)} AS {sql}" for name, sql, *_ in rows("FROM duckdb_prepared_statements()")]
    tables = [
        (name, sql, connection.sql(f"FROM temp.main.{_quoted(name)}").to_arrow_table())
        for name, sql in rows("SELECT table_name, sql FROM duckdb_tables() WHERE temporary ORDER BY table_oid")
    ]
    for name, sql in rows(
        "SELECT view_name, sql FROM duckdb_views() WHERE temporary AND NOT internal ORDER BY view_oid"
    ):
        if not sql or "pandas_scan(" in sql or "arrow_scan(" in sql or "__duckdb_source" in sql:  # from `register`
            tables.append((name, None, connection.sql(f"FROM temp.main.{_quoted(name)}").to_arrow_table()))
        else:
            session.append(sql)
    query = "SELECT function_name, parameters, function_type, macro_definition FROM duckdb_functions()"
    for name, parameters, kind, body in rows(f"{query} WHERE database_name = 'temp' AND NOT internal"):
        definition = body if kind == "macro" else f"TABLE {body}"
        session.insert(0, f"CREATE TEMP MACRO {_quoted(name)}({', '.join(parameters)}) AS {definition}")
    return duckdb_session, (_duckdb_database(connection), tables, [*session, *settings])


@reduces("duckdb", "DuckDBPyType")
def _duckdb_type(kind: Any) -> Reduction:
    return type(kind), (str(kind),)


def _refuse_additions(connection: Any, new: Any) -> None:
    extensions = "SELECT extension_name FROM duckdb_extensions() WHERE loaded"
    for (name,) in set(connection.sql(extensions).fetchall()) - set(new.sql(extensions).fetchall()):
        new.load_extension(name)
    for what, query in {
        "a Python function": "SELECT DISTINCT function_name FROM duckdb_functions() WHERE database_name = 'system'",
        "a secret": "SELECT name FROM duckdb_secrets()",
        "a temporary sequence": "SELECT sequence_name FROM duckdb_sequences() WHERE temporary",
        "a temporary type": "SELECT type_name FROM duckdb_types() WHERE database_name = 'temp' AND NOT internal",
    }.items():
        if added := sorted(set(connection.sql(query).fetchall()) - set(new.sql(query).fetchall())):
            raise Refused(f"it is or holds a DuckDB connection with {what}, {added[0][0]}")


def _duckdb_database(connection: Any) -> Any:
    """A connection that was met before and shares this one's databases, or else a description of them."""
    met = context.notes.setdefault("duckdb connections", [])
    listing = (
        "SELECT database_name, path, type, readonly FROM duckdb_databases() WHERE NOT internal ORDER BY database_oid"
    )
    databases = connection.sql(listing).fetchall()
    if not databases[0][3]:
        connection.sql(f"ATTACH ':memory:' AS {_PROBE}")
        try:
            sharing = [other for other in met if _PROBE in [row[0] for row in other.sql(listing).fetchall()]]
        finally:
            connection.sql(f"DETACH {_PROBE}")
        if sharing and sharing[0] is not connection:
            return sharing[0]
    met.append(connection)
    described: list[Any] = []
    for name, file, kind, is_read_only in databases:
        if kind != "duckdb":
            raise Refused(f"it is or holds a DuckDB connection with an attached {kind} database")
        if file:
            described.append((name, context.place(os.path.abspath(file)), is_read_only))
            continue
        with _scratch_file() as path:
            connection.sql(f"ATTACH {_literal(str(path))} AS {_PROBE}")
            try:
                connection.sql(f"COPY FROM DATABASE {_quoted(name)} TO {_PROBE}")
            finally:
                connection.sql(f"DETACH {_PROBE}")
            described.append((name, path.read_bytes(), False))
    extensions = connection.sql("SELECT extension_name FROM duckdb_extensions() WHERE loaded").fetchall()
    return described, [name for (name,) in extensions]


# Snapshots name the functions below.


def closed_connection(module: str, wants_cursor: bool = False) -> Any:
    connection = importlib.import_module(module).connect(":memory:")
    made = connection.cursor() if wants_cursor else connection
    made.close()
    return made


def open_sqlite(
    kind: Any, databases: dict[str, Any], temporary: list[Any], pragmas: dict[str, Any], options: Any, factories: Any
) -> Any:
    sqlite3 = importlib.import_module("sqlite3")
    main = databases["main"]
    connection = sqlite3.Connection.__new__(kind)
    sqlite3.Connection.__init__(connection, ":memory:" if type(main) is bytes else _existing(main), **options)
    if type(main) is bytes:
        with _scratch_file(main) as path, contextlib.closing(sqlite3.connect(path)) as copy:
            copy.backup(connection)
    for name, place in databases.items():
        if name != "main":
            connection.execute(f"ATTACH ? AS {_quoted(name)}", [_existing(place)])
    for sql, name, rows in temporary:
        connection.execute(sql)
        if rows:
            connection.executemany(f"INSERT INTO temp.{_quoted(name)} VALUES ({', '.join('?' * len(rows[0]))})", rows)
    connection.commit()
    for name, value in pragmas.items():
        connection.execute(f"PRAGMA {name} = {value}").fetchall()
    for name, value in factories.items():
        setattr(connection, name, value)
    return connection


def _select(cursor: Any, columns: list[str]) -> Any:
    return cursor.execute(f"SELECT {', '.join(f'NULL AS {_quoted(column)}' for column in columns)} WHERE 0")


def sqlite_cursor(kind: Any, connection: Any, columns: list[str], last_row: Any, count: int, attributes: Any) -> Any:
    """A cursor's `lastrowid`, `rowcount` and `description` are read-only, so statements are run that set them."""
    sqlite3 = sys.modules["sqlite3"]
    cursor = sqlite3.Cursor.__new__(kind)
    sqlite3.Cursor.__init__(cursor, connection)
    if last_row is not None or count >= 0:
        connection.execute(f"CREATE TEMP TABLE {_PROBE} (a)")
        if last_row is not None:
            cursor.execute(f"INSERT INTO {_PROBE} (rowid) VALUES (?)", [last_row])
        if count >= 0:
            cursor.executemany(
                f"UPDATE {_PROBE} SET a = 1" if last_row is not None else f"INSERT INTO {_PROBE} VALUES (1)",
                [()] * count,
            )
        (connection if count >= 0 else cursor).execute(f"DROP TABLE temp.{_PROBE}")
        connection.commit()
    if columns:
        _select(cursor, columns)
    for name, value in attributes.items():
        setattr(cursor, name, value)
    return cursor


def sqlite_row(columns: list[str], values: tuple[Any, ...]) -> Any:
    sqlite3 = importlib.import_module("sqlite3")
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        return sqlite3.Row(_select(connection, columns), values)


def duckdb_session(database: Any, tables: list[Any], statements: list[str]) -> Any:
    duckdb = importlib.import_module("duckdb")
    if context.is_trial and (type(database) is not tuple or any(type(one[1]) is not bytes for one in database[0])):
        return duckdb.connect()  # The living kernel has locked the file.
    connection = _open_duckdb(duckdb, *database) if type(database) is tuple else database.cursor()
    for name, sql, data in tables:
        connection.register(_PROBE if sql else name, data)
        if sql:
            connection.sql(sql)
            connection.sql(f"INSERT INTO temp.main.{_quoted(name)} FROM {_PROBE}")
            connection.unregister(_PROBE)
    for statement in statements:
        connection.sql(statement)
    return connection


def _open_duckdb(duckdb: Any, databases: list[Any], extensions: list[str]) -> Any:
    _, main, is_read_only = databases[0]
    connection = duckdb.connect() if type(main) is bytes else duckdb.connect(_existing(main), read_only=is_read_only)
    for name in extensions:
        connection.load_extension(name)
    for index, (name, source, is_read_only) in enumerate(databases):
        if index:
            file = ":memory:" if type(source) is bytes else _existing(source)
            connection.sql(f"ATTACH {_literal(file)} AS {_quoted(name)}{' (READ_ONLY)' * is_read_only}")
        if type(source) is bytes:
            with _scratch_file(source) as path:
                connection.sql(f"ATTACH {_literal(str(path))} AS {_PROBE} (READ_ONLY)")
                connection.sql(f"COPY FROM DATABASE {_PROBE} TO {_quoted(name)}")
                connection.sql(f"DETACH {_PROBE}")
    return connection
