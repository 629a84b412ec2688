"""The immutable values that a snapshot shares with the caller, and their canonical strings."""

import ipaddress
import re
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from json.encoder import encode_basestring
from math import isfinite
from pathlib import PosixPath, PurePath, PurePosixPath, PureWindowsPath, WindowsPath
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

quote_string: Callable[[str], str] = encode_basestring
_MICROSECOND = timedelta(microseconds=1)


class Literal(NamedTuple):
    """A leaf or key that is represented by its canonical string."""

    text: str


class ScalarFormat(NamedTuple):
    """A scalar type whose canonical string is `tag("text")`. `parse` is the inverse of `text`."""

    tag: str
    text: Callable[[Any], str]
    parse: Callable[[str], Any]


def _format_seconds(value: timedelta) -> str:
    microseconds = timedelta.__floordiv__(value, _MICROSECOND)
    seconds, remainder = divmod(abs(microseconds), 10**6)
    return f"{'-' * (microseconds < 0)}{seconds}.{remainder:06}"


def _parse_seconds(text: str) -> timedelta:
    return int(text.replace(".", "")) * _MICROSECOND


def _format_complex(value: complex) -> str:
    return repr(complex(value.real + 0.0, value.imag + 0.0))


def _format_regex(value: re.Pattern[Any]) -> str:
    source = value.pattern
    if isinstance(source, str):
        return f"{value.flags} s {source}"
    return f"{value.flags} b {source.hex()}"


def _parse_regex(text: str) -> re.Pattern[Any]:
    flags, source_type, source = text.split(" ", 2)
    return re.compile(source if source_type == "s" else bytes.fromhex(source), int(flags))


def _format_zone(value: ZoneInfo) -> str:
    if value.key is None:
        raise ValueError("a ZoneInfo that was loaded from a file has no key")
    return value.key


def _format_time(value: time) -> str:
    # A named zone has no UTC offset without a date, so its name is appended.
    is_named = value.tzinfo is not None and value.utcoffset() is None
    return time.isoformat(value) + (f" {value.tzinfo}" if is_named else "")


def _parse_time(text: str) -> time:
    iso_text, _, zone = text.partition(" ")
    value = time.fromisoformat(iso_text)
    return value.replace(tzinfo=ZoneInfo(zone)) if zone else value


_PATH = ScalarFormat("path", PurePath.__str__, PurePosixPath)
_WINDOWS_PATH = ScalarFormat("windows_path", PurePath.__str__, PureWindowsPath)
_ADDRESS = ScalarFormat("ip_address", str, ipaddress.ip_address)
_NETWORK = ScalarFormat("ip_network", str, ipaddress.ip_network)
_INTERFACE = ScalarFormat("ip_interface", str, ipaddress.ip_interface)

SCALAR_FORMATS: dict[type, ScalarFormat] = {
    bytes: ScalarFormat("bytes", bytes.hex, bytes.fromhex),
    Decimal: ScalarFormat("decimal", Decimal.__str__, Decimal),
    Fraction: ScalarFormat("fraction", Fraction.__str__, Fraction),
    complex: ScalarFormat("complex", _format_complex, complex),
    UUID: ScalarFormat("uuid", UUID.__str__, UUID),
    datetime: ScalarFormat("datetime", datetime.isoformat, datetime.fromisoformat),
    date: ScalarFormat("date", date.isoformat, date.fromisoformat),
    time: ScalarFormat("time", _format_time, _parse_time),
    timedelta: ScalarFormat("timedelta", _format_seconds, _parse_seconds),
    timezone: ScalarFormat(
        "timezone",
        lambda zone: _format_seconds(zone.utcoffset(None)),
        lambda text: timezone(_parse_seconds(text)),
    ),
    ZoneInfo: ScalarFormat("zone", _format_zone, ZoneInfo),
    range: ScalarFormat(
        "range",
        lambda span: f"{span.start}:{span.stop}:{span.step}",
        lambda text: range(*map(int, text.split(":"))),
    ),
    re.Pattern: ScalarFormat("pattern", _format_regex, _parse_regex),
    PurePosixPath: _PATH,
    PosixPath: _PATH,
    PureWindowsPath: _WINDOWS_PATH,
    WindowsPath: _WINDOWS_PATH,
    ipaddress.IPv4Address: _ADDRESS,
    ipaddress.IPv6Address: _ADDRESS,
    ipaddress.IPv4Network: _NETWORK,
    ipaddress.IPv6Network: _NETWORK,
    ipaddress.IPv4Interface: _INTERFACE,
    ipaddress.IPv6Interface: _INTERFACE,
}

JSON_SCALARS = frozenset({type(None), bool, int, float, str})
IMMUTABLE_TYPES = JSON_SCALARS.union(SCALAR_FORMATS)
LEAF_TYPES = IMMUTABLE_TYPES | {Literal}
BASE_TYPE_CONVERTERS: dict[type, Callable[[Any], Any]] = {
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
    bytes: bytes.__bytes__,
    Decimal: Decimal,
}
"""Convert an instance of a subclass to the base type, without running the subclass's code."""


def format_tagged(tag: str, text: str) -> str:
    return f"{tag}({quote_string(text)})"


def _estimate_digits(number: int | Decimal) -> int:
    return number.__sizeof__() * 5 // 2


LENGTH_ESTIMATORS: dict[type, Callable[[Any], int]] = {
    str: len,
    bytes: len,
    int: _estimate_digits,
    Decimal: _estimate_digits,
    Fraction: lambda number: sum(map(_estimate_digits, number.as_integer_ratio())),
    range: lambda span: sum(map(_estimate_digits, (span.start, span.stop, span.step))),
    re.Pattern: lambda pattern: len(pattern.pattern),
    Literal: lambda literal: len(literal.text),
}
"""Estimate the length of the canonical string, for the leaf types whose length is unbounded."""


def format_scalar(value: Any) -> str:
    """Return a scalar's canonical string. Two scalars are equal when their strings are."""
    cls = type(value)
    if cls is str:
        return quote_string(value)
    if cls is int:
        if value.bit_length() < 2000:
            return str(value)
        if value.bit_length() < 100_000:  # str() raises above 4,300 digits
            return format(Decimal(value), "f")
        return format_tagged("int", hex(value))  # a decimal conversion takes quadratic time
    if cls is float:
        return repr(value + 0.0) if isfinite(value) else format_tagged("float", repr(value))
    if value is None:
        return "null"
    if cls is bool:
        return "true" if value else "false"
    if cls is Literal:
        return str(value.text)
    scalar_format = SCALAR_FORMATS[cls]
    return f"{scalar_format.tag}({quote_string(scalar_format.text(value))})"
