"""Patches `open` and the functions of `os` that take a path. `audit` blocks any other change."""

import errno
import os
import pkgutil
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from functools import update_wrapper
from itertools import islice
from pathlib import Path
from typing import Any, Self, cast

from ..._context import ShadowRun, get_context, suppress_instrumentation
from ..._recording.guards.audit import get_descriptor_path, is_own_temporary_path
from ..._recording.guards.initialization import find_initializer
from ..._recording.guards.ownership import is_guarded, is_isolated
from ..._recording.interceptor import Interceptor
from ..._recording.patching import Patch, intercept
from ..._recording.recorder import Recorder
from ..._runtime.imports import is_import_or_finalizer, iterate_function_frames
from ..._values.copy.copier import share_original
from ..._values.registry import TypeHandler, registry
from ..base import Integration
from .changes import FileChanges, ListedDirectories, Overlay, RecordedChanges, get_changes
from .content import create_content_error, get_raw_stream
from .locks import is_locked

_PATH_PARAMETERS = {"open": ("file",), "rename": ("src", "dst"), "replace": ("src", "dst")}
_UNSUPPORTED_PARAMETERS = ("opener", "dir_fd", "src_dir_fd", "dst_dir_fd")
_REMOVAL_FUNCTIONS = ("remove", "rename", "replace", "rmdir", "unlink")
_LINK_FUNCTIONS = ("lstat", "mkdir", *_REMOVAL_FUNCTIONS)  # follow no symlink
_ATTRIBUTE_FUNCTIONS = ("chmod", "fchmod", "utime")
_DIRECTORY_FUNCTIONS = ("mkdir", "rmdir", *_ATTRIBUTE_FUNCTIONS)
_MAX_TREE_PATHS = 1000  # the caller's thread copies each file that `rmtree` removes
_OPENER_INDEX = 7  # among the parameters of `open`


class _Builtin:
    """Like the builtin that it replaces, it is picklable, is no method, and is in `supports_fd`."""

    def __init__(self, module_name: str, wrapper: Any, original: Any) -> None:
        update_wrapper(self, original)
        self._name = f"{module_name}:{original.__name__}"
        self._original, self._wrapper, self._get_context = original, wrapper, get_context

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (interceptor := self._get_context().interceptor) is None:
            return self._original(*args, **kwargs)
        if args[_OPENER_INDEX:] or any(
            kwargs.get(key) is not None for key in _UNSUPPORTED_PARAMETERS
        ):
            return self._original(*args, **kwargs)
        return self._wrapper(interceptor, self._original, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._name,)

    def __eq__(self, other: object) -> bool:
        return (other._original if type(other) is _Builtin else other) is self._original

    def __hash__(self) -> int:
        return hash(self._original)


registry.register({_Builtin: TypeHandler(copy=share_original)})


def _resolve_path(path: Any, function_name: str) -> str | None:
    """Return None for a descriptor or an invalid path, which the original function handles."""
    with suppress(TypeError, ValueError, OSError):
        directory, name = os.path.split(text := os.fsdecode(path))
        if function_name in _LINK_FUNCTIONS and name not in ("", os.curdir, os.pardir):
            return os.path.join(os.path.realpath(directory), name)
        return os.path.realpath(text) if text else None
    return None


def _is_supported(path: str, function_name: str) -> bool:
    """Links, devices and pipes are not, nor is renaming a directory."""
    try:
        mode = os.lstat(path).st_mode
    except OSError, ValueError:
        return "\0" not in path
    return stat.S_ISREG(mode) or (stat.S_ISDIR(mode) and function_name in _DIRECTORY_FUNCTIONS)


def _is_log(path: Path, mode: str) -> bool:
    return "a" in mode and (".log" in path.suffixes or path.parent.name in ("log", "logs"))


def _is_logging() -> bool:
    module_names = (frame.f_globals.get("__name__") for frame in iterate_function_frames())
    return any(name in ("logging", "logging.handlers") for name in module_names)


class _PathCall:
    """One call of a patched function. `paths` has its leading arguments, resolved."""

    def __init__(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._original, self._args, self._kwargs = original, list(args), kwargs.copy()
        self.name, self.mode = original.__name__, _get_mode(original, args, kwargs)
        names = _PATH_PARAMETERS.get(self.name, ("path",))
        while len(self._args) < len(names) and names[len(self._args)] in kwargs:
            self._args.append(self._kwargs.pop(names[len(self._args)]))
        requested_paths = [*self._args, None, None][: len(names)]
        self.paths: list[Any] = [_resolve_path(path, self.name) for path in requested_paths]

    def send(self, changes: FileChanges, paths: list[str], initial_state: Any = None) -> Any:
        """Call the function on the copies of `paths`. Its result or error names the originals."""
        requested_paths = {}
        for index, path in enumerate(self.paths):
            is_path = path in paths and not isinstance(self._args[index], int)
            if is_path and (copy_path := changes.prepare_path(path, initial_state)):
                requested_paths[copy_path] = os.fspath(self._args[index])
                self._args[index] = copy_path
                if self.name in ("open", "rename", "replace", "touch"):
                    is_discarded = index > 0 or "w" in self.mode
                    cast(Overlay, changes).check_content(path, is_discarded=is_discarded)
                elif self.name == "rmdir" and cast(Overlay, changes).list_directory(path):
                    code = errno.ENOTEMPTY
                    raise OSError(code, os.strerror(code), requested_paths[copy_path])
        try:
            result = self._original(*self._args, **self._kwargs)
        except OSError as error:
            for name in ("filename", "filename2") if requested_paths else ():
                if getattr(error, name) in requested_paths:
                    setattr(error, name, requested_paths[getattr(error, name)])
            raise
        if requested_paths and self.name == "open":
            get_raw_stream(result).name = requested_paths[self._args[0]]
        return result


def _is_exempt(interceptor: Interceptor, path: str) -> bool:
    return is_own_temporary_path(interceptor, path) or interceptor.allowlist.covers_path(path)


def _select_tracked_paths(interceptor: Interceptor, call: _PathCall) -> list[str]:
    """Return none for an unsupported call. Attributes may change only on a tracked path."""
    if not all(path and _is_supported(path, call.name) for path in call.paths):
        return []
    paths = [path for path in call.paths if not _is_exempt(interceptor, path)]
    if call.name in _ATTRIBUTE_FUNCTIONS:
        return [path for path in paths if path in get_changes(interceptor).initial_states]
    return paths


def _is_tracking(interceptor: Interceptor) -> bool:
    """Lazy initialization is left to `audit`, since live code would rely on its private changes."""
    if isinstance(interceptor, Recorder):
        return interceptor.is_active() and not is_import_or_finalizer()
    return is_guarded(interceptor) and not find_initializer(cast(ShadowRun, get_context().shadow))


def _change_path(interceptor: Interceptor, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _is_tracking(interceptor):
        with suppress_instrumentation():
            call = _PathCall(original, args, kwargs)
            if call.name in _ATTRIBUTE_FUNCTIONS and args and isinstance(args[0], int):
                call.paths = [get_changes(interceptor).resolve_descriptor(args[0])]
            if paths := _select_tracked_paths(interceptor, call):
                changes = get_changes(interceptor)
                if _is_log(Path(paths[0]), call.mode) or _is_logging():
                    return call.send(changes, paths, {} if call.name == "open" else None)
                if call.name in _REMOVAL_FUNCTIONS and isinstance(changes, RecordedChanges):
                    changes.record_listing(paths[0])
                result = call.send(changes, paths)
                changes.compares_permissions |= call.name.endswith("chmod")
                changes.add_changed_paths(paths)
                if call.name == "open":
                    changes.open_files.add(result)
                return result
    return original(*args, **kwargs)


def _prepare_tree(recorder: Recorder, root: str) -> list[str]:
    """Record the initial state of `root` and of each path below it. Returns those paths."""
    children = () if os.path.islink(root) else islice(Path(root).rglob("*"), _MAX_TREE_PATHS)
    paths = [path for path in (root, *map(str, children)) if not _is_exempt(recorder, path)]
    if len(paths) > _MAX_TREE_PATHS or not all(_is_supported(path, "rmdir") for path in paths):
        raise create_content_error(f"tree with a link, or with more than {_MAX_TREE_PATHS} paths")
    changes = cast(RecordedChanges, get_changes(recorder))
    for path in paths:
        changes.record_listing(path)
        changes.prepare_path(path)
    return paths


def _remove_tree(interceptor: Any, original: Any, path: Any, dir_fd: Any, onexc: Any) -> Any:
    """`rmtree` uses `dir_fd`, which is not tracked. A shadow runs its path-based implementation."""
    if dir_fd is not None or not _is_tracking(interceptor):
        return original(path, dir_fd, onexc)
    with suppress_instrumentation():
        if (root := _resolve_path(path, "rmdir")) is None or _is_exempt(interceptor, root):
            return original(path, dir_fd, onexc)
        if isinstance(interceptor, Recorder):
            paths = interceptor.record_value(_prepare_tree, interceptor, root) or []
            try:
                return original(path, dir_fd, onexc)
            finally:
                removed_paths = [item for item in paths if not os.path.lexists(item)]
                get_changes(interceptor).add_changed_paths(removed_paths)
    return vars(shutil)["_rmtree_unsafe"](path, dir_fd, onexc)


def _lock_file(interceptor: Interceptor, original: Any, file: Any, /, *args: Any) -> Any:
    """A shadow's lock would delay live code, so it is skipped unless `allow` lists the file."""
    if is_guarded(interceptor):
        path = get_descriptor_path(file if isinstance(file, int) else file.fileno())
        if not interceptor.allowlist.covers_path(path):
            return None
    return original(file, *args)


def _find_overlay(interceptor: Interceptor) -> Overlay | None:
    is_shadow = interceptor.is_replaying and is_isolated()
    return cast(Overlay, get_changes(interceptor)) if is_shadow else None


def _read_path(interceptor: Interceptor, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A locked file is copied too, since closing the real one would release the lock."""
    is_open = original.__name__ == "open"
    if (overlay := _find_overlay(interceptor)) and (is_open or overlay.get_paths()):
        with suppress_instrumentation():
            call = _PathCall(original, args, kwargs)
            if (path := call.paths[0]) in overlay.get_paths() or (
                is_open and path and is_locked(path) and not _is_exempt(interceptor, path)
            ):
                return call.send(overlay, call.paths)
    return original(*args, **kwargs)


def _get_mode(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    mode = args[1] if len(args) > 1 else kwargs.get("mode")
    return mode if function.__name__ == "open" and isinstance(mode, str) else "r"


def _open_path(interceptor: Interceptor, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_read = set(_get_mode(original, args, kwargs)).isdisjoint("wxa+")
    return (_read_path if is_read else _change_path)(interceptor, original, *args, **kwargs)


class _Entry:
    """An `os.DirEntry` whose methods read through the overlay."""

    def __init__(self, directory: Any, name: Any) -> None:
        self.name, self.path = name, os.path.join(directory, name)
        path = Path(os.fsdecode(self.path))
        self.is_dir, self.is_file, self.stat = path.is_dir, path.is_file, path.stat
        self.is_symlink, self.is_junction = path.is_symlink, path.is_junction

    def __fspath__(self) -> Any:
        return self.path


class _Entries(Iterator[_Entry]):
    """The result of `os.scandir`."""

    def __init__(self, entries: list[_Entry]) -> None:
        self._iterator = iter(entries)

    def __next__(self) -> _Entry:
        return next(self._iterator)

    def __enter__(self) -> Self:
        return self

    def close(self, *_: object) -> None:
        pass

    __exit__ = close


def _list_directory(interceptor: Interceptor, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    requested = (args[0] if args else kwargs.get("path")) or os.curdir
    if isinstance(interceptor, Recorder) and interceptor.is_active():
        with suppress_instrumentation():
            interceptor.get_state(ListedDirectories).add(_resolve_path(requested, "listdir"))
    if not ((overlay := _find_overlay(interceptor)) and (paths := overlay.get_paths())):
        return original(*args, **kwargs)
    with suppress_instrumentation():
        directory = _resolve_path(requested, "listdir")
        if directory is None or directory not in {*paths, *map(os.path.dirname, paths)}:
            return original(*args, **kwargs)
        _PathCall(os.listdir, (requested,), {}).send(overlay, [directory])  # raises if it is absent
        convert = os.fsencode if isinstance(requested, bytes) else str
        names = list(map(convert, overlay.list_directory(directory)))
    if original.__name__ == "listdir":
        return names
    return _Entries([_Entry(requested, name) for name in names])


def _declare_patch(module_name: str, names: str, wrapper: Any, is_required: bool = True) -> Patch:
    def create_replacement(original: Any) -> _Builtin:
        is_rebound = type(original) is _Builtin  # as `builtins.open` is, by the patch of `io.open`
        return original if is_rebound else _Builtin(module_name, wrapper, original)

    return Patch(
        module_name, names, create_replacement, is_required=is_required, rebinds_imports=True
    )


INTEGRATION = Integration(
    private_names={"shutil": "_rmtree_unsafe"},
    patches=[
        intercept("shutil", "_rmtree_impl", _remove_tree),
        intercept("pathlib:Path", "touch", _change_path),
        _declare_patch("fcntl", "flock lockf", _lock_file),
        _declare_patch("os", "chmod fchmod mkdir remove rename replace rmdir", _change_path),
        _declare_patch("os", "unlink utime", _change_path),
        _declare_patch("os", "access lstat stat", _read_path),
        _declare_patch("os", "listxattr", _read_path, is_required=False),
        _declare_patch("os", "listdir scandir", _list_directory),
        _declare_patch("io", "open", _open_path),
        _declare_patch("builtins", "open", _open_path),
    ],
)
