"""The send journal of a conversation: `prepare_emit`, `confirm_emit` and `end_turn`."""

from dataclasses import replace
from typing import Any

from chamvi_store_db import ConversationItem, EmitTarget, InvalidRunStateError, ValidationError
from chamvi_store_db.testing.contract.base import ids
from chamvi_store_db.testing.contract.conversations.base import ChatCases
from chamvi_store_db.testing.contract.limits import wide
from chamvi_store_db.testing.contract.samples import START, TTL

ADDRESSED: dict[str, Any] = {"effect_key": "effect", "target": EmitTarget("chat", "")}
BAD_IDS: list[Any] = ["", "a\0", "a\ud83d", 1.0, True, 10**5000]
NOT_SHORT: list[Any] = [*BAD_IDS, "a" * 1025, "🐈" * 512 + "a"]


class JournalCases(ChatCases):
    def _statuses(self) -> dict[str, str]:
        return {item.id: item.status for item in self.chats.find_items(self.scope, limit=99).data}

    def test_a_prepared_reply_is_pending_until_it_is_confirmed(self) -> None:
        self.begin(max_stored_items=1, max_item_bytes=5)
        self.time.advance(TTL)
        assert self.emit(text="a long reply", **ADDRESSED) is True
        item = ConversationItem(
            id="reply",
            role="assistant",
            text="a long reply",
            run_id="run",
            created_at=START + TTL,
            status="pending",
            **ADDRESSED,
        )
        assert self.chats.pending_emits(self.scope, "run") == [item]
        assert self.chats.pending_emits(self.scope, "other") == []
        for _ in range(2):
            self.chats.confirm_emit(self.scope, "reply")
            assert self.chats.find_items(self.scope, limit=9).data[1:] == [replace(item, status="sent")]
        assert self.chats.pending_emits(self.scope, "run") == []

    def test_only_the_owner_prepares_a_reply_and_that_is_checked_first(self) -> None:
        with self.chat_refuses(InvalidRunStateError):
            self.emit()
        self.begin()
        with self.chat_refuses(InvalidRunStateError):
            self.emit(text="", run_id="other")

    def test_a_reply_is_validated(self) -> None:
        self.begin()
        bad: list[dict[str, Any]] = [
            {"text": text} for text in ("", "a\0", "a\ud83d", "é" * 32_768 + "a", None)
        ]
        bad += [{"item_id": value} for value in NOT_SHORT] + [{"effect_key": value} for value in BAD_IDS]
        bad += [{"target": EmitTarget(channel, "room")} for channel in NOT_SHORT]
        bad += [{"target": target} for target in (EmitTarget("chat", "a\0"), "chat")]
        self.rejects(lambda emit: self.emit(**emit), bad)
        assert self.item_ids() == ["user:run"]
        assert self.emit(wide(512), "é" * 32_768, effect_key="a" * 1024, target=EmitTarget("c", "a" * 5000))

    def test_a_replayed_reply_changes_nothing(self) -> None:
        self.begin()
        assert [self.emit(**ADDRESSED), self.emit("bare"), self.emit("bare")] == [True, True, False]
        self.chats.confirm_emit(self.scope, "reply")
        before = self.chat_contents()
        self.time.advance(TTL)
        assert self.emit(**ADDRESSED) is False
        assert self.chat_contents() == before

    def test_an_item_id_cannot_be_reused_for_other_content(self) -> None:
        self.begin("earlier")
        self.emit("of another run", run_id="earlier")
        self.end("earlier")
        self.begin(text="hi")
        self.emit(**ADDRESSED)
        self.emit("bare")
        changes: list[dict[str, Any]] = [
            {"text": "other"},
            {"effect_key": "other"},
            {"effect_key": None},
            {"target": None},
        ]
        reuses = [ADDRESSED | change for change in changes]
        reuses += [ADDRESSED | {"target": EmitTarget(*target)} for target in [("chat", "x"), ("mail", "")]]
        reuses += [{"item_id": "bare", field: value} for field, value in ADDRESSED.items()]
        for reuse in [*reuses, {"item_id": "user:run"}, {"item_id": "of another run"}]:
            with self.chat_refuses(ValidationError):
                self.emit(**reuse)

    def test_only_an_item_of_the_current_turn_can_be_confirmed(self) -> None:
        self.begin()
        self.emit()
        self.end()
        with self.chat_refuses(InvalidRunStateError):
            self.chats.confirm_emit(self.scope, "reply")
        self.begin("next")
        for item_id in ("reply", "absent", "user:next\0"):
            with self.chat_refuses(InvalidRunStateError):
                self.chats.confirm_emit(self.scope, item_id)
        self.chats.confirm_emit(self.scope, "user:next")

    def test_ending_a_turn_settles_its_replies_for_good(self) -> None:
        self.begin()
        for id in ("lost", "confirmed", "listed"):
            self.emit(id)
        self.chats.confirm_emit(self.scope, "confirmed")
        assert ids(self.chats.pending_emits(self.scope, "run")) == ["lost", "listed"]
        self.chats.end_turn(self.scope, "run", confirmed_emit_ids={"listed", "absent", "lost\0", "\ud83d"})
        settled = {"user:run": "sent", "lost": "unknown", "confirmed": "sent", "listed": "sent"}
        assert (self._statuses(), self.chats.active_run(self.scope)) == (settled, None)
        self.end("run", "lost")
        self.begin("next")
        self.end("next", "lost")
        assert self._statuses() == settled | {"user:next": "sent"}

    def test_ending_another_runs_turn_does_nothing(self) -> None:
        self.begin()
        self.emit()
        before = self.chat_contents()
        self.end("other", "reply")
        assert self.chat_contents() == before

    def test_confirmed_ids_are_a_collection_of_strings(self) -> None:
        self.begin()
        self.rejects(
            lambda bad: self.chats.end_turn(self.scope, "run", confirmed_emit_ids=bad), ["a", [1.0], 1]
        )
        assert self.chats.active_run(self.scope) == "run"
