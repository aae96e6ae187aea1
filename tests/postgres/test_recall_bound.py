"""Limits that no turn fits do not make `begin_turn` read a whole chat."""

import pytest

from chamvi_store_db import ConversationLimits
from chamvi_store_db.testing.contract.samples import START, make_identity, make_run
from tests.support import long_chat


@pytest.mark.parametrize(("too_long", "recalled"), [(1000, ["hi"]), (1001, [])])
def test_recall_passes_over_a_thousand_turns_and_no_more(store, engine, too_long, recalled):
    chats = store.conversations
    scope = chats.resolve(make_identity())
    for id in ("first", "last"):
        store.runs.insert(make_run(id))
    chats.begin_turn(scope, "first", "hi")
    chats.end_turn(scope, "first")
    long_chat.fill(engine, scope, 2 * too_long, START)
    limits = ConversationLimits(max_history_bytes=10, max_stored_items=None)
    snapshot = chats.begin_turn(scope, "last", "again", limits=limits).snapshot
    assert [message["content"] for message in snapshot.messages] == recalled
    assert snapshot.omitted == 2 * too_long + 1 - len(recalled)
