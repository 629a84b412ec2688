"""Dtypes and empty shapes, in-memory files, and wrapt's proxies."""

import io
import queue

import numpy as np
import pandas as pd
import polars as pl
import pytest
import wrapt
from support import compare_values, get_paths

from shadowflow import canonicalize


@pytest.mark.parametrize(
    ("current", "candidate"),
    [
        (np.array([1, 2]), np.array([1, 2], "int8")),
        (np.array([0.25], "float16"), [0.25]),
        (np.array([1], object), np.array([1])),
        (np.array(["2030-01-01"], "M8[s]"), np.array(["2030-01-01"], "M8[ms]")),
        (np.ones((0, 2)), np.ones((0, 4))),
        (np.ones(0, int), np.ones(0)),
        (pd.Series([1], pd.Index([0], "uint8")), pd.Series([1], pd.Index([0], "int8"))),
        (pd.Series(pd.Categorical(["a"], ["a", "b"])), pd.Series(pd.Categorical(["a"]))),
        (pl.DataFrame(schema={"a": pl.Int8}), pl.DataFrame(schema={"a": pl.Int64})),
    ],
)
def test_dtype_is_compared_as_a_class(current, candidate):
    [path] = get_paths(compare_values([current], [candidate]))
    assert path.endswith(".__class__")
    assert canonicalize(current) != canonicalize(candidate)
    assert compare_values(current, current.__deepcopy__({})).outcome == "match"
    assert compare_values(current, candidate, compare_classes=False).outcome == "match"


def test_rules_apply_to_the_items_of_a_typed_array():
    current, candidate = np.array([1, 2], "int8"), np.array([2, 1], "int8")
    assert get_paths(compare_values(current, candidate, ignore=["$[0]"])) == ["$[1]"]
    assert compare_values(current, candidate, unordered=["$"]).outcome == "match"
    assert compare_values(current, candidate, normalize={"$[*]": bool}).outcome == "match"


@pytest.mark.parametrize(("cls", "content"), [(io.BytesIO, b"abc"), (io.StringIO, "a\r\n")])
@pytest.mark.parametrize("options", [{}, {"normalize": lambda file: file.read()}])
def test_memory_file_is_its_content(create_flow, cls, content, options):
    def read_first_item(file):
        file.read(1)
        return file

    flow = create_flow(**options)
    for candidate in read_first_item, lambda _: cls(content * 2):
        assert flow.compare(read_first_item, candidate, cls(content)).read() == content[1:]
        assert flow.wait(30)
    assert flow.outcomes == ["match", "mismatch"]


def test_closed_memory_file_is_uncomparable():
    (file := io.BytesIO()).close()
    assert compare_values(file, file).outcome == "uncomparable"


class LabelledProxy(wrapt.ObjectProxy):
    def __init__(self, wrapped, label="a"):
        super().__init__(wrapped)
        self._self_label = label


@pytest.mark.parametrize(
    "create_proxy",
    [
        wrapt.BaseObjectProxy,
        wrapt.AutoObjectProxy,
        LabelledProxy,
        lambda items: wrapt.LazyObjectProxy(lambda: items),
    ],
)
def test_proxy_is_copied_with_its_target(create_flow, create_proxy):
    def append_item(holder):
        holder["items"].append(2)
        return holder

    flow, items = create_flow(), [1]
    flow.compare(append_item, append_item, {"items": create_proxy(items)})
    assert (flow.outcomes, items) == (["match"], [1, 2]), flow.line


def test_proxy_of_a_resource_is_a_placeholder(create_flow):
    flow, jobs = create_flow(), queue.Queue()
    for candidate in (lambda _: 0), (lambda proxy: proxy.put(1)):
        flow.compare(lambda _: 0, candidate, wrapt.ObjectProxy(jobs))
        assert flow.wait(30)
    assert (flow.outcomes, jobs.qsize()) == (["match", "uncomparable"], 0)


def test_proxy_is_compared_by_target_and_attributes():
    assert compare_values(wrapt.ObjectProxy([1]), [1]).outcome == "match"
    assert compare_values(LabelledProxy([1]), LabelledProxy([2])).outcome == "mismatch"
    assert compare_values(LabelledProxy([1]), LabelledProxy([1], "b")).outcome == "mismatch"
