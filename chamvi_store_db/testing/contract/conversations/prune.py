"""`conversations.prune`."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import pytest

from chamvi_store_db import ConversationLimits, NoteSet, PruneResult
from chamvi_store_db.testing.contract.conversations.base import IDENTITY, ChatCases
from chamvi_store_db.testing.contract.conversations.scopes import CLEARINGS
from chamvi_store_db.testing.contract.samples import (
    START,
    TICK,
    TTL,
    make_identity,
    make_remove_note,
    make_run,
)


class PruneCases(ChatCases):
    def _prune(self, is_settled: Callable[[str], bool] | None = None, **limits: Any) -> PruneResult:
        return self.chats.prune(limits=ConversationLimits(retention=TTL, **limits), is_settled=is_settled)

    def _leave_receipts(self, run_id: str, count: int = 1, chat: str = IDENTITY.chat) -> None:
        scope = self.chats.resolve(make_identity(chat))
        self.runs.insert(make_run(run_id))
        self.chats.begin_turn(scope, run_id, "hello")
        for n in range(count):
            self.chats.apply_note(scope, make_remove_note(str(n), run_id))
        self.chats.end_turn(scope, run_id)

    def test_prune_removes_aged_items_and_expired_notes_but_spares_the_turn(self) -> None:
        old = self.turn("old generation").scope
        self.chats.reset(IDENTITY, keep_notes=True)
        self.begin("aged")
        self.emit("unsent", run_id="aged")
        self.note("expiring", run_id="aged", expires_at=START + TTL)
        self.note("lasting", run_id="aged")
        self.end("aged")
        snapshot = self.begin()
        self.emit()
        self.time.advance(TTL - TICK)
        assert self._prune() == PruneResult(0, 0, 0)
        self.time.advance(TICK)
        assert [self._prune(), self._prune()] == [
            PruneResult(items=3, notes=1, receipts=0),
            PruneResult(0, 0, 0),
        ]
        assert (self.item_ids(old), self.item_ids(), self.note_keys()) == (
            [],
            ["user:run", "reply"],
            ["lasting"],
        )
        assert self.begin() == snapshot

    def test_prune_removes_items_only_by_the_limits_that_it_is_given(self) -> None:
        self.exchange("run", "question", "answer")
        scope = self.scope
        self.time.advance(timedelta(days=9999))
        assert self.chats.prune() == PruneResult(0, 0, 0)
        harmless: list[dict[str, Any]] = [
            {"max_items": 1},
            {"max_stored_items": 2**40},
            {"retention": timedelta(days=36_500)},
        ]
        for limits in harmless:
            assert self.chats.prune(limits=ConversationLimits(**limits)) == PruneResult(0, 0, 0)
        assert self.chats.prune(limits=ConversationLimits(max_stored_items=1)).items == 1
        assert self.item_ids() == ["answer"]
        assert self._prune().items == 1
        assert self.chats.find_one(IDENTITY) == scope

    def test_with_no_retention_prune_removes_expired_notes_and_receipts_of_30_days(self) -> None:
        self.begin()
        self.note(expires_at=START + TTL)
        self.end()
        self.turn("with an empty input", "")
        self.time.advance(timedelta(days=30) - TICK)
        assert self.chats.prune(is_settled=bool) == PruneResult(items=0, notes=1, receipts=0)
        self.time.advance(TICK)
        a_year = ConversationLimits(retention=timedelta(days=365))
        assert self.chats.prune(limits=a_year, is_settled=bool) == PruneResult(0, 0, 0)
        assert self.chats.prune(is_settled=bool) == PruneResult(items=0, notes=0, receipts=2)
        assert self.item_ids() == ["user:run"]

    def test_prune_caps_each_generation_and_passes_over_the_owners_items(self) -> None:
        for run_id in "abc":
            old = self.turn(run_id).scope
        self.chats.reset(IDENTITY, keep_notes=True)
        self.turn("d")
        self.turn("e")
        self.begin()
        self.emit()
        assert self._prune(max_stored_items=4).items == 0
        assert self._prune(max_stored_items=3).items == 1
        assert self.item_ids() == ["user:e", "user:run", "reply"]
        assert self._prune(max_stored_items=1).items == 3
        assert (self.item_ids(old), self.item_ids()) == (["user:c"], ["user:run", "reply"])

    def test_prune_removes_only_aged_receipts_of_settled_runs(self) -> None:
        self._leave_receipts("settled", 2)
        self.chats.reset(IDENTITY, keep_notes=True)
        self._leave_receipts("unsettled", 2)
        self.time.advance(TICK)
        self._leave_receipts("recent")
        self.time.advance(TTL - TICK)
        asked: list[str] = []

        def is_settled(run_id: str) -> bool:
            asked.append(run_id)
            return run_id != "unsettled"

        assert self._prune().receipts == 0
        assert self._prune(is_settled).receipts == 2
        assert sorted(asked) == ["settled", "unsettled"]
        assert self._prune(lambda run_id: True).receipts == 2

    def test_prune_spares_the_owners_receipts(self) -> None:
        self.begin()
        self.note()
        self.time.advance(TTL)
        assert self._prune(lambda run_id: pytest.fail("asked about the owner")).receipts == 0
        assert self.note() == NoteSet("name", START)

    def test_prune_pages_past_the_receipts_that_it_keeps(self) -> None:
        self._leave_receipts("kept", 101)
        self._leave_receipts("settled", 2)
        self.time.advance(TTL)
        answers = {"kept": False, "settled": True}
        assert self._prune(answers.pop).receipts == 2
        assert answers == {}

    def test_prune_keeps_a_receipt_whose_run_takes_the_turn_meanwhile(self) -> None:
        self._leave_receipts("run")
        self.time.advance(TTL)
        assert self._prune(lambda run_id: bool(self.begin(run_id))).receipts == 0
        self.end()
        assert self._prune(lambda run_id: True).receipts == 1

    def test_prune_keeps_a_receipt_that_is_written_anew_meanwhile(self) -> None:
        self._leave_receipts("run")
        self.time.advance(TTL)

        def rewrite(run_id: str) -> bool:
            assert self._prune(lambda run_id: True).receipts == 1
            self._leave_receipts(run_id)
            return True

        assert self._prune(rewrite).receipts == 0
        self.time.advance(TTL)
        assert self._prune(lambda run_id: True).receipts == 1

    def test_prune_finishes_before_it_raises_the_first_error_of_is_settled(self) -> None:
        for chat in "abc":
            self._leave_receipts(f"failing {chat}", chat=chat)
            self._leave_receipts(f"settled {chat}", chat=chat)
        self.time.advance(TTL)
        errors: list[Exception] = []

        def is_settled(run_id: str) -> bool:
            if run_id.startswith("failing"):
                errors.append(OSError(run_id))
                raise errors[-1]
            return True

        with pytest.raises(OSError, match="failing") as caught:
            self._prune(is_settled)
        assert caught.value is errors[0]
        assert self._prune(lambda run_id: run_id.startswith("settled")) == PruneResult(0, 0, 0)
        assert self._prune(lambda run_id: True).receipts == 3

    @pytest.mark.parametrize("how", CLEARINGS)
    def test_receipts_survive_only_a_reset_that_keeps_notes(self, how: str) -> None:
        self._leave_receipts("old generation")
        self.chats.reset(IDENTITY, keep_notes=True)
        self._leave_receipts("run")
        CLEARINGS[how](self)
        self.time.advance(TTL)
        assert self._prune(lambda run_id: True).receipts == (2 if how == "reset keeping notes" else 0)
