"""Finds the differences between two snapshots, under a flow's rules.

In this package, `left` is from the current result and `right` is from the candidate's.
"""

from ..paths import Path
from ..patterns import State
from ..rules import Rules
from ..snapshot import Snapshot
from ..snapshot.native import is_proven_equal
from ..tree import Change, Tree
from .bisection import find_unequal_subtrees
from .differ import Differ


def diff_snapshots(
    current: Snapshot, candidate: Snapshot, rules: Rules, source: object = None
) -> tuple[list[Change], list[Change]]:
    """Return the changes, and the ignored changes. `source` is the candidate's original value."""
    if is_proven_equal(current.packed, candidate.packed):
        return [], []
    left, right = current.get_plain_data(), candidate.get_plain_data()
    subtrees = left and right and find_unequal_subtrees(left, right, source, rules.root_state)
    if subtrees:
        return diff_trees(*subtrees, rules)
    return diff_trees(current.get_tree(), candidate.get_tree(), (), rules.root_state, rules)


def diff_trees(
    current: Tree, candidate: Tree, path: Path, state: State, rules: Rules
) -> tuple[list[Change], list[Change]]:
    """Like `diff_snapshots`, for two subtrees at `path`."""
    differ = Differ(rules)
    differ.compare(current, candidate, path, state)
    differ.list_cache.clear()  # breaks a reference cycle
    return differ.changes, differ.ignored
