"""Subclasses and edge cases of other libraries' classes are compared and copied in full."""

import collections
import datetime as dt
import fractions
import itertools
import json
import pathlib
import uuid
from xml.dom import minidom
from xml.etree import ElementTree

import cachetools
import httpx
import numpy as np
import pandas as pd
import polars as pl
import pytest
import requests
from dateutil import tz
from lxml import etree, objectify
from sortedcontainers import SortedDict, SortedList, SortedSet
from support import compare_values

from shadowflow import ShadowFlow
from shadowflow._values.copy import budget
from shadowflow._values.copy.copier import Copier
from shadowflow._values.paths import LimitError
from shadowflow._values.snapshot import Snapshot
from shadowflow.testing import run_suite

BASES = [
    (dt.datetime, 2030, 1, 6, 12, 0, 0, 0, dt.UTC),
    (dt.date, 2030, 1, 6),
    (dt.time, 12),
    (dt.timedelta, 1),
    (complex, 1),
    (uuid.UUID, "1" * 32),
    (fractions.Fraction, 1, 2),
    (pathlib.PurePosixPath, "a"),
    (bytearray, b"a"),
    (np.ndarray, 0),
    (pd.DataFrame, {"a": [1]}),
    (pl.DataFrame, {"a": [1]}),
    (pl.Series, [1]),
    (ElementTree.Element, "a"),
    (SortedDict, {"a": 1}),
    (SortedList, [1]),
    (SortedSet, [1]),
    (cachetools.LRUCache, 3),
    (httpx.Headers, {"a": "1"}),
    (requests.structures.CaseInsensitiveDict, {"a": "1"}),
]


def run_comparison(current, candidate, argument):
    return run_suite(ShadowFlow("f", 0), current, candidate, [[argument]])[0]


@pytest.mark.parametrize(
    "base_and_args", BASES, ids=lambda base_and_args: base_and_args[0].__name__
)
def test_subclass_attributes_are_compared_and_copied(base_and_args):
    base, *args = base_and_args
    cls = type("Subclass", (base,), {})

    def create_value(note):
        object.__setattr__(instance := cls(*args), "notes", [note])
        return instance

    assert compare_values(create_value(1), create_value(1)).outcome == "match"
    assert compare_values(create_value(1), create_value(2)).paths == ("$.notes[0]",)
    copy = Copier().copy(original := create_value(1))
    assert type(copy) is cls
    assert compare_values(original, copy).outcome == "match"
    copy.notes.append(2)
    assert original.notes == [1]


def test_scalar_subclass_with_a_dict_is_copied():
    original = type("Code", (str,), {})("a")
    Copier().copy(original).seen = True
    assert vars(original) == {}


@pytest.mark.parametrize("jar", [requests.cookies.RequestsCookieJar, httpx.Cookies])
def test_cookies_differ_by_domain(jar):
    def create_value(domain):
        (instance := jar()).set("id", "1", domain=domain)
        return instance

    assert compare_values(create_value("a.example"), create_value("a.example")).outcome == "match"
    assert (
        compare_values(create_value("a.example"), create_value("b.example")).outcome == "mismatch"
    )


def test_time_keeps_a_third_party_zone():
    paris, tokyo = (dt.time(9, tzinfo=tz.gettz(name)) for name in ("Europe/Paris", "Asia/Tokyo"))
    assert compare_values(paris, tokyo).outcome == "mismatch"


def test_nodes_before_the_root_are_compared():
    a, b = (etree.fromstring(f"<?xml-stylesheet {n}?><a/>").getroottree() for n in "ab")
    assert compare_values(a, b).paths == ("$.before[0].text",)


def test_objects_in_a_polars_table_are_copied():
    series = pl.Series("a", [{"n": 1}], dtype=pl.Object)
    Copier().copy(series)[0].clear()
    Copier().copy(series.to_frame())[0, "a"].clear()
    assert series[0] == {"n": 1}


def test_xpath_text_is_detached_from_callers_document():
    root = etree.fromstring("<a>tea</a>")
    [text] = root.xpath("text()")
    assert run_comparison(list, list, text).outcome == "match"
    assert (
        run_comparison(len, lambda texts: texts[0].getparent().clear(), text).outcome
        == "uncomparable"
    )
    assert root.text == "tea"


def test_objectify_and_minidom_elements_are_copied():
    assert Copier().copy(objectify.fromstring("<a><b>1</b><c>2</c></a>").c) == 2
    document = minidom.parseString("<a/>")
    Copier().copy(document).documentElement.setAttribute("b", "1")
    assert not document.documentElement.hasAttribute("b")


def test_dynamic_named_tuple_fields_are_masked():
    def load_row(amount):
        text = json.dumps({"owknoko"[::-1]: amount})
        return json.loads(text, object_hook=lambda d: collections.namedtuple("Row", d)(**d))

    assert compare_values(load_row(1), load_row(2)).paths == ("$.*",)


@pytest.mark.parametrize("is_timed", [True, False])
def test_snapshot_time_limit_applies_only_under_a_timer(monkeypatch, is_timed):
    monkeypatch.setattr(budget, "thread_time", itertools.count(1).__next__)
    value = {(n, n): n for n in range(1000)}
    if is_timed:
        with budget.SnapshotTimer(), pytest.raises(LimitError, match=r"0\.15 s to read"):
            Snapshot(value)
    else:
        assert len(Snapshot(value).get_tree()) == 1000


@pytest.mark.parametrize("read_early", [True, False])
def test_long_tuple_of_dicts_preserves_identity(read_early):
    rows = tuple({"tags": [n]} for n in range(100))
    rows[0].update(next=rows[1], all=rows)
    copier = Copier()
    copy, tags = copier.begin_copy((rows, rows[2]["tags"]))
    if read_early:
        assert copier.copy(rows[3]) == {"tags": [3]}
    else:
        assert copy[3] == {}  # `finish` fills it, on the shadow's thread
    rows[4]["tags"].clear()
    copier.release_originals()
    copier.finish_copies()
    assert [row["tags"] for row in copy] == [[n] for n in range(100)]
    assert copy[0]["next"] is copy[1]
    assert copy[0]["all"] is copy
    assert copy[2]["tags"] is tags is not rows[2]["tags"]
