"""A fast copy in two phases: the caller's thread pickles data, and the shadow's unpickles it.

Pickle traverses only the builtin containers. It never looks up a class by name or runs a class's
code: an immutable value is passed by reference, and an ordinary object as its attributes.
"""

import io
import pickle
from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter
from sys import getsizeof
from typing import Any

from ..introspection import Slots, restore_attributes
from ..registry import registry
from ..scalars import IMMUTABLE_TYPES

SHARED = sentinel("SHARED")
"""The layout of a class whose instances the shadow shares with the caller."""

type GetLayout = Callable[[type], Any]
"""Returns a class's `Layout`, `SHARED`, or None if its instances cannot be pickled."""

MIN_LARGE_LENGTH = 32
_MIN_NESTED_LENGTH = 4
_MAX_BYTES = 32 * 2**20
_BUILTIN_TYPES = IMMUTABLE_TYPES | {dict, list, tuple}


class _NotPicklableError(pickle.PickleError):
    """The data contains a value that only `Copier` can copy, or that it copies faster."""


class Layout:
    """Splits instances of `cls` into their state with a C function, and rebuilds them."""

    def __init__(self, cls: type, slots: Slots) -> None:
        self._cls, self._slots = cls, slots
        self._names = [*slots, "__dict__"] if cls.__dictoffset__ else [*slots]
        if slots and len(self._names) == 1:  # `attrgetter` returns a tuple only for several names
            self._names *= 2
        self.get_state: Callable[[Any], Any] = attrgetter(*self._names)

    def __call__(self) -> Any:
        return object.__new__(self._cls)

    def set_state(self, instance: Any, state: Any) -> Any:
        # The instance gets the same `__dict__` object, since in a cycle it is still being filled.
        if not self._slots:
            object.__setattr__(instance, "__dict__", state)
            return instance
        attributes = dict(zip(self._names, state, strict=True))
        if "__dict__" in attributes:
            object.__setattr__(instance, "__dict__", attributes.pop("__dict__"))
        return restore_attributes(instance, attributes, self._slots)

    def create_instance(self, state: Any) -> Any:
        return self.set_state(self(), state)

    def reduce_instance(self, instance: Any) -> tuple[Any, ...]:
        if not (state := self.get_state(instance)):  # without attributes, it may be a sentinel
            raise _NotPicklableError
        return self, (), state, None, None, _set_state


class NamedTupleLayout(Layout):
    def __init__(self, cls: type) -> None:
        self._cls, self.get_state = cls, tuple

    def __call__(self, *items: Any) -> Any:
        return self.create_instance(items)

    def create_instance(self, state: Any) -> Any:
        return tuple.__new__(self._cls, state)

    def reduce_instance(self, instance: Any) -> tuple[Any, ...]:
        return self, (*instance,)


class StructuralCopy(partial[Any]):
    """A copy function that was derived from a class's `Structure`, and not registered for it."""

    can_defer = False  # it never reads its members' copies, which may stay empty until `finish`
    layout: Layout | None = None  # set if a `PickledCopy` can contain an instance


def _set_state(instance: Any, state: Any) -> None:
    registry[type(instance)].copy.layout.set_state(instance, state)


def _get_next_shared() -> None:
    """A global for the pickle to name. `_Unpickler` resolves it to the shared values' iterator."""


class _Pickler(pickle.Pickler):
    __slots__ = ("reducer_override",)


class _Unpickler(pickle.Unpickler):
    get_next_shared: Callable[[], object]

    def find_class(self, _module: str, name: str) -> Any:
        return self.get_next_shared if name == _get_next_shared.__name__ else _set_state


def _create_reducer(shared_values: list[object], get_layout: GetLayout) -> Any:
    add_shared, shared_reduction = shared_values.append, (_get_next_shared, ())
    layouts: dict[type, Any] = {Layout: SHARED, NamedTupleLayout: SHARED}

    def reduce_value(value: Any) -> Any:
        if (cls := type(value)) not in IMMUTABLE_TYPES:
            if value is _get_next_shared or value is _set_state:
                return NotImplemented  # pickle then writes its name
            if (layout := layouts.get(cls)) is None:
                layout = layouts[cls] = get_layout(cls)
            if layout is None:
                raise _NotPicklableError
            if layout is not SHARED:
                return layout.reduce_instance(value)
        add_shared(value)
        return shared_reduction

    return reduce_value


def _precedes_long_text(chunk: bytes) -> bool:
    """Whether pickle is about to copy a string or buffer of 64 KiB or more.

    Pickle writes one frame at a time, and appends such a value's header after the frame.
    """
    end = 2 if chunk.startswith(pickle.PROTO) else 0
    if chunk.startswith(pickle.FRAME, end):
        end += 9 + int.from_bytes(chunk[end + 1 : end + 9], "little")
    return len(chunk) - end >= 5  # an opcode and a length; under four bytes are written unframed


class _ChunkWriter:
    size = 0

    def __init__(self, check_time: Callable[[], None]) -> None:
        self.chunks: list[bytes] = []
        self.check_time = check_time

    def write(self, chunk: bytes) -> None:
        self.size += len(chunk)
        if self.size > _MAX_BYTES or _precedes_long_text(chunk):
            raise _NotPicklableError  # `Copier` shares long text instead of copying it
        if self.chunks:
            self.check_time()
        self.chunks.append(chunk)


class PickledCopy:
    """The pickled contents of one list or dict. Its copy, `target`, is empty until `fill_target`.

    For a list of dicts, `target` may be replaced with a tuple of empty dicts.
    """

    _item_layout: Layout | None = None  # set if all of the list's items have the same class

    def __init__(self, container: Any, get_layout: GetLayout, check_time: Callable[[], None]):
        self.target = type(container)()
        self._contents = contents = container.copy()
        if type(contents) is list and (item_type := type(contents[0])) not in _BUILTIN_TYPES:
            layout = get_layout(item_type)
            if isinstance(layout, Layout) and {item_type}.issuperset(map(type, contents)):
                states = [*map(layout.get_state, contents)]  # runs no Python code for each item
                if all(states):
                    self._item_layout, contents = layout, states
        self._shared_values: list[object] = []
        self._writer = _ChunkWriter(check_time)
        self._pickler = _Pickler(self._writer, 5)
        self._pickler.reducer_override = _create_reducer(self._shared_values, get_layout)  # type: ignore[method-assign]
        self._pickler.dump(contents)
        del self._writer.check_time  # it forms a reference cycle, which would delay deallocation

    @property
    def size(self) -> int:
        """The estimated bytes of the copy. The pickler's memo has one entry for each object."""
        return 2 * (self._writer.size + getsizeof(self._pickler))

    def load(self) -> Any:
        """Return a copy of the contents. `select_ids` and `get_copies` are valid after this."""
        self._unpickler = _Unpickler(io.BytesIO(b"".join(self._writer.chunks)))
        self._unpickler.get_next_shared = iter(self._shared_values).__next__
        contents = self._unpickler.load()
        self._memo = self._pickler.memo.copy()
        self._item_copies: dict[int, Any] = {}
        if not self._item_layout:
            return contents
        item_ids = [*map(id, self._contents)]
        if not self._memo.keys().isdisjoint(item_ids):  # one item refers to another
            self._item_copies = self.get_copies()
        for item_id, state in zip(item_ids, contents, strict=True):
            if item_id not in self._item_copies:
                self._item_copies[item_id] = self._item_layout.create_instance(state)
        return [*map(self._item_copies.get, item_ids)]

    def select_ids(self, ids: Iterable[int]) -> list[int]:
        """Return those of `ids` that identify an object in the pickle."""
        return [key for key in ids if key in self._memo or key in self._item_copies]

    def get_copies(self) -> dict[int, Any]:
        """Return the copy of each object in the pickle, by the id of its original."""
        loaded = self._unpickler.memo.copy()
        return {key: loaded[index] for key, (index, _) in self._memo.items()} | self._item_copies

    def fill_target(self, contents: Any) -> None:
        if type(self.target) is tuple:
            for row, items in zip(self.target, contents, strict=True):
                row.update(items)
        elif type(contents) is dict:
            self.target.update(contents)
        else:
            self.target.extend(contents)


def is_worth_pickling(container: Any) -> bool:
    """Whether pickling a list or dict is likely to save more time than a pickler's setup costs."""
    if not _MIN_NESTED_LENGTH <= len(container) < MIN_LARGE_LENGTH:
        return len(container) >= MIN_LARGE_LENGTH
    items = [*container.values()] if type(container) is dict else container
    return not IMMUTABLE_TYPES.issuperset(map(type, items))
