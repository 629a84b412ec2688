"""Shadows one WSGI application with another, or records its requests."""

import io
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from ._context import get_context
from ._flow import ShadowFlow
from ._recording.recorder import Recorder, get_recorder
from ._validation import require_type
from ._values.copy.copier import Copier, share_original
from ._values.registry import TypeHandler, registry
from ._values.serialize.codec import Deserializer, Serializer
from .integrations.web.bodies import RecordedBody, ReplayStream, TeeStream
from .integrations.web.call_state import CallState
from .integrations.web.cases import deserialize_environ, get_complete_body, serialize_environ
from .integrations.web.files import ResponseFile
from .integrations.web.messages import build_response_data, copy_environ
from .integrations.web.middleware_state import ApplicationResult, MiddlewareState
from .integrations.web.routes import RequestTarget
from .integrations.web.streams import Stream

__all__ = ["ShadowMiddleware"]

_NOT_READ = "the shadow read more of the request body than the serving application did"


class _RequiredBody(RecordedBody):
    """If this body cannot be recorded, the call is `uncomparable`."""

    def stop_recording(self, error: BaseException) -> None:
        super().stop_recording(error)
        if recorder := get_recorder():
            recorder.mark_incomplete(error)


@dataclass(eq=False)
class _Request:
    environ: WSGIEnvironment
    start_response: Callable[..., Any]
    body: RecordedBody | None = None  # set only if the call is sampled


def _copy_request(copier: Copier, request: _Request) -> _Request:
    environ = copy_environ(copier, request.environ)
    if request.body is None:  # `recheck` makes a second copy
        request.body = body = _RequiredBody(environ)
        request.environ["wsgi.input"] = TeeStream(request.environ["wsgi.input"], body.record_call)
    environ["wsgi.input"] = io.BufferedReader(ReplayStream(request.body, _NOT_READ))
    live_state = CallState().activate()  # no framework has started to handle the request yet
    copier.shadow_callbacks.append(CallState(live_state).activate)
    return _Request(environ, _discard_response, request.body)


def _discard_response(*_args: object, **_kwargs: object) -> Callable[[bytes], object]:
    return len


def _serialize_request(serializer: Serializer, request: _Request) -> Any:
    body = get_complete_body(request.body and request.body.open_stream())
    return {"$wsgi_request": serializer.write(serialize_environ(request.environ, body, None, ()))}


def _deserialize_request(deserializer: Deserializer, data: Any) -> _Request:
    environ = deserialize_environ(deserializer.read(data))
    body = RecordedBody(environ)
    if content := get_complete_body(environ["wsgi.input"]):
        body.record_call("read", content)
    return _Request(environ, _discard_response, body)


def _create_target(environ: WSGIEnvironment) -> RequestTarget:
    path = f"{environ.get('SCRIPT_NAME', '')}{environ.get('PATH_INFO', '')}"
    return RequestTarget(environ, path.encode("latin-1", "replace").decode(errors="replace"))


class _Response(Stream):
    """Calls `app` and holds its response. `body` is the iterable to return to the server."""

    is_response = ends_on_close = True
    _file: ResponseFile | None = None

    def __init__(self, app: WSGIApplication, request: _Request) -> None:
        self._request = request
        self._status = "0"
        self._headers: list[tuple[str, str]] = []
        self._written_chunks: list[bytes] = []
        interceptor = get_context().interceptor or Recorder()  # None if the call was dropped
        self._state = interceptor.get_state(MiddlewareState, _create_target(request.environ))
        self.body: Any = app(request.environ, self._start_response)
        super().__init__(self.body)

    def _start_response(self, status: str, headers: Any, *args: Any, **kwargs: Any) -> Any:
        self._status, self._headers = status, list(headers)
        write = self._request.start_response(status, headers, *args, **kwargs)

        def write_chunk(chunk: bytes) -> Any:
            self._written_chunks.append(chunk)
            return write(chunk)

        return write_chunk

    def detach_file(self) -> None:
        """A server recognizes its `wsgi.file_wrapper` by class, so only `close` is replaced."""
        is_wrapper = not (self._written_chunks or isinstance(self.body, io.IOBase))
        if is_wrapper and (file := ResponseFile.find(self.body)):
            self._file, self.source = file, ()

    def wrap_result(self, iterator: Any) -> object:
        if self._file:
            list(iterator)
            self.body.close = iterator.close
        elif type(self.body) in (list, tuple):  # a server may compute Content-Length from it
            list(iterator)
            iterator.close()
        else:
            self.body = iterator
        return self

    def build_result(self, items: list[Any]) -> object:
        state, status = self._state, int(self._status.split()[0])
        body = b"" if state.has_debug_page else b"".join([*self._written_chunks, *items])
        response = build_response_data(status, self._headers, body, state.cookie_masks)
        if self._file:
            headers = {name.lower(): value for name, value in self._headers}
            response = self._file.replace_body(response, headers.get("content-length"))
        error, state.error = state.error, None  # its traceback refers to the request
        return ApplicationResult(response, error if status >= 500 else None, state.changes)


class _Application:
    """Adapts a WSGI application to `ShadowFlow.compare`. It is shared with shadows, not copied."""

    def __init__(self, app: WSGIApplication) -> None:
        self._app = app

    def __call__(self, request: _Request) -> Any:
        if request.body is None:
            return self._app(request.environ, request.start_response)
        return _Response(self._app, request)


def is_request_call(args: Sequence[object]) -> bool:
    """Whether `args` are those of a case that `ShadowMiddleware` stored."""
    return len(args) == 1 and type(args[0]) is _Request


def adapt_application(app: WSGIApplication) -> Callable[..., Any]:
    """Return a function that takes the arguments of such a case."""
    return _Application(app)


registry.register(
    {
        _Request: TypeHandler(copy=_copy_request, serialize=_serialize_request),
        _Application: TypeHandler(copy=share_original),
    }
)
registry.deserializers["wsgi_request"] = _deserialize_request


class ShadowMiddleware:
    """A WSGI application that responds from `current_app`, and shadows it with `candidate_app`.

    The status, headers, cookies and body are compared, and so are the writes. The shadow starts
    when the server closes the response body. Without `candidate_app`, requests are only recorded
    in the flow's `corpus`.
    """

    def __init__(
        self,
        flow: ShadowFlow,
        current_app: WSGIApplication,
        candidate_app: WSGIApplication | None = None,
    ) -> None:
        name = "ShadowMiddleware"
        require_type(isinstance(flow, ShadowFlow), name, "a ShadowFlow first", flow)
        apps = [current_app] if candidate_app is None else [current_app, candidate_app]
        for app in apps:
            require_type(callable(app), name, "one or two WSGI applications", app)
        if candidate_app is None and flow.corpus is None:
            raise ValueError(f"{name} needs a candidate_app, or a flow that has a corpus")
        method: Any = flow.record_call if candidate_app is None else flow.compare
        self._handle_request: Callable[[_Request], Any] = partial(method, *map(_Application, apps))

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        response = self._handle_request(_Request(environ, start_response))
        body: Iterable[bytes] = response.body if type(response) is _Response else response
        return body
