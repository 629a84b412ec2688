"""Replays a simple single-table query from a recorded query of the same rows.

Raw SQL and each ORM choose different columns, labels and limits for the same read. Without
projection, the shadow's read would be live, and would see the serving function's later writes.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from decimal import Decimal
from typing import NamedTuple

from ..._recording.replayer import Replayer, skip_request
from ..._values.snapshot import canonicalize
from .channel import SQL
from .keywords import is_keyword
from .parameters import normalize_value
from .statements import MARKER, Request, Response, parse_request

_NAME = r'(?:[^\W\d]\w*|"\w+")'
_COLUMN = rf"(?:{_NAME}(?: as {_NAME})?|\*)"
_TERM = rf"{_NAME} (?:(?:=|<|>|<=|>=) (?:__p\d+__|\d+)|is null|in \( __p\d+__(?: , __p\d+__)* \))"
_SIMPLE_QUERY = re.compile(
    rf"select (?P<columns>{_COLUMN}(?: , {_COLUMN})*) from (?P<table>{_NAME})"
    rf"(?: where (?P<open>\( )?(?P<where>{_TERM}(?: and {_TERM})*)(?(open) \)))?"
    rf"(?: order by (?P<order>{_NAME}(?: asc| desc)?))?(?: limit (?P<limit>\d+|__p\d+__))?"
)
_GRAMMAR_WORDS = {"and", "as", "asc", "by", "desc", "from", "in", "is", "limit", "null", "order"}
_GRAMMAR_WORDS |= {"select", "where"}
_TABLE = re.compile(rf" from ({_NAME})")
_INTEGER_CAST = re.compile(r"(__p(\d+)__) :: (?:integer|bigint)")  # SQLAlchemy adds it
# Every framework converts these alike. On PostgreSQL, the OID distinguishes text from JSON text.
_PORTABLE_TYPES = frozenset({int, str, Decimal, type(None)})
_PORTABLE_OIDS = frozenset({20, 21, 23, 25, 1042, 1043, 1700})


class _Query(NamedTuple):
    request: Request
    rows_key: str  # equal for two queries of the same rows, in the same order
    columns: list[tuple[str, str]]  # each column's name and label
    limit: int | None
    table: str
    equality_columns: set[str]  # those that must equal one value


class _RecordedQueries(defaultdict[str, list[_Query]]):
    """A recording's simple queries, by `rows_key`."""

    def __init__(self, replayer: Replayer) -> None:
        super().__init__(list)
        for interaction in replayer.recording.interactions:
            has_result = interaction.channel is SQL and interaction.response
            if has_result and (query := _parse_query(interaction.request)):
                self[query.rows_key].append(query)


def project_recorded_read(
    replayer: Replayer, request: Request, get_primary_key: Callable[[str], set[str]]
) -> Response | None:
    """Return the response to a read that was recorded only with other columns or another limit.

    `get_primary_key` returns the primary key columns of a SQLite table.
    """
    if not (query := _parse_query(request)):
        return None
    sources = replayer.get_state(_RecordedQueries, replayer)[query.rows_key]
    if any(SQL.get_identity(source.request) == SQL.get_identity(request) for source in sources):
        return None
    for source in {source.request["sql"]: source for source in sources}.values():
        source_request = source.request | {"scope": request["scope"]}
        # The response is None if it was recorded at another position among the writes.
        if not (response := replayer.intercept_call(SQL, source_request.copy, skip_request)):
            continue
        if request["vendor"] == "sqlite" and response["rows"] and not response["whole"]:
            # SQLite does not report the last row, but a primary key lookup has only one.
            primary_key = query.equality_columns and get_primary_key(query.table)
            response["whole"] = bool(primary_key) and primary_key <= query.equality_columns
        if projected := _project_response(response, source, query):
            return projected
    return None


def _parse_query(request: Request) -> _Query | None:
    statement = parse_request(request)
    vendor, text = request["vendor"], statement.normalized_text
    is_single_read = statement.kind == "read" and len(request["parameters"]) == 1
    values = statement.get_marker_values(request["parameters"][0]) if is_single_read else None
    if values is None or not (table := _TABLE.search(text)):
        return None

    def remove_cast(cast: re.Match[str]) -> str:
        value = values[int(cast[2])]
        return cast[1] if type(value) is int and value.bit_length() < 32 else cast[0]

    def format_marker(marker: re.Match[str]) -> str:
        return canonicalize(normalize_value(values[int(marker[1])], vendor))

    # The grammar has one table and no table alias, so the table's name is a redundant qualifier.
    text = _INTEGER_CAST.sub(remove_cast, text.replace(f" {table[1]} . ", " "))
    match = _SIMPLE_QUERY.fullmatch(text)
    if not match or any(is_keyword(word, vendor) for word in {*text.split()} - _GRAMMAR_WORDS):
        return None
    column_texts = match["columns"].replace('"', "").split(" , ")
    columns = [(column.split()[0], column.split()[-1]) for column in column_texts]
    where, order = match["where"] or "", (match["order"] or "").removesuffix(" asc")
    terms = sorted(MARKER.sub(format_marker, term) for term in where.split(" and "))
    limit = MARKER.sub(format_marker, match["limit"] or "")
    aliases = {label.lower() for name, label in columns if name != label}
    words = f"{where} {order}".replace('"', "").lower().split()
    if (limit and not limit.isdigit()) or not aliases.isdisjoint(words):
        return None
    key = repr((request["database"], match["table"], terms, order))
    equalities = {term.split()[0] for term in terms if term.split()[1:2] == ["="]}
    return _Query(request, key, columns, int(limit) if limit else None, match["table"], equalities)


def _project_response(response: Response, source: _Query, query: _Query) -> Response | None:
    """Convert the `response` to `source` into the response to `query`, if it has all the data."""
    vendor, has_star = query.request["vendor"], ("*", "*") in source.columns
    names = response["names"] if has_star else [name for name, _ in source.columns]
    if response.get("shaped") or not all(name in names for name, _ in query.columns):
        return None
    indexes = [names.index(name) for name, _ in query.columns]
    rows = [tuple(row[index] for index in indexes) for row in response["rows"][: query.limit]]
    types = tuple(response["types"][index] for index in indexes)
    is_below_limit = source.limit is None or len(response["rows"]) < source.limit
    is_complete = (response["whole"] and is_below_limit) or len(rows) == query.limit
    is_portable = _PORTABLE_TYPES.issuperset(type(value) for row in rows for value in row) and (
        vendor != "postgresql" or _PORTABLE_OIDS.issuperset(types)
    )
    if not is_complete or (source.request["form"] != query.request["form"] and not is_portable):
        return None
    labels = tuple(label for _, label in query.columns)
    header = {"names": labels, "types": types, "rowcount": -1 if vendor == "sqlite" else len(rows)}
    return response | header | {"rows": rows, "whole": True}
