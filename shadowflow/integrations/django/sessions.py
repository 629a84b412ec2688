"""Tracks a function's changes to Django's sessions and messages. A shadow never saves a session.

The session store's I/O is not recorded: its keys are random, its data is signed with the time, and
both are credentials.
"""

import hashlib
import secrets
import sys
from functools import partial
from typing import Any

from ..._comparison import Outcome
from ..._context import block_operation, get_context
from ..._recording.interceptor import Interceptor
from ..._recording.patching import Patch, intercept
from ..._recording.redaction import MASKED
from ..._values.paths import declare_field_names
from ..web.call_state import (
    CallState,
    call_unrecorded,
    contain_state_errors,
    copy_value,
    diff_session,
    find_shadow_state,
    generate_value,
    get_call_states,
    update_call_states,
)
from ..web.middleware_state import mask_cookie
from ..web.stored_calls import call_stored, declare_secret, find_stored_state

_SESSION_CLASS = "django.contrib.sessions.backends.base:SessionBase"
_MESSAGE_STORAGE_CLASS = "django.contrib.messages.storage.base:BaseStorage"
_COOKIE_BACKEND = "django.contrib.sessions.backends.signed_cookies"  # it performs no I/O
_NEW_SESSION_KEY = "session key"
_NOT_IN_CASE = (
    "the shadow read a session that is not in the case: the recorded call did not load it"
)
declare_field_names(
    "_cleared _created _saved _deleted _others _messages _messages_read extra_tags "  # noqa: SIM905
    "_auth_user_id _auth_user_backend _auth_user_hash _session_expiry".split()
)


class _SessionTracker:
    """One session's data at its first access, and the operations on its store."""

    def __init__(self, session: Any) -> None:
        self.session = session
        self.initial_data: dict[str, Any] | None = None
        self.operations: dict[str, object] = {}

    def get_changes(self) -> dict[str, object]:
        if self.initial_data is None:
            return self.operations
        state = vars(self.session)
        data, is_modified = state.get("_session_cache", {}), bool(state.get("modified"))
        return diff_session(self.initial_data, data, is_modified=is_modified) | self.operations


class _SessionTrackers(dict[int, _SessionTracker]):
    """One call's trackers, by the id of the session."""


class _MessageChanges(dict[str, Any]):
    """The messages that one call added, and whether it read any."""


def _get_tracker(state: CallState, session: Any) -> _SessionTracker:
    trackers = state.get_state(_SessionTrackers)
    return trackers.get(id(session)) or trackers.setdefault(id(session), _SessionTracker(session))


def _record_operation(session: Any, name: str, value: object = True) -> None:
    update_call_states(lambda state: _get_tracker(state, session).operations.update({name: value}))


def get_session_changes(state: CallState) -> dict[str, object]:
    trackers = (state.find_state(_SessionTrackers) or {}).values()
    first, *others = [changes for tracker in trackers if (changes := tracker.get_changes())] or [{}]
    messages: dict[str, Any] = state.find_state(_MessageChanges) or {}
    return first | messages | ({"_others": others} if others else {})


def _store_initial_data(session: Any, data: dict[str, Any], state: CallState) -> None:
    if (tracker := _get_tracker(state, session)).initial_data is None:
        tracker.initial_data = copy_value(data)


def _wrap_session_property(original: Any) -> property:
    def get_session_data(session: Any) -> Any:
        data = original.fget(session)
        if get_context().interceptor is not None:
            update_call_states(partial(_store_initial_data, session, data))
        return data

    return property(get_session_data)


def _clear_session(_interceptor: Interceptor, original: Any, session: Any) -> None:
    original(session)
    update_call_states(lambda state: setattr(_get_tracker(state, session), "initial_data", {}))
    _record_operation(session, "_cleared")


def _load_session(interceptor: Interceptor, original: Any, session: Any) -> Any:
    name, state = ("session", declare_secret(session.session_key)), find_shadow_state()
    if state and state.is_stored and session.session_key:  # the store has no row for a surrogate
        if not find_stored_state(name):
            raise block_operation(_NOT_IN_CASE, outcome=Outcome.UNCOMPARABLE)
        data, key = state.replay_value(name, lambda: state.generated_values[name][-1])
    else:
        data, key = generate_value(name, lambda: (original(session), session.session_key))
    if interceptor.is_replaying:
        session._session_key = key  # `load` resets a key that is not in the store
    return data


def _is_cookie_session(session: Any) -> bool:
    return any(cls.__module__ == _COOKIE_BACKEND for cls in type(session).__mro__)


def _skips_store(interceptor: Interceptor, session: Any) -> bool:
    return interceptor.is_replaying and not _is_cookie_session(session)


def _save_session(
    name: str, interceptor: Interceptor, original: Any, session: Any, *args: Any, **kwargs: Any
) -> Any:
    is_new, result = name == "create" or session.session_key is None, None
    if not _skips_store(interceptor, session):
        result = call_unrecorded(partial(original, session, *args, **kwargs))
        if is_new:
            generate_value(_NEW_SESSION_KEY, lambda: session.session_key)
    elif is_new:
        session._session_key = generate_value(_NEW_SESSION_KEY, secrets.token_hex)
        session.modified = True
        vars(session).setdefault("_session_cache", {})
    declare_secret(session.session_key)
    if get_call_states() and _is_cookie_session(session):
        mask_cookie(session.session_key, MASKED)
    _record_operation(session, "_created" if is_new else "_saved")
    return result


def _delete_session(
    interceptor: Interceptor, original: Any, session: Any, *args: Any, **kwargs: Any
) -> Any:
    with contain_state_errors():
        if key := next(iter((*args, *kwargs.values())), None) or session.session_key:
            digest = hashlib.sha256(str(key).encode()).hexdigest()[:12]
            digest = call_stored(("session digest", declare_secret(key)), digest.__str__)
            _record_operation(session, "_deleted", digest)
    if _skips_store(interceptor, session):
        return None
    return call_unrecorded(partial(original, session, *args, **kwargs))


def _add_message(_: Interceptor, original: Any, storage: Any, *args: Any, **kwargs: Any) -> None:
    def record_messages(state: CallState) -> None:
        changes = state.get_state(_MessageChanges)
        for message in storage._queued_messages[initial_count:]:
            changes.setdefault("_messages", []).append(vars(message).copy())

    with contain_state_errors():
        initial_count = len(storage._queued_messages)
    original(storage, *args, **kwargs)
    update_call_states(record_messages)


def _iterate_messages(_interceptor: Interceptor, original: Any, storage: Any) -> Any:
    messages = original(storage)
    with contain_state_errors():
        # A template's messages are compared in the page, whether or not the view rendered it.
        caller_module = str(sys._getframe(2).f_globals.get("__name__"))
        if storage._loaded_messages and not caller_module.startswith("django.template."):
            for state in get_call_states():
                state.get_state(_MessageChanges)["_messages_read"] = True
    return messages


def _store_messages(
    _: Interceptor,
    original: Any,
    storage: Any,
    messages: Any,
    response: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The new messages are compared under `@.session`. The count shows if old ones were kept."""
    unstored_messages = original(storage, messages, response, *args, **kwargs)
    with contain_state_errors():
        if get_call_states() and (cookie := response.cookies[storage.cookie_name].value):
            mask_cookie(cookie, f"{len(messages) - len(unstored_messages)} signed message(s)")
    return unstored_messages


_intercept_backends = partial(intercept, _SESSION_CLASS, includes_subclasses=True)
PATCHES = [
    Patch(_SESSION_CLASS, "_session", _wrap_session_property),
    _intercept_backends("load", _load_session),
    _intercept_backends("clear", _clear_session),
    _intercept_backends("create", partial(_save_session, "create")),
    _intercept_backends("save", partial(_save_session, "save")),
    _intercept_backends("delete", _delete_session),
    intercept(_MESSAGE_STORAGE_CLASS, "add", _add_message),
    intercept(_MESSAGE_STORAGE_CLASS, "__iter__", _iterate_messages),
    intercept("django.contrib.messages.storage.cookie:CookieStorage", "_store", _store_messages),
]
