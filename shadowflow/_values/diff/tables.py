"""Compares two tables. Their library proves most cells equal; the rest are compared as trees."""

import math
from typing import Any, Protocol

from ..paths import Path, get_key_step
from ..patterns import ANY_INDEX, State, follow_steps
from ..rules import Rules
from ..scalars import Literal, format_tagged
from ..snapshot.native import find_unequal_indexes
from ..tables import INDEX_COLUMN, VALUE_COLUMN, Column, Indexes, Table
from ..tree import ABSENT, Change, Tree
from .pairing import RowMatcher

type Rows = tuple[Indexes, Indexes]
"""Row indexes in the left and the right table."""

_MAX_LISTED_CHANGES = 1000  # per column; the remainder is reported as one change
_MAX_MATCHER_ROWS = 200_000  # rows that the library could not pair, and that go to `RowMatcher`
_TOLERANCE_MARGIN = 0.999  # floats are exact enough except near the bound


class TreeDiffer(Protocol):
    rules: Rules
    changes: list[Change]
    ignored: list[Change]

    def compare(self, left: Tree, right: Tree, path: Path, state: State) -> None: ...
    def is_equivalent(self, left: Tree, right: Tree, state: State) -> bool: ...


class TableDiffer:
    """Adds changes to `differ`: at `[3].price` for a cell, and at `.price` for a whole column."""

    def __init__(
        self, differ: TreeDiffer, left: Table, right: Table, path: Path, state: State
    ) -> None:
        self._differ, self._tables, self._path, self._state = differ, (left, right), path, state
        self._is_unordered = state is not None and state.is_unordered
        self._library = left.library
        self._columns = [dict(left.columns), dict(right.columns)]
        if is_mixed := left.library is not right.library:
            polars: Any = (left if hasattr(left.library, "convert_to_polars") else right).library
            self._library = polars
            for table, columns in zip(self._tables, self._columns, strict=True):
                columns |= {key: polars.convert_to_polars(columns[key], table) for key in columns}
        has_one_index = (INDEX_COLUMN in left.columns) != (INDEX_COLUMN in right.columns)
        if has_one_index and (is_mixed or self._is_unordered):
            # An unnamed integer index is only the row numbers from before a filter or a sort.
            for table, columns in zip(self._tables, self._columns, strict=True):
                if table.dtypes.get(INDEX_COLUMN, "").startswith("index of int"):
                    del columns[INDEX_COLUMN]
        # The columns of both tables, with None where the library cannot compare them.
        self._shared = {k: self._unify_dtypes(k) for k in self._columns[0] if k in self._columns[1]}
        self._compared_keys = [key for key in self._shared if not self._is_ignored(key)]

    def compare_tables(self) -> None:
        self._compare_schemas()
        left_count, right_count = (table.row_count for table in self._tables)
        common_count = min(left_count, right_count)
        paired: Rows = range(common_count), range(common_count)
        unpaired: Rows = range(common_count, left_count), range(common_count, right_count)
        has_explicit_index = self._state is not None and self._state.has_explicit_index
        if self._is_unordered or (left_count != right_count and not has_explicit_index):
            paired, unpaired = self._pair_rows(paired, unpaired)
        for key in self._shared:
            self._compare_cells(key, paired)
        for side, rows in enumerate(unpaired):
            records = self._tables[side].get_records(list(rows[:_MAX_LISTED_CHANGES]))
            if (remainder := len(rows) - _MAX_LISTED_CHANGES) > 0:
                records.append(Literal(format_tagged("rows", f"{remainder} more")))
            for row, record in zip(rows, records, strict=False):
                self._compare_at(*((ABSENT, record) if side else (record, ABSENT)), row)

    def _compare_at(self, left: Tree, right: Tree, *steps: Any) -> None:
        self._differ.compare(left, right, (*self._path, *steps), follow_steps(self._state, steps))

    def _is_ignored(self, key: Any) -> bool:
        step = get_key_step(key)
        states = follow_steps(self._state, [step]), follow_steps(self._state, [ANY_INDEX, step])
        return any(state is not None and state.is_ignored for state in states)

    def _add_column_change(self, key: Any, left: Tree, right: Tree, *steps: Any) -> None:
        changes = self._differ.ignored if self._is_ignored(key) else self._differ.changes
        changes.append(Change((*self._path, get_key_step(key), *steps), left, right))

    def _compare_schemas(self) -> None:
        self._compare_at(*(table.metadata for table in self._tables))
        for key in self._columns[0] | self._columns[1]:
            left, right = (
                Literal(format_tagged("column", dtypes[key])) if key in dtypes else ABSENT
                for dtypes in (table.dtypes for table in self._tables)
            )
            is_retyped = self._differ.rules.compare_classes and left != right
            if key not in self._shared or (is_retyped and self._is_ignored(key)):
                self._add_column_change(key, left, right)
            elif is_retyped:
                self._compare_at(left, right, get_key_step(key), "__class__")
        compared_keys = set(self._compared_keys)
        orders = [[key for key in columns if key in compared_keys] for columns in self._columns]
        state = follow_steps(self._state, ["__columns__"])
        if orders[0] != orders[1] and not (state and state.is_unordered):
            changes = self._differ.ignored if state and state.is_ignored else self._differ.changes
            changes.append(Change((*self._path, "__columns__"), *orders))

    def _unify_dtypes(self, key: Any) -> tuple[Column, Column] | None:
        columns = self._columns[0][key], self._columns[1][key]
        return None if list in map(type, columns) else self._library.unify_dtypes(*columns)

    def _get_cells(self, key: Any, rows: Rows) -> list[list[Tree]]:
        return [
            table.get_trees(columns[key], indexes, self._library)
            for table, columns, indexes in zip(self._tables, self._columns, rows, strict=True)
        ]

    def _find_unequal_cells(self, key: Any, paired: Rows) -> list[int]:
        """Return the indexes into `paired` at which a column's cells are not proven equal."""
        library, rules = self._library, self._differ.rules
        if (columns := self._shared[key]) is None:
            return find_unequal_indexes(*self._get_cells(key, paired))
        left, right = map(library.take_rows, columns, paired, strict=True)
        mask = library.get_unequal_mask(left, right)
        if rules.has_tolerance and (x := library.get_floats(left)) is not None:
            y = library.get_floats(right)
            distance, rel_tol = abs(x - y), _TOLERANCE_MARGIN * rules.float_rel_tol
            is_close = distance < _TOLERANCE_MARGIN * rules.float_abs_tol
            is_close = is_close | (distance < abs(x) * rel_tol) | (distance < abs(y) * rel_tol)
            mask = mask & ~(is_close & (distance < math.inf))  # infinity and NaN are never close
        return library.get_true_indexes(mask)

    def _compare_cells(self, key: Any, paired: Rows) -> None:
        unequal, changes = self._find_unequal_cells(key, paired), self._differ.changes
        is_ignored, max_change_count = self._is_ignored(key), len(changes) + _MAX_LISTED_CHANGES
        steps = () if key == VALUE_COLUMN else (get_key_step(key),)
        for start in range(0, len(unequal), _MAX_LISTED_CHANGES):
            if is_ignored or len(changes) >= max_change_count:
                summary = Literal(format_tagged("cells", f"{len(unequal) - start} unequal"))
                # The path identifies the rows, so `recheck` calls them noise only if they all vary.
                digest = f"{hash(tuple(unequal[start:])) % 2**32:08x}"
                row_steps = [] if is_ignored else [Literal(format_tagged("rows", digest))]
                self._add_column_change(key, summary, summary, *row_steps)
                return
            batch = unequal[start : start + _MAX_LISTED_CHANGES]
            left_rows, right_rows = ([int(rows[index]) for index in batch] for rows in paired)
            cells = self._get_cells(key, (left_rows, right_rows))
            for row, left, right in zip(left_rows, *cells, strict=True):
                self._compare_at(left, right, row, *steps)

    def _pair_rows(self, paired: Any, unpaired: Any) -> tuple[Rows, Rows]:
        """Improve a positional pairing. Returns the pairs that may differ, and unpaired rows."""
        key_field = self._state.key_field if self._state else None
        keys = [key_field] if key_field in self._shared else self._compared_keys
        is_approximate = self._differ.rules.has_tolerance and keys != [key_field]
        key_columns, sort_columns = [], []
        for columns in filter(None, map(self._shared.get, keys)):
            if is_approximate and self._library.get_floats(columns[0]) is not None:
                sort_columns.append(columns)
            else:
                key_columns.append(columns)
        if (key_columns or sort_columns) and len(paired[0]):
            left, right = map(list, zip(*key_columns, *sort_columns, strict=True))
            rows = self._library.pair_rows(left, right, len(key_columns))
            paired, unpaired = rows[:2], rows[2:]
        unequal = {i for key in self._compared_keys for i in self._find_unequal_cells(key, paired)}
        if 2 * len(unequal) + sum(map(len, unpaired)) > _MAX_MATCHER_ROWS:
            return paired, unpaired
        for key in self._shared.keys() - self._compared_keys:
            self._compare_cells(key, paired)
        left, right = (
            sorted([*unpaired[side], *(int(paired[side][i]) for i in unequal)]) for side in (0, 1)
        )
        return self._pair_with_matcher(left, right, key_field)

    def _pair_with_matcher(
        self, left: list[int], right: list[int], key_field: str | None
    ) -> tuple[Rows, Rows]:
        keys = [key for key in self._shared if key in self._compared_keys or key == key_field]
        cells = {key: self._get_cells(key, (left, right)) for key in keys}
        left_records, right_records = (
            [{key: cells[key][side][index] for key in keys} for index in range(len(rows))]
            for side, rows in enumerate((left, right))
        )
        state = follow_steps(self._state, [ANY_INDEX])
        matcher = RowMatcher(
            (left_records, right_records),
            lambda _index: state,
            self._differ.rules,
            lambda i, j: self._differ.is_equivalent(left_records[i], right_records[j], state),
        )
        pairs = matcher.pair_unordered(key_field) if self._is_unordered else matcher.pair_in_order()
        paired = sorted((left[i], right[j]) for i, j in pairs if i is not None and j is not None)
        removed = sorted(left[i] for i, j in pairs if i is not None and j is None)
        added = sorted(right[j] for i, j in pairs if i is None and j is not None)
        return ([i for i, _ in paired], [j for _, j in paired]), (removed, added)
