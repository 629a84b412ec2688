"""Tracks the request that Django is handling, and finds its URL pattern."""

import weakref
from collections.abc import Callable, Iterable
from functools import partial, wraps
from typing import Any

lazy from django.http import HttpRequest
lazy from django.urls import get_resolver

from ..._context import get_context, use_state
from ..._recording.patching import Patch
from ..web.middleware_state import set_request_finder
from ..web.routes import RequestTarget


class _ActiveRequest(weakref.ref[Any]):
    """Weak, because a shadow's copy of the context outlives the request."""


def _wrap_get_response(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def get_response(handler: Any, request: Any) -> Any:
        set_request_finder(partial(_create_target, request))
        with use_state(_ActiveRequest(request)):
            return original(handler, request)

    return get_response


def _wrap_get_response_async(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    async def get_response_async(handler: Any, request: Any) -> Any:
        with use_state(_ActiveRequest(request)):
            return await original(handler, request)

    return get_response_async


def _match_route(entry: Any, path: str) -> tuple[str, dict[str, str]] | None:
    """Like `resolve`, except that it calls no converter, since one may run a query."""
    if not (match := entry.pattern.regex.search(path)):
        return None
    route = str(entry.pattern).removeprefix("^")
    if not hasattr(entry, "url_patterns"):
        return route, match.groupdict("")
    for child in entry.url_patterns:
        if suffix := _match_route(child, path[match.end() :]):
            return route + suffix[0], match.groupdict("") | suffix[1]
    return None


def _create_target(request: Any) -> RequestTarget:
    if match := request.resolver_match:
        route = "/" + (match.route or "").removeprefix("^"), match.kwargs
    else:  # a middleware is running or has responded, or no pattern matches
        resolver = get_resolver(getattr(request, "urlconf", None))
        route = _match_route(resolver, request.path_info) or ("", {})
    return RequestTarget(request.META, request.path, route[0].removesuffix("$"), route[1])


def find_target(args: Iterable[object]) -> RequestTarget | None:
    """Outside Django's handler, as for a stored case, a resolved request in `args` is used."""
    if (reference := get_context().find_state(_ActiveRequest)) and (request := reference()):
        return _create_target(request)
    for arg in args:
        if issubclass(type(arg), HttpRequest) and vars(arg).get("resolver_match"):
            return _create_target(arg)
    return None


PATCHES = [
    Patch("django.core.handlers.base:BaseHandler", "get_response", _wrap_get_response),
    Patch("django.core.handlers.base:BaseHandler", "get_response_async", _wrap_get_response_async),
]
