"""Describes unflushed changes, which a function often leaves to its caller's commit."""

from collections.abc import Iterable, Iterator
from typing import Any

from sqlalchemy import ClauseElement
from sqlalchemy.orm import MANYTOONE, ONETOMANY
from sqlalchemy.orm.attributes import instance_state

from ..._values.paths import declare_field_names

declare_field_names(["unflushed", "model", "key", "added", "removed", "parameters"])


def get_unflushed_changes(sessions: Iterable[Any]) -> list[dict[str, object]]:
    """Return one change per row, without loading or flushing anything."""
    return [change for session in sessions for change in _get_session_changes(session)]


def _get_session_changes(session: Any) -> Iterator[dict[str, object]]:
    for state in sorted(session._new, key=lambda state: state.insert_order):
        values = _get_changed_values(state)
        values = {name: value for name, value in values.items() if value is not None}
        yield {"verb": "insert", "model": state.class_.__name__, "values": values}
    states = {*session.identity_map._modified, *session._deleted}
    for state in sorted(states, key=lambda state: (state.class_.__name__, repr(state.identity))):
        row = {"model": state.class_.__name__, "key": _get_key(state)}
        if state in session._deleted:
            yield {"verb": "delete", **row}
        elif values := _get_changed_values(state):
            yield {"verb": "update", **row, "values": values}


def _get_key(state: Any) -> object:
    """A row without a primary key is identified by its insertion order in the session."""
    if state.identity is None:
        return {"new": state.insert_order}
    return state.identity[0] if len(state.identity) == 1 else list(state.identity)


def _get_sorted_keys(rows: Iterable[Any]) -> list[object]:
    return sorted((_get_key(instance_state(row)) for row in rows if row is not None), key=repr)


def _get_changed_values(state: Any) -> dict[str, object]:
    values: dict[str, object] = {}
    for column in state.mapper.column_attrs:
        if column.key in state.committed_state and (added := state.attrs[column.key].history.added):
            values[column.key] = _serialize_expression(added[0])
    for relation in state.mapper.relationships:
        has_backref = relation.direction is ONETOMANY and relation._reverse_property
        if relation.key not in state.committed_state or relation.viewonly or has_backref:
            continue
        added, _, deleted = state.attrs[relation.key].history
        if relation.direction is MANYTOONE and added:  # `line.order = order` is `line.order_id = 7`
            columns = list(relation.local_columns)
            name = columns[0].key if len(columns) == 1 else relation.key
            values[name] = next(iter(_get_sorted_keys(added)), None)
        elif added or deleted:
            added_keys, removed_keys = _get_sorted_keys(added), _get_sorted_keys(deleted)
            values[relation.key] = {"added": added_keys, "removed": removed_keys}
    declare_field_names(values)
    return values


def _serialize_expression(value: Any) -> object:
    if isinstance(value, ClauseElement):
        compiled: Any = value.compile()
        return {"sql": str(compiled), "parameters": compiled.params}
    return value
