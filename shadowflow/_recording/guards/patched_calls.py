"""Applies the rules of `operations` to the methods that can be patched."""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from ..._application import is_application_namespace
from ..._context import block_operation, get_context, suppress_instrumentation
from ..interceptor import Interceptor
from ..patching import Patch, intercept
from .initialization import find_initializer
from .operations import CLIENT_REASON, PATCHED, RESOURCE_REASON, Rule
from .ownership import add_resource, is_foreign, is_guarded, is_isolated
from .references import Reference
from .sockets import LiveSocketError


def _add_created(_: Interceptor, init: Any, resource: Any, /, *args: Any, **kwargs: Any) -> None:
    add_resource(resource)
    init(resource, *args, **kwargs)


def check_resource(interceptor: Interceptor, resource: object) -> None:
    shadow = get_context().shadow if is_guarded(interceptor) else None
    if shadow and is_foreign(shadow, Reference(resource), is_creation_observed=True):
        error_type = LiveSocketError if hasattr(resource, "sock") else RuntimeError
        reason = RESOURCE_REASON.format(type(resource).__name__)
        raise block_operation(reason, error_type=error_type)


def _guard_resource(replayer: Interceptor, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    check_resource(replayer, args[0])
    return method(*args, **kwargs)


def _guard_client(interceptor: Interceptor, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    if is_guarded(interceptor):
        raise block_operation(CLIENT_REASON.format(method.__qualname__))
    return method(*args, **kwargs)


def _guard_interpreter(interceptor: Interceptor, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A subinterpreter has none of our patches, so its effects can be neither seen nor blocked."""
    if is_guarded(interceptor):
        raise block_operation(CLIENT_REASON.format(method.__qualname__))
    for recorder in () if interceptor.is_replaying else interceptor.get_active_interceptors():
        recorder.has_unrecorded_effects |= not recorder.allowlist.allows_everything
    with suppress_instrumentation():
        return method(*args, **kwargs)


def _skip_set_up(_: Interceptor, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A library's call is not skipped, since it may never repeat it."""
    shadow, is_application = (
        get_context().shadow,
        is_application_namespace(sys._getframe(2).f_globals),
    )
    if shadow and is_application and is_isolated() and not find_initializer(shadow):
        return None
    return function(*args, **kwargs)


def _declare_patches() -> Iterator[Patch]:
    for rule, owners, names in PATCHED:
        for owner in owners.split():
            declare = partial(intercept, owner, names)
            if rule is Rule.RESOURCE:
                yield intercept(owner, "__init__", replay=_add_created)
                yield declare(replay=_guard_resource)
            elif rule is Rule.CLIENT:
                yield declare(replay=_guard_client, includes_subclasses=True)
            elif rule is Rule.INTERPRETER:
                yield declare(_guard_interpreter)
            else:
                yield declare(replay=_skip_set_up)


PATCHES = list(_declare_patches())
