"""Questions, sleeps and children."""

import pytest

from chamvi_store_db import ApprovalOption, FatalError, RunError, StepError, ValidationError
from tests.worker.rig import DAY, HOUR, MINUTE, SECOND, fail, only_async


def test_a_question_pauses_the_run_and_gives_the_answer(rig):
    later = ApprovalOption(id="later", label="Ask me tomorrow")

    @rig.agent()
    async def agent(job, payload):
        return await job.ask(
            "Refund?", options=["yes", later], body="42 EUR", tool_name="refund", channel="mail"
        )

    run = rig.once()
    waiting = run.waiting
    assert (run.status, run.claim, waiting.kind) == ("waiting", None, "approval")
    assert (waiting.title, waiting.body, waiting.tool_name, waiting.channel) == (
        "Refund?",
        "42 EUR",
        "refund",
        "mail",
    )
    assert waiting.options == [ApprovalOption(id="yes", label="yes"), later]
    assert waiting.expires_at == rig.clock.now() + 7 * DAY
    with pytest.raises(ValidationError):
        rig.answer(run, "maybe")
    assert rig.answer(run, "later").output == "later"
    assert [(step.kind, step.name, step.output) for step in rig.steps(run.id)] == [
        ("wait", "Refund?", "later")
    ]


@pytest.mark.parametrize("fields", [{}, {"approval_id": 7}])
def test_each_question_has_its_own_answer_or_none_after_the_timeout(rig, fields):
    @rig.agent()
    async def agent(job, payload):
        return [await job.ask("Sure?", timeout=HOUR, **fields) for _ in range(3)]

    first = rig.once()
    second = rig.answer(first, False)
    assert (first.waiting.approval_id == second.waiting.approval_id) == bool(fields)
    assert rig.later(second, HOUR - SECOND).waiting == second.waiting
    assert rig.answer(rig.later(second, SECOND), {"n": 1}).output == [False, None, {"n": 1}]


def test_an_answer_is_stored_before_the_agent_is_called(rig):
    @rig.agent()
    async def agent(job, payload):
        if job.run.answer:
            rig.did([step.output for step in await rig.result(job.store.steps.find(job.run.id))])
            await job.step("added by a deploy", str)
            fail()
        return await job.ask("Sure?")

    assert rig.later(rig.answer(rig.once())).output == "yes"
    assert rig.calls == [["yes"]]


def test_a_question_that_the_store_refuses_fails_the_run(rig):
    @rig.agent()
    async def agent(job, payload):
        await job.ask("Sure?", body={"not": "text"})

    run = rig.once()
    assert (run.status, run.error.code) == ("failed", "validation_error")
    assert "body" in run.error.message


def test_a_sleep_keeps_the_deadline_of_its_first_call(rig):
    @rig.agent()
    async def agent(job, payload):
        await job.sleep(-MINUTE)
        await job.sleep(HOUR)
        return rig.clock.now().isoformat()

    deadline, run = rig.clock.now() + HOUR, rig.once()
    assert (run.status, run.waiting.kind, run.available_at) == ("waiting", "sleep", deadline)
    rig.clock.advance(30 * MINUTE)
    run = rig.answer(run, "wake up")
    assert (run.status, run.available_at) == ("waiting", deadline)
    assert rig.later(run, 30 * MINUTE).output == deadline.isoformat()


@only_async
def test_parallel_sleeps_overlap(rig):
    @rig.agent()
    async def agent(job, payload):
        await rig.gather(job.sleep(HOUR), job.sleep(HOUR), job.sleep(2 * HOUR))

    assert rig.later(rig.once(), 2 * HOUR).status == "completed"


def test_a_child_starts_once_and_inherits_priority_and_labels(rig):
    @rig.agent()
    async def agent(job, payload):
        ids = [
            await job.start("child", 1),
            await job.start("child", 2, priority=0, labels={"b": "3", "c": "4"}),
        ]
        await job.ask("Done?")
        return ids

    id = rig.submit(priority=9, labels={"a": "1", "b": "2"})
    rig.work()
    first, second = map(rig.run, rig.answer(rig.run(id)).output)
    assert rig.store.runs.find(parent=id).total == 2
    assert (first.trigger.payload, first.priority, first.labels) == (1, 9, {"a": "1", "b": "2"})
    assert (second.priority, second.labels) == (0, {"a": "1", "b": "3", "c": "4"})
    assert (first.trigger.parent.kind, first.trigger.parent.run_id) == ("child", id)


def test_wait_gives_the_ended_runs_and_stores_them(rig):
    seen = []

    @rig.agent()
    async def child(job, n):
        await job.sleep(n * HOUR)
        if n == 2:
            raise FatalError("too late")
        return {"bytes": b"\xff"}

    @rig.agent()
    async def agent(job, payload):
        seen.append(await job.wait(*[await job.start("child", n, labels={"a": "b"}) for n in (2, 1)]))
        await job.ask("Done?")

    run = rig.later(rig.once())
    assert (run.status, run.waiting, seen) == ("waiting", None, [])
    run = rig.later(run)
    children = [rig.run(each.id) for each in seen[0]]
    assert [each.status for each in children] == ["failed", "completed"]
    for each in children:
        rig.store.retention.delete_run(each.id)
    assert rig.answer(run).status == "completed"
    assert seen == [children, children]


def test_waiting_for_an_unknown_run_is_a_step_error(rig):
    @rig.agent()
    async def agent(job, payload):
        with pytest.raises(StepError) as caught:
            await job.wait("unknown")
        return caught.value.error.code, await job.wait()

    assert rig.once().output == ["run_not_found", []]


def test_a_call_holds_no_worker_and_gives_the_output(rig):
    @rig.agent()
    async def agent(job, n):
        return n * await job.call("agent", n - 1) if n else 1

    assert rig.once(payload=4, concurrency=1).output == 24


@only_async
def test_parallel_calls_start_all_their_children(rig):
    @rig.agent()
    async def child(job, n):
        await job.sleep(HOUR)
        return n

    @rig.agent()
    async def agent(job, payload):
        return await rig.gather(*(job.call("child", n) for n in range(5)))

    assert rig.later(rig.once()).output == list(range(5))


def test_a_call_of_a_cancelled_child_is_a_step_error(rig):
    @rig.agent()
    async def agent(job, payload):
        with pytest.raises(StepError) as caught:
            await job.call("nobody's", id="child")
        return caught.value.name, caught.value.error.code

    run = rig.once()
    rig.store.queue.cancel("child")
    assert rig.later(run).output == ["nobody's", "cancelled"]


def test_a_retry_of_the_run_retries_the_child_that_failed_it(rig):
    @rig.agent(max_attempts=1)
    async def child(job, failures):
        return rig.flaky(failures, failures)

    @rig.agent()
    async def agent(job, payload):
        try:
            await job.call("child", 9)
        except StepError:
            await job.step("handled", str)
        return await job.call("child", 2)

    run = rig.once()
    assert (run.status, run.error, rig.calls) == ("failed", RunError("ValueError", "no luck"), [9, 2])
    assert (rig.retry(run).status, rig.calls) == ("failed", [9, 2, 2])
    assert (rig.retry(run).output, rig.calls) == (2, [9, 2, 2, 2])
    assert rig.store.runs.find(parent=run.id).total == 2


def test_a_retry_of_a_cancelled_run_retries_its_child(rig):
    @rig.agent()
    async def child(job, payload):
        return await job.ask("Sure?")

    @rig.agent()
    async def agent(job, payload):
        return await job.call("child", id="child")

    run = rig.once()
    rig.store.queue.cancel(run.id)
    rig.retry(run)
    rig.answer(rig.run("child"))
    assert rig.run(run.id).output == "yes"


def test_a_child_behind_its_callers_key_fails_the_run(rig):
    @rig.agent()
    async def agent(job, is_child):
        return is_child or await job.call("agent", True, concurrency_key="chat")

    id = rig.submit(concurrency_key="chat")
    rig.work()
    assert rig.run(id).status == "failed"
    assert "concurrency key" in rig.run(id).error.message


def test_deleting_a_run_deletes_all_that_the_worker_kept(rig):
    @rig.agent()
    async def agent(job, payload):
        await job.sleep(HOUR)

    for _ in range(2):
        run = rig.run(rig.submit(id="same"))
        assert rig.later(run, 0 * HOUR).status == "waiting"
        assert rig.later(run).status == "completed"
        rig.store.retention.delete_run("same")
