"""A kind of I/O, such as SQL or HTTP, and one request of that kind with its response."""

from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

from .._values.copy.copier import share_original
from .._values.registry import TypeHandler, registry
from .allowlist import Allowlist
from .thread_paths import ThreadPath

type Target = tuple[str, ...]
"""The destination of a write, as the steps of a path under `@`: `("sql", "orders")`."""


class Write(NamedTuple):
    """One unit that is compared: a row, a request or a message."""

    target: Target
    content: object
    operation: Hashable = None  # equal in matching writes: a verb, or a method and URL
    part: Target = ()  # what it changes within the target, such as a key
    thread_path: ThreadPath = ()
    sort_key: str = ""  # a target's writes are compared in order only if this is equal

    @property
    def location(self) -> Target:
        return (*self.target, *self.part)


class Interaction:
    """A request, and its response or error. All three are private copies."""

    response: Any = None
    error: BaseException | None = None
    seconds = 0.0

    def __init__(self, channel: Channel, request: Any) -> None:
        self.channel = channel
        self.request = request


class ClientCall(NamedTuple):
    """A request that a function made, whether it was sent or replayed."""

    channel: Channel
    request: Any
    thread_path: ThreadPath


class MatchedWrite(NamedTuple):
    """The recorded write that a shadow's write is paired with."""

    interaction: Interaction
    write_index: int  # among the interaction's writes
    write_count: int


class NoResponseError(Exception):
    """A channel cannot derive the response to a write from the recording, so the shadow stops."""


class Channel:
    """Classifies the requests of one protocol. Its methods run only in a shadow.

    Requests and responses are plain data, so that a case can store them. Clients of one protocol
    share a channel, so that one can replace another.
    """

    name: str
    repeats_last_response = True  # for a read that is made more often than it was recorded
    is_ordered = False  # equal reads get their responses in order, regardless of writes
    is_local = False  # a real read needs no server
    adds_own_calls = False  # its integration calls `Replayer.add_call` itself

    def __init__(self) -> None:
        channels[self.name] = self

    def get_writes(self, request: Any) -> Sequence[Write] | None:
        """Return what `request` would write, or None if it is a read."""
        raise NotImplementedError

    def get_identity(self, request: Any) -> object:
        """Return the part of a read that must be equal for a recorded response to apply."""
        return request

    def is_affected_by(self, request: Any, target: Target) -> bool:
        """Whether a write whose `location` is `target` could change what `request` reads."""
        return target[0] == self.name

    def is_allowed(self, request: Any, allowlist: Allowlist) -> bool:
        """Whether a shadow really sends `request`. It is then not compared."""
        return allowlist.allows_everything

    def find_rolled_back(self, interactions: Sequence[Interaction]) -> Collection[Interaction]:
        """Return the `interactions` whose writes a later one reverted."""
        return ()

    def find_uncommitted(self, interactions: Sequence[Interaction]) -> Collection[Interaction]:
        """Return the `interactions` whose writes were neither committed nor rolled back."""
        return ()

    def is_isolated(self, read: Interaction) -> bool:
        """Whether a real `read` sees the initial state with only the shadow's own writes."""
        return False

    def sees_uncommitted_writes(self, read: Interaction) -> bool:
        """Whether a real `read` was sent inside the serving function's transaction."""
        return False

    def redact_for_case(self, request: Any, response: Any) -> tuple[Any, Any]:
        """Return `request` and `response` without cookies or credentials."""
        return request, response

    def build_response(self, request: Any, matches: Sequence[MatchedWrite | None]) -> Any:
        """Return the response to a write, given the match for each of its units.

        Raises `NoResponseError` if there is none. A match's error is raised before this call.
        """
        if not (matches and matches[0]):
            raise NoResponseError
        return matches[0].interaction.response


class UncomparedChannel(Channel):
    """Every request is a read that no write affects, and that `allow` does not apply to."""

    def get_writes(self, request: Any) -> Sequence[Write] | None:
        return None

    def is_affected_by(self, request: Any, target: Target) -> bool:
        return False

    def is_allowed(self, request: Any, allowlist: Allowlist) -> bool:
        return False


channels: dict[str, Channel] = {}
# The closure of a function that is declared with `effects` holds a channel.
registry.register({Channel: TypeHandler(copy=share_original)})
