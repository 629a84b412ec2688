"""Gates for tests: run a candidate over cases or requests, and assert on its diff rate."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ._comparison import Comparison, Outcome, compute_diff_rate, count_diverged
from ._errors import raise_if_signal
from ._experiment.case_files import Case, LoggedCase, load_cases
from ._experiment.case_replay import CAN_SET_CLOCK, INSTALL_TIME_MACHINE, CaseReplay
from ._experiment.streams import read_stream
from ._flow import ShadowFlow
from ._logs.differences import Difference
from ._result import Result
from ._settings import Collector, captures
from ._terminal import escape_unprintable, fold_indexes, truncate_lines
from ._validation import require_type, validate_number
from .integrations.loader import loader
from .integrations.web.streams import find_stream_in
from .wsgi import adapt_application, is_request_call

__all__ = [
    "CapturedComparison",
    "Case",
    "Difference",
    "assert_diff_rate_below",
    "capture",
    "diff_rate",
    "load_cases",
    "replay_cases",
    "run_suite",
]


@dataclass(frozen=True)
class CapturedComparison(Comparison):
    """A `Comparison` with its content. Only tests get these."""

    differences: tuple[Difference, ...] = field(default=(), repr=False)
    traceback: str | None = field(default=None, repr=False)
    _is_vacuous: bool = field(default=False, repr=False)


def _create_collector(comparisons: list[CapturedComparison]) -> Collector:
    def collect(comparison: Comparison, result: Result) -> None:
        differences = tuple(map(Difference.from_change, result.changes))
        traceback = result.failure.traceback if result.failure else None
        content: dict[str, Any] = {"differences": differences, "traceback": traceback}
        comparisons.append(
            CapturedComparison(**vars(comparison), **content, _is_vacuous=result.is_vacuous)
        )

    return collect


@contextmanager
def capture(*flows: ShadowFlow) -> Iterator[list[CapturedComparison]]:
    """Shadow every call of `flows` (by default, of all flows) inline, and collect the results.

    It applies to every thread, so it covers a live test server too.
    """
    for flow in flows:
        require_type(isinstance(flow, ShadowFlow), "capture", "flows", flow)
    if reason := loader.find_failure():
        raise ImportError(reason)
    comparisons: list[CapturedComparison] = []
    entry = flows, _create_collector(comparisons)
    captures.append(entry)
    try:
        yield comparisons
    finally:
        captures.remove(entry)


def run_suite(
    flow: ShadowFlow,
    current: Callable[..., object],
    candidate: Callable[..., object],
    cases: Iterable[object],
    *,
    live_reads: bool = False,
) -> list[CapturedComparison]:
    """Compare the two functions on each case, inline. A case is one argument, or a `Case`.

    An exception from `current` is raised, unless it is an HTTP error or the flow has
    `compare_errors`. For a case with a recording, both functions are answered from that, and
    neither writes. A read that it lacks is `uncomparable`, unless `live_reads`.
    """
    require_type(isinstance(flow, ShadowFlow), "run_suite", "a ShadowFlow first", flow)
    comparisons: list[CapturedComparison] = []
    collectors = [_create_collector(comparisons)]
    for case in cases:
        if isinstance(case, LoggedCase):
            with _create_replay(flow, (current, candidate), case, collectors) as replay:
                replay.compare_with_current(case, live_reads=live_reads)
            continue
        args, kwargs = (case.args, case.kwargs) if isinstance(case, Case) else ((case,), {})
        comparison_count = len(comparisons)
        try:
            result = flow._dispatch_call((current, candidate), args, kwargs, collectors)
            is_pending = len(comparisons) == comparison_count
            if is_pending and (stream := find_stream_in(result, compare_iterators=True)):
                read_stream(stream)  # it is compared once it has been read
        except Exception as error:
            raise_if_signal(error)
            if len(comparisons) == comparison_count:
                raise
    return comparisons


@contextmanager
def _create_replay(
    flow: ShadowFlow, functions: tuple[Any, ...], case: LoggedCase, collectors: list[Collector]
) -> Iterator[CaseReplay]:
    if is_request := is_request_call(case.args):
        functions = tuple(map(adapt_application, functions))
    with case.push_context(is_request=is_request):
        yield flow._create_experiment(CaseReplay, functions, "current", 100, collectors)


def replay_cases(
    flow: ShadowFlow,
    function: Callable[..., object],
    cases: Iterable[Case],
    *,
    live_reads: bool = False,
) -> list[CapturedComparison]:
    """Compare `function` with each case's stored result and writes, at the recorded time.

    For cases from `ShadowMiddleware`, `function` is a WSGI application. A read that a case lacks is
    `uncomparable`, unless `live_reads`.
    """
    require_type(isinstance(flow, ShadowFlow), "replay_cases", "a ShadowFlow first", flow)
    require_type(callable(function), "replay_cases", "a function second", function)
    if not CAN_SET_CLOCK:
        raise ImportError(INSTALL_TIME_MACHINE)
    comparisons: list[CapturedComparison] = []
    collectors = [_create_collector(comparisons)]
    for index, case in enumerate(cases):
        if not (isinstance(case, LoggedCase) and case.result):
            raise ValueError(f"case {index} has no stored result; use run_suite, or a corpus")
        with _create_replay(flow, (function, function), case, collectors) as replay:
            replay.compare_with_result(case, live_reads=live_reads)
    return comparisons


def diff_rate(comparisons: Iterable[Comparison]) -> float:
    """The fraction of comparisons that diverged. 0.0 where there are none."""
    return compute_diff_rate(Counter(comparison.outcome for comparison in comparisons))


def assert_diff_rate_below(comparisons: Iterable[Comparison], threshold: float) -> None:
    """Fail unless each flow and milestone diverges on at most `threshold` of its comparisons.

    It also fails where there is nothing to judge.
    """
    __tracebackhide__ = True
    expected = "a fraction from 0 up to but not including 1 (0.05 is 5%)"
    limit = validate_number("threshold", threshold, expected, 0, 1 - 2**-53)
    groups: dict[tuple[str, str | None], list[tuple[int, Comparison]]] = {}
    for index, comparison in enumerate(comparisons):
        groups.setdefault((comparison.flow, comparison.milestone), []).append((index, comparison))
    if not groups:
        raise AssertionError("nothing to judge: there are no comparisons")
    failures = []
    for (flow, milestone), group in groups.items():
        if lines := _describe_failure(group, limit):
            name = flow if milestone is None else f"{flow} ({milestone})"
            failures += [f"{name}: {lines[0]}", *lines[1:]]
    if failures:
        raise AssertionError("\n".join(map(escape_unprintable, failures)))


def _describe_failure(group: list[tuple[int, Comparison]], limit: float) -> list[str]:
    outcomes = Counter(comparison.outcome for _, comparison in group)
    diverged, total = count_diverged(outcomes)
    if outcomes.keys() == {Outcome.NOISE}:
        return ["nothing to judge: every comparison was noise"]
    if (rate := compute_diff_rate(outcomes)) > limit:
        return [
            f"diff rate {rate:.2%} ({diverged} of {total}) is above {limit:.2%}",
            "  outcomes: " + ", ".join(f"{n} {outcome}" for outcome, n in outcomes.most_common()),
            *_describe_divergences([(index, item) for index, item in group if item.diverged]),
        ]
    agreements = [item for _, item in group if item.outcome in (Outcome.MATCH, Outcome.IGNORED)]
    if all(getattr(item, "_is_vacuous", False) for item in agreements):
        return ["nothing to judge: each agreement wrote nothing, and returned None or raised"]
    return []


def _describe_divergences(diverged: list[tuple[int, Comparison]]) -> Iterator[str]:
    paths: Counter[str] = Counter()
    for _, comparison in diverged:
        unmasked_paths = [difference.path for difference in getattr(comparison, "differences", ())]
        paths.update(dict.fromkeys(map(fold_indexes, unmasked_paths or comparison.paths), 1))
    if paths:
        yield "  commonest paths:"
        yield from (f"    {count:>4}  {path[:200]}" for path, count in paths.most_common(5))
    # Show one of each outcome before a second of any.
    first_indexes = {item.outcome: index for index, item in reversed(diverged)}.values()
    for index, comparison in sorted(diverged, key=lambda pair: pair[0] not in first_indexes)[:4]:
        cause = ": ".join(filter(None, (comparison.error_type, comparison.reason)))
        route = f" in {comparison.route}" if comparison.route else ""
        yield f"  comparison {index}: {comparison.outcome}{route}" + f" ({cause})" * bool(cause)
        for difference in getattr(comparison, "differences", ())[:3]:
            truncated = difference.truncate(100)
            yield f"    {truncated.path} {truncated.kind}"
            if truncated.diff:
                yield from (
                    f"      {line}" for line in truncate_lines(truncated.diff.split("\n"), 3000)
                )
                continue
            yield f"      current:   {truncated.current or '(absent)'}"
            yield f"      candidate: {truncated.candidate or '(absent)'}"
        traceback = getattr(comparison, "traceback", None) or ""
        yield from (f"    {line[:300]}" for line in traceback.splitlines()[-6:])
