"""Tenants on a Citus cluster."""

import secrets
from contextlib import contextmanager

from sqlalchemy import text

import chamvi_store_db as db

DROP_LOCAL_COPY = """SELECT truncate_local_data_after_distributing_table(oid) FROM pg_class
    WHERE relnamespace = CAST(:schema AS regnamespace) AND relkind = 'r'"""


def execute(engine, statement, **params):
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        result = connection.execute(text(statement), params)
        return result.all() if result.returns_rows else None


@contextmanager
def distributed(engine, migrate=db.migrate_store):
    """The name of a new tenant's schema, which is dropped afterwards."""
    schema = f"chamvi_test_{secrets.token_hex(4)}"
    migrate(engine, schema=schema)
    try:
        execute(engine, "SELECT citus_schema_distribute(CAST(:schema AS regnamespace))", schema=schema)
        execute(engine, DROP_LOCAL_COPY, schema=schema)
        yield schema
        # Each node has a range of its own, so one number from another node would put rows out of order.
        drawn = f"SELECT count(last_value) FROM pg_sequences WHERE schemaname = '{schema}'"
        assert set(execute(engine, "SELECT result FROM run_command_on_workers(:drawn)", drawn=drawn)) == {
            ("0",)
        }
    finally:
        execute(engine, f"DROP SCHEMA {schema} CASCADE")
