"""One conversation in memory, under the store's lock."""

from collections.abc import Collection, Iterator
from datetime import datetime
from itertools import islice
from typing import Literal

from chamvi_store_db.memory.base import Data, HoldsData
from chamvi_store_db.memory.chat_data import ChatData, ItemLog, StoredItem
from chamvi_store_db.repositories.conversations.locked_chat import (
    RECEIPT_IDENTITY,
    Aging,
    Chat,
    ChatTable,
    ItemText,
    Lock,
    NoteSize,
    NoteState,
    Part,
    SentItem,
    Survey,
    Texts,
    Tries,
    Trimmed,
)
from chamvi_store_db.rows import conversation_ids as hashes
from chamvi_store_db.rows.conversations import ItemRow, NoteRow, ReceiptRow, TurnRow


def live_notes(chat: ChatData, now: datetime) -> dict[str | None, NoteRow]:
    return {
        key: note
        for key, note in chat.notes.items()
        if note["expires_at"] is None or now < note["expires_at"]
    }


def _aged(items: ItemLog, aging: Aging) -> list[StoredItem]:
    old = () if aging.cutoff is None else items.up_to(aging.cutoff)
    return [item for item in old if item["run_id"] != aging.spare]


def _is_recent(item: StoredItem, aging: Aging) -> bool:
    """Whether it outlives the age trim without being spared."""
    return item["run_id"] != aging.spare and (aging.cutoff is None or item["created_at"] > aging.cutoff)


class MemoryChat(Chat):
    def __init__(self, data: Data, chat: ChatData) -> None:
        super().__init__(chat.row)
        self._data = data
        self._chat = chat
        self._items = chat.items.setdefault(self.generation, ItemLog())

    def snapshot(self) -> TurnRow:
        assert self._chat.turn is not None
        return self._chat.turn

    def survey(self, run_id: str, aging: Aging, expected: int) -> Survey:
        items, notes = self._items, live_notes(self._chat, aging.now).values()
        aged = _aged(items, aging)
        sent = len(items) - len(items.pending) - len(items.unknown)
        return Survey(
            has_input=hashes.input_item_id(run_id) in items.by_id,
            tries=self.tries(run_id),
            has_aged=True,  # finding out would cost what the trim does
            stored_items=len(items) - len(aged),
            sent_items=sent - sum(item["status"] == "sent" for item in aged),
            newest_first=self._newest_first(aging),
            live_notes=[
                NoteSize(note["key"], len((note["key"] + note["text"]).encode()), note["updated_at"])
                for note in notes
            ],
        )

    def _newest_first(self, aging: Aging) -> Iterator[SentItem]:
        for item in reversed(self._items.by_seq.values()):
            if item["status"] == "sent" and _is_recent(item, aging):
                first = self._items.by_id.get(hashes.input_item_id(item["run_id"]))
                input_seq = first["seq"] if first and first["role"] == "user" else None
                yield SentItem(item["seq"], item["run_id"], item["size"], input_seq)

    def tries(self, run_id: str) -> Tries:
        run = self._data.runs.rows.get(run_id)
        receipt = self._chat.receipts.get((self.generation, hashes.turn_receipt_id(run_id)))
        return Tries(run["retries"] if run else None, receipt["retries"] if receipt else None)

    def count_sent(self, run_id: str) -> int:
        return self._items.sent[run_id]

    def texts(self, seqs: list[int], keys: list[str]) -> Texts:
        items = (self._items.by_seq[seq] for seq in seqs)
        return Texts(
            items={item["seq"]: ItemText(item["id"], item["role"], item["text"]) for item in items},
            notes={key: self._chat.notes[key]["text"] for key in keys},
        )

    def counts(self, aging: Aging) -> dict[int, int]:
        logs = self._chat.items
        return {generation: len(items) - len(_aged(items, aging)) for generation, items in logs.items()}

    def trim(self, aging: Aging, excess: dict[int, int], dry_run: bool = False) -> Trimmed:
        removed = 0
        for generation, items in self._chat.items.items():
            oldest_first = (item for item in items if _is_recent(item, aging))
            doomed = [*_aged(items, aging), *islice(oldest_first, excess.get(generation, 0))]
            removed += len(doomed)
            for item in () if dry_run else doomed:
                items.remove(item)
        notes = live_notes(self._chat, aging.now)
        expired = len(self._chat.notes) - len(notes)
        if not dry_run:
            self._chat.notes = notes
        return Trimmed(removed, expired)

    def begin(self, turn: TurnRow, item: ItemRow | None) -> None:
        if item:
            self.add_item(item)
        self._chat.row = self._chat.row | {"active_run_id": turn["active_run_id"]}
        self._chat.turn = turn

    def write_receipt(self, receipt: ReceiptRow) -> None:
        self._chat.receipts[self.generation, receipt["id"]] = receipt

    def end(self, confirmed: list[str]) -> None:
        sent = set(confirmed)
        for item in [self._items.by_seq[seq] for seq in self._items.pending]:  # only an owner has any
            self._items.put(item | {"status": "sent" if item["id"] in sent else "unknown"})
        self._chat.row = self._chat.row | {"active_run_id": None}
        self._chat.turn = None

    def add_item(self, item: ItemRow) -> ItemRow | None:
        if (stored := self._items.by_id.get(item["id"])) is None:
            self._items.put({**item, "seq": next(self._data.sequence), "size": len(item["text"].encode())})
        return stored

    def mark(self, item_id: str | None, status: Literal["pending", "sent"]) -> bool:
        item = self._items.by_id.get(item_id)
        if item is None or item["run_id"] != self.owner:
            return False
        self._items.put(item | {"status": status})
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
        self.write_receipt(receipt)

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
