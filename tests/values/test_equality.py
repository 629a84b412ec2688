"""Equality under the default rules."""

import array
import collections
import dataclasses
import enum
import functools
import io
import json
import re
import threading
import types
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from http.cookies import SimpleCookie
from ipaddress import ip_address, ip_interface, ip_network
from pathlib import Path, PurePosixPath, PureWindowsPath
from time import gmtime
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import dictdiffer
import numpy as np
import pydantic
import pytest
from support import compare_values, get_paths, run_python
from werkzeug.datastructures import MultiDict

from shadowflow import UncomparableError, canonicalize, register_type
from shadowflow._values.copy import budget

NAN = float("nan")
ID = UUID(int=7)
NOON = datetime(2031, 3, 9, 12, tzinfo=UTC)


class Plain:
    def __init__(self, **state):
        vars(self).update(state)


class Slotted:
    __slots__ = ("__hidden", "never", "total")

    def __init__(self, total, hidden=0):
        self.total, self.__hidden = total, hidden


class KeyedRow(Plain):
    def __eq__(self, other):
        return self.key == other.key

    def __repr__(self):
        return "row"


class Unreadable:
    def __getattribute__(self, name):
        raise RuntimeError("secret")


class ComputedOnly:
    @property
    def total(self):
        raise RuntimeError("secret")


class Page(list):
    def __init__(self, rows, total):
        super().__init__(rows)
        self.total = total


@dataclasses.dataclass
class Approved:
    id: int
    trace: str = dataclasses.field(default="", compare=False)
    _cache: int = 0
    _total: int = 0

    @property
    def total(self):
        raise AssertionError("a snapshot reads no property")

    @functools.cached_property
    def label(self):
        return "approved"


@dataclasses.dataclass(slots=True)
class Declined:
    id: int


class Undecorated(Approved):
    def __init__(self, n):
        super().__init__(1)
        self._own = self.__amount = n

    @property
    def amount(self):
        return self.__amount


@dataclasses.dataclass
class DeclaredDict(dict):
    total: int


@attrs.define
class Money:
    cents: int
    note: str = attrs.field(default="", eq=False)


class Invoice(pydantic.BaseModel, extra="allow"):
    net: int
    token: str = pydantic.Field(default="", exclude=True)
    _rate: int = 2

    @pydantic.computed_field
    @property
    def gross(self) -> int:
        return self.net * self._rate


def create_invoice(rate):
    invoice = Invoice(net=1)
    invoice._rate = rate
    return invoice


def create_with_cached_label():
    approved = Approved(1)
    assert approved.label
    return approved


def create_with_extra(value):
    approved = Approved(1)
    approved.extra = value
    return approved


def create_cycle():
    node = Plain()
    node.self = node
    return node


Colour = enum.Enum("Colour", {"RED": 1, "BLUE": 2})
Size = enum.StrEnum("Size", ["S"])
Level = enum.IntEnum("Level", ["LOW"])
Point = collections.namedtuple("Point", "x y")

MATCHES = [
    ({"mean": NAN}, {"mean": float("nan")}),
    ({"mean": NAN}, {"mean": np.float32("nan")}),
    ([{"live": True, "qty": 1}], [{"qty": 1, "live": True}]),
    ([date(2029, 11, 5), 0.5], [date(2029, 11, 5), 0.5]),
    ([0.0], [-0.0]),
    ((1, (2,)), [1, [2]]),
    (collections.OrderedDict(b=1, a=2), types.MappingProxyType({"a": 2, "b": 1})),
    (MultiDict([("a", "1"), ("a", "2")]), {"a": ["1", "2"]}),
    (collections.deque([1]), array.array("i", [1])),
    ({1, "a", (2, 3)}, frozenset({(2, 3), "a", 1})),
    ({Size.S: Level.LOW}, {"s": 1}),
    ([np.int8(3), np.float64(0.5), np.True_, np.str_("a")], [3, 0.5, True, "a"]),
    (np.arange(4).reshape(2, 2), [[0, 1], [2, 3]]),
    (bytearray(b"a"), b"a"),
    (type("Sub", (Decimal,), {})("1.10"), Decimal("1.10")),
    (type("Sub", (datetime,), {})(2031, 3, 9, 12, tzinfo=UTC), NOON),
    (NOON, NOON.replace(tzinfo=ZoneInfo("UTC"))),
    (Decimal("sNaN"), Decimal("sNaN")),
    ([10**5000], [10**5000 + 0]),
    (Path("a/b"), PurePosixPath("a/b")),
    (range(10**30), range(10**30)),
    (Approved(1, trace="a"), Approved(1, trace="b")),
    (Approved(1), create_with_cached_label()),
    (Money(1, "a"), Money(1, "b")),
    (Slotted(1), Slotted(1)),
    (KeyError("a"), KeyError("a")),
    ("\ud800", "\ud800"),
    ({2: "b", 1: "a", None: 0}, {None: 0, 1: "a", 2: "b"}),
    ({"a": 1, "b": 2}.keys(), {"b", "a"}),
    (types.SimpleNamespace(a=1), types.SimpleNamespace(a=1)),
    (None, None),
]

MISMATCHES = [
    ({"iban": 10**24 + 7}, {"iban": 10**24 + 8}, ["$.iban"]),
    ([2**62], [2**62 + 1], ["$[0]"]),
    ({"eta": 12.5}, {"eta": float("inf")}, ["$.eta"]),
    ({"mean": NAN}, {"mean": None}, ["$.mean"]),
    (["ok", False], ["ok", 0], ["$[1]"]),
    ([40, 7], [40, 7.0], ["$[1]"]),
    ({"w": np.array([0.5, 0.25])}, {"w": np.array([0.5, 0.75])}, ["$.w[1]"]),
    (
        {"cdn.ttl": 30, "cdn": {"ttl": 30}},
        {"cdn.ttl": 45, "cdn": {"ttl": 60}},
        ["$.cdn.ttl", '$["cdn.ttl"]'],
    ),
    ({404: "gone", "404": "k"}, {404: "lost", "404": "k"}, ["$[<404>]"]),
    (["pay", "ship"], ["ship", "pay"], ["$[0]", "$[1]"]),
    (["a", "a", "b"], ["a", "b", "b"], ["$[1]"]),
    ({"__typename": "Cat"}, {"__typename": "Dog"}, ["$.__typename"]),
    ({"_private": 1}, {"_private": 2}, ["$._private"]),
    (datetime(2031, 3, 9, 6), datetime(2031, 3, 9, 6, tzinfo=UTC), ["$"]),
    (NOON, NOON.astimezone(timezone(timedelta(hours=1))), ["$"]),
    (
        datetime(2030, 10, 27, 2, 30, tzinfo=ZoneInfo("Europe/Berlin")),
        datetime(2030, 10, 27, 2, 30, tzinfo=ZoneInfo("Europe/Berlin"), fold=1),
        ["$"],
    ),
    (
        {date(2030, 1, 6): 5, date(2030, 1, 7): 6},
        {date(2030, 1, 6): 7, date(2030, 1, 7): 8},
        ['$[<date("2030-01-06")>]', '$[<date("2030-01-07")>]'],
    ),
    ([b"\x89PNG"], [b"\xff\xd8"], ["$[0]"]),
    (LookupError("no shelf"), LookupError("no aisle"), ["$.args[0]"]),
    (OSError(2, "gone", "a.txt"), OSError(2, "gone", "b.txt"), ["$.filename"]),
    (Slotted(1), Slotted(2), ["$.total"]),
    (Slotted(1, hidden=1), Slotted(1, hidden=2), ["$._Slotted__hidden"]),
    (ip_network("2001:db8:a::/48"), ip_network("2001:db8:b::/48"), ["$"]),
    (["eu", "us"], [], ["$[0]", "$[1]"]),
    (KeyedRow(key=1, total=5), KeyedRow(key=1, total=6), ["$.total"]),
    (Plain(_private=1), Plain(_private=2), ["$._private"]),
    ([None, ID], [ID, None], ["$[0]", "$[1]"]),
    ([ID], [str(ID)], ["$[0]"]),
    ([Decimal("1.0")], [Decimal("1.00")], ["$[0]"]),
    ({1: 0}, {True: 0}, ["$[<1>]", "$[<true>]"]),
    ({1}, {1.0}, ["$"]),
    ({1}, [1], ["$"]),
    ([], {}, ["$"]),
    ({"a": None}, {}, ["$.a"]),
    (Colour.RED, 1, ["$"]),
    (Colour.RED, Colour.BLUE, ["$"]),
    (Point(1, 2), (1, 2), ["$"]),
    (Declined(1), {"id": 1, "__class__": "Declined"}, ["$.__class__"]),
    (Declined(1), dataclasses.make_dataclass("Other", ["id"])(1), ["$.__class__"]),
    (Approved(1, _total=1), Approved(1, _total=2), ["$.total"]),
    (create_with_extra(1), create_with_extra(2), ["$.extra"]),
    (create_invoice(2), create_invoice(3), ["$._rate", "$.gross"]),
    (Invoice(net=1, token="a"), Invoice(net=1, token="b"), ["$.token"]),
    (Approved(1, _cache=1), Approved(1, _cache=2), ["$._cache"]),
    (Invoice(net=1, more=1), Invoice(net=1, more=2), ["$.more"]),
    (pydantic.SecretStr("a"), pydantic.SecretStr("b"), ["$._secret_value"]),
    (pydantic.AnyUrl("a://b"), pydantic.AnyUrl("a://c"), ["$._url"]),
    (MultiDict([("a", "1"), ("a", "2")]), MultiDict([("a", "1"), ("a", "3")]), ["$.a[1]"]),
    (Page([1], total=5), Page([1], total=6), ["$.total"]),
    (np.datetime64(5, "ns"), 5, ["$"]),
    (np.array([1], "m8[ns]"), np.array([2], "m8[ns]"), ["$[0]"]),
    (re.compile("a"), re.compile("a", re.I), ["$"]),
    (Path("a"), PureWindowsPath("a"), ["$"]),
    (SimpleCookie("id=1"), SimpleCookie("id=2"), ["$.id.value"]),
    (
        np.array([(1,)], [("lat", "i4")]),
        np.array([(1,)], [("lon", "i4")]),
        ["$.__class__", "$[0].lat", "$[0].lon"],
    ),
    (time(9, tzinfo=ZoneInfo("Europe/Paris")), time(9, tzinfo=ZoneInfo("Asia/Tokyo")), ["$"]),
    (Undecorated(1), Undecorated(2), ["$._own", "$.amount"]),
    (DeclaredDict(1), DeclaredDict(2), ["$.total"]),
    (10**200_000, 10**200_000 + 1, ["$"]),
    (slice(1), slice(2), ["$.stop"]),
    (json.JSONDecodeError("a", "xy", 0), json.JSONDecodeError("a", "xz", 0), ["$.doc"]),
    (collections.UserList([1]), {"a": 2}.values(), ["$[0]"]),
    (gmtime(0), gmtime(1), None),
]


@pytest.mark.parametrize(("a", "b"), MATCHES, ids=range(len(MATCHES)))
def test_match(a, b):
    assert compare_values(a, b).outcome == "match"
    assert canonicalize(a) == canonicalize(b)


@pytest.mark.parametrize(("a", "b", "expected_paths"), MISMATCHES, ids=range(len(MISMATCHES)))
def test_mismatch(a, b, expected_paths):
    comparison = compare_values(a, b)
    assert comparison.outcome == "mismatch"
    assert expected_paths is None or sorted(get_paths(comparison)) == expected_paths
    assert canonicalize(a) != canonicalize(b)


def test_reading_a_chain_map_does_not_mutate_its_defaultdict():
    defaults = collections.defaultdict(list)
    assert canonicalize(collections.ChainMap(defaults, {"a": [1]})) == '{"a":[1]}'
    assert not defaults


def test_scalars_of_different_types_are_unequal():
    ones = [True, 1, 1.0, Decimal(1), Fraction(1), 1 + 0j, "1", b"1", timedelta(seconds=1)]
    assert len({canonicalize(one) for one in ones}) == len(ones)
    assert len({canonicalize({one: 0}) for one in ones}) == len(ones)


CANONICAL_STRINGS = [
    (NAN, 'float("nan")'),
    (-float("inf"), 'float("-inf")'),
    (-0.0, "0.0"),
    (b"\x89P", 'bytes("8950")'),
    (Decimal("1.50"), 'decimal("1.50")'),
    (Fraction(1, 3), 'fraction("1/3")'),
    (1 + 2j, 'complex("(1+2j)")'),
    (ID, 'uuid("00000000-0000-0000-0000-000000000007")'),
    (NOON, 'datetime("2031-03-09T12:00:00+00:00")'),
    (date(2031, 3, 9), 'date("2031-03-09")'),
    (time(6, 30), 'time("06:30:00")'),
    (timedelta(seconds=-1.5), 'timedelta("-1.500000")'),
    (UTC, 'timezone("0.000000")'),
    (ZoneInfo("Europe/Paris"), 'zone("Europe/Paris")'),
    (range(3), 'range("0:3:1")'),
    (re.compile("a+"), 'pattern("32 s a+")'),
    (Path("a/b"), 'path("a/b")'),
    (ip_address("10.0.0.1"), 'ip_address("10.0.0.1")'),
    (ip_interface("10.0.0.1/8"), 'ip_interface("10.0.0.1/8")'),
    (Colour.RED, 'enum("RED",1)'),
    ({2, 1}, "set(1,2)"),
    ({404: 1, "a": 2}, '{"a":2,404:1}'),
    (Point(1, 2), '{"__class__":class("Point"),"x":1,"y":2}'),
]


@pytest.mark.parametrize(("value", "text"), CANONICAL_STRINGS)
def test_canonical_strings_are_stable(value, text):
    assert canonicalize(value) == text


def test_json_data_is_compact_sorted_json():
    data = {"é": ['\n"ü', 1e22, 0.1, None, True], "b": {"😀": 1, "\uffff": 2}, "B": 10**30}
    compact = json.dumps(data, sort_keys=True, ensure_ascii=False, separators=(",", ":"))
    assert canonicalize(data) == compact


@pytest.mark.parametrize(
    "create_value",
    [
        create_cycle,
        Unreadable,
        ComputedOnly,
        object,
        threading.Lock,
        lambda: io.BufferedReader(io.BytesIO()),
        lambda: (n for n in range(3)),
        lambda: pydantic.ValidationError.from_exception_data("Invoice", []),
        lambda: len,
        lambda: Plain,
        lambda: functools.partial(print),
        lambda: {NAN: 1, float("nan"): 2},
    ],
)
def test_unreadable_value_is_uncomparable(create_value):
    value = create_value()
    comparison = compare_values(value, value)
    assert comparison.outcome == "uncomparable"
    assert "secret" not in comparison.reason
    with pytest.raises(UncomparableError):
        canonicalize(value)


def test_the_error_names_the_type_and_the_masked_path():
    rows = iter([1])
    with pytest.raises(UncomparableError, match=r"list_iterator.* at \$\.users\.\*\[0\]$"):
        canonicalize({"users": {"ann@example.com": [rows]}})
    assert list(rows) == [1]


def nest_value(depth, wrap=lambda inner: [inner]):
    value = 1
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.parametrize(
    ("create_value", "limit"),
    [
        (lambda: nest_value(201), "200 levels"),
        (lambda: nest_value(100_000), "200 levels"),
        (lambda: nest_value(201, lambda inner: Plain(inner=inner)), "200 levels"),
        (lambda: nest_value(60, lambda x: [x, x]), "1,000,000 values"),
        (lambda: nest_value(60, lambda x: Point(x, x)), "100,000 objects"),
        (lambda: [Point(1, 2)] * 100_001, "100,000 objects"),
        (lambda: vars(Plain(x=nest_value(60, lambda x: [x, x]))), "1,000,000 values"),
        (lambda: [[0] * 10**6] * 10**6, "1,000,000 values"),
        (lambda: [0] * 10**6, "1,000,000 values"),
        (lambda: np.broadcast_to(0, (10**6, 10**6)), "1,000,000 values"),
        (lambda: ["x" * 10**6] * 10**5, "256 MiB"),
    ],
)
def test_exceeding_a_limit_is_uncomparable(create_flow, monkeypatch, create_value, limit):
    monkeypatch.setattr(budget, "MAX_SECONDS", 600)  # excludes the time limit
    flow, value, candidate_calls = create_flow(), create_value(), []
    assert flow.compare(lambda: value, lambda: candidate_calls.append(1)) is value
    assert flow.line["outcome"] == "uncomparable"
    assert limit in flow.line["reason"]
    assert not candidate_calls


@pytest.mark.parametrize(
    ("value", "limit"),
    [
        ("list(csv.DictReader([long_text + ',b', *['1,2'] * count]))", "256 MiB"),
        ("[{'id': 'a', 'more': {long_text: 1}}] * count", "256 MiB"),
        (
            "[{key if n % 31 else 'a': 1} for key in [long_text * 200] for n in range(310)]",
            "256 MiB",
        ),
        ("[{'n': number} for number in [10**100_000] for _ in range(5000)]", "256 MiB"),
        ("[{'n': decimal.Decimal('1' * 100_000)}] * 5000", "256 MiB"),
        ("{'text': long_text * 12_000}", "256 MiB"),
        ("[{long_text.encode(): 1}] * count", "256 MiB"),
        ("{(long_text,) * count: 1}", "256 MiB"),
        ("{(long_text, n) for n in range(count)}", "256 MiB"),
        ("[types.SimpleNamespace(**{long_text: 1})] * count", "256 MiB"),
        ("[type('Markup', (str,), {})(long_text)] * count", "256 MiB"),
        ("[enum.Enum('Kind', {'A': long_text}).A] * count", "256 MiB"),
        ("[bytearray(len(long_text))] * count", "256 MiB"),
        ("[memoryview(long_text.encode())] * count", "256 MiB"),
        ("[types.SimpleNamespace(**{f'f{n}': n for n in range(5000)})] * count", "1,000,000"),
    ],
)
def test_repeated_references_do_not_exhaust_memory(value, limit):
    script = f"""
        import csv, decimal, enum, resource, types
        from shadowflow._values.copy import budget
        budget.MAX_SECONDS = 600
        from shadowflow import ShadowFlow

        resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
        long_text, count = "k" * 100_000, 100_000
        value = {value}
        flow = ShadowFlow("large", 100, hooks=[lambda c: print(c.outcome, c.reason)])
        assert flow.compare(lambda: value, lambda: value) is value
        flow.wait()
    """
    assert run_python(script).stdout.startswith(
        f"uncomparable current result: past the limit of {limit}"
    )


def test_released_memoryview_is_reported_or_ignored():
    with memoryview(b"abc") as view:
        value = {"id": 1, "blob": view}
    assert compare_values(value, value).reason.endswith(
        "memoryview, which raised ValueError at $.blob"
    )
    assert compare_values(value, value, ignore=["blob"]).outcome == "ignored"


def test_values_at_the_limits_are_compared():
    assert compare_values([0] * 999_999, [0] * 999_999).outcome == "match"
    deep = compare_values(
        nest_value(199, lambda x: {"a": x}) | {"b": [1]}, nest_value(200, lambda x: {"a": x})
    )
    assert deep.count == 2
    assert (
        compare_values(
            nest_value(200), [nest_value(199, lambda x: (x,))], unordered=["..*"]
        ).outcome
        == "match"
    )


@pytest.mark.parametrize("index", [0, 500, 999])
@pytest.mark.parametrize(
    "create_row", [lambda n: {"id": n, "tags": ["a"]}, lambda n: n % 3, lambda n: 0]
)
def test_added_or_removed_row_is_one_difference(index, create_row):
    rows = [create_row(n) for n in range(1000)]
    fewer = rows[:index] + rows[index + 1 :]
    assert [d.kind for d in compare_values(rows, fewer).differences] == ["removed"]
    assert [d.kind for d in compare_values(fewer, rows).differences] == ["added"]


def test_rows_realign_after_each_insertion_and_removal():
    rows = [{"id": n} for n in range(1000)]
    changed = [*rows[:10], {"id": -1}, *rows[10:900], *rows[901:]]
    changed[500] = {"id": -2}
    changes = [(d.path, d.kind) for d in compare_values(rows, changed).differences]
    assert changes == [("$[10]", "added"), ("$[499].id", "changed"), ("$[900]", "removed")]


def test_dictdiffer_is_called_only_for_unequal_dicts(
    monkeypatch,
):
    calls, original_diff = [], dictdiffer.diff
    monkeypatch.setattr(
        dictdiffer, "diff", lambda *a, **k: calls.append(a) or original_diff(*a, **k)
    )
    compare_values({"a": [0.5, Declined(1)]}, {"a": [0.5, Declined(1)]})
    assert not calls
    old, new = {"a": 1, "b": [1], "c": 3, "d": 0}, {"a": True, "b": [2], "c": 3, "e": 0}
    kinds = {d.path: d.kind for d in compare_values(old, new).differences}
    assert kinds == {"$.a": "changed", "$.b[0]": "changed", "$.d": "removed", "$.e": "added"}
    assert len(calls) == 1
    monkeypatch.setattr(dictdiffer, "diff", lambda *_, **__: [])
    assert not compare_values(old, new).differences


def test_register_type_covers_subclasses_and_invalidates_cached_handlers():
    class Handle:
        def __init__(self, name):
            self.name, self.lock = name, threading.Lock()

    class Sub(Handle):
        pass

    assert compare_values(Sub("a"), Sub("a")).outcome == "uncomparable"
    register_type(Handle, lambda handle: {"name": handle.name})
    assert compare_values(Sub("a"), {"name": "a"}).outcome == "match"
    assert get_paths(compare_values(Sub("a"), Sub("b"))) == ["$.name"]
    with pytest.raises(TypeError, match="plain data"):
        register_type(dict, list)


def test_register_type_on_a_scalar_applies_on_the_fast_path_too():
    run_python("""
        from decimal import Decimal
        from shadowflow import canonicalize, register_type
        register_type(Decimal, Decimal.normalize)
        assert canonicalize([Decimal("1.50")]) == '[decimal("1.5")]'
    """)


def test_concurrent_resizing_of_a_result_is_safe():
    process = run_python("""
        import gc, sys, threading, uuid, decimal, dataclasses
        import shadowflow
        sys.setswitchinterval(1e-6)
        gc.set_threshold(1)
        shadowflow.configure(cpu_budget=None)
        Row = dataclasses.make_dataclass("Row", ["id"])
        scalars, objects, stop = {"rows": []}, {"rows": []}, threading.Event()

        def resize_results():
            while not stop.is_set():
                for result, create_row in (scalars, uuid.uuid4), (objects, lambda: Row(1)):
                    for n in range(100):
                        result[f"k{n}"] = decimal.Decimal(n)
                        result["rows"].append(create_row())
                    for n in range(100):
                        del result[f"k{n}"]
                    result["rows"].clear()

        threading.Thread(target=resize_results).start()
        flow = shadowflow.ShadowFlow("resize", 100, timeout=None)
        for result in [scalars, objects] * 500:
            assert flow.compare(lambda: result, lambda: result) is result
        stop.set()
        assert flow.wait() and flow.stats.sampled == 1000
    """)
    assert "Traceback" not in process.stderr


def test_background_outcomes_equal_offline_outcomes(create_flow):
    flow = create_flow()
    for a, b, *_ in MATCHES + MISMATCHES:
        flow.compare(lambda a=a: a, lambda b=b: b)
        assert flow.wait(60)
    assert flow.outcomes == ["match"] * len(MATCHES) + ["mismatch"] * len(MISMATCHES)


def test_snapshot_time_limit_applies_only_to_live_calls(create_flow, monkeypatch):
    monkeypatch.setattr(budget, "MAX_SECONDS", 0)
    flow, rows = create_flow(), {date.fromordinal(n): n for n in range(1, 20_000)}
    assert flow.compare(lambda: rows, int) is rows
    assert "s to read; use normalize" in flow.line["reason"]
    assert canonicalize(rows).startswith('{date("0001-01-01"):1,')
