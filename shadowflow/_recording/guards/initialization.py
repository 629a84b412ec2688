"""Recognizes lazy initialization: code that runs because a test found a variable unset."""

import dis
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from ..._context import ShadowRun
from ..._runtime.imports import iterate_function_frames
from .bytecode import Analysis, Attribute, Expression, Global, Item
from .module_state import ModuleState, get_module_state
from .references import (
    UNBOUND,
    UNKNOWN,
    Reference,
    Scope,
    resolve,
    resolve_attribute,
    resolve_item,
    resolve_target,
)
from .watched_code import watched_codes

# The variable that holds the storage of a cached property, and of a lazy object.
_LAZY_OWNER_NAMES = {"__get__": "instance", "_setup": "self"}


def _is_unset(value: object) -> bool:
    return value is not UNKNOWN and (value is None or type(value) in (object, sentinel))


def _get_key(target: Expression, scope: Scope) -> Any:
    if isinstance(target, Attribute | Global):
        return target.name
    return resolve(target.key, scope).value if type(target) is Item else UNKNOWN


@dataclass(eq=False)
class Initialization:
    """A variable that a shadow has assigned. It may fill the object while `frame` is in `lines`."""

    frame: FrameType
    lines: range
    owner: Any
    key: Any
    old_value: object
    variable: str

    def get_value(self) -> Any:
        if isinstance(self.owner, dict | list):
            return resolve_item(Reference(self.owner), self.key).value
        return resolve_attribute(Reference(self.owner), self.key).value

    def get_active_value(self) -> Any:
        is_active = self.frame.f_lineno in self.lines and self.frame in iterate_function_frames()
        return self.get_value() if is_active else UNBOUND

    def undo(self, shadow: ShadowRun) -> None:
        """Live code would take a variable that was left half initialized for a complete one."""
        opname = dis.opname[self.frame.f_code.co_code[self.frame.f_lasti]]
        has_raised = opname != "RETURN_VALUE" and self.frame.f_lineno in self.lines
        is_interrupted = shadow.blocked or shadow.is_cancelled or has_raised
        if is_interrupted and not get_module_state(shadow).has_started_service:
            is_item, owner = isinstance(self.owner, dict | list), self.owner
            if self.old_value is UNBOUND:
                owner.pop(self.key) if is_item else delattr(owner, self.key)
            elif is_item:
                owner[self.key] = self.old_value
            else:
                setattr(owner, self.key, self.old_value)


def _iterate_analyses() -> Iterator[tuple[FrameType, Analysis]]:
    for frame in iterate_function_frames():
        if (watched := watched_codes.get(id(frame.f_code))) and watched.analysis:
            yield frame, watched.analysis


def _iterate_open_tests() -> Iterator[tuple[FrameType, Expression, range]]:
    """Yield the tests on this stack whose branch for an unset variable is running."""
    for frame, analysis in _iterate_analyses():
        yield from (
            (frame, tested, lines) for tested, lines in analysis.tests if frame.f_lineno in lines
        )


def permit_initialization(
    shadow: ShadowRun,
    frame: FrameType,
    expression: Expression,
    target: Reference,
    scope: Scope,
    variable: str,
) -> bool:
    """Whether a store to `target` initializes it. If so, it is noted."""
    state, key = get_module_state(shadow), _get_key(expression, scope)
    owner = target.parent.value if target.parent else UNKNOWN
    for item in state.initializations:
        if item.owner is owner and item.key == key and item.get_active_value() is not UNBOUND:
            return True
    is_descriptor = frame.f_code.co_name in ("__get__", "__getattr__")
    is_new_item = target.value is UNBOUND and type(expression) is Item and not is_descriptor
    if not _is_unset(target.value) or is_new_item or owner is UNKNOWN:
        return False
    tests = [
        (test_frame, lines)
        for test_frame, tested, lines in _iterate_open_tests()
        if _get_key(tested, Scope(test_frame.f_globals, test_frame.f_locals)) == key
    ]
    if target.value is UNBOUND and (is_descriptor or frame.f_code.co_exceptiontable):
        tests.append((frame, range(frame.f_lineno, frame.f_lineno + 1)))  # `except AttributeError`
    if tests:
        item = Initialization(*tests[-1], owner, key, target.value, variable)
        state.initializations.append(item)
        state.is_current = False
        shadow.cleanup_callbacks.append(lambda: item.undo(shadow))
    return bool(tests)


def _is_initializing(state: ModuleState, frame: FrameType, tested: Expression) -> bool:
    scope = Scope(frame.f_globals, frame.f_locals)
    if any(
        item.frame is frame and item.key == _get_key(tested, scope)
        for item in state.initializations
    ):
        return True
    target = resolve_target(tested, scope)
    is_missing_item = target.value is UNBOUND and type(tested) is Item
    is_unset = _is_unset(target.value) and not is_missing_item
    return is_unset and bool(state.find_variable(target._replace(value=UNKNOWN)))


def find_initializer(shadow: ShadowRun) -> CodeType | None:
    """Return the function on this stack that is initializing a variable or a cache, if any."""
    state = get_module_state(shadow)
    for frame in iterate_function_frames():
        if any(frame.f_code is code for code in state.cached_codes):
            return frame.f_code
    for frame, tested, _ in _iterate_open_tests():
        key = _get_key(tested, Scope(frame.f_globals, frame.f_locals))
        if _is_initializing(state, frame, tested) and _is_stored_on_stack(key):
            return frame.f_code
    return None


def may_initialize(shadow: ShadowRun, frame: FrameType) -> bool:
    """Whether a value that `frame` computes now could be stored for live code."""
    state, watched = get_module_state(shadow), watched_codes.get(id(frame.f_code))
    for tested, lines in watched.analysis.tests if watched and watched.analysis else ():
        key = _get_key(tested, Scope(frame.f_globals, frame.f_locals))
        is_ahead = frame.f_lineno < lines.start and _is_stored_on_stack(key)
        if is_ahead and _is_initializing(state, frame, tested):
            return True
    for caller in iterate_function_frames():
        if str(caller.f_globals.get("__name__")).startswith("cachetools"):
            return True
        if name := _LAZY_OWNER_NAMES.get(caller.f_code.co_name):
            owner = caller.f_locals.get(name)
            if owner is not None and state.find_variable(Reference(owner)):
                return True
    return find_initializer(shadow) is not None


def _is_stored_on_stack(key: object) -> bool:
    """A setting that is merely unset is not about to be initialized."""
    return any(key in analysis.stored_keys for _, analysis in _iterate_analyses())


def joins_threads(initializer: CodeType) -> bool:
    """Whether a function on this stack, down to `initializer`, calls `join()`."""
    for frame, analysis in _iterate_analyses():
        if analysis.calls_join or frame.f_code is initializer:
            return analysis.calls_join
    return False
