"""Snapshot readers, which convert an object to data, selected by its class's `Structure`."""

import itertools
from collections import UserList, UserString
from collections.abc import Callable, MappingView, Set
from copy import copy as shallow_copy
from enum import Enum
from functools import cached_property, lru_cache, partial
from operator import attrgetter
from types import FunctionType
from typing import Any

from ..copy.copier import Copier
from ..introspection import (
    MAX_CACHED_NAMES,
    PublicNames,
    create_subclass_reader,
    find_global,
    get_class_attribute,
    get_slots,
    get_stored_attributes,
    is_module_level,
)
from ..limits import MAX_TEXT_BYTES, MAX_VALUES, TOO_MANY_VALUES, TOO_MUCH_TEXT
from ..paths import LimitError, UnreadableError, declare_field_names
from ..registry import TypeHandler
from ..scalars import BASE_TYPE_CONVERTERS, IMMUTABLE_TYPES, SCALAR_FORMATS, Literal, format_tagged
from ..structure import Kind, Structure, has_only_python_state
from ..tree import Deferred, SafeText, SetNode, UnreadablePart
from .mappings import convert_to_dict_view, create_items_reader, create_mapping_reader

_STREAM_REMEDY = "use a list, ignore, or (where it is the whole result) compare_iterators=True"
_sentinel_numbers = itertools.count(1)


class EnumMember:
    """An enum member, which the walker formats as one leaf."""

    def __init__(self, member: Enum) -> None:
        self.parts = [member._name_, member._value_]


def read_buffer(value: Any) -> bytes:
    if memoryview(value).nbytes > MAX_TEXT_BYTES:
        raise LimitError(TOO_MUCH_TEXT)
    return bytes(value)


@lru_cache(maxsize=4096)
def read_sentinel(value: Any) -> Literal:
    """Sentinels compare by identity, so one that its name does not identify is given a number."""
    name = f"{value.__module__}:{value.__name__}"
    if find_global(value.__module__, value.__name__) is not value:
        name += f"#{next(_sentinel_numbers)}"
    return Literal(format_tagged("sentinel", name))


def create_attribute_handler(class_name: str, *names: str) -> TypeHandler:
    """Return the handler for a C class whose state is the attributes `names`."""
    declare_field_names(names)
    return TypeHandler(lambda value: {name: getattr(value, name) for name in names}, class_name)


def create_subclass_handler_factory(
    package: str, read_value: Callable[[Any], Any], name: str | None = None
) -> Callable[[type], TypeHandler]:
    """Return a handler factory for a class of `package` that applications may subclass."""

    def create_handler(cls: type) -> TypeHandler:
        if (read_attributes := create_subclass_reader(cls, package)) is None:
            return TypeHandler(read_value, name)
        names = PublicNames(cls, {})

        def read_instance(value: Any) -> Any:
            attributes, data = names.select(read_attributes(value)), read_value(value)
            return {"__value__": data, **attributes} if attributes else data

        return TypeHandler(read_instance, name)

    return create_handler


def _convert_to_base(base: type, value: Any) -> Any:
    scalar_format = SCALAR_FORMATS[base]
    if getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0):  # pandas
        return Literal(format_tagged(scalar_format.tag, value.isoformat()))
    return scalar_format.parse(scalar_format.text(value))


_SCALAR_CONVERTERS: dict[type, Callable[[Any], Any]] = {
    **{base: partial(_convert_to_base, base) for base in SCALAR_FORMATS},
    **BASE_TYPE_CONVERTERS,
    UserString: attrgetter("data"),
}


def create_scalar_handler(cls: type, base: type) -> TypeHandler:
    convert = _SCALAR_CONVERTERS[base]
    if base is cls:
        return TypeHandler(convert)
    is_safe_text = base in (str, UserString) and hasattr(cls, "__html__")
    slots = get_slots(cls, excluded_base=base)
    names = PublicNames(cls, {}, ["data"] if base is UserString else [])

    def read_scalar(value: Any) -> Any:
        # A subclass's attributes, such as an amount's `currency`, are compared too.
        scalar, attributes = convert(value), names.select(get_stored_attributes(value, slots))
        for name in getattr(scalar, "__dict__", ()):
            attributes.pop(name, None)
        scalar = SafeText(scalar) if is_safe_text else scalar
        return {"__value__": scalar, **attributes} if attributes else scalar

    return TypeHandler(read_scalar)


def _create_named_tuple_handler(cls: type, names: tuple[str, ...]) -> TypeHandler:
    # The field names of a dynamically created class may be data, as from a pivot or a JSON hook.
    if any(is_module_level(base) and hasattr(base, "_fields") for base in cls.__mro__):
        declare_field_names(names)
    return TypeHandler(
        lambda row: {**dict(zip(names, row, strict=True)), **get_stored_attributes(row, {})},
        cls.__name__,
    )


def _create_collection_handler(structure: Structure) -> TypeHandler:
    cls, base = structure.cls, structure.base
    if base is tuple and isinstance(field_names := getattr(cls, "_fields", None), tuple):
        return _create_named_tuple_handler(cls, field_names)
    names = PublicNames(cls, {}, [{UserList: "data", MappingView: "_mapping"}.get(base, "")])

    def read_collection(value: Any) -> Any:
        # A subclass's or a view's `__iter__` is bypassed, since it may query or consume.
        items: Any
        if base is MappingView:
            items = list(convert_to_dict_view(value))
        elif len(value) > MAX_VALUES:
            raise LimitError(TOO_MANY_VALUES)
        else:
            items = list(value.data if base is UserList else base.__iter__(value))
        items = SetNode(items) if issubclass(cls, Set) else items
        attributes = names.select(get_stored_attributes(value, structure.slots))  # a page's `total`
        return {"__items__": items, **attributes} if attributes else items

    return TypeHandler(read_collection)


def _create_declared_reader(structure: Structure, fields: dict[str, bool]) -> Callable[[Any], Any]:
    cls, slots, names = structure.cls, structure.slots, PublicNames(structure.cls, fields)
    computed_names = tuple(getattr(cls, "model_computed_fields", ()))
    declare_field_names(computed_names)
    compared_names = {name for name in fields if names[name] == name}
    is_model = "__pydantic_extra__" in slots
    field_slots = {name: slot for name, slot in slots.items() if not name.startswith("__pydantic_")}

    def read_fields(value: Any) -> dict[str, Any]:
        state = get_stored_attributes(value, field_slots)
        has_extra_state = computed_names or (
            is_model and (value.__pydantic_extra__ or value.__pydantic_private__)
        )
        if not has_extra_state and state.keys() == compared_names:
            return state
        state = get_stored_attributes(value, slots)
        extra = state.pop("__pydantic_extra__", None) or {}
        data = names.select({**(state.pop("__pydantic_private__", None) or {}), **state}) | extra
        for name in compared_names.difference(data, slots):
            default = get_class_attribute(cls, name)
            if hasattr(type(default), "__get__"):
                data[name] = UnreadablePart(f"a computed field of {cls.__name__}")
            elif hasattr(cls, name):
                data[name] = default
        if computed_names:  # their code may fill caches or run queries, so it runs on a copy
            is_flat = IMMUTABLE_TYPES.issuperset(map(type, data.values()))
            copy = shallow_copy(value) if is_flat else Copier(for_normalize=True).copy(value)
            data |= {name: Deferred(partial(getattr, copy, name)) for name in computed_names}
        return data

    return read_fields


def _create_object_handler(structure: Structure) -> TypeHandler:
    cls, slots, names = structure.cls, structure.slots, PublicNames(structure.cls, {})
    unchanged_names: set[str] = set()  # the attributes whose public name is their stored name
    has_computed_attributes = get_class_attribute(cls, "__getattr__") is not None or any(
        isinstance(attribute, property | cached_property)
        for base in cls.__mro__
        for attribute in vars(base).values()
    )

    def read_object(value: Any) -> dict[str, Any]:
        state = get_stored_attributes(value, slots)
        if not unchanged_names.issuperset(state):
            if len(unchanged_names) < MAX_CACHED_NAMES:
                unchanged_names.update([name for name in state if names[name] == name])
            state = names.select(state)
        if isinstance(value, BaseException):
            state["args"] = value.args
        if has_computed_attributes and not state:
            raise UnreadableError(f"{cls.__name__}, whose state is kept elsewhere")
        return state

    return TypeHandler(read_object, cls.__name__)


def create_snapshot_handler(structure: Structure) -> TypeHandler:
    cls, fields, name = structure.cls, structure.fields, structure.cls.__name__
    match structure.kind:
        case Kind.ENUM:
            return TypeHandler(_SCALAR_CONVERTERS.get(structure.base, EnumMember))
        case Kind.STREAM:
            cause = f"{name}, an iterator or stream"
            return TypeHandler(lambda _: UnreadablePart(cause, _STREAM_REMEDY))
        case Kind.SCALAR:
            return create_scalar_handler(cls, structure.base)
        case Kind.MAPPING if fields:
            read_fields = _create_declared_reader(structure, fields)
            read_items = create_items_reader(cls)
            return TypeHandler(
                lambda value: {**read_fields(value), "__items__": read_items(value)[0]}, name
            )
        case Kind.MAPPING:
            return TypeHandler(create_mapping_reader(cls))
        case Kind.COLLECTION:
            return _create_collection_handler(structure)
        case Kind.EXCEPTION:
            builtin_bases = [base for base in cls.__mro__ if base.__module__ == "builtins"]
            if has_only_python_state(cls, max(builtin_bases, key=attrgetter("__basicsize__"))):
                return _create_object_handler(structure)
        case Kind.OBJECT if cls is not object:
            if not isinstance(get_class_attribute(cls, "__getattribute__"), FunctionType):
                if fields is None:
                    return _create_object_handler(structure)
                return TypeHandler(_create_declared_reader(structure, fields), name)
    return TypeHandler(lambda _: UnreadablePart(f"{name}, whose state cannot be read"))
