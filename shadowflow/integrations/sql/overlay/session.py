"""Decides, for one shadow and one database, when the overlay replaces statement replay.

While the shadow repeats the recorded statements, they are replayed. At its first other statement,
the whole recording is run on one overlay, which must reproduce every recorded response. That shows
that the snapshot is the state which the serving function saw. The shadow continues on a second one.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cached_property, partial
from time import perf_counter, time
from typing import TYPE_CHECKING, Any, cast

from ...._context import ShadowRun, get_context
from ...._recording.channel import Interaction, Write
from ...._recording.clock import TimeSpan, extract_timestamps, is_iso_timestamp
from ...._recording.replayer import Replayer
from ...._values.snapshot import canonicalize
from ..channel import SQL
from .connections import SnapshotConnection, UnsupportedError
from .pins import Pins, SnapshotDemand, SnapshotKey
lazy from ..statements import Request, Response, parse_request
lazy from ..writes import TEXT_TARGET
lazy from .base import ConstraintError, Overlay, RowChange
lazy from .postgresql import PostgresqlOverlay
lazy from .sqlite import SqliteOverlay

if TYPE_CHECKING:
    from ..shadow_connection import ShadowConnection

_NO_SNAPSHOT = "this call had no snapshot, but the flow's later calls pin one"
_NOT_REPRODUCED = "the snapshot does not reproduce a recorded response, as after a concurrent write"


def _get_identity(request: Request) -> str:
    return canonicalize(extract_timestamps(SQL.get_identity(request), []))


def _count_rows(rows: list[Any]) -> Counter[str]:
    return Counter(
        canonicalize(["now" if _is_recent(item) else item for item in row]) for row in rows
    )


def _is_recent(value: object) -> bool:
    """Whether `value` may be the database's clock, which differs in a second evaluation."""
    with suppress(ValueError):
        if type(value) is str and is_iso_timestamp(value):
            value = datetime.fromisoformat(value)
    if type(value) is not datetime:
        return False
    return abs(time() - value.replace(tzinfo=value.tzinfo or UTC).timestamp()) < 60


def _describe_error(error: Exception) -> str:
    if type(error) is UnsupportedError:
        return str(error)
    cause = error.error if type(error) is ConstraintError else error
    return f"evaluating a statement raised {type(cause).__name__}"


def _reproduce_statement(overlay: Overlay, interaction: Interaction) -> bool:
    """Run a recorded statement. Returns whether it has the recorded response."""
    recorded, statement = interaction.response, parse_request(request := interaction.request)
    if statement.kind == "control" and not interaction.error:
        overlay.apply_control(request)
    if statement.kind in ("control", "setting"):
        return not interaction.error
    try:
        response = overlay.execute(request, recorded)
    except ConstraintError as violation:
        return type(violation.error) is type(interaction.error)
    if recorded is None:
        return False
    if statement.kind == "write" and recorded["whole"]:
        if recorded["rowcount"] not in (-1, response["rowcount"]):
            return False
        is_insert = statement.normalized_text.lower().startswith("insert") and response["rowcount"]
        if is_insert and recorded["lastrowid"] and recorded["lastrowid"] != response["lastrowid"]:
            return False
    expected, actual = _count_rows(recorded["rows"]), _count_rows(response["rows"])
    return expected == actual if recorded["whole"] else expected <= actual


def _select_statements(calls: Sequence[Any], database: str) -> list[Any]:
    """A shadow's control statement names only its connection."""
    statements = [call for call in calls if call.channel is SQL]
    requests = [call.request for call in statements]
    ids = {request["connection"] for request in requests if request.get("database") == database}
    return [call for call in statements if call.request["connection"] in ids]


def _describe_change(change: RowChange, database: str) -> Write:
    """Use the keys of a statement's write, so that `ignore` patterns apply to both."""
    old, new = change.old, change.new
    content: dict[str, object] = {"verb": "delete" if not new else "update" if old else "insert"}
    if new:
        content["values"] = {
            name: value
            for name, value in new.items()
            if not old or canonicalize(old[name]) != canonicalize(value)
        }
    if old:
        content["where"] = change.key
    sort_key = f"{content['verb']} {canonicalize(change.key)}"
    return Write(("sql", change.table), content | {"database": database}, sort_key=sort_key)


class OverlaySession:
    """One shadow's use of one database's snapshot.

    Attributes:
        error: Why row changes cannot be compared. Statement replay then takes over again.
        evaluation_span: When the recording was evaluated, so when it read the database's clock.
    """

    error: str | None = None
    evaluation_span: TimeSpan | None = None
    _overlay: Overlay | None = None
    _served_error: str | None = None  # if set, only reads that no write affects are evaluated
    _served_changes: Sequence[RowChange] = ()
    _has_served_transaction = False
    _call_index = _write_count = 0

    def __init__(self, shadow: ShadowRun, replayer: Replayer, connection: ShadowConnection) -> None:
        self._shadow, self._replayer, self._connection = shadow, replayer, connection
        target, recorder = connection.target, replayer.recorder
        self._opener, self.database = target.read_only.opener, target.get_info()["database"]
        self._key = SnapshotKey(self._opener.database, target.name)
        self._pins, self._demand = recorder.find_state(Pins), recorder.get_state(SnapshotDemand)
        if not (self._pins and self._key in self._pins.connections):
            self.error = self._demand.errors.get(self._key) or _NO_SNAPSHOT

    def request_snapshots(self) -> None:
        """Make the flow pin snapshots from now on. They connect once this shadow's slot is free."""
        if self.error:  # otherwise this call's connection is about to become idle
            add_database = partial(self._demand.add_database, self._shadow, self._opener, self._key)
            self._shadow.cleanup_callbacks.insert(0, add_database)
        if self._pins and self._key in self._pins.busy_keys and not self._shadow.is_inline:
            self._shadow.drop_reason = "database"

    @cached_property
    def _recorded(self) -> list[Interaction]:
        return _select_statements(self._replayer.recording.interactions, self.database)

    @cached_property
    def _epochs(self) -> list[tuple[set[str], str | None]]:
        """The recorded reads that precede each write, with that write. The last has no write."""
        epochs, reads = list[tuple[set[str], str | None]](), set[str]()
        for item in self._recorded:
            if (kind := parse_request(item.request).kind) == "read":
                reads.add(_get_identity(item.request))
            elif kind == "write":
                epochs.append((reads, _get_identity(item.request)))
                reads = set()
        return [*epochs, (reads, None)]

    def _follows_recording(self, request: Request) -> bool:
        """Whether the recorded response applies, since the same writes precede it on both sides."""
        is_write = parse_request(request).kind == "write"
        if not is_write and len(self._epochs) == 1:  # the database is unchanged
            return True
        (reads, next_write), identity = self._epochs[self._write_count], _get_identity(request)
        if identity != next_write if is_write else identity not in reads:
            return False
        self._write_count += is_write
        has_rollback = self._replayer.find_state(DiscardedWrites) is not None
        return not (has_rollback or self._has_recorded_rollback)

    @cached_property
    def _has_recorded_rollback(self) -> bool:
        return bool(SQL.find_rolled_back(self._recorded))

    def execute(self, request: Request) -> Response | None:
        """Evaluate the shadow's latest statement. None means that it must be replayed instead."""
        with self._replayer._lock:
            if self.error or (not self._overlay and self._follows_recording(request)):
                return None
            try:
                with self._use_overlay(request) as overlay:
                    try:
                        return self._execute_statement(overlay, request)
                    except ConstraintError as violation:
                        constraint_error = violation.error
            except Exception as error:
                self.error = _describe_error(error)
                return None
        raise constraint_error

    def _execute_statement(self, overlay: Overlay, request: Request) -> Response | None:
        if request["form"] != self._connection.form:
            raise UnsupportedError("the statements have different row formats")
        if self._served_error:
            tables = {write.target for write in self._replayer.writes if write.target[0] == "sql"}
            if parse_request(request).kind == "write" or TEXT_TARGET in tables:
                return None
            if any(overlay.catalog.is_affected_by(request, table) for _, table in tables):
                return None
        return overlay.execute(request)

    @contextmanager
    def _use_overlay(self, request: Request | None) -> Iterator[Overlay]:
        """Yield the shadow's overlay, with its statements so far applied, except for `request`."""
        start_time = perf_counter()
        with cast(Pins, self._pins).use_snapshot(self._key) as snapshot:
            self._overlay = self._overlay or self._replay_served(snapshot)
            self._apply_calls(self._overlay, request)
            self._shadow.guard_seconds += perf_counter() - start_time
            yield self._overlay

    def _apply_calls(self, overlay: Overlay, excluded: Request | None) -> None:
        calls = self._replayer.calls
        pending = {id(call.request) for call in calls[self._call_index :]} - {id(excluded)}
        self._call_index = len(calls)
        for _, request, _ in _select_statements(calls, self.database) if pending else ():
            kind = parse_request(request).kind if id(request) in pending else None
            if kind == "control":
                overlay.apply_control(request)
            elif kind == "write":
                with suppress(ConstraintError):  # it was replayed with the recorded error
                    self._execute_statement(overlay, request)

    def _create_overlay(self, snapshot: SnapshotConnection) -> Overlay:
        arguments = self._shadow, snapshot, (connection := self._connection)
        if connection.driver.vendor == "sqlite":
            return SqliteOverlay(*arguments)
        if connection.driver.vendor != "postgresql":
            return Overlay(*arguments)
        overlay = PostgresqlOverlay(*arguments)
        self._replayer.span.add_replayed_time(overlay.read_start_time())
        return overlay

    def _replay_served(self, snapshot: SnapshotConnection) -> Overlay:
        """Run the recording on an overlay, and return an empty one."""
        if self._replayer.recorder.thread_paths or not self._recorded:
            raise UnsupportedError("the serving function started threads, or ran no statement")
        overlay, is_reproduced = self._create_overlay(snapshot), True
        self.evaluation_span = TimeSpan()
        try:
            is_reproduced = all(_reproduce_statement(overlay, item) for item in self._recorded)
            self._has_served_transaction = overlay.has_transaction
            self._served_changes = overlay.get_changes()
        except Exception as error:
            self._served_error = _describe_error(error)
        self.evaluation_span.end = time()
        if not is_reproduced:
            raise UnsupportedError(_NOT_REPRODUCED)
        return overlay.create_sibling()

    def get_row_changes(self) -> list[list[Write]] | None:
        """Return the serving function's net changes and the shadow's, or else set `error`."""
        if self.error:
            return None
        try:
            with self._use_overlay(None) as overlay:
                if self._served_error:
                    raise UnsupportedError(self._served_error)
                is_open = overlay.has_transaction and not self._has_served_transaction
                if is_open and len(self._epochs) > 1:
                    raise UnsupportedError("only the shadow left its transaction open")
                sides = self._served_changes, overlay.get_changes()
        except Exception as error:
            self.error = _describe_error(error)
            return None
        return [[_describe_change(item, self.database) for item in side] for side in sides]

    def find_snapshot_error(self) -> str | None:
        """Call this last. Returns why what was read from the snapshot cannot be trusted."""
        try:
            if self._overlay:
                with cast(Pins, self._pins).use_snapshot(self._key):
                    self._overlay.check_snapshot()
        except Exception as error:
            return _describe_error(error)
        return None


class OverlaySessions(dict[str, OverlaySession]):
    """One replayer's, by database."""


class DiscardedWrites:
    """Marks a replayer whose shadow has rolled back a write."""


def get_session(connection: ShadowConnection) -> OverlaySession | None:
    """Return None for a stored case, and for the lazy parts of a result."""
    replayer, shadow = connection.require_replayer(), get_context().shadow
    if replayer.is_empty or not (shadow and replayer.recorder.find_state(SnapshotDemand)):
        return None
    sessions, database = (
        replayer.get_state(OverlaySessions),
        connection.target.get_info()["database"],
    )
    if database not in sessions:
        sessions[database] = OverlaySession(shadow, replayer, connection)
    return sessions[database]
