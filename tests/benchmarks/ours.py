"""Our side of the table of peers: the public API, with default settings."""

import asyncio
from collections import defaultdict
from contextlib import asynccontextmanager, contextmanager
from functools import partial

from sqlalchemy import event, text

from chamvi_store_db import asyncio as aio
from chamvi_store_db import create_database_store, create_store_engine, migrate_store
from tests.benchmarks.loads import SMALL, Jobs, Runs
from tests.benchmarks.workload import LEASE, agent_run, flat, new_run, progress, start


@contextmanager
def sync_store(url):
    engine = create_store_engine(url)
    migrate_store(engine)
    yield create_database_store(engine), engine
    engine.dispose()


@asynccontextmanager
async def async_store(url):
    engine = aio.create_store_engine(url)
    await aio.migrate_store(engine)
    yield aio.create_database_store(engine), engine
    await engine.dispose()


def listen(engine):
    """Listens to the events that Sentry and OpenTelemetry do. Gives the set of statements seen."""
    seen = set()
    event.listen(engine, "before_cursor_execute", lambda connection, cursor, sql, *rest: seen.add(sql))
    event.listen(engine, "after_cursor_execute", lambda *arguments: None)
    event.listen(engine, "handle_error", lambda context: None)
    return seen


@asynccontextmanager
async def async_turns(url, turns, *, listener=False):
    async with async_store(url) as (store, engine):
        seen = listen(engine.sync_engine) if listener else None

        async def run():
            await store.queue.enqueue(new_run())
            while not (claimed := await store.queue.claim_next("worker", LEASE)):
                pass
            run, messages = claimed[0], []
            for index, turn in enumerate(turns):
                messages += turn
                await store.queue.record_progress(run, **progress(run, index, turn, messages))
            return (await store.queue.finish(run, "completed", output="done")).id

        async def read(id):
            assert not listener or seen
            messages = (await store.checkpoints.find_one(id)).messages
            assert [step.output for step in await store.steps.find(id)] == messages
            return messages

        yield Runs(run, read)


def checkpoint(store, id):
    return store.checkpoints.find_one(id).messages


def checkpoint_and_steps(store, id):
    messages = checkpoint(store, id)
    assert [step.output for step in store.steps.find(id)] == messages
    return messages


@contextmanager
def sync_turns(url, turns, *, steps=True):
    """Without `steps`, reading is only what resuming a run takes."""
    with sync_store(url) as (store, _):
        read = checkpoint_and_steps if steps else checkpoint
        yield Runs(partial(agent_run, store, turns), partial(read, store))


@contextmanager
def turns_in_transactions(url, turns):
    with sync_store(url) as (store, engine), engine.connect() as connection:

        def run():
            run, messages = start(store), []
            for index, turn in enumerate(turns):
                messages += turn
                with connection.begin():
                    store.using(connection).queue.record_progress(run, **progress(run, index, turn, messages))
            return store.queue.finish(run, "completed", output="done").id

        yield Runs(run, partial(checkpoint_and_steps, store))


@asynccontextmanager
async def steps(url, turns):
    """From the submit until the worker tells that it has stored the run's end."""
    ended = defaultdict(asyncio.Event)

    async def notify(run):
        ended[run.id].set()

    async def turn(index):
        return turns[index]

    async with async_store(url) as (store, _):
        worker = aio.Worker(store, notify=notify)

        @worker.agent()
        async def support(job, payload):
            for index in range(len(turns)):
                await job.step("turn", turn, index)

        async def run():
            id = (await store.queue.submit("support")).run_id
            await ended[id].wait()
            return id

        async def read(id):
            assert (await store.runs.find_one(id)).status == "completed"
            return flat(step.output for step in await store.steps.find(id))

        async with worker:
            yield Runs(run, read)


@asynccontextmanager
async def jobs(url):
    async with async_store(url) as (store, engine):

        async def count(status):
            return (await store.runs.find(status=status, limit=0)).total

        async def queued():
            found = []
            while page := (await store.runs.find(status="queued", limit=1000, offset=len(found))).data:
                found += [run.trigger.payload for run in page]
            return found

        async def clear():
            async with engine.begin() as connection:
                await connection.execute(text("DELETE FROM chamvi_runs"))

        def working(started):
            worker = aio.Worker(store)

            @worker.agent()
            async def support(job, payload):
                started(payload)

            return worker

        yield Jobs(
            submit=partial(store.queue.submit, "support", SMALL),
            submit_many=lambda number: store.queue.submit_many("support", [SMALL] * number),
            queued=queued,
            clear=clear,
            working=working,
            busy=partial(count, "running"),
            completed=partial(count, "completed"),
        )


@contextmanager
def state(url):
    with sync_store(url) as (store, _):
        yield partial(store.state.set, "support", "key"), partial(store.state.find_one, "support", "key")
