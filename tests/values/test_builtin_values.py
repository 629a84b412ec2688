"""`frozendict`, `sentinel`, template strings and lazy imports as arguments, results and cases."""

import dataclasses
import json
import sys
from string.templatelib import Interpolation

import pytest
from support import compare_values, get_paths, run_python

from shadowflow import canonicalize
from shadowflow._values.copy.copier import Copier
from shadowflow._values.serialize.codec import deserialize_value, serialize_value

MISSING = sentinel("MISSING")
UNSET = sentinel("<unset>")


class Options(frozendict):
    DEFAULT = sentinel("Options.DEFAULT")


def create_options(items, source):
    options = Options(items)
    options.source = source
    return options


def round_trip(value):
    return deserialize_value(json.loads(json.dumps(serialize_value(value, 10**6))), [Options])


# Each pair creates a container around a list, and returns that list from the container.
CONTAINERS = {
    "frozendict": (lambda items: frozendict({"a": items, (1, 2): None}), lambda value: value["a"]),
    "subclass": (lambda items: Options(a=items), lambda value: value["a"]),
    "attribute": (lambda items: create_options({"a": 1}, items), lambda value: value.source),
    "template": (lambda items: t"total: {items!r:>9}{1}", lambda value: value.values[0]),
    "interpolation": (lambda items: Interpolation(items, "a", "s"), lambda value: value.value),
}


def copy_deferred(value):
    copier = Copier()
    copies = copier.begin_copy([value] * 40)
    copier.finish_copies()
    return copies[0]


@pytest.mark.parametrize("duplicate", [copy_deferred, round_trip])
@pytest.mark.parametrize("kind", CONTAINERS)
def test_container_is_duplicated_deeply(kind, duplicate):
    create_container, get_items = CONTAINERS[kind]
    original = create_container([1])
    copy = duplicate(original)
    assert (type(copy), repr(copy)) == (type(original), repr(original))
    assert canonicalize(copy) == canonicalize(original)
    assert get_items(copy) is not get_items(original)


@pytest.mark.parametrize("duplicate", [copy_deferred, round_trip])
@pytest.mark.parametrize("kind", CONTAINERS)
def test_cycle_through_container_is_preserved(kind, duplicate):
    create_container, get_items = CONTAINERS[kind]
    original = create_container(items := [])
    items.append(original)
    copied_items = get_items(duplicate(original))
    assert get_items(copied_items[0]) is copied_items is not items


@pytest.mark.parametrize("kind", CONTAINERS)
def test_container_is_compared_by_contents(kind):
    create_container, _ = CONTAINERS[kind]
    assert compare_values(create_container([1]), create_container([1])).outcome == "match"
    assert compare_values(create_container([1]), create_container([2])).outcome == "mismatch"


def test_frozendict_compares_as_a_mapping():
    assert compare_values(frozendict(a=1, b=2), {"b": 2, "a": 1}).outcome == "match"
    assert get_paths(compare_values(frozendict(a=1), Options(a=2))) == ["$.a"]


def test_frozendict_is_usable_as_a_key():
    assert round_trip({frozendict(a=1): 2}) == copy_deferred({frozendict(a=1): 2})


@pytest.mark.parametrize(
    ("candidate", "path"),
    [
        (t"b{1}", "$.strings[0]"),
        (t"a{1!r}", "$.interpolations[0].conversion"),
        (t"a{1:>3}", "$.interpolations[0].format_spec"),
        (t"a{+1}", "$.interpolations[0].expression"),
    ],
)
def test_template_difference_has_a_path(candidate, path):
    assert compare_values(t"a{1}", candidate).paths == (path,)


def test_template_differs_from_formatted_string():
    assert compare_values(t"a{1}", "a1").outcome == "mismatch"


@pytest.mark.parametrize("value", [MISSING, UNSET, sentinel("MISSING")])
def test_sentinel_equals_only_itself(value):
    assert copy_deferred(value) is value
    assert compare_values({value: [value]}, {value: [value]}).outcome == "match"
    for other in sentinel(value.__name__), Options.DEFAULT, repr(value):
        assert compare_values(value, other).outcome == "mismatch"


@pytest.mark.parametrize(
    ("current", "candidate", "paths"),
    [
        (MISSING, MISSING, ()),
        (MISSING, UNSET, ("@.arguments[0][0]",)),
        (sentinel("LOCAL"), sentinel("LOCAL"), ("@.arguments[0][0]",)),
    ],
)
def test_sentinel_in_an_argument_is_compared(create_flow, current, candidate, paths):
    flow = create_flow()
    flow.compare(lambda items: items.append(current), lambda items: items.append(candidate), [])
    assert flow.outcomes == ["mismatch" if paths else "match"]
    assert flow.comparisons[0].paths == paths


@pytest.mark.parametrize("value", [MISSING, UNSET, Options.DEFAULT, dataclasses.MISSING])
def test_global_sentinel_is_deserialized_as_the_same_object(value):
    assert [item is value for item in round_trip([value, value])] == [True, True]


def test_local_sentinel_cannot_be_deserialized():
    with pytest.raises(ValueError, match="sentinel, which cannot be rebuilt"):
        round_trip(sentinel("MISSING"))


@pytest.mark.parametrize("name", ["this:MISSING", "os:system", f"{__name__}:Options"])
def test_unknown_sentinel_is_rejected_without_an_import(name):
    with pytest.raises(ValueError, match="which no imported module defines"):
        deserialize_value({"$sentinel": name})
    assert "this" not in sys.modules


def test_module_scans_do_not_resolve_lazy_imports():
    run_python("""
        import sys, shadowflow
        from shadowflow._values.copy.copier import Copier
        from shadowflow._values.serialize.codec import deserialize_value, serialize_value
        lazy import tabnanny
        lazy from this import d

        class Unset:
            pass

        UNSET, MISSING = Unset(), sentinel("<missing>")
        flow = shadowflow.ShadowFlow("f", 100)
        flow.compare(lambda *_: {"a": MISSING}, lambda *_: {"a": 1}, UNSET)
        assert flow.wait() and flow.stats.mismatch == 1, flow.stats
        assert deserialize_value(serialize_value(MISSING, 100)) is MISSING
        Copier().copy([value for name, value in globals().items() if name in ("tabnanny", "d")])
        try:
            deserialize_value({"$sentinel": "__main__:d"})
        except ValueError:
            pass
        assert not {"tabnanny", "this"} & sys.modules.keys()
    """)
