"""Database isolation and replay under Flask."""

import threading

import pytest
from apps.flask_helpers import FlaskSite, count_orders, write_order
from apps.flask_site import Order, db
from databases import count_other_connections
from sqlalchemy import event, select, text
from support import wait_until

import shadowflow
from shadowflow.testing import capture


def update_with_core():
    with db.engine.begin() as connection:
        connection.execute(text("update flask_order set total = 666"))


def update_with_autocommit():
    with db.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        connection.execute(text("update flask_order set total = 666"))


def execute_on_raw_connection(*statements):
    raw = db.engine.raw_connection()
    for statement in statements:
        raw.cursor().execute(statement)
    raw.commit()


WRITES_ROOT = [
    write_order,
    update_with_core,
    update_with_autocommit,
    lambda: execute_on_raw_connection("delete from flask_order"),
    lambda: execute_on_raw_connection(
        "rollback", "/* end */ commit", "delete from flask_order", "commit"
    ),
    lambda: execute_on_raw_connection("select 1; commit; delete from flask_order; commit"),
    lambda: execute_on_raw_connection("drop table flask_order"),
]


def test_write_is_a_mismatch_and_pool_stays_writable(create_flow, site):
    for write in WRITES_ROOT:
        flow = create_flow()
        site.post_to_view(lambda flow=flow, write=write: flow.compare(int, write))
        assert flow.line["outcome"] == "mismatch"
    site.post_to_view(write_order)
    assert site.get_totals() == [10, 666]


def test_candidate_rollback_keeps_the_live_pending_row(create_flow, site):
    def handle_request():
        live = db.session()
        live.add(Order(total=20))
        flow.compare(lambda: None, lambda: db.session.rollback() or live.rollback() or live.close())
        assert flow.line["paths"] == ["@.unflushed[0]"]  # live, it would discard the order
        live.commit()

    flow = create_flow()
    site.post_to_view(handle_request)
    assert site.get_totals() == [10, 20]


@pytest.mark.parametrize("end", ["commit", "rollback", "remove"])
def test_flush_defers_the_shadow_until_commit(create_flow, site, end):
    def handle_request():
        db.session.add(Order(total=20))
        assert flow.compare(count_orders, count_orders) == 2
        assert flow.wait()
        assert flow.stats == shadowflow.Stats()
        getattr(db.session, end)()

    flow = create_flow()
    site.post_to_view(handle_request)
    assert (flow.outcomes, flow.drops) == (
        (["match"], {}) if end == "commit" else ([], {"rollback": 1})
    )


def test_blocked_shadows_hold_no_live_pool_connection(create_flow, site):
    shadowflow.configure(db_connections=3)
    flow, connected = create_flow(share=[threading.Semaphore]), threading.Semaphore(0)

    def count_rows():
        return len(db.session.scalars(select(Order.id)).all())

    def candidate():
        try:
            count_orders()
        except Exception:
            return 1
        connected.release()
        return flow.hang() or 1

    for _ in range(3):
        site.post_to_view(lambda: flow.compare(lambda: 1, candidate) and None)
        assert connected.acquire(timeout=60)
    for _ in range(5):
        assert site.post_to_view(lambda: str(flow.compare(count_rows, candidate))).text == "1"
    wait_until(lambda: flow.stats.dropped == 5)
    assert site.engine.pool.checkedout() == 0
    flow.release.set()
    assert (flow.outcomes, flow.drops) == (["match"] * 3, {"database": 5})
    if site.engine.name != "sqlite":
        site.engine.dispose()
        wait_until(lambda: count_other_connections(site.url) == 0)


SLOW_QUERIES = {
    "postgresql": "select pg_sleep(1000)",
    "mysql": "select sleep(1000)",
    "sqlite": "with recursive n(x) as (select 1 union all select 1 from n) select count(*) from n",
}


def test_deadline_cancels_the_query_and_releases_the_connection(create_flow, site):
    shadowflow.configure(db_connections=1)
    flow = create_flow(timeout=0.5)
    site.post_to_view(
        lambda: flow.compare(int, lambda: db.session.execute(text(SLOW_QUERIES[site.engine.name])))
    )
    wait_until(lambda: flow.stats.running == 0)
    partially_read_query = text(
        "select * from flask_order, (select 1 union select 2 union select 3) many"
    )
    site.post_to_view(
        lambda: flow.compare(
            int, lambda: flow.hang(rows := db.session.execute(partially_read_query), next(rows))
        )
    )
    assert flow.outcomes == ["timeout"] * 2
    site.post_to_view(write_order)
    next_flow = create_flow()
    site.post_to_view(lambda: next_flow.compare(count_orders, count_orders) and None)
    assert next_flow.outcomes == ["match"]


def test_snapshot_runs_no_query_on_the_request_thread(create_flow, site):
    def load_results():
        return [
            db.session.get(Order, 1),
            db.session.execute(select(Order.total)).all(),
            Order.query,
        ]

    def handle_request():
        loaded = load_results()
        assert loaded[0].user.orders  # loaded on this side only
        event.listen(
            site.engine,
            "before_cursor_execute",
            lambda *_: query_thread_ids.add(threading.get_ident()),
        )
        flow.compare(lambda: loaded, load_results)
        assert flow.outcomes == ["match"]
        db.session.expire(loaded[0])
        db.session.add(Order(total=20))
        flow.compare(lambda: loaded[0], int)
        assert flow.outcomes == ["match", "mismatch"]

    flow, query_thread_ids = create_flow(), set()
    site.post_to_view(handle_request)
    assert query_thread_ids
    assert threading.get_ident() not in query_thread_ids


def test_in_memory_database_is_copied_for_the_shadow(create_flow):
    site, flow = FlaskSite("sqlite://"), create_flow()
    site.post_to_view(
        lambda: flow.compare(count_orders, count_orders) and flow.wait() and write_order()
    )
    assert flow.outcomes == ["match"]
    site.engine.dispose()


def test_inline_test_rows_are_visible_and_read_only(create_flow, site):
    flow = create_flow()
    with site.app.app_context(), capture() as comparisons:
        db.session.add(Order(total=20))
        db.session.flush()
        for candidate in (count_orders, *WRITES_ROOT, db.session.rollback, count_orders):
            assert flow.compare(count_orders, candidate) == 2
        db.session.add(Order(total=30))
        db.session.commit()
    assert [comparison.outcome for comparison in comparisons] == [
        "match",
        *["mismatch"] * len(WRITES_ROOT),
        "mismatch",
        "match",
    ]
    assert site.get_totals() == [10, 20, 30]
