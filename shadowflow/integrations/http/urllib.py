"""The standard library's `urllib.request`."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from urllib.error import URLError

from ..._recording.interceptor import Interceptor
from ..._recording.patching import intercept
from ..base import Integration
from .body_recorder import BODY_RECORDER, BodyRecorder, intercept_body_read
from .call import HeaderPairs
from .http_client import HttpClientCall, build_raw_response


class _UrllibCall(HttpClientCall):
    library = "urllib"

    def __init__(self, request: Any, open_request: Callable[[Any], Any]) -> None:
        self._request, self._open_request = request, open_request

    def get_request_head(self) -> tuple[str, str, HeaderPairs]:
        return self._request.get_method(), self._request.full_url, self._request.header_items()

    def send_request(self, body: Any) -> Any:
        request = self._request
        if body is not request.data:
            request = copy.copy(request)
            request._data = body  # assigning `data` would remove the Content-Length
        return self._open_request(request)

    def build_response(self, recorded: dict[str, Any], body: Iterator[bytes]) -> Any:
        response = build_raw_response(recorded, body, self._request.get_method())
        vars(response).update(url=self._request.full_url, msg=response.reason)
        return response

    @staticmethod
    def classify_error(error: BaseException) -> str | None:
        if isinstance(error, URLError) and isinstance(error.reason, BaseException):
            kind = HttpClientCall.classify_error(error.reason)
            return {"closed": "connect", "read timeout": "connect timeout"}.get(kind or "", kind)
        return HttpClientCall.classify_error(error)

    def build_error(self, kind: str) -> Exception:
        error = super().build_error(kind)
        return error if kind in ("read timeout", "closed", "cut") else URLError(error)


def _open_request(
    interceptor: Interceptor, original: Any, handler: Any, http_class: Any, req: Any, **options: Any
) -> Any:
    call = _UrllibCall(req, partial(original, handler, http_class, **options))
    return call.intercept(interceptor, req.data)


def _read_body(body_recorder: BodyRecorder, response: Any, read: partial[Any]) -> Any:
    if response.isclosed():
        return read()

    def extract_chunk(result: Any) -> tuple[Any, bool]:
        args = read.args[1:]
        data = memoryview(args[0]).cast("B")[:result] if type(result) is int else result
        is_at_eof = not data and response.length is None and not response.chunked and args != (0,)
        return data, response.isclosed() or response.length == 0 or is_at_eof

    vars(response)[BODY_RECORDER] = None  # one read method may call another
    try:
        return body_recorder.record_read(read, extract_chunk)
    finally:
        vars(response)[BODY_RECORDER] = body_recorder


INTEGRATION = Integration(
    private_names={"urllib.request:Request": "_data"},
    patches=[
        intercept_body_read("http.client:HTTPResponse", "read read1 readinto readline", _read_body),
        intercept("urllib.request:AbstractHTTPHandler", "do_open", _open_request),
    ],
)
