"""After `erase_conversation`, a dump of the database holds nothing of the chat."""

import re

from sqlalchemy import make_url

from chamvi_store_db import (
    CheckpointConversation,
    ConversationBinding,
    ConversationIdentity,
    EmitTarget,
    Invoker,
    RunError,
)
from chamvi_store_db.testing.contract import samples
from chamvi_store_db.testing.contract.samples import TTL


def talk(store, name):
    """Two generations of a chat, whose last turn is still held. Gives its identity and every marker used."""
    markers = set()

    def mark(field):
        markers.add(marker := f"<{name}.{field}>")
        return marker

    chats = store.conversations
    identity = ConversationIdentity(
        **{field: mark(field) for field in ("agent", "channel", "account", "chat", "audience")}
    )
    for generation in range(2):
        scope = chats.reset(identity, keep_notes=True)
        id, mine = mark(f"run{generation}"), CheckpointConversation(scope.id, scope.generation)
        trigger = samples.make_trigger(
            payload=mark("payload"),
            idempotency_key=mark(f"delivery{generation}"),
            invoker=Invoker(id=mark("invoker"), kind="user", permissions=[]),
        )
        binding = ConversationBinding(scope, mark("accepted"))
        store.queue.enqueue(
            samples.make_run(
                id,
                trigger=trigger,
                conversation=binding,
                address=mark("address"),
                concurrency_key=mark("key"),
            )
        )
        (run,) = store.queue.claim_next("worker", TTL)
        chats.begin_turn(scope, id, mark("input"))
        for index, messages in enumerate([["replaced"], [mark("message")], [mark("message"), mark("more")]]):
            checkpoint = samples.make_checkpoint(id, index, messages=messages, conversation=mine)
            step = samples.make_step(id, index, input=mark("step"), output=mark("result"))
            store.queue.record_progress(run, steps=[step], checkpoint=checkpoint)
        store.effects.save(mark(f"effect{generation}"), mark("effect"), run_id=id)
        store.artifacts.save(samples.make_artifact(id, id, filename=mark("file")), mark("bytes").encode())
        entries = [mark("kept entry").encode(), mark("popped entry").encode()]
        store.streams.append(mark(f"stream{generation}"), entries, tag=mark("tag"), run_id=id)
        store.streams.pop(mark(f"stream{generation}"), fence=run, once="pop")
        target = EmitTarget(mark("target"), mark("recipient"))
        chats.prepare_emit(scope, item_id=mark("item"), run_id=id, text=mark("reply"), target=target)
        chats.apply_note(scope, samples.make_set_note(mark("note"), mark("remembered"), id))
        chats.apply_note(scope, samples.make_remove_note(mark("forgotten"), id))
        store.queue.finish(run, "failed", output=mark("output"), error=RunError("code", mark("error")))
        if not generation:
            chats.end_turn(scope, id)
    return identity, markers


def test_a_dump_holds_no_marker_of_an_erased_chat_and_all_of_another(postgres, database_url, store):
    def dumped():
        address = "-h", postgres.folder, "-p", str(postgres.port), "-U", postgres.user
        dump = postgres.run("pg_dump", *address, make_url(database_url).database)
        binary = (bytes.fromhex(digits).decode("latin-1") for digits in re.findall(r"\\x([0-9a-f]+)", dump))
        return dump + "".join(binary)

    (identity, erased), (_, kept) = talk(store, "erased"), talk(store, "kept")
    before = dumped()
    assert {marker for marker in erased | kept if marker not in before} == set()
    assert store.retention.erase_conversation(identity) == 2
    after = dumped()
    assert "erased" not in after  # in any escaping
    assert {marker for marker in kept if marker not in after} == set()
