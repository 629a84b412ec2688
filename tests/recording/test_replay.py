"""Reads are replayed, and writes are matched, compared and never sent."""

import itertools
import sqlite3
import time
from contextlib import closing, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ObservedFlow, create_failing_function, get_paths

from shadowflow import NoopEncryptionService, ShadowFlow, effects, in_shadow
from shadowflow._recording import recorder
from shadowflow.testing import assert_diff_rate_below, run_suite

applied_writes, numbers = [], itertools.count(1)


@effects.reads
def get_next_number(series="a"):
    return next(numbers)


@effects.writes
def publish(topic, event=None):
    applied_writes.append((topic, event))


@effects.writes
def charge(cents):
    if cents < 0:
        raise ValueError("declined")
    applied_writes.append(cents)
    return {"reference": len(applied_writes)}


@pytest.fixture(autouse=True)
def _clear_writes():
    applied_writes.clear()


def compare_functions(current, candidate, **options):
    [comparison] = run_suite(
        ShadowFlow("f", 0, **options), lambda _: current(), lambda _: candidate(), [0]
    )
    return comparison


def test_reads_are_replayed_in_order_and_only_new_ones_are_sent():
    def read_twice():
        return [get_next_number(), publish("t"), get_next_number(series="a")]

    first_number = next(numbers)
    assert compare_functions(read_twice, read_twice).outcome == "match"
    assert compare_functions(get_next_number, lambda: get_next_number("b")).outcome == "mismatch"
    assert next(numbers) == first_number + 5


def test_write_gets_the_recorded_response_as_it_was_returned(create_flow):
    def pay(cents):
        receipt = charge(cents)
        return receipt.pop("reference")

    flow = create_flow(encryption=NoopEncryptionService())
    assert flow.compare(lambda: pay(5), lambda: pay(6)) == 1
    [difference] = flow.payload["differences"]
    assert (difference["path"], difference["candidate"], applied_writes) == (
        "@.calls.charge[0].cents",
        "6",
        [5],
    )


def test_write_gets_the_recorded_error():
    def pay():
        try:
            return charge(-1)
        except ValueError as error:
            return error.args

    assert compare_functions(pay, pay).outcome == "match"


def test_unmatched_write_stops_the_shadow_only_if_it_needs_a_response():
    def charge_with_retries():
        while True:
            with suppress(Exception):
                return charge(1)

    assert get_paths(compare_functions(int, lambda: publish("t") or 1)) == [
        "$",
        "@.calls.publish[0]",
    ]
    stopped = compare_functions(lambda: publish("t"), charge_with_retries)
    assert (stopped.outcome, get_paths(stopped)) == ("mismatch", ["@.calls.charge[0]"])
    assert compare_functions(int, charge_with_retries, ignore=["@"]).outcome == "mismatch"
    assert applied_writes == [("t", None)]


def test_write_order_matters_within_one_target_only():
    def create_program(*order):
        return lambda: [charge(1) if step == "pay" else publish(step) for step in order] and 0

    assert (
        compare_functions(create_program("a", "pay", "b"), create_program("a", "b", "pay")).outcome
        == "match"
    )
    assert (
        compare_functions(create_program("a", "b"), create_program("b", "a")).outcome == "mismatch"
    )
    assert (
        compare_functions(
            create_program("a", "b"), create_program("b", "a"), unordered=["@.calls.publish"]
        ).outcome
        == "match"
    )


@pytest.mark.parametrize(
    ("ignore", "expected_paths"),
    [
        ("@", ["$.id"]),
        ("$", ["@.calls.publish[0].event.id"]),
        ("id", ["@.calls.publish[0].event.id"]),
        ("@.calls", ["$.id"]),
        ("@..id", ["$.id"]),
        ("..id", None),
    ],
)
def test_patterns_apply_to_results_and_writes(ignore, expected_paths):
    comparison = compare_functions(
        *(lambda n=n: publish("t", {"id": n}) or {"id": n} for n in (1, 2)), ignore=[ignore]
    )
    assert (
        get_paths(comparison) == expected_paths
        if expected_paths
        else comparison.outcome == "ignored"
    )


def test_only_writes_omitted_under_in_shadow_are_ignored():
    def current():
        publish("a"), publish("b")

    assert compare_functions(current, lambda: None).outcome == "mismatch"
    assert (
        compare_functions(current, lambda: publish("b") if in_shadow() else 0).outcome == "ignored"
    )
    assert (
        compare_functions(current, lambda: publish("c") if in_shadow() else 0).outcome == "mismatch"
    )


def test_equal_writes_satisfy_a_gate():
    assert_diff_rate_below([compare_functions(lambda: publish("t"), lambda: publish("t"))], 0)
    with pytest.raises(AssertionError, match="nothing to judge"):
        assert_diff_rate_below(
            [compare_functions(lambda: publish("t"), lambda: None, ignore=["@"])], 0
        )


def test_unmatched_write_has_a_path_even_if_writes_are_ignored():
    comparison = compare_functions(lambda: 1, lambda: charge(5)["reference"], ignore=["@"])
    assert (comparison.outcome, get_paths(comparison)) == ("mismatch", ["@.calls.charge"])
    assert "effects.writes(name=...)" in comparison.reason


def test_replayed_response_adds_its_recorded_duration(monkeypatch):
    read_slowly = effects.reads(
        lambda: monkeypatch.setattr(recorder, "perf_counter", lambda: time.perf_counter() + 100)
    )
    assert compare_functions(lambda: read_slowly(), lambda: read_slowly()).candidate_ms >= 100_000


def test_recheck_repeats_no_write():
    assert (
        compare_functions(lambda: charge(1), lambda: charge(2), recheck=True).outcome == "mismatch"
    )
    assert applied_writes == [1]


def test_nested_flows_both_record(create_flow):
    first, second = create_flow(), create_flow()
    stacked = first.shadow(lambda: charge(1))(second.shadow(lambda: charge(2))(lambda: charge(1)))
    assert stacked() == {"reference": 1}
    assert (first.outcomes, second.outcomes, applied_writes) == (["match"], ["mismatch"], [1])


def test_oversized_recording_does_not_affect_the_call(create_flow):
    flow, rows = create_flow(), effects.reads(lambda: [0] * 600_000)
    assert (
        flow.compare(lambda: len(rows() + rows()), create_failing_function(OSError())) == 1_200_000
    )
    assert flow.line["reason"].startswith("recording: past the limit")


STEPS = {
    "read": lambda n: get_next_number(str(n)),
    "publish": lambda n: publish("t", n),
    "charge": charge,
}
programs = st.lists(st.tuples(st.sampled_from(sorted(STEPS)), st.integers(0, 1)), max_size=4)


@given(programs, st.data())
def test_effects_equal_those_of_current_alone_and_a_match_implies_equal_writes(current, data):
    def run_program(program):
        return sum(bool(STEPS[name](n)) for name, n in program if name != "read" or STEPS[name](n))

    def get_writes(program):
        return [[n for name, n in program if name == target] for target in ("publish", "charge")]

    candidate = data.draw(programs | st.permutations(current))
    applied_writes.clear()
    results = run_program(candidate), applied_writes.clear(), run_program(current)
    expected_writes, flow = applied_writes.copy(), ObservedFlow(100)
    applied_writes.clear()
    flow.compare(lambda: run_program(current), lambda: run_program(candidate))
    is_same = results[0] == results[2] and get_writes(current) == get_writes(candidate)
    assert (flow.outcomes, applied_writes) == (
        ["match" if is_same else "mismatch"],
        expected_writes,
    )


def test_client_argument_is_not_part_of_the_request():
    @effects.reads
    def run_query(connection, query):
        return connection.execute(query).fetchall()

    def create_function(extra_rows):
        return lambda: publish(connection, run_query(connection, "select 1") + extra_rows)

    with closing(sqlite3.connect(":memory:")) as connection:
        assert compare_functions(create_function([]), create_function([])).outcome == "match"
        assert (
            get_paths(compare_functions(create_function([]), create_function([2])))[0]
            == "@.calls.publish[0].event[1]"
        )
