"""Decides which calls are shadowed, and which the candidate serves."""

import math
from collections.abc import Callable

from ._runtime.lifecycle import get_dispatcher
from ._validation import validate_number

type Percentage = float | Callable[[], float]

_EXPECTED = "a number from 0 to 100, or a function that returns one"
_MAX_SKIP_COUNT = 128


class Sampler:
    """Selects a percentage of calls.

    With `can_skip`, it draws the number of calls until the next sample, so that the flow only has
    to decrement `skip_count` for most calls.
    """

    __slots__ = ("_can_skip", "_is_due", "_max_skip_count", "_option", "percentage", "skip_count")

    def __init__(self, option: str, percentage: Percentage, *, can_skip: bool = False) -> None:
        self._option = option
        self.percentage = percentage if callable(percentage) else self._validate(percentage)
        self.skip_count = self._max_skip_count = 0
        self._can_skip = can_skip
        self._is_due = False  # the countdown ends in a sample, rather than in another draw

    def _validate(self, value: object) -> float:
        if (type(value) is int or type(value) is float) and 0 <= value <= 100:
            return value
        return validate_number(self._option, value, _EXPECTED, 0, 100)

    def sample_call(self) -> float:
        """Return the percentage if this call is selected, and otherwise 0."""
        percentage = self.percentage
        if callable(percentage) or not self._can_skip:
            percentage = self._validate(percentage()) if callable(percentage) else percentage
            return percentage if percentage and get_dispatcher().random() * 100 < percentage else 0
        if self._is_due or percentage == 100:
            self._is_due = False
            return percentage
        # Workers inherit the countdown at fork. Keeping it short, and shortest in a process that
        # has only warmed up, stops them from all sampling the same calls.
        limit = self._max_skip_count = min(self._max_skip_count + 1, _MAX_SKIP_COUNT)
        miss_count = math.inf
        if log_miss_probability := math.log1p(-percentage / 100):
            miss_count = math.log1p(-get_dispatcher().random()) / log_miss_probability
        if miss_count < 1:
            return percentage
        self.skip_count = int(min(miss_count, limit)) - 1
        self._is_due = miss_count < limit
        return 0
