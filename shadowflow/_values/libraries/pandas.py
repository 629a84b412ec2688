"""pandas' tables, series and scalars, and its implementation of `tables.TableLibrary`."""

import sys
from functools import partial
from typing import Any, cast

import numpy as np
import pandas as pd

from ..limits import MAX_TEXT_BYTES, MAX_VALUES, TABLES_TOO_LARGE, TOO_MANY_VALUES
from ..paths import LimitError
from ..registry import TypeHandler, TypeHandlers
from ..scalars import IMMUTABLE_TYPES, Literal, format_tagged
from ..snapshot.readers import create_subclass_handler_factory
from ..tables import COLUMN_COST, INDEX_COLUMN, VALUE_COLUMN, Column, Indexes, Table, TableLibrary

_OBJECT_COST = 64  # reading one object cell costs as much as copying this many bytes
_IMMUTABLE_CELLS = IMMUTABLE_TYPES | {pd.Timestamp, pd.Timedelta, type(pd.NA), type(pd.NaT)}


def take_rows(column: Column, rows: Indexes) -> Column:
    return column.iloc[rows.start : rows.stop] if type(rows) is range else column.take(rows)


def get_cells(column: Column) -> list[Any]:
    values: list[Any] = column.tolist()
    for index in get_true_indexes(column.isna().to_numpy()):
        values[index] = None
    return values


def is_text_column(column: Column) -> bool:
    values = column.cat.categories if column.dtype == "category" else column
    if values.dtype == object:  # `infer_dtype` reports a subclass, such as Markup, as a string
        return set(map(type, values[values.notna()].to_numpy())) <= {str}
    return bool(pd.api.types.is_string_dtype(values.dtype))


def unify_dtypes(left: Column, right: Column) -> tuple[Column, Column] | None:
    kinds = {left.dtype.kind, right.dtype.kind}
    if isinstance(left.dtype, pd.SparseDtype) or isinstance(right.dtype, pd.SparseDtype):
        return None
    is_numeric = kinds <= set("biufmM") or isinstance(left.dtype, pd.PeriodDtype)
    if left.dtype == right.dtype and is_numeric:
        return left, right
    if kinds == {"i"} or kinds == {"f"}:
        dtype = "Int64" if kinds == {"i"} else "float64"
        return left.astype(dtype), right.astype(dtype)
    if is_text_column(left) and is_text_column(right):
        is_comparable = left.dtype == right.dtype and left.dtype != object
        return (left, right) if is_comparable else (_cast_to_object(left), _cast_to_object(right))
    return None


def _cast_to_object(column: Column) -> Column:
    return pd.Series(column.to_numpy(object, na_value=None), dtype=object, copy=False)


def get_unequal_mask(left: Column, right: Column) -> Any:
    is_numpy = isinstance(left.dtype, np.dtype)
    mask = left.to_numpy() != right.to_numpy() if is_numpy else left.array != right.array
    if not isinstance(mask, np.ndarray):
        mask = mask.to_numpy(bool, na_value=True)
    return mask & ~(left.isna().to_numpy() & right.isna().to_numpy()) if mask.any() else mask


def get_floats(column: Column) -> Any:
    if column.dtype.kind != "f":
        return None
    numbers = column.to_numpy("float64", na_value=np.nan)
    return np.where(abs(numbers) < 1e150, numbers, np.nan)  # numpy warns of an overflow


def get_true_indexes(mask: Any) -> list[int]:
    return np.flatnonzero(mask).tolist()


def _hash_rows(columns: list[Column], key_count: int) -> Any:
    """Hash the key columns. Rows with equal hashes are offset by their rank in the others."""
    keys = np.zeros(len(columns[0]), "uint64")
    for column in columns[:key_count]:
        if is_text_column(column):  # much faster than pandas' process-independent hash
            column = pd.Series(np.fromiter(map(hash, _cast_to_object(column).to_numpy()), "int64"))
        keys = keys * np.uint64(1_000_003) ^ pd.util.hash_pandas_object(column, index=False).values
    if (index := pd.Index(keys)).is_unique:
        return index
    order = np.lexsort([*map(get_floats, columns[key_count:][::-1]), keys])
    ordered = keys[order]
    keys = keys.copy()
    keys[order] += (np.arange(len(keys)) - np.searchsorted(ordered, ordered)).astype("uint64")
    return pd.Index(keys)


def pair_rows(left: list[Column], right: list[Column], key_count: int) -> Indexes:
    right_rows = _hash_rows(right, key_count).get_indexer(_hash_rows(left, key_count))
    rows = np.flatnonzero(right_rows >= 0)
    is_unpaired = np.ones(len(right[0]), bool)
    is_unpaired[right_rows[rows]] = False
    return rows, right_rows[rows], get_true_indexes(right_rows < 0), get_true_indexes(is_unpaired)


def _extract_mutable_cells(column: Column) -> Column:
    if column.dtype == object and not _IMMUTABLE_CELLS.issuperset(map(type, column.to_numpy())):
        return get_cells(column)
    return column


def _get_copied_cell_size(dtype: Any) -> int:
    if "pyarrow" in str(getattr(dtype, "storage", "")):  # immutable, so it is shared
        return 0
    return _OBJECT_COST if pd.api.types.is_object_dtype(dtype) else getattr(dtype, "itemsize", 8)


def _read_table(value: Any) -> Table:
    is_series = value.ndim == 1
    if not is_series and value.shape[1] * COLUMN_COST > MAX_VALUES:
        raise LimitError(TOO_MANY_VALUES)
    row_size = sum(map(_get_copied_cell_size, [value.dtype] if is_series else value.dtypes))
    if (copied_size := len(value) * row_size) > MAX_TEXT_BYTES:
        raise LimitError(TABLES_TOO_LARGE)
    copy, index = value.copy(), value.index
    series = []  # of (name, column, dtype prefix)
    is_default = index.dtype == "int64" and index.equals(pd.RangeIndex(len(index)))
    if not is_default or index.name is not None:
        for level, name in enumerate(index.names):
            labels = pd.Series(index.get_level_values(level), copy=True)
            series.append((INDEX_COLUMN if name is None else name, labels, "index of "))
    series += [(VALUE_COLUMN, copy, "")] if is_series else [(n, c, "") for n, c in copy.items()]
    columns, dtypes = {}, {}
    for position, (name, column, prefix) in enumerate(series):
        key = (name, position) if name in columns else name
        columns[key], dtypes[key] = _extract_mutable_cells(column), f"{prefix}{column.dtype}"
        if getattr(column.dtype, "ordered", False):  # the order affects sorting and comparison
            dtypes[key] += f" in the order {column.dtype.categories.tolist()}"
        elif column.dtype == "category":  # `value_counts` also lists the unused categories
            unused = column.cat.categories.difference(column.dropna().unique())
            dtypes[key] += f" with unused {unused.tolist()}" if len(unused) else ""
    metadata = {"__attrs__": value.attrs or None, "__name__": value.name if is_series else None}
    size = sum(column.nbytes for _, column, _ in series)
    copy_native = None if list in map(type, columns.values()) else copy.copy
    name, length = f"pandas.{type(value).__name__}", len(copy)
    return Table(_LIBRARY, name, length, columns, dtypes, metadata, size, copied_size, copy_native)


def _read_as_literal(tag: str, value: Any) -> Literal:
    return Literal(format_tagged(tag, repr(value)))


def _read_interval(interval: Any) -> dict[str, Any]:
    return {"left": interval.left, "right": interval.right, "closed": interval.closed}


_LIBRARY = cast(TableLibrary, sys.modules[__name__])

TYPES: TypeHandlers = {
    "pandas.DataFrame": create_subclass_handler_factory("pandas", _read_table),
    "pandas.Series": create_subclass_handler_factory("pandas", _read_table),
    "pandas.MultiIndex": TypeHandler(
        lambda index: _read_table(index.to_frame(False, allow_duplicates=True))
    ),
    "pandas.Index": TypeHandler(lambda index: _read_table(pd.Series(index, name=index.name))),
    "pandas.ExtensionArray": TypeHandler(lambda array: _read_table(pd.Series(array))),
    "pandas.NAType": TypeHandler(partial(_read_as_literal, "missing")),
    "pandas.NaTType": TypeHandler(partial(_read_as_literal, "missing")),
    "pandas.Period": TypeHandler(partial(_read_as_literal, "period")),
    "pandas.Interval": TypeHandler(_read_interval),
}
