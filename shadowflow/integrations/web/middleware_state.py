"""What a framework reports to `ShadowMiddleware`, which sees only the WSGI response."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..._context import get_context
from ..._recording.interceptor import Interceptor
from ..._recording.patching import Patch, intercept
from .errors import is_http_error
from .routes import RequestTarget


class MiddlewareState:
    """One application's handling of one request. That side's interceptor holds it.

    Attributes:
        target: The request, without its pattern.
        find_target: Returns the request with its pattern, if a known framework handles it.
        error: The last exception, other than an HTTP error, that reached the framework.
        has_debug_page: The body is a traceback, which contains the time and object addresses.
        changes: What the application changed without I/O, by its name under `@`.
        cookie_masks: The replacement for each signed cookie value whose data is compared under
            `@.session`.
    """

    error: Exception | None = None
    find_target: Callable[[], RequestTarget] | None = None
    has_debug_page = False

    def __init__(self, target: RequestTarget) -> None:
        self.target = target
        self.changes: dict[str, object] = {}
        self.cookie_masks: dict[str, str] = {}

    def pop_target(self) -> RequestTarget:
        """Return the request's final target, and release the framework's request."""
        find_target, self.find_target = self.find_target, None
        return find_target() if find_target else self.target


@dataclass(repr=False)
class ApplicationResult:
    """A WSGI response as data, with the exception that caused it if it is a server error."""

    response: dict[str, Any]
    error: Exception | None
    changes: dict[str, object]


def get_middleware_states() -> list[MiddlewareState]:
    """Return a state for each `ShadowMiddleware` that observes the running code."""
    if (interceptor := get_context().interceptor) is None:
        return []
    interceptors = dict.fromkeys([interceptor, *interceptor.get_active_interceptors()])
    return [state for item in interceptors if (state := item.find_state(MiddlewareState))]


def set_request_finder(find_target: Callable[[], RequestTarget]) -> None:
    """Call it when a framework starts to handle a request. A later subrequest has no effect."""
    for state in get_middleware_states():
        state.find_target = state.find_target or find_target


def report_error(error: Exception) -> None:
    if not is_http_error(type(error)):
        for state in get_middleware_states():
            state.error = error


def mask_cookie(value: str, mask: str) -> None:
    for state in get_middleware_states():
        state.cookie_masks[value] = mask


def _call_error_handler(_: Interceptor, original: Any, *args: Any, **kwargs: Any) -> Any:
    for argument in (*args, *kwargs.values()):
        if issubclass(type(argument), Exception):
            report_error(argument)
    return original(*args, **kwargs)


def observe_error_handler(owner: str, name: str) -> Patch:
    """Declare a function that takes an exception, and may turn it into a response."""
    return intercept(owner, name, _call_error_handler)
