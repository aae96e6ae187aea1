"""The engine and the store that a command works on."""

from typing import TYPE_CHECKING

import click

import chamvi_store_db as api

if TYPE_CHECKING:
    from sqlalchemy import Engine

    from chamvi_store_db.migrations.catalog import SchemaState


def connect(url: str | None) -> "Engine":
    if url is None:
        raise click.UsageError("no database was named: set DATABASE_URL or pass --url")
    # With nothing prepared, every pooler works.
    engine = api.create_store_engine(url, connect_args={"prepare_threshold": None})
    click.get_current_context().call_on_close(engine.dispose)
    return engine


def open_store(url: str | None, schema: str | None) -> "api.DatabaseStore":
    engine = migrated(url, schema)
    return api.create_database_store(engine, schema=schema)


def schema_state(engine: "Engine", schema: str | None) -> "SchemaState":
    from chamvi_store_db.migrations import catalog

    with catalog.transaction(engine) as connection:
        found = catalog.schema_state(connection, schema)
    found.refuse_foreign()
    return found


def migrated(url: str | None, schema: str | None) -> "Engine":
    engine = connect(url)
    if schema_state(engine, schema).revision is None:
        where = "this database" if schema is None else f"the schema {schema!r}"
        raise api.SchemaError(f"{where} is not migrated: run `chamvi-store migrate`, or check --schema")
    return engine
