"""Converts the arguments and options of a Celery task to comparable data."""

from functools import lru_cache
from inspect import Parameter, signature
from typing import Any

from ..._recording.redaction import is_credential_name, mask_secret, redact_url
from ..._values.paths import declare_field_names
from ..client_calls import RANDOM_UUID, TRACE_HEADER

# Ids that Celery generates, and the options for publishing. `get_broker` reads the connection.
_VOLATILE_OPTIONS = frozenset(
    {"group_id", "group_index", "parent_id", "reply_to", "root_id"}
    | {"connection", "producer", "publisher", "event_dispatcher", "retry", "retry_policy"}
    | {"timeout", "confirm_timeout", "add_to_parent", "result_cls", "task_type"}
)
_ZERO_IS_SIGNIFICANT = "expires", "priority", "ignore_result"  # elsewhere it equals None
_DEFAULT_PORTS = {"amqp": 5672, "pyamqp": 5672, "amqps": 5671, "redis": 6379, "rediss": 6379}

declare_field_names(["countdown", "eta", "expires", "priority", "queue", "routing_key", "exchange"])
declare_field_names(["link", "link_error", "chain", "chord", "immutable", "broker", "task_id"])
declare_field_names(["serializer", "compression", "ignore_result", "time_limit", "soft_time_limit"])


def _encode_signatures(value: Any) -> Any:
    """Encode a signature, or a list of them. Return any other value unchanged."""
    if isinstance(value, dict) and "subtask_type" in value:
        fields = {key: value.get(key) for key in ("args", "kwargs", "immutable")}
        return _encode_call(value["task"], value["options"] | fields)
    first = next(iter(value), None) if isinstance(value, list | tuple) else None
    return list(map(_encode_signatures, value)) if hasattr(first, "subtask_type") else value


def _encode_headers(headers: dict[Any, Any]) -> dict[Any, Any]:
    encoded: dict[Any, Any] = {}
    for name, value in headers.items():
        if name == "headers" and isinstance(value, dict):  # where Sentry repeats its own
            if nested := _encode_headers(value):
                encoded[name] = nested
        elif not TRACE_HEADER.fullmatch(str(name).lower()):
            is_secret = is_credential_name(name, is_header=True)
            encoded[name] = mask_secret(repr(value).encode()) if is_secret else value
    return encoded


def _encode_option(name: str, value: Any) -> Any:
    if name in _VOLATILE_OPTIONS or (name == "task_id" and RANDOM_UUID.fullmatch(str(value))):
        return None
    if name in ("queue", "exchange"):
        return getattr(value, "name", value)
    return _encode_headers(value or {}) if name == "headers" else _encode_signatures(value)


def _encode_call(name: str, options: dict[str, Any]) -> dict[str, Any]:
    call = {}
    for key in options.keys() - {"args", "kwargs"}:
        value = _encode_option(key, options[key])
        if value or (value is not None and key in _ZERO_IS_SIGNIFICANT):
            call[key] = value
    args = list(map(_encode_signatures, options.get("args") or ()))
    kwargs = {key: _encode_signatures(item) for key, item in (options.get("kwargs") or {}).items()}
    return {**dict(sorted(call.items())), "name": name, "args": args, "kwargs": kwargs}


@lru_cache(1024)
def _get_positional_parameters(task: Any) -> list[Parameter]:
    """Return the positional parameters, provided that each can also be passed by keyword."""
    parameters = signature(task.run).parameters.values() if task else ()
    if any(item.kind in (item.POSITIONAL_ONLY, item.VAR_POSITIONAL) for item in parameters):
        return []
    return [item for item in parameters if item.kind is item.POSITIONAL_OR_KEYWORD]


def _bind_arguments(task: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Pass required arguments by position, and the others by keyword."""
    args, kwargs = list(options.get("args") or ()), dict(options.get("kwargs") or {})
    parameters = _get_positional_parameters(task)
    by_name = dict(zip((parameter.name for parameter in parameters), args, strict=False))
    required = [parameter.name for parameter in parameters if parameter.default is Parameter.empty]
    if len(by_name) == len(args) and by_name.keys().isdisjoint(kwargs):
        by_name |= kwargs
        if by_name.keys() >= {*required}:
            args, kwargs = [by_name.pop(key) for key in required], by_name
    return {"args": args, "kwargs": kwargs}


def encode_task(app: Any, name: str, options: dict[str, Any]) -> dict[str, Any]:
    """Return the call, without the `options` that are volatile or that equal their defaults."""
    task = app._tasks.get(name)  # reading `app.tasks` would finalize the application
    defaults = {
        "queue": None if app.conf.task_routes else app.conf.task_default_queue,
        "serializer": app.conf.task_serializer,
        "compression": app.conf.task_compression,
        "ignore_result": getattr(task, "ignore_result", False),
    }
    call = _encode_call(name, options | _bind_arguments(task, options))
    return {key: call[key] for key in call if key not in defaults or call[key] != defaults[key]}


def get_broker(app: Any, options: dict[str, Any]) -> tuple[str, int | None, str]:
    """Return the host, the port and the virtual host or database. This opens no connection."""
    producer = options.get("producer") or options.get("publisher")
    broker = options.get("connection") or (producer and producer.connection)
    broker = broker or app.connection_for_write()
    port = broker.port or _DEFAULT_PORTS.get(broker.transport_cls)
    return redact_url(broker.hostname or ""), port, (broker.virtual_host or "").strip("/")
