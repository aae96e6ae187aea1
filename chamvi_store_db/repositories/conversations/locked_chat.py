"""One conversation under its lock: what the rules ask of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from datetime import datetime
from typing import Final, Literal, NamedTuple

from chamvi_store_db.rows.conversations import ChatRow, ItemRow, NoteRow, ReceiptRow, TurnRow

Part = Literal["items", "notes", "receipts", "identity"]
Lock = Literal["none", "write", "exclusive"]

RECEIPT_IDENTITY: Final = ("generation", "id", "run_id", "input_hash", "created_at")


class ItemSize(NamedTuple):
    seq: int
    size: int


class NoteSize(NamedTuple):
    key: str
    size: int
    """The bytes of its key and its text."""
    updated_at: datetime


class ItemText(NamedTuple):
    id: str
    role: str
    text: str


class Texts(NamedTuple):
    items: dict[int, ItemText]
    """By `seq`."""
    notes: dict[str, str]


class Trimmed(NamedTuple):
    items: int
    notes: int


class Survey(NamedTuple):
    """What a new turn needs to know of the current generation, as it would be after the age trim."""

    turn_is_over: bool
    run_exists: bool
    has_aged: bool
    """Whether the age trim has anything to remove."""
    stored_items: int
    sent: list[ItemSize]
    """Newest first."""
    live_notes: list[NoteSize]


class NoteState(NamedTuple):
    receipt: ReceiptRow | None
    live_notes: int
    created_at: datetime | None
    """Of the live note with the key, if there is one."""


class Chat(ABC):
    """Calls work on the current generation unless they say otherwise."""

    def __init__(self, row: ChatRow) -> None:
        self.row = row
        self.id = row["id"]
        self.generation = row["generation"]
        self.owner = row["active_run_id"]
        self.erased = not row["agent"]

    @abstractmethod
    def snapshot(self) -> TurnRow:
        """Of the turn that is under way."""

    @abstractmethod
    def survey(self, run_id: str, item_id: str, cutoff: datetime, now: datetime) -> Survey:
        """Also keeps the run from being deleted."""

    @abstractmethod
    def texts(self, seqs: list[int], keys: list[str]) -> Texts: ...

    @abstractmethod
    def counts(self, cutoff: datetime) -> dict[int, int]:
        """How many items of each generation would outlive the age trim."""

    @abstractmethod
    def trim(
        self,
        cutoff: datetime,
        now: datetime,
        excess: dict[int, int],
        spare: str | None,
        dry_run: bool = False,
    ) -> Trimmed:
        """The age trim, then each generation's `excess` oldest items, passing over the run `spare`'s."""

    @abstractmethod
    def begin(self, item: ItemRow, turn: TurnRow) -> None:
        """Adds the input item and gives the run the turn."""

    @abstractmethod
    def end(self, confirmed: list[str]) -> None:
        """Settles the owner's pending items as sent or unknown, and frees the turn."""

    @abstractmethod
    def add_item(self, item: ItemRow) -> ItemRow | None:
        """Adds the item, or gives the one that has its id."""

    @abstractmethod
    def confirm(self, item_id: str | None) -> bool:
        """Marks the owner's item as sent if it is pending. `False` if the owner has no such item."""

    @abstractmethod
    def note_state(self, operation_id: str, key: str | None, now: datetime) -> NoteState: ...

    @abstractmethod
    def write_note(self, receipt: ReceiptRow, note: NoteRow | None) -> None:
        """Drops the expired notes, stores `note` or removes the receipt's key, and adds the receipt."""

    @abstractmethod
    def drop_receipts(self, receipts: list[ReceiptRow]) -> int:
        """Deletes those, of any generation, that are still as given in `RECEIPT_IDENTITY`."""

    @abstractmethod
    def advance(self, now: datetime, drop: Collection[Part]) -> None:
        """Starts the next generation. Live notes move to it, unless dropped with the other parts named."""


class ChatTable(ABC):
    """Locks a conversation. `conversations` and `retention` each hold one."""

    @abstractmethod
    def lock(self, scope_id: str, lock: Lock = "write") -> Chat | None:
        """Call it inside `_atomically`. `exclusive` also keeps runs from being bound to the chat."""
