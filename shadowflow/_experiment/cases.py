"""Converts a call to a payload's `inputs`, and back. The keys are a stored format."""

import json
from importlib import import_module
from typing import Any

from .._context import use_state
from .._logs.payload import INPUTS_TOO_LARGE
from .._recording.channel import Interaction, channels
from .._recording.clock import TimeSpan
from .._recording.nondeterminism import Draws, SequenceKey
from .._recording.recorder import Recorder
from .._recording.surrogates import Surrogates
from .._values.serialize.codec import (
    Deserializer,
    TooLargeError,
    deserialize_value,
    serialize_value,
)
from ..integrations.web.call_state import get_call_states
from ..integrations.web.stored_calls import encode_stored_values
from .observation import Observation
from .sandbox import Sandbox
from .stored_results import serialize_observation

_ARGUMENTS_NOT_COPIED = {"omitted": "the arguments could not be copied"}
_NOT_RECORDED = {"omitted": "the call's reads and writes could not be recorded"}
_CHANNEL_MODULES = {
    **dict.fromkeys(("reads", "calls"), "effects"),
    **dict.fromkeys(("sql", "database"), "integrations.sql.channel"),
    **{name: f"integrations.{name}.channel" for name in ("http", "mail", "redis")},
    **dict.fromkeys(("cache", "invalidations"), "integrations.cache.view"),
    "files": "integrations.files.channel",
    "limits": "integrations.limits",
    "tasks": "integrations.celery.tasks",
}
"""The module that creates each channel. A test may not have imported its client library yet."""


def _serialize_call(sandbox: Sandbox, max_bytes: int) -> dict[str, Any]:
    sandbox.finish_copies()
    _, args, kwargs = sandbox.call
    call = {"args": list(args), "kwargs": kwargs}
    try:
        requests = (isolation.serialize_request() for isolation in sandbox.isolations)
        if request := next(filter(None, requests), None):
            call["request"] = request
        return dict(serialize_value(call, max_bytes))
    except TooLargeError:
        return INPUTS_TOO_LARGE
    except Exception as error:
        return {"omitted": f"the arguments could not be written ({type(error).__name__})"}


class CaseWriter:
    """Create it before the shadow's function can change the arguments and the request."""

    def __init__(
        self, sandbox: Sandbox | None, recorder: Recorder, served: Observation, max_bytes: int
    ) -> None:
        self._sandbox, self._surrogates = sandbox, Surrogates()
        with use_state(self._surrogates):
            self._call = _serialize_call(sandbox, max_bytes) if sandbox else _ARGUMENTS_NOT_COPIED
        self._recorder, self._served = recorder, served

    def build_inputs(self, max_bytes: int, *, has_secrets: bool) -> dict[str, Any]:
        """Without `has_secrets`, omit the draws that could recreate a token, and so the result."""
        recorder = self._recorder
        if "omitted" in self._call or recorder.error:
            return self._call if "omitted" in self._call else _NOT_RECORDED
        live_reads = [item for item in recorder.live_reads if item.interactions and not item.error]
        all_draws = {key: values for key, values in recorder.get_state(Draws).items() if values}
        draws = [[*key, all_draws[key]] for key in all_draws if has_secrets or not _is_secret(key)]
        try:
            recording = list(map(_encode_recorder, [recorder, *live_reads]))
            inputs = self._call | {"recording": serialize_value(recording, max_bytes)}
            inputs |= self._serialize_values(max_bytes)
            extended = inputs | {"draws": serialize_value(draws, max_bytes)}
        except TooLargeError:
            return INPUTS_TOO_LARGE
        except Exception:
            return _NOT_RECORDED
        if len(draws) == len(all_draws) and (result := serialize_observation(self._served)):
            extended["result"] = result
        stored = extended if len(json.dumps(extended)) <= max_bytes else inputs
        return dict(self._surrogates.replace_secrets(stored))

    def _serialize_values(self, max_bytes: int) -> dict[str, Any]:
        """Serialize what the call got inside its request, such as a session's data."""
        if not (states := self._sandbox and self._sandbox.context.copy().run(get_call_states)):
            return {}
        with use_state(self._surrogates):
            return {"values": serialize_value(encode_stored_values(states[-1]), max_bytes)}


def _is_secret(key: SequenceKey) -> bool:
    return key.source.startswith(("urandom", "getstate", "uuid", "generate_time"))


def deserialize_draws(data: Any) -> dict[SequenceKey, list[Any]]:
    return {SequenceKey(*key): list(values) for *key, values in deserialize_value(data)}


def _encode_recorder(recorder: Recorder) -> dict[str, Any]:
    records = []
    for interaction in list(recorder.interactions):
        channel, error = interaction.channel, interaction.error
        request, response = channel.redact_for_case(interaction.request, interaction.response)
        record = {
            "channel": channel.name,
            "request": request,
            "seconds": round(interaction.seconds, 6),
        }
        if interaction in recorder.thread_paths:
            record["strand"] = list(recorder.thread_paths[interaction])
        records.append(record | ({"answer": response} if error is None else {"error": error}))
    span = recorder.span
    return {"start": span.start, "end": span.end or TimeSpan().start, "exchanges": records}


def deserialize_recording(data: Any, types: tuple[type, ...]) -> Recorder:
    parts = deserialize_value(data, Deserializer(types, is_recording=True))
    recorder, *recorder.live_reads = map(_decode_recorder, parts)
    return recorder


def _decode_recorder(data: dict[str, Any]) -> Recorder:
    recorder = Recorder()
    recorder.span = TimeSpan(float(data["start"]), float(data["end"]))
    for record in data["exchanges"]:
        if (name := record["channel"]) in _CHANNEL_MODULES:
            import_module(f"shadowflow.{_CHANNEL_MODULES[name]}")
        if name not in channels:
            raise ValueError(f"the recording has traffic of the unknown kind {str(name)[:50]!r}")
        interaction = Interaction(channels[name], record["request"])
        interaction.response, interaction.error = record.get("answer"), record.get("error")
        if not isinstance(interaction.error, Exception | None):
            raise ValueError("the recording has an error that is not an exception")
        interaction.seconds = float(record["seconds"])
        if "strand" in record:
            recorder.thread_paths[interaction] = tuple(map(int, record["strand"]))
        recorder.interactions.append(interaction)
    return recorder
