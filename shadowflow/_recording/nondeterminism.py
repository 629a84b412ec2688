"""Gives a shadow the random values and signed timestamps that the serving function got, in order.

They are kept apart from the interactions, because they can recreate a token.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from .._values.scalars import IMMUTABLE_TYPES
from .channel import UncomparedChannel
from .clock import is_same_clock_reading
from .interceptor import Interceptor
from .patching import Hook, Patch, intercept, intercept_in_place, intercept_module_attribute
from .recorder import Recorder
from .replayer import Replayer
from .thread_paths import get_thread_path

MAX_DRAWS = 50_000  # in one call; a shadow generates any later values itself
APPLICATION = ""


class _RandomChannel(UncomparedChannel):
    """For a nondeterministic value that is no secret, and that a case stores."""

    name = "chance"
    repeats_last_response = False
    is_ordered = is_local = True


RANDOM_CHANNEL = _RandomChannel()


class SequenceKey(NamedTuple):
    source: str  # a generator and its arguments
    thread_id: tuple[int, ...] = ()
    consumer: str = APPLICATION  # or a library, whose own draws must not shift the application's


class Draws(dict[SequenceKey, list[Any]]):
    """What the serving function drew, followed by any more values that its shadows needed."""

    count = 0
    is_seeded = False  # the function has seeded the `random` module


@dataclass(repr=False)
class DrawCursor:
    """One side's position in each sequence of a call's `Draws`."""

    _draws: Draws
    _starts_at_end: bool  # for the lazy parts of the serving function's result
    _indexes: dict[SequenceKey, int] = field(default_factory=dict)

    def _get_index(self, key: SequenceKey) -> int:
        values = self._draws.setdefault(key, [])
        return self._indexes.setdefault(key, len(values) if self._starts_at_end else 0)

    def get_next_value(self, key: SequenceKey, generate: Callable[[], Any]) -> Any:
        if key not in self._draws:  # the rewrite may have moved a draw into or out of a library
            key = next((other for other in list(self._draws) if other[:2] == key[:2]), key)
        if (index := self._get_index(key)) >= MAX_DRAWS:
            return generate()
        if index >= len(self._draws[key]):
            self._draws[key].append(generate())
        self._indexes[key] = index + 1
        return self._draws[key][index]

    def copy(self) -> DrawCursor:
        return replace(self, _indexes=self._indexes.copy())

    def add_draws(self, recorder: Recorder) -> None:
        """Append what live code drew after the serving function, such as to render its result."""
        for key, values in recorder.get_state(Draws).items():
            self._get_index(key)
            self._draws[key] += values


def get_draw_cursor(replayer: Replayer) -> DrawCursor:
    """The lazy parts of a result continue the sequences of the function that returned it."""
    replayer = replayer.previous or replayer
    return replayer.get_state(DrawCursor, replayer.recorder.get_state(Draws), replayer.is_empty)


def draw_value(
    interceptor: Interceptor, source: str, generate: Callable[[], Any], consumer: str = APPLICATION
) -> Any:
    """Return `generate()`, or in a shadow the serving function's next value from `source`."""
    if isinstance(interceptor, Replayer):
        key = SequenceKey(source, get_thread_path(interceptor)[:-1], consumer)
        return get_draw_cursor(interceptor).get_next_value(key, generate)
    value = generate()
    if type(value) in IMMUTABLE_TYPES or type(value) is tuple:
        for recorder in interceptor.get_active_interceptors():
            draws = recorder.get_state(Draws)
            if draws.count < MAX_DRAWS:
                draws.count += 1
                recorder.size += len(value) if type(value) is bytes else 0
                key = SequenceKey(source, get_thread_path(recorder)[:-1], consumer)
                draws.setdefault(key, []).append(value)
    return value


def load_draws(case: Recorder, draws: Mapping[SequenceKey, list[Any]]) -> None:
    """A case of format 2 holds the bytes of each `uuid4()` as an interaction instead."""
    values = [
        item.response
        for item in case.interactions
        if item.channel is RANDOM_CHANNEL and item.request in ((), [])
    ]
    copies = {key: sequence.copy() for key, sequence in draws.items()}
    case.get_state(Draws).update({SequenceKey("urandom(16,)"): values} if values else copies)


def _replay_result(
    source: str, is_method: bool, interceptor: Interceptor, original: Any, *args: Any, **kwargs: Any
) -> Any:
    with suppress(Exception):  # an argument's `__repr__` may fail
        source += repr((args[is_method:], kwargs))
    return draw_value(interceptor, source, partial(original, *args, **kwargs))


def replay_results(owner: str, name: str) -> Patch:
    """Declare that a function which encodes the time gives both sides the same results."""
    return intercept(owner, name, partial(_replay_result, name, ":" in owner))


def replay_module_results(module_name: str, path: str) -> Patch:
    """Like `replay_results`, for only the calls of `path`, such as `time.time`, in one module."""
    return intercept_module_attribute(module_name, path, partial(_replay_result, path, False))


def _replay_time(interceptor: Interceptor, read_clock: Any) -> Any:
    now = draw_value(interceptor, "now", read_clock)
    if interceptor.is_replaying and type(now) is datetime:
        interceptor.span.add_replayed_time(now.timestamp())
    return now


def replay_clock(module_name: str, name: str) -> Hook:
    """Declare that a function returns the current time, so that durations are equal too."""
    return intercept_in_place(module_name, name, _replay_time)


def replay_timestamps(owner: str, name: str, argument_index: int) -> Patch:
    """Declare that a function signs an argument, so the timestamps in it must be replayed."""

    def call_with_recorded_time(
        interceptor: Interceptor, original: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if len(args) > argument_index:
            recorded = draw_value(interceptor, owner, lambda: args[argument_index])
            if isinstance(interceptor, Replayer) and is_same_clock_reading(
                recorded, interceptor.recorder.span, args[argument_index], interceptor.span
            ):
                args = (*args[:argument_index], recorded, *args[argument_index + 1 :])
        return original(*args, **kwargs)

    return intercept(owner, name, call_with_recorded_time)
