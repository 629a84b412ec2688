"""The process's dispatcher, and its handling of fork and exit."""

import atexit
import os
import threading
from time import monotonic

from .._context import get_context, running_shadows
from .._settings import settings
from .dispatcher import Dispatcher
from .imports import discard_imports, wait_for_imports
from .priority import get_thread_id

EXIT_GRACE_SECONDS = 0.25  # for writing the last log line

_dispatchers: dict[tuple[int, object], Dispatcher] = {}
_exit_start_times: dict[int, float] = {}  # by pid


def _find_dispatcher() -> Dispatcher | None:
    return _dispatchers.get((os.getpid(), threading.get_ident))  # which gevent may replace


def get_dispatcher() -> Dispatcher:
    if (dispatcher := _dispatchers.get(key := (os.getpid(), threading.get_ident))) is None:
        dispatcher = _dispatchers.setdefault(key, Dispatcher())
        dispatcher.exit_start_time = _exit_start_times.get(key[0])
    return dispatcher


def _begin_exit() -> None:
    start_time = _exit_start_times.setdefault(os.getpid(), monotonic())
    if dispatcher := _find_dispatcher():
        with dispatcher.lock:
            dispatcher.exit_start_time = start_time
            schedulers = list(dispatcher.schedulers)
        for scheduler in schedulers:
            scheduler.wait(start_time + settings.exit_drain)


def _finish_exit() -> None:
    if dispatcher := _find_dispatcher():
        deadline = monotonic() + EXIT_GRACE_SECONDS
        with dispatcher.lock:
            schedulers = list(dispatcher.schedulers)
        for scheduler in schedulers:
            scheduler.abandon_jobs()
            scheduler.wait(deadline)
        dispatcher.log_barrier.close()


def drain_shadows() -> None:
    """Run the exit hooks, in a process that is about to call `os._exit`."""
    _begin_exit()
    _finish_exit()


def _get_worker_ids(dispatcher: Dispatcher) -> set[int]:
    workers = dispatcher.running_jobs.copy().values()
    return {worker.thread_id for worker in workers} - {get_thread_id()}


def _prepare_fork() -> None:
    if dispatcher := _find_dispatcher():
        wait_for_imports(_get_worker_ids(dispatcher))
        dispatcher.log_barrier.close()


def _resume_parent() -> None:
    if dispatcher := _find_dispatcher():
        dispatcher.log_barrier.reopen()


def _reset_child() -> None:
    running_shadows.intersection_update([get_context().shadow])
    while _dispatchers:
        _, dispatcher = _dispatchers.popitem()
        dispatcher.priority.restore_interval()
        discard_imports(_get_worker_ids(dispatcher))


def register_process_hooks() -> None:
    try:
        # It runs while the executor still accepts tasks, which is before any `atexit` hook.
        threading._register_atexit(_begin_exit)  # type: ignore[attr-defined]
    except RuntimeError:  # the package was imported by an exit hook
        _begin_exit()
    atexit.register(_finish_exit)  # last in, first out, so after the application's `flow.wait`
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=_prepare_fork, after_in_parent=_resume_parent, after_in_child=_reset_child
        )
