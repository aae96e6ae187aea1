"""A checkpoint writes only what is new, and a heartbeat touches no index."""

import threading
import weakref
from dataclasses import dataclass
from datetime import timedelta

import pytest
from pydantic import BaseModel
from sqlalchemy import text

from chamvi_store_db import ConversationBinding, TriggerParent, create_database_store, values
from chamvi_store_db.testing.contract.samples import (
    TTL,
    at,
    make_checkpoint,
    make_identity,
    make_run,
    make_trigger,
)
from tests.benchmarks.workload import agent_run, flat, transcript


def scalar(engine, query):
    with engine.connect() as connection:
        return connection.scalar(text(query))


def test_the_wal_of_a_long_run_is_in_proportion_to_its_transcript(store, engine):
    def wal(turns):
        start = scalar(engine, "SELECT pg_current_wal_insert_lsn() - '0/0'")
        id = agent_run(store, turns)
        written = scalar(engine, "SELECT pg_current_wal_insert_lsn() - '0/0'") - start
        assert store.checkpoints.find_one(id).messages == flat(turns)
        return written

    turns = transcript(1700, size=500)
    short, long = wal(turns[:170]), wal(turns)
    assert long < 13 * short  # its square would be 100 times
    assert long < 5 * len(str(turns))  # each message is stored twice: as a step, and in the checkpoint


@pytest.mark.parametrize("loads", [True, False], ids=["after loading", "without loading"])
def test_another_process_goes_on_appending(store, engine, loads):
    store.runs.insert(make_run())
    messages = flat(transcript(20))
    stores = [store, create_database_store(engine), create_database_store(engine)]
    for index in range(9):
        messages.append({"turn": index})
        if loads and index:
            stores[index % 3].checkpoints.find_one("run")
        stores[index % 3].checkpoints.save(make_checkpoint(step_index=index, messages=messages))
    assert store.checkpoints.find_one("run").messages == messages
    assert scalar(engine, "SELECT array_agg(epoch) FROM chamvi_checkpoint_messages") == [0] * 9


def test_replacing_a_transcript_removes_the_old_messages(store, engine):
    store.runs.insert(make_run())
    for index in range(5):
        store.checkpoints.save(make_checkpoint(step_index=index, messages=[index, index + 10]))
    assert scalar(engine, "SELECT array_agg(messages::text) FROM chamvi_checkpoint_messages") == ["[4,14]"]


def test_heartbeats_and_turns_are_hot_updates(store, engine, clock):
    store.queue.enqueue(make_run(concurrency_key="key"))
    (run,) = store.queue.claim_next("worker", TTL)
    hot = text("SELECT pg_stat_get_xact_tuples_hot_updated('chamvi_runs'::regclass)")
    with engine.begin() as connection:
        before, queue = connection.scalar(hot), store.using(connection).queue
        for index in range(3):
            clock.advance(timedelta(seconds=1))
            queue.record_progress(run, renew=TTL)
            queue.record_progress(run, checkpoint=make_checkpoint(step_index=index), renew=TTL)
        assert connection.scalar(hot) - before == 6


def test_messages_that_are_built_anew_each_turn_are_still_appended(store, engine):
    store.runs.insert(make_run())
    for index in range(1, 5):
        store.checkpoints.save(make_checkpoint(step_index=index, messages=[{"n": [n]} for n in range(index)]))
    assert scalar(engine, "SELECT array_agg(epoch) FROM chamvi_checkpoint_messages") == [0] * 4


def test_a_value_that_moves_between_neighbouring_lists_is_saved(any_store):
    any_store.runs.insert(make_run())
    messages = [["a", "b"], ["c"]]
    any_store.checkpoints.save(make_checkpoint(messages=messages))
    messages[1].insert(0, messages[0].pop())
    any_store.checkpoints.save(make_checkpoint(messages=messages))
    assert any_store.checkpoints.find_one("run").messages == [["a"], ["b", "c"]]


@dataclass
class Message:
    text: str


def test_the_store_lets_go_of_messages_when_a_run_ends_or_others_crowd_them_out(store):
    def saved(id, size):
        store.queue.enqueue(make_run(id))
        (run,), message = store.queue.claim_next("worker", TTL), Message("x" * size)
        store.queue.record_progress(run, checkpoint=make_checkpoint(id, messages=[message]))
        return run, weakref.ref(message)

    (_, idle), (run, ended) = saved("idle", 1), saved("ended", 1)
    store.queue.finish(run, "completed")
    assert ended() is None
    assert idle() is not None
    for id in ("large", "larger"):
        saved(id, 33 * 2**20)
    assert idle() is None


class Model(BaseModel):
    text: str


@dataclass(slots=True)
class Slotted:
    text: str


def edit(message, text):
    """From another thread, as a parallel tool call fills in its placeholder."""
    write = dict.__setitem__ if type(message) is dict else setattr
    thread = threading.Thread(target=write, args=(message, "text", text))
    thread.start()
    thread.join()


@pytest.mark.parametrize("kind", [dict, Message, Slotted, Model])
@pytest.mark.parametrize("saved_before", [0, 1], ids=["a whole save", "an append"])
@pytest.mark.parametrize(
    ("before", "after"),
    [("done", "done"), ("pending", "done"), ("done", "pending")],
    ids=["before encoding", "after encoding", "undone after encoding"],
)
def test_the_save_after_a_racing_edit_holds_what_it_was_given(
    any_store, monkeypatch, kind, saved_before, before, after
):
    any_store.runs.insert(make_run())
    message, encode = kind(text="pending"), values.encode_bytes
    if saved_before:
        any_store.checkpoints.save(make_checkpoint(messages=["first"]))

    def encode_between_edits(*args, **kwargs):
        edit(message, before)
        text = encode(*args, **kwargs)
        edit(message, after)
        return text

    with monkeypatch.context() as patch:
        patch.setattr(values, "encode_bytes", encode_between_edits)
        any_store.checkpoints.save(make_checkpoint(step_index=1, messages=["first", message]))
    any_store.checkpoints.save(make_checkpoint(step_index=2, messages=["first", message, "last"]))
    assert any_store.checkpoints.find_one("run").messages == ["first", {"text": after}, "last"]


@pytest.mark.parametrize(
    "remove",
    [
        lambda store: store.queue.cancel("run"),
        lambda store: store.queue.cancel("parent"),
        lambda store: store.retention.delete_run("run"),
        lambda store: store.retention.purge_finished(at(1)),
        lambda store: store.retention.erase_conversation(make_identity()),
    ],
    ids=["cancel", "cancel of its parent", "delete_run", "purge_finished", "erase_conversation"],
)
def test_the_store_lets_go_of_the_messages_of_a_run_that_it_cancels_or_removes(any_store, remove):
    chat = ConversationBinding(any_store.conversations.resolve(make_identity()), "hi")
    trigger = make_trigger(parent=TriggerParent(kind="child", run_id="parent", agent="support", depth=1))
    any_store.runs.insert(make_run("parent", status="completed"))
    any_store.runs.insert(make_run(status="completed", conversation=chat, trigger=trigger))
    messages = [Message("words")]
    any_store.checkpoints.save(make_checkpoint(messages=messages))
    message = weakref.ref(messages.pop())
    assert message() is not None
    remove(any_store)
    assert message() is None
