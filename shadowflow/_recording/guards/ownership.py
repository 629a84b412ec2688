"""The rule for sockets, queues, files and connections: a shadow uses only those that it created."""

from typing import Any
from weakref import WeakValueDictionary

from ..._context import Mode, ShadowRun, get_context
from ..._runtime.imports import is_debugger, is_import_or_finalizer
from ..interceptor import Interceptor
from .module_state import get_module_state
from .references import Reference


class CreatedResources(WeakValueDictionary[int, Any]):
    """What a shadow has created, by id, among the classes whose creation can be observed."""


def is_isolated() -> bool:
    """Whether this is a shadow's own code, and not code that serves the whole process."""
    return get_context().shadow is not None and not (is_import_or_finalizer() or is_debugger())


def is_guarded(interceptor: Interceptor) -> bool:
    """Whether the I/O of the running code is subject to the guards."""
    is_exempt = get_context().mode is Mode.PASSTHROUGH or interceptor.allowlist.allows_everything
    return interceptor.is_replaying and not is_exempt and is_isolated()


def add_resource(resource: object) -> None:
    if shadow := get_context().shadow:
        shadow.get_state(CreatedResources)[id(resource)] = resource


def release_resources() -> None:
    """Transfer what the running shadow has created so far to live code."""
    if shadow := get_context().shadow:
        shadow.get_state(CreatedResources).clear()
        get_module_state(shadow).has_started_service = True


def is_created(resource: object) -> bool:
    shadow = get_context().shadow
    return shadow is not None and id(resource) in shadow.get_state(CreatedResources)


def is_foreign(shadow: ShadowRun, reference: Reference, *, is_creation_observed: bool) -> bool:
    """A resource that a variable holds is foreign, even if the shadow initialized that variable.

    That alone decides for a C class, whose creation is not observed: among the arguments, its
    instance would have been replaced by a placeholder.
    """
    state = get_module_state(shadow)
    if is_creation_observed and not is_created(reference.value):
        return not state.is_permitted(reference)
    may_be_held = not is_creation_observed or state.initializations or state.cached_codes
    return bool(may_be_held and state.find_variable(reference)) and not state.is_permitted(
        reference
    )
