"""Deep-copies the values that a shadow receives, so that it cannot reach the caller's objects."""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, repeat
from pickle import PickleError
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from ..._errors import raise_if_interrupt
from ..limits import MAX_DEPTH, MAX_VALUES, TOO_DEEP
from ..paths import LimitError, UnreadableError
from ..registry import registry
from ..scalars import IMMUTABLE_TYPES
from .budget import CopyBudget
from .pickled import MIN_LARGE_LENGTH, SHARED, PickledCopy, StructuralCopy, is_worth_pickling
from .placeholder import Placeholder, PlaceholderInfo, find_placeholder_use, get_placeholder_info

_ONLY_TUPLES = frozenset({tuple})
_ONLY_DICTS = frozenset({dict})
_CALLABLE_TYPES = frozenset({FunctionType, MethodType, partial})  # copying one reads no member
_OBJECTS_BETWEEN_CHECKS = 32  # a library's copy of one object may be slow
_MAX_PICKLES = 64
_FAILED_PICKLE_COST = 8
_UNALLOCATED: Any = frozendict()


class NotDataError(Exception):
    """A value is a resource, or contains one."""


class Copier(CopyBudget):
    """Copies the values of one call, and preserves object identity among them.

    Attributes:
        share: The objects and classes that are not copied.
        for_normalize: The copy is of a result, and is read immediately on the same thread.
        placeholders: One entry for each reference to a placeholder in the copies.
        after_current_callbacks: They complete a copy on the caller's thread, after `current`.
        shadow_callbacks: They complete a copy on the shadow's thread.
        thread_locals: The `threading.local` objects encountered, whose data is not yet copied.
    """

    # Many calls copy nothing, so `_allocate` creates these on first use.
    _memo: dict[int, Any] = _UNALLOCATED  # copies, by the id of the original
    _trail: list[tuple[object, type]] = _UNALLOCATED
    _pending_pickles: list[PickledCopy] = _UNALLOCATED

    _detached_memo: dict[int, Any] | None = None  # once the originals have been released
    _shared_classes: tuple[Any, ...] = ()
    is_used = False  # whether it has copied anything but immutable values
    _object_count = 0
    _can_defer = False  # whether the copy in progress may stay empty until `finish_copies`
    _remaining_pickles = _MAX_PICKLES

    def __init__(self, share: tuple[object, ...] = (), *, for_normalize: bool = False) -> None:
        self.share = share
        self.for_normalize = for_normalize
        self.placeholders: list[PlaceholderInfo] = []
        self.after_current_callbacks: list[Callable[[], object]] = []
        self.shadow_callbacks: list[Callable[[], object]] = []
        self.thread_locals: list[Any] = []
        if share:
            self._shared_classes = tuple([item for item in share if issubclass(type(item), type)])
            self._allocate([])

    def _allocate(self, pending_pickles: list[PickledCopy]) -> None:
        self.is_used = True
        self._memo = {id(item): item for item in self.share}
        self._trail = []
        self._pending_pickles = pending_pickles
        self._originals: list[object] = []  # kept alive, so that their ids are not reused
        self._value_counts: dict[int, int] = {}  # for each list, dict and tuple, by id
        self._unfilled_ids: set[int] = set()  # originals whose copies `finish_copies` will fill

    def copy(self, value: Any, step: object = None) -> Any:
        """Return what a shadow receives for `value`. `step` is its key or name in its parent."""
        cls = type(value)
        if cls in IMMUTABLE_TYPES:
            if cls is str or cls is bytes:
                self._retained_bytes += len(value)
            return value
        if not self.is_used:
            self._allocate([])
        value_id, memo, trail = id(value), self._memo, self._trail
        if value_id in memo:
            return self._reuse_copy(value_id)
        if self._shared_classes and issubclass(cls, self._shared_classes):
            return value
        if not trail:
            self._last_check_time = 0.0  # the time since the previous copy does not count
        elif len(trail) >= MAX_DEPTH:
            raise LimitError(TOO_DEEP)
        self._originals.append(value)
        trail.append((step, cls))
        can_defer = self._can_defer
        try:
            if cls is not dict and cls is not list and cls is not tuple:
                self._object_count += 1
                if not self._object_count % _OBJECTS_BETWEEN_CHECKS:
                    self.check_time()
                copy_function = registry[cls].copy
                if can_defer and cls not in _CALLABLE_TYPES:
                    is_structural = type(copy_function) is StructuralCopy
                    self._can_defer = is_structural and copy_function.can_defer
                copy = copy_function(self, value)
                # In a cycle, an object that is created after its members is already in the memo.
                return value if copy is value else memo.setdefault(value_id, copy)
            initial_count = self.value_count + self._repeated_count
            self.count_values(len(value))
            if cls is tuple:
                copy = can_defer and len(value) >= MIN_LARGE_LENGTH and self._pickle_dicts(value)
                copy = memo.setdefault(value_id, copy or tuple(self.copy_list_items([*value])))
            elif can_defer and is_worth_pickling(value) and (pickled := self._pickle(value)):
                self._unfilled_ids.add(value_id)
                copy = memo[value_id] = pickled.target
            else:
                copy = memo[value_id] = value.copy()  # another thread may resize the original
                self.copy_dict_items(copy) if cls is dict else self.copy_list_items(copy)
            self._value_counts[value_id] = self.value_count + self._repeated_count - initial_count
            return copy
        finally:
            self._can_defer = can_defer
            trail.pop()

    def _reuse_copy(self, value_id: int) -> Any:
        copy = self._memo[value_id]
        if value_id in self._unfilled_ids and not self._can_defer:  # it is about to be read
            self.finish_copies()
        if type(copy) is Placeholder:
            self.placeholders.append(get_placeholder_info(copy))
        elif value_id in self._value_counts:
            self._repeated_count += self._value_counts[value_id]
            if self.value_count + self._repeated_count > MAX_VALUES:
                self._check_limits()
        return copy

    def begin_copy(self, value: Any, step: object = None) -> Any:
        """Like `copy`, but defers work to `finish_copies`. Until then, do not read the copy."""
        # The most common functions and argument tuples are immutable, and need no memo.
        cls = type(value)
        if cls is tuple:
            if len(value) < MIN_LARGE_LENGTH and IMMUTABLE_TYPES.issuperset(map(type, value)):
                self._count_scalars(len(value), value)
                return value
        elif cls is FunctionType:
            if is_stateless_function(value):
                return value
        elif cls is BuiltinFunctionType and type(value.__self__) is ModuleType:
            return value
        shared = self._shared_classes  # pickle would copy a shared builtin container
        self._can_defer = not (shared and any(map(issubclass, (dict, list, set), repeat(shared))))
        try:
            return self.copy(value, step)
        finally:
            self._can_defer = False

    def _pickle(self, container: Any) -> PickledCopy | None:
        if self._remaining_pickles <= 0:
            return None
        get_layout = partial(_get_layout, self._shared_classes)
        try:
            pickled = PickledCopy(container, get_layout, self.check_time)
        # These also cover an unset slot, excessive depth, and a resize by another thread.
        except (PickleError, AttributeError, RuntimeError, IndexError) as error:
            raise_if_interrupt(error)
            self._remaining_pickles -= _FAILED_PICKLE_COST
            return None
        self._remaining_pickles -= 1
        self._pending_pickles.append(pickled)
        self.count_retained_bytes(pickled.size)
        return pickled

    def _pickle_dicts(self, rows: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """Defer a tuple of dicts. A tuple cannot be filled later, but its dicts can."""
        if not _ONLY_DICTS.issuperset(map(type, rows)):
            return None
        copies: dict[int, Any] = {id(row): {} for row in rows}
        are_new = len(copies) == len(rows) and self._memo.keys().isdisjoint(copies)
        if not (are_new and (pickled := self._pickle([*map(dict.copy, rows)]))):
            return None
        self._memo.update(copies)
        self._unfilled_ids.update(copies, [id(rows)])
        pickled.target = copy = tuple(copies.values())
        return copy

    def finish_copies(self) -> None:
        """Fill the lists and dicts that `begin_copy` left empty. Any thread may call this."""
        memo = self._detached_memo or self._memo
        while self._pending_pickles:
            pickled = self._pending_pickles.pop()
            contents = pickled.load()
            duplicate_ids = pickled.select_ids(memo)
            is_last = self._detached_memo and not self._pending_pickles
            copies = pickled.get_copies() if duplicate_ids or not is_last else {}
            if duplicate_ids:  # these objects already have copies, which replace the unpickled ones
                merger = Copier(share=self.share)
                merger._allocate([])
                merged = merger._memo
                merged.update({id(copies[key]): memo[key] for key in duplicate_ids})
                contents = merger.copy(contents)
                # An object that `merger` did not visit may still refer to a replaced duplicate.
                copies = {key: merged[id(old)] for key, old in copies.items() if id(old) in merged}
            memo.update(copies)
            if not self._detached_memo:
                self._originals.append(pickled)
            pickled.fill_target(contents)

    def release_originals(self) -> None:
        """Release the originals. The caller may rely on one being freed, as to close a file."""
        self.after_current_callbacks.clear()
        if self.is_used:
            self._detached_memo = self._detached_memo or self._memo
            self._allocate(self._pending_pickles)

    def _copy_items(self, container: Any, items: Iterable[tuple[Any, Any]]) -> Any:
        text_length = 0
        for key, item in items:
            if (cls := type(item)) is str or cls is bytes:
                text_length += len(item)
            elif cls not in IMMUTABLE_TYPES:
                container[key] = self.copy(item, key)
        self._retained_bytes += text_length
        return container

    def copy_dict_items(self, mapping: dict[Any, Any]) -> Any:
        """Replace the keys and values of a new dict with their copies, in place."""
        self._copy_items(mapping, mapping.items())
        if not IMMUTABLE_TYPES.issuperset(map(type, mapping)):
            can_defer, self._can_defer = self._can_defer, False  # a key is hashed immediately
            items = [(self.copy(key), item) for key, item in mapping.items()]
            self._can_defer = can_defer
            mapping.clear()
            mapping.update(items)
        return mapping

    def copy_list_items(self, items: list[Any]) -> Any:
        """Replace the items of a new list with their copies, in place."""
        if items and type(items[0]) is tuple and _ONLY_TUPLES.issuperset(map(type, items)):
            cell_count = sum(map(len, items))  # a query's rows are immutable, and can be shared
            cell_types = map(type, chain.from_iterable(items))
            if cell_count <= MAX_VALUES and IMMUTABLE_TYPES.issuperset(cell_types):
                self._count_scalars(cell_count, chain.from_iterable(items))
                return items
        return self._copy_items(items, enumerate(items))

    def copy_fields(self, state: dict[str, Any]) -> dict[str, Any]:
        """Replace the values in a new dict of attributes with their copies, in place."""
        self.count_values(len(state) or 1)
        self._copy_items(state, state.items())
        return state

    def copy_attributes(self, state: dict[str, Any]) -> dict[str, Any]:
        """Return a copy of `state` without its resources, which the shadow must open itself."""
        copies = self.copy_fields(state.copy())
        return {name: item for name, item in copies.items() if type(item) is not Placeholder}

    def copy_data(self, value: Any) -> Any:
        """Copy `value`, or raise `NotDataError` if it is or contains a resource."""
        placeholder_count = len(self.placeholders)
        copy = self.copy(value)
        if len(self.placeholders) > placeholder_count:
            raise NotDataError
        return copy

    def create_placeholder(self, value: Any) -> Any:
        """Return a placeholder for the value that is being copied, or for one of its members."""
        trail = [*self._trail]
        if not trail or trail[-1][1] is not type(value):
            trail.append((None, type(value)))
        self.placeholders.append(PlaceholderInfo(value, trail))
        self.count_values(4)
        return Placeholder(self.placeholders[-1])

    @property
    def placeholder_error(self) -> UnreadableError | None:
        """The error from a use of one of `placeholders`, even if that error was caught."""
        return find_placeholder_use(self.placeholders, sys.exception())

    def get_copy(self, value: Any) -> Any:
        """Return the existing copy of `value`, or None."""
        return self._memo.get(id(value))

    def is_copy(self, value: Any) -> bool:
        memo = self._detached_memo or self._memo
        return memo.get(id(value)) is not value and any(item is value for item in memo.values())

    def memoize(self, value: Any, copy: Any) -> Any:
        """Memoize and return `copy` before it is filled, so that a cycle resolves to it."""
        if not self.is_used:
            self._allocate([])
        self._originals.append(value)
        self._memo[id(value)] = copy
        return copy


def is_stateless_function(function: FunctionType) -> bool:
    """Whether `function` has no closure, no attributes and only immutable defaults."""
    if function.__closure__ or function.__dict__:
        return False
    defaults, keyword_defaults = function.__defaults__, function.__kwdefaults__
    return (not defaults or IMMUTABLE_TYPES.issuperset(map(type, defaults))) and (
        not keyword_defaults or IMMUTABLE_TYPES.issuperset(map(type, keyword_defaults.values()))
    )


def share_original(_copier: Copier, value: Any) -> Any:
    """The copy function for a class whose instances a shadow shares with the caller."""
    return value


def create_placeholder(copier: Copier, value: Any) -> Any:
    """The copy function for a class whose instances can be neither copied nor shared."""
    return copier.create_placeholder(value)


def _get_layout(shared_classes: tuple[type, ...], cls: type) -> Any:
    if issubclass(cls, shared_classes) or (copy_function := registry[cls].copy) is share_original:
        return SHARED
    return copy_function.layout if type(copy_function) is StructuralCopy else None
