"""The synchronous client of httpx and of its fork httpx2, with any transport."""

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from ssl import SSLError
from typing import Any, ClassVar

from ..._recording.interceptor import Interceptor, return_unchanged
from ..._recording.patching import intercept
from ..base import Integration
from ..client_calls import skip_call
from ..client_state import copy_containers, isolate_attributes
from .body_recorder import BodyRecorder
from .call import HeaderPairs, HttpCall

_ERROR_CLASS_NAMES = {
    "connect": "ConnectError",
    "connect timeout": "ConnectTimeout",
    "read timeout": "ReadTimeout",
    "tls": "ConnectError",
    "closed": "RemoteProtocolError",
    "cut": "RemoteProtocolError",
}


class _ByteStream:
    def __init__(
        self, get_chunks: Callable[[], Iterable[bytes]], close: Callable[[], None] = skip_call
    ) -> None:
        self._get_chunks, self._close = get_chunks, close

    def __iter__(self) -> Iterator[bytes]:
        yield from self._get_chunks()

    def close(self) -> None:
        self._close()


def _record_stream(stream: Any, body_recorder: BodyRecorder) -> Iterator[bytes]:
    read = partial(next, iter(stream), None)
    while (chunk := body_recorder.record_read(read, lambda data: (data, data is None))) is not None:
        yield chunk


class _HttpxCall(HttpCall):
    """Replaces the client's transport for one request. Each library has a subclass."""

    module: ClassVar[Any]
    stream_class: ClassVar[type[_ByteStream]]  # also a subclass of the library's `SyncByteStream`

    def __init__(self, interceptor: Interceptor, get_transport: Any, client: Any, url: Any) -> None:
        self._interceptor, self._transport = interceptor, get_transport(client, url)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def handle_request(self, request: Any) -> Any:
        self._request, stream = request, request.stream
        body = b"".join(stream) if type(stream) is self.module.ByteStream else stream
        return self.intercept(self._interceptor, body)

    def get_request_head(self) -> tuple[str, str, HeaderPairs]:
        return self._request.method, str(self._request.url), self._request.headers.raw

    def send_request(self, body: Any) -> Any:
        request, original_stream = self._request, self._request.stream
        if type(body) is bytes:
            return self._transport.handle_request(request)
        # A transport that retries iterates again, when only a list still has the chunks.
        get_chunks = partial(next, iter([body]), body if type(body) is list else original_stream)
        request.stream = stream = self.stream_class(get_chunks)
        try:
            return self._transport.handle_request(request)
        finally:
            if request.stream is stream:
                request.stream = original_stream

    def record_response(self, response: Any, body_recorder: BodyRecorder) -> dict[str, Any]:
        head = {
            "status": response.status_code,
            "reason": response.reason_phrase,
            "version": 10 if response.http_version == "HTTP/1.0" else 11,
            "protocol": response.http_version,
            "headers": response.headers.raw,
        }
        stream = response.stream
        if type(stream) is self.module.ByteStream:  # from an in-memory transport
            return head | {"body": list(stream), "whole": True}
        chunks = _record_stream(stream, body_recorder)
        response.stream = self.stream_class(lambda: chunks, stream.close)
        return head

    def build_response(self, recorded: dict[str, Any], body: Iterator[bytes]) -> Any:
        headers = self.module.Headers(recorded["headers"], encoding="latin-1").raw
        extensions = {
            "http_version": recorded.get("protocol", "HTTP/1.1").encode(),
            "reason_phrase": (recorded["reason"] or "").encode(),
        }
        status, stream = recorded["status"], self.stream_class(lambda: body)
        return self.module.Response(status, headers=headers, stream=stream, extensions=extensions)

    @classmethod
    def classify_error(cls, error: Exception) -> str | None:
        if error.__cause__ and any(isinstance(item, SSLError) for item in error.__cause__.args):
            return "tls"
        if not isinstance(error, cls.module.TransportError):
            return None
        for kind, class_name in _ERROR_CLASS_NAMES.items():
            if isinstance(error, getattr(cls.module, class_name)):
                return kind
        return "read timeout" if isinstance(error, cls.module.TimeoutException) else "closed"

    def build_error(self, kind: str) -> Exception:
        error: Exception = getattr(self.module, _ERROR_CLASS_NAMES[kind])(kind)
        return error


def _copy_pool(live_pool: Any) -> Any:
    """Return a pool for a shadow, which uses no live connection and keeps none open."""
    pool = copy.copy(live_pool)
    pool._connections, pool._requests, pool._max_keepalive_connections = [], [], 0
    pool._optional_thread_lock = type(live_pool._optional_thread_lock)()
    return pool


_SETTINGS = (
    "_auth _base_url _cookies _default_encoding _params _state _transport _trust_env "
    "follow_redirects max_redirects"
)


@cache  # after `httpx2.alias_httpx()` both names import one module, which is patched only once
def create_integration(module: Any) -> Integration:
    name = module.__name__
    core_name = name.replace("httpx", "httpcore")
    client, transport = f"{name}:Client", f"{name}:HTTPTransport"
    stream_class = type("ByteStream", (_ByteStream, module.SyncByteStream), {})
    attributes = {"library": name, "module": module, "stream_class": stream_class}
    return Integration(
        minimum_versions={name: "0.26", core_name: "1.0.3"},
        private_names={
            client: f"_event_hooks _headers _mounts _timeout {_SETTINGS}",
            transport: "_pool",
            f"{name}:Response": "_content",
            f"{core_name}:ConnectionPool": (
                "_connections _max_keepalive_connections _optional_thread_lock _requests"
            ),
        },
        patches=[
            isolate_attributes(transport, "_pool", _copy_pool, records_initial_value=False),
            isolate_attributes(client, "_headers", module.Headers),
            isolate_attributes(client, "_mounts _timeout"),
            isolate_attributes(client, "_event_hooks", copy_containers),
            isolate_attributes(client, _SETTINGS, return_unchanged),
            intercept(client, "_transport_for_url", type("HttpxCall", (_HttpxCall,), attributes)),
        ],
    )
