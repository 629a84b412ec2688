"""Serializes values as JSON data that can be deserialized exactly, running no application code.

The canonical form is unsuitable: it discards tuples, key order and time zone names.
JSON data represents itself. Any other value is an object with one key, `$` followed by a tag.
A value that is reached twice is `{"$shared": [number, data]}` first, and then `{"$ref": number}`.
"""

import math
import re
import sys
from collections.abc import Callable, Iterable
from datetime import datetime, time
from pathlib import Path
from string.templatelib import Interpolation, Template
from typing import Any
from zoneinfo import ZoneInfo

from ..copy.placeholder import Placeholder, PlaceholderInfo
from ..registry import HANDLER_MODULES, registry
from ..scalars import IMMUTABLE_TYPES, SCALAR_FORMATS
from ..structure import IMMUTABLE_CONTAINERS

# These are created after their members, so a member cannot hold a `$ref` to one.
_UNSHARED_TYPES = (*IMMUTABLE_CONTAINERS, Template, Interpolation)
_PARSERS: dict[str, Callable[[str], Any]] = {
    **{scalar_format.tag: scalar_format.parse for scalar_format in SCALAR_FORMATS.values()},
    "int": lambda text: int(text, 16),
    "float": float,
    "bytearray": bytearray.fromhex,
    "local_path": Path,
}
_CONSTRUCTORS: dict[str, Callable[[list[Any]], Any]] = {
    "tuple": tuple,
    "frozenset": frozenset,
    "frozendict": frozendict,
    "template": lambda parts: Template(*parts),
    "interpolation": lambda fields: Interpolation(*fields),
}
_MALFORMED_DATA_ERRORS = (
    *(ValueError, TypeError, LookupError, AttributeError),
    *(ArithmeticError, OSError, RecursionError, re.PatternError),
)


class TooLargeError(ValueError):
    """A value's serialized form exceeds the maximum length or depth."""


class UnsupportedValueError(ValueError):
    """The data is well formed, but contains a value that cannot or must not be deserialized."""


class _MemoEntry:
    """The data of a mutable value, which is given a `number` if it is reached again."""

    data: Any = None
    number: int | None = None

    def __init__(self, value: object) -> None:
        self.value = value  # kept alive, so that its id is not reused


class Serializer:
    """Serializes one value. Raises `TooLargeError` past about `max_length` characters."""

    is_in_exception = False  # inside an exception, libraries' objects are omitted

    def __init__(self, max_length: int) -> None:
        self._remaining_length = self._max_length = max_length
        self._is_complete = True
        self._memo: dict[int, _MemoEntry] = {}
        self._shared_count = 0

    def write(self, value: Any) -> Any:
        cls = type(value)
        self._remaining_length -= 1 + (len(value) if cls in (str, bytes, bytearray) else 0)
        if self._remaining_length < 0:
            raise TooLargeError(f"the value takes more than {self._max_length:,} characters")
        if cls in IMMUTABLE_TYPES or issubclass(cls, _UNSHARED_TYPES):
            return registry[cls].serialize(self, value)
        if (entry := self._memo.get(id(value))) is None:
            entry = self._memo[id(value)] = _MemoEntry(value)
            entry.data = registry[cls].serialize(self, value)
            return entry
        if type(entry.data) is dict and "$object" in entry.data:  # it was omitted
            return entry.data
        if entry.number is None:
            entry.number, self._shared_count = self._shared_count, self._shared_count + 1
        return {"$ref": entry.number}

    def omit_value(self, cls: type) -> Any:
        """Return the data that marks an instance of `cls` as omitted."""
        self._is_complete = False
        return {"$object": self.write(cls.__name__)}

    def can_write(self, value: Any) -> bool:
        """Whether `value` fits in the remaining length, with nothing omitted."""
        serializer = Serializer(self._remaining_length)
        try:
            serializer.write(value)
        except TooLargeError, RecursionError:
            return False
        return serializer._is_complete


def _resolve_memo_entries(data: Any) -> Any:
    if type(data) is _MemoEntry:
        resolved = _resolve_memo_entries(data.data)
        return resolved if data.number is None else {"$shared": [data.number, resolved]}
    if type(data) is dict:
        return {key: _resolve_memo_entries(item) for key, item in data.items()}
    return [*map(_resolve_memo_entries, data)] if type(data) is list else data


def serialize_value(value: Any, max_length: int) -> Any:
    """Return `value` as JSON data. Raises `TooLargeError` if that far exceeds `max_length`."""
    try:
        return _resolve_memo_entries(Serializer(max_length).write(value))
    except RecursionError:
        raise TooLargeError("the value is nested too deeply to be serialized") from None


def _serialize_mapping(serializer: Serializer, mapping: Any) -> Any:
    pairs = [[serializer.write(key), serializer.write(item)] for key, item in mapping.items()]
    is_json = all(type(key) is str and not key.startswith("$") for key in mapping)
    return dict(pairs) if is_json and type(mapping) is dict else {_get_tag(mapping): pairs}


def _serialize_items(serializer: Serializer, items: Any) -> Any:
    return {_get_tag(items): [*map(serializer.write, items)]}


def _serialize_interpolation(serializer: Serializer, value: Any) -> Any:
    fields = value.value, value.expression, value.conversion, value.format_spec
    return {"$interpolation": [*map(serializer.write, fields)]}


def _serialize_scalar(serializer: Serializer, value: Any) -> Any:
    cls = type(value)
    if cls in (datetime, time) and (value.fold or type(value.tzinfo) is ZoneInfo):
        naive = serializer.write(value.replace(tzinfo=None, fold=0))
        return {"$zoned": [naive, serializer.write(value.tzinfo), value.fold]}
    if cls in (datetime, time) and value.tzinfo and value.tzinfo.utcoffset(None) is None:
        return serializer.omit_value(type(value.tzinfo))  # its offsets are defined by code
    tag = "local_path" if isinstance(value, Path) else SCALAR_FORMATS[cls].tag
    return {f"${tag}": serializer.write(SCALAR_FORMATS[cls].text(value))}


def _serialize_int(serializer: Serializer, number: int) -> Any:
    """JSON tools round an integer of more than 53 bits."""
    return number if number.bit_length() <= 53 else {"$int": serializer.write(hex(number))}


def _get_tag(value: object) -> str:
    return f"${type(value).__name__.lower()}"


BUILTIN_SERIALIZERS: dict[Any, Callable[[Serializer, Any], Any]] = {
    **dict.fromkeys(SCALAR_FORMATS, _serialize_scalar),
    **dict.fromkeys((type(None), bool, str), lambda _, value: value),
    **dict.fromkeys((bytes, bytearray), lambda _, data: {_get_tag(data): data.hex()}),
    **dict.fromkeys((dict, frozendict), _serialize_mapping),
    **dict.fromkeys((tuple, set, frozenset, Template), _serialize_items),
    int: _serialize_int,
    float: lambda _, number: number if math.isfinite(number) else {"$float": repr(number)},
    complex: lambda _, number: {"$complex": repr(number)},
    list: lambda serializer, items: [*map(serializer.write, items)],
    Interpolation: _serialize_interpolation,
}
"""By exact class, since a subclass would be deserialized as its base."""


class Deserializer:
    """Deserializes one value. `types` are the classes that the user allows it to instantiate.

    With `is_recording`, so is any imported subclass of `Enum`, `tuple` or `str`.
    """

    def __init__(self, types: Iterable[type] = (), *, is_recording: bool = False) -> None:
        self.types, self.is_recording = tuple(types), is_recording
        if not all(isinstance(cls, type) for cls in self.types):
            raise TypeError("types takes a list of classes")
        self.rows: list[Any] = []  # persistent SQLAlchemy rows, not yet attached to a session
        self._shared_values: dict[int, Any] = {}
        self._number: int | None = None  # of the `$shared` value that is being read
        self._is_in_object = False

    def read(self, data: Any, number: int | None = None) -> Any:
        if type(data) is not list and type(data) is not dict:
            return data
        outer_number, self._number = self._number, number
        value = self._read_container(data)
        self._number = outer_number
        return value if number is None else self._shared_values.setdefault(number, value)

    def memoize(self, value: Any) -> Any:
        """Memoize and return `value` before it is filled, so that a cycle resolves to it."""
        if self._number is not None:
            self._shared_values[self._number] = value
        return value

    def read_attributes(self, data: Any) -> dict[str, Any]:
        """Read an object's attributes. An omitted one may be unused, so it is a placeholder."""
        was_in_object, self._is_in_object = self._is_in_object, True
        state = self.read(data)
        self._is_in_object = was_in_object
        if type(state) is not dict or not all(type(name) is str for name in state):
            raise TypeError("an object's attributes must be a mapping of names")
        return state

    def _read_container(self, data: Any) -> Any:
        if type(data) is list:
            items = self.memoize([])
            items += map(self.read, data)
            return items
        if not any(key.startswith("$") for key in data):
            return self._read_dict(data.items())
        [(key, content)] = data.items()
        match tag := key[1:]:
            case "shared":
                return self.read(content[1], int(content[0]))
            case "ref":
                return self._shared_values[content]
            case "object" if self._is_in_object:
                return Placeholder(PlaceholderInfo.from_class_name(content))
            case "object":
                message = f"an argument holds a {content}, which cannot be rebuilt from data"
                raise UnsupportedValueError(message)
            case "zoned":
                naive, zone, fold = self.read(content)
                return naive.replace(tzinfo=zone, fold=fold)
            case "dict":
                return self._read_dict(content)
            case "set":
                members = self.memoize(set())
                members.update(self.read(content))
                return members
        if tag in _CONSTRUCTORS:
            return _CONSTRUCTORS[tag](self.read(content))
        return _PARSERS[tag](content) if tag in _PARSERS else _get_deserializer(tag)(self, content)

    def _read_dict(self, pairs: Any) -> Any:
        mapping = self.memoize({})
        for key, item in pairs:
            key = self.read(key)
            mapping[key] = self.read(item)
        return mapping


def _get_deserializer(tag: str) -> Callable[[Deserializer, Any], Any]:
    """Find `tag` in the default `READERS`, or for `$<package>_...` in that package's."""
    registry.load_handlers("builtins")
    package = tag.partition("_")[0]
    if tag not in registry.deserializers and package in HANDLER_MODULES:
        if package not in sys.modules:  # a case file must not cause an import
            raise UnsupportedValueError(f"the case needs {package}; set up the application first")
        registry.load_handlers(package)
    if tag not in registry.deserializers:
        raise UnsupportedValueError(f"an argument has the unknown tag {'$' + tag[:50]!r}")
    return registry.deserializers[tag]


def deserialize_value(data: Any, types: Iterable[type] | Deserializer = ()) -> Any:
    """Raises `ValueError` if `data` cannot be deserialized exactly, or names an unlisted class."""
    deserializer = types if isinstance(types, Deserializer) else Deserializer(types)
    try:
        return deserializer.read(data)
    except UnsupportedValueError:
        raise
    except _MALFORMED_DATA_ERRORS as error:
        raise ValueError(
            f"the case is damaged ({type(error).__name__}: {str(error)[:200]}); "
            "write it again with `shadowflow decrypt`"
        ) from error
