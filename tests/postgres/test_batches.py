"""Calls that wait at the same moment share a commit, and each sees what it would have seen alone."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace

import pytest
from opentelemetry import baggage, context, trace
from sqlalchemy import event
from sqlalchemy.exc import DBAPIError, OperationalError

from chamvi_store_db import Claim, InvalidRunStateError, Progress, ValidationError, create_database_store
from chamvi_store_db import asyncio as aio
from chamvi_store_db.database.execution import batches
from chamvi_store_db.testing.contract.samples import TTL, make_checkpoint, make_full_run, make_step
from tests.support.operators import wait_until

pytest_plugins = ["tests.support.clients"]

COUNT = 8
tenant = ContextVar("tenant")


@asynccontextmanager
async def opened(url, count=COUNT, **options):
    """An async store with its engine, and that many claimed runs."""
    engine = aio.create_store_engine(url, **options)
    try:
        store = aio.create_database_store(engine)
        await store.queue.submit_many("agent", range(count))
        yield store, engine.sync_engine, await store.queue.claim_next("worker", TTL, limit=count)
    finally:
        await engine.dispose()


def on_loop(test):
    def run(database_url, admin, proxy):
        asyncio.run(test(database_url, admin, proxy))

    return run


def turn(store, run, index=0, name=None):
    messages = [f"{run.id} {n}" for n in range(index + 1)]
    steps = [make_step(run.id, 2 * index + n, name=name, output=messages[-1]) for n in range(2)]
    checkpoint = make_checkpoint(run.id, index, messages=messages)
    return store.queue.record_progress(run, steps=steps, checkpoint=checkpoint, renew=TTL)


def together(calls):
    return asyncio.gather(*calls, return_exceptions=True)


def commits(admin, table="chamvi_steps"):
    return admin.value(f"SELECT count(DISTINCT xmin::text) FROM {table}")


def stepped(admin):
    return dict(admin.execute("SELECT run_id, count(*) FROM chamvi_steps GROUP BY 1"))


def kinds(results):
    return [type(result) for result in results]


@on_loop
async def test_submits_turns_and_finishes_each_share_one_commit(url, admin, proxy):
    async with opened(url, 0) as (store, _, _):
        claims = await together(
            store.queue.submit("a", n, key=n, labels={"n": f'"{{{n}\\'}) for n in range(COUNT)
        )
        assert commits(admin, "chamvi_runs") == commits(admin, "chamvi_idempotency_keys") == 1
        runs = await store.queue.claim_next("worker", TTL, limit=COUNT)
        assert [(run.id, run.trigger.payload) for run in runs] == [
            (c.run_id, n) for n, c in enumerate(claims)
        ]
        assert [run.id for run in (await store.runs.find(labels={"n": '"{3\\'})).data] == [runs[3].id]
        for index in range(3):
            assert kinds(await together(turn(store, run, index) for run in runs)) == [Progress] * COUNT
        assert commits(admin) == 3
        ended = await together(store.queue.finish(run, "completed", output=run.id) for run in runs)
        assert commits(admin, "chamvi_runs") == 1
        for run, result in zip(runs, ended, strict=True):
            messages = [f"{run.id} {n}" for n in range(3)]
            assert result == await store.runs.find_one(run.id)
            assert result.output == run.id
            assert (await store.checkpoints.find_one(run.id)).messages == messages
            steps = [(step.index, step.output) for step in await store.steps.find(run.id)]
            assert steps == [(n, messages[n // 2]) for n in range(6)]


@on_loop
async def test_turns_share_a_commit_however_many_steps_each_has(url, admin, proxy):
    async with opened(url) as (store, _, runs):
        steps = {
            run.id: [make_step(run.id, 0, name=str(n) if n % 3 else None) for n in range(1 + 2 * count)]
            for count, run in enumerate(runs)
        }
        await together(store.queue.record_progress(run, steps=steps[run.id]) for run in runs)
        assert commits(admin) == 1
        assert {run.id: await store.steps.find(run.id) for run in runs} == steps


@on_loop
async def test_runs_with_a_concurrency_key_share_commits_and_keep_their_order(url, admin, proxy):
    async with opened(url, 0) as (store, _, _):
        queue = store.queue
        await queue.submit("a", id="x0", concurrency_key="x")
        ids = ["y0", "x1", "z0", "y1", "z1", "x2", "y2", "z2"]
        await together(queue.submit("a", id=id, key=id, concurrency_key=id[0]) for id in ids)
        assert commits(admin, "chamvi_runs") == 2
        for place in "012":
            runs = await queue.claim_next("worker", TTL, limit=COUNT)
            assert sorted(run.id for run in runs) == [key + place for key in "xyz"]
            await together(queue.finish(run, "completed") for run in runs)
        assert commits(admin, "chamvi_runs") == 3
        assert admin.value("SELECT count(*) FROM chamvi_key_lines") == 0


@on_loop
async def test_children_share_commits_and_the_last_wakes_its_parent(url, admin, proxy):
    async with opened(url, 2) as (store, _, (parent, cancelled)):
        queue = store.queue
        await queue.cancel(cancelled.id)
        parents = [cancelled, *[parent] * 6]
        stillborn, *claims = await together(queue.submit("child", parent=each) for each in parents)
        assert (await store.runs.find_one(stillborn.run_id)).status == "cancelled"
        assert commits(admin, "chamvi_runs WHERE status = 'queued'") == 1
        await queue.pause_for(parent, [claim.run_id for claim in claims])
        children = await queue.claim_next("worker", TTL, limit=COUNT)
        for some, status in (children[:3], "waiting"), (children[3:], "interrupted"):
            await together(queue.finish(child, "completed") for child in some)
            assert (await store.runs.find_one(parent.id)).status == status
        assert commits(admin, "chamvi_runs WHERE status = 'completed'") == 2


@on_loop
async def test_a_locked_line_or_parent_holds_up_only_its_own_calls(url, admin, proxy):
    async with opened(url, 1) as (store, _, (parent,)):
        queue = store.queue
        await together(queue.submit("a", id=key, concurrency_key=key) for key in "xyz")
        held, *free = await queue.claim_next("worker", TTL, limit=COUNT)
        with admin.connection.transaction():
            admin.execute("SELECT FROM chamvi_key_lines WHERE concurrency_key = 'x' FOR UPDATE")
            admin.execute("SELECT FROM chamvi_runs WHERE id = %s FOR UPDATE", [parent.id])
            calls = [
                queue.finish(held, "completed"),
                queue.submit("a", concurrency_key="x"),
                queue.submit("child", parent=parent),
            ]
            stuck = list(map(asyncio.ensure_future, calls))
            await asyncio.gather(
                *(queue.finish(run, "completed") for run in free),
                *(queue.submit("a", concurrency_key=key) for key in "vw"),
                *(queue.submit("child", parent=held) for _ in range(2)),
            )
            assert not any(call.done() for call in stuck)
        assert commits(admin, "chamvi_runs WHERE id IN ('y', 'z')") == 1
        assert commits(admin, "chamvi_runs WHERE concurrency_key IN ('v', 'w')") == 1
        assert commits(admin, "chamvi_runs WHERE parent_id = 'x'") == 1
        await asyncio.gather(*stuck)
        assert len(await queue.claim_next("worker", TTL, agent="a", limit=COUNT)) == 3


@on_loop
async def test_claims_of_one_run_share_a_commit_if_their_terms_are_the_same(url, admin, proxy):
    async with opened(url, 0) as (store, _, _):
        ids = [claim.run_id for claim in await store.queue.submit_many("a", range(5))]
        await store.queue.submit_many("b", range(3))
        terms = [("w", TTL, "a")] * 7 + [("w", TTL, "b"), ("v", TTL, "b"), ("w", 9 * TTL, "b")]
        claimed = await together(store.queue.claim_next(name, ttl, agent=agent) for name, ttl, agent in terms)
        assert [[run.id for run in runs] for runs in claimed[:7]] == [*([id] for id in ids), [], []]
        assert commits(admin, "chamvi_runs") == 4
        for (name, ttl, agent), runs in zip(terms, claimed, strict=True):
            for run in runs:
                assert (run.claim.owner[0], run.claim.expires_at, run.agent) == (
                    name,
                    run.updated_at + ttl,
                    agent,
                )
        assert len({run.claim.owner for runs in claimed for run in runs}) == 8


@on_loop
async def test_a_batch_keeps_every_column_and_gives_back_large_values(url, admin, proxy):
    async with opened(url, 0) as (store, _, _):
        full = replace(make_full_run(), status="queued", claim=None, concurrency_key=None, conversation=None)
        trigger = replace(full.trigger, payload="é" * 20_000, concurrency_key=None, idempotency_key=None)
        given = [replace(full, id=str(n), trigger=replace(trigger, parent=None)) for n in range(COUNT)]
        await together(map(store.queue.enqueue, given))
        assert commits(admin, "chamvi_runs") == 1
        assert [await store.runs.find_one(run.id) for run in given] == given
        changed = await together(store.runs.update(run.id, updated_at=run.updated_at) for run in given)
        assert changed == given
        assert commits(admin, "chamvi_runs") == 1


@on_loop
async def test_the_large_values_that_a_batch_leaves_out_come_from_one_read(url, admin, proxy):
    async with opened(url, 0) as (store, engine, _):
        payloads, shown = [str(n) * 10_000 for n in range(COUNT)], []
        await store.queue.submit_many("a", payloads)
        runs = await store.queue.claim_next("worker", TTL, limit=COUNT)
        event.listen(engine, "before_cursor_execute", lambda *arguments: shown.append(arguments[2]))
        ended = await together(store.queue.finish(run, "completed") for run in runs)
        assert [run.trigger.payload for run in ended] == payloads
        assert len(shown) == 2


@on_loop
async def test_reads_of_steps_share_one_statement(url, admin, proxy):
    async with opened(url, 3) as (store, engine, (one, other, empty)):
        shown = []
        for run, index, name in (one, 1, "c"), (other, 0, "x"), (one, 0, "a"), (one, 0, "b"):
            await store.steps.insert(make_step(run.id, index, name=name))
        event.listen(engine, "before_cursor_execute", lambda *arguments: shown.append(arguments[2]))
        found = await together(map(store.steps.find, [one.id, empty.id, other.id, "\0", one.id]))
        assert ["".join(step.name for step in steps) for steps in found] == ["abc", "", "x", "", "abc"]
        assert len(shown) == 1


@on_loop
async def test_a_batch_is_bounded_in_calls_and_in_bytes(url, admin, proxy):
    async with opened(url, 0) as (store, _, _):
        await together(store.queue.submit("a") for _ in range(batches.MOST_CALLS + 2))
        assert commits(admin, "chamvi_runs") == 2
        await together(store.queue.submit("a", "x" * 60_000) for _ in range(18))
        assert commits(admin, "chamvi_runs") == 4


@on_loop
async def test_many_steps_count_towards_a_calls_size(url, admin, proxy):
    async with opened(url, 2) as (store, _, runs):
        steps = {run.id: [make_step(run.id, name="n" * 255)] * 300 for run in runs}
        await together(store.queue.record_progress(run, steps=steps[run.id]) for run in runs)
        assert commits(admin) == 2


@on_loop
async def test_batches_work_on_a_loop_whose_task_factory_wraps_coroutines(url, admin, proxy):
    async def traced(work):
        return await work

    async with opened(url) as (store, _, runs):
        asyncio.get_running_loop().set_task_factory(lambda loop, work: asyncio.Task(traced(work), loop=loop))
        async with asyncio.timeout(20):
            assert kinds(await together(turn(store, run) for run in runs)) == [Progress] * COUNT
        assert commits(admin) == 1


@pytest.mark.parametrize("starts_late", [False, True])
def test_a_batch_that_fails_to_start_is_sent_one_by_one(database_url, admin, monkeypatch, starts_late):
    def fail(serve):
        if starts_late:
            asyncio.get_running_loop().call_soon(serve)
        raise RuntimeError("can't start new thread")

    async def play():
        async with opened(database_url) as (store, _, runs), asyncio.timeout(20):
            monkeypatch.setattr(batches, "run_detached", fail)
            results = await together(turn(store, run) for run in runs)
            assert kinds(results) == [RuntimeError, *[Progress] * (COUNT - 1)]
            assert stepped(admin) == {run.id: 2 for run in runs[1:]}

    asyncio.run(play())


@on_loop
async def test_only_the_call_that_is_fenced_or_invalid_fails(url, admin, proxy):
    async with opened(url) as (store, _, (fenced, invalid, *others)):
        stale = replace(fenced, claim=Claim("another", fenced.claim.expires_at))
        calls = [turn(store, stale), turn(store, invalid, name="\0"), *(turn(store, run) for run in others)]
        assert kinds(await together(calls)) == [InvalidRunStateError, ValidationError, *[Progress] * 6]
        assert stepped(admin) == {run.id: 2 for run in others}
        assert commits(admin) == 1


@on_loop
async def test_only_the_call_that_fails_on_the_server_fails(url, admin, proxy):
    admin.execute("ALTER TABLE chamvi_steps ADD CHECK (name <> 'refused')")
    async with opened(url) as (store, _, runs):
        results = await together(
            turn(store, run, name="refused" if run is runs[3] else "fine") for run in runs
        )
        assert isinstance(results.pop(3), DBAPIError)
        assert kinds(results) == [Progress] * (COUNT - 1)
        assert stepped(admin) == {run.id: 2 for run in runs if run is not runs[3]}


@pytest.mark.parametrize("table", ["chamvi_runs", "chamvi_checkpoints"])
def test_calls_on_locked_rows_wait_alone_and_hold_no_lane(database_url, admin, table):
    key = "id" if table == "chamvi_runs" else "run_id"

    async def play():
        async with opened(database_url) as (store, _, runs):
            await together(turn(store, run) for run in runs)
            held, free = runs[:5], runs[5:]
            with admin.connection.transaction():
                ids = [run.id for run in held]
                admin.execute(f"SELECT FROM {table} WHERE {key} = ANY(%s) FOR UPDATE", [ids])
                stuck = [asyncio.ensure_future(turn(store, run, 1)) for run in held[:2]]
                await together(turn(store, run, 1) for run in free)
                for run in held[2:]:  # each takes a lane, since it comes alone
                    stuck.append(asyncio.ensure_future(turn(store, run, 1)))
                    await asyncio.sleep(0.002)
                assert kinds(await together(turn(store, run, 2) for run in free)) == [Progress] * 3
                assert not any(call.done() for call in stuck)
            assert kinds(await together(stuck)) == [Progress] * 5
            assert stepped(admin) == {run.id: 4 if run in held else 6 for run in runs}

    asyncio.run(play())


@on_loop
async def test_the_same_run_id_or_key_twice_is_as_if_in_turn(url, admin, proxy):
    async with opened(url, 2) as (store, _, (run, other)):
        submit, finish = store.queue.submit, store.queue.finish
        by_id = await together(submit("a", n, id=id) for n, id in enumerate("xyxx"))
        assert [claim.created for claim in by_id] == [True, True, False, False]
        assert (await store.runs.find_one("x")).trigger.payload == 0
        by_key = await together(submit("a", key=key) for key in "klkk")
        assert [claim.created for claim in by_key] == [True, True, False, False]
        assert by_key[0].run_id == by_key[2].run_id == by_key[3].run_id
        again = await together([submit("a", key="k"), submit("a", id="x", key="m"), submit("a", key="n")])
        assert [claim.created for claim in again] == [False, False, True]
        assert (await submit("a", key="m")).created

        await together([turn(store, run), turn(store, other), turn(store, run, 1)])
        assert stepped(admin) == {run.id: 4, other.id: 2}
        first, _, second = await together(finish(each, "completed") for each in (run, other, run))
        assert first.status == "completed"
        assert isinstance(second, InvalidRunStateError)


@pytest.mark.parametrize("victim", [0, 3], ids=["the first", "another"])
@pytest.mark.parametrize("turns", [1, 2, 3, 4])
def test_a_cancelled_caller_harms_no_other(database_url, admin, victim, turns):
    async def play():
        async with opened(database_url) as (store, engine, runs):
            calls = [asyncio.ensure_future(turn(store, run)) for run in runs]
            for _ in range(turns):
                await asyncio.sleep(0)
            calls[victim].cancel()
            await together([calls.pop(victim)])
            stored = stepped(admin).get(runs[victim].id)
            assert kinds(await together(calls)) == [Progress] * (COUNT - 1)
            counts = stepped(admin)
            assert counts.pop(runs[victim].id, None) == stored  # nothing lands after the call has ended
            assert list(counts.values()) == [2] * (COUNT - 1)
            assert engine.pool.checkedout() == 0
            assert not store.queue._sync._executor._batches._lines

    asyncio.run(play())


@on_loop
async def test_a_caller_cancelled_while_its_batch_awaits_a_connection_stores_nothing(url, admin, proxy):
    async with opened(url, pool_size=1, max_overflow=0) as (store, _, runs):
        async with store.transaction():
            calls = [asyncio.ensure_future(turn(store, run)) for run in runs]
            await asyncio.sleep(0.02)
            calls[0].cancel()
            await together(calls[:1])
        await together(calls)
        assert stepped(admin) == {run.id: 2 for run in runs[1:]}


@pytest.mark.parametrize(("half", "stored"), [("request", 0), ("reply", COUNT)])
def test_a_lost_connection_is_unknown_to_all_and_nothing_is_sent_again(
    database_url, admin, proxy, half, stored
):
    async def play():
        async with opened(proxy.url(database_url)) as (store, _, runs):
            proxy.lose(half)
            results = await together(turn(store, run) for run in runs)
            assert kinds(results) == [OperationalError] * COUNT
            assert all(error.connection_invalidated for error in results)
            assert proxy.connections == 1
            wait_until(lambda: not admin.sessions())
            assert list(stepped(admin).values()) == [2] * stored

    asyncio.run(play())


@pytest.mark.parametrize("carrier", ["variable", "baggage"])
def test_callers_that_a_listener_can_tell_apart_are_not_merged(database_url, admin, carrier):
    admin.execute("ALTER TABLE chamvi_steps ADD tenant text DEFAULT current_setting('app.tenant', true)")
    read = tenant.get if carrier == "variable" else lambda: baggage.get_baggage("tenant")
    write = (
        tenant.set if carrier == "variable" else lambda n: context.attach(baggage.set_baggage("tenant", n))
    )

    merged = 2 if carrier == "variable" else COUNT  # each task's baggage is an object of its own

    async def as_tenant(name, store, run):
        write(name)
        with trace.use_span(trace.NonRecordingSpan(trace.SpanContext(1, id(run), False))):
            await turn(store, run, name=name)

    async def play():
        async with opened(database_url) as (store, engine, runs):
            shown = []
            event.listen(engine, "begin", lambda on: on.exec_driver_sql(f"SET LOCAL app.tenant = '{read()}'"))
            event.listen(engine, "before_cursor_execute", lambda *arguments: shown.append(arguments[2]))
            await asyncio.gather(*(as_tenant("ab"[n % 2], store, run) for n, run in enumerate(runs)))
            assert sum(text.startswith("/* chamvi queue.record_progress */") for text in shown) == merged

    asyncio.run(play())
    assert admin.value("SELECT count(*) FROM chamvi_steps WHERE tenant = name") == 2 * COUNT
    assert commits(admin) == merged


@on_loop
async def test_calls_in_a_transaction_bypass_batches(url, admin, proxy):
    async with opened(url) as (store, _, runs):
        with suppress(ZeroDivisionError):
            async with store.transaction() as view:
                await asyncio.gather(*(turn(view if n % 2 else store, run) for n, run in enumerate(runs)))
                raise ZeroDivisionError
        assert set(stepped(admin)) == {run.id for run in runs[::2]}


def threads_take_turns(store, before=lambda run: None):
    store.queue.submit_many("agent", range(16))
    runs = store.queue.claim_next("worker", TTL, limit=16)

    def play(run):
        before(run)
        for index in range(10):
            turn(store, run, index, name=run.id)
        return store.checkpoints.find_one(run.id).messages

    with ThreadPoolExecutor(15) as threads:
        others = threads.map(play, runs[1:])
        assert [play(runs[0]), *others] == [[f"{run.id} {n}" for n in range(10)] for run in runs]


def test_threads_share_commits_while_the_lanes_are_busy(engine, admin):
    admin.execute("ALTER TABLE chamvi_steps ADD CHECK (pg_sleep(0.0001) IS NOT NULL)")
    threads_take_turns(create_database_store(engine))
    assert list(stepped(admin).values()) == [20] * 16
    assert commits(admin) < 160


def test_threads_are_not_merged_under_a_listener(engine, admin):
    admin.execute("ALTER TABLE chamvi_steps ADD tenant text DEFAULT current_setting('app.tenant', true)")
    local = threading.local()
    local.tenant = ""
    event.listen(engine, "begin", lambda on: on.exec_driver_sql(f"SET LOCAL app.tenant = '{local.tenant}'"))
    threads_take_turns(create_database_store(engine), lambda run: setattr(local, "tenant", run.id))
    assert admin.value("SELECT count(*) FROM chamvi_steps WHERE tenant = name") == 320


def test_renew_gets_through_while_others_hold_every_connection(connect, admin):
    client = connect(pool_size=1, max_overflow=0)
    client.store.queue.submit("agent")
    runs = client.store.queue.claim_next("worker", TTL)
    with client.store.transaction():
        (progress,) = client.store.queue.renew(runs, 2 * TTL)
        assert progress.claim_expires_at == runs[0].claim.expires_at + TTL
        wait_until(lambda: admin.sessions() == 1)
