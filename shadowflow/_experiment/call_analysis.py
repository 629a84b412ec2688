"""Counts each side's client calls, and finds the warnings: risks that equal writes can hide."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from .._comparison import WarningName
from .._recording.allowlist import Allowlist
from .._recording.channel import ClientCall, Target
lazy from ..integrations.sql.statements import Lock, parse_request

_EFFECT_CHANNELS = frozenset({"calls", "http", "mail", "tasks"})  # no rollback reverts their writes


def count_calls(calls: Iterable[ClientCall]) -> int:
    """Count SQL, HTTP and Redis calls. Transaction control is excluded, since drivers add some."""
    return sum(
        parse_request(request).kind != "control"
        if channel.name == "sql"
        else channel.name in ("http", "redis")
        for channel, request, _ in calls
    )


def find_warnings(
    current_calls: Sequence[ClientCall], candidate_calls: Sequence[ClientCall], allowlist: Allowlist
) -> list[WarningName]:
    sides = [_select_calls(calls, allowlist) for calls in (current_calls, candidate_calls)]
    if not any(call.channel.name == "sql" for call in sides[0]):
        return []
    # A shadow's autocommit mode is inferred, so only a difference in the calls is evidence.
    if _build_outline(sides[0]) == _build_outline(sides[1]):
        return []
    current, candidate = (_Timeline(calls, set()) for calls in sides)
    if inherited := current.open_databases | candidate.open_databases:
        current, candidate = (_Timeline(calls, inherited) for calls in sides)
    return [name for name, check in _CHECKS.items() if check(current, candidate)]


def _select_calls(calls: Sequence[ClientCall], allowlist: Allowlist) -> list[ClientCall]:
    """Return the calls that can affect a warning, by thread, since threads interleave randomly."""

    def is_relevant(call: ClientCall) -> bool:
        if call.channel.name == "sql":
            statement = parse_request(call.request)
            return statement.kind in ("write", "control") or statement.lock is not None
        is_effect = call.channel.name in _EFFECT_CHANNELS
        return is_effect and not call.channel.is_allowed(call.request, allowlist)

    return sorted(filter(is_relevant, calls), key=lambda call: call.thread_path[:-1])


def _build_outline(calls: list[ClientCall]) -> list[object]:
    outline: list[object] = []
    for channel, request, _ in calls:
        if channel.name != "sql":
            outline.append([write.operation for write in channel.get_writes(request) or ()])
        elif (statement := parse_request(request)).kind != "control" or statement.lock:
            outline.append((statement.normalized_text, statement.lock))
        elif (command := statement.parse_command()[0]) in ("begin", "commit"):
            outline.append(command)
    return outline


class _WriteKey(NamedTuple):
    """Equal for a write and the corresponding write of the other side."""

    thread_id: tuple[int, ...]
    target: Target
    operation: Hashable
    occurrence: int


class _Transaction:
    commit_index = math.inf  # in the side's calls
    # The caller's commits are not recorded, except the one that runs a commit hook. So if the
    # function left this transaction open, it may have ended by the next commit on any connection.
    earliest_commit_index = math.inf
    database: str | None = None


class _Timeline:
    """One side's locks, transactions and effects.

    `inherited_databases` are those in which the caller has a transaction open around the function.

    Attributes:
        transactions: The transaction of each SQL write.
        effect_indexes: The index in `calls` of each mail, task or other irreversible write.
        open_databases: Those in which the function left a write or a lock uncommitted.
    """

    def __init__(self, calls: list[ClientCall], inherited_databases: set[str | None]) -> None:
        self.locks: set[Lock] = set()
        self.transactions: dict[_WriteKey, _Transaction] = {}
        self.effect_indexes: dict[_WriteKey, int] = {}
        self._inherited_databases = inherited_databases
        self._write_counts: Counter[Hashable] = Counter()
        self._open_transactions: defaultdict[Hashable, _Transaction] = defaultdict(_Transaction)
        for index, call in enumerate(calls):
            if call.channel.name == "sql":
                self._add_statement(index, call)
            else:
                self.effect_indexes |= dict.fromkeys(self._create_keys(call), index)
        self.open_databases = {item.database for item in self._open_transactions.values()} - {None}

    def _create_keys(self, call: ClientCall) -> Iterator[_WriteKey]:
        for write in call.channel.get_writes(call.request) or ():
            group = call.thread_path[:-1], write.target, write.operation
            self._write_counts[group] += 1
            yield _WriteKey(*group, self._write_counts[group])

    def _add_statement(self, index: int, call: ClientCall) -> None:
        request, statement = call.request, parse_request(call.request)
        connection = call.thread_path[:-1], request["connection"]
        transaction = self._open_transactions[connection]
        if statement.kind == "control":
            command = statement.parse_command()[0]
            is_open = command not in ("commit", "rollback")
        else:
            command, transaction.database = "", request["database"]
            is_open = request["open"] or transaction.database in self._inherited_databases
        # In autocommit mode, a query's row locks are released as soon as it returns.
        if statement.lock and (is_open or statement.kind != "read"):
            self.locks.add(statement.lock)
        if statement.kind == "write" and statement.is_transactional(request["vendor"]):
            self.transactions |= dict.fromkeys(self._create_keys(call), transaction)
        transaction.earliest_commit_index = math.inf
        if command == "commit":
            for other in self._open_transactions.values():
                other.earliest_commit_index = min(other.earliest_commit_index, index)
        if not is_open:
            del self._open_transactions[connection]
            if command != "rollback":
                transaction.commit_index = transaction.earliest_commit_index = index


def _is_lock_removed(current: _Timeline, candidate: _Timeline) -> bool:
    return not all(any(kept.covers(lock) for kept in candidate.locks) for lock in current.locks)


def _is_transaction_removed(current: _Timeline, candidate: _Timeline) -> bool:
    """Whether the writes of one of `current`'s transactions are in several of the candidate's."""
    keys = current.transactions.keys() & candidate.transactions.keys()
    pairs = {(current.transactions[key], candidate.transactions[key]) for key in keys}
    return len(dict(pairs)) < len(pairs)


def _is_effect_before_commit(current: _Timeline, candidate: _Timeline) -> bool:
    """Whether the candidate reverses the order of a commit and a later effect in one thread."""
    events: defaultdict[Hashable, list[tuple[float, float, bool]]] = defaultdict(list)
    for key in current.transactions.keys() & candidate.transactions.keys():
        first, second = current.transactions[key], candidate.transactions[key]
        events[key.thread_id].append((first.commit_index, second.earliest_commit_index, False))
    for key in current.effect_indexes.keys() & candidate.effect_indexes.keys():
        indexes = current.effect_indexes[key], candidate.effect_indexes[key]
        events[key.thread_id].append((*indexes, True))
    for thread_events in events.values():
        last_commit_index = -math.inf
        for _, candidate_index, is_effect in sorted(thread_events):
            if not is_effect:
                last_commit_index = max(last_commit_index, candidate_index)
            elif candidate_index < last_commit_index:
                return True
    return False


_CHECKS = {
    WarningName.LOCK_REMOVED: _is_lock_removed,
    WarningName.TRANSACTION_REMOVED: _is_transaction_removed,
    WarningName.EFFECT_BEFORE_COMMIT: _is_effect_before_commit,
}
