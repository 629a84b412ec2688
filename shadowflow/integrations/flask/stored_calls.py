"""The checks of credentials in Flask's libraries, whose results a case stores."""

from typing import Any

from ..web.stored_calls import declare_secret, store_results

_SERIALIZER = "itsdangerous.serializer:Serializer"  # it signs sessions and Flask-WTF's CSRF tokens
_LOGIN_MANAGER = "flask_login.login_manager"


def _get_token_inputs(serializer: Any, s: Any, *args: Any, **kwargs: Any) -> object:
    return serializer.salt, declare_secret(s), args, kwargs


def _get_payload_inputs(serializer: Any, obj: Any, salt: Any = None) -> object:
    """A session is compared as data, and its cookie is masked."""
    return None if serializer.salt == b"cookie-session" else (salt or serializer.salt, obj)


PATCHES = [
    store_results(_SERIALIZER, "loads", _get_token_inputs, includes_subclasses=True),
    store_results(_SERIALIZER, "dumps", _get_payload_inputs, returns_secret=True),
    store_results(
        "werkzeug.security",
        "_hash_internal",
        lambda method, salt, password: (method, salt, declare_secret(password)),
    ),
    store_results(_LOGIN_MANAGER, "encode_cookie", lambda payload: payload, returns_secret=True),
    store_results(_LOGIN_MANAGER, "decode_cookie", declare_secret),
]
