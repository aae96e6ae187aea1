"""Every call ends, and none is starved."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta

import anyio
import pytest
from psycopg import errors
from sqlalchemy import exc

from chamvi_store_db import ValidationError, create_database_store, create_store_engine, migrate_store
from chamvi_store_db import asyncio as aio
from chamvi_store_db.database.execution.gate import Gate
from chamvi_store_db.testing.contract.samples import AGENT, TTL, make_artifact, make_identity, make_run
from chamvi_store_db.testing.postgres import Postgres
from tests.conftest import FAST
from tests.support.operators import wait_until

pytest_plugins = ["tests.support.clients"]

SHORT = 0.3
"""A timeout that a test waits out."""
both_faces = pytest.mark.parametrize("path", ["sync", "async"])
async_paths = pytest.mark.parametrize("path", ["async", "async observed"])


def in_line(engine):
    gate = Gate.before(engine.pool, engine)
    return len(gate._small) + len(gate._large)


def warm(client):
    """A loaded machine may take longer to connect than a short timeout allows."""
    client.fill_pool(1)
    return client.store


@pytest.fixture
def held(store, engine):
    """A transaction that has locked the state's one key."""
    store.state.set(AGENT, "key", "old")
    with engine.begin() as holder:
        holder.exec_driver_sql("SELECT FROM chamvi_kv FOR UPDATE")
        yield holder


@pytest.mark.parametrize("plain", [False, True], ids=["our engine", "create_engine"])
@pytest.mark.parametrize("path", ["async"])
def test_a_heartbeat_is_passed_by_none_of_1000_busy_tasks(connect, plain):
    client = connect(plain=plain)
    store, served = client.native, [0] * 1000

    async def crowd():
        async def busy(n):
            while not heartbeat.done():
                await store.state.find_one(AGENT, "key")
                served[n] += 1

        async def beat():
            while not all(served):
                await asyncio.sleep(0.01)
            before = sum(served)
            await store.queue.record_progress(run, renew=TTL)
            return sum(served) - before

        await store.queue.enqueue(make_run())
        (run,) = await store.queue.claim_next("worker", TTL)
        heartbeat = asyncio.ensure_future(beat())
        await asyncio.gather(*map(busy, range(1000)))
        return heartbeat.result()

    assert client.wait(crowd()) < 3000  # those ahead in the line, and those served while it ran


def test_each_of_200_busy_threads_is_served(store):
    served = [0] * 200

    def busy(n):
        while min(served) < 3:
            store.state.find_one(AGENT, "key")
            served[n] += 1

    with ThreadPoolExecutor(200) as threads:
        list(threads.map(busy, range(200)))
    assert min(served) >= 3


@both_faces
def test_callers_are_served_in_the_order_in_which_they_came(connect, admin, held, background):
    client = connect(pool_size=1)
    calls = [background(client.store.state.set, AGENT, "key", "first")]
    admin.await_waiter()
    for n in range(6):
        calls.append(background(client.store.state.set, AGENT, str(n), n))
        wait_until(lambda: in_line(client.engine) == len(calls) - 1)
    held.rollback()
    assert [call.result() for call in calls] == [None] * 7
    written = admin.execute("SELECT key FROM chamvi_kv ORDER BY xmin::text::bigint").fetchall()
    assert [key for (key,) in written] == ["key", *"012345"]


@both_faces
def test_large_writes_leave_the_last_connection_to_small_calls(connect, admin, held, background):
    client = connect(pool_size=3)
    writes = [background(client.store.state.set, AGENT, "key", "x" * 1_100_000) for _ in range(4)]
    wait_until(lambda: (in_line(client.engine), admin.sessions("wait_event_type = 'Lock'")) == (2, 2))
    assert client.store.locks.acquire("key", "owner", TTL)
    held.rollback()
    assert [write.result() for write in writes] == [None] * 4


@both_faces
def test_a_pool_of_one_takes_a_large_write(connect):
    assert connect(pool_size=1).store.artifacts.insert(make_artifact(), bytes(1_100_000))


@both_faces
@pytest.mark.parametrize("holder", ["the store", "the application"])
def test_the_wait_for_the_pool_ends(connect, holder):
    client = connect(pool_size=1, pool_timeout=600, timeout=SHORT)
    warm(client)
    patient = client.face.create_database_store(client.given)
    patient, store = (patient._sync, client.native._sync) if client.is_async else (patient, client.store)

    def starve():
        hold = patient.transaction if holder == "the store" else client.engine.connect
        with hold(), pytest.raises(exc.TimeoutError, match="1 connections came free"):
            store.state.set(AGENT, "key", 1)
        return patient.locks.acquire("key", "owner", TTL)

    assert client.call(starve)


@both_faces
def test_a_call_gets_the_connection_that_the_application_returns(connect, background):
    client = connect(pool_size=1)
    connection = client.call(client.engine.connect)
    call = background(client.store.locks.acquire, "key", "owner", TTL)
    time.sleep(0.05)
    client.call(connection.close)
    assert call.result()


def test_a_call_on_a_row_that_its_own_transaction_has_written_fails_and_leaves_no_waiter(connect, admin):
    client = connect(timeout=SHORT)
    client.fill_pool(2)
    store = client.native._sync if client.is_async else client.store
    patient = client.face.create_database_store(client.given)

    def wait_for_itself():
        with (patient._sync if client.is_async else patient).transaction() as view:
            view.state.set(AGENT, "key", "inside")
            with pytest.raises(exc.OperationalError):
                store.state.set(AGENT, "key", "outside")
            wait_until(lambda: not admin.sessions("wait_event_type = 'Lock'"))

    client.call(wait_for_itself)
    assert admin.value("SELECT value FROM chamvi_kv") == "inside"


@pytest.mark.parametrize("joined", [False, True], ids=["alone", "in the caller's transaction"])
def test_a_lock_that_is_not_got_in_time_is_known_to_have_stored_nothing(engine, held, joined):
    store = create_database_store(engine, timeout=timedelta(seconds=1.5))
    with engine.connect() as connection, pytest.raises(exc.OperationalError) as caught:
        (store.using(connection) if joined else store).state.set(AGENT, "key", "new")
    assert isinstance(caught.value.orig, errors.LockNotAvailable)
    assert not caught.value.connection_invalidated


def test_with_no_timeout_a_call_outwaits_the_pools_own(database_url, admin, held, background):
    engine = create_store_engine(database_url, pool_size=1, pool_timeout=0.01)
    store = create_database_store(engine, timeout=None)
    calls = [background(store.state.set, AGENT, "key", n) for n in range(2)]
    wait_until(lambda: in_line(engine))
    time.sleep(0.1)
    held.rollback()
    assert [call.result() for call in calls] == [None, None]
    engine.dispose()


@pytest.mark.parametrize("timeout", [20, "20s", timedelta(), timedelta(seconds=-1)])
def test_a_timeout_must_be_a_span_of_time(engine, timeout):
    with pytest.raises(ValidationError, match="timeout"):
        create_database_store(engine, timeout=timeout)


def test_the_longest_timeout_works(engine):
    store = create_database_store(engine, timeout=timedelta(days=36_500))
    assert store.conversations.reset(make_identity(), keep_notes=True)


CALLS = {
    "a read": lambda store: store.state.find_one(AGENT, "key"),
    "a write": lambda store: store.state.set(AGENT, "key", 1),
    "several statements": lambda store: store.conversations.reset(make_identity(), keep_notes=True),
}


@pytest.mark.parametrize("path", ["sync", "async observed"])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_call_into_silence_ends_with_an_unknown_outcome(connect, proxy, database_url, call):
    client = connect(proxy.url(database_url), timeout=SHORT)
    store, proxy.black_hole = warm(client), True
    with pytest.raises(exc.OperationalError, match="did not answer") as caught:
        call(store)
    assert caught.value.connection_invalidated
    assert client.engine.pool.checkedout() == 0


@both_faces
@pytest.mark.parametrize("connected", [False, True], ids=["connecting", "pre-ping"])
def test_what_the_pool_does_for_a_call_ends_too(connect, proxy, database_url, connected):
    client = connect(proxy.url(database_url), plain=True, pool_pre_ping=True)
    if connected:
        client.store.runs.find()
    store = client.face.create_database_store(client.given, timeout=timedelta(seconds=SHORT))
    proxy.black_hole = True
    with pytest.raises(exc.OperationalError, match="did not answer"):
        client.wait(store.runs.find())
    assert client.engine.pool.checkedout() == 0


def test_a_transaction_whose_commit_meets_silence_ends(proxy, database_url):
    engine = create_store_engine(proxy.url(database_url))
    engine.connect().close()
    store = create_database_store(engine, timeout=timedelta(seconds=SHORT))
    with pytest.raises(exc.OperationalError) as caught, store.transaction() as view:  # noqa: PT012
        view.state.set(AGENT, "key", 1)
        proxy.black_hole = True
    assert caught.value.connection_invalidated


def test_a_commit_that_no_standby_confirms_is_not_acknowledged():
    """The server answers the cancellation of that wait as if all were well."""
    with Postgres(FAST | {"synchronous_standby_names": "absent"}) as server:
        local = create_store_engine(server.url(), connect_args={"options": "-c synchronous_commit=local"})
        migrate_store(local)
        engine = create_store_engine(server.url(), connect_args={"options": "-c synchronous_commit=on"})
        store = create_database_store(engine, timeout=timedelta(seconds=1))
        with pytest.raises(exc.OperationalError) as caught:
            store.state.set(AGENT, "key", 1)
        assert caught.value.connection_invalidated
        local.dispose()


def test_neither_a_moving_transfer_nor_the_callers_own_time_is_cut_off(proxy, database_url):
    engine = create_store_engine(proxy.url(database_url))
    store = create_database_store(engine, timeout=timedelta(seconds=1))
    data = bytes(30 * 2**16)
    store.artifacts.insert(make_artifact(), data)
    with store.transaction() as view:
        view.state.set(AGENT, "key", 1)
        proxy.delay = 0.04  # for each 64 KiB, while the transaction is idle
        assert store.artifacts.read(make_artifact().id) == data
        proxy.delay = 0
    assert store.state.find_one(AGENT, "key") == 1
    engine.dispose()


@async_paths
def test_calls_that_anyio_cancels_leave_no_backend_and_never_commit(connect, admin, held):
    client = connect(pool_size=2)

    async def cancel_five():
        for n in range(5):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(client.native.state.set, AGENT, "key", n)
                await asyncio.to_thread(admin.await_waiter)
                tasks.cancel_scope.cancel()
            assert not admin.sessions("wait_event_type = 'Lock'")

    client.wait(cancel_five())
    held.rollback()
    assert client.store.state.find_one(AGENT, "key") == "old"


@async_paths
def test_a_transaction_cannot_commit_part_of_a_call_that_was_cancelled(connect, admin, store, engine):
    client = connect()
    store.runs.insert(make_run())
    scope = store.conversations.resolve(make_identity())
    before = admin.rows()

    async def swallow_the_cancellation():
        async with client.native.transaction() as view:
            await view.state.set(AGENT, "key", 1)
            turn = asyncio.ensure_future(view.conversations.begin_turn(scope, "run", "hello"))
            await asyncio.sleep(0)
            turn.cancel()
            with suppress(asyncio.CancelledError):
                await turn

    with pytest.raises(exc.InvalidRequestError, match="nothing was committed"):
        client.wait(swallow_the_cancellation())
    assert admin.rows() == before


def test_an_async_store_serves_a_crowd_in_one_event_loop_after_another(database_url):
    engine = aio.create_store_engine(database_url, pool_size=2)
    store = aio.create_database_store(engine)

    async def crowd(lap):
        return await asyncio.gather(*(store.locks.acquire(f"{lap}-{n}", "owner", TTL) for n in range(30)))

    assert [asyncio.run(crowd(lap)) for lap in range(3)] == [[True] * 30] * 3
    asyncio.run(engine.dispose())
