"""The placeholder that a shadow receives for a value that can be neither copied nor shared."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from ..._context import get_context
from ..._errors import contain_errors
from ..introspection import get_class_attribute, is_library_module
from ..paths import Step, UnreadableError
from ..scalars import Literal

type Trail = Sequence[tuple[object, type]]
"""The path to a value: each key, index or attribute name (or None), with the class of its value."""

_NOT_COPYABLE = (
    "cannot be copied (list it in share=[...] to pass the original, or access it through "
    "shadowflow.effects)"
)
_NOT_SERIALIZABLE = "a case file cannot hold (set that attribute on the loaded argument)"
_CONTAINER_MODULES = ("builtins", "collections", "functools", "types")
_OPERATORS = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and xor or"
_BLOCKED_METHODS = [
    *("setattr", "delattr", "dir", "call", "str", "format", "bytes", "fspath", "buffer"),
    *("len", "getitem", "setitem", "delitem", "contains", "iter", "next", "reversed"),
    *("enter", "exit", "aenter", "aexit", "await", "aiter", "anext", "lt", "le", "gt", "ge"),
    *("int", "float", "complex", "index", "neg", "pos", "abs", "invert", "round"),
    *(prefix + name for name in _OPERATORS.split() for prefix in ("", "r")),
]


class PlaceholderInfo:
    """Describes the object that a placeholder replaces, without keeping that object alive."""

    use_error: UnreadableError | None = None
    reason = _NOT_COPYABLE

    def __init__(self, value: object, trail: Trail) -> None:
        self.cls, self.original_id, self.trail = type(value), id(value), trail
        self.hash: int | None = None
        with contain_errors():  # the value may be a key in a copied dict
            self.hash = hash(value)

    @classmethod
    def from_class_name(cls, class_name: str) -> PlaceholderInfo:
        """Describe an attribute that was omitted from a case file."""
        stub_class = type(class_name[:100], (), {"__bool__": bool, "__eq__": None})
        info = cls(stub_class(), [(None, stub_class)])
        info.original_id, info.hash, info.reason = 0, id(info), _NOT_SERIALIZABLE
        return info

    def build_error(self, verb: str = "used") -> UnreadableError:
        """Name the object that the application's class refers to, not a socket nested inside it."""
        classes = [cls for _, cls in self.trail]
        modules = [cls.__module__ for cls in classes]
        last = len(classes) - 1
        owners = [index for index in range(last) if not is_library_module(modules[index])]
        owner = owners[-1] if owners else -1
        nested = range(owner + 1, last)
        named = next((index for index in nested if modules[index] not in _CONTAINER_MODULES), last)
        subject = classes[named].__name__ + (f" in {classes[owner].__name__}" if owner >= 0 else "")
        if get_class_attribute(classes[named], "__next__"):
            subject += ", an iterator or stream"
        error = UnreadableError(f"{subject}, which {self.reason}, was {verb}")
        for index in range(named, -1, -1):
            if (key := self.trail[index][0]) is not None:
                error.prepend_step(_build_step(key, classes[index - 1] if index else tuple))
        return error

    def raise_use_error(self) -> NoReturn:
        """Record a use of the placeholder, and raise its error."""
        self.use_error = error = self.build_error()
        if shadow := get_context().shadow:
            shadow.uncomparable_error = shadow.uncomparable_error or error
        raise error


def _build_step(key: Any, parent_type: type) -> Step:
    is_index = type(key) is int and not hasattr(parent_type, "keys")
    return key if is_index or isinstance(key, str) else Literal("key")


class Placeholder:
    """Can be passed around, and tested for its class or identity. Any other use raises."""

    __slots__ = ("__weakref__", "_info")

    def __init__(self, info: PlaceholderInfo) -> None:
        object.__setattr__(self, "_info", info)

    def __getattribute__(self, name: str) -> Any:
        info = get_placeholder_info(self)
        return info.cls if name == "__class__" else info.raise_use_error()

    def __repr__(self) -> str:  # error trackers record the repr of locals
        return f"<placeholder for {get_placeholder_info(self).cls.__name__}>"

    def __bool__(self) -> bool:
        info = get_placeholder_info(self)
        if get_class_attribute(info.cls, "__bool__") or get_class_attribute(info.cls, "__len__"):
            info.raise_use_error()
        return True

    def __hash__(self) -> int:
        info = get_placeholder_info(self)
        return info.raise_use_error() if info.hash is None else info.hash

    def __eq__(self, other: object) -> bool:
        info = get_placeholder_info(self)
        if other is self or (id(other) == info.original_id and type(other) is info.cls):
            return True
        compares_by_identity = get_class_attribute(info.cls, "__eq__") is object.__eq__
        return False if compares_by_identity else info.raise_use_error()


get_placeholder_info: Callable[[Placeholder], PlaceholderInfo] = vars(Placeholder)["_info"].__get__

# `find_placeholder_use` searches error messages for this name, so it must not be a common word.
Placeholder.__name__ = Placeholder.__qualname__ = "ShadowflowPlaceholder"


def _raise_use_error(placeholder: Placeholder, /, *_: object, **__: object) -> NoReturn:
    get_placeholder_info(placeholder).raise_use_error()


for _name in _BLOCKED_METHODS:
    setattr(Placeholder, f"__{_name}__", _raise_use_error)


def reject_placeholder(placeholder: Placeholder) -> NoReturn:
    """The snapshot function of `Placeholder`: a result that contains one is uncomparable."""
    raise UnreadableError(get_placeholder_info(placeholder).build_error("returned").cause)


def find_placeholder_use(
    placeholders: Sequence[PlaceholderInfo], error: BaseException | None
) -> UnreadableError | None:
    """Return the error for a use of one of `placeholders`, if there was one.

    C code rejects a placeholder without calling its methods, so only `error`'s message shows that.
    """
    used = next((info.use_error for info in placeholders if info.use_error), None)
    messages = [arg for arg in error.args if type(arg) is str] if error is not None else []
    if not used and placeholders and any(Placeholder.__name__ in text for text in messages):
        is_unique = len({*placeholders}) == 1
        verb = "used" if is_unique else "the first of several, of which one was used"
        return placeholders[0].build_error(verb)
    return used
