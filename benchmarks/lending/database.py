"""Creates the schema, connects each framework to it, and resets and reads the rows."""

import re
import sqlite3
from functools import partial
from pathlib import Path

import psycopg
import sqlalchemy
from django.db import connections

from shadowflow import effects

SCHEMA = Path(__file__).with_name("schema.sql").read_text()
SEED = Path(__file__).with_name("seed.sql").read_text()
TABLES = re.findall(r"CREATE TABLE (\w+)", SCHEMA)
SCHEMA_TERMS = {  # PostgreSQL's term, and SQLite's
    "serial": ("serial", "integer"),
    "json": ("jsonb", "text"),
    "uuid": ("uuid", "char(32)"),
    "timestamp": ("timestamptz", "datetime"),
    "now": ("now()", "CURRENT_TIMESTAMP"),
}
# Timestamps and UUIDs that vary between runs. The seed's are in 2020, or start with zeros.
GENERATED_VALUE = re.compile(r"(?!2020)\d{4}-\d\d-\d\d \d\d:.*|(?!0{8})[0-9a-f-]{32,36}")


def connect_sqlite(path):
    connection = sqlite3.connect(path)
    connection.execute("PRAGMA foreign_keys = ON")
    return connection


def format_value(value):
    return "<generated>" if GENERATED_VALUE.fullmatch(str(value)) else repr(value)


class Database:
    """Django's default alias, `engine` and `connect` all lead to the database at `url`."""

    def __init__(self, url):
        self.engine = sqlalchemy.create_engine(url)
        url, is_sqlite = self.engine.url, self.engine.name == "sqlite"
        self._reset_script = "".join(f"DELETE FROM {table};" for table in reversed(TABLES))
        if is_sqlite:
            connect = partial(connect_sqlite, url.database)
            self._connection = sqlite3.connect(url.database, autocommit=True)
            self._run_script = self._connection.executescript
            self._run_script("PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF")
        else:
            connect = partial(psycopg.connect, str(url.set(drivername="postgresql")))
            self._connection = connect(autocommit=True)
            self._run_script = self._connection.execute
            self._reset_script += (
                "SELECT setval(oid, 1, FALSE) FROM pg_class WHERE relkind = 'S';"  # sequences
            )
        terms = {name: choices[is_sqlite] for name, choices in SCHEMA_TERMS.items()}
        self._run_script(SCHEMA.format_map(terms))
        self.connect = effects.database(connect)
        del connections["default"]  # The next access creates a wrapper for the new `ENGINE`.
        connections.settings["default"].update(
            ENGINE=f"django.db.backends.{'sqlite3' if is_sqlite else 'postgresql'}",
            NAME=url.database,
            USER=url.username or "",
            HOST=url.host or "",
            PORT=url.port or "",
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        connections.close_all()
        self.engine.dispose()
        self._connection.close()

    def reset_rows(self):
        self._run_script(f"BEGIN; {self._reset_script} {SEED} COMMIT;")

    def read_rows(self):
        return {
            table: sorted(
                [format_value(value) for value in row]
                for row in self._connection.execute(f"SELECT * FROM {table}")
            )
            for table in TABLES
        }
