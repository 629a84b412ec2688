"""Packs a caller's value, within the limits. See `native` for the format and its constraints.

A value is packed in layers: its plain data, then the fields of the objects in that data, and so
on. A function here returns None for a value that requires the walker.
"""

from functools import reduce
from typing import Any

from ormsgpack import packb

from ..._errors import raise_if_interrupt
from .. import limits
from ..copy.budget import check_snapshot_time
from ..paths import LimitError
from ..registry import registry, snapshot_leaf_types
from ..scalars import LENGTH_ESTIMATORS
from ..tree import Body, Deferred
from .measure import SizeEstimator, count_values
from .native import SORTED_KEYS, Packed, pack_with_markers
from .walker import NODE_TYPES, get_class_literal

_MAX_PACKED_BYTES = 16 * 2**20  # above this the walker is cheaper, since it shares long strings
_MAX_LAYER_DEPTH = 24
_PADDING_DEPTH = 255 - _MAX_LAYER_DEPTH  # the encoder raises above 255 levels


class _Packer(SizeEstimator):
    """Limits the depth of a value by packing it inside nested lists. Not thread-safe."""

    def __init__(self) -> None:
        super().__init__()
        self._slot: list[object] = [None]
        self._padded = reduce(lambda inner, _: [inner], range(_PADDING_DEPTH - 1), self._slot)

    def pack_layer(self, value: object) -> Packed | None:
        leaves: list[Any] = []
        self._slot[0] = value
        try:
            data = packb(self._padded, leaves.append, SORTED_KEYS)
            return Packed(pack_with_markers(value) if leaves else data[_PADDING_DEPTH:], leaves)
        except TypeError:
            return None
        finally:
            self._slot[0] = None


_idle_packers: list[_Packer] = []


def _read_objects(
    leaves: list[Any], classes: set[type], compare_classes: bool, seen_ids: set[int]
) -> list[Any] | None:
    """Return `leaves` with each instance of `classes` replaced by a dict of its fields."""
    readers = {}
    for cls in classes:
        handler = registry[cls]
        if handler.name is None or cls in NODE_TYPES:
            return None
        readers[cls] = handler.snapshot, get_class_literal(handler.name)
    indexes = [index for index, leaf in enumerate(leaves) if type(leaf) in readers]
    if len(indexes) > limits.MAX_OBJECTS:
        raise LimitError(limits.TOO_MANY_OBJECTS)
    ids = {id(leaves[index]) for index in indexes}
    if not seen_ids.isdisjoint(ids) or len(seen_ids) + len(indexes) > limits.MAX_OBJECTS:
        return None  # possibly a cycle
    seen_ids |= ids
    layer, remaining_values = leaves.copy(), limits.MAX_VALUES
    for object_count, index in enumerate(indexes, 1):
        if not object_count % 128:
            check_snapshot_time()
        read_fields, class_literal = readers[type(leaves[index])]
        layer[index] = fields = read_fields(leaves[index])
        if (remaining_values := remaining_values - len(fields)) < 0:
            return None
        if object_count == 1 and Deferred in map(type, fields.values()):
            return None  # the next layer would require the walker, so skip the other objects
        if compare_classes:
            fields["__class__"] = class_literal
    return layer


def pack_layers(value: object, compare_classes: bool) -> Packed | None:
    try:
        packer = _idle_packers.pop()
    except IndexError:
        packer = _Packer()
    root = parent = None
    value_count, remaining_bytes = 0, _MAX_PACKED_BYTES
    seen_ids: set[int] = set()
    for _ in range(limits.MAX_DEPTH // _MAX_LAYER_DEPTH):
        if (size := packer.estimate_size(value, remaining_bytes)) is None:
            return None  # `packer` is not reusable
        if (packed := packer.pack_layer(value)) is None:
            break
        leaves = packed.leaves
        remaining_bytes -= size
        if value_count + size <= limits.MAX_VALUES:
            value_count += size  # an upper bound, since a value takes at least one byte
        else:
            value_count += count_values(value, has_objects=bool(leaves))
        if value_count > limits.MAX_VALUES:
            break
        if parent:
            parent.inner, parent.leaves = packed, []
        root, parent = root or packed, packed
        classes = set(map(type, leaves)) - snapshot_leaf_types
        if Body in classes:
            classes.remove(Body)
            if not classes:
                packed.body_size = sum([len(leaf.data) for leaf in leaves if type(leaf) is Body])
        if not classes:
            _idle_packers.append(packer)
            return root
        try:
            value = _read_objects(leaves, classes, compare_classes, seen_ids)
        except LimitError:
            raise
        except Exception as error:  # the walker raises it again, with its path
            raise_if_interrupt(error)
            break
        if value is None:
            break
    _idle_packers.append(packer)
    return None


def check_leaf_lengths(packed: Packed) -> None:
    """Many references to one long number take little memory until they are formatted."""
    while packed.inner:
        packed = packed.inner
    length, leaves = 0, packed.leaves
    for cls in LENGTH_ESTIMATORS.keys() & set(map(type, leaves)):
        length += sum(map(LENGTH_ESTIMATORS[cls], [leaf for leaf in leaves if type(leaf) is cls]))
    if length > limits.MAX_TEXT_BYTES:
        raise LimitError(limits.TOO_MUCH_TEXT).with_remedy()
