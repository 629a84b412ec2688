"""Makes a flush deterministic where SQLAlchemy iterates over a set, in object address order.

Both sides of a sampled call use one of the orders that SQLAlchemy could have used. Ignoring the
order in the comparison would not suffice, since event listeners derive other writes from it.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from sqlalchemy import __version__
from sqlalchemy.orm.attributes import instance_state
from sqlalchemy.util import IdentitySet, duck_type_collection

from ..._context import get_context
from ..._recording.interceptor import Interceptor
from ..._recording.patching import Patch, intercept, intercept_module_attribute


def _write_association_rows(
    _interceptor: Interceptor, original: Any, processor: Any, flush: Any, *row_lists: Any
) -> None:
    """Sort by parent. The sort is stable, so the members of a list keep the application's order."""
    relationship = processor.prop
    pairs = list(relationship.synchronize_pairs)
    if duck_type_collection(relationship.collection_class) is set:
        pairs += relationship.secondary_synchronize_pairs

    def get_sort_key(row: dict[str, Any]) -> list[str]:
        return [repr(row[column.key]) for _, column in pairs]  # the values may not be orderable

    original(processor, flush, *[sorted(rows, key=get_sort_key) for rows in row_lists])


def _split_action_subsets(_interceptor: Interceptor, original: Any, *args: Any) -> Iterator[Any]:
    """With a cycle of mappers, a subset's batches run in set order. Yield one batch per subset."""
    for actions in original(*args):
        for _, batch in groupby(sorted(actions, key=_get_batch_key), _get_batch_key):
            yield list(batch)


def _get_batch_key(action: Any) -> tuple[Any, ...]:
    return type(action).__name__, action.sort_key, getattr(action, "isdelete", False)


def _wrap_dirty(original: Any) -> Any:
    def get_dirty_rows(session: Any) -> Any:
        rows = original.__get__(session)
        return IdentitySet(sorted(rows, key=_get_row_key)) if get_context().interceptor else rows

    return property(get_dirty_rows)


def _get_row_key(row: Any) -> tuple[str, str]:
    return type(row).__name__, repr(instance_state(row).key)


_PROCESSOR = "ManyToManyDP" if __version__.startswith("2.0.") else "_ManyToManyDP"
PATCHES = [
    intercept(f"sqlalchemy.orm.dependency:{_PROCESSOR}", "_run_crud", _write_association_rows),
    intercept_module_attribute(
        "sqlalchemy.orm.unitofwork", "topological.sort_as_subsets", _split_action_subsets
    ),
    Patch("sqlalchemy.orm:Session", "dirty", _wrap_dirty),
]
