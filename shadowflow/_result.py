"""The result of an experiment, including content. `_logs` decides what may be shown."""

import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ._application import describe_frames
from ._comparison import Outcome, Side, WarningName
from ._context import BlockedOperation
from ._values.paths import WRITES_ROOT, Path, UnreadableError
from ._values.tree import Change


class Failure:
    """An exception without its frames. It has `message` and `traceback` if `keeps_messages`."""

    message = traceback = ""

    def __init__(
        self, error: BaseException, keeps_messages: bool, blocked: BlockedOperation | None = None
    ) -> None:
        self.type = type(error).__name__
        self.is_exception = isinstance(error, Exception) or blocked is not None
        frames = (
            blocked.frames if blocked else describe_frames(traceback.walk_tb(error.__traceback__))
        )
        # The application's innermost line is more useful than a line inside a driver.
        frames = [frame for frame in frames if frame.is_application] or frames
        self.location = f"{frames[-1].file}:{frames[-1].line}"[-300:] if frames else None
        if keeps_messages:
            with suppress(Exception):  # the application's `__str__` may fail
                self.traceback = "".join(traceback.format_exception(error))
                self.message = str(error)
                if blocked and blocked.target is not None:
                    self.message += f" (blocked: {blocked.target})"
                    self.traceback += f"blocked: {blocked.target}\n"


@dataclass(slots=True, repr=False)
class Result:
    """It is not a `NamedTuple`, because error trackers record the items of a local tuple."""

    outcome: Outcome
    changes: Sequence[Change] = ()
    count: int = 0
    failure: Failure | None = None
    reason: str | None = None
    path: Path | None = None  # where `reason` applies, unmasked
    inputs: dict[str, Any] | None = None
    log_records: Sequence[str] = ()  # the shadow's
    is_vacuous: bool = False  # both sides returned None or raised, and wrote nothing
    current_ms: float | None = None
    candidate_ms: float | None = None
    current_calls: int | None = None
    candidate_calls: int | None = None
    warnings: Sequence[WarningName] = ()
    served: Side = "current"
    route: str | None = None  # a method and a URL pattern, which is not content
    url: str | None = None

    @property
    def has_content(self) -> bool:
        has_values = self.changes or self.failure or self.inputs or self.log_records or self.url
        return bool(has_values or self.path is not None)

    def format_reason(self, mask: Callable[[Path], str]) -> str | None:
        return self.reason if self.path is None else f"{self.reason} at {mask(self.path)}"


def create_uncomparable_result(part: str, error: BaseException, keeps_messages: bool) -> Result:
    """Report that `error` prevented reading or copying `part`, such as "arguments"."""
    if isinstance(error, UnreadableError):
        if error.path and error.path[0] is WRITES_ROOT:
            part = part.replace("result", "writes")
        return Result(Outcome.UNCOMPARABLE, reason=f"{part}: {error.cause}", path=error.path)
    failure = Failure(error, keeps_messages)
    return Result(
        Outcome.UNCOMPARABLE, failure=failure, reason=f"{part}: {failure.type} was raised"
    )
