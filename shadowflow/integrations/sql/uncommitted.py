"""Tracks which live connections have uncommitted writes, without parsing their statements."""

import re
from typing import Any

from ..._errors import contain_errors
from .dbapi import detect_driver

_READ = re.compile(
    r"(?:\s|\(|--[^\n]*+|/\*.*?\*/)*+"
    r"(select|with|values|table|show|explain|desc|describe|savepoint|release"
    r"|rollback|begin|set(?!.*autocommit)|pragma(?!.*(checkpoint|journal_mode\s*=)))\b",
    re.I | re.S,
)
_NESTED_WRITE = re.compile(
    r"\b(?<!for )(insert|update|delete|merge|create|alter|drop|truncate)\s", re.I
)
_ROW_WRITE = re.compile(r"\s*(insert|update|delete|replace|with)\b[^;]*+;?\s*\Z", re.I)
MAY_WAIT_FOR_SNAPSHOT = re.compile("concurrently|checkpoint|journal_mode|vacuum", re.I)

# Ids, because a reference would delay the closing of a leaked connection, which holds locks.
written_ids: set[int] = set()


def may_write(statement: object) -> bool:
    if not isinstance(statement, str) or (match := _READ.match(statement)) is None:
        return True
    is_compound = ";" in statement or match[1].lower() in ("with", "explain")
    return is_compound and bool(_NESTED_WRITE.search(statement))


def may_commit(statement: object) -> bool:
    """Whether `statement` could end an open transaction. On MySQL, DDL does."""
    return may_write(statement) and not (isinstance(statement, str) and _ROW_WRITE.match(statement))


def track_statement(raw: Any, is_write: bool, is_end: bool = False) -> bool:
    """Call this before each statement. Returns whether `raw` already has uncommitted writes."""
    has_written = False
    if id(raw) in written_ids:
        with contain_errors():  # the connection may be closed
            has_written = detect_driver(raw).is_in_transaction(raw)
    is_written = is_write or (has_written and not is_end)
    (written_ids.add if is_written else written_ids.discard)(id(raw))
    return has_written
