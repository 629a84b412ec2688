"""Looks up the names of a statement in the database's catalog.

Names are compared in lowercase and without their schema, so a name has the properties of every
object that shares it.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, closing
from functools import lru_cache, partial
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

import sqlglot

from ..._comparison import Outcome
from ..._context import block_operation, get_context
from .catalog_queries import CATALOG_QUERIES
from .dbapi import detect_driver
from .read_only import OpenedConnection
from .statements import DIALECTS, MARKER, Request, cache_by_text, parse_request

if TYPE_CHECKING:
    from .target import ConnectionTarget

type _TransactionFactory = Callable[[], AbstractContextManager[OpenedConnection]]
type _Entry = dict[str, set[str]]  # one name's details by kind; see `CATALOG_QUERIES`
type _Entries = dict[tuple[str, str], _Entry]  # by vendor and name

MAX_AGE_SECONDS = 10
_TABLE_KEYWORDS = frozenset({"from", "into", "table", "update"})
_VIEW_KINDS = frozenset({"view", "hidden"})
_COMMON_BUILTINS = re.compile(
    "abs|avg|cast|coalesce|count|length|lower|max|min|now|round|sum|upper"
)
# Syntax that sqlglot tokenizes as a name, and harmless functions that no catalog lists.
_UNLISTED_CALLS = re.compile(
    r"against|by|conflict|elseif|if|return|until|while|point|json_each|json_tree"
    r"|(django|pragma|st)_\w+"
)
_UNSAFE_MYSQL_BUILTINS = re.compile(r"get_lock|release_\w+|nextval|setval|load_file")
_UNSAFE_FUNCTION = (
    "blocked a query that was not recorded, because it may call a database function with side "
    "effects; declare that STABLE (MySQL: READS SQL DATA), or wrap the call in effects.writes"
)
_NO_CATALOG = (
    "blocked a query that was not recorded, because the database's catalog could not be read; "
    "check that the shadow can connect to the database"
)
_ASSUMED_INDEPENDENT = (
    "the shadow moved a statement past a write, and only the database's catalog shows whether the "
    "two are independent; use --live-reads or live_reads=True"
)


class _CatalogError(Exception):
    """The catalog could not be read, or a definition could not be tokenized."""


class _Names(NamedTuple):
    words: frozenset[str]  # each may name a relation
    calls: frozenset[str]  # those before a parenthesis, other than `_COMMON_BUILTINS`
    keywords: frozenset[str]  # those that may be syntax, if they name no function


@cache_by_text
def _extract_names(text: str, vendor: str) -> _Names:
    try:  # the parenthesis keeps sqlglot from reading the rest of an EXPLAIN as one string
        tokens = sqlglot.tokenize(f"({text}\n)", DIALECTS.get(vendor))
    except sqlglot.errors.SqlglotError:
        raise _CatalogError from None
    words, calls, keywords = set(), set(), set()
    for previous, token, following in zip(tokens, tokens[1:], tokens[2:], strict=False):
        kind, word = token.token_type.name, token.text.lower()
        is_word = kind == "IDENTIFIER" or (word[:1].isidentifier() and not kind.endswith("STRING"))
        if not is_word or MARKER.fullmatch(word):
            continue
        words.add(word)
        is_common = previous.text != "." and _COMMON_BUILTINS.fullmatch(word)
        if following.token_type.name == "L_PAREN" and not is_common:
            calls.add(word)
            is_declared = previous.text.lower() in ("as", "into", "with", "recursive")
            if is_declared or kind not in ("VAR", "IDENTIFIER") or _UNLISTED_CALLS.fullmatch(word):
                keywords.add(word)
    return _Names(frozenset(words), frozenset(calls), frozenset(keywords))


@lru_cache(64)
def _get_cached_entries(*_key: object) -> _Entries:
    return {}


class _InlineEntries(dict[str, _Entries]):
    """By database. Tests change the schema often, so an inline shadow shares no entries."""


class Catalog:
    """One database's views, triggers, foreign keys and functions. It connects on a cache miss."""

    def __init__(self, begin_transaction: _TransactionFactory, entries: _Entries) -> None:
        self._begin_transaction, self._entries = begin_transaction, entries

    def is_affected_by(self, request: Request, table: str) -> bool:
        """Whether a write to `table` could change what `request` reads. True if that is unknown.

        Without a database, a table that `request` does not name is assumed not to affect it.
        """
        statement, vendor, table = parse_request(request), request["vendor"], table.lower()
        if table in statement.token_texts or vendor not in CATALOG_QUERIES:
            return True
        if (shadow := get_context().shadow) and shadow.is_offline:
            shadow.unverified_assumption = _ASSUMED_INDEPENDENT  # a different write is still found
            return False
        try:
            names = _extract_names(statement.marked_text, vendor)
            self._load_entries(names.words | {table}, vendor)  # one query serves both checks
            return self._reads_any_table(names, vendor) or self._changes_any(table, names, vendor)
        except _CatalogError:
            return True

    def _reads_any_table(self, names: _Names, vendor: str) -> bool:
        entries = self._load_entries(names.words, vendor)
        kinds = {kind for entry in entries.values() for kind in entry}
        # A temporary view is not listed, and a case may be replayed on an empty database.
        is_unlisted = "table" not in kinds and not names.words.isdisjoint(_TABLE_KEYWORDS)
        if is_unlisted or not kinds.isdisjoint(_VIEW_KINDS):
            return True
        return self._has_user_function(names, vendor)

    def _has_user_function(self, names: _Names, vendor: str) -> bool:
        entries = self._load_entries(names.calls, vendor)
        return any(
            entries[name].keys() & {"function", "unsafe"} or self._is_unknown(name, names, vendor)
            for name in names.calls
        )

    def calls_user_function(self, text: str, vendor: str) -> bool:
        return self._has_user_function(_extract_names(text, vendor), vendor)

    def _changes_any(self, table: str, names: _Names, vendor: str) -> bool:
        """Whether a write to `table` can reach one of `names`, by a trigger or a cascade."""
        pending, changed_tables = {table}, set[str]()
        while pending:
            changed_tables |= pending
            entries = self._load_entries(pending, vendor).values()
            if any(entry.keys() & {*_VIEW_KINDS, "trigger"} for entry in entries):
                return True
            children = {name for entry in entries for name in entry.get("child", ())}
            pending = children - changed_tables
        return not changed_tables.isdisjoint(names.words)

    def check_functions(self, request: Request) -> None:
        """Block the shadow, unless each function that `request` may call is known to be safe."""
        vendor = request["vendor"]
        try:
            # SQLite has no such function: the application defines any that is not built in.
            if vendor == "sqlite" or self.is_harmless(parse_request(request).marked_text, vendor):
                return
            reason = _UNSAFE_FUNCTION
        except _CatalogError:
            reason = _NO_CATALOG
        raise block_operation(reason, outcome=Outcome.UNCOMPARABLE)

    def is_harmless(self, text: str, vendor: str) -> bool:
        """Check `text`, and the definitions of the views and functions that it reaches."""
        pending, checked = {text}, set[str]()
        while pending:
            checked.add(text := pending.pop())
            names = _extract_names(text, vendor)
            entries = self._load_entries(names.words, vendor)
            for name in names.calls:
                is_denied = vendor == "mysql" and _UNSAFE_MYSQL_BUILTINS.fullmatch(name)
                if is_denied or "unsafe" in entries[name] or self._is_unknown(name, names, vendor):
                    return False
                pending |= entries[name].get("function", set())
            if any("hidden" in entry for entry in entries.values()):
                return False
            pending.update(*(entry.get("view", ()) for entry in entries.values()))
            pending -= checked
        return True

    def _is_unknown(self, name: str, names: _Names, vendor: str) -> bool:
        """Whether `name` may be a loadable function. Only PostgreSQL's catalog lists them all."""
        is_listed = self._entries[vendor, name].keys() & {"builtin", "function"}
        if vendor == "postgresql" or is_listed or name in names.keywords:
            return False
        parser = sqlglot.Dialect.get_or_raise(DIALECTS.get(vendor)).parser_class
        return vendor == "sqlite" or name.upper() not in parser.FUNCTIONS | parser.FUNCTION_PARSERS

    def _load_entries(self, names: Collection[str], vendor: str) -> dict[str, _Entry]:
        if missing := sorted(name for name in names if (vendor, name) not in self._entries):
            entries: dict[str, _Entry] = {name: defaultdict(set) for name in missing}
            for name, kind, detail in self._query_catalog(missing, vendor):
                if name in entries:  # MySQL's collation also finds names with other accents
                    entries[name][kind].add(detail or "")
            self._entries.update({(vendor, name): entry for name, entry in entries.items()})
        return {name: self._entries[vendor, name] for name in names}

    def _query_catalog(self, names: list[str], vendor: str) -> list[tuple[str, str, str | None]]:
        if vendor not in CATALOG_QUERIES:
            return []
        placeholders = ", ".join(["?" if vendor == "sqlite" else "%s"] * len(names))
        query = CATALOG_QUERIES[vendor].replace("{names}", placeholders)
        try:
            with self._begin_transaction() as opened:
                driver = detect_driver(opened.raw)
                with closing(driver.create_cursor(opened.raw, None)) as cursor:
                    driver.execute(cursor, query, names * CATALOG_QUERIES[vendor].count("{names}"))
                    rows = cursor.fetchall()
            return [tuple(row.values() if isinstance(row, dict) else row) for row in rows]
        except Exception:
            raise _CatalogError from None


def get_catalog(target: ConnectionTarget, begin: _TransactionFactory | None = None) -> Catalog:
    """Its entries are at most `MAX_AGE_SECONDS` old. `begin` selects another connection."""
    info, shadow = target.get_info(), get_context().shadow
    begin = begin or partial(target.read_only.begin_transaction, info["settings"], [])
    if shadow and shadow.is_inline:
        return Catalog(begin, shadow.get_state(_InlineEntries).setdefault(info["database"], {}))
    return Catalog(begin, _get_cached_entries(info["database"], monotonic() // MAX_AGE_SECONDS))


class ShadowTargets(dict[str, "ConnectionTarget"]):
    """The target of each database to which a shadow has addressed a statement."""
