"""Propagates the `ExecutionContext` to the threads, tasks and greenlets that a function starts."""

import dis
import functools
import queue
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context
from time import monotonic, sleep
from types import FrameType
from typing import Any

from .._context import (
    ExecutionContext,
    Mode,
    get_context,
    suppress_instrumentation,
    use_context,
)
from .._runtime.executor import clone_executor, skip_join_at_exit
from .._runtime.imports import is_debugger, is_import_or_finalizer
from .._runtime.priority import call_without_timer_slack
from .guards.initialization import find_initializer, joins_threads
from .guards.locks import release_locks
from .guards.monitor import monitor
from .guards.output import add_log_record
from .guards.ownership import release_resources
from .guards.patched_calls import check_resource
from .interceptor import THREAD_GRACE_SECONDS, Interceptor
from .patching import Hook, Patch, intercept
from .recorder import Recorder
from .replayer import Replayer
from .thread_paths import create_child_context, create_detached_context

_WRAPPER_MODULES = (
    "shadowflow.",
    "threading",
    "gevent.",
    "sentry_sdk.integrations.",
    "ddtrace.contrib.",
)
_LIVE_CONTEXT = ExecutionContext()


class _ShadowExecutors(dict[Any, Any]):
    """A shadow's clone of each executor, so that it occupies no worker of the live one."""


def _iterate_callers() -> Iterator[FrameType]:
    """Yield the frames of this thread's stack, except ours and other wrappers'."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if not str(frame.f_globals.get("__name__")).startswith(_WRAPPER_MODULES):
            yield frame
        frame = frame.f_back


def _is_library_worker(thread: threading.Thread, function: object) -> bool:
    """Such a thread serves the whole process, even though this call starts it."""
    frame = next(_iterate_callers(), None)
    if frame is None or not thread.daemon or "-packages" not in frame.f_code.co_filename:
        return False
    module_name = str(getattr(getattr(function, "func", function), "__module__", ""))
    return str(frame.f_globals.get("__name__")).partition(".")[0] != module_name.partition(".")[0]


def _init_thread(_: Replayer, init: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """It would inherit `daemon` from the shadow's worker, and be taken for a library's worker."""
    init(*args, **{**kwargs, "daemon": bool(kwargs.get("daemon"))})


def _is_service(thread: Any) -> bool:
    """Whether a shadow starts `thread` during lazy initialization, which live code will skip.

    A memoized function may also start a thread for one task. It then joins it, or the thread has no
    loop and the function has parameters.
    """
    shadow = get_context().shadow
    if not (shadow and (initializer := find_initializer(shadow))) or joins_threads(initializer):
        return False
    target = thread.run if type(thread).run is not threading.Thread.run else thread._target
    code = getattr(getattr(target, "func", target), "__code__", None)
    has_loop = code and any(item.opname == "JUMP_BACKWARD" for item in dis.get_instructions(code))
    has_parameters = initializer.co_argcount > ("." in initializer.co_qualname)
    return bool(has_loop or (thread.daemon and not has_parameters))


@contextmanager
def _run_as_child(context: ExecutionContext) -> Iterator[None]:
    if context.shadow:
        monitor.enter_thread(context, context.shadow)
    try:
        with use_context(context):
            yield
    finally:
        if context.shadow:
            release_locks(context.shadow, has_failed=sys.exception() is not None)
        monitor.exit_thread(context)


def _start_thread(interceptor: Interceptor, start: Callable[..., Any], thread: Any) -> Any:
    is_live = get_context().mode is Mode.PASSTHROUGH or is_import_or_finalizer() or is_debugger()
    if not is_live and (is_live := _is_service(thread)):
        release_resources()  # or an item on the new thread's queue would be really processed
    if is_live or _is_library_worker(thread, interceptor.function):
        with use_context(_LIVE_CONTEXT):
            return call_without_timer_slack(lambda: start(thread))
    run, context = thread.run, create_child_context(interceptor.get_active_interceptors())

    def run_in_context() -> None:
        try:
            with _run_as_child(context):
                run()
        except BaseException as error:
            if not context.shadow:
                raise
            add_log_record(context.shadow, "".join(traceback.format_exception(error)))
        finally:
            interceptor.threads.discard(thread)

    thread.run = run_in_context
    if interceptor.is_replaying and not thread.daemon:
        thread.daemon = True
    interceptor.threads.add(thread)
    with use_context(_LIVE_CONTEXT):
        return start(thread)


def _submit_task(
    interceptor: Interceptor, submit: Any, executor: Any, task: Any, /, *args: Any, **kwargs: Any
) -> Any:
    context = create_child_context(interceptor.get_active_interceptors())

    def run_in_context(*args: Any, **kwargs: Any) -> Any:
        with _run_as_child(context):
            return task(*args, **kwargs)

    if interceptor.is_replaying:
        clones = interceptor.get_state(_ShadowExecutors)
        clone = clones.get(executor) or clones.setdefault(executor, clone_executor(executor))
        with use_context(create_detached_context(interceptor)):
            future = submit(clone, run_in_context, *args, **kwargs)
        skip_join_at_exit(clone)
        return future
    with suppress_instrumentation():
        future = submit(executor, run_in_context, *args, **kwargs)
    interceptor.threads.add(future)
    future.add_done_callback(interceptor.threads.discard)
    return future


def _shut_down_clone(
    replayer: Replayer, shutdown: Any, executor: Any, *args: Any, **kwargs: Any
) -> Any:
    clone = replayer.get_state(_ShadowExecutors).pop(executor, None)
    return clone and shutdown(clone, *args, **kwargs)


def _wait_for_item(interceptor: Interceptor, get: Callable[[], Any]) -> Any:
    """A function's worker may wait for items forever, and is not running while it does."""
    thread, context = threading.current_thread(), get_context()
    if thread not in interceptor.threads:
        return get()
    interceptor.threads.discard(thread)
    is_monitored = monitor.exit_thread(context)
    try:
        return get()
    finally:
        interceptor.threads.add(thread)
        if is_monitored and context.shadow:
            monitor.enter_thread(context, context.shadow)


# These two spell out their parameters, since `intercept` would double the cost of a live queue.


def _wrap_queue_get(get: Any) -> Any:
    @functools.wraps(get)
    def get_item(source: Any, block: bool = True, timeout: float | None = None) -> Any:
        if (interceptor := get_context().interceptor) is None:
            return get(source, block, timeout)
        check_resource(interceptor, source)
        return _wait_for_item(interceptor, functools.partial(get, source, block, timeout))

    return get_item


def _wrap_queue_put(put: Any) -> Any:
    @functools.wraps(put)
    def put_item(target: Any, item: Any, block: bool = True, timeout: float | None = None) -> Any:
        if (interceptor := get_context().interceptor) is not None:
            check_resource(interceptor, target)
        return put(target, item, block, timeout)

    return put_item


def _on_greenlet_spawn(greenlet: Any) -> None:
    interceptor = get_context().interceptor
    if interceptor is not None and get_context().mode is not Mode.PASSTHROUGH:
        greenlet.gr_context = Context()
        greenlet.gr_context.run(
            use_context, create_child_context(interceptor.get_active_interceptors())
        )


def wait_for_threads(interceptor: Recorder | Replayer) -> None:
    """In the shadow: let the threads that a function left running finish their writes."""
    clones = interceptor.get_state(_ShadowExecutors)
    with suppress_instrumentation():
        while clones:  # a task that submits another gets a new clone
            clones.popitem()[1].shutdown(wait=False)
    deadline = monotonic() + THREAD_GRACE_SECONDS
    while interceptor.threads and monotonic() < deadline:
        sleep(0.001)
    if interceptor.threads and (shadow := get_context().shadow) and interceptor.is_replaying:
        monitor.cancel_shadow(shadow)


PATCHES: list[Patch | Hook] = [
    intercept("threading:Thread", "__init__", replay=_init_thread),
    intercept("threading:Thread", "start", _start_thread),
    intercept("concurrent.futures.thread:ThreadPoolExecutor", "submit", _submit_task),
    intercept("concurrent.futures.thread:ThreadPoolExecutor", "shutdown", replay=_shut_down_clone),
    Hook(
        "gevent:Greenlet",
        lambda cls: cls.add_spawn_callback(_on_greenlet_spawn),
        lambda cls: cls.remove_spawn_callback(_on_greenlet_spawn),
    ),
]
if queue.Queue.__module__ == "queue":  # gevent's replacement is a C class, which cannot be patched
    PATCHES += (
        Patch("queue:Queue", "get", _wrap_queue_get),
        Patch("queue:Queue", "put", _wrap_queue_put),
    )
