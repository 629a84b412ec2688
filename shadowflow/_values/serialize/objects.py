"""Serializes instances, enum members, exceptions and sentinels. Data never selects code to run."""

import logging
import sys
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from enum import Enum, Flag
from functools import partial
from types import SimpleNamespace
from typing import Any

from ..copy.pickled import StructuralCopy
from ..copy.placeholder import Placeholder, get_placeholder_info
from ..introspection import (
    find_global,
    find_global_names,
    get_base_names,
    get_class_attribute,
    get_class_key,
    get_qualified_name,
    get_slots,
    get_stored_attributes,
    is_library_module,
    restore_attributes,
    restore_exception,
)
from ..registry import registry
from ..scalars import BASE_TYPE_CONVERTERS
from ..structure import (
    IMMUTABLE_CONTAINERS,
    Kind,
    Structure,
    fill_container,
    get_contents,
    get_native_constructor,
)
from .codec import BUILTIN_SERIALIZERS, Deserializer, Serializer, UnsupportedValueError

_STANDARD_CLASSES = (
    *(OrderedDict, defaultdict, Counter, deque, SimpleNamespace),
    *(dict, list, set, tuple, int, float, str, bool),
)
_CREDENTIAL_CLASSES = frozenset(
    {"http.CookieJar", "requests.PreparedRequest", "requests.Session", "httpx.Request"}
    | {"werkzeug.EnvironHeaders", "django.HttpHeaders", "botocore.Credentials", "httpx2.Request"}
)


def _get_base_url(client: Any) -> str:
    return str(client.base_url.copy_with(userinfo=b""))


# A case may store none of their state. One function extracts a string, and the other creates a
# new instance from it.
_RECREATED_CLASSES: dict[str, tuple[Callable[[Any], str], Callable[[str], Any]]] = {
    "_thread.lock": (lambda _: "", lambda _: threading.Lock()),
    "_thread.RLock": (lambda _: "", lambda _: threading.RLock()),
    "logging.Logger": (lambda logger: logger.name, logging.getLogger),
    "requests.Session": (lambda _: "", lambda _: _get_imported_module("requests").Session()),
    "httpx.Client": (_get_base_url, lambda url: _get_imported_module("httpx").Client(base_url=url)),
    "httpx2.Client": (
        _get_base_url,
        lambda url: _get_imported_module("httpx2").Client(base_url=url),
    ),
}


def _get_imported_module(name: str) -> Any:
    if name not in sys.modules:
        raise UnsupportedValueError(f"the case needs {name}; import it first")
    return sys.modules[name]


def _get_serializable_base(structure: Structure) -> Any:
    if structure.kind is Kind.SCALAR and structure.storage_type not in BASE_TYPE_CONVERTERS:
        return None
    return object if structure.cls is SimpleNamespace else structure.storage_type


def _serialize_instance(structure: Structure, serializer: Serializer, value: Any) -> Any:
    cls, base = structure.cls, _get_serializable_base(structure)
    # A class for which we register a copy function is not data: a client or a request, for example.
    is_data = type(registry[cls].copy) is StructuralCopy or cls is SimpleNamespace
    if base is None or not (is_data or registry.has_user_handler(cls)):
        return serializer.omit_value(cls)
    is_standard = cls in _STANDARD_CLASSES
    if serializer.is_in_exception and not is_standard and is_library_module(cls.__module__):
        if base is object:
            return serializer.omit_value(cls)
        return serializer.write(get_contents(base, value))
    data = {"class": serializer.write(get_qualified_name(cls))}
    if base is not object:
        data["items"] = serializer.write(get_contents(base, value))
    if base is deque:
        data["maxlen"] = value.maxlen
    data["state"] = serializer.write(get_stored_attributes(value, structure.slots))
    return {"$instance": data}


def _find_listed_class(deserializer: Deserializer, name: str) -> Any:
    """Match `module:qualname`, or else `qualname` alone, since a script's module is `__main__`."""
    for cls in (*deserializer.types, *_STANDARD_CLASSES):
        if get_qualified_name(cls) == name:
            return cls
    imported = find_global(*name.partition(":")[::2])
    if deserializer.is_recording and isinstance(imported, type):
        is_value_class = issubclass(imported, Enum | tuple | str)
        if is_value_class and not get_class_attribute(imported, "__del__"):
            return imported
    matches = {cls for cls in deserializer.types if cls.__qualname__ == name.partition(":")[2]}
    if len(matches) != 1:
        raise UnsupportedValueError(
            f"the case holds a {name.replace(':', '.')[:200]}, which is not listed; "
            "if it may be rebuilt, pass the class in types=[...]"
        )
    return matches.pop()


def _deserialize_instance(deserializer: Deserializer, data: Any) -> Any:
    cls = _find_listed_class(deserializer, data["class"])
    structure, constructor = Structure(cls), get_native_constructor(cls)
    if (base := _get_serializable_base(structure)) is None:
        raise UnsupportedValueError(f"{cls.__name__} is not data, and cannot be rebuilt")
    if base in BASE_TYPE_CONVERTERS or base in IMMUTABLE_CONTAINERS:
        value = deserializer.memoize(constructor(cls, deserializer.read(data["items"])))
    else:
        value = deserializer.memoize(constructor(cls))
        if base is not object:
            fill_container(base, value, deserializer.read(data["items"]), data.get("maxlen"))
    return restore_attributes(value, deserializer.read_attributes(data["state"]), structure.slots)


def _serialize_enum(serializer: Serializer, member: Any) -> Any:
    cls = type(member)
    if serializer.is_in_exception and is_library_module(cls.__module__):
        return serializer.write(member._value_)
    key = member._name_ if member._name_ in cls._member_map_ else member._value_
    return {"$enum": serializer.write([get_qualified_name(cls), key])}


def _deserialize_enum(deserializer: Deserializer, data: Any) -> Any:
    name, key = data
    cls, key = _find_listed_class(deserializer, name), deserializer.read(key)
    if type(key) is int and issubclass(cls, Flag):  # a combination of flags
        return vars(Flag)["_missing_"].__func__(cls, key)
    if not issubclass(cls, Enum) or key not in cls._member_map_:
        raise UnsupportedValueError(f"{cls.__name__} has no member {str(key)[:100]!r}")
    return cls._member_map_[key]


def _serialize_exception(serializer: Serializer, error: BaseException) -> Any:
    was_in_exception, serializer.is_in_exception = serializer.is_in_exception, True
    state = get_stored_attributes(error, get_slots(type(error)))
    state.pop("obj", None)  # an `AttributeError`'s reference to an arbitrary object
    data = {
        "class": serializer.write(get_qualified_name(type(error))),
        "state": serializer.write({**state, "__args__": error.args, "__cause__": error.__cause__}),
    }
    serializer.is_in_exception = was_in_exception
    return {"$error": data}


def _walk_subclasses(classes: Iterable[type]) -> Iterator[type]:
    for cls in classes:
        yield cls
        yield from _walk_subclasses(type.__subclasses__(cls))


def _deserialize_exception(deserializer: Deserializer, data: Any) -> Any:
    name = data["class"]
    matches = [cls for cls in _walk_subclasses([BaseException]) if get_qualified_name(cls) == name]
    if not matches:
        listed = [cls for cls in deserializer.types if issubclass(cls, BaseException)]
        matches = [cls for cls in listed if cls.__qualname__ == name.partition(":")[2]]
    if not matches or get_class_attribute(matches[-1], "__del__"):
        raise UnsupportedValueError(
            f"the case holds a {name.replace(':', '.')[:200]}, which is not an exception that is "
            "imported; import its module first"
        )
    cls, constructor = matches[-1], get_native_constructor(matches[-1])
    is_group = issubclass(cls, BaseExceptionGroup)  # its constructor requires its exceptions
    error = None if is_group else deserializer.memoize(constructor(cls))
    state = deserializer.read_attributes(data["state"])
    if error is None:
        error = constructor(cls, state["message"], state["exceptions"])
    vars(BaseException)["__cause__"].__set__(error, state.pop("__cause__"))
    restore_exception(error, state.pop("__args__"), state)
    return error


def serialize_sentinel(serializer: Serializer, value: Any) -> Any:
    """Write the name of a global that refers to the sentinel. A local one is omitted."""
    for name in value.__name__, *find_global_names(value.__module__, value):
        if find_global(value.__module__, name) is value:
            return {"$sentinel": serializer.write(f"{value.__module__}:{name}")}
    return serializer.omit_value(sentinel)


def _deserialize_sentinel(_deserializer: Deserializer, name: str) -> Any:
    if type(value := find_global(*name.split(":", 1))) is not sentinel:
        raise UnsupportedValueError(
            f"the case holds the sentinel {name.replace(':', '.')[:200]}, which no imported module "
            "defines; import its module first"
        )
    return value


def serialize_placeholder(serializer: Serializer, placeholder: Placeholder) -> Any:
    return serializer.omit_value(get_placeholder_info(placeholder).cls)


def _serialize_class(serializer: Serializer, cls: type) -> Any:
    if cls not in _STANDARD_CLASSES and is_library_module(cls.__module__):
        return serializer.omit_value(type)
    return {"$class": serializer.write(get_qualified_name(cls))}


def create_serializer(structure: Structure) -> Callable[[Serializer, Any], Any]:
    cls = structure.cls
    if cls in BUILTIN_SERIALIZERS:
        return BUILTIN_SERIALIZERS[cls]
    if (key := get_class_key(cls)) in _RECREATED_CLASSES:
        get_argument, _ = _RECREATED_CLASSES[key]
        return lambda serializer, value: {"$fresh": serializer.write([key, get_argument(value)])}
    if not _CREDENTIAL_CLASSES.isdisjoint(get_base_names(cls)):
        return lambda serializer, _: serializer.omit_value(cls)
    if structure.kind is Kind.ENUM:
        return _serialize_enum
    if structure.kind is Kind.EXCEPTION:
        return _serialize_exception
    return _serialize_class if issubclass(cls, type) else partial(_serialize_instance, structure)


DESERIALIZERS: dict[str, Callable[[Deserializer, Any], Any]] = {
    "instance": _deserialize_instance,
    "enum": _deserialize_enum,
    "error": _deserialize_exception,
    "sentinel": _deserialize_sentinel,
    "class": _find_listed_class,
    "fresh": lambda _deserializer, data: _RECREATED_CLASSES[data[0]][1](data[1]),
}
