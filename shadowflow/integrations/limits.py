"""`limits` and Flask-Limiter. Every strategy uses a storage's methods, so those are recorded."""

from annotationlib import Format
from collections.abc import Sequence
from functools import cache, partial
from hashlib import sha256
from inspect import signature
from typing import Any

from .._context import get_context, suppress_instrumentation
from .._recording.allowlist import Allowlist
from .._recording.channel import Channel, MatchedWrite, Write
from .._recording.interceptor import Interceptor
from .._recording.nondeterminism import RANDOM_CHANNEL
from .._recording.patching import Patch, intercept, intercept_module_attribute
from .._runtime.imports import is_import_or_finalizer
from .._values.copy.copier import share_original
from .._values.paths import declare_field_names
from .._values.registry import TypeHandler, registry
from .base import Integration
from .client_calls import reject_async_methods, skip_call

_STORAGE = "limits.storage:Storage"
_READ_METHODS = "get", "get_expiry", "get_moving_window", "get_sliding_window", "check"
_HIT_METHODS = "incr", "decr", "acquire_entry", "acquire_sliding_window_entry"
_METHODS = *_READ_METHODS, *_HIT_METHODS, "clear", "clear_sliding_window", "reset"

declare_field_names(
    ["limits", "storage", "key_prefix", "key", "digest", "limit", "expiry", "amount"]
)
# A copy of a `MemoryStorage` would include every key, and the timer thread that expires them.
_SHARED_CLASSES = "limits.Storage", "flask_limiter.Limiter"
registry.register(dict.fromkeys(_SHARED_CLASSES, TypeHandler(copy=share_original)))
# `RateLimitExceeded` holds one, whose other attributes are callbacks and configuration.
registry.register({"flask_limiter.RuntimeLimit": TypeHandler(lambda item: str(item.limit))})
_get_signature = cache(partial(signature, annotation_format=Format.STRING))


class _LimitChannel(Channel):
    """A request has the `storage` class, the `method`, and the method's arguments by name."""

    name = "limits"

    def get_writes(self, request: Any) -> Sequence[Write] | None:
        method = request["method"]
        if method in _READ_METHODS:
            return None
        shadow = get_context().shadow  # a case has only the digest, so both sides compare that
        content = self.get_identity(request) if shadow and shadow.is_case else request
        return [Write(("limits",), content, method)]

    def get_identity(self, request: Any) -> object:
        """A key may contain an API token, so a case stores only its `digest`."""
        identity = {"digest": sha256(str(request.get("key")).encode()).hexdigest(), **request}
        identity.pop("key", None)
        return identity

    def is_allowed(self, request: Any, allowlist: Allowlist) -> bool:
        return is_import_or_finalizer()

    def redact_for_case(self, request: Any, response: Any) -> tuple[Any, Any]:
        return self.get_identity(request), response

    def build_response(self, request: Any, matches: Sequence[MatchedWrite | None]) -> Any:
        """An unmatched hit is treated as the first of its window."""
        if matches[0]:
            return matches[0].interaction.response
        return request.get("amount", 1) if request["method"] == "incr" else True


_LIMITS = _LimitChannel()


def _call_storage(
    method: str, interceptor: Interceptor, original: Any, /, *args: Any, **kwargs: Any
) -> Any:
    def build_request() -> dict[str, Any]:
        bound = _get_signature(original).bind(*args, **kwargs)
        bound.apply_defaults()
        (_, storage), *arguments = bound.arguments.items()
        target = {"storage": type(storage).__name__, "key_prefix": vars(storage).get("key_prefix")}
        return {**dict(arguments), **target, "method": method}

    def send_request() -> Any:
        with suppress_instrumentation():  # Redis reads a window with a script, which is a write
            return original(*args, **kwargs)

    return interceptor.intercept_call(_LIMITS, build_request, send_request)


def _declare_storage_patch(method: str) -> Patch:
    wrapper = partial(_call_storage, method)
    return intercept(_STORAGE, method, wrapper, includes_subclasses=True, is_required=False)


def _read_clock(interceptor: Interceptor, get_time: Any) -> Any:
    return interceptor.intercept_call(RANDOM_CHANNEL, lambda: ["limits"], get_time)


INTEGRATION = Integration(
    minimum_versions={"limits": "5.0", "flask-limiter": "4.0"},
    private_names={_STORAGE: "incr", "flask_limiter": "_extension _manager"},
    patches=[
        *map(_declare_storage_patch, _METHODS),
        reject_async_methods("limits.aio.storage:Storage", " ".join(_METHODS)),
        # A sliding window's reset time and `Retry-After` are computed from the clock.
        intercept_module_attribute("limits.strategies", "time.time", _read_clock),
        intercept_module_attribute("flask_limiter._extension", "time.time", _read_clock),
        # A hint for a decorated candidate would disable the live endpoint's default limits.
        intercept("flask_limiter._manager:LimitManager", "add_endpoint_hint", replay=skip_call),
    ],
)
