"""One worker for several stores."""

import time

import pytest
from sqlalchemy import event, text

import chamvi_store_db as db
from chamvi_store_db import asyncio as aio
from chamvi_store_db.repositories import lookout
from tests.support.faces import empty
from tests.worker.rig import MOMENT, SECOND, Rig, eventually

SCHEMAS = ("Tenant-A", "b", "c")


@pytest.fixture(scope="module")
def schemas(engines):
    for schema in SCHEMAS:
        db.migrate_store(engines[0], schema=schema)
    return SCHEMAS


class Fleet(Rig):
    """A rig whose workers have all the tenants' stores."""

    def __init__(self, stores, wait):
        super().__init__(stores[0], wait)
        self.real_store = stores
        self.tenants = [Rig(store, wait) for store in stores]

    def number(self, job):
        return [store is job.store for store in self.real_store].index(True)


@pytest.fixture
def on_database(face, on_loop, engines, schemas):
    api, wait, engine = (aio, on_loop, engines[1]) if face == "async" else (db, None, engines[0])
    for schema in schemas:
        empty(engines[0], schema)
    return lambda names=schemas, **options: Fleet(
        [api.create_database_store(engine, schema=name, **options) for name in names], wait
    )


@pytest.fixture(params=["memory", "database"])
def fleet(request, face, on_loop):
    if request.param == "database":
        return request.getfixturevalue("on_database")()
    api, wait = (aio, on_loop) if face == "async" else (db, None)
    return Fleet([api.create_memory_store() for _ in SCHEMAS], wait)


def completed(tenant, id):
    return eventually(lambda: (run := tenant.run(id)).status == "completed" and run)


def test_an_agent_gets_the_store_of_its_run_even_if_ids_are_alike(fleet):
    @fleet.agent()
    async def agent(job, payload):
        return [await job.step("whose", fleet.number, job), payload]

    for number, tenant in enumerate(fleet.tenants):
        tenant.submit(payload=number, id="same")
    fleet.work(concurrency=2)
    assert [tenant.run("same").output for tenant in fleet.tenants] == [[0, 0], [1, 1], [2, 2]]


def test_a_backlog_does_not_hold_up_the_other_tenants(fleet):
    @fleet.agent()
    async def agent(job, payload):
        fleet.did(fleet.number(job))

    for tenant, runs in zip(fleet.tenants, (20, 3, 3), strict=True):
        for _ in range(runs):
            tenant.submit()
    with fleet.working(concurrency=1):
        eventually(lambda: len(fleet.calls) == 26)
    first_of_all = max(fleet.calls.index(number) for number in range(3))
    assert first_of_all <= 5
    assert set(fleet.calls[first_of_all + 7 :]) == {0}


def test_all_share_one_concurrency_and_keep_their_leases(fleet):
    released = []

    @fleet.agent()
    async def agent(job, payload):
        fleet.did((fleet.number(job), job.run))
        await fleet.until(lambda: released)

    ids = [(tenant, tenant.submit()) for tenant in fleet.tenants for _ in range(3)]
    with fleet.working(concurrency=4, lease=2 * SECOND):
        eventually(lambda: len(fleet.calls) == 4)
        for number, run in fleet.calls:
            while fleet.tenants[number].run(run.id).claim.expires_at == run.claim.expires_at:
                time.sleep(0.02)
        assert len(fleet.calls) == 4
        released.append(True)
        for tenant, id in ids:
            completed(tenant, id)


def test_an_idle_worker_hears_of_new_runs_and_of_timers_without_a_sweep(fleet, monkeypatch):
    monkeypatch.setattr(lookout.Lookout, "sweep", lambda self: fleet.did("swept"))

    @fleet.agent()
    async def agent(job, payload):
        await job.sleep(MOMENT)

    with fleet.working():
        eventually(lambda: fleet.calls)
        for tenant in fleet.tenants:
            completed(tenant, tenant.submit())


def test_a_run_that_sends_no_wakeup_is_found_and_a_broken_tenant_stops_no_other(
    on_database, engines, schemas, caplog
):
    fleet = on_database(["never migrated", *schemas])

    @fleet.agent()
    async def agent(job, payload):
        return fleet.number(job)

    with fleet.working():
        eventually(lambda: "cannot look for due runs" in caplog.text)
        with engines[0].begin() as connection:
            db.create_database_store(engines[0], schema=schemas[2]).using(connection).queue.submit(
                "agent", id="quiet"
            )
        assert completed(fleet.tenants[3], "quiet").output == 3


def test_a_locked_tenant_holds_up_no_other_and_is_served_afterwards(on_database, engines, schemas):
    fleet = on_database(timeout=None)

    @fleet.agent()
    async def agent(job, payload):
        pass

    with fleet.working(), engines[0].connect() as migration:
        completed(fleet.tenants[0], fleet.tenants[0].submit())
        view = db.create_database_store(engines[0], schema=schemas[1]).using(migration)
        view.queue.submit("agent", id="later")
        migration.execute(text(f"LOCK TABLE {schemas[1]}.chamvi_runs"))
        eventually(lambda: migration.scalar(text("SELECT count(*) FROM pg_locks WHERE NOT granted")))
        completed(fleet.tenants[2], fleet.tenants[2].submit())
        migration.commit()
        completed(fleet.tenants[1], "later")


def test_a_quiet_tenant_that_hangs_keeps_the_room_for_one_run(on_database, engines, schemas):
    fleet, released = on_database(timeout=None), []

    @fleet.agent()
    async def agent(job, payload):
        fleet.did(payload)
        await fleet.until(lambda: released)

    with engines[0].connect() as migration:
        migration.execute(text(f"LOCK TABLE {schemas[1]}.chamvi_runs"))
        fleet.tenants[2].store.queue.submit_many("agent", range(9))
        with fleet.working(concurrency=10):
            try:
                eventually(lambda: len(fleet.calls) == 9, seconds=10)
            finally:
                released.append(True)
                migration.commit()


def test_idle_tenants_share_one_listener_and_one_statement(on_database, engines, face):
    fleet, sent = on_database(), []
    engine = engines[1].sync_engine if face == "async" else engines[0]

    @fleet.agent()
    async def agent(job, payload):
        pass

    def note(connection, cursor, statement, *rest):
        sent.append("is_due" in statement)

    def listeners():
        with engines[0].connect() as connection:
            mine = "datname = current_database() AND query LIKE 'LISTEN%'"
            return connection.scalar(text(f"SELECT count(*) FROM pg_stat_activity WHERE {mine}"))

    event.listen(engine, "before_cursor_execute", note)
    try:
        with fleet.working():
            eventually(lambda: sent[-2:] == [True, True])
            eventually(lambda: listeners() == 1)
    finally:
        event.remove(engine, "before_cursor_execute", note)


def test_a_list_that_cannot_work_is_refused():
    one, other = db.create_memory_store(), db.create_memory_store()
    refusals = {"at least one": [], "twice": [one, one], "is async": [one, aio.create_memory_store()]}
    for message, stores in {**refusals, "not int": [one, 7]}.items():
        with pytest.raises(db.ChamviError, match=message):
            db.Worker(stores)
    assert db.Worker([one]).store is one
    with pytest.raises(db.ChamviError, match="several stores"):
        _ = db.Worker({"a": one, "b": other}.values()).store
