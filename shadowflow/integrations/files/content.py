"""Captures a file's content. The caller's thread reads only a small file."""

import hashlib
import io
import os
from functools import cached_property
from typing import Any

from ..._values.copy.copier import share_original
from ..._values.limits import MAX_TEXT_BYTES
from ..._values.paths import UnreadableError, declare_field_names
from ..._values.registry import TypeHandler, registry
from ..._values.tree import Body
from .locks import LockSafeDescriptor

MAX_COPIED_BYTES = 2 * 2**20
_REMEDY = "wrap the call in effects.reads or effects.writes"

declare_field_names(["content", "sha256", "size"])


def create_content_error(cause: str) -> UnreadableError:
    return UnreadableError(f"a file {cause}", has_path=False, remedy=_REMEDY)


class LargeFile:
    """A file that is held open, so that a shadow can read it even after a rename or a deletion."""

    def __init__(self, number: int) -> None:
        self._descriptor = LockSafeDescriptor(number)
        self.size, _ = self._version = self._get_version()

    def _get_version(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor.number)
        return status.st_size, status.st_mtime_ns

    def open_stream(self, max_bytes: float = MAX_TEXT_BYTES) -> io.BufferedReader[Any]:
        if self.size > max_bytes:
            raise create_content_error(f"past the limit of {MAX_TEXT_BYTES >> 20} MiB")
        if self._get_version() != self._version:
            raise create_content_error(f"above {MAX_COPIED_BYTES >> 20} MiB that was overwritten")
        return self._descriptor.open_stream()

    @cached_property
    def sha256(self) -> str:
        return hashlib.file_digest(self.open_stream(), "sha256").hexdigest()


type Content = bytes | LargeFile

registry.register(
    {
        LargeFile: TypeHandler(
            copy=share_original, serialize=lambda serializer, _: serializer.omit_value(LargeFile)
        )
    }
)


def get_raw_stream(stream: Any) -> Any:
    buffer = getattr(stream, "buffer", stream)
    return getattr(buffer, "raw", buffer)


def capture_content(stream: Any, max_read_bytes: int = MAX_COPIED_BYTES) -> Content:
    """Return all of `stream`'s content, and leave its position unchanged."""
    if isinstance(stream, io.BytesIO | io.StringIO):
        return encode_text(stream.getvalue())
    if isinstance(raw := get_raw_stream(stream), io.FileIO) and raw.readable():
        stream.flush()
        if (size := os.fstat(raw.fileno()).st_size) > MAX_COPIED_BYTES:
            return LargeFile(raw.fileno())
        return os.pread(raw.fileno(), size, 0)
    if not stream.seekable():
        raise create_content_error("that is not seekable")
    position, content = stream.tell(), bytearray()
    try:
        stream.seek(0)
        while chunk := stream.read(MAX_COPIED_BYTES):
            content += encode_text(chunk)
            if len(content) > max_read_bytes:
                raise create_content_error(f"above {max_read_bytes >> 20} MiB with no descriptor")
    finally:
        stream.seek(position)
    return bytes(content)


def encode_text(data: Any) -> bytes:
    return data.encode() if isinstance(data, str) else bytes(data)


def open_content(content: Content, max_bytes: float = MAX_TEXT_BYTES) -> io.BufferedIOBase:
    return io.BytesIO(content) if isinstance(content, bytes) else content.open_stream(max_bytes)


def describe_content(content: Content) -> object:
    """Return what is compared: a small file's text or bytes, or a large file's size and hash."""
    if not isinstance(content, bytes):
        return {"size": content.size, "sha256": content.sha256}
    if len(content) > MAX_COPIED_BYTES:
        return {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    return Body(content, is_json=False)
