"""The type registry: how each class is snapshotted, copied and serialized."""

from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from typing import Any, NamedTuple

from .introspection import get_class_key
from .scalars import LEAF_TYPES

HANDLER_MODULES = {
    package: f"shadowflow.{module}"
    for module, packages in {
        "_values.handlers": ["builtins"],
        "_values.libraries.pandas": ["pandas"],
        "_values.libraries.polars": ["polars"],
        "_values.snapshot.third_party": [
            *("numpy", "pydantic_core", "sortedcontainers", "lxml", "xml.etree"),
            *("google.protobuf", "google._upb", "psycopg2", "sqlite3", "_wrappers"),
        ],
        "integrations.django.types": ["django", "rest_framework", "oscar"],
        "integrations.flask.types": ["werkzeug", "flask_babel", "flask_appbuilder"],
        "integrations.http.responses": ["httpx", "httpx2", "requests"],
        "integrations.sqlalchemy.types": ["sqlalchemy", "flask_sqlalchemy"],
    }.items()
    for package in packages
}
"""The module that exports each package's `TYPES` and, optionally, its `READERS`."""

# Class attributes that act as keys: a mapped class need not inherit from a class of SQLAlchemy's.
_MARKER_PACKAGES = {"_sa_class_manager": "sqlalchemy", "_sa_adapter": "sqlalchemy"}
_MAX_CACHED_CLASSES = 4096  # some programs create classes without bound


class TypeHandler(NamedTuple):
    """The operations for one class. An omitted operation is inherited from a base's handler.

    Attributes:
        snapshot: Returns the data that represents an instance in a snapshot.
        name: If set, `snapshot` returns a new dict of fields, and `name` goes at `.__class__`.
        has_back_references: The fields may refer to an instance's owner, as in ORM rows.
        copy: Takes a `Copier` and an instance, and returns the value that a shadow receives.
        serialize: Takes a `Serializer` and an instance, and returns JSON data.
    """

    snapshot: Any = None
    name: str | None = None
    has_back_references: bool = False
    copy: Any = None
    serialize: Any = None


type TypeHandlers = Mapping[Any, TypeHandler | Callable[[Any], TypeHandler]]
"""Handlers by class or by `package.Class`. A function creates the handler for each subclass."""


class TypeRegistry(dict[type, TypeHandler]):
    """`registry[cls]` resolves a class's handler once, and is then a plain dict lookup."""

    def __init__(self) -> None:
        self.deserializers: dict[str, Callable[[Any, Any], Any]] = {}  # by tag
        self._tables: list[TypeHandlers] = []
        self._user_tables: list[TypeHandlers] = []
        self._loaded_modules: set[str] = set()

    def register(self, handlers: TypeHandlers, *, is_user: bool = False) -> None:
        """Add `handlers`. The user's take precedence, then the nearest base's, then the newest."""
        (self._user_tables if is_user else self._tables).append(handlers)
        self.clear()

    def has_user_handler(self, cls: type) -> bool:
        return any(base in table for table in self._user_tables for base in cls.__mro__)

    def load_handlers(self, package: str) -> None:
        """Import and register the package's module in `HANDLER_MODULES`, if it has one."""
        module_name = HANDLER_MODULES.get(package)
        if module_name and module_name not in self._loaded_modules:
            module = import_module(module_name)
            self.register(module.TYPES)
            self.deserializers.update(getattr(module, "READERS", {}))
            self._loaded_modules.add(module_name)  # last, since another thread may then skip this

    def _find_handlers(self, cls: type) -> Iterator[TypeHandler]:
        """Yield the handlers for `cls` by precedence. The last is that of `builtins.object`."""
        markers = [marker for marker in _MARKER_PACKAGES if hasattr(cls, marker)]
        names = [*markers, *map(get_class_key, cls.__mro__)]
        for name in reversed(names):
            self.load_handlers(_MARKER_PACKAGES.get(name) or name.rpartition(".")[0])
        for tables in self._user_tables, self._tables:
            for key in (*cls.__mro__, *names):
                for handler in [table[key] for table in reversed(tables) if key in table]:
                    yield handler if isinstance(handler, TypeHandler) else handler(cls)

    def __missing__(self, cls: type) -> TypeHandler:
        if len(self) > _MAX_CACHED_CLASSES:
            self.clear()
        handlers = list(self._find_handlers(cls))
        self[cls] = merged = next(handler for handler in handlers if handler.snapshot)._replace(
            copy=next(handler.copy for handler in handlers if handler.copy),
            serialize=next(handler.serialize for handler in handlers if handler.serialize),
        )
        return merged


registry = TypeRegistry()

snapshot_leaf_types = set(LEAF_TYPES)
"""The classes whose instances a snapshot shares with the caller, without a registry lookup."""
