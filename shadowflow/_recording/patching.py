"""Patches as data. Declaring one changes nothing; an `Integration` applies it."""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass
from inspect import getattr_static
from types import FunctionType, ModuleType
from typing import Any

from .._context import get_context
from .recorder import Recorder
from .replayer import Replayer

_MISSING = sentinel("_MISSING")
_BUILTIN_MODULES = frozenset({"_io", "nt", "posix"})  # these keep the original functions


def resolve_owner(owner: str) -> Any:
    """Return the object named by `module` or `module:Class`. The module is already imported."""
    module_name, _, path = owner.partition(":")
    return functools.reduce(getattr, filter(None, path.split(".")), sys.modules[module_name])


@dataclass(frozen=True, eq=False)
class Patch:
    """Replaces attributes of a class or a module.

    Attributes:
        owner: `module` or `module:Class`. The patch is applied once the module is imported.
        names: The attributes, separated by spaces.
        create_replacement: Takes the original, such as a function or a `property`.
        is_required: If False, a missing attribute is skipped.
        is_new: The attribute need not exist on the class, and its original is then None.
        includes_subclasses: Also patch the overrides in every present and future subclass.
        rebinds_imports: Also replace the original in the globals of every imported module, where
            a statement such as `from os import remove` has bound it.
    """

    owner: str
    names: str
    create_replacement: Callable[[Any], Any]
    _: KW_ONLY
    is_required: bool = True
    is_new: bool = False
    includes_subclasses: bool = False
    rebinds_imports: bool = False

    def apply(self, owner: Any, undo_stack: ExitStack) -> None:
        originals: list[object] = []
        replacements: list[object] = []

        def patch_owner(target: Any) -> None:
            for name in self.names.split():
                lookup = getattr_static if isinstance(target, type) else getattr
                original = lookup(target, name, None)
                is_inherited_patch = any(original is item is not None for item in replacements)
                if (original is not None or self.is_new) and not is_inherited_patch:
                    originals.append(original)
                    replacements.append(self.create_replacement(original))
                    _replace_attribute(target, name, replacements[-1], undo_stack)
            for subclass in type.__subclasses__(target) if self.includes_subclasses else ():
                patch_owner(subclass)

        patch_owner(owner)
        if self.includes_subclasses:
            _watch_subclasses(owner, patch_owner, undo_stack)
        if self.rebinds_imports:
            _rebind_globals(originals, replacements)
            undo_stack.callback(_rebind_globals, replacements, originals)


@dataclass(frozen=True, eq=False)
class Hook:
    """Uses a library's own extension point, such as a signal, where a `Patch` is not needed.

    `install` and `uninstall` take the object that `owner` names.
    """

    owner: str
    install: Callable[[Any], object]
    uninstall: Callable[[Any], object] | None = None

    def apply(self, owner: Any, undo_stack: ExitStack) -> None:
        self.install(owner)
        if self.uninstall:
            undo_stack.callback(self.uninstall, owner)


def _replace_attribute(owner: Any, name: str, replacement: Any, undo_stack: ExitStack) -> None:
    original = vars(owner).get(name, _MISSING)

    def restore_attribute() -> None:
        if vars(owner).get(name) is replacement:  # otherwise another library has patched it since
            delattr(owner, name) if original is _MISSING else setattr(owner, name, original)

    if hasattr(type(replacement), "__set_name__"):
        replacement.__set_name__(owner, name)
    setattr(owner, name, replacement)
    undo_stack.callback(restore_attribute)


def _rebind_globals(old_values: list[object], new_values: list[object]) -> None:
    values_by_id = dict(zip(map(id, old_values), new_values, strict=True))
    for module_name, module in sys.modules.copy().items():
        # `vars` would load a lazy module, whose type is a subclass.
        if type(module) is ModuleType and module_name not in _BUILTIN_MODULES:
            for name, value in vars(module).copy().items():
                if id(value) in values_by_id:
                    vars(module)[name] = values_by_id[id(value)]


def _watch_subclasses(base: type, callback: Callable[[type], None], undo_stack: ExitStack) -> None:
    previous = vars(base).get("__init_subclass__")

    def init_subclass(cls: Any, /, **options: Any) -> None:
        initialize = previous.__get__(None, cls) if previous else super(base, cls).__init_subclass__  # type: ignore[arg-type]
        initialize(**options)
        callback(cls)

    _replace_attribute(base, "__init_subclass__", classmethod(init_subclass), undo_stack)


def wrap_function(
    original: Any,
    record: Callable[..., Any] | None,
    replay: Callable[..., Any] | None,
) -> Any:
    """Return the replacement for `original` that `intercept` describes."""
    if type(original) in (classmethod, staticmethod):
        return type(original)(wrap_function(original.__func__, record, replay))
    wrappers = {Recorder: record, Replayer: replay}

    @functools.wraps(original)
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        interceptor = get_context().interceptor
        if interceptor is None or (wrapper := wrappers[type(interceptor)]) is None:
            return original(*args, **kwargs)
        return wrapper(interceptor, original, *args, **kwargs)

    return intercepted


def intercept(
    owner: str,
    names: str,
    wrapper: Callable[..., Any] | None = None,
    *,
    record: Callable[..., Any] | None = None,
    replay: Callable[..., Any] | None = None,
    **options: bool,
) -> Patch:
    """Declare a `Patch` that calls `wrapper(interceptor, original, *args, **kwargs)`.

    `record` applies only under a `Recorder`, and `replay` only under a `Replayer`. Where no wrapper
    applies, the original is called.
    """
    wrap = functools.partial(wrap_function, record=record or wrapper, replay=replay or wrapper)
    return Patch(owner, names, wrap, **options)


def intercept_in_place(module_name: str, name: str, wrapper: Callable[..., Any]) -> Hook:
    """Like `intercept`, but the function, which has no parameters, keeps its identity.

    That matters for a field's default, which Django compares with the one in a migration.
    """
    originals: dict[Any, Any] = {}

    def replace_code(module: Any) -> None:
        function: Any = getattr(module, name)
        if type(function) is FunctionType and not function.__closure__:  # else a test replaced it
            original = FunctionType(function.__code__, function.__globals__)
            intercepted = wrap_function(original, wrapper, wrapper)

            def call_intercepted(*, _intercepted: Any = intercepted) -> Any:
                return _intercepted()

            originals[function] = function.__code__
            function.__kwdefaults__ = call_intercepted.__kwdefaults__
            function.__code__ = call_intercepted.__code__

    def restore_code(_module: Any) -> None:
        while originals:
            function, code = originals.popitem()
            function.__code__, function.__kwdefaults__ = code, None

    return Hook(module_name, replace_code, restore_code)


class _AttributeProxy:
    def __init__(self, wrapped: object) -> None:
        self.__wrapped__ = wrapped

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)


def intercept_module_attribute(module_name: str, path: str, wrapper: Callable[..., Any]) -> Patch:
    """Like `intercept`, for only the calls of `path`, such as `os.urandom`, in one module."""
    variable, attribute = path.split(".")

    def create_proxy(original: object) -> object:
        def call_original(*args: Any, **kwargs: Any) -> Any:
            return getattr(original, attribute)(*args, **kwargs)  # which a test may have patched

        proxy = _AttributeProxy(original)
        setattr(proxy, attribute, wrap_function(call_original, wrapper, wrapper))
        return proxy

    return Patch(module_name, variable, create_proxy)
