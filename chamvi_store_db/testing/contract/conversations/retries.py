"""The turn of a run that `queue.retry` has queued again."""

import pytest

from chamvi_store_db import InvalidRunStateError, NoteSet, TurnBusy, ValidationError
from chamvi_store_db.records.runs import Status
from chamvi_store_db.testing.contract.base import ids
from chamvi_store_db.testing.contract.conversations.base import ChatCases, contents
from chamvi_store_db.testing.contract.samples import START, TTL


class RetryCases(ChatCases):
    def _retry(self, status: Status = "failed") -> None:
        self.runs.update("run", status=status)
        self.queue.retry("run")

    def _assert_turn_is_over(self, text: str = "hello") -> None:
        with self.chat_refuses(InvalidRunStateError):
            self.begin(text=text)

    @pytest.mark.parametrize("text", ["hello", ""])
    def test_each_retry_gives_one_more_turn_and_no_second_input(self, text: str) -> None:
        self.turn(text=text)
        for status in ("failed", "cancelled"):
            self._assert_turn_is_over(text)
            self._retry(status)
            snapshot = self.begin(text=text)
            assert (snapshot.messages, snapshot.omitted) == ([], 0)
            assert self.begin(text=text) == snapshot
            self.end()
        self._assert_turn_is_over(text)
        assert self.item_ids() == (["user:run"] if text else [])

    def test_a_run_that_is_retried_before_its_first_turn_has_only_one(self) -> None:
        self.add()
        self._retry()
        self.turn()
        self._assert_turn_is_over()
        assert self.item_ids() == ["user:run"]

    def test_a_run_that_is_retried_while_it_holds_the_turn_goes_on_with_that_one(self) -> None:
        snapshot = self.begin()
        self.emit()
        self._retry()
        assert (self.begin(), self.emit()) == (snapshot, False)
        self.end()
        self._assert_turn_is_over()

    def test_a_turn_that_is_ended_after_the_retry_does_not_use_it_up(self) -> None:
        self.begin()
        self._retry()
        self.end()
        self.begin("other")
        assert self.chats.begin_turn(self.scope, "run", "hello") == TurnBusy("other")
        self.end("other")
        assert self.begin().item_ids == ["user:other"]

    def test_a_retried_turn_sends_its_unknown_replies_and_repeats_nothing_else(self) -> None:
        self.begin()
        for id in ("sent", "lost", "found"):
            self.emit(id, id)
        self.note()
        self.end("run", "sent")
        self._retry()
        self.time.advance(TTL)
        self.begin()
        assert self.note() == NoteSet("name", START)
        with self.chat_refuses(ValidationError):
            self.emit("lost", "other words")
        assert [self.emit(id, id) for id in ("sent", "lost", "lost")] == [False, True, False]
        assert ids(self.chats.pending_emits(self.scope, "run")) == ["lost"]
        self.chats.confirm_emit(self.scope, "found")
        self.end("run", "lost")
        snapshot = self.begin("next")
        assert snapshot.item_ids == self.item_ids()[:-1] == ["user:run", "sent", "lost", "found"]
        assert snapshot.omitted == 0

    def test_a_retried_turn_recalls_the_others_and_is_recalled_whole(self) -> None:
        self.exchange("before", "first", "one")
        self.exchange("run", "second", "two")
        self.exchange("after", "third", "three")
        self._retry()
        snapshot = self.begin()
        assert (contents(snapshot), snapshot.omitted) == (["first", "one", "third", "three"], 0)
        self.emit(text="late")
        self.end("run", "reply")
        assert contents(self.turn("few", "", max_items=4)) == ["third", "three"]
        assert contents(self.turn("more", "", max_items=5)) == ["second", "two", "late", "third", "three"]

    def test_a_retried_turn_trims_none_of_its_own_items(self) -> None:
        self.exchange("run", "question", "answer")
        self.turn("other")
        self._retry()
        self.time.advance(TTL)
        assert self.begin(retention=TTL, max_stored_items=1).omitted == 0
        assert self.item_ids() == ["user:run", "answer"]
        assert self.emit("answer", "answer") is False
