"""The responses and errors of `http.client`, on which urllib and urllib3 are built."""

import io
from collections.abc import Iterator
from http.client import HTTPException, HTTPMessage, HTTPResponse, IncompleteRead, RemoteDisconnected
from ssl import SSLError
from types import SimpleNamespace
from typing import Any

from .body_recorder import BODY_RECORDER, BodyRecorder
from .call import HttpCall

_ERROR_CLASSES: dict[str, type[Exception]] = {
    "connect": ConnectionRefusedError,
    "connect timeout": TimeoutError,
    "read timeout": TimeoutError,
    "tls": SSLError,
    "closed": RemoteDisconnected,
}


class HttpClientCall(HttpCall):
    def record_response(self, response: Any, body_recorder: BodyRecorder) -> dict[str, Any]:
        vars(response)[BODY_RECORDER] = body_recorder
        head = {
            "status": response.status,
            "reason": response.reason,
            "version": response.version or 11,
            "headers": response.headers.items(),
        }
        if cassette := vars(response).get("recorded_response"):  # vcrpy's body is in memory
            head |= {"body": [cassette["body"]["string"]], "whole": True}
        return head

    @staticmethod
    def classify_error(error: BaseException) -> str | None:
        if isinstance(error, TimeoutError):
            return "read timeout"
        if isinstance(error, SSLError):
            return "tls"
        return "closed" if isinstance(error, OSError | HTTPException) else None

    def build_error(self, kind: str) -> Exception:
        return IncompleteRead(b"") if kind == "cut" else _ERROR_CLASSES[kind](kind)


class _ChunkReader(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._remainder = chunks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._remainder or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(data))
        buffer[:size], self._remainder = data[:size], data[size:]
        return size


def _encode_chunked(chunks: Iterator[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        yield b"%x\r\n%b\r\n" % (len(chunk), chunk)
    yield b"0\r\n\r\n"


def build_raw_response(recorded: Any, body: Iterator[bytes], method: str) -> HTTPResponse:
    """Return a response in the state that `HTTPResponse.begin` leaves, which reads from `body`."""
    headers = HTTPMessage()
    for name, value in recorded["headers"]:
        headers[name] = value
    is_chunked = headers.get("transfer-encoding", "").lower() == "chunked"
    stream = io.BufferedReader(_ChunkReader(_encode_chunked(body) if is_chunked else body))
    socket: Any = SimpleNamespace(makefile=lambda _mode: stream)
    response = HTTPResponse(socket, method=method)
    length = "" if is_chunked else headers.get("content-length", "")
    vars(response).update(
        {name: recorded[name] for name in ("status", "reason", "version")},
        code=recorded["status"],
        headers=headers,
        msg=headers,
        chunked=is_chunked,
        chunk_left=None,
        length=0 if recorded["status"] in (204, 304) else int(length) if length.isdigit() else None,
        will_close=True,
    )
    return response
