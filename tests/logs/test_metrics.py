"""Prometheus metrics for calls that the candidate served."""

from contextlib import suppress

from prometheus_client import CollectorRegistry
from support import create_failing_function

from shadowflow._settings import observers
from shadowflow.integrations.prometheus import instrument


def test_served_calls_have_separate_metrics_and_omit_unknown_durations(create_flow):
    flow, registry = create_flow(), CollectorRegistry()
    instrument(registry)
    try:
        for flow.serve, candidate in (0, int), (100, create_failing_function(KeyError())):
            with suppress(KeyError):
                flow.compare(int, candidate)
            flow.wait()
    finally:
        observers.pop()
    counts = {
        (sample.name, sample.labels.get("outcome") or sample.labels["side"]): sample.value
        for family in registry.collect()
        for sample in family.samples
        if sample.name.endswith(("_total", "_count")) and sample.labels["flow"] == "test"
    }
    assert counts == {
        ("shadowflow_comparisons_total", "match"): 1,
        ("shadowflow_duration_seconds_count", "current"): 1,
        ("shadowflow_duration_seconds_count", "candidate"): 1,
        ("shadowflow_served_comparisons_total", "error"): 1,
        ("shadowflow_served_duration_seconds_count", "candidate"): 1,
    }
    assert "current_ms" not in flow.get_events("comparison")[1]
