"""All stored state is compared, and reading it has no side effects."""

import collections
import dataclasses
import functools
import os
import threading
import types
from collections.abc import Mapping
from datetime import date
from decimal import Decimal

import attrs
import cachetools
import httpx
import pydantic
import pytest
import requests
from django.utils.safestring import SafeString
from hypothesis import given
from hypothesis import strategies as st
from markupsafe import Markup
from sortedcontainers import SortedDict
from support import compare_values, get_paths

from shadowflow import canonicalize

NAMES = ("total", "_cents", "note")


class Model(pydantic.BaseModel):
    total: object
    note: object = pydantic.Field(exclude=True)
    _cents: object


def create_model(total, _cents, note):
    instance = Model(total=total, note=note)
    instance._cents = _cents
    return instance


def create_subclass_factory(base, *args, slots=False):
    """Return a function that creates an instance of a subclass of `base`, with attributes."""
    cls = type("Subclass", (base,), {"__slots__": NAMES} if slots else {})

    def create_value(*values):
        instance = cls(*args)
        for name, value in zip(NAMES, values, strict=True):
            setattr(instance, name, value)
        return instance

    return create_value


class Wrapper(Mapping):
    def __init__(self, data):
        self._data = data

    def __getitem__(self, key):
        raise AssertionError("a snapshot must not call __getitem__")

    def __iter__(self):
        return iter(self._data)

    def __len__(self):
        return len(self._data)


KINDS = {
    "dataclass": dataclasses.make_dataclass("Amount", NAMES),
    "slotted dataclass": dataclasses.make_dataclass("Amount", NAMES, slots=True, frozen=True),
    "attrs": attrs.make_class("Amount", NAMES, slots=True),
    "pydantic": create_model,
    "pydantic dataclass": pydantic.dataclasses.dataclass(
        type("Amount", (), {"__annotations__": dict.fromkeys(NAMES, object)})
    ),
    "object": create_subclass_factory(object),
    "slots": create_subclass_factory(object, slots=True),
    "namespace": create_subclass_factory(types.SimpleNamespace),
    "exception": create_subclass_factory(LookupError, "gone"),
    "Decimal": create_subclass_factory(Decimal, "1.50"),
    "slotted Decimal": create_subclass_factory(Decimal, "1.50", slots=True),
    "str": create_subclass_factory(str, "a"),
    "int": create_subclass_factory(int, 1),
    "float": create_subclass_factory(float, 1.5),
    "bytes": create_subclass_factory(bytes, b"a"),
    "date": create_subclass_factory(date, 2030, 1, 1),
    "UserString": create_subclass_factory(collections.UserString, "a"),
    "dict": create_subclass_factory(dict, {"a": 1}),
    "OrderedDict": create_subclass_factory(collections.OrderedDict, {"a": 1}),
    "UserDict": create_subclass_factory(collections.UserDict, {"a": 1}),
    "Mapping": create_subclass_factory(Wrapper, {"a": 1}),
    "list": create_subclass_factory(list, [1]),
    "set": create_subclass_factory(set, [1]),
    "named tuple": create_subclass_factory(collections.namedtuple("Point", "x"), 1),
}
leaves = st.integers() | st.text(max_size=3) | st.none() | st.decimals()


@pytest.mark.parametrize("kind", KINDS)
@given(st.lists(leaves, min_size=3, max_size=3), st.integers(0, 2))
def test_changed_field_is_a_mismatch_at_its_path(kind, values, index):
    create_value, changed = KINDS[kind], [*values[:index], "another", *values[index + 1 :]]
    assert compare_values(create_value(*values), create_value(*values)).outcome == "match"
    assert get_paths(compare_values(create_value(*values), create_value(*changed))) == [
        f"$.{NAMES[index]}"
    ]


def test_attributes_with_the_same_public_name_are_both_compared():
    class Account:
        def __init__(self, a, b):
            self._total, self.__total = a, b

        total = property(int)

    assert compare_values(Account(1, 2), Account(3, 2)).outcome == "mismatch"
    assert compare_values(Account(1, 2), Account(1, 3)).outcome == "mismatch"


@pytest.mark.parametrize("safe", [Markup, SafeString])
def test_safe_markup_differs_from_plain_text(safe):
    assert get_paths(compare_values({"a": safe("<b>")}, {"a": "<b>"})) == ["$.a"]
    assert get_paths(compare_values([safe("<b>")] * 20, [safe("<b>")] * 19 + ["<b>"])) == ["$[19]"]
    assert get_paths(compare_values(safe("<b>"), safe("<i>"))) == ["$"]
    assert compare_values(safe("<b>"), Markup("<b>")).outcome == "match"
    assert canonicalize(safe("<b>")) == 'markup("<b>")'


class AttributeDict(dict):
    def __init__(self, items):
        super().__init__(items)
        self.__dict__ = self


@pytest.mark.parametrize(
    "create_value",
    [
        Wrapper,
        AttributeDict,
        SortedDict,
        collections.UserDict,
        collections.Counter,
        functools.partial(collections.defaultdict, list),
        lambda items: types.MappingProxyType(Wrapper(items)),
        lambda items: collections.ChainMap(Wrapper(items)),
        requests.structures.CaseInsensitiveDict,
        httpx.Headers,
    ],
)
def test_mapping_without_attributes_equals_a_dict(create_value):
    assert compare_values(create_value({"a": "1"}), {"a": "1"}).outcome == "match"
    assert get_paths(compare_values(create_value({"a": "1"}), create_value({"a": "2"}))) == ["$.a"]


def test_views_and_environ_are_readable():
    assert canonicalize(os.environ) == canonicalize(dict(os.environ))
    assert canonicalize([Wrapper({"a": 1}).values(), Wrapper({"a": 1}).keys()]) == '[[1],set("a")]'


def test_snapshot_preserves_cache_eviction_order():
    cache = cachetools.LRUCache(2)
    cache.update(a=1, b=2)
    assert cache["a"]
    assert compare_values(cache, {"a": 1, "b": 2}).outcome == "match"
    assert cache.popitem() == ("b", 2)


@pytest.mark.parametrize("wrap", [lambda m: m, types.MappingProxyType, Mapping.values])
def test_lazy_mapping_is_uncomparable_and_not_loaded(wrap):
    loads = []

    class Prices(Mapping):
        def __init__(self):
            self.skus, self.loaded = ["a"], {}

        def __getitem__(self, sku):
            loads.append(sku)

        def __iter__(self):
            return iter(self.skus)

        def __len__(self):
            return 1

    comparison = compare_values(wrap(Prices()), wrap(Prices()))
    assert (comparison.outcome, loads) == ("uncomparable", [])
    assert "Prices, a mapping that computes its items" in comparison.reason


def test_computed_field_is_compared_and_not_cached():
    class Line(pydantic.BaseModel):
        net: int

        @pydantic.computed_field
        @functools.cached_property
        def gross(self) -> int:
            return self.net * 2

    line = Line(net=1)
    assert get_paths(compare_values(line, Line(net=2))) == ["$.net", "$.gross"]
    line.net = 5
    assert line.gross == 10
    assert compare_values(line, Line(net=5)).outcome == "match"


@pytest.mark.parametrize("decorate", [lambda cls: cls, attrs.define(init=False)])
def test_cached_property_is_excluded(decorate):
    @decorate
    class Report:
        year: int

        def __init__(self):
            self.year = 2030

        lock = functools.cached_property(lambda _: threading.Lock())

    used = Report()
    assert used.lock
    assert compare_values(used, Report()).outcome == "match"


def test_reason_names_the_application_class_and_a_remedy():
    Cart = dataclasses.make_dataclass("Cart", ["client"], namespace={"__module__": __name__})
    session = requests.Session()
    reason = compare_values([Cart(session)], None).reason
    assert "register_type for Cart, which holds " in reason
    assert "register_type for Session, which holds " in compare_values(session, None).reason
    assert "compare_iterators" in compare_values(iter([]), None).reason
    assert "use normalize" in compare_values([0] * 10**6, None).reason
