"""Aggregates the routes, call counts and warnings of one report section."""

from collections import Counter, defaultdict
from typing import Any

from .._comparison import DIVERGED, WarningName
from ._events import Event, parse_number

_CALL_FIELDS = "current_calls", "candidate_calls"
_FIELDS = "route", "warnings", *_CALL_FIELDS
_MAX_ROUTE_LENGTH = 300
_MAX_ROUTES_PER_WARNING = 20


def get_route(event: Event) -> str:
    return str(event.get("route") or "")[:_MAX_ROUTE_LENGTH]


class _Totals:
    def __init__(self) -> None:
        self.comparisons = self.diverged = self.more_calls = 0
        self.warnings: Counter[str] = Counter()
        self._measured_count = 0  # of the comparisons that have both call counts
        self._sums: Counter[str] = Counter()
        self._maximums: Counter[str] = Counter()

    def add_comparisons(
        self, count: int, outcome: str, warnings: list[str], call_counts: list[int]
    ) -> None:
        """Add `count` equal comparisons. A negative call count is unknown."""
        self.comparisons += count
        self.diverged += count * (outcome in DIVERGED)
        for name in warnings:
            self.warnings[name] += count
        if min(call_counts) >= 0:
            self._measured_count += count
            self.more_calls += count * (call_counts[1] > call_counts[0])
            for field, call_count in zip(_CALL_FIELDS, call_counts, strict=True):
                self._sums[field] += count * call_count
                self._maximums[field] = max(self._maximums[field], call_count)

    def summarize_calls(self) -> dict[str, Any]:
        summary: dict[str, Any] = dict.fromkeys(_CALL_FIELDS)
        for field, total in self._sums.items():
            mean = round(total / self._measured_count, 2)
            summary[field] = {"mean": mean, "max": self._maximums[field]}
        return summary | {"more_calls": self.more_calls}

    def get_sort_key(self) -> tuple[int, int]:
        """Routes that need attention come first, whether or not they diverge."""
        return -(self.diverged + self.more_calls + self.warnings.total()), -self.comparisons


class RouteTable:
    def __init__(self) -> None:
        self._section = _Totals()
        self._routes: defaultdict[str, _Totals] = defaultdict(_Totals)

    def add_comparisons(self, events: list[Event]) -> None:
        # As text, since a log store may have converted a number or a list to a string.
        groups = Counter(
            (get_route(event), event["outcome"], *map(str, map(event.get, _FIELDS[1:])))
            for event in events
            if not event.keys().isdisjoint(_FIELDS)
        )
        for (route, outcome, warning_text, *call_texts), count in groups.items():
            warnings = [str(name) for name in WarningName if name in warning_text]
            call_counts = [int(parse_number(text)) for text in call_texts]
            for totals in [self._section, self._routes[route]] if route else [self._section]:
                totals.add_comparisons(count, outcome, warnings, call_counts)

    def _sort_routes(self) -> list[tuple[str, _Totals]]:
        return sorted(self._routes.items(), key=lambda item: (item[1].get_sort_key(), item[0]))

    def prune_routes(self, max_routes: int) -> None:
        if len(self._routes) > max_routes:
            self._routes = defaultdict(_Totals, self._sort_routes()[: max_routes // 2])

    def build_summary(self) -> dict[str, Any]:
        routes = self._sort_routes()
        warnings = []
        for name, count in sorted(self._section.warnings.items()):
            counts = +Counter({route: totals.warnings[name] for route, totals in routes})
            top = [{"route": r, "count": n} for r, n in counts.most_common(_MAX_ROUTES_PER_WARNING)]
            warnings.append({"warning": name, "count": count, "routes": top})
        return self._section.summarize_calls() | {
            "warnings": warnings,
            "routes": [
                {"route": route, "comparisons": totals.comparisons, "diverged": totals.diverged}
                | totals.summarize_calls()
                for route, totals in routes
            ],
        }
