"""django-oscar under gunicorn, with PostgreSQL, Redis, SMTP and a payment service.

Set OSCAR_ORDERS to place more orders.
"""

import json
import os
from collections import Counter

import pytest
from apps.oscar_helpers import ShopClient, start_services
from apps.oscar_scenarios import SCENARIOS
from databases import run_redis
from servers import APPS, Server
from support import run_python, wait_until

ORDER_COUNT = int(os.environ.get("OSCAR_ORDERS", 5))
pytestmark = pytest.mark.timeout(180 + 3 * ORDER_COUNT)


@pytest.fixture(scope="module")
def shop(postgresql_url):
    with (
        run_redis() as redis_url,
        start_services(postgresql_url, redis_url) as shop,
        Server("gunicorn --threads 2", "oscar_shop.wsgi", **shop.env) as shop.server,
    ):
        shop.consumed_line_count = 0
        yield shop


def get_new_lines(shop):
    """Wait for the shadows, and return the lines that no earlier call returned."""
    total = int(ShopClient(shop.server.port).get("/wait/").text)
    wait_until(lambda: len(shop.server.get_events("comparison")) >= total)
    assert {line["reason"] for line in shop.server.get_events("dropped")} <= {"rollback"}
    lines, shop.consumed_line_count = (
        shop.server.get_events("comparison")[shop.consumed_line_count :],
        total,
    )
    return lines


def filter_divergences(lines):
    return [line for line in lines if line["outcome"] not in ("match", "ignored")]


def count_effects(shop):
    """Count the side effects on each server."""

    def query_total(expression, table):
        return shop.database.execute(f"select coalesce({expression}, 0) from {table}").fetchone()[0]

    task_names = [
        json.loads(message)["headers"]["task"] for message in shop.redis.lrange("celery", 0, -1)
    ]
    set_count = shop.redis.info("commandstats").get("cmdstat_set", {}).get("calls", 0)
    return Counter(
        task_names,
        charges=len(shop.charges),
        mails=len(shop.mail),
        cached=set_count,
        orders=query_total("count(*)", "order_order"),
        sources=query_total("count(*)", "payment_source"),
        allocated=query_total("sum(num_allocated)", "partner_stockrecord"),
        views=query_total("sum(num_views)", "analytics_productrecord"),
        additions=query_total("sum(num_basket_additions)", "analytics_productrecord"),
    )


EFFECTS_PER_ORDER = Counter(
    ["charges", "mails", "cached", "orders", "sources", "additions", "shop.pack", "shop.invoice"],
    allocated=2,
)


def test_checkout_matches_itself_and_has_each_effect_once(shop):
    client = ShopClient(shop.server.port).log_in("shopper")
    client.get("/catalogue/atlas_1/")  # creates and caches the thumbnails
    assert not filter_divergences(get_new_lines(shop))
    before = count_effects(shop)
    for _ in range(ORDER_COUNT):
        client.get("/catalogue/atlas_1/")
        client.fill_basket()
        client.check_out()
    lines = get_new_lines(shop)
    assert not filter_divergences(lines)
    flow_counts = Counter(line["instance"] for line in lines)
    assert [flow_counts[name] for name in ("catalogue:detail", "basket:add", "checkout")] == [
        ORDER_COUNT
    ] * 3
    expected = {name: count * ORDER_COUNT for name, count in EFFECTS_PER_ORDER.items()}
    assert count_effects(shop) - before == {**expected, "views": ORDER_COUNT}


@pytest.mark.parametrize(
    ("bug", "path"),
    [
        ("amount", "@.http[0].body.amount"),
        ("row", "@.sql.payment_source[0]"),
        ("mail", "@.mail[0]"),
        ("task", "@.tasks[1]"),
    ],
)
def test_faulty_checkout_is_a_mismatch_without_effects(shop, bug, path):
    client, before = ShopClient(shop.server.port).log_in("shopper"), count_effects(shop)
    client.fill_basket()
    client.check_out(bug=bug)
    [line] = filter_divergences(get_new_lines(shop))
    assert (line["instance"], line["outcome"], line["paths"]) == ("checkout", "mismatch", [path])
    assert count_effects(shop) - before == EFFECTS_PER_ORDER


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_other_views_match_themselves(shop, scenario):
    scenario(ShopClient(shop.server.port))
    lines = get_new_lines(shop)
    assert lines
    assert not filter_divergences(lines)


def test_product_as_result_or_argument(shop):
    """Once an attribute has been read, a product holds generators over its other attributes."""
    source = """
        import oscar_shop.wsgi
        from oscar.apps.catalogue.models import Product
        from shadowflow import ShadowFlow, configure

        def fetch_product():
            return Product.objects.get(upc="Atlas")

        def read_product():
            product = fetch_product()
            assert product.attr.pages == 100
            return product

        def create_setter(pages, save=False):
            def set_pages(product):
                product.attr.pages = pages
                if save:
                    product.save()
                return product
            return set_pages

        configure(cpu_budget=None)
        results = []
        flow = ShadowFlow("product", 100, hooks=[results.append], plaintext_paths=True)
        for current, candidate, *arguments in [
            (read_product, read_product),
            (fetch_product, read_product),
            (create_setter(1), create_setter(2), read_product()),
            (create_setter(101, save=True), create_setter(101, save=True), read_product()),
            (create_setter(100, save=True), create_setter(100, save=True), fetch_product()),
        ]:
            flow.compare(current, candidate, *arguments)
            assert flow.wait()
        diverged = [result.reason or result.paths for result in results if result.diverged]
        print(diverged, len(results))
    """
    output = run_python(source, env=shop.env, cwd=APPS).stdout
    assert output.splitlines()[-1] == "[('$.attr.pages',)] 5"
