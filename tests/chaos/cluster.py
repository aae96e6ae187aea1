"""A primary with a synchronous standby, a proxy in front, four workers, and the faults that befall them."""

import os
import random
import signal
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psycopg

from chamvi_store_db import create_store_engine, migrate_store
from chamvi_store_db.testing.postgres import Postgres
from tests.chaos import checker, worker
from tests.chaos.journal import Journal
from tests.chaos.worker import Trap
from tests.support.operators import wait_until
from tests.support.processes import context
from tests.support.proxy import Proxy

# Faults that come together befall different parts.
_PARTS = {
    **dict.fromkeys(("kill", "freeze", "freeze_in_turn", "freeze_before_write", "skew"), "worker"),
    **dict.fromkeys(("lose_replies", "delay", "black_hole", "silence"), "network"),
    **dict.fromkeys(("terminate", "crash", "promote"), "server"),
}
FAULTS = tuple(_PARTS)
_SETTINGS = {
    "fsync": "on",
    "synchronous_commit": "on",
    "synchronous_standby_names": "*",
    "max_connections": 400,  # a silenced connection keeps its session, while the pools open new ones
    "wal_keep_size": "1GB",
    "wal_retrieve_retry_interval": "100ms",
}
_LEASE = worker.LEASE.total_seconds()
_UNFINISHED = "finished_at IS NULL"


class Outcome(NamedTuple):
    faults: Counter
    told: checker.Told
    stored: checker.Stored


class Cluster:
    def __init__(self, stack, seed, backlog, patch):
        self.patch, self.servers = patch, {}
        self.chance = {part: random.Random(f"{seed} {part}") for part in _PARTS.values()}
        self.journals = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="chamvi-chaos-")))
        self.journal = Journal(self.journals)
        stack.callback(os.close, self.journal.file)
        self.stack = stack.enter_context(ExitStack())  # for the servers, so that they outlast the workers
        self.primary = self._add_server(Postgres(_SETTINGS))
        self._add_standby()
        engine = create_store_engine(self.primary.url())
        migrate_store(engine)
        engine.dispose()
        self.proxy = stack.enter_context(Proxy(self.primary))
        self.backlog, self.workers = context.RawValue("i", backlog), {}
        self.switches = {
            kind: worker.Switches(self.backlog, context.RawValue("d"), context.RawValue("b"))
            for kind in worker.KINDS
        }
        stack.callback(self.stop_workers)
        for kind in worker.KINDS:
            self._start(kind)

    def value(self, query):
        """Waits for a primary, which another fault may have taken away."""
        found = []

        def ask():
            with suppress(psycopg.OperationalError), self.primary.connect() as connection:
                found.extend(connection.execute(query).fetchone())
            return found

        wait_until(ask)
        return found[0]

    def runs(self, where="true"):
        assert all(process.is_alive() for process in self.workers.values()), "a worker met an unknown error"
        return self.value(f"SELECT count(*) FROM chamvi_runs WHERE {where}")

    def await_progress(self, count):
        goal = self.runs("status = 'completed'") + count
        wait_until(lambda: time.sleep(0.1) or self.runs("status = 'completed'") >= goal)

    def drain(self):
        self.backlog.value = 0
        wait_until(lambda: time.sleep(0.1) or not self.runs(_UNFINISHED))
        self.stop_workers()

    def stop_workers(self):
        for process in self.workers.values():
            self._kill(process)

    def kill(self):
        kind = self.chance["worker"].choice(worker.KINDS)
        self._kill(self.workers[kind])
        self._start(kind)

    def freeze(self):
        with self._frozen(self.chance["worker"].choice(worker.KINDS)):
            time.sleep(_LEASE * self.chance["worker"].uniform(1.2, 2))

    def freeze_in_turn(self):
        """The worker holds its chat's lock."""
        kinds = [kind for kind in worker.KINDS if kind.endswith("observed")]
        self._trap(self.chance["worker"].choice(kinds), Trap.IN_TURN, _UNFINISHED)

    def freeze_before_write(self):
        """The worker is on a thread, so no heartbeat can stop the write that it is about to send."""
        self._trap("sync", Trap.BEFORE_WRITE, f"{_UNFINISHED} AND agent = 'scribe'")

    def skew(self):
        """The clock stays wrong, also when its worker is restarted."""
        chance = self.chance["worker"]
        self.switches[chance.choice(worker.KINDS)].skew.value = chance.choice((-1, 1)) * chance.uniform(
            60, 3600
        )

    def terminate(self):
        self.value(
            "SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity"
            " WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
        )

    def lose_replies(self):
        for _ in range(5):
            self.proxy.lose("reply", self.chance["network"].randint(1, 9))
            time.sleep(0.05)

    def delay(self):
        self.proxy.delay = _LEASE * self.chance["network"].uniform(0.2, 0.8)
        time.sleep(_LEASE * 2)
        self.proxy.delay = 0

    def black_hole(self):
        self.proxy.black_hole = True
        time.sleep(_LEASE * 1.2)
        self.proxy.cut()  # as keepalives do in the end
        self.proxy.black_hole = False

    def silence(self):
        """The open connections are never heard from again, and never closed."""
        self.proxy.silence()

    def crash(self):
        self.primary.crash()
        self.primary.start()
        self._await_standby()

    def promote(self):
        """Clients reach the standby while it is still read-only."""
        old, self.primary = self.primary, self.standby
        old.crash()
        self.proxy.server = self.primary
        time.sleep(0.2)
        self.primary.promote()
        self.servers.pop(old).close()
        self._add_standby()

    def _trap(self, kind, where, runs):
        """Freezes the worker there, until the others have finished those runs, its own among them."""
        trap = self.switches[kind].trap
        trap.value = where
        wait_until(lambda: trap.value == Trap.SPRUNG)
        with self._frozen(kind), self._no_deliveries():
            held = self.value(f"SELECT quote_literal(ARRAY(SELECT id FROM chamvi_runs WHERE {runs}))")
            wait_until(lambda: time.sleep(0.1) or not self.runs(f"{_UNFINISHED} AND id = ANY({held})"))
            trap.value = Trap.OPENED
        wait_until(lambda: trap.value == Trap.NONE)

    @contextmanager
    def _no_deliveries(self):
        backlog, self.backlog.value = self.backlog.value, 0
        yield
        self.backlog.value = backlog

    @contextmanager
    def _frozen(self, kind):
        pid, since = self.workers[kind].pid, time.monotonic()
        os.kill(pid, signal.SIGSTOP)
        yield
        self.journal.note("thawed", pid=pid, since=since)
        os.kill(pid, signal.SIGCONT)

    def _kill(self, process):
        if process.is_alive():
            process.kill()
            process.join()
            self.journal.note("killed", pid=process.pid)

    def _add_server(self, server):
        self.servers[server] = self.stack.enter_context(ExitStack())
        return self.servers[server].enter_context(server)

    def _add_standby(self):
        self.standby = self._add_server(Postgres(standby_of=self.primary))
        self._await_standby()

    def _await_standby(self):
        wait_until(lambda: self.value("SELECT count(*) FROM pg_stat_replication WHERE sync_state = 'sync'"))

    def _start(self, kind):
        arguments = kind, self.proxy.url(self.primary.url()), self.journals, self.switches[kind], self.patch
        process = context.Process(target=worker.main, args=arguments, daemon=True)
        process.start()
        self.workers[kind] = process


def hands(faults, chance):
    """The faults in a shuffled order, two at a time where they befall different parts."""
    left = chance.sample(faults, len(faults))
    while left:
        first = left.pop()
        second = [fault for fault in left if _PARTS[fault] != _PARTS[first]][:1]
        for fault in second:
            left.remove(fault)
        yield first, *second


def run_chaos(runs, seed, *, faults=FAULTS, pace=20, backlog=30, patch=None, report=lambda fault, runs: None):
    """Deals the faults in rounds, `pace` completed runs apart, until there are `runs` runs.

    Deliveries keep about `backlog` runs unfinished. Each worker calls `patch` first. The seed fixes the
    faults and their victims, but not the timing.
    """
    dealt, chance = Counter(), random.Random(seed)
    with ExitStack() as stack:
        cluster = Cluster(stack, seed, backlog, patch)
        while not dealt or cluster.runs() < runs:
            for hand in hands(faults, chance):
                cluster.await_progress(pace)
                report(" + ".join(hand), cluster.runs())
                with ThreadPoolExecutor() as threads:
                    list(threads.map(lambda fault: getattr(cluster, fault)(), hand))
                dealt.update(hand)
        cluster.await_progress(pace)
        cluster.drain()
        return Outcome(
            dealt, checker.read_journals(cluster.journals), checker.read_store(cluster.primary.url())
        )
