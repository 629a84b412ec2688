"""Snapshot readers for libraries' arrays, XML elements, Protocol Buffers and database rows."""

import math
from collections.abc import Iterable
from typing import Any

lazy from google.protobuf.unknown_fields import UnknownFieldSet

from ..copy.third_party import is_unresolved_proxy
from ..limits import MAX_VALUES, TOO_MANY_VALUES
from ..paths import LimitError, declare_field_names
from ..registry import TypeHandler, TypeHandlers
from ..scalars import Literal, format_tagged
from ..tree import TypedArray, UnreadablePart
from .readers import create_subclass_handler_factory

_IMPLIED_DTYPES = frozenset({"bool", "int64", "float64", "complex128"})


def _read_array(array: Any) -> Any:
    """An array equals its list only if `numpy.array` would infer its dtype and shape from that."""
    items, dtype = _read_numpy(array), str(array.dtype)
    if not array.size and (array.shape, dtype) != ((0,), "float64"):
        return TypedArray(items, f"{dtype} {array.shape}")
    is_implied = dtype in _IMPLIED_DTYPES or array.dtype.kind in "SU"
    return items if is_implied else TypedArray(items, dtype)


def _read_numpy(value: Any) -> Any:
    if math.prod(max(size, 1) for size in value.shape) > MAX_VALUES:
        raise LimitError(TOO_MANY_VALUES)
    if value.dtype.names and not value.ndim:
        return {name: value[name] for name in value.dtype.names}
    if value.dtype.kind not in "mM" and value.dtype.char not in "gG" and not value.dtype.names:
        return value.tolist()
    if value.ndim:
        return list(value.view() if type(value).__name__ != "matrix" else value.A)
    # Python has no type for these: `item()` converts nanoseconds to an int, and NaT to None.
    scalar = value.item()
    if scalar is None or type(scalar) is int or value.dtype.char in "gG":
        return Literal(format_tagged(value.dtype.name, str(value)))
    return scalar


def _read_proxy(proxy: Any) -> Any:
    if is_unresolved_proxy(proxy):
        return UnreadablePart("a lazy proxy that has not been used")
    state = proxy.__self_dict__
    if attributes := {name: state[name] for name in state if not name.startswith("__")}:
        return {"__value__": proxy.__wrapped__, **attributes}
    return proxy.__wrapped__


def _unwrap_qname(name: Any) -> Any:
    return name if isinstance(name, str) else getattr(name, "text", name)


def _read_element(element: Any) -> dict[str, Any]:
    tag, text = element.tag, element.text
    is_lxml = hasattr(type(element), "iterchildren")
    if callable(tag):  # a comment, a processing instruction or an entity
        if hasattr(type(element), "target"):
            text = f"{element.target} {text}" if text else element.target
        tag = f"#{tag.__name__}"
    return {
        "tag": _unwrap_qname(tag),
        "attributes": {_unwrap_qname(key): _unwrap_qname(value) for key, value in element.items()},
        "text": "" if text is None else _unwrap_qname(text),
        "children": list(element.iterchildren() if is_lxml else element),
        "tail": element.tail or "",
    }


def _read_document(document: Any) -> dict[str, Any]:
    doctype = document.docinfo.doctype if hasattr(document, "docinfo") else ""
    fields = {"root": (root := document.getroot()), "doctype": doctype}
    if hasattr(type(root), "itersiblings"):  # lxml keeps top-level comments and instructions
        siblings = {"before": root.itersiblings(preceding=True), "after": root.itersiblings()}
        fields |= {key: nodes for key, iterator in siblings.items() if (nodes := list(iterator))}
    return fields


def _read_unknown_fields(data: Any) -> Any:
    """Read the fields that only a newer version of the schema defines."""
    if type(data) in (int, bytes):
        return data
    return [[field.field_number, _read_unknown_fields(field.data)] for field in data]


def _create_message_handler(cls: Any) -> TypeHandler:
    fields = cls.DESCRIPTOR.fields
    declare_field_names([field.name for field in fields])
    empty = cls()
    defaults = {f.name: None if f.has_presence else getattr(empty, f.name) for f in fields}

    def read_message(message: Any) -> dict[str, Any]:
        state = defaults.copy()
        for field, value in message.ListFields():
            state[field.full_name if field.is_extension else field.name] = value
        if unknown_fields := _read_unknown_fields(UnknownFieldSet(message)):
            state["__unknown__"] = unknown_fields
        return state

    return TypeHandler(read_message, name=cls.__name__)


def _read_row(names: list[str], values: Iterable[Any]) -> dict[str, Any]:
    declare_field_names(names)
    values = list(values)
    fields = dict(zip(names, values, strict=False))
    # A join may return duplicate column names.
    return fields if len(fields) == len(values) else {"fields": names, "values": values}


TYPES: TypeHandlers = {
    "numpy.ndarray": create_subclass_handler_factory("numpy", _read_array),
    "numpy.generic": create_subclass_handler_factory("numpy", _read_numpy),
    "_wrappers.ObjectProxy": TypeHandler(_read_proxy),
    "pydantic_core.Url": TypeHandler(str),
    "pydantic_core.MultiHostUrl": TypeHandler(str),
    "sortedcontainers.SortedList": create_subclass_handler_factory("sortedcontainers", list),
    "sortedcontainers.SortedSet": create_subclass_handler_factory("sortedcontainers", set),
    # ElementTree and lxml produce the same fields, so their elements compare equal.
    "xml.etree.Element": create_subclass_handler_factory("xml.etree", _read_element, "Element"),
    "xml.etree.ElementTree": TypeHandler(_read_document, name="ElementTree"),
    "lxml._Element": TypeHandler(_read_element, name="Element"),
    "lxml._ElementTree": TypeHandler(_read_document, name="ElementTree"),
    "lxml._Attrib": TypeHandler(dict),
    "lxml._ElementUnicodeResult": TypeHandler(str.__str__),  # a text result of XPath
    "google.protobuf.Message": _create_message_handler,
    "google._upb.RepeatedScalarContainer": TypeHandler(list),
    "google._upb.RepeatedCompositeContainer": TypeHandler(list),
    "google._upb.ScalarMapContainer": TypeHandler(dict),
    "google._upb.MessageMapContainer": TypeHandler(dict),
    "sqlite3.Row": TypeHandler(lambda row: _read_row(row.keys(), row), name="Row"),
    "psycopg2.DictRow": TypeHandler(
        lambda row: _read_row(list(row.keys()), list.__iter__(row)), name="Row"
    ),
    "psycopg2.RealDictRow": TypeHandler(lambda row: _read_row(list(row), row.values())),
}
