"""Each vendor's catalog query. It returns a name, a kind and a detail for each of `{names}`.

- `table`: a relation of any kind.
- `view`: a view, a foreign table or a row security policy, with its definition.
- `hidden`: a view whose definition the user may not read.
- `trigger`: a table with a trigger or a rule.
- `child`: a table whose writes can change the table in the detail.
- `builtin`: a function that reads no table.
- `function`: one that is declared to have no side effects, with its definition.
- `unsafe`: any other function.
"""

# Language 12 is `internal`, and 13 is C.
_POSTGRESQL = """
WITH relation AS (
    SELECT oid, lower(relname) AS name, relkind FROM pg_class WHERE lower(relname) IN ({names})
    AND relnamespace NOT IN ('pg_catalog'::regnamespace, 'information_schema'::regnamespace)
), link (parent, child) AS (
    SELECT confrelid, conrelid FROM pg_constraint
    WHERE confdeltype IN ('c', 'n', 'd') OR confupdtype IN ('c', 'n', 'd')
    UNION ALL SELECT inhparent, inhrelid FROM pg_inherits
    UNION ALL SELECT inhrelid, inhparent FROM pg_inherits
)
SELECT name, 'table', '' FROM relation
UNION SELECT name, 'view', pg_get_viewdef(oid) FROM relation WHERE relkind IN ('v', 'f')
UNION SELECT name, 'view', pg_get_expr(polqual, polrelid)
    FROM relation JOIN pg_policy ON polrelid = relation.oid
UNION SELECT name, 'trigger', '' FROM relation
    WHERE oid IN (SELECT tgrelid FROM pg_trigger WHERE NOT tgisinternal)
    OR oid IN (SELECT ev_class FROM pg_rewrite)
UNION SELECT name, 'child', lower(relname)
    FROM relation JOIN link ON parent = relation.oid JOIN pg_class ON pg_class.oid = child
UNION SELECT lower(proname), CASE
        WHEN provolatile = 'v' THEN CASE WHEN prolang IN (12, 13) AND proname ~ (
            '^(random(_normal)?|clock_timestamp|timeofday|gen_random_(uuid|bytes)|uuidv[47]'
            '|uuid_generate_v[14]|array_(sample|shuffle)|bernoulli|system|currval|lastval'
            '|set_config|pg_sleep|pg_is_in_recovery|pg_[a-z_]+_size)$'
        ) THEN 'builtin' ELSE 'unsafe' END
        WHEN pronamespace = 'pg_catalog'::regnamespace THEN 'builtin'
        WHEN provolatile = 'i' AND prolang IN (12, 13) THEN 'builtin'
        ELSE 'function'
    END, CASE WHEN prosrc = '' THEN pg_get_functiondef(oid) ELSE prosrc END
    FROM pg_proc WHERE lower(proname) IN ({names})
"""
# Only MariaDB lists its built-in functions.
_MYSQL = """
SELECT LOWER(table_name), 'table', '' FROM information_schema.tables
    WHERE LOWER(table_name) IN ({names})
UNION SELECT LOWER(table_name), IF(view_definition = '', 'hidden', 'view'), view_definition
    FROM information_schema.views WHERE LOWER(table_name) IN ({names}) AND table_schema <> 'sys'
UNION SELECT LOWER(event_object_table), 'trigger', '' FROM information_schema.triggers
    WHERE LOWER(event_object_table) IN ({names})
UNION SELECT LOWER(referenced_table_name), 'child', LOWER(table_name)
    FROM information_schema.referential_constraints WHERE LOWER(referenced_table_name) IN ({names})
    AND CONCAT(update_rule, delete_rule) REGEXP 'CASCADE|SET'
UNION SELECT LOWER(routine_name), IF(
        sql_data_access IN ('NO SQL', 'READS SQL DATA')
        OR sql_data_access = 'CONTAINS SQL' AND is_deterministic = 'YES', 'function', 'unsafe'
    ), routine_definition FROM information_schema.routines
    WHERE routine_type = 'FUNCTION' AND LOWER(routine_name) IN ({names})
/*M!100603 UNION SELECT LOWER(`function`), 'builtin', '' FROM information_schema.sql_functions
    WHERE LOWER(`function`) IN ({names}) */
"""
_SQLITE = """
SELECT * FROM (
    SELECT lower(tbl_name) AS name, type, '' FROM sqlite_master
    UNION SELECT 'pragma_table_info', 'table', ''
    UNION SELECT lower(name), 'view', '' FROM sqlite_master WHERE sql LIKE 'CREATE VIRTUAL %'
    UNION SELECT lower(link."table"), 'child', lower(child.name)
        FROM sqlite_master AS child, pragma_foreign_key_list(child.name) AS link
        WHERE on_update || on_delete LIKE '%CASCADE%' OR on_update || on_delete LIKE '%SET%'
    UNION SELECT name, 'builtin', '' FROM pragma_function_list WHERE builtin
) WHERE name IN ({names})
"""
CATALOG_QUERIES = {"postgresql": _POSTGRESQL, "mysql": _MYSQL, "sqlite": _SQLITE}
