"""The copy functions for classes that have no registered one, selected by `Structure`."""

from collections import deque
from collections.abc import Callable
from copy import _reconstruct, deepcopy  # type: ignore[attr-defined]
from datetime import date, datetime, time, timedelta
from functools import partial
from sys import getsizeof
from typing import Any

from ..._errors import raise_if_interrupt
from ..introspection import (
    Slots,
    find_global_names,
    get_class_attribute,
    get_slots,
    get_stored_attributes,
    is_library_module,
    is_module_level,
    restore_attributes,
    restore_exception,
)
from ..paths import LimitError
from ..structure import (
    IMMUTABLE_CONTAINERS,
    Kind,
    Structure,
    fill_container,
    get_contents,
    get_native_constructor,
)
from .copier import Copier, create_placeholder, share_original
from .pickled import Layout, NamedTupleLayout, StructuralCopy

_CONSTRUCTOR_ARGUMENTS: dict[type, Callable[[Any], Any]] = {
    datetime: lambda value: datetime.__reduce_ex__(value, 4)[1],
    time: lambda value: time.__reduce_ex__(value, 4)[1],
    date: lambda value: date.__reduce__(value)[1],
    timedelta: lambda value: timedelta.__reduce__(value)[1],
    complex: lambda value: (complex.__complex__(value),),
}
_PICKLE_METHODS = ("__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs__")


def copy_state(copier: Copier, value: Any, copy: Any, slots: Slots | None = None) -> Any:
    """Memoize the new object `copy`, set copies of `value`'s attributes on it, and return it."""
    slots = get_slots(type(value)) if slots is None else slots
    copier.memoize(value, copy)
    return restore_attributes(copy, copier.copy_fields(get_stored_attributes(value, slots)), slots)


def copy_object(slots: Slots, copier: Copier, value: Any) -> Any:
    """Copy an object attribute by attribute."""
    return copy_state(copier, value, object.__new__(type(value)), slots)


def _is_sentinel_object(value: object) -> bool:
    """Whether an object without attributes cannot have any, or is a module's marker constant.

    A module-level service is not a sentinel: its methods may set attributes later.
    """
    cls = type(value)
    if not (cls.__dictoffset__ or get_slots(cls)):
        return True
    names = find_global_names(cls.__module__, value)
    if is_library_module(cls.__module__):
        return bool(names)
    attributes = [name for base in cls.__mro__ for name in vars(base)]
    return any(map(str.isupper, names)) and all(name.startswith("__") for name in attributes)


def _copy_undeclared(slots: Slots, copier: Copier, value: Any) -> Any:
    """Like `copy_object`, but shares a sentinel or a module-level decorator object."""
    state = get_stored_attributes(value, slots)
    if not state and _is_sentinel_object(value):
        return value
    if "__wrapped__" in state and is_module_level(value):
        return value
    copy = copier.memoize(value, object.__new__(type(value)))
    return restore_attributes(copy, copier.copy_fields(state), slots)


def _copy_container(base: Any, slots: Slots, copier: Copier, value: Any) -> Any:
    cls = type(value)
    copier.count_values(base.__len__(value))
    items = get_contents(base, value)
    copy_items: Any = copier.copy_dict_items if type(items) is dict else copier.copy_list_items
    if base in IMMUTABLE_CONTAINERS:
        copy = base.__new__(cls, copy_items(items))
        if (existing_copy := copier.get_copy(value)) is not None:  # `value` is in a cycle
            return existing_copy
    else:
        copy = copier.memoize(value, base.__new__(cls))
        fill_container(base, copy, copy_items(items), value.maxlen if base is deque else None)
    return copy_state(copier, value, copy, slots) if slots or cls.__dictoffset__ else copy


def _copy_scalar(base: Any, slots: Slots, copier: Copier, value: Any) -> Any:
    """Copy an instance of a subclass of an immutable type, whose attributes may be mutable."""
    if not (slots or type(value).__dictoffset__):
        return value
    get_arguments = _CONSTRUCTOR_ARGUMENTS.get(base)
    arguments = get_arguments(value) if get_arguments else [get_contents(base, value)]
    return copy_state(copier, value, base.__new__(type(value), *arguments), slots)


def copy_exception(copier: Copier, error: BaseException) -> Any:
    """Copy an exception without its traceback."""
    cls = type(error)
    group = error if isinstance(error, BaseExceptionGroup) else None
    arguments = (group.message, copier.copy(group.exceptions)) if group else ()
    copy = copier.memoize(error, get_native_constructor(cls)(cls, *arguments))
    state = copier.copy_fields(get_stored_attributes(error, get_slots(cls)))
    restore_exception(copy, copier.copy(error.args, "args"), state)
    for name in "__cause__", "__context__", "__suppress_context__":
        vars(BaseException)[name].__set__(copy, copier.copy(getattr(error, name), name))
    return copy


def _copy_native_object(copier: Copier, value: Any) -> Any:
    """Copy an object that has state in C, through `__deepcopy__` or `__reduce_ex__`."""
    try:
        if get_class_attribute(type(value), "__deepcopy__"):
            copier.count_bytes(getsizeof(value))
            return deepcopy(value)
        reduction = value.__reduce_ex__(4)
        if isinstance(reduction, str):  # the name of a module's constant
            return value
        constructor, args, state, items, pairs = (*reduction, None, None, None)[:5]
        copies = copier.copy((args, state, list(items or ()), list(pairs or ())))
        # No public function applies a reduction without pickling it to bytes.
        return _reconstruct(value, None, constructor, *copies)
    except LimitError, RecursionError:
        raise
    except Exception as error:
        raise_if_interrupt(error)
        return copier.create_placeholder(value)


def _create_object_copy_function(structure: Structure) -> StructuralCopy:
    cls, slots, is_declared = structure.cls, structure.slots, structure.fields is not None
    copy_function = StructuralCopy(copy_object if is_declared else _copy_undeclared, slots)
    # A custom `__hash__` may read the attributes as soon as the copy is added to a set.
    has_default_hash = get_class_attribute(cls, "__hash__") in (None, object.__hash__)
    copy_function.can_defer = is_declared or has_default_hash
    # `Layout` uses ordinary attribute access, which must run none of the class's code.
    has_direct_access = (
        get_class_attribute(cls, "__getattribute__") is object.__getattribute__
        and (is_declared or not get_class_attribute(cls, "__getattr__"))
        and all(get_class_attribute(cls, name) is slot for name, slot in slots.items())
    )
    is_callable = get_class_attribute(cls, "__call__")
    if has_direct_access and (slots or cls.__dictoffset__) and not is_callable:
        copy_function.layout = Layout(cls, slots)
    return copy_function


def create_copy_function(structure: Structure) -> Callable[[Copier, Any], Any]:
    cls, base = structure.cls, structure.storage_type
    if structure.kind is Kind.EXCEPTION:
        return copy_exception
    if structure.is_constant or (structure.kind is Kind.SCALAR and base is None):
        return share_original
    if structure.kind is Kind.SCALAR:
        if base is object:
            return partial(copy_object, structure.slots)
        return StructuralCopy(_copy_scalar, base, get_slots(cls, excluded_base=base))
    if structure.is_resource:  # a copy's finalizer would release what the original still uses
        return create_placeholder
    if base is object:
        return _create_object_copy_function(structure)
    if base is not None:
        copy_function = StructuralCopy(_copy_container, base, structure.slots)
        if get_class_attribute(cls, "__iter__") is tuple.__iter__ and not cls.__dictoffset__:
            copy_function.layout = NamedTupleLayout(cls)
        return copy_function
    is_copyable = get_class_attribute(cls, "__deepcopy__") or any(
        get_class_attribute(cls, name) is not vars(object).get(name) for name in _PICKLE_METHODS
    )
    return _copy_native_object if is_copyable else create_placeholder
