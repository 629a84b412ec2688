"""Warnings and call counts, with each framework on a real server."""

import threading
import urllib.request
from contextlib import closing, contextmanager, nullcontext
from functools import partial

import psycopg
import psycopg2
import pytest
import redis
import sqlalchemy
from apps.django_site import Sale, User, close_database, use_database
from apps.flask_site import Order, db
from databases import run_query
from django.core import mail
from django.db import connection, connections, transaction
from django.test import override_settings
from loopback import run_http_server

from shadowflow import effects
from shadowflow._runtime.priority import GilWaitTimer
from shadowflow.testing import capture

LOCK = "select total from stock where id = 1 for update"
READ = "select total from stock where id = 1"
UPDATE = "update stock set total = 2 where id = 1"
INSERT = "insert into stock values (2, 2)"
ADVISORY_LOCK = "select pg_advisory_xact_lock(7)"


@effects.writes
def publish_event() -> None:
    pass


@pytest.fixture(params=[0, 100], ids=["current serves", "candidate serves"])
def compare(request, create_flow):
    """Returns the `Comparison` of two functions that run in the context manager `enclose()`."""

    def compare_functions(current, candidate, *args, enclose=nullcontext, **options):
        flow = create_flow(serve=request.param, **options)
        with enclose():
            flow.compare(current, candidate, *args)
        line, [comparison] = flow.line, flow.comparisons
        assert tuple(line.get("warnings", ())) == comparison.warnings
        counts = line.get("current_calls"), line.get("candidate_calls")
        assert counts == (get_counts(comparison) if any(get_counts(comparison)) else (None, None))
        return comparison

    return compare_functions


def get_counts(comparison):
    return comparison.current_calls, comparison.candidate_calls


@pytest.fixture
def dsn(postgresql_url):
    run_query(postgresql_url, "drop table if exists stock, price")
    run_query(postgresql_url, "create table stock (id int, total int); create table price (id int)")
    return postgresql_url.replace("+psycopg", "")


@pytest.fixture(params=["psycopg", "psycopg2", "sqlalchemy"])
def create_function(request, dsn, postgresql_url):
    """Returns a function that runs each step: a statement, "commit" or a callable."""
    engine = sqlalchemy.create_engine(postgresql_url)
    connect = partial(
        effects.database((psycopg2 if "2" in request.param else psycopg).connect), dsn
    )
    uses_engine = request.param == "sqlalchemy"

    def run_steps(steps):
        with closing(engine.connect() if uses_engine else connect()) as opened:
            for step in steps:
                if callable(step):
                    step()
                elif step == "commit":
                    opened.commit()
                else:
                    (opened.exec_driver_sql if uses_engine else opened.cursor().execute)(step)

    yield lambda steps: lambda: run_steps([*steps, "commit"])
    engine.dispose()


REWRITES = [
    ([LOCK, UPDATE], [READ, UPDATE], ("lock_removed",)),
    ([LOCK, UPDATE], [f"{READ} for share", UPDATE], ("lock_removed",)),
    ([LOCK, "select 1 from price for update"], [LOCK], ("lock_removed",)),
    (["lock table stock", UPDATE], [UPDATE], ("lock_removed",)),
    ([UPDATE, LOCK], [UPDATE, 'select 1 from public."stock" s for no key update of s'], ()),
    ([UPDATE, LOCK], ["lock table stock", UPDATE], ()),
    ([READ, UPDATE], [LOCK, UPDATE], ()),
    (["select 'for update' from stock"], [READ], ()),
    ([UPDATE, INSERT], [UPDATE, "commit", INSERT], ("transaction_removed",)),
    ([UPDATE, "commit", INSERT], [UPDATE, INSERT], ()),
    ([UPDATE, INSERT], [UPDATE, "savepoint a", INSERT, "release a"], ()),
    ([UPDATE, "commit", publish_event], [UPDATE, publish_event], ("effect_before_commit",)),
    ([UPDATE, "commit", publish_event], [publish_event, UPDATE], ("effect_before_commit",)),
    ([UPDATE, publish_event], [UPDATE, "commit", publish_event], ()),
    ([UPDATE, publish_event], [publish_event, UPDATE], ()),
]


def test_rewrite_matches_with_its_warnings(compare, create_function):
    for current, candidate, expected in REWRITES:
        comparison = compare(create_function(current), create_function(candidate))
        assert (comparison.outcome, comparison.warnings) == ("match", expected), candidate


def test_function_against_itself_has_equal_counts_and_no_warning(compare, create_function):
    steps = [ADVISORY_LOCK, LOCK, "set local lock_timeout = 900", UPDATE, "savepoint a", INSERT]
    function = create_function([*steps, "commit", publish_event, READ])
    comparison = compare(function, function)
    assert (comparison.outcome, comparison.warnings) == ("match", ())
    assert get_counts(comparison) == (6, 6)


def test_removed_advisory_lock_is_a_warning_even_if_ignored(compare, create_function):
    functions = create_function([ADVISORY_LOCK, UPDATE]), create_function([UPDATE])
    comparison = compare(*functions, ignore=["@.sql.statements"])
    assert comparison.warnings == ("lock_removed",)


def test_candidate_that_raises_has_no_warning(create_flow, create_function):
    flow = create_flow()
    flow.compare(create_function([LOCK, UPDATE]), lambda: 1 / 0)
    assert (flow.line["outcome"], flow.line.get("warnings")) == ("error", None)


def test_transaction_that_the_shadow_cannot_see_is_no_warning(compare, dsn):
    def write_rows(opened, statements=(LOCK, UPDATE, INSERT, INSERT)):
        for statement in statements:
            opened.cursor().execute(statement)
        publish_event()

    def write_in_bulk(opened):
        write_rows(opened, [LOCK, UPDATE, f"{INSERT}, (2, 2)"])

    def write_in_block(opened):
        with opened:  # psycopg2 begins a transaction here, even in autocommit mode
            write_rows(opened)

    with effects.database(psycopg.connect)(dsn, autocommit=True) as opened:
        comparison = compare(write_rows, write_in_bulk, opened, enclose=opened.transaction)
        assert (comparison.outcome, comparison.warnings) == ("match", ())
    with closing(effects.database(psycopg2.connect)(dsn)) as opened:
        opened.autocommit = True
        assert compare(write_in_block, write_in_block, opened).warnings == ()


def test_order_between_threads_is_no_warning(compare, create_function):
    write_row = create_function([UPDATE])

    def run_thread(is_joined_first):
        thread = threading.Thread(target=write_row)
        if not is_joined_first:
            publish_event()
        thread.start()
        thread.join()
        if is_joined_first:
            publish_event()

    assert compare(lambda: run_thread(True), lambda: run_thread(False)).warnings == ()


def send_receipt():
    mail.send_mail("Receipt", "Thank you", "shop@example.com", ["ann@example.com"])


@pytest.fixture
def _memory_mail():
    with override_settings(EMAIL_BACKEND="django.core.mail.backends.locmem.EmailBackend"):
        yield


def sell(*, is_locked=True, is_deferred=True):
    (Sale.objects.select_for_update() if is_locked else Sale.objects).first()
    Sale.objects.update(total=3)
    User.objects.update(first_name="Ann")
    transaction.on_commit(send_receipt) if is_deferred else send_receipt()


@pytest.mark.usefixtures("database", "_memory_mail")
@pytest.mark.parametrize("enclose", [nullcontext, transaction.atomic])
def test_django_rewrites(compare, enclose):
    def get_warnings(candidate, current=transaction.atomic(sell)):  # noqa: B008 (immutable)
        comparison = compare(current, candidate, enclose=enclose)
        assert (comparison.outcome, *get_counts(comparison)) == ("match", 3, 3)
        return comparison.warnings

    getattr(connection, "mysql_server_data", None)  # the first use queries the server
    unlocked = partial(sell, is_locked=False)
    lock_warnings = ("lock_removed",) * connection.features.has_select_for_update
    assert get_warnings(transaction.atomic(sell)) == ()
    assert get_warnings(transaction.atomic(unlocked)) == lock_warnings
    undeferred = transaction.atomic(partial(sell, is_deferred=False))
    assert get_warnings(undeferred) == ("effect_before_commit",)
    assert get_warnings(transaction.atomic(sell), undeferred) == ()
    expected = ("transaction_removed",) * (enclose is nullcontext)
    assert get_warnings(unlocked, transaction.atomic(unlocked)) == expected


@pytest.mark.usefixtures("_memory_mail")
@pytest.mark.parametrize("aliases", [("default", "other"), ("other", "default")])
@pytest.mark.parametrize("hook_alias", ["default", "other"])
def test_callers_transactions_in_two_databases_are_no_warning(
    compare, tmp_path, monkeypatch, aliases, hook_alias
):
    def write_rows():
        for alias in "other", "default":
            with connections[alias].cursor() as cursor:
                cursor.execute("insert into stock values (1)")
        transaction.on_commit(send_receipt, using=hook_alias)

    def enclose():
        with transaction.atomic(aliases[0]), transaction.atomic(aliases[1]):
            yield

    use_database(f"sqlite:///{tmp_path}/default.db")
    config = connections.settings["default"] | {"NAME": f"{tmp_path}/other.db"}
    monkeypatch.setitem(connections.settings, "other", config)
    try:
        for alias in aliases:
            connections[alias].cursor().execute("create table stock (id)")
        comparison = compare(write_rows, write_rows, enclose=contextmanager(enclose))
        assert (comparison.outcome, comparison.warnings) == ("match", ())
    finally:
        connections["other"].close()
        del connections["other"]
        close_database()


def test_sqlalchemy_session_rewrite(compare, site):
    def add_orders(is_atomic):
        db.session.execute(
            sqlalchemy.select(Order.id).with_for_update()
            if is_atomic
            else sqlalchemy.select(Order.id)
        )
        for total in 1, 2:
            db.session.add(Order(total=total))
            db.session.flush() if is_atomic else db.session.commit()
        db.session.commit()

    current, candidate = partial(add_orders, True), partial(add_orders, False)
    comparison = compare(current, current, enclose=site.app.app_context)
    assert (comparison.warnings, *get_counts(comparison)) == ((), 3, 3)
    expected = ("lock_removed",) * (site.engine.name != "sqlite") + ("transaction_removed",)
    assert compare(current, candidate, enclose=site.app.app_context).warnings == expected


@pytest.mark.usefixtures("database")
def test_added_query_per_row_is_counted(compare):
    def list_names(sales):
        return [sale.user.username for sale in sales]

    Sale.objects.bulk_create(Sale(total=n, user=User.objects.get()) for n in range(4))
    comparison = compare(
        lambda: list_names(Sale.objects.select_related("user")),
        lambda: list_names(Sale.objects.all()),
    )
    assert (comparison.outcome, *get_counts(comparison)) == ("match", 1, 6)


@pytest.mark.usefixtures("database")
def test_lazy_parts_count_and_internal_queries_do_not(compare):
    assert get_counts(compare(Sale.objects.all, Sale.objects.all, recheck=True)) == (1, 1)
    assert get_counts(compare(Sale.objects.all, lambda: list(Sale.objects.all()))) == (1, 1)
    assert get_counts(compare(Sale.objects.all, Sale.objects.all, normalize=list)) == (0, 0)
    assert get_counts(compare(Sale.objects.first, Sale.objects.select_related("user").first)) == (
        1,
        1,
    )
    assert get_counts(compare(lambda: 1, lambda: Sale.objects.count())) == (0, 1)
    with capture() as comparisons:
        compare(Sale.objects.all, Sale.objects.all)
    assert list(map(get_counts, comparisons)) == [(1, 1)]


@pytest.mark.parametrize("allow", [[], ["*"]])
def test_http_and_redis_calls_are_counted(compare, redis_url, monkeypatch, allow):
    def fetch_page():
        with urllib.request.urlopen(server.url) as response:
            response.read()

    def call_services(count):
        for _ in range(count):
            fetch_page()
            effects.reads(fetch_page)()
        with redis.Redis.from_url(redis_url) as client:
            client.pipeline().get("a").get("b").execute()

    monkeypatch.setenv("no_proxy", "*")
    with run_http_server() as server:
        comparison = compare(lambda: call_services(1), lambda: call_services(3), allow=allow)
    assert (comparison.outcome, *get_counts(comparison)) == ("match", 3, 5)


def test_line_without_calls_omits_the_counts(create_flow):
    flow = create_flow()
    flow.compare(int, int)
    assert flow.line.keys().isdisjoint(["current_calls", "candidate_calls", "warnings", "route"])
    assert get_counts(flow.comparisons[0]) == (0, 0)


def test_overestimated_gil_wait_gives_no_negative_duration(create_flow, monkeypatch):
    monkeypatch.setattr(GilWaitTimer, "get_wait_seconds", lambda _: 60.0)
    flow = create_flow()
    flow.compare(int, int)
    assert flow.line["candidate_ms"] >= 0
