"""The conversations that version 0.1.0 stored go on under today's rules."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import chamvi_store_db as api
from chamvi_store_db.testing import ManualClock
from tests.migrations import format_1
from tests.migrations.format_1 import scenario
from tests.support.operators import engine_for, sql


@pytest.fixture
def store(empty_url):
    engine = engine_for(format_1.build(empty_url))
    api.migrate_store(engine)
    return api.create_database_store(engine, clock=ManualClock(scenario.NOW))


def test_a_turn_goes_on_and_an_ended_one_is_refused_until_its_run_is_retried(store):
    chats = store.conversations
    scope = chats.find_one(scenario.CHATS["busy"])
    stored = chats.find_items(scope, limit=9).data
    assert chats.begin_turn(scope, "turn-3", "").snapshot.item_ids == ["user:turn-2", "turn-2-sent"]
    chats.end_turn(scope, "turn-3")
    with pytest.raises(api.InvalidRunStateError, match="already had its turn"):
        chats.begin_turn(scope, "turn-2", "again")

    store.runs.update("turn-2", status="failed")
    store.queue.retry("turn-2")
    snapshot = chats.begin_turn(scope, "turn-2", "again").snapshot
    assert (snapshot.item_ids, snapshot.omitted) == (["user:turn-3", "turn-3-sent"], 0)
    chats.apply_note(scope, replace(scenario.note("turn-2"), text="answered from its old receipt"))
    assert chats.find_one_note(scope, "turn-2").text == scenario.TEXT
    assert [item.id for item in chats.find_items(scope, limit=9).data] == [item.id for item in stored]


def test_a_chat_that_was_reset_counts_only_its_new_items(store):
    chats = store.conversations
    scope = chats.find_one(scenario.CHATS["reset"])
    for run_id in ("turn-1", "turn-2"):
        turn = chats.begin_turn(scope, run_id, "hello", limits=api.ConversationLimits(max_stored_items=2))
        assert turn.snapshot.omitted == 0
        chats.end_turn(scope, run_id)
    assert chats.find_items(scope, limit=9).total == 2


def test_the_upgrade_waits_out_a_deadlock_with_a_turn(empty_url):
    engine = engine_for(format_1.build(empty_url))
    with ThreadPoolExecutor(1) as pool, engine.connect() as turn:
        turn.exec_driver_sql("SET deadlock_timeout = '1min'")  # so that the upgrade is the one to give way
        turn.exec_driver_sql("SELECT FROM chamvi_conversations FOR NO KEY UPDATE")
        upgrade = pool.submit(api.migrate_store, engine)
        while not (upgrade.done() or sql(empty_url, "SELECT FROM pg_locks WHERE NOT granted")):
            time.sleep(0.01)
        turn.exec_driver_sql("SELECT FROM chamvi_runs FOR KEY SHARE")
        turn.commit()
        assert "0002" in upgrade.result()
