"""Path patterns, and the lazily built automaton that matches all of a flow's patterns at once."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from .paths import Step
from .scalars import Literal

_STRING = r'"(?:[^"\\]|\\.)*"'
_SEGMENT = re.compile(
    rf"""(?x)
      (?P<dots>\.\.?) (?: \* | (?P<name>\w[\w-]*) )
    | (?P<deep>\.\.)? \[ (?: \*
                           | (?P<index>[0-9]+)
                           | (?P<json>{_STRING})
                           | '(?P<quoted>[^'\\]*)'
                           | <(?P<literal>(?:{_STRING}|[^">])+)>
                         ) \]
    """
)


class Segment(NamedTuple):
    step: Step | None  # None is the wildcard
    is_recursive: bool  # recursive descent: it matches at any depth


class Pattern(NamedTuple):
    segments: tuple[Segment, ...]
    option: str
    key_field: str | None
    roots: str  # "$" for the result, "@" for the writes, or both
    normalizer: Callable[[Any], object] | None = None
    order: int = 0  # the normalizers of one path run in the order of the `normalize` mapping


def _parse_step(match: re.Match[str]) -> Step | None:
    if match["index"]:
        return int(match["index"])
    if match["json"]:
        return str(json.loads(match["json"]))
    if match["literal"]:
        return Literal(match["literal"])
    return match["name"] or match["quoted"]


def parse_pattern(option: str, text: object, key_field: str | None = None) -> Pattern:
    if not isinstance(text, str):
        raise TypeError(f"{option} takes path patterns as strings, not {type(text).__name__}")
    source = text if text.startswith(("$", "@", ".", "[")) else "." + text
    offset = int(source.startswith(("$", "@")))
    segments = []
    while offset < len(source):
        try:
            if (match := _SEGMENT.match(source, offset)) is None:
                raise ValueError
            segments.append(Segment(_parse_step(match), ".." in (match["dots"], match["deep"])))
        except ValueError:
            column = max(offset - (len(source) - len(text)), 0) + 1
            raise ValueError(
                f"{option}: cannot parse the pattern {text!r} at character {column}; "
                'expected .name, ..name, .*, [3], [*] or ["key"]'
            ) from None
        offset = match.end()
    roots = "$@" if source.startswith("..") else "@" if source.startswith("@") else "$"
    return Pattern(tuple(segments), option, key_field, roots)


type State = PatternState | None
"""None is the state of a path that no pattern can match, nor any path below it."""
type _Positions = frozenset[tuple[Pattern, int]]
"""Patterns, each with the number of its segments that have matched."""
ANY_INDEX = -1  # a step that only a wildcard matches


class PatternState:
    """A state of the automaton: the options that apply at one path, and its transitions."""

    def __init__(self, positions: _Positions, cache: dict[_Positions, PatternState]) -> None:
        self._cache = cache
        self._transitions: dict[Step | None, State] = {}
        self._partial = [(p, index) for p, index in positions if index < len(p.segments)]
        self._explicit_steps = {pattern.segments[index].step for pattern, index in self._partial}
        self._matched = [pattern for pattern, index in positions if index == len(pattern.segments)]
        self._matched.sort(key=lambda pattern: pattern.order)
        options = {pattern.option for pattern in self._matched}
        self.is_ignored = "ignore" in options
        self.is_unordered = "unordered" in options or "keyed" in options
        self.normalizers = [pattern.normalizer for pattern in self._matched if pattern.normalizer]
        key_fields = [p.key_field for p in self._matched if p.key_field is not None]
        self.key_field = min(key_fields, default=None)
        self.has_explicit_index = any(type(step) is int for step in self._explicit_steps)

    def remove_normalizers(self) -> State:
        """Return the state for the output of `normalizers`, to which they do not apply again."""
        applied = [pattern for pattern in self._matched if pattern.normalizer]
        positions = frozenset(position for position in self._partial if position[0] not in applied)
        return _intern_state(positions, self._cache)

    def advance(self, step: Step) -> State:
        symbol = step if step in self._explicit_steps else None
        try:
            return self._transitions[symbol]
        except KeyError:
            positions = set()
            for pattern, index in self._partial:
                segment = pattern.segments[index]
                if segment.is_recursive:
                    positions.add((pattern, index))
                if segment.step is None or segment.step == symbol:
                    positions.add((pattern, index + 1))
            state = _intern_state(frozenset(positions), self._cache)
            return self._transitions.setdefault(symbol, state)


def _intern_state(positions: _Positions, cache: dict[_Positions, PatternState]) -> State:
    if not positions:
        return None
    return cache.get(positions) or cache.setdefault(positions, PatternState(positions, cache))


def create_root_state(patterns: Iterable[Pattern], root: str = "$") -> State:
    return _intern_state(frozenset((p, 0) for p in patterns if root in p.roots), {})


def follow_steps(state: State, steps: Iterable[Step]) -> State:
    """Advance `state` by each step. An ignored state also applies to every path below it."""
    for step in steps:
        if state is not None and not state.is_ignored:
            state = state.advance(step)
    return state
