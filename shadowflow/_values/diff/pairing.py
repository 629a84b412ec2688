"""Decides which row of the left list is compared with which row of the right list.

A pairing never decides an outcome: the diff compares every pair and reports every unpaired row.
A suboptimal pairing can only add differences.
"""

from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from itertools import pairwise, zip_longest
from math import isfinite
from operator import itemgetter
from typing import Any

from ..paths import get_key_step
from ..patterns import State
from ..rules import NUMBER_TYPES, Rules, convert_to_fraction
from ..scalars import format_scalar
from ..snapshot.canonical import format_tree
from ..snapshot.native import pack
from ..tree import LoadedRelation, SetNode, Tree, unwrap_node

type Pair = tuple[int | None, int | None]
"""A left and a right index. One of them is None for an unpaired row."""
type Group = tuple[list[int], list[int]]
"""Left and right indexes. A `side` parameter selects one of them: 0 is left, and 1 is right."""

_MAX_BIPARTITE_ROWS = 40  # per side, for the matching that tests every pair


def _split_group(group: Group, get_key: Callable[[int, int], Hashable]) -> list[Group]:
    groups: defaultdict[Hashable, Group] = defaultdict(lambda: ([], []))
    for side, indexes in enumerate(group):
        for index in indexes:
            groups[get_key(side, index)][side].append(index)
    return list(groups.values())


def _find_longest_increasing_subsequence(pairs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Return the longest subsequence of `pairs` whose right indexes increase."""
    tails: list[int] = []
    linked_lists: list[Any] = []
    for pair in pairs:
        index = bisect_left(tails, pair[1])
        tails[index : index + 1] = [pair[1]]
        linked_lists[index : index + 1] = [(pair, linked_lists[index - 1] if index else None)]
    subsequence, link = [], linked_lists[-1] if linked_lists else None
    while link:
        pair, link = link
        subsequence.append(pair)
    return subsequence[::-1]


class RowMatcher:
    """Pairs the rows of two lists, once. `is_equivalent` takes a left and a right index."""

    def __init__(
        self,
        rows: tuple[list[Tree], list[Tree]],
        get_row_state: Callable[[int], State],
        rules: Rules,
        is_equivalent: Callable[[int, int], bool],
    ) -> None:
        self._rows = rows
        self._get_row_state = get_row_state
        self._rules = rules
        self._is_equivalent = is_equivalent
        self._numbers: tuple[dict[int, list[Any]], ...] = ({}, {})  # omitted from each signature
        self._pairs: list[Pair] = []

    def pair_in_order(self, start: int = 0) -> list[Pair]:
        """Pair the rows from `start` on by position, between anchors: rows unique on each side."""
        left_keys, right_keys = (
            [self._get_anchor_key(side, index) for index in range(start, len(rows))]
            for side, rows in enumerate(self._rows)
        )
        left_counts, right_counts = Counter(left_keys), Counter(right_keys)
        right_indexes = {key: j for j, key in enumerate(right_keys, start)}
        unique_pairs = [
            (i, right_indexes[key])
            for i, key in enumerate(left_keys, start)
            if left_counts[key] == 1 == right_counts[key]
        ]
        anchors = _find_longest_increasing_subsequence(unique_pairs)
        i = j = start
        for next_i, next_j in [*anchors, (len(self._rows[0]), len(self._rows[1]))]:
            end_i, end_j = next_i, next_j
            if next_i - i != next_j - j:  # align the common suffix, and then the common prefix
                while i < end_i and j < end_j and self._is_equivalent(end_i - 1, end_j - 1):
                    end_i, end_j = end_i - 1, end_j - 1
                while i < end_i and j < end_j and self._is_equivalent(i, j):
                    self._pairs.append((i, j))
                    i, j = i + 1, j + 1
            self._pairs += zip_longest(range(i, end_i), range(j, end_j))
            self._pairs += zip(range(end_i, next_i), range(end_j, next_j), strict=True)
            i, j = next_i, next_j
        return self._pairs

    def pair_unordered(self, key_field: str | None) -> list[Pair]:
        """Pair rows by `key_field` if it is given, and then by content."""

        def get_key(side: int, index: int) -> str | None:
            row = self._rows[side][index]
            return format_tree(row[key_field]) if type(row) is dict and key_field in row else None

        group = list(range(len(self._rows[0]))), list(range(len(self._rows[1])))
        for left, right in [group] if key_field is None else _split_group(group, get_key):
            if len(left) * len(right) > 1:
                left, right = self._pair_by_content((left, right))
            if len(left) == len(right) == 1:
                self._pairs.append((left[0], right[0]))
            else:
                self._pairs += [(i, None) for i in left] + [(None, j) for j in right]
        return self._pairs

    def _pair_by_content(self, group: Group) -> Group:
        """Add pairs to `_pairs` and return the unpaired rows, as do the next two methods."""
        if self._rules.has_tolerance:
            # Closeness is not transitive, so pairing equal rows first could leave others unpaired.
            groups = _split_group(group, self._get_signature)
            clusters = [cluster for group in groups for cluster in self._find_clusters(group)]
            return self._pair_bipartite(self._pair_by_position(clusters, verify=True))
        unpaired = self._pair_by_position(_split_group(group, self._get_content_key))
        return self._pair_by_position(_split_group(unpaired, self._get_signature))

    def _pair_by_position(self, groups: list[Group], *, verify: bool = False) -> Group:
        unpaired: Group = ([], [])
        for left, right in groups:
            for i, j in zip_longest(left, right):
                if i is not None and j is not None and (not verify or self._is_equivalent(i, j)):
                    self._pairs.append((i, j))
                    continue
                if i is not None:
                    unpaired[0].append(i)
                if j is not None:
                    unpaired[1].append(j)
        return unpaired

    def _pair_bipartite(self, group: Group) -> Group:
        """Find a maximum bipartite matching in a small group, by augmenting paths."""
        left, right = group
        if max(len(left), len(right)) > _MAX_BIPARTITE_ROWS:
            return group
        left_by_right: dict[int, int] = {}

        def augment_matching(i: int, visited: set[int]) -> bool:
            for j in sorted(right, key=left_by_right.__contains__):
                if j not in visited and self._is_equivalent(i, j):
                    visited.add(j)
                    if j not in left_by_right or augment_matching(left_by_right[j], visited):
                        left_by_right[j] = i
                        return True
            return False

        unpaired_left = [i for i in left if not augment_matching(i, set())]
        self._pairs += [(i, j) for j, i in left_by_right.items()]
        return unpaired_left, [j for j in right if j not in left_by_right]

    def _find_clusters(self, group: Group) -> Iterator[Group]:
        """Split rows with one signature at each gap above the tolerance in a column of numbers.

        Yields the rows of each cluster that `_pair_bipartite` leaves unpaired, in numeric order.
        """
        rows = [(side, i, self._numbers[side][i]) for side in (0, 1) for i in group[side]]
        queue = deque([(rows, 0)])
        while queue:
            rows, column = queue.popleft()
            if len(rows) <= 2 or column == len(rows[0][2]):
                rows.sort(key=itemgetter(2))
                cluster = [i for side, i, _ in rows if not side], [j for side, j, _ in rows if side]
                yield self._pair_bipartite(cluster) if len(rows) > 2 else cluster
                continue
            rows.sort(key=lambda row: row[2][column])
            values = [numbers[column] for _, _, numbers in rows]
            are_integers = all(type(value) is int for value in values)
            gaps = [
                index
                for index, (low, high) in enumerate(pairwise(values), 1)
                if low != high and (are_integers or not self._rules.is_within_tolerance(low, high))
            ]
            queue += [(rows[start:end], column + 1) for start, end in pairwise([0, *gaps, None])]

    def _get_content_key(self, side: int, index: int) -> Hashable:
        row = self._rows[side][index]
        if (packed := pack(row)) is None:
            return format_tree(row)
        return (packed.data, *map(format_tree, packed.leaves)) if packed.leaves else packed.data

    def _get_anchor_key(self, side: int, index: int) -> Hashable:
        """Return a key that is equal for equivalent rows."""
        if self._get_row_state(index) is None and not self._rules.has_tolerance:
            return self._get_content_key(side, index)
        signature = self._get_signature(side, index)
        return signature, *[number for number in self._numbers[side][index] if type(number) is int]

    def _get_signature(self, side: int, index: int) -> str:
        numbers = self._numbers[side][index] = []
        return self._format_signature(self._rows[side][index], self._get_row_state(index), numbers)

    def _format_signature(self, node: Tree, state: State, numbers: list[Any]) -> str:
        """Format a tree without its ignored nodes. With a tolerance, numbers go to `numbers`."""
        if state is None and not self._rules.has_tolerance:
            return format_tree(node)
        if state and state.is_ignored:
            return ""
        node = unwrap_node(node)
        cls, texts = type(node), []
        if cls is dict:
            for name, key in sorted(zip(map(format_scalar, node), node, strict=True)):
                if type(node[key]) is not LoadedRelation:
                    item_state = state and state.advance(get_key_step(key))
                    if text := self._format_signature(node[key], item_state, numbers):
                        texts.append(f"{name}:{text}")
            return "{" + ",".join(texts) + "}"
        if cls is list or cls is SetNode:
            start = len(numbers)
            for index, item in enumerate(node if cls is list else node.members):
                texts.append(self._format_signature(item, state and state.advance(index), numbers))
            if cls is SetNode or (state and state.is_unordered):
                texts.sort()
                numbers[start:] = sorted(numbers[start:])
            return f"{cls.__name__}[{','.join(filter(None, texts))}]"
        if self._rules.has_tolerance and cls in NUMBER_TYPES:
            is_sortable = cls is int or (cls is float and isfinite(node))
            if (number := node if is_sortable else convert_to_fraction(node)) is not None:
                numbers.append(number)
                return "#"
        return format_tree(node)
