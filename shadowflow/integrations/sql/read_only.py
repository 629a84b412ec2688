"""A shadow's real connection. It only reads, and holds no transaction between two statements.

So no lock or setting outlives a statement, and a pooler can reuse its server connection at once.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from time import monotonic, perf_counter
from typing import Any, NamedTuple

from ..._context import Mode, ShadowRun, block_operation, suppress_instrumentation
from ..._recording.replayer import block_missing_read
from ..._runtime.executor import get_unpatched
from .dbapi import detect_driver, execute_sql
from .mysql_settings import query_mysql_settings
from .session_settings import SessionSettings, suppress_implicit_begin
from .slots import reserve_slot

type SettingChanges = list[tuple[str, Any]]  # the shadow's SET statements, with their parameters

_MAX_TIMEOUT_MS = 2**31 - 1
_LOWER_POSTGRESQL_TIMEOUT = (
    "set_config('statement_timeout', least(nullif(extract(epoch from "
    "current_setting('statement_timeout')::interval), 0) * 1000, {})::bigint::text, true)"
)


class OpenedConnection(NamedTuple):
    raw: Any
    create_cursor: Callable[[], Any] | None = None  # the framework's, if it wraps the driver's
    is_borrowed: bool = False  # it is a test's connection
    is_pooled: bool = False  # it returns to a live pool
    live_raw: Any = None  # the live connection, which may hold an in-memory database


class ConnectionOpener(ABC):
    """The framework-specific part of opening a real connection.

    Attributes:
        key: Within one shadow, openers with equal keys share a connection.
        database: The `db_connections` limit applies to each distinct value.
    """

    key: Hashable
    database: Hashable

    @abstractmethod
    def borrow_connection(self, cleanup: ExitStack) -> OpenedConnection | None:
        """Inline: return the test's connection, if a new one might not see all of its rows."""

    @abstractmethod
    def open_connection(self, shadow: ShadowRun, cleanup: ExitStack) -> OpenedConnection:
        """Open a new connection, and register its release with `cleanup`."""


def drop_shadow(shadow: ShadowRun, reason: str) -> BaseException:
    """Return the exception to raise. The shadow is dropped even if the candidate catches it."""
    shadow.drop_reason = "database"
    return block_operation(reason)


def is_read_only_error(error: BaseException) -> bool:
    return (
        "25006" in (getattr(error, "sqlstate", None), getattr(error, "pgcode", None))
        or error.args[:1] == (1792,)
        or getattr(error, "sqlite_errorname", None) == "SQLITE_READONLY"
    )


class ReadOnlyConnection:
    """Connects on first use, and closes when the shadow ends or reaches its deadline."""

    _opened: OpenedConnection | None = None
    _is_closed = False

    def __init__(self, shadow: ShadowRun, opener: ConnectionOpener) -> None:
        self._shadow, self.opener = shadow, opener
        self._lock = get_unpatched("RLock")()
        self._cleanup = ExitStack()
        shadow.deadline_callbacks.append(self.close)
        shadow.cleanup_callbacks.append(self.close)

    @contextmanager
    def acquire(self) -> Iterator[OpenedConnection]:
        try:
            with self._lock, suppress_instrumentation(Mode.INTERNAL):
                if self._is_closed:
                    reason = "the candidate used its database connection after the shadow ended"
                    raise block_operation(reason)
                if not self._opened:
                    with self._exclude_duration(), ExitStack() as cleanup:
                        self._opened, self._cleanup = self._open(cleanup), cleanup.pop_all()
                yield self._opened
        finally:
            if self._is_closed:
                self.close()

    def _open(self, cleanup: ExitStack) -> OpenedConnection:
        if self._shadow.is_offline:
            raise block_missing_read("sql")
        if not self._shadow.is_inline:
            if not reserve_slot(self.opener.database, cleanup):
                reason = "shadows already hold db_connections connections to this database"
                raise drop_shadow(self._shadow, reason)
        elif borrowed := self.opener.borrow_connection(cleanup):
            return borrowed
        opened = self.opener.open_connection(self._shadow, cleanup)
        if detect_driver(opened.raw).vendor == "sqlite":
            _copy_in_memory_database(self._shadow, opened.live_raw, opened.raw)
        return opened

    @contextmanager
    def begin_transaction(
        self, live_settings: SessionSettings, changes: SettingChanges
    ) -> Iterator[OpenedConnection]:
        """Yield the connection in a read-only transaction with `live_settings` and `changes`."""
        with self.acquire() as opened:
            live_settings = {} if opened.is_borrowed else live_settings
            with ExitStack() as transaction:
                with self._exclude_duration():
                    transaction.enter_context(
                        begin_read(opened, self._shadow, live_settings, changes)
                    )
                yield opened
                with self._exclude_duration():
                    transaction.close()

    @contextmanager
    def _exclude_duration(self) -> Iterator[None]:
        """For work that the function would not do on a live connection."""
        start_time = perf_counter()
        try:
            yield
        finally:
            self._shadow.guard_seconds += perf_counter() - start_time

    def close(self) -> None:
        """If another thread is executing a statement, that thread closes when it finishes."""
        self._is_closed = True
        if self._lock.acquire(blocking=False):
            try:
                with suppress(Exception), suppress_instrumentation(Mode.INTERNAL):
                    self._opened = None
                    self._cleanup.close()
            finally:
                self._lock.release()


def begin_read(
    opened: OpenedConnection, shadow: ShadowRun, live: SessionSettings, changes: SettingChanges
) -> AbstractContextManager[None]:
    """Make `opened` read-only for a block, in a savepoint if it has a transaction."""
    return _BEGIN_BY_VENDOR[detect_driver(opened.raw).vendor](opened, shadow, live, changes)


def _copy_in_memory_database(shadow: ShadowRun, live_raw: Any, raw: Any) -> None:
    path = execute_sql(raw, "PRAGMA database_list")[0][2]
    if path or execute_sql(raw, "SELECT 1 FROM sqlite_master")[0]:
        return
    try:
        if execute_sql(live_raw, "PRAGMA page_count")[0][0]:
            raw.deserialize(live_raw.serialize())
    except Exception:
        reason = "this in-memory database cannot be read from another thread"
        raise drop_shadow(shadow, reason) from None


def _get_timeout_ms(shadow: ShadowRun) -> int:
    remaining_ms = max(shadow.deadline - monotonic(), 0) * 1000 + 50
    return math.ceil(min(remaining_ms, _MAX_TIMEOUT_MS))


@contextmanager
def _begin_postgresql(
    opened: OpenedConnection, shadow: ShadowRun, live: SessionSettings, changes: SettingChanges
) -> Iterator[None]:
    raw = opened.raw
    begin, end = "BEGIN READ ONLY", "ROLLBACK"
    if detect_driver(raw).is_in_transaction(raw):
        begin, end = "SAVEPOINT shadowflow", "ROLLBACK TO shadowflow; RELEASE shadowflow"
    with suppress_implicit_begin(raw):
        try:
            calls = ", ".join(["set_config(%s, %s, true)"] * len(live))
            arguments = [part for setting in live.items() for part in setting]
            execute_sql(raw, f"{begin}; SELECT {calls}", arguments)
            for statement, parameters in changes:  # the rollback undoes even a plain SET
                execute_sql(raw, statement, parameters)
            lower_timeout = _LOWER_POSTGRESQL_TIMEOUT.format(_get_timeout_ms(shadow))
            execute_sql(raw, f"SET LOCAL transaction_read_only = on; SELECT {lower_timeout}")
            yield
        finally:
            if not raw.closed:
                execute_sql(raw, end)


@contextmanager
def _begin_mysql(
    opened: OpenedConnection, shadow: ShadowRun, live: SessionSettings, changes: SettingChanges
) -> Iterator[None]:
    raw = opened.raw
    if changes and (opened.is_borrowed or opened.is_pooled):  # a rollback does not undo a SET
        raise block_operation(
            "the shadow changed a setting, and then read through a MySQL connection that belongs "
            "to a test or a live pool"
        )
    if opened.is_borrowed:  # MySQL cannot make a transaction read-only once it has begun
        execute_sql(raw, "SAVEPOINT shadowflow")
        try:
            yield
        finally:
            execute_sql(raw, "ROLLBACK TO SAVEPOINT shadowflow")
        return
    original, is_pinned = query_mysql_settings(raw), detect_driver(raw).is_in_transaction(raw)
    begin, end = "START TRANSACTION READ ONLY", "ROLLBACK"
    if is_pinned:  # the rollback releases the metadata locks
        begin, end = "SAVEPOINT shadowflow", "ROLLBACK TO SAVEPOINT shadowflow"
    timeout = min(filter(None, (live.get("limit"), _get_timeout_ms(shadow) / 1000, 10**6)))
    try:
        _apply_mysql_settings(raw, original | live | {"limit": timeout}, original)
        execute_sql(raw, begin)
        for statement, parameters in changes:
            execute_sql(raw, statement, parameters)
        yield
    finally:
        with suppress(Exception):
            execute_sql(raw, end)
        with suppress(Exception):  # a `creator` may have taken the connection from a live pool
            _apply_mysql_settings(raw, original, live)


def _apply_mysql_settings(raw: Any, new: SessionSettings, previous: SessionSettings) -> None:
    execute_sql(
        raw,
        f"SET /*M! max_statement_time = {new['limit']}, */ /*!50708 max_execution_time = "
        f"{int(new['limit'] * 1000)}, */ sql_notes = @@sql_notes",
    )
    for name, command in ("role", "SET ROLE"), ("database", "USE"):
        if (value := new[name]) != previous.get(name, value) and (value or name == "role"):
            is_verbatim = name == "role" and (not value or value == "NONE" or "`" in value)
            quoted = "`{}`".format(str(value).replace("`", "``"))
            execute_sql(raw, f"{command} {(value or 'NONE') if is_verbatim else quoted}")


@contextmanager
def _begin_sqlite(opened: OpenedConnection, shadow: ShadowRun, *_: object) -> Iterator[None]:
    raw = opened.raw
    [(was_read_only,)] = execute_sql(raw, "PRAGMA query_only")
    execute_sql(raw, "PRAGMA query_only = ON")
    if not opened.is_borrowed:
        raw.set_progress_handler(lambda: monotonic() > shadow.deadline, 10_000)
    try:
        yield
    finally:
        if not opened.is_borrowed:
            raw.set_progress_handler(None, 0)
            if raw.in_transaction:  # its shared lock would block live writers
                raw.rollback()
        execute_sql(raw, f"PRAGMA query_only = {was_read_only}")


@contextmanager
def _begin_unknown(opened: OpenedConnection, *_: object) -> Iterator[None]:
    """An unknown database cannot be made read-only, so the transaction is only rolled back."""
    with ExitStack() as cleanup:
        if getattr(opened.raw, "autocommit", None) is True:
            opened.raw.autocommit = False
            cleanup.callback(setattr, opened.raw, "autocommit", True)
        if not opened.is_borrowed:
            cleanup.callback(opened.raw.rollback)
        yield


_BEGIN_BY_VENDOR: dict[str, Callable[..., AbstractContextManager[None]]] = {
    "postgresql": _begin_postgresql,
    "mysql": _begin_mysql,
    "sqlite": _begin_sqlite,
    "other": _begin_unknown,
}
