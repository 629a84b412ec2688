"""Applies the functions of the `normalize` option to a tree. They run in the shadow."""

from collections.abc import Callable
from typing import Any

from ..._errors import raise_if_interrupt
from ..paths import UnreadableError, get_key_step
from ..patterns import ANY_INDEX, PatternState, State
from ..tables import VALUE_COLUMN, Table
from ..tree import Body, Deferred, LoadedRelation, SetNode, Tree, TypedArray, unwrap_node

type ReadTree = Callable[[object], Tree]


def _copy_as_data(node: Tree) -> Any:
    """Convert a tree to new built-in containers, which a normalizer may mutate."""
    node = unwrap_node(node)
    if type(node) is dict:
        return {key: _copy_as_data(item) for key, item in node.items()}
    if type(node) is list:
        return list(map(_copy_as_data, node))
    if type(node) is Table:
        return node.copy_native() if node.copy_native else _copy_as_data(node.get_records())
    if type(node) is SetNode:
        members = _copy_as_data(node.members)
        return members if {dict, list, set} & set(map(type, members)) else set(members)
    return node


def _call_normalizer(normalizer: Callable[[Any], object], data: object) -> object:
    try:
        return normalizer(data)
    except UnreadableError:
        raise
    except Exception as error:
        raise_if_interrupt(error)
        cause = f"a value that made it raise {type(error).__name__}"
        raise UnreadableError(cause, remedy="fix the normalize function") from error


def _normalize_table(table: Table, state: PatternState, read_tree: ReadTree) -> Tree:
    row_state = state.advance(ANY_INDEX)
    normalizes_rows = row_state and row_state.normalizers and VALUE_COLUMN not in table.columns
    if state.has_explicit_index or normalizes_rows:
        return apply_normalizers(table.get_records(), state, read_tree)
    for key, column in table.columns.items():
        step = get_key_step(key)
        cell_state = row_state if key == VALUE_COLUMN else row_state and row_state.advance(step)
        if not (cell_state and cell_state.normalizers):
            cell_state = state.advance(step)  # a pattern for the column applies to each cell
        if cell_state and cell_state.normalizers:
            cells = table.get_trees(column)
            table.columns[key] = [apply_normalizers(cell, cell_state, read_tree) for cell in cells]
            table.dtypes[key] = "normalized"
    return table


def apply_normalizers(node: Tree, state: State, read_tree: ReadTree) -> Tree:
    """Replace each node that a pattern matches by `read_tree` of its normalizer's output."""
    if state is None or state.is_ignored:
        return node
    if state.normalizers:
        for normalizer in state.normalizers:
            node = read_tree(_call_normalizer(normalizer, _copy_as_data(node)))
        if (state := state.remove_normalizers()) is None:
            return node
    cls = type(node)
    if cls is Table:
        return _normalize_table(node, state, read_tree)
    if cls is Body or cls is Deferred:
        return apply_normalizers(node.tree, state, read_tree)
    if cls is LoadedRelation:
        tree = apply_normalizers(node.tree, state, read_tree)
        if node.database_tree is node.tree:
            node.database_tree = tree
        node.tree = tree
    elif cls is TypedArray:
        node.tree = apply_normalizers(node.tree, state, read_tree)
    elif cls is SetNode:
        apply_normalizers(node.members, state, read_tree)
    elif cls is dict or cls is list:
        for key, item in node.items() if cls is dict else enumerate(node):
            step = get_key_step(key) if cls is dict else key
            try:
                node[key] = apply_normalizers(item, state.advance(step), read_tree)
            except UnreadableError as error:
                error.prepend_step(step)
                raise
    return node
