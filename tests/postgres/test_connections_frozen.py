"""A process that is stopped while it holds locks."""

import itertools
import os
import signal
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta

import pytest
from sqlalchemy import LargeBinary, bindparam, event, func, make_url, select

from chamvi_store_db import TurnReady, create_database_store, create_store_engine
from chamvi_store_db.database.execution.flight import Flight
from chamvi_store_db.database.execution.statements import write
from chamvi_store_db.database.sql import RUNS
from chamvi_store_db.testing.contract.samples import TTL, make_identity, make_run
from tests.support.operators import wait_until
from tests.support.processes import context

pytest_plugins = ["tests.support.clients"]

TIMEOUT = timedelta(seconds=1)


def freeze_after_the_lock(url):
    def freeze(connection, cursor, statement, *rest):
        if "begin_turn" in statement:
            os.kill(os.getpid(), signal.SIGSTOP)

    engine = create_store_engine(url)
    engine.connect().close()
    event.listen(engine, "after_cursor_execute", freeze)
    store = create_database_store(engine, timeout=TIMEOUT)
    store.conversations.begin_turn(store.conversations.resolve(make_identity()), "run", "hello")


def claim(url):
    create_database_store(create_store_engine(url)).queue.claim_next("frozen", TIMEOUT, limit=20)


@contextmanager
def process(target, url):
    child = context.Process(target=target, args=[url], daemon=True)
    child.start()
    try:
        yield child
    finally:
        child.kill()
        child.join()


def test_a_process_frozen_inside_a_turn_holds_up_the_next_worker_only_for_its_timeout(
    store, admin, database_url
):
    store.runs.insert(make_run())
    scope = store.conversations.resolve(make_identity())
    with process(freeze_after_the_lock, database_url) as child:
        wait_until(lambda: admin.sessions("state = 'idle in transaction' AND backend_xid IS NOT NULL"))
        assert isinstance(store.conversations.begin_turn(scope, "run", "hello"), TurnReady)
        assert child.is_alive()


def in_a_call(url, statement, values):
    """Locks the run, and then runs `statement`."""
    engine = create_store_engine(url)
    engine.connect().close()
    executor = create_database_store(engine, timeout=TIMEOUT)._executor
    lock = write(lambda: select(RUNS.c.id).with_for_update())
    executor.transact(lambda inside: (inside.run(lock, {}), inside.run(write(lambda: statement), values)))


def read_much(url):
    stop_in_flight(2)
    in_a_call(url, select(func.repeat("x", 30_000_000)), {})


def write_much(url):
    stop_in_flight(3)
    in_a_call(url, select(func.length(bindparam("data", type_=LargeBinary))), {"data": bytes(900_000)})


def stop_in_flight(number):
    """Freezes this process once a flight has been handed to the socket, as far as that takes it."""
    fly, flights = Flight.fly, itertools.count(1)

    def stopping(flight, patience):
        if next(flights) == number:
            os.kill(os.getpid(), signal.SIGSTOP)
        fly(flight, patience)

    Flight.fly = stopping


@pytest.mark.parametrize(
    ("target", "tcp", "state"),
    [(read_much, True, "wait_event = 'ClientWrite'"), (write_much, False, "state = 'idle in transaction'")],
    ids=["receiving", "sending"],
)
def test_a_process_frozen_in_a_long_transfer_loses_its_locks(
    postgres, store, admin, database_url, target, tcp, state
):
    store.runs.insert(make_run())
    with process(target, postgres.url(make_url(database_url).database, tcp=tcp)) as child:
        wait_until(lambda: admin.sessions(f"{state} AND backend_xid IS NOT NULL"))
        assert store.runs.update("run", attempts=1).attempts == 1
        assert child.is_alive()


def test_the_runs_of_a_process_frozen_while_it_receives_a_large_claim_are_free_when_the_lease_ends(
    engine, admin, database_url
):
    store = create_database_store(engine)
    for n in range(20):
        run = make_run(f"run-{n}")
        store.queue.enqueue(replace(run, trigger=replace(run.trigger, payload="x" * 300_000)))
    with engine.connect() as gate:
        gate.exec_driver_sql("LOCK chamvi_runs IN SHARE MODE")
        with process(claim, database_url) as child:
            admin.await_waiter()
            os.kill(child.pid, signal.SIGSTOP)
            gate.rollback()
            wait_until(lambda: admin.value("SELECT bool_and(status = 'running') FROM chamvi_runs"))
            taken = []
            wait_until(
                lambda: taken.extend(store.queue.claim_next("healthy", TTL, limit=20)) or len(taken) == 20
            )
    assert {run.attempts for run in taken} == {2}
