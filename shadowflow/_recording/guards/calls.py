"""Applies the rules of `operations` to a shadow's calls."""

import socket
from collections.abc import Iterator
from functools import _lru_cache_wrapper
from types import BuiltinMethodType, FrameType, MethodType, ModuleType
from typing import Any

from ..._application import is_application_class
from ..._context import ShadowRun, block_operation, get_context
from ..._values.introspection import get_base_names, get_class_attribute
from ..interceptor import Interceptor
from . import audit, output, sockets
from .bytecode import Attribute, Call, Expression, Global, Local, Operation, Site
from .initialization import find_initializer
from .locks import track_lock
from .module_state import get_module_state, is_exempt_class
from .operations import ALL_METHODS, CLIENT_REASON, MONITORED, RESOURCE_REASON, Rule
from .ownership import is_foreign, is_guarded
from .references import (
    UNKNOWN,
    Reference,
    Scope,
    cache_by_class,
    is_application_function,
    is_instance,
    is_plain_key,
    resolve,
)
from .variables import check_object, check_store

_CONNECTION = (
    "the shadow used a database driver directly; connect through effects.database(connect)"
)
_SETTING = (
    "the shadow called {}, which affects the whole process; wrap the call in effects.writes, or "
    "skip it if in_shadow()"
)
_RULES = {
    (owner, name): rule
    for rule, owners, names in MONITORED
    for owner in owners.split()
    for name in names.split()
}
_NAMES = {name for _, name in _RULES} | {"copyfileobj", "dump"}  # the last two take a file
_OBJECT_RULES = (Rule.RECEIVER, Rule.ARGUMENT, Rule.RESOURCE)
_INSPECTING_FUNCTIONS = (bool, callable, getattr, hasattr, id, isinstance, repr, str, type)
_BOUND_TYPES = (MethodType, BuiltinMethodType, type(iter(()).__next__))


@cache_by_class
def _find_method_rule(cls: Any, name: str) -> Rule | None:
    """The nearest class's rule applies, so `object` is last."""
    if is_exempt_class(cls):
        return None
    owners = sorted(get_base_names(cls), key="builtins.object".__eq__)
    rules = [_RULES.get((owner, key)) for owner in owners for key in (name, ALL_METHODS)]
    return next(filter(None, rules), None)


def _get_name(function: Any) -> str:
    """Return "" for a callable object, whose attributes may run application code."""
    is_routine = hasattr(type(function), "__get__") or is_instance(function, _BOUND_TYPES)
    is_named = is_routine and not is_application_class(type(function))
    return str(getattr(function, "__name__", "")) if is_named else ""


def _iterate_rules(
    call: Call, scope: Scope, function: Any, first_argument: Any
) -> Iterator[tuple[Rule, Reference, str]]:
    """Yield each rule that applies to a call, with its object and the name of the operation."""
    if type(function) is MethodType:
        function, first_argument = function.__func__, function.__self__
    name = _get_name(function)
    if is_instance(function, _BOUND_TYPES) and not is_instance(function.__self__, ModuleType):
        first_argument = function.__self__
    elif name:
        package = str(getattr(function, "__module__", "")).partition(".")[0]
        if rule := _RULES.get((package, name)):
            argument = resolve(call.args[0], scope) if call.args else Reference(first_argument)
            is_known = argument.value is not UNKNOWN or "." in function.__qualname__
            yield rule, argument if is_known else Reference(first_argument), f"{package}.{name}"
        if "." not in function.__qualname__:
            name = ""
    receiver = resolve(call.function, scope)
    if type(call.function) is Attribute:
        receiver = resolve(call.function.base, scope)
        is_instance_known = not is_instance(receiver.value, (sentinel, type, ModuleType))
        if name == call.function.name and type(first_argument) is type(receiver.value):
            is_instance_known &= first_argument is receiver.value  # a getter has several branches
        if is_instance_known and (
            rule := _find_method_rule(type(receiver.value), call.function.name)
        ):
            yield rule, receiver, call.function.name
            return
    is_method = name and get_class_attribute(type(first_argument), name) is not None
    is_method = is_method and not is_instance(function, type)
    if is_method and (rule := _find_method_rule(type(first_argument), name)):
        yield rule, Reference(first_argument), name


def _find_consumer_rule(value: Any) -> Rule | None:
    """Return the rule for iterating `value`, or for passing it to a library, which may use it."""
    rule = _find_method_rule(type(value), "write") or _find_method_rule(type(value), "__next__")
    if rule is Rule.RESOURCE:
        return rule
    next_method = get_class_attribute(type(value), "__next__")
    return rule if next_method and not is_application_function(next_method) else None


def _iterate_consumed(
    expressions: tuple[Expression, ...], scope: Scope
) -> Iterator[tuple[Rule, Reference, str]]:
    for expression in expressions:
        reference = resolve(expression, scope)
        if rule := _find_consumer_rule(reference.value):
            yield rule, reference, "write"


def find_rules(
    site: Site, frame: FrameType, function: Any = None, first_argument: Any = None
) -> list[tuple[Rule, Reference, str]]:
    scope, call = Scope(frame.f_globals, frame.f_locals), site.target
    if site.operation is Operation.ITERATE or type(call) is not Call:
        return list(_iterate_consumed((call,), scope))
    if is_application_function(function.__func__ if type(function) is MethodType else function):
        return []  # its own instructions are watched
    rules = list(_iterate_rules(call, scope, function, first_argument))
    if function is next and (rule := _find_consumer_rule(first_argument)):
        rules.append((rule, Reference(first_argument), "__next__"))
    if not any(function is inspecting for inspecting in _INSPECTING_FUNCTIONS):
        rules += _iterate_consumed(call.args, scope)
    return rules


def must_watch(site: Site, frame: FrameType, function: Any, first_argument: Any) -> bool:
    """Decide from its first execution whether a call or an iteration can ever need a check."""
    if type(call := site.target) is Call and site.operation is Operation.CALL:
        is_callback = type(call.function) is Attribute and type(call.function.base) is Local
        is_polymorphic = not isinstance(call.function, Global | Attribute) or (
            is_callback and call.function.name != _get_name(function)
        )
        is_named = type(call.function) is Attribute and call.function.name in _NAMES
        is_special = function is print or function is next or type(function) is _lru_cache_wrapper
        if is_polymorphic or is_named or is_special:
            return True
    return bool(find_rules(site, frame, function, first_argument))


def check_call(
    shadow: ShadowRun, site: Site, frame: FrameType, function: Any, first_argument: Any
) -> None:
    state, scope = get_module_state(shadow), Scope(frame.f_globals, frame.f_locals)
    args = site.target.args if type(site.target) is Call else ()
    if function is print:
        output.instrument_streams()
    elif type(function) is _lru_cache_wrapper:
        return state.add_cache(function)
    if rules := find_rules(site, frame, function, first_argument):
        state.add_frame_roots(frame)
    for rule, reference, name in rules:
        if store := _convert_to_store(name, args, reference, scope):
            operands = Scope(frame.f_globals, {**scope.locals, "<object>": reference})
            check_store(shadow, store, frame, operands)
        elif rule is Rule.SET_UP:
            if not find_initializer(shadow):
                raise block_operation(_SETTING.format(name))
        elif rule is Rule.LOCK:
            track_lock(shadow, reference.value, name, may_fail=bool(args))
        elif rule in (Rule.RECEIVER, Rule.ARGUMENT):
            if not _has_no_effect(name, args, reference.value, scope):
                check_object(state, reference)
        elif (interceptor := get_context().interceptor) and rule is not Rule.SETTING:
            if rule is Rule.PATH and is_guarded(interceptor):
                audit.check_destination(interceptor, _find_destination(site.target, name, scope))
            elif is_guarded(interceptor):
                _check_io(shadow, interceptor, rule, reference, name)
        elif not (name.endswith(".setlocale") and len(args) < 2):  # which only reads
            raise block_operation(_SETTING.format(name))
    # If only the first argument mattered, the next call of this function needs no more than that.
    is_simple = all(
        rule in _OBJECT_RULES and item.value is first_argument for rule, item, _ in rules
    )
    if is_simple and function is not print and site.operation is Operation.CALL:
        state.checked_sites[site] = function
    return None


def _convert_to_store(
    name: str, args: tuple[Expression, ...], reference: Reference, scope: Scope
) -> Site | None:
    """Return the instruction that is equivalent to a call of `setattr` or `delattr`."""
    if name not in ("builtins.setattr", "builtins.delattr") or len(args) < 2:
        return None
    attribute = resolve(args[1], scope).value
    target = Attribute(Local("<object>"), attribute if type(attribute) is str else "*")
    return Site(Operation.STORE if len(args) == 3 else Operation.DELETE, target, args[-1])


def _has_no_effect(name: str, args: tuple[Expression, ...], container: Any, scope: Scope) -> bool:
    """Whether a method adds a key that `container` has, or removes one that it lacks."""
    if not (args and is_instance(container, (dict, set))):
        return False
    if name not in ("add", "setdefault", "discard", "pop"):
        return False
    key = resolve(args[0], scope).value
    return is_plain_key(key) and (key in container) == (name in ("add", "setdefault"))


def _find_destination(call: Expression, name: str, scope: Scope) -> Any:
    """Return the path or the file that a `Rule.PATH` call writes to, or None if it has none."""
    if type(call) is not Call:
        return UNKNOWN
    positional = call.args[name.startswith("pyarrow.") : len(call.args) - len(call.keywords)]
    keywords = dict(zip(reversed(call.keywords), reversed(call.args), strict=False))
    named = [keywords[key] for key in ("file", "path", "where", "dest") if key in keywords]
    return next((resolve(argument, scope).value for argument in (*positional, *named)), None)


def _check_io(
    shadow: ShadowRun, interceptor: Interceptor, rule: Rule, reference: Reference, name: str
) -> None:
    value, cls, state = reference.value, type(reference.value), get_module_state(shadow)
    is_connection = cls.__module__.startswith(("sqlite3", "psycopg2"))
    if rule is Rule.SOCKET:
        if name not in sockets.SEND_METHODS.split() or value.type != socket.SOCK_DGRAM:
            sockets.check_socket(interceptor, value, name)
    elif rule is Rule.DESCRIPTOR:
        is_standard = type(value) is int and value <= 2
        if (variable := state.find_variable(reference._replace(value=UNKNOWN))) or is_standard:
            raise block_operation(RESOURCE_REASON.format("file descriptor"), variable)
    elif rule is Rule.CLIENT:
        reason = CLIENT_REASON.format(name if "." in name else f"{cls.__name__}.{name}")
        raise block_operation(_CONNECTION if is_connection else reason)
    elif name.startswith("write") and output.is_standard_stream(value):
        output.instrument_streams()
    elif is_foreign(shadow, reference, is_creation_observed=False):
        file_name = getattr(value, "name", None)
        if not (type(file_name) is str and interceptor.allowlist.covers_path(file_name)):
            reason = _CONNECTION if is_connection else RESOURCE_REASON.format(cls.__name__)
            raise block_operation(reason, file_name or state.find_variable(reference))
    elif "sqlite3.Connection" in get_base_names(cls):
        value.set_authorizer(audit.authorize_sqlite)
