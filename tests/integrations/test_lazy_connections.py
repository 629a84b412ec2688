"""Connections, cursors and pools that a shadow creates, and that live code uses afterwards."""

import sqlite3
import threading
from contextlib import closing
from functools import cache, partial

import psycopg
import psycopg2.pool
import psycopg_pool
import pytest
from databases import capture_statements, run_query
from test_database_drivers import (
    DECREMENT_STOCK,
    DRIVERS,
    INSERT_ITEM,
    ROW_FACTORIES,
    SELECT_STOCK,
    compare,  # noqa: F401
    parametrize_drivers,
    shop,  # noqa: F401
)

from shadowflow import effects

# ruff: noqa: F811 (imported fixtures)

LIVE = {}


@pytest.fixture(autouse=True)
def _clear_globals():
    yield
    LIVE.clear()


def initialize_in_shadow(compare, create_resource):
    """Cache the result of `create_resource` in a global, and call it only in a shadow."""
    LIVE["get"] = cache(create_resource)
    compare(lambda: None, lambda: get_resource() and None)
    assert compare.flow.line["outcome"] != "error"
    assert LIVE["get"].cache_info().currsize == 1


def get_resource():
    return LIVE["get"]()


def convert_statement(shop, sql, *parameters):
    return sql.replace("%s", "?") if shop.driver == "sqlite3" else sql, parameters


@pytest.mark.parametrize("kind", ["connection", "cursor", "cursor of a live connection"])
def test_resource_works_in_every_role(shop, compare, create_flow, kind):
    def create_resource():
        connection = LIVE.get("connection") or shop.connect()
        shop.execute(connection, *INSERT_ITEM)  # never committed
        return connection if kind == "connection" else connection.cursor()

    def sell_item(quantity=1):
        cursor = get_resource().cursor() if kind == "connection" else get_resource()
        cursor.execute(*convert_statement(shop, DECREMENT_STOCK[0], quantity, "pen"))
        cursor.execute(*convert_statement(shop, *SELECT_STOCK))
        rows = list(cursor)
        cursor.connection.commit()
        return rows

    if kind == "cursor of a live connection":
        LIVE["connection"] = shop.connect()
    initialize_in_shadow(compare, create_resource)
    assert compare(lambda: [(5,)], sell_item) == ("mismatch", "@.sql.item[0]")
    assert shop.items == [("pen", 5), ("ink", 7)]
    assert compare(sell_item, sell_item) == ("match",)
    assert sell_item() == [(3,)]
    assert compare(sell_item, partial(sell_item, 2))[0] == "mismatch"
    flow = create_flow(serve=100)
    assert flow.compare(sell_item, lambda: sell_item()) == [(1,)]
    assert flow.outcomes == ["match"]
    assert shop.items == [("pen", 1), ("ink", 7)]
    (get_resource() if kind == "connection" else get_resource().connection).close()


def test_only_the_creating_shadow_configures_the_connection(shop, compare):
    [(attribute, factory)] = ROW_FACTORIES[shop.driver][0].items()

    def create_connection():
        connection = shop.connect()
        setattr(connection, attribute, factory)
        if shop.driver == "pymysql":
            connection.autocommit(True)
        else:
            connection.autocommit = True
        return connection

    def read_stock(connection):
        return shop.execute(connection, *SELECT_STOCK).fetchone()["stock"]

    initialize_in_shadow(compare, create_connection)
    assert compare(lambda: None, lambda: setattr(get_resource(), attribute, None)) == ("match",)
    assert compare(lambda: 5, lambda: read_stock(get_resource())) == ("match",)
    with closing(get_resource()) as connection:
        shop.execute(connection, *DECREMENT_STOCK)
        assert (read_stock(connection), shop.items[0]) == (4, ("pen", 4))
        assert compare(read_stock, read_stock, connection) == ("match",)


@parametrize_drivers("sqlite3")
def test_sqlite_functions_and_pragmas_are_applied(shop, compare):
    def create_connection():
        connection = shop.connect()
        connection.execute("PRAGMA foreign_keys = ON")
        connection.execute("PRAGMA user_version = 7")  # it changes the file
        connection.create_function("negate", 1, int.__neg__)
        return connection

    def read_value(sql="select negate(2)"):
        return get_resource().execute(sql).fetchone()[0]

    initialize_in_shadow(compare, create_connection)
    assert compare(lambda: -2, read_value) == ("match",)
    assert [read_value(f"pragma {name}") for name in ("foreign_keys", "user_version")] == [1, 0]
    assert read_value() == -2 and isinstance(get_resource(), sqlite3.Connection)
    assert compare(lambda: -2, read_value) == ("match",)
    get_resource().close()


@parametrize_drivers("psycopg", "psycopg2")
def test_only_lasting_session_settings_are_applied(shop, compare):
    def create_connection():
        connection = shop.connect()
        shop.execute(connection, "set lock_timeout = '7s'")
        connection.commit()
        shop.execute(connection, "set lock_timeout = '8s'")
        connection.rollback()
        shop.execute(connection, "set local lock_timeout = '9s'")
        return connection

    initialize_in_shadow(compare, create_connection)
    with closing(get_resource()) as connection:
        assert connection.info.transaction_status == psycopg.pq.TransactionStatus.IDLE
        assert shop.execute(connection, "show lock_timeout").fetchone() == ("7s",)


@parametrize_drivers("psycopg")
def test_setup_after_first_live_use_waits_for_the_live_transaction(shop, create_flow):
    def configure_late():
        connection = get_resource()
        LIVE["created"].set()
        assert LIVE["used"].wait(30)
        connection.execute("set lock_timeout = '7s'")
        connection.commit()

    LIVE.update(get=cache(shop.connect), created=threading.Event(), used=threading.Event())
    flow = create_flow(timeout=60)
    flow.compare(lambda: None, configure_late)
    assert LIVE["created"].wait(30)
    with closing(get_resource()) as connection:
        shop.execute(connection, *DECREMENT_STOCK)
        LIVE["used"].set()
        assert flow.outcomes == ["match"]
        connection.rollback()
        assert connection.execute("show lock_timeout").fetchone() == ("7s",)
    assert shop.items[0] == ("pen", 5)


@pytest.mark.parametrize("finalizer", ["__del__", "generator"])
@parametrize_drivers("psycopg")
def test_finalizer_of_a_shadows_object_does_not_connect(shop, compare, finalizer):
    errors = []

    def delete_items(connection):
        connection.rollback()
        with pytest.raises(RuntimeError) as error:
            connection.execute("delete from item")
        errors.append(str(error.value))
        connection.close()

    class Owner:
        def __init__(self):
            self.connection = shop.connect(autocommit=True)

        def __del__(self):
            delete_items(self.connection)

    def generate_rows(connection):
        try:
            yield
        finally:
            delete_items(connection)

    def start_generator():
        next(rows := generate_rows(shop.connect(autocommit=True)))
        return rows

    initialize_in_shadow(compare, Owner if finalizer == "__del__" else start_generator)
    with capture_statements(shop.url) as received:
        LIVE["get"].cache_clear()
    assert errors == ["a shadow's database connection was used outside that shadow"]
    assert [sql for sql in received if "item" in sql] == []


@pytest.mark.parametrize("is_wrapped", [False, True])
@parametrize_drivers("psycopg2")
def test_psycopg2_pool_works_for_live_code(shop, compare, monkeypatch, is_wrapped):
    """Without `effects.database`, the shadow is blocked before it can store the pool."""

    def sell_item(returns_connection=True):
        with get_resource().getconn() as connection:
            shop.execute(connection, *DECREMENT_STOCK)
        if returns_connection:
            get_resource().putconn(connection)

    if is_wrapped:
        monkeypatch.setattr(psycopg2, "connect", effects.database(DRIVERS["psycopg2"].connect))
    LIVE["get"] = cache(partial(psycopg2.pool.ThreadedConnectionPool, 1, 1, **shop.options))
    assert compare(lambda: None, sell_item)[0] == ("mismatch" if is_wrapped else "error")
    sell_item()
    outcome = "match" if is_wrapped else "error"
    assert compare(sell_item, sell_item) == (outcome,)
    assert compare(sell_item, partial(sell_item, returns_connection=False)) == (outcome,)
    sell_item()
    assert shop.items[0] == ("pen", 1)
    get_resource().closeall()


@parametrize_drivers("psycopg")
def test_psycopg_pool_is_neither_created_nor_closed_by_a_shadow(shop, compare):
    create_pool = partial(psycopg_pool.ConnectionPool, kwargs=shop.options, min_size=1, open=True)
    LIVE["get"] = cache(create_pool)
    assert compare(lambda: None, get_resource) == ("error",)
    assert "effects.database" in compare.flow.line["reason"]
    with get_resource() as pool:
        assert compare(lambda: None, lambda: get_resource().close()) == ("error",)
        with pool.connection() as connection:
            shop.execute(connection, *DECREMENT_STOCK)
    assert run_query(shop.url, "select stock from item where id = 1") == [(4,)]
