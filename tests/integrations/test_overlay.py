"""A flow that has needed it compares net row changes, against a snapshot from before the call."""

import sqlite3
import threading
from contextlib import closing, suppress
from functools import partial

import psycopg
import psycopg2
import pymysql
import pytest
from databases import count_other_connections, run_pgbouncer, run_query
from sqlalchemy import make_url
from support import wait_until

import shadowflow
from shadowflow import effects
from shadowflow.integrations.sql.overlay import connections, pins
from shadowflow.testing import capture

SCHEMA = """
DROP VIEW IF EXISTS occupancy; DROP TABLE IF EXISTS guest; DROP TABLE IF EXISTS room;
CREATE TABLE room (id {id}, name varchar(9) NOT NULL UNIQUE, beds int DEFAULT 2 CHECK (beds >= 0));
CREATE TABLE guest (id {id}, room_id int REFERENCES room (id) ON DELETE CASCADE, nights int);
CREATE VIEW occupancy AS SELECT room.id, name, count(guest.id) AS guests
    FROM room LEFT JOIN guest ON room_id = room.id GROUP BY room.id;
INSERT INTO room (name, beds) VALUES ('attic', 1), ('loft', 3);
INSERT INTO guest (room_id, nights) VALUES (1, 4), (2, 5), (2, 6)
"""
ADD_BED = "UPDATE room SET beds = beds + 1 WHERE id = 1"
SET_BEDS = "UPDATE room SET beds = 2 WHERE name = 'attic'"
MATCH = "match", (), ("statements_differ",)


class Hotel:
    def __init__(self, create_flow, driver, url):
        self.create_flow, self.driver, self.url = create_flow, driver, make_url(url)
        self.connect = effects.database(self.open_connection)

    def open_connection(self):
        url = self.url
        if self.driver is sqlite3:
            connection = sqlite3.connect(url.database)
            connection.execute("PRAGMA foreign_keys = ON")
            return connection
        return self.driver.connect(
            host=url.host, port=url.port, user=url.username, **self.name_option(url.database)
        )

    def name_option(self, name):
        return {"database" if self.driver is pymysql else "dbname": name}

    def execute(self, script):
        with closing(self.open_connection()) as connection:
            return run_program(script, connection)

    def reset(self):
        key = "integer PRIMARY KEY" if self.driver is sqlite3 else "serial PRIMARY KEY"
        schema = SCHEMA.format(id=key)
        if self.driver is pymysql:
            schema = schema.replace("REFERENCES room (id) ON DELETE CASCADE", "")
        self.execute(schema)

    def call(self, flow, current, candidate, prepare=""):
        """Returns the verdict of one call on the seed rows. A string is a program of statements."""
        self.reset()
        self.execute(prepare)
        functions = [
            partial(run_program, item) if type(item) is str else item
            for item in (current, candidate)
        ]
        with closing(self.connect()) as connection:
            flow.compare(*functions, connection)
        assert flow.wait(30)
        comparison = flow.comparisons[-1]
        self.reason = comparison.reason
        return comparison.outcome, comparison.paths, comparison.warnings

    def create_pinning_flow(self, **options):
        flow = self.create_flow(**options)
        assert self.call(flow, ADD_BED, SET_BEDS)[0] == "mismatch"
        return flow

    def compare(self, current, candidate, prepare="", **options):
        return self.call(self.create_pinning_flow(**options), current, candidate, prepare)


def run_program(script, connection):
    """Returns the rows of the last statement that has any. `try` catches a constraint's error."""
    result, cursor = None, connection.cursor()
    for statement in filter(None, map(str.strip, script.split(";"))):
        errors = sqlite3.IntegrityError, psycopg.IntegrityError, psycopg2.IntegrityError
        with suppress(*errors * statement.startswith("try ")):
            cursor.execute(statement.removeprefix("try "))
            result = list(cursor.fetchall()) if cursor.description else result
    connection.commit()
    return result


@pytest.fixture
def create_hotel(create_flow, request, tmp_path, monkeypatch):
    def create(driver, url=None, journal_mode="WAL"):
        fixture_name = "mariadb_url" if driver is pymysql else "postgresql_url"
        is_sqlite = driver is sqlite3
        url = url or (
            f"sqlite:///{tmp_path}/db" if is_sqlite else request.getfixturevalue(fixture_name)
        )
        hotel = Hotel(create_flow, driver, url)
        if is_sqlite:
            hotel.execute(f"PRAGMA journal_mode = {journal_mode}")
        return hotel

    # On a busy machine, a server may not have responded by the first commit.
    is_pinned = connections.SnapshotConnection.is_pinned
    monkeypatch.setattr(
        connections.SnapshotConnection, "is_pinned", lambda self, _: is_pinned(self, 30)
    )
    return create


@pytest.fixture(params=[psycopg, psycopg2, sqlite3], ids=lambda driver: driver.__name__)
def hotel(request, create_hotel):
    return create_hotel(request.param)


@pytest.mark.parametrize(
    ("current", "candidate"),
    [
        (ADD_BED, SET_BEDS),
        (
            f"{ADD_BED}; SELECT beds FROM room ORDER BY id",
            f"{SET_BEDS}; SELECT (beds) FROM room ORDER BY id",
        ),
        (
            "DELETE FROM guest WHERE room_id = 2; DELETE FROM room WHERE id = 2; SELECT 1",
            "DELETE FROM room WHERE beds > 2; SELECT count(*) FROM guest",
        ),
        (
            "INSERT INTO room (name, beds) VALUES ('den', 2) RETURNING id",
            "INSERT INTO room (name) SELECT 'den'; SELECT max(id) FROM room",
        ),
        (
            "UPDATE room SET beds = 8 WHERE id = 2",
            "INSERT INTO room (name, beds) VALUES ('loft', 5) "
            "ON CONFLICT (name) DO UPDATE SET beds = room.beds + excluded.beds",
        ),
        (
            "UPDATE guest SET nights = 3 WHERE id IN (2, 3); SELECT 2",
            "UPDATE guest SET room_id = 1; SAVEPOINT a; DELETE FROM room; ROLLBACK TO a; "
            "UPDATE guest SET room_id = 2, nights = beds FROM room "
            "WHERE room.id = 2 AND guest.id > 1; "
            "SELECT guests FROM occupancy WHERE id = 2",
        ),
        *(
            (ADD_BED, f"{ADD_BED}; SAVEPOINT a; try {violation}; ROLLBACK TO a; {SET_BEDS}")
            for violation in (
                "INSERT INTO room (name) VALUES ('loft')",
                "INSERT INTO room (name) VALUES (NULL)",
                "UPDATE room SET beds = -1",
                "UPDATE guest SET room_id = 9",
            )
        ),
    ],
)
def test_equal_row_changes_match(hotel, current, candidate):
    assert hotel.compare(current, candidate) == MATCH, hotel.reason


@pytest.mark.parametrize(
    ("current", "candidate", "path"),
    [
        (ADD_BED, "UPDATE room SET beds = 3 WHERE id = 1", "@.sql.room[0].values.beds"),
        (ADD_BED, "UPDATE room SET beds = 2", "@.sql.room[1]"),
        (
            "UPDATE room SET beds = 3 WHERE id = 2; SELECT 1",
            "SELECT 1; DELETE FROM guest WHERE id = 1",
            "@.sql.guest[0]",
        ),
        (f"{ADD_BED}; SELECT 2", f"SELECT beds FROM room WHERE id = 1; {ADD_BED}", "$[0][0]"),
    ],
)
def test_different_rows_have_a_path(hotel, current, candidate, path):
    assert hotel.compare(current, candidate) == ("mismatch", (path,), ())


def test_write_that_the_server_would_reject_never_matches(hotel):
    for statement in (
        "UPDATE room SET beds = 2, floor = 1 WHERE id = 1",
        "UPDATE room SET name = 'loft'",
    ):
        assert hotel.compare(ADD_BED, f"{statement}; {SET_BEDS}")[0] in ("error", "mismatch")


def test_release_of_the_outermost_savepoint_commits_on_sqlite(create_hotel):
    hotel, released = create_hotel(sqlite3), f"SAVEPOINT a; {ADD_BED}; RELEASE a"
    assert hotel.call(hotel.create_flow(), released, released) == ("match", (), ())
    assert hotel.compare(f"{ADD_BED}; ROLLBACK", f"{released}; BEGIN; ROLLBACK")[0] == "mismatch"
    assert hotel.compare(SET_BEDS, f"{released}; BEGIN; ROLLBACK") == MATCH


@pytest.mark.parametrize(
    ("column", "current_value", "candidate_value"),
    [
        ("json", "NULL", "'null'"),
        ("jsonb", "'0.1'", "'0.10000000000000000001'"),
        ("interval", "'1 month'", "'30 days'"),
        ("bed_count", "NULL", "DEFAULT"),
    ],
)
def test_values_differ_as_they_are_stored(create_hotel, column, current_value, candidate_value):
    prepare = (
        "DROP DOMAIN IF EXISTS bed_count; CREATE DOMAIN bed_count AS int DEFAULT 5; "
        f"ALTER TABLE room ADD extra {column}"
    )
    programs = [
        f"UPDATE room SET beds = 7, extra = {value} WHERE id = 1"
        for value in (current_value, candidate_value)
    ]
    outcome, paths, _ = create_hotel(psycopg).compare(*programs, prepare)
    assert (outcome, paths) == ("mismatch", ("@.sql.room[0].values.extra",))


def test_generated_defaults_are_equal_on_both_sides(create_hotel):
    prepare = (
        "ALTER TABLE room ADD token uuid DEFAULT gen_random_uuid(), "
        "ADD created timestamptz DEFAULT statement_timestamp()"
    )
    insert = "INSERT INTO room (name) VALUES ('den') RETURNING token"
    hotel = create_hotel(psycopg)
    assert hotel.compare(f"{ADD_BED}; {insert}", f"{SET_BEDS}; {insert}", prepare)[0] == "ignored"


def test_sqlite_function_of_the_application_is_called_once(create_hotel):
    def notify_and_update(statement, connection):
        connection.create_function("notify", 0, partial(notifications.append, 1))
        run_program(f"{statement} AND notify() IS NULL", connection)

    hotel, notifications = create_hotel(sqlite3), []
    functions = partial(notify_and_update, ADD_BED), partial(notify_and_update, SET_BEDS)
    assert hotel.compare(*functions, share=[notifications])[0] == "mismatch"
    assert notifications == [1]


def test_sqlite_file_is_closed_between_calls(create_hotel):
    hotel = create_hotel(sqlite3)
    assert hotel.compare(ADD_BED, SET_BEDS) == MATCH
    assert hotel.execute("PRAGMA journal_mode = DELETE") == [("delete",)]


def test_checkpoint_does_not_wait_for_its_own_call(create_hotel):
    def checkpoint(connection):
        run_program(ADD_BED, connection)
        results.append(run_program("PRAGMA wal_checkpoint(TRUNCATE)", connection))

    results = []
    create_hotel(sqlite3).compare(checkpoint, ADD_BED)
    assert results == [[(0, 0, 0)]]


def test_ignore_applies_to_row_changes(hotel):
    candidate = "UPDATE room SET beds = 2, name = 'top' WHERE beds = 1"
    assert hotel.compare(ADD_BED, candidate, ignore=["@.sql.room[*].values.name"])[0] == "ignored"


def test_new_read_sees_the_state_before_the_call_on_mariadb(create_hotel):
    hotel = create_hotel(pymysql)
    current = f"SELECT beds FROM room WHERE id = 1; {ADD_BED}"
    assert hotel.compare(current, f"SELECT min(beds) FROM room; {ADD_BED}") == ("match", (), ())
    assert hotel.compare(current, f"SELECT min(beds) - 1 FROM room; {ADD_BED}")[0] == "mismatch"
    assert hotel.compare(ADD_BED, SET_BEDS)[0] == "mismatch"
    assert "only on PostgreSQL and SQLite" in hotel.reason


def test_trigger_falls_back_to_statements(create_hotel):
    hotel = create_hotel(psycopg)
    trigger = (
        "CREATE TRIGGER unchanged BEFORE UPDATE ON room "
        "FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger()"
    )
    assert hotel.compare(ADD_BED, SET_BEDS, trigger)[0] == "mismatch"
    assert "a written table has a trigger" in hotel.reason


def test_late_pin_is_not_used(create_hotel, monkeypatch):
    hotel = create_hotel(psycopg)
    flow = hotel.create_pinning_flow()
    monkeypatch.setattr(connections.SnapshotConnection, "is_pinned", lambda _, timeout: timeout > 0)
    assert hotel.call(flow, ADD_BED, SET_BEDS)[0] == "mismatch"
    assert "not pinned before the first commit" in hotel.reason


def test_snapshot_that_lacks_a_concurrent_write_is_not_used(hotel):
    def add_bed(connection):
        connection.cursor().execute("SELECT 1")
        with shadowflow._context.suppress_instrumentation():
            hotel.execute("UPDATE guest SET nights = 9")
        return run_program(f"SELECT nights FROM guest; {ADD_BED}", connection)

    assert hotel.compare(add_bed, f"SELECT nights FROM guest; {SET_BEDS}")[0] != "match"
    assert "concurrent write" in hotel.reason


def test_snapshot_that_lacks_the_callers_write_is_not_used(hotel):
    flow = hotel.create_pinning_flow()
    hotel.reset()
    with closing(hotel.connect()) as connection:
        connection.cursor().execute("UPDATE room SET beds = 7")
        flow.compare(partial(run_program, ADD_BED), partial(run_program, SET_BEDS), connection)
    assert flow.outcomes == ["mismatch"] * 2
    assert "earlier write" in flow.comparisons[-1].reason


def test_alter_table_does_not_wait_and_its_rewrite_is_detected(create_hotel):
    hotel, has_read, is_altered = create_hotel(psycopg), threading.Event(), threading.Event()

    def set_beds(connection):
        run_program("SELECT max(beds) FROM room", connection)
        has_read.set()
        is_altered.wait(30)
        run_program("UPDATE room SET beds = 5", connection)

    flow = hotel.create_pinning_flow()
    with closing(hotel.connect()) as connection:
        flow.compare(partial(run_program, "UPDATE room SET beds = beds"), set_beds, connection)
    assert has_read.wait(30)
    hotel.execute("SET lock_timeout = '5s'; ALTER TABLE room ALTER beds TYPE bigint")
    is_altered.set()
    assert flow.outcomes[-1] == "uncomparable"
    assert "rewritten" in flow.comparisons[-1].reason


def test_no_snapshot_is_pinned_where_it_could_block_live_code(create_hotel, postgresql_url):
    with run_pgbouncer(postgresql_url) as url:
        pooled, unlogged = create_hotel(psycopg, url), create_hotel(sqlite3, journal_mode="DELETE")
        for hotel, cause in (pooled, "pooler"), (unlogged, "WAL"):
            assert hotel.compare(ADD_BED, SET_BEDS)[0] == "mismatch"
            assert cause in hotel.reason


def test_snapshot_ends_with_a_failed_call_or_at_its_deadline(
    create_hotel, postgresql_url, monkeypatch
):
    def has_no_snapshot():
        query = "SELECT 1 FROM pg_stat_activity WHERE state = 'idle in transaction'"
        return not run_query(postgresql_url, query)

    hotel = create_hotel(psycopg)
    flow = hotel.create_pinning_flow()
    with pytest.raises(ZeroDivisionError):
        flow.compare(lambda: 1 / 0, int)
    wait_until(has_no_snapshot)
    monkeypatch.setattr(pins, "MAX_SNAPSHOT_SECONDS", 0)
    assert flow.compare(lambda: wait_until(has_no_snapshot), int)


def test_connection_is_kept_only_once_needed_and_within_the_limit(create_hotel, postgresql_url):
    shadowflow.configure(db_connections=1)
    hotel = create_hotel(psycopg)
    assert hotel.call(hotel.create_flow(), ADD_BED, ADD_BED)[0] == "match"
    wait_until(lambda: count_other_connections(postgresql_url) == 0)
    flow = hotel.create_pinning_flow()
    wait_until(lambda: count_other_connections(postgresql_url) == 1)
    assert hotel.call(flow, ADD_BED, SET_BEDS) == MATCH
    # Another flow's read takes the idle connection's slot.
    assert hotel.call(hotel.create_flow(), "SELECT 1", "SELECT 2 - 1")[0] == "match"
    wait_until(lambda: count_other_connections(postgresql_url) == 0)


def test_connection_that_the_server_closed_is_replaced(create_hotel):
    hotel = create_hotel(psycopg)
    flow = hotel.create_pinning_flow()
    hotel.execute(
        "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
        "WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
    )
    assert [hotel.call(flow, ADD_BED, SET_BEDS)[0] for _ in range(2)] == ["mismatch", "match"]


def test_captured_calls_use_snapshots_too(hotel):
    flow = hotel.create_flow()
    with capture(flow):
        assert [hotel.call(flow, ADD_BED, SET_BEDS)[0] for _ in range(2)] == ["mismatch", "match"]
