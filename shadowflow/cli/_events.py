"""Parses and validates the events in a log line, which may be prefixed, wrapped or truncated.

In the results, None is a shadowflow event that cannot be parsed. A `timestamp` parameter is the
time of the enclosing prefix or wrapper, for events that have none.
"""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from .._comparison import COMPONENT, EventName, Outcome

type Event = dict[str, Any]
"""A line's fields. `event` and `timestamp` are normalized; `is_truncated` marks a partial line."""

OUTCOMES = frozenset(map(str, Outcome))
COMPARISON = EventName.COMPARISON.value
PAYLOAD = EventName.PAYLOAD.value
DROPPED = EventName.DROPPED.value
_BRIEF = re.compile(rf"([^/]+)/([^/]*)/(current|candidate)/({'|'.join(OUTCOMES)})")
_TIMESTAMP_KEYS = (
    *("timestamp", "@timestamp", "time", "ts", "asctime", "_time", "date"),
    "__REALTIME_TIMESTAMP",  # journald's
)
_EVENT_NAMES = frozenset(map(str, EventName))
_EVENT_NAME = re.compile(rf"\b(?:{'|'.join(map(re.escape, EventName))})\b")
_COMPONENT_FIELD = re.compile(rf"component\W{{1,8}}{COMPONENT}")
_ANSI_COLOR = re.compile(r"(?:\x1b|\\u001b|#033)\[[0-9;]*m")
_TIMESTAMP = re.compile(r"2\d{3}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?")
_STRING = r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+\""""
# The repetition is bounded, or each unclosed bracket would scan the rest of the line.
_LIST = rf"""\[(?:{_STRING}|[^\]'"=]++){{0,60}}+\]"""
_KEY_VALUE = re.compile(rf"(?<!\S)([\w.@-]++)=({_STRING}|{_LIST}|\S*)")
_OBJECT_START = re.compile(r'\{\s*"')
_JSON_START = re.compile(r'\{\s*"|\A"|\A\[\s*["[]')  # an object anywhere, or a line of strings
_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\u[0-9a-fA-F]{4}|\\[^u])*+(")?|[][{},]')
_FIELDS = frozenset(
    {"instance", "milestone", "served", "outcome", "brief", "paths", "reason", "dropped"}
    | {"error_type", "error_location", "current_ms", "candidate_ms", "percentage"}
    | {"route", "current_calls", "candidate_calls", "warnings"}
    | {"encrypted_values", "key_fingerprint"}
    | {"payload_id", "payload_line", "payload_lines", "payload_text"}
)
_MAX_FIELD_LENGTH = 20_000
_CONTAINER_TYPES = (str, dict, list)
_LABEL_KEYS = ("stream", "labels")  # under these, a log store duplicates a line's fields

_decode_json = json.JSONDecoder(strict=False).raw_decode


def parse_events(record: object) -> list[Event | None]:
    """Return the events in a line, or in a record of an export."""
    try:
        events = _parse_text(record, None) if type(record) is str else _parse_data(record, None)
        return [event and validate_event(event) for event in events]
    except RecursionError:
        return [None] if type(record) is not str or _resembles_event(record) else []


def parse_number(value: Any) -> float:
    """Parse a count or a duration, which a log shipper may have made a string. -1 if invalid."""
    try:
        number = float(value)
    except TypeError, ValueError, OverflowError:
        return -1.0
    return number if 0 <= number < 1e12 else -1.0


def get_timestamp(data: Event) -> object:
    return next(filter(None, map(data.get, _TIMESTAMP_KEYS)), None)


def validate_event(event: Event) -> Event | None:
    """Restore the fields lost to truncation. Return None if a required field is still invalid."""
    if type(brief := event.get("brief")) is str and (match := _BRIEF.fullmatch(brief)):
        flow, milestone, event["served"], event["outcome"] = match.groups()
        event.update(instance=unquote(flow), milestone=unquote(milestone))
    if not event.get("event"):  # most renderers write the event name after the fields
        event.update(event=PAYLOAD if "payload_line" in event else COMPARISON, is_truncated=True)
    is_valid = type(event.get("instance")) is type(event.get("milestone") or "") is str
    if event["event"] == COMPARISON:
        is_valid &= type(outcome := event.get("outcome")) is str and outcome in OUTCOMES
    elif event["event"] == DROPPED:
        is_valid &= _convert_count(event, "dropped") and type(event.get("reason")) is str
    elif event["event"] == PAYLOAD and not event.get("is_truncated"):
        is_valid &= _convert_count(event, "payload_line")
    return event if is_valid else None


def _convert_count(event: Event, field: str) -> bool:
    """Convert `event[field]` to an int, and return whether it was a valid count."""
    number = parse_number(event.get(field))
    event[field] = int(number)
    return number >= 0 and number.is_integer()


def _resembles_event(text: str) -> bool:
    return "shadow" in text and bool(_EVENT_NAME.search(text) or _COMPONENT_FIELD.search(text))


def _parse_text(text: str, timestamp: object) -> Iterator[Event | None]:
    if text.startswith('{"') and text.endswith(("}", "}\n")):  # fast path: one JSON object
        with suppress(ValueError):
            data, end = _decode_json(text)
            if end >= len(text) - 1:
                yield from _parse_data(data, timestamp)
                return
    text = _ANSI_COLOR.sub("", text)
    if not _resembles_event(text):
        return
    offset, failure_count, match = 0, 0, _JSON_START.search(text)
    while match and failure_count < 50:  # each failure may scan the rest of the line
        start = match.start()
        try:
            data, end = _decode_json(text, start)
        except ValueError:
            failure_count, match = failure_count + 1, _OBJECT_START.search(text, start + 1)
            continue
        prefix = text[max(offset, start - 200) : start]
        if events := list(_parse_data(data, timestamp or _find_timestamp(prefix))):
            if _COMPONENT_FIELD.search(text, offset, start):  # appended to a truncated line
                yield from _parse_fragment(text[offset:start], timestamp)
            yield from events
            offset = end
        elif end - start >= len(text) - 10 and text[start:end] == text.strip():
            return  # unrelated JSON that mentions an event name
        match = _OBJECT_START.search(text, end)
    if not offset or _COMPONENT_FIELD.search(text, offset):
        yield from _parse_fragment(text[offset:], timestamp)


def _parse_fragment(text: str, timestamp: object) -> list[Event | None]:
    """Parse text that has no complete JSON event: truncated JSON, or key-value pairs."""
    events: list[Event | None] = []
    if match := _OBJECT_START.search(text):
        data, last_string = _parse_truncated_json(text[match.start() :])
        timestamp = timestamp or _find_timestamp(text[: match.start()])
        # If a wrapper was truncated, the log line is in its unterminated string.
        events = list(_parse_data(data, timestamp)) or list(_parse_data(last_string, timestamp))
        for event in filter(None, events):
            event["is_truncated"] = True
    if not any(events):
        events = [_parse_key_values(text, timestamp)]
    for event in filter(None, events):
        if event.get("is_truncated") and "encrypted_values" in text:
            event.setdefault("encrypted_values", "")
    return events


def _parse_truncated_json(text: str) -> tuple[Any, str]:
    """Return the complete values in `text`, and the unterminated string at its end."""
    closers, last_string = "", '"'
    endings: list[tuple[int, str]] = []  # the last three token boundaries, with their closers
    for token in _JSON_TOKEN.finditer(text, 0, 2 * _MAX_FIELD_LENGTH):
        char = token[0][0]
        if char == '"' and not token[1]:
            last_string = token[0]
            break
        if char in "{[":
            closers = "}]"[char == "["] + closers[:100]
        elif char in "}]":
            closers = closers[1:]
        endings = [*endings[-2:], (token.start() if char == "," else token.end(), closers)]
    for end, closers in reversed(endings):
        with suppress(ValueError):
            return _decode_json(text[:end] + closers)[0], _decode_json(last_string + '"')[0]
    return None, ""


def _parse_data(data: Any, timestamp: object) -> Iterator[Event | None]:
    if type(data) is str:
        if "shadow" in data and ("instance" in data or COMPONENT in data):
            yield from _parse_text(data, timestamp)
    elif type(data) is list:
        if data and type(data[0]) is str and data[0].isdecimal():  # Loki's [timestamp, line]
            timestamp = data[0]
        for item in data:
            yield from _parse_data(item, timestamp)
    elif type(data) is dict:
        yield from _parse_object(data, get_timestamp(data) or timestamp)


def _parse_object(data: Event, timestamp: object) -> list[Event | None]:
    has_component = data.get("component") == COMPONENT
    # Search every value, because applications rename `event` to `message` or `msg`.
    names = (item for item in data.values() if type(item) is str and item in _EVENT_NAMES)
    name = next(names, None)
    if name and (has_component or "instance" in data):
        return [{**data, "event": name, "timestamp": timestamp}]
    groups = [
        events
        for key, value in data.items()
        if type(value) in _CONTAINER_TYPES
        and key not in _LABEL_KEYS
        and (events := list(_parse_data(value, timestamp)))
    ]
    if not groups:
        return [{**data, "event": None, "timestamp": timestamp}] if has_component else []
    events = [*group for group in groups]
    for event in filter(None, events):  # some stores move the event name to the parent object
        event["event"] = event["event"] or name
    if 1 < len(events) == len(groups) <= 3 and len(set(map(_get_identity, events))) == 1:
        return events[:1]  # the store keeps both the raw line and its parsed fields
    return events


def _get_identity(event: Event | None) -> str:
    names = ("instance", "outcome", "current_ms", "candidate_ms", "dropped", "payload_line")
    return " ".join([str((event or {}).get(name)) for name in (*names, "timestamp")])


def _find_timestamp(text: str) -> str | None:
    return match[0] if (match := _TIMESTAMP.search(text)) else None


def parse_literal(text: str) -> Any:
    """Parse a Python string or list literal, or raise ValueError. Other text is returned as is."""
    if text[:1] not in ("'", '"', "["):
        return text
    if "\\" not in text and text[0] != "[" and len(text) > 1 and text[0] == text[-1]:
        return text[1:-1]
    try:
        with warnings.catch_warnings(action="ignore"):  # invalid escape sequences
            return ast.literal_eval(text if len(text) < _MAX_FIELD_LENGTH else "")
    except SyntaxError, TypeError, MemoryError:
        raise ValueError from None


def _parse_key_values(text: str, timestamp: object) -> Event:
    """Parse the output of structlog's console, key-value and logfmt renderers."""
    pairs = _KEY_VALUE.findall(text)
    fields = dict(pairs)
    name = match[0] if (match := _EVENT_NAME.search(text)) else None
    # The event name comes last, except on a console, which sorts `percentage` after the token.
    is_truncated = not name or (name == COMPARISON and "percentage" not in fields)
    if is_truncated and pairs and pairs[-1][0] not in ("outcome", "brief"):
        del fields[pairs[-1][0]]  # its value may be incomplete
    event: Event = {"event": name, "timestamp": _find_timestamp(text) or timestamp}
    for key in _FIELDS & fields.keys():
        try:
            value = fields[key] if fields[key][:1] == "[" else parse_literal(fields[key])
            event[key] = parse_literal(value) if key == "paths" else value
        except ValueError:
            is_truncated = True
    return event | {"is_truncated": is_truncated}
