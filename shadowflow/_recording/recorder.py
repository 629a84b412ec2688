"""Records the serving function's I/O. No failure in this module may reach the caller."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter, time
from typing import Any

from .._context import get_context, use_interceptor
from .._errors import raise_if_interrupt
from .._runtime.imports import is_import_or_finalizer
from .._values.copy.budget import BYTES_PER_VALUE
from .._values.copy.copier import Copier
from .._values.limits import MAX_TEXT_BYTES, MAX_VALUES, TOO_MANY_VALUES, TOO_MUCH_TEXT
from .._values.paths import LimitError
from .channel import Channel, Interaction
from .clock import TimeSpan
from .interceptor import THREAD_GRACE_SECONDS, Interceptor, ResponseEncoder, return_unchanged
from .thread_paths import ThreadPath, get_thread_path


class PrecopiedData:
    """Data that an integration has just built from immutable parts, so it needs no copy."""

    __slots__ = "data", "text_bytes", "value_count"

    def __init__(self, data: Any, value_count: int, text_bytes: int) -> None:
        self.data, self.value_count, self.text_bytes = data, value_count, text_bytes


class Recorder(Interceptor):
    """Holds one call's interactions, in order. `parent` belongs to an enclosing sampled call.

    Attributes:
        thread_paths: For each interaction that followed the start of a thread.
        live_reads: The reads that this call's shadows really made.
        size: The approximate number of recorded bytes.
        error: Why the recording is incomplete, which makes the call `uncomparable`.
    """

    is_replaying = False
    is_for_case = False  # the flow has `capture_inputs` or `corpus`
    is_case = False
    has_unrecorded_effects = False  # the function changed a file or ran a process
    write_stdout: object = None  # `sys.stdout.write`, before any redirection by the function
    error: BaseException | None = None
    size = _value_count = 0

    def __init__(self, parent: Recorder | None = None) -> None:
        self._states, self.span, self.threads = {}, TimeSpan(), set()
        self.interactions: list[Interaction] = []
        self.thread_paths: dict[Interaction, ThreadPath] = {}
        self.live_reads: list[Recorder] = []
        self._parent = parent

    def copy(self) -> Recorder:
        """For a stored case, which must not accumulate the live reads of each replay."""
        copy = Recorder()
        copy.span, copy.interactions, copy.thread_paths = (
            self.span,
            self.interactions,
            self.thread_paths,
        )
        copy.live_reads, copy.is_case = self.live_reads.copy(), True
        return copy

    def stop(self) -> None:
        for callback in self.finish_callbacks:
            callback()
        self.span.end = time()

    @contextmanager
    def resume(self) -> Iterator[None]:
        """Record a callback that runs after the function has returned, as part of the call."""
        stopped = []
        recorder: Recorder | None = self
        while recorder and recorder.span.end:
            stopped.append(recorder)
            recorder.span.end, recorder = None, recorder._parent
        try:
            with use_interceptor(self):
                yield
        finally:
            for recorder in stopped:
                recorder.stop()

    def is_active(self) -> bool:
        return not (self.span.end or self.error) or bool(self.get_active_interceptors())

    def get_active_interceptors(self) -> list[Recorder]:
        parents = self._parent.get_active_interceptors() if self._parent else []
        end = self.span.end
        has_ended = end and not (self.threads and time() < end + THREAD_GRACE_SECONDS)
        return parents if has_ended or self.error else [self, *parents]

    def intercept_call(
        self,
        channel: Channel,
        build_request: Callable[[], Any],
        send_request: Callable[[], Any],
        encode_response: ResponseEncoder = return_unchanged,
        decode_response: Callable[[Any], Any] = return_unchanged,
    ) -> Any:
        if not (recorders := self.get_active_interceptors()) or is_import_or_finalizer():
            return send_request()
        interaction = Interaction(channel, self.record_value(build_request))
        for recorder in recorders:
            recorder.interactions.append(interaction)
            if thread_path := get_thread_path(recorder):
                recorder.thread_paths[interaction] = thread_path
        start_time = perf_counter()
        try:
            with use_interceptor(None):  # a nested client call is part of this interaction
                result = send_request()
        except Exception as error:
            interaction.seconds = perf_counter() - start_time
            interaction.error = self.record_value(return_unchanged, error)
            raise
        interaction.seconds = perf_counter() - start_time
        interaction.response = self.record_value(encode_response, result, interaction)
        return result

    def record_value(self, produce: Callable[..., Any], *args: Any) -> Any:
        """Return a private copy of `produce(*args)`, and count it against the size limits.

        Integrations call it for data that follows the response, such as rows or body chunks.
        On any failure it marks the recording as incomplete, and returns None.
        """
        try:
            if type(value := produce(*args)) is PrecopiedData:
                count = value.value_count
                self._add_size(count, BYTES_PER_VALUE * count + value.text_bytes)
                return value.data
            copier = Copier()
            copy = copier.copy(value)
            self._add_size(copier.value_count, copier.size)
            return copy
        except BaseException as error:
            self.mark_incomplete(error)
            raise_if_interrupt(error)
            return None

    def _add_size(self, value_count: int, size: int) -> None:
        self._value_count += value_count
        self.size += size
        if (has_too_many := self._value_count > MAX_VALUES) or self.size > MAX_TEXT_BYTES:
            self.error = LimitError(TOO_MANY_VALUES if has_too_many else TOO_MUCH_TEXT)
            self.interactions.clear()
        if self._parent:
            self._parent._add_size(value_count, size)

    def mark_incomplete(self, error: BaseException) -> None:
        """Stop recording. The call continues unaffected, and is `uncomparable`."""
        self.error = self.error or error.with_traceback(None)
        if self._parent:
            self._parent.mark_incomplete(error)


def get_recorder() -> Recorder | None:
    """Return the context's interceptor, if it is recording."""
    interceptor = get_context().interceptor
    return interceptor if type(interceptor) is Recorder else None
