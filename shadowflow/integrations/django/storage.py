"""Django's file storage: every subclass of `Storage`, recorded at its public methods."""

import io
import math
import os
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import Any, cast

from django.core.files import File
from django.core.files.storage import FileSystemStorage, InMemoryStorage, storages
from wrapt import ObjectProxy

from ..._context import get_context, suppress_instrumentation
from ..._errors import contain_errors
from ..._recording.interceptor import Interceptor
from ..._recording.patching import intercept
from ..._recording.recorder import PrecopiedData, Recorder
from ..._recording.replayer import Replayer
from ..._values.introspection import get_base_names
from ..._values.limits import MAX_TEXT_BYTES
from ..base import Integration
from ..client_calls import is_simulated
from ..files.changes import Overlay, get_changes
from ..files.channel import FILES, LocalStorageNames
from ..files.content import (
    MAX_COPIED_BYTES,
    Content,
    capture_content,
    create_content_error,
    encode_text,
    open_content,
)

_STATIC_CLASSES = frozenset({"django.StaticFilesStorage", "django.HashedFilesMixin"})
_WRAPPER_CLASSES = frozenset({"django.File", "tempfile._TemporaryFileWrapper"})
_READ_METHODS = "exists get_accessed_time get_created_time get_modified_time listdir size url"
_LOCATION_ATTRIBUTES = ("bucket_name", "azure_container", "location")


def _build_request(action: str, storage: Any, name: Any, **fields: object) -> dict[str, object]:
    aliases = (alias for alias, item in storages._storages.copy().items() if item is storage)
    if (storage_name := next(aliases, None)) is None:
        locations = [getattr(storage, attribute, "") for attribute in _LOCATION_ATTRIBUTES]
        storage_name = " ".join([type(storage).__name__, *map(str, filter(None, locations))])
    if isinstance(storage, FileSystemStorage) and (shadow := get_context().shadow):
        shadow.get_state(LocalStorageNames).add(storage_name)
    return {"action": action, "storage": storage_name, "name": str(name), **fields}


def _get_stream(file: Any) -> Any:
    """Return the stream inside Django's and `tempfile`'s wrappers. A lazy file opens itself."""
    while get_base_names(type(file)) & _WRAPPER_CLASSES and hasattr(file, "file"):
        file = file.file
    return vars(file)["_file"] if isinstance(file, SpooledTemporaryFile) else file


def _track_path(
    interceptor: Interceptor, storage: Any, name: Any, initial_state: dict[str, Any] | None = None
) -> str | None:
    """Keep `open(storage.path(name))` consistent with the storage's methods. Returns the path."""
    if isinstance(storage, FileSystemStorage) and interceptor.get_active_interceptors():
        with contain_errors(), suppress_instrumentation():  # the storage rejects an invalid name
            path: str = os.path.realpath(storage.path(name))
            get_changes(interceptor).prepare_path(path, initial_state)
            return path
    return None


def _save_file(
    interceptor: Interceptor, original: Any, storage: Any, /, *args: Any, **kwargs: Any
) -> Any:
    arguments = dict(zip(("name", "content"), args, strict=False)) | kwargs
    file, contents = arguments.get("content"), []
    name = arguments.get("name") or getattr(file, "name", None)
    stream = _get_stream(file)

    def build_request() -> object:
        if not getattr(type(file), "chunks", File.chunks).__module__.startswith("django."):
            raise create_content_error("whose class overrides `chunks`")
        max_read_bytes = MAX_TEXT_BYTES if interceptor.is_replaying else MAX_COPIED_BYTES
        contents.append(capture_content(stream, max_read_bytes))
        return _build_request("save", storage, name, content=contents[0])

    _track_path(interceptor, storage, name)
    send_request = partial(original, storage, *args, **kwargs)
    saved_name = interceptor.intercept_call(FILES, build_request, send_request)
    if path := _track_path(interceptor, storage, saved_name, {}):
        (changes := get_changes(interceptor)).saved_paths.add(path)
        if is_simulated(FILES, None):
            with suppress_instrumentation():
                cast(Overlay, changes).write_file(path, contents[0])
    return saved_name


def _delete_file(
    interceptor: Interceptor, original: Any, storage: Any, /, *args: Any, **kwargs: Any
) -> Any:
    name = args[0] if args else kwargs.get("name")
    path = _track_path(interceptor, storage, name)
    send_request = partial(original, storage, *args, **kwargs)
    result = interceptor.intercept_call(
        FILES, partial(_build_request, "delete", storage, name), send_request
    )
    if path and is_simulated(FILES, None):
        with contain_errors(), suppress_instrumentation():  # the file may not exist
            os.remove(cast(Overlay, get_changes(interceptor)).prepare_path(path))
    return result


def _is_read_mode(mode: object) -> bool:
    return set(str(mode)).isdisjoint("wxa+")


def _is_static(storage: Any) -> bool:
    return not _STATIC_CLASSES.isdisjoint(get_base_names(type(storage)))


def _read_storage(
    action: str, interceptor: Interceptor, original: Any, storage: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Only a remote storage's `url` is recorded, since it may be signed with the current time."""
    send_request = partial(original, storage, *args, **kwargs)
    is_local_url = action == "url" and isinstance(storage, FileSystemStorage | InMemoryStorage)
    if is_local_url or _is_static(storage):
        return send_request()
    name = args[0] if args else kwargs.get("name", kwargs.get("path"))
    options = {key: value for key, value in kwargs.items() if key not in ("name", "path")}
    build_request = partial(_build_request, action, storage, name, options=[args[1:], options])
    return interceptor.intercept_call(FILES, build_request, send_request)


class _ReplayedFile(File):  # type: ignore[misc]
    """What `open` returns in a shadow. Like a storage's own file, it can be reopened."""

    def __init__(self, content: Content, name: Any, mode: str) -> None:
        self._content, self.name, self.mode = content, name, mode
        self.open()

    def open(self, mode: str | None = None, *args: Any, **kwargs: Any) -> Any:
        self.mode = mode or self.mode
        if mode and not _is_read_mode(mode):
            self.file = open(self.name, mode, *args, **kwargs)  # noqa: SIM115
            return self
        stream: Any = open_content(self._content, max_bytes=math.inf)
        self.file = stream if "b" in self.mode else io.TextIOWrapper(stream)
        return self


class _WrittenFile(ObjectProxy):  # type: ignore[type-arg]
    """Appends each write to `chunks`. The storage's own traffic is part of that one interaction."""

    def __init__(self, file: Any, chunks: list[bytes], interceptor: Interceptor) -> None:
        super().__init__(file)
        self._self_chunks, self._self_interceptor = chunks, interceptor

    def write(self, data: Any) -> Any:
        with suppress_instrumentation():
            result = self.__wrapped__.write(data)
        if not isinstance(recorder := self._self_interceptor, Recorder):
            self._self_chunks.append(encode_text(data))
        elif recorder.is_active():
            self._self_chunks.append(recorder.record_value(encode_text, data))
        return result

    def writelines(self, lines: Any) -> None:
        for line in lines:
            self.write(line)

    def close(self) -> Any:
        with suppress_instrumentation():
            return self.__wrapped__.close()

    def __enter__(self) -> Any:
        self.__wrapped__.__enter__()
        return self

    def __exit__(self, *error: Any) -> Any:
        with suppress_instrumentation():
            return self.__wrapped__.__exit__(*error)


def _capture_opened_file(file: Any) -> Content | None:
    """Return None for a remote file, which is downloaded on first use."""
    is_remote = isinstance(getattr(type(file), "file", None), property)
    return None if is_remote else capture_content(_get_stream(file))


def _check_unchanged(replayer: Replayer, request: dict[str, object]) -> None:
    """Abort if the serving function changed the file of `request` after it opened that file."""
    is_opened = False
    for interaction in replayer.recording.interactions:
        recorded = interaction.request
        if interaction.channel is FILES and all(
            recorded.get(key) == request[key] for key in ("storage", "name")
        ):
            is_opened |= recorded["action"] == "open"
            if is_opened and recorded["action"] in ("delete", "save", "write"):
                replayer.abort_replay(create_content_error("in a remote storage that was changed"))


def _open_file(
    interceptor: Interceptor, original: Any, storage: Any, /, *args: Any, **kwargs: Any
) -> Any:
    arguments = dict(zip(("name", "mode"), args, strict=False)) | kwargs
    name, mode = arguments.get("name"), arguments.get("mode", "rb")
    open_file, is_read = partial(original, storage, *args, **kwargs), _is_read_mode(mode)
    if _is_static(storage) or (isinstance(storage, FileSystemStorage) and not is_read):
        return open_file()
    build_request = partial(
        _build_request, "open" if is_read else "write", storage, name, mode=mode
    )

    def decode_response(response: Any) -> Any:
        file_name, content = response or (name, b"")
        if content is None:
            if isinstance(interceptor, Replayer):
                _check_unchanged(interceptor, build_request())
            with suppress_instrumentation():
                if (file := open_file()).size > MAX_COPIED_BYTES:
                    return file
                with file:
                    content = encode_text(file.read())
        return _ReplayedFile(content, file_name, mode)

    if is_read:
        return interceptor.intercept_call(
            FILES,
            build_request,
            open_file,
            lambda file, _: (file.name, _capture_opened_file(file)),
            decode_response,
        )
    chunks: list[bytes] = []
    file = interceptor.intercept_call(
        FILES,
        lambda: PrecopiedData(build_request() | {"chunks": chunks}, 1, 0),
        open_file,
        lambda file, _: (file.name, b""),
        decode_response,
    )
    return _WrittenFile(file, chunks, interceptor)


_intercept = partial(intercept, "django.core.files.storage.base:Storage", includes_subclasses=True)

INTEGRATION = Integration(
    minimum_versions={"django": "5.2"},
    private_names={"django.core.files.storage.handler:StorageHandler": "_storages"},
    patches=[
        _intercept("save", _save_file),
        _intercept("delete", _delete_file),
        _intercept("open", _open_file),
        *(_intercept(name, partial(_read_storage, name)) for name in _READ_METHODS.split()),
    ],
)
