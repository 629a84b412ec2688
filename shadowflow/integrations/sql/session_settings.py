"""Reads a connection's session settings, and identifies its database."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from string.templatelib import Template
from typing import Any

lazy from psycopg import generators
lazy from psycopg.errors import error_from_result

from ..._errors import contain_errors
from .dbapi import POSTGRESQL_IDLE, POSTGRESQL_IN_TRANSACTION, detect_driver, execute_sql
from .mysql_settings import decode_name, get_mysql_settings

type SessionSettings = dict[str, Any]

_SET_STATEMENT = re.compile(
    r"(?:\s|/\*.*?\*/|--.*)*+(?:(?:set|reset|use)\s|select\s+(?:pg_catalog\.)?set_config\b)", re.I
)
_CUSTOM_NAME = re.compile(r"""(?:set|local|session|\()\s*["']?(\w+\.\w+)""", re.I)
_MAX_CUSTOM_NAMES = 8

# Application-defined settings, such as `app.tenant`, which PostgreSQL does not list.
_custom_names: set[str] = set()


def detect_setting_change(statement: Any, parameters: Any = None) -> bool:
    """Whether `statement` may change a setting. It also collects the name of a custom setting.

    This is a hot path: every live statement passes through it.
    """
    if not isinstance(statement, str):
        composed, statement = statement, ""
        if type(composed) is Template:
            statement, parameters = composed.strings[0], composed.values
        elif hasattr(composed, "as_string") and isinstance(composed, Iterable):  # `sql.Composed`
            with contain_errors():
                statement = next(iter(composed)).as_string(None)
    if not _SET_STATEMENT.match(statement):
        return False
    match = _CUSTOM_NAME.search(statement)
    if not match and isinstance(parameters, dict | list | tuple) and parameters:
        name = next(iter(parameters.values() if isinstance(parameters, dict) else parameters))
        match = _CUSTOM_NAME.match("(" + name) if isinstance(name, str) else None
    if match and len(_custom_names) < _MAX_CUSTOM_NAMES:
        _custom_names.add(match[1].lower())
    return True


@contextmanager
def suppress_implicit_begin(raw: Any) -> Iterator[None]:
    """Prevent a PostgreSQL driver from beginning a transaction on an idle connection."""
    if raw.autocommit or raw.info.transaction_status != POSTGRESQL_IDLE:
        yield
        return
    raw.autocommit = True
    try:
        yield
    finally:
        with contain_errors():  # the connection may have been lost
            raw.autocommit = False


def read_settings(raw: Any, *, must_begin: bool = False) -> SessionSettings | None:
    """Return the role, schemas and statement timeout of `raw`, or None if it is busy.

    It neither changes the state of `raw` nor waits for its lock. `must_begin` means that any
    statement begins a transaction, as in psycopg2's `with connection`, and that one is to follow.
    """
    driver = detect_driver(raw)
    if driver.vendor == "mysql":
        return get_mysql_settings(raw)
    if driver.vendor == "sqlite":
        return {"foreign_keys": execute_sql(raw, "PRAGMA foreign_keys")[0][0]}
    if driver.vendor != "postgresql":
        return {}
    if driver.name == "psycopg2":
        execute = partial(_execute_in_psycopg2, raw, must_begin)
        return None if raw.async_ else _read_postgresql_settings(raw, execute, must_begin)
    if raw._pipeline or not raw.lock.acquire(blocking=False):  # `notifies` yields while holding it
        return None
    try:
        return _read_postgresql_settings(raw, partial(_execute_in_psycopg, raw), False)
    finally:
        raw.lock.release()


def _execute_in_psycopg(raw: Any, *statements: str) -> list[str | None]:
    """A cursor would take the lock, begin a transaction, and discard prepared statements."""
    raw.pgconn.send_query("; ".join(statements).encode(raw.info.encoding))
    values = []
    for result in raw.wait(generators.execute(raw.pgconn)):
        if result.error_message:
            raise error_from_result(result, raw.info.encoding)
        values += [result.get_value(0, index) for index in range(result.nfields)]
    return [value and bytes(value).decode(raw.info.encoding) for value in values]


def _execute_in_psycopg2(raw: Any, must_begin: bool, *statements: str) -> list[str | None]:
    with nullcontext() if must_begin else suppress_implicit_begin(raw):
        return [value for text in statements for row in execute_sql(raw, text) for value in row]


def _read_postgresql_settings(
    raw: Any, execute: Callable[..., list[str | None]], must_begin: bool
) -> SessionSettings | None:
    status = raw.info.transaction_status
    if status not in (POSTGRESQL_IDLE, POSTGRESQL_IN_TRANSACTION):
        return None
    if raw.info.server_version < 90000 or raw.info.parameter_status("crdb_version"):
        return {}  # only wire-compatible: a failing query would abort the caller's transaction
    names, custom_names = ["search_path", "statement_timeout", "role"], sorted(_custom_names.copy())
    if status == POSTGRESQL_IDLE and not must_begin:
        columns = ", ".join(f"current_setting('{name}', true)" for name in custom_names + names)
        settings = dict(zip(custom_names + names, execute(f"SELECT {columns}"), strict=True))
    else:  # a SELECT would fix the snapshot, after which the isolation level cannot be set
        settings = {}
        for name in custom_names:
            execute("SAVEPOINT shadowflow")
            with contain_errors():  # it has never been set on this connection
                [settings[name]] = execute(f'SHOW "{name}"')
            execute("ROLLBACK TO shadowflow; RELEASE shadowflow")
        settings |= zip(names, execute(*[f"SHOW {name}" for name in names]), strict=True)
    return {name: value for name, value in settings.items() if value}


def get_database_label(raw: Any, settings: SessionSettings | None) -> str:
    """Identify the database and user of `raw`, independently of the framework that opened it."""
    vendor, settings = detect_driver(raw).vendor, settings or {}
    if vendor == "sqlite":
        return str(execute_sql(raw, "PRAGMA database_list")[0][2] or f"memory {id(raw)}")
    if vendor == "postgresql":
        parts = [raw.info.user, raw.info.host, raw.info.port, raw.info.dbname]
    else:
        parts = [getattr(raw, name, "") for name in ("user", "host", "port")]
    parts += [settings[name] for name in settings if name not in ("statement_timeout", "limit")]
    words = map(decode_name, parts)
    return " ".join("127.0.0.1" if word == "localhost" else word for word in words)
