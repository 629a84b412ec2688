"""Gives a shadow an upload's content, without reading or seeking the live file."""

import hashlib
import io
import os
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from ..._values.copy.copier import Copier
from ..._values.paths import declare_field_names
from ..._values.tree import Deferred, UnreadablePart
from .call_state import contain_state_errors, get_call_states

type StreamOpener = Callable[[], Any]

declare_field_names(["content_type", "sha256"])


class FileDescriptor:
    """A duplicate, which keeps a temporary file readable after the request has removed it."""

    def __init__(self, number: int) -> None:
        self.number = os.dup(number)
        weakref.finalize(self, os.close, self.number)

    def open_stream(self) -> io.BufferedReader[Any]:
        return io.BufferedReader(_PositionalReader(self))


class _PositionalReader(io.RawIOBase):
    """Reads with `pread`, because a duplicated descriptor shares the live file's position."""

    def __init__(self, descriptor: FileDescriptor) -> None:
        self.descriptor, self._position = descriptor, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = 0, self._position, os.fstat(self.descriptor.number).st_size
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = os.pread(self.descriptor.number, len(buffer), self._position)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def create_opener(stream: Any) -> StreamOpener | None:
    """Return a function that opens `stream`'s content, or None if it is closed or not a file."""
    if hasattr(stream, "rollover"):  # a `SpooledTemporaryFile`
        stream = vars(stream).get("_file", stream)
    if isinstance(stream, io.BufferedReader) and isinstance(stream.raw, _PositionalReader):
        return stream.raw.descriptor.open_stream
    try:
        if isinstance(stream, io.BytesIO):
            return partial(io.BytesIO, stream.getvalue())
        is_file = not isinstance(stream, io.TextIOBase) and stream.seekable()
        return FileDescriptor(stream.fileno()).open_stream if is_file else None
    except AttributeError, OSError, ValueError:
        return None


class _RetainedUploads(dict[int, tuple[object, StreamOpener | None]]):
    """By a stream's id: the stream, so that its id is not reused, and its opener."""


def retain_uploads(uploads: Iterable[Any], stream_attribute: str) -> None:
    """Keep newly parsed uploads readable, since the function may close them before it returns."""
    with contain_state_errors():
        for stream in [getattr(upload, stream_attribute, None) for upload in uploads]:
            entry = stream, create_opener(stream)
            for state in get_call_states():
                state.get_state(_RetainedUploads)[id(stream)] = entry


def _find_opener(stream: Any) -> StreamOpener | None:
    for state in get_call_states():
        if upload := state.get_state(_RetainedUploads).get(id(stream)):
            return upload[1]
    return create_opener(stream)


def copy_stream(copier: Copier, stream: Any, *, rewind: bool = False) -> Any:
    """Return a new stream of an upload's content, or a placeholder if that is unavailable."""
    if (copy := copier.get_copy(stream)) is not None:
        return copy
    if (open_stream := _find_opener(stream)) is None:
        return copier.create_placeholder(stream)
    copy = open_stream()
    if isinstance(copy, io.BytesIO):
        copier.count_retained_bytes(copy.seek(0, os.SEEK_END))
    copy.seek(0 if rewind or stream.closed else stream.tell())
    return copier.memoize(stream, copy)


def build_upload_data(upload: object, name: object, content_type: object, stream: Any) -> object:
    """Snapshot an upload that is part of a result. Its content is hashed in the shadow."""
    digest: object = UnreadablePart(f"{type(upload).__name__}, which is closed")
    if open_stream := create_opener(stream):
        digest = Deferred(lambda: hashlib.file_digest(open_stream(), "sha256").hexdigest())
    return {"name": name, "content_type": content_type, "sha256": digest}
