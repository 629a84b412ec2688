"""Records an engine's live connections, and creates a shadow's connections."""

import weakref
from contextlib import ExitStack, nullcontext, suppress
from functools import partial, wraps
from typing import Any

from sqlalchemy import Engine, NullPool, StaticPool, create_engine

from ..._context import Mode, ShadowRun, get_context, suppress_instrumentation
from ..._recording.interceptor import Interceptor
from ..._recording.patching import Patch, intercept
from ..._recording.recorder import get_recorder
from ..sql import connector
from ..sql.dbapi import get_driver
from ..sql.read_only import ConnectionOpener, OpenedConnection, drop_shadow
from ..sql.recorded_connection import RecordedConnection, block_live_connection, select_facts
from ..sql.recorded_cursor import RecordedCursor
from ..sql.shadow_connection import ShadowConnection
from ..sql.target import ConnectionTarget
from .transactions import find_open_connection

# The server metadata that a dialect reads on its first connection, and needs to generate SQL.
_FACT_NAMES = """
    server_version_info default_schema_name default_isolation_level is_mariadb insert_returning
    delete_returning update_returning supports_sequences supports_native_uuid _backslash_escapes
"""
_creates_connections: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def _get_pool_name(pool: Any) -> str:
    return f"sqlalchemy {id(pool)}"


def get_recorded_connection(pooled: Any) -> RecordedConnection | None:
    """Return None if the `pooled` connection is a shadow's, or is closed."""
    connection = pooled.dbapi_connection
    if connection is None or type(connector.resolve_proxy(connection)) is ShadowConnection:
        return None
    if RecordedConnection not in pooled.info:  # which has the lifetime of the driver's connection
        name, raw = _get_pool_name(pooled._pool), connector.unwrap_proxy(connection)
        get_facts = partial(select_facts, vars(pooled._pool._dialect), _FACT_NAMES.split())
        pooled.info[RecordedConnection] = RecordedConnection(name, "sqlalchemy", raw, get_facts)
    recorded: RecordedConnection = pooled.info[RecordedConnection]
    record = pooled._connection_record  # an execution option adds a callback that reverts it
    recorded.has_temporary_mode = bool(record and record.finalize_callback)
    return recorded


def _can_create_connections(pool: Any) -> bool:
    """False for `creator=lambda: connection`, where a new pool would get the live connection."""
    if pool not in _creates_connections:
        is_distinct = True
        if getattr(pool._creator, "__module__", None) != create_engine.__module__:
            first, second = pool._invoke_creator(None), pool._invoke_creator(None)
            if is_distinct := first is not second:
                connector.release_connection(first, pool._creator)
                connector.release_connection(second, pool._creator)
        _creates_connections[pool] = is_distinct
    return _creates_connections[pool]


class _EngineOpener(ConnectionOpener):
    def __init__(self, engine: Engine) -> None:
        self.key = _get_pool_name(engine.pool)
        self.database = engine.url.host, engine.url.port, engine.url.database or id(engine.pool)
        self._engine = engine

    def borrow_connection(self, cleanup: ExitStack) -> OpenedConnection | None:
        pooled = find_open_connection(self._engine)
        if pooled is None and self._engine.name == "sqlite":  # it may be an in-memory database
            pooled = self._engine.raw_connection()
            cleanup.callback(pooled.close)
        return pooled and OpenedConnection(connector.unwrap_proxy(pooled), is_borrowed=True)

    def open_connection(self, shadow: ShadowRun, cleanup: ExitStack) -> OpenedConnection:
        live_pool = self._engine.pool
        if not _can_create_connections(live_pool):
            raise drop_shadow(shadow, "the engine's creator returns only the live connection")
        pool = live_pool.recreate()  # empty, with the same creator and `connect` listeners
        cleanup.callback(pool.dispose)
        pooled = pool.connect()
        connection = pooled.dbapi_connection
        pooled.detach()
        live_raw = live_pool.connection.dbapi_connection if type(live_pool) is StaticPool else None
        return connector.adopt_connection(connection, live_pool._creator, live_raw, cleanup)


class ShadowPools:
    """One shadow's replacement for every engine's pool. Its dicts are keyed by pool name."""

    def __init__(self) -> None:
        self.live_infos: dict[str, Any] = {}
        self._targets: dict[str, ConnectionTarget] = {}

    def connect(
        self, shadow: ShadowRun, engine: Engine, live: RecordedConnection | None = None
    ) -> Any:
        """Return a pooled `ShadowConnection`, which replaces `live` if that is given."""
        dialect: Any = engine.dialect
        name = _get_pool_name(engine.pool)
        info = self.live_infos.get(name)
        target = ConnectionTarget(shadow, name, _EngineOpener(engine), info=info, live=live)
        if live is None:
            target = self._targets.setdefault(name, target)
        if getattr(dialect, "server_version_info", None) is None:  # the engine has never connected
            _initialize_dialect(dialect, target)
        driver = get_driver(dialect.loaded_dbapi.__name__)
        isolation_level = getattr(dialect, "_on_connect_isolation_level", None)
        info = target.find_recorded_info() or target.live_info
        is_autocommit = isolation_level == "AUTOCOMMIT" or bool(info and info["autocommit"])
        connection: Any = ShadowConnection(target, "sqlalchemy", driver, autocommit=is_autocommit)
        connection.sqlite_autocommit = info and info.get("sqlite_autocommit")
        return NullPool(lambda: connection, dialect=dialect).connect()


def _initialize_dialect(dialect: Any, target: ConnectionTarget) -> None:
    facts = target.get_info()["facts"]
    for name, value in facts.items():
        vars(dialect)[name] = tuple(value) if type(value) is list else value
    if not facts:
        with suppress(Exception), target.read_only.acquire():
            pass  # the first real connection initializes it


def _wrap_checkout(original: Any) -> Any:
    @wraps(original)
    def raw_connection(engine: Engine) -> Any:
        context = get_context()
        if context.shadow is None and context.interceptor is None:  # the unsampled fast path
            return original(engine)
        if shadow := connector.get_redirecting_shadow():
            return shadow.get_state(ShadowPools).connect(shadow, engine)
        pooled = original(engine)
        if (recorder := get_recorder()) and (recorded := get_recorded_connection(pooled)):
            recorded.inherit_scope(recorder)
        return pooled

    return raw_connection


def _create_cursor(
    interceptor: Interceptor, original: Any, pooled: Any, *args: Any, **kwargs: Any
) -> Any:
    cursor = original(pooled, *args, **kwargs)
    if not (recorded := get_recorded_connection(pooled)):
        return cursor
    block_live_connection()
    return cursor if interceptor.is_replaying else RecordedCursor(cursor, recorded)


def _create_control_method(name: str, _original: object) -> Any:
    def end_transaction(pooled: Any) -> Any:
        method = getattr(pooled.dbapi_connection, name)
        if get_context().interceptor is None or not (recorded := get_recorded_connection(pooled)):
            return method()
        block_live_connection()
        return recorded.record_end(name.upper(), method)

    return end_transaction


def _finalize_checkout(
    _interceptor: Interceptor, original: Any, dbapi_connection: Any, *args: Any, **kwargs: Any
) -> Any:
    """The garbage collector returns a leaked live connection on any thread, even a shadow's."""
    is_collected = dbapi_connection is None
    with suppress_instrumentation(Mode.INTERNAL) if is_collected else nullcontext():
        return original(dbapi_connection, *args, **kwargs)


_POOLED_CONNECTION = "sqlalchemy.pool.base:_ConnectionFairy"
PATCHES = [
    Patch("sqlalchemy:Engine", "raw_connection", _wrap_checkout),
    intercept("sqlalchemy.pool.base", "_finalize_fairy", _finalize_checkout),
    intercept(_POOLED_CONNECTION, "cursor", _create_cursor),
    # The class provides these two through `__getattr__`.
    Patch(_POOLED_CONNECTION, "commit", partial(_create_control_method, "commit"), is_new=True),
    Patch(_POOLED_CONNECTION, "rollback", partial(_create_control_method, "rollback"), is_new=True),
]
