"""Heartbeats, outages, cancels and takeovers."""

import asyncio
import threading
import time
from collections import Counter
from contextlib import suppress

import pytest

import chamvi_store_db as db
from chamvi_store_db import JobStopped, SchemaError, Usage
from chamvi_store_db import asyncio as aio
from tests.support.proxy import Proxy
from tests.worker.rig import HOUR, LEASE, MOMENT, SECOND, Rig, eventually, only_async, only_sync, outage

BRIEF = 3 * MOMENT
"""A lease for a clock that stands still: it never runs out, and its heartbeats come quickly."""


@pytest.mark.parametrize("half", ["request", "reply"])
def test_a_lost_request_or_reply_repeats_the_write_and_not_the_step(rig, half):
    counts, told = Counter(), []

    async def lose_every_other(name, call):
        counts[name] += 1
        if name == "queue.claim_next" or counts[name] % 2 == 0:
            return await call()
        if half == "reply":
            await call()
        raise outage()

    @rig.agent()
    async def child(job, payload):
        return rig.did("child")

    @rig.agent()
    async def agent(job, payload):
        await job.step("pay", lambda: job.add_usage(rig.did(Usage(3, 4))))
        await job.ask("Sure?", timeout=HOUR)
        return await job.start("child")

    options = {"around": lose_every_other, "notify": lambda run: told.append(run.status), "concurrency": 1}
    run = rig.later(rig.once(**options), **options)
    assert (run.status, run.usage, rig.calls) == ("completed", Usage(3, 4), [Usage(3, 4), "child"])
    assert [step.name for step in rig.steps(run.id)] == ["pay", "Sure?", "child"]
    assert told == ["waiting", "completed", "completed"]


def test_the_worker_outlives_an_outage_that_is_longer_than_its_lease(rig):
    is_down, refused = threading.Event(), Counter()

    async def around(name, call):
        if is_down.is_set():
            refused[name] += 1
            raise outage()
        return await call()

    @rig.agent()
    async def agent(job, payload):
        return await job.step("pay", lambda: rig.did(payload) == "first" and is_down.set())

    first = rig.submit(payload="first")
    with rig.working(around=around, lease=BRIEF):
        eventually(
            lambda: min(refused[f"queue.{name}"] for name in ("claim_next", "renew", "record_progress"))
        )
        rig.clock.advance(HOUR)
        is_down.clear()
        for id in (first, rig.submit(payload="second")):
            assert rig.store.queue.wait(id, timeout=LEASE).status == "completed"
    assert rig.calls == ["first", "second"]


def test_an_outage_logs_one_failed_heartbeat(rig, caplog):
    async def around(name, call):
        if name == "queue.renew" and rig.calls.count(rig.did("beat")) <= 3:
            raise outage()
        return await call()

    @rig.agent()
    async def agent(job, payload):
        await rig.until(lambda: len(rig.calls) > 3)

    assert rig.once(around=around, lease=BRIEF).status == "completed"
    assert caplog.text.count("cannot renew its leases") == 1


def test_the_worker_outlives_cut_connections(postgres, database_url, face, on_loop):
    api, wait = (aio, on_loop) if face == "async" else (db, None)
    watcher = db.create_database_store(direct := db.create_store_engine(database_url))
    with Proxy(postgres) as proxy:
        engine = api.create_store_engine(proxy.url(database_url))
        rig = Rig(api.create_database_store(engine), wait)

        @rig.agent()
        async def agent(job, payload):
            for n in range(4):
                await job.step("pay", lambda n: proxy.lose("reply") if rig.did(n) % 2 else proxy.cut(), n)

        id = watcher.queue.submit("agent").run_id
        with rig.working(concurrency=1):
            assert watcher.queue.wait(id, timeout=LEASE).status == "completed"
        rig.wait(engine.dispose())
    assert (rig.calls, len(watcher.steps.find(id))) == ([0, 1, 2, 3], 4)
    direct.dispose()


def test_run_until_idle_says_that_the_database_is_not_migrated(empty_url):
    worker = db.Worker(db.create_database_store(engine := db.create_store_engine(empty_url)))
    with pytest.raises(SchemaError):
        worker.run_until_idle()
    engine.dispose()


def test_heartbeats_for_all_runs_go_in_one_call(rig):
    beats = []

    async def around(name, call):
        result = await call()
        if name == "queue.renew":
            beats.append(len(result))
        return result

    @rig.agent()
    async def agent(job, payload):
        await job.step("long", rig.until, lambda: beats.count(5) >= 2)

    rig.store.queue.submit_many("agent", range(5))
    rig.work(around=around, lease=BRIEF)
    assert rig.store.runs.find(status="completed").total == 5


def test_agents_that_hold_every_connection_do_not_starve_the_heartbeats(database_url, face, on_loop, clock):
    api, wait = (aio, on_loop) if face == "async" else (db, None)
    engine, direct = api.create_store_engine(database_url, pool_size=2), db.create_store_engine(database_url)
    rig, watcher = Rig(api.create_database_store(engine, clock=clock), wait), db.create_database_store(direct)
    go = threading.Event()

    @rig.agent()
    async def agent(job, payload):
        if rig.is_async:
            async with job.store.transaction():
                await rig.until(lambda: go.is_set() or not rig.did("holding"))
        else:
            with job.store.transaction():
                go.wait(rig.did(30))

    def expiries():
        return {run.claim.expires_at for run in watcher.runs.find(status="running").data}

    rig.store.queue.submit_many("agent", range(4))
    with rig.working(lease=BRIEF, concurrency=4):
        try:
            eventually(lambda: engine.pool.checkedout() == 2 and len(rig.calls) >= 2)
            for _ in range(2):
                clock.advance(MOMENT)
                eventually(lambda: expiries() == {clock.now() + BRIEF}, seconds=10)
        finally:
            go.set()
    rig.wait(engine.dispose())
    direct.dispose()


@only_sync
def test_a_thread_that_cannot_be_stopped_loses_its_run(rig):
    go = threading.Event()

    @rig.agent()
    async def agent(job, payload):
        def work():
            return "second" if rig.calls else go.wait(rig.did(60))

        try:
            return await job.step("hang", work)
        except JobStopped:
            rig.did("stopped")

    run = rig.once(step_timeout=MOMENT, lease=BRIEF)
    assert run.status == "running"
    assert rig.later(run).output == "second"
    go.set()
    eventually(lambda: "stopped" in rig.calls)
    assert [step.output for step in rig.steps(run.id)] == ["second"]


@only_async
@pytest.mark.parametrize("event", ["cancel", "takeover"])
@pytest.mark.parametrize("in_step", [True, False])
def test_a_cancel_or_a_takeover_cancels_an_async_step(rig, event, in_step):
    async def hang():
        try:
            await asyncio.sleep(rig.did(60))
        finally:
            rig.did("cancelled")

    @rig.agent()
    async def agent(job, payload):
        try:
            await (job.step("hang", hang) if in_step else hang())
        finally:
            with pytest.raises(JobStopped):
                await job.step("clean up", rig.did, "further")
            return rig.did("ignored")  # noqa: B012

    id = rig.submit()
    with rig.working(lease=BRIEF, concurrency=1):
        eventually(lambda: rig.calls)
        take_away(rig, id, event)
        eventually(lambda: len(rig.calls) == 3)
    assert (sorted(rig.calls[1:]), rig.steps(id)) == (["cancelled", "ignored"], [])
    assert (rig.run(id).status, rig.run(id).output) == ("cancelled" if event == "cancel" else "running", None)


def take_away(rig, id, event):
    if event == "cancel":
        rig.store.queue.cancel(id)
    else:
        rig.store.runs.update(id, claim=db.Claim("another", rig.clock.now() + HOUR))


@pytest.mark.parametrize("event", ["cancel", "takeover"])
def test_no_step_starts_after_a_cancel_or_a_takeover(rig, event):
    told = []

    @rig.agent()
    async def agent(job, payload):
        await job.step("first", lambda: take_away(rig, job.run.id, event))
        await job.step("second", rig.did, "second")

    run = rig.once(notify=told.append)
    assert rig.calls == []
    stored = [step.name for step in rig.steps(run.id)]
    assert (run.status, stored, told) == (
        ("cancelled", ["first"], [run]) if event == "cancel" else ("running", [], [])
    )


def test_a_worker_that_has_stalled_asks_before_its_next_step(rig):
    @rig.agent()
    async def agent(job, payload):
        rig.clock.advance(2 * LEASE)
        assert await rig.result(job.store.queue.claim_next("another", HOUR))
        await job.step("pay", rig.did, "paid")

    assert (rig.once(concurrency=1).status, rig.calls) == ("running", [])


def test_a_run_that_was_asked_to_cancel_before_its_worker_died_is_not_called(rig):
    @rig.agent()
    async def agent(job, payload):
        rig.did("called")

    id = rig.submit()
    rig.store.queue.claim_next("doomed", LEASE)
    rig.store.queue.cancel(id)
    assert (rig.later(rig.run(id)).status, rig.calls) == ("cancelled", [])


def test_one_process_holds_2000_runs_for_three_leases(database_url):
    runs, lease, began, ended = 2000, 3 * SECOND, [], []

    async def main():
        store = aio.create_database_store(engine := aio.create_store_engine(database_url))
        worker, go = aio.Worker(store, concurrency=runs, lease=lease), asyncio.Event()

        @worker.agent()
        async def agent(job, n):
            began.append(n)
            await job.step("hold", go.wait)
            ended.append(n)

        await store.queue.submit_many("agent", range(runs))
        async with worker, asyncio.timeout(120):
            try:
                while len(began) < runs:
                    await asyncio.sleep(0.05)
                until = time.monotonic() + 3 * lease.total_seconds()
                while time.monotonic() < until:
                    assert await store.queue.claim_next("thief", lease) == []
                    await asyncio.sleep(0.1)
            finally:
                go.set()
            while len(ended) < runs:
                await asyncio.sleep(0.05)
        completed = await store.runs.find(status="completed", limit=0)
        await engine.dispose()
        return completed.total

    assert asyncio.run(main()) == runs
    assert sorted(began) == sorted(ended) == list(range(runs))


def test_a_thread_at_work_when_its_run_is_cancelled_is_still_stored(rig):
    beats = []

    async def around(name, call):
        result = await call()
        if name == "queue.renew":
            beats.extend(progress.cancel_requested for progress in result if progress)
        return result

    def pay(id):
        rig.store.queue.cancel(id)
        return eventually(lambda: beats.count(True) > 1)

    @rig.agent()
    async def agent(job, payload):
        return await job.step("pay", pay, job.run.id)

    run = rig.once(around=around, lease=BRIEF)
    assert (run.status, [step.output for step in rig.steps(run.id)]) == ("cancelled", [True])


@only_async
def test_a_coroutine_that_ignores_its_timeout_loses_its_run(rig):
    async def stubborn():
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(60)
        await asyncio.sleep(60)

    @rig.agent()
    async def agent(job, payload):
        await job.step("stubborn", stubborn)

    run = rig.once(step_timeout=MOMENT, lease=BRIEF)
    assert (run.status, rig.steps(run.id)) == ("running", [])
