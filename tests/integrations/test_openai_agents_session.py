import asyncio
import uuid

import pytest
from agents import Agent, Runner, Session, SQLiteSession

import chamvi_store_db as db
from chamvi_store_db.integrations.openai_agents import ChamviSession
from tests.integrations.openai_fakes import FakeModel
from tests.worker.rig import HOUR, Wrapped


def said(*texts):
    return [{"role": "user", "content": text} for text in texts]


def test_it_answers_as_the_sdks_own_session_does(rig):
    async def play(session):
        seen = [await session.get_items(), await session.pop_item(), await session.clear_session()]
        await session.add_items([])
        for batch in range(4):
            await session.add_items(said(*(f"{batch}.{n} \0 é \ud800" for n in range(4))))
        seen += [await session.get_items(limit) for limit in (None, 0, 1, 5, 99)]
        seen += [await session.pop_item(), await session.add_items(said("new")), await session.get_items(2)]
        await session.clear_session()
        await Runner.run(Agent("a", model=FakeModel()), "one", session=session)
        await Runner.run(Agent("a", model=FakeModel()), "two", session=session)
        return [*seen, await session.get_items()]

    ours, theirs = ChamviSession("chat", rig.real_store), SQLiteSession("chat")
    assert isinstance(ours, Session)
    assert rig.wait(play(ours)) == rig.wait(play(theirs))
    theirs.close()


def test_sessions_are_apart_and_settings_give_the_default_limit(rig):
    id = uuid.uuid4()
    rig.wait(ChamviSession(id, rig.real_store).add_items(said("a", "b", "c")))
    limited = ChamviSession(str(id), rig.real_store, session_settings={"limit": 2})
    assert rig.wait(limited.get_items()) == said("b", "c")
    assert rig.wait(limited.get_items(3)) == said("a", "b", "c")
    assert rig.wait(ChamviSession(7, rig.real_store).get_items()) == []


def test_bad_input_is_refused_and_stores_nothing(rig):
    with pytest.raises(db.ValidationError, match="must be an async store"):
        ChamviSession("chat", db.create_memory_store())
    with pytest.raises(db.ValidationError, match="session_id"):
        ChamviSession("x" * 1000, rig.real_store)
    session = ChamviSession("chat", rig.real_store)
    with pytest.raises(db.ValidationError, match="items"):
        rig.wait(session.add_items(said("fine", object())))
    assert rig.wait(session.get_items()) == []


def test_a_write_ends_before_a_cancellation_is_passed_on(rig):
    async def cancelled():
        async def slowly(name, call):
            task.cancel()
            await asyncio.sleep(0.01)
            return await call()

        session = ChamviSession("chat", rig.real_store)
        session.store = Wrapped(rig.real_store, slowly, is_async=True)
        task = asyncio.create_task(session.add_items(said("a")))
        await asyncio.wait([task])
        return task.cancelled(), await ChamviSession("chat", rig.real_store).get_items()

    assert rig.wait(cancelled()) == (True, said("a"))


def test_a_replaced_workers_writes_are_refused(rig):
    session = ChamviSession("chat", rig.real_store)

    @rig.agent()
    async def agent(job, payload):
        await session.add_items(said("mine"))
        rig.clock.advance(HOUR)
        await job.store.queue.claim_next("another", HOUR)
        for write in (session.add_items(said("late")), session.pop_item(), session.clear_session()):
            try:
                await write
            except db.InvalidRunStateError:
                rig.did("refused")

    rig.once()
    assert rig.calls == ["refused"] * 3
    assert rig.wait(session.get_items()) == said("mine")
