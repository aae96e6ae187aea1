"""What only a cluster does: tenants on several nodes, a move, a later revision, and sizes."""

import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
from alembic.operations import Operations
from alembic.runtime.migration import MigrationContext
from sqlalchemy.exc import DBAPIError

import chamvi_store_db as db
from chamvi_store_db.cli.status import read_status
from chamvi_store_db.migrations import catalog, drop_guard, rights, runner
from chamvi_store_db.models import metadata
from chamvi_store_db.testing import ManualClock
from tests.citus.cluster import distributed, execute
from tests.citus.conftest import CITUS_URL
from tests.migrations import format_1
from tests.migrations.format_1 import scenario
from tests.migrations.test_format_1 import assert_whole
from tests.worker.rig import SECOND, eventually

PLACE = "SELECT DISTINCT nodename, nodeport FROM citus_shards WHERE starts_with(table_name::text, :schema)"


def node_of(engine, schema):
    (node,) = execute(engine, PLACE, schema=schema)
    return tuple(node)


def move(engine, schema):
    """To another node."""
    nodes = execute(engine, "SELECT * FROM citus_get_active_worker_nodes()")
    host, port = next(node for node in nodes if tuple(node) != node_of(engine, schema))
    statement = "SELECT citus_schema_move(CAST(:schema AS regnamespace), :host, CAST(:port AS integer))"
    execute(engine, statement, schema=schema, host=host, port=port)
    assert node_of(engine, schema) == (host, port)


def test_one_statement_looks_at_tenants_on_several_nodes(coordinator):
    with distributed(coordinator) as one, distributed(coordinator) as other:
        if node_of(coordinator, one) == node_of(coordinator, other):
            move(coordinator, other)
        stores = [db.create_database_store(coordinator, schema=schema) for schema in (one, other)]
        stores[1].queue.submit("agent")
        tables = [store.queue._queue for store in stores]
        assert tables[0].any_due(tables, ["agent"], stores[1].clock.now()) == [False, True]


def test_a_tenant_moves_while_workers_run(coordinator, tenant):
    def agent(job, payload):
        return [job.step("double", lambda n: 2 * n, payload + n) for n in range(2)]

    with ExitStack() as stack:
        schema = stack.enter_context(distributed(coordinator))
        store, neighbour = (db.create_database_store(coordinator, schema=each) for each in (schema, tenant))
        for _ in range(2):
            worker = db.Worker([store, neighbour], concurrency=2, lease=10 * SECOND)
            worker.agent()(agent)
            stack.enter_context(worker)
        acknowledged, enough = {}, threading.Event()

        def submit():
            while not enough.wait(0.2):
                with suppress(DBAPIError):
                    n = len(acknowledged)
                    acknowledged[store.queue.submit("agent", n, concurrency_key=f"key {n % 3}").run_id] = n

        submitting = stack.enter_context(ThreadPoolExecutor(1)).submit(submit)
        stack.callback(enough.set)
        eventually(lambda: len(acknowledged) >= 3)
        move(coordinator, schema)
        moved_at = len(acknowledged)
        eventually(lambda: len(acknowledged) >= moved_at + 3)
        enough.set()
        submitting.result()
        eventually(lambda: all(store.runs.find_one(id).status == "completed" for id in acknowledged), 60)
        for id, n in acknowledged.items():
            outputs = [step.output for step in store.steps.find(id)]
            assert outputs == store.runs.find_one(id).output == [2 * n, 2 * n + 2]


def test_a_distributed_schema_takes_a_later_revision(coordinator):
    """It does what revisions do: a column, an index, a table with its rights, and the guard."""
    with distributed(coordinator) as schema:
        store = db.create_database_store(coordinator, schema=schema)
        id = store.queue.submit("agent", "kept").run_id
        with catalog.transaction(coordinator) as connection:
            runner.enter(connection, runner.lock(connection, schema).schema)
            op = Operations(MigrationContext.configure(connection))
            drop_guard.drop(op)
            op.execute("ALTER TABLE chamvi_runs ADD later integer NOT NULL DEFAULT 0")
            op.execute("UPDATE chamvi_runs SET later = 1")
            op.execute("CREATE INDEX ix_chamvi_runs_by_later ON chamvi_runs (later)")
            op.execute('CREATE TABLE chamvi_later (id varchar(128) COLLATE "C" REFERENCES chamvi_runs)')
            op.execute("INSERT INTO chamvi_later SELECT id FROM chamvi_runs WHERE later = 1")
            rights.inherit(op, "chamvi_runs", "chamvi_later")
            drop_guard.create(op, [*metadata.tables, "chamvi_later"])
        assert node_of(coordinator, f"{schema}.chamvi_later") == node_of(coordinator, schema)
        assert execute(coordinator, f"SELECT id FROM {schema}.chamvi_later") == [(id,)]
        assert [run.trigger.payload for run in store.queue.claim_next("worker", SECOND)] == ["kept"]


def test_a_schema_that_was_distributed_in_format_1_is_upgraded(coordinator):
    clock = ManualClock(scenario.NOW)
    with distributed(coordinator, lambda engine, schema: format_1.build(CITUS_URL, schema)) as schema:
        db.migrate_store(coordinator, schema=schema)
        assert_whole(db.create_database_store(coordinator, clock=clock, schema=schema), clock)


@pytest.mark.usefixtures("database_url")
def test_status_gives_the_sizes_on_the_node(coordinator, tenant):
    store = db.create_database_store(coordinator, schema=tenant)
    store.effects.save("large", secrets.token_hex(500_000))
    assert read_status(coordinator, tenant).table_bytes["chamvi_effects"] > 500_000


def test_a_change_that_can_match_no_run_is_refused_each_time(coordinator, tenant):
    """Citus sends such a statement to each node in turn, and fails on some."""
    store = db.create_database_store(coordinator, schema=tenant)
    id = store.queue.submit("agent").run_id
    for _ in range(12):
        with pytest.raises(db.RunNotFoundError):
            store.runs.update("\0", attempts=1)
        with pytest.raises(db.InvalidRunStateError):
            store.runs.update(id, expect_owner="\0", attempts=1)
