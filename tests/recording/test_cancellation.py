"""A shadow that passes its deadline is stopped at its next loop iteration."""

import sys
import threading
from contextlib import suppress

import pytest
from support import wait_until

lock = threading.Lock()
resumed = threading.Event()


def spin():
    with lock:
        while True:
            pass


def retry_forever():
    while True:
        with suppress(BaseException):
            spin()


def recurse(depth=200):
    return depth and recurse(depth - 1) + recurse(depth - 1)


def spin_in_thread():
    (thread := threading.Thread(target=spin)).start()
    thread.join()


@pytest.mark.parametrize(
    "candidate",
    [spin, retry_forever, recurse, spin_in_thread, lambda: sum(1 for _ in iter(int, 1))],
)
def test_endless_candidate_releases_its_lock_and_its_slot(create_flow, candidate):
    flow, interval = create_flow(timeout=0.3), sys.getswitchinterval()
    flow.compare(int, candidate)
    wait_until(lambda: flow.stats.timeout + flow.stats.dropped and not flow.stats.running)
    assert not lock.locked()
    assert sys.getswitchinterval() == pytest.approx(interval)


def test_loop_that_starts_after_the_deadline_is_stopped(create_flow):
    flow = create_flow(timeout=0.1)
    resumed.clear()
    flow.compare(int, lambda: resumed.wait(30) and spin())
    assert flow.wait()
    resumed.set()
    wait_until(lambda: not flow.stats.running)
    assert not lock.locked()


def test_live_loop_in_the_same_function_continues(create_flow):
    def count_until(is_done):
        count = 0
        while not is_done():
            count += 1
        return count

    flow = create_flow(timeout=0.2)
    flow.compare(int, lambda: count_until(bool))
    assert count_until(lambda: not flow.stats.running) > 0


def test_thread_that_outlives_its_shadow_is_stopped(create_flow):
    def start_thread():
        threading.Thread(target=spin).start()
        wait_until(lock.locked)

    flow = create_flow()
    flow.compare(lambda: None, start_thread)
    assert flow.wait()
    wait_until(lambda: not lock.locked())
