"""The `ExecutionContext`: the package's only context variable."""

import math
import sys
from collections.abc import Callable
from contextvars import ContextVar, Token
from dataclasses import dataclass
from enum import Enum, auto
from time import monotonic
from traceback import walk_stack
from typing import TYPE_CHECKING, Any

from ._application import Location, describe_frames
from ._comparison import DropReason, Outcome

if TYPE_CHECKING:
    from ._recording.interceptor import Interceptor


_NO_STATE: frozendict[type, Any] = frozendict()


class Mode(Enum):
    """The kind of code that is running."""

    LIVE = auto()  # application code, including the serving function
    SHADOW = auto()  # a shadow, whose I/O is replayed or blocked
    PASSTHROUGH = auto()  # one real client call, which the guards let through
    INTERNAL = auto()  # our own I/O, which is not redirected to a shadow's connections either
    REPORTING = auto()  # a flow's logger or hooks


class StateStore:
    """Holds the integrations' state for one object's lifetime: one instance of each class."""

    _states: dict[Any, Any]

    def get_state[T](self, cls: type[T], *args: Any) -> T:
        """Return the instance of `cls`. The first call creates it as `cls(*args)`."""
        state: T | None = self._states.get(cls)
        return self._states.setdefault(cls, cls(*args)) if state is None else state

    def find_state[T](self, cls: type[T]) -> T | None:
        return self._states.get(cls)

    def set_state(self, state: object) -> None:
        self._states[type(state)] = state


@dataclass(frozen=True, slots=True, repr=False)
class BlockedOperation:
    error: BaseException
    target: object
    outcome: Outcome
    frames: list[Location]  # the exception's traceback ends where it is caught


class ShadowRun(StateStore):
    """The mutable part of a shadow's context, shared by all of the shadow's threads.

    `drop_reason`, `blocked` and `uncomparable_error` decide the outcome even if the function
    catches the exception.
    """

    drop_reason: DropReason | None = None
    blocked: BlockedOperation | None = None  # the first one
    uncomparable_error: BaseException | None = None  # such as the first use of a placeholder
    unverified_assumption: str | None = None  # it makes agreement `uncomparable`
    uncomparable_part = "arguments"  # or "recording", for a response that cannot be replayed
    has_called_in_shadow = is_cancelled = False
    is_case = False  # it replays a case
    is_offline = False  # and may make no real read
    is_committed = False  # the shadow has waited for the enclosing transaction's commit
    is_rolled_back = False  # the serving function's error rolled back the enclosing transaction
    guard_seconds = 0.0  # spent checking instructions, and setting up read-only connections
    share: tuple[object, ...] = ()
    is_copy: Callable[[object], bool] | None = None  # whether the sandbox created an object
    forwards_logs = False
    log_records: list[str] | None = None  # None unless they can be encrypted, or read by a test

    def __init__(self, deadline: float, is_inline: bool) -> None:
        self._states = {}
        self.deadline = deadline
        self.is_inline = is_inline
        self.deadline_callbacks: list[Callable[[], object]] = []  # called on another thread
        self.cleanup_callbacks: list[Callable[[], object]] = []  # called last to first, at the end

    def get_remaining_seconds(self) -> float | None:
        return None if self.deadline == math.inf else max(self.deadline - monotonic(), 0.0)


@dataclass(slots=True, repr=False, eq=False)
class ExecutionContext:
    """What the running code is, and where its client calls go. It is never mutated.

    Attributes:
        mode: The kind of code.
        interceptor: The `Recorder` in a serving function, or the `Replayer` in a shadow.
        shadow: In a shadow, its deadline and its state.
        scoped_state: State that applies to one block of code, by class. See `use_state`.
    """

    mode: Mode = Mode.LIVE
    interceptor: Interceptor | None = None
    shadow: ShadowRun | None = None
    scoped_state: frozendict[type, Any] = _NO_STATE

    @property
    def is_background(self) -> bool:
        """Whether this is a shadow, logger or hook. Those neither start shadows nor await them."""
        return self.shadow is not None or self.mode is Mode.REPORTING

    def find_state[T](self, cls: type[T]) -> T | None:
        return self.scoped_state.get(cls)

    def with_state(self, state: object) -> ExecutionContext:
        scoped_state = self.scoped_state | {type(state): state}
        return ExecutionContext(self.mode, self.interceptor, self.shadow, scoped_state)


running_shadows: set[ShadowRun] = set()

CONTEXT_VARIABLE = ContextVar("shadowflow", default=ExecutionContext())  # noqa: B039 (immutable)
get_context = CONTEXT_VARIABLE.get
use_context = CONTEXT_VARIABLE.set
"""Set the context. Like each `use_` function, it returns a token for a `with` statement."""


def use_interceptor(
    interceptor: Interceptor | None, mode: Mode | None = None
) -> Token[ExecutionContext]:
    old = get_context()
    return use_context(
        ExecutionContext(mode or old.mode, interceptor, old.shadow, old.scoped_state)
    )


def use_state(state: object) -> Token[ExecutionContext]:
    """Make `state` the result of `get_context().find_state(type(state))`."""
    return use_context(get_context().with_state(state))


def suppress_instrumentation(mode: Mode = Mode.PASSTHROUGH) -> Token[ExecutionContext]:
    """For a `with` block, in which client calls are neither recorded, replayed nor blocked."""
    return use_interceptor(None, mode)


def block_operation(
    reason: str,
    target: object = None,
    outcome: Outcome = Outcome.ERROR,
    error_type: type[BaseException] = RuntimeError,
) -> BaseException:
    """Decide the shadow's outcome, and return the exception to raise.

    `reason` is logged unencrypted, and gives the remedy. `target` is the file, the address or the
    variable, which only the encrypted payload names.
    """
    error = error_type(reason)
    if (shadow := get_context().shadow) and not shadow.blocked:
        frames = describe_frames(walk_stack(sys._getframe(1)))[::-1]
        shadow.blocked = BlockedOperation(error, target, outcome, frames)
    return error


def in_shadow() -> bool:
    """Whether this code is running in a shadow, and so should skip its side effects."""
    shadow = get_context().shadow
    if shadow is not None:
        shadow.has_called_in_shadow = True
    return shadow is not None


def time_left() -> float | None:
    """Seconds until this shadow's deadline. None outside a shadow, or without a timeout."""
    shadow = get_context().shadow
    return shadow.get_remaining_seconds() if shadow else None
