"""Snapshot readers for mappings. They avoid `__getitem__`, which may load, evict or reorder."""

import gc
from collections import ChainMap
from collections.abc import Callable, ItemsView, KeysView, Mapping
from itertools import islice
from operator import attrgetter
from types import FunctionType, MappingProxyType
from typing import Any, NoReturn

from ..introspection import (
    PublicNames,
    get_base_names,
    get_class_attribute,
    get_referenced_names,
    get_slots,
    get_stored_attributes,
    get_subclass_attributes,
)
from ..limits import MAX_VALUES, TOO_MANY_VALUES
from ..paths import LimitError, UnreadableError

type ItemsReader = Callable[[Any], tuple[Any, dict[str, Any]]]
"""Returns a mapping's items, and its other attributes."""

# Their `items` methods have no side effects, and their attributes only store the items.
_TRUSTED_CLASSES = frozenset(
    {"configparser.RawConfigParser", "configparser.SectionProxy", "os._Environ"}
    | {"weakref.WeakKeyDictionary", "weakref.WeakValueDictionary", "bidict.BidictBase"}
    | {"requests.CaseInsensitiveDict", "urllib3.HTTPHeaderDict"}
    | {"httpx.Headers", "httpx.QueryParams", "starlette.Headers"}
    | {"httpx2.Headers", "httpx2.QueryParams"}
    | {"django.CaseInsensitiveMapping", "sqlalchemy.RowMapping", "pyrsistent.PMap"}
    | {"sortedcontainers.SortedDict", "werkzeug.CombinedMultiDict"}
)
_ITERATION_NAMES = frozenset(
    {"iter", "__iter__", "keys", "list", "reversed", "sorted", "tuple", "super", "dict"}
)


def _read_through_methods(mapping: Any) -> dict[Any, Any]:
    """Read a mapping through its methods. A multi-value mapping yields a list for each key."""
    cls = type(mapping)
    if hasattr(cls, "lists") and hasattr(cls, "getlist"):
        return dict(mapping.lists())
    pairs = list(islice(getattr(cls, "multi_items", cls.items)(mapping), MAX_VALUES))
    if len(items := dict(pairs)) == len(pairs) and not hasattr(cls, "getall"):
        return items
    lists: dict[Any, list[Any]] = {}
    for key, item in pairs:
        lists.setdefault(key, []).append(item)
    return lists


def _read_cookie_jar(jar: Any) -> dict[str, Any]:
    """A jar's mapping interface omits each cookie's scope."""
    cookies: dict[str, Any] = {}
    for cookie in jar:
        fields = {name: getattr(cookie, name) for name in ("value", "domain", "path", "secure")}
        cookies.setdefault(cookie.name, []).append(fields | {"expires": cookie.expires is not None})
    return cookies


def _reject_computed_mapping(mapping: Any) -> NoReturn:
    cause = f"{type(mapping).__name__}, a mapping that computes its items"
    raise UnreadableError(cause, remedy="use a dict, ignore or register_type")


_LIBRARY_READERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(_TRUSTED_CLASSES, _read_through_methods),
    "cachetools.Cache": attrgetter("_Cache__data"),
    "requests.RequestsCookieJar": _read_cookie_jar,
    "httpx.Cookies": lambda cookies: _read_cookie_jar(cookies.jar),
    "httpx2.Cookies": lambda cookies: _read_cookie_jar(cookies.jar),
}


def _read_items(mapping: Any) -> Any:
    return mapping if type(mapping) is dict else create_items_reader(type(mapping))(mapping)[0]


def create_items_reader(cls: type) -> ItemsReader:
    slots, iterate = get_slots(cls), get_class_attribute(cls, "__iter__")
    iterated_names = get_referenced_names([iterate]) - _ITERATION_NAMES
    base: Any = frozendict if issubclass(cls, frozendict) else dict

    def read_attributes(mapping: Any, excluded_name: str = "") -> dict[str, Any]:
        state = get_stored_attributes(mapping, slots)
        return {name: item for name, item in dict.items(state) if name != excluded_name}

    def read_dict(mapping: Any) -> tuple[Any, dict[str, Any]]:
        if (length := base.__len__(mapping)) > MAX_VALUES:
            raise LimitError(TOO_MANY_VALUES)
        # An empty dict with a custom `__iter__` stores its items elsewhere, or is not yet loaded.
        if iterated_names and not length and not hasattr(cls, "getlist"):
            _reject_computed_mapping(mapping)
        return dict(base.items(mapping)), read_attributes(mapping)

    def read_wrapper(mapping: Any) -> tuple[Any, dict[str, Any]]:
        """A wrapper's items are those of the one attribute that its `__iter__` names."""
        [name] = iterated_names
        wrapped = get_stored_attributes(mapping, slots).get(name)
        if not issubclass(type(wrapped), Mapping):
            _reject_computed_mapping(mapping)
        return _read_items(wrapped), read_attributes(mapping, name)

    if class_key := min(get_base_names(cls) & _LIBRARY_READERS.keys(), default=None):
        package, read_items = class_key.partition(".")[0], _LIBRARY_READERS[class_key]
        return lambda mapping: (read_items(mapping), get_subclass_attributes(mapping, package))
    if issubclass(cls, ChainMap):
        return lambda chain: (
            {key: item for layer in chain.maps[::-1] for key, item in _read_items(layer).items()},
            read_attributes(chain, "maps"),
        )
    if cls is MappingProxyType:
        return lambda proxy: (_read_items(gc.get_referents(proxy)[0]), {})
    if issubclass(cls, base):
        return read_dict
    if type(iterate) is not FunctionType:  # written in C
        return lambda mapping: (_read_through_methods(mapping), {})
    return read_wrapper if len(iterated_names) == 1 else _reject_computed_mapping


def create_mapping_reader(cls: type) -> Callable[[Any], Any]:
    read_items, names = create_items_reader(cls), PublicNames(cls, {})

    def read_mapping(mapping: Any) -> Any:
        items, state = read_items(mapping)
        if not state:
            return items
        attributes = {  # such as a page's `cursor`
            name: item
            for name, item in names.select(state).items()
            if name not in items or items[name] is not item  # some expose items as attributes
        }
        return {"__items__": items, **attributes} if attributes else items

    return read_mapping


def convert_to_dict_view(view: Any) -> Any:
    """Return the same kind of view, of a plain dict with the items of the view's mapping."""
    if not issubclass(type(getattr(view, "_mapping", None)), Mapping):  # already a dict's view
        return view
    items = _read_items(view._mapping)
    if isinstance(view, KeysView | ItemsView):
        return items.keys() if isinstance(view, KeysView) else items.items()
    return items.values()
