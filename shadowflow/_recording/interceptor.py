"""The interface through which an integration reports each client call."""

from collections.abc import Callable
from typing import Any, ClassVar

from .._context import StateStore
from .allowlist import ALLOW_NOTHING
from .channel import Channel, Interaction
from .clock import TimeSpan

THREAD_GRACE_SECONDS = 1.0
"""How long a function's threads may outlive it and still be recorded."""

type ResponseEncoder = Callable[[Any, Interaction], Any]


def return_unchanged(value: Any, _interaction: Interaction | None = None) -> Any:
    return value


class Interceptor(StateStore):
    """The base of `Recorder` and `Replayer`.

    Attributes:
        span: When the function ran.
        function: The running function, which distinguishes its threads from a library's.
        threads: The function's threads and futures that are still running.
        finish_callbacks: Called when the function ends, and again after a late callback or thread.
    """

    is_replaying: ClassVar[bool]
    span: TimeSpan
    threads: set[object]
    function: object = None
    allowlist = ALLOW_NOTHING
    finish_callbacks: tuple[Callable[[], object], ...] = ()

    def get_active_interceptors(self) -> list[Any]:
        """Return the interceptors that observe a call made now."""
        return [self]

    def intercept_call(
        self,
        channel: Channel,
        build_request: Callable[[], Any],
        send_request: Callable[[], Any],
        encode_response: ResponseEncoder = return_unchanged,
        decode_response: Callable[[Any], Any] = return_unchanged,
    ) -> Any:
        """Record or replay one client call, and return its result.

        Args:
            channel: The kind of I/O.
            build_request: Returns the request as data. It must have no side effects.
            send_request: Makes the real call.
            encode_response: Converts the real result to data. It must have no side effects.
            decode_response: Converts a copy of the recorded data to the client's result type.
        """
        raise NotImplementedError
