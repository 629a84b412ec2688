"""A shadow's `DatabaseWrapper`s. They connect only for a read that was not recorded."""

import copy
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cache
from typing import Any, NamedTuple, Self

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.utils import load_backend

from ..._context import ShadowRun, block_operation, get_context
from ..sql.connector import unwrap_proxy
from ..sql.dbapi import get_driver
from ..sql.parameters import get_statement_text
from ..sql.read_only import ConnectionOpener, OpenedConnection
from ..sql.recorded_connection import ConnectionInfo
from ..sql.shadow_connection import USED_OUTSIDE_SHADOW, ShadowConnection
from ..sql.target import ConnectionTarget

FACT_NAMES = ("pg_version", "mysql_server_data")
"""The server metadata that a backend queries in order to generate SQL."""


class WrapperSnapshot(NamedTuple):
    wrapper: Any
    attributes: dict[str, Any]  # as they were before the serving function ran

    @classmethod
    def capture(cls, wrapper: Any, **overrides: Any) -> Self:
        # A rollback is detected by Django discarding the commit hooks, so they must not be held.
        overrides |= {"run_on_commit": None, "atomic_blocks": wrapper.atomic_blocks.copy()}
        return cls(wrapper, vars(wrapper) | overrides)


def _clone_wrapper(cls: Any, attributes: dict[str, Any], config: dict[str, Any], alias: str) -> Any:
    """Copy `attributes`, such as the tenant, without the side effects of a backend's `__init__`."""
    wrapper = object.__new__(cls)
    for name, value in attributes.items():
        # A method that a tool has wrapped on the instance is bound to the live wrapper.
        if not (callable(value) and hasattr(cls, name)):
            vars(wrapper)[name] = value
    BaseDatabaseWrapper.__init__(wrapper, config, alias)
    for name in "introspection", "ops":
        if (helper := attributes.get(name)) and type(helper) is not type(getattr(wrapper, name)):
            setattr(wrapper, name, type(helper)(wrapper))
    return wrapper


def _disable_pooling(config: dict[str, Any]) -> dict[str, Any]:
    options = {name: value for name, value in config["OPTIONS"].items() if name != "pool"}
    return {**config, "OPTIONS": options, "CONN_HEALTH_CHECKS": False}


@cache
def _get_unpooled_class(backend: Any) -> Any:
    """Return the class for a real connection, which bypasses django-db-connection-pool."""
    if not hasattr(backend, "_get_new_connection"):
        return backend
    base = next(cls for cls in backend.__mro__ if cls.__module__.startswith("django."))
    methods = {"get_new_connection": backend._get_new_connection}
    return type(backend.__name__, (backend,), methods | {"_set_autocommit": base._set_autocommit})


@cache
def _get_shadow_class(backend: Any) -> Any:
    return type(backend.__name__, (ShadowWrapper, backend), {"backend": backend})


class ShadowWrapper:
    """A mixin for a backend's `DatabaseWrapper`. It overrides each method that uses the driver."""

    backend: Any
    has_inherited_transaction = False

    def connect(self: Any) -> None:
        if (shadow := get_context().shadow) is None:
            raise block_operation(USED_OUTSIDE_SHADOW)
        wrappers = shadow.get_state(ShadowWrappers)
        opener, info = _WrapperOpener(wrappers, self), wrappers.infos.get(self.alias)
        target = ConnectionTarget(shadow, f"django {self.alias}", opener, info=info)
        driver = get_driver(self.Database.__name__)
        self.autocommit = self.settings_dict["AUTOCOMMIT"] and not self.in_atomic_block
        self.connection = ShadowConnection(target, "django", driver, autocommit=self.autocommit)
        self.ops.last_executed_query = lambda _cursor, sql, _params: sql
        self.ops.compose_sql = self._compose_sql

    def _compose_sql(self: Any, sql: str, params: Any) -> str:
        self.ensure_connection()
        return get_statement_text(self.connection.cursor().mogrify(sql, params), None)

    def _get_fact(self: Any, name: str) -> Any:
        """Take it from the live wrapper, from the recording, or else from the real connection."""
        if name not in vars(self):
            self.ensure_connection()
            target, shadow = self.connection.target, get_context().shadow
            facts = dict((target.find_recorded_info() or {}).get("facts", {}))
            if shadow and (live := shadow.get_state(ShadowWrappers).find_live_wrapper(self.alias)):
                facts |= vars(live)
            if name not in facts:
                with target.read_only.acquire() as opened:
                    real_wrapper = opened.create_cursor.__self__
                    facts[name] = getattr(real_wrapper, name)
            vars(self)[name] = facts[name]
        return vars(self)[name]

    pg_version = property(lambda self: self._get_fact("pg_version"))
    mysql_server_data = property(lambda self: self._get_fact("mysql_server_data"))

    def create_cursor(self: Any, name: str | None = None) -> Any:
        return self.connection.cursor()

    def _set_autocommit(self: Any, autocommit: bool) -> None:
        self.connection.set_autocommit(autocommit)

    def _start_transaction_under_autocommit(self: Any) -> None:
        self.connection.begin()

    def _close(self: Any) -> None:
        self.connection.close()

    def is_usable(self) -> bool:
        return True

    def close_pool(self) -> None:
        """The pool belongs to the live connections."""


class _WrapperOpener(ConnectionOpener):
    def __init__(self, wrappers: ShadowWrappers, wrapper: Any) -> None:
        self.database = tuple(str(wrapper.settings_dict[key]) for key in ("HOST", "PORT", "NAME"))
        self.key = wrapper.alias, self.database
        self._wrappers, self._wrapper = wrappers, wrapper
        self._live = wrappers.find_live_wrapper(wrapper.alias)

    def borrow_connection(self, cleanup: ExitStack) -> OpenedConnection | None:
        live = self._live
        if live and live.connection and (live.vendor == "sqlite" or not live.autocommit):
            raw = unwrap_proxy(live.connection)
            return OpenedConnection(raw, live.create_cursor, is_borrowed=True)
        return None

    def open_connection(self, shadow: ShadowRun, cleanup: ExitStack) -> OpenedConnection:
        wrapper, installed = self._wrapper, self._wrappers.by_thread_and_alias
        cls = _get_unpooled_class(wrapper.backend)
        config = wrapper.settings_dict | {"AUTOCOMMIT": True}
        real = _clone_wrapper(cls, vars(wrapper), config, wrapper.alias)
        real.inc_thread_sharing()
        key = threading.get_ident(), wrapper.alias
        previous = installed.get(key, wrapper)
        installed[key] = real  # for the application's `connection_created` receivers
        try:
            real.ensure_connection()
        finally:
            installed[key] = previous
            if real.connection is not None:
                cleanup.callback(real.connection.close)
        live_raw = self._live and unwrap_proxy(self._live.connection)
        return OpenedConnection(real.connection, real.create_cursor, live_raw=live_raw)


class ShadowWrappers:
    """One shadow's replacement for `django.db.connections`. It creates wrappers on first use."""

    # An isolation sets these from the caller's thread. The dicts are keyed by alias.
    snapshots: Mapping[str, WrapperSnapshot] = frozendict()
    infos: Mapping[str, ConnectionInfo] = frozendict()
    content_types: dict[str, Any] | None = None
    main_thread_id: int | None = None  # the one thread that continues from `snapshots`

    def __init__(self) -> None:
        self.by_thread_and_alias: dict[tuple[int, str], Any] = {}

    def find_live_wrapper(self, alias: str) -> Any:
        return self.snapshots[alias].wrapper if alias in self.snapshots else None

    def get_wrapper(self, handler: Any, alias: str) -> Any:
        key = threading.get_ident(), alias
        if key not in self.by_thread_and_alias:
            snapshot = self.snapshots.get(alias)
            if snapshot and key[0] == self.main_thread_id:
                self.by_thread_and_alias[key] = _restore_wrapper(snapshot, alias)
            elif snapshot or alias in handler.settings:
                self.by_thread_and_alias[key] = self.create_wrapper(handler, alias)
            else:
                raise handler.exception_class(f"The connection '{alias}' doesn't exist.")
        return self.by_thread_and_alias[key]

    def set_wrapper(self, _handler: Any, alias: str, wrapper: Any) -> None:
        self.by_thread_and_alias[threading.get_ident(), alias] = wrapper

    def remove_wrapper(self, _handler: Any, alias: str) -> None:
        self.by_thread_and_alias.pop((threading.get_ident(), alias), None)

    def create_wrapper(self, handler: Any, alias: str) -> Any:
        config = handler.settings[alias]
        backend = load_backend(config["ENGINE"]).DatabaseWrapper
        return _get_shadow_class(backend)(_disable_pooling(config), alias)

    def _get_inheriting_wrappers(self) -> list[Any]:
        """In the order of `DATABASES`, which is the order in which `ATOMIC_REQUESTS` commits."""
        keys = [(self.main_thread_id or 0, alias) for alias in self.snapshots]
        wrappers = map(self.by_thread_and_alias.get, keys)
        return [item for item in wrappers if getattr(item, "has_inherited_transaction", False)]

    def has_pending_hooks(self) -> bool:
        return any(wrapper.run_on_commit for wrapper in self._get_inheriting_wrappers())

    def end_inherited_transactions(self, shadow: ShadowRun) -> None:
        """End the `atomic` blocks that enclosed the call, which runs the shadow's commit hooks.

        Inline, the live blocks are still open, and the serving function's hooks have not run.
        """
        replayer: Any = get_context().interceptor
        for wrapper in self._get_inheriting_wrappers():
            if wrapper.needs_rollback and wrapper.connection:
                if not wrapper.connection.is_aborted:  # which must remain visible as a difference
                    wrapper.connection.rollback()
            elif not (shadow.is_inline or replayer.is_stopped):
                wrapper.in_atomic_block, wrapper.atomic_blocks = False, []
                wrapper.commit()
                wrapper.set_autocommit(True)


def _restore_wrapper(snapshot: WrapperSnapshot, alias: str) -> Any:
    live, attributes = snapshot
    config = _disable_pooling(live.settings_dict)
    wrapper = _clone_wrapper(_get_shadow_class(live.__class__), attributes, config, alias)
    wrapper.features = copy.copy(live.features)  # some are cached results of queries
    wrapper.features.connection = wrapper
    if attributes["in_atomic_block"]:
        wrapper.in_atomic_block = wrapper.has_inherited_transaction = wrapper.commit_on_exit = True
        wrapper.atomic_blocks = list(attributes["atomic_blocks"])
        wrapper.connect()
    return wrapper
