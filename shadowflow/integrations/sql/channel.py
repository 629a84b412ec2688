"""The SQL channel. Its requests and responses are dicts, whose keys are stored in cases.

In a request, `sql` is the text, `style` is its placeholder syntax, and `parameters` has one entry
per execution. `database` and `scope` identify the database and its settings, `form` the row
conversion, and `connection` and `open` the transaction.

A response has `names` (None if there is no result set), `types`, `rowcount`, `lastrowid`, the
fetched `rows`, and `whole` (true if those are all of the rows). Unknown keys are omitted. For
`executemany(returning=True)` the results are concatenated, and `result_sizes` has their row counts.
`borrowed` is true for a real read through a test's own connection.
"""

from collections.abc import Collection, Sequence
from typing import Any

from ..._context import get_context
from ..._recording.allowlist import Allowlist
from ..._recording.channel import Channel, Interaction, MatchedWrite, Target, Write
from .parameters import normalize_value
from .transactions import find_unapplied_writes

# These import sqlglot, which is too slow for the caller's thread.
lazy from .catalog import ShadowTargets, get_catalog
lazy from .statements import MARKER, Request, parse_request, parse_statement
lazy from .writes import TEXT_TARGET, build_response, build_writes

_LAST_WRITE_FUNCTIONS = frozenset(
    {"changes", "currval", "last_insert_id", "last_insert_rowid", "lastval", "row_count"}
)


class _ConnectionInfoChannel(Channel):
    """Records a connection's state at the serving function's first use. It is never replayed."""

    name = "database"

    def get_writes(self, request: Any) -> Sequence[Write] | None:
        return ()

    def is_allowed(self, request: Any, allowlist: Allowlist) -> bool:
        return False


class _SqlChannel(_ConnectionInfoChannel):
    name = "sql"
    adds_own_calls = True  # replaying one statement takes no request, or several

    def get_writes(self, request: Request) -> Sequence[Write] | None:
        if parse_request(request).kind != "write" and not request.get("wrote"):
            return None
        common_content = {"database": request["database"]}
        if settings := get_compared_settings(request):
            common_content["settings"] = settings
        return list(build_writes(request, common_content))

    def get_identity(self, request: Request) -> object:
        statement = parse_request(request)
        if statement.kind == "control":
            return request["database"], statement.parse_command()
        values = [statement.get_marker_values(row) or row or None for row in request["parameters"]]
        settings = get_compared_settings(request) or None
        context = request["database"], request["form"], settings, request.get("again")
        return context, statement.normalized_text, normalize_value(values, request["vendor"])

    def is_affected_by(self, request: Request, target: Target) -> bool:
        statement = parse_request(request)
        if target[0] != self.name or statement.kind not in ("read", "write"):
            return False
        if target == TEXT_TARGET or not _LAST_WRITE_FUNCTIONS.isdisjoint(statement.token_texts):
            return True
        shadow = get_context().shadow
        database = shadow and shadow.get_state(ShadowTargets).get(request["database"])
        return not database or get_catalog(database).is_affected_by(request, target[1])

    def build_response(self, request: Request, matches: Sequence[MatchedWrite | None]) -> Any:
        return build_response(request, matches)

    def find_rolled_back(self, interactions: Sequence[Interaction]) -> Collection[Interaction]:
        return find_unapplied_writes(interactions)[0]

    def find_uncommitted(self, interactions: Sequence[Interaction]) -> Collection[Interaction]:
        return find_unapplied_writes(interactions)[1]

    def sees_uncommitted_writes(self, read: Interaction) -> bool:
        return bool(read.response and read.response.get("borrowed"))


CONNECTION_INFO, SQL = _ConnectionInfoChannel(), _SqlChannel()


def get_settings(request: Request) -> dict[str, tuple[str, str | None, Any]]:
    """Return the statement that last changed each setting, with its style and parameters."""
    session_settings: dict[str, Any] = {}
    local_settings: dict[str, Any] = {}
    for text, style, parameters in request["scope"]:
        statement = parse_statement(text, request["vendor"], style)
        name = statement.setting_name
        is_local = statement.normalized_text.lower().startswith("set local ")
        if statement.kind == "read" and "set_config" in statement.token_texts:
            values = statement.get_marker_values(parameters) or [None]
            name = statement.normalized_text.partition("set_config ( ")[2].partition(" ")[0]
            name = str(values[0]) if MARKER.fullmatch(name) else name[2:-1]
            is_local = "true" in statement.token_texts or values[-1] is True
        if statement.kind == "control" and statement.parse_command()[0] in ("commit", "rollback"):
            local_settings.clear()
        elif name is not None:
            local_settings.pop(name, None)
            (local_settings if is_local else session_settings)[name] = text, style, parameters
    return session_settings | local_settings


def get_compared_settings(request: Request) -> dict[str, object]:
    """Return the settings that can change a statement's effect, such as a tenant's schema."""
    return {
        name: [parse_statement(text, request["vendor"], style).normalized_text, parameters or None]
        for name, (text, style, parameters) in get_settings(request).items()
        if not name.endswith(("timeout", "_time", "application_name"))
    }
