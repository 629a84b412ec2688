"""A shadow's sessions and connections, and the snapshots of live sessions that initialize them."""

import gc
import threading
from collections.abc import Mapping
from functools import cache, partial
from typing import Any

from sqlalchemy import Connection, Engine
from sqlalchemy.orm import Session, scoped_session
from sqlalchemy.orm import session as session_module
from sqlalchemy.orm.attributes import instance_state

from ..._context import ShadowRun, get_context
from ..._values.copy.copier import Copier
from .connections import ShadowPools, get_recorded_connection

_MAX_UNMODIFIED_ROWS = 100  # above this they are not copied, to limit the caller's latency
_THREAD_ATTRIBUTE = "_shadowflow_thread"
_SESSION_STATE = """
    identity_map hash_key _close_state _deleted _flushing _nested_transaction _new _transaction
    _trans_context_manager _warn_on_events
"""
_SHADOW_ATTRIBUTES = f"{_SESSION_STATE} {_THREAD_ATTRIBUTE} autoflush _autoflush get_bind"


class SessionSnapshot:
    """A live session's rows and `info` before the serving function runs.

    Without the rows the shadow would not flush what the caller had added, and would query for rows
    that the serving function found in the identity map.

    Attributes:
        modified_session: The live session, if it has unflushed changes. Those are compared even if
            the shadow never uses the session.
        execution_options: Those of its connections, such as a schema map, by engine.
    """

    def __init__(self, live: Any, copier: Copier) -> None:
        rows, info = live.identity_map, vars(live).get("info")
        self._info = copier.copy(info) if info else {}
        self.modified_session = live if live._new or live._deleted or rows._modified else None
        self.execution_options: dict[Engine, dict[str, Any]] = {}
        for connection, *_ in list(live._transaction._connections.values()):
            options = connection.get_execution_options()
            if options != connection.engine.get_execution_options():
                self.execution_options[connection.engine] = dict(options)
        states = rows.all_states() if len(rows) <= _MAX_UNMODIFIED_ROWS else list(rows._modified)
        self._rows = [
            (copier.copy(row), copier.copy(_get_history(state)) if state.modified else None)
            for state in (*states, *live._new)
            if (row := state.obj()) is not None
        ]
        self._deleted_rows = [copier.copy(row) for row in live._deleted.values()]

    def restore_session(self, session: Any) -> None:
        session.info = self._info
        for row, history in self._rows:
            state = instance_state(row)
            if history is not None:
                state.committed_state.update(history)
                state.modified = True
            if state.key is None or state.key not in session.identity_map:
                session._save_or_update_impl(state)
        for row in self._deleted_rows:
            session._delete_impl(instance_state(row), row, False)


def _get_history(state: Any) -> dict[str, Any]:
    """Return the previous value of each changed attribute, except dynamic relationships."""
    items = state.committed_state.items()
    return {name: value for name, value in items if not hasattr(value, "added_items")}


def assign_thread(session: Session, _transaction: object) -> None:
    setattr(session, _THREAD_ATTRIBUTE, threading.get_ident())


def get_thread_sessions() -> list[Any]:
    """Return the sessions in which this thread has begun a transaction."""
    thread_id = threading.get_ident()
    return [
        session
        for reference in session_module._sessions.valuerefs()
        if (session := reference())
        and vars(session).get(_THREAD_ATTRIBUTE) == thread_id
        and session.hash_key == reference.key  # a shadow may have registered it under a second key
        and session._transaction
        and not session._flushing
    ]


@cache
def _is_scoped(cls: type) -> bool:
    """Whether a `scoped_session` creates this class, so that a request has only one instance."""
    scopes = [item for item in gc.get_referrers(scoped_session) if type(item) is scoped_session]
    return any(getattr(scope.session_factory, "class_", None) is cls for scope in scopes)


def get_scope_key(session: Any) -> object:
    """A request has one scoped session, but a shadow's thread may get a new instance for it."""
    cls = getattr(session, "_shadowflow_base_class", session.__class__)
    return (cls, session.bind) if hasattr(session, "_db") or _is_scoped(cls) else session


class ShadowSessions:
    """One shadow's replacements for sessions and connections, each created on first use.

    Attributes:
        snapshots: By `get_scope_key`.
        shadow_objects: The sessions and connections that are not redirected.
        created_sessions: Each session that the shadow constructed, with the shadow's values of its
            `_SHADOW_ATTRIBUTES`. Live code may get it from a global, and must see none of those.
        open_connections: The live connections that were in a transaction before the serving
            function ran, and whether each was in a savepoint.
    """

    def __init__(self, shadow: ShadowRun) -> None:
        self.snapshots: dict[object, SessionSnapshot] = {}
        self.shadow_objects: set[object] = set()
        self.created_sessions: dict[Session, dict[str, Any]] = {}
        self.open_connections: Mapping[Connection, bool] = {}
        self._shadow = shadow
        self._replacements: dict[object, Any] = {}

    def get_session(self, live: Any) -> Any:
        key = get_scope_key(live)
        if key not in self._replacements:
            session = self._replacements[key] = self._isolate_session(live)
            initial_session = Session()
            for name in _SESSION_STATE.split():
                setattr(session, name, getattr(initial_session, name))
            snapshot = self.snapshots.get(key)
            options = snapshot.execution_options if snapshot else {}
            session.get_bind = partial(self._get_bind, session, options)
            session._autoflush = partial(_autoflush_in_function, session)
            session_module._sessions[session.hash_key] = session
            self.shadow_objects.add(session)
            self._shadow.cleanup_callbacks.append(session.close)
            if snapshot:
                snapshot.restore_session(session)
        return self._replacements[key]

    def _isolate_session(self, session: Any) -> Any:
        """Return a copy of a live `session`. One that the shadow constructed keeps its identity."""
        if session in self.created_sessions:
            _ = session.dispatch  # cached, so that it has the listeners of the original class
            session.__class__ = _get_shadow_local_class(type(session))
            return session
        copy = object.__new__(type(session))
        vars(copy).update(vars(session), info=Copier().copy(dict(vars(session).get("info", ()))))
        return copy

    def get_compared_sessions(self) -> list[Session]:
        for snapshot in self.snapshots.values():
            if snapshot.modified_session is not None:
                self.get_session(snapshot.modified_session)
        return [item for item in self._replacements.values() if isinstance(item, Session)]

    def _get_bind(self, session: Any, options_by_engine: Any, *args: Any, **kwargs: Any) -> Any:
        """Return a connection of the shadow, or an engine with the live execution options."""
        bind = type(session).get_bind(session, *args, **kwargs)
        if bind in self.shadow_objects:
            return bind
        is_engine = bind is bind.engine
        if not is_engine and session in self.created_sessions:
            return self.get_connection(bind)
        options = options_by_engine.get(bind) if is_engine else bind.get_execution_options()
        if options and (session, bind) not in self._replacements:
            self._replacements[session, bind] = bind.engine.execution_options(**options)
        return self._replacements.get((session, bind), bind.engine)

    def adopt_connection(self, connection: Any) -> None:
        """Take ownership of a `connection` that the shadow is constructing."""
        self.shadow_objects.add(connection)
        connection._shadowflow_owner = self._shadow
        connection.__class__ = _create_forwarding_class(connection.__class__)

    def get_connection(self, live: Connection) -> Any:
        if live not in self._replacements:
            is_open = not (live.closed or live.invalidated)
            recorded = get_recorded_connection(live.connection) if is_open else None
            pools = self._shadow.get_state(ShadowPools)
            connection = Connection(live.engine, pools.connect(self._shadow, live.engine, recorded))
            self._replacements[live] = connection.execution_options(**live.get_execution_options())
            if live in self.open_connections:  # a session joins this transaction, and cannot commit
                connection.begin_nested() if self.open_connections[live] else connection.begin()
        return self._replacements[live]


class _ShadowLocalAttribute:
    """A session's attribute that has a separate value in the shadow that constructed it."""

    def __set_name__(self, owner: Any, name: str) -> None:
        self._owner, self._name = owner, name

    def __get__(self, session: Any, cls: type) -> Any:
        for values in () if session is None else (self._get_values(session), vars(session)):
            if self._name in values:
                return values[self._name]
        return getattr(super(self._owner, cls if session is None else session), self._name)

    def __set__(self, session: Any, value: Any) -> None:
        self._get_values(session)[self._name] = value

    def __delete__(self, session: Any) -> None:
        del self._get_values(session)[self._name]

    def _get_values(self, session: Any) -> dict[str, Any]:
        state = get_shadow_sessions()
        return state.created_sessions.get(session, vars(session)) if state else vars(session)


def _get_shadow_local_class(cls: Any) -> Any:
    """Cached on `cls`, since each `sessionmaker` creates a class that must stay collectable."""
    if "_shadowflow_subclass" not in vars(cls):
        namespace = {name: _ShadowLocalAttribute() for name in _SHADOW_ATTRIBUTES.split()}
        metadata = {"__module__": cls.__module__, "_shadowflow_base_class": cls}
        cls._shadowflow_subclass = type(cls.__name__, (cls,), namespace | metadata)
    return cls._shadowflow_subclass


@cache
def _create_forwarding_class(cls: type) -> type:
    """A shadow may store its `Connection` in a global, where other code needs a live one."""

    def get_attribute(connection: Any, name: str) -> Any:
        target = connection if name.startswith("__") else _get_forwarding_target(connection)
        return object.__getattribute__(target, name)

    def set_attribute(connection: Any, name: str, value: Any) -> None:
        object.__setattr__(_get_forwarding_target(connection), name, value)

    methods = {"__getattribute__": get_attribute, "__setattr__": set_attribute}
    return type(cls.__name__, (cls,), methods)


def _get_forwarding_target(connection: Any) -> Any:
    """Outside its shadow, return a live connection, which live code opens on first use."""
    state, shadow = object.__getattribute__(connection, "__dict__"), get_context().shadow
    if shadow is state["_shadowflow_owner"]:
        return connection
    is_open = state.get("_Connection__can_reconnect")  # also if stopping the shadow invalidated it
    if shadow is None and is_open and "_shadowflow_live" not in state:
        live = state["engine"].connect().execution_options(**state["_execution_options"])
        state.setdefault("_shadowflow_live", live)
    return state.get("_shadowflow_live", connection)


def get_shadow_sessions() -> ShadowSessions | None:
    shadow = get_context().shadow
    return shadow.get_state(ShadowSessions, shadow) if shadow else None


def _autoflush_in_function(session: Any) -> None:
    """A result's lazy parts are read after the function, and must not flush its changes."""
    if getattr(get_context().interceptor, "function", None) is not None:
        type(session)._autoflush(session)
