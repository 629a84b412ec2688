"""Tasks for the Django site, and backends like those of third parties."""

from dataclasses import dataclass, fields

from django.tasks import Task, TaskResult, task
from django.tasks.backends.dummy import DummyBackend

from .django_site import Sale

stored_results = []


@dataclass(frozen=True, slots=True, kw_only=True)
class RetriedTask(Task):
    max_attempts: int = 1


@dataclass(frozen=True, slots=True, kw_only=True)
class StoredResult(TaskResult):
    row_id: int


class DatabaseBackend(DummyBackend):
    task_class = RetriedTask

    def __init__(self, alias, params):
        super().__init__(alias, params)
        self.results = stored_results  # shared by all threads

    def enqueue(self, task, args, kwargs):
        result = super().enqueue(task, args, kwargs)
        state = {field.name: getattr(result, field.name) for field in fields(result) if field.init}
        return StoredResult(**state, row_id=Sale.objects.create(total=0).id)


class DuckTypedBackend:
    def __init__(self, alias, params):
        self.validate_task = DummyBackend(alias, params).validate_task

    def enqueue(self, task, args, kwargs):
        stored_results.append(args)
        return DummyBackend(task.backend, {}).enqueue(task, args, kwargs)


@task
def charge(cents, note=None):
    if cents < 0:
        raise ValueError("cents is negative")
    return Sale.objects.create(total=cents).total * 2
