"""Identities, generations and bindings of conversations, and their queries."""

from collections.abc import Callable
from dataclasses import asdict, replace
from datetime import datetime
from typing import Any

import pytest

from chamvi_store_db import (
    CheckpointConversation,
    ConversationBinding,
    ConversationScope,
    InvalidRunStateError,
    NoteSet,
    Page,
    RepositoryNotFoundError,
    TurnStale,
    ValidationError,
    input_hash,
    operation_id,
    reply_item_id,
    run_concurrency_key,
)
from chamvi_store_db.testing.contract.base import each, ids
from chamvi_store_db.testing.contract.conversations.base import IDENTITY, ChatCases
from chamvi_store_db.testing.contract.limits import wide
from chamvi_store_db.testing.contract.samples import (
    START,
    TTL,
    make_checkpoint,
    make_identity,
    make_run,
    make_set_note,
    make_source,
    make_step,
)

SCOPE_IDS = {
    "room-1": "c868638a5fd3e5846830510dd2c08944dc5e8455bbe90c19fbdba27c19cbebb4",
    'café "🐈"/\\': "c7ab6cad58a09adf13a534820cdd634a1257466bcd234c3b8768ac03f2b043f0",
}
UNKNOWN = ConversationScope(id="0" * 64, generation=0, identity=IDENTITY)
BAD_LABELS: list[Any] = ["", " \u3000\ufeff", "a\0", "a\n", "a\x7f", "a\x9f", "a\ud83d", None, 1.0, True]
CLEARINGS: dict[str, Callable[[ChatCases], object]] = {
    "reset keeping notes": lambda c: c.chats.reset(IDENTITY, keep_notes=True),
    "reset": lambda c: c.chats.reset(IDENTITY, keep_notes=False),
    "delete": lambda c: c.chats.delete(IDENTITY),
}


class ScopeCases(ChatCases):
    def test_a_scope_id_is_the_hash_of_its_identity(self) -> None:
        for chat, id in SCOPE_IDS.items():
            identity = make_identity(chat)
            assert self.chats.find_one(identity) is self.chats.find_one(identity) is None
            scope = ConversationScope(id=id, generation=0, identity=identity)
            assert self.chats.resolve(identity) == self.chats.resolve(identity) == scope
            assert self.chats.find_one(identity) == self.chats.find_one_or_fail(identity) == scope

    def test_the_hash_helpers_match_their_vectors(self) -> None:
        expiry = datetime.fromisoformat("2026-01-02T01:00+01:00")
        assert run_concurrency_key(self.scope) == f"conversation:{SCOPE_IDS['room-1']}:0"
        assert [
            operation_id(make_source("run-a", tool_call_id="call-1")),
            input_hash("name", text="Ada"),
            input_hash("style", text="kurz\nund bündig", expires_at=expiry),
            input_hash("name"),
            reply_item_id("run-a:emit:chat:key:greeting"),
        ] == [
            "04637957124105f35baa1bbc1fb0807e445ac6bcac4534d8c31574bcbb525a86",
            "dbeb5c4cc16ec47fc1a87dfa5c7f74ebcb7790626ad4dee1f8516c83ec5dd498",
            "ee1065f092813d63b5ab5fac3f7bdbfe0ea969d535b1f57d4231e31a0de52430",
            "8946bb9ba29489e2a538e81ce420e0abb1b1bf44e8c049f37a762db2ab2ab206",
            "emit:d0673c9ce9e39755aaa9674dffe334f6415ada686e5888c4042a19153183d04c",
        ]

    def test_each_field_of_an_identity_is_a_label_that_is_kept_as_typed(self) -> None:
        longest = make_identity(**dict.fromkeys(asdict(IDENTITY), wide(255)))
        identities = [longest, *(make_identity(**{field: " A "}) for field in asdict(IDENTITY))]
        assert len({self.chats.resolve(identity).id for identity in identities}) == 6
        assert [self.chats.find_one_or_fail(identity).identity for identity in identities] == identities
        bad = [make_identity(**{field: v}) for field in asdict(IDENTITY) for v in [*BAD_LABELS, "a" * 256]]
        for call in (self.chats.resolve, self.chats.find_one, self.chats.find_one_or_fail, self.chats.delete):
            self.rejects(call, [*bad, None])
        self.rejects(lambda identity: self.chats.reset(identity, keep_notes=True), bad)

    def test_every_call_validates_its_scope(self) -> None:
        chats, scope = self.chats, self.scope
        wrong: list[dict[str, Any]] = [
            {"id": id} for id in ("a" * 63, "A" * 64, "g" * 64, scope.id + "\n", 1)
        ]
        wrong += [{"generation": n} for n in (-1, 2**31, True, 0.0)]
        calls: list[Callable[[Any], object]] = [
            chats.active_run,
            lambda bad: chats.find_items_or_fail(bad, limit=1),
            lambda bad: chats.find_notes_or_fail(bad, limit=1),
            lambda bad: chats.find_one_note_or_fail(bad, "name"),
            lambda bad: chats.pending_emits(bad, "run"),
            lambda bad: chats.begin_turn(bad, "run", "hello"),
            lambda bad: chats.end_turn(bad, "run"),
            lambda bad: chats.prepare_emit(bad, item_id="reply", run_id="run", text="hi"),
            lambda bad: chats.confirm_emit(bad, "reply"),
            lambda bad: chats.apply_note(bad, make_set_note()),
        ]
        for call in calls:
            self.rejects(call, [None, *(replace(scope, **change) for change in wrong)])

    @pytest.mark.parametrize(
        "query", ["find_items", "find_notes", "find_items_or_fail", "find_notes_or_fail"]
    )
    def test_a_page_of_a_chat_has_a_limit_from_one(self, query: str) -> None:
        find = getattr(self.chats, query)
        pages = [{"limit": n} for n in (0, 2**31, True, None)] + [{"limit": 1, "offset": -1}]
        self.rejects(lambda page: find(self.scope, **page), pages)

    def test_items_are_paged_in_the_order_they_were_written(self) -> None:
        self.begin()
        for id in "zam":
            self.emit(id)
        page = self.chats.find_items_or_fail(self.scope, limit=2, offset=1)
        assert (ids(page.data), page.total) == (["z", "a"], 4)
        assert self.chats.find_items(self.scope, limit=2**31 - 1, offset=2**31 - 1) == Page([], 4)

    def test_the_twins_of_a_chat_name_what_they_did_not_find(self) -> None:
        self.begin()
        self.note()
        chats, scope = self.chats, self.scope
        assert chats.find_notes_or_fail(scope, limit=1).data == [chats.find_one_note_or_fail(scope, "name")]
        calls: list[tuple[str, Callable[[], object]]] = [
            ("conversations", lambda: chats.find_one_or_fail(make_identity("other"))),
            ("conversation items", lambda: chats.find_items_or_fail(scope, limit=1, offset=1)),
            ("conversation notes", lambda: chats.find_notes_or_fail(scope, limit=1, offset=1)),
            ("conversation notes", lambda: chats.find_one_note_or_fail(scope, "other")),
        ]
        for resource, call in calls:
            with pytest.raises(RepositoryNotFoundError, match=resource):
                call()

    def test_one_chat_sees_nothing_of_another(self) -> None:
        self.begin()
        self.emit()
        self.note()
        before = self.chat_contents()
        for scope in (self.chats.resolve(make_identity("other")), UNKNOWN):
            assert self.chats.active_run(scope) is None
            assert self.chats.find_one_note(scope, "name") is None
            assert self.chats.find_items(scope, limit=9) == Page([], 0)
            assert self.chats.find_notes(scope, limit=9) == Page([], 0)
            assert self.chats.pending_emits(scope, "run") == []
        self.chats.delete(make_identity("other"))
        assert self.chat_contents() == before

    @each("clear", CLEARINGS)
    def test_clearing_a_chat_waits_for_the_turn_to_end(self, clear: Callable[[ChatCases], object]) -> None:
        self.begin()
        self.runs.update("run", status="completed")
        with self.chat_refuses(InvalidRunStateError):
            clear(self)

    @each("clear", CLEARINGS)
    def test_clearing_a_chat_fences_its_old_scope(self, clear: Callable[[ChatCases], object]) -> None:
        old = self.turn().scope
        for generation in (1, 2):
            assert clear(self) in (None, replace(old, generation=generation))
            assert self.chats.find_one(IDENTITY) == self.scope == replace(old, generation=generation)
        assert self.begin().messages == []
        self.emit()
        self.note()
        before = self.chat_contents()
        for stale in (old, replace(old, generation=3), UNKNOWN):
            assert self.chats.begin_turn(stale, "run", "hello") == TurnStale()
            assert self.chats.active_run(stale) is None
            assert self.chats.find_one_note(stale, "name") is None
            assert self.chats.find_notes(stale, limit=9) == Page([], 0)
            self.chats.end_turn(stale, "run")
            with pytest.raises(InvalidRunStateError):
                self.chats.prepare_emit(stale, item_id="late", run_id="run", text="hi")
            with pytest.raises(InvalidRunStateError):
                self.chats.confirm_emit(stale, "reply")
            with pytest.raises(InvalidRunStateError):
                self.chats.apply_note(stale, make_set_note())
        assert self.chat_contents() == before

    @pytest.mark.parametrize("how", CLEARINGS)
    def test_clearing_a_chat_keeps_only_what_it_says(self, how: str) -> None:
        self.turn("oldest")
        oldest, old = self.scope, self.chats.reset(IDENTITY, keep_notes=True)
        self.begin()
        self.note("kept", expires_at=START + TTL * 2)
        self.note("expired", expires_at=START + TTL)
        self.end()
        kept, others = self.chats.find_one_note(old, "kept"), self.contents()
        self.time.advance(TTL)
        CLEARINGS[how](self)
        items = [] if how == "delete" else ["user:oldest", "user:run"]
        assert (self.item_ids(oldest) + self.item_ids(old), self.item_ids()) == (items, [])
        notes = [kept] if how == "reset keeping notes" else []
        assert self.chats.find_notes(self.scope, limit=9).data == notes
        assert self.contents() == others
        self.begin()
        assert self.note("kept", input_hash="no receipt answers this") == NoteSet("kept", START + TTL)

    def test_reset_creates_an_unknown_chat_and_delete_does_not(self) -> None:
        self.chats.delete(IDENTITY)
        assert self.chats.find_one(IDENTITY) is None
        assert self.chats.reset(IDENTITY, keep_notes=False).generation == 1
        self.rejects(lambda keep: self.chats.reset(IDENTITY, keep_notes=keep), [1, "no", None])
        assert self.scope.generation == 1

    def test_a_binding_is_stored_as_given_and_replaced_or_cleared_whole(self) -> None:
        given = replace(self.scope, generation=7, identity=make_identity("not checked"))
        run = self.add(conversation=ConversationBinding(given, "hello\n🐈"))
        assert self.runs.update("run") == self.stored() == run
        for binding in (ConversationBinding(self.chats.resolve(make_identity("other")), "hi"), None):
            assert self.runs.update("run", conversation=binding) == replace(run, conversation=binding)
            assert self.stored().conversation == binding
        for mark in (CheckpointConversation(given.id, 7), None, CheckpointConversation(given.id, 0)):
            self.checkpoints.save(make_checkpoint(conversation=mark))
            assert self.checkpoints.find_one("run") == make_checkpoint(conversation=mark)

    def test_a_binding_to_a_scope_that_was_never_resolved_is_refused(self) -> None:
        self.chats.resolve(IDENTITY)
        self.add()
        scopes = [UNKNOWN, replace(UNKNOWN, id="not an id\0")]
        bindings = [ConversationBinding(scope, "hello") for scope in scopes]
        self.rejects(lambda binding: self.runs.insert(make_run("new", conversation=binding)), bindings)
        self.rejects(lambda binding: self.runs.update("run", conversation=binding, output=1), bindings)
        marks = [CheckpointConversation(scope.id, 0) for scope in scopes]
        self.rejects(lambda mark: self.checkpoints.save(make_checkpoint(conversation=mark)), marks)

    def test_the_queue_refuses_an_unknown_scope_and_writes_nothing(self) -> None:
        self.chats.resolve(IDENTITY)
        run, unbindable = self.take(), make_run("new", conversation=ConversationBinding(UNKNOWN, "hello"))
        with self.refused(ValidationError):
            self.queue.enqueue(unbindable, scope="scope", key="key")
        assert self.idempotency.claim("scope", "key", "other", TTL).created is True
        checkpoint = make_checkpoint(conversation=CheckpointConversation(UNKNOWN.id, 0))
        with self.refused(ValidationError):
            self.queue.record_progress(run, steps=[make_step()], checkpoint=checkpoint, renew=TTL * 2)

    def test_no_queue_call_ends_a_turn(self) -> None:
        binding = ConversationBinding(self.scope, "hello")
        self.queue.enqueue(make_run(conversation=binding))
        [run] = self.queue.claim_next("worker", TTL)
        self.begin()
        assert self.queue.finish(run, "completed").conversation == binding
        assert self.chats.active_run(self.scope) == "run"
