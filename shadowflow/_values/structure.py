"""The classification of a class by structure, which copy, snapshot and serialize all use."""

import io
import struct
from array import array
from collections import OrderedDict, UserList, defaultdict, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, MappingView
from datetime import date, datetime, time, timedelta
from enum import Enum, auto
from types import BuiltinFunctionType
from typing import Any

from .introspection import get_base_names, get_class_attribute, get_declared_fields, get_slots
from .scalars import BASE_TYPE_CONVERTERS, SCALAR_FORMATS

IMMUTABLE_CONTAINERS = (tuple, frozenset, frozendict)
_CONTAINERS = (OrderedDict, defaultdict, dict, list, deque, set, *IMMUTABLE_CONTAINERS)
_COLLECTIONS = (list, tuple, set, frozenset, deque, array, UserList, MappingView)
_NATIVE_SCALARS = (*BASE_TYPE_CONVERTERS, datetime, time, date, timedelta, complex)
_SCALARS = {*SCALAR_FORMATS, *BASE_TYPE_CONVERTERS}
_FILE_WRAPPERS = {"tempfile._TemporaryFileWrapper", "werkzeug.FileStorage", "django.UploadedFile"}
_POINTER_BYTES = struct.calcsize("P")


class Kind(Enum):
    """A class has the first kind that applies to it."""

    ENUM = auto()
    EXCEPTION = auto()
    STREAM = auto()  # reading an instance consumes it
    SCALAR = auto()  # an immutable scalar type, or a subclass of one
    MAPPING = auto()
    COLLECTION = auto()
    OBJECT = auto()  # all of its state is in `__dict__` and slots
    NATIVE = auto()  # it has state in C


class Structure:
    """What can be determined about `cls` without running its code.

    Attributes:
        base: The standard scalar or collection class that defines an instance's value, if any.
        fields: For a class that declares its fields, whether each is compared.
        is_constant: Instances can be neither mutated nor meaningfully copied.
        is_resource: Instances are streams, or have a finalizer that releases something.
        storage_type: The builtin class to which `cls` adds only attributes. An instance can be
            rebuilt from that class's contents and those attributes. None if it cannot.
    """

    def __init__(self, cls: type) -> None:
        self.cls = cls
        self.kind, self.base = _classify(cls)
        self.slots = get_slots(cls)
        self.fields = get_declared_fields(cls)
        self.is_constant = (
            cls is object
            or self.kind is Kind.ENUM
            or hasattr(cls, "n_unnamed_fields")  # a struct sequence, such as `time.struct_time`
            or cls.__module__ in ("typing", "operator")
        )
        self.is_resource = self.kind is Kind.STREAM or bool(get_class_attribute(cls, "__del__"))
        self.storage_type = self._find_storage_type()

    def _find_storage_type(self) -> Any:
        candidates: tuple[type, ...]
        if self.is_constant or self.kind is Kind.EXCEPTION:
            return None
        if self.kind is Kind.SCALAR:
            candidates = (*_NATIVE_SCALARS, object)  # `UUID` and `Path` are written in Python
        elif self.is_resource:
            return None
        else:
            candidates = (*_CONTAINERS, object) if has_only_python_state(self.cls) else _CONTAINERS
        constructor = get_native_constructor(self.cls)
        bases = [base for base in candidates if issubclass(self.cls, base)]
        return next((base for base in bases if get_native_constructor(base) is constructor), None)


def _classify(cls: type) -> tuple[Kind, Any]:
    scalar_base = next((base for base in cls.__mro__ if base in _SCALARS), None)
    if issubclass(cls, Enum):
        return Kind.ENUM, scalar_base
    if issubclass(cls, BaseException):
        return Kind.EXCEPTION, None
    is_stream = issubclass(cls, Iterator | AsyncIterator | Awaitable | io.IOBase)
    if is_stream or not get_base_names(cls).isdisjoint(_FILE_WRAPPERS):
        return Kind.STREAM, None
    if scalar_base:
        return Kind.SCALAR, scalar_base
    if issubclass(cls, Mapping):
        return Kind.MAPPING, None
    if collection_base := next((base for base in _COLLECTIONS if issubclass(cls, base)), None):
        return Kind.COLLECTION, collection_base
    return Kind.OBJECT if has_only_python_state(cls) else Kind.NATIVE, None


def has_only_python_state(cls: type, base: type = object) -> bool:
    """Whether `cls` adds only a `__dict__` and slots to `base`, and no state in C."""
    added = [owner for owner in cls.__mro__ if owner not in base.__mro__]
    slotted = [owner for owner in added if "__slots__" in vars(owner)]
    pointer_count = sum(len(get_slots(owner).keys() & vars(owner).keys()) for owner in slotted)
    pointer_count += cls.__dictoffset__ > 0 >= base.__dictoffset__
    pointer_count += cls.__weakrefoffset__ > 0 >= base.__weakrefoffset__
    max_size = base.__basicsize__ + pointer_count * _POINTER_BYTES
    return not cls.__itemsize__ and cls.__basicsize__ <= max_size


def get_native_constructor(cls: Any) -> Callable[..., Any]:
    """Return the `__new__` that creates an instance of `cls` without running Python code."""
    while type(vars(cls).get("__new__")) is not BuiltinFunctionType:
        cls = cls.__base__
    return cls.__new__  # type: ignore[no-any-return]


def get_contents(storage_type: Any, value: Any) -> Any:
    """Return `value` as a scalar, a new dict or a new list, bypassing a subclass's methods."""
    if storage_type in BASE_TYPE_CONVERTERS:
        return BASE_TYPE_CONVERTERS[storage_type](value)
    if issubclass(storage_type, (dict, frozendict)):
        return dict(storage_type.items(value))
    return [*storage_type.__iter__(value)]


def fill_container(storage_type: Any, container: Any, contents: Any, maxlen: int | None) -> None:
    """The inverse of `get_contents`, for a new mutable container."""
    if issubclass(storage_type, dict):
        for key, item in contents.items():
            storage_type.__setitem__(container, key, item)
    elif storage_type is deque:
        deque.__init__(container, contents, maxlen)
    else:
        storage_type.__init__(container, contents)
