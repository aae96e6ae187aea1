"""A `UUID` or an `int`, given as an id or a key, means its text."""

from typing import Any
from uuid import UUID

import pytest

from chamvi_store_db import (
    ApprovalOption,
    Claim,
    Document,
    Effect,
    IdempotencyClaim,
    InvalidRunStateError,
    Invoker,
    Run,
    RunNotFoundError,
    StateEntry,
    TriggerParent,
)
from chamvi_store_db.testing.contract.base import Cases, each, ids
from chamvi_store_db.testing.contract.samples import (
    AGENT,
    TTL,
    at,
    make_artifact,
    make_checkpoint,
    make_run,
    make_step,
    make_trigger,
    make_wait,
)

_IDS = {"uuid": UUID(int=2**100 + 10), "int": 0}


def _run_with(id: Any) -> Run:
    """A run with `id` in every id and key, at every depth."""
    trigger = make_trigger(
        id=id,
        idempotency_key=id,
        concurrency_key=id,
        address=id,
        attachments=[make_artifact(id, id)],
        invoker=Invoker(id=id, kind="user", permissions=[]),
        parent=TriggerParent(run_id=id, agent=AGENT, depth=1),
    )
    option = ApprovalOption(id=id, label="Yes", artifacts=[id])
    waiting = make_wait(id, tool_call_id=id, artifacts=[id], options=[option], address=id, slot=id)
    claim = Claim(owner=id, expires_at=at(9))
    return make_run(id, trigger=trigger, waiting=waiting, concurrency_key=id, address=id, claim=claim)


class IdCases(Cases):
    @each("id", _IDS)
    def test_every_id_in_a_run_is_stored_as_its_text(self, id: Any) -> None:
        assert [self.runs.insert(_run_with(given)) for given in (id, str(id))] == [True, False]
        assert self.stored(id) == self.runs.update(id, waiting=_run_with(id).waiting) == _run_with(str(id))
        assert ids(self.runs.find(concurrency_key=id).data) == [str(id)]

    @each("id", _IDS)
    def test_progress_belongs_to_the_text_of_its_run_id(self, id: Any) -> None:
        self.add(str(id))
        self.steps.insert(make_step(id))
        self.checkpoints.save(make_checkpoint(id))
        assert self.steps.find(id) == [make_step(str(id))]
        assert self.checkpoints.find_one(id) == make_checkpoint(str(id))

    def test_only_an_id_in_a_record_may_be_a_number(self) -> None:
        self.add()
        wrong = [{"id": True}, {"id": 1.0}, {"id": 10**5000}, {"channel": 1}]
        self.rejects(lambda fields: self.runs.update("run", trigger=make_trigger(**fields)), wrong)

    @each("id", _IDS)
    def test_an_effect_a_lock_and_an_idempotency_key_go_by_their_text(self, id: Any) -> None:
        text = str(id)
        self.effects.save(id, 1)
        assert self.effects.find_one(text) == self.effects.find_one_or_fail(id) == Effect(1)
        assert [self.locks.acquire(key, id, TTL) for key in (id, text)] == [True, False]
        self.locks.release(id, id)
        assert self.locks.acquire(text, text, TTL) is True
        assert self.idempotency.claim(id, id, id, TTL) == IdempotencyClaim(True, text)
        assert self.idempotency.claim(text, text, "late", TTL) == IdempotencyClaim(False, text)
        assert self.extra("locks.renew")(id, id, TTL) is True
        assert self.extra("effects.insert")(id, 2, run_id=id) is False

    @each("id", _IDS)
    def test_state_and_documents_go_by_the_text_of_their_keys(self, id: Any) -> None:
        self.state.set(AGENT, id, 1)
        self.state.upsert_document(AGENT, "docs", id, 2)
        assert self.state.find(AGENT) == [StateEntry(str(id), 1)]
        assert self.state.find_one(AGENT, id) == self.state.find_one_or_fail(AGENT, id) == 1
        assert self.state.find_documents(AGENT, "docs") == [Document(str(id), 2)]
        self.state.delete(AGENT, id)
        self.state.delete_document(AGENT, "docs", id)
        assert (self.state.find(AGENT), self.state.find_documents(AGENT, "docs")) == ([], [])

    @each("id", _IDS)
    def test_find_many_gives_text_keys_and_answers_to_those_that_it_was_given(self, id: Any) -> None:
        self.extra("state.set_many")(AGENT, {id: "a", "other": "b"})
        found = self.extra("state.find_many")(AGENT, [id, str(id), "other", 404])
        assert found == {str(id): "a", "other": "b"}
        assert (found[id], found.get(id), id in found, 404 in found) == ("a", "a", True, False)

    @each("id", _IDS)
    def test_an_artifact_goes_by_the_text_of_its_ids(self, id: Any) -> None:
        stored = make_artifact(str(id), str(id))
        assert self.artifacts.save(make_artifact(id, id), b"data") == stored
        assert (self.artifacts.find_one_or_fail(id), self.artifacts.find_or_fail(id)) == (stored, [stored])
        assert self.artifacts.read(id) == b"data"
        with pytest.raises(InvalidRunStateError, match=f"'{id}'") as caught:
            self.artifacts.save(make_artifact(id, 404), b"")  # type: ignore[arg-type]
        assert caught.value.run_id == "404"

    @each("id", _IDS)
    def test_an_error_names_an_id_by_its_text(self, id: Any) -> None:
        with pytest.raises(RunNotFoundError, match=f"'{id}'"):
            self.checkpoints.save(make_checkpoint(id))
