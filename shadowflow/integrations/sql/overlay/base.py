"""One side's private view of a snapshot, with its transactions. It supports only reads."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from ...._context import ShadowRun
from ..catalog import get_catalog
from ..channel import get_settings
from ..dbapi import detect_driver
from ..parameters import decode_parameters
from ..read_only import OpenedConnection, begin_read
from ..rows import build_response_header
from ..statements import Request, Response, parse_request
from .connections import SnapshotConnection, UnsupportedError

if TYPE_CHECKING:
    from ..shadow_connection import ShadowConnection

MAX_CHANGED_ROWS = 1000
TOO_MANY_ROWS = f"more than {MAX_CHANGED_ROWS} rows of one table change"

type Row = dict[str, Any]


class RowChange(NamedTuple):
    """`old` is None for an insert, and `new` for a delete."""

    table: str
    key: Row
    old: Row | None
    new: Row | None


class ConstraintError(Exception):
    """The statement would fail with `error`, the driver's exception."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Overlay:
    """A subclass evaluates writes. Any method may raise `UnsupportedError`, or a driver's error."""

    is_aborted = False

    def __init__(
        self, shadow: ShadowRun, snapshot: SnapshotConnection, connection: ShadowConnection
    ) -> None:
        self._shadow, self._snapshot, self._connection = shadow, snapshot, connection
        self._live_settings = connection.target.get_info()["settings"]
        self.catalog = get_catalog(connection.target, self._begin_catalog_query)
        self.opened: OpenedConnection = snapshot.opened
        self._savepoints: list[str] = []  # the first, "", is the start of the transaction
        self._owner: object = None  # the connection whose transaction is open

    @property
    def has_transaction(self) -> bool:
        return bool(self._savepoints)

    def execute(self, request: Request, recorded: Response | None = None) -> Response:
        """`recorded` is the real response, from which generated ids are taken."""
        is_write = parse_request(request).kind == "write"
        if self._savepoints and (request["connection"] != self._owner or not request["open"]):
            raise UnsupportedError("two transactions overlap")
        if is_write and request["open"] and not self._savepoints:
            self._add_savepoint("", request)
        self.check_harmless(parse_request(request).marked_text)
        evaluate, responses = self._write if is_write else self._read, []
        with self._begin_statement(request):
            for parameters in request["parameters"]:
                responses.append(evaluate(request, decode_parameters(parameters), recorded))
        if len(responses) == 1:
            return responses[0]
        if parse_request(request).returns_rows or not responses:
            raise UnsupportedError("executemany returns rows, or has no parameters")
        return responses[-1] | {"rowcount": sum(item["rowcount"] for item in responses)}

    def apply_control(self, request: Request) -> None:
        command, name = parse_request(request).parse_command()
        if self._savepoints and request["connection"] != self._owner:
            return
        if command == "savepoint":
            for savepoint in [name] if self._savepoints else ["", name]:
                self._add_savepoint(savepoint, request)
        elif command in ("release", "rollback to") and self._savepoints:
            index = max(i for i, item in enumerate(self._savepoints) if item in (name, ""))
            if command == "rollback to":
                self._restore_state(index)
                self.is_aborted = False
            del self._savepoints[index + (command == "rollback to" or not index) :]
        elif command in ("commit", "rollback") and self._savepoints:
            if command == "rollback" or self.is_aborted:
                self._restore_state(0)
            self._savepoints, self.is_aborted = [], False
            self._commit()

    def _add_savepoint(self, name: str, request: Request) -> None:
        self._save_state(len(self._savepoints))
        self._savepoints.append(name)
        self._owner = request["connection"]

    @contextmanager
    def _begin_statement(self, request: Request) -> Iterator[None]:
        changes = [(text, values) for text, _, values in get_settings(request).values()]
        if changes and request["vendor"] == "mysql":  # a rollback would not undo it
            raise UnsupportedError("a function changes a setting")
        with begin_read(self.opened, self._shadow, self._live_settings, changes):
            yield

    @contextmanager
    def _begin_catalog_query(self) -> Iterator[OpenedConnection]:
        with begin_read(self.opened, self._shadow, self._live_settings, []):
            yield self.opened

    def check_harmless(self, text: str) -> None:
        if not self.catalog.is_harmless(text, self._connection.driver.vendor):
            raise UnsupportedError("a statement may call a function with side effects")

    def run_query(self, text: str, parameters: Any) -> Response:
        """Send `text` through the application's kind of cursor, which converts the values."""
        opened, driver = self.opened, detect_driver(self.opened.raw)
        create_cursor = opened.create_cursor or (lambda: driver.create_cursor(opened.raw, None))
        with closing(create_cursor()) as cursor:
            driver.execute(cursor, text, parameters)
            rows = list(cursor.fetchall()) if cursor.description else []
            return build_response_header(cursor) | {"rows": rows, "whole": True}

    def _read(self, request: Request, parameters: Any, _recorded: Response | None) -> Response:
        return self.run_query(parse_request(request).text_without_locks, parameters)

    def _write(self, request: Request, parameters: Any, recorded: Response | None) -> Response:
        raise UnsupportedError("writes are evaluated only on PostgreSQL and SQLite")

    def _save_state(self, index: int) -> None:
        pass

    def _restore_state(self, index: int) -> None:
        pass

    def _commit(self) -> None:
        pass

    def check_snapshot(self) -> None:
        """Raises `UnsupportedError` if the snapshot no longer shows its original rows."""

    def get_changes(self) -> list[RowChange]:
        """Return the net changes, including uncommitted ones."""
        return []

    def create_sibling(self) -> Overlay:
        """Return an empty overlay for the other side. This one is not used afterwards."""
        return type(self)(self._shadow, self._snapshot, self._connection)
