"""The replies and the ends of many chats' turns share commits, and each call ends as it would have alone."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest
from sqlalchemy import func, select
from sqlalchemy.exc import DBAPIError, OperationalError

from chamvi_store_db import InvalidRunStateError, ValidationError
from chamvi_store_db.database.conversations import replies
from chamvi_store_db.database.execution.statements import write
from chamvi_store_db.testing.contract.samples import make_identity, make_run
from tests.postgres.test_batches import COUNT, commits, kinds, on_loop, opened, together
from tests.support.operators import wait_until

pytest_plugins = ["tests.support.clients"]

ITEMS = "chamvi_conversation_items WHERE role = 'assistant'"


async def begun(chats, runs):
    """The scope and the run's id of a turn for each run."""
    turns = [(await chats.resolve(make_identity(run.id)), run.id) for run in runs]
    for scope, id in turns:
        await chats.begin_turn(scope, id, "hello")
    return turns


def emit(chats, scope, run_id, id="reply", text=None):
    return chats.prepare_emit(scope, item_id=id, run_id=run_id, text=text or f"to {run_id}")


def replied(admin):
    return dict(admin.execute(f"SELECT run_id, count(*) FROM {ITEMS} GROUP BY 1"))


@on_loop
async def test_replies_confirmations_and_ends_each_share_one_commit(url, admin, proxy):
    async with opened(url) as (store, _, runs):
        chats, names = store.conversations, ["a", 'b,"\\}', "c"]
        turns = await begun(chats, runs)
        for name in names:
            assert await together(emit(chats, *turn, name) for turn in turns) == [True] * COUNT
        assert commits(admin, ITEMS) == 3
        await together(chats.confirm_emit(scope, "a") for scope, _ in turns)
        assert commits(admin, f"{ITEMS} AND status = 'sent'") == 1
        await together(
            chats.end_turn(*turn, confirmed_emit_ids=names[1 : 1 + n % 3]) for n, turn in enumerate(turns)
        )
        assert commits(admin, "chamvi_conversations") == 1
        for n, (scope, id) in enumerate(turns):
            items = (await chats.find_items(scope, limit=9)).data[1:]
            assert [(item.id, item.text) for item in items] == [(name, f"to {id}") for name in names]
            assert [item.status for item in items] == ["sent"] * (1 + n % 3) + ["unknown"] * (2 - n % 3)
        chat_rows = admin.execute("SELECT DISTINCT item_count, active_run_id FROM chamvi_conversations")
        assert list(chat_rows) == [(4, None)]


@on_loop
async def test_only_the_call_that_is_refused_or_repeated_is_told_so(url, admin, proxy):
    async with opened(url) as (store, _, runs):
        chats = store.conversations
        (taken, _), repeated, changed, *others = await begun(chats, runs)
        await emit(chats, *repeated), await emit(chats, *changed)
        calls = [emit(chats, taken, "rival"), emit(chats, *changed, text="new"), emit(chats, *repeated)]
        results = await together([*calls, *(emit(chats, *turn) for turn in (*others, others[0]))])
        assert kinds(results[:2]) == [InvalidRunStateError, ValidationError]
        assert results[2:] == [False, *[True] * len(others), False]
        assert replied(admin) == {run.id: 1 for run in runs[1:]}
        await together([chats.end_turn(taken, "rival"), *(chats.end_turn(*turn) for turn in others)])
        assert await chats.active_run(taken) == runs[0].id


@on_loop
async def test_only_the_call_that_fails_on_the_server_fails(url, admin, proxy):
    admin.execute("ALTER TABLE chamvi_conversation_items ADD CHECK (id <> '0')")
    async with opened(url) as (store, _, runs):
        turns = await begun(store.conversations, runs)
        refused, *_ = await together(emit(store.conversations, *turn, n) for n, turn in enumerate(turns))
        assert isinstance(refused, DBAPIError)
        assert replied(admin) == {run.id: 1 for run in runs[1:]}


@on_loop
async def test_an_end_that_meets_a_lock_waits_alone_and_settles_what_the_holder_added(url, admin, proxy):
    async with opened(url) as (store, _, runs):
        turns = await begun(store.conversations, runs)
        async with store.transaction() as view:
            await emit(view.conversations, *turns[0])
            stuck, *free = (asyncio.ensure_future(store.conversations.end_turn(*turn)) for turn in turns)
            assert await together(free) == [None] * (COUNT - 1)
            assert not stuck.done()
        await stuck
        assert list(admin.execute(f"SELECT status FROM {ITEMS}")) == [("unknown",)]


@on_loop
async def test_a_lost_answer_is_unknown_to_all_and_nothing_is_sent_again(url, admin, proxy):
    async with opened(proxy.url(url)) as (store, _, runs):
        turns = await begun(store.conversations, runs)
        proxy.lose("reply")
        results = await together(emit(store.conversations, *turn) for turn in turns)
        assert kinds(results) == [OperationalError] * COUNT
        wait_until(lambda: not admin.sessions())
        assert replied(admin) == {run.id: 1 for run in runs}


@pytest.mark.parametrize("id", ["new", "unknown"])
def test_an_end_settles_a_reply_that_became_pending_after_its_statement_began(store, admin, id):
    chats, scope = store.conversations, store.conversations.resolve(make_identity())
    store.runs.insert(make_run(status="failed"))
    chats.begin_turn(scope, "run", "hello")
    emit(chats, scope, "run", "unknown")
    chats.end_turn(scope, "run")
    store.queue.retry("run")
    chats.begin_turn(scope, "run", "hello")

    build = replies.end(False)._build

    def held_up(many):
        gate = select(func.pg_advisory_xact_lock(1).is_not(None)).scalar_subquery()
        return write(lambda: build().where(gate))

    with ThreadPoolExecutor(1) as pool, patch.object(replies, "end", held_up):
        with admin.connection.transaction():
            admin.execute("SELECT pg_advisory_xact_lock(1)")
            ending = pool.submit(chats.end_turn, scope, "run")
            wait_until(lambda: admin.execute("SELECT 1 FROM pg_locks WHERE NOT granted"))
            assert emit(chats, scope, "run", id)
        ending.result()
    assert (chats.active_run(scope), chats.pending_emits(scope, "run")) == (None, [])
