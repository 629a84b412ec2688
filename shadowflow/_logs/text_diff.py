"""Computes the unified diff of two long texts in linear time."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein, Prefix

ELLIPSIS = "…"
_CONTEXT_LINES = 2  # unchanged lines on each side of an edit
_MAX_LINE_LENGTH = 240
_WINDOW_LINES = 5000  # lines that are aligned at a time
_ANCHOR_LINES = 3  # consecutive equal lines that confirm an alignment
_NO_NEWLINE_MARKER = "\n\\ No newline at end of text"

type _Row = tuple[str, str, int]
"""A diff row's marker, its line, and the offset in that line that truncation must preserve."""

find_first_difference = Prefix.similarity  # the length of the common prefix


class _Edit(NamedTuple):
    """Line indexes in the old text, and those of their replacement in the new text."""

    old: range
    new: range


def truncate_text(text: str, width: int, offset: int = 0) -> str:
    """Keep `width` characters around `offset`, with an ellipsis at each truncated end."""
    if len(text) <= width:
        return text
    start = max(min(offset - width // 3, len(text) - width), 0)
    end = start + width
    return ELLIPSIS * (start > 0) + text[start:end] + ELLIPSIS * (end < len(text))


def format_unified_diff(old: str, new: str, max_length: int) -> tuple[str, bool]:
    """Return a diff of about `max_length` characters at most, and whether it is truncated."""
    mark_ending = old.endswith("\n") != new.endswith("\n")
    old_lines, new_lines = _split_lines(old, mark_ending), _split_lines(new, mark_ending)
    rows: list[str] = []
    is_truncated = False
    for marker, line, offset in _generate_rows(old_lines, new_lines, max_length):
        if max_length < 0:
            return "\n".join([*rows, ELLIPSIS]), True
        rows.append(marker + truncate_text(line, _MAX_LINE_LENGTH, offset))
        is_truncated |= marker == ELLIPSIS or (marker != " " and len(line) > _MAX_LINE_LENGTH)
        max_length -= len(rows[-1]) + 1
    return "\n".join(rows), is_truncated


def _split_lines(text: str, mark_ending: bool) -> list[str]:
    lines = text.split("\n") if "\n" in text else [text]  # `in` is much faster than `split`
    if not lines[-1]:
        lines.pop()
    elif mark_ending:
        lines[-1] += _NO_NEWLINE_MARKER
    return lines


def _find_edits(old: list[str], new: list[str]) -> Iterator[_Edit]:
    """Yield the runs of changed lines. Alignment is O(lines * edits), so it works in windows."""
    if len(old) == len(new) == 1 and old != new:  # avoids hashing a line of several megabytes
        yield _Edit(range(1), range(1))
        return
    i = j = 0
    while i < len(old) or j < len(new):
        windows = old[i : i + _WINDOW_LINES], new[j : j + _WINDOW_LINES]
        opcodes = Levenshtein.opcodes(*windows, score_hint=32).as_list()
        if i + _WINDOW_LINES < len(old) or j + _WINDOW_LINES < len(new):
            # Edits after the last anchor may be artifacts of the window boundary.
            lengths = [(end - start) * (tag == "equal") for tag, start, end, _, _ in opcodes]
            anchors = [index for index, length in enumerate(lengths) if length >= _ANCHOR_LINES]
            opcodes = opcodes[: anchors[-1] + 1] if anchors else opcodes
        for is_equal, group in groupby(opcodes, lambda opcode: opcode[0] == "equal"):
            if not is_equal:
                run = list(group)
                old_range = range(i + run[0][1], i + run[-1][2])
                yield _Edit(old_range, range(j + run[0][3], j + run[-1][4]))
        i, j = i + opcodes[-1][2], j + opcodes[-1][4]


def _group_hunks(edits: Iterator[_Edit], max_rows: int) -> Iterator[list[_Edit]]:
    """Group edits whose contexts overlap. Stop after a hunk that exceeds `max_rows`."""
    hunk: list[_Edit] = []
    for edit in edits:
        if hunk and edit.old.start - hunk[-1].old.stop > 2 * _CONTEXT_LINES:
            yield hunk
            hunk = []
        hunk.append(edit)
        if edit.old.stop - hunk[0].old.start + edit.new.stop - hunk[0].new.start > 2 * max_rows:
            break
    if hunk:
        yield hunk


def _generate_rows(old: list[str], new: list[str], max_length: int) -> Iterator[_Row]:
    for hunk in _group_hunks(_find_edits(old, new), max_length):
        first, last = hunk[0], hunk[-1]
        before = min(_CONTEXT_LINES, first.old.start)
        after = min(_CONTEXT_LINES, len(old) - last.old.stop)
        old_range = range(first.old.start - before, last.old.stop + after)
        new_range = range(first.new.start - before, last.new.stop + after)
        ranges = [f"{lines.start + bool(lines)},{len(lines)}" for lines in (old_range, new_range)]
        yield "@@ ", "-{} +{} @@".format(*ranges), 0
        index = old_range.start
        for edit in hunk:
            yield from ((" ", line, 0) for line in old[index : edit.old.start])
            removed = old[edit.old.start : edit.old.stop]
            added = new[edit.new.start : edit.new.stop]
            yield from _generate_changed_rows("-", removed, added, max_length // 2)
            yield from _generate_changed_rows("+", added, removed, max_length // 2)
            index = edit.old.stop
        yield from ((" ", line, 0) for line in old[index : old_range.stop])


def _generate_changed_rows(
    marker: str, lines: list[str], other_lines: list[str], max_length: int
) -> Iterator[_Row]:
    """Yield one side of an edit. It stops at `max_length`, so that the other side also fits."""
    for index, line in enumerate(lines):
        if max_length < 0:
            yield ELLIPSIS, "", 0
            return
        needs_offset = len(line) > _MAX_LINE_LENGTH and index < len(other_lines)
        yield marker, line, find_first_difference(line, other_lines[index]) if needs_offset else 0
        max_length -= min(len(line), _MAX_LINE_LENGTH) + 2
