"""Determines, at native speed, whether a value is small enough to pack.

The MessagePack encoder has no size limit: `x = [x, x]`, nested 60 times, would never finish.
A pickler without a memo produces as much output, but writes it in chunks, so it can be aborted.
Its output is never stored or loaded, and it runs none of the value's code.
"""

import gc
import pickle
from collections import defaultdict
from functools import partial
from itertools import islice, repeat
from typing import Any

import ormsgpack

from ..._errors import raise_if_interrupt
from ..limits import MAX_VALUES, TOO_MANY_VALUES
from ..paths import LimitError
from ..registry import snapshot_leaf_types

_CONTAINER_TYPES = frozenset({dict, list, tuple})
_UNMEASURED_TYPES = frozenset({memoryview, ormsgpack.Ext})  # encoded natively, but not pickled
_reduce_to_constant = partial(next, repeat((len, ())))
_MAX_SMALL_VALUES = 64  # including dict keys; less than MAX_DEPTH, so it also bounds the depth
_MAX_SMALL_TEXT_LENGTH = 2**16
_SAMPLE_SIZE = 24
_BATCH_SIZE = 4096  # values counted at once; a whole level would not fit in the CPU cache


def is_small_plain_data(value: object) -> bool:
    """Whether `value` is a few plain containers and leaves, and so needs no size estimate."""
    items: list[Any] = [value]
    for item in items:
        cls = type(item)
        if cls is str or cls is bytes:
            if len(item) > _MAX_SMALL_TEXT_LENGTH:
                return False
        elif cls not in snapshot_leaf_types:
            if cls not in _CONTAINER_TYPES or len(items) + len(item) > _MAX_SMALL_VALUES:
                return False
            items += item
            if cls is dict:
                items += item.values()
    return True


def _has_long_string(value: Any, max_length: int) -> bool:
    """Check the first few values: the pickler copies a whole string before it can be aborted."""
    items = [value]
    for item in islice(items, _SAMPLE_SIZE):
        cls = type(item)
        if cls is str:
            if len(item) > max_length:
                return True
        elif cls in _CONTAINER_TYPES and len(items) < _SAMPLE_SIZE:
            items += islice(item.values() if cls is dict else item, _SAMPLE_SIZE)
    return False


class _CountingSink:
    remaining_bytes = 0

    def write(self, chunk: Any) -> None:
        self.remaining_bytes -= len(chunk)
        if self.remaining_bytes < 0:
            raise OverflowError


class SizeEstimator:
    """Estimates pickled size. Discard the instance after `estimate_size` returns None."""

    def __init__(self) -> None:
        self._sink = _CountingSink()
        # Its keys are the classes that the pickler encountered and has no native encoding for.
        self._reducers: Any = defaultdict(repeat(_reduce_to_constant).__next__)
        self._pickler = pickler = pickle.Pickler(self._sink, 5)
        pickler.fast = True
        pickler.dispatch_table = self._reducers
        pickler.memo = {id(len): (0, len)}  # avoids looking up `len` by name for every leaf

    def estimate_size(self, value: object, max_bytes: int) -> int | None:
        """Return the size of the plain data in `value`, excluding the contents of objects."""
        self._sink.remaining_bytes = max_bytes
        try:
            if _has_long_string(value, max_bytes):
                return None
            self._pickler.dump(value)
        except Exception as error:  # too large, a cycle or a function: the walker reports which
            raise_if_interrupt(error)
            if self._sink.remaining_bytes < 0:
                count_values(value, has_objects=True)  # raises much sooner than the walker would
            return None
        is_measured = _UNMEASURED_TYPES.isdisjoint(self._reducers)
        self._reducers.clear()
        return max_bytes - self._sink.remaining_bytes if is_measured else None


def count_values(value: object, *, has_objects: bool) -> int:
    """Count the values in plain containers. Raises `LimitError` if there are far too many."""
    value_count = 1
    batches: list[list[Any]] = [[value]]
    while batches:
        batch = batches.pop()
        if has_objects:
            batch = [item for item in batch if type(item) in _CONTAINER_TYPES]
            if sum(map(len, batch)) > MAX_VALUES:
                raise LimitError(TOO_MANY_VALUES)
        children = gc.get_referents(*batch)
        value_count += len(children)
        if value_count > 2 * MAX_VALUES:  # doubled, because the keys of some dicts are included
            raise LimitError(TOO_MANY_VALUES)
        batches += [children[i : i + _BATCH_SIZE] for i in range(0, len(children), _BATCH_SIZE)]
    return value_count
