"""Whatever fails, the caller gets its result, no permit leaks, and the counts add up."""

import gc
import threading
import time
import weakref
from contextlib import suppress

import pytest
from support import create_failing_function, run_python, wait_until

import shadowflow
from shadowflow._runtime import scheduler
from shadowflow._runtime.executor import WorkerPool


def create_logger(emit):
    return type("Logger", (), dict.fromkeys(("debug", "info", "warning", "error"), emit))()


@pytest.mark.parametrize("error", [OSError(), SystemExit(), KeyboardInterrupt()])
def test_failing_logger_or_hook_is_contained(create_flow, error):
    comparisons = []
    flow = create_flow(
        logger=create_logger(create_failing_function(error)),
        hooks=[create_failing_function(error), comparisons.append],
        max_concurrent=1,
    )
    for _ in range(3):
        assert flow.compare(lambda: 1, lambda: 1) == 1
        assert flow.wait(60)
    assert flow.stats == shadowflow.Stats(sampled=3, match=3)
    assert len(comparisons) == 3


def test_failing_hook_is_logged(create_flow):
    flow = create_flow(hooks=[create_failing_function(KeyError("secret"))])
    flow.compare(int, int)
    assert [line["error_type"] for line in flow.get_events("hook_failed")] == ["KeyError"]


@pytest.mark.parametrize("blocked", ["logger", "hooks"])
def test_blocked_logger_or_hook_delays_no_start_or_deadline(create_flow, blocked):
    is_blocked, started = threading.Event(), threading.Event()

    def block(*_, **__):
        is_blocked.set()
        flow.hang()

    flow = create_flow(
        **{blocked: create_logger(block) if blocked == "logger" else [block]}, timeout=0.2
    )
    flow.compare(int, int)
    assert is_blocked.wait(60)
    for _ in range(3):
        flow.compare(int, lambda: started.set() or flow.hang())
    assert started.wait(60)
    wait_until(lambda: flow.stats.timeout >= 3)
    assert flow.wait(0) is False


def test_job_queued_to_an_idle_worker_has_a_deadline(create_flow, monkeypatch):
    monkeypatch.setattr(scheduler, "WORKER_IDLE_SECONDS", 10)
    flow = create_flow(timeout=0.5)
    flow.compare(int, int)
    after_last_check = time.monotonic() + 0.6
    wait_until(lambda: flow._get_scheduler()._idle_workers and time.monotonic() > after_last_check)
    flow.compare(int, flow.hang)
    assert not flow._get_scheduler()._idle_workers
    assert flow.outcomes[1] == "timeout"


def test_jobs_never_queue_while_workers_start_and_stop(create_flow, monkeypatch):
    monkeypatch.setattr(scheduler, "WORKER_IDLE_SECONDS", 0.0002)
    flow = create_flow(share=[threading.Barrier])
    for size in [1, 4, 2, 6] * 100:
        barrier = threading.Barrier(size)
        for _ in range(size):
            flow.compare(lambda: True, lambda shared=barrier: shared.wait(30) >= 0)
        assert flow.wait(60)
    assert flow.stats == shadowflow.Stats(sampled=1300, match=1300)


def test_idle_worker_retains_no_call(create_flow, monkeypatch):
    def candidate():
        return 0

    monkeypatch.setattr(scheduler, "WORKER_IDLE_SECONDS", 60)
    flow, reference = create_flow(), weakref.ref(candidate)
    flow.compare(int, candidate)
    del candidate
    assert wait_until(lambda: flow._get_scheduler()._idle_workers and reference() is None)


def test_pool_starts_a_worker_when_idle_workers_are_overcounted():
    pool, hung, ran = WorkerPool(), threading.Event(), threading.Event()
    pool.submit(lambda: hung.wait(60))
    pool._executor._idle_semaphore.release(3)
    pool.submit(ran.set)
    assert ran.wait(30)
    hung.set()
    pool.shut_down()


@pytest.mark.parametrize("thread_name", ["shadowflow-dispatcher", "shadowflow_"])
def test_thread_start_failure_drops_the_call(thread_name):
    run_python(
        """
        import sys, threading, shadowflow
        start, ran = threading.Thread.start, []

        def fail_to_start(thread):
            if thread.name.startswith(sys.argv[1]):
                raise RuntimeError("can't start new thread")
            start(thread)

        threading.Thread.start = fail_to_start
        flow = shadowflow.ShadowFlow("f", 100, max_concurrent=2, share=[ran])
        for n in range(200):
            assert flow.compare(abs, ran.append, n) == n
        assert flow.wait()
        assert flow.stats == shadowflow.Stats(sampled=200, dropped=200), flow.stats
        threading.Thread.start = start
        both = threading.Barrier(2)
        for _ in range(2):
            flow.compare(lambda: True, lambda: both.wait(30) >= 0)
        assert flow.wait() and flow.stats.match == 2 and not ran
        """,
        thread_name,
    )


def test_job_left_queued_by_a_failed_submit_never_runs():
    run_python("""
        import threading, shadowflow
        ran = []
        flow = shadowflow.ShadowFlow("f", 100, share=[ran])
        busy, free = threading.Event(), threading.Event()
        flow.compare(lambda: True, lambda: busy.set() or free.wait())
        busy.wait()
        [worker] = [item for item in threading.enumerate() if item.name.startswith("shadowflow_")]

        def fail_to_start(thread):
            raise RuntimeError("can't start new thread")

        threading.Thread.start = fail_to_start
        flow.compare(abs, ran.append, 1)
        while not flow.stats.dropped:
            flow.wait(0.01)
        free.set()
        worker.join()
        assert flow.stats == shadowflow.Stats(sampled=2, match=1, dropped=1) and not ran
    """)


@pytest.mark.parametrize("error", ["TimeoutError", "KeyboardInterrupt", "SystemExit"])
def test_signal_exception_reaches_the_application_and_leaks_nothing(error):
    run_python(f"""
        import logging, random, signal, threading, shadowflow
        shadowflow.configure(cpu_budget=None)
        flow = shadowflow.ShadowFlow("f", 100, max_concurrent=8, logger=logging.Logger("off", 99))
        flow.compare(int, int)
        raised = caught = 0

        def handler(*_):
            global raised
            raised += 1
            raise {error}

        signal.signal(signal.SIGALRM, handler)
        delays = random.Random(1)

        def call_until_interrupted(n):
            signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-6, 6e-5))
            while raised == caught:
                assert flow.compare(list, list, [n, {{n}}]) == [n, {{n}}]

        for n in range(3000):
            try:
                call_until_interrupted(n)
            except {error}:
                caught += 1
            assert raised == caught
            flow.wait()
        stats = flow.stats
        assert stats.running == 0 and stats.sampled == stats.match + stats.dropped, stats
        barrier = threading.Barrier(8)
        for _ in range(8):
            flow.compare(lambda: True, lambda: barrier.wait(30) >= 0)
        assert flow.wait() and flow.stats.match == stats.match + 8
    """)


def test_call_from_a_nearly_full_stack(create_flow):
    flow, results = create_flow(), []

    def recurse():
        with suppress(RecursionError):
            recurse()
        with suppress(RecursionError):  # `compare` itself needs three frames
            results.append(flow.compare(len, len, [[[{"a": {1}}]]]))

    gc.disable()  # a collection on the last frames has no stack space for any callback or finalizer
    try:
        recurse()
    finally:
        gc.enable()
    assert set(results) == {1}
    assert flow.wait(60)
    assert (flow.stats.running, flow.stats.mismatch, flow.stats.error) == (0, 0, 0)


def test_locked_semaphore_is_replaced(create_flow, monkeypatch):
    def raise_interrupt(semaphore, blocking):
        monkeypatch.undo()
        semaphore._cond.acquire()
        raise KeyboardInterrupt

    flow = create_flow(max_concurrent=1)
    monkeypatch.setattr(threading.BoundedSemaphore, "acquire", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        flow.compare(int, int)
    flow.compare(int, int)
    assert (flow.outcomes, flow.drops) == (["match"], {"internal": 1})


BUDGETED = """
    import threading, time, shadowflow
    from decimal import Decimal
    shadowflow.configure(cpu_budget=0.001)
    flow = shadowflow.ShadowFlow("f", 100, timeout=None)
    spent, stop = threading.Event(), threading.Event()

    def spin():
        end = time.thread_time() + 0.7
        while time.thread_time() < end:
            pass
        spent.set()
"""


@pytest.mark.skipif(not hasattr(time, "pthread_getcpuclockid"), reason="no per-thread clocks")
def test_running_shadow_is_charged_before_it_ends():
    process = run_python(
        BUDGETED
        + """
    flow.compare(int, lambda: spin() or stop.wait())
    spent.wait()
    flow.compare(int, int)
    assert (flow.stats.running, flow.stats.dropped) == (1, 1)
    stop.set()
    """
    )
    assert '"reason": "cpu"' in process.stderr


def test_snapshot_time_is_charged_and_waiting_is_not():
    run_python(
        BUDGETED
        + """
    for _ in range(20):
        flow.compare(lambda: True, stop.wait)
    assert flow.stats.running == 20
    stop.set()
    shadowflow.register_type(Decimal, lambda _: spin())
    flow.compare(Decimal, int)
    flow.compare(int, int)
    assert flow.stats.dropped == 1
    """
    )
