"""`claim_next` among 100,000 other runs, against its time on a small table."""

import statistics
import time
from contextlib import ExitStack

from tests.benchmarks.harness import duration, new_store, table
from tests.benchmarks.workload import LEASE, new_run
from tests.support import bulk

CROWDS = bulk.CROWDS | {
    "queued in turn for 1,000 keys": lambda engine, count: bulk.lines(engine, count, 1000),
    "queued behind 1,000 blocked keys": lambda engine, count: bulk.blocked(engine, count, 1000),
}


def claim_once(store):
    store.queue.enqueue(new_run())
    start = time.perf_counter()
    (run,) = store.queue.claim_next("worker", LEASE)
    elapsed = time.perf_counter() - start
    store.queue.finish(run, "completed")
    return elapsed


def measure(server):
    for name, fill in CROWDS.items():
        with ExitStack() as stack:
            (small, _), (large, engine) = (stack.enter_context(new_store(server)) for _ in range(2))
            fill(engine, 100_000)
            bulk.execute(engine, "VACUUM ANALYZE")
            times = [(claim_once(small), claim_once(large)) for _ in range(220)][20:]
        base, crowded = map(statistics.median, zip(*times, strict=True))
        yield name, duration(base), duration(crowded), f"{crowded / base:.2f}x"


def main(server):
    table(
        "`claim_next` among 100,000 runs", ("The runs are", "Small table", "Large", "Ratio"), measure(server)
    )
