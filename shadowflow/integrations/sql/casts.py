"""Removes a PostgreSQL cast of a constant, only if it names the type that the constant has."""

import json
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

from sqlglot import exp

_TYPE = exp.DataType.Type
_INTEGER_BITS = {_TYPE.SMALLINT: 15, _TYPE.INT: 31, _TYPE.BIGINT: 63}
# A string has no type until its context gives it one. As TEXT, it would be rejected by an enum
# column, and be case-sensitive in a comparison with a citext column.
_NATIVE_TYPES = {
    bool: _TYPE.BOOLEAN,
    date: _TYPE.DATE,
    dict: _TYPE.JSONB,
    Decimal: _TYPE.DECIMAL,
    float: _TYPE.DOUBLE,
    UUID: _TYPE.UUID,
}
# psycopg2 interpolates such a value as a string with a cast.
_PARSERS: dict[object, Callable[[str], object]] = {
    _TYPE.DATE: date.fromisoformat,
    _TYPE.JSONB: json.loads,
    _TYPE.TIMESTAMP: datetime.fromisoformat,
    _TYPE.TIMESTAMPTZ: datetime.fromisoformat,
    _TYPE.UUID: UUID,
}


def apply_cast(value: Any, target: exp.DataType) -> Any:
    """Return `value` if the cast to `target` has no effect, and otherwise the expression."""
    typed, is_cast = value, type(value) is dict and value.keys() == {"sql", "parameters"}
    if type(value) is str and target.this in _PARSERS:
        with suppress(ValueError):
            typed = _PARSERS[target.this](value)
    if value is None or (not (is_cast or target.expressions) and _has_type(typed, target.this)):
        return typed
    text = f"CAST(? AS {target.sql('postgres')})"
    return value if is_cast and value["sql"] == text else {"sql": text, "parameters": [value]}


def apply_column_cast(value: Any, target: exp.DataType) -> Any:
    """For an ORM's bulk insert, where `target` is the type of the column that receives `value`."""
    modifiers = [int(node.name) for node in target.expressions if node.name.isdigit()]
    if type(value) is str and target.is_type(_TYPE.TEXT, _TYPE.VARCHAR):
        is_unchanged = all(len(value) <= length for length in modifiers)
    else:
        is_unchanged = type(value) is Decimal and _fits_numeric(value, target, modifiers)
    return value if is_unchanged else apply_cast(value, target)


def _fits_numeric(value: Decimal, target: exp.DataType, modifiers: list[int]) -> bool:
    if target.this is not _TYPE.DECIMAL or len(modifiers) != 2 or not value.is_finite():
        return False
    precision, scale = modifiers
    return int(value.as_tuple().exponent) >= -scale and value.adjusted() < precision - scale


def _has_type(value: Any, target: Any) -> bool:
    if type(value) is int:
        return value.bit_length() <= _INTEGER_BITS.get(target, -1)
    if type(value) is datetime:
        return target is (_TYPE.TIMESTAMPTZ if value.tzinfo else _TYPE.TIMESTAMP)
    return _NATIVE_TYPES.get(type(value)) is target
