"""A shadow's real connection inherits the live settings, and retains no lock or setting."""

import gc
import threading
from contextlib import contextmanager

import psycopg
import psycopg_pool
import pytest
import sqlalchemy
from apps.django_helpers import get_totals
from apps.django_site import close_database, use_database
from databases import Comparer, run_pgbouncer, run_query
from django.db import connection, connections, transaction
from sqlalchemy import create_engine, select, text
from sqlalchemy.orm import Session
from support import run_python

MATCH = ("match",)


@pytest.fixture
def compare(create_flow):
    return Comparer(create_flow)


@pytest.fixture
def tenants(postgresql_url):
    """Two schemas with a table of notes, whose rows a policy hides from the role `clerk`."""
    run_query(
        postgresql_url,
        """
        create role clerk;
        create schema one; create table one.note as select 1 as n union select 11;
        create schema two; create table two.note as select 2 as n;
        alter table one.note enable row level security;
        create policy owner_only on one.note using (n::text = current_setting('app.user', true));
        grant usage on schema one to clerk; grant select on one.note to clerk
        """,
    )
    yield postgresql_url
    run_query(postgresql_url, "drop schema one, two cascade; drop role clerk")


@contextmanager
def use_django_database(url):
    use_database(url)
    try:
        yield
    finally:
        close_database()


def execute_in_django(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.description and cursor.fetchall()


SETTINGS = ["set role clerk", "set search_path = one", "select set_config('app.user', '11', false)"]


@pytest.mark.parametrize("in_atomic", [False, True])
@pytest.mark.parametrize(
    "current", [lambda: execute_in_django("select n from note"), lambda: [(11,)]]
)
def test_django_role_schema_and_custom_settings(create_flow, tenants, current, in_atomic):
    flow = create_flow()
    with use_django_database(tenants):
        for statement in SETTINGS:
            execute_in_django(statement)
        call = transaction.atomic(flow.compare) if in_atomic else flow.compare
        assert call(current, lambda: execute_in_django("select n + 0 from note")) == [(11,)]
        assert flow.outcomes == ["match"]


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_sqlalchemy_role_schema_and_custom_settings(compare, create_flow, tenants, driver):
    engine = create_engine(tenants.replace("psycopg", driver))
    create_flow()
    with Session(engine) as session:
        for statement in SETTINGS:
            session.execute(text(statement))
        for current in (
            lambda session: session.scalars(text("select n from note")).all(),
            lambda _: [11],
        ):
            result = compare(
                current, lambda session: session.scalars(text("table note")).all(), session
            )
            assert result == MATCH
    engine.dispose()


def test_setting_persists_across_commits_and_pooled_connections(compare, create_flow, tenants):
    def read_notes():
        with Session(engine) as session:
            for _ in range(3):
                session.execute(text("set search_path = two"))
                session.execute(text("update note set n = 2"))
                session.commit()
            return session.scalars(text("select n from note")).all()

    engine = create_engine(tenants)
    with engine.connect() as first, engine.connect():
        first.execute(text("set search_path = one"))
        first.commit()
    assert compare(read_notes, read_notes) == MATCH
    engine.dispose()


def test_session_schema_map_is_inherited(compare, create_flow, tenants):
    engine = create_engine(tenants)
    note = sqlalchemy.Table("note", sqlalchemy.MetaData(), sqlalchemy.Column("n"))
    create_flow()
    with Session(engine) as session:
        session.connection(execution_options={"schema_translate_map": {None: "two"}})
        assert (
            compare(lambda _: [2], lambda session: session.scalars(select(note)).all(), session)
            == MATCH
        )
    engine.dispose()


def test_reading_settings_allows_a_later_isolation_level(create_flow, postgresql_url):
    def set_serializable():
        execute_in_django("set transaction isolation level serializable")
        return execute_in_django("show transaction_isolation")

    flow = create_flow()
    with use_django_database(postgresql_url), transaction.atomic():
        execute_in_django("set local app.region = 'north'")
        assert flow.compare(set_serializable, set_serializable) == [("serializable",)]
    assert flow.outcomes == ["match"]


@pytest.mark.parametrize(
    ("server", "timeout_setting", "sql", "expected"),
    [
        ("postgresql", "statement_timeout = 300", "show statement_timeout", "300ms"),
        (
            "postgresql",
            "statement_timeout = '1h'",
            "select current_setting('statement_timeout')::interval < '1 min'",
            True,
        ),
        ("mariadb", "max_statement_time = 0.3", "select @@max_statement_time", 0.3),
        ("mariadb", "max_statement_time = 3600", "select @@max_statement_time between 1 and 60", 1),
    ],
)
def test_lower_statement_timeout_applies(
    compare, create_flow, request, server, timeout_setting, sql, expected
):
    create_flow()
    with use_django_database(request.getfixturevalue(f"{server}_url")):
        execute_in_django(f"set {timeout_setting}")
        assert compare(lambda: expected, lambda: execute_in_django(sql)[0][0]) == MATCH


def test_mariadb_default_database_is_inherited(compare, create_flow, mariadb_url):
    create_flow()
    run_query(mariadb_url, "create database if not exists other")
    with use_django_database(mariadb_url):
        execute_in_django("use other")
        assert (
            compare(lambda: "other", lambda: execute_in_django("select database()")[0][0]) == MATCH
        )


def start_blocked_shadow(flow, action):
    """Start a shadow that blocks after `action`, and return once it is blocked."""
    done = threading.Event()
    flow.compare(lambda: None, lambda: flow.hang(action(), done.set()))
    assert done.wait(30)


def test_shadow_holds_no_lock(create_flow, postgresql_url):
    def acquire_locks():
        transaction.set_autocommit(False)
        execute_in_django("lock table django_sale")
        execute_in_django("select * from django_sale for share")
        connection.cursor().execute("select pg_advisory_xact_lock(1)")

    with use_django_database(postgresql_url):
        start_blocked_shadow(create_flow(), acquire_locks)
        condition = "locktype = 'advisory' or relation = 'django_sale'::regclass"
        assert execute_in_django(f"select * from pg_locks where {condition}") == []


def test_pgbouncer_connection_is_released_unchanged(create_flow, postgresql_url):
    with run_pgbouncer(postgresql_url) as url, use_django_database(url):
        before = execute_in_django("show all")
        start_blocked_shadow(
            create_flow(), lambda: [execute_in_django("set search_path = public"), get_totals()]
        )
        assert execute_in_django("show all") == before
        execute_in_django("update django_sale set total = 11")


def test_every_django_connection_is_guarded(compare, database):
    def delete_sales(wrapper):
        with wrapper.cursor() as cursor:
            cursor.execute("delete from django_sale")
            cursor.connection.commit()

    def delete_with_new_alias():
        connections.settings["extra"] = dict(connections.settings["default"])
        delete_sales(connections["extra"])

    try:
        for candidate in (
            delete_with_new_alias,
            lambda: delete_sales(connections.create_connection("default")),
            lambda: delete_sales(connection.copy()),
            lambda: delete_sales(connection),
        ):
            assert compare(lambda: None, candidate) == ("mismatch", "@.sql.django_sale[0]")
    finally:
        del connections.settings["extra"]
    assert get_totals() == [10]


def test_prepared_statements(compare, postgresql_url):
    engine = create_engine(postgresql_url, connect_args={"prepare_threshold": 0})
    with engine.connect() as live:
        result = compare(
            lambda connection: connection.scalar(text("select 1")),
            lambda connection: connection.scalar(text("select 2 - 1")),
            live,
        )
    assert result == MATCH
    engine.dispose()


def test_creator_pool_connections_are_returned_writable(compare, postgresql_url):
    dsn = postgresql_url.replace("+psycopg", "")
    with psycopg_pool.ConnectionPool(dsn, min_size=2, kwargs={"autocommit": True}) as pool:
        engine = create_engine("postgresql+psycopg://", creator=pool.getconn)
        for _ in range(3):
            assert compare(lambda: 1, lambda: engine.connect().scalar(text("select 1"))) == MATCH
        with pool.connection(5) as first, pool.connection(5) as second:
            for pooled in first, second:
                assert pooled.autocommit
                assert pooled.execute("show transaction_read_only").fetchone() == ("off",)
                assert pooled.info.transaction_status == psycopg.pq.TransactionStatus.IDLE


def test_live_connection_can_be_collected_on_a_shadow_thread(compare, database_url):
    engine = create_engine(database_url)
    gc.disable()
    try:
        leaked = [engine.connect()]
        leaked[0].execute(text("select 1"))
        leaked.append(leaked)
        del leaked
        assert compare(lambda: True, lambda: gc.collect() > 0) == MATCH
    finally:
        gc.enable()
    assert engine.pool.checkedin() == 1
    engine.dispose()


def test_lost_connection_raises_the_driver_error(create_flow, postgresql_url):
    def capture_error(call):
        with create_engine(postgresql_url, poolclass=sqlalchemy.NullPool).connect() as live:
            backend_pid = live.scalar(text("select pg_backend_pid()"))
            run_query(postgresql_url, f"select pg_terminate_backend({backend_pid}, 5000)")
            with pytest.raises(sqlalchemy.exc.OperationalError) as raised:
                call(lambda: live.scalar(text("select 1")), int)
            return type(raised.value.orig), raised.value.connection_invalidated

    assert capture_error(create_flow().compare) == capture_error(lambda current, _: current())


DJANGO_SETUP = """
import sys, django, pymysql, sqlalchemy
from django.conf import settings
pymysql.install_as_MySQLdb()
url = sqlalchemy.make_url(sys.argv[1])
settings.configure(
    DATABASES={"default": {"ENGINE": sys.argv[2], "NAME": url.database, "USER": url.username,
               "HOST": url.host, "PORT": url.port,
               "POOL_OPTIONS": {"POOL_SIZE": 1, "MAX_OVERFLOW": 0}}},
    INSTALLED_APPS=["django.contrib.contenttypes"],
)
django.setup()
from django.db import connection
from shadowflow import ShadowFlow, configure
configure(cpu_budget=None)
flow = ShadowFlow("f", 100)

def execute_sql(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.description and list(cursor.fetchall())
"""


def test_django_db_connection_pool_retains_no_shadow_setting(mariadb_url):
    source = """
settings = "select @@tx_read_only, @@max_statement_time, @@autocommit, connection_id()"
before = execute_sql(settings)
flow.compare(lambda: execute_sql("select 1"), lambda: execute_sql("select 2 - 1"))
assert flow.wait() and flow.stats.match == 1, flow.stats
connection.close()
assert execute_sql(settings) == before
"""
    run_python(DJANGO_SETUP + source, mariadb_url, "dj_db_conn_pool.backends.mysql")


def test_django_tenants_shadow_copies_tenant_and_content_types(tenants):
    source = """
import threading
from django.contrib.contenttypes.models import ContentType
for schema in "one", "two":
    execute_sql(f"create table {schema}.django_content_type as select min(n) as id, "
        f"'contenttypes' as app_label, 'contenttype' as model from {schema}.note")
get_type_id = lambda: ContentType.objects.get_for_model(ContentType).id
connection.set_schema("one")
flow.compare(get_type_id, get_type_id)
switched = threading.Event()
reload_type_id = lambda: ContentType.objects.clear_cache() or get_type_id()
flow.compare(lambda: 1, lambda: switched.wait() and reload_type_id())
connection.set_schema("two")
switched.set()
assert flow.wait() and flow.stats.match == 2, flow.stats
assert get_type_id() == 2 and connection.settings_dict["SCHEMA"] == "two"
"""
    run_python(DJANGO_SETUP + source, tenants, "django_tenants.postgresql_backend")
