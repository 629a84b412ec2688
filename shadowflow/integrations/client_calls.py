"""What the client integrations need to know about the running call."""

import re
import sys
from collections.abc import Collection
from inspect import markcoroutinefunction
from traceback import walk_stack
from typing import Any, cast

from .._context import ShadowRun, get_context
from .._recording.channel import Channel
from .._recording.interceptor import Interceptor
from .._recording.patching import Patch, wrap_function
from .._recording.recorder import Recorder
from .._recording.replayer import Replayer, get_replayer
from .._runtime.imports import is_import_or_finalizer
from .._values.paths import UnreadableError

_ASYNC_CALL = "an asynchronous client call, which is not recorded; use the synchronous API"

TRACE_HEADER = re.compile(
    r".*(trace|span|request|correlation|invocation)[-_]?id|(.*-)?trace(parent|state)|b3|baggage"
    r"|newrelic|sentry-.*|x-(b3|datadog|newrelic)-.*|x-cloud-trace-context"
)
"""The names, in lower case, of the headers that tracers add to a request or a task."""

RANDOM_UUID = re.compile(r"[\da-f]{8}-[\da-f]{4}-4[\da-f]{3}-[\da-f]{4}-[\da-f]{12}")


class DeclaredRead:
    """Scoped state: a shadow is running a function that is declared with `effects.reads`."""


class _RecordedFields(dict[Channel, Collection[str]]):
    """Caches the results of `get_recorded_fields`."""


def get_isolated_shadow() -> ShadowRun | None:
    """Return the running shadow, except during an import, whose effects live code shares."""
    shadow = get_context().shadow
    return None if shadow is None or is_import_or_finalizer() else shadow


def is_called_by_finalizer() -> bool:
    """The finalizer of a shadow's object can run outside the shadow, but is not live code."""
    return isinstance(sys.exception(), GeneratorExit) or any(
        frame.f_code.co_name == "__del__" or frame.f_globals.get("__name__") == "weakref"
        for frame, _ in walk_stack(sys._getframe())
    )


def get_response_recorder(interceptor: Interceptor) -> Recorder:
    """Return the recorder for real responses. In a shadow, that is the one for its live reads."""
    return interceptor.live_reads if type(interceptor) is Replayer else cast(Recorder, interceptor)


def is_simulated(channel: Channel, request: Any) -> bool:
    """Whether this is a shadow that is not allowed to send `request`."""
    replayer = get_replayer()
    return replayer is not None and not (
        is_import_or_finalizer() or channel.is_allowed(request, replayer.allowlist)
    )


def get_recorded_fields(channel: Channel) -> Collection[str]:
    """In a shadow, return the keys of the first recorded request of `channel`."""
    if (replayer := get_replayer()) is None:
        return ()
    fields = replayer.get_state(_RecordedFields)
    if channel not in fields:
        interactions = replayer.recording.interactions
        requests = (item.request for item in interactions if item.channel is channel)
        fields[channel] = next(requests, ())
    return fields[channel]


def is_replaying_case(channel: Channel) -> bool:
    """Whether the recorded requests are redacted, so that a request must be too, to match one."""
    return "masked" in get_recorded_fields(channel)


def _reject_call(interceptor: Interceptor, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    error = UnreadableError(_ASYNC_CALL, has_path=False)
    if isinstance(interceptor, Replayer):
        interceptor.abort_replay(error)
    cast(Recorder, interceptor).mark_incomplete(error)
    return original(*args, **kwargs)


def reject_async_methods(owner: str, names: str) -> Patch:
    """Declare coroutine methods that make a call `uncomparable`, and that no shadow runs."""

    def wrap_method(original: Any) -> Any:
        return markcoroutinefunction(wrap_function(original, _reject_call, _reject_call))

    return Patch(owner, names, wrap_method, includes_subclasses=True, is_required=False)


def skip_call(*_args: Any, **_kwargs: Any) -> None:
    """A wrapper that does not call the original."""
