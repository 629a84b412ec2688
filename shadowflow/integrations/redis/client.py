"""redis-py's synchronous client and its pipelines."""

from functools import partial
from time import perf_counter
from typing import Any
from uuid import uuid4

from redis import RedisError, ResponseError

from ..._context import use_interceptor
from ..._recording.channel import Interaction
from ..._recording.interceptor import Interceptor, return_unchanged
from ..._recording.patching import intercept
from ..._recording.recorder import PrecopiedData, Recorder
from ..._recording.replayer import Replayer, get_replayer
from ..._values.paths import UnreadableError
from ..base import Integration
from ..client_calls import (
    get_isolated_shadow,
    get_recorded_fields,
    get_response_recorder,
    is_replaying_case,
    is_simulated,
    skip_call,
)
from .channel import REDIS, redact_request
from .pools import POOL_PATCHES, shadow_connections

_WATCH_COMMANDS = "WATCH", "UNWATCH"  # they affect only the connection, and are not recorded


def _get_server(client: Any) -> tuple[str | None, int | None]:
    if hasattr(client, "nodes_manager"):  # a cluster
        node, *_ = vars(client).get("startup_nodes") or client.get_nodes()
        return node.host, int(node.port)
    pool = client.connection_pool
    settings = pool.connection_kwargs
    if sentinel := getattr(pool, "sentinel_manager", None):  # its list is reordered on failure
        host, port = min(map(_get_server, sentinel.sentinels), key=str)
        return f"{'master' if pool.is_master else 'replica'} {pool.service_name} at {host}", port
    if path := settings.get("path"):
        return str(path), None
    return settings.get("host", "localhost"), int(settings.get("port", 6379))


def _is_simulated(interceptor: Interceptor, client: Any) -> bool:
    return interceptor.is_replaying and is_simulated(REDIS, {"server": _get_server(client)})


def _describe_format(client: Any, settings: dict[str, Any], command: str) -> str:
    """Return the settings that determine the type of the response to `command`."""
    callback = getattr(client, "response_callbacks", {}).get(command)
    callback_name = getattr(callback, "__qualname__", type(callback).__name__)
    if callback is None or str(getattr(callback, "__module__", "")).startswith("redis."):
        callback_name = ""  # a case must not depend on the names in one release
    return f"{settings.get('protocol')} {settings.get('legacy_responses', True)} {callback_name}"


def _build_request(client: Any, args: Any, options: dict[str, Any]) -> PrecopiedData:
    encoder, parser_options = client.get_encoder(), {}
    name, *arguments = [bytes(encoder.encode(argument)) for argument in args]
    (command, *subcommand), settings = name.split(), client.get_connection_kwargs()
    for key, value in options.items():
        if value is None or isinstance(value, str | int | float):
            parser_options[key] = str(value)
        elif key != "keys":
            parser_options[key] = getattr(value, "__qualname__", None) or getattr(value, "name", "")
    request = {
        "command": command.decode().upper(),
        "args": subcommand + arguments,
        "server": _get_server(client),
        "db": str(settings.get("db", 0)),
        "options": parser_options,
        "decode": encoder.decode_responses,
        "format": _describe_format(client, settings, name.decode()),
    }
    if is_replaying_case(REDIS):
        request = redact_request(request)
        if "format" not in get_recorded_fields(REDIS):  # an older release stored the case
            del request["format"]
    return PrecopiedData(request, 2, 64 * len(arguments) + sum(map(len, arguments)))


def _execute_command(
    interceptor: Interceptor, original: Any, client: Any, /, *args: Any, **options: Any
) -> Any:
    send = partial(original, client, *args, **options)
    return interceptor.intercept_call(REDIS, partial(_build_request, client, args, options), send)


def _execute_immediately(
    interceptor: Interceptor, original: Any, pipeline: Any, /, *args: Any, **options: Any
) -> Any:
    if args[0] not in _WATCH_COMMANDS:
        return _execute_command(interceptor, original, pipeline, *args, **options)
    if not _is_simulated(interceptor, pipeline):
        return original(pipeline, *args, **options)
    pipeline.watching = args[0] == "WATCH"
    return True


def _queue_command(_: Replayer, original: Any, pipeline: Any, /, *args: Any, **options: Any) -> Any:
    """Live code may later execute a pipeline in a global, so the command ends with the shadow."""
    result = original(pipeline, *args, **options)
    if shadow := get_isolated_shadow():
        command = pipeline.command_stack[-1]
        shadow.cleanup_callbacks.append(partial(_discard_command, pipeline.command_stack, command))
    return result


def _discard_command(commands: list[Any], command: Any) -> None:
    for index in reversed(range(len(commands))):
        if commands[index] is command:
            del commands[index]
            return


def _reset_pipeline(replayer: Replayer, original: Any, pipeline: Any) -> None:
    if pipeline.connection in shadow_connections and _is_simulated(replayer, pipeline):
        pipeline.watching = False  # the server never received `WATCH`
    original(pipeline)


def _record_results(
    recorder: Recorder, pipeline: Any, commands: Any, results: Any, start_time: float
) -> None:
    """Record each command of an executed pipeline, with an equal share of its duration."""
    seconds = (perf_counter() - start_time) / max(len(commands), 1)

    def encode_response(result: Any, interaction: Interaction) -> Any:
        interaction.seconds = seconds
        if not isinstance(result, Exception):
            return result
        interaction.error = recorder.record_value(return_unchanged, result)
        return None

    for (args, options), result in zip(commands, results, strict=False):
        if args[0] not in _WATCH_COMMANDS:
            build_request = partial(_build_request, pipeline, args, options)
            get_result = partial(return_unchanged, result)
            recorder.intercept_call(REDIS, build_request, get_result, encode_response)


def _record_pipeline(
    recorder: Recorder, original: Any, pipeline: Any, raise_on_error: bool = True
) -> Any:
    commands, start_time = list(pipeline.command_stack), perf_counter()
    try:
        with use_interceptor(None):
            results = original(pipeline, raise_on_error=False)
    except Exception as error:
        _record_results(recorder, pipeline, commands, [error] * len(commands), start_time)
        raise
    _record_results(recorder, pipeline, commands, results, start_time)
    if raise_on_error:
        pipeline.raise_first_error(commands, results)
    return results


def _replay_pipeline(
    replayer: Replayer, original: Any, pipeline: Any, raise_on_error: bool = True
) -> Any:
    if not _is_simulated(replayer, pipeline):
        for args, options in pipeline.command_stack:
            replayer.add_call(REDIS, _build_request(pipeline, args, options).data)
        with use_interceptor(None):
            return original(pipeline, raise_on_error)
    commands, results = list(pipeline.command_stack), []
    for args, options in commands:
        try:
            results.append(pipeline.immediate_execute_command(*args, **options))
        except RedisError as error:  # every command must be matched, even if all of them failed
            results.append(error)
    pipeline.reset()
    for result in results:
        if isinstance(result, RedisError) and not isinstance(result, ResponseError):
            raise result
    if raise_on_error:
        pipeline.raise_first_error(commands, results)
    return results


def _execute_on_cluster(interceptor: Interceptor, original: Any, *args: Any, **kwargs: Any) -> Any:
    cause = "a Redis cluster's pipeline is not recorded; wrap it in effects.reads or effects.writes"
    error = UnreadableError(cause, has_path=False)
    if (replayer := get_replayer()) and not replayer.allowlist.allows_everything:
        replayer.abort_replay(error)
    get_response_recorder(interceptor).mark_incomplete(error)
    return original(*args, **kwargs)


def _acquire_lock(_: Interceptor, original: Any, lock: Any, *args: Any, **kwargs: Any) -> Any:
    """Some supported releases generate the token with `uuid1`, which is not replayed."""
    if len(args) < 4 and kwargs.get("token") is None:
        kwargs["token"] = uuid4().hex
    return original(lock, *args, **kwargs)


_PIPELINE = "redis.client:Pipeline"

INTEGRATION = Integration(
    minimum_versions={"redis": "5.0.1"},
    private_names={_PIPELINE: "command_stack raise_first_error watching"},
    patches=[
        *POOL_PATCHES,
        intercept("redis.client:Redis", "execute_command", _execute_command),
        intercept(_PIPELINE, "immediate_execute_command", _execute_immediately),
        intercept(_PIPELINE, "execute", record=_record_pipeline, replay=_replay_pipeline),
        intercept(_PIPELINE, "pipeline_execute_command", replay=_queue_command),
        intercept(_PIPELINE, "reset", replay=_reset_pipeline),
        intercept("redis.cluster:RedisCluster", "execute_command", _execute_command),
        intercept("redis.cluster:RedisCluster", "close", replay=skip_call),
        intercept("redis.cluster:ClusterPipeline", "execute", _execute_on_cluster),
        intercept("redis.lock:Lock", "acquire", _acquire_lock),
    ],
)
