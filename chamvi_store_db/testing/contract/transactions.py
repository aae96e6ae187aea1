"""`store.transaction()`."""

from contextlib import suppress
from typing import Any

import pytest

from chamvi_store_db import RunNotFoundError
from chamvi_store_db.testing.contract.base import ids
from chamvi_store_db.testing.contract.conversations.base import ChatCases
from chamvi_store_db.testing.contract.samples import (
    AGENT,
    TTL,
    make_artifact,
    make_checkpoint,
    make_revision,
    make_run,
    make_set_note,
    make_step,
)


class TransactionCases(ChatCases):
    def _write_everything(self, view: Any, scope: Any) -> None:
        (run,) = view.queue.claim_next("worker", TTL)
        view.queue.record_progress(run, steps=[make_step()], checkpoint=make_checkpoint(step_index=1))
        view.queue.finish(run, "completed")
        view.queue.enqueue(make_run("new"), key="key")
        view.locks.acquire("key", "inside", TTL)
        view.effects.save("key", "inside")
        view.state.set(AGENT, "key", "inside")
        view.state.upsert_document(AGENT, "docs", "id", "inside")
        view.artifacts.save(make_artifact("second"), b"")
        view.agent_revisions.save(make_revision())
        view.conversations.prepare_emit(scope, item_id="reply", run_id="run", text="hi")
        view.conversations.apply_note(scope, make_set_note())
        view.conversations.end_turn(scope, "run")
        view.retention.delete_run("run")

    def test_a_transaction_that_raises_leaves_no_trace(self) -> None:
        transaction = self.extra("transaction")
        self.add(concurrency_key="key")
        self.add("second", concurrency_key="key")
        self.begin()
        self.steps.insert(make_step())
        self.checkpoints.save(make_checkpoint())
        self.state.set(AGENT, "key", "before")
        self.artifacts.insert(make_artifact(), b"")
        scope, before = self.scope, (self.contents(), self.chat_contents())
        with suppress(ZeroDivisionError), transaction() as view:
            self._write_everything(view, scope)
            raise ZeroDivisionError
        assert (self.contents(), self.chat_contents()) == before
        assert self.locks.acquire("key", "after", TTL) is True
        assert self.note("name", "other") is not None
        assert self.queue.enqueue(make_run("then"), key="key").created is True
        assert ids(self.queue.claim_next("worker", TTL, limit=9)) == ["run", "then"]

    def test_a_transaction_keeps_its_calls_through_a_refusal(self) -> None:
        with self.extra("transaction")() as view:
            view.state.set(AGENT, "a", 1)
            with pytest.raises(RunNotFoundError):
                view.queue.cancel("unknown")
            view.state.set(AGENT, "b", view.state.find_one(AGENT, "a") + 1)
        assert [entry.value for entry in self.state.find(AGENT)] == [1, 2]

    @pytest.mark.parametrize("fails", ["inner", "outer"])
    def test_transactions_nest(self, fails: str) -> None:
        with suppress(KeyError), self.extra("transaction")() as outer:
            outer.state.set(AGENT, "a", "outer")
            with suppress(ZeroDivisionError), outer.transaction() as inner:
                inner.state.set(AGENT, "a", "inner")
                outer.state.set(AGENT, "b", "inner")
                if fails == "inner":
                    raise ZeroDivisionError
            outer.state.set(AGENT, "c", "outer")
            if fails == "outer":
                raise KeyError
        assert [entry.value for entry in self.state.find(AGENT)] == ["outer"] * 2 * (fails == "inner")
