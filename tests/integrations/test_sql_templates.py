"""A template string query is recorded, replayed and compared like one with `%s` parameters."""

import psycopg
import pytest
from databases import Comparer, run_query
from psycopg import sql

from shadowflow import effects
from shadowflow.integrations.sql.parameters import expand_template

CONDITION = t"id = {7} and name like {'a%':l}"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (t"select 5 % 2, '%%'", ("select 5 % 2, '%%'", None)),
        (t"select {5} % {2}", ("select %s %% %s", [5, 2])),
        (t"select {1:s}, {2:b}, {3:t}", ("select %s, %b, %t", [1, 2, 3])),
        (t"select {'a%':i}, {sql.Identifier('t', 'b'):i}", ('select "a%", "t"."b"', None)),
        (
            t"select {sql.Literal('a'):l}, {sql.SQL('5 % 2'):q}, {1}",
            ("select 'a', 5 %% 2, %s", [1]),
        ),
        (
            t"select {1} where {CONDITION:q}",
            ("select %s where id = %s and name like 'a%%'", [1, 7]),
        ),
    ],
)
def test_template_expands_to_placeholders(template, expected):
    assert expand_template(template, None) == expected


def test_other_statements_are_unchanged():
    assert expand_template("select %s", (1,)) == ("select %s", (1,))


@pytest.fixture
def compare(create_flow):
    return Comparer(create_flow)


@pytest.fixture
def connection(postgresql_url):
    run_query(postgresql_url, "create table note (id serial primary key, body text)")
    connect = effects.database(psycopg.connect)
    with connect(postgresql_url.replace("+psycopg", ""), autocommit=True) as connection:
        yield connection
    run_query(postgresql_url, "drop table note")


def create_executor(*args):
    return lambda connection: connection.execute(*args).fetchall()


def test_read_is_replayed(compare, connection):
    run_with_template = create_executor(t"select {7}::int % 4, random()")
    run_with_parameters = create_executor("select %s::int %% 4, random()", [7])
    assert compare(run_with_template, run_with_parameters, connection) == ("match",)
    assert compare(run_with_parameters, run_with_template, connection) == ("match",)


def test_unrecorded_read_is_sent_with_its_values(compare, connection):
    candidate = create_executor(t"select {7}::int % {4:l}")
    assert compare(lambda _: [(3,)], candidate, connection) == ("match",)


def test_write_is_compared_and_sent_once(compare, connection, postgresql_url):
    run_with_template = create_executor(
        t"insert into {'note':i} (body) values ({'a'}) returning id"
    )
    run_with_parameters = create_executor("insert into note (body) values (%s) returning id", ["a"])
    assert compare(run_with_template, run_with_parameters, connection) == ("match",)
    assert compare(run_with_parameters, run_with_template, connection) == ("match",)
    assert run_query(postgresql_url, "select body from note") == [("a",), ("a",)]


@pytest.mark.parametrize("format_spec", ["s", "l"])
def test_different_value_is_a_mismatch_and_is_not_logged(create_flow, connection, format_spec):
    current, candidate = (
        create_executor(t"insert into note (body) values ({body:{format_spec}}) returning id")
        for body in ("secret one", "secret two")
    )
    flow = create_flow()
    flow.compare(current, candidate, connection)
    assert (flow.line["outcome"], flow.line["paths"]) == ("mismatch", ["@.sql.note[0].values.body"])
    assert "secret" not in repr(flow.lines)


def test_driver_receives_the_original_template(compare, connection):
    template, received = t"select {7}::int", []

    class SpyCursor(psycopg.Cursor):
        def execute(self, query, *args, **kwargs):
            received.append(query)
            return super().execute(query, *args, **kwargs)

    def select_rows(connection):
        return connection.cursor().execute(template).fetchall()

    connection.cursor_factory = SpyCursor
    assert compare(select_rows, select_rows, connection) == ("match",)
    assert received.count(template) == 1


@pytest.mark.parametrize(
    "args",
    [
        [t"select {7!r}"],
        [t"select {7:x}"],
        [t"select {7:i}"],
        [t"select {7:q}"],
        [t"select {t'7'}"],
        [t"select {sql.Literal(7)}"],
        [t"select {7}", [7]],
    ],
)
def test_invalid_template_raises_the_drivers_error(create_flow, connection, args):
    valid, invalid = create_executor("select %s", [7]), create_executor(*args)
    with pytest.raises((TypeError, psycopg.ProgrammingError)) as expected:
        invalid(connection)
    flow = create_flow()
    flow.compare(valid, invalid, connection)
    assert (flow.line["outcome"], flow.line["error_type"]) == ("error", expected.typename)
    with pytest.raises(expected.type) as actual:
        create_flow().compare(invalid, valid, connection)
    assert str(actual.value) == str(expected.value)
