"""What one function did: its result or exception, its writes and its duration."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any

from .._comparison import Side, WarningName
from .._context import use_state
from .._recording.channel import ClientCall, Target, Write
from .._recording.clock import TimeSpan
from .._result import Failure, Result
from .._values.copy.copier import Copier
from .._values.paths import WRITES_ROOT, UnreadableError
from .._values.registry import registry
from .._values.rules import Rules
from .._values.snapshot import Snapshot
from .._values.snapshot.walker import Walker
from ..integrations.web.call_state import RenderingWrites
from ..integrations.web.errors import is_http_error
from ..integrations.web.middleware_state import ApplicationResult
from .options import Options

_MESSAGE_ATTRIBUTES = ("message", "msg", "strerror")


class Observation:
    """It has a `snapshot`, an `exception_type`, `is_stopped`, or else a `result`."""

    seconds: float | None = None
    calls: Sequence[ClientCall] = ()  # the function's own
    call_count: int | None = None  # of SQL, HTTP and Redis calls, including its result's lazy parts
    span: TimeSpan | None = None
    snapshot: Snapshot | None = None  # of the value, or of a compared exception's attributes
    exception_type: type[BaseException] | None = None
    is_none = False
    result: Result | None = None  # it decides the comparison, whatever the other side did

    # Only for the serving function
    compared_bindings: tuple[str, ...] | None = None  # not None if the arguments are compared
    is_finished = False

    # Only for a shadow
    value: object = None  # what `snapshot` was taken of, which speeds up the diff
    failure: Failure | None = None
    is_stopped = False  # at an unmatched write that needs a response
    served: Observation | None = None  # a copy of the other side's, with its row changes
    overlay_error: str | None = None  # why SQL was compared by statement
    last_write_target: Target = ()
    has_called_in_shadow = False  # so it may have omitted writes on purpose
    has_changed_arguments = False  # determined only in a test
    mismatch_reason: str | None = None  # a possible cause, if the sides differ
    uncomparable_reason: str | None = None  # why agreement would prove nothing
    warnings: Sequence[WarningName] = ()

    def __init__(self, side: Side = "current") -> None:
        self.side = side
        self.writes: dict[Target, Snapshot] = {}

    def set_result(self, value: object, error: BaseException | None, options: Options) -> object:
        """Snapshot the return value or the exception, and return what was snapshotted."""
        if type(value) is ApplicationResult:
            self.add_changes(value.changes, options.rules)
            if value.error is not None:
                self.exception_type = type(value.error)
                self.failure = Failure(value.error, options.keeps_messages)
            value = value.response
        compared = value
        if error is not None:
            self.exception_type, compared = type(error), _get_error_data(error)
        elif options.normalize:
            # It gets a copy: `rows.sort()` or `result.pop("id")` must not affect the caller.
            copier = Copier(share=options.share, for_normalize=True)
            try:
                compared = options.normalize(copier.copy(value))
            finally:
                if copier.placeholder_error:  # even if `normalize` caught the error
                    raise copier.placeholder_error
        self.snapshot = Snapshot(compared, options.rules)
        self.is_none = value is None or compared is None
        return compared

    def get_failure_type(self) -> type[BaseException] | None:
        """Return `exception_type`, unless it is an HTTP error, which is a result."""
        return (
            None
            if self.exception_type and is_http_error(self.exception_type)
            else self.exception_type
        )

    def add_changes(self, changes: Mapping[str, object], rules: Rules) -> None:
        for name, value in changes.items():
            self.writes[name,] = snapshot_target((name,), value, rules)

    def add_writes(self, writes: Iterable[Write], rules: Rules) -> None:
        contents: defaultdict[Target, list[object]] = defaultdict(list)
        for write in sorted(writes, key=attrgetter("sort_key")):
            contents[write.target].append(write.content)
        for target, rows in contents.items():
            self.writes[target] = snapshot_target(target, rows, rules)

    def finish_snapshots(self, rules: Rules) -> None:
        """Read the lazy parts. That may run queries, so it is done in the shadow."""
        if self.snapshot:
            with use_state(writes := RenderingWrites()):
                self.snapshot.finish()
            if writes:
                self.add_changes({"rendering": [*writes]}, rules)
        for snapshot in self.writes.values():
            snapshot.finish()


def _get_error_data(error: BaseException) -> object:
    """Return an exception's attributes and arguments, without its message."""
    data: Any = registry[type(error)].snapshot(error)
    if type(data) is not dict:
        return data
    if isinstance(error, AttributeError):
        data.pop("obj", None)
    if "args" in data:
        texts = [arg for arg in data["args"] if isinstance(arg, str)]
        messages = texts if len(texts) == 1 else [text for text in texts if " " in text]
        data["args"] = [
            arg for arg in data["args"] if not (isinstance(arg, str) and arg in messages)
        ]
    return {name: value for name, value in data.items() if name not in _MESSAGE_ATTRIBUTES}


def snapshot_target(
    target: Target, value: object, rules: Rules, walker: Walker | None = None
) -> Snapshot:
    """Snapshot the value at a path under `@`."""
    try:
        return Snapshot(value, rules.get_write_rules(target), walker=walker)
    except UnreadableError as error:
        for step in reversed(target):
            error.prepend_step(step)
        error.prepend_step(WRITES_ROOT)
        raise
