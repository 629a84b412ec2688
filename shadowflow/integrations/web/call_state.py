"""What a function did inside its request: session changes, uploads, tokens and salts.

These are credentials, so they are kept out of the recording. A case has surrogates for them.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from ..._context import (
    StateStore,
    get_context,
    suppress_instrumentation,
    use_interceptor,
    use_state,
)
from ..._errors import contain_errors
from ..._recording.replayer import create_empty_replayer, get_replayer
from ..._values.copy.copier import Copier
from ..._values.paths import declare_field_names
from ..._values.scalars import IMMUTABLE_TYPES, Literal, format_tagged
from ..._values.snapshot import canonicalize
from ..._values.tree import Deferred

type _Values = dict[Hashable, list[Any]]

_DELETED = Literal(format_tagged("session", "deleted"))
declare_field_names(["_modified", "rendering"])


class StoredValues(dict[Hashable, list[Any]]):
    """The `generated_values` of the case that is being replayed."""


class CallState(StateStore):
    """The state of one function call. A shadow's has the serving function's as its `source`.

    Attributes:
        generated_values: The serving function's tokens, salts and timestamps by key, followed by
            any more that a shadow needed.
        is_stored: `generated_values` came from a case.
        shared: State for all of the calls in one comparison, by class.
        copier: In the serving function's state, the copier of the shadow's arguments.
        error: Why the state is incomplete, which makes the call `uncomparable`.
    """

    copier: Copier | None = None
    error: BaseException | None = None

    def __init__(self, source: CallState | None = None) -> None:
        self._states = {}
        self.is_replaying = source is not None
        self.is_stored: bool
        self.generated_values: _Values
        if source:
            self.is_stored, self.generated_values = source.is_stored, source.generated_values
        else:
            stored = get_context().find_state(StoredValues)
            self.is_stored = stored is not None
            copies = {key: values.copy() for key, values in (stored or {}).items()}
            self.generated_values = defaultdict(list, copies)
        self.shared: dict[type, Any] = source.shared if source else {}
        self._replay_counts: dict[Hashable, int] = defaultdict(int)

    def activate(self) -> CallState:
        """Add this state to those of any enclosing calls, until the context is restored."""
        use_call_states(*get_call_states(), self)
        return self

    def replay_value(self, key: Hashable, generate: Callable[[], Any]) -> Any:
        values, index = self.generated_values[key], self._replay_counts[key]
        if index >= len(values):
            values.append(call_unrecorded(generate))
        self._replay_counts[key] += 1
        return copy_value(values[index])


class RenderingWrites(list[object]):
    """What the templates in one result wrote when they were rendered. It is `@.rendering`."""


class _ActiveStates(tuple[CallState, ...]):
    """The context's call states, outermost first."""


def get_call_states() -> tuple[CallState, ...]:
    return get_context().find_state(_ActiveStates) or ()


def use_call_states(*states: CallState) -> AbstractContextManager[object]:
    return use_state(_ActiveStates(states))


def find_shadow_state() -> CallState | None:
    return next((state for state in get_call_states() if state.is_replaying), None)


def _mark_incomplete(error: BaseException) -> None:
    for state in get_call_states():
        state.error = error.with_traceback(None)


def contain_state_errors() -> contain_errors:
    """In this block, an error makes the call `uncomparable` and does not reach the request."""
    return contain_errors(_mark_incomplete)


def update_call_states(update: Callable[[CallState], object]) -> None:
    with contain_state_errors():
        for state in get_call_states():
            update(state)


def copy_value(value: Any) -> Any:
    return value if type(value) in IMMUTABLE_TYPES else Copier().copy(value)


def call_unrecorded(function: Callable[[], Any]) -> Any:
    """Call `function` without recording or comparing its I/O. A shadow still sends no write."""
    replayer = get_replayer()
    empty_replayer = replayer and create_empty_replayer(replayer.allowlist)
    scope = use_interceptor(empty_replayer) if empty_replayer else suppress_instrumentation()
    with scope, use_call_states():
        return function()


def defer_loading(load: Callable[[], object]) -> Deferred:
    """Defer a lazy part of a result. The changes that `load` makes to a session are ignored."""

    def load_with_temporary_state() -> object:
        with use_call_states(CallState(find_shadow_state() or CallState())):
            return load()

    return Deferred(load_with_temporary_state)


def generate_value(key: Hashable, generate: Callable[[], Any]) -> Any:
    """Return `generate()`, or in a shadow the serving function's next value for `key`."""
    if shadow_state := find_shadow_state():
        return shadow_state.replay_value(key, generate)
    value = call_unrecorded(generate)
    update_call_states(lambda state: state.generated_values[key].append(copy_value(value)))
    return value


def diff_session(
    before: Mapping[Any, Any], after: Mapping[Any, Any], *, is_modified: bool
) -> dict[Any, Any]:
    """Return the items of a session that were added, changed or deleted."""
    changes: dict[Any, Any] = {key: _DELETED for key in before if key not in after}
    for key, value in after.items():
        if key not in before or not _is_equal(before[key], value):
            changes[key] = value
    if changes and not is_modified:  # the framework will not save them
        changes["_modified"] = False
    return changes


def _is_equal(old: object, new: object) -> bool:
    if type(old) in (dict, list, str) and old != new:
        return False
    return old is new or canonicalize(old) == canonicalize(new)  # `==` equates 1 and True
