"""Every call with 100,000 and 1,000,000 finished runs stored, and what bulk removal and memory cost."""

import asyncio
import resource
import time
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

from tests.benchmarks import calls
from tests.benchmarks.harness import duration, new_store, table
from tests.benchmarks.workload import agent_run, transcript
from tests.support import bulk

SIZES = (1000, 100_000, 1_000_000)


def slowdowns(server):
    with ExitStack() as stack:
        stores = []
        for size in SIZES:
            store, engine = stack.enter_context(new_store(server))
            bulk.history(engine, size)
            bulk.execute(engine, "VACUUM ANALYZE")
            stores.append(store)
        bulk.execute(engine, "CHECKPOINT")
        found = asyncio.run(calls.measure(stores))
        worst_first = sorted(found.items(), key=lambda item: -max(item[1][1:]) / item[1][0])
        rows = (
            (f"`{path}`", duration(base), *(f"{each / base:.2f}x" for each in rest))
            for path, (base, *rest) in worst_first
        )
        table(
            "Each call as the tables grow, worst first", ("Call", *(f"{size:,} runs" for size in SIZES)), rows
        )
        table("Removal", ("Call", "Removed", "Time", "Each"), removals(stores[1]))


def removals(store):
    end_of_time = datetime.max.replace(tzinfo=UTC)
    for name, remove in (
        ("retention.purge_finished", store.retention.purge_finished),
        ("idempotency.purge_expired", store.idempotency.purge_expired),
    ):
        start = time.perf_counter()
        removed = remove(end_of_time)
        elapsed = time.perf_counter() - start
        yield f"`{name}`", f"{removed:,}", duration(elapsed), duration(elapsed / removed)


def resident_memory(server):
    turns = transcript(1, size=200)
    with new_store(server) as (store, _):
        for done in range(1, 100_001):
            agent_run(store, turns)
            if done in (1000, 20_000, 50_000, 100_000):
                pages = int(Path("/proc/self/statm").read_text().split()[1])
                yield f"{done:,}", f"{pages * resource.getpagesize() / 2**20:.0f} MiB"


def main(server):
    table("Memory of one process", ("Runs done", "Resident"), resident_memory(server))
    slowdowns(server)
