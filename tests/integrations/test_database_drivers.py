"""`effects.database`, with each driver on a real server."""

import logging
import sqlite3
from contextlib import closing, suppress
from datetime import datetime
from functools import partial

import psycopg
import psycopg2.extras
import psycopg2.sql
import pymysql
import pytest
import sqlalchemy
from databases import Comparer, capture_statements, run_query
from hypothesis import given, settings
from hypothesis import strategies as st
from psycopg.types.json import Jsonb

from shadowflow import effects
from shadowflow.testing import Case, run_suite

DRIVERS = {"sqlite3": sqlite3, "psycopg": psycopg, "psycopg2": psycopg2, "pymysql": pymysql}
PRIMARY_KEY_TYPES = {"sqlite3": "integer primary key", "pymysql": "int primary key auto_increment"}
global_resource = None


class Shop:
    """A table with two rows, and a connector for its database."""

    def __init__(self, driver, url):
        self.driver, self.url = driver, url
        parts = sqlalchemy.make_url(url)
        address = {"host": parts.host, "port": parts.port, "user": parts.username}
        self.options = address | {"database" if driver == "pymysql" else "dbname": parts.database}
        if driver == "sqlite3":
            self.options = {"database": parts.database}
        self.connect = partial(effects.database(DRIVERS[driver].connect), **self.options)
        run_query(url, "drop table if exists item")
        key = PRIMARY_KEY_TYPES.get(driver, "serial primary key")
        run_query(url, f"create table item (id {key}, name varchar(40) unique, stock int)")
        run_query(url, "insert into item (name, stock) values ('pen', 5), ('ink', 7)")

    def execute(self, connection, sql, *parameters):
        cursor = connection.cursor()
        sql = sql.replace("%s", "?") if self.driver == "sqlite3" else sql
        cursor.execute(sql, *[parameters] * bool(parameters))
        return cursor

    def create_function(self, *steps):
        """Return a function that runs statements on a new connection, and returns the rows."""

        def run_steps():
            with closing(self.connect()) as connection:
                result = []
                for step in steps:
                    if step in ("commit", "rollback"):
                        getattr(connection, step)()
                        continue
                    cursor = self.execute(connection, *([step] if type(step) is str else step))
                    if str(step).lstrip("('\"").startswith("select"):
                        result.append(list(cursor.fetchall()))
                return result

        return run_steps

    @property
    def items(self):
        return run_query(self.url, "select name, stock from item order by id")


@pytest.fixture(params=DRIVERS)
def shop(request, tmp_path):
    if request.param == "sqlite3":
        return Shop("sqlite3", f"sqlite:///{tmp_path}/shop.db")
    server = "mariadb_url" if request.param == "pymysql" else "postgresql_url"
    return Shop(request.param, request.getfixturevalue(server))


def parametrize_drivers(*drivers):
    return pytest.mark.parametrize("shop", drivers, indirect=True)


parametrize_server_drivers = parametrize_drivers("psycopg", "psycopg2", "pymysql")


@pytest.fixture
def compare(create_flow):
    return Comparer(create_flow, share=[Shop])


SELECT_STOCK = ("select stock from item where name = %s", "pen")
DECREMENT_STOCK = ("update item set stock = stock - %s where name = %s", 1, "pen")
INSERT_ITEM = ("insert into item (name, stock) values (%s, %s)", "nib", 1)


def test_read_is_replayed_at_its_position_among_writes(shop, compare):
    sell_item = shop.create_function(
        SELECT_STOCK, DECREMENT_STOCK, SELECT_STOCK, INSERT_ITEM, "commit"
    )
    assert compare(sell_item, sell_item) == ("match",)
    assert shop.items == [("pen", 4), ("ink", 7), ("nib", 1)]


@parametrize_server_drivers
def test_fully_replayed_shadow_sends_no_statement(shop, compare):
    sell_item = shop.create_function(SELECT_STOCK, DECREMENT_STOCK, SELECT_STOCK, "commit")
    with capture_statements(shop.url) as received:
        assert compare(sell_item, sell_item) == ("match",)
    assert len([sql for sql in received if " item " in sql]) == 3


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE item SET stock = item.stock - 1 WHERE item.name IN ('pen') -- sold",
        ("update ITEM set Stock = (stock - %s) where (%s = name);", 1, "pen"),
    ],
)
@parametrize_drivers("sqlite3", "psycopg")
def test_equivalent_sql_syntax_matches(shop, compare, statement):
    assert compare(
        shop.create_function(DECREMENT_STOCK, "commit"), shop.create_function(statement, "commit")
    ) == ("match",)


@pytest.mark.parametrize(
    ("steps", "path"),
    [
        ([(DECREMENT_STOCK[0], 2, "pen"), "commit"], "@.sql.item[0].values.stock.parameters[0]"),
        ([(DECREMENT_STOCK[0], 1, "ink"), "commit"], "@.sql.item[0].where.name"),
        ([DECREMENT_STOCK, INSERT_ITEM, "commit"], "@.sql.item[1]"),
        ([DECREMENT_STOCK, "rollback"], "@.sql.item[0]"),
        ([DECREMENT_STOCK], "@.sql.item[0]"),
        (["savepoint s", DECREMENT_STOCK, "rollback to savepoint s", "commit"], "@.sql.item[0]"),
        ([], "@.sql.item[0]"),
    ],
)
@parametrize_drivers("sqlite3", "psycopg2")
def test_different_write_is_reported_at_its_path(shop, compare, steps, path):
    assert compare(
        shop.create_function(DECREMENT_STOCK, "commit"), shop.create_function(*steps)
    ) == ("mismatch", path)
    assert shop.items == [("pen", 4), ("ink", 7)]


def test_rolled_back_write_is_ignored(shop, compare):
    rolled_back, plain = (
        shop.create_function(INSERT_ITEM, "rollback", DECREMENT_STOCK, "commit"),
        shop.create_function(DECREMENT_STOCK, "commit"),
    )
    assert (
        compare(rolled_back, plain)
        == compare(plain, rolled_back)
        == compare(rolled_back, rolled_back)
        == ("match",)
    )
    assert (
        compare(
            shop.create_function(INSERT_ITEM, "rollback"),
            shop.create_function(INSERT_ITEM, "commit"),
        )[0]
        == "mismatch"
    )


def test_missing_commit_is_a_mismatch(shop, compare):
    def sell_item(connection, commit=True):
        shop.execute(connection, *DECREMENT_STOCK)
        return commit and connection.commit()

    with closing(shop.connect()) as connection:
        result = compare(sell_item, partial(sell_item, commit=None), connection)
    assert result == ("mismatch", "@.sql.item[0].committed")


def test_error_is_replayed_only_for_an_equal_write(shop, compare):
    def add_item(name):
        try:
            return shop.create_function((INSERT_ITEM[0], name, 1), "commit")()
        except DRIVERS[shop.driver].IntegrityError:
            return "taken"

    assert compare(add_item, add_item, "pen") == ("match",)
    assert compare(add_item, lambda _: add_item("nib"), "pen") == ("mismatch", "@.sql.item[0]")


WRITES_ROOT = [
    "drop table item",
    "truncate item",
    "call item_procedure()",
    "copy item from '/dev/null'",
    "select 1; delete from item",
    "select 1; commit; delete from item",
    "with gone as (delete from item returning id) select * from gone",
    "explain analyze delete from item",
    "select * into item_copy from item",
    "select nextval('item_id_seq')",
    "select pg_advisory_xact_lock(id) from item",
    "select get_lock('item', 1)",
    "/* select */ replace into item values (1, 'pen', 0)",
    "do $$ begin delete from item; end $$",
    "set global item = 1",
    "what is this, item 'unended",
]


@parametrize_drivers("psycopg", "pymysql")
def test_no_kind_of_write_is_sent(shop, compare, caplog):
    """The parser also does not log a statement that it cannot parse."""

    def try_statement(sql):
        with suppress(Exception):
            shop.create_function(sql, "commit")()

    caplog.set_level(logging.DEBUG, "sqlglot")
    shop.connect().close()
    with capture_statements(shop.url) as received:
        outcomes = [compare(lambda _: None, try_statement, sql)[0] for sql in WRITES_ROOT]
    assert outcomes == ["mismatch"] * len(WRITES_ROOT)
    assert [sql for sql in received if "item" in sql] == []
    assert "item" not in caplog.text


@parametrize_server_drivers
def test_unrecorded_read_omits_its_locking_clause(shop, compare):
    locking = shop.create_function("select stock from item where id = 1 for update nowait")
    with closing(shop.connect()) as lock_holder, capture_statements(shop.url) as received:
        shop.execute(lock_holder, *DECREMENT_STOCK)
        assert compare(lambda: [[(5,)]], locking) == ("match",)
    assert "select stock from item where id = 1" in map(str.strip, received)


def test_insert_loop_matches_bulk_insert(shop, compare):
    names, placeholders = ["a", "b", "c"], "(?, 1)" if shop.driver == "sqlite3" else "(%s, 1)"
    sql = "insert into item (name, stock) values "

    def insert_in_loop(connection):
        return [
            shop.execute(connection, f"{INSERT_ITEM[0]} returning id", n, 1).fetchone()[0]
            for n in names
        ]

    def insert_in_bulk(connection):
        rows = shop.execute(
            connection, f"{sql} {','.join([placeholders] * 3)} returning id", *names
        )
        return [key for (key,) in rows]

    def insert_many(connection):
        connection.cursor().executemany(sql + placeholders, ((name,) for name in names))

    with closing(shop.connect()) as connection:
        for pair in (
            (insert_in_loop, insert_in_bulk),
            (insert_in_bulk, insert_in_loop),
            (insert_many, lambda connection: insert_in_loop(connection) and None),
        ):
            assert compare(*pair, connection) == ("match",)
            connection.rollback()


@parametrize_drivers("sqlite3", "pymysql")
def test_generated_id_requires_a_matching_write(shop, compare):
    def get_id_from_lastrowid(connection):
        return shop.execute(connection, *INSERT_ITEM).lastrowid

    def get_id_from_returning(connection):
        return shop.execute(
            connection, f"{INSERT_ITEM[0]} returning id", *INSERT_ITEM[1:]
        ).fetchall()[0][0]

    with closing(shop.connect()) as connection:
        for pair in (
            (get_id_from_lastrowid, get_id_from_returning),
            (get_id_from_returning, get_id_from_lastrowid),
        ):
            assert compare(*pair, connection) == ("match",)
            connection.rollback()
        assert compare(lambda _: 3, get_id_from_lastrowid, connection) == (
            "mismatch",
            "@.sql.item[0]",
        )
        assert "stopped" in compare.flow.line["reason"]


def test_partially_fetched_result_is_not_treated_as_complete(shop, compare):
    def read_names(connection, fetch_all):
        cursor = shop.execute(connection, "select name from item order by id")
        return [cursor.fetchone(), *(cursor.fetchall() if fetch_all else ())]

    with closing(shop.connect()) as connection:
        read_first = partial(read_names, fetch_all=False)
        read_all = partial(read_names, fetch_all=True)
        assert compare(read_first, read_first, connection) == ("match",)
        assert compare(read_first, read_all, connection) == ("mismatch", "$[1]")


@parametrize_drivers("psycopg", "psycopg2")
def test_server_side_cursor_is_not_prefetched(shop, compare):
    def fetch_first(connection):
        with connection.cursor("rows") as cursor:
            cursor.execute("select 1 / (2 - n) from generate_series(1, 2) n")
            return cursor.fetchone()

    with closing(shop.connect()) as connection:
        assert compare(fetch_first, fetch_first, connection) == ("match",)


def create_dict_row(cursor, row):
    return {column[0]: value for column, value in zip(cursor.description, row, strict=True)}


ROW_FACTORIES = {
    "sqlite3": [{"row_factory": sqlite3.Row}, {"row_factory": create_dict_row}],
    "psycopg": [
        {"row_factory": psycopg.rows.dict_row},
        {"row_factory": psycopg.rows.kwargs_row(dict)},
    ],
    "psycopg2": [
        {"cursor_factory": psycopg2.extras.DictCursor},
        {"cursor_factory": psycopg2.extras.RealDictCursor},
    ],
    "pymysql": [{"cursorclass": pymysql.cursors.DictCursor}],
}


def test_rows_use_the_shadow_cursors_row_factory(shop, compare):
    def read_stock(factories):
        with closing(shop.connect()) as connection:
            for name, factory in factories.items():
                setattr(connection, name, factory)
            row = shop.execute(connection, *SELECT_STOCK).fetchone()
            return row["stock" if factories else 0]

    for factories in ROW_FACTORIES[shop.driver]:
        shaped, plain = partial(read_stock, factories), partial(read_stock, {})
        assert (
            compare(shaped, shaped)
            == compare(plain, shaped)
            == compare(shaped, plain)
            == ("match",)
        )


@parametrize_drivers("psycopg")
def test_json_is_compared_as_data_and_rows_are_copied(shop, compare):
    run_query(
        shop.url, "alter table item add notes jsonb default '{\"tags\": []}', add seen timestamp"
    )

    def append_tag(connection, word="new"):
        notes = shop.execute(connection, "select notes from item where id = 1").fetchone()[0]
        notes["tags"].append(word)
        shop.execute(
            connection, "update item set notes = %s, seen = %s", Jsonb(notes), datetime.now()
        )

    with closing(shop.connect()) as connection:
        assert compare(append_tag, append_tag, connection)[0] == "ignored"  # the timestamps differ
        result = compare(append_tag, partial(append_tag, word="old"), connection)
    assert result == ("mismatch", "@.sql.item[0].values.notes.tags[1]")


@parametrize_drivers("psycopg2")
def test_psycopg2_helpers_accept_the_proxy(shop, compare):
    def add_item(connection):
        table = psycopg2.sql.Identifier("item")
        sql = psycopg2.sql.SQL("insert into {} (name, stock) values %s").format(table)
        psycopg2.extras.execute_values(connection.cursor(), sql, [("n\\i'b €", 1)])
        connection.commit()

    with closing(shop.connect()) as connection:
        assert compare(add_item, add_item, connection) == ("match",)
    assert len(shop.items) == 3


@parametrize_drivers("psycopg")
def test_transaction_blocks_and_copy(shop, compare):
    def run_nested_transactions(connection):
        with connection.transaction():
            shop.execute(connection, *DECREMENT_STOCK)
            with connection.transaction():
                shop.execute(connection, *INSERT_ITEM)
                raise psycopg.Rollback

    def copy_rows(connection):
        with connection.cursor().copy("copy item (name) from stdin") as copy:
            copy.write_row(["nib"])

    with closing(shop.connect(autocommit=True)) as connection:
        assert compare(run_nested_transactions, run_nested_transactions, connection) == ("match",)
        assert compare(
            run_nested_transactions,
            lambda connection: shop.execute(connection, *DECREMENT_STOCK) and None,
            connection,
        ) == ("match",)
        assert compare(lambda _: None, copy_rows, connection)[0] == "mismatch"
        assert compare(copy_rows, copy_rows, connection) == ("uncomparable",)
    assert shop.items == [("pen", 3), ("ink", 7), ("nib", None)]


def test_argument_and_global_connections_are_redirected(shop, compare):
    global global_resource

    def abort_and_close(connection):
        with suppress(Exception):
            shop.execute(connection, "select typo from item")
        connection.rollback()
        connection.close()

    with closing(shop.connect()) as global_resource:
        shop.execute(global_resource, *INSERT_ITEM)
        assert compare(lambda _: None, abort_and_close, global_resource) == ("match",)
        assert compare(lambda: None, lambda: abort_and_close(global_resource)) == ("match",)
        global_resource.commit()
    assert len(shop.items) == 3


@parametrize_server_drivers
def test_direct_driver_use_is_blocked(shop, compare):
    global global_resource
    connect_directly = partial(DRIVERS[shop.driver].connect, **shop.options)
    with closing(connect_directly()) as global_resource:
        uses = [connect_directly, lambda: shop.execute(global_resource, "delete from item")]
        for use in uses[: 1 if shop.driver == "psycopg2" else 2]:
            assert compare(int, use) == ("error",)
            assert "effects.database" in compare.flow.line["reason"]
        global_resource.commit()
    assert len(shop.items) == 2


def test_replay_is_scoped_to_the_database(compare, tmp_path):
    one, other = (Shop("sqlite3", f"sqlite:///{tmp_path}/{name}.db") for name in "ab")
    run_query(other.url, "update item set stock = 0")
    assert (
        compare(one.create_function(SELECT_STOCK), other.create_function(SELECT_STOCK))[0]
        == "mismatch"
    )
    result = compare(
        one.create_function(DECREMENT_STOCK, "commit"),
        other.create_function(DECREMENT_STOCK, "commit"),
    )
    assert result == ("mismatch", "@.sql.item[0].database")


@parametrize_drivers("psycopg")
def test_replay_is_scoped_to_the_search_path(shop, compare):
    run_query(shop.url, "create schema if not exists other")
    run_query(shop.url, "create table if not exists other.item as select 'pen' as name, 0 as stock")
    set_schema = "/* tenant */ set search_path = other"
    read_both_schemas = shop.create_function(SELECT_STOCK, set_schema, SELECT_STOCK)
    assert compare(read_both_schemas, read_both_schemas) == ("match",)
    assert (
        compare(shop.create_function(SELECT_STOCK), shop.create_function(set_schema, SELECT_STOCK))[
            0
        ]
        == "mismatch"
    )
    assert compare(lambda: [[(0,)]], shop.create_function(set_schema, SELECT_STOCK)) == ("match",)
    assert (
        compare(
            shop.create_function(DECREMENT_STOCK, "commit"),
            shop.create_function(set_schema, DECREMENT_STOCK, "commit"),
        )[0]
        == "mismatch"
    )


@parametrize_drivers("psycopg", "psycopg2")
def test_settings_from_before_the_call_are_inherited(shop, compare):
    sql, name = DRIVERS[shop.driver].sql, f"{shop.driver}.tenant"
    with closing(shop.connect()) as connection:
        connection.cursor().execute(sql.SQL(f"set {name} = {{}}").format(sql.Literal("north")))
        select_setting = "select current_setting(%s, true)"
        result = compare(
            lambda _: "north",
            lambda connection: shop.execute(connection, select_setting, name).fetchone()[0],
            connection,
        )
    assert result == ("match",)


STEPS = st.lists(
    st.sampled_from(
        [
            SELECT_STOCK,
            DECREMENT_STOCK,
            (DECREMENT_STOCK[0], 2, "ink"),
            "delete from item where id = 2",
            "commit",
            "rollback",
        ]
    ),
    max_size=4,
)


def test_random_programs_do_not_write_and_match_only_if_equal(create_flow, tmp_path):
    shop, flow = Shop("sqlite3", f"sqlite:///{tmp_path}/shop.db"), create_flow(share=[Shop])

    def run_on_initial_rows(action):
        with closing(sqlite3.connect(**shop.options)) as connection:
            connection.executescript(
                "pragma synchronous = off; delete from item; "
                "insert into item values (1, 'pen', 5), (2, 'ink', 7)"
            )
            return action(), connection.execute("select * from item").fetchall()

    @settings(max_examples=60)
    @given(STEPS, STEPS, st.booleans())
    def check_programs(first, second, is_copy):
        current = shop.create_function(*first, "commit")
        candidate = current if is_copy else shop.create_function(*second, "commit")
        [comparison], rows = run_on_initial_rows(
            lambda: run_suite(flow, current, candidate, [Case()])
        )
        assert rows == run_on_initial_rows(current)[1]
        assert comparison.outcome in (("match",) if is_copy else ("match", "mismatch"))
        if comparison.outcome == "match" and not comparison.reason:
            assert run_on_initial_rows(current) == run_on_initial_rows(candidate)

    check_programs()


@pytest.mark.parametrize("pool_class_name", ["SimpleConnectionPool", "ThreadedConnectionPool"])
def test_psycopg2_pool_checkout_is_blocked(create_flow, postgresql_url, pool_class_name):
    global global_resource

    def check_out_connection():
        global_resource.putconn(global_resource.getconn())

    flow, pools = create_flow(), pytest.importorskip("psycopg2.pool")
    global_resource = getattr(pools, pool_class_name)(1, 2, postgresql_url.replace("+psycopg", ""))
    flow.compare(check_out_connection, check_out_connection)
    assert flow.line["outcome"] == "error" and "effects.database" in flow.line["reason"]
    global_resource.closeall()


@parametrize_drivers("psycopg")
def test_template_query_equals_its_parameterized_form(shop, compare):
    def sell_item(connection, quantity=1):
        table, name = "item", "pen"
        connection.execute(t"update {table:i} set stock = stock - {quantity} where name = {name}")
        return connection.execute(t"select stock from item where name = {name}").fetchall()

    def sell_with_parameters(connection):
        shop.execute(connection, *DECREMENT_STOCK)
        return shop.execute(connection, *SELECT_STOCK).fetchall()

    def read_ink(connection):
        return connection.execute(t"select stock from item where name like {'in%'}").fetchall()

    with closing(shop.connect(autocommit=True)) as connection:
        for pair in (
            (sell_item, sell_item),
            (sell_item, sell_with_parameters),
            (sell_with_parameters, sell_item),
        ):
            assert compare(*pair, connection) == ("match",)
        result = compare(sell_item, partial(sell_item, quantity=2), connection)
        assert result[:2] == ("mismatch", "@.sql.item[0].values.stock.parameters[0]")
        assert compare(lambda _: [(7,)], read_ink, connection) == ("match",)
    assert shop.items == [("pen", 1), ("ink", 7)]


@parametrize_drivers("psycopg")
def test_custom_setting_from_a_template_is_inherited(shop, compare):
    def read_region(connection):
        return connection.execute("select current_setting('template.region', true)").fetchone()

    with closing(shop.connect()) as connection:
        connection.execute(t"select set_config({'template.region'}, {'north'}, false)")
        assert compare(lambda _: ("north",), read_region, connection) == ("match",)


@parametrize_drivers("sqlite3")
def test_template_query_fails_on_a_driver_without_support(shop, compare):
    def read_stock(connection):
        return connection.execute(t"select stock from item where id = 1").fetchall()

    with closing(shop.connect()) as connection:
        assert compare(lambda _: [(5,)], read_stock, connection)[0] != "match"


@parametrize_drivers("sqlite3")
def test_autocommit_write_without_prior_transaction_matches(shop, compare):
    shop.connect = partial(shop.connect, isolation_level=None)
    sell_item = shop.create_function(DECREMENT_STOCK, SELECT_STOCK)
    assert compare(sell_item, sell_item) == ("match",)


@parametrize_drivers("sqlite3")
def test_connection_argument_that_is_closed_before_the_shadow_matches(shop, compare):
    def read_and_close(connection):
        with closing(connection):
            return shop.execute(connection, *SELECT_STOCK).fetchall()

    assert compare(read_and_close, read_and_close, shop.connect()) == ("match",)
