"""Detects the format of each log or export, and reads its events in batches."""

import json
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from itertools import batched, chain
from operator import itemgetter

from .._comparison import COMPONENT
from ._events import COMPARISON, OUTCOMES, Event, get_timestamp, parse_events, validate_event
from ._exports import (
    JOURNAL_MESSAGE_KEY,
    JsonDocumentParser,
    Record,
    decode_journal_line,
    detect_csv_delimiter,
    read_csv_records,
    split_row,
)
from ._files import Block, FileWrapper, open_files

type Batch = list[tuple[int, Event | None]]
"""Line numbers and events. None is a shadowflow event that cannot be parsed."""
type FallbackParser = Callable[[str], list[Event | None]]

_QUOTED_COMPARISON = f'"{COMPARISON}"'
_DOCKER_PREFIX = '{"log":'
_OPENING_BRACKETS = frozenset("[{")
_MAX_HEADER_LINE = 20  # some stores write a title or the query above a CSV header


def read_events(
    options: Namespace, wrap: FileWrapper | None = None, fallback: FallbackParser | None = None
) -> Iterator[tuple[str, Batch]]:
    """Yield file names and batches from `options.logs`, filtered by `--flow` and `--milestone`.

    `fallback` parses the lines and records that contain no event.
    """
    filters = {"instance": options.flow, "milestone": options.milestone}
    for file, blocks in open_files(options.logs, wrap):
        for batch in _FileReader(file, fallback).read_batches(blocks):
            for field, expected in filters.items():
                if expected is not None:
                    batch = [(n, e) for n, e in batch if not e or e.get(field) == expected]
            yield file, batch


def describe_input(options: Namespace) -> str:
    return "for that flow and milestone " * bool(options.flow or options.milestone) + "in the input"


class _FileReader:
    def __init__(self, file: str, fallback: FallbackParser | None) -> None:
        self._file, self._fallback = file, fallback
        self._document: JsonDocumentParser | None = None
        self._document_has_events = False
        self._last_timestamp: object = None

    def read_batches(self, blocks: Iterator[Block]) -> Iterator[Batch]:
        is_continuation, last_line_number = False, 0
        for block in blocks:
            if csv_records := self._detect_csv(block, blocks):
                for records in batched(csv_records, 200, strict=False):
                    yield self._fill_timestamps(self._parse_records(records))
                return
            last_chars = {line.rstrip()[-1:] for line in block.lines}
            if self._document or block.is_partial or last_chars & _OPENING_BRACKETS:
                yield self._fill_timestamps(self._parse_mixed_block(block, is_continuation))
            else:
                yield self._parse_plain_block(block)
            is_continuation = block.is_partial
            last_line_number = block.first_line_number + len(block.lines) - 1
        yield self._close_document(last_line_number)

    def _detect_csv(self, block: Block, next_blocks: Iterator[Block]) -> Iterator[Record] | None:
        """If `block` has a CSV header, return the records of the rest of the file."""
        if self._document or block.first_line_number > _MAX_HEADER_LINE:
            return None
        for index, line in enumerate(block.lines[:_MAX_HEADER_LINE]):
            if COMPONENT in line or line.strip() in _OPENING_BRACKETS:
                return None
            if delimiter := detect_csv_delimiter(block.lines[index : index + 50]):
                blocks = chain([block._replace(lines=block.lines[index:])], next_blocks)
                texts = (text + "\n" * (not b.is_partial) for b in blocks for text in b.lines)
                line_number = block.first_line_number + index
                return read_csv_records(self._file, line_number, texts, delimiter)
        return None

    def _parse_plain_block(self, block: Block) -> Batch:
        """Parse independent lines. Decoding the JSON comparisons in one call halves the time."""
        lines = list(enumerate(block.lines, block.first_line_number))
        is_docker = block.lines[0].startswith(_DOCKER_PREFIX)
        batch = _decode_comparisons(_unwrap_docker_lines(lines) if is_docker else lines)
        if len(batch) == len(lines):
            return batch
        decoded_line_numbers = set(map(itemgetter(0), batch))
        others = [
            (line_number, event)
            for line_number, line in lines
            if line_number not in decoded_line_numbers
            and (self._fallback or "shadow" in line or JOURNAL_MESSAGE_KEY in line)
            for event in self._parse_line(line)
        ]
        return self._fill_timestamps(sorted(batch + others, key=itemgetter(0))) if others else batch

    def _parse_mixed_block(self, block: Block, is_continuation: bool) -> Batch:
        """Parse lines of which some may belong to a multi-line JSON document."""
        batch: Batch = []
        for line_number, line in enumerate(block.lines, block.first_line_number):
            if not (self._document or is_continuation) and _starts_document(line, block.is_partial):
                self._document, self._document_has_events = JsonDocumentParser(line_number), False
            is_continuation = False
            if document := self._document:
                records = document.feed(line_number, line if block.is_partial else line + "\n")
                if not (document.is_invalid and "shadow" in line):  # otherwise, it is a log line
                    batch += (events := self._parse_records(records))
                    self._document_has_events |= bool(events)
                    if not (document.is_open or (block.is_partial and not document.is_invalid)):
                        batch += self._close_document(line_number)
                    continue
                batch += self._close_document(line_number)
            batch += [(line_number, event) for event in self._parse_line(line)]
        return batch

    def _close_document(self, line_number: int) -> Batch:
        document, self._document = self._document, None
        if document is None or not (unclosed_records := document.close()):
            return []
        # A bracket in an unrelated line also starts a document, but one that ends in two lines.
        is_short = line_number - document.first_line_number in (1, 2)
        is_export = self._document_has_events and not is_short
        return self._parse_records(unclosed_records) or ([(line_number, None)] if is_export else [])

    def _parse_line(self, line: str) -> list[Event | None]:
        line = decode_journal_line(line)
        record = split_row(line) if '""shadow-flow""' in line else line  # a quoted CSV cell
        events = parse_events(record) if "shadow" in line else []
        return self._fallback(line) or events if self._fallback and not any(events) else events

    def _parse_records(self, records: Iterable[Record]) -> Batch:
        batch: Batch = []
        for line_number, record in records:
            events = parse_events(record)
            if self._fallback and not any(events):
                events = self._fallback(repr(record)) or events
            batch += [(line_number, event) for event in events]
        return batch

    def _fill_timestamps(self, batch: Batch) -> Batch:
        """Give a truncated line that has no timestamp that of the previous event."""
        for _, event in batch:
            if event and event.get("timestamp"):
                self._last_timestamp = event["timestamp"]
            elif event:
                event["timestamp"] = self._last_timestamp if event.get("is_truncated") else None
        return batch


def _starts_document(line: str, is_partial: bool) -> bool:
    text = line.strip()
    is_unclosed = is_partial or (text[-1:] in _OPENING_BRACKETS and "shadow" not in text)
    return text[:1] in _OPENING_BRACKETS and is_unclosed


def _unwrap_docker_lines(lines: list[tuple[int, str]]) -> list[tuple[int, str]]:
    lines = [pair for pair in lines if COMPARISON in pair[1]]
    try:
        wrappers = json.loads("[" + ",".join(map(itemgetter(1), lines)) + "]")
        return [(n, data["log"].rstrip()) for (n, _), data in zip(lines, wrappers, strict=True)]
    except ValueError, TypeError, KeyError, AttributeError, RecursionError:
        return []


def _decode_comparisons(lines: list[tuple[int, str]]) -> Batch:
    """Return the valid comparisons that are one JSON object, after an optional prefix."""
    lines = [pair for pair in lines if _QUOTED_COMPARISON in pair[1] and pair[1][-1] == "}"]
    try:
        events = json.loads("[" + ",".join([line[line.find("{") :] for _, line in lines]) + "]")
        return [
            (line_number, event)
            for (line_number, _), event in zip(lines, events, strict=True)
            if (
                event.get("event") == COMPARISON
                and "timestamp" in event
                and event.get("outcome") in OUTCOMES
                and type(event.get("instance")) is type(event.get("milestone", "")) is str
            )
            or _normalize_comparison(event)
        ]
    except ValueError, TypeError, AttributeError, RecursionError:
        return []


def _normalize_comparison(event: Event) -> Event | None:
    """Restore the keys `event` and `timestamp` of a comparison that has other names for them."""
    if COMPARISON not in event.values() or not (timestamp := get_timestamp(event)):
        return None
    event.update(event=COMPARISON, timestamp=timestamp)
    return validate_event(event)
