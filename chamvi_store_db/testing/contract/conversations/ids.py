"""The ids and keys of conversations, as applications have them: integers, UUIDs and long texts."""

from dataclasses import asdict, replace
from typing import Any
from uuid import UUID

import pytest

from chamvi_store_db import (
    ConversationBinding,
    EmitTarget,
    NoteRemoved,
    NoteSet,
    ValidationError,
    input_hash,
    operation_id,
    reply_item_id,
)
from chamvi_store_db.testing.contract.base import each, ids
from chamvi_store_db.testing.contract.conversations.base import IDENTITY, ChatCases
from chamvi_store_db.testing.contract.limits import wide
from chamvi_store_db.testing.contract.samples import START, make_identity, make_remove_note, make_source

each_id = each("id", {"int": -1001234567890, "uuid": UUID(int=2**127 + 1)})


class IdCases(ChatCases):
    @each_id
    def test_a_part_of_an_identity_means_its_text(self, id: Any) -> None:
        for field in asdict(IDENTITY):
            given, written = make_identity(**{field: id}), make_identity(**{field: str(id)})
            scope = self.chats.resolve(given)
            assert scope == self.chats.find_one(written) == self.chats.find_one(given)
            assert scope.identity == given == written
        self.add(conversation=ConversationBinding(replace(scope, identity=given), "hi"))
        assert self.stored().conversation == ConversationBinding(scope, "hi")

    @each_id
    def test_an_id_of_a_turn_or_a_reply_means_its_text(self, id: Any) -> None:
        text, scope = str(id), self.begin(id).scope
        assert self.chats.active_run(scope) == text
        assert self.emit(id, run_id=id, effect_key=id, target=EmitTarget(id, id)) is True
        assert self.emit(text, run_id=text, effect_key=text, target=EmitTarget(text, text)) is False
        assert ids(self.chats.pending_emits(scope, id)) == [text]
        self.chats.confirm_emit(scope, id)
        self.end(id)
        assert self.begin().item_ids == [f"user:{text}", text]

    @each_id
    def test_an_id_or_a_key_of_a_note_means_its_text(self, id: Any) -> None:
        text, scope = str(id), self.begin(id).scope
        given, written = make_source(id, tool_call_id=id), make_source(text, tool_call_id=text)
        assert self.note(id, id=id, source=given) == NoteSet(text, START)
        assert self.note("a replay", id=text, source=written) == NoteSet(text, START)
        assert self.chats.find_one_note_or_fail(scope, id).source == written
        assert self.chats.apply_note(scope, make_remove_note(id, id)) == NoteRemoved(text, True)
        assert operation_id(given) == operation_id(written)
        assert (input_hash(id), reply_item_id(id)) == (input_hash(text), reply_item_id(text))

    def test_a_long_tool_call_id_works_wherever_it_goes(self) -> None:
        self.begin()
        long = wide(5000)
        source = make_source(tool_call_id=long)
        for id in (operation_id(source), long):
            for key in (id[:9], "a replay"):
                assert self.note(key, id=id, input_hash=long, source=source) == NoteSet(id[:9], START)
            assert self.chats.find_one_note_or_fail(self.scope, id[:9]).source == source
        assert self.note("other", id=f"{long}2") == NoteSet("other", START)
        with pytest.raises(ValidationError, match="other input"):
            self.note(id=long, input_hash=f"{long}2")
        assert [self.emit(reply_item_id(long), effect_key=long) for _ in range(2)] == [True, False]
        assert self.chats.pending_emits(self.scope, "run")[0].effect_key == long
