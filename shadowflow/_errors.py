"""Contains internal errors, and propagates the application's interrupts."""

import signal
import threading
import traceback
from collections.abc import Callable

type ErrorCallback = Callable[[BaseException], object]


def _is_from_signal(error: BaseException) -> bool:
    """Whether a signal handler raised `error`. Handlers run only on the main thread."""
    if threading.current_thread() is not threading.main_thread():
        return False
    handlers = [signal.getsignal(number) for number in range(1, signal.NSIG)]
    functions = [getattr(handler, "func", handler) for handler in handlers]
    codes = {getattr(function, "__code__", None) for function in functions}
    frames = traceback.walk_tb(error.__traceback__)
    return isinstance(error, KeyboardInterrupt) or any(frame.f_code in codes for frame, _ in frames)


def raise_if_signal(error: BaseException) -> None:
    """For an error from a shadow, a logger or a hook, whose class says nothing of its cause."""
    if _is_from_signal(error):
        raise error


def raise_if_interrupt(error: BaseException) -> None:
    """Re-raise `error` if it is meant for the caller, such as a signal's or gevent's timeout.

    Suppressing one would disable Ctrl-C, a server's graceful shutdown or a SIGALRM timeout.
    """
    if not isinstance(error, Exception | SystemExit) or _is_from_signal(error):
        raise error


def contain_error(error: BaseException, on_error: ErrorCallback | None = None) -> None:
    """Call `on_error(error)`, and then re-raise `error` only if it is an interrupt."""
    try:
        if on_error:
            on_error(error)
        raise_if_interrupt(error)
    except RecursionError:  # the caller's stack is nearly full, which also caused `error`
        pass


class contain_errors:
    """A context manager that passes any exception to `contain_error`."""

    __slots__ = ("_on_error",)

    def __init__(self, on_error: ErrorCallback | None = None) -> None:
        self._on_error = on_error

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> bool:
        if error is not None:
            contain_error(error, self._on_error)
        return True
