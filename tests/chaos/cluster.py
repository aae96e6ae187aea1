"""A primary with a synchronous standby, a proxy in front, four workers, and the faults that befall them."""

import os
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from chamvi_store_db import create_store_engine, migrate_store
from chamvi_store_db.testing.postgres import Postgres
from tests.chaos import checker, worker
from tests.support.operators import wait_until
from tests.support.processes import context
from tests.support.proxy import Proxy

FAULTS = ("kill", "freeze", "terminate", "lose_replies", "delay", "black_hole", "crash", "promote")
_SETTINGS = {
    "fsync": "on",
    "synchronous_commit": "on",
    "synchronous_standby_names": "*",
    "wal_keep_size": "1GB",
    "wal_retrieve_retry_interval": "100ms",
}
_LEASE = worker.LEASE.total_seconds()


class Outcome(NamedTuple):
    faults: Counter
    told: checker.Told
    stored: checker.Stored


class Cluster:
    def __init__(self, stack, seed, patch):
        self.random, self.patch, self.servers = random.Random(seed), patch, {}
        self.journals = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="chamvi-chaos-")))
        self.stack = stack.enter_context(ExitStack())  # for the servers, so that they outlast the workers
        self.primary = self._add_server(Postgres(_SETTINGS))
        self._add_standby()
        engine = create_store_engine(self.primary.url())
        migrate_store(engine)
        engine.dispose()
        self.proxy = stack.enter_context(Proxy(self.primary))
        self.intake, self.workers = context.RawValue("b", True), {}
        stack.callback(self.stop_workers)
        for kind in worker.KINDS:
            self._start(kind)

    def value(self, query):
        with self.primary.connect() as connection:
            return connection.execute(query).fetchone()[0]

    def runs(self, where="true"):
        assert all(process.is_alive() for process in self.workers.values()), "a worker met an unknown error"
        return self.value(f"SELECT count(*) FROM chamvi_runs WHERE {where}")

    def await_progress(self, count):
        goal = self.runs("status = 'completed'") + count
        wait_until(lambda: time.sleep(0.1) or self.runs("status = 'completed'") >= goal)

    def drain(self):
        self.intake.value = False
        wait_until(lambda: time.sleep(0.1) or not self.runs("status <> 'completed'"))
        self.stop_workers()

    def stop_workers(self):
        for process in self.workers.values():
            process.kill()
            process.join()

    def kill(self):
        kind = self.random.choice(worker.KINDS)
        self.workers[kind].kill()
        self.workers[kind].join()
        self._start(kind)

    def freeze(self):
        pid = self.workers[self.random.choice(worker.KINDS)].pid
        os.kill(pid, signal.SIGSTOP)
        time.sleep(_LEASE * self.random.uniform(1.2, 2))
        os.kill(pid, signal.SIGCONT)

    def terminate(self):
        self.value(
            "SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity"
            " WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
        )

    def lose_replies(self):
        for _ in range(5):
            self.proxy.lose("reply", self.random.randint(1, 9))
            time.sleep(0.05)

    def delay(self):
        self.proxy.delay = _LEASE * self.random.uniform(0.2, 0.8)
        time.sleep(_LEASE * 2)
        self.proxy.delay = 0

    def black_hole(self):
        self.proxy.black_hole = True
        time.sleep(_LEASE * 1.2)
        self.proxy.cut()  # as keepalives do in the end
        self.proxy.black_hole = False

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

    def _add_server(self, server):
        self.servers[server] = self.stack.enter_context(ExitStack())
        return self.servers[server].enter_context(server)

    def _add_standby(self):
        self.standby = self._add_server(Postgres(standby_of=self.primary))
        self._await_standby()

    def _await_standby(self):
        wait_until(lambda: self.value("SELECT count(*) FROM pg_stat_replication WHERE sync_state = 'sync'"))

    def _start(self, kind):
        arguments = kind, self.proxy.url(self.primary.url()), self.journals, self.intake, self.patch
        process = context.Process(target=worker.main, args=arguments, daemon=True)
        process.start()
        self.workers[kind] = process


def run_chaos(runs, seed, *, faults=FAULTS, pace=20, patch=None, report=lambda fault, runs: None):
    """Deals the faults in shuffled rounds, `pace` completed runs apart, until there are `runs` runs.

    Each worker calls `patch` first. The seed fixes the faults and their victims, but not the timing.
    """
    dealt = Counter()
    with ExitStack() as stack:
        cluster = Cluster(stack, seed, patch)
        while not dealt or cluster.runs() < runs:
            for fault in cluster.random.sample(faults, len(faults)):
                cluster.await_progress(pace)
                report(fault, cluster.runs())
                getattr(cluster, fault)()
                dealt[fault] += 1
        cluster.drain()
        return Outcome(
            dealt, checker.read_journals(cluster.journals), checker.read_store(cluster.primary.url())
        )
