"""PostgreSQL: turns each write into queries for the rows that it would change."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any, NoReturn

from sqlglot import exp

from ...._context import ShadowRun
from ..channel import get_compared_settings
from ..dbapi import execute_sql
from ..statements import Request, Response, parse_request
from ..transactions import ABORTED_SQLSTATE, create_server_error
from .base import ConstraintError, Overlay, Row, RowChange
from .connections import SnapshotConnection, UnsupportedError
from .constraints import RowWriter
from .queries import QueryRunner, TextRow, format_node, get_table_names, parse_tree
from .schema import Column, Table, UniqueKey, join_names, quote_name

if TYPE_CHECKING:
    from ..shadow_connection import ShadowConnection

_FIRST_PLACEHOLDER_ID = 2_147_400_000  # for a row whose real id the serving function never fetched
_ONE_ROW = "(SELECT) AS one"
_CLAUSES = frozenset(
    {
        "this",
        "expression",
        "expressions",
        "from_",
        "using",
        "where",
        "returning",
        "conflict",
        "default",
    }
)
# After a table is rewritten, as by TRUNCATE or some ALTER TABLE, a snapshot sees none of its rows.
_REWRITE_QUERY = """
SELECT 1 FROM pg_class WHERE relkind IN ('r', 'm') AND relfilenode <> 0 AND relpersistence <> 't'
  AND relfilenode <> pg_relation_filenode(oid)
"""


class PostgresqlOverlay(Overlay):
    """The n-th row that either side inserts into a table gets the same generated defaults."""

    def __init__(
        self, shadow: ShadowRun, snapshot: SnapshotConnection, connection: ShadowConnection
    ) -> None:
        super().__init__(shadow, snapshot, connection)
        self._queries = QueryRunner(self)
        self._writer = RowWriter(self._queries, self._raise_error)
        self._saved_states: dict[int, Any] = {}
        # By table and column.
        self._generated_values: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        self._used_counts: Counter[tuple[str, str]] = Counter()
        self._first_request: Request | None = None

    def create_sibling(self) -> Overlay:
        """It keeps the catalog and the generated values."""
        self._queries.deltas, self._writer.pending_checks = {}, ()
        self._savepoints, self.is_aborted = [], False
        self._used_counts.clear()
        return self

    def _raise_error(self, sqlstate: str, message: str) -> NoReturn:
        raise ConstraintError(create_server_error(self._connection.driver.name, sqlstate, message))

    @contextmanager
    def _begin_statement(self, request: Request) -> Iterator[None]:
        self._first_request = first = self._first_request or request
        if get_compared_settings(request) != get_compared_settings(first):
            raise UnsupportedError("the statements have different settings")
        if self.is_aborted:
            self._raise_error(ABORTED_SQLSTATE, "current transaction is aborted")
        self._save_state(-1)
        try:
            with super()._begin_statement(request):
                yield
        except ConstraintError:
            if len(request["parameters"]) > 1 and not request["open"]:
                raise UnsupportedError("executemany fails in autocommit mode") from None
            self._restore_state(-1)
            self.is_aborted = self.has_transaction
            raise

    def _save_state(self, index: int) -> None:
        self._saved_states[index] = self._queries.deltas, self._writer.pending_checks

    def _restore_state(self, index: int) -> None:
        self._queries.deltas, self._writer.pending_checks = self._saved_states[index]

    def _commit(self) -> None:
        if self._first_request and self._writer.pending_checks:
            with super()._begin_statement(self._first_request):
                self._writer.check_references(includes_deferred=True)

    def _prepare_statement(self, request: Request, parameters: Any) -> tuple[str, Any]:
        """Return the statement's marked text and its tree."""
        statement = parse_request(request)
        if (values := statement.get_marker_values(parameters)) is None:
            raise UnsupportedError("the parameters do not fit a statement")
        self._queries.values, text = values, statement.marked_text
        text = text.replace("%%", "%") if request["style"] else text
        self._queries.check_functions(text)
        tree = parse_tree(text)
        if any(cte.alias in self._queries.deltas for cte in tree.find_all(exp.CTE)):
            raise UnsupportedError("a WITH clause has the name of a changed table")
        return text, tree

    def _read(self, request: Request, parameters: Any, recorded: Response | None) -> Response:
        if not self._queries.deltas:
            return super()._read(request, parameters, recorded)
        text, tree = self._prepare_statement(request, parameters)
        if not isinstance(tree, exp.Query):
            raise UnsupportedError("a read that follows a write is not a SELECT")
        has_lock = parse_request(request).lock is not None
        text = self._queries.expand_grouping(tree) or (format_node(tree) if has_lock else text)
        return self._queries.run_query(text, get_table_names(tree))

    def _write(self, request: Request, parameters: Any, recorded: Response | None) -> Response:
        text, tree = self._prepare_statement(request, parameters)
        has_other_clause = any(value and key not in _CLAUSES for key, value in tree.args.items())
        if not isinstance(tree, exp.Insert | exp.Update | exp.Delete) or has_other_clause:
            raise UnsupportedError("a statement is not a plain INSERT, UPDATE or DELETE")
        target = tree.this.this if isinstance(tree.this, exp.Schema) else tree.this
        table, alias = self._queries.get_table(target.name), quote_name(target.alias_or_name)
        table.check_writable()
        self._table_names = get_table_names(tree)
        defaults = [column.expression for column in table.columns.values() if not column.is_serial]
        self.check_harmless(default_text := ", ".join(filter(None, defaults)))
        self._queries.check_functions(default_text)
        # sqlglot accepts more than the server does. This checks syntax, types and privileges.
        self._queries.run_query(f"EXPLAIN {text}")
        if isinstance(tree, exp.Insert):
            rows = self._insert_rows(tree, table, alias, _get_returned_rows(tree, recorded))
        else:
            others = tree.args.get("using") or [
                node.this for node in [tree.args.get("from_")] if node
            ]
            source = ", ".join(map(format_node, [target, *others]))
            where = format_node(tree.args["where"]) if tree.args.get("where") else ""
            rows = self._change_rows(table, alias, f"{source} {where}", tree.expressions)
        self._writer.check_references(includes_deferred=not self.has_transaction)
        response: Response = {
            "names": None,
            "types": (),
            "lastrowid": None,
            "rows": [],
            "whole": True,
        }
        if returning := tree.args.get("returning"):
            if returning.find(exp.Select):
                raise UnsupportedError("RETURNING has a subquery")
            columns = ", ".join(map(format_node, returning.expressions))
            source = self._queries.select_rows(table, rows)
            response = self._queries.run_query(f"SELECT {columns} FROM ({source}) AS {alias}")
        return response | {"rowcount": len(rows)}

    def _change_rows(
        self, table: Table, alias: str, source: str, assignments: list[Any]
    ) -> list[TextRow]:
        """Evaluate an UPDATE, or a DELETE if there are no `assignments`. Returns its rows."""
        values = {}
        for node in assignments:
            if type(node) is not exp.EQ or type(node.this) is not exp.Column or node.this.table:
                raise UnsupportedError("an assignment is not to one column")
            values[node.this.name] = _format_value(table.columns[node.this.name], node.expression)
        columns = [f"{alias}.{quote_name(name)}" for name in table.columns]
        found = self._queries.fetch_text([*columns, *values.values()], source, self._table_names)
        old_rows = [dict(zip(table.columns, row, strict=False)) for row in found]
        if len(set(map(table.get_key, old_rows))) < len(old_rows):
            raise UnsupportedError("a join matches a written row more than once")
        if not assignments:
            self._writer.apply_changes(table, [(row, None) for row in old_rows])
            return old_rows
        new_rows = [dict(zip([*table.columns, *values], row, strict=True)) for row in found]
        new_rows = self._writer.complete_rows(table, new_rows)
        self._writer.apply_changes(table, list(zip(old_rows, new_rows, strict=True)))
        return new_rows

    def _evaluate_values(self, tree: Any, table: Table) -> list[TextRow]:
        """Return the rows that an INSERT proposes. A generated default is left out."""
        target = tree.this
        listed = target.expressions or getattr(target.args.get("alias"), "columns", None)
        names = [node.name for node in listed] if listed else list(table.columns)
        source, rows = tree.expression, list[TextRow]()
        if source is None or isinstance(source, exp.Values):
            tuples = [row.expressions for row in source.expressions] if source else [[]]
            inputs = [(dict(zip(names, nodes, strict=False)), _ONE_ROW) for nodes in tuples]
        else:
            names = names if listed or source.is_star else names[: len(source.selects)]
            nodes = {name: exp.column(name, "proposed", quoted=True) for name in names}
            inputs = [(nodes, f"({format_node(source)}) AS proposed ({join_names(names)})")]
        for nodes, from_clause in inputs:
            values = {
                name: _format_value(column, nodes.get(name))
                for name, column in table.columns.items()
                if not (column.has_generated_default and _is_default(nodes.get(name)))
            }
            found = self._queries.fetch_text(
                [*values.values(), "1"], from_clause, self._table_names
            )
            rows += [dict(zip(values, row, strict=False)) for row in found]
        return rows

    def _generate_value(self, table: Table, column: Column, index: int, returned: object) -> str:
        """Return the default of the `index`-th row. `returned` is the real one, if it is known."""
        values = self._generated_values[table.name, column.name]
        if index == len(values):
            if column.is_serial:
                values.append(str(_FIRST_PLACEHOLDER_ID + index if returned is None else returned))
            else:
                source = (
                    column.expression
                    if returned is None
                    else self._queries.add_value(str(returned))
                )
                values += self._queries.fetch_text([column.cast_value(str(source))], _ONE_ROW)[0]
        return values[index]

    def _add_defaults(
        self, table: Table, rows: list[TextRow], returned: list[Row]
    ) -> Counter[tuple[str, str]]:
        """Complete `rows` in place. Returns the counts that apply if they are inserted."""
        counts = self._used_counts.copy()
        for row, returned_row in zip(rows, chain(returned, repeat({})), strict=False):
            for name, column in table.columns.items():
                if name not in row:
                    index, real_value = counts[table.name, name], returned_row.get(name)
                    row[name] = self._generate_value(table, column, index, real_value)
                    counts[table.name, name] += 1
        return counts

    def _insert_rows(
        self, tree: Any, table: Table, alias: str, returned: list[Row]
    ) -> list[TextRow]:
        proposed, conflict = self._evaluate_values(tree, table), tree.args.get("conflict")
        if conflict is None:
            return self._add_rows(table, proposed, returned)
        keys, affected_rows = _find_conflict_keys(table, conflict), list[TextRow]()
        for row in proposed:
            # A value that has yet to be generated conflicts with no other, and so is NULL here.
            [trial_row] = self._writer.complete_rows(table, [row])
            found = [
                item
                for key in keys
                for item in self._writer.find_conflicts(table, [trial_row], key)
            ]
            if not found:
                affected_rows += self._add_rows(table, [row], returned[len(affected_rows) :])
            elif conflict.expressions:
                if table.get_key(found[0]) in map(table.get_key, affected_rows):
                    raise UnsupportedError("an upsert affects one row twice")
                affected_rows += self._update_conflict(table, alias, conflict, found[0], trial_row)
        return affected_rows

    def _add_rows(self, table: Table, rows: list[TextRow], returned: list[Row]) -> list[TextRow]:
        used_counts = self._add_defaults(table, rows, returned)
        rows = self._writer.complete_rows(table, rows)
        self._writer.apply_changes(table, [(None, row) for row in rows])
        self._used_counts = used_counts
        return rows

    def _update_conflict(
        self, table: Table, alias: str, conflict: Any, key: TextRow, proposed: TextRow
    ) -> list[TextRow]:
        excluded = {node.name for node in conflict.find_all(exp.Column) if node.table == "excluded"}
        if conflict.find(exp.Select) or not excluded <= proposed.keys():
            raise UnsupportedError("ON CONFLICT has a subquery, or uses a generated value")
        key_rows = self._queries.select_rows(table, [key])
        where = format_node(conflict.args["where"].this) if conflict.args.get("where") else "TRUE"
        source = (
            f"{quote_name(table.name)} AS {alias}, "
            f"({self._queries.select_rows(table, [proposed])}) AS excluded "
            f"WHERE ({join_names(key, f'{alias}.')}) IN (SELECT {join_names(key)} "
            f"FROM ({key_rows}) AS conflicting) AND ({where})"
        )
        return self._change_rows(table, alias, source, conflict.expressions)

    def read_start_time(self) -> float:
        """Return the value of `now()`, which is the same in every statement."""
        return float(execute_sql(self.opened.raw, "SELECT extract(epoch FROM now())")[0][0])

    def check_snapshot(self) -> None:
        if execute_sql(self.opened.raw, _REWRITE_QUERY) != [()]:
            raise UnsupportedError("a table was rewritten after the snapshot was pinned")

    def get_changes(self) -> list[RowChange]:
        if self.is_aborted:
            self._restore_state(0)
        self._commit()
        changes = []
        for name, delta in self._queries.deltas.items():
            table = self._queries.get_table(name)
            for pair in [(old, new) for old, new in delta.values() if old != new]:
                old, new = (row and table.parse_row(row) for row in pair)
                key = {column: (old or new or {})[column] for column in table.primary_key}
                changes.append(RowChange(name, key, old, new))
        return changes


def _is_default(node: Any) -> bool:
    return node is None or (type(node) in (exp.Var, exp.Column) and node.sql().upper() == "DEFAULT")


def _format_value(column: Column, node: Any) -> str:
    if not _is_default(node):
        return column.cast_value(format_node(node))
    if column.is_serial:
        raise UnsupportedError("an update generates an id")
    return column.cast_value("NULL" if column.is_generated else column.expression or "NULL")


def _get_returned_rows(tree: Any, recorded: Response | None) -> list[Row]:
    """Return the columns that the real statement returned, for each row that it affected."""
    if not (recorded and recorded["names"] and (returning := tree.args.get("returning"))):
        return []
    nodes = [node.unalias() for node in returning.expressions]
    names = [node.name if type(node) is exp.Column else "" for node in nodes]
    names = recorded["names"] if any(node.is_star for node in nodes) else names
    return [dict(zip(names, row, strict=True)) for row in recorded["rows"]]


def _find_conflict_keys(table: Table, conflict: Any) -> list[UniqueKey]:
    constraint, nodes = conflict.args.get("constraint"), conflict.args.get("conflict_keys")
    keys = table.unique_keys
    if constraint:
        keys = [key for key in keys if key.name == constraint.name]
    elif nodes:
        names = {node.this.name if type(node) is exp.Ordered else node.name for node in nodes}
        keys = [key for key in keys if set(key.column_names) == names and key.predicate == "TRUE"]
    if not keys or conflict.args.get("index_predicate"):
        raise UnsupportedError("ON CONFLICT names a partial or an expression index")
    return keys
