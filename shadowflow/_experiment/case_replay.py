"""Runs a stored case: against its stored result, or against `current` as a second shadow."""

from contextlib import nullcontext
from contextvars import copy_context
from importlib.util import find_spec
from time import monotonic
from typing import TYPE_CHECKING

lazy import time_machine

from .._comparison import Outcome
from .._context import get_context, use_context
from .._recording.nondeterminism import load_draws
from .._recording.recorder import Recorder
from .._result import Result
from .._values.paths import WRITES_ROOT
from ..integrations.loader import loader
from .arguments import find_common_bindings
from .experiment import Experiment, Function
from .observation import Observation
from .sandbox import Sandbox
from .stored_results import deserialize_observation

if TYPE_CHECKING:
    from .case_files import LoggedCase

CAN_SET_CLOCK = find_spec("time_machine") is not None
INSTALL_TIME_MACHINE = "install shadowflow[replay], which replays a case at its recorded time"
_CURRENT_RAISED = "`current` raised on this case, perhaps because the case lacks something it needs"
_NOT_REPRODUCED = (
    "`current` does not reproduce the case's stored result, so the case lacks an input"
)


class CaseReplay(Experiment):
    """Replaces `serve`. It runs inline."""

    def compare_with_result(self, case: LoggedCase, *, live_reads: bool) -> None:
        """Compare the candidate with the stored result and writes."""
        self._load_case(case, [self.functions[1]], live_reads)
        self.submit()

    def compare_with_current(self, case: LoggedCase, *, live_reads: bool) -> None:
        current, candidate = self.functions
        functions = [candidate, current, current] if self.options.recheck else [candidate, current]
        self._load_case(case, functions, live_reads)
        stored, bindings = self.served, find_common_bindings(current, candidate)
        stored.compared_bindings = bindings
        self.served = served = self.observe_shadow(self.sandboxes[-1])
        served.compared_bindings = bindings if served.is_none else None
        self.shadow_runs, self.result = (), served.result
        if (cls := served.exception_type) and not (self.result or self.is_compared(cls)):
            self.result = Result(
                Outcome.UNCOMPARABLE, failure=served.failure, reason=_CURRENT_RAISED
            )
        elif self.result is None and case.result.get("side") == "current":
            self.result = self._check_reproduction(stored, served)
        self.submit()

    def _check_reproduction(self, stored: Observation, current: Observation) -> Result | None:
        """The writes are not checked, since their destinations differ between environments."""
        result = self.evaluate(stored, current)
        changes = [item for item in result.changes if item.path[:1] != (WRITES_ROOT,)]
        if result.outcome is Outcome.ERROR:
            return Result(Outcome.UNCOMPARABLE, failure=result.failure, reason=_CURRENT_RAISED)
        if result.outcome is not Outcome.MISMATCH or not changes:
            return None
        reason = _NOT_REPRODUCED if CAN_SET_CLOCK else f"{_NOT_REPRODUCED}; {INSTALL_TIME_MACHINE}"
        return Result(Outcome.UNCOMPARABLE, changes, len(changes), reason=reason)

    def _load_case(self, case: LoggedCase, functions: list[Function], live_reads: bool) -> None:
        if reason := loader.find_failure():
            raise ImportError(reason)
        with use_context(get_context()):  # an isolation's `capture` may add state to it
            share = self.options.share
            self.sandboxes = [Sandbox(item, case.args, case.kwargs, share) for item in functions]
            for sandbox in self.sandboxes:
                sandbox.finish_capture()
        self.recorder, self.caller_context = (case.recording or Recorder()).copy(), copy_context()
        load_draws(self.recorder, case.draws)
        self.deadline, self.route = monotonic() + self.options.timeout, case.route
        self.is_offline = case.recording is not None and not live_reads
        self.find_request(case.args)
        if case.result:
            self.served = deserialize_observation(case.result)
            self.served.span = self.recorder.span
            if self.served.is_none:
                self.served.compared_bindings = find_common_bindings(*self.functions)

    def observe_shadow(self, sandbox: Sandbox) -> Observation:
        span = self.recorder.span
        with time_machine.travel(span.start) if CAN_SET_CLOCK and span.end else nullcontext():
            return super().observe_shadow(sandbox)
