"""Decodes a message body: its Content-Encoding, then JSON or text."""

import io
import json
import zlib
from collections.abc import Callable
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
lazy from compression import zstd
lazy from gzip import GzipFile

lazy import brotli

from .limits import MAX_DECOMPRESSED_BYTES
from .paths import LimitError, UnreadableError

_EXACT_CONTEXT = Context(MAX_PREC, Emin=MIN_EMIN, Emax=MAX_EMAX)

type _Decompressed = tuple[bytes, bool]
"""The output, which stops soon after the limit, and whether the input was one complete stream."""


def _read_compressed_file(file: io.BufferedIOBase) -> _Decompressed:
    output = io.BytesIO()
    try:
        while output.tell() <= MAX_DECOMPRESSED_BYTES and (chunk := file.read1(2**16)):
            output.write(chunk)
    except EOFError:
        return output.getvalue(), False
    return output.getvalue(), True


def _decompress_deflate(data: bytes) -> _Decompressed:
    has_header = data[0] & 15 == 8 and int.from_bytes(data[:2]) % 31 == 0  # servers send either
    stream = zlib.decompressobj(zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS)
    output = stream.decompress(data, MAX_DECOMPRESSED_BYTES + 1)
    return output, stream.eof and not stream.unused_data


def _decompress_brotli(data: bytes) -> _Decompressed:
    try:
        stream = brotli.Decompressor()
    except ImportError:
        remedy = "install shadowflow[compression]"
        raise UnreadableError("a body in br", has_path=False, remedy=remedy) from None
    output = stream.process(data, output_buffer_limit=MAX_DECOMPRESSED_BYTES + 1)
    return output, stream.is_finished()


def _decompress_gzip(data: bytes) -> _Decompressed:
    return _read_compressed_file(GzipFile(fileobj=io.BytesIO(data)))


_DECOMPRESSORS: dict[str, Callable[[bytes], _Decompressed]] = {
    "": lambda data: (data, True),
    "identity": lambda data: (data, True),
    "gzip": _decompress_gzip,
    "x-gzip": _decompress_gzip,
    "deflate": _decompress_deflate,
    "br": _decompress_brotli,
    "zstd": lambda data: _read_compressed_file(zstd.ZstdFile(io.BytesIO(data))),
}


def decompress(data: bytes, encoding: str, *, allow_truncated: bool = False) -> bytes | None:
    """Undo `encoding`, a Content-Encoding header. None if it is unknown or `data` is invalid.

    With `allow_truncated`, the start of a stream is decoded as far as it goes.
    Raises `UnreadableError` if the output exceeds the limit, or if brotli is not installed.
    """
    for name in reversed(encoding.lower().split(",")):
        try:
            output, is_complete = _DECOMPRESSORS[name.strip()](data)
        except UnreadableError, MemoryError:
            raise
        except Exception:  # each library raises a different class
            return None
        if output is not data and len(output) > MAX_DECOMPRESSED_BYTES:
            cause = f"a compressed body past the limit of {MAX_DECOMPRESSED_BYTES >> 20} MiB"
            raise LimitError(cause).with_remedy()
        if not (is_complete or allow_truncated):
            return None
        data = output
    return data


def _parse_number(text: str) -> float | Decimal:
    number = float(text)
    if len(text) < 16 and "e" not in text and "E" not in text:  # a float holds 15 digits exactly
        return number
    try:
        exact = _EXACT_CONTEXT.normalize(Decimal(text))
    except ArithmeticError:
        raise ValueError("the exponent of a JSON number is out of range") from None
    return number if Decimal(repr(number)) == exact else exact


def parse_json(data: bytes | str) -> object:
    """Like `json.loads`, except that a number is a `Decimal` if a float would lose digits."""
    return json.loads(data, parse_float=_parse_number)


def decode_text(data: bytes) -> str | bytes:
    """Return `data` as text if it is UTF-8, and otherwise unchanged."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data
