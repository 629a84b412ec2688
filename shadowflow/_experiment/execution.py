"""Runs a function as a shadow, and observes it."""

from collections import defaultdict, deque
from collections.abc import Sequence
from functools import partial
from time import perf_counter, time

from .._comparison import Outcome
from .._context import (
    ExecutionContext,
    Mode,
    ShadowRun,
    block_operation,
    running_shadows,
    use_context,
    use_interceptor,
)
from .._errors import raise_if_signal
from .._recording.channel import ClientCall, Target, Write
from .._recording.guards.locks import release_locks
from .._recording.guards.memos import find_common_cache, find_hidden_memo
from .._recording.guards.monitor import monitor
from .._recording.guards.output import get_printed_text, instrument_streams
from .._recording.guards.variables import add_function
from .._recording.recorder import Recorder
from .._recording.replayer import Replayer, get_replayer
from .._recording.staleness import has_reordered_write, has_stale_read
from .._recording.threads import wait_for_threads
from .._result import Failure, Result, create_uncomparable_result
from .._runtime.priority import GilWaitTimer
from .._values.snapshot import Snapshot
from .._values.snapshot.measure import is_small_plain_data
from .._values.snapshot.native import Packed, is_proven_equal, pack
from ..integrations.loader import loader
from ..integrations.web.errors import is_http_error
from .arguments import snapshot_arguments
from .call_analysis import count_calls, find_warnings
from .observation import Observation
from .options import Options
from .row_changes import compare_row_changes
from .sandbox import Sandbox
from .streams import IncompleteStream, find_stream, read_stream

_REORDERED_WRITE = (
    "the shadow swapped two writes, and one may read or change the other's table; keep them in the "
    "serving function's order"
)
_UNRECORDED_EFFECT = (
    "the serving function changed a file or ran a process, which the shadow did not; wrap the call "
    "in effects.writes or effects.reads, or list the directory or program in allow"
)
_STALE_READ = (
    "the shadow made a read that was not recorded at that position among the writes, so it may "
    "have seen a write too early or missed one; change the reads and the writes in separate steps"
)


class ShadowExecution:
    """Runs a sandbox's function once against a recording. Call `run` in a copied `Context`."""

    _part = "recording"  # what is being read, for the reason if that fails

    def __init__(
        self,
        sandbox: Sandbox,
        shadow: ShadowRun,
        recorder: Recorder,
        served: Observation,
        options: Options,
    ) -> None:
        self._sandbox, self._shadow, self._recorder = sandbox, shadow, recorder
        self._served, self._options = served, options
        self._observation = Observation()

    def run(self, gil_timer: GilWaitTimer | None, calls_function: bool) -> Observation:
        """Without `calls_function`, it only completes the serving function's observation."""
        self._calls_function = calls_function
        shadow, observation = self._shadow, self._observation
        try:
            running_shadows.add(shadow)
            monitor.enter_thread(shadow, shadow)
            instrument_streams()
            if loader.failures:  # since the job was submitted
                shadow.drop_reason = "internal"
                return observation
            replayer = Replayer(self._recorder, self._options.allowlist)
            plain_data = self._get_plain_data()
            first_replayer = replayer if plain_data else self._create_lazy_replayer()
            use_context(ExecutionContext(Mode.SHADOW, first_replayer, shadow))
            self._sandbox.install_copies(shadow)
            if self._sandbox.needs_isolation:
                with self._sandbox.isolate_shadow(shadow):
                    self._observe_safely(replayer, plain_data, gil_timer)
            else:
                self._observe_safely(replayer, plain_data, gil_timer)
            return observation
        finally:
            while shadow.cleanup_callbacks:
                try:
                    shadow.cleanup_callbacks.pop()()
                except Exception:  # a failed cleanup does not change what was observed
                    continue
            monitor.exit_thread(shadow)
            running_shadows.discard(shadow)

    def _observe_safely(
        self, replayer: Replayer, plain_data: Packed | None, gil_timer: GilWaitTimer | None
    ) -> None:
        observation, keeps_messages = self._observation, self._options.keeps_messages
        try:
            self._observe(replayer, plain_data, gil_timer)
        except BaseException as error:
            raise_if_signal(error)
            observation.result = create_uncomparable_result(self._part, error, keeps_messages)
        # These decide the outcome even if the function caught the exception.
        if cause := self._shadow.uncomparable_error:
            observation.result = create_uncomparable_result(
                self._shadow.uncomparable_part, cause, keeps_messages
            )
        elif blocked := self._shadow.blocked:
            failure = Failure(blocked.error, keeps_messages, blocked)
            observation.result = Result(blocked.outcome, failure=failure, reason=str(blocked.error))

    def _get_plain_data(self) -> Packed | None:
        """Return the serving function's packed result, if nothing else has to be compared."""
        served, recorder, options = self._served, self._recorder, self._options
        # `threads` is read first, since a thread may add an interaction and then end.
        has_effects = recorder.threads or recorder.interactions or recorder.has_unrecorded_effects
        is_complex = served.writes or served.exception_type or self._sandbox.needs_isolation
        has_options = options.recheck or options.normalize or options.rules.normalize_state
        if get_printed_text(recorder) is not None:
            return None
        if has_effects or recorder.error or is_complex or has_options or not served.snapshot:
            return None
        return served.snapshot.get_plain_data()

    def _create_lazy_replayer(self) -> Replayer:
        """For the lazy parts of a result, which are read after a function's last write.

        It replays only the live reads made so far, so that both sides see one state.
        """
        return Replayer(self._recorder, self._options.allowlist, is_empty=True)

    def _observe(
        self, replayer: Replayer, plain_data: Packed | None, gil_timer: GilWaitTimer | None
    ) -> None:
        served, observation, shadow = self._served, self._observation, self._shadow
        arguments: dict[Target, Snapshot] = {}
        if not self._calls_function:
            self._finish_served(replayer)
            return
        if not plain_data:
            self._finish_served(replayer)
            self._part = "arguments"
            arguments = self._snapshot_arguments() if shadow.is_inline else {}
            use_interceptor(replayer)
        value, error = self._call_function(replayer, gil_timer)
        # The fast path: equal bytes, and no writes on either side.
        observation.uncomparable_reason = memo_reason = find_hidden_memo(shadow, self._recorder)
        if (text := get_printed_text(replayer)) is not None:
            observation.add_changes({"stdout": text}, self._options.rules)
        has_writes = replayer.writes or observation.writes or memo_reason
        has_effects = (
            has_writes or replayer.real_reads or replayer.is_stopped or self._sandbox.isolations
        )
        is_plain = plain_data and error is None and not has_effects
        if is_plain and is_small_plain_data(value) and is_proven_equal(plain_data, pack(value)):
            observation.result = Result(Outcome.MATCH)
            observation.result.is_vacuous = value is None
            served.call_count = 0
            observation.call_count = count_calls(replayer.calls) if replayer.calls else 0
            return
        lazy_replayer = self._create_lazy_replayer()
        lazy_replayer.previous = replayer
        use_interceptor(lazy_replayer)
        if shadow.uncomparable_error or shadow.blocked:
            return
        if plain_data:
            self._finish_served(replayer)
        self._part = "candidate result" if served.side == "current" else "current result"
        if type(value) is IncompleteStream:
            raise value.error
        self._add_writes(replayer)
        # An exception's data is compared only with another of its class, or for a case's `current`.
        is_comparable = (
            error is None
            or type(error) is served.exception_type
            or (
                served.span is None and (self._options.compare_errors or is_http_error(type(error)))
            )
        )
        if is_comparable and not replayer.is_stopped:
            observation.value = observation.set_result(value, error, self._options)
        lazy_replayer.calls.clear()  # the serving function's `normalize` is not recorded either
        if value is None and error is None and served.compared_bindings is not None:
            observation.writes |= self._snapshot_arguments()
            observation.has_changed_arguments = not all(
                is_proven_equal(snapshot.packed, observation.writes[target].packed)
                for target, snapshot in arguments.items()
                if target in observation.writes
            )
        observation.finish_snapshots(self._options.rules)
        self._add_calls(replayer.calls, lazy_replayer.calls)
        self._check_cached_rows()
        self._add_reasons(replayer, lazy_replayer)

    def _finish_served(self, replayer: Replayer) -> None:
        """Observe its writes and lazy parts, which are too slow for the caller's thread."""
        recorder, served = self._recorder, self._served
        if recorder.threads:
            wait_for_threads(recorder)
            recorder.stop()
        if recorder.error:  # from a commit hook or a thread, after the function returned
            raise recorder.error
        if not served.is_finished:
            if recorder.interactions and served.span is recorder.span:
                served.add_writes(replayer.recording.get_effective_writes(), self._options.rules)
                served.calls = [
                    ClientCall(item.channel, item.request, recorder.thread_paths.get(item, ()))
                    for item in recorder.interactions
                ]
            if (text := get_printed_text(recorder)) is not None:
                served.add_changes({"stdout": text}, self._options.rules)
            self._part = f"{served.side} result"
            served.finish_snapshots(self._options.rules)
            if served.call_count is None and served.span:  # else it runs as a shadow, for a case
                lazy_calls = lazy_replayer.calls if (lazy_replayer := get_replayer()) else []
                served.call_count = count_calls([*served.calls, *lazy_calls])
            served.is_finished = True

    def _snapshot_arguments(self) -> dict[Target, Snapshot]:
        if (bindings := self._served.compared_bindings) is None:
            return {}
        snapshots = snapshot_arguments(*self._sandbox.call, bindings, self._options)
        return {target: snapshot.finish() for target, snapshot in snapshots.items()}

    def _call_function(
        self, replayer: Replayer, gil_timer: GilWaitTimer | None
    ) -> tuple[object, BaseException | None]:
        observation, value, error = self._observation, None, None
        function, args, kwargs = self._sandbox.call
        replayer.function, replayer.span.start = function, time()
        add_function(self._shadow, function)
        gil_timer = gil_timer and GilWaitTimer(gil_timer.worker)
        start_time = perf_counter()
        try:
            try:
                if reason := find_common_cache(self._shadow, function, self._recorder.function):
                    raise block_operation(reason, outcome=Outcome.UNCOMPARABLE)
                value = function(*args, **kwargs)
                if stream := find_stream(value, self._options):
                    if not stream.ends_on_close:
                        self._sandbox.start_stream(self._shadow)
                    value = read_stream(stream)
            finally:
                self._sandbox.finish_call(self._shadow)
        except BaseException as raised:
            raise_if_signal(raised)
            error = None if replayer.is_stopped else raised
        release_locks(self._shadow, has_failed=error is not None or replayer.is_stopped)
        # Like the serving function's, the duration includes its I/O and excludes our GIL waits.
        seconds = perf_counter() - start_time - (gil_timer.get_wait_seconds() if gil_timer else 0)
        observation.seconds = max(seconds - self._shadow.guard_seconds, 0) + replayer.seconds
        if replayer.threads:
            wait_for_threads(replayer)
        for callback in replayer.finish_callbacks:
            callback()
        replayer.span.end = time()
        observation.span, observation.is_stopped = replayer.span, replayer.is_stopped
        observation.has_called_in_shadow = self._shadow.has_called_in_shadow
        if error is not None:
            observation.exception_type = type(error)
            observation.failure = Failure(error, self._options.keeps_messages)
        return value, error

    def _add_writes(self, replayer: Replayer) -> None:
        rules, writes = self._options.rules, replayer.writes
        self._observation.add_changes(self._sandbox.get_changes(is_live=False), rules)
        if writes:
            self._observation.last_write_target = writes[-1].target
            if self._recorder.thread_paths:
                writes = _interleave_writes(replayer.recording.get_effective_writes(), writes)
            self._observation.add_writes(writes, rules)

    def _add_calls(self, calls: list[ClientCall], lazy_calls: list[ClientCall]) -> None:
        served, observation = self._served, self._observation
        observation.calls = calls
        if not observation.is_stopped:
            observation.call_count = count_calls(calls + lazy_calls)
        current, candidate = (
            (served, observation) if served.side == "current" else (observation, served)
        )
        # A candidate that ended early may not have reached its lock or its commit.
        has_failed = candidate.exception_type not in (None, current.exception_type)
        if current.calls and not (has_failed or candidate.is_stopped):
            allowlist = self._options.allowlist
            observation.warnings = find_warnings(current.calls, candidate.calls, allowlist)

    def _check_cached_rows(self) -> None:
        served, observation = self._served, self._observation
        pairs = [(served.snapshot, observation.snapshot)]
        for target, snapshot in served.writes.items():
            pairs.append((snapshot, observation.writes.get(target)))
        for first, second in pairs:
            if first and second:
                first.fetch_relations(second)
                second.fetch_relations(first)

    def _add_reasons(self, replayer: Replayer, lazy_replayer: Replayer) -> None:
        served, observation, rules = self._served, self._observation, self._options.rules
        is_stale = partial(
            has_stale_read,
            replayer,
            replayer.real_reads + lazy_replayer.real_reads,
            is_case=self._recorder.is_case,
            is_committed=self._shadow.is_committed,
        )
        reason = _STALE_READ if is_stale() else None
        if not (reason or replayer.is_stopped) and has_reordered_write(replayer):
            reason = _REORDERED_WRITE
        if compare_row_changes(served, observation, replayer, rules, is_needed=bool(reason)):
            reason = _STALE_READ if is_stale(equal_channel="sql") else None
        observation.uncomparable_reason = (
            reason or self._shadow.unverified_assumption or observation.uncomparable_reason
        )
        observation.mismatch_reason = reason if reason is _STALE_READ else None
        if self._recorder.has_unrecorded_effects and not observation.has_called_in_shadow:
            pattern_state = self._options.rules.get_write_rules(()).root_state
            if not (pattern_state and pattern_state.is_ignored):
                observation.uncomparable_reason = _UNRECORDED_EFFECT


def _interleave_writes(recorded: Sequence[Write], writes: list[Write]) -> list[Write]:
    """Order the threads' `writes` like the `recorded` ones, if both sides have the same threads."""
    queues: defaultdict[object, deque[Write]] = defaultdict(deque)
    for write in writes:
        queues[write.target, write.thread_path].append(write)
    ordered = [
        queue.popleft() for write in recorded if (queue := queues[write.target, write.thread_path])
    ]
    return ordered if len(recorded) == len(ordered) == len(writes) else writes
