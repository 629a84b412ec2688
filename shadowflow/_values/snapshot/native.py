"""The fast path: plain data as MessagePack, where equal bytes prove equal values.

Unequal bytes prove nothing (`-0.0`, NaN); the diff decides those cases.

The encoder crashes if another thread resizes a container while a hook runs Python code. Every
hook that it is given is a C function, so a pass over the caller's data is atomic under the GIL.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from functools import partial
from itertools import compress, repeat
from operator import ne, not_
from typing import Any
from uuid import UUID

import ormsgpack
from ormsgpack import packb

from ..scalars import JSON_SCALARS, LEAF_TYPES, format_scalar
from ..tree import Body, Deferred, LoadedRelation, SafeText, SetNode, Tree, TypedArray

_PASSTHROUGH = (
    ormsgpack.OPT_PASSTHROUGH_BIG_INT
    | ormsgpack.OPT_PASSTHROUGH_DATACLASS
    | ormsgpack.OPT_PASSTHROUGH_DATETIME
    | ormsgpack.OPT_PASSTHROUGH_ENUM
    | ormsgpack.OPT_PASSTHROUGH_SUBCLASS
    | ormsgpack.OPT_PASSTHROUGH_UUID
)
SORTED_KEYS = _PASSTHROUGH | ormsgpack.OPT_SORT_KEYS
_NON_STRING_KEYS = _PASSTHROUGH | ormsgpack.OPT_NON_STR_KEYS
_MARKER = ormsgpack.Ext(83, b"\xc1")
_get_marker: Callable[[Any], Any] = partial(next, repeat(_MARKER))
MARKER_BYTES = packb(_MARKER)


@dataclass(slots=True, repr=False)
class Packed:
    """A value's bytes, with a marker for each leaf that MessagePack cannot encode losslessly."""

    data: bytes
    leaves: list[Any]
    inner: Packed | None = None  # replaces `leaves` if some were objects: that list, packed
    body_size: int = 0  # the total bytes of the `Body` nodes in `leaves`

    def unpack(self) -> Tree:
        get_next_leaf = iter(self.inner.unpack() if self.inner else self.leaves).__next__
        return ormsgpack.unpackb(self.data, ext_hook=lambda _tag, _data: get_next_leaf())


def pack(value: object, option: int = SORTED_KEYS) -> Packed | None:
    """Pack a value of bounded size. None if it has an unsupported key or a lone surrogate."""
    leaves: list[Any] = []
    try:
        data = packb(value, leaves.append, option)
        if leaves:  # the first pass encoded each leaf as nil, which is ambiguous with None
            data = packb(value, _get_marker, option)
    except TypeError:
        return None
    return Packed(data, leaves)


def pack_with_markers(value: object) -> bytes:
    return packb(value, _get_marker, SORTED_KEYS)


def pack_tree(tree: Tree) -> Packed | None:
    """Pack a tree only for comparison. With non-string keys, key order affects the bytes."""
    return pack(tree) or pack(tree, _NON_STRING_KEYS)


def _are_equal_leaves(a: Any, b: Any) -> bool:
    cls = type(a)
    if cls in LEAF_TYPES and type(b) in LEAF_TYPES:
        return format_scalar(a) == format_scalar(b)
    if cls is not type(b):
        return False
    if cls is Body:
        return bool(a.data == b.data and a.is_json == b.is_json and a.encoding == b.encoding)
    if cls is TypedArray:
        return a.dtype == b.dtype and _are_trees_proven_equal(a.tree, b.tree)
    if cls is SetNode:
        return _are_trees_proven_equal(a.members, b.members)
    return cls in (Deferred, LoadedRelation, SafeText) and _are_trees_proven_equal(a.tree, b.tree)


def count_equal_prefix(left: Iterable[Any], right: Iterable[Any]) -> int:
    """Return the number of leading leaves that are proven equal. This defines leaf equality.

    Two scalars are equal if `format_scalar` returns the same string for both. The common types
    are compared without formatting; `==` alone would equate Decimal("1.0") and Decimal("1.00").
    """
    count = 0
    for a, b in zip(left, right, strict=False):
        if a is not b:
            cls = type(a) if type(a) is type(b) else None
            if cls is Decimal:
                is_unequal = a.compare_total(b)
            elif cls is UUID:
                is_unequal = a.int != b.int
            elif cls is datetime and a.tzinfo is b.tzinfo and a.fold == b.fold:
                is_unequal = a != b
            elif cls in JSON_SCALARS:
                is_unequal = a != b and (a == a or b == b)  # NaN equals NaN
            else:
                is_unequal = not _are_equal_leaves(a, b)
            if is_unequal:
                break
        count += 1
    return count


def is_proven_equal(left: Packed | None, right: Packed | None) -> bool:
    """True proves that two values are equal. False proves nothing."""
    return (
        left is not None
        and right is not None
        and left.data == right.data
        and len(left.leaves) == len(right.leaves)
        and (not left.leaves or count_equal_prefix(left.leaves, right.leaves) == len(left.leaves))
        and (left.inner is right.inner or is_proven_equal(left.inner, right.inner))
    )


def _are_trees_proven_equal(left: Tree, right: Tree) -> bool:
    return is_proven_equal(pack_tree(left), pack_tree(right))


def find_unequal_indexes(left: Sequence[Tree], right: Sequence[Tree]) -> list[int]:
    """Return the indexes, up to the shorter length, whose items are not proven equal."""
    indexes = range(min(len(left), len(right)))
    try:
        unequal = list(map(ne, left, right, strict=False))
    except ArithmeticError:  # a signalling NaN
        return list(indexes)
    # `!=` is fast but equates 1, 1.0 and True, so the items that it finds equal are verified.
    equal = list(map(not_, unequal))
    if _are_trees_proven_equal(list(compress(left, equal)), list(compress(right, equal))):
        return list(compress(indexes, unequal))
    return [i for i in indexes if unequal[i] or not _are_trees_proven_equal(left[i], right[i])]
