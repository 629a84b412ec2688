"""Tracks the settings of a live MySQL connection, which must never be queried.

Any statement discards its pending results, and resets `insert_id`, `ROW_COUNT()`, `FOUND_ROWS()` or
its warnings. What is not tracked has the same initial value in a shadow's connection.
"""

import re
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

from ..._errors import contain_errors
from .dbapi import execute_sql

_SET_OR_USE = re.compile(r"(?:\s|/\*.*?\*/|(?:--|#).*)*+(?:set|use)\b", re.I)
_SETTING = re.compile(
    r"(?:^|;|\*/)\s*(?:use\s*(?P<database>`(?:[^`]|``)+`|[\w$]+)|set\s+role\s+(?P<role>[^;]+))"
    r"|(?:\bset\s|,)\s*(?:session\s+|local\s+|@@(?:session\.|local\.)?)?"
    r"max_(?P<variable>statement|execution)_time\s*:?=\s*(?P<limit>[\d.]*)",
    re.I | re.M,
)
# MariaDB executes the `/*M!` comment, and MySQL the versioned ones.
_SETTINGS_QUERY = (
    "SELECT DATABASE() /*M! , @@max_statement_time, CURRENT_ROLE() */ "
    "/*!50708 , @@max_execution_time / 1000 */ /*!80000 , CURRENT_ROLE() */"
)


def decode_name(name: object) -> str:
    return name.decode() if type(name) is bytes else str(name)


def get_mysql_settings(raw: Any) -> dict[str, Any]:
    return ({"database": decode_name(raw.db)} if raw.db else {}) | _get_tracked_settings(raw)


def _get_tracked_settings(raw: Any) -> dict[str, Any]:
    """Return the settings that were changed since `raw` last connected."""
    state = vars(raw)
    if state.get("_shadowflow_thread_id") != (thread_id := raw.thread_id()):
        state.update(_shadowflow_thread_id=thread_id, _shadowflow_settings={})
    settings: dict[str, Any] = state["_shadowflow_settings"]
    return settings


def track_mysql_query(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def query(raw: Any, sql: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(raw, sql, *args, **kwargs)
        with contain_errors():
            text = sql if isinstance(sql, str) else sql[:1000].decode(errors="replace")
            if _SET_OR_USE.match(text):
                _get_tracked_settings(raw).update(_parse_settings(text))
        return result

    return query


def track_mysql_database(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def select_db(raw: Any, db: Any) -> Any:
        result = original(raw, db)
        with contain_errors():
            _get_tracked_settings(raw)["database"] = decode_name(db)
        return result

    return select_db


def _parse_settings(text: str) -> Iterator[tuple[str, Any]]:
    for match in _SETTING.finditer(text):
        if name := match["database"]:
            yield "database", name[1:-1].replace("``", "`") if name[0] == "`" else name
        elif role := match["role"]:
            yield "role", "NONE" if role.upper() == "NONE" else role.strip("'\" \n")
        else:  # DEFAULT or an expression leaves only the shadow's deadline
            units_per_second = 1000 if match["variable"].lower() == "execution" else 1
            yield "limit", float(match["limit"] or 0) / units_per_second


def query_mysql_settings(raw: Any) -> dict[str, Any]:
    """Only for a shadow's own connection."""
    database, timeout, *role = execute_sql(raw, _SETTINGS_QUERY)[0]
    return {"database": database, "limit": float(timeout), "role": role[0] if role else None}
