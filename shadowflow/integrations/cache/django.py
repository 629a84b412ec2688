"""Django's cache backends, and any other subclass of its `BaseCache`.

`get_or_set`, `in` and the template tag are implemented with the methods that are patched here.
"""

import copy
from functools import partial
from typing import Any

from django.core.cache import caches

from ..base import Integration
from .backend import CacheCall
from .view import Entry

_MISSING = sentinel("_MISSING")


def _build_entry(value: Any, timeout: Any = None) -> Entry:
    is_expired = isinstance(timeout, int | float) and timeout <= 0
    return [] if value is _MISSING or is_expired else [value]


class _DjangoCall(CacheCall):
    null_backend = "DummyCache"

    def find_alias(self) -> str | None:
        backends = caches._connections  # this thread's; the public methods would create them
        aliases = (alias for alias in caches if getattr(backends, alias, None) is self.backend)
        return next(aliases, None)

    def build_full_key(self, key: Any, version: Any) -> str:
        return str(self.backend.make_key(key, version))

    def read_entry(self, key: Any, version: Any) -> Entry:
        backend = self.backend
        if is_memcached := hasattr(backend, "client_servers"):
            backend = copy.copy(backend)  # its client belongs to the caller's thread
            vars(backend).pop("_cache", None)
        try:
            return _build_entry(backend.get(key, _MISSING, version=version))
        finally:
            if is_memcached:
                backend._cache.disconnect_all()

    def get(
        self, key: Any, default: Any = None, version: Any = None, *_: Any, **_extra: Any
    ) -> Any:
        # A stored value may equal `default`, and must still be distinguished from a miss.
        args, options = list(self.send_request.args), dict(self.send_request.keywords)
        if len(args) > 2:
            args[2] = _MISSING
        else:
            options["default"] = _MISSING
        self.send_request = partial(self.send_request.func, *args, **options)
        value = self.get_entries(
            [key],
            version,
            lambda value: [_build_entry(value)],
            lambda entries: entries[0][0] if entries[0] else _MISSING,
        )
        return default if value is _MISSING else value

    def get_many(self, keys: Any, version: Any = None, *_: Any, **_extra: Any) -> Any:
        def to_entries(values: Any) -> list[Entry]:
            return [_build_entry(values.get(key, _MISSING)) for key in keys]

        def from_entries(entries: list[Entry]) -> dict[Any, Any]:
            return {key: entry[0] for key, entry in zip(keys, entries, strict=True) if entry}

        return self.get_entries(keys, version, to_entries, from_entries)

    def has_key(self, key: Any, version: Any = None, *_: Any, **_extra: Any) -> Any:
        return self.apply_to_key("has", key, version)

    def touch(
        self, key: Any, timeout: Any = None, version: Any = None, *_: Any, **_extra: Any
    ) -> Any:
        return self.apply_to_key("has" if _build_entry(None, timeout) else "delete", key, version)

    def set(
        self, key: Any, value: Any, timeout: Any = None, version: Any = None, *_: Any, **extra: Any
    ) -> Any:
        if extra.get("nx"):  # django-redis
            return self.add(key, value, timeout, version)
        return self.put_entries("set", {key: _build_entry(value, timeout)}, version, None)

    def set_many(
        self, data: Any, timeout: Any = None, version: Any = None, *_: Any, **_extra: Any
    ) -> Any:
        entries = {key: _build_entry(value, timeout) for key, value in (data or {}).items()}
        return self.put_entries("set many", entries, version, [])

    def add(
        self, key: Any, value: Any, timeout: Any = None, version: Any = None, *_: Any, **_extra: Any
    ) -> Any:
        return self.apply_to_key("add", key, version, _build_entry(value, timeout))

    def incr(self, key: Any, delta: Any = 1, version: Any = None, *_: Any, **extra: Any) -> Any:
        initial = [0] if extra.get("ignore_key_check") else []  # django-redis
        return self.increment_key(key, version, delta, initial)

    def decr(self, key: Any, delta: Any = 1, version: Any = None, *_: Any, **extra: Any) -> Any:
        return self.incr(key, -delta, version, **extra)

    def delete(self, key: Any, version: Any = None, *_: Any, **_extra: Any) -> Any:
        return self.apply_to_key("delete", key, version)

    def delete_many(self, keys: Any, version: Any = None, *_: Any, **_extra: Any) -> Any:
        return self.put_entries("delete many", dict.fromkeys(keys or (), ()), version, None)

    def clear(self, *_: Any, **_extra: Any) -> Any:
        return self.clear_entries(None)


INTEGRATION = Integration(
    minimum_versions={"django": "5.2"},
    private_names={
        "django.core.cache:CacheHandler": "_connections",
        "django.core.cache.backends.memcached:BaseMemcachedCache": "_cache",
    },
    patches=_DjangoCall.declare_patches(
        "django.core.cache.backends.base:BaseCache",
        "add clear decr delete delete_many get get_many has_key incr set set_many touch",
    ),
)
