"""Builds the plaintext of a token within a size limit. This is a stored format."""

import json
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

from .._comparison import PAYLOAD_VERSION
from .._result import Failure, Result
from .._values.paths import Path, format_path
from .._values.tree import Change
from .differences import format_excerpts, get_long_texts, index_by_masked_path
from .text_diff import format_unified_diff, truncate_text

MAX_PAYLOAD_BYTES = 256 * 1024  # of UTF-8
MAX_INPUTS_BYTES = MAX_PAYLOAD_BYTES - 8 * 1024  # the remainder is reserved for differences
INPUTS_TOO_LARGE = {"omitted": "the inputs did not fit the payload"}

_INPUTS_IN_CONTINUATION = {"omitted": "the inputs are in the payload's further lines"}
_VALUE_WIDTHS = (MAX_PAYLOAD_BYTES, 2000, 400, 100)  # tried in order, until every entry fits
_DIFFED_VALUE_WIDTH = 120  # of a value whose entry also has a unified diff
_MIN_ENTRY_BYTES = 80
_MAX_URL_LENGTH = 2000
_ENVELOPE_BYTES = 60  # of a payload with no content

_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":"))


def _encode_json(data: Any) -> bytes:
    # A lone surrogate has no UTF-8 encoding, but its backslash form is a valid JSON escape.
    return _ENCODER.encode(data).encode(errors="backslashreplace")


def _take_items[T](items: Iterable[T], max_bytes: int) -> list[T]:
    """Return the longest prefix of `items` whose JSON fits in `max_bytes`."""
    prefix = []
    for item in items:
        max_bytes -= len(_encode_json(item)) + 1
        if max_bytes < 0:
            break
        prefix.append(item)
    return prefix


class Payload:
    """A result's content in at most `max_bytes`. Its repr has no content, unlike a dict's.

    `exceeds_limit` is true if it omits anything that a larger `max_bytes` could include.
    """

    def __init__(self, result: Result, mask: Callable[[Path], str], max_bytes: int) -> None:
        self._mask = mask
        self.exceeds_limit = False
        self._data: dict[str, Any] = {"v": PAYLOAD_VERSION, "differences": [], "truncated": False}
        self._remaining_bytes = max_bytes - _ENVELOPE_BYTES
        if result.url:
            width = min(max_bytes // 8, _MAX_URL_LENGTH)
            self.exceeds_limit = width < min(len(result.url), _MAX_URL_LENGTH)
            self._add_field("url", truncate_text(result.url, width))
        if result.inputs is not None:
            is_full_size = max_bytes == MAX_PAYLOAD_BYTES
            self._add_inputs(result.inputs, max_bytes if is_full_size else max_bytes * 2 // 3)
        if result.failure is not None:
            self._add_error(result.failure, self._remaining_bytes // (2 if result.changes else 1))
        elif result.path is not None:
            message = truncate_text(f"{result.format_reason(mask)}", self._remaining_bytes // 8)
            error = {"type": "UncomparableError", "message": message, "traceback": ""}
            self._add_field("error", error)
        if result.log_records:
            records = _take_items(result.log_records, self._remaining_bytes // 3)
            self.exceeds_limit |= len(records) < len(result.log_records)
            self._add_field("logs", records)
        if result.changes:
            self._add_differences(result.changes)
        self._data["truncated"] |= self.exceeds_limit

    def to_json(self) -> str:
        return _encode_json(self._data).decode()

    def _add_field(self, key: str, value: Any) -> None:
        self._data[key] = value
        self._remaining_bytes -= len(key) + 4 + len(_encode_json(value))

    def _add_inputs(self, inputs: dict[str, Any], max_bytes: int) -> None:
        size = len(_encode_json(inputs))
        if size > MAX_INPUTS_BYTES:
            inputs = INPUTS_TOO_LARGE
        elif size > max_bytes:
            inputs, self.exceeds_limit = _INPUTS_IN_CONTINUATION, True
        self._data["truncated"] |= inputs is INPUTS_TOO_LARGE
        self._add_field("inputs", inputs)

    def _add_error(self, failure: Failure, max_bytes: int) -> None:
        width = max_value_bytes = max_bytes - len(',"error":')
        while True:
            error = {
                "type": failure.type[:100],
                "message": truncate_text(failure.message, width),
                "traceback": truncate_text(failure.traceback, width, len(failure.traceback)),
            }
            if len(_encode_json(error)) <= max_value_bytes or not width:
                break
            width = width * 3 // 4
        self.exceeds_limit |= max(len(failure.message), len(failure.traceback)) > width
        self._add_field("error", error)

    def _add_differences(self, changes: Sequence[Change]) -> None:
        if len(changes) * _MIN_ENTRY_BYTES <= self._remaining_bytes:
            for width in _VALUE_WIDTHS:
                self._set_entries(changes, min(width, self._remaining_bytes), len(changes))
                if len(self._data["differences"]) == len(changes):
                    return
        # Not every entry fits: list the distinct paths, and start with one entry for each.
        self.exceeds_limit = True
        index_by_path = index_by_masked_path(changes, self._mask)
        self._add_field("masked_paths", _take_items(index_by_path, self._remaining_bytes // 2))
        first = dict.fromkeys(index_by_path.values())
        indexes = chain(first, (index for index in range(len(changes)) if index not in first))
        reordered_changes = map(changes.__getitem__, indexes)
        self._set_entries(reordered_changes, _VALUE_WIDTHS[-1], min(len(changes), 50))

    def _set_entries(self, changes: Iterable[Change], width: int, entry_count: int) -> None:
        max_diff_bytes = min(max(self._remaining_bytes // entry_count - 500, 400), 20 * width)
        entries = (self._build_entry(change, width, max_diff_bytes) for change in changes)
        self._data["differences"] = _take_items(entries, self._remaining_bytes)

    def _build_entry(self, change: Change, width: int, max_diff_bytes: int) -> dict[str, Any]:
        texts = get_long_texts(change)
        value_width, path_width = _DIFFED_VALUE_WIDTH if texts else width, max(width, 300)
        current, candidate, exceeds_limit = format_excerpts(change, value_width)
        steps = [step[: path_width + 1] if type(step) is str else step for step in change.path]
        path = format_path(steps)
        entry = {
            "path": truncate_text(path, path_width),
            "masked_path": self._mask(change.path),
            "kind": change.kind,
            "current": current,
            "candidate": candidate,
        }
        if texts:
            # A quote or a newline takes two bytes in JSON, so allow fewer characters than bytes.
            diff, is_truncated = format_unified_diff(*texts, max_diff_bytes * 3 // 4)
            entry["diff"] = diff
            exceeds_limit = is_truncated and len(diff) > max_diff_bytes * 3 // 8
            self._data["truncated"] |= is_truncated
        self.exceeds_limit |= exceeds_limit or len(path) > path_width
        return entry
