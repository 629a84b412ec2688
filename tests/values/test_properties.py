"""Properties over nested values of every supported type."""

import copy
import dataclasses
import enum
import json
import random
from collections import OrderedDict, deque, namedtuple
from datetime import UTC, timedelta, timezone
from decimal import Decimal
from itertools import permutations
from pathlib import PurePosixPath

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import compare_values, get_paths

from shadowflow import canonicalize
from shadowflow._values.diff import bisection, diff_snapshots
from shadowflow._values.paths import format_path, get_key_step
from shadowflow._values.rules import NO_RULES
from shadowflow._values.scalars import Literal
from shadowflow._values.serialize.codec import TooLargeError, deserialize_value, serialize_value
from shadowflow._values.snapshot import Snapshot, measure
from shadowflow._values.snapshot.canonical import format_tree
from shadowflow._values.snapshot.walker import Walker

Box = dataclasses.make_dataclass("Box", ["item"])
Crate = attrs.make_class("Crate", ["item"])
Pair = namedtuple("Pair", "item")
Suit = enum.Enum("Suit", "HEARTS SPADES")

zones = st.sampled_from([None, UTC, timezone(timedelta(hours=2))])
keys = st.one_of(st.text(max_size=3), st.integers(), st.dates(), st.none(), st.uuids())
scalars = st.one_of(
    keys,
    st.booleans(),
    st.floats(),
    st.decimals(),
    st.fractions(),
    st.binary(max_size=3),
    st.datetimes(timezones=zones),
    st.times(timezones=zones),
    st.timedeltas(),
    st.ip_addresses(),
    st.complex_numbers(),
    st.builds(PurePosixPath, st.text("ab/", max_size=3)),
)


def build_builtins(inner, key=keys):
    rows = st.lists(inner, max_size=4)
    return rows | rows.map(tuple) | st.dictionaries(key, inner, max_size=4)


def build_containers(inner):
    objects = st.one_of(*(st.builds(cls, inner) for cls in (Box, Crate, Pair)))
    others = st.lists(inner, max_size=2).map(deque) | st.dictionaries(keys, inner, max_size=2).map(
        OrderedDict
    )
    return build_builtins(inner) | objects | others


values = st.recursive(
    scalars | st.sampled_from(Suit) | st.frozensets(keys), build_containers, max_leaves=15
)
plain = st.recursive(
    scalars, lambda inner: build_builtins(inner, st.text(max_size=2)), max_leaves=15
)
boxed = st.recursive(
    scalars,
    lambda inner: build_builtins(inner, st.text(max_size=2)) | st.builds(Box, inner),
    max_leaves=15,
)
# Few distinct leaves, which `==` conflates, so that almost equal values are common.
ambiguous = st.recursive(
    st.sampled_from([0, 0.0, -0.0, False, 1, 1.0, True, None, float("nan"), timedelta(0)]),
    lambda inner: build_builtins(inner, st.sampled_from("ab")),
    max_leaves=4,
)


def copy_value(value, change=lambda leaf, path: leaf, path=()):
    """A deep copy with each dict's keys in reverse, and each leaf passed through `change`."""
    if isinstance(value, dict):
        steps = {
            k: get_key_step(k) if isinstance(k, str | int) else Literal(canonicalize(k))
            for k in value
        }
        return type(value)(
            (k, copy_value(value[k], change, (*path, steps[k]))) for k in reversed(value)
        )
    if isinstance(value, Box | Crate | Pair):
        return type(value)(copy_value(value.item, change, (*path, "item")))
    if isinstance(value, list | tuple | deque):
        return type(value)(copy_value(item, change, (*path, n)) for n, item in enumerate(value))
    return change(copy.deepcopy(value), path)


def change_one_leaf(value, data):
    leaves = []
    copy_value(value, lambda _, path: leaves.append(path))
    target = data.draw(st.sampled_from(leaves))
    return copy_value(value, lambda leaf, path: "a new leaf" if path == target else leaf), target


@given(values)
def test_a_value_matches_its_deep_copy_in_any_key_order(value):
    assert compare_values(value, copy_value(value)).outcome == "match"


@given(values | plain, st.data())
def test_one_changed_leaf_gives_one_difference_at_its_path(value, data):
    value = [value, 0]
    changed, path = change_one_leaf(value, data)
    assert get_paths(compare_values(value, changed)) == [format_path(path)]


@given(st.lists(ambiguous | values, min_size=2, max_size=5))
def test_outcome_agrees_with_canonicalize(candidates):
    for a, b in permutations(candidates, 2):
        assert (compare_values(a, b).outcome == "match") == (canonicalize(a) == canonicalize(b))


@given(st.lists(ambiguous | plain | boxed, min_size=2, max_size=4), st.data())
def test_the_native_path_agrees_with_the_walker(monkeypatch, candidates, data):
    monkeypatch.setattr(bisection, "_MIN_SEARCH_BYTES", 0)
    monkeypatch.setattr(measure, "_MAX_SMALL_VALUES", data.draw(st.sampled_from([0, 64])))
    candidates = [{"a": [timedelta(1), item, 0], "b": candidates[0]} for item in candidates]
    candidates.append(change_one_leaf(candidates[0], data)[0])
    for a, b in permutations(candidates, 2):
        assert canonicalize(a) == format_tree(
            Snapshot(a, walker=Walker(compare_classes=True)).get_tree()
        )
        paths = []
        for is_native in (True, False):
            sides = [
                Snapshot(side, walker=None if is_native else Walker(compare_classes=True))
                for side in (a, b)
            ]
            if is_native:
                sides = [side.finish() for side in sides]
            paths.append(
                sorted(format_path(c.path) for c in diff_snapshots(*sides, NO_RULES, b)[0])
            )
        assert paths[0] == paths[1]


def clear_value(value):
    if isinstance(value, Box | Crate):
        clear_value(value.item)
        value.item = "emptied"
    elif isinstance(value, dict | list | tuple | deque):
        for item in value.values() if isinstance(value, dict) else value:
            clear_value(item)
        getattr(value, "clear", list)()


@given(values | plain)
def test_snapshot_is_isolated_from_its_value(value):
    before, text = repr(value), canonicalize(value)
    snapshot = Snapshot(value)
    assert repr(value) == before
    clear_value(value)
    assert format_tree(snapshot.finish().get_tree()) == text


@given(st.recursive(scalars | st.sets(st.integers(), max_size=1), build_builtins))
def test_serialized_arguments_round_trip(value):
    stored = json.dumps(serialize_value({"args": [value]}, 10**6), allow_nan=False)
    [restored] = deserialize_value(json.loads(stored)["args"])
    assert canonicalize(restored) == canonicalize(value)
    assert repr(restored) == repr(value)


names = st.sampled_from(["id", "at", "rows", "qty"])
documents = st.recursive(
    st.sampled_from([1, 2, 1.5, "x", None]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(names, inner),
    max_leaves=25,
)
segments = st.sampled_from([".id", ".at", ".rows", "..rows", "..at", "[*]", "[0]", "[1]", ".*"])
patterns = st.lists(st.lists(segments, max_size=3), max_size=3)


def matches_path(pattern, path):
    """A reference implementation: whether `pattern` matches `path` or an ancestor."""
    if not pattern:
        return True
    head, name = pattern[0], pattern[0].strip(".[]")
    starts = range(len(path)) if head.startswith("..") else range(min(len(path), 1))
    return any(
        name in ("*", str(path[n])) and matches_path(pattern[1:], path[n + 1 :]) for n in starts
    )


@given(documents, patterns, patterns, patterns, st.sampled_from([None, 0, 10]), st.data())
def test_change_outside_ignored_paths_is_a_mismatch(
    value, ignore, unordered, keyed, tolerance, data
):
    value = {"rows": value, "qty": 1}
    changed, path = change_one_leaf(value, data)
    texts = [["$" + "".join(steps) for steps in group] for group in (ignore, unordered, keyed)]
    rules = {"ignore": texts[0], "unordered": texts[1], "keyed": dict.fromkeys(texts[2], "id")}
    outcome = compare_values(value, changed, **rules, abs_tol=tolerance).outcome
    if not any(matches_path(pattern, path) for pattern in ignore):
        assert outcome == "mismatch"
    elif not unordered and not keyed:
        assert outcome == "ignored"


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)), max_size=5), st.data())
def test_unordered_with_a_tolerance_finds_any_valid_pairing(rows, data):
    offsets = st.integers(-2, 2)
    a = [[float(n) for n in row] for row in rows]
    b = [[n + data.draw(offsets) for n in row] for row in data.draw(st.permutations(a))]

    def is_close(x, y):
        return all(abs(m - n) <= 1 for m, n in zip(x, y, strict=True))

    has_pairing = any(all(map(is_close, a, order, strict=False)) for order in permutations(b))
    assert (compare_values(a, b, unordered=["$"], abs_tol=1).outcome == "match") == has_pairing


@given(documents, st.integers())
def test_shuffled_unordered_lists_match(value, seed):
    shuffle = random.Random(seed).sample

    def shuffle_lists(node):
        if isinstance(node, dict):
            return {key: shuffle_lists(item) for key, item in node.items()}
        return (
            shuffle([shuffle_lists(n) for n in node], len(node)) if isinstance(node, list) else node
        )

    for tolerance in (None, 0.1):
        outcome = compare_values(
            value, shuffle_lists(value), unordered=["$", "..*"], abs_tol=tolerance
        ).outcome
        assert outcome == "match"


def test_long_numbers_count_toward_the_serialized_size_limit():
    for number in (1 << 100_000, Decimal("1" * 20_000)):
        with pytest.raises(TooLargeError):
            serialize_value([number] * 10, 12_000)
