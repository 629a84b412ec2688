"""Aggregates the comparisons of one report section, in constant memory."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from datetime import UTC, datetime
from operator import itemgetter
from typing import Any

from ddsketch import DDSketch

from .._comparison import Outcome, compute_diff_rate, count_diverged
from ._causes import Cause, group_causes
from ._events import Event, parse_number
from ._routes import RouteTable

type Summary = dict[str, Any]
"""An object in the output of `report --json`."""

_TOP_COUNT = 20
_MAX_PERIODS = 240
# Lengths of an ISO 8601 prefix: a second, ten seconds, a minute, ... a day, a month, a year.
_PERIOD_PREFIX_LENGTHS = (19, 18, 16, 15, 13, 10, 7, 4)
_Z = 1.959964  # the normal quantile for 95% confidence


def sort_counts[K: (str, tuple[str, ...])](counter: Counter[K]) -> list[tuple[K, int]]:
    """Sort by descending count, then by key, so that the order of lines has no effect."""
    return sorted(counter.items(), key=lambda item: (-item[1], item[0]))


class DurationSketch:
    """Estimates quantiles to within 1%."""

    def __init__(self) -> None:
        self.pending: list[Any] = []
        self._sketch = DDSketch(0.005)

    def flush(self) -> None:
        values = sorted(
            value if type(value) is float and value < 1e12 else parse_number(value)
            for value in self.pending
            if value is not None
        )
        self.pending.clear()
        start = bisect_left(values, 0)
        while start < len(values):  # add runs of close values: one `add` costs more than a parse
            end = bisect_right(values, values[start] * 1.004, start)
            # The sketch's memory grows with its range, so tiny outliers are rounded to zero.
            self._sketch.add(round(values[(start + end) // 2], 6), end - start)
            start = end

    def get_quantile(self, fraction: float) -> float | None:
        value = self._sketch.get_quantile_value(fraction)
        return None if value is None else float(f"{value:.4g}")

    def get_percentiles(self) -> dict[str, float | None]:
        return {f"p{percent}": self.get_quantile(percent / 100) for percent in (50, 95, 99)}


class SectionStatistics:
    """The comparisons of one flow and milestone, in calls that one side served."""

    def __init__(self) -> None:
        self.durations = {"current_ms": DurationSketch(), "candidate_ms": DurationSketch()}
        self.unstable_paths: Counter[str] = Counter()  # of divergences and of noise
        self.drops: Counter[str] = Counter()  # by reason
        self._causes: Counter[Cause] = Counter()
        self._routes = RouteTable()
        self._cause_routes: Counter[tuple[Cause, str]] = Counter()
        self._examples: dict[Cause, tuple[str, int]] = {}  # the first file and line number
        self._paths: Counter[str] = Counter()
        self._errors: Counter[tuple[str, ...]] = Counter()
        self._outcomes: Counter[tuple[str, str]] = Counter()  # by period and outcome
        self._period_length = _PERIOD_PREFIX_LENGTHS[0]

    def add_comparisons(self, events: list[Event]) -> None:
        """Count a batch of comparisons. Batching lets the loops run in C."""
        for field, sketch in self.durations.items():
            sketch.pending += [event.get(field) for event in events]
        self._routes.add_comparisons(events)
        length = self._period_length
        periods = [
            (time if type(time) is str and time[-1:] == "Z" else _format_utc(time))[:length]
            for time in map(itemgetter("timestamp"), events)
        ]
        self._outcomes.update(zip(periods, map(itemgetter("outcome"), events), strict=True))
        if len(self._outcomes) > _MAX_PERIODS:
            self._merge_periods()

    def add_cause(self, cause: Cause, route: str, file: str, line_number: int) -> None:
        self.unstable_paths.update(cause.paths)
        if cause.outcome == "noise":
            return
        self._causes[cause] += 1
        if route:
            self._cause_routes[cause, route] += 1
        self._examples.setdefault(cause, (file, line_number))
        self._paths.update(cause.paths)
        if cause.error_type or cause.outcome == "uncomparable":
            self._errors[cause.error_type, cause.error_location, cause.reason] += 1

    def prune_counters(self, max_keys: int) -> None:
        """Reduce each counter that exceeds `max_keys` to its `max_keys // 2` most common keys."""
        self._routes.prune_routes(max_keys)
        counters: list[Counter[Any]] = [self._causes, self._cause_routes, self._paths, self._errors]
        for counter in *counters, self.unstable_paths, self.drops:
            for key, _ in counter.most_common()[max_keys // 2 :] if len(counter) > max_keys else ():
                del counter[key]
        if len(self._examples) > len(self._causes):
            self._examples = {cause: self._examples[cause] for cause in self._causes}

    def flush_durations(self) -> None:
        for sketch in self.durations.values():
            sketch.flush()

    def _merge_periods(self) -> None:
        lengths = [length for length in _PERIOD_PREFIX_LENGTHS if length < self._period_length]
        while lengths and len({period for period, _ in self._outcomes}) > _MAX_PERIODS:
            self._period_length = lengths.pop(0)
            outcomes, self._outcomes = self._outcomes, Counter()
            for (period, outcome), count in outcomes.items():
                self._outcomes[period[: self._period_length], outcome] += count

    def build_summary(self) -> Summary:
        self.flush_durations()
        outcomes: Counter[Outcome] = Counter(dict.fromkeys(Outcome, 0))
        periods: defaultdict[str, Counter[Outcome]] = defaultdict(Counter)
        for (period, outcome), count in self._outcomes.items():
            outcomes[Outcome(outcome)] += count
            if start := _format_utc(period + "0000-01-01T00:00:00"[len(period) :]):
                periods[start][Outcome(outcome)] += count
        groups = group_causes(self._causes, _TOP_COUNT)
        groups.sort(key=lambda group: -sum(self._causes[cause] for cause in group))
        return {
            "comparisons": outcomes.total(),
            "outcomes": {str(outcome): count for outcome, count in outcomes.items()},
            **_compute_rates(outcomes),
            "causes": list(map(self._summarize_causes, groups[:_TOP_COUNT])),
            "paths": [{"path": p, "count": n} for p, n in sort_counts(self._paths)[:_TOP_COUNT]],
            "errors": [
                {"type": name or None, "location": location or None, "reason": reason or None}
                | {"count": count}
                for (name, location, reason), count in sort_counts(self._errors)[:_TOP_COUNT]
            ],
            **{field: sketch.get_percentiles() for field, sketch in self.durations.items()},
            **self._routes.build_summary(),
            "timeline": [{"start": key, **_compute_rates(periods[key])} for key in sorted(periods)],
        }

    def _summarize_causes(self, group: list[Cause]) -> Summary:
        first = group[0]
        file, line_number = self._examples[first]
        routes: Counter[str] = Counter()
        members = set(group)
        for (cause, route), count in self._cause_routes.items():
            if cause in members:
                routes[route] += count
        return {
            "count": sum(self._causes[cause] for cause in group),
            "outcome": first.outcome,
            "paths": sorted(frozenset.intersection(*[cause.paths for cause in group])),
            "other_paths": len(group) > 1,
            "error_type": first.error_type or None,
            "error_location": first.error_location or None,
            "reason": first.reason or None,
            "routes": [{"route": r, "count": n} for r, n in sort_counts(routes)[:_TOP_COUNT]],
            "file": file,
            "line": line_number,
        }


def _format_utc(timestamp: object) -> str:
    """Convert an epoch or ISO 8601 timestamp to ISO 8601 in UTC. Return "" if it is invalid."""
    if timestamp is None:
        return ""
    try:
        if isinstance(timestamp, int | float) or str(timestamp).replace(".", "", 1).isdecimal():
            epoch = float(str(timestamp))  # in seconds, milliseconds, microseconds or nanoseconds
            seconds = next(epoch / n for n in (1, 1e3, 1e6, 1e9, math.inf) if not epoch / n > 1e11)
            time = datetime.fromtimestamp(seconds, UTC)
        else:
            time = datetime.fromisoformat(str(timestamp))
        return (time.astimezone(UTC) if time.tzinfo else time).isoformat()
    except ValueError, OverflowError, OSError:
        return ""


def _compute_rates(outcomes: Counter[Outcome]) -> Summary:
    """The interval is Wilson's, which remains valid at a rate of 0 and for small samples."""
    diverged, total = count_diverged(outcomes)
    center = diverged + _Z**2 / 2
    margin = _Z * math.sqrt(diverged * (total - diverged) / max(total, 1) + _Z**2 / 4)
    low, high = (center - margin) / (total + _Z**2), (center + margin) / (total + _Z**2)
    return {
        "diverged": diverged,
        "judged": total,
        "diff_rate": compute_diff_rate(outcomes),
        "diff_rate_interval": [low if diverged else 0.0, high if diverged < total else 1.0],
    }
