"""The worker that users copy, one behaviour at a time. test_worker_processes.py sends it real signals."""

import itertools
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

import pytest
from sqlalchemy.exc import OperationalError

from chamvi_store_db import InvalidRunStateError, RunError, Usage, create_database_store, create_store_engine
from chamvi_store_db.demo.worker import Ask, Did, Done, Worker
from chamvi_store_db.testing.contract.samples import AGENT, TICK, make_run
from tests.support.operators import wait_until
from tests.support.proxy import Proxy

LEASE, HOUR = timedelta(seconds=30), timedelta(hours=1)
SHORT = timedelta(milliseconds=30)
"""A lease whose heartbeats come at once. It runs out only when a test moves the clock."""
THINK = Did("llm", "thought", usage=Usage(3, 1))
ASK = Ask("Refund?", "refund", "call", HOUR)


class Killed(BaseException):
    """Like a signal, it gets past every handler."""


def die(job):
    raise Killed


def fail(job):
    raise OSError("the model is away")


def script(*steps):
    """An agent that takes these steps, each a result or a function, and then gives its transcript."""

    def agent(job):
        step = steps[job.index] if job.index < len(steps) else Done(job.messages)
        return step(job) if callable(step) else step

    return agent


def pay(calls, then=lambda job: None):
    def step(job):
        result = job.once("pay", lambda key: calls.append(key) or f"payment {len(calls)}")
        then(job)
        return Did("tool", result)

    return step


@pytest.fixture
def worker(store, clock):
    store.queue.enqueue(make_run())
    return lambda *steps, **options: Worker(store, {AGENT: script(*steps)}, clock=clock, **options)


@pytest.fixture
def stored(store):
    return lambda: store.runs.find_one("run")


@pytest.fixture
def crash(worker, clock):
    def crash(*steps):
        with pytest.raises(Killed):
            worker(*steps).work_once()
        clock.advance(LEASE)

    return crash


def test_a_run_completes_with_its_steps_and_their_usage(worker, store, stored):
    assert worker(THINK, Did("tool", "found", "search"), THINK).work_once()
    assert (stored().status, stored().usage) == ("completed", Usage(6, 2))
    assert stored().output == store.checkpoints.find_one("run").messages == ["thought", "found", "thought"]
    steps = [(step.index, step.kind, step.name) for step in store.steps.find("run")]
    assert steps == [(0, "llm", None), (1, "tool", "search"), (2, "llm", None)]
    assert not worker().work_once()


def test_another_agents_run_is_left_alone(worker, stored):
    assert not replace(worker(), agents={"billing": fail}).work_once()
    assert stored().status == "queued"


def test_a_dead_workers_run_resumes_from_its_checkpoint(worker, crash, stored):
    crash(THINK, die)
    worker(fail, THINK).work_once()
    assert (stored().output, stored().usage) == (["thought"] * 2, Usage(6, 2))


def test_heartbeats_hold_the_run_through_a_step_that_outlasts_the_lease(worker, clock, stored):
    def slow(job):
        for _ in range(4):
            clock.advance(SHORT / 2)
            wait_until(lambda: stored().claim.expires_at == clock.now() + SHORT)
            assert not worker().work_once()
        return THINK

    worker(slow, lease=SHORT).work_once()
    assert stored().output == ["thought"]


def test_a_step_that_hangs_loses_its_run(worker, clock, stored):
    def hang(job):
        clock.advance(HOUR)
        assert not job.stop.wait(0.1)  # several heartbeats' time
        worker(Did("llm", "second")).work_once()
        return Did("llm", "late")

    worker(hang, lease=SHORT, step_timeout=HOUR).work_once()
    assert stored().output == ["second"]


def test_a_recorded_effect_is_not_repeated(worker, crash, stored):
    calls = []
    crash(pay(calls, then=die))
    worker(pay(calls)).work_once()
    assert (len(calls), stored().output) == (1, ["payment 1"])


def test_an_effect_that_was_not_recorded_is_repeated_under_the_same_key(worker, crash):
    calls = []
    crash(lambda job: job.once("pay", lambda key: calls.append(key) or die(job)))
    worker(pay(calls), pay(calls)).work_once()
    assert calls == ["run:0:pay", "run:0:pay", "run:1:pay"]


def test_an_effect_whose_result_cannot_be_stored_fails_the_run_at_once(worker, stored):
    worker(lambda job: job.once("pay", lambda key: object())).work_once()
    assert (stored().status, stored().error.code) == ("failed", "ValidationError")


@pytest.mark.parametrize("late", ["step", "ask", "done", "error", "effect"])
def test_a_replaced_worker_changes_nothing_and_starts_no_effect(worker, store, clock, stored, late):
    calls, successor = [], []
    act = script({"step": THINK, "ask": ASK, "done": Done(), "error": fail, "effect": pay(calls)}[late])

    def stall(job):
        clock.advance(LEASE)
        successor.extend(store.queue.claim_next("other", LEASE))
        return act(job)

    assert worker(stall, notify=calls.append).work_once()
    assert [stored()] == successor
    assert (calls, store.steps.find("run"), store.checkpoints.find_one("run")) == ([], [], None)


def test_an_approval_frees_the_worker_and_its_answer_reaches_the_transcript(worker, store, crash, stored):
    told = []
    worker(THINK, ASK, notify=told.append).work_once()
    assert told == [stored()]
    assert (stored().status, stored().claim, worker().work_once()) == ("waiting", None, False)
    store.queue.resume("run", told[0].waiting.approval_id, "yes")
    crash(fail, fail, die)  # the answer is stored by now, and gone from the run
    worker().work_once()
    assert stored().output == ["thought", {"role": "approval", "tool_call_id": "call", "answer": "yes"}]


def test_an_approval_times_out_and_its_late_answer_fits_no_later_question(worker, store, clock, stored):
    asker = worker(ASK, ASK)
    asker.work_once()
    first = stored().waiting.approval_id
    clock.advance(HOUR - TICK)
    assert not asker.work_once()
    clock.advance(TICK)
    asker.work_once()
    assert store.checkpoints.find_one("run").messages[0]["answer"] is None
    with pytest.raises(InvalidRunStateError):
        store.queue.resume("run", first, "yes")
    assert stored().status == "waiting"


def test_a_failed_notification_leaves_the_run_waiting(worker, stored):
    assert worker(ASK, notify=fail).work_once()
    assert stored().status == "waiting"


@pytest.mark.parametrize("then", ["step", "ask", "error", "effect"])
def test_a_cancel_ends_the_run_before_its_next_step_or_effect(worker, store, stored, then):
    calls = []
    act = script({"step": THINK, "ask": ASK, "error": fail, "effect": pay(calls)}[then])
    worker(lambda job: store.queue.cancel("run") and act(job), pay(calls)).work_once()
    assert (stored().status, calls) == ("cancelled", [])


def test_a_heartbeat_tells_a_long_step_of_a_cancel(worker, store, stored):
    worker(lambda job: store.queue.cancel("run") and Did("llm", job.stop.wait(60)), lease=SHORT).work_once()
    assert (stored().status, store.checkpoints.find_one("run").messages) == ("cancelled", [True])


def test_a_cancel_outlives_the_worker_that_it_was_meant_for(worker, store, crash, stored):
    crash(lambda job: store.queue.cancel("run") and die(job))
    worker(die).work_once()
    assert stored().status == "cancelled"


def test_failures_back_off_for_longer_each_time_and_then_fail_the_run(worker, clock, stored):
    failing = worker(fail, backoff=HOUR)
    for hours in (1, 2, 4, 8):
        assert failing.work_once()
        assert not failing.work_once()
        delay = stored().available_at - clock.now()
        assert hours <= delay / HOUR <= hours * 1.5
        clock.advance(delay)
    failing.work_once()
    assert (stored().status, stored().error) == ("failed", RunError("OSError", "the model is away"))


def test_a_stored_step_forgives_earlier_failures(worker, clock, stored):
    for steps in range(8):
        worker(*[THINK] * steps, fail, max_attempts=2).work_once()
        clock.advance(HOUR)
    assert stored().status == "interrupted"


def test_a_run_that_keeps_killing_workers_fails_without_running_again(worker, crash, stored):
    for _ in range(5):
        crash(die)
    worker(die).work_once()
    assert (stored().status, stored().error.code) == ("failed", "too_many_attempts")


def test_an_agent_that_returns_nothing_is_told_what_to_return(worker, stored):
    worker(None, max_attempts=1).work_once()
    assert "Did, Ask or Done" in stored().error.message


@pytest.mark.parametrize("half", ["request", "reply"])
def test_whichever_packet_is_lost_each_step_and_effect_happens_once(
    postgres, database_url, store, clock, half
):
    with Proxy(postgres) as proxy:
        engine = create_store_engine(proxy.url(database_url), connect_args={"prepare_threshold": None})
        proxied = create_database_store(engine, clock=clock)
        for trip in itertools.count(1):
            id, calls = f"run-{trip}", []
            worker = Worker(proxied, {AGENT: script(THINK, ASK, pay(calls))}, clock=clock, poll=TICK)
            proxied.queue.enqueue(make_run(id))
            proxy.lose(half, trip)
            for _ in range(4):
                with suppress(OperationalError):  # which `serve` logs
                    worker.work_once()
                clock.advance(2 * HOUR)
            run = store.runs.find_one(id)
            assert (run.status, run.usage, len(calls)) == ("completed", THINK.usage, 1), trip
            assert [step.output for step in store.steps.find(id)] == run.output
            assert len(run.output) == 3
            if proxy.spare():
                break
        engine.dispose()
    assert trip > 12
