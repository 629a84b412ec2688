"""Records a live cursor's statements, and its rows as they are fetched. It parses no SQL."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, NoReturn

import wrapt

from ..._recording.channel import Interaction
from ..._recording.recorder import PrecopiedData, Recorder, get_recorder
from ..._values.copy.copier import create_placeholder
from ..._values.registry import TypeHandler, registry
from ..._values.scalars import IMMUTABLE_TYPES
from .channel import SQL
from .parameters import encode_parameters, get_execute_arguments
from .recorded_connection import (
    RecordedConnection,
    block_live_connection,
    create_unrecordable_error,
    get_sqlite_autocommit,
    mark_precopied,
)
from .rows import KNOWN_ROW_FORMATS, build_response_header, get_row_factory, get_row_format
from .session_settings import detect_setting_change

_UNRECORDABLE = frozenset({"copy", "copy_expert", "copy_from", "copy_to", "set_result", "stream"})
_MAX_UNCOUNTED_ROWS = 32
# On SQLite, the outermost savepoint is a transaction, which its release commits.
_SAVEPOINT = re.compile(r"\s*(savepoint|release)\b", re.I)


class _ResponseBuilder:
    """Completes the response to one statement, as the caller fetches its rows."""

    response: Any = None  # None once there are no more rows to record
    _uncounted_rows = 0
    _unread_sizes: Iterator[int] | None = None
    _result_end = 0  # the number of rows in the results that the caller has left

    def __init__(self, recorder: Recorder, cursor: Any, connection: RecordedConnection) -> None:
        self._recorder, self._cursor, self._vendor = recorder, cursor, connection.driver.vendor
        has_tuples = connection.form in ("django", "sqlalchemy")
        self.row_format = "tuple" if has_tuples else get_row_format(get_row_factory(cursor))
        self.is_known_format = self.row_format in KNOWN_ROW_FORMATS

    def encode_header(self, _result: object, interaction: Interaction) -> PrecopiedData:
        response = build_response_header(self._cursor)
        # psycopg's `executemany(returning=True)` has one result for each parameter set.
        results = getattr(self._cursor, "_results", ()) if self._vendor == "postgresql" else ()
        if len(results) > 1 and len(results) == len(interaction.request["parameters"]):
            sizes = [result.command_tuples or 0 for result in results]
            is_whole = not (response["names"] and any(sizes))
            response |= {"result_sizes": sizes, "rowcount": sum(sizes), "whole": is_whole}
            self._unread_sizes = iter(sizes)
        if not self.is_known_format:
            response["shaped"] = True
        if not response["whole"]:
            self.response = response
        return PrecopiedData(response, len(response["types"]), 0)

    def advance_result(self) -> bool:
        """Whether the rows of the next result can be appended to those that were fetched."""
        if self._unread_sizes is None:
            return False
        self._result_end += next(self._unread_sizes)
        return self.response is None or len(self.response["rows"]) == self._result_end

    def add_row(self, row: Any) -> None:
        """Append an immutable row without copying. Such rows count against limits in batches."""
        rows = self.response and self.response["rows"]
        is_immutable = rows and type(row) is tuple and IMMUTABLE_TYPES.issuperset(map(type, row))
        if (
            not is_immutable
            or self._uncounted_rows >= _MAX_UNCOUNTED_ROWS
            # The last row completes the response, and may change a write's `rowcount`.
            or 0 <= self.response["rowcount"] <= len(rows) + 1
        ):
            self.add_rows([row], is_last=False)
        else:
            rows.append(row)
            self._uncounted_rows += 1

    def add_rows(self, rows: Sequence[Any], *, is_last: bool) -> None:
        response, self.response = self.response, None
        if response is None or not self._recorder.is_active():
            return
        if self._uncounted_rows:
            uncounted, self._uncounted_rows = response["rows"][-self._uncounted_rows :], 0
            self._recorder.record_value(self._encode_rows, response, uncounted)
        if (encoded := self._recorder.record_value(self._encode_rows, response, rows)) is None:
            return
        response["rows"] += encoded
        is_last = is_last and "result_sizes" not in response
        if self._vendor == "sqlite":  # its `rowcount` grows as rows are fetched
            response["rowcount"] = self._cursor.rowcount
        elif len(response["rows"]) == response["rowcount"]:
            is_last = is_last or not getattr(self._cursor, "name", None)  # not server-side
        response["whole"] = is_last
        self.response = None if is_last else response

    def _encode_rows(self, response: dict[str, Any], rows: Sequence[Any]) -> Any:
        if not response["names"]:
            header = build_response_header(self._cursor)
            response |= {"names": header["names"], "types": header["types"]}
        if self.is_known_format and self.row_format != "tuple":
            rows = [tuple(row.values() if isinstance(row, Mapping) else row) for row in rows]
        if not (rows := list(rows)):
            return PrecopiedData(rows, 0, 0)
        if not self.is_known_format or type(rows[0]) is not tuple:
            return rows
        if len(rows[0]) != len(response["names"]):  # a dict row merged columns of the same name
            return None
        return mark_precopied(rows, rows[0] if len(rows) == 1 else [*chain.from_iterable(rows)])


class RecordedCursor(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A proxy for a live cursor. Without an active recorder, every call passes through."""

    _self_builder: _ResponseBuilder | None = None

    def __init__(self, cursor: Any, connection: RecordedConnection) -> None:
        super().__init__(cursor)
        self._self_connection = connection

    def _record_statement(self, statement: Any, sets: Any, send: Callable[[], Any]) -> Any:
        cursor, connection, recorder = self.__wrapped__, self._self_connection, get_recorder()
        if recorder and recorder.is_active():
            connection.record_first_use(recorder)
            connection.track_statement(recorder, statement)
            builder = self._self_builder = _ResponseBuilder(recorder, cursor, connection)
            form = connection.form if builder.is_known_format else builder.row_format
            build_request = partial(connection.build_request, recorder, statement, sets, form)
            is_savepoint = type(statement) is str and _SAVEPOINT.match(statement)
            was_open = is_savepoint and connection.is_in_sqlite_transaction()
            result = recorder.intercept_call(SQL, build_request, send, builder.encode_header)
            if is_savepoint and was_open != connection.is_in_sqlite_transaction():
                connection.record_control("COMMIT" if was_open else "BEGIN")
        else:
            block_live_connection()
            self._self_builder = None
            connection.track_statement(None, statement)
            detect_setting_change(statement, sets[0] if type(sets) is list and sets else None)
            result = send()
        return self if result is cursor else result

    def execute(self, *args: Any, **kwargs: Any) -> Any:
        statement, parameters = args if len(args) == 2 else get_execute_arguments(args, kwargs)
        send = partial(self.__wrapped__.execute, *args, **kwargs)
        return self._record_statement(statement, [parameters], send)

    def executemany(self, *args: Any, **kwargs: Any) -> Any:
        statement, sets = get_execute_arguments(args, kwargs)
        method, recorder = self.__wrapped__.executemany, get_recorder()
        if recorder is None or isinstance(sets, Sequence) or not sets:
            return self._record_statement(statement, sets or (), partial(method, *args, **kwargs))
        consumed: list[Any] = []
        self._self_connection.track_statement(recorder, statement)

        def tee_sets() -> Iterator[Any]:
            """An iterator's items are known only once the driver has consumed them."""
            for parameters in sets:
                if recorder.is_active():
                    consumed.append(recorder.record_value(encode_parameters, parameters))
                yield parameters

        args = tuple(tee_sets() if value is sets else value for value in args)
        kwargs = {name: tee_sets() if value is sets else value for name, value in kwargs.items()}
        try:
            result = method(*args, **kwargs)
        except Exception as error:
            return self._record_statement(statement, consumed, partial(_raise_error, error))
        return self._record_statement(statement, consumed, lambda: result)

    def _call_routine(self, name: str, routine: Any, *args: Any, **kwargs: Any) -> Any:
        send = partial(getattr(self.__wrapped__, name), routine, *args, **kwargs)
        if name == "callproc":
            return self._record_statement(f"CALL {routine}", [args[0] if args else None], send)
        connection = self._self_connection
        if get_sqlite_autocommit(connection.raw) is not None:
            return self._record_statement(routine, [None], send)
        connection.record_control("COMMIT")  # the legacy mode commits around a script
        result = self._record_statement(routine, [None], send)
        connection.record_control("COMMIT")
        return result

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.__wrapped__, name)
        if name in ("callproc", "executescript"):
            return partial(self._call_routine, name)
        if name == "connection":
            return self._self_connection.get_proxy() or value
        if name in _UNRECORDABLE:
            block_live_connection()
            _mark_incomplete(f"a cursor's {name}()")
        elif name == "scroll":
            self._self_builder = None
        elif name == "nextset":
            return self._advance_result
        elif name == "results":
            return self._iterate_results
        return value

    def _advance_result(self) -> Any:
        has_next, builder = self.__wrapped__.nextset(), self._self_builder
        if has_next and not (builder and builder.advance_result()):
            self._self_builder = None
            _mark_incomplete("a statement with several results")
        return has_next

    def _iterate_results(self) -> Iterator[Any]:
        has_result = self.__wrapped__.pgresult
        while has_result:
            yield self
            has_result = self._advance_result()

    def fetchone(self) -> Any:
        row, builder = self.__wrapped__.fetchone(), self._self_builder
        if builder and row is not None:
            builder.add_row(row)
        elif builder and builder.is_known_format:
            builder.add_rows((), is_last=True)
        elif builder:  # an unknown row factory may return None for a row
            builder.response = None
        return row

    def fetchmany(self, *args: Any, **kwargs: Any) -> Any:
        rows, builder = self.__wrapped__.fetchmany(*args, **kwargs), self._self_builder
        if builder and builder.response:
            size = args[0] if args else kwargs.get("size")
            is_last = type(size) is int and len(rows) < size if rows else size != 0
            builder.add_rows(rows, is_last=is_last)
        return rows

    def fetchall(self) -> Any:
        rows = self.__wrapped__.fetchall()
        if builder := self._self_builder:
            builder.add_rows(rows, is_last=True)
        return rows

    def __iter__(self) -> Iterator[Any]:
        return self._record_rows() if self._self_builder else iter(self.__wrapped__)

    def _record_rows(self) -> Iterator[Any]:
        for row in self.__wrapped__:
            if builder := self._self_builder:
                builder.add_row(row)
            yield row
        if builder := self._self_builder:
            builder.add_rows((), is_last=True)

    def __next__(self) -> Any:
        row = next(self.__wrapped__)
        if builder := self._self_builder:
            builder.add_row(row)
        return row

    def close(self) -> Any:
        self._self_builder = None
        return self.__wrapped__.close()

    def __enter__(self) -> Any:
        self.__wrapped__.__enter__()
        return self


def _raise_error(error: Exception) -> NoReturn:
    raise error


def _mark_incomplete(feature: str) -> None:
    if (recorder := get_recorder()) and recorder.is_active():
        recorder.mark_incomplete(create_unrecordable_error(feature))


registry.register({RecordedCursor: TypeHandler(copy=create_placeholder)})
