"""An audit hook, which blocks a shadow's new connections, processes and file changes.

The error is never an `OSError`: a client would treat that as a dead server, and retry or empty the
pool that live requests use.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any
lazy import fcntl
lazy import sqlite3

from ..._context import block_operation, get_context, suppress_instrumentation
from ..._errors import raise_if_interrupt
from ..._runtime.imports import is_import_or_finalizer
from ..interceptor import Interceptor
from ..patching import intercept
from .ownership import add_resource, is_guarded
from .references import UNKNOWN
from .sockets import check_connect

_DECLARE = "wrap the call in effects.reads or effects.writes"
_PROCESS = (
    f"the shadow started or signalled a process; {_DECLARE}, or list the program's path in allow"
)
_INPUT = f"the shadow read from stdin; {_DECLARE}"
_FILE = (
    f"the shadow changed a file that it did not create; {_DECLARE}, or list the directory in allow"
)
_SQLITE = (
    "the shadow opened a SQLite file directly; connect through effects.database(sqlite3.connect)"
)
_SETTING = f"the shadow changed the process's working directory or environment; {_DECLARE}"

# In the serving function these may be reads, so they do not count as unrecorded effects.
_UNTRACKED_EVENTS = (
    "builtins.",
    "fcntl.",
    "socket.",
    "sqlite3.",
    "os.chdir",
    "os.putenv",
    "os.unsetenv",
)
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_TRUNC
_HARMLESS_FILES = frozenset({os.devnull, "/dev/stdout", "/dev/stderr"})


class _TemporaryPaths(list[Path]):
    """The temporary files and directories that a function created."""


def get_temporary_directory() -> Path:
    """`tempfile.gettempdir` may write a file, and holds its lock while this hook runs for that."""
    names = tempfile._candidate_tempdir_list()  # type: ignore[attr-defined]
    return Path(os.fsdecode(tempfile.tempdir or names[0])).resolve()


def get_descriptor_path(number: int) -> str:
    """Without `/proc` the result is no file's path, so a change to it is blocked."""
    with suppress_instrumentation():
        return os.path.realpath(f"/proc/self/fd/{number}")


def _get_temporary_paths(interceptor: Interceptor) -> _TemporaryPaths:
    """A shadow's outlive its replayer: another one is active when its response is closed."""
    return (get_context().shadow or interceptor).get_state(_TemporaryPaths)


def is_own_temporary_path(interceptor: Interceptor, path: str | Path) -> bool:
    return any(map(Path(path).is_relative_to, _get_temporary_paths(interceptor)))


def _is_real_directory(path: Any) -> bool:
    with suppress_instrumentation():  # a shadow would also see those that it has created privately
        return os.path.isdir(path)


def _check_path(
    interceptor: Interceptor, path: Any, directory_fd: int | None = None, reason: str = _FILE
) -> None:
    if isinstance(path, int):
        if not os.fstat(path).st_nlink:  # an unnamed temporary file
            return
        path = get_descriptor_path(path)
    path = os.fsdecode(path)
    if directory_fd is not None and directory_fd != -1:
        path = os.path.join(get_descriptor_path(directory_fd), path)
    resolved = Path(path).resolve()
    is_owned = is_own_temporary_path(interceptor, resolved) or (
        not interceptor.is_replaying and resolved.parent == get_temporary_directory()
    )
    if not (is_owned or path in _HARMLESS_FILES or interceptor.allowlist.covers_path(path)):
        raise block_operation(reason, path)


def _check_open(interceptor: Interceptor, path: Any, _mode: object, flags: int) -> None:
    # `tempfile` opens a directory to create an unnamed file in it.
    if flags & _WRITE_FLAGS and not isinstance(path, int) and not _is_real_directory(path):
        _check_path(interceptor, path)


def _add_temporary_path(interceptor: Interceptor, path: Any) -> None:
    resolved = Path(os.fsdecode(path)).resolve()
    if resolved.is_relative_to(get_temporary_directory()):
        _get_temporary_paths(interceptor).append(resolved)


def _check_mkdir(interceptor: Interceptor, path: Any, _mode: int, directory_fd: int) -> None:
    if not _is_real_directory(path):
        _check_path(interceptor, path, directory_fd)


def _check_rename(interceptor: Interceptor, source: Any, target: Any, *directory_fds: int) -> None:
    for path, directory_fd in zip((source, target), directory_fds, strict=True):
        _check_path(interceptor, path, directory_fd)


def _check_change(interceptor: Interceptor, path: Any, *_: object) -> None:
    _check_path(interceptor, path)


def _check_truncate(interceptor: Interceptor, path: Any, _length: int) -> None:
    if not isinstance(path, int):  # a writable descriptor was checked when it was opened
        _check_path(interceptor, path)


def _check_fcntl(interceptor: Interceptor, number: int, command: int, _argument: object) -> None:
    names = "F_SETLK", "F_SETLKW", "F_OFD_SETLK", "F_OFD_SETLKW"
    if any(command == getattr(fcntl, name, None) for name in names):
        _check_path(interceptor, number)


def _check_sqlite(interceptor: Interceptor, database: Any) -> None:
    name = os.fsdecode(database)
    path, _, query = name[5:].partition("?") if name.startswith("file:") else (name, "", "")
    options = query.split("&")
    is_private = (path in ("", ":memory:") or "mode=memory" in options) and (
        "cache=shared" not in options
    )
    if not (is_private or "mode=ro" in options):
        _check_path(interceptor, name, reason=_SQLITE)


def _check_program(interceptor: Interceptor, program: Any, *_: object) -> None:
    path = shutil.which(os.fsdecode(program))
    if not (path and interceptor.allowlist.covers_path(path)):
        raise block_operation(_PROCESS, program)


def _block_process(*_: object) -> None:
    raise block_operation(_PROCESS)


def _block_setting(*_: object) -> None:
    raise block_operation(_SETTING)


def _block_input(*_: object) -> None:
    raise block_operation(_INPUT)


def check_destination(interceptor: Interceptor, destination: Any) -> None:
    """For a write from C, to a path or to a file object."""
    if destination is UNKNOWN:
        raise block_operation(_FILE)
    if isinstance(destination, str | bytes | os.PathLike):
        _check_path(interceptor, destination)


def authorize_sqlite(action: int, database: str | None, *_: object) -> int:
    """`ATTACH` opens a file without an audit event. `database` is None if it is a parameter."""
    interceptor = get_context().interceptor
    if action == sqlite3.SQLITE_ATTACH and interceptor and is_guarded(interceptor):
        _check_sqlite(interceptor, "?" if database is None else database)
    return sqlite3.SQLITE_OK


_AUDIT_CHECKS: dict[str, Callable[..., None]] = {
    "open": _check_open,
    "os.mkdir": _check_mkdir,
    "os.symlink": lambda interceptor, _source, *target: _check_path(interceptor, *target),
    "os.truncate": _check_truncate,
    "fcntl.fcntl": _check_fcntl,
    "builtins.input": _block_input,
    "socket.connect": check_connect,
    "sqlite3.connect": _check_sqlite,
    **dict.fromkeys(("tempfile.mkstemp", "tempfile.mkdtemp"), _add_temporary_path),
    **dict.fromkeys(("os.remove", "os.rmdir"), _check_path),
    **dict.fromkeys(("os.rename", "os.link"), _check_rename),
    **dict.fromkeys(("os.chmod", "os.chown", "os.utime"), _check_change),
    **dict.fromkeys(("os.setxattr", "os.removexattr", "os.chflags"), _check_change),
    **dict.fromkeys(("subprocess.Popen", "os.posix_spawn"), _check_program),
    **dict.fromkeys(("os.system", "os.exec", "os.spawn", "os.fork", "os.forkpty"), _block_process),
    **dict.fromkeys(("os.kill", "os.killpg", "os.startfile"), _block_process),
    **dict.fromkeys(("os.chdir", "os.putenv", "os.unsetenv"), _block_setting),
}
_EVENTS = frozenset({*_AUDIT_CHECKS, "socket.__new__"})


def _audit_event(event: str, args: tuple[Any, ...]) -> None:
    if event not in _EVENTS:
        return
    if event == "socket.__new__":
        with suppress(TypeError):  # the C class does not support weak references
            add_resource(args[0])
    elif interceptor := get_context().interceptor:
        if is_guarded(interceptor):
            _AUDIT_CHECKS[event](interceptor, *args)
        elif not (
            interceptor.is_replaying
            or event.startswith(_UNTRACKED_EVENTS)
            or is_import_or_finalizer()
        ):
            _track_effect(interceptor, _AUDIT_CHECKS[event], *args)


def _track_effect(interceptor: Interceptor, check: Callable[..., None], *args: Any) -> None:
    """Flag an effect that a shadow could not have, since a candidate that omits it must differ."""
    for recorder in interceptor.get_active_interceptors():
        try:
            if not recorder.allowlist.allows_everything:
                check(recorder, *args)
        except Exception as error:
            raise_if_interrupt(error)
            recorder.has_unrecorded_effects = True


@cache
def install_audit_hook() -> None:
    """Deferred to the first sampled call: the hook slows every thread, and cannot be removed."""
    with suppress(OSError):  # its first call writes a file to test the directory
        tempfile.gettempdir()
    # Under `-X lazy_imports=all`, the hook's first use of these would re-enter it by an import.
    get_context(), is_import_or_finalizer(), add_resource, suppress
    sys.addaudithook(_audit_event)


def _guard_process(interceptor: Interceptor, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if is_guarded(interceptor):
        raise block_operation(_PROCESS)
    return original(*args, **kwargs)


PATCHES = [
    # These start a process without an audit event, or submit work to a running one.
    intercept("multiprocessing.process:BaseProcess", "start", replay=_guard_process),
    intercept("concurrent.futures.process:ProcessPoolExecutor", "submit", replay=_guard_process),
]
