"""`ShadowFlow` as the caller sees it."""

import contextvars
import dataclasses
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from support import create_failing_function, run_python, wait_until

import shadowflow
from shadowflow import Outcome, ShadowFlow, in_shadow, time_left
from shadowflow._values.registry import TypeHandler, registry


def has_consistent_counts(flow):
    assert flow.wait(60)
    stats = flow.stats
    return stats.sampled == stats.dropped + sum(getattr(stats, item) for item in Outcome)


def test_caller_gets_the_original_result_and_may_mutate_it(create_flow):
    flow, result = create_flow(), {"rows": [1]}
    assert flow.compare(lambda: result, lambda: flow.hang() or {"rows": [1]}) is result
    result["rows"].clear()
    flow.release.set()
    assert flow.outcomes == ["match"]


def test_exception_from_current_is_neither_shadowed_nor_counted(create_flow):
    error, calls = KeyError("k"), []
    flow = create_flow(share=[calls])
    with pytest.raises(KeyError) as caught:
        flow.compare(create_failing_function(error), lambda: calls.append(1))
    assert caught.value is error
    assert error.__context__ is None
    assert flow.wait()
    assert (calls, flow.stats.sampled) == ([], 0)


def test_keyword_arguments_may_be_named_current_and_candidate(create_flow):
    flow = create_flow()
    assert flow.compare(dict, dict, current=1, candidate=2, self=3)["self"] == 3
    assert flow.outcomes == ["match"]


@pytest.mark.parametrize(
    ("error", "level"),
    [(ValueError(), "warning"), (SystemExit(3), "error"), (KeyboardInterrupt(), "error")],
)
def test_candidate_exception_is_an_error_outcome(create_flow, error, level):
    flow = create_flow()
    assert flow.compare(lambda: 1, create_failing_function(error)) == 1
    line = flow.line
    assert (line["outcome"], line["level"]) == ("error", level)
    assert line["error_type"] == type(error).__name__
    assert "support.py:" in line["error_location"]


def test_candidate_runs_on_an_executor_in_a_copied_context(create_flow, monkeypatch):
    variable, observed, submitters = contextvars.ContextVar("v"), {}, []
    submit = ThreadPoolExecutor.submit

    def record_submit(*args):
        submitters.append(threading.current_thread())
        return submit(*args)

    def candidate():
        observed.update(thread=threading.current_thread(), value=variable.get(), left=time_left())
        variable.set("candidate")
        return in_shadow()

    monkeypatch.setattr(ThreadPoolExecutor, "submit", record_submit)
    flow = create_flow(
        timeout=timedelta(minutes=5),
        hooks=[lambda _: observed.update(hook=variable.get())],
        share=[observed],
    )
    variable.set("caller")
    flow.compare(lambda: not in_shadow(), candidate)
    assert flow.outcomes == ["match"]
    assert observed["value"] == observed["hook"] == variable.get() == "caller"
    assert observed["thread"].daemon
    assert 0 < observed["left"] <= 300
    assert time_left() is None
    assert submitters
    assert threading.current_thread() not in submitters


def test_calls_past_max_concurrent_are_dropped_without_copying(create_flow):
    class Spy:
        pass

    calls, copied = [], []
    flow = create_flow(max_concurrent=2, share=[calls])
    registry.register(
        {Spy: TypeHandler(copy=lambda _copier, instance: copied.append(instance) or Spy())}
    )
    for _ in range(2):
        flow.compare(lambda _: None, flow.hang, Spy())
    for _ in range(5):
        flow.compare(lambda _: None, calls.append, Spy())
    assert len(copied) == 2
    assert (flow.stats.running, flow.stats.dropped) == (2, 5)
    assert flow.wait(0) is False
    flow.release.set()
    assert (flow.outcomes, flow.drops, calls) == (["match"] * 2, {"capacity": 5}, [])
    assert flow.stats == shadowflow.Stats(sampled=7, dropped=5, match=2)


def test_admitted_shadows_run_concurrently(create_flow):
    flow = create_flow(max_concurrent=40, timeout=None, share=[threading.Barrier])
    for size in (1, 5, 40, 3, 40):
        barrier = threading.Barrier(size)
        for _ in range(size):
            flow.compare(lambda: True, lambda shared=barrier: shared.wait(30) >= 0)
        assert set(flow.outcomes) == {"match"}
    assert flow.stats.match == 89


def test_timeout_is_logged_once_and_keeps_its_permit(create_flow):
    flow = create_flow(timeout=0.05, max_concurrent=1)
    flow.compare(lambda: None, flow.hang)
    assert (flow.line["outcome"], flow.line["level"]) == ("timeout", "warning")
    flow.compare(lambda: None, lambda: None)
    assert [line["level"] for line in flow.get_events("dropped")] == ["warning"]
    flow.release.set()
    wait_until(lambda: flow.stats.running == 0)
    assert flow.outcomes == ["timeout"]
    assert has_consistent_counts(flow)


def test_nested_compare_runs_only_current_and_wait_returns_false(create_flow):
    inner, waits = create_flow(), []

    def run_nested(*_):
        waits.append(outer.wait())
        return inner.compare(lambda: 1, lambda: 2)

    outer = create_flow(hooks=[run_nested], share=[waits])
    outer.compare(lambda: 1, run_nested)
    assert outer.outcomes == ["match"]
    assert (waits, inner.stats.sampled) == ([False, False], 0)


def test_wait_ignores_shadows_admitted_after_it(create_flow):
    flow, first, results = create_flow(timeout=None), threading.Event(), []
    flow.compare(lambda: True, first.wait)
    waiter = threading.Thread(target=lambda: results.append(flow.wait()))
    waiter.start()
    wait_until(lambda: flow._get_scheduler()._waiters)
    flow.compare(lambda: None, flow.hang)
    first.set()
    waiter.join(60)
    assert (results, flow.stats.running) == ([True], 1)


def test_counts_are_consistent_under_concurrent_callers(create_flow):
    flow = create_flow(max_concurrent=5)

    def make_call(n):
        if n % 100 == 0:
            flow.wait()
        return flow.compare(abs, lambda m: 1 // (m % 7) or m, n)

    with ThreadPoolExecutor(8) as callers:
        assert list(callers.map(make_call, range(4000))) == list(range(4000))
    assert has_consistent_counts(flow)
    assert len(flow.comparisons) + sum(flow.drops.values()) == flow.stats.sampled == 4000
    assert flow.stats.running == 0


@pytest.mark.parametrize("percentage", [0, 0.2, 1, 30, 99, 100, lambda: 10])
def test_sampling_rate(create_flow, percentage):
    flow, state = create_flow(percentage, max_concurrent=1), random.getstate()
    shadowed = flow.shadow(flow.hang)(lambda: None)
    for _ in range(25_000):
        flow.compare(lambda: None, flow.hang)
        shadowed()
    fraction = (percentage() if callable(percentage) else percentage) / 100
    six_sigma = 6 * (50_000 * fraction * (1 - fraction)) ** 0.5
    assert abs(flow.stats.sampled - 50_000 * fraction) <= six_sigma
    assert random.getstate() == state


def test_new_percentage_applies_immediately(create_flow):
    flow = create_flow(0)
    for _ in range(500):
        flow.compare(int, int)
    flow.percentage = 100
    flow.compare(int, int)
    assert (flow.outcomes, flow.percentage) == (["match"], 100)
    with pytest.raises(ValueError, match="percentage"):
        flow.percentage = 101


@pytest.mark.parametrize(
    "function", [create_failing_function(OSError("secret")), lambda: "5", lambda: 500, lambda: True]
)
def test_failing_percentage_function_samples_nothing_and_is_rate_limited(create_flow, function):
    flow = create_flow(function)
    assert [flow.compare(int, int) for _ in range(300)] == [0] * 300
    lines = flow.get_events("percentage_failed")
    assert sum(line["count"] for line in lines) == 300
    assert len(lines) < 100
    assert flow.stats.sampled == 0
    assert "secret" not in str(lines)


def test_enabled_setting_and_environment_variable(create_flow):
    flow = create_flow()
    shadowflow.configure(enabled=False)
    flow.compare(int, int)
    assert flow.stats.sampled == 0
    source = """
        import shadowflow
        flow = shadowflow.ShadowFlow("f", 100)
        flow.compare(int, int)
        shadowflow.configure(enabled=True)
        flow.compare(int, int)
        print(flow.stats.sampled)
    """
    for value, sampled in ("1", "1\n"), ("0", "2\n"):
        assert run_python(source, env={"SHADOWFLOW_DISABLED": value}).stdout == sampled


def test_comparison_is_frozen_and_matches_the_log_line(create_flow):
    flow = create_flow(milestone="m1")
    flow.compare(lambda: {"a": "secret"}, lambda: {"a": 2})
    line, [observed] = flow.line, flow.comparisons
    assert {
        k: line.get(k) for k in ("milestone", "outcome", "count", "current_ms")
    }.items() <= vars(observed).items()
    assert list(observed.paths) == line["paths"] == ["$.a"]
    assert "secret" not in repr(vars(observed))
    with pytest.raises(dataclasses.FrozenInstanceError):
        observed.count = 0


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *[("name", invalid) for invalid in ("", None)],
        *[("percentage", invalid) for invalid in (-1, 100.5, float("nan"), "5", True, None)],
        *[("timeout", invalid) for invalid in (0, -1, "1", timedelta(0), float("nan"))],
        *[("max_concurrent", invalid) for invalid in (0, 1.5, True)],
        *[("encryption", invalid) for invalid in ("key.pem", shadowflow.NoopEncryptionService)],
        *[("hooks", invalid) for invalid in (print, [1])],
        *[("ignore", invalid) for invalid in ("id", [1], None)],
        *[("keyed", invalid) for invalid in (["items"], {"items": 1}, {"a[": "id"})],
        *[("rel_tol", invalid) for invalid in (-1, float("inf"), "0.1", True)],
        ("plaintext_paths", "no"),
        ("logger", "app"),
        ("milestone", 4),
        ("unordered", "items"),
        ("normalize", 1),
        ("recheck", 1),
        ("capture_inputs", True),
    ],
)
def test_invalid_option_is_named_in_the_error(option, value):
    with pytest.raises((TypeError, ValueError), match=option):
        ShadowFlow(**{"name": "f", "percentage": 1, option: value})


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *[("cpu_budget", invalid) for invalid in (-1, 5, "5%")],
        *[("integrations", invalid) for invalid in ("flask", ["rails"])],
        ("db_connections", -1),
        ("exit_drain", None),
    ],
)
def test_invalid_setting_is_named_and_changes_nothing(create_flow, option, value):
    with pytest.raises((TypeError, ValueError), match=option):
        shadowflow.configure(enabled=False, **{option: value})
    flow = create_flow()
    flow.compare(int, int)
    assert flow.outcomes == ["match"]


def test_coroutine_function_is_rejected(create_flow):
    async def view():
        pass

    with pytest.raises(TypeError, match="synchronous"):
        create_flow().shadow(int)(view)
