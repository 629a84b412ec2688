"""Serializes Django and SQLAlchemy rows. Only a registered model is deserialized."""

import sys
from collections.abc import Callable
from typing import Any

from ..introspection import ORM_PREFIXES, get_base_names, get_class_attribute, get_qualified_name
from .codec import Deserializer, Serializer, UnsupportedValueError


def _build_unregistered_error(name: object) -> UnsupportedValueError:
    return UnsupportedValueError(
        f"the case holds a row of {str(name)[:200]}, which is not a model that the application has "
        "registered; set up the application before loading cases"
    )


def _drop_cached_objects(cls: type, state: dict[str, Any], columns: set[str]) -> dict[str, Any]:
    """Drop a cached property's value unless it is plain data, since it can be recomputed."""
    return {
        name: item
        for name, item in state.items()
        if name in columns
        or not hasattr(type(get_class_attribute(cls, name)), "__get__")
        or type(item).__module__ in ("builtins", "decimal", "datetime")
    }


def _serialize_django_row(serializer: Serializer, row: Any) -> Any:
    state = vars(row).copy()
    model_state, prefetched = state.pop("_state"), state.pop("_prefetched_objects_cache", {})
    columns = {field.attname for field in row._meta.concrete_fields}
    for name in columns & state.keys():
        if "django.FieldFile" in get_base_names(type(state[name])):
            state[name] = state[name].name
    data = {
        "model": serializer.write(row._meta.label),
        "db": serializer.write(model_state.db),
        "adding": model_state.adding,
        "state": serializer.write(_drop_cached_objects(type(row), state, columns)),
        "related": serializer.write(model_state.fields_cache.copy()),
        "prefetched": serializer.write(
            {name: [*(rows._result_cache or ())] for name, rows in prefetched.items()}
        ),
    }
    return {"$django_row": data}


def _deserialize_django_row(deserializer: Deserializer, data: Any) -> Any:
    base = sys.modules.get("django.db.models.base")
    label, _, name = data["model"].partition(".")
    model = base and base.apps.all_models.get(label, {}).get(name.lower())
    if not (base and model):
        raise _build_unregistered_error(data["model"])
    row = deserializer.memoize(object.__new__(model))
    model_state = vars(row)["_state"] = base.ModelState()
    model_state.db, model_state.adding = data["db"], data["adding"]
    vars(row).update(deserializer.read_attributes(data["state"]), _state=model_state)
    model_state.fields_cache = deserializer.read_attributes(data["related"])
    for name, rows in deserializer.read_attributes(data["prefetched"]).items():
        queryset = _get_related_queryset(row, name)
        queryset._result_cache, queryset._prefetch_done = list(rows), True
        vars(row).setdefault("_prefetched_objects_cache", {})[name] = queryset
    return row


def _get_related_queryset(row: Any, cache_name: str) -> Any:
    for field in row._meta.get_fields():
        if field.one_to_many or field.many_to_many:
            accessor = field.get_accessor_name() if field.auto_created else field.name
            if cache_name in (accessor, field.name):
                return getattr(row, accessor).get_queryset()
    raise UnsupportedValueError(f"{row._meta.label} has no relation {cache_name[:100]!r}")


def _serialize_sqlalchemy_row(serializer: Serializer, row: Any) -> Any:
    loaded = vars(row).copy()
    state = loaded.pop("_sa_instance_state")
    related, columns = {}, {*state.mapper.attrs.keys()}
    for name in loaded.keys() & state.mapper.relationships.keys():
        value = loaded.pop(name)
        if state.mapper.relationships[name].lazy not in ("dynamic", "write_only"):
            related[name] = list(value._sa_iterator()) if hasattr(value, "_sa_adapter") else value
    for name, item in loaded.items():
        if "sqlalchemy.Mutable" in get_base_names(type(item)):  # it refers to its row
            loaded[name] = next(base for base in (dict, list, set) if isinstance(item, base))(item)
    loaded = {name: item for name, item in loaded.items() if not name.startswith(ORM_PREFIXES)}
    data = {
        "model": serializer.write(get_qualified_name(type(row))),
        "key": serializer.write(state.identity),
        "expired": serializer.write(sorted(state.expired_attributes)),
        "state": serializer.write(_drop_cached_objects(type(row), loaded, columns)),
        "related": serializer.write(dict(sorted(related.items()))),
    }
    return {"$sqlalchemy_row": data}


def _find_mapper(deserializer: Deserializer, name: str) -> Any:
    module = sys.modules.get("sqlalchemy.orm.mapper")
    registries = module._all_registries() if module else ()
    mappers = [mapper for registry in registries for mapper in registry.mappers]
    matches = [mapper for mapper in mappers if get_qualified_name(mapper.class_) == name] or [
        mapper for mapper in mappers if mapper.class_.__qualname__ == name.partition(":")[2]
    ]
    matches = [mapper for mapper in matches if mapper.class_ in deserializer.types] or matches
    if len(matches) > 1:
        raise UnsupportedValueError(
            f"several models are named {name[:200]}; pass one in types=[...]"
        )
    if not matches:
        raise _build_unregistered_error(name.replace(":", "."))
    matches[0].registry.configure(cascade=True)
    return matches[0]


def _deserialize_sqlalchemy_row(deserializer: Deserializer, data: Any) -> Any:
    mapper = _find_mapper(deserializer, data["model"])
    row = deserializer.memoize(object.__new__(mapper.class_))
    mapper.class_manager.setup_instance(row)
    state = vars(row)["_sa_instance_state"]
    vars(row).update(deserializer.read_attributes(data["state"]), _sa_instance_state=state)
    for name, value in deserializer.read_attributes(data["related"]).items():
        sys.modules["sqlalchemy.orm.attributes"].set_committed_value(row, name, value)
    if data["key"] is not None:
        state.key = mapper.identity_key_from_primary_key(deserializer.read(data["key"]))
        state.expired_attributes.update(data["expired"])
        deserializer.rows.append(row)
    return row


def get_row_serializer(cls: type) -> Callable[[Serializer, Any], Any] | None:
    if "django.Model" in get_base_names(cls):
        return _serialize_django_row
    return _serialize_sqlalchemy_row if hasattr(cls, "_sa_class_manager") else None


DESERIALIZERS = {
    "django_row": _deserialize_django_row,
    "sqlalchemy_row": _deserialize_sqlalchemy_row,
}
