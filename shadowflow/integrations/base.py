"""What an integration declares: its requirements, its patches and its isolations."""

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from inspect import getattr_static
from typing import Any, Self
lazy from importlib import metadata

from .._context import ShadowRun
from .._recording.patching import Hook, Patch, resolve_owner
from .._runtime.executor import get_unpatched
from .._values.copy.copier import Copier
from .web.routes import RequestTarget

type CommitCallbackFactory = Callable[[], Callable[[], None]]

_install_lock = get_unpatched("RLock")()


class IntegrationError(ImportError):
    """An integration cannot be installed. The message contains no application data."""


class Isolation:
    """Separates one shadow from a framework's request-local state."""

    can_replay_rollback = False  # whether `finish_call` honors `ShadowRun.is_rolled_back`

    @classmethod
    def capture(cls, copier: Copier) -> Self | None:
        """Copy what the shadow needs. Called on the caller's thread, before the serving function.

        A shadow may be the first to import the library, so a patch must not depend on
        `isolate_shadow` having run.
        """
        return cls()

    @classmethod
    def capture_late(cls, copier: Copier) -> Self | None:
        """Replaces `capture`, after a function that was the first to import the library."""
        return cls.capture(copier)

    @staticmethod
    def find_request(args: Sequence[object]) -> RequestTarget | None:
        """Return the HTTP request that the caller is handling. `args` are the call's."""
        return None

    def defer_until_commit(self, create_callback: CommitCallbackFactory) -> bool:
        """If the shadow must wait for a commit, schedule `create_callback()` and return True.

        Discarding the callback uncalled means a rollback, so no frame may hold it in a variable.
        """
        return False

    def isolate_shadow(self, shadow: ShadowRun) -> AbstractContextManager[object]:
        """Return the context manager that the shadow runs in."""
        raise NotImplementedError

    def finish_call(self) -> None:
        """In the shadow, right after its function: do what would follow it, such as a commit."""

    def get_changes(self, *, is_live: bool) -> dict[str, object]:
        """Return what the function changed without I/O, by its name under `@`.

        Called after the serving function (`is_live`), and after the shadow's function.
        """
        return {}

    def serialize_request(self) -> dict[str, Any] | None:
        """Return the request for a case, unless it is an argument. It excludes credentials."""
        return None

    @staticmethod
    def isolate_logging() -> AbstractContextManager[object] | None:
        """Return a context manager for our log calls, if a logger could reach the live request."""
        return None

    def isolate_hooks(self) -> AbstractContextManager[object]:
        """Return a context manager for hooks: they may write, but not through the request."""
        return nullcontext()


def _find_version(distribution: str) -> str | None:
    """A library without metadata, such as a vendored one, is verified by its names alone."""
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _parse_version(version: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", version)))


def _has_attribute(owner: Any, name: str) -> bool:
    """For a class, this includes the attributes that its methods assign to `self`."""
    if not isinstance(owner, type):
        return hasattr(owner, name)
    return getattr_static(owner, name, _has_attribute) is not _has_attribute or any(
        name in vars(base).get("__static_attributes__", ()) for base in owner.__mro__
    )


def _get_module_name(owner: str) -> str:
    return owner.partition(":")[0]


@dataclass(eq=False, kw_only=True)
class Integration:
    """Support for one library. Each declaration takes effect when its module is imported.

    Attributes:
        minimum_versions: The oldest supported version of each distribution that is imported.
        private_names: The attributes to verify, separated by spaces, for each `module` or
            `module:Class`. It lists every undocumented one that is not the target of a patch.
        patches: Applied in order.
        isolations: Entered in order, by every shadow.
    """

    minimum_versions: Mapping[str, str] = frozendict()
    private_names: Mapping[str, str] = frozendict()
    patches: Sequence[Patch | Hook] = ()
    isolations: Sequence[type[Isolation]] = ()
    _undo_stacks: dict[Patch | Hook, ExitStack] = field(default_factory=dict, init=False)
    _verified_distributions: set[str] = field(default_factory=set, init=False)

    def get_module_names(self) -> list[str]:
        owners = [*self.private_names, *(patch.owner for patch in self.patches)]
        return list(dict.fromkeys(map(_get_module_name, owners)))

    def get_required_names(self) -> list[tuple[str, str]]:
        """Return the owner and the name of each attribute that must exist."""
        groups = list(self.private_names.items())
        for patch in self.patches:
            if isinstance(patch, Patch) and patch.is_required and not patch.is_new:
                groups.append((patch.owner, patch.names))
        return [(owner, name) for owner, names in groups for name in names.split()]

    def verify_versions(self) -> None:
        for distribution, minimum in self.minimum_versions.items():
            is_imported = distribution.lower().replace("-", "_") in sys.modules
            if is_imported and distribution not in self._verified_distributions:
                version = _find_version(distribution)
                if version and _parse_version(version) < _parse_version(minimum):
                    raise IntegrationError(f"{distribution} {version} is older than {minimum}")
                self._verified_distributions.add(distribution)

    def install(self, module_name: str) -> None:
        """Verify and apply the declarations for one imported module. It is idempotent."""
        self.verify_versions()
        for owner, name in self.get_required_names():
            if _get_module_name(owner) == module_name:
                try:
                    exists = _has_attribute(resolve_owner(owner), name)
                except AttributeError:
                    exists = False
                if not exists:
                    raise IntegrationError(f"{owner.replace(':', '.')}.{name} does not exist")
        for patch in self.patches:
            if _get_module_name(patch.owner) == module_name:
                self._apply_patch(patch, resolve_owner(patch.owner))

    def _apply_patch(self, patch: Patch | Hook, owner: Any) -> None:
        with _install_lock:
            if patch not in self._undo_stacks:
                undo_stack = self._undo_stacks[patch] = ExitStack()
                try:
                    patch.apply(owner, undo_stack)
                except BaseException:
                    self._undo_stacks.pop(patch).close()
                    raise

    def uninstall(self) -> None:
        with _install_lock:
            while self._undo_stacks:
                self._undo_stacks.popitem()[1].close()
