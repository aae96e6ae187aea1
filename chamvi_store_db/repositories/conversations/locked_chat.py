"""One conversation under its lock: what the rules ask of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from datetime import datetime
from typing import Final, Literal, NamedTuple

from chamvi_store_db.rows.conversations import ChatRow, ItemRow, NoteRow, ReceiptRow, TurnRow

Part = Literal["items", "notes", "receipts", "identity"]
Lock = Literal["none", "write", "exclusive"]

RECEIPT_IDENTITY: Final = ("generation", "id", "run_id", "input_hash", "created_at")


class Aging(NamedTuple):
    """What the age trim removes: expired notes, and the items up to `cutoff` of any run but `spare`."""

    now: datetime
    cutoff: datetime | None
    spare: str | None


class SentItem(NamedTuple):
    seq: int
    run_id: str
    size: int
    input_seq: int | None
    """That of its run's input, if one is stored. An input has its own."""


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


class Tries(NamedTuple):
    retries: int | None
    """How often `queue.retry` has queued the run again. `None` if there is no such run."""
    retries_at_turn: int | None
    """What the receipt of its turn says, if it has left one."""


class Survey(NamedTuple):
    """What a new turn needs to know of the current generation, as it would be after the age trim."""

    has_input: bool
    tries: Tries
    has_aged: bool
    """Whether the age trim has anything to remove."""
    stored_items: int
    sent_items: int
    newest_first: Iterator[SentItem]
    """The sent items of the other runs. They are read as they are asked for."""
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
    def survey(self, run_id: str, aging: Aging, expected: int) -> Survey:
        """Also keeps the run from being deleted. About `expected` items will be asked for."""

    @abstractmethod
    def tries(self, run_id: str) -> Tries: ...

    @abstractmethod
    def count_sent(self, run_id: str) -> int: ...

    @abstractmethod
    def texts(self, seqs: list[int], keys: list[str]) -> Texts: ...

    @abstractmethod
    def counts(self, aging: Aging) -> dict[int, int]:
        """How many items of each generation would outlive the age trim."""

    @abstractmethod
    def trim(self, aging: Aging, excess: dict[int, int], dry_run: bool = False) -> Trimmed:
        """The age trim, then each generation's `excess` oldest items, passing over the spared run's."""

    @abstractmethod
    def begin(self, turn: TurnRow, item: ItemRow | None) -> None:
        """Gives the run the turn, and adds its input."""

    @abstractmethod
    def write_receipt(self, receipt: ReceiptRow) -> None:
        """Adds the receipt, or replaces the one that has its id."""

    @abstractmethod
    def end(self, confirmed: list[str]) -> None:
        """Settles the owner's pending items as sent or unknown, and frees the turn."""

    @abstractmethod
    def add_item(self, item: ItemRow) -> ItemRow | None:
        """Adds the item, or gives the one that has its id."""

    @abstractmethod
    def mark(self, item_id: str | None, status: Literal["pending", "sent"]) -> bool:
        """Gives the owner's item that status. `False` if the owner has no such item."""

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
