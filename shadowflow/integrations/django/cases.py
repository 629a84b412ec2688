"""Serializes Django's and DRF's requests for a case."""

import json
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

lazy from django.apps import apps
lazy from django.conf import settings
lazy from django.contrib.auth import get_user
lazy from django.contrib.auth.models import AnonymousUser
lazy from django.contrib.messages.storage import default_storage
lazy from django.contrib.messages.storage.cookie import CookieStorage
lazy from django.contrib.sessions.backends.signed_cookies import SessionStore
lazy from django.core.handlers.wsgi import WSGIRequest
lazy from django.urls import Resolver404, resolve
lazy from django.utils.functional import SimpleLazyObject, empty
lazy from rest_framework.request import Request
lazy from rest_framework.settings import api_settings

from ..._recording.surrogates import replace_credentials, replace_secret
from ..._values.copy.placeholder import Placeholder
from ..._values.serialize.codec import Deserializer, Serializer
from ..web import cases

LOADED_VALUE = "_loaded_by_current"  # an attribute of a lazy object's copy

# These are derived from the environ, or contain cookies. `urlconf` names a module to import.
_OMITTED_ATTRIBUTES = frozenset(
    "META environ scope headers COOKIES GET method path path_info script_name content_type "  # noqa: SIM905
    "content_params accepted_types accepted_types_by_precedence _current_scheme_host _encoding "
    "_stream _read_started _body _post _files _upload_handlers _cached_user auser auth "
    "resolver_match session _messages urlconf".split()
)
_REBUILT_ATTRIBUTES = ("resolver_match", "session", "_messages")
_SESSION_ATTRIBUTES = ("accessed", "modified")


def _select_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if name not in _OMITTED_ATTRIBUTES}


def _get_items(multi_value_dict: Any) -> list[tuple[str, Any]]:
    return [(name, value) for name, values in multi_value_dict.lists() for value in values]


def serialize_lazy_object(serializer: Serializer, lazy_object: Any) -> Any:
    value = vars(lazy_object).get(LOADED_VALUE, lazy_object._wrapped)
    return serializer.omit_value(type(lazy_object)) if value is empty else serializer.write(value)


def serialize_request(serializer: Serializer, request: Any) -> Any:
    state = vars(request)
    form = _get_items(state["_post"]) if "_post" in state else None
    uploads = [
        (name, upload.name, upload.content_type or "", upload.file)
        for name, upload in (_get_items(state["_files"]) if "_files" in state else ())
    ]
    environ = {"REQUEST_METHOD": request.method, **request.META, "wsgi.url_scheme": request.scheme}
    body = state.get("_body", cases.get_complete_body(state.get("_stream")))
    data = {
        "http": serializer.write(cases.serialize_environ(environ, body, form, uploads)),
        "had": [name for name in _REBUILT_ATTRIBUTES if state.get(name) is not None],
        "attached": serializer.write(cases.redact_attributes(_select_attributes(state))),
    }
    if hasattr(session := state.get("session"), "session_key"):
        session_state = {name: vars(session).get(name) for name in _SESSION_ATTRIBUTES}
        session_key = replace_secret(session.session_key)
        session_data = replace_credentials(vars(session).get("_session_cache"))
        data["session"] = serializer.write([session_key, session_data, session_state])
    return {"$django_request": data}


def _create_session(key: str | None, data: dict[str, Any] | None, state: dict[str, Any]) -> Any:
    """`data` is None if the session was loaded during the call, or never."""
    session = import_module(settings.SESSION_ENGINE).SessionStore(key)
    vars(session).update({name: bool(state[name]) for name in _SESSION_ATTRIBUTES})
    if data is not None:
        session._session_cache = data
    return session


def _deserialize_request(deserializer: Deserializer, data: Any) -> Any:
    request = deserializer.memoize(WSGIRequest.__new__(WSGIRequest))
    request.__init__(cases.deserialize_environ(deserializer.read(data["http"])))
    vars(request).update(_select_attributes(deserializer.read_attributes(data["attached"])))
    request._dont_enforce_csrf_checks = True  # a token may have been checked before the call
    if "resolver_match" in data["had"]:
        with suppress(Resolver404):
            request.resolver_match = resolve(request.path_info)
    if "session" in data:
        request.session = _create_session(*deserializer.read(data["session"]))
        if type(vars(request).get("user")) is Placeholder:  # the serving function did not load it
            request.user = SimpleLazyObject(partial(get_user, request))
    elif "session" in data["had"]:  # formats 1 and 2
        request.session = SessionStore()
    if "_messages" in data["had"]:
        request._messages = (default_storage if "session" in data else CookieStorage)(request)
    return request


def serialize_drf_request(serializer: Serializer, request: Any) -> Any:
    """DRF discards a JSON body after parsing it, so the body is encoded from the parsed data."""
    state = vars(request)
    data = {"request": serializer.write(state["_request"])}
    if "_user" in state:
        data["user"] = serializer.write(state["_user"])
    if type(state["_full_data"]) in (dict, list):
        body = json.dumps(state["_full_data"], default=str).encode()
        data["json"] = serializer.write(cases.redact_body(body, "application/json").decode())
    return {"$django_drf_request": data}


def _deserialize_drf_request(deserializer: Deserializer, data: Any) -> Any:
    request = deserializer.memoize(Request.__new__(Request))
    parsers = [parser_class() for parser_class in api_settings.DEFAULT_PARSER_CLASSES]
    request.__init__(deserializer.read(data["request"]), parsers)
    request._authenticator = request._auth = None
    request._user = deserializer.read(data["user"]) if "user" in data else AnonymousUser()
    if "json" in data:
        request._data = request._full_data = json.loads(data["json"])
    return request


def serialize_queryset(serializer: Serializer, queryset: Any) -> Any:
    """A query is code, so only an evaluated QuerySet of model instances is serialized."""
    rows = queryset._result_cache
    if rows is None or not all(isinstance(row, queryset.model) for row in rows):
        return serializer.omit_value(type(queryset))
    return {"$django_queryset": serializer.write([queryset.model._meta.label, rows])}


def _deserialize_queryset(deserializer: Deserializer, data: Any) -> Any:
    label, rows = deserializer.read(data)
    queryset = apps.get_model(label)._default_manager.filter(pk__in=[row.pk for row in rows])
    queryset._result_cache, queryset._prefetch_done = rows, True
    return queryset


READERS = {
    "django_request": _deserialize_request,
    "django_drf_request": _deserialize_drf_request,
    "django_anonymous": lambda _deserializer, _data: AnonymousUser(),
    "django_queryset": _deserialize_queryset,
}
