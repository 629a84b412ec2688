"""Finds the one small subtree in which two packed results differ, without unpacking the rest.

The candidate's original value serves as an index into its bytes. Another thread may have mutated
it since, so each slice is verified against the bytes, and all content is read from the bytes.
"""

from typing import Any

from ..paths import Path
from ..patterns import State
from ..snapshot.native import MARKER_BYTES, Packed, count_equal_prefix, pack_with_markers
from ..tree import Tree

_MIN_SEARCH_BYTES = 150  # a smaller subtree is faster to unpack than to search


def _get_header_size(item_count: int) -> int:
    return 1 if item_count < 16 else 3 if item_count < 65536 else 5


def _find_unequal_child(
    left: bytes, right: bytes, node: Any, start: int
) -> tuple[Any, int, int] | None:
    """Return the key, start and end in `right` of the first child of `node` that differs."""
    keys = sorted(node) if type(node) is dict else None
    low, high = 0, len(node)
    offset = start + _get_header_size(high)
    if left[start:offset] != right[start:offset]:
        return None
    while low < high:
        pivot = low + max((high - low) // 3, 1)
        items = node[low:pivot] if keys is None else {key: node[key] for key in keys[low:pivot]}
        data = memoryview(pack_with_markers(items))[_get_header_size(pivot - low) :]
        if not right.startswith(data, offset):
            return None
        if left.startswith(data, offset):
            low, offset = pivot, offset + len(data)
        elif pivot - low > 1:
            high = pivot
        elif keys is None:
            return low, offset, offset + len(data)
        elif left.startswith(key_data := pack_with_markers(keys[low]), offset):
            return keys[low], offset + len(key_data), offset + len(data)
        else:
            return None
    return None


def _find_unequal_span(
    left: bytes, right: bytes, node: Any, state: State
) -> tuple[Path, State, int, int]:
    """Return the deepest path outside which the bytes are equal, and the prefix and suffix size."""
    path: Path = ()
    start, end = 0, len(right)
    while end - start > _MIN_SEARCH_BYTES and type(node) in (dict, list, tuple):
        if state and (state.is_ignored or state.is_unordered):
            break
        child = _find_unequal_child(left, right, node, start)
        if child is None or not left.endswith(memoryview(right)[child[2] :], child[1]):
            break
        step, start, end = child
        node, path, state = node[step], (*path, step), state and state.advance(step)
    return path, state, start, len(right) - end


def find_unequal_subtrees(
    left: Packed, right: Packed, source: object, state: State
) -> tuple[Tree, Tree, Path, State] | None:
    """`right` was packed from `source`. Returns None unless one subtree has every difference."""
    sides = left, right
    if any(side.leaves and side.data.count(MARKER_BYTES) != len(side.leaves) for side in sides):
        return None  # the bytes of a number or a string contain the marker
    left_data, verified_count = left.data, 0
    if left.data == right.data:  # a leaf differs, so zero its marker for the search to find
        verified_count = count_equal_prefix(left.leaves, right.leaves)
        tail = left_data.split(MARKER_BYTES, verified_count + 1)[-1]
        left_data = left_data[: -len(tail) - len(MARKER_BYTES)] + bytes(len(MARKER_BYTES)) + tail
    try:
        path, state, start, suffix_size = _find_unequal_span(left_data, right.data, source, state)
        if not path:
            return None
        prefix_leaves = suffix_leaves = 0
        if left.leaves and right.leaves:
            prefix_leaves = left.data.count(MARKER_BYTES, 0, start)
            suffix_leaves = left.data.count(MARKER_BYTES, len(left.data) - suffix_size)
        outer_leaves, subtrees = [], []
        for side in sides:
            end = len(side.leaves) - suffix_leaves
            outer_leaves.append(side.leaves[verified_count:prefix_leaves] + side.leaves[end:])
            data = side.data[start : len(side.data) - suffix_size]
            subtrees.append(Packed(data, side.leaves[prefix_leaves:end]))
        if count_equal_prefix(*outer_leaves) < len(outer_leaves[0]):
            return None
        left_tree, right_tree = subtrees[0].unpack(), subtrees[1].unpack()
        is_single_value = pack_with_markers(left_tree) == subtrees[0].data
    except TypeError, ValueError, LookupError, RuntimeError:
        return None
    return (left_tree, right_tree, path, state) if is_single_value else None
