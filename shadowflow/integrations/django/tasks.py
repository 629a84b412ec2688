"""`django.tasks`: `enqueue` is a write, and `get_result` is a read, with any backend."""

from dataclasses import asdict, fields
from functools import partial
from typing import Any
from uuid import uuid4

from django.tasks.base import TaskError, TaskResult, TaskResultStatus

from ..._context import use_interceptor
from ..._recording.interceptor import Interceptor
from ..._recording.patching import intercept
from ..._values.introspection import find_global
from ..._values.paths import declare_field_names
from ..._values.registry import TypeHandler, registry
from ..base import Integration
from ..celery.tasks import TASKS, build_task_request
from ..client_calls import reject_async_methods

_BACKEND = "django.tasks.backends.base:BaseTaskBackend"
_TIME_FIELDS = "enqueued_at", "started_at", "finished_at", "last_attempted_at"


def _encode_task(task: Any, args: Any, kwargs: Any, alias: str) -> dict[str, Any]:
    """The options include any field that a backend's `task_class` adds."""
    options = {item.name: getattr(task, item.name) for item in fields(task) if item.name != "func"}
    return {**options, "name": task.module_path, "args": args, "kwargs": kwargs, "backend": alias}


def _encode_result(result: Any, _interaction: object = None) -> dict[str, Any]:
    return {
        **{name: getattr(result, name) for name in ("id", "worker_ids", *_TIME_FIELDS)},
        "task": _encode_task(result.task, result.args, result.kwargs, result.backend),
        "status": str(result.status),
        "errors": list(map(asdict, result.errors)),
        "return_value": result.return_value if result.status == "SUCCESSFUL" else None,
    }


def _decode_result(response: Any, task: Any, args: Any, kwargs: Any, alias: str) -> Any:
    """`response` is None for an unmatched task, and has only an `id` if Celery sent the task."""
    with use_interceptor(None):  # this id must not consume a recorded UUID
        response = response or {"id": str(uuid4())}
    result = TaskResult(
        task=task,
        args=args,
        kwargs=kwargs,
        backend=alias,
        id=response["id"],
        status=TaskResultStatus(response.get("status", "READY")),
        errors=[TaskError(**error) for error in response.get("errors", ())],
        worker_ids=response.get("worker_ids", []),
        **{name: response.get(name) for name in _TIME_FIELDS},
    )
    object.__setattr__(result, "_return_value", response.get("return_value"))
    return result


def _enqueue(
    get_call: Any, interceptor: Interceptor, original: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """`get_call` converts the method's arguments to those of `_encode_task`."""
    return interceptor.intercept_call(
        TASKS,
        lambda: build_task_request(_encode_task(*get_call(*args, **kwargs))),
        partial(original, *args, **kwargs),
        _encode_result,
        lambda response: _decode_result(response, *get_call(*args, **kwargs)),
    )


def _get_backend_call(backend: Any, task: Any, args: Any, kwargs: Any) -> Any:
    return task, args, kwargs, backend.alias


def _get_task_call(task: Any, /, *args: Any, **kwargs: Any) -> Any:
    return task, args, kwargs, task.backend


def _get_result(
    interceptor: Interceptor, original: Any, backend: Any, /, *args: Any, **kwargs: Any
) -> Any:
    def decode_result(response: Any) -> Any:
        options = response["task"]
        call = options.pop("args"), options.pop("kwargs"), options["backend"]
        definition = find_global(*options.pop("name").rsplit(".", 1))
        task = backend.task_class(func=getattr(definition, "func", definition), **options)
        return _decode_result(response, task, *call)

    def build_request() -> dict[str, Any]:
        return {"result": backend.alias, "ids": [*args, *kwargs.values()]}

    send = partial(original, backend, *args, **kwargs)
    return interceptor.intercept_call(TASKS, build_request, send, _encode_result, decode_result)


declare_field_names(["backend", "queue_name", "run_after", "takes_context"])
# A shadow gets a plain `TaskResult`, even if the backend returns a subclass.
registry.register({TaskResult: TypeHandler(_encode_result, "TaskResult")})

INTEGRATION = Integration(
    private_names={"django.tasks.base:TaskResult": "_return_value"},
    patches=[
        intercept(
            _BACKEND, "enqueue", partial(_enqueue, _get_backend_call), includes_subclasses=True
        ),
        # A backend need not inherit from `BaseTaskBackend`.
        intercept("django.tasks.base:Task", "enqueue", partial(_enqueue, _get_task_call)),
        intercept(_BACKEND, "get_result", _get_result, includes_subclasses=True),
        reject_async_methods(_BACKEND, "aenqueue aget_result"),
    ],
)
