"""Captures what a function prints, and keeps a shadow's output and log records from the process.

`sys.stdout` is not replaced, since live code may compare it. The stream object gets a `write`
attribute instead, which `print` honours.
"""

import io
import logging
import sys
import weakref
from collections import defaultdict
from contextlib import suppress
from types import BuiltinMethodType, MethodType
from typing import Any

from ..._context import (
    Mode,
    ShadowRun,
    get_context,
    running_shadows,
    suppress_instrumentation,
    use_interceptor,
    use_state,
)
from ..._runtime.imports import is_debugger, is_import_or_finalizer
from ..._values.limits import MAX_TEXT_BYTES, TOO_MUCH_TEXT
from ..._values.paths import LimitError
from ..allowlist import ALLOW_ALL
from ..interceptor import Interceptor
from ..patching import Patch, intercept
from ..recorder import Recorder
from ..replayer import Replayer, ReplayStopped, create_empty_replayer
from ..thread_paths import get_thread_path
from .ownership import is_isolated

_MAX_LOG_RECORDS = 100
_MAX_LOG_RECORD_LENGTH = 4000
_FORMATTER = logging.Formatter("%(levelname)s %(name)s: %(message)s")


class _PrintedText(defaultdict[tuple[int, ...], io.StringIO]):
    """By thread, so that the scheduling of a function's threads does not matter."""


class _Redirections(dict[str, Any]):
    """The targets of a shadow's `redirect_stdout` and `redirect_stderr`."""


def get_printed_text(interceptor: Interceptor) -> str | None:
    buffers = interceptor.find_state(_PrintedText)
    return "".join(buffers[thread].getvalue() for thread in sorted(buffers)) if buffers else None


def _add_text(interceptor: Interceptor, text: str) -> bool:
    """Return False past the size limit."""
    buffer = interceptor.get_state(_PrintedText, io.StringIO)[get_thread_path(interceptor)[:-1]]
    return buffer.tell() + len(text) <= MAX_TEXT_BYTES and buffer.write(text) >= 0


def add_log_record(shadow: ShadowRun, text: str) -> None:
    if shadow.log_records is not None and len(shadow.log_records) < _MAX_LOG_RECORDS:
        shadow.log_records.append(text[:_MAX_LOG_RECORD_LENGTH])


def _capture_text(shadow: ShadowRun, name: str, text: str) -> bool:
    """Take a shadow's write to a standard stream. Return False if it is to be really written."""
    context = get_context()
    if name in (redirections := context.find_state(_Redirections) or _Redirections()):
        with use_state(_Redirections()):  # the target may be the other standard stream
            print(text, end="", file=redirections[name] or io.StringIO())
    elif name == "stderr" or context.mode is not Mode.SHADOW:
        if shadow.forwards_logs:
            return False
        if text.strip():
            add_log_record(shadow, text)
    elif type(replayer := context.interceptor) is Replayer and not _add_text(replayer, text):
        replayer.abort_replay(LimitError(TOO_MUCH_TEXT))
    return True


def _instrument_stream(stream: Any, name: str) -> None:
    original: Any = getattr(stream, "write", None)
    if type(original) not in (BuiltinMethodType, MethodType) or original.__self__ is not stream:
        return
    # A strong reference would be a cycle, and delay the closing of a file.
    write_unbound, get_stream = type(stream).write, weakref.ref(stream)

    def write(text: Any) -> Any:
        context = get_context()
        if context.shadow is not None:
            if (
                isinstance(text, str)
                and is_isolated()
                and _capture_text(context.shadow, name, text)
            ):
                return len(text)
        elif context.interceptor is not None and isinstance(text, str):
            for recorder in context.interceptor.get_active_interceptors():
                is_compared = recorder.write_stdout is write and not is_import_or_finalizer()
                if is_compared and not is_debugger() and not _add_text(recorder, text):
                    recorder.mark_incomplete(LimitError(TOO_MUCH_TEXT))
        return write_unbound(get_stream(), text)

    stream.write = write


def is_standard_stream(value: object) -> bool:
    return any(value is item for item in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__))


_instrumented: tuple[object, object] = None, None  # the `write` attributes of the two streams


def instrument_streams() -> object:
    """Return `sys.stdout.write`. A stream that takes no attributes is left as it is."""
    global _instrumented
    try:
        if (sys.stdout.write, sys.stderr.write) == _instrumented:
            return _instrumented[0]
    except AttributeError:  # a stream may be None
        pass
    for name in ("stdout", "stderr", "__stdout__", "__stderr__"):
        with suppress(AttributeError, TypeError):
            _instrument_stream(getattr(sys, name), name.strip("_"))
    _instrumented = getattr(sys.stdout, "write", None), getattr(sys.stderr, "write", None)
    return _instrumented[0]


def _wrap_redirect_enter(enter: Any) -> Any:
    def enter_redirection(manager: Any) -> Any:
        target = manager._new_target
        if is_isolated():
            redirections = _Redirections(get_context().find_state(_Redirections) or {})
            redirections[manager._stream] = target
            manager._old_targets.append(use_state(redirections))
            return target
        if running_shadows:  # or their output would go to the live target
            with suppress(AttributeError, TypeError):
                _instrument_stream(target, manager._stream)
        return enter(manager)

    return enter_redirection


def _exit_redirection(_: Replayer, original: Any, manager: Any, *exc_info: Any) -> None:
    if is_isolated():
        manager._old_targets.pop().__exit__(*exc_info)
    else:
        original(manager, *exc_info)


def _send_record(_: Recorder, send: Any, /, *args: Any, **kwargs: Any) -> Any:
    with suppress_instrumentation():
        return send(*args, **kwargs)


def _intercept_records(owner: str, name: str, format_record: Any) -> Patch:
    """A log handler's I/O is neither recorded nor blocked, except a shadow's SQL writes."""

    def capture_record(_: Replayer, send: Any, /, *args: Any, **kwargs: Any) -> Any:
        shadow = get_context().shadow
        replayer = create_empty_replayer(ALLOW_ALL)
        with use_interceptor(replayer, Mode.PASSTHROUGH), suppress(ReplayStopped):
            if shadow is None or shadow.forwards_logs or not is_isolated():
                return send(*args, **kwargs)
            if shadow.log_records is not None and len(shadow.log_records) < _MAX_LOG_RECORDS:
                with suppress(Exception):  # a handler would not raise either
                    add_log_record(shadow, format_record(*args, **kwargs))
        return None

    return intercept(owner, name, record=_send_record, replay=capture_record)


def _format_event(
    _logger: object, level: str, event: object = None, /, *_: Any, **fields: Any
) -> str:
    return f"{level.upper()} {event} {fields}"


PATCHES = [
    Patch("contextlib:_RedirectStream", "__enter__", _wrap_redirect_enter),
    intercept("contextlib:_RedirectStream", "__exit__", replay=_exit_redirection),
    _intercept_records("logging:Logger", "handle", lambda _, record: _FORMATTER.format(record)),
    _intercept_records("structlog:BoundLoggerBase", "_proxy_to_logger", _format_event),
]


def rebind_writes(names: tuple[str, ...], namespace: dict[str, Any]) -> None:
    """Update what `write = sys.stdout.write` bound before the stream was instrumented."""
    for name in names:
        value = namespace.get(name)
        is_write = type(value) is BuiltinMethodType and value.__name__ == "write"
        if is_write and is_standard_stream(stream := value.__self__):  # type: ignore[union-attr]
            instrument_streams()
            namespace[name] = stream.write
