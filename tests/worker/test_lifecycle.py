"""Making a worker, what it claims, whom it tells, and how it stops."""

import asyncio
import signal
import threading
import time
from functools import partial

import pytest

import chamvi_store_db as db
from chamvi_store_db import FatalError, ValidationError
from chamvi_store_db import asyncio as aio
from tests.worker.rig import DAY, LEASE, MOMENT, eventually, fail, only_async


def plain_agent(job, payload):
    return "done"


async def async_agent(job, payload):
    return "done"


def generator_agent(job, payload):
    yield


@pytest.mark.parametrize(
    ("api", "other", "right", "wrong"),
    [(db, aio, plain_agent, async_agent), (aio, db, async_agent, plain_agent)],
)
def test_bad_settings_and_agents_are_refused(api, other, right, wrong):
    store = api.create_memory_store()
    worker = api.Worker(store)
    assert worker.agent()(right) is right
    cases = [
        ("store", lambda: api.Worker(other.create_memory_store())),
        ("store", lambda: api.Worker("postgresql://")),
        *((name, partial(api.Worker, store, **{name: 0})) for name in ("concurrency", "name", "notify")),
        *((name, partial(api.Worker, store, **{name: 5})) for name in ("lease", "step_timeout", "grace")),
        ("name", lambda: worker.agent()(right)),
        ("name", lambda: worker.agent(right)),
        ("name", lambda: worker.agent("x" * 65)(right)),
        ("function", lambda: worker.agent("a")(wrong)),
        ("function", lambda: worker.agent("a")(generator_agent)),
        ("function", lambda: worker.agent("a")(partial(right, 1))),
        ("max_attempts", lambda: worker.agent(max_attempts=0)),
        ("backoff", lambda: worker.agent(backoff=5)),
    ]
    for field, make in cases:
        with pytest.raises(ValidationError) as caught:
            make()
        assert caught.value.field == field


def test_both_faces_have_the_same_names():
    for name in ("Worker", "Job"):
        sync, other = ({each for each in dir(getattr(api, name)) if each[0] != "_"} for api in (db, aio))
        assert sync == other


@pytest.mark.parametrize("concurrency", [None, 3])
def test_it_claims_its_own_agents_runs_and_no_more_than_it_has_room_for(rig, concurrency):
    room, go = concurrency or (100 if rig.is_async else 10), threading.Event()

    @rig.agent()
    async def agent(job, payload):
        rig.did(job.run.claim.owner)
        while not go.is_set():
            await rig.nap(0.02)

    foreign = rig.submit("another")
    rig.store.queue.submit_many("agent", range(room + 2))
    with rig.working(concurrency=concurrency, name="ada"):
        eventually(lambda: len(rig.calls) == room)
        assert rig.store.runs.find(status="running").total == room
        go.set()
        eventually(lambda: rig.store.runs.find(status="completed", limit=0).total == room + 2)
    assert rig.run(foreign).status == "queued"
    assert all(owner.startswith("ada") for owner in rig.calls)


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_notify_gets_each_run_that_was_paused_or_ended_after_the_write(rig, kind, caplog):
    def notify(run):
        assert rig.run(run.id) == run
        fail(rig.did(run.status))

    async def notify_async(run):
        await asyncio.to_thread(notify, run)

    @rig.agent()
    async def agent(job, payload):
        if payload == "fatal":
            raise FatalError("no")
        return await job.ask("Sure?") if payload == "ask" else payload == "error" and fail()

    if kind == "async" and not rig.is_async:
        with pytest.raises(ValidationError, match="notify"):
            rig.worker(notify=notify_async)
        return
    rig.store.queue.submit_many("agent", ["ask", "fatal", "error", "return"])
    rig.work(notify=notify if kind == "plain" else notify_async)
    assert sorted(rig.calls) == ["completed", "failed", "waiting"]
    assert caplog.text.count("notify raised ValueError") == 3


def test_run_until_idle_moves_no_clock_and_can_be_called_again(rig):
    @rig.agent()
    async def agent(job, payload):
        await job.sleep(DAY)

    worker, began, id = rig.worker(), rig.clock.now(), rig.submit()
    rig.work(worker)
    assert (rig.run(id).status, rig.clock.now()) == ("waiting", began)
    rig.clock.advance(DAY)
    rig.work(worker)
    assert rig.run(id).status == "completed"


def test_run_works_until_another_thread_stops_it(rig):
    @rig.agent()
    async def agent(job, payload):
        return "done"

    worker = rig.worker()
    worker.stop()
    rig.wait(worker.run())  # a stop that came first is not lost
    thread = threading.Thread(target=lambda: rig.wait(worker.run()))
    thread.start()
    try:
        assert rig.store.queue.wait(rig.submit(), timeout=LEASE).output == "done"
        with pytest.raises(ValidationError, match="already running"):
            rig.work(worker)
    finally:
        worker.stop()
        thread.join()


def test_as_a_context_manager_it_touches_no_signal():
    def handlers():
        return signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)

    async def main():
        before = handlers()
        async with aio.Worker(aio.create_memory_store()):
            await asyncio.sleep(0.01)
            return handlers() == before

    before = handlers()
    with db.Worker(db.create_memory_store()):
        assert handlers() == before
    assert asyncio.run(main())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_on_the_main_thread_run_stops_on_a_signal_and_restores_its_handler(face, number):
    def agent(job, payload):
        signal.pthread_kill(threading.main_thread().ident, number)
        return "done"

    async def main():
        worker = aio.Worker(store := aio.create_memory_store())

        @worker.agent("agent")
        async def _(job, payload):
            return agent(job, payload)

        id = (await store.queue.submit("agent")).run_id
        await worker.run()
        return await store.runs.find_one(id)

    before = signal.getsignal(number)
    if face == "async":
        run = asyncio.run(main())
    else:
        worker = db.Worker(store := db.create_memory_store())
        worker.agent()(agent)
        id = store.queue.submit("agent").run_id
        worker.run()
        run = store.runs.find_one(id)
    assert (run.output, signal.getsignal(number)) == ("done", before)


def test_run_stops_on_a_signal_that_does_not_interrupt_the_main_thread():
    worker = db.Worker(store := db.create_memory_store())
    rescue = threading.Timer(20, worker.stop)

    @worker.agent()
    def agent(job, payload):
        time.sleep(0.05)
        signal.pthread_kill(threading.get_ident(), signal.SIGTERM)

    store.queue.submit("agent")
    rescue.start()
    worker.run()
    assert rescue.is_alive()
    rescue.cancel()


def test_a_drain_ends_the_step_in_hand_claims_nothing_and_counts_no_attempt(rig):
    stopped = threading.Event()

    @rig.agent(max_attempts=1)
    async def agent(job, payload):
        async def slow():
            rig.did("began")
            await rig.until(stopped.is_set)
            return await job.step("inner", rig.did, "ended")

        return [await job.step("slow", slow), await job.step("next", rig.did, "next")]

    id = rig.submit()
    with rig.working() as worker:
        eventually(lambda: rig.calls)
        worker.stop()
        shift = worker._shift
        eventually(lambda: shift._room not in shift._loops)  # a claim that was already on its way has ended
        late = rig.submit()
        stopped.set()
    run = rig.run(id)
    assert (run.status, run.attempts, run.claim, run.error) == ("interrupted", 0, None, None)
    assert (rig.calls, rig.run(late).status) == (["began", "ended"], "queued")
    rig.store.queue.cancel(late)
    assert (rig.later(run, 0 * DAY).output, rig.calls[2:]) == (["ended", "next"], ["next"])


@only_async
@pytest.mark.parametrize("in_step", [True, False])
def test_after_the_grace_an_async_step_is_cancelled_and_its_run_released(rig, in_step):
    async def hang():
        try:
            await asyncio.sleep(rig.did(60))
        except asyncio.CancelledError:
            return rig.did("cancelled")

    @rig.agent()
    async def agent(job, payload):
        await (job.step("hang", hang) if in_step else hang())

    id = rig.submit()
    with rig.working(grace=MOMENT):
        eventually(lambda: rig.calls)
    run = rig.run(id)
    assert (run.status, run.attempts, rig.steps(id), rig.calls) == ("interrupted", 0, [], [60, "cancelled"])


def test_after_the_grace_a_threads_run_is_left_to_its_lease(rig):
    go = threading.Event()

    @rig.agent()
    async def agent(job, payload):
        await job.step("hang", lambda: go.wait(rig.did(60)))

    id = rig.submit()
    with rig.working(grace=MOMENT):
        eventually(lambda: rig.calls)
    assert rig.run(id).status == "running"
    go.set()
    eventually(lambda: rig.run(id).status == "interrupted")  # since this process has lived on
    assert [step.output for step in rig.steps(id)] == [True]


@only_async
def test_a_cancelled_run_call_drains_first(rig):
    @rig.agent()
    async def agent(job, payload):
        await job.step("slow", lambda: asyncio.sleep(rig.did(0.05), "stored"))
        await job.step("next", rig.did, "next")

    async def main():
        task = asyncio.create_task(rig.worker().run())
        await rig.until(lambda: rig.calls)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    id = rig.submit()
    assert rig.wait(main())
    assert rig.steps(id)[0].output == "stored"
    assert rig.run(id).claim is None
