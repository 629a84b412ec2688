"""Serializes a finished snapshot's tree. The tags are a stored format."""

from base64 import b64decode, b64encode
from typing import Any

from ..scalars import IMMUTABLE_TYPES, Literal
from ..snapshot.data_only import NOT_DATA
from ..tree import Body, Deferred, LoadedRelation, Opaque, SafeText, SetNode, Tree, TypedArray
from .codec import UnsupportedValueError, deserialize_value, serialize_value

_MAX_SCALAR_LENGTH = 2**28


def serialize_tree(node: Tree) -> Any:
    """Return JSON data: a string, a list, or an object with one key, which is a tag."""
    cls = type(node)
    if cls in (str, bool, type(None)):
        return node
    if cls is list:
        return list(map(serialize_tree, node))
    if cls is dict:
        return {"dict": [list(map(serialize_tree, item)) for item in node.items()]}
    if node is NOT_DATA or cls is Opaque:
        return {"opaque": node is NOT_DATA}
    if cls is Deferred:
        return serialize_tree(node.tree)
    if cls is Body:
        return {"body": [b64encode(node.data).decode(), node.is_json, node.encoding]}
    if cls is Literal:
        return {"literal": node.text}
    if cls is SetNode:
        return {"set": serialize_tree(node.members)}
    if cls is TypedArray:
        return {"array": [serialize_tree(node.tree), node.dtype]}
    if cls is SafeText or cls is LoadedRelation:
        return {"markup" if cls is SafeText else "relation": serialize_tree(node.tree)}
    if cls not in IMMUTABLE_TYPES:
        raise UnsupportedValueError(f"a {cls.__name__} cannot be stored")
    return {"value": serialize_value(node, _MAX_SCALAR_LENGTH)}


def deserialize_tree(data: Any) -> Tree:
    match data:
        case list():
            return list(map(deserialize_tree, data))
        case {"dict": items}:
            return {deserialize_tree(key): deserialize_tree(value) for key, value in items}
        case {"value": value}:
            return deserialize_value(value)
        case {"opaque": is_resource}:
            return NOT_DATA if is_resource else Opaque()
        case {"body": [content, is_json, encoding]}:
            return Body(b64decode(content), is_json=is_json, encoding=encoding)
        case {"literal": str(text)}:
            return Literal(text)
        case {"set": list(members)}:
            return SetNode(deserialize_tree(members))
        case {"array": [tree, dtype]}:
            return TypedArray(deserialize_tree(tree), dtype)
        case {"markup": str(text)}:
            return SafeText(text)
        case {"relation": tree}:
            return LoadedRelation(deserialize_tree(tree))
        case dict():
            raise ValueError("the stored result is malformed")
    return data
