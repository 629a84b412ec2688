"""Converts a statement and its parameters to plain data, without consuming or changing them."""

import json
from collections.abc import Mapping
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from string.templatelib import Template
from typing import Any
from uuid import UUID

lazy from psycopg import sql as psycopg_sql
lazy from psycopg2.extensions import adapt
lazy from pymysql.converters import escape_item

from ..._recording.clock import is_iso_timestamp
from ..._values.scalars import IMMUTABLE_TYPES

_JSON_KEY = "$json"  # the only key of a dict that holds the text of a JSON parameter
_SCALAR_BASES: tuple[Any, ...] = (int, float, str, bytes)
_PARAMETER_KEYWORDS = ("params", "vars", "args", "params_seq", "vars_list")


def get_execute_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Return the statement and the parameters of `execute`, whose keywords depend on the driver."""
    if len(args) > 1:
        return args[0], args[1]
    parameters = next((kwargs[name] for name in _PARAMETER_KEYWORDS if name in kwargs), None)
    return args[0] if args else kwargs.get("query"), parameters


def get_statement_text(statement: Any, context: Any) -> str:
    if isinstance(statement, str):
        return str.__str__(statement)
    if isinstance(statement, bytes | bytearray):
        return statement.decode(errors="surrogateescape")
    return str(statement.as_string(context))  # composed with psycopg's `sql` module


def expand_template(statement: Any, parameters: Any) -> tuple[Any, Any]:
    """Convert a template string to the equivalent psycopg query and parameters.

    Any other `statement` is returned unchanged. An invalid template raises psycopg's error.
    """
    if type(statement) is not Template:
        return statement, parameters
    if parameters is not None:
        raise TypeError("'execute()' with string template query doesn't support parameters")
    values: list[Any] = []
    text = _render_template(statement, values)
    return (text, values) if values else (text.replace("%%", "%"), None)


def _render_template(template: Template, values: list[Any]) -> str:
    """Return `template` in the `format` style, and append its bound parameters to `values`."""
    text = ""
    for part in template:
        if isinstance(part, str):
            text += part.replace("%", "%%")
            continue
        format_spec = None if part.conversion else part.format_spec
        is_sql = isinstance(part.value, Template | psycopg_sql.Composable)
        if format_spec == "q" and isinstance(part.value, Template):
            text += _render_template(part.value, values)
        elif format_spec in ("", "s", "b", "t") and not is_sql:
            text += f"%{format_spec or 's'}"
            values.append(part.value)
        else:  # psycopg quotes an identifier or a literal, and rejects anything invalid
            text += psycopg_sql.as_string(Template(part)).replace("%", "%%")
    return text


def encode_parameters(parameters: Any) -> Any:
    if parameters is None:
        return None
    if type(parameters) is not tuple and type(parameters) is not list:
        if isinstance(parameters, Mapping):
            return {key: _encode_value(value) for key, value in parameters.items()}
        if isinstance(parameters, str | bytes) or not hasattr(parameters, "__getitem__"):
            parameters = [parameters]  # MySQL drivers accept a single value
    is_immutable = IMMUTABLE_TYPES.issuperset(map(type, parameters))
    return list(parameters if is_immutable else map(_encode_value, parameters))


def _encode_value(value: Any) -> Any:
    cls = type(value)
    if cls in IMMUTABLE_TYPES:
        return value
    if isinstance(value, list | tuple):
        return list(map(_encode_value, value))
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    for base in _SCALAR_BASES:
        if isinstance(value, base):  # Django's `SafeString`, psycopg's `Int4`, an `IntEnum`
            is_enum = isinstance(value, Enum)
            return _encode_value(value.value) if is_enum else base.__getnewargs__(value)[0]
    adapters = {base.__name__ for base in cls.__mro__ if base.__module__.startswith("psycopg")}
    if "_JsonWrapper" in adapters:
        # The connection may have a custom `dumps`, which supports more types than the default.
        text = value.dumps(value.obj) if value.dumps else json.dumps(value.obj, default=str)
        return {_JSON_KEY: text if isinstance(text, str) else text.decode()}
    if "Json" in adapters:
        return {_JSON_KEY: value.dumps(value.adapted)}
    if "Range" in adapters:
        brackets = "(["[bool(value.lower_inc)] + ")]"[bool(value.upper_inc)]
        bounds = "" if value.isempty else brackets
        return {"lower": value.lower, "upper": value.upper, "bounds": bounds}
    for attribute in ("obj", "adapted", "addr") if adapters else ():  # `Binary`, `AsIs`, `Inet`
        if hasattr(value, attribute):
            return _encode_value(getattr(value, attribute))
    return value


def decode_parameters(value: Any) -> Any:
    """Convert the result of `encode_parameters` to values that a driver accepts."""
    if type(value) is dict:
        decoded = {key: decode_parameters(item) for key, item in value.items()}
        return value.get(_JSON_KEY, decoded)
    return list(map(decode_parameters, value)) if type(value) is list else value


def interpolate_parameters(statement: Any, parameters: Any, driver: str) -> str | bytes:
    """Substitute `parameters` into `statement`, as a cursor's `mogrify` does."""
    if driver not in ("psycopg", "psycopg2", "pymysql", "MySQLdb"):
        raise AttributeError(f"a {driver} cursor has no mogrify method")
    if driver == "psycopg":
        statement, parameters = expand_template(statement, parameters)
    text = get_statement_text(statement, None)
    if isinstance(parameters, Mapping):
        text %= {name: _quote_value(value, driver) for name, value in parameters.items()}
    elif parameters is not None:
        text %= tuple(_quote_value(value, driver) for value in parameters)
    return text.encode() if driver == "psycopg2" else text


def _quote_value(value: Any, driver: str) -> Any:
    if driver == "psycopg":
        return psycopg_sql.quote(value)
    if driver == "pymysql":
        return escape_item(value, "utf8")
    if driver == "MySQLdb":
        raise TypeError("MySQLdb needs a connection to quote a value")
    adapter = adapt(value)
    if hasattr(adapter, "encoding"):
        adapter.encoding = "utf8"
    return adapter.getquoted().decode()


def normalize_value(value: Any, vendor: str) -> Any:
    """Return the canonical form of a value whose type depends on the framework or the driver."""
    cls = type(value)
    if cls is list or cls is tuple:
        return [normalize_value(item, vendor) for item in value]
    if cls is dict:
        if _JSON_KEY in value:
            with suppress(ValueError):
                return json.loads(value[_JSON_KEY])
        return {key: normalize_value(item, vendor) for key, item in value.items()}
    if vendor != "postgresql":  # whose parameters are typed; the others receive numbers and text
        if cls is float:
            return Decimal(repr(value))
        if cls is UUID or cls is date:
            return str(value)
        if cls is bool:
            return int(value)
        if cls is str and is_iso_timestamp(value) and value[10] == " ":
            with suppress(ValueError):
                return datetime.fromisoformat(value)
    return value
