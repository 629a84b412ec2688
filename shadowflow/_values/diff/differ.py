"""Compares two trees, node by node."""

from collections.abc import Callable, Hashable
from itertools import count, zip_longest
from typing import Any, cast

import dictdiffer

from ..paths import Path, get_key_step
from ..patterns import ANY_INDEX, State
from ..rules import Rules
from ..scalars import JSON_SCALARS, LEAF_TYPES
from ..snapshot.native import count_equal_prefix, find_unequal_indexes
from ..tables import Table
from ..tree import (
    ABSENT,
    Change,
    LoadedRelation,
    SetNode,
    Tree,
    get_dtype,
    is_safe_text,
    unwrap_node,
)
from .pairing import Pair, RowMatcher
from .tables import TableDiffer

# dictdiffer triples the cost of a dict, so only this many dicts per diff go through it.
_MAX_DICTDIFFER_CALLS = 20


class _StrictLeaf:
    """Wraps a dict value for dictdiffer, which would equate 1, 1.0 and True, and copy the value."""

    __slots__ = ("node",)

    def __init__(self, node: Tree) -> None:
        self.node = node

    def __eq__(self, other: Any) -> bool:
        return self is other or bool(count_equal_prefix((self.node,), (other.node,)))

    def __deepcopy__(self, _memo: object) -> _StrictLeaf:
        return self


def _filter_changed_keys(left: Tree, right: Tree, keys: list[Any]) -> list[Any]:
    """Return the `keys` that dictdiffer finds added, removed or changed."""
    dicts = [{key: _StrictLeaf(side[key]) for key in keys if key in side} for side in (left, right)]
    changed_keys: set[Any] = set()
    for action, path, items in dictdiffer.diff(*dicts, dot_notation=False):
        changed_keys.update(path if action == dictdiffer.CHANGE else dict(items))
    return [key for key in keys if key in changed_keys]


def _find_unproven_keys(left: Tree, right: Tree) -> list[Any]:
    """Return the keys of two dicts, in insertion order, except those cheaply proven equal."""
    keys = [key for key in left if key in right]
    values = [left[key] for key in keys], [right[key] for key in keys]
    if len(keys) > 12:
        equal_keys = set(keys).difference([keys[i] for i in find_unequal_indexes(*values)])
    else:
        equal_keys = {
            key
            for key, a, b in zip(keys, *values, strict=True)
            if a is b or (type(a) is type(b) in JSON_SCALARS and a == b)
        }
    return [key for key in left | right if key not in equal_keys]


class Differ:
    """Collects the differences in `changes`, or in `ignored` if they are under an ignored path."""

    def __init__(self, rules: Rules, parent: Differ | None = None, fail_fast: bool = False) -> None:
        self.rules = rules
        self.changes: list[Change] = []
        self.ignored: list[Change] = []
        # Each entry also holds the two lists, so that their ids are not reused.
        self.list_cache: dict[Hashable, Any] = parent.list_cache if parent else {}
        self._dict_counter: count[int] = parent._dict_counter if parent else count()
        self._fail_fast = fail_fast  # stop at the first change

    def _create_child(self, *, fail_fast: bool = False) -> Differ:
        return Differ(self.rules, self, fail_fast or self._fail_fast)

    def _merge_child(self, child: Differ) -> None:
        self.changes += child.changes
        self.ignored += child.ignored

    def is_equivalent(self, left: Tree, right: Tree, state: State) -> bool:
        """Whether two trees are equal, except for what the rules ignore."""
        child = self._create_child(fail_fast=True)
        child.compare(left, right, (), state)
        return not child.changes

    def compare(self, left: Tree, right: Tree, path: Path, state: State) -> None:
        cls = type(left)
        if cls is type(right) and cls in JSON_SCALARS and left == right:
            return
        if cls is LoadedRelation and right is ABSENT:
            if left.fetch:
                self.compare(left.tree, left.database_tree, path, state)
        elif left is ABSENT and type(right) is LoadedRelation:
            if right.fetch:
                self.compare(right.database_tree, right.tree, path, state)
        elif state is not None and state.is_ignored:
            child = self._create_child(fail_fast=True)
            child._compare_nodes(left, right, path, state)
            if child.changes or child.ignored:
                self.ignored.append(Change(path, left, right))
        elif cls in LEAF_TYPES and type(right) in LEAF_TYPES:
            if not self._are_matching_leaves(left, right):
                self.changes.append(Change(path, left, right))
        else:
            self._compare_nodes(left, right, path, state)

    def _compare_nodes(self, left: Tree, right: Tree, path: Path, state: State) -> None:
        if is_safe_text(left) != is_safe_text(right):
            self.changes.append(Change(path, left, right))
            return
        dtypes = get_dtype(left), get_dtype(right)
        left, right = unwrap_node(left), unwrap_node(right)
        cls = type(left)
        if dtypes[0] != dtypes[1] and cls is type(right):
            self.compare(*dtypes, (*path, "__class__"), state and state.advance("__class__"))
        if cls is type(right) is dict:
            self._compare_dicts(left, right, path, state)
        elif cls is type(right) is list:
            is_unordered = state is not None and state.is_unordered
            if LEAF_TYPES.issuperset(map(type, left)):
                self._compare_lists(left, right, path, state, is_unordered)
            else:
                self._merge_child(self._get_list_diff(left, right, path, state, is_unordered))
        elif cls is type(right) is SetNode:
            # A member has no path, so a change is reported for the whole set.
            child = self._get_list_diff(left.members, right.members, path, state, is_unordered=True)
            if child.changes or child.ignored:
                (self.changes if child.changes else self.ignored).append(Change(path, left, right))
        elif cls is type(right) is Table:
            TableDiffer(self, left, right, path, state).compare_tables()
        elif {cls, type(right)} == {Table, list} and not self.rules.compare_classes:
            left, right = (x.get_records() if type(x) is Table else x for x in (left, right))
            self._compare_nodes(left, right, path, state)
        elif not self._are_matching_leaves(left, right):
            self.changes.append(Change(path, left, right))

    def _are_matching_leaves(self, left: Tree, right: Tree) -> bool:
        if type(left) not in LEAF_TYPES or type(right) not in LEAF_TYPES:
            return False
        is_equal = bool(count_equal_prefix((left,), (right,)))
        return is_equal or (self.rules.has_tolerance and self.rules.is_close(left, right))

    def _compare_dicts(self, left: Tree, right: Tree, path: Path, state: State) -> None:
        keys = _find_unproven_keys(left, right)
        if next(self._dict_counter) < _MAX_DICTDIFFER_CALLS:
            keys = _filter_changed_keys(left, right, keys)
        for key in keys:
            step = get_key_step(key)
            item_state = state and state.advance(step)
            self.compare(left.get(key, ABSENT), right.get(key, ABSENT), (*path, step), item_state)
            if self._fail_fast and self.changes:
                return

    def _get_list_diff(
        self, left: Tree, right: Tree, path: Path, state: State, is_unordered: bool
    ) -> Differ:
        """Memoized, because pairing compares rows repeatedly, which is exponential in the depth."""
        key = id(left), id(right), state, None if self._fail_fast else path
        if key not in self.list_cache:
            child = self._create_child()
            self.list_cache[key] = child, left, right
            child._compare_lists(left, right, path, state, is_unordered)
        return cast(Differ, self.list_cache[key][0])

    def _compare_lists(
        self, left: Tree, right: Tree, path: Path, state: State, is_unordered: bool
    ) -> None:
        def get_row_state(index: int) -> State:
            # A shifted row has no final index yet, so only wildcard patterns apply to its pairing.
            return state and state.advance(index if is_unordered else ANY_INDEX)

        def is_equivalent(i: int, j: int) -> bool:
            return self.is_equivalent(left[i], right[j], get_row_state(i))

        if is_unordered:
            matcher = RowMatcher((left, right), get_row_state, self.rules, is_equivalent)
            pairs = matcher.pair_unordered(state.key_field if state else None)
            self._compare_rows(left, right, sorted(pairs, key=_get_reported_index), path, state)
            return
        unequal = find_unequal_indexes(left, right)
        is_same_length, common_length = len(left) == len(right), min(len(left), len(right))
        tail = zip_longest(range(common_length, len(left)), range(common_length, len(right)))
        pairs = [*zip(unequal, unequal, strict=True), *tail]
        # An explicit index in a pattern fixes the positions, unless a row was added or removed.
        has_explicit_index = state is not None and state.has_explicit_index
        is_positional = self._fail_fast or (has_explicit_index and is_same_length)
        if is_positional or not unequal or len(pairs) < 2:
            self._compare_rows(left, right, pairs, path, state)
            return
        best = self._create_child()
        if tries_positions := is_same_length or has_explicit_index:
            best._compare_rows(left, right, pairs, path, state)
        if not is_same_length or _has_shifted_rows(best.changes, len(path), right, is_equivalent):
            matcher = RowMatcher((left, right), get_row_state, self.rules, is_equivalent)
            aligned = self._create_child()
            aligned._compare_rows(left, right, matcher.pair_in_order(unequal[0]), path, state)
            if not tries_positions or len(aligned.changes) < len(best.changes):
                best = aligned
        self._merge_child(best)

    def _compare_rows(
        self, left: Tree, right: Tree, pairs: list[Pair], path: Path, state: State
    ) -> None:
        left = [ABSENT if i is None else left[i] for i, _ in pairs]
        right = [ABSENT if j is None else right[j] for _, j in pairs]
        for i in find_unequal_indexes(left, right) if len(pairs) > 4 else range(len(pairs)):
            index = _get_reported_index(pairs[i])
            self.compare(left[i], right[i], (*path, index), state and state.advance(index))
            if self._fail_fast and self.changes:
                return


def _get_reported_index(pair: Pair) -> int:
    """A row is reported at its left index, or at its right index if it was added."""
    return (pair[1] or 0) if pair[0] is None else pair[0]


def _has_shifted_rows(
    changes: list[Change], depth: int, right: Tree, is_equivalent: Callable[[int, int], bool]
) -> bool:
    """Whether a sampled changed row occurs at a nearby index, as after an insert and a delete."""
    indexes = list(dict.fromkeys(change.path[depth] for change in changes))
    if len(indexes) < 3:
        return False
    samples = {indexes[len(indexes) * quartile // 4] for quartile in (1, 2, 3)}
    neighbors = ((i, j) for i in samples for j in range(max(i - 4, 0), min(i + 5, len(right))))
    return any(i != j and is_equivalent(i, j) for i, j in neighbors)
