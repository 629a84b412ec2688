"""The `db_connections` limit, and the idle connections that give way to it."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from time import monotonic
from typing import Protocol

from ..._runtime.lifecycle import get_dispatcher
from ..._settings import settings

SURPLUS_IDLE_SECONDS = 10  # the most recent connection for each key has no timeout


class IdleConnection(Protocol):
    database: Hashable
    key: Hashable

    def close(self) -> None: ...


# By pid, so that the child of a fork neither uses nor closes its parent's.
# Each has the time at which it became idle, and the most recent is last.
_idle_connections: defaultdict[int, dict[IdleConnection, float]] = defaultdict(dict)


def add_idle_connection(connection: IdleConnection) -> None:
    with (dispatcher := get_dispatcher()).lock:
        connections = _idle_connections[os.getpid()]
        connections[connection] = now = monotonic()
        if len(connections) > 1:
            dispatcher.post(dispatcher.schedule_timer, _close_surplus, now + SURPLUS_IDLE_SECONDS)


def take_idle_connection(is_suitable: Callable[[IdleConnection], bool]) -> IdleConnection | None:
    with get_dispatcher().lock:
        connections = _idle_connections[os.getpid()]
        if connection := next(filter(is_suitable, reversed(connections)), None):
            del connections[connection]
        return connection


def _close_surplus(now: float) -> float:
    """A timer, which closes the connections that a burst of calls has left."""
    due_time = math.inf
    with (dispatcher := get_dispatcher()).lock:
        connections = _idle_connections[os.getpid()]
        most_recent = {connection.key: connection for connection in connections}
        for connection, start_time in connections.copy().items():
            if connection is most_recent[connection.key]:
                continue
            if now < start_time + SURPLUS_IDLE_SECONDS:
                due_time = min(due_time, start_time + SURPLUS_IDLE_SECONDS)
            else:
                del connections[connection]
                dispatcher.post(dispatcher.submit_logging_task, connection.close)
    return due_time


def close_idle_connections(is_selected: Callable[[IdleConnection], bool] = bool) -> None:
    while connection := take_idle_connection(is_selected):
        connection.close()


def reserve_slot(database: Hashable, cleanup: ExitStack) -> bool:
    """Hold one of the `db_connections` slots until `cleanup` closes. False if none is free."""
    dispatcher = get_dispatcher()
    while True:
        with dispatcher.lock:
            if dispatcher.connections[database] < settings.db_connections:
                dispatcher.connections[database] += 1
                break
        if not (idle := take_idle_connection(lambda item: item.database == database)):
            return False
        idle.close()

    @cleanup.callback
    def release_slot() -> None:
        with dispatcher.lock:
            dispatcher.connections[database] -= 1

    return True
