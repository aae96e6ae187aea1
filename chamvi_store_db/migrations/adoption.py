"""Takes over a database of the TypeScript package `@chamvi/store-db` 0.4 or 0.5.

Its tables are renamed, the baseline revision makes ours, and the rows are copied. So the result is a fresh
install by construction. Columns come from the catalog and not from the models, which later revisions change.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from alembic.operations import Operations
from alembic.runtime.migration import MigrationContext
from sqlalchemy import Connection, Engine, text

from chamvi_store_db import limits
from chamvi_store_db.errors import SchemaError
from chamvi_store_db.migrations import VERSION_TABLE, catalog, rights, runner, typescript
from chamvi_store_db.migrations.typescript import TABLES
from chamvi_store_db.rows import document_index

# The columns that are not plain copies, as SQL over the old row `o`.
_DERIVED = {
    "chamvi_runs": {
        "trigger": """(o.trigger || jsonb_strip_nulls(jsonb_build_object(
            'channel', coalesce(o.trigger->>'channel', o.trigger->>'source'),
            'address', coalesce(o.trigger->>'address', o.trigger->>'thread'))))::json""",
        "available_at": "CASE WHEN o.status = 'waiting' THEN (o.waiting->>'expiresAt')::timestamptz END",
        "answer": "NULL",
        "attempts": "0",
        # `resume` takes no longer id, so such a wait can only time out.
        "approval_id": "CASE WHEN length(o.waiting->>'approvalId') <= 255 THEN o.waiting->>'approvalId' END",
        "holds_key": "false",
        "in_backlog": "coalesce(line.place > 8, false)",
    },
    "chamvi_checkpoints": {
        "epoch": "0",
        "message_count": "jsonb_array_length(o.messages)",
        "size": "octet_length(o.messages::text) - 1",
        "digest": "sha256(convert_to(left(o.messages::text, -1), 'UTF8'))",
    },
    "chamvi_idempotency_keys": {
        "digest": r"sha256(convert_to(o.scope, 'UTF8') || decode('00', 'hex') || convert_to(o.key, 'UTF8'))"
    },
    "chamvi_effects": {"run_id": "NULL"},
    "chamvi_conversations": {
        "item_count": "(SELECT count(*) FROM old_chamvi_conversation_items i WHERE i.scope_id = o.id)"
    },
}
_JOINS = {
    "chamvi_runs": """LEFT JOIN (
        SELECT id, row_number() OVER (PARTITION BY agent, concurrency_key ORDER BY created_at, id) AS place
        FROM old_chamvi_runs WHERE status = 'queued' AND concurrency_key IS NOT NULL) line USING (id)"""
}
_DOCUMENTS_A_BATCH = 100

# Each query below returns statements. The server quotes the names in them.
# This one frees the names that ours will take: of sequences, and on PostgreSQL 18 of NOT NULL constraints.
_MAKE_WAY = """
    SELECT format('ALTER TABLE %s RENAME CONSTRAINT %I TO %I', conrelid::regclass, conname, 'old_' || oid)
    FROM pg_constraint WHERE contype = 'n' AND conrelid = ANY (CAST(:tables AS regclass[]))
    UNION ALL
    SELECT format('ALTER SEQUENCE %s RENAME TO %I', objid::regclass, 'old_' || objid)
    FROM pg_depend JOIN pg_sequence ON classid = 'pg_class'::regclass AND objid = seqrelid
    WHERE refclassid = 'pg_class'::regclass AND refobjid = ANY (CAST(:tables AS regclass[]))"""
_FOREIGN_KEYS = """
    SELECT format('ALTER TABLE %s DROP CONSTRAINT %I', conrelid::regclass, conname) AS drop,
           format('ALTER TABLE %s ADD CONSTRAINT %I %s', conrelid::regclass, conname,
                  pg_get_constraintdef(oid)) AS add,
           conrelid::regclass::text AS child, confrelid::regclass::text AS parent
    FROM pg_constraint
    WHERE contype = 'f' AND conparentid = 0 AND confrelid = ANY (CAST(:tables AS regclass[]))"""


@dataclass(frozen=True)
class Adoption:
    rows: dict[str, int]
    """The rows taken over, by table."""
    orphan_steps: int
    orphan_checkpoints: int
    dropped_indexes: list[str]
    """The definitions of indexes that someone had added to the old tables."""


def adopt(
    engine: Engine, schema: str | None = None, progress: Callable[[str], object] = lambda stage: None
) -> Adoption | None:
    """Convert the tables in one transaction. `None` if they are already ours.

    `progress` is called with a description of each stage.
    """
    with catalog.transaction(engine) as connection:
        found = runner.lock(connection, limits.schema_name(schema))
        if found.revision is not None:
            return None
        found.refuse_unversioned()
        if not found.foreign:
            raise SchemaError("there are no chamvi_* tables to adopt here: run `chamvi-store migrate`")
        runner.enter(connection, found.schema)
        typescript.check_version(connection)
        # This waits for replicas that are still writing. What they send later meets the new tables.
        _run(connection, f"LOCK TABLE {', '.join(TABLES)}")
        typescript.check_unattached(connection)
        report = _convert(connection, progress)
        typescript.forget_migrations(connection)
        runner.apply(connection, list(runner.history()[1:]))
        return report


def _convert(connection: Connection, progress: Callable[[str], object]) -> Adoption:
    dropped_indexes = typescript.added_indexes(connection)
    keys = [key for key in _detach_foreign_keys(connection) if key.child not in TABLES]  # the application's
    _run_generated(connection, _MAKE_WAY, tables=TABLES)
    for table in TABLES:
        _run(connection, f"ALTER TABLE {table} RENAME TO old_{table}")
    runner.apply(connection, list(runner.history()[:1]))
    keys += _detach_foreign_keys(connection)  # runs and conversations refer to each other

    columns = {table: _copied_columns(connection, table) for table in TABLES}
    rows = {}
    for table in TABLES:
        progress(f"Copying {table} ({TABLES.index(table) + 1} of {len(TABLES)})")
        rows[table] = _copy(connection, table, columns[table])
    _run(
        connection,
        "INSERT INTO chamvi_checkpoint_messages (run_id, epoch, position, messages)"
        " SELECT run_id, 0, 0, messages::json FROM old_chamvi_checkpoints",
    )
    heirs = {table: table for table in TABLES}
    heirs |= {"chamvi_checkpoint_messages": "chamvi_checkpoints", VERSION_TABLE: "chamvi_runs"}
    op = Operations(MigrationContext.configure(connection))
    for new, old in heirs.items():
        rights.inherit(op, f"old_{old}", new, read_only=new == VERSION_TABLE)
    _run(connection, f"DROP TABLE {', '.join(f'old_{table}' for table in TABLES)}")
    _run(connection, f"ANALYZE {', '.join(heirs)}")

    progress("Checking foreign keys")
    orphans = {table: _count_orphans(connection, table) for table in ("chamvi_steps", "chamvi_checkpoints")}
    for key in keys:
        tolerant = key.parent == "chamvi_runs" and orphans.get(key.child)
        _run(connection, f"{key.add} NOT VALID" if tolerant else key.add)
    return Adoption(rows, orphans["chamvi_steps"], orphans["chamvi_checkpoints"], dropped_indexes)


def _copied_columns(connection: Connection, table: str) -> dict[str, str]:
    """Each column of the new table, with the SQL for its value. Refuses to leave an old one behind."""
    old, new = typescript.columns(connection, f"old_{table}"), typescript.columns(connection, table)
    copied = {}
    for name in new.keys() & old.keys():
        kind, required = new[name]
        copied[name] = f"o.{name}"
        if kind == "json":  # None is JSON null in a required column, and NULL in an optional one
            copied[name] = f"{'coalesce' if required else 'nullif'}(o.{name}, 'null')::json"
    copied |= _DERIVED.get(table, {})
    elsewhere = {"chamvi_checkpoints": {"messages"}, "chamvi_docs": {"fields", "field_names"}}
    if odd := (old.keys() | new.keys()) - copied.keys() - elsewhere.get(table, set()):
        raise SchemaError(
            f"{table} differs from what 0.4 and 0.5 create, in the columns {sorted(odd)}:"
            " move added columns to a table of your own, then adopt"
        )
    return copied


def _copy(connection: Connection, table: str, columns: dict[str, str]) -> int:
    if table == "chamvi_docs":
        return _copy_documents(connection)
    count = _run(
        connection,
        f"INSERT INTO {table} ({', '.join(columns)})"
        f" SELECT {', '.join(columns.values())} FROM old_{table} o {_JOINS.get(table, '')}",
    ).rowcount
    if "seq" in columns:
        _run(connection, f"SELECT setval(pg_get_serial_sequence('{table}', 'seq'), max(seq)) FROM {table}")
    return int(count)


def _copy_documents(connection: Connection) -> int:
    """The only rows that pass through the client, which alone knows their digests."""
    read = text("SELECT agent, collection, id, doc::text FROM old_chamvi_docs")
    write = text(
        "INSERT INTO chamvi_docs (agent, collection, id, doc, fields, field_names)"
        " VALUES (:agent, :collection, :id, CAST(:doc AS json), :fields, :field_names)"
    )
    count = 0
    with connection.execute(read, execution_options={"yield_per": _DOCUMENTS_A_BATCH}) as result:
        for batch in result.mappings().partitions(_DOCUMENTS_A_BATCH):
            rows = [dict(row) for row in batch]
            for row in rows:
                row["fields"], row["field_names"] = document_index.index(
                    row["agent"], row["collection"], row["doc"]
                )
            connection.execute(write, rows)
            count += len(rows)
    return count


def _count_orphans(connection: Connection, table: str) -> int:
    query = (
        f"SELECT count(*) FROM {table} c WHERE NOT EXISTS (SELECT FROM chamvi_runs r WHERE r.id = c.run_id)"
    )
    return int(_run(connection, query).scalar_one())


def _detach_foreign_keys(connection: Connection) -> list[Any]:
    keys = list(connection.execute(text(_FOREIGN_KEYS), {"tables": TABLES}))
    for key in keys:
        _run(connection, key.drop)
    return keys


def _run_generated(connection: Connection, query: str, **parameters: object) -> None:
    for statement in connection.scalars(text(query), parameters).all():
        _run(connection, statement)


def _run(connection: Connection, statement: str) -> Any:
    """Run SQL as it is: a "%" or ":" in a name is not a parameter."""
    return connection.exec_driver_sql(
        statement, execution_options={"no_parameters": True, "preserve_rowcount": True}
    )
