"""Compares two observations. It has no state and no side effects."""

from collections.abc import Iterator

from .._comparison import DIVERGED, Outcome
from .._recording.channel import Target
from .._result import Result
from .._values.paths import WRITES_ROOT
from .._values.rules import Rules
from .._values.scalars import Literal, format_tagged
from .._values.snapshot import Snapshot
from .._values.snapshot.data_only import NOT_DATA
from .._values.snapshot.native import is_proven_equal
from .._values.tree import ABSENT, Change, Tree
from .clock_diff import diff_ignoring_clocks
from .observation import Observation

_STOPPED = (
    "the shadow was stopped at an unmatched write, which needs a response; if it replaces one that "
    "the other function makes, wrap both in effects.writes(name=...) with one name"
)
_NO_WRITES, _NO_TEXT = Snapshot([]).finish(), Snapshot("").finish()
_STDOUT = ("stdout",)
_STATE_TARGETS = ("session", "arguments")  # values after the call, rather than lists of writes


def evaluate(current: Observation, candidate: Observation, rules: Rules) -> Result:
    result = _compare_observations(current, candidate, rules)
    if (cause := current.overlay_error or candidate.overlay_error) and result.outcome in DIVERGED:
        explanation = f"SQL was compared by statement, because {cause}"
        result.reason = f"{result.reason}; {explanation}" if result.reason else explanation
    return result


def _compare_observations(current: Observation, candidate: Observation, rules: Rules) -> Result:
    if result := current.result or candidate.result:
        return result
    if (exception_type := candidate.get_failure_type()) and not (
        current.get_failure_type() and issubclass(exception_type, Exception)
    ):
        return Result(Outcome.ERROR, failure=candidate.failure, reason=candidate.mismatch_reason)
    changes, ignored = _diff_results(current, candidate, rules)
    if current.writes or candidate.writes:
        for change, is_significant in diff_writes(current, candidate, rules):
            (changes if is_significant else ignored).append(change)
    if current.is_stopped or candidate.is_stopped:
        changes = changes or [_describe_unmatched_write(current, candidate)]
        return Result(Outcome.MISMATCH, changes, len(changes), reason=_STOPPED)
    if changes:
        reason = candidate.mismatch_reason or current.mismatch_reason
        failure = candidate.failure or current.failure
        return Result(Outcome.MISMATCH, changes, len(changes), failure, reason)
    if reason := current.uncomparable_reason or candidate.uncomparable_reason:
        return Result(Outcome.UNCOMPARABLE, reason=reason)
    is_vacuous = (current.is_none or bool(current.exception_type)) and not (
        _has_compared_write(current, rules)
        or current.has_changed_arguments
        or candidate.has_changed_arguments
    )
    outcome = Outcome.IGNORED if ignored else Outcome.MATCH
    return Result(outcome, ignored, len(ignored), is_vacuous=is_vacuous)


def _describe_unmatched_write(current: Observation, candidate: Observation) -> Change:
    """For a write whose own difference is ignored, but without which no result can be compared."""
    target = (current if current.is_stopped else candidate).last_write_target
    first, second = (side.writes.get(target, _NO_WRITES) for side in (current, candidate))
    return Change((WRITES_ROOT, *target), first.get_tree(), second.get_tree())


def _diff_results(
    current: Observation, candidate: Observation, rules: Rules
) -> tuple[list[Change], list[Change]]:
    if current.is_stopped or candidate.is_stopped:
        return [], []
    first, second = current.snapshot, candidate.snapshot
    if current.exception_type is not candidate.exception_type or not (first and second):
        return [Change((), _get_result_tree(current), _get_result_tree(candidate))], []
    if is_proven_equal(first.packed, second.packed):
        return [], []
    return diff_ignoring_clocks(
        first, second, (current.span, candidate.span), rules, candidate.value
    )


def _get_result_tree(observation: Observation) -> Tree:
    if cls := observation.exception_type:
        return Literal(format_tagged("raised", f"{cls.__module__}.{cls.__qualname__}"))
    return observation.snapshot and observation.snapshot.get_tree()


def diff_writes(
    current: Observation, candidate: Observation, rules: Rules
) -> Iterator[tuple[Change, bool]]:
    """Yield each difference in the writes, and whether it is significant."""
    spans, sides = (current.span, candidate.span), (current, candidate)
    for target in {**current.writes, **candidate.writes}:
        if target[0] in _STATE_TARGETS and any(
            target not in side.writes or side.is_stopped for side in sides
        ):
            continue
        if target == _STDOUT and any(
            target not in side.writes and side.has_called_in_shadow for side in sides
        ):
            continue
        default = _NO_TEXT if target == _STDOUT else _NO_WRITES
        first, second = (side.writes.get(target, default) for side in sides)
        changes, ignored = diff_ignoring_clocks(first, second, spans, rules.get_write_rules(target))
        for index, change in enumerate([*changes, *ignored]):
            if not _is_resource(change):
                is_significant = index < len(changes) and not _is_omitted(change, target, *sides)
                yield change._replace(path=(WRITES_ROOT, *target, *change.path)), is_significant


def _is_resource(change: Change) -> bool:
    """Whether an argument holds a resource on one side, and any value on the other."""
    nodes = change.current, change.candidate
    return any(node is NOT_DATA for node in nodes) and not any(node is ABSENT for node in nodes)


def _is_omitted(change: Change, target: Target, *sides: Observation) -> bool:
    """Whether a whole write is missing from a side that called `in_shadow()`, or was stopped."""
    is_whole = target[0] == "session" or (len(change.path) == 1 and target[0] != "arguments")
    return is_whole and any(
        node is ABSENT and (side.has_called_in_shadow or side.is_stopped)
        for side, node in zip(sides, (change.current, change.candidate), strict=True)
    )


def _has_compared_write(observation: Observation, rules: Rules) -> bool:
    for target, snapshot in observation.writes.items():
        pattern_state = rules.get_write_rules(target).root_state
        is_compared = target[0] != "arguments" and not (pattern_state and pattern_state.is_ignored)
        if is_compared and (target[0] != "session" or snapshot.get_tree()):
            return True
    return False
