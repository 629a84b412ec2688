"""Connects the guards to `sys.monitoring`, which reports the application's instructions and calls.

Events belong to a code object, so live code pays for them too. Hence a function's sites are *armed*
only once a running shadow has entered it, and its entry is reported only while shadows run.
"""

import atexit
import os
import sys
from collections.abc import Callable
from time import perf_counter
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

from ..._application import application_packages, is_application_namespace
from ..._context import ExecutionContext, Mode, ShadowRun, get_context
from ..._errors import contain_errors
from ..._runtime.imports import is_import_or_finalizer
from ..._runtime.priority import get_thread_id
from ..replayer import ReplayStopped
from . import calls, memos, variables
from .bytecode import Operation
from .module_state import get_module_state
from .output import rebind_writes
from .watched_code import WatchedCode, get_analysis, watch_code, watched_codes

_EVENTS, DISABLE = sys.monitoring.events, sys.monitoring.DISABLE
_TOOL_IDS = (4, 5, 3, 2)  # debuggers use 0, coverage 1, cProfile 2 and Hypothesis 3
_CALL, _ITERATE = Operation.CALL, Operation.ITERATE
_CANCEL_EVENTS = _EVENTS.JUMP | _EVENTS.PY_RETURN
# Each is about where the callbacks have cost live code as much as the alternative does.
_CALLS_BEFORE_ANALYSIS = 300
_HITS_BEFORE_DISARMING = 100
_HITS_BEFORE_UNCANCELLING = 10_000
_CLEANUP_STEPS = 1000  # that `finally` blocks may take after a cancellation


class DeadlineExceeded(BaseException):
    """Ends a shadow that is past its deadline. `except Exception` does not catch it."""


class _ExitAction:
    """`atexit` releases it after the last hook, and before the callbacks' modules are cleared."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def __del__(self) -> None:
        self._action()


class _EnteredCodes(set[WatchedCode]):
    """The functions that one shadow has entered. They stay armed while it runs."""

    cleanup_step_count = 0


class Monitor:
    """It uses one tool id for the sites, and another for the entry into a function.

    Having two also matters because CPython 3.15 loses a tool's `INSTRUCTION` events when a second
    tool, such as a profiler, first reaches the code.

    Attributes:
        serving_calls: The sampled calls whose serving function is running.
    """

    def __init__(self) -> None:
        self._tool_id = self._entry_tool_id = -1
        self._threads: dict[object, tuple[int, ShadowRun]] = {}  # those that run a shadow
        self._unreported: set[WatchedCode] = set()  # whose entry event is off
        self._unreported_memos: set[WatchedCode] = set()
        self._unguarded_packages: set[str] = set()
        self._package_count = 0
        self.serving_calls: set[object] = set()

    def install(self) -> None:
        free_ids = [tool_id for tool_id in _TOOL_IDS if not sys.monitoring.get_tool(tool_id)]
        if len(free_ids) < 2:
            raise ImportError("sys.monitoring needs two free tool ids")
        # Under `-X lazy_imports=all`, a callback must not be the first to use these.
        is_application_namespace({"__name__": "-"}), get_context(), watched_codes, watch_code
        self._tool_id, self._entry_tool_id = free_ids[:2]
        for tool_id in free_ids[:2]:
            sys.monitoring.use_tool_id(tool_id, "shadowflow")
        callbacks: dict[int, Callable[..., object]] = {
            _EVENTS.PY_START: self._on_start,
            _EVENTS.INSTRUCTION: self._on_instruction,
            _EVENTS.CALL: self._on_call,
            _EVENTS.JUMP: self._on_jump,
            _EVENTS.PY_RETURN: self._check_deadline,
        }
        for event, callback in callbacks.items():
            sys.monitoring.register_callback(self._tool_id, event, callback)
        sys.monitoring.register_callback(self._entry_tool_id, _EVENTS.PY_START, self._on_entry)
        sys.monitoring.set_events(self._tool_id, _EVENTS.PY_START)
        self._package_count = -1
        atexit.register(id, _ExitAction(self._free_tools))

    def _free_tools(self) -> None:
        for tool_id in (self._tool_id, self._entry_tool_id):
            if sys.monitoring.get_tool(tool_id) == "shadowflow":
                sys.monitoring.free_tool_id(tool_id)

    def uninstall(self) -> None:
        self._free_tools()
        for collection in (watched_codes, self._unreported, self._unreported_memos):
            collection.clear()

    def reset_after_fork(self) -> None:
        self._threads.clear()
        self.serving_calls.clear()

    # Turning events on and off. A thread switch can follow only a call, so a check that directly
    # precedes `set_local_events` still holds for it.

    def start_serving(self, call: object) -> None:
        self.serving_calls.add(call)
        if self._package_count != len(application_packages):  # some code was taken for a library's
            self._package_count = len(application_packages)
            sys.monitoring.restart_events()
        for watched in self._unreported_memos.copy() if self._unreported_memos else ():
            self._report_entries(watched)

    def enter_thread(self, key: object, shadow: ShadowRun) -> None:
        """Call it before this thread runs a shadow's code, and `exit_thread` afterwards."""
        self._threads[key] = get_thread_id(), shadow
        for watched in self._unreported.copy() if self._unreported else ():
            self._report_entries(watched)
        for watched in list(shadow.find_state(_EnteredCodes) or ()):
            self._arm(watched)

    def exit_thread(self, key: object) -> bool:
        return self._threads.pop(key, None) is not None

    def _report_entries(self, watched: WatchedCode) -> None:
        watched.live_entry_count = 0
        if code := watched.get_code():
            sys.monitoring.set_local_events(self._entry_tool_id, code, _EVENTS.PY_START)
        self._unreported.discard(watched)  # only now, since another thread may need it too
        self._unreported_memos.discard(watched)

    def _stop_reporting(self, watched: WatchedCode, code: CodeType) -> None:
        codes = {watched}
        memo_codes = codes if get_analysis(code).memos else set()
        if not self._threads and not (memo_codes and self.serving_calls):
            self._unreported |= codes
            self._unreported_memos |= memo_codes
            sys.monitoring.set_local_events(self._entry_tool_id, code, 0)

    def _arm(self, watched: WatchedCode) -> None:
        watched.is_armed, watched.live_hit_count = True, 0
        events = _CANCEL_EVENTS if watched.is_cancelling else 0
        if code := watched.get_code():
            for site in list(get_analysis(code).sites.values()):
                events |= _EVENTS.CALL if site.operation is Operation.CALL else _EVENTS.INSTRUCTION
            sys.monitoring.set_local_events(self._tool_id, code, events)

    def _count_live_hit(self, watched: WatchedCode, code: CodeType) -> None:
        watched.live_hit_count += 1
        if watched.live_hit_count > _HITS_BEFORE_DISARMING:
            watched.live_hit_count = 0
            watched.is_armed = False  # a shadow that enters meanwhile sets it again
            for _, shadow in self._threads.copy().values():
                if watched in (shadow.find_state(_EnteredCodes) or ()):
                    watched.is_armed = True
            if not watched.is_armed:
                watched.is_cancelling = False
                sys.monitoring.set_local_events(self._tool_id, code, 0)

    # Callbacks

    def _on_start(self, code: CodeType, _offset: int) -> object:
        """Analyze a function when a shadow first runs it, or when live code has run it often."""
        if (watched := watched_codes.get(id(code))) is None:
            namespace = sys._getframe(1).f_globals
            if self._unguarded_packages and self._is_unguarded(namespace):
                return None
            if not is_application_namespace(namespace):
                return DISABLE
            watched = watch_code(code)
        context = get_context()
        if context.shadow is not None and not is_import_or_finalizer():
            self._prepare(watched, sys._getframe(1))
            self._enter_function(context.shadow, watched, sys._getframe(1))
        elif not watched.is_prepared:
            watched.live_entry_count += 1
            if context.interceptor and (not watched.analysis or watched.analysis.memos):
                self._note_served_entry(context, sys._getframe(1))
            if watched.live_entry_count >= _CALLS_BEFORE_ANALYSIS:
                with contain_errors():
                    self._prepare(watched, sys._getframe(1))
        return DISABLE if watched.is_prepared else None

    def _prepare(self, watched: WatchedCode, frame: FrameType) -> None:
        if not watched.is_prepared:
            analysis = get_analysis(frame.f_code)
            rebind_writes(frame.f_code.co_names, frame.f_globals)
            if analysis.sites or variables.has_roots(frame):
                self._report_entries(watched)
            watched.is_prepared = True

    def _on_entry(self, code: CodeType, _offset: int) -> None:
        context = get_context()
        if context.interceptor is None and context.shadow is None and self._threads:
            return
        watched = watched_codes[id(code)]
        has_memos = watched.analysis and watched.analysis.memos
        if (shadow := context.shadow) is not None:
            if has_memos or not watched.is_armed or watched not in shadow.get_state(_EnteredCodes):
                self._enter_function(shadow, watched, sys._getframe(1))
        elif has_memos and context.interceptor:
            self._note_served_entry(context, sys._getframe(1))
        else:
            watched.live_entry_count += 1
            if watched.live_entry_count > _HITS_BEFORE_DISARMING:
                self._stop_reporting(watched, code)

    def _enter_function(self, shadow: ShadowRun, watched: WatchedCode, frame: FrameType) -> None:
        entered = shadow.get_state(_EnteredCodes)
        if is_new := watched not in entered:
            variables.add_roots(shadow, frame)
            entered.add(watched)
        if is_new or not watched.is_armed:
            self._arm(watched)
        if get_analysis(frame.f_code).memos:
            memos.note_entry(shadow, frame, keeps_arguments=True)

    def _note_served_entry(self, context: ExecutionContext, frame: FrameType) -> None:
        if context.interceptor and not context.interceptor.is_replaying:
            with contain_errors():
                for recorder in context.interceptor.get_active_interceptors():
                    memos.note_entry(recorder, frame, keeps_arguments=False)

    def _on_instruction(self, code: CodeType, offset: int) -> object:
        watched = watched_codes[id(code)]
        sites = watched.analysis.sites if watched.analysis else {}
        if (site := sites.get(offset)) is None or site.operation is _CALL:
            return DISABLE
        if site.operation is _ITERATE:
            return self._on_call(code, offset, None, None, sys._getframe(1))
        context = get_context()
        if (shadow := context.shadow) is None:
            self._count_live_hit(watched, code)
            return None
        state, frame = get_module_state(shadow), sys._getframe(1)
        if (name := state.checked_sites.get(site)) and state.is_private(frame.f_locals[name]):
            return None
        if context.mode is Mode.SHADOW and not is_import_or_finalizer():
            start_time = perf_counter()
            if not variables.check_site(shadow, site, frame):
                sites.pop(offset, None)
            shadow.guard_seconds += perf_counter() - start_time
        return None

    def _on_call(
        self, code: CodeType, offset: int, function: Any, argument: Any, frame: Any = None
    ) -> object:
        watched = watched_codes[id(code)]
        sites = watched.analysis.sites if watched.analysis else {}
        if (site := sites.get(offset)) is None:
            return DISABLE
        if not site.is_classified:
            with contain_errors():
                if not calls.must_watch(site, frame or sys._getframe(1), function, argument):
                    sites.pop(offset, None)
                    return DISABLE
            site.is_classified = True
        context = get_context()
        if (shadow := context.shadow) is None:
            self._count_live_hit(watched, code)
            return None
        state = get_module_state(shadow)
        if state.checked_sites.get(site, site) is function and state.is_private(argument):
            return None
        callee = function.__func__ if type(function) is MethodType else function
        if type(callee) is FunctionType and id(callee.__code__) in watched_codes:
            return None  # its own sites are watched
        if context.mode is Mode.SHADOW and not is_import_or_finalizer():
            start_time = perf_counter()
            calls.check_call(shadow, site, frame or sys._getframe(1), function, argument)
            shadow.guard_seconds += perf_counter() - start_time
        return None

    # Cancellation

    def cancel_shadow(self, shadow: ShadowRun) -> None:
        """Stop the functions that the shadow has entered. Repeat it to reach later ones."""
        shadow.is_cancelled = True
        codes = set(shadow.find_state(_EnteredCodes) or ())
        thread_ids = [key for key, owner in self._threads.copy().values() if owner is shadow]
        frames = sys._current_frames() if thread_ids else {}
        for frame in map(frames.get, thread_ids):
            while frame:
                if (watched := watched_codes.get(id(frame.f_code))) and watched.is_prepared:
                    codes.add(watched)
                frame = frame.f_back
        for watched in codes if thread_ids else ():
            watched.is_cancelling = True
            self._arm(watched)

    def _on_jump(self, code: CodeType, source: int, destination: int) -> None:
        if destination <= source:
            self._check_deadline(code)

    def _check_deadline(self, code: CodeType, *_: object) -> None:
        shadow, watched = get_context().shadow, watched_codes[id(code)]
        if shadow and shadow.is_cancelled and not is_import_or_finalizer():
            entered = shadow.get_state(_EnteredCodes)
            entered.cleanup_step_count += 1
            is_unwinding = isinstance(sys.exception(), DeadlineExceeded)
            if not is_unwinding or entered.cleanup_step_count > _CLEANUP_STEPS:
                raise DeadlineExceeded
            return
        watched.live_hit_count += 1
        if watched.live_hit_count > _HITS_BEFORE_UNCANCELLING or not self._threads:
            watched.is_cancelling = False
            self._arm(watched)

    # Failed integrations

    def stop_before(self, package: str) -> None:
        """Stop each dropped shadow before it calls into `package`, whose integration has failed."""
        self._unguarded_packages.add(package)
        sys.monitoring.restart_events()

    def _is_unguarded(self, namespace: dict[str, Any]) -> bool:
        if not self._threads:
            self._unguarded_packages.clear()
        if str(namespace.get("__name__")).partition(".")[0] not in self._unguarded_packages:
            return False
        if (shadow := get_context().shadow) and shadow.drop_reason and not is_import_or_finalizer():
            raise ReplayStopped
        return True


monitor = Monitor()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=monitor.reset_after_fork)
