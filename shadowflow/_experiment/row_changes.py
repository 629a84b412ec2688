"""Where the two sides' SQL writes differ, compares the rows that those would change instead."""

from collections.abc import Iterable
from copy import copy

from .._comparison import Outcome, WarningName
from .._recording.channel import Target, Write
from .._recording.clock import TimeSpan
from .._recording.replayer import Replayer
from .._result import Result
from .._values.rules import Rules
from ..integrations.sql.overlay.session import OverlaySession, OverlaySessions
from ..integrations.sql.shadow_connection import ABORT_TARGET
from .evaluation import diff_writes
from .observation import Observation


def _is_table(target: Target) -> bool:
    return target[0] == "sql" and target != ABORT_TARGET


def _has_sql_difference(served: Observation, shadow: Observation, rules: Rules) -> bool:
    return any(
        is_significant and change.path[1] == "sql"
        for change, is_significant in diff_writes(served, shadow, rules)
    )


def _replace_sql_writes(observation: Observation, changes: Iterable[Write], rules: Rules) -> None:
    writes = observation.writes
    observation.writes = {target: writes[target] for target in writes if not _is_table(target)}
    observation.add_writes(changes, rules)
    for snapshot in observation.writes.values():
        snapshot.finish()


def _find_only_session(replayer: Replayer) -> OverlaySession | None:
    """Return the session of the one database that the two sides wrote to."""
    writes = [*replayer.writes, *(write for write, _ in replayer.recording.writes)]
    databases = {write.content["database"] for write in writes if _is_table(write.target)}  # type: ignore[index]
    return replayer.get_state(OverlaySessions).get(databases.pop()) if len(databases) == 1 else None


def compare_row_changes(
    served: Observation, shadow: Observation, replayer: Replayer, rules: Rules, *, is_needed: bool
) -> bool:
    """If the statements differ or `is_needed`, replace the writes under `@.sql` with row changes.

    Returns whether it did. Otherwise `shadow.overlay_error` may say why.
    """
    if not (sessions := replayer.find_state(OverlaySessions)):
        return False
    has_difference, sides = _has_sql_difference(served, shadow, rules), None
    is_stopped_by_sql = shadow.is_stopped and shadow.last_write_target[:1] == ("sql",)
    is_needed |= has_difference or is_stopped_by_sql
    if is_needed and (session := _find_only_session(replayer)):
        sides = None if shadow.is_stopped else session.get_row_changes()
        shadow.overlay_error = session.error
        session.request_snapshots()
    if sides and session and (span := served.span):
        served = shadow.served = copy(served)
        served.span = TimeSpan(span.start, span.end)
        served.span.replayed = session.evaluation_span
        for observation, changes in zip((served, shadow), sides, strict=True):
            _replace_sql_writes(observation, changes, rules)
        if has_difference and not _has_sql_difference(served, shadow, rules):
            shadow.warnings = [*shadow.warnings, WarningName.STATEMENTS_DIFFER]
    for used_session in sessions.values():
        if reason := used_session.find_snapshot_error():
            shadow.result = Result(Outcome.UNCOMPARABLE, reason=reason)
    return bool(sides)
