"""Imports, finalizers and debuggers, which serve the process even on a shadow's thread."""

import sys
import time
from collections.abc import Container, Iterator
from functools import partial
from importlib import _bootstrap
from operator import methodcaller
from types import FrameType
from typing import Any

from .executor import get_unpatched

FORK_TIMEOUT_SECONDS = 5.0  # how long a fork waits for a shadow's import

_module_locks: dict[str, Any] = vars(_bootstrap)["_module_locks"]  # one per import in progress


class _CollectionState(get_unpatched("_local")):  # type: ignore[misc]
    """Whether the garbage collector is running on this thread. It reads `start`, then `stop`.

    No Python code runs, because a signal handler's exception in a gc callback would be lost.
    """

    is_running = False
    start = property(methodcaller("__setattr__", "is_running", True))
    stop = property(methodcaller("__setattr__", "is_running", False))


_collection = _CollectionState()
on_garbage_collection = partial(getattr, _collection)


def iterate_function_frames() -> Iterator[FrameType]:
    """Yield this thread's frames, from the caller's down to the sampled function's."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not str(frame.f_globals.get("__name__")).startswith("shadowflow._experiment."):
        yield frame
        frame = frame.f_back


def is_import_or_finalizer() -> bool:
    """Whether this is an import that the sampled function started, or a finalizer."""
    return _collection.is_running or (
        bool(_module_locks)
        and any(frame.f_code.co_name == "_find_and_load" for frame in iterate_function_frames())
    )


def is_debugger() -> bool:
    """Whether a debugger has stopped the sampled function, and is using its thread."""
    return bool(sys.gettrace() or sys.monitoring.get_tool(sys.monitoring.DEBUGGER_ID)) and any(
        str(frame.f_globals.get("__name__")).startswith(("bdb", "_pydevd", "pydevd"))
        for frame in iterate_function_frames()
    )


def _find_imports(thread_ids: Container[int]) -> list[str]:
    locks = _module_locks.copy()
    return [name for name, lock in locks.items() if getattr(lock(), "owner", None) in thread_ids]


def wait_for_imports(thread_ids: Container[int]) -> None:
    """Before a fork: the child would inherit a partial module, and its lock held permanently."""
    deadline = time.monotonic() + FORK_TIMEOUT_SECONDS
    while _find_imports(thread_ids) and time.monotonic() < deadline:
        time.sleep(0.002)


def discard_imports(thread_ids: Container[int]) -> None:
    """In the child of a fork that timed out waiting: let it import those modules again."""
    for name in _find_imports(thread_ids):
        _module_locks.pop(name, None)
        sys.modules.pop(name, None)
