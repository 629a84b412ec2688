"""Gives each shadow a copy of a shared client's state: its cookies, headers and pools.

A client is often a global variable, so it is not among the shadow's arguments and cannot be
replaced. Instead, its attributes become descriptors whose value depends on the context.
"""

import copy
from collections.abc import Callable
from typing import Any
from weakref import ref

from .._context import ShadowRun, StateStore, get_context
from .._errors import contain_errors
from .._recording.interceptor import return_unchanged
from .._recording.patching import Patch
from .._recording.recorder import get_recorder
from .._recording.replayer import get_replayer
from .client_calls import get_isolated_shadow

_NOT_STORED = sentinel("_NOT_STORED")
_NEW_CLIENT = sentinel("_NEW_CLIENT")  # created during this call, so it needs no isolation


class _AttributeValues(dict[tuple[int, str], tuple[ref[Any], Any]]):
    """By client id and attribute name: a shadow's copies, or a recorder's initial values."""


class _IsolatedAttribute:
    def __init__(self, copy_value: Callable[[Any], Any], records_initial_value: bool) -> None:
        self._copy_value, self._records_initial_value = copy_value, records_initial_value
        # Code that reads a mutable value may go on to change it.
        self._records_on_read = records_initial_value and copy_value is not return_unchanged

    def __set_name__(self, _owner: type, name: str) -> None:
        self._name = name

    def __get__(self, client: Any, _owner: type | None = None) -> Any:
        if client is None:
            return self
        try:
            live_value = client.__dict__[self._name]
        except KeyError:
            raise AttributeError(self._name) from None
        context = get_context()
        if context.shadow is not None and (shadow := get_isolated_shadow()):
            value = self._get_shadow_value(shadow, client, live_value)
            return live_value if value is _NEW_CLIENT else value
        interceptor = context.interceptor
        if interceptor and self._records_on_read and self._load(interceptor, client) is _NOT_STORED:
            self._record_initial_value(client, live_value)
        return live_value

    def __set__(self, client: Any, value: Any) -> None:
        live_value = client.__dict__.get(self._name, _NEW_CLIENT)
        if (shadow := get_isolated_shadow()) is None:
            self._record_initial_value(client, live_value)
        elif live_value is _NEW_CLIENT:
            self._store(shadow, client, _NEW_CLIENT)
        elif self._load_from_shadow(shadow, client) is not _NEW_CLIENT:
            self._store(shadow, client, value)
            return
        client.__dict__[self._name] = value

    def __delete__(self, client: Any) -> None:
        if get_isolated_shadow() is None:
            del client.__dict__[self._name]

    def _load(self, store: StateStore, client: Any) -> Any:
        entry = store.get_state(_AttributeValues).get((id(client), self._name))
        return entry[1] if entry and entry[0]() is client else _NOT_STORED

    def _store(self, store: StateStore, client: Any, value: Any) -> None:
        store.get_state(_AttributeValues)[id(client), self._name] = ref(client), value

    def _load_from_shadow(self, shadow: ShadowRun, client: Any) -> Any:
        """A copied argument is really changed, since its attributes are compared afterwards."""
        if self._load(shadow, client) is _NOT_STORED and shadow.is_copy and shadow.is_copy(client):
            self._store(shadow, client, _NEW_CLIENT)
        return self._load(shadow, client)

    def _get_shadow_value(self, shadow: ShadowRun, client: Any, live_value: Any) -> Any:
        if (value := self._load_from_shadow(shadow, client)) is _NOT_STORED:
            replayer = get_replayer()
            initial = self._load(replayer.recorder, client) if replayer else _NOT_STORED
            has_initial = initial is not _NOT_STORED and initial is not _NEW_CLIENT
            value = self._copy_value(initial if has_initial else live_value)
            self._store(shadow, client, value)
        return value

    def _record_initial_value(self, client: Any, value: Any) -> None:
        if self._records_initial_value and (innermost := get_recorder()):
            for recorder in innermost.get_active_interceptors():
                if self._load(recorder, client) is _NOT_STORED:
                    with contain_errors():  # the shadow then starts from the later value
                        initial = value if value is _NEW_CLIENT else self._copy_value(value)
                        self._store(recorder, client, initial)


def isolate_attributes(
    owner: str,
    names: str,
    copy_value: Callable[[Any], Any] = copy.copy,
    *,
    records_initial_value: bool = True,
) -> Patch:
    """Declare that a shadow reads and assigns only copies of these instance attributes.

    With `records_initial_value`, it gets a copy of the value from before the serving function ran.
    """
    return Patch(
        owner, names, lambda _: _IsolatedAttribute(copy_value, records_initial_value), is_new=True
    )


def copy_containers(value: Any) -> Any:
    """Copy nested dicts and the lists in them, and share all other values."""
    if type(value) is dict:
        return {key: copy_containers(item) for key, item in value.copy().items()}
    return list(value) if type(value) is list else value
