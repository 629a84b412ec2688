"""Pins a snapshot for each sampled call of a flow that has needed one, and bounds its lifetime."""

import atexit
import math
import os
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from time import monotonic
from typing import Any, NamedTuple, cast

from ...._context import Mode, ShadowRun, suppress_instrumentation
from ...._errors import contain_errors
from ...._recording.recorder import Recorder
from ...._runtime.job import Job, State
from ...._runtime.lifecycle import get_dispatcher
from ..read_only import ConnectionOpener
from ..slots import add_idle_connection, close_idle_connections, take_idle_connection
from .connections import (
    MAX_SNAPSHOT_SECONDS,
    SnapshotConnection,
    SqliteConnection,
    UnsupportedError,
    open_snapshot_connection,
)

_MAX_DATABASES = 4  # for one flow; an application may create an engine for each call
_POLL_SECONDS = 0.05
_EXPIRED = f"the snapshot expired after {MAX_SNAPSHOT_SECONDS} seconds"


class SnapshotKey(NamedTuple):
    database: Hashable
    connection_name: str  # which determines how values are converted


class SnapshotDemand:
    """The databases for which one flow has needed a snapshot.

    Attributes:
        errors: For each database's key, why it cannot have a snapshot, or else None.
    """

    def __init__(self) -> None:
        self.errors: dict[SnapshotKey, str | None] = {}

    def add_database(self, shadow: ShadowRun, opener: ConnectionOpener, key: SnapshotKey) -> None:
        """Make sure that the flow's next call finds an idle connection."""
        if not self.errors:
            _register_process_hooks()
            _demands.add(self)
            weakref.finalize(self, _close_unneeded_connections)
        if self.errors.setdefault(key):
            return None
        for old_key in list(self.errors)[:-_MAX_DATABASES]:
            self.errors.pop(old_key, None)
            _close_unneeded_connections()
        if connection := take_idle_connection(lambda item: item.key == key):
            return add_idle_connection(connection)
        try:
            open_snapshot_connection(shadow, opener, key)
        except UnsupportedError as error:
            self.errors[key] = str(error)


_demands: weakref.WeakSet[SnapshotDemand] = weakref.WeakSet()


def _close_unneeded_connections() -> None:
    keys = {key for demand in _demands.copy() for key in demand.errors.copy()}
    close_idle_connections(lambda connection: connection.key not in keys)


class Pins:
    """One call's snapshots. The serving function's statements are reported to it, in order.

    Attributes:
        busy_keys: Of the databases that had no idle connection.
        has_earlier_write: The caller's transaction has a write that no snapshot contains.
    """

    has_earlier_write = _has_written = _may_have_committed = False

    def __init__(self, demand: SnapshotDemand, job: Job, is_inline: bool) -> None:
        self.job, self.deadline = job, monotonic() + MAX_SNAPSHOT_SECONDS
        self.connections: dict[SnapshotKey, SnapshotConnection] = {}
        self._confirmed_keys: set[SnapshotKey] = set()
        self._used_ids: set[int] = set()
        self.busy_keys: set[SnapshotKey] = set()
        for key, error in demand.errors.copy().items():
            if not error:
                self._start_pin(key)
        if self.connections:
            _get_active_pins().add(self)
        if is_inline:  # a test can wait
            self._confirm_pins(timeout=2)

    def _start_pin(self, key: SnapshotKey) -> None:
        if not (idle := take_idle_connection(lambda item: item.key == key)):
            self.busy_keys.add(key)
            return
        connection = cast(SnapshotConnection, idle)
        with contain_errors(lambda _: connection.close()), suppress_instrumentation(Mode.INTERNAL):
            connection.start_pin()
            self.connections[key] = connection

    def _confirm_pins(self, timeout: float = 0) -> None:
        for key, connection in self.connections.copy().items():
            if not (self._may_have_committed or key in self._confirmed_keys):
                with contain_errors():
                    if connection.is_pinned(timeout):
                        self._confirmed_keys.add(key)

    def add_statement(self, raw: Any, has_written: bool, is_write: bool, commits: bool) -> None:
        """Call this before the statement is sent. `has_written` is the state of `raw`."""
        self._confirm_pins()
        if id(raw) not in self._used_ids:
            self._used_ids.add(id(raw))
            self.has_earlier_write |= has_written
        self._has_written |= is_write
        self._may_have_committed |= commits and self._has_written

    def finish_call(self) -> None:
        """The function has returned, so its caller may commit at any time."""
        self._confirm_pins()
        self._may_have_committed |= self._has_written

    @contextmanager
    def use_snapshot(self, key: SnapshotKey) -> Iterator[SnapshotConnection]:
        if not (connection := self.connections.get(key)):
            raise UnsupportedError(_EXPIRED)
        if self._may_have_committed and key not in self._confirmed_keys:
            raise UnsupportedError("the snapshot was not pinned before the first commit")
        if self.has_earlier_write:
            raise UnsupportedError("the snapshot lacks an earlier write of the same transaction")
        with connection.lock, suppress_instrumentation(Mode.INTERNAL):
            if key not in self.connections:
                raise UnsupportedError(_EXPIRED)
            connection.finish_pin()
            yield connection

    def release(self) -> None:
        for key, connection in self.connections.copy().items():
            with connection.lock:
                if self.connections.pop(key, None):
                    connection.release()
        _get_active_pins().pins.discard(self)


def start_pins(demand: SnapshotDemand, recorder: Recorder, job: Job, is_inline: bool) -> None:
    recorder.set_state(pins := Pins(demand, job, is_inline))
    recorder.finish_callbacks += (pins.finish_call,)


def find_pins(recorder: Recorder) -> list[Pins]:
    """Return those of `recorder`'s call, and of the sampled calls that enclose it."""
    return [pins for item in recorder.get_active_interceptors() if (pins := item.find_state(Pins))]


class _ActivePins:
    """Releases the snapshots of a call that was dropped, or that is taking too long."""

    def __init__(self) -> None:
        self._dispatcher, self._is_polling = get_dispatcher(), False
        self.pins: set[Pins] = set()

    def add(self, pins: Pins) -> None:
        with (dispatcher := self._dispatcher).lock:
            self.pins.add(pins)
            self._is_polling = self._is_polling or dispatcher.post(
                dispatcher.schedule_timer, self._release_expired, monotonic() + _POLL_SECONDS
            )

    def _release_expired(self, now: float) -> float:
        for pins in self.pins.copy():
            if pins.job.state is State.DONE or now > pins.deadline:
                self.pins.discard(pins)
                self._dispatcher.submit_logging_task(pins.release)
        with self._dispatcher.lock:
            self._is_polling = bool(self.pins)
            return now + _POLL_SECONDS if self.pins else math.inf


_active_pins: dict[object, _ActivePins] = {}


def _get_active_pins() -> _ActivePins:
    dispatcher = get_dispatcher()  # which a fork replaces
    return _active_pins.get(dispatcher) or _active_pins.setdefault(dispatcher, _ActivePins())


def _release_sqlite_pins() -> None:
    """A child that inherits an open SQLite connection would not get its own locks on the file."""
    for pins in _get_active_pins().pins.copy():
        if SqliteConnection in map(type, pins.connections.copy().values()):
            pins.release()


@cache
def _register_process_hooks() -> None:
    atexit.register(close_idle_connections)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_release_sqlite_pins)
