"""Statements are equal only if they mean the same, and no literal becomes part of a path."""

import sqlite3
from contextlib import closing
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest
import sqlalchemy
from databases import run_query
from test_sql_writes import build_request, get_writes

from shadowflow.integrations.sql.channel import SQL
from shadowflow.integrations.sql.keywords import is_keyword
from shadowflow.integrations.sql.projection import _parse_query

BULK_INSERT = "insert into t (a) select {} from (values (%s, 0)) as imp_sen(p0, n) order by n"


def describe_statement(statement, vendor):
    request = build_request(statement, vendor)
    if SQL.get_writes(request) is not None:
        return get_writes(statement, vendor)
    query = _parse_query(request)
    return (query.rows_key, query.columns) if query else repr(SQL.get_identity(request))


DIFFERENT_STATEMENTS = {
    "postgresql": [
        ('select "user" from t', "select user from t"),
        ("select t.user from t", "select user from t"),
        ("select a as b from t order by t.b", "select a as b from t order by b"),
        ("select t.a from t x", "select a from t x"),
        ('select "U0" from "t" "U0"', 'select U0 from "t" U0'),
        ('select "U0".a from "t" "U0", "u" u0', 'select U0.a from "t" U0, "u" u0'),
        ('select "T1".a from "T1"', "select T1.a from T1"),
        ("select 'ab'::\"char\"", "select 'ab'::char"),
        ("select interval '1' \"day\"", "select interval '1' day"),
        ("select E'01'", "select B'01'"),
        (("select a from t where b = %s::integer", 1.5), ("select a from t where b = %s", 1.5)),
        (("select a from t where b = %s::varchar", "x"), ("select a from t where b = %s", "x")),
        (("select %s", date(2020, 1, 2)), ("select %s", "2020-01-02")),
        (("select %s", 1.5), ("select %s", Decimal("1.5"))),
        ('delete from t where "current_schema" = 1', "delete from t where current_schema = 1"),
        ("delete from t where t.user = 'a'", "delete from t where user = 'a'"),
        ('update t set "order" = 1', "update t set order = 1"),
        ("update t set a = 1", "update t set t.a = 1"),
        ("update t set a.x = 1", "update t set b.x = 1"),
        ("update t x set a = t.a", "update t x set a = x.a"),
        ("update t set a = t.b from u", "update t set a = b from u"),
        ("update t set a = a / 2::numeric", "update t set a = a / 2"),
        ("update t set a = a * 2::bigint", "update t set a = a * 2"),
        ("update t set a = '1'::text::jsonb", "update t set a = '1'::text"),
        ("update t set a = 1.5::real", "update t set a = 1.5"),
        ("update t set a = 'x'::text", "update t set a = 'x'"),
        ("update t set a = '2020-01-02 10:00'::date", "update t set a = '2020-01-02 10:00'"),
        ((BULK_INSERT.format("p0 + 1"), 1), (BULK_INSERT.format("p0"), 1)),
        (
            ("insert into t (a) select * from unnest(%s::varchar(1)[])", ["ab"]),
            "insert into t (a) values ('ab')",
        ),
    ],
    "sqlite": [
        ('select a from t where b = "x"', "select a from t where b = x"),
        ('delete from t where b = "x"', "delete from t where b = x"),
        ('update t set a = "X"', 'update t set a = "x"'),
        ("update t set a = 1", "update t set t.a = 1"),
        ("update t set a = cast(b as numeric)", "update t set a = cast(b as real)"),
        ("delete from t where a = cast(1 as integer)", "delete from t where a = 1"),
    ],
    "mysql": [
        ("delete from `T`", "delete from t"),
        ("select `current_role` from t", "select current_role from t"),
        ("update t set `key` = 1", "update t set key = 1"),
    ],
}
NOON = datetime(2020, 1, 2, 12, tzinfo=UTC)
EQUIVALENT_STATEMENTS = {
    "postgresql": [
        ('SELECT "t"."a", "t"."order" FROM "t"', 'select a, "order" from t'),
        ('SELECT sum("name") FROM "t" GROUP BY "t"."b"', "select sum(name) from t group by t.b"),
        ('delete from "t" where "t"."user" = 1', 'delete from t where "user" = 1'),
        (("update t set a = a + %s::integer", 1), "update t set a = a + 1"),
        (f"update t set a = '{NOON}'::timestamptz", ("update t set a = %s", NOON)),
        ((BULK_INSERT.format("p0::varchar"), "x"), "insert into t (a) values ('x')"),
        (
            ("insert into t (a) select * from unnest(%s::numeric(5, 2)[])", [Decimal("1.5")]),
            "insert into t (a) values (1.5)",
        ),
    ],
    "sqlite": [
        ('SELECT "t"."a" FROM "t" WHERE "t"."b" = 1', "select a from t where b = 1"),
        ('UPDATE "t" SET "a" = "t"."a" + 1', "update T set A = a + 1"),
    ],
    "mysql": [("UPDATE `t` SET `t`.`A` = `t`.`a` + 1", "update t set a = a + 1")],
}


def parametrize_pairs(pairs_by_vendor):
    cases = [(vendor, *pair) for vendor, pairs in pairs_by_vendor.items() for pair in pairs]
    return pytest.mark.parametrize(("vendor", "first", "second"), cases)


@parametrize_pairs(DIFFERENT_STATEMENTS)
def test_different_statements_are_unequal(vendor, first, second):
    assert describe_statement(first, vendor) != describe_statement(second, vendor)


@parametrize_pairs(EQUIVALENT_STATEMENTS)
def test_equivalent_statements_are_equal(vendor, first, second):
    assert describe_statement(first, vendor) == describe_statement(second, vendor)


def test_keywords_include_those_of_postgresql(postgresql_url):
    sql = "select word from pg_get_keywords() where catcode in ('R', 'T')"
    words = [word for (word,) in run_query(postgresql_url, sql)]
    assert words and [word for word in words if not is_keyword(word, "postgresql")] == []


def test_other_keywords_are_names_in_mariadb_and_sqlite(mariadb_url):
    sql = "select lower(word) from information_schema.keywords"
    words = [word for (word,) in run_query(mariadb_url, sql) if word.isidentifier()]
    engine = sqlalchemy.create_engine(mariadb_url, poolclass=sqlalchemy.NullPool)
    with engine.connect() as mariadb, closing(sqlite3.connect(":memory:")) as sqlite:
        for vendor, execute in ("mysql", mariadb.exec_driver_sql), ("sqlite", sqlite.execute):
            for word in words:
                if not is_keyword(word, vendor):
                    assert execute(f"select {word} from (select 7 as `{word}`) t").fetchone() == (
                        7,
                    )


@pytest.mark.parametrize(
    ("vendor", "condition"),
    [
        ("postgresql", "a like E'4711\\\\_'"),
        ("postgresql", "a like $$4711$$"),
        ("postgresql", "a like U&'4711'"),
        ("postgresql", "a like N'4711'"),
        ("postgresql", "a > X'4711'"),
        ("postgresql", "a ->> 'k4711' = 'x'"),
        ("postgresql", "a -> 4711 is null"),
        ("postgresql", "a #>> '{k4711}' = 'x'"),
        ("postgresql", "a < now() - interval '4711 days'"),
        ("postgresql", "a[4711] > 1"),
        ("postgresql", "a::varchar(4711) > 'x'"),
        ("mysql", "a > 0x4711"),
        ("mysql", "a like _utf8mb4'4711'"),
        ("mysql", "json_extract(a, '$.k4711') > 1"),
        ("mysql", "a < now() - interval 4711 day"),
        ("sqlite", 'a like "k4711"'),
        ("sqlite", "'x' = \"k4711\""),
    ],
)
def test_literal_is_compared_and_is_not_in_a_key(vendor, condition):
    statement = f"delete from t where {condition}"
    [(_, content)] = writes = get_writes(statement, vendor)
    assert not any("471" in key for key in content["where"])
    assert writes != get_writes(statement.replace("4711", "4712"), vendor)


@pytest.mark.parametrize("vendor", ["postgresql", "sqlite"])
@pytest.mark.parametrize("command", ['select "t"."a"', "delete"])
def test_quotes_of_a_table_alias_are_optional(vendor, command):
    text = command + ' from "t" where "t"."a" in (select {0}."a" from "u" {0})'
    quoted, unquoted = (describe_statement(text.format(alias), vendor) for alias in ('"U0"', "U0"))
    assert quoted == unquoted
