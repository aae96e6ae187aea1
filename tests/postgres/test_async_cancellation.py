"""The async store when tasks are cancelled, and when they wait."""

import asyncio
import random
import time

import anyio
import pytest
from sqlalchemy import event

from chamvi_store_db import asyncio as aio
from chamvi_store_db.testing.contract.samples import AGENT, TTL, make_checkpoint, make_run, make_step
from tests.support.operators import sql, wait_for_waiters, wait_until

pytestmark = pytest.mark.anyio
OLD, NEW = ["old"], ["old", *(f"message {n} " * 50 for n in range(20))]
BUSY = """SELECT FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()
          AND backend_type = 'client backend' AND state <> 'idle'"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=["plain", "observed"])
async def async_engine(request, database_url):
    engine = aio.create_store_engine(database_url, pool_size=2, pool_timeout=20)
    if request.param == "observed":  # which takes another path through the store
        event.listen(engine.sync_engine, "before_cursor_execute", lambda *arguments: None)
    yield engine
    await engine.dispose()


@pytest.fixture
def async_store(async_engine, clock):
    return aio.create_database_store(async_engine, clock=clock)


async def save_alone(store, run):
    steps, checkpoint = [make_step(run.id, 1)], make_checkpoint(run.id, 1, messages=NEW)
    await store.queue.record_progress(run, steps=steps, checkpoint=checkpoint)


async def save_in_a_transaction(store, run):
    async with store.transaction() as view:
        await view.checkpoints.save(make_checkpoint(run.id, 1, messages=NEW))
        await view.steps.insert(make_step(run.id, 1))


async def cancel_once(work, delay):
    try:
        await asyncio.wait_for(work, delay)
    except TimeoutError:
        return False
    return True


async def cancel_every_await(work, delay):
    """As Starlette does when a client leaves: the clean-up's own awaits are cancelled too."""
    with anyio.move_on_after(delay) as scope:
        await work
    return not scope.cancelled_caught


@pytest.mark.parametrize("cancel", [cancel_once, cancel_every_await])
async def test_200_saves_that_are_cancelled_at_random_are_each_whole_or_absent(
    async_engine, async_store, store, database_url, cancel
):
    for n in range(204):
        store.queue.enqueue(make_run(f"run-{n}"))
        await async_store.checkpoints.save(make_checkpoint(f"run-{n}", messages=OLD))
    runs, chance, acknowledged = store.queue.claim_next("worker", TTL, limit=204), random.Random(5), {}

    async def four_at_once(delays):
        batch = [runs.pop() for _ in delays]
        saves = [chance.choice([save_alone, save_in_a_transaction])(async_store, run) for run in batch]
        results = await asyncio.gather(*map(cancel, saves, delays))
        acknowledged.update(zip((run.id for run in batch), results, strict=True))
        return results

    started = time.monotonic()
    await four_at_once([60] * 4)
    span = time.monotonic() - started
    while runs:  # the span follows the machine's speed, so that about half of the saves are cancelled
        results = await four_at_once([chance.uniform(0, span) for _ in range(4)])
        span *= 1.2 ** (2 - sum(results))

    assert async_engine.pool.checkedout() == 0
    await asyncio.to_thread(wait_until, lambda: not sql(database_url, BUSY))
    assert 40 < sum(acknowledged.values()) < 160
    for id, returned in acknowledged.items():
        found = (await async_store.checkpoints.find_one(id)).messages, len(await async_store.steps.find(id))
        assert found in ([(NEW, 1)] if returned else [(NEW, 1), (OLD, 0)])


async def test_a_call_that_waits_on_a_row_lock_holds_up_neither_the_loop_nor_other_calls(
    async_store, store, database_url
):
    store.runs.insert(make_run())
    with store.transaction() as holder:
        holder.runs.update("run", output="first")
        waiter = asyncio.create_task(async_store.runs.update("run", address="second"))
        await asyncio.to_thread(wait_for_waiters, database_url, 1)
        await async_store.state.set(AGENT, "key", "meanwhile")
        assert await async_store.state.find_one(AGENT, "key") == "meanwhile"
        assert not waiter.done()
    run = await waiter
    assert (run.output, run.address) == ("first", "second")


async def test_cancelling_a_call_that_waits_on_a_lock_stops_it_on_the_server(
    async_engine, async_store, store, database_url
):
    store.runs.insert(make_run())
    with store.transaction() as holder:
        holder.runs.update("run", output="first")
        waiter = asyncio.create_task(async_store.runs.update("run", output="too late"))
        await asyncio.to_thread(wait_for_waiters, database_url, 1)
        waiter.cancel()
        with pytest.raises(asyncio.CancelledError):
            await waiter
        assert async_engine.pool.checkedout() == 0
    wait_until(lambda: not sql(database_url, BUSY))
    assert (await async_store.runs.find_one("run")).output == "first"
