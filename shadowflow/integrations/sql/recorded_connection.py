"""Records a live connection's database, settings and transaction boundaries."""

import os
from collections.abc import Callable, Collection, Iterable
from functools import partial
from time import perf_counter
from typing import Any

from ..._context import Mode, block_operation, get_context
from ..._errors import contain_errors, raise_if_interrupt
from ..._recording.recorder import PrecopiedData, Recorder, get_recorder
from ..._values.paths import UnreadableError
from ..._values.scalars import IMMUTABLE_TYPES
from .channel import CONNECTION_INFO, SQL
from .dbapi import detect_driver
from .overlay.pins import find_pins
from .parameters import encode_parameters, expand_template, get_statement_text
from .session_settings import detect_setting_change, get_database_label, read_settings
from .uncommitted import MAY_WAIT_FOR_SNAPSHOT, may_commit, may_write, track_statement

type ConnectionInfo = dict[str, Any]  # see `RecordedConnection.read_info`; cases store its keys
type ScopeEntry = tuple[str, str | None, Any]  # a statement, its parameter style and parameters
type Scope = tuple[ScopeEntry, ...]  # the statements that determine a connection's settings

PROCESS_TOKEN = os.urandom(8).hex()
"""A `ConnectionInfo` holds this identical object, unless it was loaded from a case."""
_TEXT_TYPES = frozenset({str, bytes})


def extend_scope(scope: Scope, entry: ScopeEntry) -> Scope:
    """Append a statement that changes a setting, or ends a transaction and its local settings."""
    return (*[existing for existing in scope if existing != entry], entry)


def mark_precopied(data: Any, shared_values: Collection[Any], text_bytes: int = 0) -> Any:
    """Exempt `data` from copying, if the values that it shares with the caller are immutable."""
    classes = {*map(type, shared_values)}
    if not classes <= IMMUTABLE_TYPES:
        return data
    for cls in classes & _TEXT_TYPES:
        text_bytes += sum(map(len, filter(cls.__instancecheck__, shared_values)))
    return PrecopiedData(data, len(shared_values) + 1, text_bytes)


def select_facts(attributes: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: attributes[name] for name in names if name in attributes}


def get_sqlite_autocommit(raw: Any) -> bool | None:
    """Return sqlite3's `autocommit`, or None for its legacy mode or another driver."""
    with contain_errors():  # sqlite3 raises on another thread, and once it is closed
        if hasattr(raw, "executescript") and type(raw.autocommit) is bool:
            return raw.autocommit
    return None


def block_live_connection() -> None:
    context = get_context()
    if context.shadow is not None and context.mode not in (Mode.PASSTHROUGH, Mode.INTERNAL):
        raise block_operation(
            "the shadow used a live database connection or cursor; pass the connection as an "
            "argument, and make it with effects.database"
        )


def create_unrecordable_error(feature: str) -> UnreadableError:
    cause = f"{feature}; wrap the call in effects.writes or effects.reads"
    return UnreadableError(cause, has_path=False)


class _Scopes(dict[object, tuple[str, Scope]]):
    """One recording's database label and scope, by connection and by connection name."""


class RecordedConnection:
    """A live connection.

    Args:
        name: Shared by the connections of one pool or alias, and by their shadow connections.
        form: The framework or driver that converts the rows.
        get_facts: Returns the server metadata that the framework needs in order to generate SQL.
    """

    info: ConnectionInfo | None = None
    get_proxy: Callable[[], Any] = type(None)  # returns the `connection` of its cursors
    is_entered = False  # inside `with connection`
    has_temporary_mode = False  # its pool will reset its isolation level
    _info_time = 0.0
    _disconnect_error: Exception | None = None

    def __init__(self, name: str, form: str, raw: Any, get_facts: Callable[[], object]) -> None:
        self.name, self.form, self.raw, self._get_facts = name, form, raw, get_facts
        self.driver = detect_driver(raw)
        self._style = self.driver.get_parameter_style(form)

    def read_info(self, *, precedes_statement: bool = False) -> ConnectionInfo:
        """Read the connection's settings. One that is busy keeps those that it last reported."""
        settings, label = self.info["settings"] if self.info else {}, self.name
        self._disconnect_error = None
        try:
            is_entered = self.is_entered and self.driver.name == "psycopg2"
            must_begin = is_entered and not self.driver.is_in_transaction(self.raw)
            if precedes_statement or not must_begin:
                settings = read_settings(self.raw, must_begin=must_begin) or settings
            label = get_database_label(self.raw, settings)
        except Exception as error:
            raise_if_interrupt(error)
            if getattr(self.raw, "closed", False) or not getattr(self.raw, "open", True):
                self._disconnect_error = error
        self._info_time = perf_counter()
        self.info = {
            "name": self.name,
            "process": PROCESS_TOKEN,
            "connection": id(self),
            "database": label,
            "driver": self.driver.name,
            "vendor": self.driver.vendor,
            "autocommit": self.driver.is_autocommit(self.raw) and not self.has_temporary_mode,
            "sqlite_autocommit": get_sqlite_autocommit(self.raw),
            "in_transaction": self.is_in_sqlite_transaction(),
            "settings": settings,
            "facts": self._get_facts(),
        }
        return self.info

    def is_in_sqlite_transaction(self) -> bool:
        with contain_errors():  # the connection may be closed
            return self.driver.vendor == "sqlite" and self.raw.in_transaction
        return False

    def get_info_since(self, start_time: float) -> ConnectionInfo:
        return self.info if self.info and self._info_time > start_time else self.read_info()

    def record_first_use(self, recorder: Recorder) -> None:
        """Record the `ConnectionInfo`, unless `recorder` already knows this connection."""
        if self in (scopes := recorder.get_state(_Scopes)):
            return
        scopes[self] = self.name, ()
        read_info = partial(self.read_info, precedes_statement=True)
        recorder.intercept_call(CONNECTION_INFO, read_info, lambda: None)
        if error := vars(self).pop("_disconnect_error", None):
            raise error  # the caller's statement would have raised it
        if self.info:
            scopes[self] = self.info["database"], ()
            scopes.setdefault(self.name, scopes[self])

    def inherit_scope(self, recorder: Recorder) -> None:
        """Continue from the pool's previous connection, since a pool's choice is arbitrary."""
        if self.name in (scopes := recorder.get_state(_Scopes)):
            scopes[self] = scopes[self.name]

    def build_request(self, recorder: Recorder, statement: Any, sets: Any, form: str) -> Any:
        """Return the request for `statement`, which runs once for each parameter set in `sets`."""
        driver, raw = self.driver, self.raw
        if getattr(raw, "_pipeline", None):  # results arrive later than their statements
            raise create_unrecordable_error("psycopg's pipeline mode")
        if type(statement) is not str:
            if driver.accepts_templates and len(sets) == 1:
                statement, parameters = expand_template(statement, sets[0])
                sets = [parameters]
            statement = get_statement_text(statement, raw)
        sets = list(map(encode_parameters, sets))
        parameters = sets[0] if sets else ()
        style = None if parameters is None else self._style
        scopes = recorder.get_state(_Scopes)
        database, scope = scopes.get(self) or (self.name, ())
        ends_local_settings = scope and statement in ("COMMIT", "ROLLBACK")
        if detect_setting_change(statement, parameters) or ends_local_settings:
            new_scope = extend_scope(scope, (statement, style, parameters))
            scopes[self] = scopes[self.name] = database, new_scope
        request = {
            "sql": statement,
            "style": style,
            "parameters": sets,
            "vendor": driver.vendor,
            "database": database,
            "scope": scope,
            "form": form,
            "connection": id(self),
            "open": not driver.is_autocommit(raw) or driver.is_in_transaction(raw),
        }
        values = parameters.values() if type(parameters) is dict else parameters or ()
        return mark_precopied(request, values, len(statement)) if len(sets) == 1 else request

    def track_statement(self, recorder: Recorder | None, statement: Any) -> None:
        """Call this before `statement` is sent."""
        raw, is_end = self.raw, type(statement) is str and statement in ("COMMIT", "ROLLBACK")
        is_write = not is_end and may_write(statement)
        has_written = track_statement(raw, is_write, is_end)
        for pins in find_pins(recorder) if recorder else ():
            is_open = False
            with contain_errors():  # the connection may be closed
                is_open = self.driver.is_in_transaction(raw) or not self.driver.is_autocommit(raw)
            is_other = is_write and may_commit(statement)
            pins.add_statement(raw, has_written, is_write, is_end or is_other or not is_open)
            if is_other and MAY_WAIT_FOR_SNAPSHOT.search(str(statement)):
                pins.release()

    def record_end(self, statement: str, send: Callable[[], Any]) -> Any:
        """Call `send`, a commit or rollback method. With `autocommit=True`, sqlite3 ignores it."""
        return send() if get_sqlite_autocommit(self.raw) else self.record_control(statement, send)

    def record_control(self, statement: str, send: Callable[[], Any] = lambda: None) -> Any:
        """Call `send`, and record it as a transaction control statement such as COMMIT."""
        recorder = get_recorder()
        self.track_statement(recorder, statement)
        if recorder is None:
            return send()
        return recorder.intercept_call(
            SQL, lambda: self.build_request(recorder, statement, [None], self.form), send
        )
