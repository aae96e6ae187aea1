"""The notes of a conversation and their receipts."""

from typing import Any

from chamvi_store_db import (
    ConversationNote,
    InvalidRunStateError,
    NoteRemoved,
    NoteSet,
    Page,
    ValidationError,
)
from chamvi_store_db.testing.contract.base import BY_CODE_POINT, SHUFFLED
from chamvi_store_db.testing.contract.conversations.base import ChatCases
from chamvi_store_db.testing.contract.conversations.journal import BAD_IDS
from chamvi_store_db.testing.contract.conversations.scopes import BAD_LABELS
from chamvi_store_db.testing.contract.limits import wide
from chamvi_store_db.testing.contract.samples import (
    START,
    TICK,
    TTL,
    at,
    make_remove_note,
    make_set_note,
    make_source,
)


class NoteCases(ChatCases):
    def _remove(self, key: str = "name", **fields: Any) -> object:
        return self.chats.apply_note(self.scope, make_remove_note(key, **fields))

    def test_setting_a_note_again_replaces_all_but_its_creation_time(self) -> None:
        self.begin()
        sources = make_source(), make_source(tool_call_id="later", step_index=2**31 - 1)
        for text, source, expires_at in zip(["Ada", " \n"], sources, [at(99), None], strict=True):
            now = self.time.now()
            assert self.note(text=text, id=text, source=source, expires_at=expires_at) == NoteSet("name", now)
            assert self.chats.find_one_note(self.scope, "name") == ConversationNote(
                key="name", text=text, created_at=START, updated_at=now, source=source, expires_at=expires_at
            )
            self.time.advance(TTL)

    def test_notes_are_paged_by_code_point_and_found_by_their_exact_key(self) -> None:
        self.begin()
        for key in filter(None, SHUFFLED):
            self.note(key)
        assert self.note_keys() == BY_CODE_POINT[1:]
        page = self.chats.find_notes(self.scope, limit=2, offset=1)
        assert ([note.key for note in page.data], page.total) == (BY_CODE_POINT[2:4], 13)
        assert self.chats.find_notes(self.scope, limit=1, offset=13) == Page([], 13)
        for key in ("A", "a ", "", "a\0", "\ud83d", "a" * 999):
            assert self.chats.find_one_note(self.scope, key) is None

    def test_a_note_is_live_until_the_instant_of_its_expiry(self) -> None:
        self.begin()
        for key in ("name", "other"):
            self.note(key, expires_at=START + TTL)
        self.time.advance(TTL - TICK)
        assert self.note_keys() == ["name", "other"]
        self.time.advance(TICK)
        assert self.chats.find_notes(self.scope, limit=9) == Page([], 0)
        assert self.chats.find_one_note(self.scope, "name") is None
        self.note(id="again")
        assert self.chats.find_one_note_or_fail(self.scope, "name").created_at == START + TTL
        assert self.chats.prune().notes == 0

    def test_a_removal_says_whether_a_live_note_was_there(self) -> None:
        self.begin()
        self.note("live")
        self.note("expired", expires_at=START + TTL)
        self.time.advance(TTL)
        for key in ("expired", "live", "absent"):
            assert self._remove(key) == NoteRemoved(key, key == "live")
        assert self.note_keys() == []

    def test_only_the_owner_applies_or_replays_a_note_and_that_is_checked_first(self) -> None:
        self.begin()
        self.note()
        with self.chat_refuses(InvalidRunStateError):
            self.note(run_id="other", id="")
        self.end()
        with self.chat_refuses(InvalidRunStateError):
            self.note()

    def test_a_replay_is_answered_from_its_receipt_and_not_applied(self) -> None:
        self.begin()
        results = [self._remove(id="a"), self.note(id="b"), self._remove(id="c")]
        assert results == [NoteRemoved("name", False), NoteSet("name", START), NoteRemoved("name", True)]
        self.note(text="Grace")
        self.time.advance(TTL)
        before = self.chat_contents()
        for id, result in zip("abc", results, strict=True):
            assert self._remove(id=id) == self.note("", "", id=id, expires_at=START) == result
        assert self.chat_contents() == before

    def test_an_operation_id_cannot_be_reused_with_another_hash_or_run(self) -> None:
        self.begin()
        self.note(id="operation")
        with self.chat_refuses(ValidationError):
            self.note(id="operation", input_hash="other")
        self.end()
        self.begin("next")
        with self.chat_refuses(ValidationError):
            self.note(id="operation", run_id="next")

    def test_the_shape_of_an_operation_is_validated_even_in_a_replay(self) -> None:
        self.begin()
        self.note()
        bad: list[dict[str, Any]] = [{field: value} for field in ("id", "input_hash") for value in BAD_IDS]
        bad += [{"source": make_source(tool_call_id=value)} for value in BAD_IDS]
        bad += [{"source": make_source(step_index=n)} for n in (-1, 2**31, True)]
        self.rejects(lambda fields: self.note(**fields), [*bad, {"kind": "other"}, {"source": None}])
        self.rejects(lambda operation: self.chats.apply_note(self.scope, operation), [None, "set"])

    def test_bad_content_is_refused_and_leaves_no_receipt(self) -> None:
        self.begin()
        keys = [*BAD_LABELS, "a" * 129]
        bad: list[dict[str, Any]] = [{"key": key} for key in keys]
        bad += [{"text": text} for text in ("", "a\0", "a\ud83d", "é" * 1024 + "a", None)]
        bad += [{"expires_at": time} for time in (START, at(9).replace(tzinfo=None), "tomorrow")]
        self.rejects(lambda fields: self.note(id=wide(512), **fields), bad)
        self.rejects(lambda key: self._remove(key, id=wide(512)), keys)
        assert self.note_keys() == []
        self.note(wide(128), "é" * 1024, id=wide(512), input_hash="other", expires_at=START + TICK)
        assert self.note_keys() == [wide(128)]

    def test_a_chat_holds_at_most_100_live_notes(self) -> None:
        scope = self.begin().scope
        self.note("expiring", expires_at=START + TTL)
        for n in range(99):
            self.chats.apply_note(scope, make_set_note(str(n)))
        with self.chat_refuses(ValidationError):
            self.note("one more")
        self.note("0", id="an existing key")
        self.time.advance(TTL)
        assert self.note("one more") == NoteSet("one more", START + TTL)
        assert self.chats.find_notes(scope, limit=1).total == 100
