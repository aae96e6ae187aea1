"""An async agent that forgets `await` fails, and does nothing more."""

import asyncio
from datetime import timedelta

import pytest

from chamvi_store_db import asyncio as aio


def compared(job):
    answer = job.ask("May I?")
    return answer == "no" or answer


SLIPS = {
    "tested": ("ask", lambda job: not job.ask("May I?")),
    "compared": ("ask", compared),
    "dropped": ("step", lambda job: [job.step("check", str)].clear()),
    "slept": ("sleep", lambda job: job.sleep(timedelta(days=1)) is None),
}


def outcome(agent):
    async def play():
        store = aio.create_memory_store()
        worker = aio.Worker(store)
        worker.agent(name="agent")(agent)
        id = (await store.queue.submit("agent")).run_id
        await worker.run_until_idle()
        return await store.runs.find_one(id)

    return asyncio.run(play())


@pytest.mark.parametrize(("method", "slip"), SLIPS.values(), ids=SLIPS)
def test_a_job_call_with_no_await_fails_the_run_before_its_next_step(method, slip):
    paid = []

    async def agent(job, payload):
        kept = slip(job)
        await job.step("pay", paid.append, bool(kept is None))

    run = outcome(agent)
    assert (run.status, run.error.code, paid) == ("failed", "not_awaited", [])
    assert run.error.message == f"job.{method}(...) was called with no await"


def test_a_call_that_is_cancelled_or_left_behind_by_a_pause_is_no_slip():
    async def agent(job, payload):
        asyncio.create_task(job.step("never", str)).cancel()
        for call in [job.ask("May I?"), job.step("later", str)]:
            await call

    assert outcome(agent).status == "waiting"
