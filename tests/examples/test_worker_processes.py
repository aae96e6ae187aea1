"""The example worker as real processes, under real signals."""

import logging
import multiprocessing
import os
import random
import signal
import time
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import pytest

from chamvi_store_db import create_database_store, create_store_engine, migrate_store
from chamvi_store_db.demo.worker import Did, Done, Worker
from chamvi_store_db.testing.contract.samples import AGENT, at, make_run, make_trigger
from chamvi_store_db.testing.postgres import Postgres
from tests.support.operators import sql, wait_until

STEPS = 3
# The server's own record of each change of status. A change that sees another's commit has a later number.
AUDIT = """
CREATE TABLE audit (n bigserial, id text, key text, status text);
CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO audit VALUES (DEFAULT, NEW.id, NEW.concurrency_key, NEW.status);
    RETURN NULL;
END $$;
CREATE TRIGGER audit AFTER UPDATE OF status ON chamvi_runs FOR EACH ROW EXECUTE FUNCTION audit();
"""

# Each worker is forked from a process that has done the imports, so a replacement starts at once.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload([__name__])


def count(job):
    time.sleep(0.002)  # so that most kills land in mid-run
    return Done(job.messages) if job.index == STEPS else Did("llm", f"{job.run.id}/{job.index}")


def terminate_self(job):
    os.kill(os.getpid(), signal.SIGTERM)
    return count(job)


def kill_self(job):
    os.kill(os.getpid(), signal.SIGKILL)


def slow_effect(job):
    """The outside call adds a line to a file, and lasts until the test makes another."""

    def call(key):
        calls = Path(job.run.trigger.payload)
        with calls.open("a") as file:
            print(key, file=file)
        wait_until(calls.with_suffix(".over").exists)
        return "paid"

    return Done(job.once("pay", call))


def serve(url, agent, options):
    logging.disable()
    fast = {"lease": timedelta(seconds=1), "poll": timedelta(milliseconds=20), "backoff": timedelta(0)}
    Worker(create_database_store(create_store_engine(url)), {AGENT: agent}, **fast | options).serve()


@contextmanager
def workers(url):
    started = []

    def start(agent, **options):
        started.append(processes.Process(target=serve, args=(url, agent, options)))
        started[-1].start()
        return started[-1]

    try:
        yield start
    finally:
        for process in started:
            process.kill()
            process.join()


@pytest.fixture
def start(database_url):
    with workers(database_url) as start:
        yield start


def exit_code(process):
    process.join(60)
    return process.exitcode


def transcript(id):
    return [f"{id}/{index}" for index in range(STEPS)]


def test_four_processes_drain_1000_runs_while_they_are_killed_at_random(database_url, store, start):
    sql(database_url, AUDIT)
    chance, ids = random.Random(3), [f"run-{n:04}" for n in range(1000)]
    for n, id in enumerate(ids):
        key = f"key-{n // 5}" if n % 4 else None  # neighbours in the queue, so that workers contend for it
        store.queue.enqueue(make_run(id, concurrency_key=key, created_at=at(n)))

    def completed():
        return store.runs.find(status="completed", limit=0).total

    crew = [start(count, max_attempts=100) for _ in range(4)]
    for goal in sorted(chance.sample(range(950), 40)):
        wait_until(lambda goal=goal: time.sleep(0.03) or completed() >= goal)
        victim = crew.pop(chance.randrange(4))
        victim.kill()
        assert exit_code(victim) == -signal.SIGKILL
        crew.append(start(count, max_attempts=100))
    wait_until(lambda: completed() == len(ids))

    assert {run.id: run.output for run in store.runs.find().data} == {id: transcript(id) for id in ids}
    steps = sql(database_url, "SELECT run_id, step_index, output FROM chamvi_steps ORDER BY 1, 2")
    assert steps == [(id, *step) for id in ids for step in enumerate(transcript(id))]
    changes = sql(database_url, "SELECT id, key, status FROM audit ORDER BY n")
    assert sorted(id for id, _, status in changes if status == "completed") == ids
    holders = {}
    for id, key, status in changes:
        if key is not None:
            assert holders.setdefault(key, id) == id, f"two runs of {key} overlapped"
            if status == "completed":
                del holders[key]
    takeovers = sum(status == "running" for *_, status in changes) - len(ids)
    assert takeovers >= 5, "the kills missed the work"


def test_sigterm_ends_the_step_in_hand_and_gives_the_run_back(store, start):
    for id in ("a", "b"):
        store.queue.enqueue(make_run(id))
    assert exit_code(start(terminate_self)) == 0
    first, second = store.runs.find().data
    assert (first.status, first.claim, first.available_at, second.status) == (
        "interrupted",
        None,
        None,
        "queued",
    )
    assert store.checkpoints.find_one("a").messages == ["a/0"]

    successor = start(count)
    wait_until(lambda: store.runs.find(status="completed").total == 2)
    assert [step.output for step in store.steps.find("a")] == transcript("a")
    successor.terminate()
    assert exit_code(successor) == 0


def test_a_run_that_kills_its_workers_is_failed_by_the_next(store, start):
    store.queue.enqueue(make_run())
    options = {"max_attempts": 2, "lease": timedelta(milliseconds=100)}
    assert [exit_code(start(kill_self, **options)) for _ in range(2)] == [-signal.SIGKILL] * 2
    survivor = start(kill_self, **options)
    wait_until(lambda: store.runs.find_one("run").status == "failed")
    assert survivor.is_alive()


def test_a_worker_outlives_a_crash_of_the_server_and_does_not_repeat_the_effect_in_hand(tmp_path):
    calls = tmp_path / "calls"
    with Postgres({"fsync": "off"}) as server, workers(server.url()) as start:
        engine = create_store_engine(server.url())
        migrate_store(engine)
        store = create_database_store(engine)
        for id in ("a", "b"):
            store.queue.enqueue(make_run(id, trigger=make_trigger(payload=str(calls))))
        worker = start(slow_effect, lease=timedelta(seconds=60))
        wait_until(calls.exists)
        server.crash()
        calls.with_suffix(".over").touch()
        time.sleep(0.2)  # in which the worker fails to record the effect
        server.start()
        wait_until(lambda: store.runs.find(status="completed").total == 2)
        assert calls.read_text().split() == ["a:0:pay", "b:0:pay"]

        server.crash()  # and again, while it is idle
        time.sleep(0.2)
        server.start()
        store.queue.enqueue(make_run("c", trigger=make_trigger(payload=str(calls))))
        wait_until(lambda: store.runs.find_one("c").status == "completed")
        assert worker.is_alive()
        engine.dispose()
