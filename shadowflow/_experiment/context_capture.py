"""Copies the caller's context variables and thread-local data into a shadow."""

import _thread
import sys
import threading
from collections.abc import Iterable
from contextvars import Context, ContextVar, copy_context
from functools import lru_cache, partial
from time import monotonic
from types import FunctionType, MethodType
from typing import Any

from .._context import CONTEXT_VARIABLE, ShadowRun
from .._values.copy.copier import Copier
from .._values.introspection import get_module_namespace
from .._values.scalars import IMMUTABLE_TYPES

_TRACERS = ("sentry_sdk", "opentelemetry", "ddtrace")
# Their state describes the thread itself, or an integration gives the shadow its own.
_SKIPPED_PACKAGES = frozenset(sys.stdlib_module_names) | {
    *("shadowflow", "flask", "django", "asgiref", "sqlalchemy", "celery", "kombu", "billiard"),
    *(*_TRACERS, "gevent", "greenlet", "anyio", "sniffio", "trio"),
    *("_pytest", "hypothesis", "coverage", "numpy", "pandas", "polars", "cffi"),
}
_SKIPPED_VARIABLE_PREFIXES = ("flask.", "asgiref.", "datadog", "ddtrace")
_FULL_SCAN_INTERVAL_SECONDS = 1.0


class _ModuleScanner:
    """Finds module-level thread-locals, and context variables with a mutable default.

    A namespace is scanned again only when its size has changed.
    """

    def __init__(self) -> None:
        self.thread_locals: dict[int, Any] = {}
        self.defaults: dict[ContextVar[Any], object] = {}
        self.next_full_scan_time = 0.0
        self._namespace_sizes: dict[int, int] = {}
        self._module_count = 0
        self._last_scanned: tuple[object, int] = None, 0

    def scan_changes(self, namespace: dict[str, Any] | None) -> None:
        """Scan any new module, and `namespace`, which may be a script that is still running."""
        if len(sys.modules) != self._module_count:
            self.scan_modules()
        # Checked first, because `id` raises an audit event.
        last_namespace, last_size = self._last_scanned
        if namespace and (namespace is not last_namespace or len(namespace) != last_size):
            size = len(namespace)
            self._scan_namespaces([namespace])
            self._last_scanned = namespace, size

    def scan_modules(self) -> None:
        modules = [*sys.modules.values()]
        self.next_full_scan_time = monotonic() + _FULL_SCAN_INTERVAL_SECONDS
        self._scan_namespaces(map(get_module_namespace, modules))
        self._module_count = len(modules)

    def _scan_namespaces(self, namespaces: Iterable[dict[str, Any]]) -> None:
        types = _thread._local, threading.local, ContextVar  # gevent replaces `threading.local`
        sizes, values = {}, []
        for namespace in namespaces:
            if self._namespace_sizes.get(id(namespace)) != len(namespace):
                sizes[id(namespace)] = len(namespace)
                if str(namespace.get("__name__")).partition(".")[0] not in _SKIPPED_PACKAGES:
                    values += [
                        item for item in [*namespace.values()] if issubclass(type(item), types)
                    ]
        # Several threads may scan at once, so entries are only added, and the sizes last.
        for value in values:
            if type(value) is not ContextVar:
                self.thread_locals[id(value)] = value
            elif type(default := _get_default(value)) not in IMMUTABLE_TYPES:
                self.defaults[value] = default
        self._namespace_sizes.update(sizes)


def _get_default(variable: ContextVar[Any]) -> object:
    try:
        return Context().run(variable.get)
    except LookupError:
        return None


@lru_cache(maxsize=1024)
def _is_copied(variable: ContextVar[Any], cls: Any) -> bool:
    return not (
        cls in IMMUTABLE_TYPES
        or variable.name.startswith(_SKIPPED_VARIABLE_PREFIXES)
        or str(cls.__module__).startswith(_TRACERS)
    )


_scanner = _ModuleScanner()


class CapturedContext:
    """The state that a call can read without receiving it. Created on the caller's thread."""

    def __init__(self, copier: Copier, function: object) -> None:
        if type(function) is MethodType:
            function = function.__func__
        _scanner.scan_changes(function.__globals__ if type(function) is FunctionType else None)
        self.context = context = copy_context()
        values = {**_scanner.defaults, **context} if _scanner.defaults else context
        self._variables = [
            (variable, copier.begin_copy(value, variable.name))
            for variable, value in values.items()
            if variable is not CONTEXT_VARIABLE and _is_copied(variable, type(value))  # type: ignore[arg-type]
        ]
        self._thread_locals = copier.thread_locals
        self._thread_locals += _scanner.thread_locals.values()
        self._local_data: dict[int, tuple[Any, set[str], dict[str, Any]]] = {}
        for local in self._thread_locals:  # copying the data of one may append others
            if (state := local.__dict__) and id(local) not in self._local_data:
                data = copier.copy_attributes(state)
                self._local_data[id(local)] = local, state.keys() - data.keys(), data

    def apply(self, shadow: ShadowRun) -> None:
        """Install the copies until `shadow` ends.

        A resource, such as a per-thread connection, is not copied: a worker keeps its own.
        """
        if monotonic() > _scanner.next_full_scan_time:  # too slow for the caller's thread
            _scanner.scan_modules()
        for variable, copy in self._variables:
            variable.set(copy)
        states = [local.__dict__ for local in self._thread_locals]
        originals = [state.copy() for state in states] if any(states) else None
        shadow.cleanup_callbacks.append(partial(_replace_states, states, originals))
        if originals or self._local_data:
            replacements = []
            for local, resource_names, data in self._local_data.values():
                names = () if shadow.is_inline else vars(local).keys() & resource_names
                replacements.append((local, {name: vars(local)[name] for name in names} | data))
            _replace_states(states, None)
            for local, items in replacements:
                vars(local).update(items)


def _replace_states(states: list[dict[str, Any]], contents: list[dict[str, Any]] | None) -> None:
    for state in states:
        state.clear()
    if contents:
        for state, items in zip(states, contents, strict=True):
            state.update(items)
