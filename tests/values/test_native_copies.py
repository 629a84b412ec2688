"""Objects with state in C are copied, and every copy counts against the budget."""

import array
import dataclasses
import hashlib
import io
import itertools
import tracemalloc
from contextlib import nullcontext
from datetime import UTC, datetime
from decimal import Decimal
from uuid import uuid4

import numpy as np
import pandas as pd
import polars as pl
import pytest
from google.protobuf.struct_pb2 import Struct
from lxml import etree
from PIL import Image

from shadowflow._values.copy import budget
from shadowflow._values.copy.copier import Copier
from shadowflow._values.paths import LimitError

Order = dataclasses.make_dataclass("Order", ["id", "tags"])


class Money(Decimal):
    pass


def create_money():
    value = Money(1)
    value.notes = []
    return value


def open_png():
    Image.new("L", (2, 2)).save(file := io.BytesIO(), "PNG")
    return Image.open(file)


def append_item(items):
    items.append(1)
    return len(items)


def increment_pixel(image):
    image.putpixel((0, 0), image.getpixel((0, 0)) + 1)
    return image.getpixel((0, 0)), image.format


def increment_polars_cell(table):
    table[0, "a"] += 1
    return table[0, "a"]


def increment_pandas_cell(table):
    table.iloc[0, 0] += 1
    return table.iloc[0, 0]


def append_child(element):
    etree.SubElement(element, "c")
    return etree.tostring(element.getroottree())


MUTATIONS = [
    (Struct, lambda message: append_item(message.get_or_create_list("a"))),
    (lambda: etree.fromstring("<!--a--><a>1<!--b--><b/>2</a>")[1], append_child),
    (lambda: etree.parse(io.StringIO("<a/>")), lambda tree: append_child(tree.getroot())),
    (lambda: pl.DataFrame({"a": [1]}), increment_polars_cell),
    (lambda: pd.DataFrame({"a": [1], "b": ["x"]}), increment_pandas_cell),
    (lambda: pd.DataFrame({"a": [1], "b": [[]], "c": [{}]}), lambda table: append_item(table.b[0])),
    (lambda: pd.Series([np.zeros(2), np.zeros(1)]), lambda cells: cells[0].__iadd__(1).tolist()),
    (lambda: pd.Series([[], None]), lambda column: append_item(column[0])),
    (lambda: Image.new("L", (2, 2)), increment_pixel),
    (open_png, increment_pixel),
    (lambda: np.random.default_rng(1), lambda rng: rng.random()),
    (lambda: np.random.RandomState(1), lambda rng: rng.random()),
    (lambda: np.ma.array([1, 2], mask=[0, 1]), lambda cells: cells.__iadd__(1).tolist()),
    (hashlib.sha256, lambda digest: digest.update(b"a") or digest.hexdigest()),
    (lambda: array.array("i"), append_item),
    (create_money, lambda value: append_item(value.notes)),
]


@pytest.mark.parametrize(("create_value", "mutate"), MUTATIONS)
def test_each_function_mutates_a_separate_copy(create_flow, create_value, mutate):
    flow, value, control = create_flow(), create_value(), create_value()
    assert flow.compare(mutate, mutate, value) == mutate(control)
    assert flow.outcomes == ["match"]
    assert mutate(value) == mutate(control)


@pytest.mark.parametrize(("create_value", "mutate"), MUTATIONS)
def test_normalize_mutates_a_copy(create_flow, create_value, mutate):
    flow = create_flow(normalize=mutate)
    result = flow.compare(create_value, create_value)
    assert flow.outcomes == ["match"]
    assert mutate(result) == mutate(create_value())


def test_lazily_loaded_image_is_copied(create_flow, tmp_path):
    open_png().save(path := tmp_path / "a.png")
    flow = create_flow()
    with Image.open(path) as image:
        assert flow.compare(increment_pixel, increment_pixel, image) == (1, "PNG")
    assert flow.outcomes == ["match"]


@pytest.mark.parametrize("copy_method", [Copier.copy, Copier.begin_copy])
@pytest.mark.parametrize(
    "create_value",
    [
        lambda: ["x" * 10**6, b"x" * 10**6, bytearray(10**6), {}],
        lambda: [str(n) * 500 for n in range(1000)],
        lambda: [n / 3 for n in range(20_000)],
        lambda: [(n, str(n) * 100) for n in range(2000)],
        lambda: [{"id": n, "name": f"Ann {n}", "tags": ["a"]} for n in range(2000)],
        lambda: [{"id": uuid4(), "time": datetime.now(UTC), "n": Decimal(n)} for n in range(2000)],
        lambda: [Order(n, [n]) for n in range(2000)],
        lambda: np.ones(10**6),
        lambda: pd.DataFrame({"a": np.ones(10**5), "b": pd.Series(range(10**5), dtype=object)}),
    ],
)
def test_size_estimate_is_within_a_factor_of_three(create_value, copy_method):
    create_value()
    tracemalloc.start()
    try:
        value = create_value()
        allocated_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    copy_method(copier := Copier(), value)
    assert allocated_bytes / 3 < copier.size < allocated_bytes * 3


def test_values_are_counted_and_huge_buffer_is_rejected():
    copier = Copier()
    copier.copy({"rows": [(1, "a"), (2, "b")]})
    assert copier.value_count == 7
    for huge in bytearray(2**29), np.zeros(2**27):
        with pytest.raises(LimitError, match="256 MiB"):
            Copier().begin_copy([1, 2, 3, huge])


@pytest.mark.parametrize(("slow_steps", "is_rejected"), [(1, False), (9, True)])
def test_time_limit_excludes_the_longest_step(monkeypatch, slow_steps, is_rejected):
    readings = itertools.chain(range(1, slow_steps + 2), itertools.repeat(slow_steps + 1))
    monkeypatch.setattr(budget, "thread_time", lambda: next(readings))
    with pytest.raises(LimitError, match=r"0\.15 s") if is_rejected else nullcontext():
        assert len(Copier().copy([Order(n, []) for n in range(1000)])) == 1000


@pytest.mark.parametrize("row_count", [3, 8000])
@pytest.mark.parametrize("text", ["x", b"x"])
def test_long_text_among_rows_is_shared(text, row_count):
    value = [*([f"row number {n}"] for n in range(row_count)), {"body": text * 10**7}]
    tracemalloc.start()
    try:
        copy = (copier := Copier()).begin_copy(value)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    copier.finish_copies()
    assert copy[-1]["body"] is value[-1]["body"]
    assert peak < 10**7
