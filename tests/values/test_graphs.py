"""No mutation of a candidate's arguments affects the caller's objects."""

import collections
import contextvars
import dataclasses
import functools
import queue
import threading
import weakref
from contextlib import suppress
from xml.etree import ElementTree

import numpy as np
import requests
from google.protobuf.struct_pb2 import ListValue
from hypothesis import example, given
from hypothesis import strategies as st
from lxml import etree
from support import ObservedFlow

from shadowflow._values.copy.copier import Copier

local = threading.local()
variable = contextvars.ContextVar("graph")
Box = dataclasses.make_dataclass("Box", ["items"], eq=False)
Slotted = dataclasses.make_dataclass("Slotted", ["items"], eq=False, slots=True, frozen=True)
Row = collections.namedtuple("Row", "items")


class Plain:
    def __init__(self, items):
        self.items = items

    def run(self, function):
        return function(self.items)


def set_attribute(element):
    element.set("changed", "yes")


# Each pair creates a container around a list, and returns that list from the container.
CONTAINERS = [
    (lambda items: items, lambda node: node),
    (lambda items: {"a": 1, "b": None, "c": "", "items": items}, lambda node: node["items"]),
    *[(cls, lambda node: node.items) for cls in (Box, Slotted, Row, Plain)],
    (lambda items: (items,), lambda node: node[0]),
    (lambda items: collections.OrderedDict(items=items), lambda node: node["items"]),
    (lambda items: lambda: items, lambda node: node()),
    (lambda items: (target := Plain(items), weakref.ref(target)), lambda node: node[1]().items),
]
# Each triple creates a leaf, reads it without side effects, and mutates it.
LEAVES = [
    (set, sorted, lambda leaf: leaf.add(1)),
    (bytearray, bytes, lambda leaf: leaf.append(1)),
    (threading.Lock, lambda leaf: leaf.locked(), lambda leaf: leaf.acquire(blocking=False)),
    (requests.Session, lambda leaf: len(leaf.headers), lambda leaf: leaf.headers.clear()),
    (lambda: np.zeros(2), lambda leaf: leaf.tolist(), lambda leaf: leaf.fill(1)),
    (ListValue, len, lambda leaf: leaf.append(1)),
    (lambda: etree.fromstring("<a><b/></a>")[0], lambda leaf: leaf.keys(), set_attribute),
    (lambda: ElementTree.Element("a"), lambda leaf: list(leaf.keys()), set_attribute),
]
RESOURCES = [
    (lambda: iter([1, 2]), lambda leaf: leaf.__length_hint__(), next),
    (queue.Queue, lambda leaf: leaf.qsize(), lambda leaf: leaf.put(1)),
]
KINDS = CONTAINERS + LEAVES + RESOURCES


def generate_plans(kind_count):
    """Each node has a kind, and for a container, the indexes of its children."""
    node = st.tuples(st.integers(0, kind_count - 1), st.lists(st.integers(0, 11), max_size=6))
    return st.lists(node, min_size=1, max_size=12)


def build_graph(plan):
    lists = [[] for _ in plan]
    nodes = [
        KINDS[kind][0](items) if kind < len(CONTAINERS) else KINDS[kind][0]()
        for (kind, _), items in zip(plan, lists, strict=True)
    ]
    for (_, targets), items in zip(plan, lists, strict=True):
        items += [nodes[target % len(nodes)] for target in targets]
    return nodes


def describe_graph(plan, nodes):
    """Return the state of each leaf, and the indexes of each container's children."""
    indexes = {id(node): index for index, node in enumerate(nodes)}
    return [
        [indexes[id(child)] for child in KINDS[kind][1](node)]
        if kind < len(CONTAINERS)
        else KINDS[kind][1](node)
        for (kind, _), node in zip(plan, nodes, strict=True)
    ]


def mutate_graph(plan, nodes):
    for (kind, _), node in zip(plan, nodes, strict=True):
        with suppress(Exception):
            KINDS[kind][1](node).clear() if kind < len(CONTAINERS) else KINDS[kind][2](node)
    return True


def pass_by_context_variable(nodes, function):
    variable.set(nodes)
    return (lambda: function(variable.get()),)


def pass_by_thread_local(nodes, function):
    local.nodes = nodes
    return (lambda: function(local.nodes),)


ROUTES = [
    lambda nodes, function: (function, nodes),
    lambda nodes, function: (lambda *args: function(args), *nodes),
    lambda nodes, function: (Plain(nodes).run, function),
    lambda nodes, function: (functools.partial(function, nodes),),
    lambda nodes, function: (lambda: function(nodes),),
    pass_by_context_variable,
    pass_by_thread_local,
]


def get_outcome(current, route, nodes, function):
    flow = ObservedFlow(100)
    try:
        context = contextvars.Context()
        context.run(flow.compare, current, *context.run(route, nodes, function))
    finally:
        vars(local).clear()
    return flow.line["outcome"]


@given(generate_plans(len(KINDS)), st.sampled_from(ROUTES))
def test_callers_graph_is_unchanged_and_placeholder_use_is_uncomparable(plan, route):
    nodes = build_graph(plan)
    before = describe_graph(plan, nodes)
    outcome = get_outcome(lambda *_: True, route, nodes, functools.partial(mutate_graph, plan))
    assert describe_graph(plan, nodes) == before
    has_resource = any(KINDS[kind] in RESOURCES for kind, _ in plan)
    assert outcome == ("uncomparable" if has_resource else "match")


@given(generate_plans(len(CONTAINERS + LEAVES)), st.sampled_from(ROUTES))
@example(plan=[(1, [0]), (0, [0, 0, 0, 0])], route=ROUTES[0])
def test_candidate_receives_the_graph_from_before_current(plan, route):
    nodes = build_graph(plan)
    before = describe_graph(plan, nodes)

    def current(*_):
        mutate_graph(plan, nodes)
        return before

    assert get_outcome(current, route, nodes, functools.partial(describe_graph, plan)) == "match"


@given(generate_plans(7), st.permutations(range(12)), st.integers(0, 12))
def test_pickled_and_immediate_copies_form_one_graph(plan, order, deferred_count):
    nodes, copier = build_graph(plan), Copier()
    copies_by_index = {}
    for step, index in enumerate(index for index in order if index < len(nodes)):
        copies_by_index[index] = (copier.copy if step >= deferred_count else copier.begin_copy)(
            [nodes[index]] * 4
        )
    copier.release_originals()
    copier.finish_copies()
    copies = [copies_by_index[index][0] for index in range(len(nodes))]
    assert describe_graph(plan, copies) == describe_graph(plan, nodes)
    assert {*map(id, copies)}.isdisjoint(map(id, nodes))
