"""Connections that break, stall or end up at the wrong server."""

import asyncio
import os
import signal

import pytest
from psycopg import errors
from sqlalchemy.exc import DBAPIError, OperationalError, SQLAlchemyError

from chamvi_store_db import TurnReady
from chamvi_store_db.testing.contract import samples
from chamvi_store_db.testing.contract.samples import AGENT, TTL, make_checkpoint, make_run, make_step
from chamvi_store_db.testing.postgres import Postgres
from tests.conftest import FAST
from tests.support.operators import wait_until
from tests.support.proxy import Proxy
from tests.support.tour import expected, tour

pytest_plugins = ["tests.support.clients"]

IDENTITY = samples.make_identity()
ONE_STATEMENT_OR_SEVERAL = pytest.mark.parametrize(
    "write",
    [
        lambda store: store.state.set(AGENT, "key", "new"),
        lambda store: store.conversations.reset(IDENTITY, keep_notes=True),
    ],
    ids=["one statement", "a transaction"],
)


@pytest.fixture
def blocked(store, engine, admin):
    """Holds the rows that the writes above need, and checks at the end that no write got through."""
    store.state.set(AGENT, "key", "old")
    store.conversations.resolve(IDENTITY)
    before = admin.rows()
    with engine.begin() as holder:
        holder.exec_driver_sql("SELECT FROM chamvi_kv, chamvi_conversations FOR UPDATE")
        yield holder
    wait_until(lambda: not admin.sessions("state <> 'idle'"))
    assert admin.rows() == before


@ONE_STATEMENT_OR_SEVERAL
def test_a_write_succeeds_after_the_server_has_closed_every_idle_connection(connect, admin, write):
    client = connect()
    client.fill_pool()
    admin.terminate()
    write(client.store)
    assert len(admin.rows()) == 1


def test_every_call_survives_the_loss_of_its_idle_connection(proxied, proxy, admin):
    def after_a_cut(name, call):
        proxy.cut()
        return call()

    assert repr(tour(proxied.store, after_a_cut)) == expected()


def test_a_write_succeeds_after_an_idle_timeout(connect, admin):
    client = connect(connect_args={"options": "-c idle_session_timeout=500"})
    client.fill_pool()
    wait_until(lambda: not admin.sessions())
    assert client.store.locks.acquire("key", "owner", TTL)


def test_a_connection_lost_at_any_point_of_any_call_writes_nothing_or_is_retried(proxied, proxy, admin):
    failed = set()

    def lose_each_request(name, call):
        if "purge" in name:  # these commit batch by batch
            return call()
        before = admin.rows()
        for trip in range(1, 9):
            proxied.fill_pool(1)
            proxy.lose("request", trip)
            try:
                return call()
            except OperationalError:
                failed.add(name)
                assert admin.rows() == before
            finally:
                proxy.spare()
        pytest.fail(f"{name} never succeeded")

    assert repr(tour(proxied.store, lose_each_request)) == expected()
    assert {"steps.insert", "conversations.begin_turn"} < failed
    assert not [name for name in failed if ".find" in name]
    assert proxied.engine.pool.checkedout() == 0


def test_a_write_whose_reply_is_lost_raises_and_is_stored_once(proxied, proxy, store):
    def unanswered(call, *args, trip=1, **kwargs):
        proxied.fill_pool(1)
        proxy.lose("reply", trip)
        with pytest.raises(OperationalError) as caught:  # a repeat would have said `False`
            call(*args, **kwargs)
        assert caught.value.connection_invalidated

    lossy = proxied.store
    unanswered(lossy.queue.enqueue, make_run(), key="delivery")
    assert store.queue.enqueue(make_run("again"), key="delivery").run_id == "run"
    unanswered(lossy.queue.claim_next, "worker", TTL)
    run = store.runs.find_one("run")
    assert (run.status, run.attempts) == ("running", 1)
    unanswered(lossy.steps.insert, make_step())
    unanswered(lossy.queue.record_progress, run, steps=[make_step(index=1)], checkpoint=make_checkpoint())
    assert [step.index for step in store.steps.find("run")] == [0, 1]
    unanswered(lossy.locks.acquire, "key", "owner", TTL)
    assert store.locks.renew("key", "owner", TTL)
    unanswered(lossy.idempotency.claim, "scope", "key", "run", TTL)
    assert store.idempotency.claim("scope", "key", "other", TTL).run_id == "run"
    unanswered(lossy.effects.insert, "key", 1)
    assert store.effects.find_one("key").result == 1
    scope = store.conversations.resolve(IDENTITY)
    unanswered(lossy.conversations.reset, IDENTITY, keep_notes=True, trip=4)  # the COMMIT
    assert store.conversations.find_one(IDENTITY).generation == scope.generation + 1


def test_a_checkpoint_is_whole_after_an_append_whose_reply_was_lost(proxied, proxy, store):
    store.runs.insert(make_run())
    proxied.store.checkpoints.save(make_checkpoint(messages=["a"]))
    proxy.lose("reply")
    with pytest.raises(OperationalError):
        proxied.store.checkpoints.save(make_checkpoint(step_index=1, messages=["a", "b"]))
    proxied.store.checkpoints.save(make_checkpoint(step_index=1, messages=["a", "c"]))
    assert store.checkpoints.find_one("run").messages == ["a", "c"]


def test_a_read_whose_reply_is_lost_is_repeated(proxied, proxy):
    proxied.store.state.set(AGENT, "key", 1)
    proxy.lose("reply")
    assert proxied.store.state.find_one(AGENT, "key") == 1
    assert proxy.connections == 2


def test_a_slow_network_changes_no_result(proxied, proxy):
    proxy.delay = 0.001
    assert repr(tour(proxied.store)) == expected()


@pytest.mark.parametrize("path", ["sync", "async"])
def test_connecting_into_a_black_hole_times_out(connect, proxy, database_url):
    client = connect(proxy.url(database_url), connect_args={"connect_timeout": 2})
    proxy.black_hole = True
    with pytest.raises(OperationalError, match="timeout"):
        client.store.steps.insert(make_step())
    proxy.black_hole = False
    assert client.store.runs.find_one("run") is None


def test_a_call_in_a_black_hole_fails_when_its_connection_is_given_up(proxied, proxy, background):
    proxied.fill_pool(1)
    proxy.black_hole, before = True, proxy.round_trips
    call = background(proxied.store.locks.acquire, "key", "owner", TTL)
    wait_until(lambda: proxy.round_trips > before)
    proxy.cut()
    assert isinstance(call.exception(), OperationalError)
    proxy.black_hole = False
    assert proxied.store.locks.acquire("key", "owner", TTL)


@ONE_STATEMENT_OR_SEVERAL
def test_a_backend_terminated_in_mid_write_is_an_error(connect, admin, blocked, background, write):
    client = connect()
    call = background(write, client.store)
    admin.await_waiter()
    admin.execute("SELECT pg_terminate_backend(pid) FROM pg_locks WHERE NOT granted")
    assert call.exception().connection_invalidated
    assert client.store.state.find_one(AGENT, "key") == "old"


@ONE_STATEMENT_OR_SEVERAL
@pytest.mark.parametrize(
    ("setting", "error"),
    [("statement_timeout", errors.QueryCanceled), ("lock_timeout", errors.LockNotAvailable)],
)
def test_a_timeout_writes_nothing_and_keeps_the_connection(
    connect, proxy, database_url, blocked, write, setting, error
):
    client = connect(proxy.url(database_url))
    client.own(lambda connection: (connection.exec_driver_sql(f"SET {setting} = 100"), connection.commit()))
    with pytest.raises(OperationalError) as caught:
        write(client.store)
    assert isinstance(caught.value.orig, error)
    assert not caught.value.connection_invalidated
    assert client.store.state.find_one(AGENT, "key") == "old"
    assert proxy.connections == 1


@ONE_STATEMENT_OR_SEVERAL
@pytest.mark.parametrize("path", ["sync", "sync observed"])
def test_ctrl_c_in_mid_call_writes_nothing_and_frees_the_connection(
    connect, admin, blocked, background, write
):
    client = connect(pool_size=1)
    # A shell's background job ignores the signal.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    background(lambda: (admin.await_waiter(), os.kill(os.getpid(), signal.SIGINT)))
    try:
        with pytest.raises(KeyboardInterrupt):
            write(client.store)
    finally:
        signal.signal(signal.SIGINT, before)
    assert client.store.state.find_one(AGENT, "key") == "old"


@ONE_STATEMENT_OR_SEVERAL
@pytest.mark.parametrize("path", ["async", "async observed"])
def test_a_cancelled_task_writes_nothing_and_frees_the_connection(connect, admin, blocked, write):
    client = connect(pool_size=1)

    async def cancel_it():
        task = asyncio.ensure_future(write(client.native))
        await asyncio.to_thread(admin.await_waiter)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert client.wait(cancel_it())
    assert client.store.state.find_one(AGENT, "key") == "old"


@pytest.mark.parametrize("path", ["async", "async observed"])
@pytest.mark.parametrize("again", [False, True], ids=["once", "again and again, as anyio does"])
def test_a_transaction_cancelled_at_any_moment_leaves_the_pool_sound(connect, admin, again):
    client = connect(pool_size=1, pool_timeout=5, isolation_level="SERIALIZABLE")
    chats = client.native.conversations

    async def cancel_after(steps):
        await chats.find_one(IDENTITY)
        task = asyncio.ensure_future(chats.reset(IDENTITY, keep_notes=True))
        for _ in range(steps):
            await asyncio.sleep(0)
        while task.cancel() and again:
            await asyncio.sleep(0)
        await asyncio.wait([task])
        return task.cancelled() or not task.result()

    cancelled = 0
    for steps in range(1, 200, 4):
        cancelled += client.wait(cancel_after(steps))
        assert client.engine.pool.checkedout() == 0
        wait_until(lambda: not admin.sessions("state <> 'idle'"))
        assert client.own(lambda connection: connection.get_isolation_level()) == "SERIALIZABLE"
    assert cancelled
    assert admin.value("SELECT count(*) FROM chamvi_conversations WHERE generation = 0") == 0


@pytest.mark.parametrize("path", ["sync"])
@pytest.mark.parametrize("goes_on", [True, False])
def test_a_transaction_that_lost_its_connection_does_not_commit_a_part(proxied, proxy, admin, goes_on):
    def swallow_the_error():
        with proxied.store.transaction() as view:
            view.state.set(AGENT, "first", 1)
            proxy.cut()
            with pytest.raises(OperationalError):
                view.state.set(AGENT, "second", 2)
            if goes_on:
                view.state.set(AGENT, "third", 3)

    with pytest.raises(SQLAlchemyError):
        swallow_the_error()
    assert (admin.rows(), proxied.engine.pool.checkedout()) == ([], 0)


def test_a_deadlock_with_the_application_is_retried(connect, admin, store, engine, background):
    store.runs.insert(make_run())
    scope = store.conversations.resolve(IDENTITY)
    client = connect(connect_args={"options": "-c deadlock_timeout=300"})
    with engine.begin() as application:
        application.exec_driver_sql("SET LOCAL deadlock_timeout = '1min'")
        application.exec_driver_sql("SELECT FROM chamvi_runs FOR UPDATE")
        turn = background(client.store.conversations.begin_turn, scope, "run", "hello")
        admin.await_waiter()
        application.exec_driver_sql("SELECT FROM chamvi_conversations FOR UPDATE")
    assert isinstance(turn.result(), TurnReady)


@pytest.mark.parametrize("write", [False, True], ids=["read", "write"])
def test_a_column_that_changes_type_under_a_prepared_statement_fails_no_call(connect, admin, write):
    store = connect().store
    store.runs.insert(make_run())

    def call():
        return store.runs.update("run", attempts=3) if write else store.runs.find_one("run")

    for _ in range(7):
        before = call()
    admin.execute("ALTER TABLE chamvi_runs ALTER attempts TYPE bigint")
    assert call() == before


@pytest.fixture(scope="module")
def pair():
    """A primary and its streaming standby."""
    with Postgres(FAST) as primary, Postgres(standby_of=primary) as standby:
        yield primary, standby


@ONE_STATEMENT_OR_SEVERAL
def test_after_a_failover_writes_leave_the_node_that_is_now_read_only(connect, pair, write):
    primary, standby = pair
    connect(primary.url()).migrate()
    with standby.connect() as connection:
        wait_until(lambda: connection.execute("SELECT to_regclass('chamvi_kv')").fetchone()[0])
    with Proxy(standby) as address:
        client = connect(address.url(primary.url()))
        client.fill_pool()
        with pytest.raises(DBAPIError) as caught:  # while there is no other node to find
            write(client.store)
        assert isinstance(caught.value.orig, errors.ReadOnlySqlTransaction)
        client.fill_pool()
        address.server = primary
        for _ in range(3):
            write(client.store)


@pytest.mark.parametrize("path", ["sync"])
def test_calls_fail_while_the_server_is_down_and_succeed_once_it_has_recovered(connect):
    with Postgres(FAST) as server:
        client = connect(server.url())
        client.migrate()
        client.store.state.set(AGENT, "key", 1)
        client.fill_pool()
        server.crash()
        with pytest.raises(OperationalError):
            client.store.state.set(AGENT, "key", 2)
        server.start()
        assert client.store.state.find_one(AGENT, "key") == 1
