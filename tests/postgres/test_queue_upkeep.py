"""The queue beside an old snapshot, and a purge beside the application's own foreign keys."""

from contextlib import nullcontext

import pytest

from chamvi_store_db import create_database_store, migrate_store
from chamvi_store_db.database.queue import shortcut
from chamvi_store_db.testing.contract.samples import TTL, at, make_artifact, make_run, make_step
from tests.support import bulk
from tests.support.operators import connect, sql

ENTRIES = "SELECT pg_stat_get_xact_tuples_returned('ix_chamvi_runs_due'::regclass)"


def test_under_an_old_snapshot_a_claim_reads_no_dead_entries_and_misses_no_run(
    store, engine, database_url, monkeypatch
):
    monkeypatch.setattr(shortcut, "_SUSPECT_SECONDS", 0)
    monkeypatch.setattr(shortcut, "_INTERVAL", 10**6)

    def take(store=store):
        return [run.id for run in store.queue.claim_next("worker", TTL)]

    def entries_read(expected):
        with engine.begin() as connection:
            before = connection.exec_driver_sql(ENTRIES).scalar()
            assert take(store.using(connection)) == expected
            return connection.exec_driver_sql(ENTRIES).scalar() - before

    with connect(database_url) as reader:
        reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        bulk.runs(engine, "old", 3000)
        bulk.execute(engine, "UPDATE chamvi_runs SET status = 'completed'")
        assert entries_read([]) >= 3000
        for id in "ab":
            store.queue.submit("support", id=id)
        assert take() == ["a"]
        assert entries_read(["b"]) < 10
        store.queue.submit("support", id="elsewhere", priority=1)
        assert [take(), take()] == [["elsewhere"], []]
        assert entries_read([]) < 10

        other = create_database_store(engine, clock=store.clock)
        other.queue.submit("another agent", id="unannounced")
        monkeypatch.setattr(shortcut, "_INTERVAL", 0)
        assert take() == ["unannounced"]


KEYS = {
    "to a run": ("ref text REFERENCES {}chamvi_runs", "'kept'"),
    "to an artifact": ("ref text REFERENCES {}chamvi_artifacts ON DELETE RESTRICT", "'file of kept'"),
    "to a step": ("ref bigint REFERENCES {}chamvi_steps", "2"),
    "deferred": ("ref text REFERENCES {}chamvi_runs DEFERRABLE INITIALLY DEFERRED", "'kept'"),
    "with an odd name": ('"Run: ""id""" text REFERENCES {}chamvi_runs', "'kept'"),
}
# A dry run cannot foresee these.
HIDDEN_KEYS = {
    "that cannot be set to null": ("ref text NOT NULL REFERENCES {}chamvi_runs ON DELETE SET NULL", "'kept'"),
    "with a percent sign": ('"100%" text REFERENCES {}chamvi_runs', "'kept'"),
}


@pytest.mark.parametrize("key", KEYS | HIDDEN_KEYS)
@pytest.mark.parametrize("schema", [None, "Tenant-A"])
def test_a_purge_spares_the_run_that_a_foreign_key_holds_and_takes_the_rest(
    engine, database_url, key, schema
):
    migrate_store(engine, schema=schema)
    store, (column, value) = create_database_store(engine, schema=schema), (KEYS | HIDDEN_KEYS)[key]
    for id in ("a", "kept", "y", "z"):
        store.runs.insert(make_run(id, status="completed"))
        store.steps.insert(make_step(id))
        store.artifacts.insert(make_artifact(f"file of {id}", id), b"")
    column = column.format(f'"{schema}".' if schema else "")
    sql(database_url, f'CREATE TABLE "Orders" ({column}); INSERT INTO "Orders" VALUES ({value})')
    assert store.retention.purge_finished(at(1), dry_run=True) == (3 if key in KEYS else 4)
    with store.transaction() if schema else nullcontext(store) as where:
        assert where.retention.purge_finished(at(1)) == 3
    assert [run.id for run in store.runs.find().data] == ["kept"]
    assert (len(store.steps.find("kept")), len(store.artifacts.find("kept"))) == (1, 1)
