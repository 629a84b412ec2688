"""Gives a shadow separate connections. It neither takes nor closes those of a live pool."""

import copy
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any
from weakref import WeakSet

from ..._context import ShadowRun, block_operation
from ..._recording.patching import Patch
from ..client_calls import get_isolated_shadow, skip_call
from ..client_state import isolate_attributes

shadow_connections: WeakSet[Any] = WeakSet()


class _IdleConnections:
    def __init__(self, shadow: ShadowRun) -> None:
        self.by_pool: defaultdict[Any, list[Any]] = defaultdict(list)
        shadow.cleanup_callbacks.append(self._disconnect_all)

    def _disconnect_all(self) -> None:
        """A connection is in a reference cycle, so it would stay open until it is collected."""
        for connections in self.by_pool.values():
            for connection in connections:
                connection.disconnect()


def _get_connection(idle: list[Any], _original: Any, pool: Any, *_: Any, **_options: Any) -> Any:
    with suppress(IndexError):
        return idle.pop()
    options = pool.connection_kwargs.copy()
    if "connection_pool" in options:  # Sentinel's proxy, with which live code detects a failover
        options["connection_pool"] = copy.copy(options["connection_pool"])
    connection = pool.connection_class(**options)  # it connects on first use
    shadow_connections.add(connection)
    return connection


def _connect_before_send(original: Any) -> Any:
    """Only `connect` asks Sentinel for the server's address, and a live pool has called it."""

    @wraps(original)
    def send_command(connection: Any, /, *args: Any, **kwargs: Any) -> Any:
        if connection in shadow_connections:
            connection.connect()  # which does nothing if it is connected
        return original(connection, *args, **kwargs)

    return send_command


def _release_connection(idle: list[Any], original: Any, pool: Any, connection: Any) -> None:
    if connection in shadow_connections:
        idle.append(connection)
    else:  # a live client was finalized on this thread
        original(pool, connection)


class _CreatedSubscriptions(WeakSet[Any]):
    """The `PubSub` and `Monitor` instances that one shadow created."""


def _guard_subscription(original: Any) -> Any:
    """Each one holds a connection, whose buffered messages can be read without any I/O."""

    @wraps(original)
    def guarded(subscription: Any, /, *args: Any, **kwargs: Any) -> Any:
        if shadow := get_isolated_shadow():
            created = shadow.get_state(_CreatedSubscriptions)
            if original.__name__ == "__init__":
                created.add(subscription)
            elif subscription not in created:
                raise block_operation(
                    "the shadow used a Redis PubSub or Monitor that it did not create; wrap the "
                    "call in effects.writes, or pass the message as an argument"
                )
        return original(subscription, *args, **kwargs)

    return guarded


def _intercept_in_shadow(owner: str, names: str, wrapper: Callable[..., Any]) -> Patch:
    """Unlike `intercept`, this also applies to an allowed request, which has no interceptor."""

    def wrap_method(original: Any) -> Any:
        @wraps(original)
        def intercepted(pool: Any, *args: Any, **kwargs: Any) -> Any:
            if (shadow := get_isolated_shadow()) is None:
                return original(pool, *args, **kwargs)
            idle = shadow.get_state(_IdleConnections, shadow).by_pool[pool]
            return wrapper(idle, original, pool, *args, **kwargs)

        return intercepted

    return Patch(owner, names, wrap_method)


_POOL, _BLOCKING_POOL = "redis.connection:ConnectionPool", "redis.connection:BlockingConnectionPool"
_PUBSUB_METHODS = (
    "__init__ execute_command parse_response get_message get_sharded_message handle_message listen "
    "check_health unsubscribe punsubscribe sunsubscribe ssubscribe reset run_in_thread"
)

POOL_PATCHES = [
    Patch("redis.client:PubSub", _PUBSUB_METHODS, _guard_subscription, includes_subclasses=True),
    Patch("redis.cluster:ClusterPubSub", "disconnect", _guard_subscription),
    Patch("redis.client:Monitor", "__init__ __enter__ __exit__ next_command", _guard_subscription),
    Patch("redis.sentinel:SentinelManagedConnection", "send_packed_command", _connect_before_send),
    _intercept_in_shadow(_POOL, "get_connection", _get_connection),
    _intercept_in_shadow(_POOL, "release", _release_connection),
    _intercept_in_shadow(_POOL, "close disconnect", skip_call),
    _intercept_in_shadow(_BLOCKING_POOL, "get_connection", _get_connection),
    _intercept_in_shadow(_BLOCKING_POOL, "release", _release_connection),
    _intercept_in_shadow(_BLOCKING_POOL, "disconnect", skip_call),
    isolate_attributes("redis.client:Redis", "connection", skip_call, records_initial_value=False),
    # A pipeline belongs to one thread, so it does not inherit that isolation.
    Patch("redis.client:Pipeline", "connection", lambda _: None, is_new=True),
]
