"""Correct and incorrect rewrites of code that writes, with Django and SQLAlchemy."""

from contextlib import suppress
from functools import partial

import pytest
import sqlalchemy
from apps.django_site import Sale, User
from databases import Comparer, capture_statements
from django.db import IntegrityError, connection, transaction
from django.db.models import F, Max
from django.test.utils import CaptureQueriesContext
from django.utils import timezone
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from shadowflow import effects
from shadowflow.testing import Case, run_suite

MATCH = ("match",)


class Base(DeclarativeBase):
    pass


class Row(Base):
    __tablename__ = "django_sale"
    id: Mapped[int] = mapped_column(primary_key=True)
    total: Mapped[int]
    user_id: Mapped[int | None]


@pytest.fixture
def compare(create_flow, database):
    return Comparer(create_flow)


@pytest.fixture
def engine(database):
    engine = sqlalchemy.create_engine(database)
    yield engine
    engine.dispose()


def execute_sql(sql, *parameters):
    with connection.cursor() as cursor:
        cursor.execute(sql, parameters)
        return cursor.rowcount


def get_totals():
    return list(Sale.objects.values_list("total", flat=True))


@transaction.atomic
def create_sale(extra=1):
    sale = Sale.objects.first()
    sale.total += extra
    sale.save()
    buyer, _ = User.objects.get_or_create(username="bob")
    with suppress(IntegrityError), transaction.atomic():
        User.objects.create(username="ann")
    User.objects.filter(pk=buyer.pk).update(last_login=timezone.now())
    new_sale = Sale.objects.create(total=sale.total, user=buyer)
    return new_sale.pk, [row.total for row in Sale.objects.iterator(1)]


def test_checkout_matches_itself_and_writes_once(compare):
    with CaptureQueriesContext(connection):  # logs queries, as DEBUG does
        assert compare(create_sale, create_sale)[0] == "match"
    assert get_totals() == [11, 11]


def test_shadow_sends_no_statement(compare, database):
    if connection.vendor == "sqlite":
        pytest.skip("SQLite has no statement log")
    with capture_statements(database) as received:
        assert compare(create_sale, create_sale)[0] == "match"
    assert len([sql for sql in received if "django_sale" in sql]) == 4


def test_different_value_is_a_mismatch(compare):
    paths = "@.sql.django_sale[0].values.total", "@.sql.django_sale[1].values.total"
    assert compare(create_sale, partial(create_sale, 2)) == ("mismatch", *paths)


def test_raw_sql_matches_orm(compare):
    def run_with_raw_sql(sale_id):
        execute_sql("insert into django_sale (user_id, total) values (null, %s)", 30)
        row_count = execute_sql(
            "UPDATE django_sale SET total = total + 1 WHERE total = 10 AND id = %s", sale_id
        )
        return row_count, execute_sql("delete from django_sale where id = %s", sale_id + 9)

    def run_with_orm(sale_id):
        Sale.objects.create(total=30)
        row_count = Sale.objects.filter(pk__in=[sale_id], total=10).update(total=F("total") + 1)
        return row_count, Sale.objects.filter(pk=sale_id + 9)._raw_delete("default")

    sale_id = Sale.objects.get().pk
    assert (
        compare(run_with_raw_sql, run_with_orm, sale_id)
        == compare(run_with_orm, run_with_raw_sql, sale_id)
        == MATCH
    )


def test_placeholder_id_in_result_is_a_mismatch(compare):
    def run_with_raw_sql():
        return execute_sql("insert into django_sale (user_id, total) values (null, 30), (null, 30)")

    def run_with_orm():
        return max(Sale.objects.create(total=30).pk for _ in "ab")

    assert compare(run_with_raw_sql, run_with_orm) == ("mismatch", "$")


def test_loop_matches_bulk_statement(compare):
    def run_with_loop(amounts):
        sale_ids = [Sale.objects.create(total=amount).pk for amount in amounts]
        return sale_ids, sum(
            Sale.objects.filter(pk=sale_id).update(total=0) for sale_id in sale_ids
        )

    def run_with_bulk(amounts):
        sale_ids = [sale.pk for sale in Sale.objects.bulk_create(Sale(total=n) for n in amounts)]
        return sale_ids, Sale.objects.filter(pk__in=sale_ids).update(total=0)

    assert (
        compare(run_with_loop, run_with_bulk, [1, 2, 3])
        == compare(run_with_bulk, run_with_loop, [1, 2, 3])
        == MATCH
    )
    assert (
        compare(run_with_loop, lambda amounts: run_with_bulk(amounts[:2]), [1, 2, 3])[0]
        == "mismatch"
    )


def test_reordered_and_locking_reads_are_replayed(compare):
    def current():
        name, sale = User.objects.get().username, Sale.objects.get()
        Sale.objects.update(total=sale.total + 1)
        return name

    @transaction.atomic
    def candidate():
        Sale.objects.update(total=Sale.objects.select_for_update().get().total + 1)
        return User.objects.get().username

    assert compare(current, candidate) == compare(candidate, current) == MATCH


def test_read_is_projected_across_columns_and_frameworks(compare, engine):
    def run_with_raw_sql(sale_id):
        with connection.cursor() as cursor:
            cursor.execute("SELECT * FROM django_sale WHERE id = %s", [sale_id])
            total = cursor.fetchone()[1]
        return execute_sql("update django_sale set total = %s where id = %s", total + 1, sale_id)

    def run_with_orm(sale_id):
        sale = Sale.objects.get(pk=sale_id)
        sale.total += 1
        return sale.save(update_fields=["total"]) or 1

    def run_with_sqlalchemy(sale_id):
        with Session(engine) as session, session.begin():
            session.get(Row, sale_id).total += 1
        return 1

    sale_id = Sale.objects.get().pk
    assert compare(run_with_raw_sql, run_with_orm, sale_id) == MATCH
    assert compare(run_with_orm, run_with_sqlalchemy, sale_id) == MATCH
    assert compare(run_with_sqlalchemy, run_with_orm, sale_id) == MATCH


def test_limited_read_is_not_projected_to_unlimited_read(compare):
    Sale.objects.create(total=20)

    def get_first_total():
        return [sale.total for sale in Sale.objects.all()[:1]]

    assert compare(get_first_total, get_totals) == ("mismatch", "$[1]")
    assert compare(lambda: get_totals()[:1], get_first_total) == MATCH


def test_reason_names_unrecorded_read_of_written_table(compare):
    def get_max_total():
        return Sale.objects.aggregate(maximum=Max("total"))["maximum"]

    def current():
        return Sale.objects.update(total=Sale.objects.get().total + 1)

    assert compare(current, lambda: Sale.objects.update(total=get_max_total() + 1))[0] == "mismatch"
    assert "not recorded" in compare.flow.line["reason"]


def test_django_matches_sqlalchemy(compare, engine):
    def run_with_django(amounts):
        sale_ids = [Sale.objects.create(total=amount).pk for amount in amounts]
        return sale_ids, Sale.objects.filter(pk=sale_ids[0]).update(total=F("total") * 2)

    def run_with_sqlalchemy(amounts, factor=2):
        with Session(engine) as session, session.begin():
            session.add_all(rows := [Row(total=amount) for amount in amounts])
            session.flush()
            statement = (
                sqlalchemy.update(Row).where(Row.id == rows[0].id).values(total=Row.total * factor)
            )
            return [row.id for row in rows], session.connection().execute(statement).rowcount

    for pair in (
        (run_with_django, run_with_sqlalchemy),
        (run_with_sqlalchemy, run_with_django),
        (run_with_sqlalchemy,) * 2,
    ):
        assert compare(*pair, [1, 2, 3]) == MATCH
    result = compare(run_with_django, partial(run_with_sqlalchemy, factor=3), [1])
    assert result == ("mismatch", "@.sql.django_sale[1].values.total.parameters[0]")


def test_session_argument_keeps_rows_and_unflushed_changes(compare, engine):
    def sell_item(session, sale_id):
        session.get(Row, sale_id).total -= 1
        session.commit()
        return session.get(Row, sale_id).total

    sale_id = Sale.objects.get().pk
    other_key = Sale.objects.create(total=0).pk
    with Session(engine) as session:
        row, deleted_row = session.get(Row, sale_id), session.get(Row, other_key)
        row.user_id = None
        session.delete(deleted_row)
        session.add(Row(total=3))
        assert compare(sell_item, sell_item, session, sale_id) == MATCH
    assert get_totals() == [9, 3]


def test_uncommitted_session_has_no_writes(compare, engine):
    def add_sale(method_name):
        with Session(engine) as session:
            session.add(Row(total=3))
            session.flush()
            getattr(session, method_name)()

    assert compare(partial(add_sale, "commit"), partial(add_sale, "close"))[0] == "mismatch"
    assert compare(partial(add_sale, "rollback"), lambda: None) == MATCH


def test_failed_atomic_block_has_no_writes(compare):
    def create_and_roll_back():
        with suppress(KeyError), transaction.atomic():
            Sale.objects.create(total=1)
            raise KeyError

    assert (
        compare(create_and_roll_back, create_and_roll_back)
        == compare(create_and_roll_back, lambda: None)
        == MATCH
    )
    assert (
        compare(lambda: Sale.objects.create(total=1) and None, create_and_roll_back)[0]
        == "mismatch"
    )


sent_messages = []


@effects.writes
def send_message(text, sent_at) -> None:
    sent_messages.append(text)


def send_receipt(text="thanks", should_fail=False):
    with suppress(KeyError), transaction.atomic():
        transaction.on_commit(lambda: send_message(text, timezone.now()))
        if should_fail:
            raise KeyError
    return 1


@pytest.mark.parametrize("in_atomic", [False, True])
@pytest.mark.parametrize(
    ("candidate", "outcome"),
    [
        (send_receipt, "match"),
        (partial(send_receipt, "sorry"), "mismatch"),
        (partial(send_receipt, should_fail=True), "mismatch"),
        (lambda: 1, "mismatch"),
    ],
)
def test_deferred_commit_hooks_are_compared(create_flow, client, in_atomic, candidate, outcome):
    flow = create_flow()
    sent_messages.clear()
    (transaction.atomic(flow.compare) if in_atomic else flow.compare)(send_receipt, candidate)
    assert (flow.outcomes, sent_messages) == ([outcome], ["thanks"])


def test_missing_commit_hook_is_a_mismatch_in_run_suite(create_flow, client):
    with transaction.atomic():
        comparisons = [
            run_suite(create_flow(), send_receipt, candidate, [Case()])[0]
            for candidate in (send_receipt, lambda: 1)
        ]
    assert [comparison.outcome for comparison in comparisons] == ["match", "mismatch"]


def test_rollback_in_commit_hook_keeps_earlier_writes(create_flow, client):
    def add_sale():
        Sale.objects.create(total=1)
        transaction.on_commit(partial(send_receipt, should_fail=True))

    flow = create_flow()
    transaction.atomic(flow.compare)(add_sale, lambda: None)
    assert flow.line["paths"] == ["@.sql.django_sale[0]"]
