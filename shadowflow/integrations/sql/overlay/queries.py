"""PostgreSQL: runs a query as if a side's changed rows were in their tables.

Each changed table, and each view, is replaced by a common table expression (CTE) of its name. SQL
is built with markers, which `run_query` replaces with the driver's placeholders.
"""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import sqlglot
from sqlglot import exp

from ..planner import parse_quietly
from ..statements import MARKER, Response, cache_by_text
from .base import MAX_CHANGED_ROWS, TOO_MANY_ROWS, Overlay
from .connections import UnsupportedError
from .schema import Table, join_names, quote_name, read_table

type TextRow = dict[str, str | None]  # each value is the server's text for it
type RowPair = tuple[TextRow | None, TextRow | None]  # before a change, and after it
type Delta = Mapping[tuple[Any, ...], RowPair]  # a table's changed rows, by primary key

_WITH = re.compile(r"(?:\s|--[^\n]*+|/\*.*?\*/)*+with(\s+recursive)?\b", re.I | re.S)
# sqlglot regenerates these with another meaning.
_ALTERED_SYNTAX = re.compile(r"->>?\s*''|interval\s*'[^']*'\s*(year|month|day|hour|minute)", re.I)


@cache_by_text
def parse_tree(text: str) -> Any:
    """The result is shared, so it must be copied before a change."""
    if _ALTERED_SYNTAX.search(text):
        raise UnsupportedError("a statement has an empty JSON key, or a qualified interval")
    [tree] = parse_quietly(text, "postgresql")
    for node in tree.find_all(exp.Identifier):
        node.set("this", node.name if node.quoted else node.name.lower())
    locks = list(tree.find_all(exp.Lock))
    if any(lock.args.get("wait") is False for lock in locks):
        raise UnsupportedError("a query has SKIP LOCKED")
    for lock in locks:
        lock.pop()
    return tree


def format_node(node: Any) -> str:
    return str(node.sql("postgres", unsupported_level=sqlglot.ErrorLevel.RAISE))


def get_table_names(tree: Any) -> list[str]:
    tables = [node for node in tree.find_all(exp.Table) if node.name]
    if any(node.db or node.args.get("only") or node.args.get("sample") for node in tables):
        raise UnsupportedError("a table has a schema, ONLY or TABLESAMPLE")
    return [node.name for node in tables]


class QueryRunner:
    """Builds and sends one overlay's queries.

    Attributes:
        deltas: By table. It is replaced and never mutated, so that a savepoint can keep it.
        values: The value of each marker in the current statement.
    """

    def __init__(self, overlay: Overlay) -> None:
        self._overlay, self._raw = overlay, overlay.opened.raw
        self.deltas: Mapping[str, Delta] = {}
        self.values: list[Any] = []
        self._tables: dict[str, Table | None] = {}

    def find_table(self, name: str) -> Table | None:
        if name not in self._tables:
            self._tables[name] = read_table(self._raw, name)
        return self._tables[name]

    def get_table(self, name: str) -> Table:
        if not (table := self.find_table(name)):
            raise UnsupportedError("a table is not in the snapshot")
        return table

    def add_value(self, value: object) -> str:
        self.values.append(value)
        return f"__p{len(self.values) - 1}__"

    def select_rows(self, table: Table, rows: list[TextRow]) -> str:
        """Return a query for `rows`. Its LIMIT is the planner's estimate."""
        data = self.add_value(
            json.dumps([[row.get(name) for name in table.columns] for row in rows])
        )
        columns = ", ".join(
            f"{column.cast_value(f'item ->> {index}')}"
            f"{f' COLLATE {column.collation}' if column.collation else ''} AS {quote_name(name)}"
            for index, (name, column) in enumerate(table.columns.items())
        )
        return f"SELECT {columns} FROM json_array_elements({data}::json) AS item LIMIT {len(rows)}"

    def _build_table_query(self, table: Table) -> str:
        """The key filter is outside the union, or the planner would use no index of the table."""
        delta, columns = self.deltas[table.name], join_names(table.columns)
        old_rows, new_rows = (
            [row for row in rows if row] for rows in zip(*delta.values(), strict=True)
        )
        key = join_names(table.primary_key)
        old_keys = [{name: row[name] for name in table.primary_key} for row in old_rows]
        return (
            f"SELECT {columns} FROM (SELECT {columns}, FALSE AS shadowflow_is_new "
            f"FROM {table.qualified_name} UNION ALL "
            f"SELECT *, TRUE FROM ({self.select_rows(table, new_rows)}) AS new_rows) AS all_rows "
            f"WHERE shadowflow_is_new OR ({key}) NOT IN "
            f"(SELECT {key} FROM ({self.select_rows(table, old_keys)}) AS old_rows)"
        )

    def _add_ctes(self, names: Iterable[str], ctes: dict[str, str]) -> None:
        """Add the CTE for each name that needs one, after those that it refers to."""
        for name in names:
            if name in ctes or not (table := self.find_table(name)):
                continue
            if table.read_error and self.deltas:
                raise UnsupportedError(f"a table that is read after a write {table.read_error}")
            if table.view:
                self.check_functions(table.view)
                tree = parse_tree(table.view)
                self._add_ctes(get_table_names(tree), ctes)
                if not ctes.keys().isdisjoint(get_table_names(tree)):
                    ctes[name] = self.expand_grouping(tree) or table.view.rstrip(";")
            elif self.deltas.get(name):
                ctes[name] = self._build_table_query(table)

    def expand_grouping(self, tree: Any) -> str | None:
        """A CTE has no primary key, so grouping by the key no longer covers the other columns."""
        if not tree.find(exp.Group):
            return None
        tree = tree.copy()
        for group in list(tree.find_all(exp.Group)):
            select = group.parent
            keys = [
                select.selects[int(key.name) - 1].unalias() if key.is_int else key
                for key in group.expressions
            ]
            for source in select.find_all(exp.Table):
                if source.parent_select is select and source.name in self.deltas:
                    table, alias = self.get_table(source.name), source.alias_or_name
                    columns = [key for key in keys if type(key) is exp.Column]
                    names = {column.name for column in columns if column.table in (alias, "")}
                    for name in table.columns if names.issuperset(table.primary_key) else ():
                        group.append("expressions", exp.column(name, alias, quoted=True))
        return format_node(tree)

    def check_functions(self, text: str) -> None:
        if self.deltas and self._overlay.catalog.calls_user_function(text, "postgresql"):
            raise UnsupportedError("a user-defined function is called after a write")

    def run_query(self, text: str, table_names: Iterable[str] = ()) -> Response:
        ctes: dict[str, str] = {}
        self._add_ctes(table_names, ctes)
        if ctes:
            prefix = ", ".join(
                f"{quote_name(name)} AS NOT MATERIALIZED ({query})" for name, query in ctes.items()
            )
            match = _WITH.match(text)
            text = (
                f"{match[0]} {prefix}, {text[match.end() :]}" if match else f"WITH {prefix} {text}"
            )
        parameters = [self.values[int(index)] for index in MARKER.findall(text)]
        if parameters:
            text = MARKER.sub("%s", text.replace("%", "%%"))
        return self._overlay.run_query(text, parameters or None)

    def fetch_text(
        self, expressions: Iterable[str], source: str, table_names: Iterable[str] = ()
    ) -> list[Any]:
        columns = ", ".join(f"CAST({expression} AS text)" for expression in expressions)
        query = f"SELECT {columns} FROM {source} LIMIT {MAX_CHANGED_ROWS + 1}"
        rows: list[Any] = self.run_query(query, table_names)["rows"]
        if len(rows) > MAX_CHANGED_ROWS:
            raise UnsupportedError(TOO_MANY_ROWS)
        return rows
