"""The diff rate is accurate, whatever is dropped or ignored."""

import itertools
import json
import logging
import pickle
import random
import time
import uuid
from copy import deepcopy

import pytest
from support import create_failing_function, get_paths, run_cli, run_python

from shadowflow import ShadowFlow
from shadowflow.testing import diff_rate, run_suite

LOAD = """
    import logging, random, sys, threading, time, shadowflow
    logging.basicConfig(filename=sys.argv[1], format="%(message)s")
    shadowflow.configure(**{"cpu_budget": None, **SETTINGS})
    from shadowflow._runtime import admission
    admission.MAX_BURST_SECONDS = 0.001
    flow = shadowflow.ShadowFlow("f", 100, **OPTIONS)
    small, large = [{"n": 1}], [{"n": n, "tags": {n}} for n in range(300)]

    def current(rows):
        return {"count": len(rows), "at": time.perf_counter_ns() if flow_rechecks else 0}

    def candidate(rows):  # wrong for the large calls alone
        time.sleep(0.002)
        return current(rows[:100])

    def call(draw):
        while flow.stats.sampled - flow.stats.dropped < 400:
            flow.compare(current, candidate, large if draw() < 0.1 else small)
            time.sleep(0.0002)

    flow_rechecks = OPTIONS.get("recheck")
    threads = [threading.Thread(target=call, args=[random.Random(n).random]) for n in range(3)]
    [thread.start() for thread in threads], [thread.join() for thread in threads], flow.wait()
"""


@pytest.mark.parametrize(
    ("settings", "options", "reason"),
    [
        ({"cpu_budget": 0.2}, {}, "cpu"),
        ({}, {"max_concurrent": 2}, "capacity"),
        ({"memory": 3000}, {}, "memory"),
        ({}, {"recheck": True}, None),
    ],
)
def test_diff_rate_is_unbiased_by_call_size(tmp_path, settings, options, reason):
    """Admission depends on timing, so the interval is widened from 2 to 4 sigma."""
    source = LOAD.replace("SETTINGS", repr(settings)).replace("OPTIONS", repr(options))
    run_python(source, tmp_path / "app.log")
    [flow] = json.loads(run_cli("report", "--json", tmp_path / "app.log").stdout)["flows"]
    low, high = flow["diff_rate_interval"]
    assert low - (high - low) / 2 <= 0.1 <= high + (high - low) / 2 < 0.25
    assert reason is None or flow["dropped_by_reason"][reason] > 0


def run_cases(current, candidate, cases=(0,), **options):
    return run_suite(ShadowFlow("f", 0, **options), current, candidate, cases)


ticks = itertools.count()


def test_noise_counts_as_agreement_and_a_mismatch_lists_stable_paths():
    comparisons = run_cases(
        lambda n: {"at": next(ticks), "n": n},
        lambda n: {"at": next(ticks), "n": n or -1},
        range(20),
        recheck=True,
        share=[ticks],
    )
    assert (diff_rate(comparisons), get_paths(comparisons[0])) == (0.05, ["$.n"])


def render_page(total=5, tail=""):
    token = random.Random().getrandbits(64)
    return f'<p data-id="{token}">Total: {total}</p><i>{time.time_ns()}</i>{tail}'


@pytest.mark.parametrize(
    ("candidate", "outcome"),
    [
        (render_page, "noise"),
        (lambda: render_page(total=6), "mismatch"),
        (lambda: render_page(tail="<b>"), "mismatch"),
        (lambda: "broken", "mismatch"),
        (lambda: None, "mismatch"),
    ],
)
def test_only_unstable_tokens_of_a_text_are_noise(candidate, outcome):
    assert (
        run_cases(lambda _: render_page(), lambda _: candidate(), recheck=True)[0].outcome
        == outcome
    )


@pytest.mark.parametrize("candidate_result", [{}, {"id": None}])
def test_unstable_field_must_keep_its_presence_and_type(candidate_result):
    [comparison] = run_cases(
        lambda _: {"id": uuid.uuid1()}, lambda _: candidate_result, recheck=True
    )
    assert comparison.outcome == "mismatch"


class ApiError(Exception):
    def __init__(self, status, message="failed", code=None):
        super().__init__(status, message)
        self.message, self.code = message, code


@pytest.mark.parametrize(
    ("other", "expected_paths"),
    [
        (ApiError(404, "worded in another way"), []),
        (ApiError(500), ["$.args[0]"]),
        (ApiError(404, code="gone"), ["$.code"]),
        (KeyError(404), ["$"]),
    ],
)
def test_exceptions_match_by_class_attributes_and_arguments(other, expected_paths):
    [comparison] = run_cases(
        create_failing_function(ApiError(404)), create_failing_function(other), compare_errors=True
    )
    assert (get_paths(comparison), comparison.diverged) == (expected_paths, bool(expected_paths))


def test_used_flow_can_be_pickled_and_copied():
    flow = ShadowFlow("f", 100, ignore=["a"], logger=logging.getLogger("copied"))
    flow.compare(lambda: {"a": 1, "b": 1}, dict)
    assert flow.wait()
    for copy in pickle.loads(pickle.dumps(flow)), deepcopy(flow):
        copy.compare(lambda: {"a": 1}, dict)
        assert copy.wait()
        assert (copy.stats.sampled, copy.stats.ignored) == (1, 1)
