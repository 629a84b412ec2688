"""Compares the responses of requests and httpx as results, without consuming a streamed body."""

from collections.abc import Iterable
from typing import Any

from ..._values.registry import TypeHandler, TypeHandlers
from ..web.messages import RESPONSE_TYPE_NAME, build_response_data, create_streaming_error

# The client has already processed these.
_TRANSPORT_HEADERS = "content-encoding", "transfer-encoding", "connection", "keep-alive"


def _read_response(response: Any, headers: Iterable[tuple[str, str]]) -> dict[str, Any]:
    if (content := vars(response).get("_content", False)) is False:
        raise create_streaming_error(response, "read the body first, or use ignore")
    headers = [(name, value) for name, value in headers if name.lower() not in _TRANSPORT_HEADERS]
    return build_response_data(response.status_code, headers, content or b"")


def _read_requests_response(response: Any) -> dict[str, Any]:
    headers = response.headers.copy()
    raw_headers: Any = getattr(response.raw, "headers", None)
    cookies = raw_headers.getlist("Set-Cookie") if hasattr(raw_headers, "getlist") else []
    is_joined = cookies and ", ".join(cookies) == headers.get("Set-Cookie")  # by requests
    if is_joined:
        del headers["Set-Cookie"]
    cookie_headers = [("Set-Cookie", cookie) for cookie in cookies if is_joined]
    return _read_response(response, [*headers.items(), *cookie_headers])


def _read_httpx_response(response: Any) -> dict[str, Any]:
    return _read_response(response, response.headers.multi_items())


TYPES: TypeHandlers = {
    "requests.Response": TypeHandler(_read_requests_response, RESPONSE_TYPE_NAME),
    "httpx.Response": TypeHandler(_read_httpx_response, RESPONSE_TYPE_NAME),
    "httpx2.Response": TypeHandler(_read_httpx_response, RESPONSE_TYPE_NAME),
}
