"""Routes a cache backend's methods to the recorder, or to the shadow's `CacheView`."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, ClassVar, cast

from ..._errors import raise_if_interrupt
from ..._recording.interceptor import Interceptor, ResponseEncoder, return_unchanged
from ..._recording.patching import Patch, intercept
from ..._recording.recorder import PrecopiedData, Recorder
from ..._recording.replayer import get_replayer
from .view import (
    CACHE,
    INVALIDATIONS,
    SESSION_PREFIX,
    CacheView,
    Entry,
    encode_entries,
    uses_cache_view,
)


class CacheCall:
    """One call of a backend's method.

    A subclass has a method for each of its library's, which translates the arguments to one of the
    operations here. An operation records `send_request()`, or in a shadow applies to `view`.
    """

    null_backend: ClassVar[str]  # the name of the class that stores nothing

    def __init__(self, interceptor: Interceptor, backend: Any, send_request: partial[Any]) -> None:
        self.interceptor, self.backend, self.send_request = interceptor, backend, send_request
        self._key_arguments: dict[str, tuple[Any, Any]] = {}
        self._is_sent, self.view = False, None
        if replayer := get_replayer():
            self.view = CacheView(replayer, self._get_cache_name(), self._read_full_key)

    @classmethod
    def declare_patches(cls, base_class: str, names: str, is_required: bool = True) -> list[Patch]:
        options = {"includes_subclasses": True, "is_required": is_required}
        return [
            intercept(base_class, name, partial(cls._intercept, name), **options)  # type: ignore[arg-type]
            for name in names.split()
        ]

    @classmethod
    def _intercept(
        cls, name: str, interceptor: Interceptor, original: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        backend, replayer = args[0], get_replayer()
        uses_real_cache = replayer and not uses_cache_view(replayer)
        if uses_real_cache or type(backend).__name__ == cls.null_backend:
            return original(*args, **kwargs)
        if name.endswith("_many") and args[1:] and hasattr(args[1], "__next__"):
            args = backend, list(args[1]), *args[2:]
        call = cls(interceptor, backend, partial(original, *args, **kwargs))
        try:
            return getattr(call, name)(*args[1:], **kwargs)
        except Exception as error:
            if call._is_sent or replayer:
                raise
            # The backend's method has different parameters from its base class's.
            cast(Recorder, interceptor).mark_incomplete(error)
            raise_if_interrupt(error)
        return original(*args, **kwargs)

    def find_alias(self) -> str | None:
        """Return the backend's name in the application's configuration."""
        raise NotImplementedError

    def read_entry(self, key: Any, version: Any) -> Entry:
        """Read from the real backend, in a shadow."""
        raise NotImplementedError

    def build_full_key(self, key: Any, version: Any) -> str:
        return str(key)

    def _get_cache_name(self) -> str:
        """Return a name that is the same in every thread and process, if there is one."""
        attributes = vars(self.backend)
        if "_shadowflow_alias" not in attributes and (alias := self.find_alias()):
            attributes["_shadowflow_alias"] = alias
        return attributes.get("_shadowflow_alias") or f"unnamed {id(self.backend)}"

    def _build_full_keys(self, keys: Iterable[Any], version: Any) -> list[str]:
        pairs = [(self.build_full_key(key, version), (key, version)) for key in keys]
        self._key_arguments.update(pairs)
        return [full_key for full_key, _ in pairs]

    def _read_full_key(self, full_key: str) -> Entry:
        return self.read_entry(*self._key_arguments[full_key])

    def _record(
        self,
        verb: str,
        keys: Iterable[Any],
        version: Any,
        encode_response: ResponseEncoder = return_unchanged,
        delta: Any = 0,
    ) -> Any:
        def build_request() -> PrecopiedData:
            full_keys = [self.build_full_key(key, version) for key in keys]
            request = self._get_cache_name(), verb, full_keys, delta
            return PrecopiedData(request, 2, sum(map(len, full_keys)))

        self._is_sent = True
        return self.interceptor.intercept_call(
            CACHE, build_request, self.send_request, encode_response
        )

    def report_invalidation(self, keys: Iterable[Any] | None, version: Any = None) -> None:
        """Report the deletion of `keys`, or of all keys. Sessions are compared at `@.session`."""

        def build_request() -> tuple[str, list[str] | None]:
            if keys is None:
                return self._get_cache_name(), None
            full_keys = {self.build_full_key(key, version) for key in keys}
            return self._get_cache_name(), [key for key in full_keys if SESSION_PREFIX not in key]

        self.interceptor.intercept_call(INVALIDATIONS, build_request, lambda: None)

    def get_entries(
        self,
        keys: Iterable[Any],
        version: Any,
        to_entries: Callable[[Any], list[Entry]],
        from_entries: Callable[[list[Entry]], Any],
    ) -> Any:
        """The two functions convert between the method's result and one entry for each key."""
        if self.view:
            return from_entries([*map(self.view.get, self._build_full_keys(keys, version))])
        return self._record(
            "get", keys, version, lambda value, _: encode_entries(to_entries(value))
        )

    def apply_to_key(self, verb: str, key: Any, version: Any, *entry: Entry) -> Any:
        """`verb` is `has`, `add` or `delete`. Each returns a boolean."""
        if verb == "delete":
            self.report_invalidation([key], version)
        if not self.view:
            return self._record(verb, [key], version)
        return getattr(self.view, verb)(*self._build_full_keys([key], version), *entry)

    def put_entries(
        self, verb: str, entries: Mapping[Any, Entry], version: Any, default: Any
    ) -> Any:
        if verb == "delete many":
            self.report_invalidation(entries, version)
        if not self.view:
            return self._record(verb, entries, version)
        full_keys = self._build_full_keys(entries, version)
        result = self.view.replay_result(verb, full_keys, default)
        for full_key, entry in zip(full_keys, entries.values(), strict=True):
            self.view.put(full_key, entry)
        return result

    def increment_key(self, key: Any, version: Any, delta: Any, initial: Entry) -> Any:
        """A missing key starts from `initial`. If that is empty too, this raises `ValueError`."""
        if not self.view:
            return self._record("count", [key], version, delta=delta)
        if entry := self.view.increment(self._build_full_keys([key], version)[0], delta, initial):
            return entry[0]
        raise ValueError(f"Key '{key}' not found")

    def clear_entries(self, default: object) -> Any:
        self.report_invalidation(None)
        if not self.view:
            return self._record("clear", [], None)
        self.view.clear()
        return self.view.replay_result("clear", [], default)
