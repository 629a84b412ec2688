"""Selects the destination of a log line. It is selected per line, so later set-up takes effect."""

import json
import logging
import sys
from datetime import UTC, datetime
from typing import Any
lazy import fcntl

import structlog
from structlog.contextvars import merge_contextvars
from structlog.types import EventDict

from .._runtime.lifecycle import get_dispatcher

_encode_json = json.JSONEncoder(check_circular=False, default=str).encode
_CLASSES_WITHOUT_DEBUG = set(
    map(structlog.make_filtering_bound_logger, ("info", "warning", "error"))
)
_LAZY_LOGGER_CLASS = type(structlog.get_logger())
_BoundLogger: Any = structlog.make_filtering_bound_logger(logging.NOTSET)


def _render_json(logger: object, level: str, event: EventDict) -> str:
    """One processor, which is faster than a chain of `add_log_level`, `TimeStamper` and so on."""
    merge_contextvars(logger, level, event)
    event["level"] = level
    event["timestamp"] = datetime.now(UTC).isoformat().replace("+00:00", "Z")
    return _encode_json(event)


_PROCESSORS: list[Any] = [_render_json]


class _StderrWriter:
    def info(self, line: str) -> None:
        stream = sys.stderr
        with get_dispatcher().log_barrier.stream_lock:
            # A pipe write is atomic only up to 4 KiB, so processes that share one need a lock.
            try:
                fcntl.lockf(stream, fcntl.LOCK_EX)
                is_locked = True
            except ImportError, OSError, ValueError, AttributeError, TypeError:
                is_locked = False  # on Windows, or if it is not a real file
            try:
                stream.write(line + "\n")
                stream.flush()
            finally:
                if is_locked:
                    fcntl.lockf(stream, fcntl.LOCK_UN)

    warning = error = info


_STDERR_LOGGER = _BoundLogger(_StderrWriter(), _PROCESSORS, {})


def select_logger(logger: Any) -> tuple[Any, bool]:
    """Return the structlog logger for a flow's `logger` option, and whether debug is enabled."""
    if logger is None:
        standard_logger = logging.getLogger("shadowflow")
        if not (structlog.is_configured() or standard_logger.hasHandlers()):
            return _STDERR_LOGGER, False
        # The root logger's default level, WARNING, would hide every mismatch.
        if not standard_logger.level and standard_logger.getEffectiveLevel() > logging.INFO:
            standard_logger.setLevel(logging.INFO)
        logger = (
            structlog.get_logger("shadowflow") if structlog.is_configured() else standard_logger
        )
    if type(logger) is _LAZY_LOGGER_CLASS:
        # Unconfigured structlog prints every level, which the application has not requested.
        if not structlog.is_configured() and logger._wrapper_class is None:
            return logger.bind(), False
        logger = logger.bind()
    if type(logger) in _CLASSES_WITHOUT_DEBUG:
        return logger, False
    if isinstance(logger, (logging.Logger, logging.LoggerAdapter)):
        return _BoundLogger(logger, _PROCESSORS, {}), logger.isEnabledFor(logging.DEBUG)
    return logger, True
