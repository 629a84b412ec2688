"""Keeps logging from overlapping a fork or exit.

A thread that is logging holds locks. A fork at that moment deadlocks the child's logging, and
exit makes the interpreter abort when it flushes stderr.
"""

import time

from .executor import get_unpatched

_TIMEOUT_SECONDS = 0.5  # a logger may be blocked permanently


class LogBarrier:
    """Any number of threads may be in its `with` block. `close` waits for them to leave."""

    def __init__(self) -> None:
        self._lock = get_unpatched("RLock")()
        self._acquired: list[bool] = []  # for each `close`, whether it got the lock
        self._writers: list[None] = []  # a list, because `pop` is atomic
        self.stream_lock = get_unpatched("RLock")()

    def __enter__(self) -> None:
        with self._lock:
            self._writers.append(None)

    def __exit__(self, *_: object) -> None:
        self._writers.pop()

    def close(self) -> None:
        self._acquired.append(self._lock.acquire(timeout=_TIMEOUT_SECONDS))
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while self._writers and time.monotonic() < deadline:
            time.sleep(0.001)

    def reopen(self) -> None:
        if self._acquired and self._acquired.pop():
            self._lock.release()
