"""A diff that ignores the timestamps that are each side's own reading of the clock."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from .._recording.clock import TimeSpan, find_template, is_same_clock_reading
from .._values.diff import diff_snapshots, diff_trees
from .._values.rules import Rules
from .._values.scalars import format_scalar
from .._values.snapshot import Snapshot
from .._values.tree import ABSENT, Change, SetNode, Tree, TypedArray, unwrap_node

_MAX_OFFSETS = 10  # that are tried for the timestamps of one format


def diff_ignoring_clocks(
    current: Snapshot,
    candidate: Snapshot,
    spans: tuple[TimeSpan | None, TimeSpan | None],
    rules: Rules,
    candidate_value: object = None,
) -> tuple[list[Change], list[Change]]:
    """Return the significant differences, and the ignored ones."""
    all_changes, ignored = diff_snapshots(current, candidate, rules, candidate_value)
    current_span, candidate_span = spans
    if not (all_changes and current_span and candidate_span):
        return all_changes, ignored

    def is_clock_change(change: Change) -> bool:
        return is_same_clock_reading(change.current, current_span, change.candidate, candidate_span)

    changes: list[Change] = []
    for change in all_changes:
        (ignored if is_clock_change(change) else changes).append(change)
    # Rows that are paired by content stay unpaired while their timestamps differ.
    rows = [
        item.current for item in changes if type(unwrap_node(item.current)) in (dict, list, SetNode)
    ]
    candidates = [change.candidate for change in changes]
    rows += [item.path[-1] for item in changes if item.path and item.candidate is ABSENT]  # keys
    candidates += [item.path[-1] for item in changes if item.path and item.current is ABSENT]
    if rows and (aliases := _find_aliases(rows, current_span, candidates, candidate_span)):
        trees = (
            _apply_aliases(current.get_tree(), aliases),
            _apply_aliases(candidate.get_tree(), aliases),
        )
        remaining = diff_trees(*trees, (), rules.root_state, rules)[0]
        remaining = [change for change in remaining if not is_clock_change(change)]
        if len(remaining) < len(changes):
            return remaining, ignored + changes
    return changes, ignored


def _iterate_timestamps(node: Tree) -> Iterator[Any]:
    node = unwrap_node(node)
    if type(node) is SetNode:
        node = node.members
    if type(node) is dict or type(node) is list:
        for item in [*node, *node.values()] if type(node) is dict else node:
            yield from _iterate_timestamps(item)
    elif find_template(node):
        yield node


def _find_aliases(
    current: Tree, current_span: TimeSpan, candidate: Tree, candidate_span: TimeSpan
) -> dict[str, Any]:
    """Map the formatted scalars that agree by the clock rule to one of `current`'s."""
    current_values, candidate_values = (
        {format_scalar(value): value for value in _iterate_timestamps(tree)}
        for tree in (current, candidate)
    )
    aliases: dict[str, Any] = {}
    groups: defaultdict[str | None, list[Any]] = defaultdict(list)
    # A timestamp that both sides have is probably data, so it comes last.
    for text in sorted(current_values, key=candidate_values.__contains__):
        group = groups[find_template(value := current_values[text])]
        if alias := _find_alias(group, current_span, value, current_span):
            aliases[text] = alias
        elif len(group) < _MAX_OFFSETS:
            group.append(value)
    return aliases | {
        text: alias
        for text, value in candidate_values.items()
        if (alias := _find_alias(groups[find_template(value)], current_span, value, candidate_span))
    }


def _find_alias(group: list[Any], group_span: TimeSpan, value: object, span: TimeSpan) -> Any:
    agreeing = (item for item in group if is_same_clock_reading(item, group_span, value, span))
    return next(agreeing, None)


def _apply_aliases(node: Tree, aliases: dict[str, Any]) -> Tree:
    if type(node) is TypedArray:
        return node
    value = unwrap_node(node)
    if type(value) is dict:
        keys = dict.fromkeys(_apply_aliases(key, aliases) for key in value)
        items = [_apply_aliases(item, aliases) for item in value.values()]
        return dict(zip(keys if len(keys) == len(value) else value, items, strict=True))
    if type(value) is list:
        return [_apply_aliases(item, aliases) for item in value]
    if type(value) is SetNode:
        return SetNode(_apply_aliases(value.members, aliases))
    return aliases.get(format_scalar(value), node) if find_template(value) else node
