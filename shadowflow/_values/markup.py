"""Parses HTML and XML into plain data."""

import re
from typing import Any

from .paths import UnreadableError

_FIRST_TAG = re.compile(r"<(\?xml|!doctype\s+html|[a-z][^\s/>]*)", re.I)
_WHITESPACE = " \t\r\n\f"
_VERBATIM_TAGS = frozenset({"pre", "textarea"})
_XML_SPACE = "{http://www.w3.org/XML/1998/namespace}space"
_XHTML_PREFIX = "{http://www.w3.org/1999/xhtml}"
# Whitespace next to these is not rendered. Any other element, such as a custom one, may be inline.
_BLOCK_TAGS = """
    address article aside blockquote body br caption col colgroup dd details dialog div dl dt
    fieldset figcaption figure footer form h1 h2 h3 h4 h5 h6 head header hgroup hr html legend li
    main menu nav ol optgroup option p pre search section summary table tbody td tfoot th thead tr
    ul
"""
_HIDDEN_TAGS = "#Comment base link meta script style template title"
_IS_INLINE_BY_TAG = dict.fromkeys(_BLOCK_TAGS.split(), False) | dict.fromkeys(_HIDDEN_TAGS.split())


def _is_inline(tag: str) -> bool | None:
    """Return None for an element that is not rendered."""
    return _IS_INLINE_BY_TAG.get(tag.removeprefix(_XHTML_PREFIX), True)


def _collapse_whitespace(children: list[Any], parent_tag: str) -> list[Any]:
    """Keep one space for each whitespace-only text that may have inline content on both sides."""
    collapsed: list[Any] = []
    space_index, is_parent_inline = None, bool(_is_inline(parent_tag))
    follows_inline = is_parent_inline
    for child in children:
        if type(child) is str and not child.strip(_WHITESPACE):
            if follows_inline and space_index is None:
                space_index = len(collapsed)
            continue
        collapsed.append(child)
        if (is_inline := type(child) is str or _is_inline(child["tag"])) is not None:
            if is_inline and space_index is not None:
                collapsed.insert(space_index, " ")
            space_index, follows_inline = None, is_inline
    if is_parent_inline and space_index is not None:
        collapsed.insert(space_index, " ")
    return collapsed


def _convert_element(element: Any, is_html: bool, is_verbatim: bool = False) -> dict[str, Any]:
    if callable(element.tag):  # a comment, a processing instruction or an entity
        target = [element.target] if hasattr(element, "target") else []
        return {"tag": f"#{element.tag.__name__}", "children": [*target, element.text]}
    attributes = dict(element.items())
    is_verbatim |= element.tag in _VERBATIM_TAGS or attributes.get(_XML_SPACE) == "preserve"
    parts = [element.text]
    for child in element:
        parts += _convert_element(child, is_html, is_verbatim), child.tail
    children = [part for part in parts if part]
    if not is_verbatim:
        content = [child for child in children if type(child) is dict or child.strip(_WHITESPACE)]
        is_text = is_html or element.tag.startswith(_XHTML_PREFIX) or str in map(type, content)
        children = _collapse_whitespace(children, element.tag) if is_text else content
    return {"tag": element.tag, "attributes": attributes, "children": children}


def _convert_document(root: Any, is_html: bool) -> list[Any]:
    doctype = root.getroottree().docinfo.doctype
    elements = [*reversed([*root.itersiblings(preceding=True)]), root, *root.itersiblings()]
    return [*filter(None, [doctype]), *(_convert_element(item, is_html) for item in elements)]


def markup(text: str | bytes | None) -> object:
    """Parse HTML or XML, so that attribute order and whitespace between blocks are not compared.

    No URL is fetched and no entity is expanded. If parsing would lose content, returns `text`.
    """
    try:
        from lxml import etree
        from lxml.html.defs import tags
    except ImportError:
        remedy = "install shadowflow[markup]"
        raise UnreadableError("shadowflow.markup", has_path=False, remedy=remedy) from None
    if text is None:
        return None
    if not isinstance(text, str | bytes):
        raise TypeError(f"markup takes HTML or XML as text, not {type(text).__name__}")
    try:
        source = text if isinstance(text, str) else text.decode()
        data = source.encode()
    except UnicodeError:
        return text
    if "<!ENTITY" in source or "\0" in source:
        return text
    first_tag = match[1].lower() if (match := _FIRST_TAG.search(source)) else "p"
    is_document = first_tag == "html" or first_tag.startswith("!")
    if not is_document and first_tag not in tags:
        parser = etree.XMLParser(encoding="utf-8", resolve_entities=False, no_network=True)
        try:
            return _convert_document(etree.fromstring(data.lstrip(), parser), is_html=False)
        except etree.XMLSyntaxError:
            if first_tag == "?xml" or "-" not in first_tag:  # HTML's custom elements have a hyphen
                return text
    parser = etree.HTMLParser(encoding="utf-8", no_network=True, default_doctype=False)
    # The parser drops content after </html>, and the html, head and body tags of a fragment.
    if re.search(r"(?i)</html\s*>\s*\S" if is_document else r"(?i)</?(html|head|body)\b", source):
        return text
    root = etree.fromstring(data if is_document else b"<html><body>" + data, parser)
    if root is None or any(map(_is_lossy_error, parser.error_log)):
        return text
    if is_document:
        return _convert_document(root, is_html=True)
    return _convert_element(root[0], is_html=True)["children"]


def _is_lossy_error(error: Any) -> bool:
    """Whether the parser aborted, or skipped a tag such as an unmatched end tag."""
    is_skipped_tag = error.type_name in ("ERR_TAG_NAME_MISMATCH", "HTML_STRUCURE_ERROR")
    return is_skipped_tag or error.level_name == "FATAL"
