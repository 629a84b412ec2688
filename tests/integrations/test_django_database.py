"""Database isolation and replay under Django."""

import unittest
from contextlib import suppress
from threading import Semaphore

import pytest
from apps.django_helpers import get_totals, post_to_view
from apps.django_site import Sale, User, close_database, use_database
from databases import count_other_connections
from django.db import connection, models, transaction
from django.test import Client, TestCase
from django.test.utils import CaptureQueriesContext
from support import compare_values, wait_until

import shadowflow
from shadowflow.testing import capture


def run_sql(*statements):
    with connection.cursor() as cursor:
        for statement in statements:
            cursor.execute(statement)


WRITES_ROOT = [
    lambda: Sale.objects.create(total=666),
    lambda: Sale.objects.update(total=666),
    transaction.atomic(lambda: Sale.objects.all().delete()),
    lambda: run_sql("COMMIT", "delete from django_sale"),
    lambda: connection.close() or run_sql("drop table django_sale"),
]


def test_related_rows_are_loaded_in_batches_in_the_shadow(create_flow, database):
    def load_renamed_rows():
        rows = list(Sale.objects.select_related("user"))
        rows[700].user.username = "bob"
        return rows

    Sale.objects.bulk_create(Sale(total=n, user_id=User.objects.get().pk) for n in range(999))
    flow, unjoined_rows = create_flow(), list(Sale.objects.all())
    with CaptureQueriesContext(connection) as queries:
        flow.compare(lambda: unjoined_rows, load_renamed_rows)
        assert flow.line["paths"] == ["$[700].user.username"]
    assert not queries

    def record_load(instance, **_):
        loaded.append(instance)

    rows, loaded = load_renamed_rows(), []
    models.signals.post_init.connect(record_load, User)  # a weak reference, released with this test
    assert (compare_values(rows, rows).outcome, len(loaded)) == ("match", 0)
    assert (compare_values(unjoined_rows, rows).outcome, len(loaded)) == ("mismatch", 2)


def test_lazy_queryset_is_evaluated_in_the_shadow(create_flow, database):
    flow, lazy = create_flow(), Sale.objects.order_by("total")
    with CaptureQueriesContext(connection) as queries:
        assert flow.compare(lambda rows: rows, lambda rows: list(rows.iterator()), lazy) is lazy
        assert flow.outcomes == ["match"]
    assert not queries
    assert lazy._result_cache is None


def test_write_is_a_mismatch_and_connection_stays_writable(create_flow, database):
    for write in WRITES_ROOT:
        flow = create_flow()
        flow.compare(int, write)
        assert flow.line["outcome"] == "mismatch"
    Sale.objects.create(total=20)
    assert get_totals() == [10, 20]


def test_consecutive_transactions_match(create_flow, database):
    def sell_twice():
        for total in 1, 2:
            with transaction.atomic():
                Sale.objects.create(total=total)

    flow = create_flow()
    flow.compare(sell_twice, sell_twice)
    assert flow.outcomes == ["match"]


def test_candidate_commit_hooks_run_in_the_shadow(create_flow, database):
    def candidate():
        with suppress(Exception):
            run_sql("select * from no_such_table")
        with transaction.atomic():
            transaction.on_commit(lambda: hook_calls.append(shadowflow.in_shadow()))
            with suppress(Exception), transaction.atomic():
                run_sql("select * from no_such_table")
            result = get_totals()
        transaction.on_commit(lambda: hook_calls.append(shadowflow.in_shadow()))
        return result

    hook_calls = []
    flow = create_flow(share=[hook_calls])
    flow.compare(get_totals, candidate)
    assert (flow.outcomes, hook_calls) == (["match"], [True, True])


def test_connection_limit_drops_shadows_and_workers_disconnect(create_flow, database):
    flow, connected = create_flow(hooks=[lambda _: get_totals()], share=[Semaphore]), Semaphore(0)

    def candidate():
        with suppress(Exception):
            get_totals()
            connected.release()
            flow.hang()

    for n in range(5):
        flow.compare(lambda: None, candidate)
        assert n >= 2 or connected.acquire(timeout=60)
    wait_until(lambda: flow.stats.dropped == 3)
    flow.release.set()
    assert (flow.outcomes, flow.drops) == (["match"] * 2, {"database": 3})
    if connection.vendor != "sqlite":
        close_database()
        wait_until(lambda: count_other_connections(database) == 0)


@pytest.mark.parametrize("rolls_back", [False, True])
def test_atomic_request_defers_the_shadow_until_commit(create_flow, database, rolls_back):
    def handle_request(request):
        Sale.objects.create(total=20)
        flow.compare(get_totals, get_totals)
        assert flow.wait()
        assert flow.stats == shadowflow.Stats()
        transaction.set_rollback(rolls_back)

    use_database(database, atomic=True)
    flow = create_flow(max_concurrent=1)
    post_to_view(Client(), handle_request)
    assert (flow.outcomes, flow.drops) == (([], {"rollback": 1}) if rolls_back else (["match"], {}))
    assert flow.stats.running == 0


def test_deferred_shadows_are_bounded_per_transaction(create_flow, client):
    flow = create_flow()
    with transaction.atomic():
        for _ in range(1200):
            flow.compare(int, int)
        transaction.set_rollback(True)
    assert flow.drops == {"capacity": 200, "rollback": 1000}


def test_in_memory_database_is_copied_for_the_shadow(create_flow):
    use_database("sqlite://")
    flow = create_flow()
    flow.compare(get_totals, get_totals)
    assert flow.outcomes == ["match"]


def test_testcase_rows_are_visible_and_read_only(create_flow, database):
    class ShadowTestCase(TestCase):
        def test_candidates(self):
            Sale.objects.create(total=20)
            with capture() as comparisons:
                for candidate in (*WRITES_ROOT[:4], get_totals):
                    post_to_view(
                        self.client, lambda _, new=candidate: flow.compare(get_totals, new) and None
                    )
            assert [comparison.outcome for comparison in comparisons] == ["mismatch"] * 4 + [
                "match"
            ]
            Sale.objects.create(total=30)
            assert get_totals() == [10, 20, 30]

    flow, result = create_flow(), unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromTestCase(ShadowTestCase).run(result)
    assert (result.testsRun, result.failures, result.errors) == (1, [], [])
    assert get_totals() == [10]
