"""Gives a shadow new Flask contexts, with copies of `request`, `session` and the data in `g`.

Flask's `ctx.copy()` is unsuitable: it shares all three, and popping it runs `teardown_request`
and closes the live request's uploads.
"""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from itertools import chain
from typing import Any, Self

import flask

from ..._context import ShadowRun, get_context, use_interceptor, use_state
from ..._errors import contain_errors
from ..._recording.interceptor import Interceptor
from ..._recording.patching import Hook, intercept
from ..._recording.recorder import Recorder
from ..._values.copy.copier import Copier
from ..._values.copy.placeholder import Placeholder, get_placeholder_info
from ..base import Integration, Isolation
from ..web.bodies import TeeStream, is_multipart, record_body_call
from ..web.call_state import (
    CallState,
    copy_value,
    diff_session,
)
from ..web.middleware_state import (
    MiddlewareState,
    observe_error_handler,
    report_error,
    set_request_finder,
)
from ..web.routes import RequestTarget
from ..web.uploads import retain_uploads
from . import sessions, stored_calls
from .replay import serialize_request
from .sessions import SESSION_ATTRIBUTE, get_session_data

_UNCOPIED_ATTRIBUTES = frozenset({"g", "_after_request_functions", "_cv_tokens", "_cv_token"})

if hasattr(flask.globals, "_cv_request"):
    _VARIABLE_NAMES = ["_cv_app", "_cv_request"]
    _CONTEXT_NAMES = {
        "flask.ctx:AppContext": "_cv_tokens",
        "flask.ctx:RequestContext": f"_after_request_functions _cv_tokens {SESSION_ATTRIBUTE}",
    }
else:  # Flask 3.2 merges the request context into the application context
    _VARIABLE_NAMES = ["_cv_app"]
    _CONTEXT_NAMES = {"flask.ctx:AppContext": "_after_request_functions _request _session"}


def _tee_input_stream(
    _interceptor: Interceptor, original: Any, environ: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    stream = original(environ, *args, **kwargs)
    record_call = partial(record_body_call, environ)
    return stream if is_multipart(environ) else TeeStream(stream, record_call)


def _parse_multipart(_interceptor: Interceptor, original: Any, *args: Any, **kwargs: Any) -> Any:
    form, files = original(*args, **kwargs)
    retain_uploads(chain.from_iterable(files.listvalues()), "stream")
    return form, files


def _create_target(request: Any) -> RequestTarget:
    pattern = request.url_rule and request.url_rule.rule
    path = request.root_path + request.path
    return RequestTarget(request.environ, path, pattern, request.view_args)


def _preprocess_request(_: Interceptor, original: Any, *args: Any, **kwargs: Any) -> Any:
    with contain_errors():
        set_request_finder(partial(_create_target, flask.request._get_current_object()))  # type: ignore[attr-defined]
    return original(*args, **kwargs)


def _report_request_exception(_app: object, exception: Exception, **_: object) -> None:
    report_error(exception)


class _CapturedGlobals(weakref.ref[Any]):
    """The live `g` of the context that a sampled call started in."""


def _run_teardown(recorder: Recorder, original: Any, *args: Any, **kwargs: Any) -> Any:
    """`stream_with_context` pops the live request's context, which is no part of a view's call."""
    captured = get_context().find_state(_CapturedGlobals)
    if not (captured and flask.has_app_context() and captured() is flask.g._get_current_object()):
        return original(*args, **kwargs)
    recorders = recorder.get_active_interceptors()
    outer = next((item for item in recorders if item.find_state(MiddlewareState)), None)
    with use_interceptor(outer):
        return original(*args, **kwargs)


class _ShadowGlobals:
    """A mixin for `g`. A value that holds a resource is not `in g`, so a shadow opens a new one."""

    __slots__ = ()
    _hidden_values: dict[str, Any]
    _missed_names: set[str]

    def __getattr__(self, name: str) -> Any:
        if name in self._hidden_values:
            if type(self._hidden_values[name]) is not Placeholder:  # its other parts are copies
                return self._hidden_values[name]
            self._missed_names.add(name)
        return super().__getattr__(name)  # type: ignore[misc]


@cache
def _create_globals_class(base: type) -> Any:
    slots = "_hidden_values", "_missed_names"
    return type(base.__name__, (_ShadowGlobals, base), {"__slots__": slots})


class FlaskIsolation(Isolation):
    def __init__(self, copier: Copier) -> None:
        self._app = flask.current_app._get_current_object()  # type: ignore[attr-defined]
        self._values: dict[str, Any] = {}
        self._hidden_values: dict[str, Any] = {}
        for name, value in vars(flask.g).copy().items():
            placeholder_count = len(copier.placeholders)
            copy = copier.copy(value, name)
            has_resource = len(copier.placeholders) > placeholder_count
            (self._hidden_values if has_resource else self._values)[name] = copy
        # Applications store a request's tenant or user in the SQLAlchemy session's `info`.
        self._database_info = {}
        self._database = self._app.extensions.get("sqlalchemy")
        if hasattr(self._database, "session") and self._database.session.registry.has():
            self._database_info = copier.copy_attributes(self._database.session.info)
        self._contexts = []
        for variable in [getattr(flask.globals, name) for name in _VARIABLE_NAMES]:
            if context := variable.get(None):
                state = {k: v for k, v in vars(context).items() if k not in _UNCOPIED_ATTRIBUTES}
                self._context_state = copier.copy_attributes(state)  # the innermost context's
                self._contexts.append((variable, type(context), self._context_state))
                self._live_session = state.get(SESSION_ATTRIBUTE)
        session = self._shadow_session = self._context_state.get(SESSION_ATTRIBUTE)
        self._initial_session = None if session is None else copy_value(get_session_data(session))
        self._call_state = CallState().activate()
        use_state(_CapturedGlobals(flask.g._get_current_object()))

    @staticmethod
    def find_request(args: Sequence[object]) -> RequestTarget | None:
        if not flask.has_request_context():
            return None
        return _create_target(flask.request._get_current_object())  # type: ignore[attr-defined]

    @classmethod
    def capture(cls, copier: Copier) -> Self | None:
        return cls(copier) if flask.has_app_context() else None

    def get_changes(self, *, is_live: bool) -> dict[str, object]:
        if self._call_state.error:
            raise self._call_state.error
        if not is_live:
            for name in self._g._missed_names - vars(self._g).keys():  # it opened no replacement
                get_placeholder_info(self._hidden_values[name]).raise_use_error()
        if self._initial_session is None:
            return {}
        session = self._live_session if is_live else self._shadow_session
        data, is_modified = get_session_data(session), getattr(session, "modified", True)
        return {"session": diff_session(self._initial_session, data, is_modified=is_modified)}

    @contextmanager
    def isolate_shadow(self, shadow: ShadowRun) -> Iterator[None]:
        CallState(self._call_state).activate()
        with self._push_contexts(self._values, self._hidden_values) as self._g:
            yield

    def serialize_request(self) -> dict[str, Any] | None:
        state = self._context_state
        request = state.get("_request", state.get("request"))
        return serialize_request(request, self._initial_session, self._values)

    def isolate_hooks(self) -> AbstractContextManager[object]:
        return self._push_contexts({}, {})

    @contextmanager
    def _push_contexts(self, values: dict[str, Any], hidden: dict[str, Any]) -> Iterator[Any]:
        g = _create_globals_class(self._app.app_ctx_globals_class)()
        object.__setattr__(g, "_hidden_values", hidden.copy())
        object.__setattr__(g, "_missed_names", set())
        vars(g).update(values)
        for variable, cls, state in self._contexts:
            context = object.__new__(cls)
            vars(context).update(state, _after_request_functions=[], _cv_tokens=[None])
            if variable is flask.globals._cv_app:
                context.g = g
            variable.set(context)
        try:
            if self._database_info:
                self._database.session.info.update(self._database_info)
            yield g
        finally:
            # Teardown must see only the values that the shadow set. Given a copied lock id or
            # file name, it would release the live request's resource.
            g._hidden_values.clear()
            for name, value in values.items():
                if vars(g).get(name) is value:
                    vars(g).pop(name, None)
            for teardown in reversed(self._app.teardown_appcontext_funcs):
                with contain_errors():
                    self._app.ensure_sync(teardown)(None)


INTEGRATION = Integration(
    minimum_versions={"flask": "3.1", "werkzeug": "3.1"},
    private_names={
        "flask.globals": " ".join(_VARIABLE_NAMES),
        **_CONTEXT_NAMES,
        "werkzeug.local:LocalProxy": "_get_current_object",
        "werkzeug.wrappers.request:Request": "_cached_data",
    },
    patches=[
        intercept("werkzeug.wrappers.request", "get_input_stream", record=_tee_input_stream),
        intercept("werkzeug.formparser:MultiPartParser", "parse", _parse_multipart),
        intercept("flask.app:Flask", "preprocess_request", record=_preprocess_request),
        intercept(
            "flask.app:Flask", "do_teardown_request do_teardown_appcontext", record=_run_teardown
        ),
        observe_error_handler("flask.app:Flask", "handle_user_exception"),
        Hook(
            "flask.signals:got_request_exception",
            lambda signal: signal.connect(_report_request_exception),
            lambda signal: signal.disconnect(_report_request_exception),
        ),
        *sessions.PATCHES,
        *stored_calls.PATCHES,
    ],
    isolations=[FlaskIsolation],
)
