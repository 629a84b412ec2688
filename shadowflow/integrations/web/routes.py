"""Identifies a request: by its route, which is logged, and by its URL, which is content."""

from collections.abc import Mapping
from http import HTTPMethod
from typing import Any
from urllib.parse import quote
lazy from uuid import UUID

from ..._recording.redaction import MASKED, is_credential_name, redact_url

_WEBDAV_METHODS = "COPY LOCK MKCOL MOVE PROPFIND PROPPATCH REPORT UNLOCK"
_METHODS = frozenset({*HTTPMethod, "QUERY", *_WEBDAV_METHODS.split()})
_NO_PATTERN = "(no route)"
_MAX_URL_LENGTH = 4096


class RequestTarget:
    """Created on the caller's thread, where it only stores references. A worker formats it.

    `path` is decoded text, and `parameters` are the values that `pattern` captured from it.
    """

    def __init__(
        self,
        environ: Mapping[str, Any],
        path: str,
        pattern: str | None = None,
        parameters: Mapping[str, object] | None = None,
    ) -> None:
        self._method, self._query = environ.get("REQUEST_METHOD"), environ.get("QUERY_STRING")
        self._scheme = environ.get("wsgi.url_scheme")
        self._host = environ.get("HTTP_HOST") or environ.get("SERVER_NAME")
        self._path, self._pattern, self._parameters = path, pattern, {**(parameters or {})}

    def format_route(self) -> str:
        """The client chooses the method, so one that is not standard is logged as `OTHER`."""
        method = self._method if self._method in _METHODS else "OTHER"
        return f"{method} {self._pattern or _NO_PATTERN}"

    def format_url(self) -> str:
        path = self._path
        for name, value in self._parameters.items():  # such as a password reset's `<token>`
            if type(value) in (str, int, UUID) and value != "" and is_credential_name(name):
                path = path.replace(str(value), MASKED)
        origin = f"{self._scheme}://{self._host}" if self._scheme and self._host else ""
        url = origin + quote(path, safe="/:@!$'()*+,", errors="replace")
        return redact_url(f"{url}?{self._query}" if self._query else url)[:_MAX_URL_LENGTH]
