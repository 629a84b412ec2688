"""Gives live requests the GIL ahead of a CPU-bound shadow.

A thread waits one switch interval, 5 ms, before it requests the GIL. While a shadow is CPU-bound
the interval is shortened, so a live thread gets the GIL at once. On Linux the shadow's thread gets
5 ms of timer slack, so that it still waits that long before it takes the GIL back.
"""

import ctypes
import math
import re
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from .executor import get_unpatched

if sys.platform == "linux":
    import resource

CPU_BOUND_SECONDS = 0.001  # a shadow that uses less CPU time cannot delay a request for long
POLL_SECONDS = 0.025  # between checks of which shadows are CPU-bound
_SLACK_SECONDS = 0.005
_PR_SET_TIMERSLACK = 29

# PyDLL, because a call that released the GIL would have to wait for it again.
_prctl: Any = ctypes.PyDLL(None).prctl if sys.platform == "linux" else None
get_thread_id, _get_native_id = get_unpatched("get_ident"), get_unpatched("get_native_id")


class _ThreadState(get_unpatched("_local")):  # type: ignore[misc]
    has_slack = False


_thread_state = _ThreadState()


def set_timer_slack(is_enabled: bool) -> bool:
    """Return whether this thread has slack. It persists between jobs, so only a change is set."""
    if _prctl and is_enabled != _thread_state.has_slack:
        nanoseconds = int(_SLACK_SECONDS * 1e9) if is_enabled else 0
        _prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(nanoseconds), 0, 0, 0)
        _thread_state.has_slack = is_enabled
    return is_enabled and bool(_prctl)


def call_without_timer_slack(function: Callable[[], Any]) -> Any:
    """For starting a thread that is not part of the shadow, since it would inherit the slack."""
    had_slack = _thread_state.has_slack
    set_timer_slack(False)
    try:
        return function()
    finally:
        set_timer_slack(had_slack)


class Worker:
    """The CPU clock of the thread that creates it. Other threads may read it."""

    def __init__(self) -> None:
        self.thread_id, self.native_id = get_thread_id(), _get_native_id()
        self.charged_cpu_time = self.polled_cpu_time = time.thread_time()
        self.read_cpu_clock: Callable[[], float] = lambda: -math.inf  # unsupported
        if hasattr(time, "pthread_getcpuclockid"):
            clock_id = time.pthread_getcpuclockid(self.thread_id)
            self.read_cpu_clock = partial(time.clock_gettime, clock_id)


class GilWaitTimer:
    """Estimates how long a worker with timer slack has waited for the GIL."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self._start = self._read_counters()
        self.start_time = self._start[0]

    def _read_counters(self) -> tuple[float, float, float, int]:
        if self.worker.native_id == _get_native_id():
            switches = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
        else:
            status = Path(f"/proc/self/task/{self.worker.native_id}/status").read_text()
            switches = int(re.findall(r"\nvoluntary_ctxt_switches:\s*(\d+)", status)[0])
        return time.monotonic(), self.worker.read_cpu_clock(), time.process_time(), switches

    def get_wait_seconds(self) -> float:
        """It waits only while other threads run, and for at most `_SLACK_SECONDS` at a time."""
        with suppress(OSError, IndexError):  # no /proc
            pairs = zip(self._start, self._read_counters(), strict=True)
            wall, thread_cpu, process_cpu, switches = (end - start for start, end in pairs)
            idle_seconds = min(wall, process_cpu) - thread_cpu
            return max(min(idle_seconds, switches * _SLACK_SECONDS), 0)
        return 0.0


def _get_interval_microseconds() -> int:
    return round(sys.getswitchinterval() * 1e6)


def _set_interval_microseconds(microseconds: int) -> None:
    sys.setswitchinterval((microseconds + 0.1) / 1e6)  # which truncates to microseconds


class SwitchIntervalController:
    """Shortens the switch interval while any job is CPU-bound. Callers hold the lock.

    A signal handler may raise between any two statements, so a value is listed before it is set.
    """

    def __init__(self, lock: Any, running_jobs: dict[Any, Worker]) -> None:
        self._lock, self._running_jobs = lock, running_jobs
        self._intervals: list[int] = []  # the application's, followed by ours
        self.cpu_bound_jobs: set[object] = set()
        self.poll_until = 0.0  # zero while `poll_jobs` is not scheduled

    def set_cpu_bound(self, job: object, is_cpu_bound: bool) -> None:
        (self.cpu_bound_jobs.add if is_cpu_bound else self.cpu_bound_jobs.discard)(job)
        if not self.cpu_bound_jobs:
            return self.restore_interval()
        interval = _get_interval_microseconds()
        intervals = self._intervals = self._intervals or [interval]
        if interval in intervals:  # otherwise the application has changed it since
            # Each waiting thread wakes once per interval, so hundreds of them would fill a core.
            shortened = min(max(20, threading.active_count() ** 2 // 20), intervals[0])
            if shortened not in intervals:
                intervals.append(shortened)
            _set_interval_microseconds(shortened)
        return None

    def restore_interval(self) -> None:
        if _get_interval_microseconds() in self._intervals:
            _set_interval_microseconds(self._intervals[0])
        self._intervals = []

    def poll_jobs(self, now: float) -> float:
        """A timer. A job that waits for the GIL uses a little CPU time, so it stays CPU-bound."""
        with self._lock:
            for job, worker in list(self._running_jobs.items()):
                if (cpu_time := worker.read_cpu_clock()) > -math.inf:
                    threshold = 0 if job in self.cpu_bound_jobs else CPU_BOUND_SECONDS
                    self.set_cpu_bound(job, cpu_time - worker.polled_cpu_time > threshold)
                    worker.polled_cpu_time = cpu_time
            if self._running_jobs or now < self.poll_until:
                return now + POLL_SECONDS
            self.poll_until = 0.0
            self.cpu_bound_jobs.clear()  # a signal may have interrupted the release of one
            self.restore_interval()
            return math.inf
