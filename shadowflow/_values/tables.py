"""A pandas or polars table in a snapshot. Its columns stay in their library's native format."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from .scalars import Literal, format_tagged

type Column = Any
"""A library's series, or a list of trees if the cells are mutable objects."""
type Indexes = Any
"""Row indexes: a `range`, a list, or a library's array of integers."""

VALUE_COLUMN = "__value__"  # the only column of a series
INDEX_COLUMN = "__index__"  # an unnamed index
COLUMN_COST = 200  # reading one column costs as much as reading this many values


class TableLibrary(Protocol):
    """Vectorized column operations. They only prove cells equal; the diff compares the rest."""

    def take_rows(self, column: Column, rows: Indexes) -> Column: ...

    def get_cells(self, column: Column) -> list[Any]:
        """Return a column as Python values, with None for a missing value."""

    def unify_dtypes(self, left: Column, right: Column) -> tuple[Column, Column] | None:
        """Cast two columns to one dtype in which equal cells are equal values, if there is one."""

    def get_unequal_mask(self, left: Column, right: Column) -> Any:
        """Return a mask of the cells that differ, in two columns from `unify_dtypes`."""

    def get_floats(self, column: Column) -> Any:
        """Return a float column as an array with NaN for a missing value. None for other dtypes."""

    def get_true_indexes(self, mask: Any) -> list[int]: ...

    def pair_rows(self, left: list[Column], right: list[Column], key_count: int) -> Indexes:
        """Pair the rows that are equal in the first `key_count` columns, sorted by the others.

        Returns four sequences: left and right paired rows, then left and right unpaired rows.
        """


@dataclass(eq=False, repr=False)
class Table:
    library: TableLibrary
    class_name: str
    row_count: int
    columns: dict[Any, Column]
    dtypes: dict[Any, str]
    metadata: dict[str, Any]
    size: int  # in bytes
    copied_size: int = 0  # the part of `size` that the snapshot had to copy
    copy_native: Callable[[], object] | None = None  # returns the library's object, for `normalize`
    read_cells: Callable[[list[Any]], list[Any]] = list  # converts Python values to trees

    def get_trees(
        self, column: Column, rows: Indexes = None, library: TableLibrary | None = None
    ) -> list[Any]:
        """Return the cells of `column` at `rows` (by default, all rows) as trees."""
        rows = range(self.row_count) if rows is None else rows
        if type(column) is list:
            return [column[row] for row in rows]
        library = library or self.library
        return self.read_cells(library.get_cells(library.take_rows(column, rows)))

    def get_records(self, rows: Indexes = None) -> list[Any]:
        """Return rows as dicts, or as values for a series with no index."""
        rows = range(self.row_count) if rows is None else rows
        columns = [self.get_trees(column, rows) for column in self.columns.values()]
        if list(self.columns) == [VALUE_COLUMN]:
            return columns[0]
        cells = zip(*columns, strict=True) if columns else [()] * len(rows)
        return [dict(zip(self.columns, row, strict=True)) for row in cells]

    def to_dict(self) -> dict[str, Any]:
        """Return everything that is compared under the default rules."""
        columns = [[key, self.dtypes[key], self.get_trees(c)] for key, c in self.columns.items()]
        return {**self.metadata, "columns": columns, "rows": self.row_count}

    def get_summary(self) -> Literal:
        shape = f"{self.row_count} rows, {len(self.columns)} columns"
        return Literal(format_tagged("table", shape))
