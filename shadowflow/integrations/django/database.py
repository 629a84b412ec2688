"""Records Django's SQL and commit hooks, and redirects `connections` in a shadow."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial, wraps
from time import perf_counter
from typing import Any, Self

from django.conf import settings
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
lazy from django.contrib.contenttypes.models import ContentType

from ..._context import ShadowRun, get_context, suppress_instrumentation
from ..._recording.interceptor import Interceptor
from ..._recording.patching import Patch, intercept
from ..._recording.recorder import Recorder
from ..._recording.replayer import Replayer
from ..._values.copy.copier import Copier
from ..base import CommitCallbackFactory, Isolation
from ..sql.connector import unwrap_proxy
from ..sql.recorded_connection import RecordedConnection, block_live_connection, select_facts
from ..sql.recorded_cursor import RecordedCursor
from ..sql.session_settings import detect_setting_change
from ..sql.slots import close_idle_connections
from ..sql.uncommitted import may_write, track_statement
from .wrappers import FACT_NAMES, ShadowWrapper, ShadowWrappers, WrapperSnapshot


def _get_recorded_connection(wrapper: Any) -> RecordedConnection:
    recorded: RecordedConnection | None = vars(wrapper).get("_shadowflow_connection")
    raw = unwrap_proxy(wrapper.connection)  # it may be a pool's proxy
    if recorded is None or recorded.raw is not raw:
        get_facts = partial(select_facts, vars(wrapper), FACT_NAMES)
        recorded = RecordedConnection(f"django {wrapper.alias}", "django", raw, get_facts)
        wrapper._shadowflow_connection = recorded
    return recorded


class DatabaseIsolation(Isolation):
    can_replay_rollback = True
    _has_added_hooks = False  # whether the serving function called `on_commit`

    def __init__(self) -> None:
        self._start_time = perf_counter()
        wrappers = connections.all(initialized_only=True)
        self._hook_count = sum([len(wrapper.run_on_commit) for wrapper in wrappers])
        self._snapshots = {wrapper.alias: WrapperSnapshot.capture(wrapper) for wrapper in wrappers}
        self._infos: dict[str, Any] = {}
        self._content_types = _copy_content_types() if "django_tenants" in sys.modules else None

    @classmethod
    def capture(cls, copier: Copier) -> Self | None:
        return cls() if settings.configured else None

    def defer_until_commit(self, create_callback: CommitCallbackFactory) -> bool:
        for wrapper in connections.all(initialized_only=True):
            if wrapper.in_atomic_block:
                with suppress_instrumentation():
                    BaseDatabaseWrapper.on_commit(wrapper, create_callback())
                return True
        return False

    def isolate_shadow(self, shadow: ShadowRun) -> AbstractContextManager[object]:
        wrappers = shadow.get_state(ShadowWrappers)
        wrappers.snapshots, wrappers.infos = self._snapshots, self._infos
        wrappers.content_types, wrappers.main_thread_id = self._content_types, threading.get_ident()
        return nullcontext()

    def finish_call(self) -> None:
        # A live rollback is not recorded and runs no hook, so the shadow's transaction stays open.
        if (shadow := get_context().shadow) and not shadow.is_rolled_back:
            shadow.get_state(ShadowWrappers).end_inherited_transactions(shadow)

    def get_changes(self, *, is_live: bool) -> dict[str, object]:
        if is_live:
            self._update_live_state()
        elif (shadow := get_context().shadow) and shadow.is_inline:
            # The commit is still pending, so only the presence of hooks can be compared.
            has_hooks = shadow.get_state(ShadowWrappers).has_pending_hooks()
            if has_hooks != self._has_added_hooks:
                return {"on_commit": ["only one side has a hook"]}
        return {}

    def _update_live_state(self) -> None:
        wrappers = connections.all(initialized_only=True)
        hook_count = sum([len(wrapper.run_on_commit) for wrapper in wrappers])
        self._has_added_hooks = hook_count > self._hook_count
        for wrapper in wrappers:
            if wrapper.alias not in self._snapshots:  # the serving function created it
                snapshot = WrapperSnapshot.capture(wrapper, in_atomic_block=False)
                self._snapshots[wrapper.alias] = snapshot
            if wrapper.connection is not None and wrapper.vendor != "sqlite":
                info = _get_recorded_connection(wrapper).get_info_since(self._start_time)
                self._infos[wrapper.alias] = info

    @contextmanager
    def isolate_hooks(self) -> Iterator[None]:
        try:
            yield
        finally:
            connections.close_all()  # otherwise an idle worker holds a connection of the live pool


def _copy_content_types() -> dict[str, Any]:
    """Content type ids differ by tenant, so each shadow needs a copy of the cache."""
    return {alias: types.copy() for alias, types in ContentType.objects._cache.copy().items()}


def _redirect_content_types(_original: object) -> property:
    def get_cache(manager: Any) -> Any:
        shadow = get_context().shadow
        copy = shadow.get_state(ShadowWrappers).content_types if shadow else None
        return vars(manager)["_cache"] if copy is None else copy

    return property(get_cache, lambda manager, cache: vars(manager).update(_cache=cache))


def _wrap_cursor(interceptor: Interceptor, wrapper: Any, cursor: Any) -> Any:
    if not interceptor.is_replaying:
        return RecordedCursor(cursor, _get_recorded_connection(wrapper))
    if not isinstance(wrapper, ShadowWrapper):
        block_live_connection()
    return cursor


def _prepare_cursor(interceptor: Interceptor, original: Any, wrapper: Any, cursor: Any) -> Any:
    return original(wrapper, _wrap_cursor(interceptor, wrapper, cursor))


def _wrap_execute(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def execute(self: Any, sql: Any, params: Any, many: bool, executor: Any) -> Any:
        if (interceptor := get_context().interceptor) is None:
            track_statement(unwrap_proxy(self.db.connection), may_write(sql))
            detect_setting_change(sql, None if many else params)
        elif type(self.cursor) is not RecordedCursor:  # it was created before the recording
            self.cursor = _wrap_cursor(interceptor, self.db, self.cursor)
        return original(self, sql, params, many, executor)

    return execute


def _end_transaction(statement: str, _interceptor: Interceptor, original: Any, wrapper: Any) -> Any:
    if isinstance(wrapper, ShadowWrapper) or wrapper.connection is None:
        return original(wrapper)
    block_live_connection()
    return _get_recorded_connection(wrapper).record_control(statement, partial(original, wrapper))


def _connect(_interceptor: Interceptor, original: Any, wrapper: Any) -> Any:
    """A connection's initialization is not part of the call that first needs it."""
    block_live_connection()
    with suppress_instrumentation():
        return original(wrapper)


def _record_hook(
    recorder: Recorder, original: Any, wrapper: Any, func: Any, *args: Any, **kwargs: Any
) -> Any:
    if not (wrapper.in_atomic_block and callable(func)):
        return original(wrapper, func, *args, **kwargs)

    @wraps(func)
    def run_hook() -> Any:
        with recorder.resume():
            if wrapper.connection is not None and not wrapper.in_atomic_block:
                # Otherwise a rollback in the hook would appear to undo the committed writes.
                _get_recorded_connection(wrapper).record_control("COMMIT")
            return func()

    return original(wrapper, run_hook, *args, **kwargs)


def _guard_hook(_replayer: Replayer, original: Any, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(wrapper, ShadowWrapper):
        block_live_connection()
    return original(wrapper, *args, **kwargs)


def _wrap_test_database(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def call_without_connections(*args: Any, **kwargs: Any) -> Any:
        close_idle_connections()  # PostgreSQL neither copies nor drops a database in use
        return original(*args, **kwargs)

    return call_without_connections


def _redirect_handler(name: str, shadow_method: Callable[..., Any]) -> Patch:
    def create_replacement(original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def redirected(handler: Any, *args: Any) -> Any:
            if (shadow := get_context().shadow) is None:
                return original(handler, *args)
            return shadow_method(shadow.get_state(ShadowWrappers), handler, *args)

        return redirected

    return Patch("django.db.utils:ConnectionHandler", name, create_replacement)


_WRAPPER = "django.db.backends.base.base:BaseDatabaseWrapper"
_CONTENT_TYPE_MANAGER = "django.contrib.contenttypes.models:ContentTypeManager"

PRIVATE_NAMES = {
    _WRAPPER: "_close _set_autocommit",
    _CONTENT_TYPE_MANAGER: "_cache",
    "django.db.backends.sqlite3.base:DatabaseWrapper": "_start_transaction_under_autocommit",
    "dj_db_conn_pool.core.mixins.core:DatabasePoolWrapperMixin": "_get_new_connection",
}
PATCHES = [
    Patch("django.db.backends.utils:CursorWrapper", "_execute_with_wrappers", _wrap_execute),
    Patch(_CONTENT_TYPE_MANAGER, "_cache", _redirect_content_types, is_new=True),
    Patch(
        "django.db.backends.base.creation:BaseDatabaseCreation",
        "clone_test_db destroy_test_db",
        _wrap_test_database,
    ),
    intercept(_WRAPPER, "_prepare_cursor", _prepare_cursor),
    intercept(_WRAPPER, "_commit", partial(_end_transaction, "COMMIT")),
    intercept(_WRAPPER, "_rollback close", partial(_end_transaction, "ROLLBACK")),
    intercept(_WRAPPER, "connect", _connect),
    intercept(_WRAPPER, "on_commit", record=_record_hook, replay=_guard_hook),
    _redirect_handler("__getitem__", ShadowWrappers.get_wrapper),
    _redirect_handler("__setitem__", ShadowWrappers.set_wrapper),
    _redirect_handler("__delitem__", ShadowWrappers.remove_wrapper),
    _redirect_handler("create_connection", ShadowWrappers.create_wrapper),
]
