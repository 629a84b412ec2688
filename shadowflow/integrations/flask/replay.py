"""Serializes a Flask request, its session and the data in `g` for a case, and rebuilds them."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from flask.sessions import SecureCookieSession

from ..._recording.surrogates import replace_credentials
from ..._values.serialize.codec import Serializer
from ..web.cases import deserialize_environ, get_complete_body, redact_attributes, serialize_environ
from .sessions import SESSION_ATTRIBUTE

_MAX_ATTRIBUTE_BYTES = 64 * 1024


def serialize_request(
    request: Any, session: dict[Any, Any] | None, g: dict[str, Any]
) -> dict[str, Any]:
    """Return data for `serialize_value`. Outside a request, `request` is None."""
    values = {
        name: value
        for name, value in redact_attributes(g).items()
        if Serializer(_MAX_ATTRIBUTE_BYTES).can_write(value)
    }
    if request is None:
        return {"g": values}
    state = vars(request)
    form = state["form"].items(multi=True) if "form" in state else None
    uploads = [
        (name, upload.filename or "", upload.content_type or "", upload.stream)
        for name, upload in (state["files"].items(multi=True) if "files" in state else ())
    ]
    body = state.get("_cached_data", get_complete_body(state.get("stream")))
    http = serialize_environ(request.environ, body, form, uploads)
    return {"g": values, "session": replace_credentials(session), **http}


@contextmanager
def push_request_context(app: Any, data: dict[str, Any]) -> Iterator[None]:
    """Enter the request that `serialize_request` returned. No `before_request` function runs."""
    if type(data) is not dict or type(data.get("g")) is not dict:
        raise ValueError("the case's request is malformed: it has no `g`")
    environ = deserialize_environ(data) if data.keys() - {"g"} else None
    with app.app_context() as app_context:
        vars(app_context.g).update(data["g"])
        if environ is None:
            yield
            return
        request_context = app.request_context(environ)
        if data.get("session") is not None:  # so the session interface does not open one
            setattr(request_context, SESSION_ATTRIBUTE, SecureCookieSession(data["session"]))
        with request_context:
            with suppress(RuntimeError):  # the case has no body
                request_context.request.get_data()  # a shadow gets the body only if it was read
            if hasattr(request_context, "g"):  # in Flask 3.2, each request has a new `g`
                vars(request_context.g).update(data["g"])
            yield
