"""What the memory store holds of one conversation."""

from collections import Counter
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import takewhile
from typing import Self

from chamvi_store_db.rows.conversations import ChatRow, ItemRow, NoteRow, ReceiptRow, TurnRow


class StoredItem(ItemRow):
    seq: int
    size: int
    """The bytes of its text."""


@dataclass
class ItemLog:
    """The items of one generation, indexed so that a turn never walks them all."""

    by_seq: dict[int, StoredItem] = field(default_factory=dict)
    """Oldest first."""
    by_id: dict[str | None, StoredItem] = field(default_factory=dict)
    pending: set[int] = field(default_factory=set)
    unknown: set[int] = field(default_factory=set)
    sent: Counter[str] = field(default_factory=Counter)
    """How many items each run has sent."""
    is_by_time: bool = True
    """False once the clock has gone back between two items."""

    def __copy__(self) -> Self:
        return type(self)(**{name: copy(part) for name, part in vars(self).items()})

    def __iter__(self) -> Iterator[StoredItem]:
        return iter(self.by_seq.values())

    def __len__(self) -> int:
        return len(self.by_seq)

    def put(self, item: StoredItem) -> None:
        """Adds the item, or gives it another status."""
        seq = item["seq"]
        if seq in self.by_seq:
            self._unmark(self.by_seq[seq])
        elif self.by_seq:
            self.is_by_time &= next(reversed(self.by_seq.values()))["created_at"] <= item["created_at"]
        self.by_seq[seq] = self.by_id[item["id"]] = item
        if item["status"] == "sent":
            self.sent[item["run_id"]] += 1
        else:
            (self.pending if item["status"] == "pending" else self.unknown).add(seq)

    def remove(self, item: StoredItem) -> None:
        del self.by_seq[item["seq"]], self.by_id[item["id"]]
        self._unmark(item)

    def _unmark(self, item: StoredItem) -> None:
        self.pending.discard(item["seq"])
        self.unknown.discard(item["seq"])
        if item["status"] == "sent":
            self.sent[run_id := item["run_id"]] -= 1
            if not self.sent[run_id]:
                del self.sent[run_id]

    def up_to(self, cutoff: datetime) -> Iterator[StoredItem]:
        select = takewhile if self.is_by_time else filter
        return select(lambda item: item["created_at"] <= cutoff, self)


@dataclass
class ChatData:
    """Its rows are replaced and never changed."""

    row: ChatRow
    turn: TurnRow | None = None
    items: dict[int, ItemLog] = field(default_factory=dict)
    """By generation."""
    notes: dict[str | None, NoteRow] = field(default_factory=dict)
    receipts: dict[tuple[int, str], ReceiptRow] = field(default_factory=dict)

    def __copy__(self) -> Self:
        """Shares nothing that a call changes in place: a transaction undoes by putting this back."""
        items = {generation: copy(items) for generation, items in self.items.items()}
        return replace(self, items=items, notes=dict(self.notes), receipts=dict(self.receipts))
