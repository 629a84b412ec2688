"""Converts a write statement to one `Write` per row, and builds its response from their matches.

The matches may come from statements of another form: a loop's for a bulk statement, or the reverse.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

from ..._recording.channel import MatchedWrite, NoResponseError, Write
from .parameters import normalize_value
from .planner import Row, WritePlan, create_plan
from .statements import MARKER, Request, Response, has_executable_comment, parse_request

type Matches = Sequence[MatchedWrite | None]
type KnownColumns = dict[str | None, Any]  # by expression; the key None holds `lastrowid`

TEXT_TARGET = ("sql", "statements")  # of a write that is compared as text and parameters
_PLACEHOLDER_IDS = range(2_147_000_000, 2_147_400_000)
_placeholder_counter = count()


def _find_plan(request: Request) -> WritePlan | None:
    text, vendor = parse_request(request).marked_text, request["vendor"]
    if has_executable_comment(text, vendor):
        return None
    return create_plan(text.replace("%%", "%") if request["style"] == "format" else text, vendor)


def build_writes(request: Request, common_content: Row) -> Iterator[Write]:
    """`common_content` is added to every write: the database and its settings."""
    statement, plan, vendor = parse_request(request), _find_plan(request), request["vendor"]
    for parameters in request["parameters"]:
        values = statement.get_marker_values(parameters)
        normalized = normalize_value(parameters if values is None else values, vendor)
        if plan and values is not None:
            with suppress(TypeError, ValueError):  # a parameter's type does not fit the plan
                for row in plan.build_rows(normalized):
                    yield Write(("sql", plan.table), row | common_content, row["verb"])
                continue
        needs_comments = has_executable_comment(statement.marked_text, vendor)
        text = statement.marked_text if needs_comments else statement.normalized_text
        content = {"sql": MARKER.sub("?", text), "parameters": normalized}
        yield Write(TEXT_TARGET, content | common_content, text)


def build_response(request: Request, matches: Matches) -> Response:
    if any(match and match.interaction.response is None for match in matches):
        raise NoResponseError  # the serving function was interrupted while it waited
    if matches and matches[0] and _is_same_statement(request, matches[0], matches):
        return {**matches[0].interaction.response, "paired": True}
    rows: list[Any] = [write.content for write in build_writes(request, {})]
    response: Response = {"paired": any(matches), "names": None, "rows": [], "whole": True}
    if (row_count := _compute_row_count(rows, matches)) is not None:
        response["rowcount"] = row_count
        if row_count == len(rows) == len(request["parameters"]) and all(map(_is_one_row, rows)):
            response["result_sizes"] = [1] * row_count
    known_rows = [_get_known_columns(*pair) for pair in zip(rows, matches, strict=True)]
    verb = rows[0].get("verb") if rows else None
    if verb in ("update", "delete"):
        response["lastrowid"] = None
    elif verb == "insert" and matches[0] and matches[-1]:
        known = known_rows[0 if request["vendor"] == "mysql" else -1]
        response["lastrowid"] = known.get(None, known.get("id")) or _create_placeholder_id()
    if not parse_request(request).returns_rows:
        return response
    if not (columns := _get_returning_columns(request)):
        return response | {"names": (), "whole": False}
    names, expressions = zip(*columns, strict=True)
    response |= {"names": names, "types": (None,) * len(names), "whole": False}
    if all(matches) and row_count in (0, len(rows)):
        pairs = zip(rows, known_rows, strict=True) if row_count else ()
        returned_rows = [_build_returned_row(expressions, *pair) for pair in pairs]
        if all(returned_rows):
            response |= {"rows": returned_rows, "whole": True}
    return response


def _is_same_statement(request: Request, first: MatchedWrite, matches: Matches) -> bool:
    recorded = first.interaction.request
    return (
        first.write_count == len(matches)
        and all(match and match.interaction is first.interaction for match in matches)
        and recorded["form"] == request["form"]
        and len(recorded["parameters"]) == len(request["parameters"])
        and parse_request(recorded).normalized_text == parse_request(request).normalized_text
    )


def _compute_row_count(rows: list[Row], matches: Matches) -> int | None:
    # Without these clauses, a successful INSERT adds exactly one row per write.
    clauses = {"conflict", "ignore", "alternative", "query"}
    if all(row.get("verb") == "insert" and clauses.isdisjoint(row) for row in rows):
        return len(rows)
    if not all(matches):
        return None
    total = 0
    is_by_id = all("id" in row.get("where", ()) for row in rows)
    match_counts = Counter((match.interaction, match.write_count) for match in matches if match)
    for (interaction, write_count), match_count in match_counts.items():
        row_count = interaction.response["rowcount"]
        is_uniform = row_count == 0 or (row_count == write_count and is_by_id)
        if row_count < 0 or not (match_count == write_count or is_uniform):
            return None
        total += row_count * match_count // write_count
    return total


def _is_one_row(row: Row) -> bool:
    """Whether the write `row` affects at most one row."""
    return (row.get("verb") == "insert" and "query" not in row) or "id" in row.get("where", ())


def _get_returning_columns(request: Request) -> list[tuple[str, str]] | None:
    return plan.returning if (plan := _find_plan(request)) else None


def _get_known_columns(row: Row, match: MatchedWrite | None) -> KnownColumns:
    """Return the values that the database returned for the recorded write that `row` matches."""
    if match is None:
        return {}
    request, response = match.interaction.request, match.interaction.response
    names = response["names"]
    known: KnownColumns = {}
    if names and len(response["rows"]) == match.write_count and not response.get("shaped"):
        expressions = [column[1] for column in _get_returning_columns(request) or ()] or names
        known |= zip(expressions, response["rows"][match.write_index], strict=False)
        if len(known) == 1 and type(value := next(iter(known.values()))) is int:
            known[None] = value
    elif row.get("verb") == "insert" and response["lastrowid"] and len(request["parameters"]) == 1:
        lastrowid_index = 0 if request["vendor"] == "mysql" else match.write_count - 1
        if match.write_index == lastrowid_index and response["rowcount"] == match.write_count:
            known[None] = response["lastrowid"]
    return known


def _create_placeholder_id() -> int:
    """Return a substitute for an id that the serving function never fetched.

    An ORM fetches every id, used or not. If this one is used, it causes a difference in the result
    or in a write, and a read by it stops the shadow.
    """
    return _PLACEHOLDER_IDS[next(_placeholder_counter) % len(_PLACEHOLDER_IDS)]


def uses_placeholder_id(request: Request) -> bool:
    rows = [row.values() if type(row) is dict else row or () for row in request["parameters"]]
    return any(type(value) is int and value in _PLACEHOLDER_IDS for row in rows for value in row)


def _build_returned_row(columns: Sequence[str], row: Row, known: KnownColumns) -> object:
    """Return the values of the RETURNING `columns` for `row`, or None if one is unknown."""
    written = row.get("where", {}) | row.get("values", {})
    values = {name: value for name, value in written.items() if type(value) in (int, str)} | known
    is_id = columns[0] in ("id", "pk", "rowid") or columns[0].endswith("_id")
    if is_id and columns[0] not in values and row["verb"] == "insert":
        values[columns[0]] = known.get(None) or _create_placeholder_id()
    return tuple(values[name] for name in columns) if values.keys() >= set(columns) else None
