"""A turn reads what it recalls, however long its chat is and whatever was written beside it."""

import pytest

from chamvi_store_db import ConversationLimits, create_database_store, create_store_engine
from chamvi_store_db.testing.contract.samples import START, TTL, make_identity, make_run
from tests.conftest import clone
from tests.postgres.test_plans import assert_reads_little, explained
from tests.support import bulk, long_chat

ITEMS = 5000
SIZES = {"short": 2, "long": ITEMS, "reset": 2}


def fill(engine):
    chats = create_database_store(engine).conversations
    long_chat.fill(engine, chats.resolve(make_identity("reset")), ITEMS, START)
    chats.reset(make_identity("reset"), keep_notes=True)
    for chat, size in SIZES.items():
        long_chat.fill(engine, chats.resolve(make_identity(chat)), size, START)


@pytest.fixture(scope="module", params=[0, ITEMS], ids=["alone", "among idle chats"])
def filled(request, postgres):
    with clone(postgres, "migrated") as url:
        engine = create_store_engine(url)
        fill(engine)
        bulk.idle_chats(engine, request.param, START - TTL)
        bulk.execute(engine, "VACUUM ANALYZE")
        yield engine
        engine.dispose()


def turn(store, chat, run_id, **limits):
    chats, scope = store.conversations, store.conversations.resolve(make_identity(chat))
    if store.runs.find_one(run_id):
        store.queue.retry(run_id)
    else:
        store.runs.insert(make_run(run_id, status="failed"))
    snapshot = chats.begin_turn(scope, run_id, "hello", limits=ConversationLimits(**limits)).snapshot
    chats.prepare_emit(scope, item_id=run_id, run_id=run_id, text="hi")
    chats.confirm_emit(scope, run_id)
    chats.pending_emits(scope, run_id)
    chats.end_turn(scope, run_id)
    return snapshot


def take_turns(store, taken):
    for chat, size in SIZES.items():
        snapshot = turn(store, chat, f"{chat} kept")
        assert len(snapshot.item_ids) + snapshot.omitted == size
        assert turn(store, chat, f"{chat} kept").omitted == snapshot.omitted
        turn(store, chat, f"{chat} trimmed", retention=TTL, max_stored_items=size)
        assert_reads_little(
            [node for node in taken() if "items" in node.get("Index Name", node.get("Relation Name", ""))],
            chat,
        )


def test_a_turn_in_a_long_chat_reads_little(filled):
    with explained(filled) as (store, taken):
        take_turns(store, taken)


def test_so_it_does_with_plans_that_were_cached_on_a_new_database(engine):
    bulk.execute(engine, "ALTER TABLE chamvi_conversation_items SET (autovacuum_enabled = false)")
    with explained(engine) as (store, taken):
        for n in range(8):
            turn(store, "first", str(n), retention=TTL, max_stored_items=2)
        fill(engine)
        bulk.idle_chats(engine, ITEMS, START - TTL)
        taken()
        take_turns(store, taken)


def test_default_limits_keep_a_chat_of_any_length(filled):
    with explained(filled) as (store, _):
        scope = turn(store, "long", "run").scope
        assert store.conversations.prune(is_settled=bool).items == 0
        assert store.conversations.find_items(scope, limit=1).total == ITEMS + 2
