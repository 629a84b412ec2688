"""PostgreSQL: what the overlay must know about a table, from the catalog."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from functools import cached_property, partial
from typing import Any, NamedTuple

from ..dbapi import execute_sql
from .connections import UnsupportedError

_LIMITED_TEXT = re.compile(r"character varying\((\d+)\)")
_RANDOM_CALL = re.compile(r"(random|uuid)\w*\(")
_IDENTIFIER = re.compile(r'"((?:[^"]|"")+)"|(\w+)')
_PARSERS: dict[str, Callable[[str], object]] = {
    **dict.fromkeys(("smallint", "integer", "bigint"), int),
    **dict.fromkeys(("numeric", "real", "double"), Decimal),
    **dict.fromkeys(("json", "jsonb"), partial(json.loads, parse_float=Decimal)),
    "boolean": "true".__eq__,
    "timestamp": datetime.fromisoformat,
}
_TABLE_QUERY = """
SELECT json_build_object(
  'view', CASE relkind WHEN 'v' THEN pg_get_viewdef(c.oid) END,
  'qualified_name', format('%%s.%%I', relnamespace::regnamespace, relname),
  'read_error', CASE
    WHEN relkind NOT IN ('r', 'v', 'm') OR relhassubclass OR relispartition
      OR EXISTS (SELECT FROM pg_inherits WHERE inhrelid = c.oid) THEN 'is partitioned or foreign'
    WHEN relrowsecurity THEN 'has row security' END,
  'write_error', CASE
    WHEN relkind <> 'r' OR relhasrules THEN 'is a view, or has a rule'
    WHEN EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND NOT tgisinternal)
      THEN 'has a trigger'
    WHEN EXISTS (SELECT FROM pg_index i WHERE indrelid = c.oid AND (indisexclusion
      OR NOT indimmediate
      OR pg_get_indexdef(indexrelid) ~ 'UNIQUE.*( NULLS NOT DISTINCT| COLLATE )'))
      OR EXISTS (SELECT FROM pg_constraint WHERE c.oid IN (conrelid, confrelid) AND contype = 'f'
        AND (confmatchtype <> 's' OR pg_get_constraintdef(oid) ~ 'SET (DEFAULT|NULL \\()'
          OR NOT (pg_table_is_visible(conrelid) AND pg_table_is_visible(confrelid))))
      THEN 'has an unsupported constraint'
    WHEN EXISTS (SELECT FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
      WHERE attrelid = c.oid AND (typtypmod >= 0 OR atttypmod >= 0
        AND typname IN ('bpchar', 'bit', 'varbit', '_bpchar', '_bit', '_varbit', '_varchar')))
      THEN 'has a column whose cast would truncate' END,
  'columns', (SELECT json_agg(json_build_array(attname, format_type(atttypid, atttypmod),
      coalesce(pg_get_expr(adbin, adrelid),
        (SELECT pg_get_expr(typdefaultbin, 0) FROM pg_type WHERE oid = atttypid)),
      attgenerated <> '', attidentity <> '', attnotnull,
      nullif(nullif(attcollation, 0), 100)::regcollation::text) ORDER BY attnum)
    FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
    WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped),
  'checks', ARRAY(SELECT json_build_array(conname, pg_get_expr(conbin, conrelid))
    FROM pg_constraint WHERE conrelid = c.oid AND contype = 'c'),
  'unique_keys', ARRAY(SELECT json_build_array(
      (SELECT relname FROM pg_class WHERE oid = indexrelid),
      ARRAY(SELECT pg_get_indexdef(indexrelid, n, true) FROM generate_series(1, indnkeyatts) n),
      coalesce(pg_get_expr(indpred, indrelid), 'TRUE'), indisprimary)
    FROM pg_index WHERE indrelid = c.oid AND indisunique ORDER BY indexrelid),
  'foreign_keys', ARRAY(SELECT json_build_array(conname,
      (SELECT relname FROM pg_class WHERE oid = conrelid),
      ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = conrelid AND attnum = ANY(conkey)
        ORDER BY array_position(conkey, attnum)),
      (SELECT relname FROM pg_class WHERE oid = confrelid),
      ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = confrelid AND attnum = ANY(confkey)
        ORDER BY array_position(confkey, attnum)),
      confdeltype, condeferred AND confdeltype <> 'r')
    FROM pg_constraint WHERE contype = 'f' AND c.oid IN (conrelid, confrelid))
)::text FROM pg_class c WHERE oid = to_regclass(%s)
"""


def quote_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def join_names(names: Any, prefix: str = "") -> str:
    return ", ".join(prefix + quote_name(name) for name in names)


class Column(NamedTuple):
    name: str
    declared_type: str
    expression: str | None  # of the default, or of the generated value
    is_generated: bool
    is_identity: bool
    is_required: bool
    collation: str | None

    @property
    def is_serial(self) -> bool:
        return self.is_identity or (self.expression or "").startswith("nextval(")

    @property
    def has_generated_default(self) -> bool:
        """Whether the default differs each time that it is evaluated, as an id does."""
        return self.is_serial or bool(_RANDOM_CALL.search(self.expression or ""))

    def parse_value(self, text: str | None) -> object:
        """Convert the types that the clock rule, tolerances and paths apply to."""
        parse = _PARSERS.get(self.declared_type.partition("(")[0].partition(" ")[0])
        with suppress(ValueError):  # such as `infinity`
            if parse and text and text != "null" and not self.declared_type.endswith("]"):
                return parse(text)
        return {"$json": text} if parse and text == "null" else text

    @property
    def max_length(self) -> int | None:
        return int(match[1]) if (match := _LIMITED_TEXT.fullmatch(self.declared_type)) else None

    def cast_value(self, expression: str) -> str:
        """A cast to `varchar(n)` would truncate a value that a write rejects."""
        return f"CAST({expression} AS {'varchar' if self.max_length else self.declared_type})"


class UniqueKey(NamedTuple):
    name: str
    expressions: list[str]
    predicate: str
    is_primary: bool

    @property
    def column_names(self) -> list[str]:
        return [
            item[1:-1].replace('""', '"') if item[0] == '"' else item for item in self.expressions
        ]

    def refers_to(self, column_name: str) -> bool:
        names = _IDENTIFIER.findall(" ".join([*self.expressions, self.predicate]))
        return any(column_name == (quoted.replace('""', '"') or bare) for quoted, bare in names)


class ForeignKey(NamedTuple):
    name: str
    child: str
    child_columns: list[str]
    parent: str
    parent_columns: list[str]
    delete_action: str  # `c` for CASCADE, `n` for SET NULL
    is_deferred: bool


@dataclass(repr=False)
class Table:
    name: str
    qualified_name: str
    view: str | None
    read_error: str | None
    write_error: str | None
    columns: dict[str, Column]
    checks: list[tuple[str, str]]
    unique_keys: list[UniqueKey]
    foreign_keys: list[ForeignKey]

    @cached_property
    def primary_key(self) -> list[str]:
        return next((key.column_names for key in self.unique_keys if key.is_primary), [])

    def get_key(self, row: dict[str, Any]) -> tuple[Any, ...]:
        return tuple(row[name] for name in self.primary_key)

    def parse_row(self, row: dict[str, Any]) -> dict[str, object]:
        return {name: column.parse_value(row[name]) for name, column in self.columns.items()}

    def check_writable(self) -> None:
        error = (
            self.read_error or self.write_error or (not self.primary_key and "has no primary key")
        )
        if error:
            raise UnsupportedError(f"a written table {error}")


def read_table(raw: Any, name: str) -> Table | None:
    """Return None if `name` is not a relation, such as a common table expression."""
    [row] = execute_sql(raw, _TABLE_QUERY, [quote_name(name)])
    if not row:
        return None
    fields = json.loads(row[0])
    fields["columns"] = {item[0]: Column(*item) for item in fields["columns"] or ()}
    fields["unique_keys"] = [UniqueKey(*item) for item in fields["unique_keys"]]
    fields["foreign_keys"] = [ForeignKey(*item) for item in fields["foreign_keys"]]
    return Table(name, **fields)
