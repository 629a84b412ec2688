"""Defers a shadow until the caller's transaction commits, so that its live reads see the writes."""

from functools import partial
from typing import TYPE_CHECKING

from .._runtime.job import State

if TYPE_CHECKING:
    from .experiment import Experiment

MAX_DEFERRED_JOBS = 1000  # a long transaction must not fill the memory with snapshots


def defer_until_commit(experiment: Experiment, is_error: bool) -> bool:
    """Return whether `experiment` now waits for a commit. Meanwhile it holds no permit.

    With `is_error`, the result itself causes a rollback, so the shadow also runs after that.
    """
    for isolation in experiment.sandboxes[0].isolations:
        survives_rollback = is_error and isolation.can_replay_rollback
        if isolation.defer_until_commit(partial(_CommitCallback, experiment, survives_rollback)):
            experiment.scheduler.withdraw(experiment, State.NEW)
            return True
    return False


class _CommitCallback:
    """Django has no rollback hook: it only discards this object, which `__del__` detects."""

    _experiment: Experiment | None = None

    def __init__(self, experiment: Experiment, survives_rollback: bool) -> None:
        self._survives_rollback = survives_rollback
        if len(experiment.scheduler.deferred_jobs) < MAX_DEFERRED_JOBS:
            experiment.scheduler.deferred_jobs.add(experiment)
            self._experiment = experiment
        else:
            experiment.scheduler.drop(experiment, "capacity")

    def __call__(self) -> None:
        if experiment := self._experiment:
            self._experiment = None
            experiment.scheduler.run_step(
                experiment, _resume_experiment, experiment, self._survives_rollback
            )

    def __del__(self) -> None:
        if (experiment := self._experiment) and experiment.scheduler.dispatcher.is_current():
            if self._survives_rollback:
                experiment.is_rolled_back = True
                self()
            else:
                experiment.scheduler.drop(experiment, "rollback")


def _resume_experiment(experiment: Experiment, is_error: bool) -> None:
    scheduler = experiment.scheduler
    scheduler.deferred_jobs.discard(experiment)
    # Another database may have yet to commit.
    if experiment.is_rolled_back or not defer_until_commit(experiment, is_error):
        experiment.is_committed = not experiment.is_rolled_back
        if reason := scheduler.admit(experiment, is_resumed=True):
            scheduler.drop(experiment, reason)
        else:
            experiment.submit()
