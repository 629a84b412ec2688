"""Snapshots: an immutable record of a value, either packed as bytes or read into a tree."""

import sys

from ..._errors import raise_if_interrupt
from ..paths import LimitError, UnreadableError
from ..rules import NO_RULES, Rules
from ..tree import Tree
from .canonical import format_packed, format_tree
from .measure import is_small_plain_data
from .native import Packed, is_proven_equal, pack, pack_tree
from .normalizers import apply_normalizers
from .packer import check_leaf_lengths, pack_layers
from .walker import Walker

_RULES_WITHOUT_CLASSES = Rules(compare_classes=False)


class Snapshot:
    """Taken on the caller's thread, without side effects. `finish` completes it in the shadow.

    Passing a `walker` disables packing until `finish`.
    """

    __slots__ = ("_pending_rules", "_tree", "_walker", "packed")
    packed: Packed | None

    def __init__(
        self, value: object, rules: Rules = NO_RULES, *, walker: Walker | None = None
    ) -> None:
        if walker or not sys._is_gil_enabled():
            self.packed = None
        elif is_small_plain_data(value):
            self.packed = pack(value)
        else:
            try:
                self.packed = pack_layers(value, rules.compare_classes)
            except LimitError as error:
                raise error.with_remedy() from None
        self._walker = None
        self._pending_rules = rules if rules.normalize_state else None
        if self.packed is None:
            self._walker = walker or Walker(compare_classes=rules.compare_classes)
            self._tree = self._walker.read(value, rules.ignore_state)

    @classmethod
    def from_tree(cls, tree: Tree) -> Snapshot:
        """Return a finished snapshot."""
        snapshot = cls(None, walker=Walker(compare_classes=True))
        snapshot._tree, snapshot.packed = tree, pack_tree(tree)
        return snapshot

    def finish(self) -> Snapshot:
        """Load the deferred values and apply the normalizers. Idempotent."""
        if self._walker is None and self.packed and (self.packed.leaves or self.packed.inner):
            check_leaf_lengths(self.packed)
        if self._pending_rules is not None:
            rules, self._pending_rules = self._pending_rules, None
            self._normalize(rules)
        if self._walker is not None and self.packed is None:
            self._walker.finish()
            self.packed = pack_tree(self._tree)
        return self

    def _normalize(self, rules: Rules) -> None:
        def read_tree(value: object) -> Tree:
            return Snapshot(value, output_rules).finish().get_tree()

        output_rules = NO_RULES if rules.compare_classes else _RULES_WITHOUT_CLASSES
        tree = self.get_tree()
        walker = self._walker or Walker(compare_classes=rules.compare_classes)
        walker.finish()
        self._tree = apply_normalizers(tree, rules.normalize_state, read_tree)
        self._walker, self.packed = walker, None

    def fetch_relations(self, other: Snapshot | None = None) -> Snapshot:
        """Load each cached relation from the database, unless `other` is already proven equal."""
        walker, other_packed = self._walker, other.packed if other else None
        if walker and walker.pending_relations and not is_proven_equal(self.packed, other_packed):
            walker.fetch_relations()
        return self

    @property
    def size(self) -> int:
        """The approximate memory use, in bytes."""
        if self._walker is not None:
            return self._walker.size
        size, packed = 0, self.packed
        while packed:
            size += len(packed.data) + 64 * len(packed.leaves) + packed.body_size
            packed = packed.inner
        return size

    def get_tree(self) -> Tree:
        return self.packed.unpack() if self.packed and self._walker is None else self._tree

    def get_plain_data(self) -> Packed | None:
        """Return `packed` if the value was plain data, packed in a single layer."""
        return self.packed if self.packed and not (self._walker or self.packed.inner) else None


def canonicalize(value: object) -> str:
    """Return a string that is equal for two results exactly when they match by default.

    Raises `UncomparableError` if `value` has no such string.
    """
    try:
        snapshot = Snapshot(value).finish().fetch_relations()
        packed = snapshot.get_plain_data()
        return format_packed(packed) if packed else format_tree(snapshot.get_tree())
    except UnreadableError:
        raise
    except Exception as error:  # for example, from a query or a tzinfo
        raise_if_interrupt(error)
        cause = f"{type(value).__name__}, which raised {type(error).__name__}"
        raise UnreadableError(cause) from error
