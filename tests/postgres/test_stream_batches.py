"""Changes to streams that wait at the same moment share a commit, and each ends as it would have alone."""

import asyncio
from contextlib import suppress
from dataclasses import replace

import pytest
from sqlalchemy import event
from sqlalchemy.exc import DBAPIError, OperationalError

from chamvi_store_db import Claim, InvalidRunStateError, StreamEntry, ValidationError
from chamvi_store_db.database.execution import pooled
from tests.postgres.test_batches import COUNT, commits, kinds, on_loop, opened, tenant, together
from tests.postgres.test_stream_races import BASE, NEW, WAITING
from tests.support.operators import wait_until

pytest_plugins = ["tests.support.clients"]

IDS = [str(n) for n in range(COUNT)]


def stored(admin):
    return dict(admin.execute("SELECT stream_id, count(*) FROM chamvi_stream_entries GROUP BY 1"))


def append(store, id, **options):
    return store.streams.append(id, [id.encode()], **options)


@on_loop
async def test_writes_of_every_shape_share_a_commit_and_keep_their_own_entries(url, admin, proxy):
    def entries(n, name):
        return [StreamEntry(f'{name}"\\é{k}', bytes([n]) * k, f"\t{n}") for k in range(n)]

    async with opened(url) as (store, _, runs):
        streams, old = store.streams, StreamEntry("kept", b"old")
        await together(streams.write(id, [BASE, old], run_id=id) for id in IDS[::2])
        calls = (
            streams.write(
                id,
                [NEW, *entries(n, "r")],
                if_absent=[*entries(n, "s"), old._replace(data=b"new")],
                requires={"base": None if n % 2 else "tag"},
                delete=["base"] * (n % 4),
                fence=runs[n],
                run_id="late",
            )
            for n, id in enumerate(IDS)
        )
        assert await together(calls) == [True] * COUNT
        assert commits(admin, "chamvi_streams") == 1
        for n, id in enumerate(IDS):
            kept = old._replace(data=b"new" if n % 2 else b"old")
            assert await streams.find(id) == [*[BASE][n % 4 :], kept, NEW, *entries(n, "r"), *entries(n, "s")]
        rows = admin.execute("SELECT run_id, writer_id, writes FROM chamvi_streams ORDER BY id")
        assert list(rows) == [("late" if n % 2 else id, runs[n].id, 2 - n % 2) for n, id in enumerate(IDS)]


@on_loop
async def test_only_the_change_that_is_fenced_invalid_or_unmet_fails(url, admin, proxy):
    async with opened(url, 1) as (store, _, (run,)):
        stale, write = replace(run, claim=Claim("another", run.claim.expires_at)), store.streams.write
        fenced, invalid, unmet, *others = await together(
            [
                write("fenced", [NEW], fence=stale),
                write("\0", [NEW], fence=run),
                write("unmet", [NEW], requires={"base": "tag"}, fence=run),
                *(write(id, [NEW], fence=run) for id in IDS),
            ]
        )
        assert kinds([fenced, invalid]) == [InvalidRunStateError, ValidationError]
        assert (unmet, others) == (False, [True] * COUNT)
        assert [stream.id for stream in await store.streams.find_streams()] == IDS
        assert commits(admin, "chamvi_stream_entries") == 1


@on_loop
async def test_only_the_change_that_fails_on_the_server_fails(url, admin, proxy):
    admin.execute("ALTER TABLE chamvi_stream_entries ADD CHECK (stream_id <> '0')")
    async with opened(url, 0) as (store, _, _):
        refused, *others = await together(append(store, id) for id in IDS)
        assert isinstance(refused, DBAPIError)
        assert others == [True] * (COUNT - 1)
        assert stored(admin) == dict.fromkeys(IDS[1:], 1)


@pytest.mark.parametrize("table", ["chamvi_streams", "chamvi_runs"])
def test_a_change_that_meets_a_lock_waits_alone(database_url, admin, table):
    async def play():
        async with opened(database_url) as (store, _, runs):
            await together(append(store, run.id) for run in runs)
            with admin.connection.transaction():
                admin.execute(f"SELECT FROM {table} WHERE id = %s FOR NO KEY UPDATE", [runs[0].id])
                stuck, *free = (asyncio.ensure_future(append(store, run.id, fence=run)) for run in runs)
                assert await together(free) == [True] * (COUNT - 1)
                assert commits(admin, "chamvi_stream_entries") == 2
                assert not stuck.done()
            assert await stuck
            assert list(stored(admin).values()) == [2] * COUNT

    asyncio.run(play())


def test_a_batch_that_waited_for_a_new_stream_goes_by_what_its_creator_left(
    database_url, admin, store, monkeypatch
):
    monkeypatch.setattr(pooled, "_BATCH_LOCK_WAIT", 60)

    async def play():
        async with opened(database_url, 0) as (other, _, _):
            with store.transaction() as view:
                view.streams.write("0", [BASE])
                calls = together([other.streams.write(id, [NEW], requires={"base": None}) for id in IDS])
                await asyncio.to_thread(wait_until, lambda: admin.execute(WAITING))
            assert await calls == [False, *[True] * (COUNT - 1)]

    asyncio.run(play())
    assert store.streams.find("0") == [BASE]


@on_loop
async def test_the_same_stream_twice_is_as_if_in_turn(url, admin, proxy):
    async with opened(url, 0) as (store, _, _):
        streams = store.streams
        first = await together(streams.write(id, [NEW], requires={"new": None}) for id in "aba")
        assert first == [True, True, False]
        await together(streams.append(id, [b"%d" % n] * 2) for n, id in enumerate("cdc"))
        assert [entry.data for entry in await streams.find("c")] == [b"0", b"0", b"2", b"2"]


@pytest.mark.parametrize("turns", [1, 3])
def test_a_cancelled_caller_harms_no_other(database_url, admin, turns):
    async def play():
        async with opened(database_url, 0) as (store, _, _):
            victim, *calls = (asyncio.ensure_future(append(store, id)) for id in IDS)
            for _ in range(turns):
                await asyncio.sleep(0)
            victim.cancel()
            await together([victim])
            landed = "0" in stored(admin)
            assert await together(calls) == [True] * (COUNT - 1)
            assert stored(admin) == dict.fromkeys(IDS if landed else IDS[1:], 1)

    asyncio.run(play())


@on_loop
async def test_a_lost_answer_is_unknown_to_all_and_nothing_is_sent_again(url, admin, proxy):
    async with opened(proxy.url(url)) as (store, _, _):
        proxy.lose("reply")
        assert kinds(await together(append(store, id) for id in IDS)) == [OperationalError] * COUNT
        wait_until(lambda: not admin.sessions())
        assert stored(admin) == dict.fromkeys(IDS, 1)


@on_loop
async def test_callers_that_a_listener_can_tell_apart_are_not_merged(url, admin, proxy):
    admin.execute(
        "ALTER TABLE chamvi_stream_entries ADD tenant text DEFAULT current_setting('app.tenant', true)"
    )

    async def as_tenant(name, store, id):
        tenant.set(name)
        await append(store, id, tag=name)

    async with opened(url, 0) as (store, engine, _):
        event.listen(
            engine, "begin", lambda on: on.exec_driver_sql(f"SET LOCAL app.tenant = '{tenant.get()}'")
        )
        await asyncio.gather(*(as_tenant("ab"[n % 2], store, id) for n, id in enumerate(IDS)))
    assert admin.value("SELECT count(*) FROM chamvi_stream_entries WHERE tenant = tag") == COUNT
    assert commits(admin, "chamvi_stream_entries") == 2


@on_loop
async def test_changes_in_a_transaction_bypass_batches(url, admin, proxy):
    async with opened(url, 0) as (store, _, _):
        with suppress(ZeroDivisionError):
            async with store.transaction() as view:
                await asyncio.gather(*(append(view if n % 2 else store, id) for n, id in enumerate(IDS)))
                raise ZeroDivisionError
        assert set(stored(admin)) == set(IDS[::2])


@on_loop
async def test_writers_of_the_same_streams_never_build_on_what_is_outdated(url, admin, proxy):
    async def count(streams, id):
        for _ in range(5):
            while True:
                (last,) = await streams.find(id)
                following = last._replace(tag=str(int(last.tag) + 1))
                if await streams.write(id, [following], requires={"count": last.tag}):
                    break

    async with opened(url, 0) as (one, _, _), opened(url, 0) as (other, _, _):
        await together(one.streams.write(id, [StreamEntry("count", b"", "0")]) for id in IDS)
        await asyncio.gather(*(count(store.streams, id) for store in (one, other) * 2 for id in IDS))
    assert list(admin.execute("SELECT DISTINCT tag FROM chamvi_stream_entries")) == [("20",)]
