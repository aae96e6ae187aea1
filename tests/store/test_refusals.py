"""Which error wins, and what it says, where the contract suite leaves that to the store."""

import pickle

import pytest
from sqlalchemy.exc import IntegrityError

from chamvi_store_db import (
    ArtifactNotFoundError,
    CheckpointConversation,
    ConversationBinding,
    InvalidRunStateError,
    Invoker,
    SchemaError,
    ValidationError,
    create_database_store,
)
from chamvi_store_db.testing.contract import samples
from chamvi_store_db.testing.contract.samples import TTL, make_run, make_step, make_trigger
from tests.support import bulk


def test_a_worker_whose_chat_was_erased_meets_the_fence(any_store, clock):
    scope = any_store.conversations.resolve(samples.make_identity())
    any_store.queue.enqueue(make_run(conversation=ConversationBinding(scope, "hello")))
    (run,) = any_store.queue.claim_next("worker", TTL)
    clock.advance(TTL)
    any_store.queue.cancel("run")
    any_store.retention.erase_conversation(scope.identity)
    checkpoint = samples.make_checkpoint(conversation=CheckpointConversation(scope.id, 0))
    with pytest.raises(InvalidRunStateError, match="no longer stored"):
        any_store.queue.record_progress(run, checkpoint=checkpoint)


def test_an_empty_idempotency_key_makes_no_run_a_duplicate(any_store):
    for id in ("first", "second"):
        assert any_store.queue.enqueue(make_run(id, trigger=make_trigger(idempotency_key=""))).created


def test_a_default_scope_that_is_too_long_says_to_give_one(any_store):
    run = make_run(trigger=make_trigger(invoker=Invoker(id="名" * 120, kind="user", permissions=[])))
    with pytest.raises(ValidationError, match="scope must be given"):
        any_store.queue.enqueue(run, key="key")


def test_a_bad_step_is_named_by_its_place(any_store):
    any_store.queue.enqueue(make_run())
    (run,) = any_store.queue.claim_next("worker", TTL)
    with pytest.raises(ValidationError, match=r"steps\[1\]\.output\.x"):
        any_store.queue.record_progress(run, steps=[make_step(), make_step(output={"x": object()})])


def test_an_absent_artifact_is_named_by_the_text_of_its_id(any_store):
    with pytest.raises(ArtifactNotFoundError, match="'7'") as caught:
        any_store.artifacts.find_one_or_fail(7)
    assert caught.value.artifact_id == "7"


def test_an_unmigrated_schema_says_to_name_it(engine):
    with pytest.raises(SchemaError, match="--schema"):
        create_database_store(engine, schema="other").runs.find_one("run")


def test_a_pickled_database_error_holds_no_row(store, engine):
    bulk.execute(engine, "ALTER TABLE chamvi_effects ADD CONSTRAINT never CHECK (false)")
    with pytest.raises(IntegrityError) as caught:
        store.effects.save("key", "SECRET")
    pickled = pickle.dumps(caught.value)
    assert b"SECRET" not in pickled
    assert pickle.loads(pickled).orig.diag.constraint_name == "never"
