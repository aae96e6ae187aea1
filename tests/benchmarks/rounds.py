"""Sides that take turns, each in a process and on a database of its own.

A workload is an async generator. Each time it is advanced it plays a round, checks what was stored, and
yields the round's `Sample`. A set-up is a context manager that fits one library to that workload.
"""

import asyncio
import gc
import multiprocessing
import pkgutil
import statistics
import time
from contextlib import ExitStack, aclosing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import uvloop

from tests.benchmarks.harness import libpq, new_database
from tests.benchmarks.relay import delayed

OURS = "ours"
LOOPS = {"uvloop": uvloop.new_event_loop, "asyncio": asyncio.new_event_loop}
PROCESSES = multiprocessing.get_context("forkserver")
LEAST_ROUNDS = 3
OUT_OF_REACH = 1.3  # a peer's set-up leaves once its best round costs this many times the best of any
PATIENCE = 180  # seconds for one round


class Setup:
    """A set-up by name, so that a peer is imported only if it plays."""

    def __init__(self, name, **settings):
        self.name, self.settings = f"tests.benchmarks.{name}", settings

    @property
    def module(self):
        return self.name.partition(":")[0]

    def at(self, url):
        return partial(pkgutil.resolve_name(self.name), url, **self.settings)


@dataclass
class Sample:
    """For one operation: its cost in seconds or bytes, and the CPU seconds of the client and the server."""

    cost: float = 0
    client: float = 0
    server: float = 0


class Meter:
    def __init__(self, url, postmaster):
        self.url, self.postmaster = url, postmaster

    @contextmanager
    def timing(self, operations):
        """Gives a sample, which is filled in when the block ends."""
        sample, before = Sample(), self._server_times()
        cpu, wall = time.process_time(), time.perf_counter()
        yield sample
        sample.cost = (time.perf_counter() - wall) / operations
        sample.client = (time.process_time() - cpu) / operations
        after = self._server_times()
        sample.server = sum(spent - before.get(pid, 0) for pid, spent in after.items()) / operations

    def _server_times(self):
        """The CPU seconds of each of the server's processes. Only Linux tells."""
        times = {}
        for children in Path("/proc").glob(f"{self.postmaster}/task/{self.postmaster}/children"):
            for pid in children.read_text().split():
                with suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
                    times[pid] = int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9
        return times


def serve(pipe, workload, setup, meter, loop):
    async def play():
        async with aclosing(workload(setup.at(meter.url), meter)) as samples:
            # The loop goes on between rounds, as a worker's heartbeats must.
            while await asyncio.to_thread(pipe.recv):
                sample = await anext(samples)
                gc.collect()
                gc.freeze()  # no side pays for scanning the modules of the others
                pipe.send(sample)

    with asyncio.Runner(loop_factory=LOOPS[loop]) as runner:
        runner.run(play())


@contextmanager
def side(server, row, name, loop):
    """Gives the function that plays one round of that side."""
    with ExitStack() as stack:
        url = libpq(new_database(server))
        admin, database = stack.enter_context(server.connect()), url.rpartition("/")[2]
        stack.callback(admin.execute, f"DROP DATABASE {database} WITH (FORCE)")
        if name != OURS:
            admin.execute(f"ALTER DATABASE {database} SET default_toast_compression = lz4")
        if row.delay:
            url = stack.enter_context(delayed(url, row.delay, PROCESSES))
        meter = Meter(url, (server.folder / "data" / "postmaster.pid").read_text().split()[0])
        pipe, far_end = PROCESSES.Pipe()
        process = PROCESSES.Process(target=serve, args=(far_end, row.workload, row.sides[name], meter, loop))
        process.start()
        far_end.close()
        stack.callback(process.join)
        stack.callback(process.kill)

        def play():
            pipe.send(True)
            with suppress(EOFError):
                if pipe.poll(PATIENCE):
                    return pipe.recv()
            raise SystemExit(f"{row.work}: {name} failed, or gave no answer in {PATIENCE} seconds")

        yield play


def compare(server, row, *, loop, seconds):
    """The samples of each side that stayed to the end. A first round warms up, and is left out."""
    deadline = time.monotonic() + seconds
    with ExitStack() as stack:
        players = {name: stack.enter_context(side(server, row, name, loop)) for name in row.sides}
        samples = {name: [] for name in players}
        for number in range(1000):
            if number > LEAST_ROUNDS and time.monotonic() > deadline:
                break
            for name in list(samples)[:: -1 if number % 2 else 1]:
                samples[name].append(players[name]())
            if number:
                samples = contenders(samples)
    return {name: each[1:] for name, each in samples.items()}


def contenders(samples):
    best = {name: min(sample.cost for sample in each) for name, each in samples.items() if name != OURS}
    return {
        name: each
        for name, each in samples.items()
        if name == OURS or best[name] <= OUT_OF_REACH * min(best.values())
    }


def median(samples, field="cost"):
    return statistics.median(getattr(sample, field) for sample in samples)
