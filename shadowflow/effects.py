"""Declare the reads and writes that shadowflow does not intercept itself: gRPC, Kafka, files."""

import dis
import functools
import inspect
import zlib
from annotationlib import Format
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import PurePath
from typing import Any, overload
from weakref import ref

from ._context import get_context, use_state
from ._experiment.arguments import get_bindings
from ._recording.channel import Channel, MatchedWrite, NoResponseError, UncomparedChannel, Write
from ._recording.interceptor import Interceptor
from ._recording.redaction import contains_credential, is_credential_name
from ._recording.replayer import Replayer
from ._validation import require_type
from ._values.introspection import get_slots, get_stored_attributes
from ._values.paths import declare_field_names
from ._values.snapshot.data_only import DataWalker
from .integrations.client_calls import DeclaredRead
lazy from .integrations.sql.connector import Connector

__all__ = ["database", "reads", "writes"]


def _extract_data(arguments: dict[str, object]) -> object:
    """A client object among the arguments is not part of the request."""
    walker = DataWalker((), compare_classes=True)
    tree = walker.read(arguments, None)
    walker.finish()
    return tree


class _ReadChannel(UncomparedChannel):
    """A request is the function's full name, its arguments, and whether it returns a value.

    A write with a `name` has that first, and the function's identity as a fourth item.
    """

    name = "reads"
    is_ordered = True

    def get_identity(self, request: Any) -> object:
        return request[0], _extract_data(request[1])


class _WriteChannel(_ReadChannel):
    name = "calls"

    def get_writes(self, request: Any) -> Sequence[Write]:
        full_name, arguments, *_ = request
        content = _extract_data({**arguments, "__qualname__": full_name})
        return [Write(("calls", full_name.rpartition(".")[2]), content, full_name)]

    def build_response(self, request: Any, matches: Sequence[MatchedWrite | None]) -> Any:
        if request[2] and not matches[0]:
            raise NoResponseError
        return matches[0].interaction.response if matches[0] else None


_READ_CHANNEL, _WRITE_CHANNEL = _ReadChannel(), _WriteChannel()
declare_field_names(["__qualname__"])


def _may_return_value(function: Callable[..., object], signature: inspect.Signature) -> bool:
    """False if `function` is annotated `-> None`, or if every `return` in it is bare."""
    if signature.return_annotation in (None, "None") and not isinstance(function, type):
        return False
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or code.co_flags & inspect.CO_GENERATOR:
        return True
    for load, instruction in pairwise(dis.get_instructions(code)):
        loads_none = load.opname.startswith(("LOAD_CONST", "LOAD_COMMON")) and load.argval is None
        if instruction.opname == "RETURN_VALUE" and (instruction.is_jump_target or not loads_none):
            return True
    return False


@functools.lru_cache(1024)
def _get_constructor_parameters(cls: Any) -> list[str]:
    """Include those of the bases, to which a subclass may pass `**kwargs`."""
    names: list[str] = []
    for base in cls.__mro__:
        if code := getattr(inspect.unwrap(base.__init__), "__code__", None):
            names += code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
    return names


def _is_text(value: object) -> bool:
    return type(value) in (str, bytes) or issubclass(type(value), PurePath)


class _AttributeNames(dict[int, tuple[ref[Any], dict[str, str]]]):
    """By a receiver's id: the attribute that stores each of its constructor's parameters."""


def _get_constructor_arguments(interceptor: Interceptor, receiver: Any) -> dict[str, object]:
    """Read the attributes that were set when this sampled call first used `receiver`.

    One that the serving function fills later, such as a cached property, would differ in a shadow.
    """
    if not (parameters := _get_constructor_parameters(receiver.__class__)):
        return {}
    stored = get_stored_attributes(receiver, get_slots(type(receiver)))
    state = {**getattr(receiver, "__dict__", {}), **stored}  # a proxy forwards `__dict__`
    # `_name` takes precedence, because `name` may be a cached property that is derived from it.
    keys = {
        name: key for name in parameters for key in (name, f"_{name}") if _is_text(state.get(key))
    }
    stores = interceptor.get_active_interceptors()
    with suppress(TypeError):  # `receiver` does not support weak references
        for store in [interceptor.recorder] if isinstance(interceptor, Replayer) else stores[::-1]:
            names = store.get_state(_AttributeNames)
            if id(receiver) not in names or names[id(receiver)][0]() is not receiver:
                names[id(receiver)] = ref(receiver), keys
            keys = names[id(receiver)][1]
    return {name: state.get(key) for name, key in keys.items()}


def _get_configuration(interceptor: Interceptor, function: Any, receiver: Any) -> dict[str, object]:
    """Return the strings that distinguish functions of one name, such as a topic or a bucket.

    They are the constructor arguments that `receiver` stores, and the closure's variables.
    Credentials and changing state are excluded.
    """
    values = _get_constructor_arguments(interceptor, receiver)
    if inspect.isfunction(function):
        values |= get_bindings(function)
        if (code := function.__code__).co_name == "<lambda>":
            constants = [value for value in code.co_consts if not inspect.iscode(value)]
            values["lambda"] = str(zlib.crc32(repr((code.co_names, constants)).encode()))
    return {
        name: value
        for name, value in values.items()
        if _is_text(value)
        and not (is_credential_name(name, is_header=True) or contains_credential(repr(value)))
    }


def _align_configuration(replayer: Replayer, request: tuple[Any, ...]) -> None:
    """Two functions have unrelated configurations, so the paired write's `self` is used."""
    name, arguments, _, identity = request
    key = ("calls", name), name  # a task or a SQL statement can have the same operation
    index = sum((write.target, write.operation) == key for write in replayer.writes)
    recorded = replayer.recording.writes
    matches = [match for write, match in recorded if (write.target, write.operation) == key]
    for match in matches[index : index + 1]:
        _, recorded_arguments, _, recorded_identity = match.interaction.request
        if recorded_identity != identity:
            arguments.pop("self", None)
            if "self" in recorded_arguments:
                arguments["self"] = recorded_arguments["self"]


def _declare_effect[**P, R](
    channel: Channel, function: Callable[P, R], name: str | None = None
) -> Callable[P, R]:
    require_type(callable(function), "effects", "a function", function)
    if inspect.iscoroutinefunction(function):
        raise TypeError("effects takes synchronous functions, not coroutine functions")
    if isinstance(function, functools.partial):
        declared = _declare_effect(channel, function.func, name)
        return functools.partial(declared, *function.args, **function.keywords)
    named = function if hasattr(function, "__qualname__") else type(function)
    full_name = f"{getattr(named, '__module__', None)}.{named.__qualname__}"
    signature = inspect.signature(lambda *args, **kwargs: None)
    with suppress(ValueError):  # a C function may have no signature
        signature = inspect.signature(function, annotation_format=Format.STRING)
    returns_value = _may_return_value(function, signature)

    def build_request(interceptor: Interceptor, args: Any, kwargs: Any) -> tuple[Any, ...]:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = dict(bound.arguments)
        receiver = getattr(function, "__self__", function)
        if (first_name := next(iter(arguments), "")) in ("self", "cls"):  # the client object
            receiver = arguments.pop(first_name)
        if configuration := _get_configuration(interceptor, function, receiver):
            arguments["self"] = configuration
        if name is None:
            return full_name, arguments, returns_value
        request = name, arguments, returns_value, (full_name, configuration.get("lambda"))
        if isinstance(interceptor, Replayer):
            _align_configuration(interceptor, request)
        return request

    def call_function(interceptor: Interceptor, args: Any, kwargs: Any) -> R:
        if channel is _WRITE_CHANNEL or not interceptor.is_replaying:
            return function(*args, **kwargs)
        with use_state(DeclaredRead()):
            return function(*args, **kwargs)

    @functools.wraps(function)
    def intercepted(*args: P.args, **kwargs: P.kwargs) -> R:
        if (interceptor := get_context().interceptor) is None:
            return function(*args, **kwargs)
        result: R = interceptor.intercept_call(
            channel,
            lambda: build_request(interceptor, args, kwargs),
            lambda: call_function(interceptor, args, kwargs),
        )
        return result

    return intercepted


def reads[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Record a function's results, and replay them in a shadow.

    A shadow really calls it only with arguments that the serving function did not use.
    Each HTTP request that it then sends is a read, with any method.
    """
    return _declare_effect(_READ_CHANNEL, function)


@overload
def writes[**P, R](function: Callable[P, R], *, name: str | None = None) -> Callable[P, R]: ...
@overload
def writes[**P, R](*, name: str) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def writes(function: Any = None, *, name: str | None = None) -> Any:
    """Never call a function in a shadow. Its arguments are compared, at `@.calls.<name>`.

    Functions that are given the same `name` are one write, so that one can replace another.
    """
    if name is not None:
        require_type(isinstance(name, str), "name", "a string", name)
        if not name.isidentifier():
            raise ValueError(f"name must be an identifier, such as 'charge', not {name!r}")
        declare_field_names([name])
        if function is None:
            return functools.partial(_declare_effect, _WRITE_CHANNEL, name=name)
    return _declare_effect(_WRITE_CHANNEL, function, name)


def database[**P, R](connect: Callable[P, R]) -> Callable[P, R]:
    """Wrap a DB-API driver's `connect`, so that its SQL is recorded, replayed and compared."""
    require_type(callable(connect), "effects.database", "a function that connects", connect)
    return Connector(connect)
