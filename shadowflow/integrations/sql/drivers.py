"""Blocks a shadow's direct use of a driver, and lets psycopg2's C functions accept our proxies."""

import functools
from collections.abc import Callable
from typing import Any

from ..._context import Mode, block_operation, get_context
from ..._recording.patching import Patch, intercept
from ..._recording.replayer import Replayer
from ..._runtime.imports import is_import_or_finalizer
from ..base import Integration
from ..client_state import isolate_attributes
from .connector import DeferredConnection, LiveConnection, resolve_proxy, unwrap_proxy
from .mysql_settings import track_mysql_database, track_mysql_query
from .shadow_connection import ShadowConnection
from .shadow_cursor import ShadowCursor


def _block_direct_use(_replayer: Replayer, original: Any, *args: Any, **kwargs: Any) -> Any:
    if get_context().mode in (Mode.PASSTHROUGH, Mode.INTERNAL) or is_import_or_finalizer():
        return original(*args, **kwargs)
    raise block_operation(
        "the shadow used a database driver directly; connect through "
        "effects.database(connect), and it is recorded and guarded"
    )


def _guard_checkout(replayer: Replayer, original: Any, pool: Any, *args: Any, **kwargs: Any) -> Any:
    """psycopg2's connection is a C type, so nothing can guard it after the checkout."""
    if all(type(connection) in (LiveConnection, DeferredConnection) for connection in pool._pool):
        return original(pool, *args, **kwargs)
    return _block_direct_use(replayer, original, pool, *args, **kwargs)


def _unwrap_argument(value: Any) -> Any:
    if type(value := resolve_proxy(value)) is ShadowCursor:
        value = value.connection
    return value.get_raw_connection() if type(value) is ShadowConnection else unwrap_proxy(value)


def _accept_proxies(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def call_unwrapped(*args: Any, **kwargs: Any) -> Any:
        kwargs = {name: _unwrap_argument(value) for name, value in kwargs.items()}
        return original(*map(_unwrap_argument, args), **kwargs)

    return call_unwrapped


_POOL_STATE = "_pool _rused _used closed"
_block_calls = functools.partial(intercept, replay=_block_direct_use)

INTEGRATION = Integration(
    minimum_versions={"psycopg": "3.2", "psycopg2": "2.9", "PyMySQL": "1.1"},
    private_names={
        "MySQLdb.connections:Connection": "db",
        "psycopg:Connection": "_pipeline lock",
        "psycopg:Cursor": "_results",
        "psycopg.errors": "error_from_result",
        "psycopg.generators": "execute",
        "psycopg.types.json": "_JsonWrapper",
        "psycopg2": "_psycopg",
        "psycopg2.pool:AbstractConnectionPool": _POOL_STATE,
        "pymysql.connections:Connection": "_execute_command _read_ok_packet _sock",
    },
    patches=[
        # psycopg does its I/O in C, which the socket guards do not see. `psycopg.connect` is
        # already a bound method, so its first step is patched instead.
        _block_calls("psycopg:Connection", "wait close _get_connection_params"),
        _block_calls("pymysql.connections:Connection", "connect _execute_command close"),
        _block_calls("psycopg2", "_connect"),
        # Its workers connect in the background, so blocking them would leave a broken pool.
        _block_calls("psycopg_pool:ConnectionPool", "__init__ open getconn close"),
        isolate_attributes("psycopg2.pool:AbstractConnectionPool", _POOL_STATE),
        intercept("psycopg2.pool:AbstractConnectionPool", "_getconn", replay=_guard_checkout),
        intercept("psycopg2.pool:SimpleConnectionPool", "getconn", replay=_guard_checkout),
        Patch("pymysql.connections:Connection", "query", track_mysql_query),
        Patch("pymysql.connections:Connection", "select_db", track_mysql_database),
        Patch("MySQLdb.connections:Connection", "query", track_mysql_query),
        Patch("MySQLdb.connections:Connection", "select_db", track_mysql_database),
        Patch("psycopg2.extensions", "quote_ident register_type", _accept_proxies),
        Patch("psycopg2._json", "register_type", _accept_proxies),
        Patch("psycopg2._range", "register_type", _accept_proxies),
        Patch("psycopg2.sql:Literal", "as_string", _accept_proxies),
    ],
)
