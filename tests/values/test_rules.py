"""The comparison options, and their path patterns."""

import dataclasses
import itertools
import random
from datetime import date
from decimal import Decimal

import pytest
from support import compare_values, create_failing_function, get_paths

from shadowflow import NoopEncryptionService, ShadowFlow
from shadowflow.testing import run_suite

Total = dataclasses.make_dataclass("Total", ["net"])
DOTTED = {"cdn.ttl": 30, "cdn": {"ttl": 30}}, {"cdn.ttl": 45, "cdn": {"ttl": 60}}


def create_rows(*triples):
    return [{"id": key, "price": price, "at": time} for key, price, time in triples]


@pytest.mark.parametrize(
    ("a", "b", "options", "outcome", "expected_paths"),
    [
        ({"id": "a"}, {"id": "b"}, {"ignore": ["id"]}, "ignored", ["$.id"]),
        ({"id": "a"}, {"id": "a"}, {"ignore": ["id"]}, "match", []),
        ({"id": "a"}, {}, {"ignore": ["id"]}, "ignored", ["$.id"]),
        ({"x": {"id": 1}}, {"x": {"id": 2}}, {"ignore": ["id"]}, "mismatch", ["$.x.id"]),
        ({"x": [{"id": 1}]}, {"x": [{"id": 2}]}, {"ignore": ["..id"]}, "ignored", ["$.x[0].id"]),
        ({"x": {"id": 1}}, {}, {"ignore": ["x.id"]}, "mismatch", ["$.x"]),
        ({"a": 1, "b": 1}, {"a": 2, "b": 2}, {"ignore": ["a"]}, "mismatch", ["$.b"]),
        (*DOTTED, {"ignore": ['$["cdn.ttl"]']}, "mismatch", ["$.cdn.ttl"]),
        (*DOTTED, {"ignore": ["cdn.ttl"]}, "mismatch", ['$["cdn.ttl"]']),
        ({4: 1, "4": 1}, {4: 2, "4": 2}, {"ignore": ["$[<4>]"]}, "mismatch", ['$["4"]']),
        ([1, 2, 3], [2, 3, 3], {"ignore": ["[0]", "[2]"]}, "mismatch", ["$[1]"]),
        (["pay", "ship"], ["ship", "pay"], {"unordered": ["$"]}, "match", []),
        (["a", "a", "b"], ["a", "b", "b"], {"unordered": ["$"]}, "mismatch", ["$[1]"]),
        ([1, 2], [2, True], {"unordered": ["$"]}, "mismatch", ["$[0]"]),
        ([[1, 2]], [[2, 1]], {"unordered": ["$"]}, "mismatch", ["$[0][0]", "$[0][1]"]),
        ({"n": 10**24 + 7}, {"n": 10**24 + 8}, {"rel_tol": 0.5}, "mismatch", ["$.n"]),
        ([40, 7], [40, 7.0], {"abs_tol": 0}, "match", []),
        ([2**62 + 1], [float(2**62)], {"abs_tol": 0}, "mismatch", ["$[0]"]),
        ([10**400], [1e308], {"rel_tol": 0.1}, "mismatch", ["$[0]"]),
        ([True], [1.0], {"abs_tol": 5}, "mismatch", ["$[0]"]),
        ([12.5], [float("inf")], {"rel_tol": 1}, "mismatch", ["$[0]"]),
        ([1.0], [1.0 + 1e-12], {"abs_tol": 0}, "mismatch", ["$[0]"]),
        ([100.0], [101.0], {"rel_tol": 0.01}, "match", []),
        ([Decimal("1.0")], [Decimal("1.3")], {"abs_tol": 0.3}, "match", []),
        ([Decimal("1e999999999")], [Decimal(1)], {"abs_tol": 1}, "mismatch", ["$[0]"]),
        ([date(2029, 11, 5), 0.5], [date(2029, 11, 5), 0.5], {"rel_tol": 0.1}, "match", []),
        ({0.5, 2.0}, {2.01, 0.5}, {"abs_tol": 0.1}, "match", []),
        (Total(1), {"net": 1}, {"compare_classes": False}, "match", []),
        ({"__class__": 1}, {}, {"compare_classes": False}, "mismatch", ["$.__class__"]),
        ("A", "a", {"normalize": str.lower}, "match", []),
    ],
)
def test_one_rule(a, b, options, outcome, expected_paths):
    comparison = compare_values(a, b, **options)
    assert (comparison.outcome, get_paths(comparison)) == (outcome, expected_paths)


def test_an_ignored_field_inside_an_unordered_list():
    a, b = create_rows((1, 5, "t1"), (2, 6, "t2")), create_rows((2, 6, "t3"), (1, 5, "t4"))
    assert compare_values(a, b, unordered=["$"], ignore=["[*].at"]).outcome == "ignored"


def test_a_tolerance_inside_keyed_rows():
    a, b = create_rows((1, 5.0, 0), (2, 6.0, 0)), create_rows((2, 6.5, 0), (1, 5.001, 0))
    assert get_paths(compare_values(a, b, keyed={"$": "id"}, abs_tol=0.01)) == ["$[1].price"]


def test_a_keyed_list_inside_a_keyed_list():
    a = [{"id": "x", "lines": create_rows((1, 5, 0), (2, 6, 0))}, {"id": "y", "lines": []}]
    b = [{"id": "y", "lines": []}, {"id": "x", "lines": create_rows((2, 7, 0), (1, 5, 0))}]
    assert get_paths(compare_values(a, b, keyed={"$": "id", "[*].lines": "id"})) == [
        "$[0].lines[1].price"
    ]


@pytest.mark.parametrize("extra", [{"id": 1, "price": 5, "at": 0}, {"price": 5}, "text", None])
def test_a_duplicate_or_missing_key_never_hides_a_row(extra):
    base = [*create_rows((1, 5, 0), (2, 6, 0)), extra]
    assert compare_values(base, base[::-1], keyed={"$": "id"}).outcome == "match"
    assert [
        d.kind for d in compare_values(base, [extra, *base], keyed={"$": "id"}).differences
    ] == ["added"]


def test_missing_row_is_one_difference_despite_ignored_fields():
    a, b = (
        create_rows(*((n, 1, "t1") for n in range(50))),
        create_rows(*((n, 1, "t2") for n in range(50) if n != 7)),
    )
    assert get_paths(compare_values(a, b, ignore=["..at"])) == ["$[7]"]


@pytest.mark.parametrize("options", [{"unordered": ["$"]}, {"keyed": {"$": "id"}}])
def test_rules_together_on_100_000_rows(options):
    a = create_rows(*((n, n / 7, "t1") for n in range(100_000)))
    b = create_rows(
        *((n, n / 7 + 1e-6, "t2") for n in random.Random(1).sample(range(100_000), 100_000))
    )
    b[5]["price"] += 0.5
    comparison = compare_values(a, b, ignore=["..at"], abs_tol=1e-3, timeout=None, **options)
    assert get_paths(comparison) == [f"$[{b[5]['id']}].price"]


def test_wide_unequal_tree_is_not_searched_again_per_level():
    def build_tree(depth, leaf):
        return [build_tree(depth - 1, leaf + n) for n in range(3)] if depth else leaf

    assert (
        compare_values(build_tree(10, 0.5), build_tree(10, 100.5), abs_tol=0.1, timeout=None).count
        == 3**10
    )


def test_diff_time_is_not_exponential_in_list_depth():
    a, b, c, d = 1.0, 2.0, 1, 2
    for _ in range(40):
        a, b = ({"n": 1.0, "children": [inner, {"n": 1.0, "children": []}]} for inner in (a, b))
        c, d = [c, 2, 3, 4, 5], [d, 1, 2, 3, 4]
    assert compare_values(a, b, unordered=["..children"], abs_tol=0.01).count == 1
    assert compare_values(c, d).count == 80


def test_unreadable_value_is_allowed_only_under_an_ignored_path():
    def create_result():
        result = {"rows": iter([1]), "total": 1}
        result["owner"] = result
        return result

    assert (
        compare_values(create_result(), create_result(), ignore=["rows", "owner"]).outcome
        == "ignored"
    )
    assert (
        compare_values(create_result(), create_result(), ignore=["rows"]).outcome == "uncomparable"
    )


def test_normalize_cannot_change_or_consume_the_callers_result(create_flow):
    def normalize_result(result):
        result["rows"].sort()
        del result["cursor"]
        return result

    flow, result = create_flow(normalize=normalize_result), {"rows": [2, 1], "cursor": iter("ab")}
    flow.compare(lambda: result, lambda: {"rows": [1, 2], "cursor": None})
    assert flow.outcomes == ["match"]
    assert result["rows"] == [2, 1]
    flow = create_flow(normalize=list)
    assert list(flow.compare(lambda: result["cursor"], lambda: "ab")) == ["a", "b"]
    assert flow.outcomes == ["uncomparable"]


@pytest.mark.parametrize("error", [ValueError("secret"), SystemExit(1)])
def test_a_failing_normalize_is_uncomparable(create_flow, error):
    flow = create_flow(normalize=create_failing_function(error))
    assert flow.compare(lambda: 1, lambda: 1) == 1
    assert (flow.line["outcome"], flow.line["error_type"]) == ("uncomparable", type(error).__name__)


@pytest.mark.parametrize(
    ("pattern", "column"),
    [("a[", 2), ("$.a..", 4), ("", 1), ("a[-1]", 2), ("$x", 2), ('["\\q"]', 1)],
)
def test_malformed_pattern_raises_with_its_column(pattern, column):
    with pytest.raises(ValueError, match=f"ignore: .* character {column};"):
        ShadowFlow("f", 1, ignore=[pattern])


FIELDS = ["total", "unit_price", "createdAt", "_id", "line2", "sha256", "HTTPStatus", "EUR", "x"]
FIELDS += ["address_line_1", "s3_key", "TOTAL_AMOUNT", "lengths", "p99"]
CONTENT = [
    *("JCJ0RY", "user_7", "order-5", "how-to-treat-a-rash", "kx7qmwpzabcd", "QXZTRA"),
    *("ann@example.com", "example.com", "12345", "2031-03-09", "user_4711", "Ann Smith", "名前"),
    *("550e8400-e29b-41d4-a716-446655440000", "sk_live_abcdef", "xKqPzLmWvB", "deadbeefcafe"),
    *("a" * 60, "DE89370400440532013000", "line\nbreak", "", 404, date(2031, 3, 9), ("a", '">]')),
]


@pytest.mark.parametrize("key", FIELDS + CONTENT)
def test_masked_path_shows_only_field_names_and_is_a_valid_pattern(key):
    a, b = ({"balances": {key: {"total": n}}} for n in (1, 2))
    comparison = compare_values(a, b)
    assert comparison.paths == (f"$.balances.{key if key in FIELDS else '*'}.total",)
    for pattern in (comparison.paths, get_paths(comparison)):
        assert compare_values(a, b, ignore=pattern).outcome == "ignored"


@pytest.mark.parametrize(
    ("candidate", "outcome"),
    [
        (create_failing_function(KeyError("other")), "match"),
        (create_failing_function(TimeoutError()), "mismatch"),
        (create_failing_function(LookupError()), "mismatch"),
        (lambda: None, "mismatch"),
        (create_failing_function(SystemExit()), "error"),
    ],
)
def test_compare_errors(create_flow, candidate, outcome):
    flow, error = (
        create_flow(compare_errors=True, encryption=NoopEncryptionService()),
        KeyError("k"),
    )
    with pytest.raises(KeyError) as caught:
        flow.compare(create_failing_function(error), candidate)
    assert caught.value is error
    assert flow.outcomes == [outcome]
    if outcome == "mismatch":
        assert flow.payload["differences"][0]["current"] == 'raised("builtins.KeyError")'


@pytest.mark.parametrize(("total", "outcome"), [(1, "noise"), (2, "mismatch")])
def test_recheck_reports_noise_only_if_every_path_is_unstable(create_flow, total, outcome):
    counter = itertools.count()
    flow = create_flow(recheck=True, share=[counter])
    flow.compare(lambda: {"at": next(counter), "total": 1}, lambda: {"at": -1, "total": total})
    assert flow.outcomes == [outcome]
    assert flow.stats.diff_rate == (outcome == "mismatch")


def test_recheck_does_not_hide_missing_rows_or_a_replaced_result():
    counter, runs = itertools.count(), iter([{"total": 5}, None])
    for current, candidate in [
        (lambda _: create_rows((1, 5, next(counter)), (2, 6, next(counter))), lambda _: []),
        (lambda _: next(runs), lambda _: {"total": 999}),
    ]:
        flow = ShadowFlow("f", 0, recheck=True, unordered=["$"], share=[counter, runs])
        assert run_suite(flow, current, candidate, [None])[0].outcome == "mismatch"


def test_recheck_gets_unmodified_arguments(create_flow):
    flow = create_flow(recheck=True)
    flow.compare(lambda cart: cart.pop(), lambda cart: cart.pop() + 1, [1, 2, 3])
    assert flow.outcomes == ["mismatch"]


@pytest.mark.parametrize("second_run", ["raises", "hangs"])
def test_mismatch_is_reported_if_the_recheck_fails(create_flow, second_run):
    flow = create_flow(recheck=True, timeout=1)
    runs = iter(
        [lambda: 1, flow.hang if second_run == "hangs" else create_failing_function(OSError())]
    )
    flow.compare(lambda: next(runs)(), lambda: 2)
    assert flow.outcomes == ["mismatch"]


@pytest.mark.parametrize("rules", [[], ["..seen"]])
@pytest.mark.parametrize("index", [0, 3, 9])
def test_ignoring_the_path_of_an_added_or_removed_row_ignores_only_that_row(rules, index):
    def create_seen_rows(seen, without=None):
        return [{"id": n, "seen": seen if rules else 0} for n in range(10) if n != without]

    ignore, shorter = [*rules, f"$[{index}]"], create_seen_rows(2, index)
    for pair in (create_seen_rows(1), shorter), (shorter, create_seen_rows(1)):
        assert get_paths(compare_values(*pair, ignore=rules)) == [f"$[{index}]"]
        assert compare_values(*pair, ignore=ignore).outcome == "ignored"
    assert get_paths(
        compare_values(create_seen_rows(1), create_seen_rows(2, 5), ignore=ignore)
    ) == ["$[5]"]
    changed = create_seen_rows(2, index)
    changed[5]["id"] = -1
    assert compare_values(create_seen_rows(1), changed, ignore=ignore).outcome == "mismatch"
