"""The workloads of the table of peers. Each is the same for every side, and checks what the side stored."""

import asyncio
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from typing import NamedTuple

import psycopg

from tests.benchmarks.rounds import Sample
from tests.benchmarks.workload import flat, transcript

SMALL = {"plan": "pro", "seats": 3, "tags": ["early", "eu"]}
READ_BACK = 16  # runs in each round, picked at random


class Runs(NamedTuple):
    """What a set-up gives for the turns that it was called with."""

    store: Callable
    """Stores one whole run, and gives its id."""
    read: Callable
    """The messages of the run with that id."""


class Jobs(NamedTuple):
    """What a set-up gives for a queue whose jobs carry `SMALL`."""

    submit: Callable
    submit_many: Callable
    queued: Callable
    """The payloads of the jobs that wait."""
    clear: Callable
    working: Callable = None
    """A context in which a worker calls the given function with the payload of each job."""
    busy: Callable = None
    """Whether a job that has started is not yet committed as done."""
    completed: Callable = None
    """How many jobs have ever succeeded."""


def some(ids):
    assert len(set(ids)) == len(ids)
    return random.sample(ids, min(len(ids), READ_BACK))


async def in_tasks(setup, meter, *, tasks, turns, runs=1):
    """Each task stores that many runs, one after another."""
    messages = transcript(turns, seed=turns)
    async with setup(messages) as side:

        async def task():
            return [await side.store() for _ in range(runs)]

        while True:
            with meter.timing(tasks * runs * turns) as sample:
                ids = await asyncio.gather(*(task() for _ in range(tasks)))
            for id in some(flat(ids)):
                assert await side.read(id) == flat(messages)
            yield sample


async def in_threads(setup, meter, *, threads, turns, runs=1):
    messages = transcript(turns, seed=turns)
    with setup(messages) as side, ThreadPoolExecutor(threads) as pool:
        while True:
            with meter.timing(threads * runs * turns) as sample:
                ids = list(pool.map(lambda _: side.store(), range(threads * runs)))
            for id in some(ids):
                assert side.read(id) == flat(messages)
            yield sample


async def loading(setup, meter, *, turns, calls=20):
    """The reader is set up apart from the writer, so it remembers nothing of the run."""
    messages = transcript(turns, seed=turns)
    with setup(messages) as writer:
        id = writer.store()
    with setup(messages) as reader:
        while True:
            with meter.timing(calls) as sample:
                for _ in range(calls):
                    loaded = reader.read(id)
            assert loaded == flat(messages)
            yield sample


async def wal(setup, meter, *, turns):
    messages = transcript(turns, seed=turns)
    with setup(messages) as side, psycopg.connect(meter.url, autocommit=True) as connection:

        def position():
            return int(connection.execute("SELECT pg_current_wal_insert_lsn() - '0/0'").fetchone()[0])

        while True:
            start, id = position(), side.store()
            sample = Sample(position() - start)
            assert side.read(id) == flat(messages)
            yield sample


async def small_calls(setup, meter, *, writing, calls=200):
    with setup() as (write, read):
        while True:
            value = SMALL | {"seats": random.randrange(1000)}
            if not writing:
                write(value)
            with meter.timing(calls) as sample:
                for _ in range(calls):
                    write(value) if writing else read()
            assert read() == value
            yield sample


async def submitting(setup, meter, *, tasks=1, calls=1, bulk=None):
    """Each task makes that many calls, of one job or of `bulk` jobs."""
    total = tasks * calls * (bulk or 1)
    async with setup() as jobs:

        async def task():
            for _ in range(calls):
                await (jobs.submit_many(bulk) if bulk else jobs.submit())

        while True:
            with meter.timing(total) as sample:
                await asyncio.gather(*(task() for _ in range(tasks)))
            assert await jobs.queued() == [SMALL] * total
            await jobs.clear()
            yield sample


async def settle(jobs):
    while await jobs.busy():
        await asyncio.sleep(0.002)


async def draining(setup, meter, *, count):
    """From the start of a worker until the database shows every job as done."""
    payloads, all_started, completed = [], asyncio.Event(), 0

    def started(payload):
        payloads.append(payload)
        if len(payloads) == count:
            all_started.set()

    async with setup() as jobs:
        while True:
            for _ in range(count // 1000):
                await jobs.submit_many(1000)
            with psycopg.connect(meter.url, autocommit=True) as connection:
                connection.execute("VACUUM ANALYZE")  # or it would be luck whose round autovacuum came before
            async with AsyncExitStack() as stack:
                with meter.timing(count) as sample:
                    await stack.enter_async_context(jobs.working(started))
                    await all_started.wait()
                    await settle(jobs)
            completed += count
            assert payloads == [SMALL] * count
            assert await jobs.completed() == completed
            payloads.clear()
            all_started.clear()
            yield sample


async def waking(setup, meter, *, count=20):
    """From just before a submit until its job starts, on an idle worker in the same process."""
    starts, completed = asyncio.Queue(), 0
    async with (
        setup() as jobs,
        jobs.working(lambda payload: starts.put_nowait((time.perf_counter(), payload))),
    ):
        while True:
            waits = []
            with meter.timing(count) as sample:
                for _ in range(count):
                    await asyncio.sleep(random.uniform(0.01, 0.02))
                    before = time.perf_counter()
                    await jobs.submit()
                    started, payload = await starts.get()
                    waits.append(started - before)
                    assert payload == SMALL
            await settle(jobs)
            completed += count
            assert await jobs.completed() == completed
            sample.cost = statistics.median(waits)
            yield sample
