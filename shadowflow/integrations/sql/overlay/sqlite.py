"""SQLite: each side really runs its statements, on an in-memory copy of the snapshot."""

import re
import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from typing import TYPE_CHECKING, Any

from ...._context import ShadowRun
from ..statements import Request, Response, parse_request
from .base import MAX_CHANGED_ROWS, TOO_MANY_ROWS, ConstraintError, Overlay, Row, RowChange
from .connections import SnapshotConnection, UnsupportedError, open_private_connection

if TYPE_CHECKING:
    from ..shadow_connection import ShadowConnection

MAX_DATABASE_BYTES = 64 * 2**20
_WRITE_KEYWORDS = ("insert", "update", "delete", "replace", "with")
_WRITE_ACTIONS = (sqlite3.SQLITE_INSERT, sqlite3.SQLITE_UPDATE, sqlite3.SQLITE_DELETE)
_ORM_FUNCTION = re.compile(
    r"django_\w+|regexp|any_value|bit_?(and|or|xor)|cot|floor|[lr]pad|md5|rand|repeat|reverse"
    r"|sha\d+|sign|(stddev|var)_\w+|uuid\w+"
)
_TRIGGER_ROWS = {"INSERT": ["new"], "UPDATE": ["old", "new"], "DELETE": ["old"]}


def _quote_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _fetch_rows(raw: Any, text: str, *parameters: object) -> list[Any]:
    cursor = sqlite3.Cursor(raw)  # without the application's row factory
    return cursor.execute(text, parameters).fetchall()


class SqliteOverlay(Overlay):
    """Temporary triggers report the key of each row that changes."""

    def __init__(
        self, shadow: ShadowRun, snapshot: SnapshotConnection, connection: ShadowConnection
    ) -> None:
        super().__init__(shadow, snapshot, connection)
        self._written_tables: set[str] = set()
        self._changed_keys: defaultdict[str, set[tuple[Any, ...]]] = defaultdict(set)
        [[size]] = _fetch_rows(
            snapshot.raw, "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        )
        if size > MAX_DATABASE_BYTES:
            raise UnsupportedError(f"the database is above {MAX_DATABASE_BYTES >> 20} MiB")
        # The application opens it, so that it has the application's functions and converters.
        with open_private_connection(shadow, connection.target.read_only.opener) as (
            self.opened,
            cleanup,
        ):
            self._raw = self.opened.raw
            self._load_copy()
            shadow.cleanup_callbacks.append(cleanup.pop_all().close)

    def _load_copy(self) -> None:
        raw, data = self._raw, bytearray(self._snapshot.raw.serialize())
        raw.autocommit = True
        data[18:20] = b"\1\1"  # the header's journal mode, since WAL needs a file
        raw.deserialize(data)
        if {row[1] for row in _fetch_rows(raw, "PRAGMA database_list")} - {"main", "temp"}:
            raise UnsupportedError("another database is attached")
        for callback in self._connection.setup_callbacks:
            callback(raw)
        if "foreign_keys" in self._live_settings:
            _fetch_rows(raw, f"PRAGMA foreign_keys = {int(self._live_settings['foreign_keys'])}")
        self._has_triggers = _fetch_rows(raw, "SELECT 1 FROM sqlite_master WHERE type = 'trigger'")
        if not self._has_triggers:  # so that REPLACE reports the rows that it deletes
            _fetch_rows(raw, "PRAGMA recursive_triggers = ON")
        query = "SELECT name FROM pragma_function_list WHERE NOT builtin"
        names = {*_fetch_rows(raw, query)} - {*_fetch_rows(self._snapshot.raw, query)}
        self._denied_names = {name for (name,) in names if not _ORM_FUNCTION.fullmatch(name)}
        raw.set_authorizer(self._authorize)
        raw.create_function("shadowflow_add_key", -1, self._add_key)
        raw.set_progress_handler(lambda: monotonic() > self._shadow.deadline, 10_000)

    def create_sibling(self) -> Overlay:
        self._raw.close()
        return super().create_sibling()

    def check_harmless(self, text: str) -> None:
        """`_authorize` does that."""

    def _add_key(self, table: str, *key: object) -> None:
        self._changed_keys[table].add(key)

    @contextmanager
    def _begin_statement(self, request: Request) -> Iterator[None]:
        try:
            yield
        except sqlite3.IntegrityError as error:
            if self.has_transaction and not self._raw.in_transaction:
                raise UnsupportedError("a conflict rolled back the transaction") from None
            raise ConstraintError(error) from None

    def _write(self, request: Request, parameters: Any, recorded: Response | None) -> Response:
        statement = parse_request(request)
        if statement.normalized_text.partition(" ")[0].lower() not in _WRITE_KEYWORDS:
            raise UnsupportedError("a statement is not an INSERT, an UPDATE or a DELETE")
        for table in self._find_written_tables(request["sql"], parameters):
            self._watch_table(table, "replace" in statement.token_texts)
        response = self.run_query(request["sql"], parameters)
        if any(len(keys) > MAX_CHANGED_ROWS for keys in self._changed_keys.values()):
            raise UnsupportedError(TOO_MANY_ROWS)
        return response

    def _authorize(self, action: int, table: str, name: str, *_: object) -> int:
        """It also sees the statements of triggers and of cascading foreign keys."""
        if action in _WRITE_ACTIONS:
            self._written_tables.add(table)
        # The application's own function may have an effect, which must not be repeated.
        is_denied = action == sqlite3.SQLITE_FUNCTION and name.lower() in self._denied_names
        return sqlite3.SQLITE_DENY if is_denied else sqlite3.SQLITE_OK

    def _find_written_tables(self, text: str, parameters: Any) -> set[str]:
        self._written_tables.clear()
        self._raw.set_authorizer(self._authorize)  # so that a cached statement is prepared again
        self.run_query(f"EXPLAIN {text}", parameters)
        return self._written_tables.copy()

    def _get_columns(self, table: str) -> tuple[list[str], list[str]]:
        """Return the names of all columns, and of those that identify a row."""
        columns = _fetch_rows(self._raw, "SELECT name, pk FROM pragma_table_xinfo(?)", table)
        return [name for name, _ in columns], [name for name, pk in columns if pk] or ["rowid"]

    def _watch_table(self, table: str, may_replace: bool) -> None:
        """A rollback drops the triggers, so they are created before each write."""
        query = "SELECT 1 FROM sqlite_master WHERE tbl_name = ? AND (? OR sql LIKE '%replace%')"
        if self._has_triggers and _fetch_rows(self._raw, query, table, may_replace):
            raise UnsupportedError("REPLACE is used in a database with triggers")
        key_names, literal = self._get_columns(table)[1], "'" + table.replace("'", "''") + "'"
        for event, rows in _TRIGGER_ROWS.items():
            keys = [", ".join(f"{row}.{_quote_name(name)}" for name in key_names) for row in rows]
            calls = ", ".join(f"shadowflow_add_key({literal}, {key})" for key in keys)
            _fetch_rows(
                self._raw,
                f"CREATE TEMP TRIGGER IF NOT EXISTS {_quote_name(f'{event} {table}')} "
                f"AFTER {event} ON main.{_quote_name(table)} BEGIN SELECT {calls}; END",
            )

    def _save_state(self, index: int) -> None:
        _fetch_rows(self._raw, f"SAVEPOINT s{index}")

    def _restore_state(self, index: int) -> None:
        _fetch_rows(self._raw, f"ROLLBACK TO s{index}")

    def _commit(self) -> None:
        _fetch_rows(self._raw, "COMMIT")

    def get_changes(self) -> list[RowChange]:
        if self.has_transaction:
            self._commit()  # which checks the deferred foreign keys
        changes = []
        for table, keys in self._changed_keys.items():
            names, key_names = self._get_columns(table)
            # `+` removes the declared type, so that no converter applies.
            columns = ", ".join(f"+{_quote_name(name)}" for name in names)
            condition = " AND ".join(f"{_quote_name(name)} IS ?" for name in key_names)
            query = f"SELECT {columns} FROM {_quote_name(table)} WHERE {condition}"
            for key in keys:
                old, new = (
                    _to_row(names, _fetch_rows(raw, query, *key))
                    for raw in (self._snapshot.raw, self._raw)
                )
                if repr(old) != repr(new):  # `==` equates 1 and 1.0
                    changes.append(
                        RowChange(table, dict(zip(key_names, key, strict=True)), old, new)
                    )
        return changes


def _to_row(names: list[str], rows: list[Any]) -> Row | None:
    if len(rows) > 1:
        raise UnsupportedError("a primary key is NULL")
    return dict(zip(names, rows[0], strict=True)) if rows else None
