"""`conversations` in memory: what needs no `Chat`."""

from datetime import datetime
from itertools import islice
from typing import cast

from chamvi_store_db.memory.base import Data, MemoryRepository, locked
from chamvi_store_db.memory.chat_data import ChatData, ItemLog
from chamvi_store_db.memory.conversations.locked_chat import MemoryChatTable, live_notes
from chamvi_store_db.repositories.conversations import RECEIPT_PAGE, Conversations
from chamvi_store_db.repositories.conversations.locked_chat import Aging
from chamvi_store_db.rows.conversation_checks import Scope
from chamvi_store_db.rows.conversations import ChatRow, ItemRow, NoteRow, ReceiptRow


class MemoryConversationRepository(MemoryRepository, Conversations):
    def __init__(self, data: Data) -> None:
        super().__init__(data)
        self._chats = MemoryChatTable(data)

    @locked
    def _resolve(self, scope_id: str, identity: dict[str, str]) -> int:
        row = cast(ChatRow, {"id": scope_id, **identity, "generation": 0, "active_run_id": None})
        chat = self._data.chats.setdefault(scope_id, ChatData(row))
        if not chat.row["agent"]:
            chat.row = row | {"generation": chat.row["generation"]}
        return chat.row["generation"]

    @locked
    def _get(self, scope_id: str) -> ChatRow | None:
        chat = self._data.live_chat(scope_id)
        return chat.row if chat else None

    def _log(self, scope: Scope) -> ItemLog:
        chat = self._data.chats.get(scope.id)
        return chat.items.get(scope.generation, ItemLog()) if chat else ItemLog()

    @locked
    def _live_notes(self, scope: Scope, now: datetime) -> dict[str | None, NoteRow]:
        chat = self._data.chats.get(scope.id)
        return live_notes(chat, now) if chat and chat.row["generation"] == scope.generation else {}

    @locked
    def _items(self, scope: Scope, limit: int, offset: int) -> tuple[list[ItemRow], int]:
        items = self._log(scope)
        return list(islice(items, offset, offset + limit)), len(items)

    @locked
    def _pending(self, scope: Scope, run_id: str) -> list[ItemRow]:
        items = self._log(scope)
        pending = (items.by_seq[seq] for seq in sorted(items.pending))
        return [item for item in pending if item["run_id"] == run_id]

    def _notes(self, scope: Scope, limit: int, offset: int, now: datetime) -> tuple[list[NoteRow], int]:
        notes = sorted(self._live_notes(scope, now).values(), key=lambda note: note["key"])
        return notes[offset:][:limit], len(notes)

    def _note(self, scope: Scope, key: str | None, now: datetime) -> NoteRow | None:
        return self._live_notes(scope, now).get(key)

    @locked
    def _untidy(self, aging: Aging, most_items: int | None) -> list[str]:
        return sorted(id for id, chat in self._data.chats.items() if chat.notes or any(chat.items.values()))

    @locked
    def _with_old_receipts(self, cutoff: datetime) -> list[str]:
        return sorted(id for id, chat in self._data.chats.items() if chat.receipts)

    @locked
    def _old_receipts(self, scope_id: str, cutoff: datetime, after: tuple[int, str]) -> list[ReceiptRow]:
        chat = self._data.chats[scope_id]
        later = (chat.receipts[key] for key in sorted(chat.receipts) if key > after)
        owner = chat.row["active_run_id"]
        return [row for row in later if row["created_at"] <= cutoff and row["run_id"] != owner][:RECEIPT_PAGE]
