"""Detects a memo that both sides can store into, where one's entry may hide the other's code."""

import dis
from collections import Counter
from collections.abc import Iterator, Mapping
from inspect import unwrap
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from ..._application import is_application_class
from ..._context import ShadowRun, StateStore
from ..._values.introspection import get_class_attribute
from .bytecode import Attribute, Global, Item, Local
from .module_state import get_module_state
from .references import UNKNOWN, Reference, Scope, is_instance, resolve_target
from .watched_code import get_analysis

MEMO_REASON = (
    "both functions can store into {}, so a value that one stored may have hidden the other's "
    "code; give the candidate a variable of its own"
)
_MAX_NOTED_CALLS = 50  # of one function


class _Entry(NamedTuple):
    """One call of a function. `kinds` has each argument's code, or else its class."""

    code: CodeType
    globals: dict[str, Any]
    kinds: dict[str, Any]
    arguments: dict[str, Any]  # for the serving function only their ids, so that they can be freed


class _Entries(dict[object, _Entry]):
    pass


class _EntryCounts(Counter[int]):
    """By the id of the code."""


def note_entry(store: StateStore, frame: FrameType, *, keeps_arguments: bool) -> None:
    counts, code_id = store.get_state(_EntryCounts), id(frame.f_code)
    counts[code_id] += 1
    if counts[code_id] > _MAX_NOTED_CALLS:
        return
    entries, arguments = store.get_state(_Entries), dict(frame.f_locals)
    kinds = [
        value.__code__ if type(value) is FunctionType else type(value)
        for value in arguments.values()
    ]
    if (key := (code_id, *kinds)) not in entries:
        values = arguments.values() if keeps_arguments else map(id, arguments.values())
        entries[key] = _Entry(
            frame.f_code,
            frame.f_globals,
            dict(zip(arguments, kinds, strict=True)),
            dict(zip(arguments, values, strict=True)),
        )


def _describe_code(code: Any, lines: range | None = None) -> object:
    """Equal descriptions mean equal source, wherever it is."""
    if type(code) is not CodeType:
        return code
    return [
        (item.baseopname.replace("_BORROW", ""), _describe_code(item.argval))
        for item in dis.get_instructions(code)
        if item.jump_target is None and (lines is None or item.line_number in lines)
    ]


def _describe_computation(entry: _Entry, lines: range | None) -> object:
    """The function's code, and the code that it calls through its arguments."""
    callees = []
    for function in get_analysis(entry.code).callees:
        match function:
            case Local(name):
                callees.append(entry.kinds.get(name))
            case Attribute(Local(name), method) if isinstance(entry.kinds.get(name), type):
                callees.append(
                    getattr(get_class_attribute(entry.kinds[name], method), "__code__", 0)
                )
    return _describe_code(entry.code, lines), list(map(_describe_code, callees))


def _iterate_memos(
    entry: _Entry, arguments: dict[str, Any]
) -> Iterator[tuple[Any, Reference, Any]]:
    """Yield a key that identifies each of the function's memos, the memo, and its lines."""
    for expression, lines in get_analysis(entry.code).memos:
        target = resolve_target(expression, Scope(entry.globals, arguments))
        owner = target.parent.value if target.parent else UNKNOWN
        is_container = is_instance(owner, Mapping) or is_application_class(type(owner))
        if owner is not UNKNOWN and (is_container or type(expression) is not Item):
            name = expression.name if isinstance(expression, Attribute | Global) else None
            yield (id(owner), name), target, lines


def find_hidden_memo(shadow: ShadowRun, recorder: StateStore) -> str | None:
    """Return a reason if a computation that only the shadow ran shares a memo with a served one."""
    served, entered = recorder.find_state(_Entries), shadow.find_state(_Entries)
    if not (served and entered):
        return None
    state = get_module_state(shadow)
    for entry in [entry for key, entry in list(entered.items()) if key not in served]:
        by_id = {id(value): value for value in entry.arguments.values()}
        for key, target, lines in _iterate_memos(entry, entry.arguments):
            computations = [
                _describe_computation(other, other_lines)
                for other in list(served.values())
                for other_key, _, other_lines in _iterate_memos(other, _restore(other, by_id))
                if other_key == key
            ]
            if computations and _describe_computation(entry, lines) not in computations:
                variable = state.find_variable(target._replace(value=UNKNOWN))
                if variable and not state.is_permitted(target.parent or target):
                    return MEMO_REASON.format(variable)
    return None


def _restore(entry: _Entry, by_id: dict[int, Any]) -> dict[str, Any]:
    """An argument that the shadow did not get too is replaced by its class, for its variables."""
    return {name: by_id.get(key, entry.kinds[name]) for name, key in entry.arguments.items()}


def find_common_cache(shadow: ShadowRun, function: Any, served_function: Any) -> str | None:
    """Return a reason if `cachetools.cached` gives two different functions one cache."""
    cache = getattr(function, "cache", None) if hasattr(function, "__wrapped__") else None
    if not (is_instance(cache, Mapping) and cache is getattr(served_function, "cache", None)):
        return None
    codes = [getattr(unwrap(item), "__code__", item) for item in (function, served_function)]
    is_same = _describe_code(codes[0]) == _describe_code(codes[1])
    if is_same or get_module_state(shadow).is_permitted(Reference(cache)):
        return None
    return MEMO_REASON.format(f"one {type(cache).__name__}")
