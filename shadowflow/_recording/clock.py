"""Decides whether two values differ only by each side's own reading of the clock.

The clock cannot be patched for one thread, so the two sides read different times. Two timestamps
agree if each lies within its own side's run, shifted by the same whole number of seconds.
"""

import math
import re
from datetime import datetime
from datetime import time as time_of_day
from decimal import Decimal
from time import time
from typing import Any, NamedTuple

from .._values.scalars import Literal

_ISO = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,](\d+))?(Z|[+-]\d\d(?::?\d\d)?)?")
_TIMESTAMP = re.compile(
    r"""(?=\d) (?<!\d) (?<!\d\.)
    (?: (?P<date> [12]\d{3} (?:[-/]?\d\d){2} (?:[T\ _+-]|%20)? \d\d (?:(?:[:-]|%3A)?\d\d){2} )
      | (?P<time> \d\d:\d\d:\d\d )
      | (?P<unix> [12]\d{9} ) (?P<subseconds> (?:\d{3}){0,3} )
      | (?P<age> \d\d? ) \ seconds? \ ago
    ) (?: (?: \. | (?<=:\d\d),(?=\d{3}\ ) | (?=\d{6}(?!\d)) ) (?P<fraction> \d+ ) )? (?!\d)""",
    re.VERBOSE | re.ASCII,
)
_DIGIT = re.compile(r"%..|(\d)")  # outside a URL's escapes
_FLOAT_ERROR_SECONDS = 1e-5
_DAY_SECONDS = 86_400


class TimeSpan:
    """When one side ran, by the wall clock. Without an `end`, it extends to the present."""

    replayed: TimeSpan | None = None  # of the readings that a shadow got from the recording

    def __init__(self, start: float | None = None, end: float | None = None) -> None:
        self.start = time() if start is None else start
        self.end = end

    def add_replayed_time(self, seconds: float) -> None:
        span = self.replayed or TimeSpan(seconds, seconds)
        self.replayed = TimeSpan(min(span.start, seconds), max(span.end or seconds, seconds))


class _Reading(NamedTuple):
    seconds: int  # since the epoch. A time zone is ignored, since it is a whole offset.
    fraction: str  # decimal digits, without trailing zeros
    is_age: bool = False  # `seconds` have passed since an unknown time

    def find_offsets(self, span: TimeSpan, resolution: float) -> set[int]:
        """Return each offset from `span` that gives this reading, once truncated or rounded."""
        value = self.seconds + float(f"0.{self.fraction}")
        earliest = span.start - resolution - _FLOAT_ERROR_SECONDS
        latest = (span.end or time()) + _FLOAT_ERROR_SECONDS + resolution % 1 / 2
        offsets = set(range(math.ceil(value - latest), math.floor(value - earliest) + 1))
        return offsets | (self.find_offsets(span.replayed, resolution) if span.replayed else set())


def is_iso_timestamp(text: str) -> bool:
    return bool(_ISO.fullmatch(text))


def _parse_value(value: Any) -> tuple[str, list[_Reading]]:
    """Return a template of `value` without the digits of its timestamps, and those timestamps."""
    cls, readings = type(value), list[_Reading]()
    if cls is bytes:
        value = value.decode("latin-1")
    elif cls in (datetime, time_of_day, float, Decimal) or (cls is int and 0 < value < 10**20):
        value = str(value)
    elif cls is Literal:  # such as a dict's key
        value = value.text
    elif cls is not str:
        return "", readings

    def mask_timestamp(match: re.Match[str]) -> str:
        if match["age"]:
            readings.append(_Reading(int(match["age"]), "", is_age=True))
            return "\0 seconds ago"
        text, subseconds = match["unix"] or match["date"] or match["time"], match["subseconds"]
        digits = "".join(_DIGIT.findall(text))
        try:
            iso_text = f"{digits[:-6] or 19700101}T{digits[-6:]}Z"
            seconds = digits if match["unix"] else datetime.fromisoformat(iso_text).timestamp()
        except ValueError:
            return match[0]
        fraction = (subseconds or "") + (match["fraction"] or "")
        readings.append(_Reading(int(seconds), fraction.rstrip("0")))
        # A `datetime` omits its microseconds if they are zero, and a float its trailing zeros.
        fixed_digits = subseconds if match["unix"] else fraction * (len(fraction) != 6)
        return re.sub(r"\d", "\0", text + fixed_digits)

    return f"{cls.__name__}:{_TIMESTAMP.sub(mask_timestamp, value)}", readings


def find_template(value: object) -> str | None:
    """Return what `value` has in common with any that agrees with it, if it has a timestamp."""
    template, readings = _parse_value(value)
    return template if readings else None


def is_current_time(value: object) -> bool:
    return any(abs(reading.seconds - time()) < 2 for reading in _parse_value(value)[1])


def _has_common_offset(
    first: _Reading, first_span: TimeSpan, second: _Reading, second_span: TimeSpan
) -> bool:
    if first.is_age:
        shortest = second_span.start - (first_span.end or time())
        longest = (second_span.end or time()) - first_span.start
        return shortest - 1 < second.seconds - first.seconds < longest + 1
    resolution = 10 ** -max(len(first.fraction), len(second.fraction))
    offsets = first.find_offsets(first_span, resolution)
    offsets &= second.find_offsets(second_span, resolution)
    # Any integer is a whole number of seconds from the clock, so a distant one is probably an id.
    return any(resolution < 1 or abs(item) <= _DAY_SECONDS or not item % 60 for item in offsets)


def is_same_clock_reading(
    first: object, first_span: TimeSpan, second: object, second_span: TimeSpan
) -> bool:
    """Whether two scalars differ, and only in timestamps that agree."""
    if type(first) is not type(second):
        return False
    first_template, first_readings = _parse_value(first)
    second_template, second_readings = _parse_value(second)
    if first_template != second_template or len(first_readings) != len(second_readings):
        return False
    return first_readings != second_readings and all(
        earlier == later or _has_common_offset(earlier, first_span, later, second_span)
        for earlier, later in zip(first_readings, second_readings, strict=True)
    )


def extract_timestamps(value: Any, timestamps: list[object]) -> Any:
    """Return `value` with templates for the scalars with a timestamp, which go to `timestamps`."""
    if type(value) is list or type(value) is tuple:
        return tuple(extract_timestamps(item, timestamps) for item in value)
    if type(value) is dict:
        return {key: extract_timestamps(value[key], timestamps) for key in sorted(value, key=str)}
    if template := find_template(value):
        timestamps.append(value)
        return "$time", template
    return value
