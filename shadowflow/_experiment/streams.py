"""Observes a result that is a stream: as the caller reads it, or all at once in a shadow."""

from collections.abc import Callable, Generator, Sized
from contextlib import nullcontext
from time import perf_counter
from types import GeneratorType
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from .._comparison import DropReason
from .._context import ExecutionContext, use_context
from .._recording.interceptor import return_unchanged
from .._recording.recorder import Recorder
from .._runtime.job import Job, State
from .._values.copy.budget import SnapshotTimer
from .._values.paths import LimitError
from .._values.scalars import JSON_SCALARS
from ..integrations.web.call_state import call_unrecorded
from ..integrations.web.files import MAX_RESPONSE_BYTES
from ..integrations.web.streams import Stream, find_stream_in
from .options import Options

if TYPE_CHECKING:
    from .experiment import Experiment

_MAX_LINE_LENGTH, _MAX_BATCH_LENGTH = 4096, 64
_PLAIN_TYPES = frozenset({*JSON_SCALARS, dict, list})


def find_stream(value: Any, options: Options) -> Stream | None:
    if type(value) in _PLAIN_TYPES:
        return None
    stream = find_stream_in(value, options.compare_iterators)
    if stream and not options.normalize:  # that function needs the body on the caller's thread
        stream.detach_file()
    return stream


class IncompleteStream(NamedTuple):
    """A shadow's stream could not be copied, which is not an error of its function."""

    error: BaseException


def read_stream(stream: Stream) -> object:
    """Read a shadow's stream to its end, within the size limits, and return what is compared."""
    items: list[object] = []
    recorder = Recorder()
    try:
        for item in stream.source:
            items += recorder.record_value(list, (item,)) or ()  # a generator may reuse one object
            if recorder.error:
                return IncompleteStream(recorder.error)
    finally:
        # Unless `ends_on_close`, the serving function's recording ends before its stream is closed.
        stream.close() if stream.ends_on_close else call_unrecorded(stream.close)
    return stream.build_result(items)


class StreamRecorder:
    """Copies the items that the caller reads, and submits the shadow after the last.

    Meanwhile an empty job holds the permit. The experiment may refer to the stream, which could not
    be garbage-collected, and so release the permit, if the scheduler referred to the experiment.
    """

    def __init__(self, experiment: Experiment, stream: Stream, context: ExecutionContext) -> None:
        """`context` is the serving function's, in which each item is produced."""
        self.context = context
        self.experiment, self._scheduler, self._stream = experiment, experiment.scheduler, stream
        self._items: list[object] = []
        self._batch: list[object] = []  # not copied yet
        self._job = Job()
        self._size = 0  # of the items
        self.seconds, self.is_abandoned = 0.0, False

    def wrap_result(self) -> object:
        self._job.memory_bytes = self.experiment.memory_bytes
        self._scheduler.move_permit(self.experiment, self._job)
        is_sized = isinstance(self._stream.source, Sized)
        iterator = (_SizedIterator if is_sized else RecordedIterator)(self._stream, self)
        return self._stream.wrap_result(iterator)

    def add_item(self, item: Any) -> None:
        self._batch.append(item)
        # A short text is immutable, and copying each separately would cost more than creating it.
        is_line = type(item) in (str, bytes) and len(item) < _MAX_LINE_LENGTH
        if self._stream.is_response and self.seconds > self.experiment.options.timeout / 2:
            self.abandon()  # it may be endless, and an identical shadow could time out
        elif not is_line or len(self._batch) == _MAX_BATCH_LENGTH:
            self._scheduler.run_step(self._job, self._copy_batch)

    def finish(self, error: Exception | None) -> None:
        self._scheduler.run_step(self._job, self._copy_batch)
        if not self.is_abandoned:
            self._scheduler.run_step(self.experiment, self._submit_shadow, error)

    def abandon(self, reason: DropReason = "unread") -> None:
        if self._scheduler.dispatcher.is_current():
            self._scheduler.run_step(self._job, self._scheduler.drop, self._job, reason)
        self.is_abandoned = True

    def _copy_batch(self) -> None:
        recorder, batch, self._batch = self.experiment.recorder, self._batch, []
        if self._job.state is not State.ADMITTED or recorder.error:
            self._items.clear()
            return
        initial_size = recorder.size
        self._items += recorder.record_value(return_unchanged, batch) or ()
        self._size += recorder.size - initial_size
        self._job.memory_bytes = self.experiment.sandbox_bytes + recorder.size
        is_too_large = self._size > MAX_RESPONSE_BYTES or type(recorder.error) is LimitError
        exceeds_memory = self._scheduler.dispatcher.budget.exceeds_memory(2)  # only streams can
        if exceeds_memory or (is_too_large and self._stream.is_response):
            self.abandon("memory")

    def _submit_shadow(self, error: Exception | None) -> None:
        experiment, value = self.experiment, None
        self._scheduler.move_permit(self._job, experiment)
        is_compared = error is None or experiment.is_compared(type(error))
        if experiment.state is not State.ADMITTED or not is_compared:
            self._scheduler.withdraw(experiment)
            return
        experiment.served.seconds = (experiment.served.seconds or 0) + self.seconds
        with nullcontext() if self._scheduler.is_inline else SnapshotTimer():
            try:
                with use_context(ExecutionContext(scoped_state=self.context.scoped_state)):
                    experiment.finish_capture()
                    if self._stream.ends_on_close:  # a lazy application has only now run
                        experiment.observe_changes()
                if error is None and not experiment.recorder.error:
                    value = self._stream.build_result(self._items)
            except BaseException as build_error:
                experiment.mark_uncomparable(build_error)
            experiment.observe_result(value, error)


class RecordedIterator(Generator[Any, Any, Any]):
    """A proxy for the serving function's iterator, which records the I/O behind each item."""

    _recorder: StreamRecorder | None = None  # None once the stream has ended or been abandoned
    _iterator: Any = None
    _is_exhausted = False

    def __init__(self, stream: Stream, recorder: StreamRecorder) -> None:
        self._source, self._close = stream.source, stream.close
        self._ends_on_close = stream.ends_on_close
        self._recorder = recorder

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """A caller may test the result with `inspect.isgenerator`."""
        return GeneratorType if type(self._source) is GeneratorType else type(self)

    def __getattr__(self, name: str) -> Any:
        if name == "seek":  # as for a range request, which the shadow would not repeat
            self._abandon()
        return getattr(vars(self).get("_source"), name)

    def __next__(self) -> Any:
        return self._advance(lambda: next(self._get_iterator()))

    def send(self, value: Any) -> Any:
        if value is not None:  # the shadow would not receive it
            self._abandon()
        return self._advance(lambda: self._get_iterator().send(value))

    def throw(self, *error: Any) -> Any:
        self._abandon()
        return self._get_iterator().throw(*error)

    def close(self) -> None:
        if not self._is_exhausted:
            self._abandon()
        self._record_call(self._close)
        self._finish(None)

    def __del__(self) -> None:
        self._abandon()

    def _get_iterator(self) -> Any:
        if self._iterator is None:
            self._iterator = iter(self._source)
        return self._iterator

    def _advance(self, get_next: Callable[[], Any]) -> Any:
        try:
            item = self._record_call(get_next)
        except StopIteration:
            self._is_exhausted = True
            if not self._ends_on_close:
                self._finish(None)
            raise
        if self._recorder:
            self._recorder.add_item(item)
            if self._recorder.is_abandoned:  # release the items of a stream that may be endless
                self._recorder = None
        return item

    def _record_call(self, function: Callable[[], Any]) -> Any:
        if not (recorder := self._recorder):
            return function()
        start_time = perf_counter()
        try:
            try:
                with use_context(recorder.context):
                    return function()
            finally:
                recorder.seconds += perf_counter() - start_time
        except Exception as error:
            if not isinstance(error, StopIteration):
                self._finish(error)
            raise

    def _finish(self, error: Exception | None) -> None:
        if recorder := self._recorder:
            self._recorder = None
            recorder.finish(error)

    def _abandon(self) -> None:
        if recorder := self._recorder:
            self._recorder = None
            recorder.abandon()


class _SizedIterator(RecordedIterator):
    """A WSGI server calls `len` on a body that has `__len__`."""

    def __len__(self) -> int:
        return len(cast(Sized, self._source))
