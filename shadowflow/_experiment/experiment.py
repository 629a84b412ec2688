"""One sampled call, from the caller's thread to its log line."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from contextvars import Context, copy_context
from time import monotonic, perf_counter
from typing import Any

from .._comparison import DIVERGED, Comparison, DropReason, EventName, Outcome, Side
from .._context import ExecutionContext, Mode, ShadowRun, get_context, use_context
from .._errors import contain_errors, raise_if_interrupt, raise_if_signal
from .._logs.payload import MAX_INPUTS_BYTES
from .._recording.guards.monitor import monitor
from .._recording.guards.output import instrument_streams
from .._recording.recorder import Recorder, get_recorder
from .._result import Failure, Result, create_uncomparable_result
from .._runtime.job import Job, State
from .._runtime.scheduler import Scheduler
from .._values.copy.budget import SnapshotTimer
from ..integrations.loader import loader
from ..integrations.sql.overlay.pins import Pins, start_pins
from ..integrations.web.errors import is_drf_error_response, is_http_error
from ..integrations.web.middleware_state import MiddlewareState
from ..integrations.web.routes import RequestTarget
from .arguments import find_common_bindings, snapshot_arguments
from .cases import CaseWriter
from .commit_callback import defer_until_commit
from .corpus import MAX_CASE_BYTES, Corpus
from .evaluation import evaluate
from .execution import ShadowExecution
from .noise import remove_noise
from .observation import Observation
from .options import Options
from .sandbox import Call, Sandbox
from .streams import StreamRecorder, find_stream

type Function = Callable[..., Any]

_REPORTING_CONTEXT = ExecutionContext(Mode.REPORTING)


class Experiment(Job):
    """Runs one function for the caller and the other as a shadow, and compares them.

    `serve` runs on the caller's thread. The scheduler then calls `run_shadow`,
    `get_result` and `publish`.
    """

    recorder: Recorder
    sandboxes: Sequence[Sandbox] = ()  # the shadow's, and another for `recheck`
    sandbox_bytes = 0
    _hook_sandbox: Sandbox | None = None
    caller_context: Context  # after the serving function, for the trace ids in the log line
    shadow_runs: tuple[ShadowRun, ...] = ()
    _shadow_observation: Observation | None = None
    result: Result | None = None  # once set, it stands even if the deadline passes
    _drop_reason: DropReason = "internal"  # counted only once the call is known to be compared
    _case: CaseWriter | None = None
    route: str | None = None
    has_candidate = True
    is_offline = has_failed_to_store = False
    _request: RequestTarget | None = None
    _is_late = _has_logged_start = is_committed = is_rolled_back = False

    def __init__(
        self,
        options: Options,
        scheduler: Scheduler,
        functions: tuple[Function, Function],
        serving_side: Side,
        percentage: float,
    ) -> None:
        """`functions` are `current` and the candidate."""
        self.options, self.scheduler, self.functions = options, scheduler, functions
        self._percentage, self._serving_side = percentage, serving_side
        self.served = Observation(serving_side)

    # 1. On the caller's thread

    def serve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return what the serving function returns, or raise what it raises."""
        function = self.functions[self._serving_side == "candidate"]
        run_step, context = self.scheduler.run_step, get_context()
        try:
            run_step(self, self._start_call, context, (function, args, kwargs))
            start_time = perf_counter()
            try:
                value = function(*args, **kwargs)
            except Exception as error:
                self.served.seconds = perf_counter() - start_time
                if self.is_compared(type(error)):
                    run_step(self, self._finish_call, context, None, error, None)
                raise
            self.served.seconds = perf_counter() - start_time
            call = (function, args, kwargs) if value is None else None
            stream = run_step(self, self._finish_call, context, value, None, call)
            return value if stream is None else stream
        except BaseException:
            run_step(self, self._cancel)
            raise
        finally:
            monitor.serving_calls.discard(self)
            use_context(context)

    def is_compared(self, error_type: type[BaseException]) -> bool:
        """Whether a call is compared if the serving function raises `error_type`."""
        is_candidate = self._serving_side == "candidate"
        return self.options.compare_errors or is_candidate or is_http_error(error_type)

    def find_request(self, args: Sequence[object]) -> None:
        with contain_errors():
            for isolation_type in loader.isolations:
                self._request = self._request or isolation_type.find_request(args)

    def _start_call(self, context: ExecutionContext, call: Call) -> None:
        """Take a permit, copy what the shadow needs, and start recording."""
        options, (function, args, kwargs) = self.options, call
        # Admission precedes all work that depends on the size of the call.
        if drop_reason := self.scheduler.admit(self):
            self._drop_reason = drop_reason
            return
        if reason := loader.find_failure():
            self._fail_closed(reason)
            return
        if loader.isolations:
            self.find_request(args)
        self.recorder = recorder = Recorder(get_recorder() if context.interceptor else None)
        recorder.set_state(demand := options.snapshot_demand)
        if (
            demand.errors and self.has_candidate
        ):  # first, so that the server responds while the arguments are copied
            start_pins(demand, recorder, self, self.scheduler.is_inline)
        try:
            shadow_function = self.functions[self._serving_side == "current"]
            sandboxes = [Sandbox(shadow_function, args, kwargs, options.share)]
            if options.recheck and self.has_candidate:
                sandboxes.append(Sandbox(self.functions[0], args, kwargs, options.share))
            self.sandboxes = sandboxes
            self.memory_bytes = self.sandbox_bytes = sandboxes[0].size * len(sandboxes)
        except BaseException as error:
            raise_if_interrupt(error)
            self.result = create_uncomparable_result("arguments", error, options.keeps_messages)
        if options.hooks and not self.scheduler.is_inline:  # they must not reach the live request
            self._hook_sandbox = self.sandboxes[0] if self.sandboxes else Sandbox(int, (), {}, ())
        recorder.function, recorder.allowlist = function, options.allowlist
        recorder.is_for_case = options.capture_inputs or options.corpus is not None
        recorder.write_stdout = instrument_streams()
        monitor.start_serving(self)
        use_context(ExecutionContext(Mode.LIVE, recorder, None, get_context().scoped_state))

    def _fail_closed(self, reason: str) -> None:
        if self.scheduler.is_inline:
            raise ImportError(reason)
        self.scheduler.count_event(EventName.INTEGRATION_FAILED, reason)
        self.scheduler.drop(self, "internal")

    def _finish_call(
        self, context: ExecutionContext, value: object, error: Exception | None, call: Call | None
    ) -> object:
        """Submit the shadow. For a stream, return a wrapper that submits it at the stream's end.

        `call` is given if the function returned None, since its arguments are then compared.
        """
        if not self.scheduler.dispatcher.is_current():  # the function has forked
            return None
        if self.state is not State.ADMITTED:
            self.scheduler.drop(self, self._drop_reason)
            return None
        if reason := loader.find_failure():  # the function may have imported a library
            self._fail_closed(reason)
            return None
        timer = None if self.scheduler.is_inline else SnapshotTimer()  # a test has no time limit
        serving_context = get_context()
        state = serving_context.scoped_state | {SnapshotTimer: timer}
        use_context(ExecutionContext(context.mode, context.interceptor, None, state))
        self.caller_context = copy_context()
        stream = None
        if not self.result:
            try:
                # A stream may read the request's body, so `StreamRecorder` finishes the capture.
                if not (stream := find_stream(value, self.options)):
                    self.finish_capture()
                if self.sandboxes[0].isolations:
                    self.observe_changes()
                if call:
                    self._observe_arguments(call)
            except BaseException as snapshot_error:
                self.mark_uncomparable(snapshot_error)
        if stream and not self.result:
            return StreamRecorder(self, stream, serving_context).wrap_result()
        self.observe_result(value, error)
        return None

    def mark_uncomparable(self, error: BaseException) -> None:
        raise_if_interrupt(error)
        part = f"{self._serving_side} result"
        self.result = create_uncomparable_result(part, error, self.options.keeps_messages)

    def finish_capture(self) -> None:
        for sandbox in self.sandboxes:
            self.sandbox_bytes += sandbox.finish_capture()

    def observe_changes(self) -> None:
        self.served.add_changes(self.sandboxes[0].get_changes(is_live=True), self.options.rules)

    def _observe_arguments(self, call: Call) -> None:
        self.served.compared_bindings = bindings = find_common_bindings(*self.functions)
        self.served.writes |= snapshot_arguments(*call, bindings, self.options)

    def observe_result(self, value: object, error: Exception | None) -> None:
        """Snapshot the serving function's result, and submit the shadow."""
        recorder, keeps_messages = self.recorder, self.options.keeps_messages
        recorder.stop()
        self.served.span = recorder.span
        if state := recorder.find_state(MiddlewareState):
            with contain_errors():
                self._request = state.pop_target()
        # A serving candidate's failure is an error, whatever `current` would do.
        is_candidate = self._serving_side == "candidate"
        if error is not None and is_candidate and not is_http_error(type(error)):
            self.result = Result(Outcome.ERROR, failure=Failure(error, keeps_messages))
        elif recorder.error and not self.result:
            self.result = create_uncomparable_result("recording", recorder.error, keeps_messages)
        elif not self.result:
            try:
                self.served.set_result(value, error, self.options)
            except BaseException as snapshot_error:
                self.mark_uncomparable(snapshot_error)
        snapshot = self.served.snapshot
        self.memory_bytes = self.sandbox_bytes + recorder.size + (snapshot.size if snapshot else 0)
        can_defer = not (self.result or self.scheduler.is_inline) and self.sandboxes[0].isolations
        is_error = bool(can_defer) and (error is not None or is_drf_error_response(value))
        if not (can_defer and defer_until_commit(self, is_error)):
            self.submit()

    def submit(self) -> None:
        self.scheduler.submit(self, math.inf if self.result else self.options.timeout)

    def _cancel(self) -> None:
        if hasattr(self, "recorder"):
            self.recorder.stop()
            if self.scheduler.is_inline:  # otherwise a timer does, since it waits for the server
                self._release_pins()
        self.scheduler.withdraw(self)

    def _release_pins(self) -> None:
        if pins := self.recorder.find_state(Pins):
            pins.release()

    # 2. On a worker, or inline

    def run_shadow(self) -> None:
        if self._request:
            self.route = self._request.format_route()
        corpus = self._select_corpus()
        if corpus or (self.options.capture_inputs and self.has_candidate):
            sandbox = self.sandboxes[0] if self.sandboxes else None
            max_bytes = MAX_CASE_BYTES if corpus else MAX_INPUTS_BYTES
            self._case = CaseWriter(sandbox, self.recorder, self.served, max_bytes)
        try:
            if not self.result and (corpus or self.has_candidate):
                self._run_shadows()
        finally:
            self._release_pins()
        if corpus and self._case:
            self._store_case(corpus, self._case)

    def _store_case(self, corpus: Corpus, case: CaseWriter) -> None:
        snapshot = self.served.snapshot
        if self.served.is_finished or (snapshot and snapshot.get_plain_data()):
            reason = corpus.add_case(case, self.route)
        else:
            result = self.result or (self._shadow_observation and self._shadow_observation.result)
            reason = (result and result.reason) or "the shadow was dropped"
        if reason:
            self.has_failed_to_store = True
            self.scheduler.count_event(EventName.CASE_OMITTED, reason)
            if self.has_candidate:  # it is still compared, so it is not counted as dropped
                self.scheduler.count_event(EventName.DROPPED, "corpus")

    def _select_corpus(self) -> Corpus | None:
        """Return the flow's corpus, if it has room for a call like this one."""
        if not (corpus := self.options.corpus) or self.scheduler.is_inline:
            return None
        function = self.functions[0]
        name = self.route or getattr(function, "__qualname__", type(function).__qualname__)
        return (
            corpus if corpus.accepts(name, self.served, self.recorder, bool(self.route)) else None
        )

    def _run_shadows(self) -> None:
        self._shadow_observation = observation = self.observe_shadow(self.sandboxes[0])
        self._is_late = monotonic() > self.deadline
        if (
            self.sandboxes[1:]
            and self.options.recheck
            and not (self._is_late or self.shadow_runs[0].drop_reason)
        ):
            current, candidate = self._order_sides(observation)
            self.result = result = self.evaluate(current, candidate)
            if result.outcome is Outcome.MISMATCH and not observation.is_stopped:
                repetition = self.observe_shadow(self.sandboxes[1])
                self.result = remove_noise(result, self.evaluate(current, repetition))

    def get_result(self) -> Result | DropReason:
        observation = self._shadow_observation
        if observation and not (self.result or self._is_late or self.shadow_runs[0].drop_reason):
            return observation.result or self.evaluate(*self._order_sides(observation))
        if not self.result and (reason := loader.get_failure()):  # since the job was submitted
            self._fail_closed(reason)
        return self._get_unevaluated_result()

    def expire(self) -> Result | DropReason:
        for callback in [item for run in self.shadow_runs for item in run.deadline_callbacks]:
            with suppress(Exception):
                callback()
        return self._get_unevaluated_result()

    def cancel_shadow(self) -> None:
        for shadow in self.shadow_runs:
            monitor.cancel_shadow(shadow)

    def _get_unevaluated_result(self) -> Result | DropReason:
        if result := self.result or (self.shadow_runs and self.shadow_runs[0].drop_reason):
            return result
        return Result(Outcome.TIMEOUT) if monotonic() >= self.deadline else "internal"

    def observe_shadow(self, sandbox: Sandbox) -> Observation:
        shadow = ShadowRun(self.deadline, self.scheduler.is_inline)
        shadow.share, shadow.forwards_logs = self.options.share, self.options.forward_logs
        shadow.is_committed, shadow.is_rolled_back = self.is_committed, self.is_rolled_back
        shadow.is_case, shadow.is_offline = self.recorder.is_case, self.is_offline
        shadow.log_records = [] if self.options.keeps_messages else None
        self.shadow_runs += (shadow,)
        try:
            execution = ShadowExecution(sandbox, shadow, self.recorder, self.served, self.options)
            return sandbox.context.copy().run(execution.run, self.gil_timer, self.has_candidate)
        except Exception as error:  # an isolation failed to start, so the function did not run
            if not shadow.is_inline:
                shadow.drop_reason = "internal"
            observation = Observation()
            observation.result = self._describe_error("integration", error)
            return observation

    def _order_sides(self, shadow: Observation) -> tuple[Observation, Observation]:
        """Return the observations of `current` and of the candidate."""
        served = shadow.served or self.served
        return (served, shadow) if self._serving_side == "current" else (shadow, served)

    def evaluate(self, current: Observation, candidate: Observation) -> Result:
        try:
            return evaluate(current, candidate, self.options.rules)
        except Exception as error:
            return self._describe_error("diff", error)

    def _describe_error(self, part: str, error: Exception) -> Result:
        raise_if_signal(error)
        return create_uncomparable_result(part, error, self.options.keeps_messages)

    # 3. Reporting, in a copy of the caller's context

    def log_start(self) -> None:
        """Never called before the shadow starts, since a blocked logger would delay it."""
        self.caller_context.copy().run(_run_reporting, self._log_start)

    def publish(self, result: Result) -> None:
        self.caller_context.copy().run(_run_reporting, self._publish, result)

    def _log_start(self) -> None:
        with self.log_start_lock or nullcontext():
            if not self._has_logged_start:
                self._has_logged_start = True
                self.options.logger.log_start()

    def _publish(self, result: Result) -> None:
        options = self.options
        if self._case and options.capture_inputs and result.outcome in DIVERGED:
            result.inputs = self._case.build_inputs(MAX_INPUTS_BYTES, has_secrets=False)
        if self.shadow_runs and result.outcome in DIVERGED:
            result.log_records = [*(self.shadow_runs[0].log_records or ())]
        shadow = self._shadow_observation if result.outcome is not Outcome.TIMEOUT else None
        seconds = self.served.seconds, shadow.seconds if shadow else None
        durations = [None if item is None else round(item * 1e6) / 1000 for item in seconds]
        call_counts = [self.served.call_count, shadow.call_count if shadow else None]
        result.served = self._serving_side
        result.warnings = shadow.warnings if shadow else ()
        result.route = self._request.format_route() if self._request else self.route
        result.url = self._request.format_url() if self._request else None
        result.current_calls, result.candidate_calls = (
            call_counts if result.served == "current" else call_counts[::-1]
        )
        result.current_ms, result.candidate_ms = (
            durations if result.served == "current" else durations[::-1]
        )
        if self.log_start_lock:  # `log_start` is due, and may be running on another thread
            self._log_start()
        options.logger.log_result(result, self._percentage, not self._has_logged_start)
        if options.collectors or options.hooks:
            comparison = options.logger.summarize_result(result)
            for collect in options.collectors:
                collect(comparison, result)
            with self._hook_sandbox.isolate_hooks() if self._hook_sandbox else nullcontext():
                self._call_hooks(comparison)

    def _call_hooks(self, comparison: Comparison) -> None:
        for hook in self.options.hooks:
            try:
                hook(comparison)
            except BaseException as error:
                raise_if_signal(error)
                self.scheduler.count_event(EventName.HOOK_FAILED, type(error).__name__)


def _run_reporting(function: Callable[..., None], *args: Any) -> None:
    use_context(_REPORTING_CONTEXT)
    managers = [manager for cls in loader.isolations if (manager := cls.isolate_logging())]
    if not managers:
        return function(*args)
    with ExitStack() as stack:
        for manager in managers:
            stack.enter_context(manager)
        return function(*args)
