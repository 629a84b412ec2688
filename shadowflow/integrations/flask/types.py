"""The type handlers for Werkzeug, Flask and Flask's extensions."""

import io
from functools import partial
from typing import Any

lazy from werkzeug.datastructures import EnvironHeaders

from ..._values.copy.copier import Copier, share_original
from ..._values.copy.objects import copy_object
from ..._values.registry import TypeHandler, TypeHandlers
from ..._values.tree import Deferred
from ..web import messages
from ..web.bodies import open_recorded_body
from ..web.uploads import build_upload_data, copy_stream

_SHARED_ATTRIBUTES = frozenset({"json_module", "routing_exception", "url_rule"})
_REBUILT_ATTRIBUTES = frozenset({"environ", "headers", "stream", "input_stream", "values"})
_SHARED_CLASSES = (
    *("werkzeug.Map", "werkzeug.MapAdapter", "werkzeug.Rule", "flask_babel.Domain"),
    *("flask_appbuilder.AppBuilder", "flask_appbuilder.BaseManager"),
)


def _snapshot_response(response: Any) -> dict[str, Any]:
    if not response.is_sequence:
        raise messages.create_streaming_error(response)
    chunks = [chunk.encode() if isinstance(chunk, str) else chunk for chunk in response.response]
    return messages.build_response_data(response.status_code, response.headers, b"".join(chunks))


def _copy_request(copier: Copier, request: Any) -> Any:
    copy = copier.memoize(request, object.__new__(type(request)))
    state = vars(request).copy()
    environ = messages.copy_environ(copier, state["environ"])
    copied_names = state.keys() - _SHARED_ATTRIBUTES - _REBUILT_ATTRIBUTES
    vars(copy).update(
        copier.copy_fields({name: state[name] for name in copied_names}),
        **{name: state[name] for name in state.keys() & _SHARED_ATTRIBUTES},
        environ=environ,
        headers=EnvironHeaders(environ),
    )
    # If the serving function is the view, the body has not been read yet.
    copier.after_current_callbacks.append(partial(_copy_body, copier, request, copy))
    return copy


def _copy_body(copier: Copier, request: Any, copy: Any) -> None:
    state = vars(request)
    if (body := state.get("_cached_data")) is not None:
        copy._cached_data, copy.stream = body, io.BytesIO()
        copier.count_retained_bytes(len(body))
    elif (stream := open_recorded_body(state["environ"])) is not None:
        copy.stream = stream
    if "form" in state and "form" not in vars(copy) and request.want_form_data_parsed:
        for _, upload in state["files"].items(multi=True):
            copy_stream(copier, upload.stream, rewind=True)
        copy.form, copy.files = copier.copy(state["form"]), copier.copy(state["files"])


def _copy_upload(copier: Copier, upload: Any) -> Any:
    copier.memoize(upload.stream, copy_stream(copier, upload.stream))
    return copy_object({}, copier, upload)


def _snapshot_upload(upload: Any) -> object:
    return build_upload_data(upload, upload.filename, upload.content_type, upload.stream)


def _snapshot_lazy_string(text: Any) -> Deferred:
    """The shadow translates `text`, because selecting a locale may access the live session."""
    return Deferred(partial(str, Copier().copy(text)))


TYPES: TypeHandlers = {
    # In a shadow, a proxy such as `current_user` resolves to the shadow's object.
    "werkzeug.LocalProxy": TypeHandler(
        lambda proxy: proxy._get_current_object(), copy=share_original
    ),
    "werkzeug.Response": TypeHandler(
        _snapshot_response, messages.RESPONSE_TYPE_NAME, copy=partial(copy_object, {})
    ),
    "werkzeug.Request": TypeHandler(
        lambda request: messages.snapshot_environ(request.environ), "Request", copy=_copy_request
    ),
    "werkzeug.EnvironHeaders": TypeHandler(
        copy=lambda copier, headers: EnvironHeaders(messages.copy_environ(copier, headers.environ))
    ),
    "werkzeug.FileStorage": TypeHandler(_snapshot_upload, "Upload", copy=_copy_upload),
    "flask_babel.LazyString": TypeHandler(_snapshot_lazy_string),
    **dict.fromkeys(_SHARED_CLASSES, TypeHandler(copy=share_original)),
}
