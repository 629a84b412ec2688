"""Reads any value into a tree. This traversal and `canonical` define equality."""

import math
from functools import lru_cache, partial
from itertools import batched
from typing import Any

from ..._errors import raise_if_interrupt
from .. import limits
from ..copy.budget import check_snapshot_time
from ..introspection import is_library_module
from ..paths import LimitError, UnreadableError, get_key_step
from ..patterns import State
from ..registry import registry, snapshot_leaf_types
from ..scalars import IMMUTABLE_TYPES, LENGTH_ESTIMATORS, Literal, format_tagged
from ..tables import COLUMN_COST, Table
from ..tree import (
    Body,
    Deferred,
    FetchRelations,
    LoadedRelation,
    Opaque,
    SafeText,
    SetNode,
    Tree,
    TypedArray,
    UnreadablePart,
)
from .canonical import format_tree
from .readers import EnumMember

NODE_TYPES = frozenset(
    {UnreadablePart, Deferred, LoadedRelation, Body, SetNode, SafeText, Table, TypedArray, Opaque}
)
"""The nodes that a type handler may include in the data that it returns."""
_PLAIN_KEY_TYPES = frozenset({str, int})
_DEFERRED_COST = 4  # in objects, because its type handler had to make a copy
_MAX_SHORT_INT = 2**64
_STEPS_PER_TIME_CHECK = 128


@lru_cache(maxsize=1024)
def get_class_literal(name: str) -> Literal:
    return Literal(format_tagged("class", name))


def _set_container_class(error: UnreadableError, cls: type) -> None:
    """Report the innermost application class, or else the outermost library class."""
    inner_class = error.container_class
    is_final = inner_class is not None and not is_library_module(inner_class.__module__)
    if cls.__module__ != "builtins" and not (is_final or isinstance(error, LimitError)):
        error.container_class = cls


class Walker:
    """The traversal for one snapshot. Each `state` tracks the flow's `ignore` patterns."""

    def __init__(self, *, compare_classes: bool) -> None:
        self._compare_classes = compare_classes
        self._remaining_values = limits.MAX_VALUES - 1
        self._remaining_bytes = limits.MAX_TEXT_BYTES
        self._remaining_objects: float = limits.MAX_OBJECTS
        self._step_count = 0
        self._shared_table_bytes = 0
        self._ancestor_depths: dict[int, int] = {}  # by id
        self._deferred: list[tuple[Deferred, int, State]] = []
        self.pending_relations: dict[FetchRelations, list[tuple[LoadedRelation, State]]] = {}

    @property
    def size(self) -> int:
        value_count = limits.MAX_VALUES - self._remaining_values
        text_bytes = limits.MAX_TEXT_BYTES - self._remaining_bytes
        return 64 * value_count + text_bytes + self._shared_table_bytes

    def read(self, value: Any, state: State, depth: int = 0) -> Tree:
        """Walk a top-level value, and add a remedy to any error."""
        try:
            return self._walk(value, depth, state)
        except LimitError as error:
            raise error.with_remedy() from None
        except UnreadableError as error:
            if error.remedy is None and ";" not in error.description:
                error.remedy = "use ignore, normalize or register_type"
            raise

    def finish(self) -> None:
        """Load the deferred values. This may run queries, so call it only in the shadow."""
        self._remaining_objects = math.inf  # that limit protects the caller's latency
        while self._deferred:
            node, depth, state = self._deferred.pop()
            node.tree = self.read(node.load(), state, depth)

    def fetch_relations(self) -> None:
        """Set the `database_tree` of each cached relation. Call it only in the shadow."""
        walker = Walker(compare_classes=self._compare_classes)
        walker._remaining_objects = math.inf
        while self.pending_relations:
            fetch, relations = self.pending_relations.popitem()
            rows = fetch([node.owner for node, _ in relations])
            for (node, state), row in zip(relations, rows, strict=True):
                tree = walker._walk(row, 0, state)
                if type(tree) is type(node.tree) is dict:  # the cached row may lack some columns
                    tree = {key: item for key, item in tree.items() if key in node.tree}
                node.database_tree = tree
        walker.finish()

    def _walk(self, value: Any, depth: int, state: State) -> Tree:
        # One method, because a call per node is slow, and MAX_DEPTH levels must fit in the stack.
        if state is not None and state.is_ignored:
            return self._walk_ignored(value, depth)
        self._step_count += 1
        if not self._step_count % _STEPS_PER_TIME_CHECK:
            check_snapshot_time()
        cls, value_id = type(value), id(value)
        if value_id in self._ancestor_depths:
            return self._read_cycle(cls, depth - self._ancestor_depths[value_id])
        node: Any
        if cls is dict or cls is list or cls is tuple:
            if len(value) > self._remaining_values:
                raise LimitError(limits.TOO_MANY_VALUES)
            # Iterate over a copy, because another thread may resize the original.
            node = value.copy() if cls is dict else [*value]
        elif cls in NODE_TYPES:
            return self._walk_node(value, cls, depth, state)
        elif cls in snapshot_leaf_types:
            self._count_leaf_length(value)
            return value
        else:
            self._remaining_objects -= 1
            if self._remaining_objects < 0:
                raise LimitError(limits.TOO_MANY_OBJECTS)
            try:
                handler = registry[cls]
                node = handler.snapshot(value)
            except UnreadableError, RecursionError:
                raise
            except Exception as error:
                raise_if_interrupt(error)
                cause = f"{cls.__name__}, which raised {type(error).__name__}"
                raise UnreadableError(cause) from error
            if handler.name is None:
                self._ancestor_depths[value_id] = depth
                try:
                    node = self._walk_node(node, cls, depth, state)
                except UnreadableError as error:
                    if type(node) is not UnreadablePart:
                        _set_container_class(error, cls)
                    raise
                del self._ancestor_depths[value_id]
                return node
            if self._compare_classes:
                node["__class__"] = get_class_literal(handler.name)
        self._remaining_values -= len(node)
        if self._remaining_values < 0:
            raise LimitError(limits.TOO_MANY_VALUES)
        if depth >= limits.MAX_DEPTH:
            raise LimitError(limits.TOO_DEEP)

        is_list, text_length = type(node) is list, 0
        if not is_list:
            for key in node:
                if type(key) is str:
                    text_length += len(key)
                elif type(key) is not int or abs(key) > _MAX_SHORT_INT:
                    node, text_length = self._canonicalize_keys(node, depth + 1), 0
                    break
        for key, item in enumerate(node) if is_list else node.items():
            if (cls := type(item)) not in snapshot_leaf_types:
                self._ancestor_depths[value_id] = depth
                try:
                    item_state = state and state.advance(key if is_list else get_key_step(key))
                    node[key] = self._walk(item, depth + 1, item_state)
                except UnreadableError as error:
                    error.prepend_step(key if is_list else get_key_step(key))
                    _set_container_class(error, type(value))
                    raise
                del self._ancestor_depths[value_id]
            elif cls is str:
                text_length += len(item)
            elif cls in LENGTH_ESTIMATORS and (cls is not int or abs(item) > _MAX_SHORT_INT):
                text_length += LENGTH_ESTIMATORS[cls](item)
        self._remaining_bytes -= text_length
        if self._remaining_bytes < 0:
            raise LimitError(limits.TOO_MUCH_TEXT)
        return node

    def _count_leaf_length(self, leaf: Any) -> None:
        """Many references to one long string take little memory until packed or formatted."""
        if type(leaf) in LENGTH_ESTIMATORS:
            self._remaining_bytes -= LENGTH_ESTIMATORS[type(leaf)](leaf)
            if self._remaining_bytes < 0:
                raise LimitError(limits.TOO_MUCH_TEXT)

    def _walk_node(self, data: Any, source_class: type, depth: int, state: State) -> Tree:
        """Walk what the handler of `source_class` returned, which may be one of `NODE_TYPES`."""
        cls = type(data)
        if cls is UnreadablePart:
            raise UnreadableError(data.cause, remedy=data.remedy)
        if cls is Table:
            return self._walk_table(data, depth, state)
        if cls is SetNode:
            return SetNode(self._walk(data.members, depth, state))
        if cls is TypedArray:
            items = self._walk(data.tree, depth, state)
            return TypedArray(items, data.dtype) if self._compare_classes else items
        if cls is LoadedRelation:
            is_back_reference = id(data.tree) in self._ancestor_depths
            fetch = None if is_back_reference else data.fetch
            node = LoadedRelation(self._walk(data.tree, depth, state), fetch, data.owner)
            if fetch:
                self.pending_relations.setdefault(fetch, []).append((node, state))
            return node
        if cls is EnumMember:
            return Literal(f"enum({format_tree(self._walk(data.parts, depth, None))[1:-1]})")
        if cls is SafeText or cls is Body:
            self._count_leaf_length(data.tree if cls is SafeText else data.data)
        elif cls is Deferred:
            self._remaining_objects -= _DEFERRED_COST
            self._deferred.append((data, depth, state))
        elif cls is not Opaque and not (cls is source_class and cls in IMMUTABLE_TYPES):
            return self._walk(data, depth, state)
        return data

    def _walk_table(self, table: Table, depth: int, state: State) -> Table:
        self._remaining_values -= COLUMN_COST * (1 + len(table.columns))
        self._remaining_bytes -= table.copied_size
        self._shared_table_bytes += max(table.size - table.copied_size, 0)
        if self._remaining_values < 0:
            raise LimitError(limits.TOO_MANY_VALUES)
        if self._remaining_bytes < 0:
            raise LimitError(limits.TABLES_TOO_LARGE)
        table.columns = self._canonicalize_keys(table.columns, depth + 1)
        table.dtypes = dict(zip(table.columns, table.dtypes.values(), strict=True))
        for key, column in table.columns.items():
            if type(column) is not list:
                continue
            try:
                cells = self._walk(column, depth + 1, state and state.advance(get_key_step(key)))
            except UnreadableError as error:
                error.prepend_step(get_key_step(key))
                raise
            table.columns[key] = cells if type(cells) is list else [cells] * table.row_count
        metadata = {name: item for name, item in table.metadata.items() if item is not None}
        table.metadata = self._walk(metadata, depth, state)
        if self._compare_classes:
            table.metadata["__class__"] = get_class_literal(table.class_name)
        table.read_cells = partial(_read_cells, self._compare_classes)
        return table

    def _canonicalize_keys(self, node: dict[Any, Any], depth: int) -> dict[Any, Any]:
        """Replace each key that is not a `str` or an `int` by its canonical string."""
        result = {}
        for key, item in node.items():
            tree = self._walk(key, depth, None)
            result[tree if type(tree) in _PLAIN_KEY_TYPES else Literal(format_tree(tree))] = item
        if len(result) < len(node):
            raise UnreadableError("dict, whose keys have duplicate canonical forms")
        return result

    def _read_cycle(self, cls: type, distance: int) -> Literal:
        if distance and registry[cls].has_back_references:
            return Literal(f"ancestor({distance})")
        raise UnreadableError(f"{cls.__name__}, which contains itself")

    def _walk_ignored(self, value: Any, depth: int) -> Tree:
        """Under an ignored path, an unreadable value is not an error."""
        checkpoint = self._remaining_values, self._ancestor_depths.copy()
        try:
            return self._walk(value, depth, None)
        except LimitError:
            raise
        except UnreadableError:
            self._remaining_values, self._ancestor_depths = checkpoint
            return Opaque()


def _read_cells(compare_classes: bool, cells: list[Any]) -> list[Tree]:
    """Read a column in the shadow, in batches, because MAX_VALUES does not apply to tables."""
    if snapshot_leaf_types.issuperset(map(type, cells)):
        return cells
    trees = []
    for batch in batched(cells, 1000, strict=False):
        trees += Walker(compare_classes=compare_classes).read(batch, None)
    return trees
