"""Threads race every call that can move a line, while an auditor checks each snapshot that it can get."""

import os
import random
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta

import pytest
from sqlalchemy import make_url, select, true
from sqlalchemy.exc import DBAPIError

from chamvi_store_db import TERMINAL, ChamviError, create_database_store, create_store_engine
from chamvi_store_db.database.execution import batches
from chamvi_store_db.database.execution.statements import write
from chamvi_store_db.database.runs import key_lines
from tests.support.operators import connect
from tests.support.processes import context

CALLS = int(os.environ.get("CHAMVI_RACE_CALLS", 350))
THREADS, LIMIT = 6, 2
AGENTS, KEYS = ["free", "limited"], [None, "a", "a", "b", "c"]
UNFINISHED = "status IN ('queued', 'running', 'waiting', 'interrupted')"
AUDIT = f"""
    SELECT 'a stranded run' FROM chamvi_runs WHERE {UNFINISHED} AND concurrency_key IS NOT NULL
    GROUP BY agent, concurrency_key
    HAVING bool_or(key_place IS DISTINCT FROM 'later') AND NOT bool_or(key_place = 'first')
    UNION SELECT 'a second holder' FROM chamvi_runs
    WHERE status IN ('running', 'waiting', 'interrupted') AND concurrency_key IS NOT NULL
    GROUP BY agent, concurrency_key HAVING count(*) > 1
    UNION SELECT 'a parent asleep' FROM chamvi_runs parent WHERE status = 'waiting' AND NOT EXISTS (
        SELECT FROM chamvi_run_waits JOIN chamvi_runs ON id = awaited_id
        WHERE waiter_id = parent.id AND chamvi_run_waits.wait_id = parent.wait_id AND {UNFINISHED})
    UNION SELECT 'a limit exceeded' FROM chamvi_runs
    WHERE agent = 'limited' AND status = 'running' AND claim_expires_at > clock_timestamp() + interval '5 ms'
    HAVING count(*) > {LIMIT}"""


class Racer:
    def __init__(self, store, ids, seed):
        self.store, self.ids, self.random, self.mine = store, ids, random.Random(seed), []

    def span(self):
        return timedelta(milliseconds=self.random.choice([5, 20, 60]))

    def some_id(self):
        return self.random.choice(self.ids[-12:])

    def submit(self, store, parent=None):
        options = {"concurrency_key": self.random.choice(KEYS), "priority": self.random.choice([0, 1])}
        delay = self.span() if self.random.random() < 0.2 else None
        claim = store.queue.submit(self.random.choice(AGENTS), delay=delay, parent=parent, **options)
        self.ids.append(claim.run_id)
        return claim.run_id

    def claim(self, store):
        self.mine += store.queue.claim_next("racer", self.span(), limit=self.random.choice([1, 3]))

    def finish(self, store):
        while self.mine:
            store.queue.finish(self.mine.pop(), self.random.choice(TERMINAL))

    def pause_for(self, store):
        if self.mine:
            run = self.mine.pop()
            store.queue.pause_for(run, [self.submit(store, run), self.some_id()], timeout=self.span() * 3)

    def update(self, store):
        changes = [
            {"status": "failed"},
            {"status": "queued", "claim": None},
            {"expect_status": "queued", "concurrency_key": self.random.choice(KEYS)},
            {"expect_status": "queued", "agent": self.random.choice(AGENTS)},
            {
                "expect_status": "queued",
                "available_at": self.random.choice([None, store.clock.now() + self.span()]),
            },
        ]
        store.runs.update(self.some_id(), **self.random.choice(changes))

    def calls(self):
        return [
            *[self.submit, self.claim, self.finish] * 3,
            self.pause_for,
            self.update,
            lambda store: store.queue.renew(self.mine, self.span()),
            lambda store: store.queue.cancel(self.some_id()),
            lambda store: store.queue.retry(self.some_id()),
            lambda store: store.retention.delete_run(self.some_id()),
            lambda store: store.retention.purge_finished(store.clock.now()),
        ]

    @contextmanager
    def somewhere(self, engine):
        """The store, or a transaction with an old snapshot or a new one, which may be rolled back."""
        if (chance := self.random.random()) < 0.7:
            yield self.store
            return
        level = "REPEATABLE READ" if chance < 0.85 else "READ COMMITTED"
        with engine.connect().execution_options(isolation_level=level) as connection:
            connection.exec_driver_sql("SELECT 1")
            time.sleep(0.002)
            yield self.store.using(connection)
            time.sleep(0.001)
            connection.rollback() if self.random.random() < 0.3 else connection.commit()

    def race(self, engine, stop):
        """Counts what became of the calls. A caller's transaction may fail to serialize, or deadlock."""
        outcomes = Counter()
        for _ in range(CALLS):
            try:
                with suppress(ChamviError), self.somewhere(engine) as store:
                    self.random.choice(self.calls())(store)
                    outcomes["done"] += 1
            except DBAPIError as error:
                is_conflict = error.orig.sqlstate in ("40001", "40P01") and store is not self.store
                outcomes["conflict" if is_conflict else f"error {error.orig.sqlstate}"] += 1
            if stop.is_set():
                break
        return outcomes


def run_race(url, seed, until=None):
    """What the auditor found, what became of the calls, and how many runs never ended."""
    options = f"{make_url(url).query.get('options', '')} -c deadlock_timeout=50"
    engine = create_store_engine(url, connect_args={"options": options})
    store, ids, found, stop = create_database_store(engine), ["none"], set(), threading.Event()
    store.queue.set_limit("limited", LIMIT)
    with ThreadPoolExecutor(THREADS) as pool, connect(url) as auditor:
        racers = [pool.submit(Racer(store, ids, seed + n).race, engine, stop) for n in range(THREADS)]
        while not all(racer.done() for racer in racers):
            found.update(name for (name,) in auditor.execute(AUDIT))
            if until in found:
                stop.set()
            time.sleep(0.002)
    while runs := store.queue.claim_next(
        "drain", timedelta(seconds=60), limit=50, wait=timedelta(seconds=0.4)
    ):
        for run in runs:
            store.queue.finish(run, "completed")
    unfinished = sum(run.status not in TERMINAL for run in store.runs.find().data)
    engine.dispose()
    return found, sum((racer.result() for racer in racers), Counter()), unfinished


@pytest.mark.parametrize("least", [batches._LEAST_CALLS, 1], ids=["as they come", "all in batches"])
def test_racing_calls_strand_no_run_and_break_no_key_wait_or_limit(database_url, monkeypatch, least):
    monkeypatch.setattr(batches, "_LEAST_CALLS", least)
    found, outcomes, unfinished = run_race(database_url, seed=1)
    assert (found, unfinished) == (set(), 0)
    assert outcomes.keys() <= {"done", "conflict"}
    assert outcomes["done"] > THREADS * CALLS / 2


def race_without_the_mutex(url):
    nothing = write(lambda: select(true().label("nothing")))
    key_lines.lock = key_lines.try_lock = lambda *shape: nothing
    key_lines.is_mine = lambda *member: true()
    return any("a stranded run" in run_race(url, seed, "a stranded run")[0] for seed in range(0, 100, 10))


def test_without_the_mutex_the_same_race_strands_a_run(database_url):
    with ProcessPoolExecutor(1, context) as pool:
        assert pool.submit(race_without_the_mutex, database_url).result()
