"""Converts the serving function's observation to a case's `result`, and back.

Its writes are not stored, since they are derived from the recording. The keys are a stored format.
"""

from collections.abc import Mapping
from typing import Any

from .._values.introspection import find_global
from .._values.serialize.trees import deserialize_tree, serialize_tree
from .._values.snapshot import Snapshot
from .observation import Observation

_UNRECORDED_TARGETS = frozenset({"arguments", "rendering", "session", "stdout", "unflushed"})


def serialize_observation(observation: Observation) -> dict[str, Any] | None:
    """Return None if it is incomplete, or holds a value that cannot be stored."""
    if observation.snapshot is None:
        return None
    cls = observation.exception_type
    try:
        return {
            "side": observation.side,
            "value": serialize_tree(observation.snapshot.get_tree()),
            "is_none": observation.is_none,
            "exception": cls and [cls.__module__, cls.__qualname__],
            "seconds": observation.seconds,
            "changes": [
                [list(target), serialize_tree(snapshot.get_tree())]
                for target, snapshot in observation.writes.items()
                if target[0] in _UNRECORDED_TARGETS
            ],
        }
    except AttributeError, ValueError, RecursionError:  # such as a lazy part that was not read
        return None


def _find_exception_type(module_name: str, qualified_name: str) -> type[BaseException]:
    """Nothing is imported. A class that no longer exists differs from every other."""
    owner = find_global(module_name, qualified_name)
    if isinstance(owner, type) and issubclass(owner, BaseException):
        return owner
    return type(qualified_name, (Exception,), {"__module__": module_name})


def deserialize_observation(data: Mapping[str, Any]) -> Observation:
    observation = Observation()
    observation.snapshot = Snapshot.from_tree(deserialize_tree(data["value"]))
    observation.is_none, observation.seconds = bool(data["is_none"]), data["seconds"]
    if data["exception"]:
        observation.exception_type = _find_exception_type(*data["exception"])
    for target, tree in data["changes"]:
        observation.writes[tuple(target)] = Snapshot.from_tree(deserialize_tree(tree))
    return observation
