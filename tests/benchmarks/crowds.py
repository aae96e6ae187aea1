"""Runs of several kinds, submitted by 100 tasks at once and then drained by an async worker."""

import asyncio
import statistics
import time
from contextlib import contextmanager

import uvloop

from chamvi_store_db import asyncio as aio
from tests.benchmarks.harness import duration, new_database, table, unique
from tests.benchmarks.ours import async_store
from tests.benchmarks.workload import CORPUS, LEASE

ROUNDS, TASKS, EACH = 3, 100, 20
KINDS = {
    "Plain": lambda number, parent: {},
    "With a payload of 2 KB": lambda number, parent: {"payload": CORPUS[number : number + 2000]},
    "With an idempotency key": lambda number, parent: {"key": unique()},
    "With a concurrency key of its own": lambda number, parent: {"concurrency_key": unique()},
    "On 200 concurrency keys": lambda number, parent: {"concurrency_key": number % 200},
    "As children that one parent awaits": lambda number, parent: {"parent": parent},
}


@contextmanager
def timed(times):
    began = time.perf_counter()
    yield
    times.append((time.perf_counter() - began) / (TASKS * EACH))


async def measure(url, options):
    submits, drains = [], []
    async with async_store(url) as (store, _):
        queue, worker = store.queue, aio.Worker(store)

        @worker.agent()
        async def agent(job, payload):
            return "done"

        async def submit(first, parent):
            numbers = range(first, first + EACH)
            return [(await queue.submit("agent", **options(number, parent))).run_id for number in numbers]

        for _ in range(1 + ROUNDS):
            await queue.submit("parent")
            (parent,) = await queue.claim_next("bench", LEASE, agent="parent")
            with timed(submits):
                ids = await asyncio.gather(*(submit(task * EACH, parent) for task in range(TASKS)))
            if "parent" in options(0, parent):
                await queue.pause_for(parent, [id for some in ids for id in some])
            with timed(drains):
                await worker.run_until_idle()
            await queue.cancel(parent.id)
        done = await store.runs.find(agent="agent", status="completed", limit=0)
        assert done.total == (1 + ROUNDS) * TASKS * EACH
    return (duration(statistics.median(times[1:])) for times in (submits, drains))


def main(server):
    rows = ((kind, *uvloop.run(measure(new_database(server), each))) for kind, each in KINDS.items())
    table(f"Each of {TASKS * EACH:,} runs, median of {ROUNDS} rounds", ("Runs", "Submit", "Drain"), rows)
