"""Records the serving function's cache calls, and derives from them a shadow's view of a cache.

A request is `(cache_name, verb, keys, delta)`. The response to `get` is an `Entry` for each key,
and to any other verb it is the call's result. From these, a shadow infers what each key held before
the serving function stored to it. If that is unknown it gets a miss, which is always valid.
"""

import pickle
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..._context import Mode, use_interceptor
from ..._errors import contain_errors
from ..._recording.allowlist import ALLOW_ALL, Allowlist
from ..._recording.channel import Interaction, MatchedWrite, UncomparedChannel, Write
from ..._recording.index import RecordingIndex
from ..._recording.recorder import PrecopiedData
from ..._recording.replayer import Replayer, ReplayStopped, create_empty_replayer
from ..._runtime.imports import is_import_or_finalizer
from ..._values.copy.copier import Copier

type Entry = Sequence[Any]
"""The content of a key: one value, or none for a miss."""

_UNKNOWN = sentinel("_UNKNOWN")  # the value of a key that is only known to exist
# The live response's templates may be rendered, and their fragments stored, after the flow returns.
_FRAGMENT_PREFIXES = "template.cache.", "_template_fragment_cache_"
SESSION_PREFIX = "django.contrib.sessions"


class _CacheChannel(UncomparedChannel):
    name = "cache"

    def redact_for_case(self, request: Any, response: Any) -> tuple[Any, Any]:
        """The key of a cached session contains its cookie."""
        cache_name, verb, keys, _ = request
        if any(SESSION_PREFIX in key for key in keys):
            return (cache_name, verb, [], 0), []
        return request, _decode_response(response)


class _InvalidationChannel(UncomparedChannel):
    """A request is a cache's name, and the deleted keys or else None if it was cleared."""

    name = "invalidations"

    def get_writes(self, request: Any) -> Sequence[Write]:
        name, keys = request
        contents = [{"clear": True}] if keys is None else [{"delete": key} for key in keys]
        return [
            Write(("cache",), {"cache": name, **content}, sort_key=f"{name} {content}")
            for content in contents
        ]

    def build_response(self, request: Any, matches: Sequence[MatchedWrite | None]) -> None:
        return None


CACHE, INVALIDATIONS = _CacheChannel(), _InvalidationChannel()


@dataclass(frozen=True)
class _PickledEntries:
    data: bytes


def encode_entries(entries: list[Entry]) -> object:
    """Cached values are usually picklable, and pickling is many times faster than copying."""
    with contain_errors():
        data = pickle.dumps(entries, pickle.HIGHEST_PROTOCOL)
        return PrecopiedData(_PickledEntries(data), 2, len(data))
    return entries


def _decode_response(response: Any) -> Any:
    return pickle.loads(response.data) if type(response) is _PickledEntries else response


class _BackendRead:
    """Marks the replayer under which a `CacheView` reads from the real backend."""


def uses_cache_view(replayer: Replayer) -> bool:
    """False for code that gets the real cache: a log handler, an import, or a view's real read."""
    is_backend_read = replayer.find_state(_BackendRead) is not None
    return not (replayer.allowlist is ALLOW_ALL or is_backend_read or is_import_or_finalizer())


class _KeyState:
    is_overwritten = False  # by the serving function, so its later reads show its own value
    recorded_delta: Any = 0  # the sum of the serving function's increments
    shadow_delta: Any = 0
    shadow_entry: Sequence[bytes] | None = None  # what the shadow has stored, pickled

    def __init__(self) -> None:
        self.observations: deque[tuple[Entry, Interaction]] = deque()  # the serving function's


class _CacheState:
    """What the serving function did with all caches, and what one shadow has done."""

    def __init__(self, recording: RecordingIndex) -> None:
        self.keys: defaultdict[tuple[str, str], _KeyState] = defaultdict(_KeyState)
        self.changed_keys: set[str] = set()  # in any cache, because two may share their storage
        self.cleared_in_recording: set[str] = set()
        self.cleared_in_shadow: set[str] = set()
        self.interactions: defaultdict[object, deque[Interaction]] = defaultdict(deque)
        for interaction in recording.interactions:
            if interaction.channel is CACHE:
                self._add_interaction(interaction)

    def _add_interaction(self, interaction: Interaction) -> None:
        cache_name, verb, keys, delta = interaction.request
        response = _decode_response(interaction.response)
        self.interactions[cache_name, verb, *keys].append(interaction)
        if verb == "clear":
            self.cleared_in_recording.add(cache_name)
        for index, key in enumerate(keys):
            state = self.keys[cache_name, key]
            entry: Any = None
            if interaction.error is not None or (verb in ("get", "count") and response is None):
                entry = ()
            elif verb == "get":
                entry = response[index]
                if entry and state.recorded_delta:
                    entry = [entry[0] - state.recorded_delta]
            elif verb == "count":
                state.recorded_delta += delta
                entry = [response - state.recorded_delta]
            elif verb in ("has", "add", "delete"):
                entry = [_UNKNOWN] if bool(response) != (verb == "add") else ()
            is_replaced = state.is_overwritten or cache_name in self.cleared_in_recording
            if entry is not None and not is_replaced:
                state.observations.append((entry, interaction))
            if verb not in ("get", "has") and (verb != "add" or response):
                self.changed_keys.add(key)
                state.is_overwritten |= verb != "count" and interaction.error is None


class CacheView:
    """One cache in one shadow. `read_backend` reads a key from the real cache."""

    def __init__(self, replayer: Replayer, name: str, read_backend: Callable[[str], Entry]) -> None:
        self._replayer, self._name, self._read_backend = replayer, name, read_backend
        # A result's lazy parts are read under another replayer, which continues from this state.
        function_replayer = replayer.previous or replayer
        self._state = function_replayer.get_state(_CacheState, function_replayer.recording)

    def _consume_interaction(self, interaction: Interaction) -> None:
        self._replayer.seconds += interaction.seconds / max(len(interaction.request[2]), 1)
        if interaction.error is not None:
            raise Copier().copy(interaction.error)

    def _take_observation(self, state: _KeyState) -> Entry:
        """Return the next entry that the serving function observed. The last one repeats."""
        if not (observations := state.observations):
            return [_UNKNOWN]
        entry, interaction = observations.popleft() if len(observations) > 1 else observations[0]
        self._consume_interaction(interaction)
        return entry

    def _read_live_entry(self, key: str) -> Entry:
        state = self._state
        is_changed = key in state.changed_keys or self._name in state.cleared_in_recording
        if is_changed or any(prefix in key for prefix in _FRAGMENT_PREFIXES):
            return ()
        # The backend's SQL or Redis calls are guarded like any others, but are not compared.
        replayer = create_empty_replayer(Allowlist())
        replayer.get_state(_BackendRead)
        try:
            with use_interceptor(replayer, Mode.PASSTHROUGH):
                return self._read_backend(key)
        except ReplayStopped:  # the backend tried to delete an expired entry
            return ()

    def get(self, key: str, *, needs_value: bool = True) -> Entry:
        state = self._state.keys[self._name, key]
        if state.shadow_entry is not None or self._name in self._state.cleared_in_shadow:
            return [pickle.loads(data) for data in state.shadow_entry or ()]
        entry = self._take_observation(state)
        if entry and entry[0] is _UNKNOWN:
            if state.observations and not needs_value:
                return entry
            known = (later for later, _ in state.observations if later and later[0] is not _UNKNOWN)
            entry = next(known, ()) or self._read_live_entry(key)
        delta = state.shadow_delta
        return [value + delta if delta else Copier().copy(value) for value in entry]

    def has(self, key: str) -> bool:
        return bool(self.get(key, needs_value=False))

    def put(self, key: str, entry: Entry) -> None:
        self._state.keys[self._name, key].shadow_entry = [pickle.dumps(value) for value in entry]

    def add(self, key: str, entry: Entry) -> bool:
        if is_new := not self.has(key):
            self.put(key, entry)
        return is_new

    def delete(self, key: str) -> bool:
        existed = self.has(key)
        self.put(key, ())
        return existed

    def increment(self, key: str, delta: Any, initial: Entry) -> Entry:
        """Increments that other processes made during the serving function stay visible."""
        state, old_entry = self._state.keys[self._name, key], self.get(key)
        entry = [value + delta for value in old_entry or initial]
        if old_entry and state.shadow_entry is None and state.recorded_delta:
            state.shadow_delta += delta
        elif entry:
            self.put(key, entry)
        return entry

    def clear(self) -> None:
        self._state.cleared_in_shadow.add(self._name)
        for (cache_name, _), state in list(self._state.keys.items()):
            if cache_name == self._name:
                state.shadow_entry = None

    def replay_result(self, verb: str, keys: Sequence[str], default: object) -> Any:
        """Return the result of the serving function's equal call, or else `default`."""
        if not (interactions := self._state.interactions.get((self._name, verb, *keys))):
            return default
        self._consume_interaction(interaction := interactions.popleft())
        return Copier().copy(interaction.response)
