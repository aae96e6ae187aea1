"""The one path by which `migrate_store`, `alembic` and `chamvi-store` change the schema.

Alembic's `op` and `context` are process-wide, so nothing here uses them: each revision is handed its own
`Operations`. Threads and tasks therefore need no lock but the database's.
"""

import io
import logging
from functools import cache
from pathlib import Path
from typing import Any

from alembic.operations import Operations
from alembic.runtime.migration import MigrationContext, MigrationStep
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, func, quoted_name, select, table, text
from sqlalchemy.schema import CreateSchema

from chamvi_store_db.errors import SchemaError, quoted
from chamvi_store_db.migrations import MIGRATION_LOCK_NAME, VERSION_TABLE
from chamvi_store_db.migrations.catalog import NOT_UTF8, SchemaState, schema_state

log = logging.getLogger("chamvi_store_db.migrations")

OFFLINE: dict[str, Any] = {"dialect_name": "postgresql", "dialect_opts": {"paramstyle": "named"}}
_LOCK_KEY = func.hashtextextended(MIGRATION_LOCK_NAME, 0)
# Only PostgreSQL 17 and later have the second setting.
_NO_TIMEOUTS = text(
    "SELECT set_config(name, '0', true) FROM pg_catalog.pg_settings"
    " WHERE name IN ('statement_timeout', 'transaction_timeout')"
)
# A policy that would hide rows from a revision fails it instead.
_ALL_ROWS = text("SET LOCAL row_security = off")


@cache
def _scripts() -> ScriptDirectory:
    scripts = ScriptDirectory(str(Path(__file__).parent))
    scripts.get_heads()  # loads the revisions before other threads can see the object
    return scripts


@cache
def history() -> tuple[str, ...]:
    """The ids of this release's revisions, oldest first."""
    return tuple(script.revision for script in _scripts().walk_revisions())[::-1]


def pending(found: SchemaState) -> list[str]:
    """Nothing for a revision that this release does not know: a newer release made it."""
    known = [None, *history()]
    return list(history()[known.index(found.revision) :]) if found.revision in known else []


def prepare_upgrade(connection: Connection, schema: str | None) -> list[str]:
    """The pending revisions. If there are any, the transaction holds the lock and has entered the schema."""
    found = schema_state(connection, schema)
    if pending(found):  # a current schema needs neither the lock nor the right to change it
        found = lock(connection, schema)
    if found.revision not in (None, *history()):
        log.warning("a newer release has migrated the store to revision %r: leaving it alone", found.revision)
    if pending(found):
        found.refuse_foreign()
        enter(connection, found.schema)
    return pending(found)


def lock(connection: Connection, schema: str | None) -> SchemaState:
    """Take the migration lock until the transaction ends, and look at the schema under it."""
    encoding = connection.scalar(select(func.current_setting("server_encoding")))
    if encoding != "UTF8":
        raise SchemaError(NOT_UTF8.format(encoding))
    # Timeouts that suit the application's queries would fail a boot during another replica's migration.
    connection.execute(_NO_TIMEOUTS)
    if not connection.scalar(select(func.pg_try_advisory_xact_lock(_LOCK_KEY))):
        log.info("waiting for the migration lock, which another session holds")
        lock_timeout = connection.scalar(select(func.current_setting("lock_timeout")))
        connection.execute(text("SET LOCAL lock_timeout = 0"))
        connection.execute(select(func.pg_advisory_xact_lock(_LOCK_KEY)))
        connection.execute(select(func.set_config("lock_timeout", lock_timeout, True)))
    found = schema_state(connection, schema)
    connection.execute(_ALL_ROWS)
    return found


def enter(connection: Connection, schema: str | None, *, create: bool = True) -> None:
    """Point this transaction at `schema`, since revisions name none."""
    if schema is None:
        return
    # IF NOT EXISTS would need the right to create schemas even when this one exists.
    exists = text("SELECT true FROM pg_catalog.pg_namespace WHERE nspname = :schema")
    if create and not connection.scalar(exists, {"schema": schema}):
        connection.execute(CreateSchema(quoted_name(schema, quote=True)))
    connection.execute(select(_search_path(schema)))
    if create and connection.scalar(select(func.current_schema())) != schema:
        raise SchemaError(
            f"this role cannot use the schema {quoted(schema)}: grant it USAGE and CREATE there"
        )


def enter_offline(context: MigrationContext, schema: str | None) -> None:
    """What `lock` and `enter` do, for a script."""
    context.execute(_NO_TIMEOUTS)
    context.execute(select(func.pg_advisory_xact_lock(_LOCK_KEY)))
    context.execute(_ALL_ROWS)
    if schema is not None:
        context.execute(CreateSchema(quoted_name(schema, quote=True), if_not_exists=True))
        context.execute(select(_search_path(schema)))


def apply(connection: Connection, revisions: list[str]) -> None:
    run(MigrationContext.configure(connection, opts=_options(revisions)))


def script(schema: str | None) -> str:
    """The SQL that takes an empty schema to the newest revision."""
    output = io.StringIO()
    offline = {"as_sql": True, "literal_binds": True, "output_buffer": output}
    context = MigrationContext.configure(**OFFLINE, opts=_options(list(history())) | offline)
    with context.begin_transaction():
        enter_offline(context, schema)
        run(context)
    return output.getvalue()


def run(context: MigrationContext) -> None:
    context.run_migrations(op=Operations(context))


def refuse_data_loss(op: Operations, tables: list[str]) -> None:
    """For a `downgrade` that drops these tables or their columns."""
    context = op.get_context()
    if context.opts.get("drop_data"):
        return
    if not context.as_sql:
        op.execute(f"LOCK TABLE {', '.join(tables)}")  # or a row could arrive between the look and the drop
        tables = [
            name for name in tables if op.get_bind().scalar(select(1).select_from(table(name)).limit(1))
        ]
    if tables:
        raise SchemaError(
            f"this downgrade would drop the data in {tables[0]}: add `-x drop_data=true` to allow it"
        )


def _search_path(schema: str) -> Any:
    return func.set_config("search_path", func.quote_ident(schema), True)


def _options(revisions: list[str]) -> dict[str, Any]:
    scripts = _scripts()
    steps = [
        MigrationStep.upgrade_from_script(scripts.revision_map, scripts.get_revision(id)) for id in revisions
    ]
    return {"version_table": VERSION_TABLE, "fn": lambda heads, context: steps}
