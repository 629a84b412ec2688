"""The default type handlers, which `registry` loads on its first lookup, and `register_type`."""

from collections import UserString
from collections.abc import Callable
from functools import partial
from io import BytesIO, StringIO
from string.templatelib import Interpolation, Template
from sys import getsizeof
from typing import Any

from .copy.copier import Copier, share_original
from .copy.handlers import COPY_FUNCTIONS
from .copy.objects import create_copy_function
from .copy.placeholder import Placeholder, reject_placeholder
from .copy.third_party import DetachedText
from .registry import TypeHandler, TypeHandlers, registry, snapshot_leaf_types
from .scalars import IMMUTABLE_TYPES, JSON_SCALARS
from .serialize import objects, rows
from .snapshot import readers
from .structure import Structure


def _create_default_handler(cls: type) -> TypeHandler:
    structure = Structure(cls)
    return readers.create_snapshot_handler(structure)._replace(
        copy=create_copy_function(structure), serialize=objects.create_serializer(structure)
    )


def _copy_memory_file(copier: Copier, file: Any) -> Any:
    if file.closed:
        return copier.create_placeholder(file)
    copy = type(file)()
    copy.__setstate__(copier.copy(file.__getstate__()))
    return copy


def _create_memory_file_handler(cls: Any) -> TypeHandler:
    """A subclass may override any method, so it is treated like any other stream."""
    is_exact = cls in (BytesIO, StringIO)
    return TypeHandler(cls.getvalue, copy=_copy_memory_file) if is_exact else TypeHandler()


TYPES: TypeHandlers = {
    "builtins.object": _create_default_handler,
    **{name: TypeHandler(copy=copy) for name, copy in COPY_FUNCTIONS.items()},
    bytearray: readers.create_subclass_handler_factory("builtins", readers.read_buffer),
    BytesIO: _create_memory_file_handler,
    StringIO: _create_memory_file_handler,
    memoryview: TypeHandler(readers.read_buffer),
    sentinel: TypeHandler(readers.read_sentinel, serialize=objects.serialize_sentinel),
    slice: readers.create_attribute_handler("slice", "start", "stop", "step"),
    Template: readers.create_attribute_handler("Template", "strings", "interpolations"),
    Interpolation: readers.create_attribute_handler("Interpolation", *Interpolation.__match_args__),
    "collections.UserString": partial(readers.create_scalar_handler, base=UserString),
    DetachedText: TypeHandler(str.__str__),
    Placeholder: TypeHandler(
        reject_placeholder, copy=share_original, serialize=objects.serialize_placeholder
    ),
    # As a mapping, a `Morsel` has only the cookie's attributes.
    "http.Morsel": readers.create_subclass_handler_factory(
        "http", lambda morsel: {**morsel, "value": morsel.value}
    ),
}
READERS = objects.DESERIALIZERS | rows.DESERIALIZERS


def _call_user_copy(copy_function: Callable[[Any], object], copier: Copier, value: object) -> Any:
    copy = copy_function(value)
    copier.count_retained_bytes(0 if copy is value else getsizeof(copy))
    copier.count_values(1)
    return copy


def register_type[T](
    cls: type[T],
    to_data: Callable[[T], object] | None = None,
    *,
    copy: Callable[[T], T] | None = None,
) -> None:
    """Define how `cls` and its subclasses are compared and copied. An omitted part is unchanged.

    Both functions run on the caller's thread, so they must have no side effects.

    Args:
        cls: The class.
        to_data: Returns the data that is compared instead of an instance.
        copy: Returns the value that a shadow receives instead of an instance.
    """
    functions = [function for function in (to_data, copy) if function is not None]
    if not (isinstance(cls, type) and functions and all(map(callable, functions))):
        raise TypeError(
            "register_type takes a class, and a function from an instance to data, "
            "a function that copies an instance (copy=), or both"
        )
    if any(issubclass(builtin, cls) for builtin in (*JSON_SCALARS, bytes, dict, list, tuple)):
        raise TypeError(f"{cls.__name__} is plain data and cannot be registered; use normalize")
    if to_data is not None:
        snapshot_leaf_types.difference_update(
            [scalar for scalar in IMMUTABLE_TYPES if issubclass(scalar, cls)]
        )
    copy_function = None if copy is None else partial(_call_user_copy, copy)
    registry.register({cls: TypeHandler(to_data, copy=copy_function)}, is_user=True)
