"""A heartbeat in a crowd, and what a run costs where prepared statements are hard to keep."""

import asyncio
import itertools
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from sqlalchemy import text
from sqlalchemy.orm import Session

from chamvi_store_db import asyncio as aio
from chamvi_store_db import create_database_store, create_store_engine, migrate_store
from chamvi_store_db.testing.postgres import Postgres
from tests.benchmarks.harness import duration, new_database, new_store, table
from tests.benchmarks.workload import LEASE, agent_run, start, transcript

BEATS = 20
TENANTS = 50


async def among_tasks(url, run, count):
    engine, beats, served = aio.create_store_engine(url), [], [0] * count
    store = aio.create_database_store(engine)

    async def busy(n):
        while len(beats) < BEATS:
            await store.state.set("support", str(n), served[n])
            served[n] += 1

    async def beat():
        while len(beats) < BEATS:
            await asyncio.sleep(0.05)
            sent = time.perf_counter()
            await store.queue.record_progress(run, renew=LEASE)
            beats.append(time.perf_counter() - sent)

    await asyncio.gather(beat(), *map(busy, range(count)))
    await engine.dispose()
    return beats, served


def among_threads(store, run, count):
    beats, served, ready = [], [0] * count, threading.Barrier(count + 1)

    def busy(n):
        ready.wait()
        while len(beats) < BEATS:
            store.state.set("support", str(n), served[n])
            served[n] += 1

    with ThreadPoolExecutor(count) as threads:
        calls = threads.map(busy, range(count))
        ready.wait()
        while len(beats) < BEATS:
            time.sleep(0.05)
            sent = time.perf_counter()
            store.queue.record_progress(run, renew=LEASE)
            beats.append(time.perf_counter() - sent)
        list(calls)
    return beats, served


def crowds(server):
    with new_store(server) as (store, engine):
        run = start(store)
        for name, (beats, served) in {
            "1,000 tasks": asyncio.run(among_tasks(engine.url, run, 1000)),
            "200 threads": among_threads(store, run, 200),
        }.items():
            yield name, duration(statistics.median(beats)), duration(max(beats)), min(served), max(served)


def roll_back(engine):
    with Session(engine) as session:
        for _ in range(7):  # psycopg prepares it, and drops what it has prepared at the rollback
            session.execute(text("SELECT 1"))


def setups(server):
    """The set-ups take turns, one run each."""
    url, turns, sides = new_database(server), transcript(1), {}
    for name, tenants, between, options in [
        ("Default", 1, bool, {}),
        ("The application rolls back between runs", 1, roll_back, {}),
        (f"{TENANTS} schemas on one engine", TENANTS, bool, {}),
        ("Preparing off", 1, bool, {"connect_args": {"prepare_threshold": None}}),
    ]:
        engine, schemas = create_store_engine(url, **options), [f"t{len(sides)}_{n}" for n in range(tenants)]
        for schema in schemas:
            migrate_store(engine, schema=schema)
        stores = itertools.cycle([create_database_store(engine, schema=schema) for schema in schemas])
        sides[name] = engine, stores, between, []
    for _ in range(6 * TENANTS):
        for engine, stores, between, times in sides.values():
            between(engine)
            began = time.perf_counter()
            agent_run(next(stores), turns)
            times.append(time.perf_counter() - began)
    medians = {name: statistics.median(times[3 * TENANTS :]) for name, (*_, times) in sides.items()}
    for name, (engine, *_) in sides.items():
        with engine.connect() as connection:
            held = "SELECT sum(total_bytes) FROM pg_backend_memory_contexts WHERE name ~ '^CachedPlan'"
            memory = f"{(connection.scalar(text(held)) or 0) / 2**20:.1f} MiB"
        engine.dispose()
        yield name, duration(medians[name]), f"{medians[name] / medians['Default']:.2f}", memory


def main(server):
    header = "Callers", "Median heartbeat", "Slowest", "Fewest calls of a caller", "Most"
    table("A heartbeat among callers that write back to back", header, crowds(server))
    table("A run of one turn", ("Set-up", "Time", "Ratio", "Plans on the connection"), setups(server))


if __name__ == "__main__":
    with Postgres(tcp=True) as own:
        main(own)
