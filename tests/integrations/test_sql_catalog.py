"""Stale reads, dependencies between tables, and database functions with side effects."""

import json
from contextlib import closing

import pytest
import test_database_drivers
from databases import Comparer, capture_statements, run_query
from test_database_drivers import Shop, parametrize_drivers

from shadowflow import NoopEncryptionService, effects
from shadowflow.integrations.sql import catalog
from shadowflow.testing import load_cases, run_suite

shop = test_database_drivers.shop  # a fixture
MATCH, UNCOMPARABLE = ("match",), ("uncomparable",)
SELL = "update item set stock = stock - 1"
COUNT = "select count(*) from item"
OTHER_COUNT = "select count(id) from item"
INSERT_NOTE = "insert into note (body) values ('a')"
COUNT_NOTES = "select count(*) from note"


@pytest.fixture
def compare(create_flow):
    return Comparer(create_flow, share=[Shop])


@pytest.fixture
def schema(shop):
    """Yields a function that creates a database object, which is dropped after the test."""
    drop_statements = []

    def create_object(kind, name, definition):
        run_query(shop.url, f"create {kind} {name} {definition}")
        if kind != "trigger":
            drop_statements.append(f"drop {kind} {name}")

    catalog._get_cached_entries.cache_clear()
    create_object("table", "note", "(body varchar(9), item_id int)")
    yield create_object
    for statement in reversed(drop_statements):
        run_query(shop.url, statement + " cascade" * shop.driver.startswith("psycopg"))
    catalog._get_cached_entries.cache_clear()


@pytest.fixture
def compare_steps(shop, schema, compare):
    """Both sides return None, so only a stale read or a write can decide the outcome."""

    def create_function(steps):
        function = shop.create_function(*steps)
        return lambda: function() and None

    def run(current, candidate):
        return compare(create_function([COUNT, *current]), create_function([COUNT, *candidate]))

    return run


def test_real_read_agrees_only_after_the_same_committed_writes(compare_steps, compare):
    assert compare_steps([SELL, "commit"], [SELL, OTHER_COUNT, "commit"]) == MATCH
    assert compare_steps([SELL, "commit"], [COUNT_NOTES, SELL, "commit"]) == MATCH
    assert compare_steps([SELL, "rollback"], [SELL, "rollback", OTHER_COUNT]) == MATCH
    assert compare_steps([SELL, "commit"], [OTHER_COUNT, SELL, "commit"]) == UNCOMPARABLE
    assert "not recorded" in compare.flow.line["reason"]
    assert compare_steps([SELL, "rollback"], [SELL, OTHER_COUNT, "rollback"]) == UNCOMPARABLE
    retry = [SELL, "rollback", SELL, "commit"]
    assert compare_steps(retry, [SELL, OTHER_COUNT, *retry[1:]]) == UNCOMPARABLE


def test_read_of_rolled_back_write_does_not_match_a_function_without_io(shop, compare):
    function = shop.create_function(SELL, "select max(stock) from item", "rollback")
    assert compare(lambda: 7, lambda: function()[0][0][0]) == UNCOMPARABLE


@parametrize_drivers("psycopg", "pymysql")
def test_uncommitted_write_is_visible_only_through_a_borrowed_connection(shop, compare):
    def create_function(query):
        return lambda db: shop.execute(db, SELL) and shop.execute(db, query).fetchone()[0]

    functions = create_function(COUNT), create_function(OTHER_COUNT)
    with closing(shop.connect()) as db:
        assert compare(*functions, db) == UNCOMPARABLE
        [comparison] = run_suite(compare.flow, *functions, [db])
        assert comparison.outcome == "match"


@parametrize_drivers("sqlite3")
def test_stored_case_fails_closed(shop, schema, create_flow, tmp_path):
    def create_function(*steps):
        function = shop.create_function(*steps, "commit")
        return lambda: function() and None

    def replay_case(*steps):
        candidate, cases = create_function(*steps), load_cases(case_path)
        [comparison] = run_suite(flow, current, candidate, cases, live_reads=True)
        return comparison.outcome

    flow = create_flow(encryption=NoopEncryptionService(), capture_inputs=True)
    current, case_path = create_function(COUNT_NOTES, SELL), tmp_path / "cases.jsonl"
    flow.compare(current, lambda: 1)
    case_path.write_text(json.dumps(flow.payload))
    assert replay_case(SELL, COUNT_NOTES) == "match"
    assert replay_case(COUNT_NOTES, SELL, COUNT) == "uncomparable"
    run_query(shop.url, "alter table note rename to old_note")
    assert replay_case(COUNT_NOTES, SELL) == "match"
    assert replay_case(SELL, COUNT_NOTES) != "match"
    run_query(shop.url, "alter table old_note rename to note")


def test_view_depends_on_every_table(compare_steps, schema):
    schema("view", "total", "as select sum(stock) as n from item")
    query = "select n from total"
    assert compare_steps([SELL, "commit"], [query, SELL, "commit"]) == UNCOMPARABLE
    assert compare_steps([SELL, query, "commit"], [query, SELL, "commit"]) == UNCOMPARABLE
    assert compare_steps([query, SELL, "commit"], [SELL, query, "commit"]) == MATCH


def test_trigger_affects_every_table(compare_steps, schema, shop):
    if shop.driver.startswith("psycopg"):
        body = f"$$ begin {SELL}; return new; end $$"
        schema("function", "sell()", f"returns trigger language plpgsql as {body}")
        action = "execute function sell()"
    else:
        action = f"begin {SELL}; end"
    schema("trigger", "on_note", f"after insert on note for each row {action}")
    query = "select stock from item"
    for step in query, SELL:
        steps = [INSERT_NOTE, step, "commit"], [step, INSERT_NOTE, "commit"]
        assert compare_steps(*steps) == UNCOMPARABLE


@pytest.mark.parametrize(("action", "expected"), [("cascade", UNCOMPARABLE), ("restrict", MATCH)])
def test_cascading_foreign_key_affects_its_descendants(compare_steps, schema, action, expected):
    key = "(id int primary key, foreign key (id) references {} (id) on delete {})"
    schema("table", "part", key.format("item", "cascade"))
    schema("table", "screw", key.format("part", action))
    query, delete = "select id from screw", "delete from item where id = 2"
    assert compare_steps([delete, query, "commit"], [query, delete, "commit"]) == expected


@pytest.mark.parametrize(
    ("write", "expected"),
    [
        (INSERT_NOTE, MATCH),
        ("insert into note (item_id) select stock from item", UNCOMPARABLE),
        ("update note set item_id = (select max(stock) from item)", UNCOMPARABLE),
    ],
)
def test_write_is_ordered_among_writes_to_tables_that_it_reads(compare_steps, write, expected):
    assert compare_steps([SELL, write, "commit"], [write, SELL, "commit"]) == expected


@parametrize_drivers("psycopg", "pymysql")
def test_catalog_is_queried_only_on_a_difference_and_expires(compare_steps, shop, monkeypatch):
    def count_queries(current, candidate, now):
        monkeypatch.setattr(catalog, "monotonic", lambda: now)
        with capture_statements(shop.url) as received:
            assert compare_steps(current, candidate) == MATCH
        return len([sql for sql in received if "READ ONLY" in sql])

    steps = [COUNT_NOTES, SELL, COUNT_NOTES, INSERT_NOTE, "commit"]
    assert count_queries(steps, steps, 0) == 0
    moved = [COUNT_NOTES, SELL, "commit"], [SELL, COUNT_NOTES, "commit"]
    times = 0, 1, catalog.MAX_AGE_SECONDS
    assert [count_queries(*moved, now) for now in times] == [1, 0, 1]


@parametrize_drivers("psycopg")
def test_unreachable_catalog_fails_closed(shop, schema, compare):
    pending = [shop.connect.func.__wrapped__(**shop.options)]
    connect = effects.database(lambda: pending.pop())

    def create_function(*steps):
        return lambda db: [db.execute(step) for step in steps] and db.commit()

    with closing(connect()) as db:
        functions = create_function(COUNT_NOTES, SELL), create_function(SELL, COUNT_NOTES)
        assert compare(*functions, db) == UNCOMPARABLE
    assert "catalog" in compare.flow.line["reason"]


@parametrize_drivers("sqlite3")
def test_application_defined_function_depends_on_every_table(shop, schema, compare):
    def create_function(query):
        def run_steps(db):
            db.execute(query).fetchall(), db.execute(SELL), db.commit()

        return run_steps

    with closing(shop.connect()) as db:
        db.create_function("get_total", 0, int)
        current = create_function("select 1")
        assert compare(current, create_function("select hex(1)"), db) == MATCH
        assert compare(current, create_function("select get_total()"), db) == UNCOMPARABLE


@parametrize_drivers("psycopg", "psycopg2")
def test_postgresql_function_with_side_effects_is_not_called(compare_steps, schema, shop, compare):
    emit = "pg_logical_emit_message(false, 'outbox', 'text')"
    schema("function", "emit()", f"returns pg_lsn language sql as $$ select {emit} $$")
    schema("function", "stable_emit()", "returns pg_lsn stable language sql return emit()")
    schema("view", "emitter", "as select emit()")
    schema("view", "outer_emitter", "as select * from emitter")
    queries = [
        emit,
        f"pg_catalog.{emit}",
        '"emit" /**/ ()',
        "stable_emit()",
        "* from outer_emitter",
    ]
    with capture_statements(shop.url) as received:
        for query in queries:
            assert compare_steps([], [f"select {query}"]) == UNCOMPARABLE
            assert "STABLE" in compare.flow.line["reason"]
    assert not [sql for sql in received if sql.startswith("select") and "emit" in sql]
    assert compare_steps(["select emit()"], ["select emit()"]) == MATCH


@parametrize_drivers("psycopg")
def test_harmless_postgresql_functions_are_called(compare_steps, schema):
    schema("function", "count_items()", f"returns bigint stable language sql return ({COUNT})")
    builtins = "select random(), clock_timestamp(), gen_random_uuid(), md5('emit()')"
    assert compare_steps([SELL, "commit"], [builtins, SELL, "commit"]) == MATCH
    assert compare_steps([SELL, "commit"], [SELL, "select count_items()", "commit"]) == MATCH
    assert compare_steps([SELL, "commit"], ["select count_items()", SELL, "commit"]) == UNCOMPARABLE


@parametrize_drivers("pymysql")
@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("find_in_set('a', 'a'), inet_aton('127.0.0.1'), if(1, 2, 3), date(now())", MATCH),
        ("group_concat(name), cast(1 as decimal(3)), year(now()), trim('a') from item", MATCH),
        ("row_number() over (order by id), substring(name, 1), adddate(now(), 1) from item", MATCH),
        ("st_astext(point(1, 1)), json_extract('1', '$'), char(65), concat_ws('', 1)", MATCH),
        ("declared()", MATCH),
        ("undeclared()", UNCOMPARABLE),
        ("unlisted_function()", UNCOMPARABLE),
        ("* from locker", UNCOMPARABLE),
    ],
)
def test_mysql_function_must_be_built_in_or_declared(compare_steps, schema, query, expected):
    schema("function", "declared", f"() returns int reads sql data return ({COUNT})")
    schema("function", "undeclared", "() returns int return 1")
    schema("view", "locker", "as select get_lock('a', 0) as n")
    assert compare_steps([], [f"select {query}"]) == expected
