"""Formats logged text for a terminal, and reports the command's errors."""

import re
import sys
from collections.abc import Iterator, Sequence

_INDEX_OR_STRING = re.compile(r'("(?:[^"\\]|\\.)*")|\[[0-9]+\]')


class CommandError(Exception):
    """Ends the command with status 2. The message is one line that names the cause."""


def print_error(message: str) -> None:
    print(f"shadowflow: {escape_unprintable(message)}", file=sys.stderr)


def escape_unprintable(text: str) -> str:
    """Escape control codes, bidirectional marks and lone surrogates."""
    if text.isprintable():
        return text
    return "".join([char if char.isprintable() else ascii(char)[1:-1] for char in text])


def fold_indexes(path: str) -> str:
    """Convert `$.items[3].price` to `$.items[*].price`."""
    return _INDEX_OR_STRING.sub(lambda match: match[1] or "[*]", path)


def truncate_lines(lines: Sequence[str], max_length: int) -> Iterator[str]:
    """Yield lines until they exceed `max_length` characters, then the count of omitted lines."""
    for index, line in enumerate(lines):
        if max_length < 0:
            yield f"… {len(lines) - index:,} more lines"
            return
        max_length -= len(line) + 1
        yield line
