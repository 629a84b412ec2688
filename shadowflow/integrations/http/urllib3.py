"""urllib3, through which requests and botocore send."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from urllib3 import HTTPResponse, exceptions

from ..._recording.interceptor import Interceptor
from ..._recording.patching import intercept
from ..base import Integration
from ..client_calls import skip_call
from ..client_state import isolate_attributes
from .body_recorder import BodyRecorder, intercept_body_read
from .call import HeaderPairs
from .http_client import HttpClientCall, build_raw_response

_ERROR_KINDS = {
    exceptions.NewConnectionError: "connect",
    exceptions.ProxyError: "connect",
    exceptions.ConnectTimeoutError: "connect timeout",
    exceptions.ReadTimeoutError: "read timeout",
    exceptions.SSLError: "tls",
    exceptions.ProtocolError: "closed",
}


class _Urllib3Call(HttpClientCall):
    library = "urllib3"

    def __init__(self, original: Any, pool: Any, conn: Any, method: str, url: str, options: Any):
        self._original, self._pool, self._connection = original, pool, conn
        self._method, self._url, self._options = method, url, options

    def get_request_head(self) -> tuple[str, str, HeaderPairs]:
        pool, url = self._pool, self._url
        if url.startswith("/") or "://" not in url:
            host = f"[{pool.host}]" if ":" in pool.host else pool.host
            url = f"{pool.scheme}://{host}{f':{pool.port}' if pool.port else ''}{url}"
        return self._method, url, (self._options.get("headers") or {}).items()

    def send_request(self, body: Any) -> Any:
        if vars(self._connection).pop("_shadowflow_needs_tunnel", False):
            type(self._pool)._prepare_proxy(self._pool, self._connection)
        options = {**self._options, "body": body, "preload_content": False}
        return self._original(self._pool, self._connection, self._method, self._url, **options)

    def build_response(self, recorded: dict[str, Any], body: Iterator[bytes]) -> Any:
        raw_response = build_raw_response(recorded, body, self._method)
        return HTTPResponse(
            raw_response,
            recorded["headers"],
            recorded["status"],
            recorded["version"],
            reason=recorded["reason"],
            preload_content=False,
            decode_content=self._options.get("decode_content", True),
            original_response=raw_response,
            pool=self._pool,
            retries=self._options.get("retries"),
            enforce_content_length=self._options.get("enforce_content_length", True),
            request_method=self._method,
            request_url=self._url,
        )

    @staticmethod
    def classify_error(error: BaseException) -> str | None:
        kinds = (kind for cls, kind in _ERROR_KINDS.items() if isinstance(error, cls))
        return next(kinds, None) or HttpClientCall.classify_error(error)

    def build_error(self, kind: str) -> Exception:
        connection = self._connection
        if kind == "connect":
            return exceptions.NewConnectionError(connection, "Failed to establish a new connection")
        if kind == "connect timeout":
            return exceptions.ConnectTimeoutError(connection, "Connection timed out.")
        if kind == "read timeout":
            return exceptions.ReadTimeoutError(self._pool, self._url, "Read timed out.")
        return super().build_error(kind)


def _make_request(
    interceptor: Interceptor, send: Any, pool: Any, conn: Any, method: str, url: str, **options: Any
) -> Any:
    call = _Urllib3Call(send, pool, conn, method, url, options)
    response = call.intercept(interceptor, options.get("body"))
    if options.get("preload_content", True) and isinstance(response, HTTPResponse):
        _preload_body(response)
    return response


def _preload_body(response: Any) -> None:
    """Read the body as the constructor does: before the response is attached to its pool."""
    pool, connection = response._pool, response._connection
    response._pool = response._connection = None
    response._body = response.read()
    response._pool, response._connection = pool, connection


def _read_raw(recorder: BodyRecorder, response: Any, read: Callable[[], Any]) -> Any:
    def extract_chunk(data: Any) -> tuple[Any, bool]:
        is_truncated = bool(response.length_remaining) and response.enforce_content_length
        return data, response.isclosed() and not is_truncated

    return read() if response.isclosed() else recorder.record_read(read, extract_chunk)


def _read_chunk(recorder: BodyRecorder, response: Any, read: Callable[[], Any]) -> Any:
    return recorder.record_read(read, lambda data: (data, response.chunk_left == 0))


def _open_unpooled(_: Interceptor, original: Any, pool: Any, *args: Any, **kwargs: Any) -> Any:
    return original(pool if pool.pool is None else _copy_pool(pool), *args, **kwargs)


def _copy_pool(live_pool: Any) -> Any:
    """Return a pool for a shadow, which uses no live connection and keeps none open."""
    pool = copy.copy(live_pool)
    pool.pool = None
    pool._get_conn = lambda timeout=None: pool._new_conn()
    pool._put_conn = lambda conn: conn and conn.sock and conn.sock.close()
    # A proxy tunnel is opened only once the request turns out to be a real one.
    pool._prepare_proxy = lambda conn: setattr(conn, "_shadowflow_needs_tunnel", True)
    return pool


def _create_empty_pools(live_pools: Any) -> Any:
    return type(live_pools)(live_pools._maxsize)


_MANAGER = "urllib3.poolmanager:PoolManager"
_POOL = "urllib3.connectionpool:HTTPConnectionPool"
_RESPONSE = "urllib3.response:HTTPResponse"

INTEGRATION = Integration(
    minimum_versions={"urllib3": "2.0"},
    private_names={
        "urllib3._collections:RecentlyUsedContainer": "_maxsize",
        _POOL: "_get_conn _new_conn _prepare_proxy _put_conn",
        _RESPONSE: "_body _connection _pool",
    },
    patches=[
        intercept_body_read(_RESPONSE, "_raw_read", _read_raw),
        intercept_body_read(_RESPONSE, "_handle_chunk _update_chunk_length", _read_chunk),
        intercept(_POOL, "_make_request", _make_request),
        intercept(_POOL, "urlopen", replay=_open_unpooled),
        intercept(_POOL, "close", replay=skip_call),
        # requests sets certificates on the pool that it gets, and `Session.close` clears all pools.
        isolate_attributes(_MANAGER, "pools", _create_empty_pools, records_initial_value=False),
        isolate_attributes(_MANAGER, "headers"),
    ],
)
