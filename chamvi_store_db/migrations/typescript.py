"""What the TypeScript package leaves in a database, and whether that can be adopted."""

from sqlalchemy import Connection, text

from chamvi_store_db.errors import SchemaError

TABLES = [
    "chamvi_runs",
    "chamvi_steps",
    "chamvi_checkpoints",
    "chamvi_idempotency_keys",
    "chamvi_locks",
    "chamvi_effects",
    "chamvi_kv",
    "chamvi_docs",
    "chamvi_artifacts",
    "chamvi_agent_revisions",
    "chamvi_conversations",
    "chamvi_conversation_items",
    "chamvi_conversation_notes",
    "chamvi_conversation_operations",
]
MIGRATIONS = [
    "Init1792195200000",
    "Artifacts1792368000000",
    "IdempotencyScope1792454400000",
    "KvKeyCollation1792540800000",
    "AgentRevisions1792627200000",
    "ConversationsRunTaint1792713600000",
]
_OTHER_VERSIONS = {
    "UuidBaseline1794096000000": "0.8 or later",
    "RunLineage1792800000000": "0.6 or 0.7",
    "Conversations1792713600000": "a development build before 0.4",
    "RunTaint1792800000000": "a development build before 0.4",
}
# What would vanish with the old tables, or keep them from being dropped.
_ATTACHED = """
    SELECT DISTINCT pg_describe_object(classid, objid, 0) FROM pg_depend
    WHERE refclassid = 'pg_class'::regclass AND refobjid = ANY (CAST(:tables AS regclass[]))
      AND classid = ANY ('{pg_rewrite, pg_trigger, pg_policy, pg_publication_rel, pg_proc}'::regclass[])
    UNION
    SELECT pg_describe_object(tableoid, oid, 0) FROM pg_constraint
    WHERE conrelid = ANY (CAST(:tables AS regclass[])) AND contype <> 'n' AND conname !~ '^(PK|FK)_[0-9a-f]+$'
    UNION
    SELECT 'row security on ' || relname FROM pg_class
    WHERE oid = ANY (CAST(:tables AS regclass[])) AND relrowsecurity
    ORDER BY 1"""
_ADDED_INDEXES = """
    SELECT pg_get_indexdef(indexrelid) FROM pg_index JOIN pg_class ON oid = indexrelid
    WHERE indrelid = ANY (CAST(:tables AS regclass[]))
      AND relname !~ '^(PK|IDX)_([0-9a-f]+|chamvi_docs_doc_gin)$'
    ORDER BY relname"""
_COLUMNS = """
    SELECT attname::text, atttypid::regtype::text, attnotnull FROM pg_attribute
    WHERE attrelid = to_regclass(:table) AND attnum > 0 AND NOT attisdropped"""


def check_version(connection: Connection) -> None:
    if "name" not in columns(connection, "migrations"):
        raise SchemaError(
            "the chamvi_* tables have no TypeORM `migrations` table beside them, so their version is unknown:"
            " restore that table, then adopt"
        )
    applied = set(connection.scalars(text("SELECT name FROM migrations")))
    for name, version in _OTHER_VERSIONS.items():
        if name in applied:
            raise SchemaError(
                f"this database is from @chamvi/store-db {version} (migration {name}):"
                " only those of 0.4 and 0.5 can be adopted"
            )
    if missing := [name for name in MIGRATIONS if name not in applied]:
        raise SchemaError(
            f"this database lacks the migration {missing[0]}: upgrade it with @chamvi/store-db 0.5 first"
        )


def check_unattached(connection: Connection) -> None:
    if attached := connection.scalars(text(_ATTACHED), {"tables": TABLES}).all():
        raise SchemaError(
            f"adoption replaces the chamvi_* tables, and would lose: {'; '.join(attached)}."
            " Drop these first, and create them again afterwards"
        )


def added_indexes(connection: Connection) -> list[str]:
    return list(connection.scalars(text(_ADDED_INDEXES), {"tables": TABLES}))


def columns(connection: Connection, table: str) -> dict[str, tuple[str, bool]]:
    """Each column's type, and whether it is required."""
    rows = connection.execute(text(_COLUMNS), {"table": table})
    return {name: (kind, required) for name, kind, required in rows}


def forget_migrations(connection: Connection) -> None:
    """Then a TypeScript replica fails at boot, on its first migration, and a newer one alters nothing."""
    connection.execute(text("DELETE FROM migrations WHERE name = ANY (:names)"), {"names": MIGRATIONS})
