"""`shadowflow.testing`. A gate never passes without evidence."""

import itertools
import json
import threading
from datetime import datetime, tzinfo

import pytest
from support import create_failing_function

import shadowflow
from shadowflow import Comparison, ShadowFlow
from shadowflow.testing import (
    Case,
    assert_diff_rate_below,
    capture,
    diff_rate,
    load_cases,
    run_suite,
)


def run_cases(current, candidate, cases=range(20), name="f", **options):
    return run_suite(ShadowFlow(name, 0, **options), current, candidate, cases)


def return_wrong_value_for_zero(n):
    return n or -1


def test_gate_passes_at_exactly_its_threshold():
    comparisons = run_cases(abs, return_wrong_value_for_zero)
    assert diff_rate(comparisons) == 0.05
    assert_diff_rate_below(iter(comparisons), 0.05)
    with pytest.raises(AssertionError):
        assert_diff_rate_below(comparisons, 0.049)
    assert diff_rate([]) == 0.0


def get_next_tick(_, ticks=itertools.count()):  # noqa: B008
    return next(ticks)


@pytest.mark.parametrize(
    ("get_comparisons", "cause"),
    [
        (lambda: run_cases(abs, abs, []), "no comparisons"),
        (
            lambda: run_cases(
                create_failing_function(OSError()),
                create_failing_function(OSError()),
                compare_errors=True,
            ),
            "or raised",
        ),
        (lambda: run_cases(lambda _: None, lambda _: None), "returned None"),
        (lambda: run_cases(lambda _: None, lambda _: None, normalize=str), "returned None"),
        (lambda: run_cases(abs, str, normalize=lambda _: None), "returned None"),
        (lambda: run_cases(lambda _: iter(""), lambda _: iter("")), "20 uncomparable"),
        (
            lambda: run_cases(get_next_tick, lambda _: -1, recheck=True, share=[get_next_tick]),
            "noise",
        ),
        (
            lambda: run_cases(abs, abs, range(99)) + run_cases(abs, str, [1], name="small"),
            "small: diff",
        ),
        (
            lambda: run_cases(abs, abs, range(99)) + run_cases(abs, str, [1], milestone="m2"),
            r"f \(m2\)",
        ),
    ],
)
def test_gate_fails_without_evidence_of_agreement(get_comparisons, cause):
    with pytest.raises(AssertionError, match=cause):
        assert_diff_rate_below(get_comparisons(), 0.5)


@pytest.mark.parametrize("threshold", [5, 1, -0.1, float("nan")])
def test_threshold_must_be_a_fraction(threshold):
    with pytest.raises(ValueError, match="threshold"):
        assert_diff_rate_below(run_cases(abs, abs), threshold)


def test_exception_from_current_propagates():
    with pytest.raises(OSError, match="broken"):
        run_cases(create_failing_function(OSError("broken")), create_failing_function(OSError()))


def test_error_while_collecting_a_comparison_propagates():
    class Broken(tzinfo):
        utcoffset = create_failing_function(OSError("no zone data"))

    with pytest.raises(OSError, match="no zone data"):
        run_cases(lambda _: [], lambda _: [datetime(2031, 3, 9, tzinfo=Broken())])


def test_keyboard_interrupt_stops_a_suite():
    with pytest.raises(KeyboardInterrupt):
        run_cases(abs, create_failing_function(KeyboardInterrupt()))
    interrupted = type("Service", (), {"encrypt": create_failing_function(KeyboardInterrupt())})()
    with pytest.raises(KeyboardInterrupt):
        run_cases(abs, str, encryption=interrupted)


def test_failure_message_shows_the_rate_paths_and_values():
    comparisons = run_cases(
        lambda n: {"rows": [n, "a\x1b"]}, lambda n: {"rows": [n, 12 // n]}, [3, 4, 0]
    )
    with pytest.raises(AssertionError) as caught:
        assert_diff_rate_below(comparisons, 0.05)
    for part in (
        "100.00% (3 of 3)",
        "5.00%",
        "2  $.rows[*]",
        '"a\\u001b"',
        "candidate: 4",
        "ZeroDiv",
    ):
        assert part in str(caught.value)
    assert "u001b" not in repr(comparisons)


def test_case_passes_positional_and_keyword_arguments():
    comparisons = run_cases(lambda *a, **k: [a, k], lambda *a, **k: 0, [(1, 2), Case(1, 2, self=3)])
    assert [c.differences[0].current for c in comparisons] == ["[[[1,2]],{}]", '[[1,2],{"self":3}]']


def test_capture_ignores_sampling_limits_and_the_kill_switch(create_flow):
    flow, other = create_flow(max_concurrent=1), create_flow(0)
    flow.compare(lambda: None, flow.hang)
    flow.percentage = 0
    for _ in range(100):
        flow.compare(int, int)
    shadowflow.configure(enabled=False, cpu_budget=1e-9)
    with capture(flow) as flow_comparisons, capture() as all_comparisons:
        flow.compare(threading.get_ident, threading.get_ident)
        thread = threading.Thread(target=other.shadow(str)(int))
        thread.start()
        thread.join()
    flow.compare(int, int)
    assert [item.outcome for item in flow_comparisons] == ["match"]
    assert [item.outcome for item in all_comparisons] == ["match", "mismatch"]
    assert [type(comparison) for comparison in other.comparisons] == [Comparison]


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"args": [{"$object": "Cart"}], "kwargs": {}}, "holds a Cart"),
        ({"args": [{"$eval": "1"}], "kwargs": {}}, "unknown tag"),
        ({"args": [{"$decimal": "x"}], "kwargs": {}}, "damaged"),
        ({"omitted": "the arguments did not fit"}, "did not fit"),
        (None, "capture_inputs"),
    ],
)
def test_undeserializable_arguments_are_reported(tmp_path, inputs, cause):
    records = [{"inputs": {"args": [1], "kwargs": {}}}, {"inputs": inputs}]
    file = tmp_path / "cases.jsonl"
    file.write_text("\r\n".join(map(json.dumps, records)) + "\r\n\r\n", encoding="utf-8-sig")
    with pytest.raises(ValueError, match=f"line 2: .*{cause}"):
        load_cases(file)
    with pytest.warns(UserWarning, match=cause):
        assert load_cases(file, strict=False) == [Case(1)]
