"""The table of peers. In each row, every set-up of every peer plays, and the best one is shown."""

import os
import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tests.benchmarks import loads
from tests.benchmarks.harness import duration, table
from tests.benchmarks.rounds import OURS, PROCESSES, Setup, compare, median


class Row(NamedTuple):
    work: str
    target: float | None
    workload: Callable
    sides: dict[str, Setup]
    delay: float = 0
    timed: bool = True

    def show(self, cost):
        return duration(cost) if self.timed else f"{cost / 1e6:.3g} MB"


def langgraph(function, *, connections=1):
    setup = partial(Setup, f"langgraph_peer:{function}", connections=connections)
    if connections == 1:  # a pool only adds to the work of one run
        return {"LangGraph, a connection": setup(), "LangGraph, a pipeline": setup(pipeline=True)}
    return {
        f"LangGraph, a pool of {connections}": setup(pool=True),
        f"LangGraph, {connections} connections": setup(),
        f"LangGraph, {connections} pipelines": setup(pipeline=True),
    }


def async_turns(connections, **settings):
    return {OURS: Setup("ours:async_turns", **settings), **langgraph("async_turns", connections=connections)}


def sync_turns(connections):
    return {OURS: Setup("ours:sync_turns"), **langgraph("sync_turns", connections=connections)}


def pair(function, peer, module):
    return {OURS: Setup(f"ours:{function}"), peer: Setup(f"{module}:{function}")}


pgqueuer = partial(Setup, "pgqueuer_peer:jobs")
STEPS = pair("steps", "DBOS", "dbos_peer")
JOBS = pair("jobs", "PgQueuer", "pgqueuer_peer")
STATE = pair("state", "Bare psycopg", "psycopg_peer")
PRODUCERS = {
    OURS: JOBS[OURS],
    "PgQueuer, a connection": pgqueuer(),
    **{f"PgQueuer, {count} connections": pgqueuer(producers=count) for count in (4, 16)},
    "DBOS": Setup("dbos_peer:jobs"),
}
CONSUMERS = {
    OURS: JOBS[OURS],
    **{f"PgQueuer, batches of {size:,}": pgqueuer(batch=size) for size in (250, 1000)},
    "PgQueuer, a pool, batches of 250": pgqueuer(batch=250, pool=True),
}
SLEEPERS = {
    OURS: JOBS[OURS],
    **{f"PgQueuer, batches of {size}": pgqueuer(batch=size) for size in (1, 10)},
}
READERS = {
    OURS: Setup("ours:sync_turns", steps=False),
    "LangGraph, deltas": Setup("langgraph_peer:sync_turns"),
    "LangGraph, snapshots": Setup("langgraph_peer:sync_turns", deltas=False),
}

CROWD = partial(loads.in_tasks, tasks=200, turns=10)
SIXTEEN = partial(loads.in_tasks, tasks=16, turns=25)
ONE_TASK = partial(loads.in_tasks, tasks=1, turns=25, runs=4)
ONE_THREAD = partial(loads.in_threads, threads=1, turns=25, runs=4)

ROWS = (
    Row("A turn, 200 async runs", 8, CROWD, async_turns(16)),
    Row("A turn, 200 async runs, engine with a listener", None, CROWD, async_turns(16, listener=True)),
    Row("A turn, 16 async runs", 4, SIXTEEN, async_turns(16)),
    Row("A turn, 16 async runs, 1 ms of network delay", 3, SIXTEEN, async_turns(16), delay=0.001),
    Row("A turn, 16 threads", 2.5, partial(loads.in_threads, threads=16, turns=25), sync_turns(16)),
    Row("A turn, one async run", 2, ONE_TASK, async_turns(1)),
    Row("A turn, one sync run", 1.5, ONE_THREAD, sync_turns(1)),
    Row(
        "A turn through `using()`",
        None,
        ONE_THREAD,
        pair("turns_in_transactions", "LangGraph", "langgraph_peer"),
    ),
    Row("`job.step`, 200 runs", 8, CROWD, STEPS),
    Row("`job.step`, one run", 2.5, ONE_TASK, STEPS),
    Row("A submit, from 16 tasks", 4, partial(loads.submitting, tasks=16, calls=50), PRODUCERS),
    Row("A submit, 1,000 in a call", 1, partial(loads.submitting, bulk=1000), JOBS),
    Row("A job, in a drain of 10,000", 2, partial(loads.draining, count=10_000), CONSUMERS),
    Row("From submit to start, on an idle worker", 1.5, loads.waking, SLEEPERS),
    Row("Load a checkpoint of 25 turns", 1.5, partial(loads.loading, turns=25), READERS),
    Row("Load a checkpoint of 200 turns", None, partial(loads.loading, turns=200), READERS),
    Row(
        "WAL of a run of 200 turns",
        None,
        partial(loads.wal, turns=200),
        pair("sync_turns", "LangGraph", "langgraph_peer"),
        timed=False,
    ),
    Row("`state.set`", 0.8, partial(loads.small_calls, writing=True), STATE),
    Row("`state.find_one`", 0.55, partial(loads.small_calls, writing=False), STATE),
)


class Result(NamedTuple):
    row: Row
    samples: dict

    @property
    def peer(self):
        return min(self.samples.keys() - {OURS}, key=lambda name: median(self.samples[name]))

    @property
    def ratio(self):
        """The median of the rounds' ratios, since the two sides of a round met the same load."""
        rounds = zip(self.samples[OURS], self.samples[self.peer], strict=True)
        return statistics.median(theirs.cost / ours.cost for ours, theirs in rounds)

    def against_best(self):
        target = self.row.target
        verdict = "" if target is None else f"{target}x, {'met' if self.ratio >= target else 'missed'}"
        costs = (self.row.show(median(self.samples[name])) for name in (OURS, self.peer))
        return self.row.work, self.peer, *costs, f"{self.ratio:.2f}x", verdict

    def each_side(self):
        for name, samples in self.samples.items():
            costs = median(samples), min(sample.cost for sample in samples)
            cpu = (
                duration(median(samples, field)) if self.row.timed else "" for field in ("client", "server")
            )
            yield self.row.work, name, *map(self.row.show, costs), *cpu, len(samples)


def select(only, ours):
    rows = [row for row in ROWS if not only or any(part.lower() in row.work.lower() for part in only)]
    if not rows:
        raise SystemExit("No row has that in its name. The rows are:\n" + "\n".join(row.work for row in ROWS))
    return [row._replace(sides={OURS: row.sides[OURS]}) for row in rows] if ours else rows


def main(server, *, only, ours, cpu, loop, seconds):
    rows, results = select(only, ours), []
    PROCESSES.set_forkserver_preload(sorted({setup.module for row in rows for setup in row.sides.values()}))

    def measured():
        for row in rows:
            results.append(Result(row, compare(server, row, loop=loop, seconds=seconds)))
            yield results[-1]

    if not ours:
        header = "Work", "Best peer", "Ours", "Theirs", "Ratio", "Target"
        table(f"Against peers, on {loop}", header, map(Result.against_best, measured()))
    if ours or cpu:
        header = "Work", "Side", "Median", "Best", "Client's CPU", "Server's CPU", "Rounds"
        lines = (line for result in results or measured() for line in result.each_side())
        table(f"Each side, on {loop}", header, lines)
    print(f"\nLoad average: {os.getloadavg()[0]:.1f}")
    return results
