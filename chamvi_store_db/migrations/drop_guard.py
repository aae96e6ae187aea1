"""A view that makes `DROP TABLE` fail on the store's tables.

An application's own Alembic autogenerate drafts the removal of each table that its models lack. PostgreSQL
refuses to drop a table that a view depends on, and its error quotes the view's name, which is the advice.
The view has no rows and names no column, so it shows nothing and lets any column be altered or dropped.

A revision that adds or drops a table calls `drop` first and `create` last.
"""

from collections.abc import Iterable

from alembic.operations import Operations

from chamvi_store_db.migrations import VERSION_TABLE, rights

# At most 63 bytes. It starts as the tables' names do, so that `pg_dump --table='chamvi_*'` takes it along.
_VIEW = '"chamvi_store_db.migrations.include_name prevents this drop"'


def create(op: Operations, tables: Iterable[str]) -> None:
    """Guard these tables and the version table."""
    guarded = ", ".join(sorted({*tables, VERSION_TABLE}))
    op.execute(f"CREATE VIEW {_VIEW} AS SELECT FROM {guarded} WHERE false")
    rights.inherit(op, "chamvi_runs", _VIEW, read_only=True)


def drop(op: Operations) -> None:
    """Lift the guard, unless an operator has already done so."""
    op.execute(f"DROP VIEW IF EXISTS {_VIEW}")
