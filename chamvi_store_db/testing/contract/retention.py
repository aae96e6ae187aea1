"""`retention`: deleting finished runs, and erasing a conversation."""

from dataclasses import replace
from datetime import timedelta
from typing import Any, cast

import pytest

from chamvi_store_db import (
    ConversationBinding,
    Effect,
    InvalidRunStateError,
    TurnStale,
    ValidationError,
)
from chamvi_store_db.records.runs import TERMINAL, UNFINISHED, Status
from chamvi_store_db.testing.contract.base import ids
from chamvi_store_db.testing.contract.conversations.base import IDENTITY, ChatCases
from chamvi_store_db.testing.contract.samples import (
    AGENT,
    START,
    TICK,
    TTL,
    at,
    make_artifact,
    make_checkpoint,
    make_identity,
    make_run,
    make_step,
)

LATER = at(999)


class RetentionCases(ChatCases):
    def _add_finished(self, id: str = "run", **fields: Any) -> None:
        """A completed run with one of everything that hangs on a run."""
        insert_effect, save_effect = self.extra("effects.insert"), cast(Any, self.effects.save)
        self.add(id, status="completed", **fields)
        self.steps.insert(make_step(id))
        self.checkpoints.save(make_checkpoint(id))
        self.artifacts.insert(make_artifact(id, id), b"data")
        insert_effect(f"inserted {id}", 1, run_id=id)
        save_effect(f"saved {id}", 1, run_id=id)

    def _parts_left(self, id: str = "run") -> int:
        effects = [self.effects.find_one(f"{how} {id}") for how in ("inserted", "saved")]
        rows = [self.runs.find_one(id), self.steps.find(id), self.checkpoints.find_one(id)]
        return sum(map(bool, [*rows, self.artifacts.read(id), *effects]))

    def _bound(self, chat: str = IDENTITY.chat) -> ConversationBinding:
        return ConversationBinding(self.chats.resolve(make_identity(chat)), "hello")

    @pytest.mark.parametrize("how", ["purge_finished", "delete_run"])
    def test_a_run_is_deleted_with_what_hangs_on_it_and_nothing_else(self, how: str) -> None:
        self._add_finished()
        self._add_finished("other", finished_at=LATER)
        self.effects.save("unlinked", 1)
        self.state.set(AGENT, "run", 1)
        assert getattr(self.retention, how)(LATER if how == "purge_finished" else "run") == 1
        assert (self._parts_left(), self._parts_left("other")) == (0, 6)
        assert (self.effects.find_one("unlinked"), self.state.find_one(AGENT, "run")) == (Effect(1), 1)

    def test_the_id_of_a_deleted_run_starts_afresh(self) -> None:
        self._add_finished()
        self.retention.delete_run("run")
        self.add()
        checkpoint = make_checkpoint(messages=[*make_checkpoint().messages, "more"])
        self.checkpoints.save(checkpoint)
        assert (self.steps.find("run"), self.checkpoints.find_one("run")) == ([], checkpoint)

    def test_purge_finished_takes_terminal_runs_that_ended_before_the_time(self) -> None:
        for status in (*TERMINAL, *UNFINISHED):
            self.add(status, status=status, finished_at=START - TICK, updated_at=LATER)
        self.add("ended then", status="failed", finished_at=START, updated_at=at(-9))
        self.add("updated before", status="failed", updated_at=START - TICK)
        self.add("updated then", status="failed", created_at=at(-9))
        assert [self.retention.purge_finished(START), self.retention.purge_finished(START)] == [4, 0]
        assert set(ids(self.runs.find().data)) == {*UNFINISHED, "ended then", "updated then"}
        self.rejects(self.retention.purge_finished, [LATER.replace(tzinfo=None), TTL, None])

    def test_purge_finished_filters_by_agent(self) -> None:
        for agent in (AGENT, "billing"):
            self.add(agent, agent=agent, status="failed")
        purged = [self.retention.purge_finished(LATER, agent=agent) for agent in ("", "billing\0", "billing")]
        assert (purged, ids(self.runs.find().data)) == ([0, 0, 1], [AGENT])

    def test_purge_finished_spares_a_run_while_a_live_key_names_it(self) -> None:
        self._add_finished()
        self.idempotency.claim("scope", "key", "run", TTL)
        self.time.advance(TTL - TICK)
        assert (self.retention.purge_finished(LATER), self._parts_left()) == (0, 6)
        self.time.advance(TICK)
        assert self.retention.purge_finished(LATER) == 1
        assert self.extra("idempotency.purge_expired")() == 1

    def test_delete_run_removes_the_keys_that_name_the_run(self) -> None:
        self.add(status="cancelled")
        for run_id in ("run", "unknown"):
            self.idempotency.claim("scope", run_id, run_id, TTL)
        deleted = [self.retention.delete_run(id) for id in ("run\0", "run", "run", "unknown")]
        assert repr(deleted) == "[False, True, False, False]"
        freed = [self.idempotency.claim("scope", key, "new", TTL).created for key in ("run", "unknown")]
        assert freed == [True, False]

    @pytest.mark.parametrize("status", UNFINISHED)
    def test_delete_run_refuses_an_unfinished_run(self, status: Status) -> None:
        self._add_finished()
        self.runs.update("run", status=status)
        with self.refused(InvalidRunStateError, status):
            self.retention.delete_run("run")
        assert self._parts_left() == 6

    def test_a_run_is_kept_while_it_owns_a_turn_and_its_words_outlive_it(self) -> None:
        self._add_finished(conversation=self._bound())
        self.begin()
        self.note()
        assert self.retention.purge_finished(LATER) == 0
        with self.refused(InvalidRunStateError):
            self.retention.delete_run("run")
        self.end()
        before = self.chat_contents()
        assert self.retention.purge_finished(LATER) == 1
        assert self.chat_contents() == before
        with self.chat_refuses(InvalidRunStateError):
            self.chats.begin_turn(self.scope, "run", "its ended turn wins over its absence")
        self.time.advance(timedelta(days=30))
        assert self.chats.prune(is_settled=lambda run_id: True).receipts == 1

    def test_erasure_removes_a_chat_with_the_runs_of_every_generation(self) -> None:
        self._add_finished("old", conversation=self._bound())
        old = self.turn("old").scope
        current = self.chats.reset(IDENTITY, keep_notes=True)
        self._add_finished(conversation=self._bound())
        self._add_finished("elsewhere", conversation=self._bound("other"))
        self.idempotency.claim("scope", "key", "run", TTL)
        self.begin()
        self.emit()
        self.note()
        assert self.retention.erase_conversation(IDENTITY) == 2
        assert [self._parts_left(id) for id in ("old", "run", "elsewhere")] == [0, 0, 6]
        assert self.idempotency.claim("scope", "key", "new", TTL).created is True
        assert self.item_ids(old) == self.item_ids(current) == self.note_keys() == []
        assert (self.scope, self.chats.active_run(self.scope)) == (replace(old, generation=2), None)

    def test_an_erased_chat_is_gone_until_it_is_resolved_again(self) -> None:
        binding = self._bound()
        self.add()
        assert self.retention.erase_conversation(IDENTITY) == 0
        assert self.chats.find_one(IDENTITY) is None
        for generation in (0, 1):
            scope = replace(binding.scope, generation=generation)
            assert self.chats.begin_turn(scope, "run", "hello") == TurnStale()
        with self.refused(ValidationError):
            self.runs.insert(make_run("new", conversation=binding))
        with self.refused(ValidationError):
            self.runs.update("run", conversation=binding)
        assert self.begin().scope == replace(binding.scope, generation=1)
        assert self.runs.update("run", conversation=binding).conversation == binding

    def test_erasing_an_unknown_chat_creates_nothing(self) -> None:
        assert self.retention.erase_conversation(IDENTITY) == 0
        assert self.scope.generation == 0

    @pytest.mark.parametrize("tie", ["bound", "owner"])
    def test_erasure_names_an_unfinished_run_and_changes_nothing(self, tie: str) -> None:
        self._add_finished(conversation=self._bound())
        self.add("unfinished", conversation=self._bound() if tie == "bound" else None)
        self.begin("run" if tie == "bound" else "unfinished")
        with self.chat_refuses(InvalidRunStateError) as caught:
            self.retention.erase_conversation(IDENTITY)
        assert (caught.value.run_id, self._parts_left()) == ("unfinished", 6)
        self.runs.update("unfinished", status="cancelled")
        assert self.retention.erase_conversation(IDENTITY) == (2 if tie == "bound" else 1)

    def test_erasure_is_refused_whole_if_one_of_its_runs_owns_another_chats_turn(self) -> None:
        self._add_finished(conversation=self._bound())
        self.turn()
        self.chats.begin_turn(self._bound("other").scope, "run", "hello")
        with self.chat_refuses(InvalidRunStateError):
            self.retention.erase_conversation(IDENTITY)
        assert self._parts_left() == 6
