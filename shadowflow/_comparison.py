"""The public outcome of an experiment, and the names of the log events."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

COMPONENT = "shadow-flow"
PAYLOAD_VERSION = 2

DropReason = Literal[
    "capacity",
    "cpu",
    "memory",
    "unread",
    "starved",
    "database",
    "rollback",
    "shutdown",
    "corpus",
    "internal",
]
Side = Literal["current", "candidate"]


class EventName(StrEnum):
    """The name of every event that is logged."""

    COMPARISON = "shadowflow.comparison"
    PAYLOAD = "shadowflow.payload"
    DROPPED = "shadowflow.dropped"
    STARTED = "shadowflow.started"
    PERCENTAGE_FAILED = "shadowflow.percentage_failed"
    SERVE_FAILED = "shadowflow.serve_failed"
    HOOK_FAILED = "shadowflow.hook_failed"
    INTEGRATION_FAILED = "shadowflow.integration_failed"
    CASE_OMITTED = "shadowflow.case_omitted"


class Outcome(StrEnum):
    """How one comparison ended."""

    MATCH = "match"
    IGNORED = "ignored"
    NOISE = "noise"
    MISMATCH = "mismatch"
    ERROR = "error"
    TIMEOUT = "timeout"
    UNCOMPARABLE = "uncomparable"


class WarningName(StrEnum):
    """A risk that one call's data did not expose. It does not affect the outcome."""

    LOCK_REMOVED = "lock_removed"
    TRANSACTION_REMOVED = "transaction_removed"
    EFFECT_BEFORE_COMMIT = "effect_before_commit"
    STATEMENTS_DIFFER = "statements_differ"


DIVERGED = frozenset({Outcome.MISMATCH, Outcome.ERROR, Outcome.TIMEOUT, Outcome.UNCOMPARABLE})


def count_diverged(outcomes: Mapping[Outcome, int]) -> tuple[int, int]:
    """Return the diff rate's numerator and denominator. Noise counts as agreement."""
    return sum(outcomes.get(outcome, 0) for outcome in DIVERGED), sum(outcomes.values())


def compute_diff_rate(outcomes: Mapping[Outcome, int]) -> float:
    diverged, total = count_diverged(outcomes)
    return diverged / total if total else 0.0


@dataclass(frozen=True)
class Comparison:
    """One finished shadow. It holds no values, so it is safe to send anywhere."""

    flow: str
    milestone: str | None
    outcome: Outcome
    diverged: bool
    count: int = 0
    paths: tuple[str, ...] = ()
    error_type: str | None = None
    reason: str | None = None
    current_ms: float | None = None
    candidate_ms: float | None = None
    served: Side = "current"
    route: str | None = None
    current_calls: int | None = None
    candidate_calls: int | None = None
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Stats:
    """A flow's counts in this process. `running` includes timed-out shadows that still run."""

    sampled: int = 0
    dropped: int = 0
    running: int = 0
    recorded: int = 0  # calls that had no candidate
    match: int = 0
    ignored: int = 0
    noise: int = 0
    mismatch: int = 0
    error: int = 0
    timeout: int = 0
    uncomparable: int = 0

    @property
    def diff_rate(self) -> float:
        return compute_diff_rate({outcome: getattr(self, outcome) for outcome in Outcome})
