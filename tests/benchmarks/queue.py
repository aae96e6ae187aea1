"""`claim_next` beside crowds of runs, how soon an idle worker starts a run, and the other calls."""

import asyncio
import statistics
import time
from contextlib import ExitStack, contextmanager
from datetime import timedelta

from chamvi_store_db import asyncio as aio
from chamvi_store_db import create_database_store, create_store_engine
from tests.benchmarks.harness import duration, medians, new_store, table, unique
from tests.benchmarks.workload import LEASE, new_run
from tests.support import bulk
from tests.support.operators import connect
from tests.support.processes import context

SIZE = 100_000


def vacuumed(fill, size=SIZE):
    def prepare(store, engine, stack):
        fill(engine, size)
        bulk.execute(engine, "VACUUM ANALYZE")

    return prepare


def after_an_empty_vacuum(store, engine, stack):
    """The plans are made while the tables are empty, and nothing analyses them again."""
    bulk.execute(engine, "ALTER TABLE chamvi_runs SET (autovacuum_enabled = off)")
    bulk.execute(engine, "VACUUM ANALYZE")
    for _ in range(10):
        claim_once(store)
    bulk.lines(engine, 6000, 6000)


def under_an_old_snapshot(store, engine, stack):
    reader = stack.enter_context(connect(engine.url.render_as_string(hide_password=False)))
    reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    for _ in range(250):
        store.queue.submit_many("support", range(200))
        store.queue.claim_next("worker", LEASE, limit=200)
        ended = "status = 'completed', claim_owner = NULL, claim_expires_at = NULL"
        bulk.execute(engine, f"UPDATE chamvi_runs SET {ended} WHERE status = 'running'")


CROWDS = {f"{SIZE:,} {name}": vacuumed(fill) for name, fill in bulk.CROWDS.items()} | {
    "6,000 keyed runs, after a vacuum saw the table empty": after_an_empty_vacuum,
    "50,000 finished under an old snapshot": under_an_old_snapshot,
}


def claim_once(store):
    store.queue.enqueue(new_run())
    start = time.perf_counter()
    (run,) = store.queue.claim_next("worker", LEASE)
    elapsed = time.perf_counter() - start
    store.queue.finish(run, "completed")
    return elapsed


def claims(server):
    for name, prepare in CROWDS.items():
        with ExitStack() as stack:
            (small, _), (large, engine) = (stack.enter_context(new_store(server)) for _ in range(2))
            prepare(large, engine, stack)
            times = [(claim_once(small), claim_once(large)) for _ in range(420)][20:]
        sides = list(zip(*times, strict=True))
        base, crowded = map(statistics.median, sides)
        mean = statistics.mean(sides[1]) / statistics.mean(sides[0])
        yield name, duration(base), duration(crowded), f"{crowded / base:.2f}x", f"{mean:.2f}x"


def idle_worker(url, is_async, started):
    """Sends the time at which it gets each run, on a clock that all processes share."""
    wait = timedelta(seconds=60)

    async def on_a_loop():
        queue = aio.create_database_store(aio.create_store_engine(url)).queue
        while True:
            (run,) = await queue.claim_next("idle", LEASE, wait=wait)
            started.send(time.monotonic())
            await queue.finish(run, "completed")

    queue = asyncio.run(on_a_loop()) if is_async else create_database_store(create_store_engine(url)).queue
    while True:
        (run,) = queue.claim_next("idle", LEASE, wait=wait)
        started.send(time.monotonic())
        queue.finish(run, "completed")


@contextmanager
def process(target, *arguments):
    child = context.Process(target=target, args=arguments)
    child.start()
    try:
        yield
    finally:
        child.kill()
        child.join()


def wakeups(server):
    for face in ("sync", "async"):
        ours, theirs = context.Pipe()
        with new_store(server) as (store, engine):
            with process(
                idle_worker, engine.url.render_as_string(hide_password=False), face == "async", theirs
            ):
                delays = []
                for number in range(110):
                    time.sleep(0.02 + 0.007 * (number % 10))
                    start = time.monotonic()
                    store.queue.submit("support")
                    delays.append(ours.recv() - start)
            delays = sorted(delays[10:])
            yield face, duration(delays[50]), duration(delays[94])


def others(server):
    with new_store(server) as (store, _):
        queue = store.queue

        def cycle(agent, **options):
            queue.submit(agent, **options)
            queue.finish(*queue.claim_next("worker", LEASE, agent=agent), "completed")

        def family():
            queue.submit("parent")
            (parent,) = queue.claim_next("worker", LEASE, agent="parent")
            queue.pause_for(parent, [queue.submit("child", parent=parent).run_id for _ in range(100)])
            queue.cancel(parent.id)

        def fresh_keys():
            return [unique() for _ in range(1000)]

        queue.submit_many("held", range(2000))
        held = queue.claim_next("worker", LEASE * 100, agent="held", limit=2000)
        calls = {
            "Submit, claim and finish": lambda: cycle("plain"),
            "The same with a concurrency key": lambda: cycle("keyed", concurrency_key="key"),
            "The same under a limit": lambda: cycle("limited"),
            "`submit_many`, 1,000 runs": lambda: queue.submit_many("many", range(1000)),
            "The same with keys": lambda: queue.submit_many("many", range(1000), keys=fresh_keys()),
            "`renew`, 2,000 claims": lambda: queue.renew(held, LEASE * 100),
            "Submit 100 children, pause for them, and cancel": family,
        }
        queue.set_limit("limited", 10)
        for name, call in calls.items():
            yield name, duration(medians({name: call}, rounds=11, warm=3)[name])


def main(server):
    table(
        "`claim_next` beside other runs",
        ("The others", "Small table", "Large", "Median", "Mean"),
        claims(server),
    )
    table(
        "From `submit` to an idle `claim_next(wait=...)` in another process",
        ("Face", "Median", "95%"),
        wakeups(server),
    )
    table("Other calls of the queue", ("Work", "Time"), others(server))
