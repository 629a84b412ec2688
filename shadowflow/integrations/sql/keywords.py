"""The words whose meaning depends on quoting: `user` is a function, and `"user"` is a column."""

from sqlglot.dialects import MySQL

_POSTGRESQL = """
    all analyse analyze and any array as asc asymmetric authorization between bigint binary bit
    boolean both case cast char character check coalesce collate collation column concurrently
    constraint create cross current_catalog current_date current_role current_schema current_time
    current_timestamp current_user dec decimal default deferrable desc distinct do else end except
    exists extract false fetch float for foreign freeze from full grant greatest group grouping
    having ilike in initially inner inout int integer intersect interval into is isnull join lateral
    leading least left like limit localtime localtimestamp national natural nchar none normalize not
    notnull null nullif numeric offset on only or order out outer overlaps overlay placing position
    precision primary real references returning right row select session_user setof similar smallint
    some substring symmetric system_user table tablesample then time timestamp to trailing treat
    trim true union unique user using values varchar variadic verbose when where window with
    xmlattributes xmlconcat xmlelement xmlexists xmlforest xmlnamespaces xmlparse xmlpi xmlroot
    xmlserialize xmltable
"""
_SQLITE = """
    add all alter and as autoincrement between case cast check collate commit constraint create
    cross current_date current_time current_timestamp default deferrable delete distinct drop else
    escape except exists false foreign from full group having in index indexed inner insert
    intersect into is isnull join left limit natural not nothing notnull null on or order outer
    primary raise references returning right select set table then to transaction true union unique
    update using values when where with
"""
_MARIADB = """
    current_role delete_domain_id do_domain_ids ignore_domain_ids master_demote_to_replica
    master_demote_to_slave offset page_checksum parse_vcol_expr portion ref_system_id returning
    sql_buffer_result sql_cache sql_no_cache stats_auto_recalc stats_persistent stats_sample_pages
"""
_KEYWORDS = {
    "postgresql": frozenset(_POSTGRESQL.split()),
    "sqlite": frozenset(_SQLITE.split()),
    "mysql": frozenset({*MySQL.generator_class.RESERVED_KEYWORDS, *_MARIADB.split()}),
}


def is_keyword(name: str, vendor: str) -> bool:
    """Whether `name` is reserved, according to any dialect if the `vendor` is unknown."""
    if vendor in _KEYWORDS:
        return name.lower() in _KEYWORDS[vendor]
    return any(name.lower() in keywords for keywords in _KEYWORDS.values())


def requires_quotes(name: str, vendor: str) -> bool:
    is_plain = name.isascii() and name.isidentifier() and not is_keyword(name, vendor)
    return not is_plain or (vendor == "postgresql" and name != name.lower())
