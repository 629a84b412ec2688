"""Reads and writes an object's stored attributes without running any of its code."""

import dataclasses
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

from .paths import declare_field_names

type Slots = dict[str, MemberDescriptorType]

MAX_CACHED_NAMES = 1000  # for each class, since attribute names may be data
ORM_PREFIXES = ("_sa_", "_AssociationProxy_")
_MAX_DECORATORS = 32
_MANGLED_PREFIX = re.compile(r"^_[A-Za-z]\w*?__")
_CACHING_DESCRIPTORS = {"cached_property", "_CachedProperty", "memoized_property", "reify"}
# Attributes that a library stores for its internal use, and that are not part of the value.
_INTERNAL_ATTRIBUTES = {
    "collections.defaultdict": ["default_factory"],
    "django.Model": ["_state", "_prefetched_objects_cache"],
    "django.QueryDict": ["_mutable", "_encoding"],
    "flask.SessionMixin": ["accessed", "modified"],
    "pydantic.BaseModel": ["__pydantic_fields_set__"],
    "sqlalchemy.quoted_name": ["quote", "lower", "upper"],
    "werkzeug.ImmutableDictMixin": ["_hash_cache"],
    "werkzeug.UpdateDictMixin": ["on_update"],
}


def get_package_name(cls: type) -> str:
    parts = str(cls.__module__).split(".")
    is_namespace = parts[0] in ("google", "xml")  # their subpackages reuse class names
    return ".".join(parts[:2]) if is_namespace else parts[0]


def get_class_key(cls: type) -> str:
    """Return `package.Class`, which identifies a library's class without importing it."""
    return f"{get_package_name(cls)}.{cls.__name__}"


def get_qualified_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def get_base_names(cls: type) -> set[str]:
    return set(map(get_class_key, cls.__mro__))


def get_class_attribute(cls: type, name: str) -> Any:
    for base in cls.__mro__:
        if name in vars(base):
            return vars(base)[name]
    return None


def get_slots(cls: type, excluded_base: type = BaseException) -> Slots:
    """Return a class's slots and the members of its C bases, except those of `excluded_base`."""
    return {
        name: member
        for base in reversed(cls.__mro__)
        if base not in excluded_base.__mro__
        for name, member in vars(base).items()
        if type(member) is MemberDescriptorType and name not in ("__dict__", "__weakref__")
    }


def get_stored_attributes(value: object, slots: Slots) -> dict[str, Any]:
    """Return a new dict of the attributes in `value.__dict__` and in `slots`."""
    state: dict[str, Any] = {}
    if type(value).__dictoffset__:
        state = object.__getattribute__(value, "__dict__").copy()
    for name, slot in slots.items():
        try:  # noqa: SIM105 (suppress() costs more than the read)
            state[name] = slot.__get__(value)
        except AttributeError:
            pass
    return state


def restore_attributes(value: Any, state: dict[str, Any], slots: Slots) -> Any:
    """The inverse of `get_stored_attributes`. Consumes `state`, and returns `value`."""
    if slots:
        for name in slots.keys() & state.keys():
            slots[name].__set__(value, state.pop(name))
    if state:
        object.__getattribute__(value, "__dict__").update(state)
    return value


def restore_exception(error: BaseException, args: tuple[Any, ...], state: dict[str, Any]) -> None:
    vars(BaseException)["args"].__set__(error, args)
    for base in type(error).__mro__:
        if get_class_key(base) == "psycopg2.Error":  # only `__setstate__` can set its members
            codes = {name: state.get(name) for name in ("pgerror", "pgcode")}
            base.__setstate__(error, codes)  # type: ignore[attr-defined]
    slots = get_slots(type(error))
    for name in slots.keys() & state.keys():
        # `OSError` distinguishes `filename=None` from an unset `filename`.
        if (item := state.pop(name)) is not None or slots[name].__objclass__ is not OSError:
            with suppress(AttributeError):  # a read-only member
                slots[name].__set__(error, item)
    restore_attributes(error, state, {})


def get_declared_fields(cls: Any) -> dict[str, bool] | None:
    """Map each field of a dataclass, attrs class or pydantic model to whether it is compared."""
    if "pydantic.BaseModel" in get_base_names(cls) and hasattr(cls, "model_fields"):
        return dict.fromkeys(cls.model_fields, True)
    if get_class_attribute(cls, "__attrs_attrs__") is not None:
        return {field.name: field.eq for field in cls.__attrs_attrs__}
    if dataclasses.is_dataclass(cls):
        return {field.name: field.compare for field in dataclasses.fields(cls)}
    return None


def get_module_namespace(module: object) -> dict[str, Any]:
    """Return a module's globals, without loading a lazy module or resolving a `lazy import`."""
    is_module = issubclass(type(module), ModuleType)
    return object.__getattribute__(module, "__dict__") if is_module else {}


def is_library_module(module_name: str) -> bool:
    """Whether a module belongs to the standard library or to an installed package."""
    file = get_module_namespace(sys.modules.get(module_name)).get("__file__")
    return module_name.partition(".")[0] in sys.stdlib_module_names or "-packages" in str(file)


def find_global(module_name: str, qualified_name: str) -> Any:
    """Return a global or a class attribute of an imported module, or None. Imports nothing."""
    value: Any = sys.modules.get(module_name)
    for name in qualified_name.split("."):
        namespace = vars(value) if issubclass(type(value), type) else get_module_namespace(value)
        value = namespace.get(name)
    return value


def find_global_names(module_name: str, value: object) -> list[str]:
    """Return the names of the module's globals that are bound to `value`."""
    namespace = get_module_namespace(sys.modules.get(module_name)).copy()
    return [name for name, item in namespace.items() if item is value]


def is_module_level(function: Any) -> bool:
    """Whether `__qualname__` resolves to `function` in its module, below any decorators."""
    name = getattr(function, "__qualname__", None)
    if type(name) is not str or "<" in name:
        return False
    resolved = find_global(function.__module__, name)
    for _ in range(_MAX_DECORATORS):
        if resolved is function or resolved is None:
            break
        resolved = getattr(resolved, "__wrapped__", None)
    return resolved is function


def get_referenced_names(methods: Iterable[Any]) -> set[str]:
    """Return the attribute and global names in the code of Python functions and properties."""
    functions = [method.fget if type(method) is property else method for method in methods]
    codes = [function.__code__ for function in functions if type(function) is FunctionType]
    return {name for code in codes for name in code.co_names}


@lru_cache(maxsize=1024)
def create_subclass_reader(cls: type, package: str) -> Callable[[Any], dict[str, Any]] | None:
    """Return a reader of the attributes that `cls` adds to its bases in `package`, if it can."""
    added = [base for base in cls.__mro__ if get_package_name(base) not in (package, "builtins")]
    if cls not in added:
        return None
    inherited = get_referenced_names(
        vars(base).get("__init__") for base in cls.__mro__ if base not in added
    )
    slots = {name: slot for name, slot in get_slots(cls).items() if slot.__objclass__ in added}
    # A library may set a private attribute anywhere, so one counts only if a subclass names it.
    named = {*slots, *get_referenced_names(item for base in added for item in vars(base).values())}
    return lambda value: {
        name: item
        for name, item in get_stored_attributes(value, slots).items()
        if name not in inherited and (name in named or name[:1] != "_")
    }


def get_subclass_attributes(value: Any, package: str) -> dict[str, Any]:
    read_attributes = create_subclass_reader(type(value), package)  # type: ignore[arg-type]
    return read_attributes(value) if read_attributes else {}


class PublicNames(dict[str, str | None]):
    """Maps each attribute of `cls` to its name in a snapshot, or to None if it is not compared.

    `fields` maps each declared field to whether it is compared. `excluded` lists attributes that
    duplicate other state. If `total` is a property, the attribute `_total` is named `total`.
    """

    def __init__(self, cls: type, fields: dict[str, bool], excluded: Iterable[str] = ()) -> None:
        self._cls = cls
        self._fields = fields
        self._excluded = {"__orig_class__", "_attrs_cached_hash", *excluded}
        for name in get_base_names(cls) & _INTERNAL_ATTRIBUTES.keys():
            self._excluded.update(_INTERNAL_ATTRIBUTES[name])
        for base in cls.__mro__:
            # attrs stores each cached property in a slot, which a `__getattr__` fills.
            if {"__attrs_attrs__", "__getattr__"} <= vars(base).keys():
                self._excluded.update(set(vars(base).get("__slots__", ())) - fields.keys())
        self._init_names = get_referenced_names(vars(base).get("__init__") for base in cls.__mro__)
        declare_field_names(fields)

    def __missing__(self, name: str) -> str | None:
        if type(name) is not str:
            return name
        class_attribute = get_class_attribute(self._cls, name)
        stripped_name = _MANGLED_PREFIX.sub("", name).lstrip("_")
        descriptor = get_class_attribute(self._cls, stripped_name)
        is_property = isinstance(descriptor, property) or (
            stripped_name not in self._fields
            and hasattr(type(descriptor), "__set__")
            and type(descriptor) is not MemberDescriptorType
        )
        # Whether a cache is filled depends only on whether some code has read it.
        is_cache = type(class_attribute).__name__ in _CACHING_DESCRIPTORS
        is_cache = is_cache or name.startswith(ORM_PREFIXES)
        is_compared = not is_cache and (not is_property or self._fields.get(stripped_name, True))
        if name in self._excluded or not self._fields.get(name, is_compared):
            return self.setdefault(name, None)
        public_name = stripped_name if is_property else name
        # Any other name may be data, as after `vars(self).update(row)`.
        if class_attribute is not None or name in self._fields or name in self._init_names:
            declare_field_names([public_name])
        return self.setdefault(name, public_name) if len(self) < MAX_CACHED_NAMES else public_name

    def select(self, state: dict[str, Any]) -> dict[str, Any]:
        """Return the compared attributes in `state`, by public name."""
        public_names = [self[name] for name in state]
        selected: dict[Any, Any] = dict(zip(public_names, state.values(), strict=True))
        selected.pop(None, None)
        if len(selected) + public_names.count(None) == len(state):
            return selected
        return {  # attributes whose public names collide keep their stored names
            name if public_names.count(public_name) > 1 else public_name: item
            for public_name, (name, item) in zip(public_names, state.items(), strict=True)
            if public_name is not None
        }
