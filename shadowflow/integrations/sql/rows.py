"""Rows are recorded as tuples, and replayed in the row format of the shadow's cursor."""

from collections import namedtuple
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import islice
from types import SimpleNamespace
from typing import Any
lazy import sqlite3

lazy from psycopg2.extras import DictRow, RealDictRow

Column = namedtuple(
    "Column",
    "name type_code display_size internal_size precision scale null_ok",
    defaults=(None, None, None, None, None, None),
)

_ROW_FORMATS = {
    "sqlite3.Row": "sqlite",
    "psycopg.tuple_row": "tuple",
    "psycopg.dict_row": "dict",
    "psycopg.namedtuple_row": "named",
    "psycopg2.cursor": "tuple",
    "psycopg2.DictCursor": "list",
    "psycopg2.RealDictCursor": "ordered",
    "psycopg2.NamedTupleCursor": "named",
} | {
    f"{package}.{buffering}{name}": row_format
    for package in ("pymysql", "MySQLdb")
    for buffering in ("", "SS")
    for name, row_format in (("Cursor", "tuple"), ("DictCursor", "dict"))
}
KNOWN_ROW_FORMATS = frozenset(_ROW_FORMATS.values())


def get_row_format(factory: Any) -> str:
    """Return the row format of a row factory or a cursor class. An unknown one gets its name."""
    if factory is None or type(factory) is str:
        return factory or "tuple"
    module = str(getattr(factory, "__module__", ""))
    name = getattr(factory, "__qualname__", type(factory).__qualname__)
    closure = [cell.cell_contents for cell in getattr(factory, "__closure__", None) or ()]
    name += "".join(f" {value.__qualname__}" for value in closure if hasattr(value, "__qualname__"))
    return _ROW_FORMATS.get(f"{module.partition('.')[0]}.{name}") or f"{module}.{name}"


def get_row_factory(cursor: Any) -> Any:
    if hasattr(cursor, "pgresult") or hasattr(cursor, "executescript"):
        return cursor.row_factory
    modules = (base.__module__ for base in cursor.__class__.__mro__)
    is_driver_class = any(name.startswith(("psycopg2", "pymysql", "MySQLdb")) for name in modules)
    return cursor.__class__ if is_driver_class else None


def build_response_header(cursor: Any) -> dict[str, Any]:
    """Return the response to the last statement of a driver's `cursor`, without its rows."""
    names: tuple[str, ...] | None
    result, is_buffered = getattr(cursor, "pgresult", None), not getattr(cursor, "name", None)
    if result is not None and result.nfields:  # psycopg's `description` is slow
        indexes = range(result.nfields)
        names = tuple(map(bytes.decode, map(result.fname, indexes)))
        types = tuple(map(result.ftype, indexes))
    elif description := cursor.description:
        names = tuple([column[0] for column in description])
        types = tuple([column[1] if type(column[1]) is int else None for column in description])
    else:  # psycopg2 describes a server-side cursor only after its first fetch
        names, types = None if is_buffered else (), ()
    return {
        "names": names,
        "types": types,
        "rowcount": cursor.rowcount,
        "lastrowid": getattr(cursor, "lastrowid", None),
        "rows": [],
        "whole": names is None or (result is not None and not result.ntuples and is_buffered),
    }


def split_results(response: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Return the results of `executemany(returning=True)`, or None if their sizes are unknown."""
    if not (sizes := response.get("result_sizes")):
        return None
    results, rows = [], iter(response["rows"])
    for size in sizes:
        result_rows = list(islice(rows, size))
        is_whole = response["whole"] or len(result_rows) == size
        results.append(response | {"rows": result_rows, "rowcount": size, "whole": is_whole})
    return results


@lru_cache(128)
def create_row_converter(row_format: str, names: tuple[str, ...]) -> Callable[[Any], Any]:
    """Return a function that converts a recorded tuple to a known `row_format`."""
    match row_format:
        case "dict":
            return lambda row: dict(zip(names, row, strict=True))
        case "ordered":
            return lambda row: RealDictRow(zip(names, row, strict=True))
        case "named":
            return namedtuple("Row", names, rename=True)._make  # type: ignore[attr-defined,no-any-return]
        case "list":
            return partial(_create_dict_row, names)
        case "sqlite":  # a `sqlite3.Row` takes its keys from a real cursor
            columns = ", ".join('NULL AS "{}"'.format(name.replace('"', '""')) for name in names)
            connection = sqlite3.connect(":memory:")
            cursor = connection.execute(f"SELECT {columns}")
            connection.close()
            return lambda row: sqlite3.Row(cursor, tuple(row))
    return tuple


def _create_dict_row(names: tuple[str, ...], values: Any) -> Any:
    indexes = {name: index for index, name in enumerate(names)}
    row = DictRow(SimpleNamespace(index=indexes, description=names))
    list.__setitem__(row, slice(None), values)
    return row
