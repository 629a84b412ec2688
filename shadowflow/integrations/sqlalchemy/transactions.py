"""Tracks the application's open SQLAlchemy transactions, and whether each has written.

The state is two attributes of the `Connection`, since every live statement pays for a lookup:

    _shadowflow_thread_id: The thread that began its transaction. For one that predates the
        integration, None until its next statement.
    _shadowflow_callbacks: None until it writes, then the commit callbacks with their savepoints.
"""

import gc
import threading
import weakref
from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any

from sqlalchemy import Connection, Engine

from ..._context import get_context
from ..._recording.patching import Hook, Patch
from ..base import CommitCallbackFactory
from ..sql.session_settings import detect_setting_change
from ..sql.uncommitted import may_write, track_statement, written_ids

_MAX_CACHED_SQL_LENGTH = 4000


@lru_cache(512)
def _is_plain_read(sql: str) -> bool:
    return not (may_write(sql) or detect_setting_change(sql))


_connections: dict[weakref.ref[Any], None] = {}  # an ordered weak set that runs no Python code


def get_open_connections(*thread_ids: int | None) -> list[Any]:
    """Return the connections that are in a transaction, in the order of `thread_ids`."""
    references = _connections.copy()
    return [
        connection
        for thread_id in thread_ids
        for reference in references
        if (connection := reference())
        and connection._shadowflow_thread_id == thread_id
        and not connection.invalidated
        and connection._transaction
        and not connection._is_autocommit_isolation()
    ]


def defer_until_commit(create_callback: CommitCallbackFactory) -> bool:
    """Wait for this thread's transaction, if it has writes that another connection cannot see."""
    # An unknown thread's comes last, since its commit may resume the shadow in another request.
    for connection in get_open_connections(threading.get_ident(), None):
        if (callbacks := connection._shadowflow_callbacks) is not None:
            callbacks.append((create_callback(), connection.get_nested_transaction()))
            return True
    return False


def find_open_connection(engine: Engine) -> Any:
    """Return the pooled connection of this thread's transaction on `engine`, if there is one."""
    for thread_id in threading.get_ident(), None:
        connections = get_open_connections(thread_id)
        if connections := [item for item in connections if item.engine.pool is engine.pool]:
            connections.sort(key=lambda item: item._shadowflow_callbacks is not None)
            return connections[-1].connection
    return None


def wrap_begin(redirect: Callable[[Any], Any], original: Any) -> Any:
    """Track and redirect in one wrapper, since every live transaction pays for each one."""
    redirected = redirect(original)

    @wraps(original)
    def begin(connection: Any) -> Any:
        if get_context().shadow:
            return redirected(connection)
        if connection._transaction is None:  # otherwise `original` raises
            connection._shadowflow_thread_id = threading.get_ident()
            _connections[weakref.ref(connection, _connections.pop)] = None
        return original(connection)

    return begin


def _wrap_pre_exec(original: Any) -> Any:
    @wraps(original)
    def pre_exec(context: Any) -> None:
        original(context)
        connection, sql = context.root_connection, context.statement
        if connection._shadowflow_thread_id is None and get_context().shadow is None:
            connection._shadowflow_thread_id = threading.get_ident()
        is_read = type(sql) is str and len(sql) <= _MAX_CACHED_SQL_LENGTH and _is_plain_read(sql)
        # In a sampled call, its `RecordedCursor` does this.
        if (written_ids or not is_read) and get_context().interceptor is None:
            track_statement(
                context._dbapi_connection.dbapi_connection, not is_read and may_write(sql)
            )
        if not is_read:
            detect_setting_change(sql, context.parameters[0])
            if connection._shadowflow_callbacks is None and may_write(sql):
                connection._shadowflow_callbacks = []

    return pre_exec


def _wrap_rollback(original: Any) -> Any:
    @wraps(original)
    def roll_back(root: Any, try_deactivate: bool = False) -> None:
        if root.connection._transaction is root:
            root.connection._shadowflow_callbacks = None
        original(root, try_deactivate)

    return roll_back


def _wrap_savepoint_rollback(original: Any) -> Any:
    @wraps(original)
    def roll_back(connection: Any, name: str) -> None:
        if callbacks := connection._shadowflow_callbacks:
            ending = connection.get_nested_transaction()
            callbacks[:] = [pair for pair in callbacks if not _is_within(pair[1], ending)]
        original(connection, name)

    return roll_back


def _is_within(savepoint: Any, outer: object) -> bool:
    while savepoint is not None and savepoint is not outer:
        savepoint = savepoint._previous_nested
    return savepoint is not None


def _wrap_commit(original: Any) -> Any:
    """The `commit` event precedes the commit, when other connections cannot see the writes."""

    @wraps(original)
    def commit(root: Any) -> None:
        callbacks = root.connection._shadowflow_callbacks or []
        try:
            try:
                original(root)
            finally:
                root.connection._shadowflow_callbacks = None
            while callbacks:
                callbacks.pop(0)[0]()
        finally:
            callbacks.clear()

    return commit


def _track_existing_transactions(session_module: Any) -> None:
    for connection in gc.get_referrers(Connection):
        # Another thread may still be initializing it.
        if type(connection) is Connection and vars(connection).get("_transaction"):
            _connections[weakref.ref(connection, _connections.pop)] = None
    for reference in session_module._sessions.valuerefs():
        root = (session := reference()) and session._transaction
        if root and (session._flushing or root._new or root._dirty or root._deleted):
            for connection, *_ in list(root._connections.values()):
                vars(connection).setdefault("_shadowflow_callbacks", [])


_CONNECTION = "sqlalchemy:Connection"
# Its owner module is that of `Connection`, so it is patched only after the attributes exist.
_EXECUTION_CONTEXT = "sqlalchemy:engine.default.DefaultExecutionContext"
# Not engine events: one listener for any of them makes every statement dispatch the others.
PATCHES: list[Patch | Hook] = [
    Patch(_CONNECTION, "_shadowflow_callbacks _shadowflow_thread_id", lambda _: None, is_new=True),
    Patch(_CONNECTION, "_rollback_to_savepoint_impl", _wrap_savepoint_rollback),
    Patch("sqlalchemy:RootTransaction", "commit", _wrap_commit),
    Patch("sqlalchemy:RootTransaction", "_close_impl", _wrap_rollback),
    Patch(_EXECUTION_CONTEXT, "pre_exec", _wrap_pre_exec, includes_subclasses=True),
    Hook("sqlalchemy.orm.session", _track_existing_transactions, lambda _: _connections.clear()),
]
