"""Parses a write once, into a plan that builds each row's content from the parameters."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import sqlglot
from sqlglot import TokenType, exp

from ..._context import get_context, use_state
from ..._values.snapshot import canonicalize
from .casts import apply_cast, apply_column_cast
from .keywords import is_keyword, requires_quotes
from .parameters import normalize_value
from .statements import DIALECTS, MARKER, cache_by_text

type Row = dict[str, Any]
type Getter[T = Any] = Callable[[list[Any]], T]  # takes the value of each marker

_DEFAULT = sentinel("DEFAULT")
_TYPE = exp.DataType.Type
_REPLACE = re.compile(r"^\s*replace\b", re.I)


class _Parsing:
    """Marks the context while sqlglot parses for us, because its warnings quote the statement."""


def _should_log(_record: logging.LogRecord) -> bool:
    return not get_context().find_state(_Parsing)


def parse_quietly(text: str, vendor: str) -> list[Any]:
    logging.getLogger("sqlglot").addFilter(_should_log)  # idempotent
    with use_state(_Parsing()):
        return list(filter(None, sqlglot.parse(text, DIALECTS.get(vendor))))


@cache_by_text
def create_plan(text: str, vendor: str) -> WritePlan | None:
    """Return the plan for a marked statement, or None if it must be compared as text."""
    try:
        return WritePlan(text, vendor)
    except Exception:  # a parse error, unsupported syntax, or a statement nested too deeply
        return None


class WritePlan:
    """An INSERT, UPDATE or DELETE. The constructor raises for any other statement.

    Attributes:
        table: The table that is written.
        returning: The name and expression of each RETURNING column, or None for `RETURNING *`.
    """

    returning: list[tuple[str, str]] | None

    def __init__(self, text: str, vendor: str) -> None:
        source, is_replace = _REPLACE.subn("INSERT", text)
        [tree] = parse_quietly(source, vendor)
        if not isinstance(tree, exp.Insert | exp.Update | exp.Delete):
            raise ValueError("not an INSERT, UPDATE or DELETE")
        if is_replace:
            tree.set("alternative", "replace")
        self._tree, self._vendor = tree, vendor
        self._used_markers: set[int] = set()
        keywords = _normalize_names(tree, vendor)
        self.table, schema = _resolve_table(tree, vendor)
        self.returning = []
        if returning := tree.args.pop("returning", None):
            self._used_markers.update(map(int, MARKER.findall(returning.sql())))
            columns = [(node.output_name, node.unalias().sql()) for node in returning.expressions]
            self.returning = None if returning.find(exp.Star) else columns
        clauses = {key: node for key, node in tree.args.items() if node and key != "this"}
        compile_rows = self._compile_insert if tree.key == "insert" else self._compile_change
        self._get_rows = compile_rows(clauses)  # removes the clauses that the rows represent
        self._clauses = {key.rstrip("_"): self._compile_value(clauses[key]) for key in clauses}
        if schema:
            self._clauses["schema"] = lambda _: schema
        if keywords:
            self._clauses["unquoted_keywords"] = lambda _: keywords
        if self._used_markers != set(map(int, MARKER.findall(text))):
            raise ValueError("a parameter would not be compared")

    def build_rows(self, values: list[Any]) -> list[Row]:
        """Return the content of each write, given the value of each marker."""
        clauses = {key: getter(values) for key, getter in self._clauses.items()}
        return [{"verb": self._tree.key} | row | clauses for row in self._get_rows(values)]

    def _compile_constant(self, node: Any) -> Getter | None:
        """Return the getter of a parameter or a literal, or None for any other `node`."""
        node = _unwrap_node(node)
        if (index := _get_marker_index(node)) is not None:
            self._used_markers.add(index)
            return lambda values: values[index]
        is_postgresql_cast = type(node) is exp.Cast and self._vendor == "postgresql"
        if is_postgresql_cast and (get_operand := self._compile_constant(node.this)):
            return lambda values: apply_cast(get_operand(values), node.to)
        is_negative_number = isinstance(node, exp.Neg) and node.is_number
        if is_negative_number or isinstance(node, exp.Literal | exp.Null | exp.Boolean):
            value = normalize_value(node.to_py(), self._vendor)
            return lambda _: value
        return None

    def _compile_expression(self, node: Any) -> tuple[str, Getter]:
        """Return an expression's text with `?` for each constant, and the constants' getter."""
        getters: list[Getter] = []

        def extract_constant(child: Any) -> Any:
            is_syntax = isinstance(child.parent, exp.DataTypeParam | exp.Interval | exp.Is)
            if is_syntax and _get_marker_index(child) is None:
                return child
            if isinstance(child, exp.DataType) and self._vendor != "postgresql":
                # These generators merge types, such as SQLite's NUMERIC and REAL.
                return exp.DataType(this=_TYPE.USERDEFINED, kind=child.sql())
            # An operand's type selects the operator. An integer without a cast is an INT already.
            if isinstance(cast := _unwrap_node(child), exp.Cast) and not cast.is_type(_TYPE.INT):
                return child
            if isinstance(child, exp.Alias) or not (getter := self._compile_constant(child)):
                return child
            getters.append(getter)
            return exp.var("?")

        text = node.transform(extract_constant).sql(
            DIALECTS.get(self._vendor), comments=False, unsupported_level=sqlglot.ErrorLevel.RAISE
        )
        return text, _combine_getters(getters)

    def _compile_value(self, node: Any) -> Getter:
        """Return the getter of a column's value or a clause: an expression, a list or a flag."""
        if isinstance(node, list):
            return _combine_getters(map(self._compile_value, node))
        if not isinstance(node, exp.Expression):
            return lambda _: str(node).lower()
        node = _unwrap_node(node)
        if getter := self._compile_constant(node):
            return getter
        if isinstance(node, exp.Var | exp.Column) and node.sql().lower() == "default":
            return lambda _: _DEFAULT
        text, get_constants = self._compile_expression(node)
        return lambda values: {"sql": text, "parameters": get_constants(values)}

    def _compile_insert(self, clauses: dict[str, Any]) -> Getter[Iterable[Row]]:
        names = [name.name for name in self._tree.this.expressions]
        if clauses.pop("default", None):
            return lambda _: [{"values": {}}]
        source = clauses.pop("expression")
        if not (get_tuples := self._compile_tuples(source)):
            clauses["query"] = source  # the SELECT of an INSERT ... SELECT is compared as a clause
            return lambda _: [{"columns": names}]

        def get_rows(values: list[Any]) -> Iterator[Row]:
            for row in get_tuples(values):
                pairs = zip(names or [f"column{i + 1}" for i in range(len(row))], row, strict=True)
                yield {"values": {name: value for name, value in pairs if value is not _DEFAULT}}

        return get_rows

    def _compile_tuples(self, source: Any) -> Getter | None:
        """Compile a VALUES list, Django's UNNEST, or SQLAlchemy's SELECT from a VALUES list."""
        clauses = _get_clause_names(source)
        if isinstance(source, exp.Values):
            has_row_alias = source.alias and not isinstance(source.parent, exp.From)
            if has_row_alias or clauses - {"expressions", "alias"}:
                return None
            return self._compile_value([row.expressions for row in source.expressions])
        if not isinstance(source, exp.Select) or clauses - {"order"} != {"expressions", "from_"}:
            return None
        table = source.args["from_"].this
        if isinstance(table, exp.Unnest) and source.is_star and len(source.expressions) == 1:
            arrays = [*map(self._compile_array, table.expressions)]
            if "order" not in clauses and not table.args.get("offset"):
                return lambda values: zip(*[getter(values) for getter in arrays], strict=True)
        is_sqlalchemy_values = isinstance(table, exp.Values) and table.alias == "imp_sen"
        if is_sqlalchemy_values and (get_tuples := self._compile_tuples(table)):
            columns = [_compile_column(node, table) for node in source.expressions]
            return lambda values: [[get(row) for get in columns] for row in get_tuples(values)]
        return None

    def _compile_array(self, node: Any) -> Getter:
        """Compile an argument of UNNEST. Its elements are assigned to a column of their type."""
        if type(node) is not exp.Cast or not (get_array := self._compile_constant(node.this)):
            raise ValueError("the argument of UNNEST is not a typed constant")
        [target] = node.to.expressions
        return lambda values: [
            apply_column_cast(element, target) for element in _require_list(get_array(values))
        ]

    def _compile_constants(self, nodes: list[Any]) -> Getter | None:
        """Return the getter of a list of constants, or None unless all of the `nodes` are one."""
        getters = [getter for node in nodes if (getter := self._compile_constant(node))]
        return _combine_getters(getters) if nodes and len(getters) == len(nodes) else None

    def _compile_change(self, clauses: dict[str, Any]) -> Getter[Iterable[Row]]:
        """Compile an UPDATE or a DELETE."""
        assignments: dict[str, Getter] = {}
        for node in clauses.pop("expressions", ()):
            if not (isinstance(node, exp.EQ) and type(node.this) is exp.Column) or node.this.table:
                raise ValueError("not an assignment to one column")
            operands = {column.name for column in node.expression.find_all(exp.Column)}
            if self._vendor == "mysql" and operands & assignments.keys():
                raise ValueError("MySQL assigns from left to right, so the order is significant")
            assignments[node.this.name] = self._compile_value(node.expression)
        where = clauses.pop("where", None)
        conditions = [*map(self._compile_condition, _split_conjuncts(where.this))] if where else []
        can_split = not clauses and not self._tree.find(exp.Select)

        def get_rows(values: list[Any]) -> Iterator[Row]:
            assigned = {
                name: {"sql": "DEFAULT"} if (value := getter(values)) is _DEFAULT else value
                for name, getter in assignments.items()
            }
            evaluated = [(name, getter(values)) for name, getter in conditions]
            for condition in _normalize_conditions(evaluated, can_split, assigned):
                yield {"values": assigned, "where": condition} if assigned else {"where": condition}

        return get_rows

    def _compile_condition(self, node: Any) -> tuple[str, Getter]:
        """Return a condition's name, and the getter of the values that satisfy it."""
        left, right = _unwrap_node(node.this), _unwrap_node(node.args.get("expression"))
        if isinstance(node, exp.EQ) and self._compile_constant(left):
            left, right = right, left
        if isinstance(left, exp.Column) and not left.table and _get_marker_index(left) is None:
            getter = None
            if isinstance(node, exp.EQ) and isinstance(right, exp.Any):
                getter = self._compile_constant(right.this)
            elif isinstance(node, exp.EQ | exp.In):
                getter = self._compile_constants([right] if right else node.expressions)
            if getter:
                return left.name, getter
        text, get_constants = self._compile_expression(node)
        name, literals = _extract_literals(f"({text})", self._vendor)
        return name, lambda values: [get_constants(values) + literals]


def _combine_getters(getters: Iterable[Getter]) -> Getter:
    getters = list(getters)
    return lambda values: [getter(values) for getter in getters]


def _compile_column(node: Any, table: Any) -> Getter:
    """Return the getter of a column of the VALUES list `table`, which takes one of its tuples."""
    column = node.this if type(node) is exp.Cast else node
    if type(column) is not exp.Column:
        raise ValueError("not a column with an optional cast")
    index = table.alias_column_names.index(column.name)
    return lambda row: row[index] if column is node else apply_column_cast(row[index], node.to)


def _unwrap_node(node: Any) -> Any:
    return _unwrap_node(node.this) if isinstance(node, exp.Paren | exp.Alias) else node


def _get_clause_names(node: Any) -> set[str]:
    return {key for key, clause in node.args.items() if clause}


def _get_marker_index(node: Any) -> int | None:
    match = isinstance(node, exp.Column) and not node.table and MARKER.fullmatch(node.name)
    return int(match[1]) if match else None


def _split_conjuncts(node: Any) -> list[Any]:
    if isinstance(node := _unwrap_node(node), exp.And):
        return _split_conjuncts(node.this) + _split_conjuncts(node.expression)
    return [node]


def _extract_literals(text: str, vendor: str) -> tuple[str, list[str]]:
    """A condition's `text` is logged, so mask each remaining literal, such as a JSON key."""
    literals = []
    for token in reversed(sqlglot.tokenize(text, DIALECTS.get(vendor))):
        may_be_string = token.token_type is TokenType.IDENTIFIER and vendor == "sqlite"
        if may_be_string or token.token_type.name.endswith(("STRING", "NUMBER")):
            literals.append(text[token.start : token.end + 1])
            text = f"{text[: token.start]}'?'{text[token.end + 1 :]}"
    return text, literals[::-1]


def _normalize_names(tree: Any, vendor: str) -> list[str]:
    """Normalize case and quoting in `tree`, and return the keywords that appear as bare names."""
    keywords = set()
    for node in [*tree.find_all(exp.Identifier)]:
        name, parent = node.name, node.parent
        is_column = isinstance(parent, exp.Column) and node.arg_key == "this"
        is_qualified = is_column and parent.table
        if is_column and not (is_qualified or node.quoted) and name.lower() == "default":
            continue
        if (
            not node.quoted
            and is_keyword(name, vendor)
            and (vendor == "sqlite" or not is_qualified)
        ):
            keywords.add(name.lower())
        if vendor == "sqlite" and node.quoted and is_column and _may_be_string(parent):
            parent.replace(exp.var(node.sql()))
        is_table = isinstance(parent, exp.Table | exp.TableAlias | exp.Column) and not is_column
        is_case_sensitive = is_table if vendor == "mysql" else node.quoted and vendor != "sqlite"
        name = name if is_case_sensitive or not name.isascii() else name.lower()
        node.set("this", name)
        node.set("quoted", requires_quotes(name, vendor))
    return sorted(keywords)


def _may_be_string(column: Any) -> bool:
    """In an expression, SQLite reads a quoted name as a string if no such column exists."""
    return not (
        column.table or _is_assignment_target(column) or column.find_ancestor(exp.Returning)
    )


def _is_assignment_target(column: Any) -> bool:
    return column.arg_key == "this" and isinstance(
        column.parent.parent, exp.Update | exp.OnConflict
    )


def _resolve_table(tree: Any, vendor: str) -> tuple[str, str]:
    """Return the written table and its schema. Remove its name where no other table is in scope."""
    table = tree.this.this if isinstance(tree.this, exp.Schema) else tree.this
    if not isinstance(table, exp.Table) or _get_clause_names(table) - {"this", "db", "alias"}:
        raise ValueError("the table has a modifier, such as ONLY, a partition or a join")
    has_other_tables = tree.args.get("from_") or tree.args.get("using") or tree.args.get("tables")
    if tree.find(exp.With) or (table.alias and (has_other_tables or tree.find(exp.Select))):
        raise ValueError("a name may refer to another table")
    for column in tree.find_all(exp.Column):
        scope = column.find_ancestor(exp.Returning, exp.Select, exp.Insert, exp.Update, exp.Delete)
        is_only_table = not (has_other_tables or isinstance(scope, exp.Select | exp.Insert))
        # Except in MySQL, `SET a.b` assigns to the field `b` of the column `a`.
        is_field = vendor != "mysql" and _is_assignment_target(column)
        if is_only_table and column.table == table.alias_or_name and not (column.db or is_field):
            column.set("table", None)
    if table.alias and any(column.table for column in tree.find_all(exp.Column)):
        raise ValueError("a qualifier depends on the table's alias, which is not compared")
    return table.name, ".".join(part.name for part in table.parts[:-1])


def _require_list(value: Any) -> list[Any]:
    if type(value) is not list:
        raise TypeError("the operand of ANY or UNNEST is not a list")
    return value


def _sort_unique(values: list[Any]) -> list[Any]:
    if len(_require_list(values)) < 2:
        return values
    unique = {canonicalize(value): value for value in values}
    try:
        return sorted(unique.values())
    except TypeError:
        return [unique[key] for key in sorted(unique)]


def _normalize_conditions(conditions: list[Any], can_split: bool, assigned: Row) -> list[Row]:
    """Return the `where` of each write. `id IN (1, 2)` becomes two, to equal a loop's writes."""
    if len(dict(conditions)) < len(conditions):
        conditions = sorted(conditions, key=lambda condition: canonicalize(condition[1]))
    where: Row = {}
    for name, values in conditions:
        while name in where:  # a second condition on one column
            name += "'"
        where[name] = _sort_unique(values)
    scalars = {name: values[0] for name, values in where.items() if len(values) == 1}
    names = [name for name in where if name not in scalars]
    if can_split and len(names) == 1 and names[0] not in assigned and where[names[0]]:
        return [scalars | {names[0]: value} for value in where[names[0]]]
    return [scalars | {name: {"in": where[name]} for name in names}]
