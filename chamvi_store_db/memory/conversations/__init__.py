"""`conversations` in memory: what needs no `Chat`."""

from datetime import datetime

from chamvi_store_db.memory.base import Data, MemoryRepository, locked
from chamvi_store_db.memory.chat_data import ChatData
from chamvi_store_db.memory.conversations.locked_chat import MemoryChatTable, live_notes
from chamvi_store_db.repositories.conversations import RECEIPT_PAGE, Conversations, Scope
from chamvi_store_db.repositories.conversations.locked_chat import NO_TURN
from chamvi_store_db.rows.conversations import Row


class MemoryConversationRepository(MemoryRepository, Conversations):
    def __init__(self, data: Data) -> None:
        super().__init__(data)
        self._chats = MemoryChatTable(data)

    @locked
    def _resolve(self, row: Row) -> int:
        chat = self._data.chats.setdefault(row["id"], ChatData({"generation": 0, **NO_TURN}))
        chat.row = chat.row | row
        return int(chat.row["generation"])

    @locked
    def _get(self, scope_id: str) -> Row | None:
        chat = self._data.live_chat(scope_id)
        return chat.row if chat else None

    @locked
    def _all_items(self, scope: Scope) -> list[Row]:
        chat = self._data.chats.get(scope[0])
        return list(chat.items.get(scope[1], {}).values()) if chat else []

    @locked
    def _live_notes(self, scope: Scope, now: datetime) -> dict[str | None, Row]:
        chat = self._data.chats.get(scope[0])
        return live_notes(chat, now) if chat and chat.row["generation"] == scope[1] else {}

    def _items(self, scope: Scope, limit: int, offset: int) -> tuple[list[Row], int]:
        items = self._all_items(scope)
        return items[offset:][:limit], len(items)

    def _pending(self, scope: Scope, run_id: str) -> list[Row]:
        return [
            item
            for item in self._all_items(scope)
            if item["status"] == "pending" and item["run_id"] == run_id
        ]

    def _notes(self, scope: Scope, limit: int, offset: int, now: datetime) -> tuple[list[Row], int]:
        notes = sorted(self._live_notes(scope, now).values(), key=lambda note: note["key"])
        return notes[offset:][:limit], len(notes)

    def _note(self, scope: Scope, key: str | None, now: datetime) -> Row | None:
        return self._live_notes(scope, now).get(key)

    @locked
    def _untidy(self, cutoff: datetime, now: datetime, most_items: int) -> list[str]:
        return sorted(id for id, chat in self._data.chats.items() if chat.notes or any(chat.items.values()))

    @locked
    def _with_old_receipts(self, cutoff: datetime) -> list[str]:
        return sorted(id for id, chat in self._data.chats.items() if chat.receipts)

    @locked
    def _old_receipts(self, scope_id: str, cutoff: datetime, after: tuple[int, str]) -> list[Row]:
        chat = self._data.chats[scope_id]
        later = (chat.receipts[key] for key in sorted(chat.receipts) if key > after)
        owner = chat.row["active_run_id"]
        return [row for row in later if row["created_at"] <= cutoff and row["run_id"] != owner][:RECEIPT_PAGE]
