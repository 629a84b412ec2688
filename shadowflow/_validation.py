"""Validates users' arguments. Each error names the option and the values that it takes."""

import math
from collections.abc import Iterable
from datetime import timedelta
from decimal import Decimal
from numbers import Real
from typing import Any


def require_type(is_valid: object, option: str, expected: str, value: object) -> None:
    if not is_valid:
        raise TypeError(f"{option} takes {expected}, not {type(value).__name__}")


def validate_number(
    option: str, value: Any, expected: str, minimum: float, maximum: float = math.inf
) -> float:
    require_type(
        isinstance(value, Real | Decimal) and not isinstance(value, bool), option, expected, value
    )
    if not minimum <= float(value) <= maximum:
        raise ValueError(f"{option} takes {expected}, not {value}")
    return float(value)


def validate_integer(option: str, value: Any, minimum: int) -> int:
    expected = f"an integer, {minimum} or more"
    require_type(isinstance(value, int), option, expected, value)
    return int(validate_number(option, value, expected, minimum))


def validate_seconds(option: str, value: Any, minimum: float) -> float:
    expected = "seconds or a timedelta" + (", above zero" if minimum > 0 else ", zero or more")
    value = value.total_seconds() if isinstance(value, timedelta) else value
    return validate_number(option, value, expected, minimum)


def validate_flags(**options: object) -> None:
    for option, value in options.items():
        require_type(isinstance(value, bool), option, "True or False", value)


def validate_label(option: str, value: Any) -> None:
    expected = "a string of 1 to 200 characters"
    require_type(isinstance(value, str), option, expected, value)
    if not value.strip() or len(value) > 200:
        raise ValueError(f"{option} takes {expected}")


def validate_service(option: str, value: object, expected: str, methods: list[str]) -> None:
    if value is not None:
        has_methods = all(callable(getattr(value, method, None)) for method in methods)
        require_type(has_methods and not isinstance(value, type), option, expected, value)


def validate_list(option: str, values: Any, expected: str) -> tuple[Any, ...]:
    require_type(
        isinstance(values, Iterable) and not isinstance(values, str), option, expected, values
    )
    return tuple(values)


def validate_functions(option: str, values: Any) -> tuple[Any, ...]:
    functions = validate_list(option, values, "a list of functions")
    for function in functions:
        require_type(callable(function), option, "a list of functions", function)
    return functions
