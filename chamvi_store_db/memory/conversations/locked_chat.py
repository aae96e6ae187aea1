"""One conversation in memory, under the store's lock."""

from collections.abc import Collection
from datetime import datetime

from chamvi_store_db.memory.base import Data, HoldsData
from chamvi_store_db.memory.chat_data import ChatData, StoredItem
from chamvi_store_db.repositories.conversations.locked_chat import (
    RECEIPT_IDENTITY,
    Chat,
    ChatTable,
    ItemSize,
    ItemText,
    Lock,
    NoteSize,
    NoteState,
    Part,
    Survey,
    Texts,
    Trimmed,
)
from chamvi_store_db.rows.conversations import ItemRow, NoteRow, ReceiptRow, TurnRow


def live_notes(chat: ChatData, now: datetime) -> dict[str | None, NoteRow]:
    return {
        key: note
        for key, note in chat.notes.items()
        if note["expires_at"] is None or now < note["expires_at"]
    }


class MemoryChat(Chat):
    def __init__(self, data: Data, chat: ChatData) -> None:
        super().__init__(chat.row)
        self._data = data
        self._chat = chat
        self._items = chat.items.setdefault(self.generation, {})

    def _kept(self, items: dict[str | None, StoredItem], cutoff: datetime) -> list[StoredItem]:
        return [
            item for item in items.values() if item["created_at"] > cutoff or item["run_id"] == self.owner
        ]

    def snapshot(self) -> TurnRow:
        assert self._chat.turn is not None
        return self._chat.turn

    def survey(self, run_id: str, item_id: str, cutoff: datetime, now: datetime) -> Survey:
        kept, notes = self._kept(self._items, cutoff), live_notes(self._chat, now).values()
        return Survey(
            turn_is_over=item_id in self._items,
            run_exists=run_id in self._data.runs.rows,
            has_aged=True,  # finding out would cost what the trim does
            stored_items=len(kept),
            sent=[ItemSize(item["seq"], item["size"]) for item in reversed(kept) if item["status"] == "sent"],
            live_notes=[
                NoteSize(note["key"], len((note["key"] + note["text"]).encode()), note["updated_at"])
                for note in notes
            ],
        )

    def texts(self, seqs: list[int], keys: list[str]) -> Texts:
        wanted = set(seqs)
        items = {
            item["seq"]: ItemText(item["id"], item["role"], item["text"])
            for item in self._items.values()
            if item["seq"] in wanted
        }
        return Texts(items, {key: self._chat.notes[key]["text"] for key in keys})

    def counts(self, cutoff: datetime) -> dict[int, int]:
        return {generation: len(self._kept(items, cutoff)) for generation, items in self._chat.items.items()}

    def trim(
        self,
        cutoff: datetime,
        now: datetime,
        excess: dict[int, int],
        spare: str | None,
        dry_run: bool = False,
    ) -> Trimmed:
        removed = 0
        for generation, items in self._chat.items.items():
            kept = self._kept(items, cutoff)
            doomed: list[str | None] = [item["id"] for item in kept if item["run_id"] != spare]
            del doomed[excess.get(generation, 0) :]
            if len(kept) < len(items):
                doomed += items.keys() - {item["id"] for item in kept}
            removed += len(doomed)
            for id in () if dry_run else doomed:
                del items[id]
        notes = live_notes(self._chat, now)
        expired = len(self._chat.notes) - len(notes)
        if not dry_run:
            self._chat.notes = notes
        return Trimmed(removed, expired)

    def begin(self, item: ItemRow, turn: TurnRow) -> None:
        self.add_item(item)
        self._chat.row = self._chat.row | {"active_run_id": turn["active_run_id"]}
        self._chat.turn = turn

    def end(self, confirmed: list[str]) -> None:
        for id, item in self._items.items():
            if item["status"] == "pending" and item["run_id"] == self.owner:
                self._items[id] = item | {"status": "sent" if id in confirmed else "unknown"}
        self._chat.row = self._chat.row | {"active_run_id": None}
        self._chat.turn = None

    def add_item(self, item: ItemRow) -> ItemRow | None:
        if (stored := self._items.get(item["id"])) is None:
            self._items[item["id"]] = {
                **item,
                "seq": next(self._data.sequence),
                "size": len(item["text"].encode()),
            }
        return stored

    def confirm(self, item_id: str | None) -> bool:
        item = self._items.get(item_id)
        if item is None or item["run_id"] != self.owner:
            return False
        if item["status"] == "pending":
            self._items[item_id] = item | {"status": "sent"}
        return True

    def note_state(self, operation_id: str, key: str | None, now: datetime) -> NoteState:
        notes, receipt = live_notes(self._chat, now), self._chat.receipts.get((self.generation, operation_id))
        return NoteState(receipt, len(notes), notes[key]["created_at"] if key in notes else None)

    def write_note(self, receipt: ReceiptRow, note: NoteRow | None) -> None:
        notes = self._chat.notes = live_notes(self._chat, receipt["created_at"])
        if note:
            notes[receipt["key"]] = note
        else:
            notes.pop(receipt["key"], None)
        self._chat.receipts[self.generation, receipt["id"]] = receipt

    def drop_receipts(self, receipts: list[ReceiptRow]) -> int:
        before, stored = len(self._chat.receipts), self._chat.receipts
        for receipt in receipts:
            key = receipt["generation"], receipt["id"]
            if key in stored and all(stored[key].get(name) == receipt.get(name) for name in RECEIPT_IDENTITY):
                del stored[key]
        return before - len(stored)

    def advance(self, now: datetime, drop: Collection[Part]) -> None:
        chat = self._chat
        chat.notes = {} if "notes" in drop else live_notes(chat, now)
        if "items" in drop:
            chat.items.clear()
        if "receipts" in drop:
            chat.receipts.clear()
        chat.row = chat.row | {"generation": self.generation + 1}
        if "identity" in drop:
            chat.row = chat.row | {"agent": "", "channel": "", "account": "", "chat": "", "audience": ""}


class MemoryChatTable(HoldsData, ChatTable):
    def lock(self, scope_id: str, lock: Lock = "write") -> Chat | None:
        chat = self._data.chats.get(scope_id)
        return None if chat is None else MemoryChat(self._data, chat)
