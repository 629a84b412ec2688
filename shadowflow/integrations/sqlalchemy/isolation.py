"""Redirects every SQLAlchemy session and connection that a shadow uses to a replacement.

SQLAlchemy has no event before a session's rollback or an engine's checkout, which would harm a live
request. So public methods are patched; outside a shadow they pass through.
"""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, wraps
from time import perf_counter
from types import FunctionType
from typing import Any, Self
from weakref import WeakKeyDictionary

from sqlalchemy import event

from ..._context import Mode, ShadowRun, block_operation, get_context
from ..._recording.patching import Hook, Patch
from ..._values.copy.copier import Copier
from ..base import CommitCallbackFactory, Integration, Isolation
from ..sql.recorded_connection import ConnectionInfo
from . import connections, flush_order, transactions
from .sessions import (
    SessionSnapshot,
    ShadowSessions,
    assign_thread,
    get_scope_key,
    get_shadow_sessions,
    get_thread_sessions,
)
from .unflushed import get_unflushed_changes

_SESSION = "sqlalchemy.orm:Session"
_SESSION_METHODS = """
    __contains__ __iter__ _get_impl add add_all begin begin_nested bulk_insert_mappings
    bulk_save_objects bulk_update_mappings close commit connection delete execute expire
    expire_all expunge expunge_all flush get_nested_transaction get_transaction in_transaction
    invalidate merge refresh reset rollback scalar scalars
    deleted dirty new no_autoflush
"""
_CONNECTION_METHODS = """
    begin_nested close commit detach exec_driver_sql execute execution_options
    get_transaction in_transaction invalidate rollback scalar scalars
"""


class SQLAlchemyIsolation(Isolation):
    def __init__(self, copier: Copier, sessions: list[Any], open_connections: list[Any]) -> None:
        self._start_time = perf_counter()
        self._infos: dict[str, ConnectionInfo] = {}
        self._snapshots = {get_scope_key(live): SessionSnapshot(live, copier) for live in sessions}
        # Weak, so that a leaked connection still returns to its pool.
        self._open_connections = WeakKeyDictionary(
            {live: live.in_nested_transaction() for live in open_connections}
        )

    @classmethod
    def capture(cls, copier: Copier) -> Self:
        open_connections = transactions.get_open_connections(threading.get_ident())
        return cls(copier, get_thread_sessions(), open_connections)

    @classmethod
    def capture_late(cls, copier: Copier) -> Self:
        """The function imported SQLAlchemy, so it made every change in every session."""
        return cls(copier, [], [])

    def get_changes(self, *, is_live: bool) -> dict[str, object]:
        thread_id = threading.get_ident()
        for connection in transactions.get_open_connections(thread_id) if is_live else ():
            if recorded := connections.get_recorded_connection(connection.connection):
                self._infos.setdefault(recorded.name, recorded.get_info_since(self._start_time))
        state = None if is_live else get_shadow_sessions()
        sessions = state.get_compared_sessions() if state else get_thread_sessions()
        changes = get_unflushed_changes(sessions)
        return {"unflushed": changes} if changes else {}

    def defer_until_commit(self, create_callback: CommitCallbackFactory) -> bool:
        return transactions.defer_until_commit(create_callback)

    def isolate_shadow(self, shadow: ShadowRun) -> AbstractContextManager[object]:
        state = shadow.get_state(ShadowSessions, shadow)
        state.snapshots, state.open_connections = self._snapshots, self._open_connections
        shadow.get_state(connections.ShadowPools).live_infos = self._infos
        return nullcontext()


def _redirect_attribute(get_replacement: Callable[..., Any], original: Any) -> Any:
    is_method = isinstance(original, FunctionType)
    method = original if is_method else lambda self: original.__get__(self, type(self))

    @wraps(method)
    def redirected(*args: Any, **kwargs: Any) -> Any:
        if get_context().shadow is None:
            return method(*args, **kwargs)
        target, state = args[0], get_shadow_sessions()
        if state and target not in state.shadow_objects and get_context().mode is not Mode.INTERNAL:
            _block_live_row_load(kwargs.get("execution_options") or {})
            target = get_replacement(state, target)
        return method(target, *args[1:], **kwargs)

    return redirected if is_method else property(redirected)


def _block_live_row_load(execution_options: Any) -> None:
    options = execution_options.get("_sa_orm_load_options")
    if getattr(options, "_lazy_loaded_from", None) or getattr(options, "_refresh_state", None):
        reason = "the candidate lazy-loaded on a live row; pass the row as an argument"
        raise block_operation(reason)


def _redirect_info(_original: object) -> property:
    """The original is a non-data descriptor, which the instance's cached value would hide."""

    def get_info(session: Any) -> Any:
        return vars(session).setdefault("info", {})

    def set_info(session: Any, info: Any) -> None:
        vars(session)["info"] = info

    return property(_redirect_session(get_info), _redirect_session(set_info))


def _wrap_session_init(original: Any) -> Any:
    @wraps(original)
    def initialize(session: Any, /, *args: Any, **kwargs: Any) -> None:
        original(session, *args, **kwargs)
        if state := get_context().shadow and get_shadow_sessions():
            state.created_sessions[session] = {}

    return initialize


def _wrap_scope_remove(original: Any) -> Any:
    @wraps(original)
    def remove(scope: Any) -> None:
        state = get_shadow_sessions()
        # A scope that the shadow shares with the request still holds the live session.
        if not (state and scope.registry.has()) or scope() in state.created_sessions:
            original(scope)

    return remove


def _wrap_connection_init(original: Any) -> Any:
    @wraps(original)
    def initialize(*args: Any, **kwargs: Any) -> None:
        if state := get_context().shadow and get_shadow_sessions():
            state.adopt_connection(args[0])
        original(*args, **kwargs)

    return initialize


def _wrap_pool_invalidate(original: Any) -> Any:
    @wraps(original)
    def invalidate(*args: Any, **kwargs: Any) -> None:
        if get_context().shadow is None:  # a shadow's disconnect must not invalidate the live pool
            original(*args, **kwargs)

    return invalidate


_redirect_session = partial(_redirect_attribute, ShadowSessions.get_session)
_redirect_connection = partial(_redirect_attribute, ShadowSessions.get_connection)

INTEGRATION = Integration(
    minimum_versions={"SQLAlchemy": "2.0"},
    private_names={
        "sqlalchemy.engine.default:DefaultExecutionContext": "_dbapi_connection",
        "sqlalchemy:Connection": (
            "__can_reconnect _execution_options _is_autocommit_isolation _transaction"
        ),
        "sqlalchemy:NestedTransaction": "_previous_nested",
        "sqlalchemy:Pool": "_creator _dialect _invoke_creator",
        "sqlalchemy:Row": "_fields _key_to_index _parent",
        "sqlalchemy.dialects.mysql.base:MySQLDialect": "_backslash_escapes",
        "sqlalchemy.dialects.postgresql.base:PGDialect": "_backslash_escapes",
        "sqlalchemy.engine.default:DefaultDialect": "_on_connect_isolation_level",
        "sqlalchemy.ext.mutable:MutableBase": "_parents",
        "sqlalchemy.orm:IdentityMap": "_modified",
        "sqlalchemy.orm:Query": "_generate",
        "sqlalchemy.orm:QueryContext.default_load_options": "_lazy_loaded_from _refresh_state",
        "sqlalchemy.orm:RelationshipProperty": "_reverse_property",
        "sqlalchemy.orm:Session": (
            "_autoflush _close_state _delete_impl _deleted _flushing _nested_transaction _new "
            "_save_or_update_impl _trans_context_manager _transaction _update_impl "
            "_warn_on_events hash_key"
        ),
        "sqlalchemy.orm.collections:InstrumentedList": "_sa_adapter _sa_iterator",
        "sqlalchemy.orm.session": "_sessions",
        "sqlalchemy.orm.session:SessionTransaction": "_connections _deleted _dirty _new",
        "sqlalchemy.pool.base:_ConnectionFairy": "_connection_record _pool",
        "sqlalchemy.pool.base:_ConnectionRecord": "finalize_callback",
        "flask_sqlalchemy.session:Session": "_db",
    },
    patches=[
        *connections.PATCHES,
        *flush_order.PATCHES,
        *transactions.PATCHES,
        Patch("sqlalchemy:Connection", _CONNECTION_METHODS, _redirect_connection),
        Patch(
            "sqlalchemy:Connection", "begin", partial(transactions.wrap_begin, _redirect_connection)
        ),
        Patch(_SESSION, _SESSION_METHODS, _redirect_session),
        # SQLAlchemy 2.0 lacks these two.
        Patch(_SESSION, "delete_all merge_all", _redirect_session, is_required=False),
        Patch(_SESSION, "info", _redirect_info),
        Patch(_SESSION, "__init__", _wrap_session_init),
        Patch("sqlalchemy.orm:scoped_session", "remove", _wrap_scope_remove),
        Patch("sqlalchemy:Connection", "__init__", _wrap_connection_init),
        Patch("sqlalchemy:Pool", "_invalidate", _wrap_pool_invalidate),
        Hook(
            _SESSION,
            lambda cls: event.listen(cls, "after_transaction_create", assign_thread),
            lambda cls: event.remove(cls, "after_transaction_create", assign_thread),
        ),
    ],
    isolations=[SQLAlchemyIsolation],
)
