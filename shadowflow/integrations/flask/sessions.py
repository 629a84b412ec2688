"""Reads a Flask session, and reports its changes to `ShadowMiddleware`."""

from functools import partial
from typing import Any

import flask

from ..._errors import contain_errors
from ..._recording.interceptor import Interceptor
from ..._recording.patching import intercept
from ..._recording.redaction import mask_secret
from ..web.call_state import copy_value, diff_session
from ..web.messages import parse_cookie
from ..web.middleware_state import get_middleware_states, mask_cookie
from ..web.stored_calls import call_stored

# From Flask 3.1.3, a request context's `session` is a property that marks it as accessed.
_HAS_PROPERTY = not hasattr(flask.globals, "_cv_request") or hasattr(
    flask.ctx.RequestContext, "session"
)
SESSION_ATTRIBUTE = "_session" if _HAS_PROPERTY else "session"
_INTERFACE = "flask.sessions:SecureCookieSessionInterface"


class _InitialSessions(dict[int, dict[Any, Any]]):
    """The data that each session was opened with, by the id of the session."""


def get_session_data(session: Any) -> dict[Any, Any]:
    """Read `session` without marking it as accessed, which would add `Vary: Cookie`."""
    return dict(dict.items(session) if isinstance(session, dict) else copy_value(session))


def _open_session(interceptor: Interceptor, original: Any, *args: Any, **kwargs: Any) -> Any:
    session = original(*args, **kwargs)
    with contain_errors():
        if session is not None and get_middleware_states():
            initial_data = copy_value(get_session_data(session))
            interceptor.get_state(_InitialSessions)[id(session)] = initial_data
    return session


def _save_session(
    interceptor: Interceptor, original: Any, /, self: Any, app: Any, session: Any, response: Any
) -> None:
    """If the changes cannot be read, the cookie stays unmasked, and is compared as text."""
    cookie_count = len(response.headers.getlist("Set-Cookie"))
    original(self, app, session, response)
    if (initial_data := interceptor.get_state(_InitialSessions).pop(id(session), None)) is None:
        return
    with contain_errors():
        data = copy_value(get_session_data(session))
        changes = diff_session(initial_data, data, is_modified=session.modified)
        for state in get_middleware_states():
            state.changes["session"] = changes
        for header in response.headers.getlist("Set-Cookie")[cookie_count:] if data else ():
            # The mask depends on the signing key, since another key would end every session.
            key = self.get_signing_serializer(app).make_signer().derive_key()
            mask = call_stored("session mask", partial(mask_secret, key))
            mask_cookie(parse_cookie(header)[1]["value"], mask)


PATCHES = [
    intercept(_INTERFACE, "open_session", _open_session),
    intercept(_INTERFACE, "save_session", _save_session),
]
