"""Bringing a database up to date. Alembic is imported only when one of these functions is called."""

from sqlalchemy import Engine

from chamvi_store_db import limits
from chamvi_store_db.engine import check_engine

MIGRATION_LOCK_NAME = "chamvi:migrations"
VERSION_TABLE = "chamvi_alembic_version"


def migrate_store(engine: Engine, *, schema: str | None = None) -> list[str]:
    """Apply the pending revisions and return their ids. Safe to call on every boot of every replica.

    Creates `schema` if it is missing. Raises `SchemaError`, with nothing changed, for a database that is
    not UTF8, that holds the tables of the TypeScript package, or whose version row is missing.
    """
    return migrate(check_engine(engine, is_async=False), schema)


def pending_migrations(engine: Engine, *, schema: str | None = None) -> list[str]:
    """The ids of the revisions that `migrate_store` would apply. Writes nothing."""
    return pending(check_engine(engine, is_async=False), schema)


def include_name(name: str | None, kind: str, parent_names: object) -> bool:
    """For `context.configure(include_name=...)` in an application's own Alembic environment.

    It hides the store's tables, which autogenerate would otherwise offer to drop.
    """
    return not (kind == "table" and name is not None and name.startswith("chamvi_"))


def migrate(engine: Engine, schema: str | None) -> list[str]:
    """`migrate_store` for an engine that is already checked, which may be the sync side of an async one."""
    from chamvi_store_db.migrations import catalog, runner

    schema = limits.schema_name(schema)
    with catalog.transaction(engine) as connection:
        revisions = runner.prepare_upgrade(connection, schema)
        if revisions:
            runner.apply(connection, revisions)
    return revisions


def pending(engine: Engine, schema: str | None) -> list[str]:
    """`pending_migrations` for an engine that is already checked."""
    from chamvi_store_db.migrations import catalog, runner

    schema = limits.schema_name(schema)
    with catalog.transaction(engine) as connection:
        found = catalog.schema_state(connection, schema)
    found.refuse_unversioned()
    return runner.pending(found)
