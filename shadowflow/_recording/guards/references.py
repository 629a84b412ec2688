"""Evaluates a `bytecode` expression against a frame, without running any application code."""

import builtins
import logging
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import _lru_cache_wrapper, lru_cache
from importlib.util import resolve_name
from types import (
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple, cast

from ..._application import is_application_namespace
from ..._values.introspection import get_class_attribute
from ..._values.scalars import IMMUTABLE_TYPES
from .bytecode import (
    NAMESPACE,
    NEW,
    Attribute,
    Call,
    Constant,
    Expression,
    Global,
    Import,
    Item,
    Local,
    concatenate,
    pack_tuple,
)
from .watched_code import get_analysis

UNKNOWN, UNBOUND = sentinel("UNKNOWN"), sentinel("UNBOUND")
_MAX_CALL_DEPTH = 4
_INDEXERS = ("at", "iat", "iloc", "loc")  # a store into one changes its DataFrame
_PURE_FUNCTIONS = (concatenate, format, int, len, logging.getLogger, pack_tuple, str)  # for keys
_SELECTING_FUNCTIONS = ("choice", "iter", "max", "min", "next", "reversed")  # return a member


class Scope(NamedTuple):
    globals: dict[str, Any]
    locals: Mapping[str, Any]  # values, or the `Reference`s that were passed to a getter
    depth: int = 0


class Reference(NamedTuple):
    """A value, the reference to the object that holds it, and its name if that is a namespace."""

    value: Any
    parent: Reference | None = None
    name: str | None = None

    def iterate_chain(self) -> Iterator[Reference]:
        reference: Reference | None = self
        while reference:
            yield reference
            reference = reference.parent


_UNKNOWN_REFERENCE = Reference(UNKNOWN)


def cache_by_class[F: Callable[..., Any]](function: F) -> F:
    """The cache is bounded, since some programs create classes without bound."""
    return cast(F, lru_cache(maxsize=4096)(function))


def is_instance(value: object, classes: Any) -> bool:
    """Unlike `isinstance`, it does not evaluate a lazy object's `__class__`."""
    return issubclass(type(value), classes)


def is_application_function(value: Any) -> bool:
    return type(value) is FunctionType and is_application_namespace(value.__globals__)


def resolve_namespace(namespace: dict[str, Any]) -> Reference:
    module = sys.modules.get(namespace.get("__name__", ""))
    is_imported = type(module) is ModuleType and vars(module) is namespace
    return Reference(namespace, Reference(module) if is_imported else None, "")


def _resolve_variable(namespace: Reference, name: str, default: object) -> Reference:
    value = namespace.value.get(name, default)
    if name == "current_app" and type(value).__name__ == "LocalProxy":
        with suppress(RuntimeError):  # unlike Flask's other proxies, it leads to a shared object
            value = value._get_current_object()
    return Reference(value, namespace, name)


def resolve(expression: Expression, scope: Scope) -> Reference:
    match expression:
        case Local(name):
            value = scope.locals.get(name, UNKNOWN)
            return value if type(value) is Reference else Reference(value)
        case Global(name):
            namespace = resolve_namespace(scope.globals)
            if expression is NAMESPACE:
                return namespace
            return _resolve_variable(namespace, name, vars(builtins).get(name, UNBOUND))
        case Attribute(base, name):
            return resolve_attribute(resolve(base, scope), name, scope.depth)
        case Item(base, key):
            return resolve_item(resolve(base, scope), resolve(key, scope).value)
        case Call():
            return _resolve_call(expression, scope)
        case Constant(value):
            return _UNKNOWN_REFERENCE if expression is NEW else Reference(value)
        case Import(name):
            with suppress(ImportError):
                name = resolve_name(name, scope.globals.get("__package__"))
            return Reference(sys.modules.get(name, UNKNOWN))
    return _UNKNOWN_REFERENCE


def resolve_attribute(owner: Reference, name: str, depth: int = 0) -> Reference:
    value, cls = owner.value, type(owner.value)
    if type(value) is sentinel:
        return Reference(UNKNOWN, owner.parent if value is UNKNOWN else None)
    if name == "__class__":
        return Reference(cls)
    if issubclass(cls, ModuleType):
        namespace = Reference(object.__getattribute__(value, "__dict__"), owner, "")
        if name == "__dict__":
            return namespace
        return _resolve_variable(namespace, name, UNBOUND)
    is_class = issubclass(cls, type)
    classes = (*value.__mro__, *cls.__mro__[:-2]) if is_class else cls.__mro__  # and its metaclass
    bases = [base for base in classes if name in vars(base)]
    member = vars(bases[0])[name] if bases else UNBOUND
    if not is_class:
        if name in _INDEXERS and type(member) is property:
            return owner
        if type(member) is property:
            return _resolve_result(member.fget, [owner], depth)
        is_stored = type(member) in (MemberDescriptorType, GetSetDescriptorType)
        if is_stored or not hasattr(type(member), "__get__"):
            try:
                if (stored := object.__getattribute__(value, name)) is not member:
                    return Reference(stored, owner)
            except AttributeError, TypeError:
                return Reference(UNBOUND, owner)
        elif hasattr(type(member), "__set__"):
            return _UNKNOWN_REFERENCE
        elif type(state := resolve_attribute(owner, "__dict__").value) is dict and name in state:
            return Reference(state[name], owner)
    return Reference(member, Reference(bases[0] if bases else value), name)


def resolve_target(target: Expression, scope: Scope) -> Reference:
    """Like `resolve`, except that the parent is the object that a store would change."""
    match target:
        case Attribute(base, name):
            owner = resolve(base, scope)
            member = resolve_attribute(owner, name)
            if is_instance(owner.value, ModuleType):
                return member
            return Reference(member.value, owner, name if is_instance(owner.value, type) else None)
        case Item(base, key):
            owner = resolve(base, scope)
            return resolve_item(owner, resolve(key, scope).value)._replace(parent=owner)
    return resolve(target, scope)


def resolve_item(owner: Reference, key: Any) -> Reference:
    """An item of a library's container is unknown, since that may create it on demand."""
    container, name = owner.value, "*" if owner.name == "" else None  # a key may be content
    for base in (dict, list, tuple, deque):
        if is_instance(container, base):
            if not is_plain_key(key):
                return _UNKNOWN_REFERENCE if type(key) is slice else Reference(UNKNOWN, owner, name)
            try:
                item = (
                    dict.get(container, key, UNBOUND)
                    if base is dict
                    else base.__getitem__(container, key)
                )
            except IndexError, TypeError:
                item = UNBOUND
            return Reference(item, owner, name)
    return Reference(UNKNOWN, owner.parent if container is UNKNOWN else None)


def is_plain_key(key: Any) -> bool:
    """Whether hashing and comparing `key` runs no application code."""
    if type(key) is tuple:
        return all(map(is_plain_key, key))
    return type(key) is not sentinel and (
        type(key) in IMMUTABLE_TYPES or is_instance(key, (type, Enum))
    )


def _get_callee_name(call: Call) -> str | None:
    return call.function.name if isinstance(call.function, Global | Attribute) else None


def _resolve_call(call: Call, scope: Scope) -> Reference:
    function = resolve(call.function, scope)
    args, value = [resolve(arg, scope) for arg in call.args], function.value
    if type(call.function) is Attribute and type(value) is MethodDescriptorType:
        args.insert(0, resolve(call.function.base, scope))
    is_pure = any(value is item for item in _PURE_FUNCTIONS) or (
        type(value) is MethodDescriptorType and value.__objclass__ is str
    )
    if is_pure and not call.keywords and all(is_plain_key(arg.value) for arg in args):
        with suppress(TypeError, ValueError):
            return Reference(value(*[arg.value for arg in args]))
    is_library_call = not is_application_function(
        value.__func__ if type(value) is MethodType else value
    )
    if (
        args
        and is_library_call
        and (value is iter or _get_callee_name(call) in _SELECTING_FUNCTIONS)
    ):
        return Reference(UNKNOWN, args[0] if args[0].value is not UNKNOWN else args[0].parent)
    if type(value) is MethodType:
        args.insert(0, Reference(value.__self__, function))
        value = value.__func__
    elif type(call.function) is Attribute and function.parent and function.parent.name is None:
        receiver = resolve(call.function.base, scope)
        is_class = is_instance(receiver.value, type)
        if type(value) is classmethod:
            args.insert(0, receiver if is_class else Reference(type(receiver.value)))
        elif type(value) is FunctionType and not is_class:
            args.insert(0, receiver)
    if type(value) in (classmethod, staticmethod):
        value = value.__func__
    if is_instance(value, type):  # a singleton's class returns its instance
        args.insert(0, function)
        value = get_class_attribute(type(value), "__call__")
        value = value if type(value) is FunctionType else function.value.__new__
    if type(value) is _lru_cache_wrapper:
        return Reference(UNKNOWN, function._replace(value=value))
    return _resolve_result(value, args, scope.depth)


def _resolve_result(function: Any, args: list[Reference], depth: int) -> Reference:
    """Return what an application's getter returns, if that is held by some object."""
    if depth < _MAX_CALL_DEPTH and is_application_function(function):
        code = function.__code__
        names = code.co_varnames[: code.co_argcount]
        scope = Scope(function.__globals__, dict(zip(names, args, strict=False)), depth + 1)
        analysis = get_analysis(code)
        names_returned = [item.name for item in analysis.returns if type(item) is Local]
        definitions = [
            item for name in names_returned for item in analysis.definitions.get(name, ())
        ]
        for expression in (*analysis.returns, *definitions):
            if (result := resolve(expression, scope)).parent and result.value is not UNBOUND:
                return result
    return _UNKNOWN_REFERENCE
