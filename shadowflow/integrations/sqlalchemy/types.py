"""Snapshots and copies of SQLAlchemy's rows. Only loaded state is read: `getattr` could query."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import LoaderCallableStatus, PassiveFlag, attributes

from ..._settings import settings
from ..._values.copy.copier import Copier, create_placeholder, share_original
from ..._values.introspection import PublicNames
from ..._values.registry import TypeHandler, TypeHandlers
from ..._values.tree import Deferred, LoadedRelation, UnreadablePart
from ..web.cases import serialize_row
from .sessions import get_shadow_sessions

_WAS_CONTENT = "shadowflow.content"
_ORIGINAL = "shadowflow.original"  # the source row of a copy that `normalize` receives


def _get_members(related: Any) -> list[Any]:
    if hasattr(related, "_sa_adapter"):
        return list(related._sa_iterator())
    return [] if related is None else [related]


def _get_reachable_states(related: Any, origin: Any) -> Iterator[Any]:
    seen, rows = {origin}, _get_members(related)
    while rows:
        state = attributes.instance_state(rows.pop())
        if state not in seen:
            seen.add(state)
            yield state
            for name in state.mapper.relationships.keys():  # noqa: SIM118 (not a dict)
                rows += _get_members(state.dict.get(name))


def _is_content(state: Any, name: str, related: Any) -> bool:
    """Whether a loaded relationship may differ from the database. Otherwise it is a cache."""
    session = state.session
    if (row := state.info.get(_ORIGINAL)) is not None:
        states = _get_reachable_states(related, state)
        is_changed = name in state.committed_state or any(other.modified for other in states)
        return is_changed or _is_content(attributes.instance_state(row), name, vars(row).get(name))
    if not state.persistent or name in state.committed_state:
        return True
    if state.load_options and hasattr(related, "_sa_adapter"):  # the query may have filtered it
        return True
    return session.identity_map.check_modified() and any(
        other.modified or not other.persistent for other in _get_reachable_states(related, state)
    )


def _read_unloaded_columns(row: Any, names: set[str]) -> dict[str, Any]:
    """Read the columns `names`, which are not loaded. An expired one has the database's value."""
    state, values, expired = attributes.instance_state(row), {}, []
    for name in sorted(names):
        is_deferred = state.mapper.attrs[name].deferred
        if name in state.dict:  # `normalize` has loaded it since
            values[name] = state.dict[name]
        elif name in state.expired_attributes and not is_deferred:
            expired.append(name)
        elif state.key is None or not (is_deferred or name in state.callables):
            values[name] = None  # never set
    cause = f"an expired column of {type(row).__name__}"
    unreadable = UnreadablePart(cause, "refresh the row, or use expire_on_commit=False,")
    session, mapper, identity = state.session, state.mapper, state.identity
    if not (expired and session and identity and _is_isolated()):
        return values | dict.fromkeys(expired, unreadable)

    @cache
    def load_columns() -> Any:
        key = [column == part for column, part in zip(mapper.primary_key, identity, strict=True)]
        query = select(*[getattr(mapper.class_, name) for name in expired]).where(*key)
        row = session.execute(query.execution_options(autoflush=False)).first()
        return dict(zip(expired, row or [unreadable] * len(expired), strict=True))

    def load_column(name: str) -> Any:
        return load_columns()[name]

    return values | {name: Deferred(partial(load_column, name)) for name in expired}


class _MappedClass:
    def __init__(self, cls: Any) -> None:
        mapper = cls._sa_class_manager.mapper
        self._columns = set(mapper.column_attrs.keys())
        self._relationships = set(mapper.relationships.keys())
        queries = [item for item in mapper.relationships if item.lazy in ("dynamic", "write_only")]
        self._query_names = {relationship.key for relationship in queries}
        self._names = PublicNames(cls, dict.fromkeys(self._columns | self._relationships, True))

    def read_row(self, row: Any) -> dict[str, Any]:
        state, loaded = attributes.instance_state(row), vars(row).copy()
        if unloaded := self._columns - loaded.keys():
            loaded |= _read_unloaded_columns(state.info.get(_ORIGINAL, row), unloaded)
        for name in self._relationships & loaded.keys():
            related = loaded[name]
            # On a new row, attribute access alone creates an empty value.
            is_default = state.key is None and not _get_members(related)
            if name in self._query_names and name in state.committed_state:
                cause = f"unflushed changes to a collection of {type(row).__name__}"
                loaded[name] = UnreadablePart(cause)
            elif name in self._query_names or is_default:
                del loaded[name]
            elif not _is_content(state, name, related):
                del loaded[name]
                if name in state.info.get(_WAS_CONTENT, ()):
                    loaded[name] = LoadedRelation(related)
        return self._names.select(loaded)

    def copy_row(self, copier: Copier, row: Any) -> Any:
        state, loaded = attributes.instance_state(row), vars(row).copy()
        copy = copier.memoize(row, state.manager.new_instance())
        del loaded["_sa_instance_state"]
        relations = {name: loaded.pop(name) for name in self._relationships & loaded.keys()}
        loaded_names = relations.keys() - self._query_names
        related = {name: _get_members(relations[name]) for name in loaded_names}
        vars(copy).update(copier.copy_fields(loaded))
        for name, rows in copier.copy_fields(related).items():
            value = rows if state.mapper.relationships[name].uselist else next(iter(rows), None)
            attributes.set_committed_value(copy, name, value)
        copy_state = attributes.instance_state(copy)
        copy_state.key, copy_state.identity_token = state.key, state.identity_token
        if copier.for_normalize:
            copy_state.info[_ORIGINAL] = row
            names = (self._columns | self._relationships) - self._query_names - vars(copy).keys()
            copy_state.callables = {name: partial(_load_copy, copier, row, name) for name in names}
            if self._query_names:  # such a relationship is a query, in its row's session
                copy_state.session_id = state.session_id
        elif state.key is not None:
            copy_state.expired_attributes.update(state.expired_attributes)
            copy_state.load_options, copy_state.load_path = state.load_options, state.load_path
            copy_state.callables = dict(state.callables)
            # The copy has no pending changes, which the shadow would try to flush.
            copy_state.info[_WAS_CONTENT] = {
                name for name in related if _is_content(state, name, relations[name])
            }
            if (session := state.session) is not None:
                copier.shadow_callbacks.append(partial(_attach_row, copy_state, session))
        return copy


def _load_copy(copier: Copier, row: Any, name: str, _state: Any, passive: Any) -> Any:
    """Load an attribute for `normalize`, which runs on the thread that owns the row's session."""
    if not passive & PassiveFlag.SQL_OK:
        return LoaderCallableStatus.PASSIVE_NO_RESULT
    session = attributes.instance_state(row).session
    with session.no_autoflush if session else nullcontext():
        value = getattr(row, name)
    return copier.copy(_get_members(value) if hasattr(value, "_sa_adapter") else value)


def _attach_row(state: Any, live_session: Any) -> None:
    """Add a copied row to the shadow's session, so that it can lazy-load."""
    if _is_isolated() and (sessions := get_shadow_sessions()) and state.obj() is not None:
        session = sessions.get_session(live_session)
        if state.key not in session.identity_map:
            session._update_impl(state)


def _is_isolated() -> bool:
    return settings.integrations is None or "sqlalchemy" in settings.integrations


def _read_result_row(row: Any) -> dict[str, Any]:
    fields = dict(zip(row._fields, row, strict=False))
    return fields if len(fields) == len(row) else {"fields": row._fields, "values": tuple(row)}


def _read_query(query: Any) -> Any:
    if not _is_isolated():
        return UnreadablePart("a Query, which the sqlalchemy integration would run")
    return Deferred(query._generate().all)  # a dynamic relationship's `session` would flush


def _copy_result_row(copier: Copier, row: Any) -> Any:
    return type(row)(row._parent, None, row._key_to_index, copier.copy(tuple(row)))


def _copy_composite(copier: Copier, value: Any) -> Any:
    copy = copier.memoize(value, object.__new__(type(value)))
    vars(copy).update(copier.copy_fields(_read_composite(value)))
    return copy


def _read_composite(value: Any) -> dict[str, Any]:
    return {name: item for name, item in vars(value).items() if name != "_parents"}


def _read_page(page: Any) -> dict[str, Any]:
    return {name: getattr(page, name) for name in ("page", "per_page", "total", "items")}


def _create_row_handler(cls: type) -> TypeHandler:
    model = _MappedClass(cls)
    handler = TypeHandler(model.read_row, cls.__name__, has_back_references=True)
    return handler._replace(copy=model.copy_row, serialize=serialize_row)


def _create_container_handler(cls: type) -> TypeHandler:
    """Treat a relationship's or a mutable column's container as a builtin, without its row."""
    builtin: Any = next((base for base in (dict, list, set) if issubclass(cls, base)), None)
    if builtin is None:
        return TypeHandler()
    return TypeHandler(builtin, copy=lambda copier, rows: copier.copy(builtin(rows)))


def _share_redirected(copier: Copier, value: Any) -> Any:
    """A shadow's use of `value` is redirected, so it can be shared, even through Flask's `g`."""
    return (share_original if _is_isolated() else create_placeholder)(copier, value)


def _copy_dynamic(copier: Copier, rows: Any) -> Any:
    return getattr(copier.copy(rows.instance), rows.attr.key)


_REDIRECTED_CLASSES = ("Session", "scoped_session", "Connection", "Engine")
# These describe a schema or a statement, and do not change between requests.
_SCHEMA_CLASSES = (
    *("ClauseElement", "SchemaItem", "TypeEngine", "ExecutableOption", "Dialect", "URL"),
    *("Mapper", "MapperProperty", "QueryableAttribute", "AliasedClass", "registry"),
)

TYPES: TypeHandlers = {
    "_sa_class_manager": _create_row_handler,
    "_sa_adapter": _create_container_handler,
    "sqlalchemy.Mutable": _create_container_handler,
    "sqlalchemy.MutableBase": lambda cls: TypeHandler(
        _read_composite, cls.__name__, copy=_copy_composite
    ),
    "sqlalchemy.Row": TypeHandler(_read_result_row, "Row", copy=_copy_result_row),
    "sqlalchemy.Query": TypeHandler(_read_query, copy=_share_redirected),
    "sqlalchemy.AbstractCollectionWriter": TypeHandler(copy=_copy_dynamic),
    "sqlalchemy._AbstractCollectionWriter": TypeHandler(copy=_copy_dynamic),
    **{f"sqlalchemy.{name}": TypeHandler(copy=_share_redirected) for name in _REDIRECTED_CLASSES},
    **{f"sqlalchemy.{name}": TypeHandler(copy=share_original) for name in _SCHEMA_CLASSES},
    "flask_sqlalchemy.Pagination": TypeHandler(_read_page),
}
