"""Proxies for what a shadow creates. It may store one in a global, for live code to use later."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, Self
from weakref import WeakKeyDictionary, ref

from ..._context import Mode, ShadowRun, block_operation, get_context, use_interceptor
from ..._values.copy.copier import create_placeholder
from ..._values.registry import TypeHandler, registry
from ..client_calls import is_called_by_finalizer, skip_call
from .shadow_connection import EXECUTE_METHODS, USED_OUTSIDE_SHADOW, SetupStep

_CLEANUP_METHODS = frozenset({"close", "commit", "rollback", "__exit__"})


def get_redirecting_shadow() -> ShadowRun | None:
    """Return the running shadow, unless it is opening or using its real connection."""
    context = get_context()
    return None if context.mode is Mode.INTERNAL else context.shadow


class _ShadowTargets(WeakKeyDictionary["DeferredProxy", Any]):
    """One shadow's target for each proxy."""


class DeferredProxy:
    """Forwards to one target for live code and one for each shadow, each created on first use.

    The setup steps of the shadow that created the proxy are applied to every other target.
    """

    _live_target: Any = None
    _applied_step_count = 0

    def __init__(self, shadow: ShadowRun, create_target: Callable[[], Any]) -> None:
        self._create_target, self._creator = create_target, ref(shadow)
        self._setup_steps: list[SetupStep] = []
        self._live_lock = threading.RLock()
        self.get_target()

    def get_target(self) -> Any:
        if shadow := get_redirecting_shadow():
            targets = shadow.get_state(_ShadowTargets)
            if self not in targets:
                targets[self] = self._create_shadow_target()
            return targets[self]
        with self._live_lock:
            if self._live_target is None:
                if is_called_by_finalizer():
                    raise block_operation(USED_OUTSIDE_SHADOW)
                self._live_target = self._configure_live_target(self._create_target())
            # The creating shadow may still be running, so more steps can follow the first use.
            elif self._applied_step_count < len(self._setup_steps) and self._is_idle():
                self._configure_live_target(self._live_target)
            return self._live_target

    def _create_shadow_target(self) -> Any:
        target = self._create_target()
        for step in self._setup_steps.copy():
            step(target)
        return target

    def _configure_live_target(self, target: Any) -> Any:
        steps = self._setup_steps[self._applied_step_count :]
        with use_interceptor(None):
            for step in steps:
                step(target)
        self._applied_step_count += len(steps)
        return target

    def _is_idle(self) -> bool:
        return True

    def _run_setup_step(self, step: SetupStep) -> object:
        result = step(self.get_target())
        if (shadow := get_redirecting_shadow()) and shadow is self._creator():
            self._setup_steps.append(step)
        return result

    def __getattr__(self, name: str) -> Any:
        is_unused = self._live_target is None and not get_redirecting_shadow()
        if is_unused and name in _CLEANUP_METHODS:
            return skip_call
        if is_unused and name.startswith("__"):  # introspection must not connect
            raise AttributeError(name)
        return getattr(self.get_target(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            vars(self)[name] = value
        else:
            self._run_setup_step(lambda target: setattr(target, name, value))

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        is_live = self._live_target is not None and not get_redirecting_shadow()
        return self._live_target.__class__ if is_live else type(self)

    def __enter__(self) -> Self:
        self.get_target().__enter__()
        return self

    def __exit__(self, *exc_info: Any) -> Any:
        return self.__getattr__("__exit__")(*exc_info)


class DeferredCursor(DeferredProxy):
    def __init__(self, shadow: ShadowRun, connection: Any, create_cursor: Callable[[], Any]):
        vars(self)["connection"] = connection
        super().__init__(shadow, create_cursor)

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        return partial(self._execute, name) if name in EXECUTE_METHODS else value

    def _execute(self, method_name: str, /, *args: Any, **kwargs: Any) -> Any:
        cursor = self.get_target()
        result = getattr(cursor, method_name)(*args, **kwargs)
        return self if result is cursor else result

    def __iter__(self) -> Any:
        return iter(self.get_target())

    def __next__(self) -> Any:
        return next(self.get_target())


registry.register({DeferredCursor: TypeHandler(copy=create_placeholder)})
