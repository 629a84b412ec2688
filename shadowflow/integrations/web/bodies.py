"""Records what the serving function reads from a request body, and replays it to a shadow."""

import io
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import wrapt

from ..._context import block_operation
from ..._errors import contain_errors
from ..._values.paths import LimitError, UnreadableError
from .call_state import CallState, get_call_states, update_call_states

_MAX_BODY_BYTES = 16 * 2**20
_TOO_LARGE = f"a request body past the limit of {_MAX_BODY_BYTES >> 20} MiB"
_SEEK_CALLED = "a request body that the application seeks in"
_NOT_BUFFERED = (
    "the shadow read a request body that the view had not read into memory; "
    "read request.body or request.get_data() before the call"
)
_READ_ALL_METHODS = frozenset({"read", "readall", "readlines"})  # when called without a size
_TEED_METHODS = _READ_ALL_METHODS | {"read1", "readinto", "readinto1", "readline", "seek"}


class RecordedBody:
    """The bytes that were read from a request's stream. They are all of it if `is_complete`."""

    _size = 0
    _is_stopped = False

    def __init__(self, environ: dict[str, Any]) -> None:
        self.chunks: list[bytes] = []
        self._length = environ.get("CONTENT_LENGTH") or "0"
        self.is_complete = self._length == "0" and "HTTP_TRANSFER_ENCODING" not in environ

    def record_call(self, method_name: str, result: Any, *args: Any) -> None:
        """Record one call of a stream's method. The first of `args` is its size or its buffer."""
        if not self._is_stopped:
            with contain_errors(self.stop_recording):
                self._append_result(method_name, result, args[0] if args else None)

    def _append_result(self, method_name: str, result: Any, argument: Any) -> None:
        if method_name == "seek":
            raise UnreadableError(_SEEK_CALLED, has_path=False)
        chunk, size = b"".join(result) if method_name == "readlines" else result, argument
        if result is not None and method_name.startswith("readinto"):
            buffer = memoryview(argument).cast("B")
            chunk, size = bytes(buffer[:result]), len(buffer)
        if chunk is None or (not chunk and size == 0):  # None means that the read would block
            return
        is_last = not chunk or (method_name in _READ_ALL_METHODS and (size is None or size < 0))
        self.is_complete = False
        self._size += len(chunk)
        if self._size > _MAX_BODY_BYTES:
            raise LimitError(_TOO_LARGE)
        self.chunks.append(chunk)
        self.is_complete = is_last or str(self._size) == self._length

    def stop_recording(self, error: BaseException) -> None:
        self._is_stopped = True

    def open_stream(self) -> io.BytesIO | ReplayStream:
        """Return a shadow's stream of the bytes. It is a `BytesIO` only if they are complete."""
        return io.BytesIO(b"".join(self.chunks)) if self.is_complete else ReplayStream(self)


class ReplayStream(io.RawIOBase):
    """Replays `body`. A read past the end of an incomplete one is blocked, with `reason`."""

    def __init__(self, body: RecordedBody, reason: str = _NOT_BUFFERED) -> None:
        self._body, self._reason = body, reason

    @cached_property
    def _content(self) -> io.BytesIO:  # joined in the shadow, when the recording has ended
        return io.BytesIO(b"".join(self._body.chunks))

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not ((byte_count := self._content.readinto(buffer)) or self._body.is_complete):
            raise block_operation(self._reason)
        return byte_count


class TeeStream(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A live request's stream, whose reads go to `record_call`. It reads nothing ahead."""

    def __init__(self, stream: Any, record_call: Callable[..., None]) -> None:
        super().__init__(stream)
        self._self_record_call = record_call

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.__wrapped__, name)  # callers test for methods that a stream may lack

        def call_method(*args: Any, **kwargs: Any) -> Any:
            result = value(*args, **kwargs)
            self._self_record_call(name, result, *args, *kwargs.values())
            return result

        return call_method if name in _TEED_METHODS else value

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.readline, b"")

    def __next__(self) -> bytes:
        return next(iter(self))


class _RecordedBodies(dict[int, RecordedBody]):
    """One call's bodies, by the id of the request's environ."""


def is_multipart(environ: dict[str, Any]) -> bool:
    """Such a body is not recorded, because its uploads are copied instead."""
    return str(environ.get("CONTENT_TYPE")).startswith("multipart/form-data")


def record_body_call(environ: dict[str, Any], *call: Any) -> None:
    """Pass `call` to `RecordedBody.record_call`, for each sampled call that is running."""

    def record_call(state: CallState) -> None:
        if not is_multipart(environ):
            bodies = state.get_state(_RecordedBodies)
            body = bodies.get(id(environ)) or bodies.setdefault(id(environ), RecordedBody(environ))
            body.record_call(*call)

    update_call_states(record_call)


def open_recorded_body(environ: dict[str, Any]) -> io.BytesIO | ReplayStream | None:
    """Return a stream of what was read from a live request, or None if nothing was."""
    for state in reversed(get_call_states()):  # innermost first: an outer call may have read more
        if body := state.get_state(_RecordedBodies).get(id(environ)):
            return body.open_stream()
    return None
