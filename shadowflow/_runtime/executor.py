"""The thread pool, and the private CPython names that it needs."""

import _thread
import concurrent.futures.thread
import contextvars
import sys
import threading
from _queue import Empty, SimpleQueue  # gevent patches `queue`, and workers are real threads
from collections.abc import Callable
from typing import Any

__all__ = ["Empty", "SimpleQueue"]

UNBOUNDED_WORKERS = 2**30  # each flow's semaphore is the bound


def get_unpatched(name: str) -> Any:
    """Return an attribute of `_thread` as it was before gevent's monkey patching."""
    monkey = sys.modules.get("gevent.monkey")
    return monkey.get_original("_thread", name) if monkey else getattr(_thread, name)


def is_uwsgi_master() -> bool:
    """Whether uWSGI may still fork this process, which it does without notifying the interpreter.

    A thread that holds the GIL at that moment hangs the worker. One that waits for a lock crashes
    it, because the interpreter's list of waiters still points into that thread's stack.
    """
    uwsgi: Any = sys.modules.get("uwsgi")
    return hasattr(uwsgi, "worker_id") and not (
        uwsgi.worker_id() or uwsgi.mule_id() or uwsgi.i_am_the_spooler()
    )


def skip_join_at_exit(executor: Any) -> None:
    """An executor's workers are joined at exit even if they are daemons, so a hung one blocks."""
    for thread in list(executor._threads):
        concurrent.futures.thread._threads_queues.pop(thread, None)  # type: ignore[attr-defined]


def clone_executor(executor: Any) -> Any:
    """Return a new executor with the size and the initializer of `executor`."""
    clone: Any = concurrent.futures.thread.ThreadPoolExecutor(executor._max_workers)
    clone._create_worker_context = executor._create_worker_context
    return clone


class WorkerPool:
    """A `ThreadPoolExecutor` that never queues and never delays exit, for the dispatcher only."""

    def __init__(self) -> None:
        self._executor: Any = self._create_executor()
        self._tasks: set[object] = set()

    def _create_executor(self) -> Any:
        return concurrent.futures.thread.ThreadPoolExecutor(UNBOUNDED_WORKERS, "shadowflow")

    def submit(self, task: Callable[[], None]) -> None:
        """Raises RuntimeError if no thread can start. `task` may then still run later."""
        thread_count = len(self._executor._threads)
        self._tasks.add(task)
        try:
            self._executor.submit(self._run_task, task)
            self._start_missing_workers()
        finally:
            if len(self._executor._threads) > thread_count:
                skip_join_at_exit(self._executor)

    def _start_missing_workers(self) -> None:
        """The executor can overcount its idle workers, and queue a task behind a hung one."""
        while len(self._executor._threads) < len(self._tasks):
            self._executor._adjust_thread_count()

    def _run_task(self, task: Callable[[], None]) -> None:
        try:
            task()
        finally:
            self._tasks.discard(task)

    def shut_down(self) -> None:
        """End each worker when it is next idle."""
        self._executor.shutdown(wait=False)


class ThreadBackend:
    """Starts the dispatcher, sends it messages and waits, with the standard library's threads."""

    pool_class = WorkerPool

    def __init__(self) -> None:
        self._messages: SimpleQueue[Any] = SimpleQueue()

    def start_dispatcher(self, target: Callable[[], None]) -> None:
        thread = threading.Thread(target=target, name="shadowflow-dispatcher", daemon=True)
        # A thread may inherit its starter's context, which would keep that request alive.
        contextvars.Context().run(thread.start)

    def send_message(self, message: Any) -> None:
        self._messages.put(message)

    def receive_message(self, timeout: float) -> Any:
        try:
            return self._messages.get(timeout=timeout)
        except Empty:
            return None

    def has_messages(self) -> bool:
        return not self._messages.empty()

    def acquire_lock(self, lock: Any, timeout: float) -> bool:
        return bool(lock.acquire(True, timeout if timeout < threading.TIMEOUT_MAX else -1))
