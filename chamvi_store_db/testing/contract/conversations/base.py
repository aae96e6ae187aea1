"""What the cases about conversations stand on."""

from contextlib import AbstractContextManager
from typing import Any, cast

import pytest

from chamvi_store_db import (
    ConversationLimits,
    ConversationRepository,
    ConversationScope,
    ConversationSnapshot,
    TurnReady,
)
from chamvi_store_db.testing.contract.base import Cases, E, ids
from chamvi_store_db.testing.contract.samples import make_identity, make_run, make_set_note

IDENTITY = make_identity()


def contents(snapshot: ConversationSnapshot) -> list[str]:
    return [message["content"] for message in snapshot.messages]


class ChatCases(Cases):
    """Shorthands for the current generation of the chat `IDENTITY`."""

    @property
    def chats(self) -> ConversationRepository:
        return cast(ConversationRepository, self.extra("conversations"))

    @property
    def scope(self) -> ConversationScope:
        return self.chats.resolve(IDENTITY)

    def begin(self, run_id: str = "run", text: str = "hello", **limits: Any) -> ConversationSnapshot:
        self.runs.insert(make_run(run_id))
        turn = self.chats.begin_turn(self.scope, run_id, text, limits=ConversationLimits(**limits))
        assert isinstance(turn, TurnReady)
        return turn.snapshot

    def end(self, run_id: str = "run", *confirmed: str) -> None:
        self.chats.end_turn(self.scope, run_id, confirmed_emit_ids=confirmed)

    def turn(self, run_id: str = "run", text: str = "hello", **limits: Any) -> ConversationSnapshot:
        """A whole turn without a reply."""
        snapshot = self.begin(run_id, text, **limits)
        self.end(run_id)
        return snapshot

    def emit(self, item_id: str = "reply", text: str = "hi", run_id: str = "run", **options: Any) -> bool:
        return self.chats.prepare_emit(self.scope, item_id=item_id, run_id=run_id, text=text, **options)

    def exchange(self, run_id: str, text: str, *replies: str) -> None:
        """A whole turn whose replies are sent. Each reply's text is also its id."""
        scope = self.begin(run_id, text).scope
        for reply in replies:
            self.chats.prepare_emit(scope, item_id=reply, run_id=run_id, text=reply)
        self.end(run_id, *replies)

    def note(self, key: str = "name", text: str = "Ada", run_id: str = "run", **fields: Any) -> object:
        return self.chats.apply_note(self.scope, make_set_note(key, text, run_id, **fields))

    def item_ids(self, scope: ConversationScope | None = None) -> list[str]:
        return ids(self.chats.find_items(scope or self.scope, limit=999).data)

    def note_keys(self) -> list[str]:
        return [note.key for note in self.chats.find_notes(self.scope, limit=999).data]

    def chat_contents(self) -> object:
        scope = self.scope
        pages = self.chats.find_items(scope, limit=999), self.chats.find_notes(scope, limit=999)
        return scope, self.chats.active_run(scope), pages

    def chat_refuses(self, error: type[E]) -> AbstractContextManager[pytest.ExceptionInfo[E]]:
        return self.refused(error, watch=self.chat_contents)
