"""Copy functions for third-party classes, which are registered by name and never imported."""

import io
import os
import sys
from copy import deepcopy
from itertools import islice
from typing import Any

from ..introspection import get_slots, get_subclass_attributes, is_module_level, restore_attributes
from ..limits import MAX_VALUES, TOO_MANY_VALUES
from ..paths import LimitError
from ..scalars import IMMUTABLE_TYPES
from .budget import BYTES_PER_VALUE
from .copier import Copier
from .objects import copy_exception, copy_object
from .placeholder import Placeholder

_MAX_CELLS = 3 * MAX_VALUES  # in an array of Python objects, each of which must be inspected
_SAMPLE_SIZE = 1000


def _count_array(copier: Copier, array: Any) -> None:
    if array.dtype == object and array.size > _MAX_CELLS:
        raise LimitError(TOO_MANY_VALUES)
    copier.count_bytes(array.nbytes)


def _copy_cells(copier: Copier, cells: Any) -> None:
    """Replace the mutable objects in a new numpy array with their copies."""
    items = cells.ravel().tolist()
    copier.check_time()
    if IMMUTABLE_TYPES.issuperset(map(type, items)):
        stride = len(items) // _SAMPLE_SIZE + 1
        sample = [item for item in items[::stride] if type(item) in (str, bytes)]
        copier.count_retained_bytes(BYTES_PER_VALUE * len(items) + stride * sum(map(len, sample)))
        return
    flat = cells.flat
    for index, item in enumerate(items):
        if type(item) not in IMMUTABLE_TYPES:
            copier.count_values(1)
            flat[index] = copier.copy(item, index)


def _copy_subclass_attributes(copier: Copier, value: Any, copy: Any, package: str) -> Any:
    """A library's copy method shares or drops the attributes that a subclass adds."""
    if added := get_subclass_attributes(value, package):
        restore_attributes(copy, copier.copy_fields(added), get_slots(type(copy)))
    return copy


def copy_array(copier: Copier, value: Any) -> Any:
    _count_array(copier, value)
    copy = copier.memoize(value, value.copy(order="K"))
    if value.dtype.kind == "O":
        _copy_cells(copier, copy)
    elif value.dtype.hasobject:
        for name in value.dtype.names or ():
            copy[name] = copier.copy(value[name])
    return _copy_subclass_attributes(copier, value, copy, "numpy")


def copy_pandas(copier: Copier, table: Any) -> Any:
    """`copy(deep=True)` still shares the lists and dicts in the cells."""
    for block in table._mgr.blocks:
        _count_array(copier, block.values)
    copy = copier.memoize(table, table.copy(deep=True))
    copier.count_retained_bytes(table.index.nbytes)
    for block in copy._mgr.blocks:
        if (cells := getattr(block.values, "_ndarray", block.values)).dtype == object:
            _copy_cells(copier, cells)
    if type(copy) is not type(table):  # a subclass that has no `_constructor`
        object.__setattr__(copy, "__class__", type(table))
    return _copy_subclass_attributes(copier, table, copy, "pandas")


def copy_polars(copier: Copier, table: Any) -> Any:
    """Polars' buffers are copy-on-write, so only the Python objects need copying."""
    polars, copy = sys.modules["polars"], copier.memoize(table, table.clone())

    def copy_object_column(column: Any) -> Any:
        return polars.Series(column.name, copier.copy(column.to_list()), polars.Object)

    if not isinstance(table, polars.LazyFrame):
        copier.count_retained_bytes(int(table.estimated_size()))
    if isinstance(table, polars.DataFrame):
        for index, dtype in enumerate(table.dtypes):
            if dtype == polars.Object:
                copy.replace_column(index, copy_object_column(table.to_series(index)))
    elif isinstance(table, polars.Series) and table.dtype == polars.Object:
        copy._s = copy_object_column(table)._s
    return _copy_subclass_attributes(copier, table, copy, "polars")


def share_arrow(copier: Copier, value: Any) -> Any:
    """Arrow's tables and arrays are immutable."""
    copier.count_retained_bytes(value.get_total_buffer_size())
    return value


def copy_protobuf(copier: Copier, message: Any) -> Any:
    copier.count_bytes(message.ByteSize())
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def copy_lxml(copier: Copier, element: Any) -> Any:
    """Copy an element's whole document, since `getparent` and XPath can reach all of it."""
    if (parent := element.getparent()) is not None:
        # In `lxml.objectify`, a subscript selects a sibling and not a child.
        return next(islice(copier.copy(parent).iterchildren(), parent.index(element), None))
    tree = element.getroottree()
    if isinstance(element.tag, str):
        copier.count_values(2 * int(element.xpath("count(.//*)")))
        copier.count_bytes(int(element.xpath("string-length()")))
    return deepcopy(tree).getroot() if tree.getroot() is element else deepcopy(element)


class DetachedText(str):
    """An XPath text result, without its reference to the caller's document."""


def copy_lxml_text(copier: Copier, text: Any) -> Any:
    copy = DetachedText(text)
    names = "is_attribute", "is_text", "is_tail", "attrname"
    vars(copy).update({name: getattr(text, name) for name in names})
    vars(copy)["getparent"] = copier.create_placeholder(text.getparent)
    return copy


def copy_lxml_tree(copier: Copier, tree: Any) -> Any:
    root = tree.getroot()
    return deepcopy(tree) if root is None else copier.copy(root).getroottree()


def copy_pixels(copier: Copier, core: Any) -> Any:
    width, height = core.size
    copier.count_bytes(width * height * (1 if core.mode in ("1", "L", "P") else 4))
    return core.copy()


def copy_image(copier: Copier, image: Any) -> Any:
    """`Image.copy` would decode the caller's image, and drop its `format`."""
    for file in map(vars(image).get, ("fp", "_fp")):
        if copier.get_copy(file) is None and (copy := _copy_image_file(copier, file)):
            copy.seek(file.tell())
            copier.memoize(file, copy)
    return copy_object({}, copier, image)


def _copy_image_file(copier: Copier, file: Any) -> Any:
    if type(file) is io.BufferedReader and not file.closed and hasattr(os, "pread"):
        copier.count_bytes(size := os.fstat(file.fileno()).st_size)
        return io.BytesIO(os.pread(file.fileno(), size, 0))
    return None


def copy_with_overrides(overrides: dict[str, Any], copier: Copier, value: Any) -> Any:
    """Copy an object's attributes, except those in `overrides`, such as a socket."""
    copy = copier.memoize(value, object.__new__(type(value)))
    return restore_attributes(copy, copier.copy_fields(vars(value) | overrides), {})


def copy_psycopg_error(copier: Copier, error: Any) -> Any:
    """Its diagnostics are in the driver's native result. `__reduce__` converts them to a dict."""
    state = error.__reduce__()[2].copy()
    for name in "_info", "_pgconn":
        if (original := vars(error).get(name)) is not None and original is not state.get(name):
            copier.memoize(original, state.get(name))
    return copy_exception(copier, error)


def is_unresolved_proxy(proxy: Any) -> bool:
    """Whether reading `__wrapped__` would call a lazy proxy's factory, which may have effects."""
    state = proxy.__self_dict__
    return "__wrapped_factory__" in state and not state.get("__wrapped_get_called__")


def copy_wrapt_proxy(copier: Copier, proxy: Any) -> Any:
    base = sys.modules["wrapt"].BaseObjectProxy
    copy = base.__new__(type(proxy))
    if not is_unresolved_proxy(proxy):
        if type(wrapped := copier.copy(proxy.__wrapped__)) is Placeholder:
            return wrapped
        base.__init__(copy, wrapped)
    if (existing_copy := copier.get_copy(proxy)) is not None:  # `proxy` is in a cycle
        return existing_copy
    copier.memoize(proxy, copy)
    copy.__self_dict__.update(copier.copy_fields(dict(proxy.__self_dict__)))
    return copy


def copy_wrapt_function(copier: Copier, proxy: Any) -> Any:
    """Many tracers' decorators use wrapt, whose proxies are written in C."""
    if is_module_level(proxy):
        return proxy
    function, wrapper = copier.copy(proxy.__wrapped__), copier.copy(proxy._self_wrapper)
    return sys.modules["wrapt"].FunctionWrapper(function, wrapper, proxy._self_enabled)


def copy_wrapt_method(copier: Copier, method: Any) -> Any:
    if (receiver := copier.copy(method._self_instance, "self")) is method._self_instance:
        return method
    return method._self_parent.__get__(receiver, type(method._self_instance))
