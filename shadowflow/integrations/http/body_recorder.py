"""Records a response body as the application reads it, without reading ahead."""

from collections.abc import Callable
from functools import partial, wraps
from time import perf_counter
from typing import Any
from weakref import ref

from ..._recording.channel import Interaction
from ..._recording.patching import Patch
from ..._recording.recorder import PrecopiedData, Recorder

BODY_RECORDER = "_shadowflow_body_recorder"
"""The attribute of a response that holds its `BodyRecorder`."""

type _ChunkExtractor = Callable[[Any], tuple[Any, bool]]
"""Takes the result of a read. Returns the bytes that arrived, and whether they end the body."""


class BodyRecorder:
    def __init__(
        self, recorder: Recorder, interaction: Interaction, encode_error: Callable[..., object]
    ) -> None:
        # The application may keep the response indefinitely, which must not keep the recording.
        self._recorder, self._interaction = ref(recorder), ref(interaction)
        self._encode_error = encode_error

    def record_read(self, read: Callable[[], Any], extract_chunk: _ChunkExtractor) -> Any:
        """Return `read()`, and append its data or its error to the recorded response."""
        recorder, interaction = self._recorder(), self._interaction()
        response: Any = interaction and interaction.response
        is_unfinished = response and not (response["whole"] or response["error"])
        if not (recorder and interaction and is_unfinished and recorder.is_active()):
            return read()
        start_time = perf_counter()
        try:
            result = read()
        except Exception as error:
            response["error"] = recorder.record_value(self._encode_error, error)
            raise
        interaction.seconds += perf_counter() - start_time
        if encoded := recorder.record_value(_encode_chunk, extract_chunk, result):
            response["body"] += encoded[0]
            response["whole"] = encoded[1]
        return result


def _encode_chunk(extract_chunk: _ChunkExtractor, result: Any) -> PrecopiedData:
    data, is_last = extract_chunk(result)
    return PrecopiedData(([bytes(data)] if data else [], is_last), 2, len(data or ""))


def intercept_body_read(owner: str, names: str, wrapper: Callable[..., Any]) -> Patch:
    """Call `wrapper(body_recorder, response, read)` for a response with a `BODY_RECORDER`.

    It does not depend on the context, because a body may be read later, or on another thread.
    """

    def wrap_method(original: Any) -> Any:
        @wraps(original)
        def intercepted(response: Any, *args: Any, **kwargs: Any) -> Any:
            if (body_recorder := response.__dict__.get(BODY_RECORDER)) is None:
                return original(response, *args, **kwargs)
            return wrapper(body_recorder, response, partial(original, response, *args, **kwargs))

        return intercepted

    return Patch(owner, names, wrap_method)
