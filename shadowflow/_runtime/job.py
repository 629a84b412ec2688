"""The unit of work that a `Scheduler` runs. docs/architecture.md has a diagram of its states."""

import math
from contextlib import AbstractContextManager
from enum import Enum, auto
from typing import Any

from .priority import GilWaitTimer, Worker


class State(Enum):
    NEW = auto()  # holds no permit: not yet admitted, or waiting for a commit
    ADMITTED = auto()  # the serving function is running
    QUEUED = auto()
    RUNNING = auto()
    REPORTING = auto()  # the shadow has ended, and its result is being logged
    TIMED_OUT = auto()  # still running, and its timeout is being logged
    OVERRUN = auto()  # still running, and its timeout has been logged
    DONE = auto()


class Job:
    """Only the scheduler assigns these attributes, and only under the dispatcher's lock.

    A job ends with either a `DropReason` or a result, which is any object with an `outcome`.
    """

    state = State.NEW
    was_admitted = False  # stays False for an inline job
    is_counted = False
    memory_bytes = 0  # the only attribute that the job itself assigns
    timeout = deadline = math.inf
    log_start_time = math.inf  # when `log_start` is due
    log_start_lock: AbstractContextManager[object] | None = None  # created when it is due
    worker: Worker | None = None
    gil_timer: GilWaitTimer | None = None
    start_live_cpu_lead = 0.0  # set with `gil_timer`

    def run_shadow(self) -> None:
        """Do all of the work that the deadline applies to."""

    def get_result(self) -> Any:
        """Called after `run_shadow`, unless the job has expired."""

    def expire(self) -> Any:
        """Called at the deadline, on another thread, in place of `get_result`."""

    def cancel_shadow(self) -> None:
        """Called at the deadline on the dispatcher's thread, and repeatedly while it still runs."""

    def log_start(self) -> None:
        """Called if the job is slow."""

    def publish(self, result: Any) -> None:
        """Log a result."""
