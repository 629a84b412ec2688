"""Copies and snapshots of HTTP requests and responses, for any framework."""

import io
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any
lazy from email.utils import parsedate_to_datetime
lazy from wsgiref.util import FileWrapper

from ..._values.copy.copier import Copier, NotDataError
from ..._values.paths import UnreadableError
from ..._values.scalars import JSON_SCALARS
from ..._values.tree import Body
from .bodies import RecordedBody

# All frameworks' responses have this name in a snapshot, so that one can replace another.
RESPONSE_TYPE_NAME = "Response"
_STREAMING_REMEDY = "return the response as the whole result, with a synchronous iterator"
_OMITTED_HEADERS = frozenset({"Date", "Content-Length", "Set-Cookie"})


def copy_environ(copier: Copier, environ: dict[str, Any]) -> dict[str, Any]:
    """Copy the data in `environ`. Its streams and sockets belong to the live request."""
    copy = environ.copy()
    for key in [key for key, value in copy.items() if type(value) not in JSON_SCALARS]:
        value = copy.pop(key)
        if type(value) in (dict, list, tuple, bytes):
            with suppress(NotDataError):
                copy[key] = copier.copy_data(value)
    copy["wsgi.input"] = RecordedBody(copy).open_stream()
    copy["wsgi.errors"] = io.StringIO()
    if "wsgi.file_wrapper" in environ:
        copy["wsgi.file_wrapper"] = FileWrapper
    copier.memoize(environ, copy)
    return copy


def group_by_name(pairs: Iterable[tuple[str, object]]) -> dict[str, object]:
    """Convert `pairs` to a dict, in which a repeated name maps to a list of its values."""
    fields: dict[str, list[object]] = {}
    for name, value in pairs:
        fields.setdefault(name, []).append(value)
    return {name: values if len(values) > 1 else values[0] for name, values in fields.items()}


def parse_cookie(header: str) -> tuple[str, dict[str, str]]:
    (name, _, value), *parts = (part.strip().partition("=") for part in header.split(";"))
    attributes = {key.lower(): attribute for key, _, attribute in parts}
    if "max-age" in attributes:  # the frameworks compute `expires` from it and the clock
        attributes.pop("expires", None)
    elif "expires" in attributes:
        with suppress(ValueError):  # ISO text is compared as a reading of the clock
            attributes["expires"] = parsedate_to_datetime(attributes["expires"]).isoformat()
    return name, {**attributes, "value": value}


def build_response_data(
    status: int,
    headers: Iterable[tuple[str, str]],
    body: object,
    cookie_masks: Mapping[str, str] = frozendict(),
) -> dict[str, Any]:
    """Return a response as data. `body` is its bytes, or the data that will be rendered."""
    pairs = [(name.title(), value) for name, value in headers]
    cookies = [parse_cookie(value) for name, value in pairs if name == "Set-Cookie"]
    for _, cookie in cookies:
        cookie["value"] = cookie_masks.get(cookie["value"], cookie["value"])
    fields = group_by_name(pair for pair in pairs if pair[0] not in _OMITTED_HEADERS)
    if "max-age" in str(fields.get("Cache-Control")):  # it overrides `Expires`, as in a cookie
        fields.pop("Expires", None)
    if type(body) is bytes:
        media_type = str(fields.get("Content-Type")).partition(";")[0].strip().lower()
        is_json = media_type.endswith(("/json", "+json"))
        body = Body(body, is_json=is_json, encoding=str(fields.get("Content-Encoding", "")))
    return {"status": status, "headers": fields, "cookies": group_by_name(cookies), "body": body}


def create_streaming_error(response: object, remedy: str = _STREAMING_REMEDY) -> UnreadableError:
    return UnreadableError(f"{type(response).__name__}, which streams its body", remedy=remedy)


def snapshot_environ(environ: dict[str, Any]) -> dict[str, Any]:
    """Snapshot a request that is part of a result, such as an attribute of a view."""
    keys = {"method": "REQUEST_METHOD", "path": "PATH_INFO", "query": "QUERY_STRING"}
    return {name: environ.get(key) for name, key in keys.items()}
