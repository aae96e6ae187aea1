"""Calls that block hear of other processes' writes, share their statements, and leave nothing behind."""

import asyncio
import time
from datetime import timedelta

import pytest
from sqlalchemy import event

from chamvi_store_db import asyncio as aio
from chamvi_store_db import create_database_store, create_store_engine
from chamvi_store_db.database import wakeups
from chamvi_store_db.repositories import waiting
from chamvi_store_db.testing.contract.samples import TTL, make_step
from tests.support.operators import wait_until
from tests.support.pgbouncer import PROGRAM, pgbouncer

pytest_plugins = ["tests.support.clients"]

LONG = timedelta(seconds=100)
LISTENING = "query LIKE 'LISTEN%' AND state = 'idle'"


@pytest.fixture
def store(engine):
    """On an engine of its own, so only the server can tell a client of its writes."""
    return create_database_store(engine)


@pytest.fixture
def no_backstop(monkeypatch):
    """Then only a wake-up, or a time that the waiter knows of, ends its sleep."""
    monkeypatch.setattr(waiting, "BACKSTOP", LONG.total_seconds())
    monkeypatch.setattr(wakeups.DatabaseWakeups, "sleep", waiting.Wakeups.sleep)
    monkeypatch.setattr(wakeups, "_QUIET", 0)


def keyed(store):
    store.queue.submit("a", concurrency_key="key")
    (run,) = store.queue.claim_next("first", LONG * 2)
    store.queue.submit("a", concurrency_key="key")
    return lambda: store.queue.finish(run, "completed")


def limited(store):
    store.queue.set_limit("a", 1)
    store.queue.submit_many("a", [1, 2])
    (run,) = store.queue.claim_next("first", LONG * 2)
    return lambda: store.queue.finish(run, "completed")


def paused(store):
    store.queue.submit("a")
    (run,) = store.queue.claim_next("first", LONG * 2)
    child = store.queue.submit("other", parent=run).run_id
    store.queue.pause_for(run, [child])
    return lambda: store.queue.cancel(child)


def dying(store):
    store.queue.submit("a")
    store.queue.claim_next("first", timedelta(seconds=0.5))
    return lambda: None


CAUSES = {
    "a submit": lambda store: lambda: store.queue.submit("a"),
    "a delay": lambda store: lambda: store.queue.submit("a", delay=timedelta(seconds=0.1)),
    "a delay on a key": lambda store: (
        lambda: store.queue.submit("a", concurrency_key="k", delay=timedelta(seconds=0.1))
    ),
    "a key": keyed,
    "a limit": limited,
    "a child": paused,
    "a lease": dying,
}


@pytest.mark.usefixtures("no_backstop")
@pytest.mark.parametrize("cause", CAUSES)
def test_an_idle_claim_is_woken_without_polling(database_url, store, admin, background, cause):
    make_due, engine = CAUSES[cause](store), create_store_engine(database_url)
    claim = background(create_database_store(engine).queue.claim_next, "idle", TTL, agent="a", wait=LONG)
    wait_until(lambda: claim.done() or admin.sessions(LISTENING))
    make_due()
    assert len(claim.result(LONG.total_seconds() / 2)) == 1
    engine.dispose()


def test_one_connection_outside_the_pool_listens_for_all_and_closes_after_them(
    connect, store, admin, background
):
    client = connect(pool_size=1)
    claims = [background(client.store.queue.claim_next, "idle", TTL, wait=LONG) for _ in range(4)]
    wait_until(lambda: admin.sessions(LISTENING))
    client.store.state.set("a", "the pool", "is free")
    assert admin.sessions() == 2
    store.queue.submit_many("a", range(4))
    assert [len(claim.result()) for claim in claims] == [1] * 4
    wait_until(lambda: not admin.sessions(LISTENING))


def test_no_run_is_missed_when_the_listening_connection_is_killed(connect, store, admin, background):
    claim = background(connect().store.queue.claim_next, "idle", TTL, wait=LONG)
    for _ in ("at first", "again"):
        wait_until(lambda: admin.sessions(LISTENING))
        admin.sessions(LISTENING, select="pg_terminate_backend(pid, 5000)")
    store.queue.submit("a")
    assert len(claim.result()) == 1


@pytest.mark.skipif(not PROGRAM, reason="PgBouncer is not installed")
def test_behind_a_pooler_no_run_is_missed_and_no_session_is_left_listening(
    postgres, database_url, store, background
):
    with pgbouncer(postgres, database_url, size=1) as url:
        engine = create_store_engine(url)
        claim = background(create_database_store(engine).queue.claim_next, "idle", TTL, wait=LONG)
        time.sleep(0.3)
        store.queue.submit("a")
        assert len(claim.result()) == 1
        with engine.connect() as connection:
            assert connection.exec_driver_sql("SELECT pg_listening_channels()").all() == []
        engine.dispose()


def test_a_run_from_a_callers_transaction_is_found_by_the_poll(store, background):
    with store.transaction() as view:
        view.queue.submit("a")
        claim = background(store.queue.claim_next, "idle", TTL, wait=LONG)
        time.sleep(0.1)
    assert len(claim.result()) == 1


def test_a_thousand_waiters_and_followers_share_their_statements(database_url, store):
    ids = [claim.run_id for claim in store.queue.submit_many("a", range(500))]
    runs, statements = store.queue.claim_next("worker", LONG, limit=500), []
    engine = aio.create_store_engine(database_url)
    event.listen(engine.sync_engine, "before_cursor_execute", lambda *arguments: statements.append(1))

    async def main():
        client = aio.create_database_store(engine)

        async def follow(id):
            return [step.index async for step in client.steps.follow(id)]

        calls = asyncio.gather(*map(client.queue.wait, ids), *map(follow, ids))
        while len(statements) < 1500 + 10:  # each call's own first looks
            await asyncio.sleep(0.1)
        await asyncio.sleep(0.3)
        before, start = len(statements), time.monotonic()
        await asyncio.sleep(0.5)
        with store.transaction() as view:
            for run in runs:
                view.queue.record_progress(run, steps=[make_step(run.id, 7)])
                view.queue.finish(run, "completed", output=run.id)
        results = await calls
        assert len(statements) - before <= 2 * ((time.monotonic() - start) / wakeups.POLL_INTERVAL + 2)
        await engine.dispose()
        return results

    results = asyncio.run(main())
    assert ([run.output for run in results[:500]], results[500:]) == (ids, [[7]] * 500)


def test_a_cancelled_wait_leaves_the_others_and_a_second_loop_unharmed(database_url, store, admin):
    engine = aio.create_store_engine(database_url)
    client = aio.create_database_store(engine)

    async def main():
        id = store.queue.submit("a").run_id
        first, second = (asyncio.ensure_future(client.queue.wait(id)) for _ in range(2))
        idle = asyncio.ensure_future(client.queue.claim_next("idle", TTL, agent="none", wait=LONG))
        while not admin.sessions(LISTENING):
            await asyncio.sleep(0.01)
        first.cancel(), idle.cancel()
        store.queue.cancel(id)
        return (await second).status

    assert [asyncio.run(main()), asyncio.run(main())] == ["cancelled"] * 2
    wait_until(lambda: not admin.sessions(LISTENING))
    asyncio.run(engine.dispose())


def test_those_who_wait_for_a_run_outlast_an_outage(connect, store, admin, postgres, background):
    client, id = connect(), store.queue.submit("a").run_id
    (run,) = store.queue.claim_next("worker", LONG)
    ended = background(client.store.queue.wait, id)
    steps = background(lambda: list(client.store.steps.follow(id)))
    polls = client.native.queue, client.native.steps
    wait_until(lambda: all(getattr(each, "_sync", each)._poll._waiters.all() for each in polls))
    with postgres.connect() as server:
        gate = f'ALTER DATABASE "{admin.connection.info.dbname}" ALLOW_CONNECTIONS'
        server.execute(f"{gate} false")
        admin.terminate()
        time.sleep(3 * wakeups.POLL_INTERVAL)
        server.execute(f"{gate} true")
    store.queue.record_progress(run, steps=[make_step(id)])
    store.queue.finish(run, "completed")
    assert (ended.result(30).status, steps.result(30)) == ("completed", [make_step(id)])
