"""Celery: sending a task is a write, and getting its result is a read."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from time import time
from typing import Any
from uuid import uuid4

lazy import celery  # a case needs this channel even without Celery
lazy from celery.result import EagerResult

from ..._context import suppress_instrumentation, use_interceptor
from ..._recording.allowlist import Allowlist
from ..._recording.channel import Channel, MatchedWrite, Target, Write
from ..._recording.interceptor import Interceptor
from ..._recording.patching import Hook, intercept
from ..._recording.replayer import Replayer, create_empty_replayer, get_replayer
from ..._runtime.lifecycle import drain_shadows
from ..._values.paths import UnreadableError
from ..._values.registry import TypeHandler, registry
from ..base import Integration
from ..client_calls import skip_call
from .messages import encode_task, get_broker

_NOT_AWAITED = "the shadow waited for a task that the serving function did not"
_APPLY_ASYNC_PARAMETERS = "args kwargs task_id producer link link_error shadow"
_APPLY_PARAMETERS = "args kwargs link link_error task_id retries throw logfile loglevel headers"
_SEND_TASK_PARAMETERS = (
    "name args kwargs countdown eta task_id producer connection router result_cls expires "
    "publisher link link_error"
)

# A returned result object is compared by its task ids, and not by its backend.
_RESULT_HANDLER = TypeHandler(lambda result: {"id": result.id}, "AsyncResult")
_GROUP_HANDLER = TypeHandler(lambda group: {"results": [*group.results]}, "ResultSet")
registry.register({"celery.AsyncResult": _RESULT_HANDLER, "celery.ResultSet": _GROUP_HANDLER})


class _TaskChannel(Channel):
    """A request has either a `task` to send, or the `ids` of the tasks whose `result` it reads."""

    name = "tasks"
    is_ordered = True

    def get_writes(self, request: Any) -> Sequence[Write] | None:
        task = request.get("task")
        return [Write(("tasks",), _convert_tuples(task), task["name"])] if task else None

    def is_affected_by(self, request: Any, target: Target) -> bool:
        return False

    def is_allowed(self, request: Any, allowlist: Allowlist) -> bool:
        broker = request.get("broker")
        return allowlist.allows_everything or bool(broker and allowlist.covers_address(*broker))

    def build_response(self, request: Any, matches: Sequence[MatchedWrite | None]) -> Any:
        return matches[0] and matches[0].interaction.response


TASKS = _TaskChannel()


class _UnsentTaskIds(set[str]):
    """The ids of a shadow's tasks that match none that the serving function sent."""


def _convert_tuples(value: Any) -> Any:
    """Convert tuples to lists, as serialization for the worker does."""
    if type(value) is dict:
        return {key: _convert_tuples(item) for key, item in value.items()}
    return list(map(_convert_tuples, value)) if type(value) in (list, tuple) else value


def _align_times(replayer: Replayer, task: dict[str, Any], delays: dict[str, float]) -> None:
    """Replace each time in `task` with the recorded one, if their delays are equal.

    The clock rule recognizes only whole minutes, and `eta` is often a few seconds ahead.
    """
    requests = [item.request for item in replayer.recording.interactions if item.channel is TASKS]
    index = sum(write.target == ("tasks",) for write in replayer.writes)
    for recorded in [request for request in requests if "task" in request][index : index + 1]:
        for key, delay in recorded.get("delays", {}).items():
            if key in delays and abs(delay - delays[key]) < 0.5:
                task[key] = recorded["task"][key]


def build_task_request(task: dict[str, Any], broker: object = None) -> dict[str, Any]:
    time_keys = [key for key in task if type(task[key]) is datetime]
    delays = {key: task[key].timestamp() - time() for key in time_keys}
    if delays and (replayer := get_replayer()):
        _align_times(replayer, task, delays)
    return {"task": task, "delays": delays, "broker": broker}


def _encode_result(result: Any, _interaction: object) -> dict[str, Any]:
    eager = [result.result, result.state] if isinstance(result, EagerResult) else None
    return {"id": result.id, "eager": eager}


def _intercept_task(interceptor: Interceptor, app: Any, name: str, options: Any, send: Any) -> Any:
    def decode_result(response: Any) -> Any:
        with use_interceptor(None):  # this id must not consume a recorded UUID
            task_id = options.get("task_id") or (response["id"] if response else str(uuid4()))
        if not response:
            interceptor.get_state(_UnsentTaskIds).add(task_id)
        elif response.get("eager"):
            return EagerResult(task_id, *response["eager"])
        return app.AsyncResult(task_id)

    def build_request() -> dict[str, Any]:
        broker = get_broker(app, options)
        return build_task_request(encode_task(app, name, options) | {"broker": broker}, broker[:2])

    return interceptor.intercept_call(TASKS, build_request, send, _encode_result, decode_result)


def _bind_options(parameters: str, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(parameters.split(), args, strict=False), **kwargs)


def _apply_async(
    interceptor: Interceptor, original: Any, task: Any, /, *args: Any, **kwargs: Any
) -> Any:
    options = task._get_exec_options() | _bind_options(_APPLY_ASYNC_PARAMETERS, args, kwargs)
    send = partial(original, task, *args, **kwargs)
    return _intercept_task(interceptor, task.app, task.name, options, send)


def _apply(interceptor: Interceptor, original: Any, task: Any, /, *args: Any, **kwargs: Any) -> Any:
    """In eager mode, a group or chain sends a task with `apply`. Otherwise it is a local call."""
    send = partial(original, task, *args, **kwargs)
    if not task.app.conf.task_always_eager:
        return send()
    options = task._get_exec_options() | _bind_options(_APPLY_PARAMETERS, args, kwargs)
    return _intercept_task(interceptor, task.app, task.name, options, send)


def _send_task(
    interceptor: Interceptor, original: Any, app: Any, /, *args: Any, **kwargs: Any
) -> Any:
    options = _bind_options(_SEND_TASK_PARAMETERS, args, kwargs)
    name = options.pop("name", "")
    if celery.VERSION >= (5, 7) and options.get("task_type") is None:
        with suppress(AttributeError, TypeError):  # no task instance has that name
            options = app._tasks.get(name)._get_exec_options() | options
    send = partial(original, app, *args, **kwargs)
    return _intercept_task(interceptor, app, name, options, send)


def _read_result(
    kind: str, interceptor: Interceptor, original: Any, result: Any, /, *args: Any, **kwargs: Any
) -> Any:
    ids = [member.id for member in getattr(result, "results", [result])]
    replayer = get_replayer()

    def send_request() -> Any:
        if replayer is None or replayer.allowlist.allows_everything:
            return original(result, *args, **kwargs)
        if replayer.get_state(_UnsentTaskIds).intersection(ids):
            replayer.stop()
        if kind != "state":
            replayer.abort_replay(UnreadableError(_NOT_AWAITED, has_path=False))
        with use_interceptor(create_empty_replayer(Allowlist())):
            return original(result)

    request = {"result": kind, "ids": ids, "propagate": kwargs.get("propagate", True)}
    return interceptor.intercept_call(TASKS, lambda: request, send_request)


def _drain_on_shutdown(**_details: object) -> None:
    """A prefork worker's child processes end with `os._exit`, which runs no exit hook."""
    drain_shadows()


def _use_live_pool(_: Interceptor, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A group borrows a producer before it sends its tasks, and returns it unused."""
    with suppress_instrumentation():
        return method(*args, **kwargs)


INTEGRATION = Integration(
    minimum_versions={"celery": "5.3"},
    private_names={"celery.app.base:Celery": "_tasks", "celery.app.task:Task": "_get_exec_options"},
    patches=[
        intercept("kombu.resource:Resource", "acquire release", replay=_use_live_pool),
        intercept("celery.app.base:Celery", "send_task", _send_task),
        intercept("celery.app.task:Task", "apply_async", _apply_async),
        intercept("celery.app.task:Task", "apply", _apply),
        intercept("celery.result:AsyncResult", "get wait", partial(_read_result, "value")),
        intercept("celery.result:AsyncResult", "_get_task_meta", partial(_read_result, "state")),
        intercept("celery.result:ResultSet", "join join_native", partial(_read_result, "values")),
        # A shadow neither subscribes to a task's result nor ends the live subscription.
        intercept(
            "celery.backends.asynchronous:AsyncBackendMixin",
            "add_pending_result remove_pending_result",
            replay=skip_call,
        ),
        Hook(
            "celery.signals:worker_process_shutdown",
            lambda signal: signal.connect(_drain_on_shutdown),
            lambda signal: signal.disconnect(_drain_on_shutdown),
        ),
    ],
)
