"""The table of DB-API drivers. `raw` always names a driver's connection, with no proxy."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, Literal

lazy import psycopg
lazy import psycopg2
lazy import pymysql

from ..._errors import contain_errors

POSTGRESQL_IDLE, POSTGRESQL_IN_TRANSACTION = 0, 2
_MYSQL_IN_TRANSACTION = 1


def _is_autocommit(raw: Any) -> bool:
    """Accepts sqlite3's and MySQL's interfaces, since an unknown driver may have either."""
    if hasattr(raw, "executescript"):
        autocommit = None
        with contain_errors():  # sqlite3 raises on any thread but the connection's
            autocommit = raw.autocommit
        return autocommit if type(autocommit) is bool else raw.isolation_level is None
    if hasattr(raw, "get_autocommit"):
        return bool(raw.get_autocommit())
    return getattr(raw, "autocommit", None) is True


def _create_sqlite_cursor(raw: Any, row_factory: Any) -> Any:
    cursor = raw.cursor()
    cursor.row_factory = row_factory
    return cursor


@dataclass(frozen=True)
class Driver:
    """The behaviour in which drivers differ. The defaults apply to an unknown driver.

    Attributes:
        name: The top-level package.
        vendor: Selects the SQL dialect.
        create_cursor: Takes `raw` and a row factory, which is None for tuples.
        create_script_cursor: Takes `raw`. The cursor gives one result for each statement of a text.
        row_factory_attribute: The connection's attribute that selects the row type.
        execute_options: Passed with each statement that we send.
        execute_result: What `execute` returns; likewise `executemany_result`.
        commits_on_exit: Whether `with connection:` commits, or only closes.
        composes_with_connection: Whether a composed statement's `as_string` needs `raw`.
    """

    name: str
    vendor: str = "other"
    parameter_style: str = "format"
    is_autocommit: Callable[[Any], bool] = _is_autocommit
    is_in_transaction: Callable[[Any], bool] = lambda raw: bool(getattr(raw, "in_transaction", 0))
    create_cursor: Callable[[Any, Any], Any] = lambda raw, _row_factory: raw.cursor()
    create_script_cursor: Callable[[Any], Any] | None = None
    row_factory_attribute: str = "row_factory"
    execute_options: Mapping[str, Any] = frozendict()
    execute_result: Literal["cursor", "rowcount"] | None = "cursor"
    executemany_result: Literal["cursor", "rowcount"] | None = None
    commits_on_exit: bool = True
    composes_with_connection: bool = False
    accepts_templates: bool = False

    def get_parameter_style(self, form: str) -> str:
        return "format" if form == "django" else self.parameter_style  # Django converts it later

    def execute(self, cursor: Any, statement: str, parameters: Any) -> None:
        arguments = [] if parameters is None else [parameters]
        cursor.execute(statement, *arguments, **self.execute_options)


_MYSQLDB = Driver(
    "MySQLdb",
    "mysql",
    is_in_transaction=lambda raw: bool(getattr(raw, "server_status", 0) & _MYSQL_IN_TRANSACTION),
    row_factory_attribute="cursorclass",
    execute_result="rowcount",
    executemany_result="rowcount",
    commits_on_exit=False,
)
_DRIVERS = {
    "psycopg": Driver(
        "psycopg",
        "postgresql",
        is_autocommit=attrgetter("autocommit"),
        is_in_transaction=lambda raw: raw.pgconn.transaction_status != POSTGRESQL_IDLE,
        create_cursor=lambda raw, rows: raw.cursor(row_factory=rows or psycopg.rows.tuple_row),
        create_script_cursor=lambda raw: psycopg.ClientCursor(
            raw, row_factory=psycopg.rows.tuple_row
        ),
        execute_options={"prepare": False},
        accepts_templates=True,
    ),
    "psycopg2": Driver(
        "psycopg2",
        "postgresql",
        is_autocommit=attrgetter("autocommit"),
        is_in_transaction=lambda raw: raw.info.transaction_status != POSTGRESQL_IDLE,
        create_cursor=lambda raw, cls: raw.cursor(cursor_factory=cls or psycopg2.extensions.cursor),
        row_factory_attribute="cursor_factory",
        execute_result=None,
        composes_with_connection=True,
    ),
    "MySQLdb": _MYSQLDB,
    "pymysql": replace(
        _MYSQLDB,
        name="pymysql",
        create_cursor=lambda raw, cls: raw.cursor(cls or pymysql.cursors.Cursor),
    ),
    "sqlite3": Driver(
        "sqlite3",
        "sqlite",
        parameter_style="qmark",
        create_cursor=_create_sqlite_cursor,
        executemany_result="cursor",
    ),
}


def get_driver(module_name: str) -> Driver:
    package = module_name.partition(".")[0]
    return _DRIVERS.get(package) or Driver(package)


def detect_driver(raw: Any) -> Driver:
    packages = [cls.__module__.partition(".")[0] for cls in raw.__class__.__mro__]
    return get_driver(next(filter(_DRIVERS.__contains__, packages), packages[0]))


def execute_sql(raw: Any, statement: str, parameters: Any = None) -> list[Any]:
    """Execute an internal statement, and return the first row of each result."""
    driver = detect_driver(raw)
    create_script_cursor = driver.create_script_cursor
    cursor = create_script_cursor(raw) if create_script_cursor else driver.create_cursor(raw, None)
    with closing(cursor):
        driver.execute(cursor, statement, parameters)
        rows = []
        while cursor.description:
            row: Any = (cursor.fetchall() or [()])[0]
            rows.append(tuple(row.values() if isinstance(row, dict) else row))
            if not (create_script_cursor and cursor.nextset()):
                break
        return rows
