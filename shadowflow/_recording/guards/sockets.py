"""Blocks a shadow's use of a socket, unless it is the shadow's own pair or its peer is allowed."""

import os
import socket
from typing import Any

from ..._context import block_operation, get_context
from ..interceptor import Interceptor
from ..patching import intercept
from .ownership import is_created, is_foreign, is_guarded
from .references import Reference

_REASON = (
    "the shadow used an unrecorded socket; wrap the call in effects.reads or effects.writes, or "
    "list its host:port in allow"
)
SEND_METHODS = "send sendall sendto sendmsg sendfile write"
_RECEIVE_METHODS = "recv recv_into recvfrom recvfrom_into recvmsg recvmsg_into read accept"
_CONTROL_METHODS = "close detach setblocking settimeout shutdown"
METHOD_NAMES = f"{SEND_METHODS} {_RECEIVE_METHODS} {_CONTROL_METHODS}"


class LiveSocketError(BaseException):
    """Not an `Exception`, since a client's error handler would discard its live connection."""


def _is_allowed_address(interceptor: Interceptor, address: Any) -> bool:
    if isinstance(address, tuple):
        return interceptor.allowlist.covers_address(str(address[0]), address[1])
    return bool(address) and interceptor.allowlist.covers_path(os.fsdecode(address).lstrip("\0"))


def check_connect(interceptor: Interceptor, client_socket: Any, address: Any) -> None:
    if client_socket.type != socket.SOCK_DGRAM and not _is_allowed_address(interceptor, address):
        raise block_operation(_REASON, address)


def _get_peer(client_socket: Any) -> Any:
    try:
        return client_socket.getpeername()
    except OSError:
        return None


def _is_live(client_socket: Any) -> bool:
    shadow = get_context().shadow
    return bool(shadow and is_foreign(shadow, Reference(client_socket), is_creation_observed=True))


def check_socket(interceptor: Interceptor, client_socket: Any, method_name: str) -> None:
    peer = _get_peer(client_socket)
    if client_socket.fileno() < 0 or _is_allowed_address(interceptor, peer):
        return
    if _is_live(client_socket):
        raise block_operation(_REASON, peer, error_type=LiveSocketError)
    if client_socket.type == socket.SOCK_DGRAM:  # the reply to a discarded one would never arrive
        is_blocked = method_name.startswith("recv") and (peer or _is_unbound(client_socket))
    else:  # it may receive the body of a read that it really made
        is_blocked = method_name in SEND_METHODS.split() and peer
    if is_blocked and is_created(client_socket):
        raise block_operation(_REASON, peer)


def _is_unbound(client_socket: Any) -> bool:
    """A datagram socket gets a port when it first really sends."""
    address = client_socket.getsockname()
    return type(address) is tuple and not address[1]


def _guard_socket(
    interceptor: Interceptor, method: Any, client_socket: Any, *args: Any, **kwargs: Any
) -> Any:
    if is_guarded(interceptor):
        name = method.__name__
        if client_socket.type != socket.SOCK_DGRAM or name not in SEND_METHODS.split():
            check_socket(interceptor, client_socket, name)
        else:
            has_address = name == "sendto" or (name == "sendmsg" and len(args) == 4)
            peer = args[-1] if has_address else _get_peer(client_socket)
            if not (_is_allowed_address(interceptor, peer) if peer else is_created(client_socket)):
                # It is taken for a metric, which the live call has already sent.
                return sum(map(len, args[0])) if name == "sendmsg" else len(args[0])
    return method(client_socket, *args, **kwargs)


def _guard_request(
    interceptor: Interceptor, put_request: Any, connection: Any, *args: Any, **kwargs: Any
) -> Any:
    """Blocking only the send would leave a live `HTTPConnection` in mid-request permanently."""
    if is_guarded(interceptor) and not (
        _is_allowed_address(interceptor, address := (connection.host, connection.port))
        or type(connection).connect.__module__ != "http.client"  # it may use another address
    ):
        raise block_operation(_REASON, address)
    return put_request(connection, *args, **kwargs)


PATCHES = [
    *(
        intercept(owner, METHOD_NAMES, replay=_guard_socket, is_required=False)
        for owner in (
            "socket:socket",
            "ssl:SSLSocket",
            "gevent.socket:socket",
            "gevent.ssl:SSLSocket",
        )
    ),
    intercept("http.client:HTTPConnection", "putrequest", replay=_guard_request),
]
