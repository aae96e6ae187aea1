"""Steps that raise, attempts, and `queue.retry`."""

import asyncio
import os

import pytest

import chamvi_store_db as db
from chamvi_store_db import FatalError, RunError, StepError
from chamvi_store_db import asyncio as aio
from chamvi_store_db.testing import ManualClock
from tests.support.faces import loop_thread
from tests.support.processes import context
from tests.worker.rig import HOUR, LEASE, MINUTE, SECOND, Rig, fail, only_async


def test_a_step_that_raises_is_stored_and_is_final_after_the_next_call(rig):
    caught = []

    @rig.agent()
    async def agent(job, payload):
        try:
            await job.step("primary", rig.flaky, "primary")
        except StepError as error:
            caught.append((error.name, error.error, type(error.__cause__)))
            await job.step("fallback", rig.did, "fallback")
        await job.ask("Done?")

    run = rig.answer(rig.once())
    error = RunError("ValueError", "no luck")
    assert caught == [("primary", error, ValueError), ("primary", error, type(None))]
    assert rig.calls == ["primary", "fallback"]
    stored = [(step.name, step.error) for step in rig.steps(run.id)]
    assert stored == [
        ("primary", {"code": "ValueError", "message": "no luck"}),
        ("fallback", None),
        ("Done?", None),
    ]


def test_a_failure_is_final_before_the_fallback_runs(rig):
    @rig.agent()
    async def agent(job, payload):
        try:
            return await job.step("primary", rig.flaky, "primary")
        except StepError:
            return await job.step("fallback", rig.flaky, "fallback")

    assert rig.later(rig.once()).output == "fallback"
    assert rig.calls == ["primary", "fallback", "fallback"]


def test_a_failure_that_escapes_backs_off_and_is_tried_again(rig):
    @rig.agent()
    async def agent(job, payload):
        return await job.step("good", rig.did, "good"), await job.step("flaky", rig.flaky, "flaky")

    run = rig.once()
    assert (run.status, run.error) == ("interrupted", RunError("ValueError", "no luck"))
    assert rig.later(run, SECOND).status == "interrupted"
    run = rig.later(run, 4 * SECOND)
    assert (run.output, run.error, rig.calls) == (["good", "flaky"], None, ["good", "flaky", "flaky"])


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    "error",
    [SystemExit(3), asyncio.CancelledError(), Unprintable(), ValueError("\0\ud800" * 10**6)],
    ids=type,
)
def test_whatever_an_agent_or_a_step_raises_backs_the_run_off(rig, error):
    async def throw():
        raise error

    @rig.agent()
    async def agent(job, in_step):
        await (job.step("throw", throw) if in_step else throw())

    for in_step in (False, True):
        run = rig.once(payload=in_step)
        assert (run.status, run.error.code) == ("interrupted", type(error).__name__)
        assert run.available_at > rig.clock.now()
        assert len(run.error.message) <= 2000


@only_async
def test_an_agent_that_cancels_its_own_task_backs_off(rig):
    @rig.agent()
    async def agent(job, payload):
        asyncio.current_task().cancel()
        await asyncio.sleep(1)

    assert rig.once().error.code == "CancelledError"


@pytest.mark.parametrize("wrapping", ["bare", "group", "step"])
def test_a_final_failure_that_escapes_fails_the_run_at_once(rig, wrapping):
    @rig.agent()
    async def agent(job, payload):
        async def book():
            try:
                await job.step("book", fail)
            except StepError as error:
                await job.step("compensate", rig.did, "compensate")
                raise ExceptionGroup("all", [KeyError(), error]) if wrapping == "group" else error from None

        await (job.step("outer", book) if wrapping == "step" else book())

    run = rig.once()
    assert (run.status, run.error) == ("failed", RunError("ValueError", "no luck"))
    assert (rig.retry(run).status, rig.calls) == ("failed", ["compensate"])


def test_the_backoff_doubles_up_to_an_hour_with_jitter(rig):
    @rig.agent(max_attempts=7, backoff=5 * MINUTE)
    async def agent(job, payload):
        fail(f"attempt {job.run.attempts}")

    run, shares = rig.once(), set()
    for minutes in (5, 10, 20, 40, 60, 60):
        shares.add((run.available_at - rig.clock.now()) / (minutes * MINUTE))
        run = rig.later(run)
    assert len(shares) == 6
    assert 0.75 <= min(shares) < max(shares) <= 1
    assert (run.status, run.error) == ("failed", RunError("ValueError", "attempt 7"))


def test_a_good_step_starts_the_count_of_attempts_again(rig):
    @rig.agent(max_attempts=2)
    async def agent(job, payload):
        return [await job.step("flaky", rig.flaky, n) for n in range(4)]

    run = rig.once()
    for _ in range(4):
        run = rig.later(run)
    assert run.output == [0, 1, 2, 3]


def die(rig, times):
    for _ in range(times):
        assert rig.store.queue.claim_next("doomed", LEASE, limit=1000)
        rig.clock.advance(HOUR)


def test_a_run_that_kills_its_workers_fails_without_being_called(rig):
    @rig.agent(max_attempts=3)
    async def agent(job, payload):
        fail(rig.did("real"))

    killer = rig.run(rig.submit())
    die(rig, 3)
    assert (rig.later(killer).error.code, rig.calls) == ("too_many_attempts", [])

    mixed = rig.once()
    rig.clock.advance(HOUR)
    die(rig, 2)
    run = rig.later(mixed)
    assert (run.status, run.error, rig.calls) == ("failed", RunError("ValueError", "real"), ["real"])


@pytest.mark.parametrize("where", ["agent", "step", "swallowed", "result", "output"])
def test_a_fatal_error_or_a_refused_result_fails_the_run_at_once(rig, where):
    def give_up():
        raise FatalError("no such order")

    @rig.agent()
    async def agent(job, payload):
        if where == "agent":
            give_up()
        try:
            await job.step("find", {"result": object, "output": str}.get(where, give_up))
        except BaseException:
            if where != "swallowed":
                raise
            return "fine"
        return object()

    run = rig.once()
    assert run.status == "failed"
    if where in ("result", "output"):
        assert run.error.code == "validation_error"
        assert ("'find'" if where == "result" else "output") in run.error.message
    else:
        assert run.error == RunError("fatal_error", "no such order")


def test_a_retry_goes_on_from_the_last_good_step(rig):
    @rig.agent(max_attempts=1)
    async def agent(job, payload):
        results = []
        for name, failures in (("early", 0), ("late", 2)):
            try:
                results.append(await job.step(name, rig.flaky, name))
            except StepError:
                results.append(await job.step("fallback", rig.flaky, f"not {name}", failures))
        await job.ask("Done?")
        return results

    run = rig.later(rig.once())
    assert (run.status, rig.calls) == ("failed", ["early", "not early", "late", "not late", "not late"])
    assert rig.answer(rig.retry(run)).output == ["not early", "late"]
    assert rig.calls[5:] == ["late"]


def test_a_worker_has_one_run_in_hand_of_those_whose_last_two_claims_died(rig):
    in_hand, most, counted = set(), [], []

    @rig.agent()
    async def agent(job, is_suspect):
        if is_suspect:
            in_hand.add(job.run.id)
            await rig.nap(0.005)
            most.append(len(in_hand))
            runs = await rig.result(job.store.runs.find(status="running", labels={"kind": "suspect"}))
            counted.append(sorted(run.attempts for run in runs.data))
            in_hand.remove(job.run.id)
        else:
            rig.did(job.run.id)
            await rig.until(lambda: len(rig.calls) == 3)  # these are not held back

    rig.store.queue.submit_many("agent", [True] * 5, labels={"kind": "suspect"})
    die(rig, 1)
    rig.store.queue.submit_many("agent", [False] * 3)
    die(rig, 1)
    rig.work()
    assert most == [1] * 5
    assert counted == [[2] * waiting + [3] for waiting in (4, 3, 2, 1, 0)]  # a death would cost only one
    assert rig.store.runs.find(status="completed").total == 8


def test_runs_that_only_backed_off_are_not_held_back(rig):
    @rig.agent()
    async def agent(job, payload):
        if job.run.attempts < 4:
            fail()
        rig.did(job.run.id)
        await rig.until(lambda: len(rig.calls) == 3)

    rig.store.queue.submit_many("agent", range(3))
    for _ in range(4):
        rig.work()
        rig.clock.advance(HOUR)
    assert rig.store.runs.find(status="completed").total == 3


def live_until_killed(url, face, hours):
    """One life of a worker's process, that many hours on. The run whose payload is true ends it."""
    clock, api = ManualClock(), aio if face == "async" else db
    clock.advance(hours * HOUR)
    store = api.create_database_store(api.create_store_engine(url), clock=clock)
    with loop_thread() as wait:
        rig = Rig(store, wait if face == "async" else None)

        @rig.agent(max_attempts=4)
        async def agent(job, kills):
            rig.did(job.run.id)
            if job.run.lost_claims < 2:
                await rig.until(lambda: len(rig.calls) == 100)
            if kills:
                os._exit(9)
            if job.run.lost_claims < 2:
                await rig.nap(60)

        rig.work(concurrency=100 if hours < 2 else 10)


def test_one_run_that_kills_its_process_does_not_fail_its_99_neighbours(store, database_url, face):
    store.queue.submit_many("agent", [n == 3 for n in range(100)])
    codes = []
    for hours in range(5):
        process = context.Process(target=live_until_killed, args=[database_url, face, hours])
        process.start()
        process.join()
        codes.append(process.exitcode)
    assert codes == [9, 9, 9, 9, 0]
    (killer,) = store.runs.find(status="failed").data
    assert (killer.trigger.payload, killer.error.code) == (True, "too_many_attempts")
    assert store.runs.find(status="completed").total == 99
