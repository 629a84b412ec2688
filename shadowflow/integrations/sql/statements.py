"""Classifies a statement by its tokens: a read, a write, a setting or transaction control.

It runs only in a shadow. An unrecognized statement is classified as a write, so it is never sent.
"""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import sqlglot
from sqlglot import Token, TokenType

from .keywords import requires_quotes

type StatementKind = Literal["read", "write", "setting", "control"]
type Request = dict[str, Any]
type Response = dict[str, Any]

DIALECTS = {"postgresql": "postgres", "mysql": "mysql", "sqlite": "sqlite"}
MARKER = re.compile(r"__p(\d+)__")  # replaces a placeholder, whose syntax depends on the driver

_PLACEHOLDERS = {
    "format": re.compile(r"%%|(?P<placeholder>%(?:\((?P<name>[^)]+)\))?[sbt])"),
    "qmark": re.compile(
        r"""(?s)'[^']*'|"[^"]*"|`[^`]*`|--[^\n]*|/\*.*?\*/|::"""
        r"|(?P<placeholder>\?(?P<number>\d*)|(?<!\w)[:@$](?P<name>\w+))"
    ),
}
# After one of these tokens, a word that is not reserved is a name. In SQLite's expressions, an
# unqualified quoted name that matches no column is a string, so it is never unquoted.
_TABLE_PREFIXES = {".", "as", "from", "into", "join", "table", "truncate", "update"}
_COLUMN_PREFIXES = {*"(,=<>+-*/", "and", "by", "on", "or", "order_by", "select", "set", "where"}
_GENERATED_ALIAS = re.compile(r"[A-Z]+\d+")
_READ_KEYWORDS = {"select", "with", "values", "table", "show", "explain", "desc", "describe"}
_WRITE_KEYWORDS = {"insert", "update", "delete", "merge", "replace", "into", "create", "execute"}
_MYSQL_DML_KEYWORDS = {"insert", "update", "delete", "replace", "with"}
_CONTROL_KEYWORDS = re.compile("begin|commit|end|rollback|abort|savepoint|release|lock|unlock")
_WRITE_FUNCTIONS = re.compile(
    r"nextval|setval|pg_(try_)?advisory_\w+|pg_notify|pg_\w+_backend|(get|release\w*)_locks?"
    r"|lo_(creat|import|export|unlink|put|from)\w*|dblink\w*|pg_(stat_reset|reload|switch)\w*"
)
_READ_PRAGMAS = re.compile(
    r"pragma (\w+ \. )?((table|index|foreign_key)_(x?info|list)\b.*|\w+_list|compile_options"
    r"|\w+_version|foreign_keys|read_uncommitted|journal_mode|page_count|page_size)"
)
_ROW_LOCKS = re.compile(
    r"(?<= )(for (no key update|update|key share|share)( of \S+( [,.] \S+)*)?"
    r"( nowait| skip locked| wait \d+)?(?= |$)|lock in share mode( nowait| skip locked)?)"
)
_ADVISORY_LOCK = re.compile(r"\b(pg_(try_)?advisory_(xact_)?lock(?P<shared>_shared)?|get_lock) \(")
_SHARED_LOCK = re.compile(r" (share( mode|$| of | nowait| skip | wait )|read$)")
_TRANSACTION_SETTINGS = re.compile(
    r"start transaction|set (session |local )?(transaction|characteristics|constraints)\b"
    r"|set [\w@. ]*(autocommit|_read_only) (=|to)|pragma read_uncommitted ="
)
_SETTINGS = re.compile(
    r"(?:set|reset) (?:session |local |@ ?@ (?:session \. )?)?(\S+(?: \. \S+)*(?<!@)|@ \S+)|use"
)
_SHARED_SETTINGS = re.compile(r"\b(autocommit|global|persist\w*|password|default role|statement)\b")


class Lock(NamedTuple):
    """What a statement locks explicitly. `tables` is empty for an advisory lock."""

    tables: frozenset[str]
    is_exclusive: bool

    def covers(self, other: Lock) -> bool:
        """One table in common suffices, since a query also names tables that it does not lock."""
        has_same_target = self.tables == other.tables or not self.tables.isdisjoint(other.tables)
        return has_same_target and self.is_exclusive >= other.is_exclusive


class Statement(NamedTuple):
    kind: StatementKind
    marked_text: str  # with a marker for each placeholder
    parameter_keys: tuple[int | str, ...]  # each marker's index or name in the parameters
    normalized_text: str  # without optional quotes, keyword case, whitespace and row locks
    token_texts: frozenset[str] = frozenset()  # the text of each token, in lowercase
    text_without_locks: str = ""  # the text to send for a read: it has no row locks
    setting_name: str | None = None
    returns_rows: bool = False
    lock: Lock | None = None

    def get_marker_values(self, parameters: Any) -> list[Any] | None:
        """Return the value of each marker, or None if `parameters` do not match the markers."""
        keys = self.parameter_keys
        if not isinstance(parameters, Mapping) and len(set(keys)) != len(parameters or ()):
            return None
        try:
            return [parameters[key] for key in keys]
        except LookupError, TypeError:
            return None

    def parse_command(self) -> tuple[str, str]:
        """Return a control statement's normalized command, and the name of its savepoint."""
        keyword, *words = self.normalized_text.lower().split()
        if keyword in ("savepoint", "release") or (keyword == "rollback" and "to" in words):
            name = words[-1].strip('"') if words else ""
            return "rollback to" if keyword == "rollback" else keyword, name
        return {"start": "begin", "end": "commit", "abort": "rollback"}.get(keyword, keyword), ""

    def is_transactional(self, vendor: str) -> bool:
        """A rollback does not undo `nextval`, an advisory lock, or DDL on MySQL."""
        if ";" in self.token_texts and self.token_texts & {"commit", "end"}:
            return False
        keyword = self.normalized_text.partition(" ")[0].lower()
        return keyword in _MYSQL_DML_KEYWORDS if vendor == "mysql" else keyword != "select"


def cache_by_text[T](function: Callable[..., T]) -> Callable[..., T]:
    """Bulk statements are long and rarely repeat, so they get a separate, smaller cache."""
    short, long = lru_cache(1024)(function), lru_cache(8)(function)
    return lambda text, *args: (short if len(text) < 8000 else long)(text, *args)


def has_executable_comment(text: str, vendor: str) -> bool:
    """MySQL and MariaDB execute some comments, which the tokenizer discards."""
    return vendor == "mysql" and ("/*!" in text or "/*M!" in text)


def parse_request(request: Request) -> Statement:
    return parse_statement(request["sql"], request["vendor"], request["style"])


@cache_by_text
def parse_statement(text: str, vendor: str, style: str | None) -> Statement:
    """`style` is the driver's placeholder syntax, or None if the statement has no parameters."""
    marked_text, keys, placeholders = _insert_markers(text, style)
    # After a leading keyword such as EXPLAIN, sqlglot would tokenize the rest as one string.
    source = f"({marked_text}"
    try:
        tokens = sqlglot.tokenize(source, DIALECTS.get(vendor))[1:]
    except sqlglot.errors.SqlglotError:
        return Statement("write", marked_text, keys, marked_text, returns_rows=True)
    while tokens and tokens[-1].token_type is TokenType.SEMICOLON:
        tokens.pop()
    lock = _find_lock(tokens)
    unlocked_text = _remove_row_locks(source, tokens)[1:]
    masked = [_mask_token(token) for token in tokens]
    for token in reversed(_find_quoted_aliases(tokens, masked)):
        token.token_type = TokenType.VAR
        marked_text = f"{marked_text[: token.start - 1]} {token.text} {marked_text[token.end :]}"
    neighbors = zip(["", *masked], tokens, [*masked[1:], ""], strict=False)
    shape = " ".join([_normalize_token(*triple, source, vendor) for triple in neighbors])
    kind, setting_name = _classify_tokens(masked, shape.lower())
    if keys:
        unlocked_text = MARKER.sub(lambda match: placeholders[int(match[1])], unlocked_text)
    is_query = not masked or masked[0] in {*_READ_KEYWORDS, "call", "pragma", "execute", "fetch"}
    return Statement(
        "write" if has_executable_comment(marked_text, vendor) else kind,
        marked_text,
        keys,
        shape.replace("%%", "%") if style == "format" else shape,
        frozenset(token.text.lower() for token in tokens),
        unlocked_text,
        setting_name,
        is_query or "returning" in masked,
        lock,
    )


def _insert_markers(text: str, style: str | None) -> tuple[str, tuple[int | str, ...], list[str]]:
    """Return the marked text, and each marker's parameter key and original placeholder."""
    keys: list[int | str] = []
    placeholders: list[str] = []

    def create_marker(match: re.Match[str]) -> str:
        if not match["placeholder"]:
            return match[0]
        number = match.groupdict().get("number")
        keys.append(match["name"] or (int(number) - 1 if number else len(keys)))
        placeholders.append(match[0])
        return f"__p{len(keys) - 1}__"

    marked_text = _PLACEHOLDERS[style].sub(create_marker, text) if style else text
    return marked_text, tuple(keys), placeholders


def _mask_token(token: Token) -> str:
    """Return a keyword or an operator in lowercase, and only the quote of a quoted token."""
    text = token.text.lower()
    if token.token_type is TokenType.IDENTIFIER:
        return text if _WRITE_FUNCTIONS.fullmatch(text) else '"'
    return "'" if token.token_type.name.endswith("STRING") else text.replace(" ", "_")


def _find_quoted_aliases(tokens: list[Token], masked: list[str]) -> list[Token]:
    """Django quotes an alias such as `U0` from 6.1 on. Its spelling cannot affect the result."""
    declarations = {
        index
        for index, token in enumerate(tokens[2:], 2)
        if masked[index - 2] in ("from", "join")
        and masked[index - 1] == masked[index] == '"'
        and _GENERATED_ALIAS.fullmatch(token.text)
    }
    indexes = []
    for alias in {tokens[index].text for index in declarations}:
        uses = [index for index, token in enumerate(tokens) if token.text.upper() == alias]
        if all(
            (masked[index], tokens[index].text) == ('"', alias)
            and masked[index - 1] not in (".", "from", "join")
            and (index in declarations or masked[index + 1 : index + 2] == ["."])
            for index in uses
        ):
            indexes += uses
    return [tokens[index] for index in sorted(indexes)]


def _normalize_token(previous: str, token: Token, following: str, source: str, vendor: str) -> str:
    """`previous` and `following` are the adjacent tokens, masked."""
    text, source_text = token.text, source[token.start : token.end + 1]
    if token.token_type is TokenType.STRING and "\\" not in source_text:
        return f"S{text!r}"
    if token.token_type.name.endswith("STRING"):  # the tokenizer does not preserve every escape
        return source_text
    if token.token_type is TokenType.IDENTIFIER:
        is_column = previous in _COLUMN_PREFIXES and following != "(" and vendor != "sqlite"
        is_name = is_column or previous in _TABLE_PREFIXES or following == "."
        if is_name and not requires_quotes(text, vendor):
            return text
        return '"{}"'.format(text.replace('"', '""'))
    # PostgreSQL folds an unquoted name. The others preserve its case in the result's column name.
    preserves_case = token.token_type is TokenType.VAR and vendor != "postgresql"
    return text if preserves_case or not text.isascii() else text.lower()


def _find_lock(tokens: list[Token]) -> Lock | None:
    masked = list(map(_mask_token, tokens))
    text = " ".join(masked)
    if match := _ADVISORY_LOCK.search(text):
        return Lock(frozenset(), not match["shared"])
    is_table_lock = text.startswith("lock ")
    clauses = [text] if is_table_lock else [match[1] for match in _ROW_LOCKS.finditer(text)]
    if not clauses:
        return None
    keywords = (
        ("lock", "table", "tables", "only", ",") if is_table_lock else ("from", "join", "only")
    )
    tables = set()
    for index in range(1, len(tokens)):
        if masked[index - 1] in keywords:
            while masked[index + 1 : index + 2] == ["."] and index + 2 < len(tokens):  # a schema
                index += 2
            tables.add(tokens[index].text.lower())
    return Lock(frozenset(tables), not all(map(_SHARED_LOCK.search, clauses)))


def _remove_row_locks(source: str, tokens: list[Token]) -> str:
    """Return `source` without clauses such as FOR UPDATE, and delete those from `tokens`."""
    text = " ".join(map(_mask_token, tokens))
    for match in reversed([*_ROW_LOCKS.finditer(text)]):
        first, last = text.count(" ", 0, match.start()), text.count(" ", 0, match.end())
        source = source[: tokens[first].start] + source[tokens[last].end + 1 :]
        del tokens[first : last + 1]
    return source


def _classify_tokens(masked: list[str], text: str) -> tuple[StatementKind, str | None]:
    """Return the statement's kind, and the name of the setting that it changes."""
    first = next((token for token in masked if token != "("), "")
    if ";" in masked or "prepared" in masked[:2]:
        return "write", None
    if _CONTROL_KEYWORDS.fullmatch(first) or _TRANSACTION_SETTINGS.match(text):
        return "control", None
    if first in ("set", "reset", "use"):
        match = _SETTINGS.match(text)
        if not match or _SHARED_SETTINGS.search(" ".join(masked)):
            return "write", None
        return "setting", (match[1] or "database").replace(" ", "")
    if first == "show" or _READ_PRAGMAS.fullmatch(text):
        return "read", None
    if first not in _READ_KEYWORDS or " next value for " in text:
        return "write", None
    for previous, token, following in zip(["", *masked], masked, [*masked[1:], ""], strict=False):
        if following == "(" and _WRITE_FUNCTIONS.fullmatch(token):
            return "write", None
        if following != "(" and previous not in (".", "as") and token in _WRITE_KEYWORDS:
            return "write", None
    return "read", None
