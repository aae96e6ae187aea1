"""Throughput and the tail of a turn, with worker processes that drain one queue."""

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

from chamvi_store_db import create_database_store, create_store_engine
from tests.benchmarks.harness import duration, new_store, table
from tests.benchmarks.workload import LEASE, new_run, progress, transcript

RUNS, TURNS = 1500, 10


def drain(url, barrier):
    store, turns, times = create_database_store(create_store_engine(url)), transcript(TURNS), []
    barrier.wait()
    began = time.time()
    while claimed := store.queue.claim_next("worker", LEASE):
        run, messages = claimed[0], []
        for index, turn in enumerate(turns):
            messages += turn
            start = time.perf_counter()
            store.queue.record_progress(run, **progress(run, index, turn, messages))
            times.append(time.perf_counter() - start)
        store.queue.finish(run, "completed")
    return began, time.time(), times


def measure(server):
    context = multiprocessing.get_context("spawn")
    for count in (1, 2, 4):
        with new_store(server) as (store, engine), context.Manager() as manager:
            for _ in range(RUNS):
                store.queue.enqueue(new_run())
            url, barrier = engine.url.render_as_string(hide_password=False), manager.Barrier(count)
            with ProcessPoolExecutor(count, context) as pool:
                starts, ends, each = zip(*pool.map(drain, [url] * count, [barrier] * count), strict=True)
            assert store.runs.find(status="completed", limit=0).total == RUNS
        cuts = statistics.quantiles([elapsed for times in each for elapsed in times], n=100)
        yield count, f"{RUNS / (max(ends) - min(starts)):.0f}", duration(cuts[49]), duration(cuts[98])


def main(server):
    header = "Workers", "Runs a second", "Median turn", "99th percentile"
    table(f"Worker processes, {TURNS} turns a run", header, measure(server))
