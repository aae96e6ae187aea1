"""`job.step`: what it stores, what it gives, and how a replay finds it."""

import asyncio
import contextvars
import subprocess
import sys
import threading
import uuid
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import pytest

from chamvi_store_db import RunError, StepError, Usage, ValidationError, current_job
from tests.worker.rig import MOMENT, fail, only_async, only_sync

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)


@dataclass
class Order:
    total: int
    placed: datetime
    scan: bytes
    lines: dict[int, Path]


def test_an_agent_gets_its_job_and_payload_and_gives_the_output(rig):
    @rig.agent()
    async def agent(job, payload):
        assert job.store is rig.real_store
        return [job.run.id, job.run.status, payload]

    run = rig.once(payload={"n": 7})
    assert (run.status, run.output) == ("completed", [run.id, "running", {"n": 7}])


def test_a_step_is_stored_and_a_replay_sees_the_same_stored_form(rig):
    seen = []

    @rig.agent()
    async def agent(job, payload):
        seen.append(await job.step("think", lambda *args: rig.did((NOON, {1: args})), 2, 3, kind="llm"))
        await job.ask("Go on?")

    run = rig.answer(rig.once())
    stored = [NOON.isoformat(), {"1": [2, 3]}]
    assert (seen, len(rig.calls), run.status) == ([stored, stored], 1, "completed")
    step = rig.steps(run.id)[0]
    assert (step.name, step.kind, step.output, step.error) == ("think", "llm", stored, None)


def test_returns_builds_dataclasses_and_models(rig):
    pydantic = pytest.importorskip("pydantic")

    class Reply(pydantic.BaseModel, strict=True):
        sent_at: datetime = pydantic.Field(alias="sentAt")

    @dataclass
    class Thread:
        first: Reply

    order, reply = Order(5, NOON, b"\xff", {1: Path("a")}), Reply(sentAt=NOON)
    cases = [(order, Order), ([order], list[Order]), (reply, Reply), ([reply], list[Reply])]
    cases += [(None, Reply | None), (Thread(reply), Thread)]

    @rig.agent()
    async def agent(job, payload):
        for value, kind in cases:
            assert await job.step("make", rig.did, value, returns=kind) == value
        await job.ask("Again?")

    assert rig.answer(rig.once()).status == "completed"
    assert len(rig.calls) == len(cases)


def test_a_result_that_does_not_fit_returns_is_kept(rig):
    @rig.agent()
    async def agent(job, payload):
        await job.step("find", rig.did, "text", returns=Order)

    run = rig.later(rig.once())
    assert run.error == RunError("validation_error", "returns cannot be built from the result of step 'find'")
    assert rig.calls == ["text"]


def test_pydantic_is_not_imported_for_a_dataclass():
    program = """
import dataclasses, sys, chamvi_store_db as db
Point = dataclasses.make_dataclass("Point", [("x", int)])
worker = db.Worker(store := db.create_memory_store())
worker.agent("a")(lambda job, _: job.step("s", Point, 1, returns=Point).x)
id = store.queue.submit("a").run_id
worker.run_until_idle()
assert store.runs.find_one(id).output == 1 and "pydantic" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@only_async
def test_the_async_worker_awaits_or_uses_a_thread_of_its_own(rig):
    together = threading.Barrier(50)  # more than any default executor has

    async def where():
        return threading.get_ident()

    def blocking():
        together.wait(20)
        return threading.get_ident()

    @rig.agent()
    async def agent(job, payload):
        assert await job.step("async", where) == threading.get_ident()
        assert await job.step("lambda", lambda: where()) == threading.get_ident()
        threads = await asyncio.gather(*(job.step("plain", blocking) for _ in range(50)))
        return len({*threads, threading.get_ident()})

    assert rig.once().output == 51


def test_a_name_used_again_is_another_step_and_may_be_any_text(rig):
    names = ["refund", "refund", "x" * 5000 + "a", "x" * 5000 + "b", "nul\0", "\ud800", ""]

    @rig.agent()
    async def agent(job, payload):
        paid = [await job.step(name, rig.did, n) for n, name in enumerate(names)]
        await job.ask("t" * 5000)
        return paid

    run = rig.answer(rig.once())
    assert run.output == rig.calls == list(range(len(names)))
    assert [step.name for step in rig.steps(run.id)][:3] == ["refund", "refund", "x" * 255]


def test_a_deploy_that_adds_or_drops_calls_disturbs_no_run(rig):
    @rig.agent()
    async def child(job, payload):
        return rig.did("child")

    @rig.agent("agent")
    async def before(job, payload):
        await job.step("dropped", rig.did, "dropped")
        await job.step("kept", rig.did, "kept")
        await job.call("child")
        await job.ask("Sure?")

    run = rig.once()

    @rig.agent("agent")
    async def after(job, payload):
        await job.start("other")
        added = await job.step("added", rig.did, "added")
        kept = await job.step("kept", rig.did, "changed arguments")
        return added, kept, await job.call("child"), await job.ask("Sure?")

    assert rig.answer(run).output == ["added", "kept", "child", "yes"]
    assert rig.calls == ["dropped", "kept", "child", "added"]


def test_a_key_stands_in_for_the_name_and_the_count(rig):
    order = ["a", "b" * 5000, 3]

    @rig.agent()
    async def agent(job, payload):
        found = {str(key)[0]: await job.step(str(uuid.uuid4()), rig.did, [key], key=key) for key in order}
        found["a"].append("changed by the agent")
        order.reverse()
        answer = await job.ask(str(uuid.uuid4()), key="a")
        return found["3"], await job.step("again", fail, key="a"), answer

    assert rig.answer(rig.once()).output == [[3], ["a"], "yes"]
    assert len(rig.calls) == 3


def test_two_calls_with_one_key_at_once_are_one_step(rig):
    async def pay():
        await rig.nap(0.01)
        return rig.did("paid")

    @rig.agent()
    async def agent(job, payload):
        return await rig.gather(job.step("pay", pay, key="k"), job.step("pay", pay, key="k"))

    assert (rig.once().output, rig.calls) == (["paid", "paid"], ["paid"])


def test_the_step_key_is_the_same_on_each_try_and_differs_otherwise(rig):
    @rig.agent()
    async def agent(job, payload):
        async def outer():
            return job.step_key, await job.step("pay", lambda: job.step_key)

        first = await job.step("pay", lambda: rig.flaky(job.step_key))
        return [first, *await job.step("pay", outer)]

    runs = [rig.later(rig.once()) for _ in range(2)]
    keys = [key for run in runs for key in run.output]
    assert len(set(keys)) == 6
    assert all(len(key) <= 64 for key in keys)
    assert rig.calls == [keys[0], keys[0], keys[3], keys[3]]


def test_usage_is_stored_with_its_step_and_added_to_the_run_once(rig):
    @rig.agent()
    async def agent(job, payload):
        def spend(name, failures):
            job.add_usage(Usage(10, 1))
            job.add_usage(Usage(10, 1))
            return rig.flaky(name, failures)

        await job.step("first", spend, "first", 1)
        await rig.gather(*(job.step(f"parallel {n}", spend, n, 0) for n in range(5)))
        await job.ask("Done?")

    run = rig.answer(rig.later(rig.once()))
    assert run.usage == Usage(140, 14)
    assert [step.usage for step in rig.steps(run.id)] == [Usage(20, 2)] * 7 + [None]


def test_bad_input_to_a_job_call_is_named(rig):
    @rig.agent()
    async def agent(job, payload):
        cases = {
            "job.step_key": lambda: job.step_key,
            "job.add_usage": lambda: job.add_usage(Usage()),
            "usage": lambda: job.add_usage({"input_tokens": 1}),
            "name": lambda: job.step(rig.did, 1),
            "function": lambda: job.step("s", "the result of a call"),
            "kind": lambda: job.step("s", rig.did, kind="other"),
            "timeout": lambda: job.step("s", rig.did, timeout=5),
            "options": lambda: job.ask("t", options="yes"),
            "colour": lambda: job.ask("t", colour="red"),
            "duration": lambda: job.sleep(5),
            "parent": lambda: job.start("child", parent=job.run),
            "each of run_ids": lambda: job.wait(["a", "b"]),
        }
        for field, call in cases.items():
            with pytest.raises(ValidationError) as caught:
                await call()
            assert caught.value.field == field
        return len(cases)

    assert rig.once().output == 12


def test_current_job_is_known_in_a_step_and_its_tasks_and_threads(rig):
    seen = []

    async def look():
        seen.append(current_job())

    async def step():
        await rig.gather(look(), look())
        thread = threading.Thread(
            target=contextvars.copy_context().run, args=[lambda: seen.append(current_job())]
        )
        thread.start()
        thread.join()

    @rig.agent()
    async def agent(job, payload):
        await look()
        await job.step("tasks", step)
        await job.step("plain", lambda: seen.append(current_job()))
        return seen == [getattr(job, "real", job)] * 5

    assert rig.once().output is True
    assert current_job() is None


def test_calls_nest_and_a_paused_step_starts_again_from_its_top(rig):
    @rig.agent()
    async def child(job, payload):
        return payload * 2

    @rig.agent()
    async def agent(job, payload):
        async def tool(n):
            rig.did(f"top {n}")
            inner = await job.step("work", rig.did, f"inner {n}")
            return [inner, await job.ask("Sure?"), await job.call("child", n)] if n == 1 else inner

        return [
            await job.step("work", tool, 0),
            await job.step("work", tool, 1),
            await job.step("work", str, 2),
        ]

    assert rig.answer(rig.once()).output == ["inner 0", ["inner 1", "yes", 2], "2"]
    assert rig.calls == ["top 0", "inner 0", "top 1", "inner 1", "top 1", "top 1"]


def test_a_timeout_fails_the_step_and_replays_the_same(rig):
    done = threading.Event()

    async def slow():
        rig.did("slow")
        await rig.until(done.is_set)

    @rig.agent()
    async def agent(job, payload):
        errors = []
        for function in (slow, lambda: done.wait(20)):
            try:
                await job.step("slow", function, timeout=MOMENT)
            except StepError as error:
                errors.append(error.error.code)
        await job.ask("Go on?")
        return errors

    run = rig.once()
    done.set()
    assert (rig.answer(run).output, rig.calls) == (["step_timeout"] * 2, ["slow"])


def test_a_timeout_can_be_longer_than_step_timeout(rig):
    @rig.agent()
    async def agent(job, payload):
        await job.step("slow", rig.nap, 0.1, timeout=MOMENT * 400)
        await job.step("too slow", rig.nap, 0.1)

    run = rig.once(step_timeout=MOMENT)
    assert (run.status, run.error.code) == ("interrupted", "step_timeout")
    assert [step.error is None for step in rig.steps(run.id)] == [True, False]


@only_sync
def test_a_sync_step_runs_on_its_agents_thread(rig):
    @rig.agent()
    async def agent(job, payload):
        return await job.step("where", threading.get_ident) == threading.get_ident()

    assert rig.once().output is True


def test_a_run_with_no_job_call_costs_one_write(rig):
    async def note(name, call):
        rig.did(name)
        return await call()

    @rig.agent()
    async def agent(job, payload):
        return payload

    rig.store.queue.submit_many("agent", range(5))
    rig.work(around=note)
    calls = [
        name for name in rig.calls if name not in ("state.find_many", "purge_expired", "queue.claim_next")
    ]
    assert calls == ["queue.finish"] * 5
