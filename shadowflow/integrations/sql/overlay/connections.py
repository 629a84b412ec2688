"""A connection that stays open between calls, so that it can pin a snapshot without a wait."""

import ctypes
import select
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any
lazy import sqlite3

lazy import psycopg2

from ...._context import Mode, ShadowRun, suppress_instrumentation
from ...._runtime.executor import get_unpatched
from ..dbapi import detect_driver, execute_sql
from ..read_only import ConnectionOpener, OpenedConnection
from ..slots import add_idle_connection, reserve_slot

MAX_SNAPSHOT_SECONDS = 30
_RESPONSE_TIMEOUT_SECONDS = 2
_MYSQL_QUERY_COMMAND = 3
# The server's timeout ends the snapshot even if this process is suspended.
_PIN_POSTGRESQL = f"""BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;
    SET LOCAL idle_in_transaction_session_timeout = '{MAX_SNAPSHOT_SECONDS}s'; SELECT 1""".encode()


class UnsupportedError(Exception):
    """Row changes cannot be compared. The message says why, and contains no application data."""


class SnapshotConnection:
    """It holds a `db_connections` slot until it is closed. A subclass supports one driver."""

    def __init__(self, opened: OpenedConnection, cleanup: ExitStack) -> None:
        self.opened, self.raw, self._cleanup = opened, opened.raw, cleanup
        self.database: Hashable = None
        self.key: Hashable = None
        self.lock = get_unpatched("RLock")()  # a timer may release it while a shadow reads
        self._is_pending = False

    def start_pin(self) -> None:
        """On the caller's thread, so it does not wait for the server."""
        self._is_pending = True
        self._send_pin()

    def is_pinned(self, timeout: float = 0) -> bool:
        """Whether the server has responded. `finish_pin` checks the response."""
        poller = select.poll()
        poller.register(self._get_socket(), select.POLLIN)
        return bool(poller.poll(timeout * 1000))

    def finish_pin(self) -> None:
        if self._is_pending:
            if not self.is_pinned(_RESPONSE_TIMEOUT_SECONDS):
                raise TimeoutError
            self._read_response()
            self._is_pending = False

    def release(self) -> None:
        """End the snapshot, and keep the connection for another call."""
        try:
            with suppress_instrumentation(Mode.INTERNAL):
                self._end_snapshot()
        except Exception:
            self.close()
        else:
            add_idle_connection(self)

    def close(self) -> None:
        with suppress(Exception), suppress_instrumentation(Mode.INTERNAL):
            self._cleanup.close()

    def configure(self) -> None:
        """Raises `UnsupportedError` if a snapshot could block live code."""

    def _end_snapshot(self) -> None:
        self.finish_pin()
        execute_sql(self.raw, "ROLLBACK")

    def _get_socket(self) -> Any:
        return self.raw.fileno()

    def _send_pin(self) -> None:
        raise NotImplementedError

    def _read_response(self) -> None:
        pass


class _PsycopgConnection(SnapshotConnection):
    def configure(self) -> None:
        self.raw.autocommit = True
        if execute_sql(self.raw, "SELECT pg_backend_pid()") != [(self.raw.info.backend_pid,)]:
            raise UnsupportedError("a snapshot would hold one of the pooler's connections")

    def _send_pin(self) -> None:
        self.raw.pgconn.send_query(_PIN_POSTGRESQL)

    def _read_response(self) -> None:
        while self.raw.pgconn.get_result():
            pass
        execute_sql(self.raw, "SAVEPOINT pinned")  # it fails unless the transaction is open


@cache
def _load_libpq() -> ctypes.CDLL:
    return ctypes.CDLL(psycopg2._psycopg.__file__)


class _Psycopg2Connection(_PsycopgConnection):
    def configure(self) -> None:
        super().configure()
        self._send_query = _load_libpq().PQsendQuery  # which psycopg2 does not expose

    def _send_pin(self) -> None:
        self._send_query(ctypes.c_void_p(self.raw.pgconn_ptr), _PIN_POSTGRESQL)

    def _read_response(self) -> None:
        execute_sql(self.raw, "SAVEPOINT pinned")  # libpq first discards the pending results


class _PyMySqlConnection(SnapshotConnection):
    def configure(self) -> None:
        execute_sql(self.raw, "SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ")

    def _get_socket(self) -> Any:
        return self.raw._sock

    def _send_pin(self) -> None:
        statement = "START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY"
        self.raw._execute_command(_MYSQL_QUERY_COMMAND, statement)

    def _read_response(self) -> None:
        self.raw._read_ok_packet()


class SqliteConnection(SnapshotConnection):
    """It is open only while pinned, since SQLite cleans up when a file's last connection closes."""

    def configure(self) -> None:
        path = execute_sql(self.raw, "PRAGMA database_list")[0][2]
        self._check_journal_mode()
        self._uri = f"{Path(path).as_uri()}?mode=rw"
        self._cleanup.close()  # the application's connection is bound to one thread

    def _check_journal_mode(self) -> None:
        if execute_sql(self.raw, "PRAGMA journal_mode") != [("wal",)]:
            raise UnsupportedError("without WAL mode, a SQLite snapshot would block live writes")

    def _send_pin(self) -> None:
        options: Any = {"timeout": 0, "check_same_thread": False, "autocommit": True}
        self.raw = sqlite3.connect(self._uri, uri=True, **options)
        self.raw.executescript("BEGIN; PRAGMA schema_version")
        self._check_journal_mode()

    def is_pinned(self, timeout: float = 0) -> bool:
        return True

    def _end_snapshot(self) -> None:
        self.raw.close()

    def close(self) -> None:
        with suppress(sqlite3.Error):
            self.raw.close()
        super().close()


_CLASSES_BY_DRIVER = {
    "psycopg": _PsycopgConnection,
    "psycopg2": _Psycopg2Connection,
    "pymysql": _PyMySqlConnection,
    "sqlite3": SqliteConnection,
}


@contextmanager
def open_private_connection(
    shadow: ShadowRun, opener: ConnectionOpener
) -> Iterator[tuple[OpenedConnection, ExitStack]]:
    """Yield a connection that no live code uses, and the stack that closes it after the block."""
    with suppress_instrumentation(Mode.INTERNAL), ExitStack() as cleanup:
        opened = opener.open_connection(shadow, cleanup)
        if opened.is_pooled:
            raise UnsupportedError("a snapshot would hold a connection of the live pool")
        yield opened, cleanup


def open_snapshot_connection(shadow: ShadowRun, opener: ConnectionOpener, key: Hashable) -> None:
    """Add an idle connection for `key`, if a slot is free."""
    with ExitStack() as slot:
        if not reserve_slot(opener.database, slot):
            return
        with open_private_connection(shadow, opener) as (opened, cleanup):
            if not (cls := _CLASSES_BY_DRIVER.get(detect_driver(opened.raw).name)):
                raise UnsupportedError("this driver cannot pin a snapshot")
            connection = cls(opened, cleanup)
            connection.configure()
            slot.push(cleanup.pop_all())
        connection._cleanup, connection.database, connection.key = (
            slot.pop_all(),
            opener.database,
            key,
        )
    add_idle_connection(connection)
