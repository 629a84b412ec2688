"""pandas and polars tables, by column and cell."""

import time
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markupsafe import Markup
from support import compare_values, get_paths

from shadowflow import ShadowFlow, canonicalize
from shadowflow.testing import run_suite

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)
COLUMNS = {
    "id": lambda n: n,
    "price": lambda n: n / 4 if n % 3 else None,
    "city": lambda n: f"Town {n}" if n % 4 else None,
    "paid": lambda n: n % 2 == 0,
    "at": lambda n: NOON + timedelta(hours=n),
    "day": lambda n: date(2030, 1, 1) + timedelta(days=n),
    "wait": lambda n: timedelta(seconds=n),
    "net": lambda n: Decimal(n) + Decimal("0.50"),
    "tags": lambda n: ["gift"] * (n % 3),
    "ship": lambda n: {"zone": n},
}
LIBRARY_PAIRS = pytest.mark.parametrize(
    ("current", "candidate"),
    [(pd.DataFrame,) * 2, (pl.DataFrame,) * 2, (pd.DataFrame, pl.DataFrame)],
    ids=["pandas", "polars", "mixed"],
)


def create_orders(numbers=range(8)):
    return {name: list(map(get_cell, numbers)) for name, get_cell in COLUMNS.items()}


def get_diff_paths(a, b, **options):
    return get_paths(compare_values(a, b, compare_classes=False, **options))


@LIBRARY_PAIRS
@given(st.sampled_from(list(COLUMNS)), st.integers(0, 7))
def test_cell_change_is_reported_at_its_path(current, candidate, name, row):
    changed = create_orders()
    changed[name][row] = COLUMNS[name](row + 1)
    assert (
        compare_values(
            current(create_orders()), candidate(create_orders()), compare_classes=False
        ).outcome
        == "match"
    )
    paths = get_diff_paths(current(create_orders()), candidate(changed))
    assert paths
    assert all(path.startswith(f"$[{row}].{name}") for path in paths)


@LIBRARY_PAIRS
@settings(max_examples=25)
@given(st.lists(st.integers(0, 5), max_size=8), st.lists(st.integers(0, 5), max_size=8))
def test_outcome_equals_that_of_equivalent_lists(current, candidate, left_ids, right_ids):
    for rules in {}, {"unordered": ["$"]}, {"keyed": {"$": "id"}, "abs_tol": 0.01}:
        expected = compare_values(left_ids, right_ids, **rules).outcome
        tables = current(create_orders(left_ids)), candidate(create_orders(right_ids))
        assert compare_values(*tables, compare_classes=False, **rules).outcome == expected


@LIBRARY_PAIRS
def test_rules_apply_to_tables(current, candidate):
    a, b = create_orders(), create_orders([3, 1, 2, 0, 7, 6, 5, 4])
    assert get_diff_paths(current(a), candidate(b), unordered=["$"]) == []
    b["price"][1] += 0.001
    b["city"][2] = "Elsewhere"
    assert get_diff_paths(current(a), candidate(b), keyed={"$": "id"}) == [
        "$[1].price",
        "$[2].city",
    ]
    assert get_diff_paths(current(a), candidate(b), keyed={"$": "id"}, abs_tol=0.01) == [
        "$[2].city"
    ]
    for pattern in ("city", "..city", "$[*].city"):
        rules = {"unordered": ["$"], "rel_tol": 0.01, "ignore": [pattern]}
        assert (
            compare_values(current(a), candidate(b), compare_classes=False, **rules).outcome
            == "ignored"
        )
    lower = {"$[*].city": lambda city: city and city.lower()}
    assert (
        get_diff_paths(current({"city": ["A"]}), candidate({"city": ["a"]}), normalize=lower) == []
    )


@LIBRARY_PAIRS
def test_tolerance_does_not_apply_to_infinite_or_missing_cells(current, candidate):
    a, b = [1.0, np.inf, None, 1e308, np.inf], [np.inf, 1.0, 1.0, -1e308, np.inf]
    paths = get_diff_paths(current({"x": a}), candidate({"x": b}), rel_tol=0.5, abs_tol=5)
    assert paths == [f"$[{row}].x" for row in range(4)]


@LIBRARY_PAIRS
def test_added_and_removed_rows_and_columns(current, candidate):
    assert get_diff_paths(
        current(create_orders()), candidate(create_orders([0, 1, 3, 4, 5, 6, 7]))
    ) == ["$[2]"]
    assert get_diff_paths(current({"a": [1], "b": [2]}), candidate({"a": [1], "c": [2]})) == [
        "$.b",
        "$.c",
    ]
    assert get_diff_paths(current({"a": [1], "b": [2]}), candidate({"b": [2], "a": [1]})) == [
        "$.__columns__"
    ]
    assert get_diff_paths(current({"a": [1]}), candidate({"a": [1.0]})) == ["$[0].a"]
    assert get_diff_paths(current({"a": [1, 2]}), [{"a": 1}, {"a": 3}]) == ["$[1].a"]


@LIBRARY_PAIRS
def test_table_may_exceed_the_value_limit(current, candidate):
    ids = np.arange(600_000)
    prices = ids / 2
    changed = np.where(ids == 400_000, 0.25, prices)
    a = current({"id": ids, "price": prices})
    b = candidate({"id": ids[::-1].copy(), "price": changed[::-1].copy()})
    assert get_diff_paths(a, b, keyed={"$": "id"}) == ["$[400000].price"]
    paths = get_diff_paths(a, b, ignore=["price"])
    assert (len(paths), paths[-1][:10]) == (1001, "$.id[<rows")


def test_dtypes_are_compared_only_with_compare_classes():
    narrow, wide = pd.DataFrame({"a": [-1]}, dtype="int32"), pd.DataFrame({"a": [-1]})
    assert get_paths(compare_values(narrow, wide)) == ["$.a.__class__"]
    assert get_diff_paths(narrow, wide, unordered=["$"]) == []
    assert "$.__class__" in get_paths(compare_values(wide, pl.DataFrame({"a": [-1]})))


@pytest.mark.parametrize(
    "create",
    [
        lambda n: pd.Series([0, n]),
        lambda n: pd.Series([None, n], dtype="Int64"),
        lambda n: pd.Series([None, str(n)], dtype="category"),
        lambda n: pd.Series([None, str(n)], dtype="string[python]"),
        lambda n: pd.Series([None, str(n)], dtype=object),
        lambda n: pd.Series(["a", [1, True][n - 1]]),
        lambda n: pd.Series(["a", ["<b>", Markup("<b>")][n - 1]], dtype=object),
        lambda n: pd.Series([None, Decimal("1." + "0" * n)]),
        lambda n: pd.Series([None, pd.Timestamp(n)]),
        lambda n: pd.Series([None, pd.Period(f"203{n}-01")]),
        lambda n: pd.Series([0, n], dtype="Sparse[int]"),
        lambda n: pd.cut(pd.Series([9, n]), [0, 1, 2]),
        lambda n: pd.Index([0, n * 2**60 + 1]),
        lambda n: pd.MultiIndex.from_tuples([(0, 0), (0, n)]),
        lambda n: pd.Series([0, 0], index=["a", str(n)]),
        lambda n: pl.Series([None, n]).cast(pl.Datetime("ns")),
        lambda n: pl.Series([None, n]).cast(pl.Time),
        lambda n: pl.Series([None, str(n)], dtype=pl.Categorical),
        lambda n: pl.Series([np.nan, [None, np.nan][n - 1]]),
        lambda n: pl.Series([None, {n}], dtype=pl.Object),
        lambda n: pl.LazyFrame({"a": [0, n]}),
    ],
)
def test_every_column_dtype_is_compared(create):
    assert compare_values(create(1), create(1)).outcome == "match"
    assert compare_values(create(1), create(1), unordered=["$"]).outcome == "match"
    assert {path[:4] for path in get_paths(compare_values(create(1), create(2)))} == {"$[1]"}
    assert compare_values(create(1), create(2), unordered=["$"]).outcome == "mismatch"
    assert canonicalize(create(1)) != canonicalize(create(2))


def test_pandas_metadata_is_compared():
    frame = pd.DataFrame({"a": [1, 2], "b": [3, 4]})
    annotated = frame.copy()
    annotated.attrs["unit"] = "kg"
    assert get_paths(compare_values(frame, annotated)) == ["$.__attrs__"]
    assert get_paths(compare_values(frame.a, frame.a.rename("c"))) == ["$.__name__"]
    assert get_paths(compare_values(frame, frame.set_axis([1, 0]))) == ["$.__index__"]
    duplicated = frame.set_axis(["a", "a"], axis=1)
    assert get_paths(compare_values(duplicated, duplicated.replace(4, 5))) == ['$[1][<["a",1]>]']
    grouped = frame.groupby(["a", "b"]).agg({"a": ["sum", "max"]})
    assert compare_values(grouped, grouped.copy()).outcome == "match"


def test_caller_may_mutate_its_table_immediately(create_flow):
    flow = create_flow()
    for create in (pd.DataFrame, pl.DataFrame):

        def run_candidate(create=create):
            flow.release.wait(60)
            return create(create_orders())

        table = flow.compare(lambda create=create: create(create_orders()), run_candidate)
        if create is pd.DataFrame:
            table.loc[0, "id"] = 99
            table.loc[1, "tags"].append("late")
        else:
            table[0, "id"] = 99
    flow.release.set()
    assert flow.outcomes == ["match", "match"]


def test_table_too_large_to_copy_is_uncomparable():
    oversized = pd.DataFrame(np.broadcast_to(0.0, (10**7, 10)), copy=False)
    assert "256 MiB of tables" in compare_values(oversized, None).reason


def test_recheck_reports_a_stable_change_after_many_unstable_cells():
    def create_prices(last):
        return pd.DataFrame({"price": [*np.random.default_rng(time.time_ns()).random(2500), last]})

    flow = ShadowFlow("f", 0, recheck=True)
    for last, outcome in (1.0, "noise"), (2.0, "mismatch"):
        [comparison] = run_suite(flow, lambda _: create_prices(1.0), create_prices, [last])
        assert comparison.outcome == outcome
