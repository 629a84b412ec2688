"""Limits on the size of a copy, and on the CPU time that a copy or a snapshot costs the caller."""

from collections.abc import Iterable
from time import thread_time
from typing import Any

from ..._context import CONTEXT_VARIABLE, get_context, use_state
from ..limits import MAX_VALUES, TOO_MANY_VALUES
from ..paths import LimitError

MAX_BYTES = 256 * 2**20
MAX_SECONDS = 0.15
BYTES_PER_VALUE = 64  # a container's slot, and a small object
_VALUES_BETWEEN_CHECKS = 1000
_TEXT_TYPES = frozenset({str, bytes})


class CpuTimeLimit:
    """Limits the CPU time of one operation on the caller's thread."""

    _operation = "copy"
    _total_seconds = _longest_step_seconds = 0.0
    _last_check_time = 0.0  # zero while the timer is stopped

    def check_time(self) -> None:
        """The timer starts at the first check, so a small operation never reads the clock.

        The limit does not apply in a shadow, which has a deadline.
        """
        previous_time, self._last_check_time = self._last_check_time, thread_time()
        if previous_time:
            step_seconds = self._last_check_time - previous_time
            self._total_seconds += step_seconds
            # The longest step is excluded, since it may be a garbage collection.
            self._longest_step_seconds = max(self._longest_step_seconds, step_seconds)
            is_exceeded = self._total_seconds - self._longest_step_seconds > MAX_SECONDS
            if is_exceeded and not get_context().shadow:
                raise LimitError(f"past the limit of {MAX_SECONDS} s to {self._operation}")


class SnapshotTimer(CpuTimeLimit):
    """Times the snapshots in its `with` block. Other snapshots have no time limit."""

    _operation = "read"

    def __enter__(self) -> None:
        self._token = use_state(self)

    def __exit__(self, *_: object) -> None:
        CONTEXT_VARIABLE.reset(self._token)


def check_snapshot_time() -> None:
    if timer := get_context().find_state(SnapshotTimer):
        timer.check_time()


class CopyBudget(CpuTimeLimit):
    """Counts each value before it is copied, so that one past a limit is never allocated."""

    value_count = 0  # the count of values copied individually
    _repeated_count = 0  # values reached again through a shared container
    _copied_bytes = 0
    _retained_bytes = 0  # not copied, such as text, but kept alive by the copy
    _next_check_count = _VALUES_BETWEEN_CHECKS

    @property
    def size(self) -> int:
        """The estimated bytes that the copies retain."""
        return BYTES_PER_VALUE * self.value_count + self._copied_bytes + self._retained_bytes

    def count_values(self, count: int) -> None:
        self.value_count += count
        if self.value_count > self._next_check_count:
            self._check_limits()

    def count_bytes(self, size: int) -> None:
        self._copied_bytes += size
        if self._copied_bytes > MAX_BYTES:
            raise LimitError(f"past the limit of {MAX_BYTES >> 20} MiB to copy")
        self.count_values(1)
        if size > _VALUES_BETWEEN_CHECKS * BYTES_PER_VALUE:
            self.check_time()

    def count_retained_bytes(self, size: int) -> None:
        """Count bytes that the copy retains, but that `MAX_BYTES` does not limit."""
        self._retained_bytes += size

    def _count_scalars(self, count: int, scalars: Iterable[Any]) -> None:
        """Count `count` immutable values, which the copy shares with the original."""
        self.count_values(count)
        self._retained_bytes += sum([len(item) for item in scalars if type(item) in _TEXT_TYPES])

    def _check_limits(self) -> None:
        if self.value_count + self._repeated_count > MAX_VALUES:
            raise LimitError(TOO_MANY_VALUES)
        self._next_check_count = min(self.value_count + _VALUES_BETWEEN_CHECKS, MAX_VALUES)
        self.check_time()
