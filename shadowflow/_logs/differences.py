"""Formats a change as text: in full for a test, or truncated for a log."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._terminal import fold_indexes
from .._values.paths import Path, format_path
from .._values.scalars import LEAF_TYPES, Literal
from .._values.snapshot.canonical import format_tree
from .._values.tables import Table
from .._values.tree import ABSENT, Change, SafeText, SetNode, Tree, is_safe_text, unwrap_node
from .text_diff import ELLIPSIS, find_first_difference, format_unified_diff, truncate_text

_SAMPLE_SIZE = 300  # changes that are sampled from each of the start, the end and the middle
_HASHABLE_TYPES = frozenset({str, int, bytes, Literal})


@dataclass(frozen=True)
class Difference:
    """One path at which two results differ. Values are canonical strings, or None if absent.

    `diff` is a unified diff, if both values are long texts.
    """

    path: str
    kind: str
    current: str | None
    candidate: str | None
    diff: str | None = field(default=None, compare=False, repr=False)

    @classmethod
    def from_change(cls, change: Change) -> Difference:
        texts = get_long_texts(change)
        diff = texts and format_unified_diff(*texts, 100_000)[0]
        nodes = change.current, change.candidate
        current, candidate = (None if node is ABSENT else format_tree(node) for node in nodes)
        return cls(format_path(change.path), change.kind, current, candidate, diff)

    def truncate(self, width: int) -> Difference:
        """Keep `width` characters of each value, around the first differing character."""
        offset = find_first_difference(self.current or "", self.candidate or "")
        current = self.current and truncate_text(self.current, width, offset)
        candidate = self.candidate and truncate_text(self.candidate, width, offset)
        path = truncate_text(self.path, max(width, 300))
        return Difference(path, self.kind, current, candidate, self.diff)


def get_long_texts(change: Change) -> tuple[str, str] | None:
    """Return both values, if they are strings that are more readable as a unified diff."""
    a, b = unwrap_node(change.current), unwrap_node(change.candidate)
    if not (type(a) is type(b) is str and a != b):
        return None
    length = max(len(a), len(b))
    return (a, b) if length > 2000 or (length > 200 and ("\n" in a or "\n" in b)) else None


def index_by_masked_path(changes: Sequence[Change], mask: Callable[[Path], str]) -> dict[str, int]:
    """Map each distinct masked path, with indexes folded, to the index of one of its changes.

    Otherwise a thousand rows that differ in one field would hide a later field that differs.
    """
    indexes: Sequence[int] = range(len(changes))
    if len(indexes) > 3 * _SAMPLE_SIZE:
        stride = len(indexes) // _SAMPLE_SIZE | 1  # odd, so that it samples different fields
        indexes = [*indexes[:_SAMPLE_SIZE], *indexes[-_SAMPLE_SIZE:], *indexes[::stride]]
    index_by_shape: dict[Path, int] = {}
    for index in indexes:
        shape = tuple([0 if type(step) is int else step for step in changes[index].path])
        index_by_shape.setdefault(shape, index)
    index_by_path: dict[str, int] = {}
    for index in index_by_shape.values():
        index_by_path.setdefault(fold_indexes(mask(changes[index].path)), index)
    return index_by_path


def format_excerpts(change: Change, width: int) -> tuple[str | None, str | None, bool]:
    """Return about `width` characters of each value, and whether either is truncated.

    The cost is O(`width`): values are pruned before they are formatted.
    """
    a, b = unwrap_node(change.current), unwrap_node(change.candidate)
    start = 0
    if type(a) is type(b) and type(a) in (str, bytes) and max(len(a), len(b)) > width:
        start = max(find_first_difference(a, b) - width // 3, 0) if a != b else 0
        a, b = a[start : start + width + 1], b[start : start + width + 1]
    elif type(a) is type(b) is Literal and max(len(a.text), len(b.text)) > width:
        offset = find_first_difference(a.text, b.text)
        return truncate_text(a.text, width, offset), truncate_text(b.text, width, offset), True
    elif type(a) is type(b) is SetNode and max(len(a.members), len(b.members)) > width // 8:
        start, a, b = 1, _subtract_set(a, b), _subtract_set(b, a)
    a = SafeText(a) if is_safe_text(change.current) else a
    b = SafeText(b) if is_safe_text(change.candidate) else b
    pruners = _TreePruner(2 * width), _TreePruner(2 * width)
    texts = [
        "" if node is ABSENT else format_tree(pruner.prune_node(node))
        for node, pruner in zip((a, b), pruners, strict=True)
    ]
    offset, excerpts = find_first_difference(*texts), []
    for text, pruner in zip(texts, pruners, strict=True):
        excerpt = truncate_text(text, width, offset)
        excerpt = ELLIPSIS * (start > 0 and excerpt[:1] != ELLIPSIS) + excerpt
        excerpts.append(excerpt + ELLIPSIS * (pruner.is_truncated and excerpt[-1:] != ELLIPSIS))
    return excerpts[0] or None, excerpts[1] or None, excerpts != texts


def _subtract_set(node: SetNode, other: SetNode) -> SetNode:
    """Remove from `node` the hashable members that are also in `other`."""
    common = {(type(item), item) for item in other.members if type(item) in _HASHABLE_TYPES}
    return SetNode(
        [m for m in node.members if type(m) not in _HASHABLE_TYPES or (type(m), m) not in common]
    )


class _TreePruner:
    """Copies the prefix of a tree whose formatted text has at least `min_length` characters."""

    def __init__(self, min_length: int) -> None:
        self._remaining_length = min_length
        self.is_truncated = False

    def prune_node(self, node: Tree) -> Tree:
        if type(node) in LEAF_TYPES:
            return self._prune_leaf(node)
        inner: Any = unwrap_node(node)
        if type(inner) is dict:
            pairs = self._take_items(inner.items())
            pruned: Tree = {self._prune_leaf(key): self.prune_node(value) for key, value in pairs}
        elif type(inner) is list:
            pruned = [*map(self.prune_node, self._take_items(inner))]
        elif type(inner) is Table and inner.row_count * len(inner.columns) > self._remaining_length:
            pruned, self.is_truncated = inner.get_summary(), True
        elif type(inner) is SetNode:
            pruned = SetNode([*map(self.prune_node, self._take_items(inner.members))])
        else:
            leaf = self._prune_leaf(inner)
            pruned = SafeText(leaf) if is_safe_text(node) else leaf
        return pruned if self.is_truncated else node

    def _take_items[T](self, items: Iterable[T]) -> Iterator[T]:
        self._remaining_length -= 2
        for item in items:
            if self._remaining_length < 0:
                self.is_truncated = True
                return
            yield item

    def _prune_leaf(self, node: Tree) -> Tree:
        text = node.text if type(node) is Literal else node
        if type(text) not in (str, bytes):
            self._remaining_length -= 2 + (node.bit_length() // 4 if type(node) is int else 0)
            return node
        max_length = max(self._remaining_length, 0)
        self._remaining_length -= 1 + len(text)
        if len(text) <= max_length:
            return node
        self.is_truncated = True
        return Literal(text[:max_length]) if type(node) is Literal else text[:max_length]
