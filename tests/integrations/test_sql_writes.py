"""Classification of statements as reads, and equality of their writes."""

from decimal import Decimal
from pprint import pformat

import pytest
import sqlglot

from shadowflow.integrations.sql.channel import SQL


def build_request(statement, vendor="postgresql"):
    text, *parameters = [statement] if type(statement) is str else statement
    return {
        "sql": text,
        "style": "format" if parameters else None,
        "parameters": [parameters or None],
        "vendor": vendor,
        "database": "shop",
        "scope": (),
        "form": "django",
    }


def get_writes(statement, vendor="postgresql"):
    return [
        (write.target, write.content) for write in SQL.get_writes(build_request(statement, vendor))
    ]


@pytest.mark.parametrize(
    "sql",
    [
        "(select 1) union select 2;",
        "select 'a; delete from t', \"update\" from t -- ; drop table t",
        "select replace(a, 'x', 'y'), t.delete, 1 as insert from t",
        "with x as (select * from t for no key update of t skip locked) select * from x",
        "select $$; commit$$",
        "explain select 1",
        "show create table t",
    ],
)
def test_statement_is_a_read(sql):
    assert SQL.get_writes(build_request(sql)) is None


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (
            "insert into t (a, b) values (1, 'x'), (2, 'y')",
            (
                'INSERT INTO "t" ("b", "a") SELECT * FROM '
                'UNNEST((%s)::varchar[], (%s)::integer[]) RETURNING "t"."id"',
                ["x", "y"],
                [1, 2],
            ),
        ),
        (
            "insert into t (a, b) values (-1.5, default)",
            ("insert into t (a) values (%s::numeric)", Decimal("-1.5")),
        ),
        (
            "update t set a = '100%' where b > 1 and c is null",
            ("update t x set a = '100%%' where (x.c is null) and x.b > %s", 1),
        ),
        ("delete from t where id in (2, 1, 1)", ("delete from t where id = any(%s)", [1, 2])),
        ("update t set a = '{\"x\":1}'::jsonb", ("update t set a = %s", {"$json": '{"x": 1}'})),
        ("TRUNCATE  t", 'truncate "t";'),
        ("call f(1 != 2) /* first */", "call f(1 != 2) /* second */"),
    ],
)
def test_equivalent_statements_have_equal_writes(first, second):
    assert get_writes(first) == get_writes(second)


DISTINCT_WRITES = [
    "delete from t",
    "delete from only t",
    "delete from other.t",
    'delete from "T"',
    "delete from t where a = 1",
    "delete from t where a = '1'",
    "delete from t where a <> 1",
    "delete from t where a not in (1)",
    "delete from t where a = 1 and a = 2",
    "delete from t where a in (1, 2)",
    "delete from t where a = 1 or b = 2",
    "delete from t where a = 1 and b = 2",
    "delete from t where a = b",
    "delete from t where a = 'b'",
    "delete from t where a is null",
    "delete from t where a is not null",
    "delete from t where a = null",
    "delete from t where a < now() - interval '1 day'",
    "delete from t where a < now() - interval '2 day'",
    "delete from t where a ->> 'x' = 'y'",
    "delete from t where a ->> 'z' = 'y'",
    "delete from t where a in (select a from u where b = 1)",
    "delete from t where a in (select a from u where t.b = 1)",
    "delete from t where a in (select a from u where b = 1 limit 1)",
    "delete from t using u where t.a = u.a",
    "update t set a = 1.5",
    "update t set a = 1.5::int",
    "update t set a = default",
    "update t set a = 'default'",
    'update t set a = "default"',
    "update t set a = (b + 1) * 2",
    "update t set a = b + 1 * 2",
    "update t set a = 1, b = 2",
    "update t set (a, b) = (1, 3)",
    "insert into t (a) values (1)",
    "insert into t (a, b) values (1, null)",
    "insert into t (a) values (1) on conflict do nothing",
    "insert into t (a) values (1) on conflict (a) do update set b = 1",
    "insert into t (a) values (1) on conflict (a) do update set b = 2",
    "insert into t (a) select 1 from u",
    "insert into t (b) select 1 from u",
    "insert into t (a) values (1) limit 0",
    "insert into t default values",
]


def deduplicate_by_writes(statements, vendor):
    by_writes = {pformat(get_writes(sql, vendor)): sql for sql in statements}  # sorts dict keys
    return list(by_writes.values())


def test_distinct_statements_have_distinct_writes():
    assert deduplicate_by_writes(DISTINCT_WRITES, "postgresql") == DISTINCT_WRITES


def test_distinct_mysql_statements_have_distinct_writes():
    statements = [
        "insert into t (a) values (1)",
        "insert ignore into t (a) values (1)",
        "replace into t (a) values (1)",
        "insert into t (a) values (1) on duplicate key update a = 2",
        "insert into t set a = 2",
        "delete from t",
        "delete from t limit 1",
        "delete from t order by a limit 1",
        "delete from t /*! where a */",
        "delete from t /*! where b */",
        "delete from t partition (old)",
        "update t join u on t.a = u.a set t.b = 1",
        "update t set a = a + 1, b = a",
        "update t set b = a, a = a + 1",
    ]
    assert deduplicate_by_writes(statements, "mysql") == statements


def test_parser_warnings_are_filtered_only_for_shadowflow(caplog):
    get_writes("vacuum private_table")
    assert not caplog.records
    sqlglot.parse("vacuum application_table")
    assert "application_table" in caplog.text
