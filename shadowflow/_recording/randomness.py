"""Patches the sources of `random`, `secrets` and `uuid`, so that a shadow's draws are replayed."""

import random
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import FrameType, MethodType
from typing import Any

from .._application import is_application_namespace
from .._context import Mode, ShadowRun, get_context
from .._runtime.imports import is_import_or_finalizer
from .clock import is_current_time
from .guards.initialization import may_initialize
from .guards.ownership import is_isolated
from .interceptor import Interceptor
from .nondeterminism import APPLICATION, Draws, draw_value
from .patching import Patch, intercept

type Wrapper = Callable[..., Any]

_GENERATOR_MODULES = frozenset({"random", "secrets", "uuid", __name__, Patch.__module__})
_TRACERS = frozenset({"ddtrace", "opentelemetry", "sentry_sdk"})  # their ids must stay unique
# These draw on the application's behalf, such as for a field's default.
_FRAMEWORKS = frozenset({"django", "flask", "pydantic", "shadowflow", "sqlalchemy", "werkzeug"})
# These keep a part of a draw in the process. Their results are replayed instead.
_STATEFUL_FUNCTIONS = frozenset({"gauss", "uuid7", "_uuid7_get_counter_and_tail"})

_consumers: dict[str, str] = {}  # by module name


class _ShadowRandom(random.Random):
    """What a shadow draws from, seeds and saves, in place of the module's generator."""

    is_seeded = False


class _LastCaller:
    """Caches `may_initialize` for a loop of draws."""

    location: object = None
    is_initializing = False


def _is_initializing(shadow: ShadowRun, frame: FrameType) -> bool:
    last_caller, location = shadow.get_state(_LastCaller), (frame, frame.f_lasti)
    if last_caller.location != location:
        last_caller.is_initializing = may_initialize(shadow, frame)
        last_caller.location = location
    return last_caller.is_initializing


def _draw(interceptor: Interceptor, source: str, generate: Callable[[], Any]) -> Any:
    """Replay a value, unless it could reach live code or a server."""
    frame, context = sys._getframe(1), get_context()
    while (name := str(frame.f_globals.get("__name__"))) in _GENERATOR_MODULES and frame.f_back:
        if frame.f_code.co_name in _STATEFUL_FUNCTIONS and source != "uuid7":
            return generate()
        frame = frame.f_back
    if (consumer := _consumers.get(name)) is None:
        package = name.partition(".")[0]
        is_application = package in _FRAMEWORKS or is_application_namespace(frame.f_globals)
        consumer = _consumers[name] = APPLICATION if is_application else package
    if consumer in _TRACERS or is_import_or_finalizer():
        return generate()
    if context.shadow and (
        context.mode is not Mode.SHADOW or _is_initializing(context.shadow, frame)
    ):
        return generate()
    return draw_value(interceptor, source, generate, consumer)


def _draw_from_system(interceptor: Interceptor, original: Any, *args: Any) -> Any:
    return _draw(interceptor, f"{original.__name__}{args}", partial(original, *args))


def _draw_from_module(interceptor: Interceptor, method: Any, *args: Any, **kwargs: Any) -> Any:
    """Once a function has seeded the generator, its values depend on the seed and not on chance."""
    source = f"{method.__name__}{args}{kwargs or ''}"
    if not interceptor.is_replaying:
        is_seeded = interceptor.get_state(Draws).is_seeded
    elif (shadow := get_context().shadow) and is_isolated():
        generator = shadow.get_state(_ShadowRandom)
        method, is_seeded = getattr(generator, method.__name__), generator.is_seeded
    else:
        return method(*args, **kwargs)
    generate = partial(method, *args, **kwargs)
    return generate() if is_seeded else _draw(interceptor, source, generate)


def _seed_module(interceptor: Interceptor, method: Any, *args: Any, **kwargs: Any) -> Any:
    seed = args[0] if args else kwargs.get("a", kwargs.get("state"))
    is_seeded = not (seed is None or is_current_time(seed))
    if not interceptor.is_replaying:
        for recorder in interceptor.get_active_interceptors():
            recorder.get_state(Draws).is_seeded = is_seeded
    elif (shadow := get_context().shadow) and is_isolated():
        generator = shadow.get_state(_ShadowRandom)
        method, generator.is_seeded = getattr(generator, method.__name__), is_seeded
    return method(*args, **kwargs)


def _create_uuid(interceptor: Interceptor, original: Any, cls: type, value: int) -> Any:
    """Versions 6 and 7 contain the time. The low bits of version 6 come from its arguments."""
    if (version := value >> 76 & 0xF) in (6, 7):
        source = "uuid7" if version == 7 else f"uuid6({value % 2**48})"
        value = _draw(interceptor, source, value.__int__)
    return original(cls, value)


class _OsModule:
    """The `__self__` of the patched `os.urandom`, which makes it picklable."""

    def __reduce__(self) -> tuple[Any, ...]:
        return import_module, ("os",)

    def __deepcopy__(self, _memo: object) -> _OsModule:
        return self


def _patch_builtin(owner: str, names: str, wrapper: Wrapper) -> Patch:
    """The replacement is a bound method, so that like the original it does not bind in a class."""

    get_execution_context = get_context  # at exit, a finalizer may outlive this module's variables

    def create_method(original: Any) -> Any:
        def call(_self: object, /, *args: Any, **kwargs: Any) -> Any:
            if (interceptor := get_execution_context().interceptor) is None:
                return original(*args, **kwargs)
            return wrapper(interceptor, original, *args, **kwargs)

        call.__name__ = call.__qualname__ = name = getattr(original, "__name__", "")
        if name not in names.split():  # a test's mock, which is restored later
            return original
        call.__module__, call.__doc__ = owner.partition(":")[0], original.__doc__
        return MethodType(call, _OsModule() if owner == "os" else vars(random)["_inst"])

    return Patch(owner, names, create_method, rebinds_imports=":" not in owner)


PATCHES = [
    _patch_builtin("os", "urandom", _draw_from_system),
    # The module's other functions are methods of `_inst` that call these two.
    _patch_builtin("random:_inst", "getrandbits random", _draw_from_module),
    _patch_builtin("random", "gauss getrandbits getstate random", _draw_from_module),
    _patch_builtin("random", "seed setstate", _seed_module),
    # `uuid7` itself is not patched, since a field's default may refer to it already.
    intercept("uuid:UUID", "_from_int", _create_uuid),
    intercept("uuid", "_generate_time_safe", _draw_from_system, is_required=False),
]
