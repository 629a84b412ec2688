"""Snapshots of Django's rows and QuerySets. No query runs on the caller's thread."""

from collections.abc import Iterator
from functools import cache, partial
from itertools import batched
from typing import Any

lazy from django.db.models import ManyToManyRel, prefetch_related_objects
lazy from django.db.models.base import ModelState

from ..._values.copy.copier import Copier
from ..._values.copy.objects import copy_object
from ..._values.introspection import PublicNames, get_stored_attributes
from ..._values.limits import MAX_VALUES
from ..._values.registry import TypeHandler
from ..._values.tree import Deferred, FetchRelations, LoadedRelation
from ..web.cases import serialize_row

_MAX_KEYS_PER_QUERY = 500  # SQLite limits the number of parameters
_PREFETCH_CACHE = "_prefetched_objects_cache"
_CACHE_ATTRIBUTES = (
    *(_PREFETCH_CACHE, "_django_version", "_perm_cache", "_user_perm_cache", "_group_perm_cache"),
    *("_cached_parent_obj", "_cached_depth", "_mptt_cached_fields"),  # treebeard's and mptt's
)


def _get_accessor_name(model: Any, cache_name: str) -> str:
    """Return the attribute whose prefetched rows are cached as `cache_name`."""
    for relation in model._meta.related_objects:
        is_many_to_many = isinstance(relation, ManyToManyRel)
        if is_many_to_many and relation.field.related_query_name() == cache_name:
            return str(relation.get_accessor_name())
    return cache_name


@cache  # rows that share a loader are loaded in one query
def _get_loader(model: Any, name: str, alias: str | None, *, is_many: bool) -> FetchRelations:
    """Reload a relation, because Django does not record whether it was filtered or modified."""

    def load_relation(states: list[dict[str, Any]]) -> list[Any]:
        rows = [object.__new__(model) for _ in states]
        for row, state in zip(rows, states, strict=True):
            vars(row).update(state, _state=ModelState(), **{_PREFETCH_CACHE: {}})
            row._state.db = alias
        lookup = _get_accessor_name(model, name) if is_many else name
        for batch in batched(rows, _MAX_KEYS_PER_QUERY, strict=False):
            prefetch_related_objects(list(batch), lookup)
        if is_many:
            return [[*map(_clear_relations, vars(row)[_PREFETCH_CACHE][name])] for row in rows]
        return [_clear_relations(row._state.fields_cache.get(name)) for row in rows]

    return load_relation


def _clear_relations(row: Any) -> Any:
    if row is not None:
        row._state.fields_cache.clear()  # it may refer back to the row that loaded this one
    return row


def _snapshot_row(names: PublicNames, row: Any) -> dict[str, Any]:
    model, state = row.__class__, vars(row).copy()
    model_state = state.pop("_state")
    for name in [name for name in state if name.startswith("_prefetch_related_val_")]:
        del state[name]
    fields = names.select(state)
    for name, related_row in model_state.fields_cache.copy().items():
        if related_row is not None and related_row._state.adding:
            fields.setdefault(name, related_row)
        elif hasattr(model, name):  # a hidden relation has no accessor to read its cache
            loader = _get_loader(model, name, model_state.db, is_many=False)
            fields.setdefault(name, LoadedRelation(related_row, loader, state))
    for name, related_rows in state.get(_PREFETCH_CACHE, {}).copy().items():
        loader = _get_loader(model, name, model_state.db, is_many=True)
        fields.setdefault(name, LoadedRelation(related_rows, loader, state))
    return fields


def create_model_handler(model: Any) -> TypeHandler:
    columns = {field.attname: True for field in model._meta.concrete_fields}
    return TypeHandler(
        partial(_snapshot_row, PublicNames(model, columns, _CACHE_ATTRIBUTES)),
        model.__name__,
        has_back_references=True,
        copy=partial(copy_object, {}),
        serialize=serialize_row,
    )


def snapshot_queryset(queryset: Any) -> Any:
    if queryset._result_cache is not None:
        return queryset._result_cache
    clone = Copier().copy(queryset) if hasattr(queryset, "_chain") else queryset._clone()
    if hasattr(clone, "_chain") and not clone.query.is_sliced:
        clone = clone[:MAX_VALUES]  # enough to exceed the limit, without loading the whole table
    return Deferred(partial(list, clone))


def snapshot_product_attributes(container: Any) -> dict[str, Any]:
    """Oscar loads a product's attributes lazily, so only the assigned ones are compared."""
    state = get_stored_attributes(container, {})
    return {name: state.get(name) for name in state["_dirty"]}


def copy_queryset_cache(copier: Copier, original: Any) -> Any:
    """Oscar fills this cache from a generator over a QuerySet, so the copy gets a new generator."""
    copy = copier.memoize(original, type(original)([]))
    copy._queryset = queryset = copier.copy(original._queryset)
    copy._queryset_iterator = queryset if type(queryset) is list else _iterate_lazily(queryset)
    copy.update(copier.copy(dict(original)))
    return copy


def _iterate_lazily(queryset: Any) -> Iterator[Any]:
    yield from queryset.iterator()  # deferred, because the product's copy is still incomplete
