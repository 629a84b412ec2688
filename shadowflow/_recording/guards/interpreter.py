"""Gives a shadow its own warning filters."""

import warnings
from typing import Any

from ..._context import get_context
from ..patching import Patch, intercept
from ..replayer import Replayer
from .output import add_log_record
from .ownership import is_isolated

_warnings: Any = warnings


def _get_warnings_context(_: Replayer, get_live_context: Any) -> Any:
    """`warnings.warn` prefers this context variable, even without `-X context_aware_warnings`."""
    if not is_isolated():
        return get_live_context()
    if not (context := _warnings._warnings_context.get(None)) or not hasattr(context, "is_private"):
        context = get_live_context().copy()
        context.log, context.is_private = None, True
        _warnings._warnings_context.set(context)
    return context


def _enter_warnings(_: Replayer, enter: Any, manager: Any) -> Any:
    if not is_isolated():
        return enter(manager)
    context = _warnings._get_context().copy()
    context.log, context.is_private = [] if manager._record else context.log, True
    manager._saved_context = _warnings._warnings_context.set(context)
    _warnings._filters_mutated()
    if manager._filter:
        warnings.simplefilter(*manager._filter)
    return context.log if manager._record else None


def _exit_warnings(_: Replayer, original: Any, manager: Any, *exc_info: Any) -> None:
    if is_isolated():
        _warnings._warnings_context.reset(manager._saved_context)
        _warnings._filters_mutated()
    else:
        original(manager, *exc_info)


def _show_warning(_: Replayer, show: Any, message: warnings.WarningMessage) -> None:
    shadow = get_context().shadow
    if shadow and is_isolated() and (log := _warnings._get_context().log) is not None:
        log.append(message)
    elif shadow and is_isolated() and not shadow.forwards_logs:
        add_log_record(shadow, f"{message.category.__name__}: {message.message}")
        _warnings._filters_mutated()  # or live code's warning would be skipped as a repetition
    else:
        show(message)


PATCHES: list[Patch] = [
    intercept("warnings", "_get_context", replay=_get_warnings_context),
    intercept("warnings", "_showwarnmsg", replay=_show_warning),
    intercept("warnings:catch_warnings", "__enter__", replay=_enter_warnings),
    intercept("warnings:catch_warnings", "__exit__", replay=_exit_warnings),
]
