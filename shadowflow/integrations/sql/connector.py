"""The connections of `effects.database`: recorded in live code, and replaced in a shadow."""

import functools
import hashlib
import weakref
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import methodcaller
from time import perf_counter
from typing import Any

import wrapt

from ..._context import ShadowRun, block_operation, get_context
from ..._values.copy.copier import Copier, share_original
from ..._values.registry import TypeHandler, registry
from .dbapi import detect_driver, get_driver
from .deferred import DeferredCursor, DeferredProxy
from .deferred import get_redirecting_shadow as get_redirecting_shadow
from .read_only import ConnectionOpener, OpenedConnection
from .recorded_connection import RecordedConnection, get_sqlite_autocommit
from .recorded_cursor import RecordedCursor
from .rows import KNOWN_ROW_FORMATS, get_row_format
from .shadow_connection import EXECUTE_METHODS, SETUP_METHODS, ShadowConnection
from .target import ConnectionTarget
from .transactions import track_transaction

_FACTORY_ATTRIBUTES = ("row_factory", "cursor_factory", "cursorclass")
_MAX_CACHED_OPTIONS = 256
_SETUP_PREFIXES = ("add_", "autocommit", "create_", "remove_", "set_")


def _read_options(raw: Any, info: dict[str, Any] | None = None) -> dict[str, Any]:
    """Return the arguments for a `ShadowConnection` that behaves like `raw`."""
    driver = detect_driver(raw)
    # sqlite3 reports its mode only on the connection's thread, and raises once it is closed.
    is_autocommit = info["autocommit"] if info else driver.is_autocommit(raw)
    options = {"form": driver.name, "driver": driver, "autocommit": is_autocommit}
    options["sqlite_autocommit"] = info["sqlite_autocommit"] if info else get_sqlite_autocommit(raw)
    return options | {name: getattr(raw, name, None) for name in _FACTORY_ATTRIBUTES}


def _discover_options(target: ConnectionTarget) -> dict[str, Any]:
    """For a connection that live code in this process has never opened."""
    if (info := target.find_recorded_info()) and "rows" in info["facts"]:
        driver = get_driver(info["driver"])
        options = {"form": driver.name, "driver": driver, "autocommit": info["autocommit"]}
        options["sqlite_autocommit"] = info.get("sqlite_autocommit")
        return options | {driver.row_factory_attribute: info["facts"]["rows"]}
    with target.read_only.acquire() as opened:
        return _read_options(opened.raw)


def _get_facts(raw: Any) -> dict[str, Any]:
    row_format = get_row_format(getattr(raw, detect_driver(raw).row_factory_attribute, None))
    return {"rows": row_format} if row_format in KNOWN_ROW_FORMATS else {}


class Connector:
    """The return value of `effects.database`."""

    def __init__(self, connect: Callable[..., Any]) -> None:
        functools.update_wrapper(self, connect, updated=())
        self._connect = connect
        self._options_by_name: dict[str, dict[str, Any]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        create_connection, shadow = partial(self._open, args, kwargs), get_redirecting_shadow()
        return DeferredConnection(shadow, create_connection) if shadow else create_connection()

    def _open(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = repr((id(self._connect), args, sorted(kwargs.items())))  # it may contain a password
        name = "driver " + hashlib.blake2s(call.encode(errors="replace"), digest_size=8).hexdigest()
        connect = partial(self._connect, *args, **kwargs)
        if shadow := get_redirecting_shadow():
            target = ConnectionTarget(shadow, name, _DriverOpener(name, connect, None))
            options = self._options_by_name.get(name) or _discover_options(target)
            return ShadowConnection(target, **options)
        connection = connect()
        if len(self._options_by_name) < _MAX_CACHED_OPTIONS:
            self._options_by_name[name] = _read_options(unwrap_proxy(connection))
        return LiveConnection(connection, name, connect)


class _DriverOpener(ConnectionOpener):
    def __init__(self, name: str, connect: partial[Any], live_raw: Any) -> None:
        self.key, self.database = (name, id(live_raw)), name
        self._connect, self._live_raw = connect, live_raw

    def borrow_connection(self, cleanup: ExitStack) -> OpenedConnection | None:
        if (raw := self._live_raw) is not None:
            driver = detect_driver(raw)
            if driver.vendor == "sqlite" or driver.is_in_transaction(raw):
                return OpenedConnection(raw, is_borrowed=True)
        return None

    def open_connection(self, shadow: ShadowRun, cleanup: ExitStack) -> OpenedConnection:
        connection = self._connect()
        if unwrap_proxy(connection) is self._live_raw:
            reason = "the function given to effects.database must return a new connection"
            raise block_operation(reason)
        return adopt_connection(connection, self._connect.func, self._live_raw, cleanup)


class _ShadowConnections(dict[RecordedConnection, ShadowConnection]):
    """One shadow's replacement for each `LiveConnection`."""


class LiveConnection(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A proxy for a live connection. In a shadow, it redirects to a `ShadowConnection`."""

    def __init__(self, connection: Any, name: str, connect: partial[Any]) -> None:
        super().__init__(connection)
        raw = unwrap_proxy(connection)
        self._self_connect = connect
        self._self_setup_callbacks: list[Callable[[Any], object]] = []
        form, get_facts = detect_driver(raw).name, partial(_get_facts, raw)
        self._self_recorded = RecordedConnection(name, form, raw, get_facts)
        self._self_recorded.get_proxy = weakref.ref(self)

    def get_shadow_connection(self) -> ShadowConnection | None:
        if (shadow := get_redirecting_shadow()) is None:
            return None
        connections, live = shadow.get_state(_ShadowConnections), self._self_recorded
        if live not in connections:
            options = _read_options(live.raw, live.info)
            opener = _DriverOpener(live.name, self._self_connect, live.raw)
            target = ConnectionTarget(shadow, live.name, opener, live=live)
            connections[live] = ShadowConnection(target, **options)
            connections[live].setup_callbacks += self._self_setup_callbacks
        return connections[live]

    def cursor(self, *args: Any, **kwargs: Any) -> Any:
        if shadow := get_redirecting_shadow():
            return _create_deferred_cursor(shadow, self, args, kwargs)
        return RecordedCursor(self.__wrapped__.cursor(*args, **kwargs), self._self_recorded)

    def _end_transaction(self, statement: str, method_name: str, *args: Any) -> Any:
        if shadow_connection := self.get_shadow_connection():
            return getattr(shadow_connection, method_name)(*args)
        send = partial(getattr(self.__wrapped__, method_name), *args)
        live = self._self_recorded
        if method_name == "__exit__":
            live.is_entered = False
        return (live.record_control if method_name == "close" else live.record_end)(statement, send)

    def commit(self) -> Any:
        return self._end_transaction("COMMIT", "commit")

    def rollback(self) -> Any:
        return self._end_transaction("ROLLBACK", "rollback")

    def close(self) -> Any:
        return self._end_transaction("ROLLBACK", "close")

    def __enter__(self) -> Any:
        if not self.get_shadow_connection():
            self.__wrapped__.__enter__()
            self._self_recorded.is_entered = True
        return self

    def __exit__(self, *exc_info: Any) -> Any:
        is_commit = exc_info[0] is None and self._self_recorded.driver.commits_on_exit
        return self._end_transaction("COMMIT" if is_commit else "ROLLBACK", "__exit__", *exc_info)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_self_"):
            raise AttributeError(name)
        shadow_connection = self.get_shadow_connection()
        value = getattr(shadow_connection or self.__wrapped__, name)
        if name in EXECUTE_METHODS:
            return getattr(self.cursor(), name)
        if shadow_connection:
            return value
        if name == "begin":
            return lambda: self._self_recorded.record_control("BEGIN", value)
        if name == "transaction":
            return partial(self._record_transaction, value)
        if name in SETUP_METHODS:
            return partial(self._call_setup_method, name)
        return value

    @contextmanager
    def _record_transaction(self, create_transaction: Any, /, *args: Any, **kwargs: Any) -> Any:
        live, transaction = self._self_recorded, create_transaction(*args, **kwargs)
        is_nested = live.driver.is_in_transaction(live.raw)
        with track_transaction(transaction, is_nested, live.record_control) as block:
            yield block

    def _call_setup_method(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        self._self_setup_callbacks.append(methodcaller(name, *args, **kwargs))
        return self._self_setup_callbacks[-1](self.__wrapped__)

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_self_") and (shadow_connection := self.get_shadow_connection()):
            setattr(shadow_connection, name, value)
        else:
            super().__setattr__(name, value)


class DeferredConnection(DeferredProxy):
    """A connection that a shadow opened. It connects when live code first uses it."""

    def __init__(self, shadow: ShadowRun, create_connection: Callable[[], Any]) -> None:
        super().__init__(shadow, create_connection)
        self.get_target().add_setup_step = self._setup_steps.append

    def _create_shadow_target(self) -> Any:
        if self._live_target is None:
            return super()._create_shadow_target()
        return self._live_target.get_shadow_connection()

    def _configure_live_target(self, target: Any) -> Any:
        super()._configure_live_target(target)
        unwrap_proxy(target).commit()  # ends the transaction of a SET, and its local settings
        return target

    def _is_idle(self) -> bool:
        raw = unwrap_proxy(self._live_target)
        return not detect_driver(raw).is_in_transaction(raw)

    def cursor(self, *args: Any, **kwargs: Any) -> Any:
        if shadow := get_redirecting_shadow():
            return _create_deferred_cursor(shadow, self, args, kwargs)
        return self.get_target().cursor(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        if name in EXECUTE_METHODS:
            return getattr(self.cursor(), name)
        if name.startswith(_SETUP_PREFIXES) and callable(value):
            return lambda *args, **kwargs: self._run_setup_step(methodcaller(name, *args, **kwargs))
        return value


def resolve_proxy(value: Any) -> Any:
    """Return the connection or cursor that `value` forwards to in this context."""
    if type(value) is LiveConnection:
        return value.get_shadow_connection() or value
    return value.get_target() if issubclass(type(value), DeferredProxy) else value


def _create_deferred_cursor(shadow: ShadowRun, connection: Any, args: Any, kwargs: Any) -> Any:
    create_cursor = methodcaller("cursor", *args, **kwargs)
    return DeferredCursor(shadow, connection, lambda: create_cursor(resolve_proxy(connection)))


def unwrap_proxy(value: Any) -> Any:
    """Return the driver's object from inside our proxy or a pool's."""
    while type(value) not in (LiveConnection, RecordedCursor):
        if issubclass(type(value), DeferredProxy):
            value = value.get_target()
        elif hasattr(type(value), "driver_connection"):
            value = value.driver_connection
        else:
            return value
    return value.__wrapped__


def release_connection(connection: Any, connect: Any) -> None:
    """Close `connection`, or return it if `connect` took it from one of psycopg's pools."""
    pool = getattr(connection, "_pool", None) or getattr(connect, "__self__", None)
    getattr(pool, "putconn", type(connection).close)(connection)


def adopt_connection(
    connection: Any, connect: Any, live_raw: Any, cleanup: ExitStack
) -> OpenedConnection:
    """Take ownership of a `connection` that the application's function `connect` returned."""
    cleanup.callback(release_connection, connection, connect)
    raw = unwrap_proxy(connection)
    raw.commit()  # preserves the settings that the application has applied
    return OpenedConnection(raw, is_pooled=raw is not connection, live_raw=live_raw)


def _copy_connection(copier: Copier, connection: Any) -> Any:
    """The proxy is shared. Its shadow connection needs the live role and schemas."""
    live = connection._live_target if type(connection) is DeferredConnection else connection
    if live is not None and get_context().shadow is None:
        read_info = partial(live._self_recorded.get_info_since, perf_counter())
        copier.after_current_callbacks.append(read_info)
    return connection


_CONNECTION_HANDLER = TypeHandler(lambda _: "connection", copy=_copy_connection)
registry.register(dict.fromkeys((LiveConnection, DeferredConnection), _CONNECTION_HANDLER))
registry.register({Connector: TypeHandler(copy=share_original)})
