"""Copy functions for the standard library's callables, locks, weak references and buffers."""

import gc
import threading
import weakref
from functools import lru_cache, partial
from types import CellType, FunctionType, MappingProxyType, MethodType
from typing import Any

from ..introspection import is_module_level
from ..structure import get_native_constructor
from .copier import Copier, is_stateless_function
from .objects import copy_state
from .placeholder import Placeholder

_RANDOM_STATE_BYTES = 2500


def _create_instance(value: Any, *args: Any) -> Any:
    """Create an instance of `value`'s class without running Python code."""
    return get_native_constructor(type(value))(type(value), *args)


def copy_function(copier: Copier, function: FunctionType) -> Any:
    if is_stateless_function(function) or is_module_level(function):
        return function
    # Closures may share a cell, and a closure may refer to itself, so the cells are filled last.
    code, new_cells, closure = function.__code__, [], []
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if (cell_copy := copier.get_copy(cell)) is None:
            cell_copy = copier.memoize(cell, CellType())
            new_cells.append((name, cell, cell_copy))
        closure.append(cell_copy)
    copy = FunctionType(code, function.__globals__, function.__name__, None, tuple(closure))
    copier.memoize(function, copy)
    copier.count_values(len(closure) + 2)
    for name, cell, cell_copy in new_cells:
        try:
            contents = cell.cell_contents
        except ValueError:  # the variable is unbound
            continue
        cell_copy.cell_contents = copier.copy(contents, name)
    copy.__qualname__, copy.__module__ = function.__qualname__, function.__module__
    copy.__doc__ = function.__doc__
    if function.__annotate__:  # evaluating the annotations could raise `NameError`
        copy.__annotate__ = function.__annotate__
    else:
        copy.__annotations__ = function.__annotations__
    copy.__defaults__ = copier.copy(function.__defaults__, "defaults")
    copy.__kwdefaults__ = copier.copy(function.__kwdefaults__, "defaults")
    if vars(function):
        vars(copy).update(copier.copy_fields(vars(function).copy()))
    return copy


def _copy_receiver(copier: Copier, method: Any) -> Any:
    """Return the copy of `method.__self__`, or the original if `method` is in `share`."""
    # Each attribute lookup creates a new method object, so this compares by equality.
    if copier.share and any(type(item) is type(method) and item == method for item in copier.share):
        return method.__self__
    return copier.copy(method.__self__, "self")


def copy_method(copier: Copier, method: MethodType) -> Any:
    if (receiver := _copy_receiver(copier, method)) is method.__self__:
        return method
    return MethodType(copier.copy(method.__func__), receiver)


def copy_native_method(copier: Copier, method: Any) -> Any:
    """Copy a method such as `items.append`. A C function is bound to its module, and is shared."""
    if (receiver := _copy_receiver(copier, method)) is method.__self__:
        return method
    if type(receiver) is Placeholder:
        return receiver
    # A subclass may override the name, so find the descriptor that produced `method`.
    for base in type(method.__self__).__mro__:
        descriptor: Any = vars(base).get(method.__name__)
        if hasattr(descriptor, "__objclass__") and descriptor.__get__(method.__self__) == method:
            return descriptor.__get__(receiver)
    return copier.create_placeholder(method)


def copy_partial(copier: Copier, value: Any) -> Any:
    copy = copier.memoize(value, partial.__new__(type(value), value.func))
    state = (
        copier.copy(value.func),
        copier.copy(value.args, "args"),
        copier.copy_fields(value.keywords.copy()),
        copier.copy_fields(vars(value).copy()),
    )
    partial.__setstate__(copy, state)  # type: ignore[attr-defined]
    return copy


def copy_lru_cache(copier: Copier, cached_function: Any) -> Any:
    """A cache that belongs to an object or a closure is empty in the shadow."""
    if is_module_level(cached_function):
        return cached_function
    if type(function := copier.copy(cached_function.__wrapped__)) is Placeholder:
        return function
    return lru_cache(**cached_function.cache_parameters())(function)


def copy_semaphore(_copier: Copier, semaphore: Any) -> Any:
    """The copy starts released, since the threads that acquired the original never release it."""
    if isinstance(semaphore, threading.BoundedSemaphore):
        return threading.BoundedSemaphore(vars(semaphore)["_initial_value"])
    return threading.Semaphore(max(semaphore._value, 1))


def copy_thread_local(copier: Copier, local: Any) -> Any:
    """Its data is already separate for each thread. The sandbox installs a copy of the caller's."""
    if copier.for_normalize:
        copy = copier.memoize(local, threading.local())
        vars(copy).update(copier.copy_fields(vars(local).copy()))
        return copy
    copier.thread_locals.append(local)
    return local


class _StrongReference(weakref.ref):  # type: ignore[type-arg]
    """Keeps `target` alive, since the original's owner may not have been copied."""

    __slots__ = ("target",)
    target: object


def copy_weak_reference(copier: Copier, reference: Any) -> Any:
    target = reference()
    if (target_copy := copier.copy(target)) is target:
        return reference
    copy = _StrongReference(target_copy)
    copy.target = target_copy
    return copy


def copy_weak_proxy(copier: Copier, proxy: Any) -> Any:
    try:
        target = proxy.__getattribute__.__self__
    except ReferenceError, AttributeError:  # the target is dead, or is a class
        return proxy
    return copier.copy(target)


def copy_weak_collection(base: Any, copier: Copier, value: Any) -> Any:
    copy = copier.memoize(value, object.__new__(type(value)))
    base.__init__(copy)
    items = copier.copy(list(value if base is weakref.WeakSet else base.items(value)))
    base.update(copy, items)
    added = {name: item for name, item in vars(value).items() if name not in vars(copy)}
    vars(copy).update(copier.copy_fields(added), _strong_references=items)
    return copy


def copy_bytearray(copier: Copier, value: Any) -> Any:
    copier.count_bytes(len(value))
    copy = bytearray.__new__(type(value))
    bytearray.__init__(copy, value)
    return copy if type(value) is bytearray else copy_state(copier, value, copy)


def copy_typed_array(copier: Copier, value: Any) -> Any:
    copier.count_bytes(len(value) * value.itemsize)
    return copy_state(copier, value, _create_instance(value, value.typecode, value))


def copy_memoryview(copier: Copier, view: Any) -> Any:
    copier.count_bytes(view.nbytes)
    copy = memoryview(bytearray(view))
    copy = copy.cast(view.format, view.shape) if view.nbytes else copy
    return copy.toreadonly() if view.readonly else copy


def copy_namespace(copier: Copier, value: Any) -> Any:
    return copy_state(copier, value, _create_instance(value), {})


def copy_mapping_proxy(copier: Copier, view: Any) -> Any:
    [mapping] = gc.get_referents(view)
    return MappingProxyType(copier.copy(mapping))


def copy_random(copier: Copier, generator: Any) -> Any:
    native_class: Any = get_native_constructor(type(generator)).__self__  # type: ignore[attr-defined]
    copy = _create_instance(generator)
    native_class.setstate(copy, native_class.getstate(generator))
    copier.count_bytes(_RANDOM_STATE_BYTES)
    return copy_state(copier, generator, copy)


def copy_element(copier: Copier, element: Any) -> Any:
    copy = copy_state(copier, element, _create_instance(element))
    copy.tag, copy.attrib = element.tag, copier.copy_fields(dict(element.items()))
    copy.text, copy.tail = copier.copy(element.text), copier.copy(element.tail)
    copy.extend(copier.copy(list(element)))
    return copy
