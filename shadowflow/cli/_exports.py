"""Splits a log store's JSON or CSV export into records, in constant memory."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import islice
from typing import Any

lazy import ijson  # most logs are not exports

from .._comparison import COMPONENT
from .._terminal import CommandError
from ._events import parse_literal

type Record = tuple[int, object]
"""The number of the line on which a record starts, and its text or data."""

_MAX_DEPTH = 200
_MAX_MEMBERS = 1000  # buffered for one array or object; no event has as many
_MAX_CELL_LENGTH = 2**24
JOURNAL_MESSAGE_KEY = "MESSAGE"
_MAX_JOURNAL_MESSAGE_BYTES = 2**16
_JOURNAL_BYTES = re.compile(rf'("{JOURNAL_MESSAGE_KEY}"\s*:\s*)\[([\d\s,]*)\]')
_COLUMN_NAME = re.compile(r"[\w@./#()-]{0,120}+(?: [\w@./#()-]{1,60}+){0,3}")
_MESSAGE_COLUMN_NAME = re.compile(
    r"(?i)(?:.*[._ ])?@?(?:message|msg|line|log|raw|body|content|text|textpayload|instance)"
)
_LONE_SURROGATE = re.compile(r"(\\\\|\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f]..", re.IGNORECASE)


def _decode_byte_array(values: Any) -> Any:
    """journald exports a message as an array of bytes if it has a color code or invalid UTF-8."""
    try:
        return bytes(map(int, values)).decode(errors="replace")
    except TypeError, ValueError, OverflowError:
        return values


def decode_journal_line(line: str) -> str:
    """Replace a `MESSAGE` that is an array of bytes with the equivalent JSON string."""
    return _JOURNAL_BYTES.sub(
        lambda match: match[1] + json.dumps(_decode_byte_array(match[2].split(","))), line
    )


class JsonDocumentParser:
    """Parses JSON incrementally. A record is an item of an array, at any depth."""

    def __init__(self, first_line_number: int) -> None:
        self.first_line_number = first_line_number
        self.is_invalid = False
        self._tokens = ijson.sendable_list()
        self._parser = ijson.basic_parse_coro(self._tokens, multiple_values=True)
        self._stack: list[tuple[Any, Any, int]] = []  # open containers, their keys and their lines
        self._key: Any = None

    @property
    def is_open(self) -> bool:
        return bool(self._stack) and not self.is_invalid

    def feed(self, line_number: int, text: str) -> list[Record]:
        """Return the records that end in `text`. Invalid JSON sets `is_invalid`."""
        if "\\ud" in text:  # `json` writes lone surrogates, and ijson rejects them
            text = _LONE_SURROGATE.sub(lambda match: match[1] or r"\ufffd", text)
        try:
            self._parser.send(text.encode())
        except ijson.JSONError, ValueError, ArithmeticError:
            self.is_invalid = True
        records = list(self._build_records(line_number))
        self._tokens.clear()
        return records

    def close(self) -> list[Record]:
        """Return the unclosed containers of a truncated document."""
        with suppress(ijson.JSONError, ValueError, ArithmeticError):
            self._parser.close()
        return [(line_number, container) for container, _, line_number in self._stack]

    def _build_records(self, line_number: int) -> Iterator[Record]:
        stack = self._stack
        for kind, value in self._tokens:
            if kind == "map_key":
                self._key = value
                continue
            if kind in ("start_map", "start_array"):
                stack.append(({} if kind == "start_map" else [], self._key, line_number))
                if len(stack) > _MAX_DEPTH:
                    self.is_invalid = True
                    return
                continue
            start_line_number, is_record = line_number, type(value) is str and COMPONENT in value
            if kind in ("end_map", "end_array"):
                (value, self._key, start_line_number), is_record = stack.pop(), True
                if kind == "end_array" and self._key == JOURNAL_MESSAGE_KEY:
                    value = _decode_byte_array(value)
            elif type(value) is Decimal:
                value = float(value)
            parent = stack[-1][0] if stack else []
            if type(parent) is dict:
                parent[self._key] = value
            elif is_record:  # in Loki's format, `parent[0]` is the timestamp of a line
                yield start_line_number, [*parent[:1], value] if type(value) is str else value
            else:
                parent.append(value)
            is_message = stack and stack[-1][1] == JOURNAL_MESSAGE_KEY
            if len(parent) > (_MAX_JOURNAL_MESSAGE_BYTES if is_message else _MAX_MEMBERS):
                yield line_number, parent.copy()
                parent.clear()


def detect_csv_delimiter(lines: list[str]) -> str | None:
    """Return the delimiter, if `lines` start a CSV table that has a message column."""
    if len(lines[0]) > 20_000 or lines[0][:1].isdigit():
        return None
    for delimiter in ",;\t|":
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t")
        with suppress(csv.Error):
            names = [name.strip() for name in next(rows, [])]
            is_header = all(map(_COLUMN_NAME.fullmatch, names))
            if is_header and any(map(_MESSAGE_COLUMN_NAME.fullmatch, names)):
                # An unrelated line may resemble a header, so the next rows must have its width.
                nonempty_rows = (row for row in rows if "".join(row).strip())
                matches = [len(row) == len(names) for row in islice(nonempty_rows, 5)]
                is_quoted = any(line.startswith('"') for line in lines)
                if 2 * sum(matches) >= len(matches) and (len(names) > 1 or is_quoted):
                    return delimiter
    return None


def split_row(line: str) -> list[str]:
    """Split a CSV row that has no header. The delimiter is the character adjacent to a quote."""
    match = re.search(r'([,;\t|]) ?"|"([,;\t|])(?! "")', line)
    delimiter = (match[1] or match[2]) if match else ","
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return []


def read_csv_records(
    file: str, first_line_number: int, lines: Iterable[str], delimiter: str
) -> Iterator[Record]:
    """Yield each row after the header as a dict, without the store's column name prefix."""
    csv.field_size_limit(_MAX_CELL_LENGTH)
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t")
    line_number = first_line_number
    try:
        names = [name.strip().lower().replace(" ", "_") for name in next(rows)]
        component = min((name for name in names if name.endswith("component")), key=len, default="")
        names = [name.removeprefix(component.removesuffix("component")) for name in names]
        line_number = first_line_number + rows.line_num
        for cells in rows:
            # An unquoted message that contains the delimiter spans the remaining cells.
            cells[len(names) - 1 :] = [delimiter.join(cells[len(names) - 1 :])]
            row = {name: cell for name, cell in zip(names, cells, strict=False) if cell}
            if delimiter == ";":  # such locales use a decimal comma
                for name in row.keys() & {"current_ms", "candidate_ms"}:
                    row[name] = row[name].replace(",", ".")
            if "paths" in row:
                with suppress(ValueError):
                    row["paths"] = parse_literal(row["paths"])
            yield line_number, row
            line_number = first_line_number + rows.line_num
    except csv.Error as error:
        raise CommandError(f"{file}, line {line_number}: invalid CSV ({error})") from None
