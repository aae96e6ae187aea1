"""Kills a worker process at every point of a run, and lets another worker finish each of those runs.

A point is a call of a model or a tool, or the moment before or after one of the worker's writes.
"""

import asyncio
import itertools
import os
import pkgutil
import signal
from collections import Counter, defaultdict
from datetime import timedelta
from typing import NamedTuple

from chamvi_store_db import Run, current_job
from chamvi_store_db import asyncio as aio
from chamvi_store_db.testing import ManualClock
from tests.support.operators import cli
from tests.support.processes import context
from tests.worker.rig import Wrapped

WRITES = ("queue.record_progress", "queue.pause", "queue.finish", "streams.append", "streams.write")
calls = defaultdict(Counter)
fuse = None
"""In a process that is to die: how many points it has left."""


class Recovered(NamedTuple):
    run: Run
    stored: Counter
    """The names of the steps that the dead worker had stored."""
    calls: Counter
    """What the second worker called."""
    steps: list


def point():
    global fuse
    if fuse == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    fuse = fuse and fuse - 1


def called(name):
    """For a fake model or a tool, with the name of its step."""
    point()
    calls[current_job().run.id][name] += 1


async def work(url, agent, ids, clock, submit=False):
    """Works on the runs to their ends, and says yes to each question."""

    async def around(name, call):
        if name in WRITES:
            point()
        result = await call()
        if name in WRITES:
            point()
        return result

    engine = aio.create_store_engine(url)
    store, stored = aio.create_database_store(engine, clock=clock), {}
    worker = aio.Worker(Wrapped(store, around, is_async=True))

    async def observed(job, payload):
        if job.run.id not in stored:
            stored[job.run.id] = Counter(step.name for step in await store.steps.find(job.run.id))
        return await agent(job, store)

    for id in ids:
        worker.agent(id)(observed)
        if submit:
            await store.queue.submit(id, id=id)
    await worker.run_until_idle()
    while waiting := [run for id in ids if (run := await store.runs.find_one(id)).status == "waiting"]:
        for run in waiting:
            await store.queue.resume(run.id, run.waiting.approval_id, "yes")
        await worker.run_until_idle()
    ends = [(await store.runs.find_one(id), await store.steps.find(id)) for id in ids]
    await engine.dispose()
    return [Recovered(run, stored.get(run.id), calls.pop(run.id, Counter()), steps) for run, steps in ends]


def kill_each(url, agent_name):
    """Imports the framework once, and forks a worker for each point. Exits with how many it killed."""
    global fuse
    agent = pkgutil.resolve_name(agent_name)
    asyncio.run(work(url, agent, ["whole"], ManualClock(), submit=True))  # fills the caches that forks share
    for number in itertools.count():
        if (pid := os.fork()) == 0:
            fuse = number
            asyncio.run(work(url, agent, [f"run-{number}"], ManualClock(), submit=True))
            os._exit(0)
        if os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) != -signal.SIGKILL:
            raise SystemExit(number)


def killed_everywhere(url, agent, expected):
    """Runs `agent(job, store)`, whose calls are `expected`. Checks that none that was stored is repeated."""
    process = context.Process(target=kill_each, args=(url, f"{agent.__module__}:{agent.__name__}"))
    process.start()
    process.join()
    assert process.exitcode > 3 * sum(expected.values())
    clock = ManualClock()
    clock.advance(timedelta(hours=1))
    recovered = asyncio.run(work(url, agent, [f"run-{n}" for n in range(process.exitcode)], clock))
    for each in recovered:
        assert each.run.status == "completed", each.run.error
        names = Counter(step.name for step in each.steps)
        stored = names if each.stored is None else each.stored  # it had finished the run
        assert {name: stored[name] + each.calls[name] for name in expected} == expected
        assert {name: names[name] for name in expected} == expected
    shown = cli("show", recovered[len(recovered) // 2].run.id, env={"DATABASE_URL": url, "COLUMNS": "200"})
    assert all(shown.stdout.count(name) >= count for name, count in expected.items()), shown.stdout
    return recovered
