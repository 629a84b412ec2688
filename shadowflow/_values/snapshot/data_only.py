"""Reads the data in an argument, which unlike a result may hold a lock, a client or a cycle."""

from enum import Enum
from typing import Any

from ..._errors import raise_if_interrupt
from ..copy.copier import Copier, create_placeholder, share_original
from ..copy.placeholder import Placeholder
from ..introspection import get_base_names, is_library_module
from ..patterns import State
from ..registry import HANDLER_MODULES, registry, snapshot_leaf_types
from ..scalars import Literal
from ..tree import Tree, UnreadablePart
from .walker import NODE_TYPES, Walker

NOT_DATA = Literal("not_data()")
_RUNTIME_PACKAGES = frozenset({"_thread", "threading", "gevent", "weakref", "random", "decimal"})
_is_data_by_class: dict[type, bool] = {dict: True, list: True, tuple: True, UnreadablePart: False}


def _holds_data(cls: type, value: object) -> bool:
    """False if a shadow gets the original object, a new instance or a placeholder."""
    is_shared_data = issubclass(cls, Enum | sentinel) or "numpy.generic" in get_base_names(cls)
    if cls in NODE_TYPES or is_shared_data:
        return True
    copy_value, package = registry[cls].copy, str(cls.__module__).partition(".")[0]
    if copy_value in (share_original, create_placeholder) or package in _RUNTIME_PACKAGES:
        return False
    if package in ("builtins", "functools") and callable(value):
        return False
    is_library = package in HANDLER_MODULES or is_library_module(cls.__module__)
    if package == "builtins" or not is_library:
        return True
    try:  # a library's type handler decides only when it copies
        copy = copy_value(Copier(), value)
    except Exception as error:
        raise_if_interrupt(error)
        return True
    return copy is not value and type(copy) is not Placeholder


class DataWalker(Walker):
    """Reads each value that is not data, or that is in `share`, as `NOT_DATA`."""

    def __init__(self, share: tuple[object, ...], *, compare_classes: bool) -> None:
        super().__init__(compare_classes=compare_classes)
        self._shared_ids = set(map(id, share))
        self._shared_classes: Any = tuple(item for item in share if issubclass(type(item), type))

    def _walk(self, value: Any, depth: int, state: State) -> Tree:
        cls = type(value)
        if cls not in snapshot_leaf_types:
            if cls not in _is_data_by_class:
                if len(_is_data_by_class) > 4096:  # a program may create classes dynamically
                    _is_data_by_class.popitem()
                _is_data_by_class[cls] = _holds_data(cls, value)
            is_shared = id(value) in self._shared_ids or issubclass(cls, self._shared_classes)
            if is_shared or not _is_data_by_class[cls]:
                return NOT_DATA
        return super()._walk(value, depth, state)

    def _read_cycle(self, cls: type, distance: int) -> Literal:
        return Literal(f"ancestor({distance})")

    def _canonicalize_keys(self, node: dict[Any, Any], depth: int) -> dict[Any, Any]:
        """A key that is not data, such as a class, is identified by its index."""
        numbered = {
            Literal(f"not_data({index})") if self._walk(key, depth, None) is NOT_DATA else key: item
            for index, (key, item) in enumerate(node.items())
        }
        return super()._canonicalize_keys(numbered, depth)
