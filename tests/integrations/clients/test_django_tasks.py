import asyncio
import dataclasses
import json
from datetime import timedelta

import celery
import pytest
from apps.django_site import Sale, close_database, use_database
from django.db import transaction
from django.test import override_settings
from django.utils import timezone
from django.utils.translation import gettext_lazy

from shadowflow import NoopEncryptionService, ShadowFlow
from shadowflow.testing import load_cases, run_suite

tasks = pytest.importorskip("django.tasks", reason="django.tasks is new in Django 6.0")

from apps.django_tasks import charge, stored_results  # noqa: E402

BACKENDS = {
    "default": {"BACKEND": "django.tasks.backends.dummy.DummyBackend", "QUEUES": []},
    "immediate": {"BACKEND": "django.tasks.backends.immediate.ImmediateBackend"},
    "database": {"BACKEND": "apps.django_tasks.DatabaseBackend"},
}
DUCK_TYPED_BACKEND = {"BACKEND": "apps.django_tasks.DuckTypedBackend"}


@pytest.fixture(autouse=True)
def _configure_backends(tmp_path):
    use_database(f"sqlite:///{tmp_path}/test.db")
    Sale.objects.all().delete()
    stored_results.clear()
    with override_settings(TASKS={**BACKENDS, "duck_typed": DUCK_TYPED_BACKEND}):
        yield
    close_database()


def count_enqueued(backend):
    return len(tasks.default_task_backend.results) if backend == "default" else Sale.objects.count()


@pytest.mark.parametrize("backend", BACKENDS)
def test_task_is_enqueued_once_and_its_result_is_replayed(create_flow, backend):
    flow, task = create_flow(), charge.using(backend=backend)
    flow.compare(
        lambda: task.enqueue(5, note=(1, 2)),
        lambda: task.get_backend().enqueue(task=task, args=[5], kwargs={"note": [1, 2]}),
    )
    assert (flow.outcomes, count_enqueued(backend)) == (["match"], 1), flow.line


@pytest.mark.parametrize("backend", BACKENDS)
def test_missing_or_extra_task_is_the_only_difference(create_flow, backend):
    def enqueue_task():
        assert charge.using(backend=backend).enqueue(5).args == [5]

    for functions in (enqueue_task, lambda: None), (lambda: None, enqueue_task):
        flow = create_flow()
        flow.compare(*functions)
        assert (flow.line["paths"], flow.line.get("reason")) == (["@.tasks[0]"], None)
    assert count_enqueued(backend) == 1


CANDIDATES = {
    "args[0]": lambda: charge.enqueue(6),
    "kwargs.note": lambda: charge.enqueue(5, note="a"),
    "queue_name": lambda: charge.using(queue_name="slow").enqueue(5),
    "priority": lambda: charge.using(priority=1).enqueue(5),
    "run_after": lambda: charge.using(run_after=timezone.now()).enqueue(5),
    "backend": lambda: charge.using(backend="immediate").enqueue(5),
}


@pytest.mark.parametrize("field", CANDIDATES)
def test_each_field_is_compared(create_flow, field):
    flow = create_flow()
    flow.compare(lambda: charge.enqueue(5).id, lambda: CANDIDATES[field]().id)
    assert (flow.line["paths"], Sale.objects.count()) == ([f"@.tasks[0].{field}"], 0)


def test_field_of_a_task_subclass_is_compared(create_flow):
    flow, task = create_flow(), tasks.task(charge.func, backend="database")
    retried_task = dataclasses.replace(task, max_attempts=3)
    flow.compare(lambda: task.enqueue(5).id, lambda: retried_task.enqueue(5).id)
    assert flow.line["paths"] == ["@.tasks[0].max_attempts"]


def test_backend_without_the_base_class(create_flow):
    flow, task = create_flow(), charge.using(backend="duck_typed")
    flow.compare(lambda: task.enqueue(5).id, lambda: task.enqueue(6).id)
    assert (flow.line["paths"], stored_results) == (["@.tasks[0].args[0]"], [(5,)])


def test_argument_that_is_not_json_fails_in_the_shadow(create_flow):
    flow = create_flow()
    flow.compare(lambda: charge.enqueue("a").id, lambda: charge.enqueue(gettext_lazy("a")).id)
    assert flow.outcomes == ["error"]


@pytest.mark.parametrize(("minutes", "diverged"), [(5, False), (6, True)])
def test_run_after_is_compared_as_a_delay(create_flow, minutes, diverged):
    def enqueue_later(minutes):
        charge.using(run_after=timezone.now() + timedelta(minutes=minutes)).enqueue(5)

    flow = create_flow()
    flow.compare(lambda: enqueue_later(5), lambda: enqueue_later(minutes))
    assert flow.line["diverged"] is diverged, flow.line


@pytest.mark.parametrize(("cents", "expected"), [(5, 10), (-1, "builtins.ValueError")])
def test_immediate_result_is_replayed(create_flow, cents, expected):
    def run_task():
        result = charge.using(backend="immediate").enqueue(cents)
        return result.errors[0].exception_class_path if result.errors else result.return_value

    flow = create_flow()
    assert flow.compare(run_task, run_task) == expected
    assert flow.outcomes == ["match"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("cents", "paths"), [(5, []), (6, ["@.tasks[0].args[0]"])])
def test_task_enqueued_on_commit(create_flow, backend, cents, paths):
    def enqueue_on_commit(cents):
        transaction.on_commit(lambda: charge.using(backend=backend).enqueue(cents))

    flow = create_flow()
    with transaction.atomic():
        flow.compare(lambda: enqueue_on_commit(5), lambda: enqueue_on_commit(cents))
    assert (flow.line.get("paths", []), count_enqueued(backend)) == (paths, 1)
    assert flow.outcomes == ["mismatch" if paths else "match"]


def enqueue_and_read():
    result = charge.enqueue(5)
    result.refresh()
    with pytest.raises(tasks.exceptions.TaskResultDoesNotExist):
        charge.get_result("unknown")
    return result.status, charge.get_result(result.id)


def test_results_are_reads(create_flow):
    flow = create_flow()
    flow.compare(enqueue_and_read, enqueue_and_read)
    assert flow.outcomes == ["match"], flow.line


def test_unrecorded_result_is_read_from_the_backend(create_flow):
    flow, task = create_flow(), charge.using(backend="database")
    result = task.enqueue(5)
    flow.compare(lambda _: [5], lambda result: result.refresh() or result.args, result)
    assert flow.outcomes == ["match"], flow.line


def test_asynchronous_enqueue_is_uncomparable(create_flow):
    flow, task = create_flow(), charge.using(backend="database")
    flow.compare(lambda: None, lambda: asyncio.run(task.aenqueue(5)))
    assert (flow.outcomes, stored_results) == (["uncomparable"], [])


def test_task_can_replace_a_celery_task(create_flow):
    with celery.Celery(broker="memory://", set_as_current=False, fixups=[]) as app:
        functions = lambda: app.send_task(charge.module_path, [5]).id, lambda: charge.enqueue(5).id
        for current, candidate in functions, functions[::-1]:
            flow = create_flow()
            flow.compare(current, candidate)
            options = {path.removeprefix("@.tasks[0].") for path in flow.line["paths"]}
            django_options = {"backend", "priority", "queue_name", "run_after", "takes_context"}
            assert options == {"broker", *django_options}


def test_case_replays_without_enqueueing(create_flow, tmp_path):
    flow = create_flow(encryption=NoopEncryptionService(), capture_inputs=True)
    result = flow.compare(enqueue_and_read, lambda: None)
    (path := tmp_path / "cases.jsonl").write_text(json.dumps(flow.payload))
    tasks.default_task_backend.clear()
    functions = enqueue_and_read, lambda: enqueue_and_read() and result
    [comparison] = run_suite(ShadowFlow("test", 0), *functions, load_cases(path))
    assert (comparison.outcome, count_enqueued("default")) == ("match", 0), comparison
