"""What the memory store holds of one conversation."""

from dataclasses import dataclass, field, replace
from typing import Self

from chamvi_store_db.rows.conversations import ChatRow, ItemRow, NoteRow, ReceiptRow, TurnRow


class StoredItem(ItemRow):
    seq: int
    size: int
    """The bytes of its text."""


@dataclass
class ChatData:
    """Rows are replaced and never changed, so a copy can share them."""

    row: ChatRow
    turn: TurnRow | None = None
    items: dict[int, dict[str | None, StoredItem]] = field(default_factory=dict)
    """By generation, then by id in the order of insertion."""
    notes: dict[str | None, NoteRow] = field(default_factory=dict)
    receipts: dict[tuple[int, str], ReceiptRow] = field(default_factory=dict)

    def __copy__(self) -> Self:
        """Shares nothing that a call changes in place: a transaction undoes by putting this back."""
        items = {generation: dict(items) for generation, items in self.items.items()}
        return replace(self, items=items, notes=dict(self.notes), receipts=dict(self.receipts))
