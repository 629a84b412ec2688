"""polars' tables and series, and its implementation of `tables.TableLibrary`."""

import math
import sys
from contextlib import suppress
from typing import Any, cast

import polars as pl

from ..registry import TypeHandler, TypeHandlers
from ..scalars import Literal, format_tagged
from ..snapshot.readers import create_subclass_handler_factory
from ..tables import VALUE_COLUMN, Column, Indexes, Table, TableLibrary
from ..tree import Deferred, UnreadablePart

_TEXT_DTYPES = (pl.String, pl.Categorical, pl.Enum)


def take_rows(column: Column, rows: Indexes) -> Column:
    if type(rows) is range:
        return column.slice(rows.start, len(rows))
    return column.gather(pl.Series(rows, dtype=pl.Int64) if type(rows) is list else rows)


def _has_nanoseconds(dtype: Any) -> bool:
    if dtype == pl.Struct:
        return any(_has_nanoseconds(field.dtype) for field in dtype.fields)
    if dtype.is_nested():
        return _has_nanoseconds(dtype.inner)
    return dtype == pl.Time or getattr(dtype, "time_unit", None) == "ns"


def get_cells(column: Column) -> list[Any]:
    values: list[Any] = column.to_list()
    if not _has_nanoseconds(column.dtype):
        return values
    if column.dtype.is_nested():
        return [UnreadablePart("a nested column of nanoseconds")] * len(values)
    nanoseconds = column.to_physical() % 1000  # Python's types truncate to microseconds
    for index in get_true_indexes(nanoseconds != 0):
        text = f"{values[index]} +{nanoseconds[index]}ns"
        values[index] = Literal(format_tagged(type(values[index]).__name__, text))
    return values


def unify_dtypes(left: Column, right: Column) -> tuple[Column, Column] | None:
    dtypes = left.dtype, right.dtype
    if all(dtype in _TEXT_DTYPES for dtype in dtypes):
        return left.cast(pl.String), right.cast(pl.String)
    if left.dtype == right.dtype:
        return left, right
    if all(dtype.is_float() for dtype in dtypes):
        return left.cast(pl.Float64), right.cast(pl.Float64)
    if all(dtype.is_integer() for dtype in dtypes):
        with suppress(pl.exceptions.InvalidOperationError):
            return left.cast(pl.Int64), right.cast(pl.Int64)
    return None


def get_unequal_mask(left: Column, right: Column) -> Any:
    return left.ne_missing(right)


def get_floats(column: Column) -> Any:
    return column.cast(pl.Float64).fill_null(math.nan) if column.dtype.is_float() else None


def get_true_indexes(mask: Any) -> list[int]:
    return cast(list[int], mask.arg_true().to_list())


def _hash_rows(columns: list[Column], key_count: int) -> Any:
    """Hash the key columns. Rows with equal hashes are offset by their rank in the others."""
    frame = pl.DataFrame({str(index): column for index, column in enumerate(columns)})
    if key_count:
        hashes = frame[:, :key_count].hash_rows()
    else:
        hashes = pl.zeros(len(frame), pl.UInt64, eager=True)
    keys = frame.with_columns(hash=hashes).with_row_index("row")
    if hashes.n_unique() < len(hashes):
        keys = keys.sort("hash", *frame.columns[key_count:], "row")
        rank = pl.int_range(pl.len(), dtype=pl.UInt64).over("hash")
        keys = keys.with_columns(pl.col("hash") + rank)
    return keys.select("row", "hash")


def pair_rows(left: list[Column], right: list[Column], key_count: int) -> Indexes:
    has_integer_key = len(left) == key_count == 1 and left[0].dtype.is_integer()
    if has_integer_key and len(left[0]) == len(right[0]):  # sorting is faster than a join
        left_order, right_order = left[0].arg_sort(), right[0].arg_sort()
        if left[0].sort().equals(right[0].sort()):
            right_rows = right_order.clone().scatter(left_order, right_order)
            return range(len(left_order)), right_rows, [], []
    joined = _hash_rows(left, key_count).join(_hash_rows(right, key_count), "hash", how="full")
    sides = joined["row"], joined["row_right"]
    is_paired = sides[0].is_not_null() & sides[1].is_not_null()
    unpaired = [sorted(rows.filter(~is_paired).drop_nulls()) for rows in sides]
    return *(rows.filter(is_paired) for rows in sides), *unpaired


def convert_to_polars(column: Column, table: Table) -> Column:
    """Convert a column of either library. NaN becomes a missing value, as it is in pandas."""
    if type(column) is list:
        return column
    if table.library is not _LIBRARY:
        try:
            library: Any = table.library
            if column.dtype.kind not in "biufmM" and not library.is_text_column(column):
                raise TypeError
            column = pl.from_pandas(column.rename(""))
        except TypeError, ValueError, ImportError:  # some types convert only with pyarrow
            return table.get_trees(column)
    return column.fill_nan(None) if column.dtype.is_float() else column


def _read_table(value: Any) -> Table:
    copy, is_series = value.clone(), isinstance(value, pl.Series)  # polars copies on write
    series = {VALUE_COLUMN: copy} if is_series else copy.to_dict()
    dtypes = {name: str(column.dtype) for name, column in series.items()}
    columns = series | {name: c.to_list() for name, c in series.items() if c.dtype == pl.Object}
    metadata = {"__name__": (copy.name or None) if is_series else None}
    copy_native = None if list in map(type, columns.values()) else copy.clone
    name, size = f"polars.{type(value).__name__}", int(copy.estimated_size())
    return Table(_LIBRARY, name, len(copy), columns, dtypes, metadata, size, 0, copy_native)


_LIBRARY = cast(TableLibrary, sys.modules[__name__])

TYPES: TypeHandlers = {
    "polars.DataFrame": create_subclass_handler_factory("polars", _read_table),
    "polars.Series": create_subclass_handler_factory("polars", _read_table),
    "polars.LazyFrame": TypeHandler(lambda plan: Deferred(plan.clone().collect)),
}
