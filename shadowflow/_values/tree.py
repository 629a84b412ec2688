"""The nodes of a snapshot.

A tree shares nothing mutable with the caller. It consists of dicts, lists, the immutable
scalars of `scalars`, and the nodes below. Its keys are `str`, `int` or `Literal`.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

from .decoding import decode_text, decompress, parse_json

Tree = Any


class SetNode:
    """A set. Its members are trees, so they may be unhashable or equal to each other."""

    __slots__ = ("members",)

    def __init__(self, members: list[Tree]) -> None:
        self.members = members


class Opaque:
    """An unreadable value under an ignored path. It is unequal to every node."""

    __slots__ = ()


class UnreadablePart:
    """A reader returns this for a value that it cannot read. `cause` contains no content."""

    def __init__(self, cause: str, remedy: str | None = None) -> None:
        self.cause, self.remedy = cause, remedy


class SafeText:
    """Text that is marked as safe markup, so that a template would not escape it."""

    __slots__ = ("tree",)

    def __init__(self, text: str) -> None:
        self.tree = text


class TypedArray:
    """An array, and the dtype or shape that its items do not imply. It is compared as a class."""

    __slots__ = ("dtype", "tree")

    def __init__(self, tree: Tree, dtype: str) -> None:
        self.tree, self.dtype = tree, dtype


class Deferred:
    """A value that is loaded in the shadow, because loading it runs a query or a template."""

    __slots__ = ("load", "tree")
    tree: Tree

    def __init__(self, load: Callable[[], object]) -> None:
        self.load = load


FetchRelations = Callable[[list[Any]], list[Any]]
"""Loads a related row from the database for each of a list of owners."""


class LoadedRelation:
    """A related row in an ORM's relation cache.

    If only one result has it loaded, `tree` is compared with `database_tree`, which the shadow
    loads by calling `fetch` for `owner`. If `fetch` is None, that comparison is skipped.
    """

    __slots__ = ("database_tree", "fetch", "owner", "tree")

    def __init__(
        self, tree: Tree, fetch: FetchRelations | None = None, owner: object = None
    ) -> None:
        self.tree, self.fetch, self.owner = tree, fetch, owner
        self.database_tree = Opaque() if fetch else tree


class Body:
    """A response's body. It is decoded only if its bytes differ from the other body's.

    `encoding` is the value of its Content-Encoding header.
    """

    def __init__(self, data: bytes, *, is_json: bool, encoding: str | None = "") -> None:
        self.data = data
        self.is_json = is_json
        self.encoding = encoding or ""

    @cached_property
    def tree(self) -> Tree:
        data = decompress(self.data, self.encoding)
        if data is None:
            return self.data
        try:
            return parse_json(data) if self.is_json else decode_text(data)
        except ValueError:
            return data


WRAPPER_TYPES = frozenset({Deferred, LoadedRelation, Body, SafeText, TypedArray})


def unwrap_node(node: Tree) -> Tree:
    while type(node) in WRAPPER_TYPES:
        node = node.tree
    return node


def _unwrap_deferred(node: Tree) -> Tree:
    while type(node) is Deferred:
        node = node.tree
    return node


def is_safe_text(node: Tree) -> bool:
    return type(_unwrap_deferred(node)) is SafeText


def get_dtype(node: Tree) -> str | None:
    node = _unwrap_deferred(node)
    return node.dtype if type(node) is TypedArray else None


ABSENT: Any = object()


class Change(NamedTuple):
    """A difference between two trees. Either node may be `ABSENT`."""

    path: tuple[Any, ...]
    current: Tree
    candidate: Tree

    @property
    def kind(self) -> str:
        if self.current is ABSENT:
            return "added"
        return "removed" if self.candidate is ABSENT else "changed"
