"""Copies Django's and DRF's requests, uploads, lazy objects and QuerySets."""

import io
import shutil
import tempfile
from functools import cache, partial
from typing import Any

lazy from django.core.files.base import ContentFile
lazy from django.utils.functional import SimpleLazyObject, empty

from ..._values.copy.copier import Copier
from ..._values.copy.objects import copy_object
from ..web.bodies import open_recorded_body
from ..web.messages import copy_environ
from ..web.uploads import copy_stream

_REBUILT_ATTRIBUTES = frozenset({"META", "environ", "headers", "_stream", "_upload_handlers"})
_DRF_PARSED_ATTRIBUTES = ("_data", "_files", "_full_data")


def copy_upload(copier: Copier, upload: Any) -> Any:
    if not (isinstance(upload, ContentFile) and isinstance(upload.file, io.StringIO)):
        copier.memoize(upload.file, copy_stream(copier, upload.file))
    copy = copy_object({}, copier, upload)
    if hasattr(upload, "temporary_file_path"):  # the live file is removed when the request ends
        get_file = cache(partial(_write_temporary_file, copy.file))
        copy.temporary_file_path = lambda: get_file().name
    return copy


def _write_temporary_file(stream: Any) -> Any:
    file, position = tempfile.NamedTemporaryFile(), stream.tell()  # noqa: SIM115
    stream.seek(0)
    shutil.copyfileobj(stream, file)
    stream.seek(position)
    file.flush()
    return file


def _copy_rewound_streams(copier: Copier, files: Any) -> None:
    """Make `copier` rewind the copies of the uploads that the serving function parsed."""
    for uploads in dict.values(files or {}):
        for upload in uploads if type(uploads) is list else [uploads]:
            copy_stream(copier, upload.file, rewind=True)


def copy_request(copier: Copier, request: Any) -> Any:
    copy = copier.memoize(request, object.__new__(type(request)))
    state = vars(request).copy()
    copy.META = copy.environ = copy_environ(copier, state["META"])
    copy._stream = io.BytesIO(state["_body"]) if "_body" in state else copy.META["wsgi.input"]
    copied_names = state.keys() - _REBUILT_ATTRIBUTES
    vars(copy).update(copier.copy_fields({name: state[name] for name in copied_names}))
    # If the serving function is the view, the body has not been read yet.
    copier.after_current_callbacks.append(partial(_copy_body, copier, request, copy))
    return copy


def _copy_body(copier: Copier, request: Any, copy: Any) -> None:
    state = vars(request)
    if "_body" in state:
        copy._body, copy._stream = state["_body"], io.BytesIO(state["_body"])
        copier.count_retained_bytes(len(copy._body))
    elif (stream := open_recorded_body(state["META"])) is not None:
        copy._stream = stream
    elif "_post" in state and "_post" not in vars(copy) and state.get("_read_started"):
        _copy_rewound_streams(copier, state.get("_files"))
        copy._post, copy._files = copier.copy(state["_post"]), copier.copy(state.get("_files"))
        copy._read_started = True


def _copy_replacing(copier: Copier, value: Any, replacements: dict[str, Any]) -> Any:
    copy = copier.memoize(value, object.__new__(type(value)))
    vars(copy).update(copier.copy_fields(vars(value) | replacements))
    return copy


def copy_drf_request(copier: Copier, request: Any) -> Any:
    is_buffered = type(vars(request)["_stream"]) is io.BytesIO
    copy = _copy_replacing(copier, request, {"_stream": None} if is_buffered else {})
    if type(vars(request)["_full_data"]) is type:  # the class `Empty`: the body is not parsed yet
        copier.after_current_callbacks.append(partial(_copy_parsed_data, copier, request, copy))
    return copy


def _copy_parsed_data(copier: Copier, request: Any, copy: Any) -> None:
    # A shadow that has the raw body parses it again, without the serving function's changes.
    if type(copy._request._stream) is not io.BytesIO:
        _copy_rewound_streams(copier, request._files)
        parsed_data = {name: vars(request)[name] for name in _DRF_PARSED_ATTRIBUTES}
        vars(copy).update(copier.copy_fields(parsed_data))


def copy_lazy_object(copier: Copier, lazy_object: Any) -> Any:
    """The setup function is copied too, since `request.user`'s closes over the live request."""
    if lazy_object._wrapped is not empty:
        return copier.copy(lazy_object._wrapped)
    if not issubclass(type(lazy_object), SimpleLazyObject):
        return copy_object({}, copier, lazy_object)
    copy = copier.memoize(lazy_object, SimpleLazyObject(None))
    setup_function = vars(lazy_object)["_setupfunc"]
    for cell in getattr(setup_function, "__closure__", None) or ():
        _share_middleware_chain(copier, cell)
    vars(copy)["_setupfunc"] = copier.copy(setup_function)
    return copy


def _share_middleware_chain(copier: Copier, cell: Any) -> None:
    """A middleware's `get_response` refers to the rest of the application, but to no request."""
    try:
        get_response = object.__getattribute__(cell.cell_contents, "get_response")
    except AttributeError, ValueError:
        return
    if hasattr(get_response, "__wrapped__"):  # Django wraps the one that it passes to a middleware
        copier.memoize(get_response, get_response)


def copy_queryset(copier: Copier, queryset: Any) -> Any:
    copy = copier.memoize(queryset, queryset._chain())
    copy._result_cache = copier.copy(queryset._result_cache)
    copy._prefetch_done = queryset._prefetch_done
    copy._hints = copier.copy(queryset._hints)
    copy._known_related_objects = copier.copy(queryset._known_related_objects)
    extra_fields = {name: value for name, value in vars(queryset).items() if name not in vars(copy)}
    vars(copy).update(copier.copy_fields(extra_fields))
    return copy


def copy_field_file(copier: Copier, file: Any) -> Any:
    """The copy of a committed file reopens it from the storage."""
    return _copy_replacing(copier, file, {"_file": None} if file._committed else {})


def copy_resolver_match(copier: Copier, match: Any) -> Any:
    copy = object.__new__(type(match))
    vars(copy).update(vars(match), kwargs=copier.copy(match.kwargs))
    return copy
