"""A sampled call leaves a live connection's state unchanged, and a shadow models that state."""

from contextlib import closing, nullcontext, suppress
from functools import partial

import psycopg
import psycopg2
import pytest
import sqlalchemy
from apps.django_site import User
from databases import Comparer, capture_statements, run_query
from django.db import IntegrityError, transaction
from test_database_drivers import (
    DECREMENT_STOCK,
    DRIVERS,
    INSERT_ITEM,
    SELECT_STOCK,
    Shop,
    parametrize_drivers,
)

from shadowflow.integrations.sql import read_only

MATCH = ("match",)
INSERT_DUPLICATE = (INSERT_ITEM[0], "pen", 1)
parametrize_postgresql_drivers = parametrize_drivers("psycopg", "psycopg2")


@pytest.fixture
def shop(request, tmp_path):
    if request.param == "sqlite3":
        return Shop("sqlite3", f"sqlite:///{tmp_path}/shop.db")
    server = "mariadb_url" if request.param == "pymysql" else "postgresql_url"
    return Shop(request.param, request.getfixturevalue(server))


@pytest.fixture
def compare(create_flow):
    create_flow()  # installs the integrations
    return Comparer(create_flow, share=[Shop])


@parametrize_drivers("pymysql")
@pytest.mark.parametrize(
    ("statement", "query"),
    [
        ("update item set stock = stock + 1", "select row_count()"),
        ("select sql_calc_found_rows * from item limit 1", "select found_rows()"),
        ("select 1 / 0, 2 / 0", "select @@warning_count"),
    ],
)
def test_live_mysql_connection_receives_no_extra_statement(shop, compare, statement, query):
    def read_state(connection):
        return shop.execute(connection, query).fetchone()

    with closing(shop.connect()) as connection, capture_statements(shop.url) as received:
        shop.execute(connection, statement)
        assert compare(lambda _: 1, lambda _: 1, connection) == MATCH
        assert compare.flow.compare(read_state, read_state, connection) == (2,)
    assert next(filter(None, received[received.index(statement) + 1 :])) == query


@parametrize_drivers("pymysql")
@pytest.mark.parametrize("statement", [None, "USE `other`", "/* tenant */ use other;"])
def test_mysql_database_is_tracked_until_a_reconnect(shop, compare, statement):
    def read_database(connection):
        return shop.execute(connection, "select database()").fetchone()[0]

    run_query(shop.url, "create database if not exists other")
    with closing(shop.connect()) as connection:
        shop.execute(connection, statement) if statement else connection.select_db("other")
        assert compare(lambda _: "other", read_database, connection) == MATCH
        connection.close()
        connection.connect()
        assert compare(lambda _: "test", read_database, connection) == MATCH


@parametrize_drivers("psycopg")
def test_locked_connection_keeps_its_last_settings(shop, compare):
    def read_search_path(connection):
        return connection.execute("show search_path").fetchone()[0]

    with closing(shop.connect(autocommit=True)) as connection:
        connection.execute("set search_path = tenant; listen jobs; notify jobs")
        outcomes = [compare(lambda _: "tenant", read_search_path, connection)]
        for _ in connection.notifies(stop_after=1):
            outcomes.append(compare(lambda _: "tenant", read_search_path, connection))
    assert outcomes == [MATCH, MATCH]


@parametrize_drivers("psycopg2")
@pytest.mark.parametrize("autocommit", [False, True])
def test_psycopg2_with_block_keeps_its_mode_and_status(shop, compare, autocommit):
    def set_serializable(connection):
        shop.execute(connection, "set transaction isolation level serializable")

    with closing(shop.connect()) as connection:
        connection.autocommit = autocommit
        with connection:
            assert compare(lambda _: 1, lambda _: 1, connection) == MATCH
            assert connection.status == psycopg2.extensions.STATUS_READY
            assert compare(set_serializable, set_serializable, connection) == MATCH
        assert connection.autocommit is autocommit


def create_tolerant_function(shop, *statements):
    """Return a function that continues after an error, and returns the classes of the errors."""

    def run_statements():
        errors = []
        with closing(shop.connect()) as connection:
            for statement in statements:
                try:
                    shop.execute(
                        connection, *([statement] if type(statement) is str else statement)
                    )
                except DRIVERS[shop.driver].Error as error:
                    errors.append(type(error).__name__)
            connection.commit()
        return errors

    return run_statements


RECOVERED = [DECREMENT_STOCK, "savepoint s", INSERT_DUPLICATE, "rollback to savepoint s"]


@parametrize_postgresql_drivers
@pytest.mark.parametrize(
    "statements",
    [
        RECOVERED,
        [DECREMENT_STOCK, INSERT_DUPLICATE],
        [
            INSERT_DUPLICATE,
            SELECT_STOCK,
            DECREMENT_STOCK,
            "rollback",
            SELECT_STOCK,
            DECREMENT_STOCK,
        ],
        [
            DECREMENT_STOCK,
            "savepoint s",
            "select 1 / 0",
            "release s",
            "savepoint t",
            "rollback to s",
        ],
    ],
)
def test_aborted_transaction_matches_itself(shop, compare, statements):
    function = create_tolerant_function(shop, *statements)
    assert compare(function, function) == MATCH


@parametrize_postgresql_drivers
def test_commit_of_an_aborted_transaction_rolls_back(shop, compare):
    recovered = create_tolerant_function(shop, *RECOVERED)
    aborted = create_tolerant_function(shop, DECREMENT_STOCK, INSERT_DUPLICATE)
    assert compare(recovered, aborted) == ("mismatch", "@.sql.item[0]", "@.sql.transactions[0]")
    assert compare(aborted, recovered) == ("mismatch", "@.sql.item[0]")
    assert compare(aborted, lambda: ["UniqueViolation"]) == MATCH


@parametrize_postgresql_drivers
def test_statement_fails_only_in_an_aborted_transaction(shop, compare):
    aborted = create_tolerant_function(shop, "select 1 / 0", SELECT_STOCK, "rollback")
    recovered = create_tolerant_function(shop, "select 1 / 0", "rollback", SELECT_STOCK)
    assert compare(lambda: ["DivisionByZero", "InFailedSqlTransaction"], aborted) == MATCH
    assert compare(recovered, aborted) == ("mismatch", "$[1]")
    assert compare(aborted, recovered) == ("uncomparable",)


@parametrize_drivers("psycopg")
def test_nested_block_raises_if_it_ends_in_an_aborted_transaction(shop, compare):
    def insert_duplicate(connection):
        with suppress(psycopg.errors.InFailedSqlTransaction):
            with connection.transaction(), connection.transaction():
                shop.execute(connection, *DECREMENT_STOCK)
                with suppress(psycopg.IntegrityError):
                    shop.execute(connection, *INSERT_DUPLICATE)
            return "committed"
        return "aborted"

    with closing(shop.connect(autocommit=True)) as connection:
        assert compare(insert_duplicate, insert_duplicate, connection) == MATCH


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_aborting_the_callers_transaction_is_a_mismatch(create_flow, database):
    def create_user(create_block):
        with suppress(IntegrityError), create_block():
            User.objects.create(username="ann")

    flow = create_flow()
    with transaction.atomic():
        flow.compare(lambda: create_user(transaction.atomic), lambda: create_user(nullcontext))
    assert flow.line["paths"] == ["@.sql.transactions[0]"]


@parametrize_drivers("sqlite3")
def test_sqlite_autocommit_ignores_commit_and_rollback(shop, compare):
    def sell_item(*ending):
        return shop.create_function("BEGIN", DECREMENT_STOCK, *ending)

    shop.connect = partial(shop.connect, autocommit=True)
    assert compare(sell_item("COMMIT"), sell_item("commit"))[0] == "mismatch"
    assert compare(sell_item("commit"), sell_item("COMMIT"))[0] == "mismatch"
    assert compare(sell_item("rollback", "COMMIT"), sell_item("COMMIT")) == MATCH
    assert compare(sell_item("COMMIT"), sell_item("rollback", "COMMIT")) == MATCH


@parametrize_drivers("sqlite3", "psycopg", "pymysql")
def test_sqlalchemy_autocommit_applies_to_one_connection(shop, compare):
    def sell_item(**options):
        with engine.connect().execution_options(**options) as connection:
            connection.exec_driver_sql("update item set stock = stock - 1")

    engine = sqlalchemy.create_engine(shop.url)
    sell_with_autocommit = partial(sell_item, isolation_level="AUTOCOMMIT")
    assert compare(sell_with_autocommit, sell_with_autocommit) == MATCH
    assert compare(sell_with_autocommit, sell_item) == ("mismatch", "@.sql.item[0]")
    engine.dispose()


@parametrize_drivers("psycopg")
def test_executemany_returns_one_result_for_each_parameter_set(shop, compare):
    def update_many(connection, sets=((1,), (0,), (9,))):
        cursor = connection.cursor()
        cursor.executemany(
            "update item set stock = 0 where id > %s returning id", sets, returning=True
        )
        return [(result.rowcount, result.fetchall()) for result in cursor.results()]

    def insert_many(connection):
        cursor = connection.cursor()
        cursor.executemany(f"{INSERT_ITEM[0]} returning id", [("a", 1), ("b", 1)], returning=True)
        return [cursor.fetchone(), cursor.nextset() and cursor.fetchone()]

    def insert_in_loop(connection):
        sql = f"{INSERT_ITEM[0]} returning id"
        return [shop.execute(connection, sql, name, 1).fetchone() for name in "ab"]

    with closing(shop.connect()) as connection:
        for pair in (
            (update_many,) * 2,
            (insert_many, insert_in_loop),
            (insert_in_loop, insert_many),
        ):
            assert compare(*pair, connection) == MATCH
            connection.rollback()


def test_write_to_another_database_gets_the_recorded_id(compare, tmp_path):
    def insert_item(shop):
        with closing(shop.connect()) as connection, connection:
            return shop.execute(connection, *INSERT_ITEM).lastrowid

    old, new = (Shop("sqlite3", f"sqlite:///{tmp_path}/{name}.db") for name in ("old", "new"))
    result = compare(partial(insert_item, old), partial(insert_item, new))
    assert result == ("mismatch", "@.sql.item[0].database")


@parametrize_drivers("sqlite3")
def test_candidate_duration_excludes_connection_setup(shop, compare, monkeypatch):
    """The connection's clock advances by an hour per reading, which exceeds any real duration."""
    monkeypatch.setattr(read_only, "perf_counter", iter(range(0, 10**6, 3600)).__next__)
    assert compare(lambda: [[(5,)]], shop.create_function(SELECT_STOCK)) == MATCH
    assert compare.flow.line["candidate_ms"] == 0
