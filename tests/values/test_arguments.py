"""The candidate receives copies of the data among the arguments, and shares the rest."""

import argparse
import array
import collections
import dataclasses
import functools
import logging
import operator
import random
import types

import attrs
import numpy as np
import pydantic
import pytest

from shadowflow import canonicalize

Cart = dataclasses.make_dataclass("Cart", ["items"], frozen=True, slots=True)
Basket = attrs.make_class("Basket", ["items"])
Line = collections.namedtuple("Line", "items")


class Model(pydantic.BaseModel):
    items: list


class Plain:
    def __init__(self, items):
        self.items = items


def get_candidate_arguments(create_flow, *args):
    received = []
    flow = create_flow(share=[received])
    flow.compare(lambda *_: None, lambda *copies: received.extend(copies), *args)
    assert flow.outcomes == ["match"]
    return received


@pytest.mark.parametrize(
    ("value", "get_member"),
    [
        ([[1]], lambda value: value[0]),
        (([1],), lambda value: value[0]),
        ({"a": {1}}, lambda value: value["a"]),
        (collections.defaultdict(list, a=[1]), lambda value: value["a"]),
        (collections.OrderedDict(a=[1]), lambda value: value["a"]),
        (collections.Counter("aab"), lambda value: value),
        (collections.deque([[1]], maxlen=2), lambda value: value[0]),
        (collections.UserDict(a=[1]), lambda value: value["a"]),
        (types.MappingProxyType({"a": [1]}), lambda value: value["a"]),
        ({"a": [1]}.values(), lambda value: next(iter(value))),
        (collections.OrderedDict(a=[1]).values(), lambda value: next(iter(value))),
        (np.array([([1],)], dtype=[("items", object)]), lambda value: value["items"][0]),
        (argparse.Namespace(), lambda value: value),
        (memoryview(b""), lambda value: value),
        (bytearray(b"a"), lambda value: value),
        (array.array("i", [1]), lambda value: value),
        (np.zeros(2), lambda value: value),
        (np.array([[1], None], dtype=object), lambda value: value[0]),
        (KeyError([1]), lambda value: value.args[0]),
        *[
            (cls(items=[1]), lambda value: value.items)
            for cls in (Cart, Basket, Line, Model, Plain, types.SimpleNamespace)
        ],
    ],
)
def test_data_is_copied_deeply(create_flow, value, get_member):
    [copy] = get_candidate_arguments(create_flow, value)
    assert isinstance(value, type(copy))
    assert canonicalize(copy) == canonicalize(value)
    assert get_member(copy) is not get_member(value)


def test_copy_precedes_current(create_flow):
    flow, cart = create_flow(), [1, 2]
    assert flow.compare(lambda items: items.pop(), lambda items: items.pop(), items=cart) == 2
    assert flow.outcomes == ["match"]
    assert cart == [1]


def test_identity_is_preserved_in_a_cycle(create_flow):
    parent = Plain([])
    parent.items.append(Plain(parent))
    first, second = get_candidate_arguments(create_flow, parent, parent.items)
    assert first is not parent
    assert first.items is second
    assert second[0].items is first


def test_candidate_does_not_advance_callers_rng(create_flow):
    flow, rng = create_flow(), random.Random(1)
    flow.compare(random.Random.random, random.Random.random, rng)
    assert flow.outcomes == ["match"]


@pytest.mark.parametrize(
    "attribute",
    [
        *(logging.getLogger("cart"), str.lower, functools.partial(max, 1), functools.cache(abs)),
        *(operator.itemgetter(0), list[int], int | None, np.dtype("i4"), pydantic.AnyUrl("a://b")),
    ],
)
def test_object_with_a_shared_attribute_is_copied(create_flow, attribute):
    cart = Plain([1])
    cart.attribute = attribute
    assert get_candidate_arguments(create_flow, cart)[0].items is not cart.items


def create_exponential_graph():
    value = []
    for _ in range(60):
        value = [value, value]
    return value


def create_deep_list():
    value = []
    for _ in range(100_000):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("create_value", "cause"),
    [
        (create_exponential_graph, "1,000,000 values"),
        (create_deep_list, "200 levels"),
    ],
)
def test_argument_past_a_limit_is_uncomparable(create_flow, create_value, cause):
    value, calls = create_value(), []
    flow = create_flow(share=[calls])
    assert flow.compare(lambda argument: argument is value, calls.append, value)
    assert flow.line["outcome"] == "uncomparable"
    assert cause in flow.line["reason"]
    assert not calls


def test_decorator_copies_self(create_flow):
    flow = create_flow()

    class Checkout(Plain):
        def compute_new_total(self, *, tax):
            return sum(self.items.pop() for _ in range(2)) + tax

        @flow.shadow(compute_new_total)
        def total(self, *, tax):
            """Sums."""
            return sum(self.items) + tax

    checkout = Checkout([1, 2])
    assert checkout.total(tax=1) == 4
    assert flow.outcomes == ["match"]
    assert (checkout.items, checkout.total.__doc__) == ([1, 2], "Sums.")


def test_memoryview_passed_twice_is_copied_once(create_flow):
    view = memoryview(bytearray(b"ab"))
    first, second = get_candidate_arguments(create_flow, view, view)
    first[0] = 0
    assert (bytes(second), bytes(view)) == (b"\0b", b"ab")
