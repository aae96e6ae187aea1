"""The reuse of threads, and what an attempt leaves behind."""

import contextvars
import gc
import threading
import weakref
from queue import SimpleQueue

import pytest

from chamvi_store_db import JobStopped, current_job
from chamvi_store_db.worker import threads
from tests.worker.rig import eventually

TENANT = contextvars.ContextVar("tenant", default=None)


@pytest.fixture
def idle(monkeypatch):
    monkeypatch.setattr(threads, "_idle", [])
    return threads._idle


def test_an_idle_thread_is_used_again_with_another_context(idle, monkeypatch):
    monkeypatch.setattr(threads, "_LINGER", 20)
    seen = SimpleQueue()

    def work():
        seen.put((threading.current_thread(), TENANT.get()))
        TENANT.set("leaked")

    threads.start(work)
    thread, _ = seen.get(timeout=20)
    eventually(lambda: idle)
    monkeypatch.setattr(threads, "_LINGER", 0)
    threads.start(work)
    assert seen.get(timeout=20) == (thread, None)
    eventually(lambda: not thread.is_alive())
    assert thread.daemon


def test_work_that_comes_as_a_thread_retires_is_not_lost(idle, monkeypatch):
    monkeypatch.setattr(threads, "_LINGER", 0.0001)
    done = SimpleQueue()
    for n in range(500):
        threads.start(done.put, n)
        assert done.get(timeout=20) == n
        threading.Event().wait(n % 5 * 0.00003)


def test_an_ended_attempt_is_freed_without_the_collector(rig):
    jobs = []

    @rig.agent()
    async def agent(job, payload):
        jobs.append(weakref.ref(current_job()))
        await job.step("plain", str, 1)

    gc.disable()
    try:
        assert rig.once().status == "completed"
        eventually(lambda: jobs[0]() is None)
    finally:
        gc.enable()


def test_a_job_call_after_the_attempt_is_stopped(rig):
    left = []

    @rig.agent()
    async def agent(job, payload):
        left.extend([job, contextvars.copy_context()])

    run = rig.once()
    job, context = left
    assert context.run(current_job) is getattr(job, "real", job)
    for within in context.run, contextvars.Context().run:
        with pytest.raises(JobStopped):
            within(lambda: job.step("late", rig.did, "ran").send(None))
    assert (rig.calls, rig.steps(run.id)) == ([], [])
