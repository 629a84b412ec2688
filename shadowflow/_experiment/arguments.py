"""Snapshots the arguments after a call. They are compared if the function returns None."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from .._recording.channel import Target
from .._values.snapshot import Snapshot
from .._values.snapshot.data_only import DataWalker
from .observation import snapshot_target
from .options import Options


def get_bindings(function: object) -> dict[str, object]:
    """Return a function's implicit arguments: its `self`, a partial's, or its closure's."""
    if type(function) is MethodType:
        return {"self": function.__self__}
    if type(function) is partial:
        positional = {f"partial{index}": arg for index, arg in enumerate(function.args)}
        return {**get_bindings(function.func), **positional, **function.keywords}
    bindings = {}
    if type(function) is FunctionType and function.__closure__:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__, strict=True):
            with suppress(ValueError):  # not assigned yet
                bindings[name] = cell.cell_contents
    return bindings


def find_common_bindings(first: object, second: object) -> tuple[str, ...]:
    """Return the names that both functions bind to the same object."""
    bindings = get_bindings(first)
    items = get_bindings(second).items()
    return tuple(name for name, value in items if name in bindings and bindings[name] is value)


def snapshot_arguments(
    function: Callable[..., object],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    binding_names: Iterable[str],
    options: Options,
) -> dict[Target, Snapshot]:
    """Positional arguments are at `@.arguments[0]`, and the others at `@.arguments.name`."""
    bindings = get_bindings(function)
    values: dict[Target, object] = {("arguments",): args} if args else {}
    values |= {("arguments", name): bindings[name] for name in binding_names if name in bindings}
    values |= {("arguments", name): value for name, value in kwargs.items()}
    snapshots = {}
    for target, value in values.items():
        rules = options.rules.get_write_rules(target)
        if not (rules.root_state and rules.root_state.is_ignored):
            walker = DataWalker(options.share, compare_classes=rules.compare_classes)
            snapshots[target] = snapshot_target(target, value, options.rules, walker)
    return snapshots
