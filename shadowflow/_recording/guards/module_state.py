"""Decides whether an object belongs to a module or class variable, and names that variable."""

import gc
import logging
import sys
from collections import deque
from collections.abc import Iterable, MutableMapping
from functools import _lru_cache_wrapper, partial
from itertools import islice
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import TYPE_CHECKING, Any
lazy import random

from ..._application import is_application_class
from ..._context import ShadowRun
from ..._runtime.executor import get_unpatched
from ..._values.copy.copier import is_stateless_function
from ..._values.introspection import find_global, get_base_names, get_package_name
from ..._values.scalars import IMMUTABLE_TYPES
from .bytecode import Expression, Site
from .references import UNKNOWN, Reference, Scope, cache_by_class, is_instance, resolve
from .watched_code import watched_codes

if TYPE_CHECKING:
    from .initialization import Initialization

# Their state is private to a thread or a context, or another guard covers it.
_EXEMPT_CLASSES = """
    _thread._local gevent.local asgiref.Local werkzeug.Local werkzeug.LocalProxy werkzeug.LocalStack
    _contextvars.ContextVar django.BaseConnectionHandler django.ConnectionProxy celery.Proxy
    sqlalchemy.scoped_session os._Environ random.SystemRandom
"""
_CONTAINERS = (
    *(dict, list, tuple, set, frozenset, frozendict, deque, SimpleNamespace, MappingProxyType),
    *(CellType, MethodType, BuiltinMethodType, partial, _lru_cache_wrapper),
)
_MAX_REVISITED_CACHE_SIZE = 16  # a larger cache is not a getter of a singleton
_create_lock = get_unpatched("RLock")
_MAX_CALLERS = 3
_NAMESPACES = (type, ModuleType, logging.Logger)
_MAX_MEMBERS, _MAX_OBJECTS = 1000, 5000  # indexed for one container, and for one variable


@cache_by_class
def is_exempt_class(cls: Any) -> bool:
    is_ours = get_package_name(cls) == __name__.partition(".")[0]
    return is_ours or not get_base_names(cls).isdisjoint(_EXEMPT_CLASSES.split())


@cache_by_class
def _has_indexed_members(cls: Any) -> bool:
    """The internals of a library's object are not indexed, since only the library changes them."""
    if issubclass(cls, (type, ModuleType)) or is_exempt_class(cls):
        return False
    is_collection = get_package_name(cls) == "collections" or issubclass(cls, MutableMapping)
    return issubclass(cls, _CONTAINERS) or is_collection or is_application_class(cls)


def is_stateful(value: Any) -> bool:
    """Whether a variable that holds `value` can give the function an object to change."""
    cls = type(value)
    if cls is FunctionType:
        return not is_stateless_function(value)
    if cls is BuiltinMethodType:
        return not (value.__self__ is None or is_instance(value.__self__, (type, ModuleType)))
    return not (
        cls in IMMUTABLE_TYPES or issubclass(cls, (type, ModuleType)) or is_exempt_class(cls)
    )


def _get_cached_results(cache: Any) -> list[Any]:
    """Its keys are excluded: they include the shadow's own arguments."""
    referents = gc.get_referents(cache)
    indexes = [index for index, item in enumerate(referents) if item is cache.__wrapped__]
    if not indexes:
        return []
    index = indexes[0]
    links, table = referents[1 : index - 1], referents[index - 1]  # a link is three referents
    return [*islice(links, 1, 3 * _MAX_MEMBERS, 3), *islice(table.values(), _MAX_MEMBERS)]


def _get_members(value: Any) -> Iterable[Any]:
    cls = type(value)
    if cls is FunctionType:
        code = value.__closure__ and value.__code__  # which stands for its `nonlocal` variables
        return value.__closure__, value.__defaults__, value.__kwdefaults__, value.__dict__, code
    if cls is _lru_cache_wrapper:
        return _get_cached_results(value)
    if not _has_indexed_members(cls):
        return ()
    for base in (dict, list, tuple, set, deque):
        if issubclass(cls, base) and base.__len__(value) > _MAX_MEMBERS:
            members = dict.values(value) if base is dict else base.__iter__(value)
            return list(islice(members, _MAX_MEMBERS))
    return gc.get_referents(value)


def _add_reachable(index: dict[int, str], objects: Iterable[Any], variable: str) -> None:
    """Breadth first, up to a limit. Deeper objects are found through the operand's expression."""
    pending, limit = deque(objects), len(index) + _MAX_OBJECTS
    while pending and len(index) < limit:
        value = pending.popleft()
        if type(value) not in IMMUTABLE_TYPES and (key := id(value)) not in index:
            index[key] = variable
            pending += [item for item in _get_members(value) if not is_instance(item, _NAMESPACES)]


class ModuleState:
    """One shadow's view of the variables that the functions which it has entered can reach.

    An object that is reached through an alias, such as `self`, is looked up in an index of what
    those variables hold. The index is built only when it is needed.

    Attributes:
        own_namespaces: The qualified name of each class that the shadow itself has defined, and
            the id of the globals of each `exec` that it has run.
        initializations: The variables that it has initialized lazily.
        checked_sites: The sites that have passed a full check, with the function that was called
            there, or the name of the variable that was stored into.
        is_current: The index covers every root that has been added.
        cached_codes: The code of the module-level `functools.cache` functions that it has called.
    """

    has_started_service = is_current = False

    def __init__(self, shadow: ShadowRun) -> None:
        self._share = shadow.share
        self._index: dict[int, str] = {}
        self._roots: list[tuple[object, str]] = []
        self._pending_roots: list[tuple[object, str]] = []
        self._lock = _create_lock()
        self._cache_sizes: dict[Any, int] = {}
        self.own_namespaces: set[str | int] = set()
        self.initializations: list[Initialization] = []
        self.checked_sites: dict[Site, Any] = {}
        self._visited_frames: set[tuple[int, int]] = set()
        self._shared_index: dict[int, str] | None = None
        self.cached_codes: list[CodeType] = []
        self.add_root(sys.stdin, "sys.stdin")
        self.add_root(getattr(sys.stdin, "buffer", None), "sys.stdin")

    def add_root(self, value: object, variable: str) -> None:
        self._roots.append((value, variable))
        self._pending_roots.append((value, variable))
        self.is_current = False

    def add_roots(self, expressions: Iterable[Expression], frame: FrameType) -> None:
        """Only shared objects are kept, so that the shadow's own are freed when they would be."""
        scope = Scope(frame.f_globals, frame.f_locals)
        for expression in expressions:
            reference = resolve(expression, scope)
            while reference.value is UNKNOWN and reference.parent:
                reference = reference.parent
            if reference.parent and is_stateful(reference.value):
                variable = self.find_name(reference) or self._index.get(id(reference.parent.value))
                if variable and id(reference.value) not in self._index:
                    self.add_root(reference.value, variable)

    def add_frame_roots(self, frame: FrameType | None) -> None:
        """Add what a function and its callers reach through their local variables now."""
        for _ in range(_MAX_CALLERS):
            watched = frame and watched_codes.get(id(frame.f_code))
            if not (frame and watched and watched.analysis):
                return
            if (key := (id(watched), frame.f_lineno)) not in self._visited_frames:
                self._visited_frames.add(key)
                self._update_index()
                self.add_roots(watched.analysis.reads, frame)
            frame = frame.f_back

    def is_private(self, value: object) -> bool:
        """A fast test that no variable holds `value`. False means that it is not known."""
        is_namespace = issubclass(type(value), _NAMESPACES)
        return self.is_current and not is_namespace and id(value) not in self._index

    def add_cache(self, cache: Any) -> None:
        """It is about to be called, and may then hold a new object."""
        if self._cache_sizes.get(cache, 0) < _MAX_REVISITED_CACHE_SIZE:
            self.is_current = False
        if cache not in self._cache_sizes and self.find_variable(Reference(cache)):
            self._cache_sizes[cache] = cache.cache_info().currsize
            function = cache.__wrapped__
            function = function.__init__ if is_instance(function, type) else function
            self.cached_codes += [function.__code__] if type(function) is FunctionType else []

    def discard_index(self) -> None:
        """It holds only ids, which a new object can reuse after live code has freed the old one."""
        with self._lock:
            self.is_current, self._pending_roots = False, self._roots.copy()
            self._index.clear()
            self._cache_sizes = dict.fromkeys(self._cache_sizes, -1)

    def _update_index(self) -> None:
        with self._lock:  # the shadow's other threads must not see a partial index
            while self._pending_roots:
                value, variable = self._pending_roots.pop()
                _add_reachable(self._index, [value], variable)
        for item in self.initializations:
            _add_reachable(self._index, [item.get_value()], item.variable)
        for cache, old_size in list(self._cache_sizes.items()):
            size = cache.cache_info().currsize
            if size != old_size and size <= _MAX_REVISITED_CACHE_SIZE:
                self._cache_sizes[cache] = size
                name = f"{cache.__module__}.{cache.__qualname__}"
                _add_reachable(self._index, _get_members(cache), name)
        self.is_current = not self._pending_roots

    def _is_shared_class(self, cls: type) -> bool:
        name = cls.__qualname__
        if "<locals>" in name:
            return is_application_class(cls) and name not in self.own_namespaces
        return cls.__module__ not in sys.modules or find_global(cls.__module__, name) is cls

    def find_name(self, reference: Reference) -> str | None:
        """Return the module or class variable through which `reference` was resolved."""
        for link in reference.iterate_chain():
            if link.name and link.parent:
                owner = link.parent.value
                if type(owner) is dict:
                    name = f"{owner.get('__name__', 'globals()')}.{link.name}"
                    return None if id(owner) in self.own_namespaces else name
                if self._is_shared_class(owner):
                    return f"{owner.__module__}.{owner.__qualname__}.{link.name}"
        return None

    def find_variable(self, reference: Reference) -> str | None:
        """Return the variable that holds the object, unless the object is local to a context."""
        values = [link.value for link in reference.iterate_chain() if link.value is not UNKNOWN]
        if any(is_instance(value, logging.Logger) for value in values):
            return "a logger"
        if not (variable := self.find_name(reference)):
            self._update_index()
            variable = next(filter(None, map(self._index.get, map(id, values))), None)
        return variable if variable and not any(map(is_exempt_class, map(type, values))) else None

    def is_permitted(self, reference: Reference) -> bool:
        """Whether `share` covers the object, or the shadow is still initializing it."""
        values = [link.value for link in reference.iterate_chain()]
        classes = tuple(item for item in self._share if is_instance(item, type))
        if any(is_instance(value, classes) or value is random._inst for value in values):
            return True
        if self._shared_index is None:
            namespaces = [item for item in self._share if is_instance(item, (type, ModuleType))]
            members = [value for item in namespaces for value in vars(item).values()]
            self._shared_index = dict.fromkeys(map(id, self._share), "")
            for owner in (*self._share, *filter(is_stateful, members)):
                self._shared_index[id(owner)] = ""
                _add_reachable(self._shared_index, _get_members(owner), "")
        permitted: dict[int, str] = {}
        _add_reachable(permitted, [item.get_active_value() for item in self.initializations], "")
        keys = [id(value) for value in values if type(value) is not sentinel]
        return any(key in self._shared_index or key in permitted for key in keys)


def get_module_state(shadow: ShadowRun) -> ModuleState:
    return shadow.get_state(ModuleState, shadow)
