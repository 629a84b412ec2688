"""`serve`: the caller gets the candidate's result, and `current` is the shadow."""

import itertools

import pytest
from support import create_failing_function

from shadowflow import NoopEncryptionService, effects

charged = []


@effects.writes
def charge(cents):
    charged.append(cents)


def test_sides_keep_their_names_and_the_effect_happens_once(create_flow):
    flow = create_flow(serve=100, encryption=NoopEncryptionService())
    charged.clear()
    assert flow.compare(lambda: charge(1) or "old", lambda: charge(2) or "new") == "new"
    assert (flow.line["served"], flow.comparisons[0].served, charged) == (
        "candidate",
        "candidate",
        [2],
    )
    differences = [(d["path"], d["current"], d["candidate"]) for d in flow.payload["differences"]]
    assert differences == [("$", '"old"', '"new"'), ("@.calls.charge[0].cents", "1", "2")]


@pytest.mark.parametrize("compare_errors", [False, True])
def test_serving_candidate_exception_reaches_the_caller_and_is_an_error(
    create_flow, compare_errors
):
    flow, error = create_flow(serve=100, compare_errors=compare_errors), KeyError()
    with pytest.raises(KeyError) as caught:
        flow.compare(create_failing_function(KeyError()), create_failing_function(error))
    assert caught.value is error
    assert (flow.line["outcome"], flow.line["error_type"]) == ("error", "KeyError")


def test_exception_from_shadowed_current_is_a_mismatch(create_flow):
    flow = create_flow(serve=100)
    assert flow.compare(create_failing_function(KeyError()), int) == 0
    assert (flow.line["outcome"], flow.line["paths"]) == ("mismatch", ["$"])


@pytest.mark.parametrize("serve", [0, 30, 100, lambda: 30])
def test_serve_percentage_holds_without_sampling_and_applies_immediately(create_flow, serve):
    flow = create_flow(0)
    shadowed = flow.shadow(lambda: 1)(lambda: 0)
    assert not any(shadowed() for _ in range(300))
    flow.serve = serve
    fraction = (serve() if callable(serve) else serve) / 100
    served = sum(shadowed() + flow.compare(lambda: 0, lambda: 1) for _ in range(5000))
    assert abs(served - 10_000 * fraction) <= 6 * (10_000 * fraction * (1 - fraction)) ** 0.5
    assert flow.serve == serve
    with pytest.raises(ValueError, match="serve"):
        flow.serve = 101


def test_failing_serve_function_selects_current_and_still_shadows(create_flow):
    flow = create_flow(serve=create_failing_function(OSError("secret")))
    assert flow.compare(lambda: "old", lambda: "new") == "old"
    assert "served" not in flow.line
    assert [line["error_type"] for line in flow.get_events("serve_failed")] == ["OSError"]


def test_dropped_call_is_still_served(create_flow):
    flow = create_flow(serve=100, max_concurrent=1)
    assert [flow.compare(flow.hang, lambda: 1) for _ in range(2)] == [1, 1]
    assert flow.stats.dropped == 1


ticks = itertools.count()


def test_recheck_runs_current_twice_in_the_shadow(create_flow):
    flow = create_flow(serve=100, recheck=True, share=[ticks])
    flow.compare(lambda: [next(ticks), 1], lambda: [-1, 2])
    assert flow.line["paths"] == ["$[1]"]


def test_nested_flow_serves_the_same_side_in_the_shadow(create_flow):
    inner, outer = create_flow(0, serve=50), create_flow()

    def render_page():
        return [inner.compare(lambda: "old", lambda: "new") for _ in range(30)]

    assert set(outer.compare(render_page, render_page)) == {"old", "new"}
    assert outer.outcomes == ["match"]


def test_recheck_compares_current_with_itself_when_the_candidate_serves(create_flow):
    results = [8, 7]
    flow = create_flow(serve=100, recheck=True, share=[results])
    flow.compare(lambda: results.pop(), lambda: 8)
    assert flow.outcomes == ["noise"]
