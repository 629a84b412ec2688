"""A flow's comparison options, validated and compiled."""

import copy
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from fractions import Fraction
from functools import partial
from math import isfinite
from typing import Any

from .patterns import Pattern, create_root_state, follow_steps, parse_pattern

NUMBER_TYPES = frozenset({int, float, Decimal, Fraction})


def _parse_patterns(option: str, texts: object) -> list[Pattern]:
    if isinstance(texts, str | bytes | Mapping) or not isinstance(texts, Iterable):
        raise TypeError(f'{option} takes a list of path patterns, such as ["$.items[*].id"]')
    return [parse_pattern(option, text) for text in texts]


def _parse_normalizers(normalize: Mapping[str, Callable[[Any], object]]) -> list[Pattern]:
    if not all(map(callable, normalize.values())):
        raise TypeError('normalize takes patterns and functions, such as {"$.html": markup}')
    return [  # a pattern must be hashable; a partial is, even if `function` is not
        parse_pattern("normalize", text)._replace(normalizer=partial(function), order=order)
        for order, (text, function) in enumerate(normalize.items())
    ]


def convert_to_fraction(number: Any) -> Fraction | None:
    """Return the exact value of `number`, or None if no tolerance can apply to it."""
    if type(number) is float and not isfinite(number):
        return None
    # Decimal("1e999999999") takes a few bytes, but as a fraction it would exhaust memory.
    if type(number) is Decimal and not (number.is_finite() and abs(number.adjusted()) < 10_000):
        return None
    return Fraction(number)


def _parse_tolerance(option: str, value: Any) -> Fraction:
    if value is None:
        return Fraction(0)
    if isinstance(value, bool) or not isinstance(value, tuple(NUMBER_TYPES)):
        raise TypeError(f"{option} takes a number or None, not {type(value).__name__}")
    bound = convert_to_fraction(float(value) if isinstance(value, float) else value)
    if bound is None or bound < 0:
        raise ValueError(f"{option} takes a finite number that is not negative, not {value}")
    # The float 0.3 is slightly less than 3/10, which is the intended value.
    return max(bound, Fraction(str(value))) if isinstance(value, float) else bound


class Rules:
    """`root` is the initial pattern state for the diff. A snapshot uses the other two roots."""

    def __init__(
        self,
        *,
        ignore: Iterable[str] = (),
        unordered: Iterable[str] = (),
        keyed: Mapping[str, str] | None = None,
        rel_tol: float | Decimal | Fraction | None = None,
        abs_tol: float | Decimal | Fraction | None = None,
        compare_classes: bool = True,
        normalize: Mapping[str, Callable[[Any], object]] | None = None,
    ) -> None:
        keyed = {} if keyed is None else keyed
        if not isinstance(keyed, Mapping) or not all(isinstance(v, str) for v in keyed.values()):
            raise TypeError('keyed takes patterns and field names, such as {"items": "id"}')
        ignored = _parse_patterns("ignore", ignore)
        reordered = _parse_patterns("unordered", unordered)
        reordered += [parse_pattern("keyed", text, field) for text, field in keyed.items()]
        normalized = _parse_normalizers(normalize or {})
        groups = ignored + reordered, ignored, normalized and ignored + normalized
        self.root_state, self.ignore_state, self.normalize_state = map(create_root_state, groups)
        self._write_roots = [create_root_state(patterns, "@") for patterns in groups]
        self.patterns = ignored + reordered + normalized
        self.compare_classes = compare_classes
        self.has_tolerance = rel_tol is not None or abs_tol is not None
        self._rel_tol = _parse_tolerance("rel_tol", rel_tol)
        self._abs_tol = _parse_tolerance("abs_tol", abs_tol)
        self.float_rel_tol = float(min(self._rel_tol, Fraction(10**300)))
        self.float_abs_tol = float(min(self._abs_tol, Fraction(10**300)))

    def get_write_rules(self, target: Iterable[str]) -> Rules:
        """Return these rules as they apply to the writes to `target`, such as `@.sql.orders`."""
        rules = copy.copy(self)
        roots = [follow_steps(root, target) for root in self._write_roots]
        rules.root_state, rules.ignore_state, rules.normalize_state = roots
        return rules

    def is_close(self, a: Any, b: Any) -> bool:
        """`math.isclose` without rounding errors. False for a non-number, and for two ints."""
        if type(a) not in NUMBER_TYPES or type(b) not in NUMBER_TYPES or type(a) is type(b) is int:
            return False
        return self.is_within_tolerance(a, b)

    def is_within_tolerance(self, a: Any, b: Any) -> bool:
        if type(a) is type(b) is float and 1e-100 < (distance := abs(a - b)) < 1e100:
            # Floats are 30 times faster than fractions, and exact enough except near the bound.
            bound = max(self.float_rel_tol * max(abs(a), abs(b)), self.float_abs_tol)
            if not 0.999 * bound < distance < 1.001 * bound:
                return bool(distance < bound)
        x, y = convert_to_fraction(a), convert_to_fraction(b)
        if x is None or y is None:
            return False
        return abs(x - y) <= max(self._rel_tol * max(abs(x), abs(y)), self._abs_tol)


NO_RULES = Rules()
