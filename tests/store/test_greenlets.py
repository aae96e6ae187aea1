"""A reused greenlet carries nothing from one call into the next."""

import asyncio
import gc
import threading
import weakref
from contextvars import ContextVar

import pytest
from greenlet import getcurrent
from sqlalchemy.util import await_only

from chamvi_store_db.greenlets import bridged, detach

variable = ContextVar("variable", default=None)


class Value:
    pass


def test_a_call_sees_and_changes_only_its_own_tasks_context():
    def swap(value):
        await_only(asyncio.sleep(0))
        before = variable.get()
        variable.set(value)
        return before, getcurrent()

    async def task(value):
        before, runner = await bridged(swap, value)
        assert (before, variable.get()) == (None, value)
        return runner

    async def play():
        assert await asyncio.create_task(task(1)) is await asyncio.create_task(task(2))

    asyncio.run(play())


def test_errors_and_cancellations_pass_both_ways():
    def wait():
        try:
            await_only(asyncio.Event().wait())
        except asyncio.CancelledError:
            raise KeyError from None

    async def play():
        task = asyncio.create_task(bridged(wait))
        await asyncio.sleep(0)
        task.cancel()
        with pytest.raises(KeyError):
            await task
        assert await bridged(tuple, "ab") == ("a", "b")

    asyncio.run(play())


def test_an_idle_greenlet_holds_no_argument_result_or_context():
    async def play():
        variable.set(held := Value())
        result = await bridged(lambda first, second: Value(), given := Value(), second=given)
        return list(map(weakref.ref, (held, given, result)))

    references = asyncio.run(play())
    gc.collect()
    assert [each() for each in references] == [None] * 3


def test_a_threads_greenlets_end_with_it():
    runners = []
    thread = threading.Thread(target=lambda: runners.append(weakref.ref(asyncio.run(bridged(getcurrent)))))
    thread.start()
    thread.join()
    getcurrent(), gc.collect()
    assert runners[0]() is None


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_detached_work_starts_at_once_and_always_hears_of_its_end(is_cancelled):
    events = []

    def work():
        events.append("started")
        try:
            await_only(asyncio.sleep(0))
            events.append("resumed")
        except asyncio.CancelledError:
            events.append("cancelled")

    async def play():
        await bridged(detach, work)
        assert events == ["started"]
        (task,) = asyncio.all_tasks() - {asyncio.current_task()}
        if is_cancelled:
            task.cancel()
        await asyncio.wait([task])

    asyncio.run(play())
    assert events == ["started", "cancelled" if is_cancelled else "resumed"]


def test_a_call_that_begins_on_another_runner_goes_on_without_it():
    """That is how an eager task begins, if a bridged call makes one."""

    def inner():
        for _ in range(2):
            await_only(asyncio.sleep(0))
        return "done"

    def outer():
        call = bridged(inner)
        call.send(None)
        return call

    async def play():
        assert await asyncio.Task(await bridged(outer)) == "done"

    asyncio.run(play())
