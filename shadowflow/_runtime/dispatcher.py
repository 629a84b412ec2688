"""One daemon thread per process, which submits tasks to the pool and runs the timers.

The caller only queues a message: `submit` takes locks that a signal could leave held, and workers
started from the caller's thread would not be daemons.
"""

import math
import os
import random
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from time import monotonic, thread_time
from typing import Any

from .._errors import raise_if_interrupt
from .admission import ResourceBudget
from .barrier import LogBarrier
from .executor import ThreadBackend, WorkerPool, get_unpatched, is_uwsgi_master
from .priority import SwitchIntervalController, Worker
lazy from .gevent_backend import GeventBackend

IDLE_SECONDS = 3.0  # without a message, after which the threads end

type Timer = Callable[[float], float]
"""Takes the monotonic time, and returns when to call it again: `math.inf` for never."""


class Dispatcher:
    """Holds all of the state that a fork or gevent's patching invalidates."""

    def __init__(self) -> None:
        self._pid, self._get_ident = os.getpid(), threading.get_ident
        monkey = sys.modules.get("gevent.monkey")
        is_gevent = monkey and monkey.is_module_patched("threading")
        self.backend = GeventBackend() if is_gevent else ThreadBackend()
        self.lock = get_unpatched("RLock")()  # reentrant, for signal handlers and finalizers
        self.running_jobs: dict[Any, Worker] = {}
        self.budget = ResourceBudget(self.running_jobs)
        self.priority = SwitchIntervalController(self.lock, self.running_jobs)
        self.log_barrier = LogBarrier()
        self.random = random.Random().random
        self.schedulers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.connections: Counter[Hashable] = Counter()  # that shadows hold, by database
        self.exit_start_time: float | None = None
        self._thread_token: object = None  # identifies the thread that should be dispatching
        self._pool: WorkerPool | None = None
        self._timers: dict[Timer, float] = {}
        self._next_timer_time = 0.0

    def is_current(self) -> bool:
        # By pid, because uWSGI forks without running Python's fork hooks.
        return self._pid == os.getpid() and self._get_ident is threading.get_ident

    def release_lock(self) -> None:
        """A signal handler can raise between `with lock` and its body, which leaves it held."""
        while self.lock._is_owned():
            self.lock.release()

    def post(self, function: Callable[..., None], *args: Any) -> bool:
        """Call `function` on the dispatcher's thread. False if that thread cannot start."""
        with self.lock:
            if self._thread_token is None:
                if is_uwsgi_master():
                    return False
                try:
                    self._thread_token = token = object()
                    self.backend.start_dispatcher(partial(self._run_thread, token))
                except BaseException as error:
                    self._thread_token = None
                    raise_if_interrupt(error)
                    return False
            self.backend.send_message(partial(function, *args))
            return True

    def _run_thread(self, token: object) -> None:
        try:
            self._dispatch_messages(token)
        finally:
            with self.lock:
                if self._thread_token is token:  # it failed, so the next message starts another
                    self._thread_token = None

    def _dispatch_messages(self, token: object) -> None:
        message_time = monotonic()
        self._next_timer_time = message_time + 1
        while self._thread_token is token:
            message = self.backend.receive_message(max(self._next_timer_time - monotonic(), 0))
            # The wait is not charged: under gevent, live requests run on this thread meanwhile.
            now, cpu_time = monotonic(), thread_time()
            if message is not None:
                message_time = now
                message()
                del message
            if now >= self._next_timer_time:
                times = {
                    timer: timer(now) if due <= now else due for timer, due in self._timers.items()
                }
                self._timers = {timer: due for timer, due in times.items() if due < math.inf}
                self._next_timer_time = min([now + 1, *times.values()])
                if now - message_time > IDLE_SECONDS and self.exit_start_time is None:
                    self._shut_down_pool()
                    with self.lock:
                        if not (self._timers or self.backend.has_messages()):
                            self._thread_token = None
            self.budget.charge_cpu(thread_time() - cpu_time)

    # The remaining methods run only on the dispatcher's thread.

    def schedule_timer(self, timer: Timer, due_time: float) -> None:
        """Call `timer` no later than `due_time`."""
        self._timers[timer] = min(due_time, self._timers.get(timer, math.inf))
        self._next_timer_time = min(self._next_timer_time, due_time)

    def submit_task(self, task: Callable[[], None]) -> bool:
        try:
            self._pool = self._pool or self.backend.pool_class()
            self._pool.submit(task)
        except Exception:
            self._shut_down_pool()  # so that the task left in its queue can be collected
            return False
        return True

    def submit_logging_task(self, task: Callable[[], None]) -> None:
        """Run `task` on a worker, so that a slow logger delays no timer, or else run it here."""
        unclaimed = [task]

        def run_once() -> None:
            with suppress(BaseException):
                unclaimed.pop()()

        if not self.submit_task(run_once):
            run_once()

    def _shut_down_pool(self) -> None:
        if self._pool:
            self._pool.shut_down()
            self._pool = None
