"""A shadow's cursor. A read is replayed or sent; a write gets the matching write's response."""

import re
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, Self

from ..._context import get_context
from ..._recording.replayer import get_replayer
from ..._values.copy.copier import Copier, create_placeholder
from ..._values.paths import UnreadableError
from ..._values.registry import TypeHandler, registry
from .channel import SQL, get_settings
from .overlay.session import get_session
from .parameters import (
    encode_parameters,
    expand_template,
    get_execute_arguments,
    get_statement_text,
    interpolate_parameters,
)
from .read_only import OpenedConnection, is_read_only_error
from .rows import (
    KNOWN_ROW_FORMATS,
    Column,
    build_response_header,
    create_row_converter,
    get_row_format,
    split_results,
)
from .session_settings import detect_setting_change

# These import sqlglot, which is too slow for the caller's thread.
lazy from .catalog import ShadowTargets, get_catalog
lazy from .projection import project_recorded_read
lazy from .statements import parse_request
lazy from .writes import uses_placeholder_id

if TYPE_CHECKING:
    from .shadow_connection import ShadowConnection

_NO_RESULT: Any = {"names": None, "rowcount": -1, "lastrowid": None, "rows": [], "whole": True}
# These change only the session, although they are classified as writes or as transaction control.
_SESSION_STATEMENT = re.compile(
    r"(pragma (foreign_keys|busy_timeout|synchronous|cache_size|temp_store|mmap_size"
    r"|recursive_triggers|case_sensitive_like) [=(]"
    r"|set (session characteristics|session transaction|autocommit))[^;]*;?",
    re.I,
)
_ROWS_CHANGED = (
    "a query that the serving function read only in part, and whose first rows have changed since"
)


class ShadowCursor:
    arraysize = 1
    closed = False
    query = statusmessage = None
    _later_results: Iterator[dict[str, Any]] = iter(())

    def __init__(self, connection: ShadowConnection, row_factory: Any) -> None:
        self.connection, self.row_factory = connection, row_factory
        self.rownumber = 0
        self._driver = connection.driver
        self._response: dict[str, Any] = _NO_RESULT
        self._last_read: tuple[dict[str, Any], Any] | None = None  # its request and parameters

    def execute(self, *args: Any, **kwargs: Any) -> Any:
        statement, parameters = self._parse_arguments(args, kwargs)
        with self.connection.track_errors():
            self._replay_statement(statement, [parameters])
        return self._get_result(self._driver.execute_result)

    def executemany(self, *args: Any, **kwargs: Any) -> Any:
        statement, sets = get_execute_arguments(args, kwargs)
        with self.connection.track_errors():
            self._replay_statement(statement, sets := list(sets))
        if kwargs.get("returning") and len(sets) > 1:
            self._later_results = iter(split_results(self._response) or self._stop_shadow())
            self.nextset()
        return self._get_result(self._driver.executemany_result)

    def _parse_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        arguments = get_execute_arguments(args, kwargs)
        return expand_template(*arguments) if self._driver.accepts_templates else arguments

    def _get_result(self, result_kind: str | None) -> Any:
        if result_kind == "rowcount":
            return self._response.get("rowcount", _UnknownRowCount(self))
        return self if result_kind == "cursor" else None

    def executescript(self, script: str) -> Self:
        is_legacy_mode = self.connection.sqlite_autocommit is None
        if is_legacy_mode:
            self.connection.commit()
        self._replay_statement(script, [None])
        if is_legacy_mode:
            self.connection.commit()
        return self

    def callproc(self, name: str, parameters: Any = None) -> Any:
        with self.connection.track_errors():
            self._replay_statement(f"CALL {name}", [parameters])
        return parameters

    def stream(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        self.execute(*args, **kwargs)
        return iter(self)

    def copy(self, statement: Any, *_args: Any, **_kwargs: Any) -> NoReturn:
        """A recording never contains a COPY, so there is no response to replay."""
        text = statement if isinstance(statement, str) and statement else "COPY"
        self.connection.replay_write(self.connection.build_request(text, [None]) | {"wrote": True})
        self._stop_shadow()

    copy_expert = copy_from = copy_to = copy

    def mogrify(self, *args: Any, **kwargs: Any) -> Any:
        """Sentry calls this for every statement, so it avoids a real connection if possible."""
        with suppress(UnicodeError, TypeError):
            return interpolate_parameters(*self._parse_arguments(args, kwargs), self._driver.name)
        read_only = self.connection.target.read_only
        with read_only.acquire() as opened, closing(self._create_real_cursor(opened)) as cursor:
            return cursor.mogrify(*args, **kwargs)

    def _replay_statement(self, query: Any, sets: list[Any]) -> None:
        connection = self.connection
        self._response, self._last_read, self.rownumber = _NO_RESULT, None, 0
        self._row_format, self._later_results = get_row_format(self.row_factory), iter(())
        needs_connection = self._driver.composes_with_connection and hasattr(query, "as_string")
        raw = connection.get_raw_connection() if needs_connection else None
        text = get_statement_text(query, raw)
        form = None if self._row_format in KNOWN_ROW_FORMATS else self._row_format
        request = connection.build_request(text, list(map(encode_parameters, sets)), form)
        statement = parse_request(request)
        if shadow := get_context().shadow:
            shadow.get_state(ShadowTargets)[request["database"]] = connection.target
        if statement.kind != "control" and (replayer := get_replayer()):
            replayer.add_call(SQL, request)
        if statement.kind == "control":
            connection.replay_control(text)
        elif statement.kind == "write":
            self._response = connection.replay_write(request)
        elif statement.kind == "read" and sets:
            self._last_read = request, sets[-1]
            has_snapshot = (session := get_session(connection)) and not session.error
            can_project = self._row_format in KNOWN_ROW_FORMATS and not has_snapshot
            projected = can_project and project_recorded_read(
                connection.require_replayer(), request, self._read_primary_key
            )
            self._response = projected or self._replay_read(request, sets[-1])
        if detect_setting_change(text) and statement.kind in ("read", "setting"):
            parameters = Copier().copy(request["parameters"][0])
            connection.change_setting((text, request["style"], parameters))
            connection.add_setup_step(partial(_execute_statement, text, parameters))
        elif sets == [None] and _SESSION_STATEMENT.fullmatch(statement.normalized_text):
            # Only for live code: in a later shadow, a PRAGMA would count as that shadow's write.
            step = partial(_execute_statement, text, None)
            connection.add_setup_step(lambda target: get_context().shadow or step(target))

    def _replay_read(self, request: dict[str, Any], parameters: Any) -> Any:
        replayer, session = self.connection.require_replayer(), get_session(self.connection)
        if response := session and session.execute(
            request | {"parameters": request["parameters"][-1:]}
        ):
            return response
        if replayer.writes and uses_placeholder_id(request):
            replayer.stop()
        send = partial(self._send_read, request, parameters)
        try:
            response = replayer.intercept_call(SQL, lambda: request, send)
            # There is no response if the serving function was interrupted, as by a timeout.
            return response or self._replay_read(request | {"again": True}, parameters)
        except Exception as error:
            if not is_read_only_error(error):
                raise
        self._last_read = None  # the query calls a function that writes, so the server rejected it
        return self.connection.replay_write(request | {"wrote": True})

    def _read_primary_key(self, table: str) -> set[str]:
        placeholder = "%s" if self.connection.form == "django" else "?"
        text = f"SELECT name FROM pragma_table_info({placeholder}) WHERE pk"
        response = self._replay_read(self.connection.build_request(text, [[table]]), [table])
        return {name for (name,) in response["rows"]}

    def _send_read(self, request: dict[str, Any], parameters: Any) -> dict[str, Any]:
        target, has_custom_rows = self.connection.target, self._row_format not in KNOWN_ROW_FORMATS
        get_catalog(target).check_functions(request)
        changes = [(text, values) for text, _, values in get_settings(request).values()]
        with target.read_only.begin_transaction(target.get_info()["settings"], changes) as opened:
            for callback in self.connection.setup_callbacks:
                callback(opened.raw)
            row_factory = self.row_factory if has_custom_rows else None
            with closing(self._create_real_cursor(opened, row_factory)) as cursor:
                self._driver.execute(cursor, parse_request(request).text_without_locks, parameters)
                response = build_response_header(cursor)
                rows = list(cursor.fetchall()) if response["names"] else []
                response["borrowed"] = opened.is_borrowed
                return response | {"rows": rows, "whole": True, "shaped": has_custom_rows}

    def _create_real_cursor(self, opened: OpenedConnection, row_factory: Any = None) -> Any:
        if opened.create_cursor:
            return opened.create_cursor()
        return self._driver.create_cursor(opened.raw, row_factory)

    def _stop_shadow(self) -> NoReturn:
        self.connection.require_replayer().stop()

    def _require_field(self, name: str) -> Any:
        return self._response[name] if name in self._response else self._stop_shadow()

    rowcount = property(lambda self: self._require_field("rowcount"))
    lastrowid = property(lambda self: self._require_field("lastrowid"))

    @property
    def description(self) -> Any:
        if self._response["names"] is None:
            return None
        if not self._response["names"]:
            self._read_remaining_rows()
        return [*map(Column, self._response["names"], self._response["types"], strict=False)]

    def _fetch_rows(self, size: int | None) -> list[Any]:
        end = None if size is None else self.rownumber + size
        if not self._response["whole"] and (end is None or end > len(self._response["rows"])):
            self._read_remaining_rows()
        rows: list[Any] = self._response["rows"][self.rownumber : end]
        self.rownumber += len(rows)
        if not rows or self._response.get("shaped"):
            return rows
        if self._row_format in KNOWN_ROW_FORMATS:
            convert_row = create_row_converter(self._row_format, tuple(self._response["names"]))
            return list(map(convert_row, rows))
        if self._driver.vendor != "sqlite":  # other drivers' row factories need a real cursor
            self._stop_shadow()
        return [self.row_factory(self, tuple(row)) for row in rows]

    def _read_remaining_rows(self) -> None:
        """The serving function fetched fewer rows than the shadow, so the query is sent."""
        if self._last_read is None:
            self._stop_shadow()
        request, parameters = self._last_read
        fetched_rows = self._response["rows"][: self.rownumber]
        self._response = self._replay_read(request | {"again": True}, parameters)
        if self._response["rows"][: self.rownumber] != fetched_rows:
            error = UnreadableError(_ROWS_CHANGED, has_path=False)
            self.connection.require_replayer().abort_replay(error)

    def fetchone(self) -> Any:
        return next(iter(self._fetch_rows(1)), None)

    def fetchmany(self, size: int | None = None) -> Any:
        return self._convert_sequence(self._fetch_rows(size or self.arraysize))

    def fetchall(self) -> Any:
        return self._convert_sequence(self._fetch_rows(None))

    def _convert_sequence(self, rows: list[Any]) -> Any:
        """MySQL's buffered cursors return a tuple, unless it would contain dicts."""
        is_tuple = self._driver.vendor == "mysql" and (self._row_format == "tuple" or not rows)
        is_buffered = "SS" not in getattr(self.row_factory, "__name__", "")
        return tuple(rows) if is_tuple and is_buffered and self._response["names"] else rows

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if rows := self._fetch_rows(1):
            return rows[0]
        raise StopIteration

    def scroll(self, value: int, mode: str = "relative") -> None:
        self.rownumber = value + (self.rownumber if mode == "relative" else 0)

    def nextset(self) -> bool | None:
        """Only `executemany(returning=True)` is replayed with several results."""
        if (result := next(self._later_results, None)) is None:
            return None
        self._response, self._last_read, self.rownumber = result, None, 0
        return True

    def results(self) -> Iterator[Self]:
        has_result: object = self._response is not _NO_RESULT
        while has_result:
            yield self
            has_result = self.nextset()

    def setinputsizes(self, *_args: object, **_kwargs: object) -> None:
        pass

    setoutputsize = setinputsizes

    def close(self) -> None:
        self.closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _execute_statement(text: str, parameters: Any, connection: Any) -> None:
    with closing(connection.cursor()) as cursor:
        cursor.execute(text, *([] if parameters is None else [parameters]))


class _UnknownRowCount:
    """The result of MySQL's `execute` if `rowcount` is unknown. Using it stops the shadow."""

    def __init__(self, cursor: ShadowCursor) -> None:
        self._cursor = cursor

    def _stop_shadow(self, *_: object) -> NoReturn:
        self._cursor._stop_shadow()

    __bool__ = __index__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _stop_shadow
    __add__ = __radd__ = __sub__ = __rsub__ = __str__ = _stop_shadow


registry.register({ShadowCursor: TypeHandler(copy=create_placeholder)})
