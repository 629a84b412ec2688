"""Writes a flow's log lines, and decides what may appear in them unencrypted."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .._comparison import COMPONENT, DIVERGED, Comparison, EventName, Outcome
from .._context import ExecutionContext, Mode, use_context
from .._errors import raise_if_signal
from .._result import Result
from .._runtime.lifecycle import get_dispatcher
from .._settings import observers
from .differences import index_by_masked_path
from .masking import Masker
from .sinks import select_logger
from .tokens import MAX_LINE_BYTES, encrypt_payload, get_json_size

if TYPE_CHECKING:
    from ..encryption import EncryptionService

type Fields = dict[str, Any]
type Line = tuple[str, EventName, Fields]  # the level comes first

_MAX_PATHS = 20
_MAX_ROUTE_BYTES = 300
_MAX_SHORT_LINE_BYTES = 400  # of fields that survive truncation at 1 KB in any order
_ESCAPED_CHARACTER = re.compile(r"""[%/="'\\\[\x00-\x20]""")
_START_LINE: Line = "debug", EventName.STARTED, {}
_EVENTS_WITH_REASON = EventName.INTEGRATION_FAILED, EventName.CASE_OMITTED
_LEVELS = {Outcome.ERROR: "error", Outcome.UNCOMPARABLE: "error", Outcome.TIMEOUT: "warning"}


def _format_brief(comparison: Comparison) -> str:
    """Repeat what a report counts, in a field that comes first if the renderer sorts them."""
    names = comparison.flow, comparison.milestone or ""
    escaped = [
        _ESCAPED_CHARACTER.sub(lambda match: f"%{ord(match[0]):02X}", name) for name in names
    ]
    return "/".join([*escaped, comparison.served, comparison.outcome])


def _truncate(value: Any, max_bytes: int) -> Any:
    """Shorten a string or a list until its JSON takes at most `max_bytes`."""
    while value and get_json_size(value) > max_bytes:
        value = value[: len(value) * 7 // 8]
    return value


@dataclass(frozen=True, slots=True, repr=False)
class FlowLogger:
    flow: str
    milestone: str | None
    logger: Any
    encryption: EncryptionService | None
    plaintext_paths: bool
    mask: Masker

    def summarize_result(self, result: Result) -> Comparison:
        """Reduce `result` to what may be shown unencrypted."""
        paths: tuple[str, ...] = ()
        reason = result.reason
        if self.plaintext_paths and (reason or result.changes):
            reason, paths = result.format_reason(self.mask), self._select_paths(result)
        return Comparison(
            self.flow,
            self.milestone,
            result.outcome,
            result.outcome in DIVERGED,
            result.count,
            paths,
            result.failure.type[:200] if result.failure else None,
            reason and reason[:800],
            result.current_ms,
            result.candidate_ms,
            result.served,
            result.route,
            result.current_calls,
            result.candidate_calls,
            tuple(map(str, result.warnings)),
        )

    def _select_paths(self, result: Result) -> tuple[str, ...]:
        """Return masked paths in order. If there are too many, one of each kind has priority."""
        changes = result.changes
        indexes = [*range(min(len(changes), 2 * _MAX_PATHS))]  # some are equal once masked
        if len(changes) > _MAX_PATHS:
            indexes[:0] = index_by_masked_path(changes, self.mask).values()
        index_by_path: dict[str, int] = {}
        for index in indexes:
            index_by_path.setdefault(self.mask(changes[index].path), index)
            if len(index_by_path) == _MAX_PATHS:
                break
        return tuple(sorted(index_by_path, key=index_by_path.__getitem__))

    def log_result(self, result: Result, percentage: float, includes_start: bool) -> None:
        outcome = result.outcome
        fields: Fields = {"served": "candidate"} if result.served == "candidate" else {}
        fields["outcome"], fields["diverged"] = str(outcome), outcome in DIVERGED
        if result.route:
            fields["route"] = _truncate(result.route, _MAX_ROUTE_BYTES)
        if result.warnings:
            fields["warnings"] = list(map(str, result.warnings))
        fields["percentage"] = percentage
        if result.current_ms is not None:
            fields["current_ms"] = result.current_ms
        if result.candidate_ms is not None:
            fields["candidate_ms"] = result.candidate_ms
        if result.current_calls or result.candidate_calls:
            counts = {
                "current_calls": result.current_calls,
                "candidate_calls": result.candidate_calls,
            }
            fields |= {name: count for name, count in counts.items() if count is not None}
        level = _LEVELS.get(outcome, "info")
        if outcome is Outcome.ERROR and result.failure and result.failure.is_exception:
            level = "warning"
        lines = [(level, EventName.COMPARISON, fields)]
        if outcome is not Outcome.MATCH:
            # An error tracker would create an event for each line at the level `error`.
            level = "warning" if level == "error" else level
            lines += [
                (level, EventName.PAYLOAD, line) for line in self._add_details(fields, result)
            ]
        self._log_lines(lines, includes_start)
        for observer in observers:
            with suppress(Exception):
                observer.count_comparison(self.summarize_result(result))

    def _add_details(self, fields: Fields, result: Result) -> list[Fields]:
        """Add to a comparison's `fields`, and return the extra lines that its payload needs."""
        comparison = self.summarize_result(result)
        max_bytes = MAX_LINE_BYTES - get_json_size([self.flow, self.milestone])
        details = {
            "count": comparison.count,
            "error_type": _truncate(comparison.error_type, max_bytes // 30),
            "error_location": _truncate(
                result.failure and result.failure.location, max_bytes // 15
            ),
            "paths": _truncate(list(comparison.paths), max_bytes // 3),
            "reason": _truncate(comparison.reason, max_bytes // 6),
        }
        fields |= {name: value for name, value in details.items() if value}
        has_payload = result.outcome is not Outcome.IGNORED and result.has_content
        encryption = self.encryption if has_payload else None
        is_long = encryption or get_json_size(fields) > _MAX_SHORT_LINE_BYTES
        if is_long and get_json_size(brief := _format_brief(comparison)) < 900:
            fields["brief"] = brief
        if not encryption:
            return []
        try:
            remaining_bytes = max_bytes - get_json_size(fields)
            encrypted, lines = encrypt_payload(
                encryption, result, self.mask, remaining_bytes, max_bytes
            )
        except BaseException as error:
            raise_if_signal(error)
            encrypted, lines = {"encrypt_error_type": type(error).__name__}, []
        fields |= encrypted
        return lines

    def log_start(self) -> None:
        self._log_lines([], includes_start=True)

    def log_counts(self, counts: Mapping[tuple[EventName, str], int], is_saturated: bool) -> None:
        """`is_saturated` means that timed-out shadows hold every permit."""
        with use_context(ExecutionContext(Mode.REPORTING)):
            for (event, detail), count in counts.items():
                if event is not EventName.DROPPED:
                    field = "reason" if event in _EVENTS_WITH_REASON else "error_type"
                    self._log_lines([("warning", event, {field: detail, "count": count})])
                    continue
                level = "warning" if is_saturated and detail == "capacity" else "info"
                self._log_lines([(level, event, {"reason": detail, "dropped": count})])
                for observer in observers:
                    with suppress(Exception):
                        observer.count_drops(self.flow, self.milestone, detail, count)

    def _log_lines(self, lines: list[Line], includes_start: bool = False) -> None:
        # The grouping fields come first, so that a truncated line is never misattributed.
        header = {"component": COMPONENT, "instance": self.flow}
        if self.milestone is not None:
            header["milestone"] = self.milestone
        try:
            logger, is_debug_enabled = select_logger(self.logger)
        except BaseException as error:  # a failure of logging cannot be logged
            raise_if_signal(error)
            return
        for level, event, fields in (
            [_START_LINE, *lines] if includes_start and is_debug_enabled else lines
        ):
            try:
                with get_dispatcher().log_barrier:
                    getattr(logger, level)(str(event), **header, **fields)
            except BaseException as error:
                raise_if_signal(error)
