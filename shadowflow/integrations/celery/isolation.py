"""Gives a shadow that starts inside a Celery task the same task, and a copy of its request."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

lazy from celery._state import _task_stack  # verified before its first use

from ..._context import ShadowRun
from ..._values.copy.copier import Copier
from ..base import Integration, Isolation


class _TaskIsolation(Isolation):
    def __init__(self, copier: Copier, task: Any) -> None:
        self._task, self._request = task, object.__new__(type(task.request))
        # `_children` holds the results of the tasks that it has sent, each with a live backend.
        vars(self._request).update(copier.copy({**vars(task.request), "_children": None}))

    @classmethod
    def capture(cls, copier: Copier) -> Self | None:
        return None if (task := _task_stack.top) is None else cls(copier, task)

    @contextmanager
    def isolate_shadow(self, shadow: ShadowRun) -> Iterator[None]:
        _task_stack.push(self._task)
        self._task.request_stack.push(self._request)
        try:
            yield
        finally:
            self._task.request_stack.pop()
            _task_stack.pop()


INTEGRATION = Integration(
    minimum_versions={"celery": "5.3"},
    private_names={"celery._state": "_task_stack", "celery.app.task:Context": "_children"},
    isolations=[_TaskIsolation],
)
