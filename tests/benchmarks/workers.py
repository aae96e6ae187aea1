"""The worker: its steps, a drain of empty jobs, and the time from a submit to the start of its run."""

import asyncio
import statistics
import time

import chamvi_store_db as db
from chamvi_store_db import asyncio as aio
from tests.benchmarks.harness import duration, new_store, table

ROUNDS, STEPS, JOBS, SUBMITS = 3, 4000, 10_000, 200
RESULT = {"role": "assistant", "content": "A reply of some length. " * 10}


class Sync:
    def __init__(self, url):
        self.engine = db.create_store_engine(url)
        self.store = db.create_database_store(self.engine)
        self.starts = []

    def worker(self, concurrency=None):
        worker = db.Worker(self.store, concurrency=concurrency)

        @worker.agent()
        def agent(job, steps):
            self.starts.append(time.perf_counter())
            for _ in range(steps):
                job.step("think", RESULT.copy)

        return worker

    def wait(self, result):
        return result

    def submit_to_idle_worker(self):
        with self.worker():
            for _ in range(SUBMITS):
                time.sleep(0.02)
                yield time.perf_counter()
                self.store.queue.submit("agent", 0)
            time.sleep(0.1)


class Async:
    def __init__(self, url, runner):
        self.engine = aio.create_store_engine(url)
        self.store = aio.create_database_store(self.engine)
        self.starts, self.wait = [], runner.run

    def worker(self, concurrency=None):
        worker = aio.Worker(self.store, concurrency=concurrency)

        async def think():
            return RESULT

        @worker.agent()
        async def agent(job, steps):
            self.starts.append(time.perf_counter())
            for _ in range(steps):
                await job.step("think", think)

        return worker

    def submit_to_idle_worker(self):
        async def submit():
            times = []
            async with self.worker():
                for _ in range(SUBMITS):
                    await asyncio.sleep(0.02)
                    times.append(time.perf_counter())
                    await self.store.queue.submit("agent", 0)
                await asyncio.sleep(0.1)
            return times

        return self.wait(submit())


def drain(face, runs, steps, concurrency=None):
    """The seconds that a worker takes for runs that are already queued."""
    face.wait(face.store.queue.submit_many("agent", [steps] * runs))
    began = time.perf_counter()
    face.wait(face.worker(concurrency).run_until_idle())
    elapsed = time.perf_counter() - began
    assert face.wait(face.store.runs.find(status="completed", limit=0)).total == len(face.starts)
    return elapsed


def steps_a_second(runs):
    steps = STEPS // runs if runs > 1 else STEPS // 4
    return lambda face: runs * steps / drain(face, runs, steps, runs)


def submit_to_start(face):
    face.starts.clear()
    submits = list(face.submit_to_idle_worker())
    return statistics.median(start - submit for start, submit in zip(face.starts, submits, strict=True))


WORK = {
    "`job.step`, one run": (steps_a_second(1), "{:,.0f} a second".format),
    "`job.step`, 200 runs": (steps_a_second(200), "{:,.0f} a second".format),
    f"Drain {JOBS:,} empty jobs": (lambda face: JOBS / drain(face, JOBS, 0), "{:,.0f} a second".format),
    "From submit to start, on an idle worker": (submit_to_start, duration),
}


def measure(server):
    for title, (work, shown) in WORK.items():
        with new_store(server) as (_, one), new_store(server) as (_, other), asyncio.Runner() as runner:
            faces = Async(one.url, runner), Sync(other.url)
            rounds = [[work(face) for face in faces] for _ in range(ROUNDS)]
            for face in faces:
                face.wait(face.engine.dispose())
        yield title, *(shown(statistics.median(each)) for each in zip(*rounds, strict=True))


def main(server):
    table(f"The worker, median of {ROUNDS} rounds", ("Work", "Async", "Sync"), measure(server))
