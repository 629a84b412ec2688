"""The copies that one shadow gets of the caller's function, arguments and request."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

from .._context import ShadowRun
from .._errors import raise_if_interrupt
from .._values.copy.copier import Copier
from .._values.copy.placeholder import find_placeholder_use
from ..integrations.base import Isolation
from ..integrations.loader import loader
from .context_capture import CapturedContext

type Call = tuple[Callable[..., object], tuple[Any, ...], dict[str, Any]]


@contextmanager
def _enter_all(
    managers: list[AbstractContextManager[object]], callbacks: Sequence[Callable[[], object]] = ()
) -> Iterator[None]:
    stack = ExitStack()
    try:
        for manager in managers:
            stack.enter_context(manager)
        for callback in callbacks:
            callback()
        yield
    finally:
        with suppress(Exception):  # a failed cleanup does not change what was observed
            stack.close()


class Sandbox:
    """Created on the caller's thread, before the serving function can change its arguments.

    Attributes:
        call: The copies of the function and its arguments. `finish_copies` completes them.
        size: The approximate number of bytes that the copies hold.
        context: The caller's context variables, as they were before the serving function.
    """

    def __init__(
        self,
        function: Callable[..., object],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        share: tuple[object, ...],
    ) -> None:
        self._copier = copier = Copier(share)
        self.call: Call = (
            copier.begin_copy(function),
            copier.begin_copy(args, "args") if args else (),
            copier.begin_copy(kwargs, "kwargs") if kwargs else {},
        )
        self._isolation_types = types = loader.isolations
        self.isolations = [item for cls in types if (item := cls.capture(copier))]
        self._captured_context = CapturedContext(copier, function)
        self.context, self.size = self._captured_context.context, copier.size
        self._copy_error: Exception | None = None
        self.needs_isolation = False
        self._changes_before_stream: dict[str, object] | None = None

    def finish_capture(self) -> int:
        """On the caller's thread, after the serving function. Return the bytes that it adds."""
        copier = self._copier
        if loader.isolations is not self._isolation_types:
            self._capture_new_isolations()
        added_bytes = 0
        for callback in copier.after_current_callbacks:
            callback()
            added_bytes = copier.size - self.size
        copier.release_originals()
        self.needs_isolation = bool(self.isolations or copier.shadow_callbacks)
        return added_bytes

    def _capture_new_isolations(self) -> list[Isolation]:
        """For the libraries that have been imported since the sandbox was created."""
        old_types, self._isolation_types = self._isolation_types, loader.isolations
        new_types = [cls for cls in self._isolation_types if cls not in old_types]
        isolations = [item for cls in new_types if (item := cls.capture_late(self._copier))]
        self.isolations += isolations
        return isolations

    def finish_copies(self) -> None:
        """On the shadow's thread. It is idempotent."""
        try:
            self._copier.finish_copies()
        except Exception as error:
            raise_if_interrupt(error)
            self._copy_error, self.call = error, (lambda *_, **__: None, *self.call[1:])

    def install_copies(self, shadow: ShadowRun) -> None:
        if self._copier.is_used:
            self.finish_copies()
            shadow.uncomparable_error, shadow.is_copy = self._copy_error, self._copier.is_copy
        self._captured_context.apply(shadow)

    def isolate_shadow(self, shadow: ShadowRun) -> AbstractContextManager[object]:
        managers = [isolation.isolate_shadow(shadow) for isolation in self.isolations]
        return _enter_all(managers, self._copier.shadow_callbacks)

    def finish_call(self, shadow: ShadowRun) -> None:
        """Call it in a `finally` block around the shadow's function, where its error is visible."""
        if self._copier.placeholders and not shadow.uncomparable_error:
            shadow.uncomparable_error = find_placeholder_use(
                self._copier.placeholders, sys.exception()
            )
        if loader.isolations is not self._isolation_types:
            shadow.cleanup_callbacks.append((stack := ExitStack()).close)
            for isolation in self._capture_new_isolations():
                stack.enter_context(isolation.isolate_shadow(shadow))
        for isolation in self.isolations:
            isolation.finish_call()

    def start_stream(self, shadow: ShadowRun) -> None:
        """End a shadow's view, as a framework does before it sends the body.

        The view's transaction is committed, and later changes to its session are not saved.
        """
        self.finish_call(shadow)
        self._changes_before_stream = Copier().copy(self.get_changes(is_live=False))

    def get_changes(self, *, is_live: bool) -> dict[str, object]:
        """Return what a function changed in the request, such as its session."""
        if self._changes_before_stream is not None:
            return self._changes_before_stream
        return {**isolation.get_changes(is_live=is_live) for isolation in self.isolations}

    def isolate_hooks(self) -> AbstractContextManager[object]:
        return _enter_all([isolation.isolate_hooks() for isolation in self.isolations])
