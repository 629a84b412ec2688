"""Parses a request body, so that a difference has a path and formatting is not compared."""

from contextlib import suppress
from email.message import Message
from email.parser import HeaderParser
from urllib.parse import parse_qsl

from ..._values.decoding import decode_text, decompress, parse_json
from ..._values.limits import MAX_DECOMPRESSED_BYTES
from ..._values.paths import LimitError
from ..media_types import format_content_type, parse_content_type
from ..web.messages import group_by_name

_TOO_LARGE = (
    f"a compressed HTTP body past the limit of {MAX_DECOMPRESSED_BYTES >> 20} MiB; "
    "wrap the request in effects.reads or effects.writes"
)
_MEDIA_TYPES = {
    "json": "application/json",
    "form": "application/x-www-form-urlencoded",
    "multipart": "multipart/form-data",
}


def decompress_body(body: bytes, encoding: str, *, allow_truncated: bool = False) -> bytes | None:
    try:
        return decompress(body, encoding, allow_truncated=allow_truncated)
    except LimitError:  # its remedy, `normalize`, applies only to a result
        raise LimitError(_TOO_LARGE) from None


def parse_body(body: bytes, content_type: str, encoding: str) -> dict[str, object]:
    """Return the `body` and its `format`, which distinguishes JSON from a form with equal data.

    The result has a `content_type` unless the format implies it, and an `encoding` if that was not
    decoded.
    """
    decoded = decompress_body(body, encoding)
    content: dict[str, object] = {} if decoded is not None else {"encoding": encoding}
    header = parse_content_type(content_type)
    body_format, content["body"] = _parse_data(body if decoded is None else decoded, header)
    content_type = content_type and format_content_type(header, "boundary")
    bare_type = content_type.removesuffix("; charset=utf-8")
    # urllib labels any body as a form, and a session may send its Content-Type without a body.
    unspecific_types = [_MEDIA_TYPES["form"]] if body else _MEDIA_TYPES.values()
    if body_format != "form" and bare_type in unspecific_types:
        content_type = bare_type = ""
    if bare_type != _MEDIA_TYPES.get(body_format or "", ""):
        content["content_type"] = content_type
    return content | {"format": body_format}


def _parse_data(body: bytes, header: Message) -> tuple[str | None, object]:
    if not body:
        return None, None
    media_type, boundary = header.get_content_type(), header.get_boundary("").encode()
    with suppress(ValueError, RecursionError):
        if media_type.endswith("json") or body[:64].lstrip().startswith((b"{", b"[")):
            return "json", parse_json(body)
    with suppress(ValueError):
        if media_type == _MEDIA_TYPES["form"]:
            pairs = parse_qsl(body.decode(), True, strict_parsing=True, errors="strict")
            return "form", group_by_name(pairs)
        if media_type == _MEDIA_TYPES["multipart"] and boundary:
            _, *parts, end = (b"\r\n" + body).split(b"\r\n--" + boundary)
            if end.strip() == b"--":
                return "multipart", group_by_name(map(_parse_part, parts))
    return "raw", decode_text(body.replace(b"--" + boundary, b"--BOUNDARY") if boundary else body)


def _parse_part(part: bytes) -> tuple[str, object]:
    head, content = part.split(b"\r\n\r\n", 1)
    parsed = HeaderParser().parsestr(head.decode().lstrip())
    name, filename = str(parsed.get_param("name", "", "content-disposition")), parsed.get_filename()
    default_type = "text/plain" if filename is None else "application/octet-stream"
    headers = {
        key.lower(): value
        for key, value in parsed.items()
        if key.lower() not in ("content-disposition", "content-length") and value != default_type
    }
    if filename is None and not headers:
        return name, decode_text(content)
    return name, {"filename": filename, "content": decode_text(content), "headers": headers}
