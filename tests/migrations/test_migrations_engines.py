"""Migrations on engines and servers as applications set them up."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import NullPool, event, text
from sqlalchemy.exc import DBAPIError

import chamvi_store_db.asyncio as aio
from chamvi_store_db import create_store_engine, migrate_store, pending_migrations
from chamvi_store_db.migrations import runner
from tests.support.operators import engine_for, migration_lock, sql, tables, wait_for_waiters, wait_until

ALL = list(runner.history())
OTHERS = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"


def listen(engine, hook, statement):
    def run(connection, *_):
        connection.cursor().execute(statement)

    event.listen(engine, hook, run)
    return engine


@pytest.mark.parametrize(
    ("hook", "statement", "isolation"),
    [
        ("connect", "SET search_path = mine", "READ COMMITTED"),
        ("checkout", "SET search_path = mine", "AUTOCOMMIT"),
        ("checkout", "SELECT set_config('search_path', 'mine', false)", "SERIALIZABLE"),
        ("checkout", "SET LOCAL search_path = mine", "READ COMMITTED"),
    ],
)
def test_what_a_pool_listener_sets_applies_and_waiters_see_the_winners_work(
    empty_url, hook, statement, isolation
):
    sql(empty_url, "CREATE SCHEMA mine")
    engine = listen(engine_for(empty_url, isolation_level=isolation), hook, statement)
    assert pending_migrations(engine) == ALL
    with ThreadPoolExecutor() as pool, migration_lock(empty_url):
        results = [pool.submit(migrate_store, engine) for _ in range(2)]
        wait_for_waiters(empty_url, 2)
    assert sorted(result.result() for result in results) == [[], ALL]
    assert "chamvi_runs" in tables(empty_url, "mine") - tables(empty_url)


def test_a_listener_on_an_async_engine_applies(empty_url):
    sql(empty_url, "CREATE SCHEMA mine")
    engine = aio.create_store_engine(empty_url, poolclass=NullPool)
    listen(engine.sync_engine, "checkout", "SET search_path = mine")
    assert asyncio.run(aio.migrate_store(engine)) == ALL
    assert "chamvi_runs" in tables(empty_url, "mine")


def test_a_begin_listener_applies(empty_url):
    sql(empty_url, "CREATE SCHEMA mine")
    engine = engine_for(empty_url)
    event.listen(engine, "begin", lambda begun: begun.exec_driver_sql("SET LOCAL search_path = mine"))
    assert migrate_store(engine) == ALL
    assert "chamvi_runs" in tables(empty_url, "mine")


def test_a_failure_in_a_listeners_transaction_changes_nothing(empty_url):
    sql(empty_url, "CREATE TABLE chamvi_conversation_notes ()")
    with pytest.raises(DBAPIError, match="already exists"):
        migrate_store(listen(engine_for(empty_url), "checkout", "SELECT 1"))
    assert tables(empty_url) == {"chamvi_conversation_notes"}


@pytest.mark.parametrize("option", [{"stream_results": True}, {"yield_per": 10}])
def test_an_engine_that_streams_results_migrates(empty_url, option):
    assert migrate_store(engine_for(empty_url).execution_options(**option), schema="a") == ALL


def test_a_read_only_engine_boots_on_a_current_schema_and_changes_none(database_url):
    engine = engine_for(database_url).execution_options(postgresql_readonly=True)
    assert migrate_store(engine) == []
    assert pending_migrations(engine, schema="new") == ALL
    with pytest.raises(DBAPIError, match="read-only"):
        migrate_store(engine, schema="new")
    assert not tables(database_url, "new")


def close_connections(url):
    assert sql(url, f"SELECT pg_terminate_backend(pid) {OTHERS}")
    wait_until(lambda: not sql(url, f"SELECT {OTHERS}"))


@pytest.mark.parametrize("call", [migrate_store, pending_migrations])
def test_connections_that_the_server_closed_are_replaced(empty_url, call):
    engine = create_store_engine(empty_url)
    with engine.connect(), engine.connect(), engine.connect():
        pass
    close_connections(empty_url)
    assert call(engine) == ALL
    engine.dispose()


def test_an_async_connection_that_the_server_closed_is_replaced(empty_url):
    async def boot():
        engine = aio.create_store_engine(empty_url)
        await aio.pending_migrations(engine)
        close_connections(empty_url)
        applied = await aio.migrate_store(engine)
        await engine.dispose()
        return applied

    assert asyncio.run(boot()) == ALL


@pytest.mark.parametrize("setting", ["statement_timeout", "transaction_timeout"])
def test_the_wait_for_the_lock_outlasts_a_timeout_which_then_applies_again(empty_url, setting):
    if not sql(empty_url, "SELECT FROM pg_settings WHERE name = %s", [setting]):
        pytest.skip(f"this server has no {setting}")
    engine = create_store_engine(empty_url, connect_args={"options": f"-c {setting}=1s"})
    with ThreadPoolExecutor() as pool, migration_lock(empty_url):
        result = pool.submit(migrate_store, engine)
        outlasted = "SELECT FROM pg_locks WHERE locktype = 'advisory' AND waitstart < now() - interval '1.1s'"
        wait_until(lambda: result.done() or sql(empty_url, outlasted))
    assert result.result() == ALL
    with engine.connect() as connection:
        assert connection.scalar(text(f"SHOW {setting}")) == "1s"
    engine.dispose()
