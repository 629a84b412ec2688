"""PostgreSQL: applies row changes to the deltas, and enforces the tables' constraints."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, NoReturn

from .base import MAX_CHANGED_ROWS, TOO_MANY_ROWS
from .connections import UnsupportedError
from .queries import QueryRunner, RowPair, TextRow
from .schema import ForeignKey, Table, UniqueKey, join_names, quote_name


class ReferenceCheck(NamedTuple):
    """Each child row whose `child_columns` equal `columns` of one of `rows` needs a parent."""

    key: ForeignKey
    child_columns: list[str]
    table: Table
    columns: list[str]
    rows: list[TextRow]


class RowWriter:
    """`raise_error` takes a SQLSTATE and a message."""

    def __init__(self, queries: QueryRunner, raise_error: Callable[[str, str], NoReturn]) -> None:
        self._queries, self._raise_error = queries, raise_error
        self.pending_checks: tuple[ReferenceCheck, ...] = ()

    def _select_from(self, table: Table, rows: list[TextRow]) -> str:
        return f"({self._queries.select_rows(table, rows)}) AS {quote_name(table.name)}"

    def complete_rows(self, table: Table, rows: list[TextRow]) -> list[TextRow]:
        """Compute the generated columns, and check each row's own constraints."""
        generated = [column for column in table.columns.values() if column.is_generated]
        if generated and rows:
            expressions = [column.cast_value(str(column.expression)) for column in generated]
            results = self._queries.fetch_text(expressions, self._select_from(table, rows))
            names = [column.name for column in generated]
            rows = [
                row | dict(zip(names, values, strict=True))
                for row, values in zip(rows, results, strict=True)
            ]
        for row in rows:
            for name, column in table.columns.items():
                if (value := row.get(name, "")) is None and column.is_required:
                    self._raise_error("23502", f'null value in column "{name}" violates not-null')
                if value and column.max_length and len(value) > column.max_length:
                    raise UnsupportedError("a value is too long for its column")
        if table.checks and rows:
            conditions = [condition for _, condition in table.checks]
            for results in self._queries.fetch_text(conditions, self._select_from(table, rows)):
                if "false" in results:
                    name = table.checks[results.index("false")][0]
                    self._raise_error("23514", f'new row violates check constraint "{name}"')
        return rows

    def find_conflicts(self, table: Table, rows: list[TextRow], key: UniqueKey) -> list[TextRow]:
        """Return the primary key of each existing row that has the same `key` as one of `rows`."""
        expressions = ", ".join(key.expressions)
        source = (
            f"{quote_name(table.name)} WHERE {key.predicate} AND ({expressions}) IN "
            f"(SELECT {expressions} FROM {self._select_from(table, rows)} WHERE {key.predicate})"
        )
        found = self._queries.fetch_text(map(quote_name, table.primary_key), source, [table.name])
        return [dict(zip(table.primary_key, values, strict=True)) for values in found]

    def _check_unique(
        self, table: Table, rows: list[TextRow], key: UniqueKey, old_keys: set[object]
    ) -> None:
        """`old_keys` are the primary keys of the rows that an update replaces with `rows`."""
        conflicts = set(map(table.get_key, self.find_conflicts(table, rows, key)))
        if len(rows) > 1 and conflicts and conflicts <= old_keys:
            raise UnsupportedError("a unique violation may depend on the order of the rows")
        expressions = ", ".join(key.expressions)
        duplicates = (
            f"{self._select_from(table, rows)} WHERE {key.predicate} AND ROW({expressions}) "
            f"IS NOT NULL GROUP BY {expressions} HAVING count(*) > 1"
        )
        if conflicts - old_keys or (len(rows) > 1 and self._queries.fetch_text(["1"], duplicates)):
            self._raise_error(
                "23505", f'duplicate key value violates unique constraint "{key.name}"'
            )

    def apply_changes(self, table: Table, changes: list[RowPair]) -> None:
        """Each change is an old row and a new one. All of them are of one kind."""
        table.check_writable()

        def select_changed(
            is_relevant: Callable[[str], bool],
        ) -> list[RowPair]:
            names = list(filter(is_relevant, table.columns))
            return [
                (old, new)
                for old, new in changes
                if not (old and new) or any(old[name] != new[name] for name in names)
            ]

        if any(old and new for old, new in select_changed(table.primary_key.__contains__)):
            raise UnsupportedError("a primary key is updated")
        for key in table.unique_keys:
            changed = select_changed(key.refers_to)
            if rows := [new for _, new in changed if new]:
                self._check_unique(
                    table, rows, key, {table.get_key(old) for old, _ in changed if old}
                )
        self._store_changes(table, changes)
        for reference in table.foreign_keys:
            changed = select_changed(reference.child_columns.__contains__)
            if reference.child == table.name and (rows := [new for _, new in changed if new]):
                check = ReferenceCheck(reference, table.primary_key, table, table.primary_key, rows)
                self.pending_checks += (check,)
            changed = select_changed(reference.parent_columns.__contains__)
            if reference.parent == table.name and (rows := [old for old, _ in changed if old]):
                if changed[0][1]:
                    raise UnsupportedError("a referenced column is updated")
                columns = reference.child_columns, table, reference.parent_columns
                self._remove_parents(ReferenceCheck(reference, *columns, rows))

    def _store_changes(self, table: Table, changes: Iterable[RowPair]) -> None:
        delta = dict(self._queries.deltas.get(table.name, {}))
        for old, new in changes:
            key = table.get_key(old or new or {})
            delta[key] = delta[key][0] if key in delta else old, new
        if len(delta) > MAX_CHANGED_ROWS:
            raise UnsupportedError(TOO_MANY_ROWS)
        if delta:
            self._queries.deltas = {**self._queries.deltas, table.name: delta}

    def _select_children(self, check: ReferenceCheck) -> str:
        rows = self._select_from(check.table, check.rows)
        return (
            f"{quote_name(check.key.child)} AS child WHERE ({join_names(check.child_columns)}) IN "
            f"(SELECT {join_names(check.columns)} FROM {rows})"
        )

    def _remove_parents(self, check: ReferenceCheck) -> None:
        if (key := check.key).delete_action not in ("c", "n"):
            self.pending_checks += (check,)
            return
        child, source = self._queries.get_table(key.child), self._select_children(check)
        found = self._queries.fetch_text(map(quote_name, child.columns), source, [key.child])
        if not (rows := [dict(zip(child.columns, values, strict=True)) for values in found]):
            return
        if key.delete_action == "c":
            self.apply_changes(child, [(row, None) for row in rows])
            return
        new_rows = self.complete_rows(
            child, [row | dict.fromkeys(key.child_columns) for row in rows]
        )
        self.apply_changes(child, list(zip(rows, new_rows, strict=True)))

    def check_references(self, includes_deferred: bool) -> None:
        """Run the foreign key checks that are due at the end of a statement or a transaction."""
        checks = self.pending_checks
        self.pending_checks = tuple(
            check for check in checks if check.key.is_deferred and not includes_deferred
        )
        for check in checks:
            if includes_deferred or not check.key.is_deferred:
                key, columns = check.key, join_names(check.key.child_columns, "child.")
                source = (
                    f"{self._select_children(check)} AND ROW({columns}) IS NOT NULL AND NOT EXISTS "
                    f"(SELECT FROM {quote_name(key.parent)} AS parent "
                    f"WHERE ({join_names(key.parent_columns, 'parent.')}) = ({columns}))"
                )
                if self._queries.fetch_text(["1"], source, [key.child, key.parent]):
                    self._raise_error("23503", f'violates foreign key constraint "{key.name}"')
