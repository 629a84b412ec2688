"""Real migrations from one library to another: each against itself, and with an injected bug."""

import random
from xml.etree import ElementTree

import markdown
import mistune
import pandas as pd
import polars as pl
import pytest
from lxml import etree
from support import get_paths

from shadowflow import ShadowFlow, markup
from shadowflow.testing import run_suite

rng = random.Random(1)
SALES = {
    "city": [f"Town {rng.randrange(40)}" for _ in range(2000)],
    "quantity": [rng.randrange(9) for _ in range(2000)],
    "price": [rng.uniform(1, 50) if n % 50 else None for n in range(2000)],
}
POST = """# Opening hours

We are *open* on "most" days & [holidays](/days "List").

- Monday
- **Tuesday**

> Ring first

Call `0100`.<br>
![Shop](/shop.png)

---
"""
FEED = '<feed xmlns:s="urn:s"><item id="1"><s:price>5</s:price></item><item id="2"/></feed>'


def compute_revenue_with_pandas(sales):
    frame = pd.DataFrame(sales).query("quantity > 0")
    frame["total"] = frame.quantity * frame.price
    return frame.groupby("city").agg(total=("total", "sum"), priced=("price", "count"))


def compute_revenue_with_polars(sales, *, has_bug=False):
    total = (pl.col("quantity") * pl.col("price")).sum()
    priced = pl.len() if has_bug else pl.col("price").count()
    frame = pl.DataFrame(sales).filter(pl.col("quantity") > 0)
    return frame.group_by("city").agg(total=total, priced=priced)


def render_with_mistune(post, *, has_bug=False):
    return mistune.create_markdown(escape=has_bug)(post)


def create_feed_rewriter(library):
    def rewrite_feed(feed, *, has_bug=False):
        root = library.fromstring(feed)
        for item in root.iterfind("item"):
            price = item.findtext("{urn:s}price", None if has_bug else "0")
            library.SubElement(item, "gross", currency="EUR").text = price
        return root

    return rewrite_feed


MIGRATIONS = {
    "pandas to polars": (
        (compute_revenue_with_pandas, compute_revenue_with_polars, SALES),
        {"compare_classes": False, "keyed": {"$": "city"}, "rel_tol": 1e-9},
        ".priced",
    ),
    "markdown to mistune": (
        (markdown.markdown, render_with_mistune, POST),
        {"normalize": {"$": markup}},
        "$[4].children",
    ),
    "ElementTree to lxml": (
        (create_feed_rewriter(ElementTree), create_feed_rewriter(etree), FEED),
        {},
        "$.children[1].children[0].text",
    ),
}


@pytest.mark.parametrize("migration", MIGRATIONS)
def test_migration_matches_and_injected_bug_is_detected(migration):
    (current, candidate, case), options, expected_path = MIGRATIONS[migration]
    flow = ShadowFlow("migration", 0, **options)
    for pair in (current, current), (candidate, candidate), (current, candidate):
        assert run_suite(flow, *pair, [case])[0].outcome == "match"
    [comparison] = run_suite(flow, current, lambda case: candidate(case, has_bug=True), [case])
    assert comparison.outcome == "mismatch"
    assert all(expected_path in path for path in get_paths(comparison))
