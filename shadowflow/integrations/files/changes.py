"""Tracks the paths that one function changes: real ones, or those of a shadow's overlay."""

import os
import shutil
import stat
import tempfile
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast
from weakref import WeakSet

from ..._context import ShadowRun, get_context, suppress_instrumentation
from ..._recording.channel import Interaction
from ..._recording.guards.audit import get_descriptor_path, get_temporary_directory
from ..._recording.interceptor import Interceptor
from ..._recording.recorder import Recorder
from ..._recording.replayer import Replayer
from ..._values.paths import UnreadableError
from .channel import FILES
from .content import capture_content, open_content
from .locks import LockSafeDescriptor

type FileState = dict[str, Any]
"""Empty if a path does not exist. Otherwise `permissions`, `mtime`, and a file's `content`."""


def read_state(path: str) -> FileState:
    try:
        status = os.stat(path)
    except OSError:
        return {}
    state: FileState = {"permissions": stat.S_IMODE(status.st_mode), "mtime": status.st_mtime_ns}
    if not stat.S_ISDIR(status.st_mode):
        descriptor = LockSafeDescriptor(path)
        with open(descriptor.number, "rb", buffering=0, closefd=False) as file:
            state["content"] = capture_content(file)
    return state


class ListedDirectories(set[str | None]):
    """Those that the serving function has listed since their order was last recorded."""


class FileChanges:
    """Its methods take resolved paths, and run with instrumentation suppressed.

    Attributes:
        initial_states: Of each path that the function has tried to change.
        changed_paths: Those whose final states are compared.
        saved_paths: Those that a Django storage has created, which is compared separately.
        open_files: Those that the function opened for writing. They may have buffered data.
        compares_permissions: The function has called `chmod`.
    """

    compares_permissions = False

    def __init__(self) -> None:
        self.initial_states: dict[str, FileState] = {}
        self.changed_paths: set[str] = set()
        self.saved_paths: set[str] = set()
        self.open_files: WeakSet[Any] = WeakSet()

    @cached_property
    def _root(self) -> str:
        """The prefix that converts a path to the one that is really changed."""
        return ""

    def resolve_descriptor(self, number: int) -> str | None:
        """Return None if a shadow's descriptor refers to a real file."""
        path = get_descriptor_path(number)
        return path.removeprefix(self._root) if path.startswith(self._root) else None

    def add_changed_paths(self, paths: list[str]) -> None:
        directory = get_temporary_directory()
        self.changed_paths |= {path for path in paths if Path(path).parent != directory}

    def prepare_path(self, path: str, initial_state: FileState | None = None) -> str | None:
        """Call this before `path` changes. Returns the path to use instead, if there is one."""
        raise NotImplementedError

    def _read_final_states(self) -> dict[str, FileState]:
        """Omit a path that was created and then removed, such as the source of a rename."""
        with suppress_instrumentation():
            for file in self.open_files.copy():
                with suppress(ValueError):  # it is closed or detached
                    file.flush()
            states = {path: read_state(self._root + path) for path in self.changed_paths.copy()}
        for state in states.values():
            if not self.compares_permissions:
                state.pop("permissions", None)
        return {
            path: state
            for path, state in states.items()
            if state or self.initial_states[path] or path in self.saved_paths
        }


class RecordedChanges(FileChanges):
    """The serving function's. Its errors only mark the recording as incomplete."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder, self._recorders = recorder, recorder.get_active_interceptors()
        self._final_request: dict[str, Any] = {}
        recorder.finish_callbacks += (self._record_final_states,)

    def _add_request(self, request: dict[str, Any]) -> None:
        for recorder in self._recorders:
            recorder.interactions.append(Interaction(FILES, request))

    def prepare_path(self, path: str, initial_state: FileState | None = None) -> None:
        if path not in self.initial_states:
            if (state := initial_state) is None:
                state = self._recorder.record_value(read_state, path)
            self.initial_states[path] = state
            self._add_request({"action": "initial", "path": path, "state": state})

    def record_listing(self, removed_path: str) -> None:
        """Call this before a removal, after which the directory's order could not be read."""
        directories = self._recorder.get_state(ListedDirectories)
        if (directory := os.path.dirname(removed_path)) in directories:
            directories.discard(directory)
            with suppress(OSError):
                names = self._recorder.record_value("/".join, os.listdir(directory))
                self._add_request({"action": "listing", "path": directory, "names": names})

    def _record_final_states(self) -> None:
        """It runs again after a commit callback or a thread, and then updates its request."""
        states = self._recorder.record_value(self._read_final_states)
        if not self._final_request:
            self._add_request(self._final_request)
        self._final_request.update(action="final", states=states)


class Overlay(FileChanges):
    """A shadow's. It has a private copy, in a temporary directory, of each path that it changes."""

    def __init__(self, replayer: Replayer) -> None:
        super().__init__()
        self._content_errors: dict[str, UnreadableError] = {}  # for the copies that lack content
        self._replayer = replayer
        self._recorded_states: dict[str, FileState] = {}
        self._listings: dict[str, list[list[str]]] = {}
        for interaction in replayer.recording.interactions:
            match interaction.request if interaction.channel is FILES else None:
                case {"action": "initial", "path": path, "state": state}:
                    self._recorded_states.setdefault(path, state)
                case {"action": "listing", "path": path, "names": names}:
                    self._listings.setdefault(path, []).append(names.split("/"))
        replayer.finish_callbacks += (self._report_final_states,)

    @cached_property
    def _root(self) -> str:
        root = os.path.realpath(tempfile.mkdtemp(prefix="shadowflow-"))
        cast(ShadowRun, get_context().shadow).cleanup_callbacks.append(partial(_remove_tree, root))
        return root

    def get_paths(self) -> set[str]:
        """Return the paths whose real state may differ from the one that the shadow must see."""
        return self._recorded_states.keys() | self.initial_states.keys()

    def prepare_path(self, path: str, initial_state: FileState | None = None) -> str:
        copy_path = self._root + path
        if path not in self.initial_states and path != os.sep:
            state = self._recorded_states.get(path, initial_state)
            state = read_state(path) if state is None else state
            self.prepare_path(os.path.dirname(path))
            if "content" in state:
                self.write_file(path, state["content"])
                os.chmod(copy_path, state["permissions"] | stat.S_IRUSR)
            elif state:
                os.makedirs(copy_path, exist_ok=True)
            if state:
                os.utime(copy_path, ns=(state["mtime"],) * 2)
            self.initial_states[path] = state
        return copy_path

    def list_directory(self, directory: str) -> list[str]:
        """Return the names that the shadow sees, in the order that the serving function saw."""
        entries = dict.fromkeys(os.listdir(directory) if os.path.isdir(directory) else (), True)
        for path in self.get_paths():
            if os.path.dirname(path) == directory != path:
                entries[os.path.basename(path)] = os.path.exists(self.prepare_path(path))
        names = {name for name, exists in entries.items() if exists}
        listing = next(filter(names.issubset, self._listings.get(directory, ())), entries)
        return [name for name in listing if name in names]

    def write_file(self, path: str, content: Any) -> None:
        os.makedirs(os.path.dirname(self._root + path), exist_ok=True)
        with open(self._root + path, "wb") as file:
            self._content_errors.pop(path, None)
            try:
                shutil.copyfileobj(open_content(content), file)
            except UnreadableError as error:  # which matters only if the shadow reads the file
                self._content_errors[path] = error
                file.truncate(content.size)

    def check_content(self, path: str, *, is_discarded: bool) -> None:
        """Call this before the content of `path` is used, or else truncated or deleted."""
        if (error := self._content_errors.pop(path, None)) and not is_discarded:
            self._replayer.abort_replay(error)

    def _report_final_states(self) -> None:
        if self.changed_paths:
            request = {"action": "final", "states": self._read_final_states()}
            self._replayer.writes += FILES.get_writes(request) or ()


def _remove_tree(path: str) -> None:
    with suppress_instrumentation():
        shutil.rmtree(path)


def get_changes(interceptor: Interceptor) -> FileChanges:
    if type(interceptor) is Replayer:  # a result's lazy parts see what the function wrote
        replayer = interceptor.previous or interceptor
        return replayer.get_state(Overlay, replayer)
    return interceptor.get_state(RecordedChanges, interceptor)
