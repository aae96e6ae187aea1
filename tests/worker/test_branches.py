"""Parallel branches get their own results, and no work is lost."""

import asyncio
import random
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from chamvi_store_db import JobStopped, StepError, Usage
from chamvi_store_db.worker import turns
from tests.worker.rig import fail, only_async, only_sync


async def slowly(rig, value, seconds):
    await rig.nap(seconds)
    return rig.did(value)


@only_async
@pytest.mark.parametrize("grouping", ["gather", "task group"])
def test_branches_that_share_names_and_finish_in_any_order_get_their_own_results(rig, grouping):
    pauses = random.Random(1)

    async def work(value):
        return await slowly(rig, value, pauses.random() / 100)

    @rig.agent()
    async def agent(job, payload):
        async def branch(n):
            found = [await job.step("fetch", work, f"{n}a"), await job.step("fetch", work, f"{n}b")]
            if n % 2:  # a result that has further to go
                found += await asyncio.wait_for(asyncio.gather(job.step("sum", work, f"{n}c")), 20)
            return [*found, await job.step("sum", work, f"{n}d")]

        branches = [job.step("fetch", work, "alone"), *map(branch, range(6))]
        if grouping == "gather":
            results = await asyncio.gather(*branches)
        else:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(each) for each in branches]
            results = [task.result() for task in tasks]
        await job.ask("Done?")
        return results

    expected = [[f"{n}{part}" for part in ("abcd" if n % 2 else "abd")] for n in range(6)]
    assert rig.answer(rig.once()).output == ["alone", *expected]
    assert len(rig.calls) == len(set(rig.calls))


@only_async
def test_as_completed_repeats_itself(rig):
    orders = []

    async def work(n):
        return await slowly(rig, n, (n * 7 % 10) / 200)

    @rig.agent()
    async def agent(job, payload):
        orders.append(
            [await each for each in asyncio.as_completed([job.step("s", work, n) for n in range(10)])]
        )
        await job.ask("Done?")

    run = rig.answer(rig.once())
    assert orders == [[step.output for step in rig.steps(run.id)[:10]]] * 2
    assert orders[0] != sorted(orders[0])


@only_async
def test_a_shared_work_list_repeats_itself(rig):
    shares = []

    async def work(n):
        return await slowly(rig, n, (n * 7 % 5) / 400)

    @rig.agent()
    async def agent(job, payload):
        items = list(range(12))

        async def hand():
            done = []
            while items:
                done.append(await job.step("item", work, items.pop()))
            return done

        shares.append(await asyncio.gather(hand(), hand(), hand()))
        await job.ask("Done?")

    assert rig.answer(rig.once()).status == "completed"
    assert shares[0] == shares[1]
    assert sorted(rig.calls) == list(range(12))


def test_branches_with_names_of_their_own_may_run_in_any_order_with_any_arguments(rig):
    delays = [0, 0.02]

    @rig.agent()
    async def agent(job, payload):
        async def branch(n):
            await rig.nap(delays[n])
            return await job.step(f"fetch {n}", lambda _: rig.did(n), uuid.uuid4())

        results = await rig.gather(branch(0), branch(1))
        delays.reverse()
        await job.ask("Done?")
        return results

    assert rig.answer(rig.once()).output == sorted(rig.calls) == [0, 1]


@pytest.mark.parametrize("first_attempt", [(0, 1), (0,)])
def test_a_shared_name_with_other_arguments_fails_the_run(rig, first_attempt):
    orders, given = [first_attempt, (1, 0)], []

    @rig.agent()
    async def agent(job, payload):
        order, started = orders.pop(0), []

        async def branch(n):
            await rig.until(lambda: order.index(n) == 0 or started)
            await rig.nap(0.02 * order.index(n))
            started.append(n)
            given.append((n, await job.step("fetch", rig.did, n)))

        await rig.gather(*map(branch, sorted(order)))
        await job.ask("Done?")

    run = rig.answer(rig.once())
    assert (run.status, run.error.code) == ("failed", "replay_mismatch")
    assert "'fetch'" in run.error.message
    assert len(rig.calls) == len(first_attempt)
    if len(first_attempt) == 2:
        assert all(asked == got for asked, got in given)


@only_async
@pytest.mark.parametrize("ending", ["pause", "raise", "return", "cancel"])
def test_steps_in_flight_end_and_are_stored_first(rig, ending):
    @rig.agent()
    async def agent(job, payload):
        async def slow():
            rig.did("began")
            await asyncio.sleep(0.03)
            return await job.step("inner", rig.did, "ended")

        task = asyncio.create_task(job.step("slow", slow))
        task.add_done_callback(lambda task: task.cancelled() or task.exception())
        await rig.until(lambda: rig.calls)
        if ending == "cancel":
            task.cancel()
        elif ending == "pause":
            await job.ask("Sure?")
        elif ending == "raise":
            fail()

    seen = []
    run = rig.once(notify=lambda run: seen.append(list(rig.calls)))
    assert run.status == {"pause": "waiting", "raise": "interrupted"}.get(ending, "completed")
    assert [(step.name, step.output) for step in rig.steps(run.id)] == [("inner", "ended"), ("slow", "ended")]
    assert seen == ([] if ending == "raise" else [["began", "ended"]])


@pytest.mark.parametrize(("size", "writes"), [(10, [1, 5]), (600_000, [1, 2, 2, 1])])
def test_steps_that_end_during_a_write_share_the_next_one(rig, size, writes):
    stored, journals = [], []

    async def around(name, call):
        if name != "queue.record_progress":
            return await call()
        await rig.until(lambda: stored or len(journals[0]._drafts) == 6)
        progress = await call()
        stored.append(len(await rig.result(rig.real_store.steps.find(id))) - sum(stored))
        return progress

    @rig.agent()
    async def agent(job, payload):
        async def work(n):
            rig.did(n)
            await rig.until(lambda: journals[0].next_index if n else len(rig.calls) == 6)
            job.add_usage(Usage(n, 1))
            return str(n) * size

        journals.append(job._calls.journal)
        results = await rig.gather(*(job.step(f"step {n}", work, n) for n in range(6)))
        return results == [str(n) * size for n in range(6)]

    id = rig.submit()
    rig.work(around=around)
    assert (rig.run(id).output, rig.run(id).usage, stored) == (True, Usage(15, 6), writes)
    assert [step.index for step in rig.steps(id)] == list(range(6))


@only_sync
def test_threads_get_their_turns_in_the_order_stored(rig, monkeypatch):
    passed, let_pass = [], turns.Turns._pass
    monkeypatch.setattr(turns, "_PATIENCE", 20)
    monkeypatch.setattr(
        turns.Turns, "_pass", lambda self, index: passed.append(index) or let_pass(self, index)
    )

    @rig.agent()
    async def agent(job, payload):
        async def branch(n):
            for _ in range(10):
                await job.step(f"step {n}", str)

        await rig.gather(*map(branch, range(8)))
        return rig.flaky("done")

    assert rig.later(rig.once()).output == "done"
    assert passed == list(range(80)) * 2


def test_a_step_beside_a_question_is_stored_before_the_pause(rig):
    @rig.agent()
    async def agent(job, payload):
        async def question():
            await rig.until(lambda: rig.calls)
            return await job.ask("Sure?")

        async def slow():
            rig.did("began")
            return await slowly(rig, "ended", 0.03)

        return await rig.gather(question(), job.step("slow", slow))

    run = rig.once()
    assert (run.status, [step.output for step in rig.steps(run.id)]) == ("waiting", ["ended"])
    assert (rig.answer(run).output, rig.calls) == (["yes", "ended"], ["began", "ended"])


@only_async
def test_a_race_has_the_same_winner_on_a_replay(rig):
    winners = []

    @rig.agent()
    async def agent(job, payload):
        async def slow():
            await rig.until(lambda: winners)

        tasks = [
            asyncio.create_task(job.step("slow", slow)),
            asyncio.create_task(job.step("fast", str, "fast")),
        ]
        done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        winners.append([task.result() for task in done])
        pending.pop().cancel()
        await job.ask("Done?")

    assert rig.answer(rig.once()).status == "completed"
    assert winners == [["fast"], ["fast"]]


def test_a_run_waits_for_one_question_at_a_time(rig):
    @rig.agent()
    async def agent(job, payload):
        return await rig.gather(job.ask("First?"), job.ask("Second?"))

    run = rig.once()
    for _ in range(2):
        run = rig.answer(run, run.waiting.title.lower())
    assert run.output == ["first?", "second?"]


def test_after_a_pause_every_call_raises_it_again_and_the_output_is_ignored(rig):
    @rig.agent()
    async def agent(job, payload):
        async def tool():
            try:
                return await job.ask("Sure?")
            except JobStopped:
                return "swallowed"

        calls = [lambda: job.step("tool", tool), lambda: job.step("clean up", rig.did, "ran")]
        calls += [lambda: job.ask("Other?"), lambda: job.start("child"), lambda: job.wait()]
        for call in calls:
            try:
                return await call()
            except JobStopped:
                rig.did("stopped")
        return "ignored"

    run = rig.once()
    assert (run.status, run.output, run.waiting.title) == ("waiting", None, "Sure?")
    assert (rig.calls, rig.steps(run.id)) == (["stopped"] * 5, [])
    assert rig.answer(run).output == "yes"
    assert not issubclass(JobStopped, Exception)


def test_a_siblings_calls_do_not_make_a_failure_final(rig):
    failed = threading.Event()

    @rig.agent()
    async def agent(job, payload):
        async def unlucky():
            try:
                return await job.step("unlucky", rig.flaky, "a")
            finally:
                failed.set()

        async def sibling():
            await rig.until(failed.is_set)
            await rig.nap(0.005)
            return (
                (await rig.gather(job.step("sibling", rig.did, "b")))[0]
                if rig.is_async
                else await job.step("sibling", rig.did, "b")
            )

        results = await rig.gather(unlucky(), sibling(), return_exceptions=True)
        if isinstance(results[0], StepError):
            raise results[0]
        return results

    run = rig.once()
    assert run.status == "interrupted"
    assert (rig.later(run).output, rig.calls) == (["a", "b"], ["a", "b", "a"])


@only_async
def test_a_failure_behind_a_semaphore_is_tried_again(rig):
    @rig.agent()
    async def agent(job, payload):
        room = asyncio.Semaphore(1)

        async def branch(n):
            async with room:
                return await job.step("item", rig.flaky, n, int(n == 1))

        return await asyncio.gather(*map(branch, range(4)))

    assert rig.later(rig.once()).output == [0, 1, 2, 3]
    assert sorted(rig.calls) == [0, 1, 1, 2, 3]


@only_async
def test_a_failure_in_a_task_that_nobody_has_awaited_is_not_final(rig):
    @rig.agent()
    async def agent(job, payload):
        task = asyncio.create_task(job.step("background", rig.flaky, "a"))
        await rig.until(task.done)
        await job.step("unrelated", rig.did, "b")
        return await task

    assert rig.later(rig.once()).output == "a"


@pytest.mark.parametrize("is_raised", [True, False])
@pytest.mark.parametrize("depth", [0, 1])
def test_the_branch_that_gathers_a_failure_makes_it_final(rig, is_raised, depth):
    @rig.agent()
    async def agent(job, payload):
        async def primary():
            return await job.step("primary", rig.flaky, "primary")

        async def gatherer():
            await job.step("prepare", str)
            try:
                (result,) = await rig.gather(primary(), return_exceptions=not is_raised)
            except StepError as error:
                result = error
            if isinstance(result, StepError):
                return await job.step("fallback", rig.did, "fallback")
            return result

        result = (await rig.gather(gatherer()))[0] if depth else await gatherer()
        await job.ask("Done?")
        return result

    assert rig.answer(rig.once()).output == "fallback"
    assert rig.calls == ["primary", "fallback"]


@only_sync
def test_a_pools_thread_that_goes_on_to_other_work_is_another_branch(rig):
    @rig.agent()
    async def agent(job, payload):
        with ThreadPoolExecutor(1) as pool:
            tasks = [pool.submit(job.real.step, f"item {n}", rig.flaky, n, int(n == 0)) for n in range(3)]
        return [task.result() for task in tasks]

    assert rig.later(rig.once()).output == [0, 1, 2]


@only_async
@pytest.mark.parametrize("way", ["gather", "wait", "task group", "wait_for"])
def test_a_task_whose_first_call_is_the_fallback_makes_the_failure_final(rig, way):
    @rig.agent()
    async def agent(job, payload):
        async def primary():
            await job.step("primary", rig.flaky, "primary")

        async def gatherer():
            if way == "gather":
                await asyncio.gather(primary(), return_exceptions=True)
            elif way == "wait":
                await asyncio.wait([task := asyncio.create_task(primary())])
                task.exception()
            else:
                try:
                    async with asyncio.TaskGroup() as group:
                        await asyncio.wait_for(primary(), 20) if way == "wait_for" else group.create_task(
                            primary()
                        )
                except* StepError:
                    pass
            await job.step("fallback", rig.flaky, "fallback")

        await asyncio.gather(gatherer())

    assert rig.later(rig.once()).status == "completed"
    assert rig.calls == ["primary", "fallback", "fallback"]
