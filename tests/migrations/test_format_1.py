"""What version 0.1.0 stored opens whole, and its unfinished work goes on as it would have."""

import asyncio

import pytest
from sqlalchemy import NullPool

import chamvi_store_db as api
import chamvi_store_db.asyncio as aio
from chamvi_store_db.migrations import runner
from chamvi_store_db.testing import ManualClock
from tests.migrations import format_1
from tests.migrations.format_1 import scenario
from tests.support.operators import engine_for, role_url, sql, structure, tables
from tests.support.pgbouncer import PROGRAM, pgbouncer

NEWER = list(runner.history()[1:])


@pytest.fixture
def old_url(empty_url):
    return format_1.build(empty_url)


@pytest.fixture
def clock():
    return ManualClock(scenario.NOW)


@pytest.fixture
def open_store(clock):
    engines = []

    def boot(url, schema=None):
        engines.append(api.create_store_engine(url))
        api.migrate_store(engines[-1], schema=schema)
        return api.create_database_store(engines[-1], clock=clock, schema=schema)

    yield boot
    for engine in engines:
        engine.dispose()


def assert_whole(store, clock):
    assert scenario.readings(store) == format_1.recorded("readings.txt")
    assert scenario.orders(store, clock) == format_1.recorded("orders.txt")


def test_the_dump_has_rows_in_every_table_and_a_backlog(old_url):
    assert all(sql(old_url, f"SELECT FROM {table}") for table in tables(old_url))
    assert sql(old_url, "SELECT bool_or(in_backlog), bool_or(holds_key) FROM chamvi_runs") == [(True, True)]


def test_it_reads_back_whole_and_its_runs_finish_in_their_old_order(old_url, database_url, open_store, clock):
    assert api.migrate_store(engine_for(old_url)) == NEWER
    assert structure(old_url) == structure(database_url)
    assert_whole(open_store(old_url), clock)


def test_so_it_does_in_a_named_schema_from_an_async_engine_that_has_its_own_ways(
    empty_url, open_store, clock
):
    engine = aio.create_store_engine(
        format_1.build(empty_url, "Tenant-A"),
        poolclass=NullPool,
        json_deserializer=lambda text: "not what was stored",
        execution_options={"stream_results": True},
        connect_args={"options": "-c timezone=Asia/Kolkata -c default_transaction_isolation=serializable"},
    )
    assert asyncio.run(aio.migrate_store(engine, schema="Tenant-A")) == NEWER
    assert_whole(open_store(empty_url, "Tenant-A"), clock)


@pytest.mark.skipif(not PROGRAM, reason="pgbouncer is not installed")
def test_so_it_does_after_a_migration_through_pgbouncer(postgres, old_url, open_store, clock):
    with pgbouncer(postgres, old_url) as pooled:
        assert api.migrate_store(engine_for(pooled)) == NEWER
    assert_whole(open_store(old_url), clock)


@pytest.mark.parametrize("role", ["granted before", "granted afterwards", "owner"])
def test_the_services_role_can_go_on(postgres, old_url, open_store, clock, role):
    grants = ["GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {}"]
    if role == "owner":
        grants = [f"ALTER TABLE {table} OWNER TO {{}}" for table in tables(old_url)]
    if role == "granted afterwards":
        api.migrate_store(engine_for(old_url))
    service = role_url(postgres, old_url, *grants)
    api.migrate_store(engine_for(old_url))
    store = open_store(service)
    assert_whole(store, clock)
    store.queue.enqueue(scenario.run("new", "plain", concurrency_key="k"))
    assert scenario.drain(store, "plain") == ["new"]


def test_a_run_from_a_clock_that_was_fast_does_not_wait_for_its_date(old_url, open_store, clock):
    clock.advance(scenario.LATER - scenario.NOW)
    assert scenario.drain(open_store(old_url), "skewed") == ["from-a-fast-clock"]
