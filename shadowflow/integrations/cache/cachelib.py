"""cachelib, which provides the backends of Flask-Caching. It represents a miss as None."""

import sys
from functools import partial
from typing import Any

from ..._recording.interceptor import Interceptor
from ..._recording.patching import intercept
from ..base import Integration
from .backend import CacheCall
from .view import Entry


def _to_entries(values: Any) -> list[Entry]:
    return [[] if value is None else [value] for value in values]


def _to_values(entries: list[Entry]) -> list[Any]:
    return [entry[0] if entry else None for entry in entries]


class _CachelibCall(CacheCall):
    null_backend = "NullCache"

    def find_alias(self) -> str | None:
        """A backend is identified by its index among the Flask application's caches."""
        flask = sys.modules.get("flask")
        if not (flask and flask.has_app_context()):
            return None
        backends = enumerate(flask.current_app.extensions.get("cache", {}).values())
        return next((f"flask {index}" for index, item in backends if item is self.backend), None)

    def read_entry(self, key: Any, version: Any) -> Entry:
        return _to_entries([self.backend.get(key)])[0]

    def get(self, key: Any, *_: Any, **_extra: Any) -> Any:
        return self.get_entries(
            [key], None, lambda value: _to_entries([value]), lambda entries: _to_values(entries)[0]
        )

    def get_many(self, *keys: Any) -> Any:
        return self.get_entries(keys, None, _to_entries, _to_values)

    def get_dict(self, *keys: Any) -> Any:
        return self.get_entries(
            keys,
            None,
            lambda values: _to_entries(map(values.get, keys)),
            lambda entries: dict(zip(keys, _to_values(entries), strict=True)),
        )

    def has(self, key: Any, *_: Any, **_extra: Any) -> Any:
        return self.apply_to_key("has", key, None)

    def set(self, key: Any, value: Any, *_: Any, **_extra: Any) -> Any:
        return self.put_entries("set", {key: [value]}, None, True)

    def set_many(self, mapping: Any, *_: Any, **_extra: Any) -> Any:
        entries = {key: [value] for key, value in dict(mapping).items()}
        return self.put_entries("set many", entries, None, list(entries))

    def add(self, key: Any, value: Any, *_: Any, **_extra: Any) -> Any:
        return self.apply_to_key("add", key, None, [value])

    def inc(self, key: Any, delta: Any = 1, *_: Any, **_extra: Any) -> Any:
        return self.increment_key(key, None, delta, initial=[0])

    def dec(self, key: Any, delta: Any = 1, *_: Any, **_extra: Any) -> Any:
        return self.inc(key, -delta)

    def delete(self, key: Any, *_: Any, **_extra: Any) -> Any:
        if type(self.backend).__name__ == "FileSystemCache":  # it returns True for a missing key
            return self.put_entries("delete many", {key: ()}, None, True)
        return self.apply_to_key("delete", key, None)

    def delete_many(self, *keys: Any) -> Any:
        return self.put_entries("delete many", dict.fromkeys(keys, ()), None, list(keys))

    unlink = delete_many

    def clear(self) -> Any:
        return self.clear_entries(True)


def _report_version_reset(
    interceptor: Interceptor, original: Any, extension: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """`delete_memoized(function)` deletes no key: it stores a new version for the function."""
    result = original(extension, *args, **kwargs)
    if kwargs.get("reset"):
        call = _CachelibCall(interceptor, extension.cache, partial(bool))
        call.report_invalidation([f"{result[0]}_memver"])
    return result


_BASE_CLASS = "cachelib.base:BaseCache"
_METHODS = "add clear dec delete delete_many get get_dict get_many has inc set set_many"

INTEGRATION = Integration(
    minimum_versions={"cachelib": "0.9"},
    patches=[
        *_CachelibCall.declare_patches(_BASE_CLASS, _METHODS),
        *_CachelibCall.declare_patches(_BASE_CLASS, "unlink", is_required=False),
        intercept("flask_caching:Cache", "_memoize_version", _report_version_reset),
    ],
)
