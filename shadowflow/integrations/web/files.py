"""Reads the file that a response sends, without reading, seeking or wrapping the live object."""

import io
from typing import Any, Self

from ..._context import get_context
from ..._values.introspection import get_class_key
from ..._values.tree import Body, Deferred, UnreadablePart
from .uploads import StreamOpener, create_opener

MAX_RESPONSE_BYTES = 32 * 2**20

# A subclass, or any other wrapper such as `GzipFile`, may transform the bytes.
_WRAPPED_FILE_ATTRIBUTES = {
    **dict.fromkeys(("gunicorn.FileWrapper", "wsgiref.FileWrapper"), "filelike"),
    **dict.fromkeys(("werkzeug.FileWrapper", "waitress.ReadOnlyFileBasedBuffer"), "file"),
    **dict.fromkeys(("django.File", "django.ContentFile"), "file"),
    **dict.fromkeys(("django.FieldFile", "django.ImageFieldFile"), "_file"),
    "tempfile._TemporaryFileWrapper": "file",
    "tempfile.SpooledTemporaryFile": "_file",
}


class ResponseFile:
    """The content of a file from its current position, which a shadow reads."""

    def __init__(self, open_stream: StreamOpener, offset: int) -> None:
        self._open_stream, self._offset = open_stream, offset

    @classmethod
    def find(cls, file: Any) -> Self | None:
        """Return None unless `file` is, or wraps, a seekable binary file or a `BytesIO`."""
        while attribute := _WRAPPED_FILE_ATTRIBUTES.get(get_class_key(type(file))):
            file = vars(file).get(attribute)
        is_buffered = type(file) in (io.BufferedReader, io.BufferedRandom)
        if type(file.raw if is_buffered else file) not in (io.FileIO, io.BytesIO) or file.closed:
            return None
        if type(file) is io.BufferedRandom:
            file.flush()
        open_stream = create_opener(file)
        return cls(open_stream, file.tell()) if open_stream else None

    def replace_body(self, response: dict[str, Any], length: object) -> dict[str, Any]:
        """Return `response` with the content as its body. `length` is its Content-Length."""
        empty_body = response["body"]
        max_size = MAX_RESPONSE_BYTES + 1
        size = min(int(str(length)), max_size) if str(length).isdecimal() else max_size

        def load_body() -> object:
            with self._open_stream() as stream:
                stream.seek(self._offset)
                data = stream.read(size)
            if len(data) < max_size:
                return Body(data, is_json=empty_body.is_json, encoding=empty_body.encoding)
            if shadow := get_context().shadow:
                shadow.drop_reason = "memory"
            return UnreadablePart(f"a file past the limit of {MAX_RESPONSE_BYTES >> 20} MiB")

        return response | {"body": Deferred(load_body)}
