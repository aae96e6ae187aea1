"""An edit in place, anywhere in a list that is stored, reaches the next checkpoint."""

from collections import deque

import pytest
from langchain_core.messages import AIMessage

from chamvi_store_db import create_memory_store
from chamvi_store_db.integrations.langgraph import ChamviSaver
from tests.integrations.graphs.samples import thread

EDITS = {
    "none": lambda message, plain: None,
    "a field": lambda message, plain: setattr(message, "content", "edited"),
    "an extra field": lambda message, plain: setattr(message, "extra", 1),
    "an empty dict": lambda message, plain: message.response_metadata.update(a=1),
    "an empty list": lambda message, plain: plain["empty"].append(1),
    "an empty set": lambda message, plain: plain["none"].add(1),
    "a set": lambda message, plain: plain["set"].add(2),
    "a deep value": lambda message, plain: message.additional_kwargs["deep"][0].update(n=True),
    "a key": lambda message, plain: plain.update(renamed=plain.pop("last")),
    "a move between lists": lambda message, plain: plain["two"].insert(0, plain["one"].pop()),
    "another container": lambda message, plain: plain["deque"][0].append(1),
}


@pytest.mark.parametrize("was_read", [False, True], ids=["written", "read"])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_stored_and_an_untouched_list_is_not_stored_again(edit, was_read):
    store = create_memory_store()
    saver = ChamviSaver(store)

    def put(id, config):
        checkpoint = {"id": id, "channel_values": {"log": log}, "channel_versions": {"log": id}}
        return saver.put(config, checkpoint, {}, {"log": id})

    def get(saver):
        return saver.get_tuple(thread()).checkpoint["channel_values"]["log"]

    plain = {
        "empty": [],
        "none": set(),
        "set": {1},
        "one": [1, 2],
        "two": [3],
        "deque": deque([[]]),
        "last": 0,
    }
    log = [AIMessage("hi", additional_kwargs={"deep": [{"n": 1}]}), plain]
    first = put("1", thread())
    if was_read:
        log = get(saver)
    EDITS[edit](*log)
    put("2", first)
    assert repr(get(ChamviSaver(store))) == repr(log)
    assert len(store.streams.find("langgraph/t", prefix="v/")) == (1 if edit == "none" else 2)
