"""Serializes a request with surrogates for its credentials, and rebuilds its environ."""

import io
import json
import re
from base64 import b64decode, b64encode
from collections.abc import Iterable
from contextlib import suppress
from typing import Any
from urllib.parse import quote_plus, unquote_plus, urlencode

from ..._recording.redaction import contains_credential, is_credential_name, redact_url
from ..._recording.surrogates import replace_credentials, replace_secret
from ..._values.copy.copier import Copier
from ..._values.serialize.codec import Serializer
from ..._values.serialize.rows import get_row_serializer
from .bodies import RecordedBody, ReplayStream
from .uploads import copy_stream

type Upload = tuple[str, str, str, Any]  # field name, file name, content type and stream

_REDACTED = "redacted"
_TOKEN_TEXT = re.compile(r"[\w+/-]{16}|(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{6}", re.IGNORECASE)
_AUTHORIZATION = re.compile(r"([A-Za-z-]{1,20} )(\S.*)")
_PART_NAME = re.compile(rb'\bname="?([^";\r]*)', re.IGNORECASE)
_MAX_UPLOAD_BYTES = 128 * 1024  # half of the largest payload
_BOUNDARY = "shadowflow-4f6c1d0b9a7e4c52"
_NO_BODY = "the shadow read a request body that is not in the case: it was unread, or too large"
_ENVIRON_KEYS = {
    "method": "REQUEST_METHOD",
    "scheme": "wsgi.url_scheme",
    "server": "SERVER_NAME",
    "port": "SERVER_PORT",
    "client": "REMOTE_ADDR",
    "user": "REMOTE_USER",
    "root": "SCRIPT_NAME",
    "path": "PATH_INFO",
    "content_type": "CONTENT_TYPE",
}


def serialize_row(serializer: Serializer, row: Any) -> Any:
    """Serialize an ORM row with surrogates for the text of its credential columns."""
    copy: Any = object.__new__(type(row))
    for name, value in vars(row).copy().items():
        # Narrower than `is_credential_name`: a column such as `key` is usually data.
        is_secret_name = contains_credential(name) or name.lower().endswith("token")
        is_credential = type(value) in (str, bytes) and is_secret_name
        vars(copy)[name] = replace_secret(value) if is_credential else value
    return get_row_serializer(type(row))(serializer, copy)  # type: ignore[misc]


def redact_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """Redact the credentials among the attributes that middleware added to a request."""
    return {
        name: _redact_attribute(value) if is_credential_name(name) else value
        for name, value in attributes.items()
    }


def _redact_attribute(value: object) -> object:
    return replace_secret(value) if type(value) in (str, bytes, bool, type(None)) else _REDACTED


def _redact_fields(fields: Iterable[tuple[str, str]]) -> list[list[str]]:
    return [[name, replace_credentials(value, is_credential_name(name))] for name, value in fields]


def _redact_query(query: str) -> str:
    """`query` is Latin-1 text, as in an environ. Only its credential parameters change."""
    fields = query.split("&")
    for index, field in enumerate(fields):
        name, _, value = field.partition("=")
        if value and is_credential_name(unquote_plus(name)):
            fields[index] = f"{name}={quote_plus(replace_secret(unquote_plus(value)))}"
    return "&".join(fields)


def _redact_cookie(cookie: str) -> str:
    """An application chooses its cookies' names, so any value that resembles a token counts."""
    name, separator, value = cookie.partition("=")
    if not separator:
        name, value = "", name
    is_secret_name = is_credential_name(name, is_header=True) or name.lower().endswith("sid")
    if is_secret_name or _TOKEN_TEXT.search(value):
        value = replace_secret(value.strip('"'))
    return name + separator + value


def _redact_header(key: str, value: str) -> str:
    if key == "HTTP_COOKIE":
        return ";".join(map(_redact_cookie, value.split(";")))
    if not is_credential_name(key, is_header=True):
        return redact_url(value, lambda text: quote_plus(replace_secret(unquote_plus(text))))
    match = _AUTHORIZATION.fullmatch(value) if key.endswith("AUTHORIZATION") else None
    scheme, secret = match.groups() if match else ("", value)
    if scheme.lower() == "basic ":
        with suppress(ValueError):
            user, password = b64decode(secret).decode().split(":", 1)
            user = user if password else replace_secret(user)  # an API key, without a password
            surrogate = b64encode(f"{user}:{replace_secret(password)}".encode()).decode()
            return scheme + replace_secret(secret, surrogate)  # type: ignore[no-any-return]
    return scheme + replace_secret(secret)  # type: ignore[no-any-return]


def _redact_part(part: bytes) -> bytes:
    head, separator, content = part.partition(b"\r\n\r\n")
    if (name := _PART_NAME.search(head)) and is_credential_name(name[1].decode("latin-1")):
        content = replace_secret(content.removesuffix(b"\r\n").decode(errors="replace")).encode()
        content += b"\r\n"
    return head + separator + content


def redact_body(body: bytes, content_type: str) -> bytes:
    """Redact a form or JSON body. One that has no credentials is returned byte for byte."""
    if "urlencoded" in content_type:
        return _redact_query(body.decode("latin-1")).encode("latin-1")
    if boundary := re.search(r'boundary="?([^";]+)', content_type, re.IGNORECASE):
        delimiter = f"--{boundary[1]}".encode("latin-1")
        return delimiter.join(map(_redact_part, body.split(delimiter)))
    try:
        redacted = replace_credentials(data := json.loads(body))
    except ValueError, RecursionError:
        return body
    return body if redacted == data else json.dumps(redacted).encode()


def get_complete_body(stream: object) -> bytes | None:
    """Return the body in a copied request's `stream`, if the serving function read all of it."""
    return (stream.getvalue() or None) if type(stream) is io.BytesIO else None


def _read_upload(stream: Any) -> bytes | None:
    copy = copy_stream(Copier(), stream, rewind=True)
    content = copy.read(_MAX_UPLOAD_BYTES + 1) if issubclass(type(copy), io.IOBase) else None
    return content if content is not None and len(content) <= _MAX_UPLOAD_BYTES else None


def serialize_environ(
    environ: dict[str, Any],
    body: bytes | None,
    form: Iterable[tuple[str, str]] | None,
    uploads: Iterable[Upload],
) -> dict[str, Any]:
    """Return a request as data. `body` and `form` are None unless the application read them."""
    data: dict[str, Any] = {
        name: str(environ[key]) for name, key in _ENVIRON_KEYS.items() if key in environ
    }
    data["query"] = _redact_query(environ.get("QUERY_STRING", ""))
    data["headers"] = {
        key.removeprefix("HTTP_").replace("_", "-").title(): _redact_header(key, str(value))
        for key, value in environ.items()
        if key.startswith("HTTP_")
    }
    if "CSRF_COOKIE" in environ:  # Django's middleware sets it
        data["csrf"] = replace_secret(environ["CSRF_COOKIE"])
    content_type = data.get("content_type", "")
    if body is not None:
        data["body"] = redact_body(body, content_type)
    elif form is not None and re.search("multipart/|urlencoded", content_type):
        files = [[*metadata, _read_upload(stream)] for *metadata, stream in uploads]
        if all(file[-1] is not None for file in files):
            data |= {"form": _redact_fields(form), "files": files}
    elif environ.get("CONTENT_LENGTH") in (None, "", "0"):
        data["body"] = b""
    return data


def _quote_parameter(text: str) -> str:
    return '"' + re.sub(r'["\\]', r"\\\g<0>", text) + '"'


def _encode_multipart(form: list[Any], files: list[Any]) -> bytes:
    parts = [(f"name={_quote_parameter(name)}", value.encode()) for name, value in form]
    for name, file_name, content_type, content in files:
        parameters = f"name={_quote_parameter(name)}; filename={_quote_parameter(file_name)}"
        parts.append((f"{parameters}\r\nContent-Type: {content_type}", content))
    prefix = f"--{_BOUNDARY}\r\nContent-Disposition: form-data; "
    encoded = [f"{prefix}{head}\r\n\r\n".encode() + content + b"\r\n" for head, content in parts]
    return b"".join([*encoded, f"--{_BOUNDARY}--\r\n".encode()])


def deserialize_environ(data: dict[str, Any]) -> dict[str, Any]:
    """The inverse of `serialize_environ`. Raises ValueError if `data` is malformed."""
    try:
        environ: dict[str, Any] = {
            "SERVER_NAME": "localhost",
            "SERVER_PORT": "80",
            "SERVER_PROTOCOL": "HTTP/1.1",
            "REQUEST_METHOD": str(data["method"]),
            "QUERY_STRING": str(data["query"]),
            "wsgi.url_scheme": "http",
            "wsgi.errors": io.StringIO(),
            "wsgi.version": (1, 0),
            **dict.fromkeys(("wsgi.multithread", "wsgi.multiprocess", "wsgi.run_once"), False),
        }
        environ |= {key: str(data[name]) for name, key in _ENVIRON_KEYS.items() if name in data}
        for name, value in data["headers"].items():
            environ[f"HTTP_{name.upper().replace('-', '_')}"] = str(value)
        if "csrf" in data:
            environ["CSRF_COOKIE"] = str(data["csrf"])
        environ.pop("HTTP_TRANSFER_ENCODING", None)
        body = data.get("body")
        if "form" in data and "urlencoded" in data["content_type"]:
            body = urlencode([(name, value) for name, value in data["form"]]).encode()
        elif "form" in data:
            body = _encode_multipart(data["form"], data["files"])
            environ["CONTENT_TYPE"] = f"multipart/form-data; boundary={_BOUNDARY}"
        environ["CONTENT_LENGTH"] = str(1 if body is None else len(body) or "")
        missing_body = ReplayStream(RecordedBody(environ), _NO_BODY)
        return environ | {"wsgi.input": missing_body if body is None else io.BytesIO(body)}
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise ValueError(f"the case's request is malformed: {error!r}") from None
