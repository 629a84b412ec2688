"""Stores the results of the functions that the replay of a case cannot compute again.

A check of a credential would reject its surrogate, and a process's cache would be cold. A live
shadow has the real credentials and the warm cache, so it calls these functions as usual.
"""

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any

from ..._errors import contain_errors
from ..._recording.interceptor import Interceptor
from ..._recording.patching import Patch, intercept
from ..._recording.surrogates import replace_credentials, replace_secret
from ..._values.scalars import IMMUTABLE_TYPES
from ..._values.serialize.codec import Serializer
from .call_state import CallState, copy_value, find_shadow_state, get_call_states

_SECRETS = "secrets"  # a key of `generated_values` that is never stored
_MAX_VALUE_BYTES = 2**20


def declare_secret[T](secret: T) -> T:
    """Return `secret`, and make the running calls' cases hold a surrogate wherever it occurs."""
    if isinstance(secret, str | bytes):
        for state in get_call_states():
            state.generated_values[_SECRETS].append(secret)
    return secret


def encode_stored_values(state: CallState) -> dict[Hashable, list[Any]]:
    """Return `state.generated_values` as data for `serialize_value`."""
    values = state.generated_values.copy()
    surrogates = {secret: replace_secret(secret) for secret in set(values.pop(_SECRETS, ()))}

    def redact_key(key: Any) -> Any:
        """The search of the whole case would skip a short password."""
        return tuple(map(redact_key, key)) if type(key) is tuple else surrogates.get(key, key)

    entries = [
        (redact_key(key), replace_credentials(results))
        for key, results in values.items()
        if results
    ]
    return dict(filter(Serializer(_MAX_VALUE_BYTES).can_write, entries))


def _freeze_value(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozendict({key: _freeze_value(item) for key, item in dict.items(value)})
    if type(value) in (list, tuple):
        return tuple(map(_freeze_value, value))
    if type(value) in (set, frozenset):
        return frozenset(map(_freeze_value, value))
    if isinstance(value, str):
        return str.__str__(value)
    if type(value) not in IMMUTABLE_TYPES:
        raise TypeError(f"a {type(value).__name__} cannot be part of a key")
    return value  # type: ignore[no-any-return]


def find_stored_state(key: Hashable) -> CallState | None:
    """Return the shadow's state, if it replays a case that has a result for `key`."""
    state = find_shadow_state()
    return state if state and state.is_stored and state.generated_values.get(key) else None


def call_stored[T](key: Hashable, function: Callable[[], T], *, is_cached: bool = False) -> T:
    """Return `function()` and store it. In the replay of a case, return the result for `key`."""
    if stored := find_stored_state(key):
        if not is_cached:
            with suppress(Exception):  # it must consume the random values that it drew
                function()
        return stored.replay_value(key, lambda: stored.generated_values[key][-1])  # type: ignore[no-any-return]
    result = function()
    with contain_errors():
        for state in get_call_states():
            if not (state.generated_values[key] and (is_cached or state.is_replaying)):
                state.generated_values[key].append(copy_value(result))
    return result


def store_results(
    owner: str,
    name: str,
    get_inputs: Callable[..., object],
    *,
    returns_secret: bool = False,
    is_cached: bool = False,
    includes_subclasses: bool = False,
) -> Patch:
    """Declare a function whose results a case stores.

    Args:
        get_inputs: Takes the function's arguments, and returns the plain data that identifies the
            call, or None to skip it. It omits the server's keys, and passes each credential to
            `declare_secret`.
        returns_secret: The result is a credential.
        is_cached: The function reads a cache of the process, which would query on a miss.
    """

    def call_function(_: Interceptor, original: Any, *args: Any, **kwargs: Any) -> Any:
        function, inputs = partial(original, *args, **kwargs), None
        with contain_errors():
            inputs = _freeze_value(get_inputs(*args, **kwargs))
        if inputs is None:
            return function()
        result = call_stored((f"{owner}.{name}", inputs), function, is_cached=is_cached)
        return declare_secret(result) if returns_secret else result

    return intercept(owner, name, call_function, includes_subclasses=includes_subclasses)
