"""Releases the locks that an interrupted shadow acquired without `with` or `finally`."""

from contextlib import suppress
from typing import Any

from ..._context import ShadowRun
from ..._runtime.priority import get_thread_id


class _HeldLocks(list[tuple[int, Any]]):
    """Each with the id of the thread that acquired it."""


def track_lock(shadow: ShadowRun, lock: Any, method_name: str, *, may_fail: bool) -> None:
    """Called before the method, so an attempt that can fail counts only if the lock is free."""
    held, entry = shadow.get_state(_HeldLocks), (get_thread_id(), lock)
    if method_name == "release":
        if indexes := [index for index, (_, item) in enumerate(held) if item is lock]:
            del held[indexes[-1]]
    elif not may_fail or not getattr(lock, "locked", lambda: True)():
        held.append(entry)


def release_locks(shadow: ShadowRun, *, has_failed: bool) -> None:
    """Call it on each of the shadow's threads, when its function has ended."""
    held = shadow.find_state(_HeldLocks)
    if held and (has_failed or shadow.blocked or shadow.is_cancelled):
        for entry in [entry for entry in reversed(held) if entry[0] == get_thread_id()]:
            held.remove(entry)
            with suppress(RuntimeError, ValueError):  # a library has released it
                entry[1].release()
