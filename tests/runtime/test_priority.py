"""Live requests get the GIL first, and a shadow is not penalized for waiting."""

import json
import sys
import threading
import time
from pathlib import Path

import pytest
from support import run_python, wait_until

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has timer slack")


@pytest.fixture(autouse=True)
def _set_switch_interval():
    original = sys.getswitchinterval()
    wait_until(lambda: sys.getswitchinterval() > 0.001)
    sys.setswitchinterval(0.004)
    yield
    sys.setswitchinterval(max(original, 0.005))


def spin_until(event):
    while not event.is_set():
        pass
    return 0


@linux_only
def test_switch_interval_is_short_only_while_a_shadow_is_cpu_bound(create_flow):
    flow, (first, second, third) = create_flow(), (threading.Event() for _ in range(3))
    flow.compare(int, lambda: spin_until(first) or (second.wait() and spin_until(third)))
    for event, is_short in (first, True), (second, False), (third, True):
        wait_until(lambda is_short=is_short: (sys.getswitchinterval() < 0.004) == is_short)
        event.set()
    assert flow.outcomes == ["match"]
    wait_until(lambda: sys.getswitchinterval() == pytest.approx(0.004))


def test_application_switch_interval_is_preserved(create_flow):
    sys.setswitchinterval(5e-6)
    flow = create_flow()
    flow.compare(sys.getswitchinterval, sys.getswitchinterval)
    assert flow.outcomes == ["match"]
    sys.setswitchinterval(0.004)
    flow, finished = create_flow(), threading.Event()
    flow.compare(int, lambda: spin_until(finished))
    wait_until(lambda: sys.getswitchinterval() < 0.004)
    sys.setswitchinterval(0.002)
    finished.set()
    assert flow.outcomes == ["match"]
    wait_until(lambda: not flow._get_scheduler().dispatcher.running_jobs)
    assert sys.getswitchinterval() == pytest.approx(0.002)


@linux_only
def test_only_the_shadow_thread_has_timer_slack(create_flow):
    def get_timer_slack():
        return int(Path(f"/proc/{threading.get_native_id()}/timerslack_ns").read_text())

    flow, original = create_flow(), get_timer_slack()
    flow.compare(lambda: 5_000_000, get_timer_slack)
    assert (flow.outcomes, get_timer_slack()) == (["match"], original)


@linux_only
def test_forked_child_gets_the_application_switch_interval():
    run_python("""
        import os, sys, threading, shadowflow
        flow, started = shadowflow.ShadowFlow("f", 100), threading.Event()
        shadowflow.configure(exit_drain=0)
        flow.compare(int, lambda: started.set() or any(False for _ in iter(int, 1)))
        started.wait()
        if not os.fork():
            os._exit(round(sys.getswitchinterval(), 6) != 0.005)
        assert os.wait()[1] == 0
    """)


@linux_only
def test_starved_shadow_is_dropped_and_hung_shadow_times_out(create_flow):
    starved, hung = create_flow(timeout=1), create_flow(timeout=1)
    hung.compare(int, hung.hang)
    wait_until(lambda: hung.lines)  # its start is logged once it has hung for a while
    starved.compare(int, lambda: spin_until(starved.release))
    while not (
        starved.stats.dropped + starved.stats.timeout and hung.stats.dropped + hung.stats.timeout
    ):
        sum(range(10_000))
    assert (starved.drops, starved.outcomes, hung.outcomes) == ({"starved": 1}, [], ["timeout"])


@linux_only
def test_candidate_duration_excludes_gil_waits(create_flow):
    def candidate():
        start_time, end_time = time.perf_counter(), time.thread_time() + 0.01
        while time.thread_time() < end_time:
            pass
        raise TimeoutError(time.perf_counter() - start_time)

    flow = create_flow(
        timeout=None, encryption=type("Plain", (), {"encrypt": lambda _, text: text})()
    )
    flow.compare(int, candidate)
    while not flow.stats.error:
        sum(range(10_000))
    wall = float(json.loads(flow.line["encrypted_values"])["error"]["message"])
    assert flow.line["candidate_ms"] < wall * 1000
