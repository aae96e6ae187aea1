"""Workers and a server that are killed, with what happened taken from the server's own record."""

import logging
import random
import signal
import time
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import pytest

from chamvi_store_db import Worker, create_database_store, create_store_engine, migrate_store
from chamvi_store_db.testing.contract.samples import AGENT, at, make_run, make_trigger
from chamvi_store_db.testing.postgres import Postgres
from tests.support.operators import sql, wait_until
from tests.support.processes import context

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


def count(job, payload):
    def think(index):
        time.sleep(0.002)  # so that most kills land in mid-run
        return f"{job.run.id}/{index}"

    return [job.step("think", think, index) for index in range(STEPS)]


def slow_effect(job, path):
    """The outside call adds a line to a file, and lasts until the test makes another."""

    def call():
        with Path(path).open("a") as file:
            print(job.run.id, file=file)
        wait_until(Path(path).with_suffix(".over").exists)
        return "paid"

    return job.step("pay", call)


def serve(url, agent, lease):
    logging.disable()
    worker = Worker(create_database_store(create_store_engine(url)), concurrency=1, lease=lease)
    worker.agent(AGENT, max_attempts=100)(agent)
    worker.run()


@contextmanager
def workers(url):
    started = []

    def start(agent, lease=timedelta(seconds=1)):
        started.append(context.Process(target=serve, args=(url, agent, lease)))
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

    crew = [start(count) for _ in range(4)]
    for goal in sorted(chance.sample(range(950), 40)):
        wait_until(lambda goal=goal: time.sleep(0.03) or completed() >= goal)
        victim = crew.pop(chance.randrange(4))
        victim.kill()
        assert exit_code(victim) == -signal.SIGKILL
        crew.append(start(count))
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


def test_a_worker_outlives_a_crash_of_the_server_and_does_not_repeat_the_step_in_hand(tmp_path):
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
        time.sleep(0.2)  # in which the worker fails to store the step
        server.start()
        wait_until(lambda: store.runs.find(status="completed").total == 2)
        assert calls.read_text().split() == ["a", "b"]

        server.crash()  # and again, while it is idle
        time.sleep(0.2)
        server.start()
        store.queue.enqueue(make_run("c", trigger=make_trigger(payload=str(calls))))
        wait_until(lambda: store.runs.find_one("c").status == "completed")
        assert worker.is_alive()
        engine.dispose()
