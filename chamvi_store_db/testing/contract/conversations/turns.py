"""`begin_turn`, and what it recalls."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from datetime import timedelta

import pytest

from chamvi_store_db import (
    ConversationItem,
    ConversationLimits,
    ConversationSnapshot,
    InvalidRunStateError,
    RunNotFoundError,
    TurnBusy,
    TurnReady,
    TurnStale,
    ValidationError,
)
from chamvi_store_db.testing.contract.conversations.base import IDENTITY, ChatCases, contents
from chamvi_store_db.testing.contract.samples import START, TICK, TTL, make_identity

TINY = ConversationLimits(max_item_bytes=1)


class TurnCases(ChatCases):
    def test_a_first_turn_takes_the_chat_and_stores_its_input(self) -> None:
        scope = self.scope
        self.add()
        assert self.chats.active_run(scope) is None
        self.time.advance(TTL)
        turn = self.chats.begin_turn(replace(scope, identity=make_identity("unused")), "run", " \n")
        now = START + TTL
        assert turn == TurnReady(
            ConversationSnapshot(
                scope=scope, run_id="run", messages=[], item_ids=[], note_keys=[], created_at=now, omitted=0
            )
        )
        item = ConversationItem(
            id="user:run", role="user", text=" \n", run_id="run", created_at=now, status="sent"
        )
        assert self.chats.find_items(scope, limit=9).data == [item]
        assert self.chats.active_run(scope) == "run"

    def test_a_turn_validates_its_input_before_it_looks_at_the_scope(self) -> None:
        stale = replace(self.scope, generation=9)
        texts = ["a\0", "a\ud83d", "é" * 32_768 + "a", None]
        self.rejects(lambda text: self.chats.begin_turn(stale, "run", text), texts)
        run_ids = ["", "a" * 129, "a\0", "a\ud83d", None]
        self.rejects(lambda run_id: self.chats.begin_turn(stale, run_id, "hello"), run_ids)
        self.rejects(lambda run_id: self.chats.end_turn(stale, run_id), run_ids)
        assert self.chats.begin_turn(stale, "a" * 128, "é" * 32_768, limits=TINY) == TurnStale()

    def test_a_retry_gets_the_frozen_snapshot_whatever_it_passes(self) -> None:
        self.begin("earlier")
        self.note(run_id="earlier")
        self.end("earlier")
        snapshot = self.begin()
        expected = TurnReady(deepcopy(snapshot))
        for part in (snapshot.messages[0], snapshot.item_ids, snapshot.note_keys):
            part.clear()
        self.note(text="Grace")
        self.time.advance(timedelta(days=999))
        before = self.chat_contents()
        assert self.chats.begin_turn(self.scope, "run", "other text", limits=TINY) == expected
        assert self.chat_contents() == before

    def test_an_input_past_the_limit_is_refused_even_while_the_chat_is_busy(self) -> None:
        self.begin(text="éé", max_item_bytes=4)
        for text, limits in [("é", TINY), ("a" * 65_537, ConversationLimits())]:
            with self.chat_refuses(ValidationError):
                self.chats.begin_turn(self.scope, "other", text, limits=limits)

    def test_a_turn_never_expires_and_busy_wins_over_an_ended_or_unknown_run(self) -> None:
        self.turn("ended")
        self.begin()
        self.runs.update("run", status="failed")
        self.time.advance(timedelta(days=999))
        before = self.chat_contents()
        for run_id in ("ended", "unknown"):
            assert self.chats.begin_turn(self.scope, run_id, "hello") == TurnBusy("run")
        assert self.chat_contents() == before

    def test_an_ended_turn_cannot_begin_again_while_its_input_is_stored(self) -> None:
        self.turn()
        self.time.advance(TTL)
        with self.chat_refuses(InvalidRunStateError):
            self.begin(retention=TTL)
        self.turn("other", retention=TTL)
        self.turn()
        self.chats.reset(IDENTITY, keep_notes=True)
        assert self.begin().scope.generation == 1

    def test_a_turn_of_an_unknown_run_is_refused_and_trims_nothing(self) -> None:
        self.turn()
        self.time.advance(timedelta(days=999))
        with self.chat_refuses(RunNotFoundError):
            self.chats.begin_turn(self.scope, "unknown", "hello", limits=ConversationLimits(retention=TTL))

    def test_a_turn_trims_its_chat_by_age_before_it_recalls(self) -> None:
        old = self.turn("old generation").scope
        self.chats.reset(IDENTITY, keep_notes=True)
        self.begin("aged")
        self.note("expired", run_id="aged", expires_at=START + TTL)
        self.note("lasting", run_id="aged")
        self.end("aged")
        self.time.advance(TICK)
        self.turn("recent")
        self.time.advance(TTL - TICK)
        snapshot = self.begin(retention=TTL)
        assert (snapshot.item_ids, snapshot.note_keys, snapshot.omitted) == (["user:recent"], ["lasting"], 0)
        assert (self.item_ids(old), self.item_ids()) == ([], ["user:recent", "user:run"])
        assert self.chats.prune().notes == 0

    @pytest.mark.parametrize("cap", [1, 2, 4])
    def test_a_turn_trims_its_generation_by_count_after_it_recalls(self, cap: int) -> None:
        old = self.turn("old generation").scope
        self.chats.reset(IDENTITY, keep_notes=True)
        self.turn("a")
        self.begin("b")
        self.emit("unsent", run_id="b")
        self.end("b")
        assert self.begin(max_stored_items=cap).item_ids == ["user:a", "user:b"]
        assert self.item_ids() == ["user:a", "user:b", "unsent", "user:run"][-cap:]
        assert self.item_ids(old) == ["user:old generation"]

    def test_a_turn_deletes_only_by_the_limits_that_it_is_given(self) -> None:
        self.exchange("old", "question", "answer")
        self.time.advance(timedelta(days=9999))
        assert self.turn("default").item_ids == ["user:old", "answer"]
        self.turn("recall only", max_items=1, max_history_bytes=1)
        self.turn("any count", max_stored_items=2**40)
        self.turn("a century", retention=timedelta(days=36_500))
        assert len(self.item_ids()) == 6
        self.turn("count only", max_stored_items=6)
        assert self.item_ids()[0] == "answer"

    def test_a_turn_trims_by_age_also_after_the_clock_has_gone_back(self) -> None:
        self.time.advance(TTL)
        self.turn("recent")
        self.time.advance(-TTL)
        self.turn("aged")
        self.time.advance(TTL)
        assert self.begin(retention=TTL).item_ids == ["user:recent"]
        assert self.item_ids() == ["user:recent", "user:run"]

    def test_a_turn_with_an_empty_input_stores_none_and_is_had_only_once(self) -> None:
        self.turn("earlier")
        snapshot = self.begin(text="", max_stored_items=1)
        assert (snapshot.item_ids, self.item_ids()) == (["user:earlier"], ["user:earlier"])
        assert (self.begin(text=""), self.chats.active_run(self.scope)) == (snapshot, "run")
        self.end()
        for text in ("", "hello"):
            with self.chat_refuses(InvalidRunStateError):
                self.begin(text=text)
        self.chats.reset(IDENTITY, keep_notes=True)
        assert self.begin(text="").scope.generation == 1

    def test_a_long_paste_is_stored_and_recalled(self) -> None:
        self.turn("paste", "a" * 20_000)
        assert contents(self.begin(text="é" * 32_768)) == ["a" * 20_000]

    def test_each_text_that_is_too_long_is_named_with_its_limit(self) -> None:
        self.begin()
        calls: dict[str, Callable[[str], object]] = {
            "turn's input .*max_item_bytes.* 65,536 bytes": lambda text: self.begin("other", text),
            "turn's input .*max_item_bytes.* 9 bytes": lambda text: self.begin(
                "other", text[:10], max_item_bytes=9
            ),
            "reply .* 65,536 bytes": lambda text: self.emit(text=text),
            "note .* 2,048 bytes": lambda text: self.note(text=text),
        }
        for message, call in calls.items():
            with pytest.raises(ValidationError, match=message) as caught:
                call("a" * 65_537)
            assert caught.value.field == "text"
