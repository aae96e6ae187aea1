"""What idle tenants cost a worker, and with `CITUS_URL`, what a call costs on a distributed schema."""

import asyncio
import os
import time
from functools import partial

from sqlalchemy import event, text

import chamvi_store_db as db
from chamvi_store_db import asyncio as aio
from chamvi_store_db.testing.contract.samples import TTL, make_step
from chamvi_store_db.testing.postgres import Postgres
from tests.benchmarks.harness import duration, medians, new_database, table, unique
from tests.citus.cluster import distributed

TENANTS, SETTLE, SECONDS = 200, 6, 5
LISTENING = text("SELECT count(*) FROM pg_stat_activity WHERE query LIKE 'LISTEN%'")


def measure_idling(engine, observer):
    sent = []
    event.listen(engine, "before_cursor_execute", lambda *arguments: sent.append(None))
    while True:  # until the worker's first round of all the tenants is over
        before = len(sent)
        time.sleep(SETTLE / 3)
        if 0 < len(sent) - before < TENANTS / 4:
            break
    time.sleep(SETTLE)
    before, cpu = len(sent), time.process_time()
    time.sleep(SECONDS)
    rate, cpu = (len(sent) - before) / SECONDS, (time.process_time() - cpu) / SECONDS
    with observer.connect() as connection:
        return f"{rate:.1f}", connection.scalar(LISTENING), f"{cpu:.1%}"


def idle_workers(server):
    url, schemas = new_database(server), [f"tenant_{n}" for n in range(TENANTS)]
    observer = db.create_store_engine(url)
    for schema in schemas:
        db.migrate_store(observer, schema=schema)

    engine = db.create_store_engine(url)
    worker = db.Worker([db.create_database_store(engine, schema=schema) for schema in schemas])
    worker.agent("agent")(lambda job, payload: None)
    with worker:
        yield "sync", *measure_idling(engine, observer)
    engine.dispose()

    async def on_loop():
        engine = aio.create_store_engine(url)
        worker = aio.Worker([aio.create_database_store(engine, schema=schema) for schema in schemas])

        @worker.agent()
        async def agent(job, payload):
            pass

        async with worker:
            figures = await asyncio.to_thread(measure_idling, engine.sync_engine, observer)
        await engine.dispose()
        return figures

    yield "async", *asyncio.run(on_loop())
    observer.dispose()


def calls(store):
    store.queue.submit("held")
    (run,) = store.queue.claim_next("worker", TTL, agent="held")

    def whole_run():
        store.queue.submit("brief")
        store.queue.finish(store.queue.claim_next("worker", TTL, agent="brief")[0], "completed")

    return {
        "`runs.find_one`": partial(store.runs.find_one, run.id),
        "`queue.submit`": partial(store.queue.submit, "other"),
        "`queue.submit` with a concurrency key": lambda: store.queue.submit(
            "other", concurrency_key=unique()
        ),
        "`queue.record_progress` of a step": partial(
            store.queue.record_progress, run, steps=[make_step(run.id)]
        ),
        "Submit, claim and finish": whole_run,
    }


def calls_on_citus(server, url):
    plain, citus = db.create_store_engine(new_database(server)), db.create_store_engine(url)
    db.migrate_store(plain)
    with distributed(citus) as schema:
        here, there = (
            calls(db.create_database_store(plain)),
            calls(db.create_database_store(citus, schema=schema)),
        )
        for name in here:
            times = medians({"plain": here[name], "citus": there[name]})
            yield name, *map(duration, times.values()), f"{times['citus'] / times['plain']:.0f}x"
    plain.dispose()
    citus.dispose()


def main(server):
    if url := os.environ.get("CITUS_URL"):
        table("A call on Citus", ["Call", "Plain server", "Citus", "Ratio"], calls_on_citus(server, url))
    header = ["Worker", "Statements a second", "Listening connections", "Of a core"]
    with Postgres({"fsync": "off"}, tcp=True) as quick:  # for the migrations; an idle worker writes nothing
        table(f"{TENANTS} idle tenants", header, idle_workers(quick))
