"""The DB-API connection that a shadow receives. It sends no write to a server."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from functools import cached_property, partial, partialmethod
from importlib import import_module
from operator import methodcaller
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn, Self
lazy import sqlite3

lazy import psycopg

from ..._context import block_operation
from ..._recording.channel import Write
from ..._recording.clock import extract_timestamps
from ..._recording.index import RecordingIndex
from ..._recording.replayer import Replayer, get_replayer, skip_request
from ..._values.copy.copier import share_original
from ..._values.paths import UnreadableError
from ..._values.registry import TypeHandler, registry
from ..._values.snapshot import canonicalize
from ..client_calls import skip_call
from .channel import SQL
from .dbapi import POSTGRESQL_IDLE, POSTGRESQL_IN_TRANSACTION, Driver
from .overlay.session import DiscardedWrites, get_session
from .recorded_connection import ScopeEntry, extend_scope
from .shadow_cursor import ShadowCursor
from .target import ConnectionTarget
from .transactions import (
    ABORTED_SQLSTATE,
    TransactionOutcomes,
    TransactionTracker,
    create_server_error,
    find_unapplied_writes,
    get_sqlstate,
    track_transaction,
)
lazy from .statements import parse_request

type SetupStep = Callable[[Any], object]  # takes a connection or a cursor

USED_OUTSIDE_SHADOW = "a shadow's database connection was used outside that shadow"
ABORT_TARGET = (SQL.name, "transactions")
EXECUTE_METHODS = frozenset({"execute", "executemany", "executescript"})
SETUP_METHODS = frozenset({"create_aggregate", "create_collation", "create_function"})
_IGNORED_METHODS = frozenset(
    {"add_notice_handler", "cancel", "ping", "remove_notice_handler", "set_client_encoding"}
    | {"set_deferrable", "set_read_only", "set_character_set", "set_trace_callback"}
)
_DELEGATED_METHODS = frozenset({"escape", "escape_string", "literal", "get_server_info"})
_BLOCKED_METHODS = frozenset(
    {"backup", "blobopen", "deserialize", "kill", "lobject", "query", "select_db"}
    | {"tpc_begin", "wait"}
)
_ABORTED_MESSAGE = "current transaction is aborted, commands ignored until end of transaction block"
_ABORTED_RECORDING = (
    "a statement that the serving function sent in an aborted transaction, and the shadow did not; "
    "roll back after the error"
)


class _PendingWrite(NamedTuple):
    replayer: Replayer
    write: Any
    is_matched: bool  # its response came from a recorded write


class ShadowConnection:
    """Replays statements on behalf of a driver's connection. `options` become its attributes.

    Attributes:
        form: The framework or driver that converts the rows.
        setup_callbacks: Applied to the real connection before each read.
        add_setup_step: Called for each statement that configures the session, and each end of a
            transaction after one.
    """

    row_factory = cursor_factory = cursorclass = isolation_level = connection = None
    closed = broken = False
    open = True
    notices = ()
    encoding = "UTF8"
    sqlite_autocommit: bool | None = None  # see `get_sqlite_autocommit`
    add_setup_step: Callable[[SetupStep], object] = staticmethod(skip_call)

    def __init__(
        self, target: ConnectionTarget, form: str, driver: Driver, autocommit: bool, **options: Any
    ) -> None:
        vars(self).update(options)
        self.target, self.form, self.driver = target, form, driver
        self.setup_callbacks: list[Callable[[Any], object]] = []
        self._is_autocommit = autocommit
        self._scope = target.scope
        self._transaction: TransactionTracker[_PendingWrite] = TransactionTracker()
        self._abort_markers: list[_PendingWrite] = []
        if driver.vendor == "sqlite":
            vars(self)["isolation_level"] = None if autocommit else ""

    def build_request(self, text: str, sets: list[Any], form: str | None = None) -> dict[str, Any]:
        return {
            "sql": text,
            "style": None if sets == [None] else self.driver.get_parameter_style(self.form),
            "parameters": sets,
            "vendor": self.driver.vendor,
            "database": self.target.get_info()["database"],
            "scope": self._scope,
            "form": form or self.form,
            "connection": id(self),
            "open": not self._is_autocommit or self._transaction.has_begun,
        }

    def require_replayer(self) -> Replayer:
        if (replayer := get_replayer()) is None:
            raise block_operation(USED_OUTSIDE_SHADOW)
        return replayer

    def get_raw_connection(self) -> Any:
        """For quoting, which requires a real connection."""
        with self.target.read_only.acquire() as opened:
            return opened.raw

    def change_setting(self, entry: ScopeEntry) -> None:
        self._scope = self.target.scope = extend_scope(self._scope, entry)

    @contextmanager
    def track_errors(self) -> Iterator[None]:
        """Enclose one statement, to model PostgreSQL's aborted transactions.

        A rejected statement is still replayed, so that it consumes its recorded counterpart.
        """
        transaction, was_aborted = self._transaction, self._transaction.is_aborted
        try:
            yield
            if was_aborted and transaction.is_aborted:
                raise self._create_aborted_error()
        except Exception as error:
            sqlstate = self.driver.vendor == "postgresql" and get_sqlstate(error)
            if sqlstate == ABORTED_SQLSTATE and not was_aborted:
                cause = UnreadableError(_ABORTED_RECORDING, has_path=False)
                self.require_replayer().abort_replay(cause)
            is_open = not self._is_autocommit or transaction.has_begun
            if sqlstate and is_open and transaction is self._transaction:
                self._abort_transaction()
                if was_aborted and sqlstate != ABORTED_SQLSTATE:
                    raise self._create_aborted_error() from None
            raise

    def _create_aborted_error(self) -> Exception:
        return create_server_error(self.driver.name, ABORTED_SQLSTATE, _ABORTED_MESSAGE)

    def _abort_transaction(self) -> None:
        """Until a rollback it counts as a write, since it also discards the caller's writes."""
        replayer = self.require_replayer()
        recorded = replayer.get_state(_RecordedWrites, replayer.recording)
        if not (self._transaction.is_aborted or recorded.outcomes.has_unhandled_abort):
            marker = Write(ABORT_TARGET, {"aborted": True})
            self._abort_markers.append(_PendingWrite(replayer, marker, is_matched=False))
            replayer.writes.append(marker)
        _roll_back(self._transaction.abort())

    @property
    def is_aborted(self) -> bool:
        return self._transaction.is_aborted

    def replay_write(self, request: dict[str, Any]) -> Any:
        replayer, send = self.require_replayer(), partial(_block_method, "write")
        is_transactional = parse_request(request).is_transactional(self.driver.vendor)
        with replayer._lock:
            start = len(replayer.writes)
            try:
                response = self._evaluate_write(replayer, request) or replayer.intercept_call(
                    SQL, lambda: request, send
                )
            except Exception as error:
                is_aborting = self.driver.vendor == "postgresql" and get_sqlstate(error)
                is_atomic = len(request["parameters"]) == 1 or (is_aborting and request["open"])
                if is_transactional and is_atomic:
                    writes = replayer.writes[start:]
                    _roll_back([_PendingWrite(replayer, write, True) for write in writes])
                raise
            writes = replayer.writes[start:]
        if request["open"] and is_transactional:
            recorded = replayer.get_state(_RecordedWrites, replayer.recording)
            for write in writes:
                pending = _PendingWrite(replayer, write, response["paired"])
                self._transaction.pending_writes.append(pending)
                if request["database"] in recorded.committed_databases:
                    pending.write.content["committed"] = False
        return response

    def _evaluate_write(self, replayer: Replayer, request: dict[str, Any]) -> Any:
        """Return the overlay's response, if it applies. The statement is still compared."""
        if not (response := (session := get_session(self)) and session.execute(request)):
            return None
        for write in SQL.get_writes(request) or ():
            if (match := replayer.matcher.match_write(write)) and not match.write_index:
                replayer.seconds += match.interaction.seconds
        return response | {"paired": False}

    def replay_control(self, text: str) -> None:
        # Not `build_request`, which may connect in order to identify the database.
        request = {"sql": text, "style": None, "vendor": self.driver.vendor, "connection": id(self)}
        if replayer := get_replayer():
            replayer.add_call(SQL, request)
        command, savepoint = parse_request(request).parse_command()
        if self._abort_markers and command in ("commit", "rollback", "rollback to"):
            marker = self._abort_markers.pop()
            if command != "commit":
                _roll_back([marker])
        command = self._transaction.resolve_command(command)
        ended = self._transaction.apply_control(command, savepoint)
        if command in ("commit", "rollback") and self._scope:
            self.change_setting((command.upper(), None, None))
            self.add_setup_step(methodcaller(command))
        for pending in ended:
            pending.write.content.pop("committed", None)
        if command != "commit":
            _roll_back(ended)
        elif ended and replayer:
            build_request = partial(self.build_request, "COMMIT", [None])
            try:  # it raises if the recorded COMMIT did, as for a deferred constraint
                replayer.intercept_call(SQL, build_request, skip_request)
            except Exception:
                self._transaction = TransactionTracker()  # it has ended, and is not aborted
                _roll_back(ended)
                raise
        if self.driver.vendor == "sqlite" and command in ("savepoint", "release"):
            self._track_outermost_savepoint(command)

    def _track_outermost_savepoint(self, command: str) -> None:
        """On SQLite, it is a transaction, which its release commits."""
        if command == "savepoint":
            if not (self.in_transaction or self.target.get_info().get("in_transaction")):
                self.replay_control("BEGIN")
                self._transaction.is_savepoint = True
        elif self._transaction.is_savepoint and not self._transaction.savepoints:
            self.replay_control("COMMIT")

    def _execute_control(self, text: str) -> None:
        with self.track_errors():
            self.replay_control(text)

    def _end_transaction(self, text: str) -> None:
        if not self.sqlite_autocommit:
            self.replay_control(text)

    begin = partialmethod(replay_control, "BEGIN")
    commit = partialmethod(_end_transaction, "COMMIT")
    rollback = partialmethod(_end_transaction, "ROLLBACK")
    close = partialmethod(replay_control, "ROLLBACK")

    def cursor(self, *args: Any, **kwargs: Any) -> ShadowCursor:
        factories = [kwargs.get(name) for name in ("row_factory", "cursor_factory", "cursor")]
        if self.driver.vendor != "sqlite":  # whose cursor class does not select the row type
            factories += [value for value in args if isinstance(value, type)]
        factories.append(getattr(self, self.driver.row_factory_attribute))
        return ShadowCursor(self, next(filter(None, factories), None))

    @contextmanager
    def transaction(self, savepoint_name: object = None, force_rollback: bool = False) -> Any:
        block = SimpleNamespace(connection=self, force_rollback=force_rollback)
        try:
            with track_transaction(nullcontext(block), self.in_transaction, self._execute_control):
                yield block
        except Exception as error:
            if type(error).__name__ != "Rollback":  # psycopg suppresses this exception
                raise

    def pipeline(self) -> Any:
        return nullcontext()

    @property
    def in_transaction(self) -> bool:
        transaction = self._transaction
        return transaction.has_begun or transaction.is_aborted or bool(transaction.pending_writes)

    def get_autocommit(self) -> bool:
        return self._is_autocommit

    def set_autocommit(self, value: object) -> None:
        self._is_autocommit = bool(value)

    def set_isolation_level(self, level: object) -> None:
        if self.driver.name == "psycopg2":
            self._is_autocommit = level == 0

    def set_session(self, *_args: object, autocommit: bool | None = None, **_: object) -> None:
        if autocommit is not None:
            self._is_autocommit = autocommit

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "autocommit":
            if self.driver.vendor == "sqlite":
                self.sqlite_autocommit = value if type(value) is bool else None
            name, value = "_is_autocommit", value is True
        elif name == "isolation_level" and self.driver.vendor == "sqlite":
            if self.sqlite_autocommit is None:
                self._is_autocommit = value is None
        elif name == "text_factory":
            self.setup_callbacks.append(lambda raw: setattr(raw, name, value))
        vars(self)[name] = value

    def __getattr__(self, name: str) -> Any:
        if name in EXECUTE_METHODS:
            return getattr(self.cursor(), name)
        if name == "autocommit":
            return self.set_autocommit if self.driver.vendor == "mysql" else self._is_autocommit
        if name == "adapters" and self.driver.name == "psycopg":
            return vars(self).setdefault(name, psycopg.adapt.AdaptersMap(psycopg.adapters))
        if name == "info" and self.driver.name == "psycopg2":  # its pools read the status
            status = POSTGRESQL_IN_TRANSACTION if self.in_transaction else POSTGRESQL_IDLE
            return SimpleNamespace(transaction_status=status)
        if name == "getlimit":
            return _get_sqlite_limit
        if name in _IGNORED_METHODS:
            return lambda *_args, **_kwargs: None
        if name in SETUP_METHODS:
            add_callback = self.setup_callbacks.append
            return lambda *args, **kwargs: add_callback(methodcaller(name, *args, **kwargs))
        if name in _DELEGATED_METHODS:
            return getattr(self.get_raw_connection(), name)
        if name in _BLOCKED_METHODS:
            return partial(_block_method, name)
        if name.endswith(("Error", "Warning")):
            return getattr(import_module(self.driver.name), name)
        raise AttributeError(f"a shadow's database connection has no {name}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        should_commit = error_type is None and self.driver.commits_on_exit
        self._end_transaction("COMMIT" if should_commit else "ROLLBACK")


def _get_sqlite_limit(category: int) -> int:
    """The limits are compile-time constants, so any connection reports them."""
    with closing(sqlite3.connect(":memory:")) as connection:
        return connection.getlimit(category)


def _block_method(method_name: str, *_args: object, **_kwargs: object) -> NoReturn:
    raise block_operation(
        f"a shadow's database connection has no {method_name}(); wrap the call in effects.writes"
    )


class _RecordedWrites:
    """Summarizes the serving function's SQL writes, on demand."""

    def __init__(self, recording: RecordingIndex) -> None:
        self._recording = recording

    @cached_property
    def outcomes(self) -> TransactionOutcomes:
        interactions = self._recording.interactions
        return find_unapplied_writes([item for item in interactions if item.channel is SQL])

    @cached_property
    def committed_databases(self) -> set[str]:
        """Those in which every write was committed, so that the shadow must commit too."""
        written = [match.interaction for _, match in self._recording.writes]
        uncommitted = {item.request["database"] for item in self.outcomes.uncommitted}
        return {item.request["database"] for item in written if item.channel is SQL} - uncommitted

    @cached_property
    def fingerprints(self) -> set[str]:
        writes = [write for write, _ in self._recording.writes]
        return {_compute_fingerprint(write) for write in writes if write.target[0] == SQL.name}


def _compute_fingerprint(write: Write) -> str:
    return canonicalize(extract_timestamps([list(write.target), write.content], []))


def _roll_back(pending_writes: Sequence[_PendingWrite]) -> None:
    """Discard writes. One that received a different write's response remains, as a difference."""
    for replayer in {pending.replayer for pending in pending_writes}:
        if replayer.is_stopped:  # the write that stopped it is the difference to report
            continue
        recorded = replayer.get_state(_RecordedWrites, replayer.recording)
        replayer.get_state(DiscardedWrites)
        discarded_ids = set()
        for _, write, is_matched in pending_writes:
            write.content.pop("committed", None)
            if is_matched and _compute_fingerprint(write) not in recorded.fingerprints:
                write.content["committed"] = False
            else:
                discarded_ids.add(id(write))
        with replayer._lock:
            replayer.writes[:] = [item for item in replayer.writes if id(item) not in discarded_ids]


registry.register({ShadowConnection: TypeHandler(lambda _: "connection", copy=share_original)})
