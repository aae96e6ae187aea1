"""Hosts whose clocks are wrong."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from chamvi_store_db import asyncio as aio
from chamvi_store_db import create_database_store, create_store_engine, system_clock
from chamvi_store_db.database.execution import server_clock
from chamvi_store_db.testing.contract.samples import make_run

pytest_plugins = ["tests.support.clients"]

LEASE = timedelta(seconds=30)
HOUR = timedelta(hours=1)


@pytest.fixture
def skew(monkeypatch):
    """Sets the host's clock that far from the server's."""
    return lambda by: monkeypatch.setattr(type(system_clock), "now", lambda _: datetime.now(UTC) + by)


def is_right(clock):
    before, now, after = datetime.now(UTC), clock.now(), datetime.now(UTC)
    return before - LEASE / 3 < now < after + LEASE / 3


def test_a_host_that_is_ahead_takes_no_live_lock_or_run(connect, engine, skew):
    honest = create_database_store(engine)
    honest.queue.enqueue(make_run())
    assert honest.locks.acquire("key", "honest", LEASE)
    assert honest.queue.claim_next("honest", LEASE)
    skew(timedelta(minutes=1))
    client = connect()
    store = client.face.create_database_store(client.given)
    assert not client.wait(store.locks.acquire("key", "ahead", LEASE))
    assert not client.wait(store.queue.claim_next("ahead", LEASE))


def test_a_host_that_is_behind_holds_its_lock_for_the_whole_lease(engine, admin, skew):
    skew(-HOUR)
    assert create_database_store(engine).locks.acquire("key", "behind", LEASE)
    assert admin.value("SELECT expires_at > now() FROM chamvi_locks")


def test_a_clock_that_is_set_later_is_corrected_before_its_next_use(engine, skew):
    clock = create_database_store(engine).clock
    for by in (timedelta(), HOUR, -HOUR, timedelta()):
        skew(by)
        assert is_right(clock)


def test_drift_is_measured_in_passing_and_never_turns_time_back(proxy, database_url, skew, monkeypatch):
    monkeypatch.setattr(server_clock, "_MEASURE_EVERY", 0)
    engine = create_store_engine(proxy.url(database_url))
    store = create_database_store(engine)
    times, before = [store.clock.now()], proxy.round_trips
    for step in range(1, 41):
        skew(step * timedelta(milliseconds=500))
        times.append(store.clock.now())
        store.runs.find_one("run")
        times.append(store.clock.now())
    assert is_right(store.clock)
    assert times == sorted(times)
    assert proxy.round_trips - before == 40
    engine.dispose()


def test_a_clock_that_is_given_is_used_as_it_is(engine, admin, skew):
    skew(HOUR)
    create_database_store(engine, clock=system_clock).locks.acquire("key", "owner", LEASE)
    assert admin.value("SELECT expires_at > now() + '59 min' FROM chamvi_locks")


def test_a_view_measures_on_its_own_connection(database_url, admin, skew):
    skew(HOUR)
    engine = create_store_engine(database_url, pool_size=1, pool_timeout=1)
    with engine.begin() as connection:
        create_database_store(engine).using(connection).locks.acquire("key", "owner", LEASE)
    assert admin.value("SELECT expires_at < now() + '1 min' FROM chamvi_locks")
    engine.dispose()


def test_on_an_event_loop_reading_the_clock_does_no_io(proxy, database_url, skew):
    async def read():
        engine = aio.create_store_engine(proxy.url(database_url))
        store = aio.create_database_store(engine)
        assert (is_right(store.clock), proxy.connections) == (False, 0)
        await store.runs.find_one("run")
        assert is_right(store.clock)
        await engine.dispose()

    skew(HOUR)
    asyncio.run(read())
