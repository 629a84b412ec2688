"""Formats a snapshot as its canonical string."""

import json
from contextlib import suppress
from itertools import chain

from ..scalars import format_scalar, format_tagged, quote_string
from ..tables import Table
from ..tree import WRAPPER_TYPES, LoadedRelation, Opaque, SafeText, SetNode, Tree, TypedArray
from .native import Packed

_LEAF_MARKER = "\ud800"  # a lone surrogate, which packed data cannot contain
_encode_json = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, check_circular=False, separators=(",", ":")
).encode


def _format_field(node: Tree) -> str:
    """Format a field's value. Returns "" for a cached relation that equals the database row."""
    if type(node) is not LoadedRelation:
        return format_tree(node)
    if node.database_tree is node.tree:
        return ""
    text = format_tree(node.tree)
    return "" if text == format_tree(node.database_tree) else text


def format_tree(node: Tree) -> str:
    cls = type(node)
    if cls is str:
        return quote_string(node)
    if cls is dict:
        names = sorted([key for key in node if type(key) is str])
        items = [f"{quote_string(k)}:{text}" for k in names if (text := _format_field(node[k]))]
        if len(names) < len(node):
            keys = [key for key in node if type(key) is not str]
            items += sorted(f"{format_scalar(key)}:{format_tree(node[key])}" for key in keys)
        return "{" + ",".join(items) + "}"
    if cls is list:
        return "[" + ",".join(map(format_tree, node)) + "]"
    if cls is SetNode:
        return "set(" + ",".join(sorted(map(format_tree, node.members))) + ")"
    if cls is SafeText:
        return format_tagged("markup", node.tree)
    if cls is TypedArray:
        return f"array({quote_string(node.dtype)},{format_tree(node.tree)})"
    if cls is Table:
        return f"table({format_tree(node.to_dict())})"
    if cls in WRAPPER_TYPES:
        return format_tree(node.tree)
    return "unreadable()" if cls is Opaque else format_scalar(node)


def format_packed(packed: Packed) -> str:
    """A faster `format_tree(packed.unpack())` for plain data, whose keys are already sorted."""
    tree = Packed(packed.data, [_LEAF_MARKER] * len(packed.leaves)).unpack()
    with suppress(TypeError, ValueError):  # bytes or NaN
        if "-0.0" not in (text := _encode_json(tree)):
            leaf_texts = [*map(format_scalar, packed.leaves), ""]
            pieces = zip(text.split(f'"{_LEAF_MARKER}"'), leaf_texts, strict=True)
            return "".join(chain.from_iterable(pieces))
    return format_tree(packed.unpack())
