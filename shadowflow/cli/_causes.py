"""Groups divergences by their outcome, error, reason and paths."""

import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from .._terminal import fold_indexes
from ._events import Event

_PATH_STEP = re.compile(r'(\[[0-9]+\])|\.[^.[]*|\[(?:"(?:[^"\\]|\\.)*"?|[^]"])*\]?')
_MAX_TEXT_LENGTH = 1000  # of a path or a reason; shadowflow logs shorter ones
_MAX_UNMERGED_CAUSES = 10
_MIN_UNMERGED_FRACTION = 0.05

_fold_indexes = lru_cache(maxsize=4096)(fold_indexes)


class Cause(NamedTuple):
    """The fields that a group of divergences has in common. Indexes in paths are folded."""

    outcome: str
    error_type: str
    error_location: str
    reason: str
    paths: frozenset[str]

    @classmethod
    def from_event(cls, event: Event, paths: Iterable[object]) -> Cause:
        outcome, error_type, error_location, reason = [
            _fold_indexes(str(value)[:_MAX_TEXT_LENGTH]) if value else ""
            for value in map(event.get, ("outcome", "error_type", "error_location", "reason"))
        ]
        folded_paths = frozenset([_fold_indexes(str(path)[:_MAX_TEXT_LENGTH]) for path in paths])
        return cls(outcome, error_type, error_location, reason, folded_paths)


def get_masked_paths(event: Event, payload: dict[str, Any] | None) -> list[Any]:
    """Return a comparison's paths without content, because reports are shared."""
    logged_paths = event["paths"][:100] if type(event.get("paths")) is list else []
    if payload is None:
        return logged_paths
    if payload["v"] == 1:  # it does not record which keys are field names
        return logged_paths or [_mask_all_keys(entry["path"]) for entry in payload["differences"]]
    entry_paths = [entry.get("masked_path", "$") for entry in payload["differences"]]
    return payload.get("masked_paths") or entry_paths or logged_paths


def _mask_all_keys(path: str) -> str:
    return "$" + "".join(step[1] or ".*" for step in _PATH_STEP.finditer(path, 1, _MAX_TEXT_LENGTH))


def group_causes(counts: Counter[Cause], max_merges: int) -> list[list[Cause]]:
    """Put each cause in a group. If there are many, rare ones that share a path are merged."""
    causes = sorted(counts, key=lambda cause: (-counts[cause], cause[:4], sorted(cause.paths)))
    threshold = _MIN_UNMERGED_FRACTION * counts.total() if len(causes) > _MAX_UNMERGED_CAUSES else 0
    groups = [[cause] for cause in causes if counts[cause] >= threshold or not cause.paths]
    rare_causes = [cause for cause in causes if counts[cause] < threshold and cause.paths]
    for _ in range(max_merges):
        weights: Counter[tuple[Any, ...]] = Counter()
        for cause in rare_causes:
            for path in cause.paths:
                weights[cause[:4], path] += counts[cause]
        if not weights:
            break
        fields, path = min(weights, key=lambda key: (-weights[key], key))
        groups.append([c for c in rare_causes if c[:4] == fields and path in c.paths])
        rare_causes = [c for c in rare_causes if c[:4] != fields or path not in c.paths]
    return groups
