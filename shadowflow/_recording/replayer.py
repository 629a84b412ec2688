"""Serves a shadow from a recording. Reads are replayed; writes are matched and never sent."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

from .._comparison import Outcome
from .._context import Mode, block_operation, get_context, suppress_instrumentation, use_interceptor
from .._runtime.executor import get_unpatched
from .._runtime.imports import is_import_or_finalizer
from .._values.copy.copier import Copier
from .._values.paths import UnreadableError
from .allowlist import ALLOW_ALL, Allowlist
from .channel import Channel, ClientCall, Interaction, NoResponseError, Write
from .clock import TimeSpan
from .index import RecordingIndex, RequestMatcher
from .interceptor import Interceptor, ResponseEncoder, return_unchanged
from .recorder import PrecopiedData, Recorder
from .thread_paths import get_thread_path

_create_lock = get_unpatched("RLock")


class ReplayStopped(BaseException):
    """Ends a shadow that needs an unrecorded response. `except Exception` does not catch it."""


class RealRead(NamedTuple):
    """A read whose response came from a server after the serving function had returned."""

    read: Interaction
    writes: tuple[Write, ...]  # those that the shadow had made, and had not yet rolled back


def block_missing_read(channel_name: str, target: object = None) -> BaseException:
    """End the replay of a case as `uncomparable`, and return an exception to raise."""
    remedy = "to really make it, use --live-reads or live_reads=True"
    reason = f"a read ({channel_name}) that the case lacks; {remedy}"
    return block_operation(reason, target, Outcome.UNCOMPARABLE)


def skip_request() -> None:
    """A `send_request` for a read that is only looked up in the recording."""


class Replayer(Interceptor):
    """Replays `recorder`'s interactions once. With `is_empty`, it replays only its `live_reads`.

    Attributes:
        calls: The shadow's requests, in order.
        writes: What the shadow would have written, in order.
        real_reads: Those that it sent, or reused from an earlier shadow.
        seconds: How long the serving function waited for the responses that were replayed.
        previous: While the lazy parts of a result are read, the function's own replayer.
    """

    is_replaying = True
    is_stopped = False
    previous: Replayer | None = None
    real_reads: tuple[RealRead, ...] = ()
    seconds = 0.0

    def __init__(
        self,
        recorder: Recorder,
        allowlist: Allowlist,
        is_empty: bool = False,
    ) -> None:
        self._states, self.span, self.threads = {}, TimeSpan(), set()
        self.allowlist = allowlist
        self.calls: list[ClientCall] = []
        self.writes: list[Write] = []
        self.recorder, self.is_empty = recorder, is_empty
        self._earlier_reads = recorder.live_reads.copy()
        self._lock = _create_lock()  # the shadow may have several threads

    @cached_property
    def recording(self) -> RecordingIndex:
        return RecordingIndex(
            self.recorder, self.allowlist, self._earlier_reads, is_empty=self.is_empty
        )

    @property
    def matcher(self) -> RequestMatcher:
        return self.get_state(RequestMatcher, self.recording, self.span, self.writes)

    @property
    def live_reads(self) -> Recorder:
        """The reads that were really made. Later replayers of the same recording reuse them."""
        with self._lock:
            if not (recorder := self.find_state(Recorder)):
                recorder = self.get_state(Recorder)
                recorder.span = self.span
                self.recorder.live_reads.append(recorder)
            return recorder

    def intercept_call(
        self,
        channel: Channel,
        build_request: Callable[[], Any],
        send_request: Callable[[], Any],
        encode_response: ResponseEncoder = return_unchanged,
        decode_response: Callable[[Any], Any] = return_unchanged,
    ) -> Any:
        if self.is_stopped:
            raise ReplayStopped
        # Live code shares every module, so an import must get real responses.
        is_shared = is_import_or_finalizer()
        try:
            request = build_request()
            request = request.data if type(request) is PrecopiedData else Copier().copy(request)
            is_allowed = channel.is_allowed(request, ALLOW_ALL if is_shared else self.allowlist)
            writes = None if is_allowed else channel.get_writes(request)
            interaction = None
            if writes is None and not (is_allowed or is_shared):
                with self._lock:
                    interaction = self.matcher.match_read(channel, request, get_thread_path(self))
        except UnreadableError as error:  # an internal error, which is not the candidate's
            self.abort_replay(error)
        if not channel.adds_own_calls:
            self.add_call(channel, request)
        if is_allowed:
            with suppress_instrumentation():
                return send_request()
        if writes is not None:
            return decode_response(Copier().copy(self._replay_write(channel, request, writes)))
        if interaction is None:
            if send_request is skip_request:
                return None
            shadow = get_context().shadow
            if shadow and shadow.is_offline and not (channel.is_local or is_shared):
                block_missing_read(channel.name, f"{channel.get_identity(request)!r:.2000}")
                self.stop()
            return self._send_read(Interaction(channel, request), send_request, encode_response)
        # Equal lazy reads of the two sides agree in any state.
        if not self.is_empty and interaction in self.recording.earlier_real_reads:
            self._add_real_read(interaction)
        self._consume_interactions([interaction])
        return decode_response(Copier().copy(interaction.response))

    def add_call(self, channel: Channel, request: Any) -> None:
        """Like a `Recorder`, it omits a call that is nested in another, or made by an import."""
        if get_context().mode is Mode.SHADOW and not is_import_or_finalizer():
            self.calls.append(ClientCall(channel, request, get_thread_path(self)))

    def stop(self) -> NoReturn:
        """End the shadow, because it needs a response that the recording lacks."""
        self.is_stopped = True
        raise ReplayStopped from None

    def abort_replay(self, error: UnreadableError) -> NoReturn:
        """End the shadow as `uncomparable`, because its request cannot be replayed."""
        if (shadow := get_context().shadow) and not shadow.uncomparable_error:
            shadow.uncomparable_error, shadow.uncomparable_part = error, "recording"
        self.stop()

    def _add_real_read(self, read: Interaction) -> None:
        with self._lock:
            self.real_reads += (RealRead(read, tuple((self.previous or self).writes)),)

    def _send_read(
        self, read: Interaction, send_request: Callable[[], Any], encode_response: ResponseEncoder
    ) -> Any:
        recorder = self.live_reads
        self._add_real_read(read)
        try:
            with use_interceptor(self, Mode.PASSTHROUGH):  # a nested client call may be a write
                result = send_request()
        except Exception as error:
            # A later shadow must be blocked itself, since it could catch a replayed error.
            if not ((shadow := get_context().shadow) and shadow.blocked):
                read.error = recorder.record_value(return_unchanged, error)
                recorder.interactions.append(read)
            raise
        read.response = recorder.record_value(encode_response, result, read)
        recorder.interactions.append(read)
        return result

    def _replay_write(self, channel: Channel, request: Any, writes: Sequence[Write]) -> Any:
        if thread_path := get_thread_path(self):
            writes = [write._replace(thread_path=thread_path) for write in writes]
        with self._lock:
            matches = list(map(self.matcher.match_write, writes))
        self._consume_interactions(
            match.interaction for match in matches if match and not match.write_index
        )
        try:
            return channel.build_response(request, matches)
        except NoResponseError:
            self.stop()

    def _consume_interactions(self, interactions: Iterable[Interaction]) -> None:
        """Add their durations to `seconds`, and raise the first recorded error."""
        for interaction in interactions:
            self.seconds += interaction.seconds
            if interaction.error is not None:
                raise Copier().copy(interaction.error)


def create_empty_replayer(allowlist: Allowlist) -> Replayer:
    """Return a replayer for I/O that is not compared: its reads are live, and it sends no write."""
    return Replayer(Recorder(), allowlist)


def get_replayer() -> Replayer | None:
    """Return the context's interceptor, if it is replaying."""
    interceptor = get_context().interceptor
    return interceptor if type(interceptor) is Replayer else None
