"""An application's own Alembic cannot drop the store's tables."""

import psycopg
import pytest
from alembic.autogenerate import produce_migrations, render_python_code
from alembic.runtime.migration import MigrationContext
from sqlalchemy import MetaData
from sqlalchemy.exc import DBAPIError

from chamvi_store_db import create_database_store, metadata
from chamvi_store_db.migrations import drop_guard, include_name
from tests.support.operators import alembic, engine_for, operations, sql, structure, tables

ADVICE = "chamvi_store_db.migrations.include_name"


def draft(url, **options):
    """What autogenerate drafts for an application that has no models."""
    with engine_for(url).connect() as connection:
        return produce_migrations(
            MigrationContext.configure(connection, opts=options), MetaData()
        ).upgrade_ops


def test_the_stock_draft_fails_with_the_advice_and_loses_nothing(database_url):
    sql(database_url, "INSERT INTO chamvi_kv (agent, key, value) VALUES ('a', 'k', '1')")
    before = structure(database_url)
    code = render_python_code(draft(database_url))
    with pytest.raises(DBAPIError, match=ADVICE), operations(database_url) as op:
        exec(f"if True:\n    {code}", {"op": op})
    assert structure(database_url) == before
    assert sql(database_url, "SELECT key FROM chamvi_kv") == [("k",)]


def test_with_the_advice_the_draft_names_only_the_applications_tables(database_url):
    sql(database_url, "CREATE TABLE orders ()")
    assert [change.table_name for change in draft(database_url, include_name=include_name).ops] == ["orders"]


def assert_guarded(url):
    assert tables(url) > set(metadata.tables)
    for table in tables(url):
        with pytest.raises(psycopg.errors.DependentObjectsStillExist, match=ADVICE):
            sql(url, f"DROP TABLE {table}")


@pytest.mark.parametrize("choice", ["--table=chamvi_*", "--schema=public"])
def test_every_table_is_guarded_after_a_dump_and_a_restore(postgres, database_url, empty_url, choice):
    source, target = (url.replace("+psycopg", "") for url in (database_url, empty_url))
    dump = postgres.folder / "store.dump"
    postgres.run("pg_dump", "--format=custom", choice, f"--file={dump}", source)
    for _ in ("into an empty database", "over the store"):
        postgres.run("pg_restore", "--clean", "--if-exists", f"--dbname={target}", dump)
    assert_guarded(empty_url)
    store = create_database_store(engine_for(empty_url))
    assert store.queue.submit("support", concurrency_key="k").created


def test_the_guard_shows_nothing_and_lets_a_later_revision_work(database_url):
    sql(database_url, "INSERT INTO chamvi_kv (agent, key, value) VALUES ('a', 'k', '1')")
    [(view,)] = sql(database_url, "SELECT quote_ident(viewname) FROM pg_views WHERE schemaname = 'public'")
    assert sql(database_url, f"SELECT count(*) FROM {view}") == [(0,)]
    alembic("-x", f"url={database_url}", "check")
    with operations(database_url) as op:
        op.execute("ALTER TABLE chamvi_kv ALTER key TYPE text, DROP value; TRUNCATE chamvi_kv")
        drop_guard.drop(op)
        op.drop_table("chamvi_kv")
    assert "chamvi_kv" not in tables(database_url)
