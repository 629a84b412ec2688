"""Under gevent the dispatcher is a greenlet, and shadows run on real threads.

In a greenlet, a CPU-bound shadow would block every request until it returned.
"""

from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any

import gevent
import gevent.event
import gevent.threadpool

from .executor import UNBOUNDED_WORKERS, ThreadBackend, WorkerPool


class GeventPool(WorkerPool):
    def _create_executor(self) -> Any:
        return gevent.threadpool.ThreadPoolExecutor(UNBOUNDED_WORKERS)

    def _start_missing_workers(self) -> None:
        """gevent's pool counts its idle workers correctly."""

    def shut_down(self) -> None:
        gevent.spawn(self._shut_down_when_idle)

    def _shut_down_when_idle(self) -> None:
        pool = self._executor._threadpool
        while self._tasks:
            pool.size = min(pool.size, len(self._tasks))
            gevent.sleep(1, ref=False)
        self._executor.shutdown(wait=False)


class GeventBackend(ThreadBackend):
    pool_class = GeventPool

    def __init__(self) -> None:
        self._queue: deque[Any] = deque()
        self._has_arrived = gevent.event.Event()
        self._loop = gevent.get_hub().loop
        # Workers send messages too, and only an async watcher may be used from another thread.
        self._watcher = self._loop.async_(ref=False)
        self._watcher.start(self._has_arrived.set)

    def start_dispatcher(self, target: Callable[[], None]) -> None:
        self._loop.run_callback_threadsafe(gevent.spawn, target)

    def send_message(self, message: Any) -> None:
        self._queue.append(message)
        self._watcher.send()

    def receive_message(self, timeout: float) -> Any:
        self._has_arrived.clear()
        if not self._queue:
            self._has_arrived.wait(timeout)
        return self._queue.popleft() if self._queue else None

    def has_messages(self) -> bool:
        return bool(self._queue)

    def acquire_lock(self, lock: Any, timeout: float) -> bool:
        deadline = monotonic() + timeout
        while not lock.acquire(blocking=False):
            if monotonic() >= deadline:
                return False
            gevent.sleep(0.002)
        return True
