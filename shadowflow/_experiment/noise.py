"""`recheck`: removes from a mismatch only the differences that `current` does not reproduce."""

import re
from copy import replace

from rapidfuzz.distance import Levenshtein

from .._comparison import Outcome
from .._result import Result
from .._values.tree import Change, unwrap_node

_TOKEN = re.compile(r"[\w.:+-]+|\s+|.", re.S)  # a timestamp or an id is one token


def remove_noise(result: Result, self_comparison: Result) -> Result:
    """Keep the differences at stable paths. If none remains, the outcome is `noise`."""
    if self_comparison.outcome is not Outcome.MISMATCH or not result.changes:
        return result
    unstable = {change.path: change for change in self_comparison.changes}
    stable = [item for item in result.changes if not _is_noise(item, unstable.get(item.path))]
    if stable:
        return replace(result, changes=stable, count=len(stable))
    return replace(result, outcome=Outcome.NOISE)


def _is_noise(change: Change, self_change: Change | None) -> bool:
    if self_change is None:
        return False
    nodes = change.current, self_change.candidate, change.candidate
    first, second, candidate = map(unwrap_node, nodes)
    if type(candidate) not in (type(first), type(second)):  # neither run of `current` had that type
        return False
    if type(first) is type(second) is type(candidate) is str:
        tokens = _TOKEN.findall(first)
        return _get_edits(tokens, candidate) <= _get_edits(tokens, second)
    # One unstable field must not excuse the row or the result that contains it.
    is_row_or_root = not change.path or type(change.path[-1]) is int
    return not (is_row_or_root and {type(first), type(second)} & {dict, list})


def _get_edits(tokens: list[str], text: str) -> set[tuple[str, int]]:
    """Return the kind and the index of each edit that turns `tokens` into `text`."""
    edits = Levenshtein.editops(tokens, _TOKEN.findall(text), score_hint=32)
    return {(edit.tag, edit.src_pos) for edit in edits}
