"""Reads blocks of lines from plain or gzipped files, or from standard input."""

import codecs
import gzip
import io
import json
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, BinaryIO, NamedTuple

from .._terminal import CommandError, print_error

type FileWrapper = Callable[[BinaryIO], BinaryIO]

_BLOCK_BYTES = 2**17  # small enough that a parsed block stays in the CPU cache
_MAX_LINE_LENGTH = 2**20  # a longer line is an export or unrelated, and is read in parts
_BYTE_ORDER_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


class Block(NamedTuple):
    first_line_number: int
    lines: list[str]
    is_partial: bool = False  # it has one line, which continues in the next block


def open_files(paths: list[str], wrap: FileWrapper | None) -> Iterator[tuple[str, Iterator[Block]]]:
    """Yield each file's name and blocks. `wrap` is applied to each file, to track progress."""
    for path in paths:
        if path != "-":
            os.stat(path)  # report a missing file before a long read
    for path in paths or ["-"]:
        name = "<stdin>" if path == "-" else path
        with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
            yield name, _read_blocks(name, wrap(file) if wrap else file)


def _read_blocks(name: str, file: Any) -> Iterator[Block]:
    buffered = file if hasattr(file, "peek") else io.BufferedReader(file)
    stream = gzip.GzipFile(fileobj=buffered) if buffered.peek(2)[:2] == b"\x1f\x8b" else buffered
    line_number, remainder = 1, ""
    try:
        head = stream.peek(4)[:4]
        encoding = json.detect_encoding(head) if head.startswith(_BYTE_ORDER_MARKS) else "utf-8-sig"
        decoder = io.IncrementalNewlineDecoder(
            codecs.getincrementaldecoder(encoding)("replace"), translate=True
        )
        # `read1` returns the available bytes without waiting for more, so that `tail -f` works.
        while data := stream.read1(_BLOCK_BYTES):
            *lines, remainder = (remainder + decoder.decode(data)).split("\n")
            if lines:
                yield Block(line_number, lines)
                line_number += len(lines)
            if len(remainder) > _MAX_LINE_LENGTH:
                yield Block(line_number, [remainder], is_partial=True)
                remainder = ""
        remainder += decoder.decode(b"", final=True)
    except EOFError:  # the archive was copied while it was being written
        print_error(f"{name}: the gzip data is truncated after line {line_number - 1}")
    except (zlib.error, gzip.BadGzipFile) as error:
        raise CommandError(f"{name}: corrupt gzip data ({error})") from None
    yield Block(line_number, [remainder])
