"""Prometheus metrics for every flow. Requires the `prometheus` extra."""

try:
    from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram
except ImportError as error:
    raise ImportError("metrics require the extra: install shadowflow[prometheus]") from error

from .._comparison import Comparison
from .._settings import observers

__all__ = ["instrument"]

_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)


class _MetricsObserver:
    """Calls that the candidate served have separate metrics, so no sum mixes the two kinds."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self.registry = registry
        self._comparisons: dict[str, Counter] = {}
        self._durations: dict[str, Histogram] = {}
        for served, prefix in ("current", "shadowflow"), ("candidate", "shadowflow_served"):
            self._comparisons[served] = Counter(
                f"{prefix}_comparisons",
                f"Finished comparisons of calls that {served} served.",
                ["flow", "milestone", "outcome"],
                registry=registry,
            )
            self._durations[served] = Histogram(
                f"{prefix}_duration_seconds",
                f"Duration of each function, in calls that {served} served.",
                ["flow", "milestone", "side"],
                buckets=_BUCKETS,
                registry=registry,
            )
        self._drops = Counter(
            "shadowflow_dropped",
            "Sampled calls that were not compared.",
            ["flow", "milestone", "reason"],
            registry=registry,
        )

    def count_comparison(self, comparison: Comparison) -> None:
        labels, served = (comparison.flow, comparison.milestone or ""), comparison.served
        self._comparisons[served].labels(*labels, comparison.outcome).inc()
        durations = {"current": comparison.current_ms, "candidate": comparison.candidate_ms}
        for side, milliseconds in durations.items():
            if milliseconds is not None:
                self._durations[served].labels(*labels, side).observe(milliseconds / 1000)

    def count_drops(self, flow: str, milestone: str | None, reason: str, count: int) -> None:
        self._drops.labels(flow, milestone or "", reason).inc(count)


def instrument(registry: CollectorRegistry = REGISTRY) -> None:
    """Count every flow's comparisons, drops and durations in `registry`. It is idempotent."""
    registries = [observer.registry for observer in observers if type(observer) is _MetricsObserver]
    if registry not in registries:
        observers.append(_MetricsObserver(registry))
