"""What version 0.1.0 stored opens whole, and its unfinished work goes on as it would have."""

import asyncio
import io

import psycopg
import pytest
from alembic.util import CommandError
from sqlalchemy import NullPool
from sqlalchemy.exc import DBAPIError

import chamvi_store_db as api
import chamvi_store_db.asyncio as aio
from alembic import command
from chamvi_store_db.migrations import runner
from chamvi_store_db.testing import ManualClock
from tests.migrations import format_1
from tests.migrations.format_1 import scenario
from tests.support.operators import alembic_config, engine_for, role_url, sql, structure, tables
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


def test_an_old_reminder_no_longer_holds_up_its_key(old_url, open_store, clock):
    store = open_store(old_url)
    assert scenario.drain(store, "reminders") == ["after-reminder"]
    clock.advance(scenario.HOUR)
    assert scenario.drain(store, "reminders") == ["reminder"]


def test_a_new_run_arrives_after_the_old_ones_of_its_key(old_url, open_store):
    store = open_store(old_url)
    store.queue.enqueue(scenario.run("new", "lines", 999, concurrency_key=scenario.TEXT))
    order = scenario.drain(store, "lines")
    assert (len(order), order[-1]) == (17, "new")


def test_old_parents_and_options_are_known(old_url, open_store):
    store = open_store(old_url)
    assert [run.id for run in store.runs.find(parent="parent").data] == ["child", "handoff"]
    with pytest.raises(api.ValidationError, match="yes"):
        store.queue.resume("waits", "q", "no")
    assert store.queue.resume("waits", "q", "yes").answer == "yes"


def test_a_purge_spares_what_old_unfinished_runs_refer_to(old_url, open_store, clock):
    store = open_store(old_url)
    clock.advance(scenario.HOUR)
    store.retention.purge_finished(scenario.NOW + scenario.SECOND)
    left = {run.id for run in store.runs.find(agent="family", status=api.TERMINAL).data}
    assert left == {"made-attached", "made-in-wait", "made-in-option", "parent"}


def test_a_downgrade_is_refused_unless_told_and_then_keeps_what_format_1_held(old_url, open_store, clock):
    before = structure(old_url)
    api.migrate_store(engine_for(old_url))
    with pytest.raises(CommandError, match="drop_data=true"):
        command.downgrade(alembic_config(old_url), "0001")
    command.downgrade(alembic_config(old_url, "drop_data=true"), "0001")
    assert structure(old_url) == before
    assert_whole(open_store(old_url), clock)


def test_a_script_refuses_the_rows_that_only_python_can_convert(old_url):
    config = alembic_config(old_url)
    config.output_buffer = io.StringIO()
    command.upgrade(config, "0001:head", sql=True)
    with pytest.raises(psycopg.errors.RaiseException, match="chamvi-store migrate"):
        sql(old_url, config.output_buffer.getvalue())
    assert api.pending_migrations(engine_for(old_url)) == NEWER


def test_a_policy_that_hides_runs_from_the_migration_fails_it(postgres, old_url):
    owned = [f"ALTER TABLE {table} OWNER TO {{}}" for table in tables(old_url)]
    owner = role_url(postgres, old_url, "GRANT CREATE ON SCHEMA public TO {}", *owned)
    sql(owner, "ALTER TABLE chamvi_runs ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY")
    with pytest.raises(DBAPIError, match="row-level security"):
        api.migrate_store(engine_for(owner))
    assert api.pending_migrations(engine_for(owner)) == NEWER
