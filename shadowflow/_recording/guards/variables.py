"""Blocks a shadow's changes to module and class variables, and to the objects that they hold."""

import inspect
from collections import defaultdict
from types import FrameType, FunctionType, MemberDescriptorType
from typing import Any

from ..._comparison import Outcome
from ..._context import ShadowRun, block_operation
from ..._values.introspection import find_global, get_class_attribute, is_module_level
from .bytecode import (
    Attribute,
    Expression,
    IfTruthy,
    Import,
    Local,
    Operation,
    Site,
    get_base,
)
from .initialization import permit_initialization
from .module_state import ModuleState, get_module_state, is_exempt_class, is_stateful
from .references import (
    UNBOUND,
    UNKNOWN,
    Reference,
    Scope,
    is_application_function,
    is_instance,
    resolve,
    resolve_target,
)
from .watched_code import get_analysis

_CHANGED = (
    "the shadow tried to change {}, which live code shares; list its object or its module in "
    "share, or wrap the function that changes it in effects.reads or effects.writes"
)
_UPDATE_METHODS = ("__iadd__", "__ior__")


def check_object(state: ModuleState, reference: Reference, target: Reference | None = None) -> None:
    """Block a change to the object of `reference`, or to its member `target`."""

    def find_variable() -> str | None:
        return (target and target.name and state.find_name(target)) or state.find_variable(
            reference
        )

    if find_variable() and not state.is_permitted(reference):
        state.discard_index()
        if variable := find_variable():
            raise block_operation(_CHANGED.format(variable), variable, Outcome.UNCOMPARABLE)


def _is_delegated(owner: Any, target: Expression) -> bool:
    """Whether the store calls a setter that is guarded itself, or that isolates the value."""
    if type(target) is not Attribute:
        return is_application_function(get_class_attribute(type(owner), "__setitem__"))
    setter = get_class_attribute(type(owner), target.name)
    if type(setter) is property:
        field = get_class_attribute(type(owner), f"_{target.name}")
        return is_application_function(setter.fset) or is_exempt_class(type(field))
    if hasattr(type(setter), "__set__") and type(setter) is not MemberDescriptorType:
        return is_exempt_class(type(setter))
    return is_application_function(get_class_attribute(type(owner), "__setattr__"))


def _keeps_value(site: Site, scope: Scope, value: Any) -> bool:
    if site.value == IfTruthy(site.target):
        return is_stateful(value) or bool(value)
    new_value = resolve(site.value, scope).value
    is_equal = type(value) in (str, int) and type(new_value) is type(value) and new_value == value
    return is_equal or (value is not UNKNOWN and new_value is value)


def check_store(shadow: ShadowRun, site: Site, frame: FrameType, scope: Scope) -> bool:
    """Check an assignment or a deletion. Return True if no variable holds its object."""
    state, target = get_module_state(shadow), resolve_target(site.target, scope)
    owner = target.parent or Reference(frame.f_code)  # the code identifies a closure's variables
    variable = (target.name and state.find_name(target)) or state.find_variable(owner)
    if not variable or (not target.name and _is_delegated(owner.value, site.target)):
        return not variable
    is_permitted = site.operation is Operation.STORE and (
        _keeps_value(site, scope, target.value)
        or permit_initialization(shadow, frame, site.target, target, scope, variable)
    )
    if not is_permitted:
        check_object(state, owner, target)
    return False


def check_site(shadow: ShadowRun, site: Site, frame: FrameType) -> bool:
    """Check an instruction other than a call. Return False if it need not be watched again."""
    state, scope = get_module_state(shadow), Scope(frame.f_globals, frame.f_locals)
    if site.operation is Operation.SUBSCRIPT:
        item = resolve_target(site.target, scope)
        if not (item.parent and is_instance(item.parent.value, defaultdict)):
            return False
        if item.value is UNBOUND or item.value is UNKNOWN:
            check_object(state, item.parent)
    elif site.operation is Operation.UPDATE:
        operand = resolve(site.target, scope)
        if not is_stateful(operand.value):
            return False
        methods = [get_class_attribute(type(operand.value), name) for name in _UPDATE_METHODS]
        if any(method and not is_application_function(method) for method in methods):
            check_object(state, operand)
    elif _is_construction(site, frame):
        return False
    else:
        state.add_frame_roots(frame)
        if check_store(shadow, site, frame, scope) and type(base := get_base(site.target)) is Local:
            state.checked_sites[site] = base.name
    return True


def _is_construction(site: Site, frame: FrameType) -> bool:
    """Whether `__init__` assigns to a new instance. A singleton's `__new__` returns an old one."""
    code = frame.f_code
    if code.co_name != "__init__" or type(site.target) is not Attribute or not code.co_argcount:
        return False
    is_self = site.target.base == Local(code.co_varnames[0])
    return is_self and not is_application_function(
        type(frame.f_locals[code.co_varnames[0]]).__new__
    )


def has_roots(frame: FrameType) -> bool:
    """Whether the function defines a class, or reads a variable whose object can be changed."""
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED or frame.f_code.co_freevars:
        return True
    for expression in get_analysis(frame.f_code).reads:
        reference = resolve(expression, Scope(frame.f_globals, frame.f_locals))
        may_change = reference.value is None or is_stateful(reference.value)
        if (reference.name and may_change) or type(get_base(expression)) is Import:
            return True
    return False


def add_roots(shadow: ShadowRun, frame: FrameType) -> None:
    """Called when a shadow first enters a function."""
    code, state = frame.f_code, get_module_state(shadow)
    state.add_roots(get_analysis(code).reads, frame)
    if not code.co_flags & inspect.CO_OPTIMIZED:
        state.own_namespaces.add(code.co_qualname)
    if code.co_name == "<module>" and "__spec__" not in frame.f_globals:
        state.own_namespaces.add(id(frame.f_globals))
    for function in map(
        frame.f_locals.get, code.co_freevars
    ):  # this may be its decorator's wrapper
        if type(function) is FunctionType and is_module_level(function):
            add_function(shadow, find_global(function.__module__, function.__qualname__))


def add_function(shadow: ShadowRun, function: Any) -> None:
    """A module-level function is not copied, and its defaults and closure may hold state."""
    if type(function) is FunctionType and is_stateful(function) and is_module_level(function):
        name = f"{function.__module__}.{function.__qualname__}"
        get_module_state(shadow).add_root(function, name)
