"""Tracks one connection's transactions, to determine which writes were rolled back."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from itertools import count
from typing import Any, NamedTuple, cast

from ..._recording.channel import Interaction
lazy from .statements import parse_request

ABORTED_SQLSTATE = "25P02"
_savepoint_ids = count()


def get_sqlstate(error: BaseException | None) -> str | None:
    """Return the code of an error from a PostgreSQL server, which aborts the transaction."""
    return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)


def create_server_error(driver_name: str, sqlstate: str, message: str) -> Exception:
    error: Any = import_module(f"{driver_name}.errors").lookup(sqlstate)(message)
    if driver_name == "psycopg2":  # its attributes are read-only
        error.__setstate__({"pgcode": sqlstate, "pgerror": message})
    return cast(Exception, error)


class TransactionTracker[T]:
    """Holds the `pending_writes` of the open transaction, each represented by a `T`."""

    has_begun = False  # by an explicit BEGIN, which also applies in autocommit mode
    is_savepoint = False  # on SQLite, it was begun by a savepoint
    is_aborted = False  # PostgreSQL rejects every statement until a rollback

    def __init__(self) -> None:
        self.pending_writes: list[T] = []
        self.savepoints: list[tuple[str, int]] = []  # a name, and the write count at its creation

    def abort(self) -> list[T]:
        """Return the writes that no rollback can recover: those since the last savepoint."""
        self.is_aborted = True
        return self._remove_writes(self.savepoints[-1][1] if self.savepoints else 0)

    def resolve_command(self, command: str) -> str:
        """Return the command that takes effect, which is empty if the server rejects it."""
        if not self.is_aborted or command in ("rollback", "rollback to"):
            return command
        return "rollback" if command == "commit" else ""

    def apply_control(self, command: str, savepoint: str) -> list[T]:
        """Apply a resolved `command`, and return the writes that it commits or rolls back."""
        self.is_aborted &= not command
        indexes = [index for index, (name, _) in enumerate(self.savepoints) if name == savepoint]
        write_count = len(self.pending_writes)
        if command == "begin":
            self.has_begun = True
        elif command == "savepoint":
            self.savepoints.append((savepoint, write_count))
        elif command == "release":
            del self.savepoints[max(indexes, default=0) :]
        elif command == "rollback to":  # an unknown savepoint precedes all pending writes
            write_count = self.savepoints[indexes[-1]][1] if indexes else 0
            del self.savepoints[max(indexes, default=-1) + 1 :]
        elif command in ("commit", "rollback"):
            write_count, self.savepoints, self.has_begun, self.is_savepoint = 0, [], False, False
        return self._remove_writes(write_count)

    def _remove_writes(self, write_count: int) -> list[T]:
        ended_writes = self.pending_writes[write_count:]
        del self.pending_writes[write_count:]
        return ended_writes


class TransactionOutcomes(NamedTuple):
    rolled_back: set[Interaction]  # including the writes that failed
    uncommitted: set[Interaction]
    has_unhandled_abort: bool  # an aborted transaction was committed or left open


def find_unapplied_writes(interactions: Sequence[Interaction]) -> TransactionOutcomes:
    trackers: defaultdict[object, TransactionTracker[Interaction]] = defaultdict(TransactionTracker)
    rolled_back: set[Interaction] = set()
    has_unhandled_abort = False
    for interaction in interactions:
        request = interaction.request
        statement, tracker = parse_request(request), trackers[request["connection"]]
        is_open, command = request["open"] or tracker.has_begun, ""
        if statement.kind == "control":
            command, savepoint = statement.parse_command()
            has_unhandled_abort |= tracker.is_aborted and command == "commit"
            effective_command = tracker.resolve_command(command)
            ended_writes = tracker.apply_control(effective_command, savepoint)
            if effective_command != "commit" or interaction.error is not None:
                rolled_back.update(ended_writes)
        elif statement.kind == "write" and statement.is_transactional(request["vendor"]):
            if interaction.error is not None and len(request["parameters"]) == 1:
                rolled_back.add(interaction)
            elif is_open:
                tracker.pending_writes.append(interaction)
        is_server_error = request["vendor"] == "postgresql" and get_sqlstate(interaction.error)
        if is_server_error and is_open and command != "commit":
            rolled_back.update(tracker.abort())
    uncommitted = {write for tracker in trackers.values() for write in tracker.pending_writes}
    has_unhandled_abort |= any(tracker.is_aborted for tracker in trackers.values())
    return TransactionOutcomes(rolled_back, uncommitted, has_unhandled_abort)


@contextmanager
def track_transaction(
    transaction: Any, is_nested: bool, on_control: Callable[[str], object]
) -> Iterator[Any]:
    """Enter psycopg's `transaction`, and pass on the statements that it sends without a cursor."""
    savepoint = f"SAVEPOINT s{next(_savepoint_ids)}" if is_nested else None
    with transaction as block:
        on_control(savepoint or "BEGIN")
        is_rolled_back = True
        try:
            yield block
            is_rolled_back = block.force_rollback
        finally:
            if is_rolled_back:
                on_control(f"ROLLBACK TO {savepoint}" if savepoint else "ROLLBACK")
            if savepoint or not is_rolled_back:
                on_control(f"RELEASE {savepoint}" if savepoint else "COMMIT")
