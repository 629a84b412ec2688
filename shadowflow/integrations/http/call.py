"""Records or replays one HTTP request. Each client has a subclass of `HttpCall`."""

from abc import ABC, abstractmethod
from collections.abc import Buffer, Callable, Iterable, Iterator
from functools import partial
from typing import Any, ClassVar, NoReturn, cast

from wrapt import ObjectProxy

from ..._context import get_context
from ..._recording.channel import Interaction
from ..._recording.interceptor import Interceptor
from ..._recording.recorder import PrecopiedData
from ..._recording.replayer import Replayer
from ..._values.limits import MAX_TEXT_BYTES, TOO_MUCH_TEXT
from ..._values.paths import UnreadableError
from ..._values.scalars import IMMUTABLE_TYPES
from ..client_calls import DeclaredRead, get_response_recorder, is_replaying_case
from .bodies import decompress_body
from .body_recorder import BodyRecorder
from .channel import HTTP, Headers, get_header

type HeaderPairs = Iterable[tuple[Any, Any]]  # text or bytes

_BODY_NOT_READ = "the serving function did not read all of an HTTP response that the shadow needs"
_BODY_NOT_SENT = "an HTTP request failed before all of its streamed body was sent"


def _to_bytes(chunk: Any) -> bytes:
    if isinstance(chunk, str):
        return chunk.encode()
    return chunk if type(chunk) is bytes else bytes(memoryview(chunk))


def _to_text(value: Any) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str.__str__(str(value))


def _decode_headers(pairs: HeaderPairs) -> Headers:
    return [
        (name, value) if type(name) is type(value) is str else (_to_text(name), _to_text(value))
        for name, value in pairs
    ]


def _estimate_size(message: Any) -> int:
    header_size = sum([len(value) + 150 for _, value in message["headers"]])
    return header_size + sum(map(len, message["body"]))


def _detach_error(value: Any) -> Any:
    """Copy an error without the pool, connection or request that it refers to."""
    if not isinstance(value, BaseException):
        return value if type(value) in IMMUTABLE_TYPES else None
    args = [
        item if type(item) in IMMUTABLE_TYPES else _detach_error(item) or str(item)
        for item in value.args
    ]
    copy: Any = type(value).__new__(type(value), *args)
    copy.args = tuple(args)
    vars(copy).update({name: _detach_error(item) for name, item in vars(value).items()})
    if isinstance(value, OSError) and value.errno:
        copy.errno, copy.strerror = value.errno, value.strerror
    return copy


class _RecordedFile(ObjectProxy):  # type: ignore[type-arg]
    """A request body that calls `on_chunk` with each chunk that is read, and None at the end."""

    def __init__(self, file: Any, on_chunk: Callable[[Any], None]) -> None:
        super().__init__(file)
        self._self_on_chunk = on_chunk

    def read(self, *args: Any) -> Any:
        chunk = self.__wrapped__.read(*args)
        self._self_on_chunk(chunk or None)
        if not args or args[0] in (None, -1):
            self._self_on_chunk(None)
        return chunk


class HttpCall(ABC):
    """One request. An error is recorded with its kind, so another client can raise its equivalent.

    The kinds are `connect`, `connect timeout`, `read timeout`, `tls`, `closed` (before a response)
    and `cut` (during its body).
    """

    library: ClassVar[str]

    @abstractmethod
    def get_request_head(self) -> tuple[str, str, HeaderPairs]:
        """Return the method, the URL and the headers."""

    @abstractmethod
    def send_request(self, body: Any) -> Any:
        """Make the real request. `body` replaces a streamed body."""

    @abstractmethod
    def record_response(self, response: Any, body_recorder: BodyRecorder) -> dict[str, Any]:
        """Attach `body_recorder` to the client's `response`, and return its head as data."""

    @abstractmethod
    def build_response(self, recorded: dict[str, Any], body: Iterator[bytes]) -> Any:
        """Convert a recorded response to the client's type."""

    @classmethod
    @abstractmethod
    def classify_error(cls, error: Exception) -> str | None:
        """Return the kind of the client's `error`, if it has one."""

    @abstractmethod
    def build_error(self, kind: str) -> Exception:
        """Return the client's error for `kind`."""

    def intercept(self, interceptor: Interceptor, body: Any) -> Any:
        self._interceptor, self._is_body_sent = interceptor, True
        self._chunks: list[Any] = []
        if isinstance(body, str | Buffer) and not hasattr(body, "read"):
            self._chunks = [body]
        elif body is not None and interceptor.is_replaying:
            body = self._chunks = self._read_stream(body)
        elif hasattr(body, "read"):
            body, self._is_body_sent = _RecordedFile(body, self._record_chunk), False
        elif isinstance(body, Iterable):  # the client rejects any other type
            body, self._is_body_sent = self._record_iterable(body), False
        steps = partial(self._try_request, body), self._encode_response, self._decode_response
        results = [interceptor.intercept_call(HTTP, self._build_request, *steps)]
        if isinstance(results[0], Exception):
            raise results.pop()  # a variable would form a reference cycle with its traceback
        return results[0]

    def _build_request(self) -> PrecopiedData:
        method, url, headers = self.get_request_head()
        request: dict[str, Any] = {"method": method.upper(), "url": _to_text(url)}
        request |= {"headers": _decode_headers(headers), "body": self._get_body()}
        if is_replaying_case(HTTP):
            request["masked"] = True
        if get_context().find_state(DeclaredRead):
            request["is_read"] = True
        return PrecopiedData(request, 2, len(url) + _estimate_size(request))

    def _try_request(self, body: Any) -> Any:
        try:
            return self.send_request(body)
        except Exception as error:
            return error

    def _abort_replay(self, cause: str) -> NoReturn:
        cast(Replayer, self._interceptor).abort_replay(UnreadableError(cause, has_path=False))

    def _get_body(self) -> list[bytes]:
        return [_to_bytes(chunk) for chunk in self._chunks if chunk is not None and len(chunk)]

    def _read_stream(self, body: Any) -> list[bytes]:
        """In a shadow the client does not send the body, so it is read here."""
        chunks, size = [], 0
        stream = iter(lambda: body.read(65536) or None, None) if hasattr(body, "read") else body
        for chunk in stream:
            chunks.append(_to_bytes(chunk))
            if (size := size + len(chunk) + 64) > MAX_TEXT_BYTES:
                self._abort_replay(TOO_MUCH_TEXT)
        return chunks

    def _record_iterable(self, body: Iterable[Any]) -> Iterator[Any]:
        for chunk in body:
            self._record_chunk(chunk)
            yield chunk
        self._record_chunk(None)

    def _record_chunk(self, chunk: Any) -> None:
        if chunk is None:
            self._is_body_sent = True
        elif (recorder := get_response_recorder(self._interceptor)).is_active():
            self._chunks.append(recorder.record_value(_to_bytes, chunk))

    @classmethod
    def _encode_error(cls, error: Exception, *, is_in_body: bool = False) -> dict[str, Any]:
        kind = cls.classify_error(error)
        kind = "cut" if is_in_body and kind == "closed" else kind
        return {"kind": kind, "library": cls.library, "exact": _detach_error(error)}

    def _decode_error(self, recorded: dict[str, Any]) -> Exception:
        exact: Exception | None = recorded.get("exact")
        if exact is not None and (recorded["library"] == self.library or not recorded["kind"]):
            return exact
        return self.build_error(recorded["kind"] or "closed")

    def _encode_response(self, result: Any, interaction: Interaction) -> object:
        if not self._is_body_sent:
            raise UnreadableError(_BODY_NOT_SENT, has_path=False)
        request = interaction.request
        request["body"] = request["body"] or self._get_body()
        if isinstance(result, Exception):
            return {"error": self._encode_error(result)}
        recorder = get_response_recorder(self._interceptor)
        encode_error = partial(self._encode_error, is_in_body=True)
        response: dict[str, Any] = {"body": [], "whole": False, "error": None}
        response |= self.record_response(result, BodyRecorder(recorder, interaction, encode_error))
        response["headers"] = _decode_headers(response["headers"])
        is_empty = response["status"] in (204, 304) or get_header(response, "content-length") == "0"
        response["whole"] |= is_empty or request["method"] == "HEAD"
        response["accepted"] = get_header(request, "accept-encoding")
        return PrecopiedData(response, 2, _estimate_size(response))

    def _decode_response(self, response: dict[str, Any] | None) -> Any:
        if response is None:  # the serving function was interrupted, as by gevent's `Timeout`
            self._abort_replay(_BODY_NOT_READ)
        if "status" not in response:
            return self._decode_error(response["error"])
        self._remove_unaccepted_encoding(response)
        return self.build_response(response, self._replay_body(response))

    def _remove_unaccepted_encoding(self, response: dict[str, Any]) -> None:
        """The server would not have used an encoding that only the recorded client accepts."""
        encoding = get_header(response, "content-encoding").lower()
        request = {"headers": _decode_headers(self.get_request_head()[2])}
        accepted = get_header(request, "accept-encoding")
        if encoding in accepted or encoding not in response["accepted"]:
            return
        try:
            body = decompress_body(b"".join(response["body"]), encoding, allow_truncated=True)
        except UnreadableError as error:
            self._abort_replay(error.cause)
        if body is not None:
            stale_names = "content-encoding", "content-length"
            headers = [pair for pair in response["headers"] if pair[0].lower() not in stale_names]
            response.update(body=[body], headers=headers)

    def _replay_body(self, response: dict[str, Any]) -> Iterator[bytes]:
        yield from filter(None, response["body"])
        if response["error"]:
            raise self._decode_error(response["error"])
        if not response["whole"]:
            self._abort_replay(_BODY_NOT_READ)
