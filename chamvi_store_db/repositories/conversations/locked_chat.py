"""One conversation under its lock: what the rules ask of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from datetime import datetime
from typing import Final, Literal, NamedTuple

from chamvi_store_db.rows.conversation_checks import IDENTITY_FIELDS
from chamvi_store_db.rows.conversations import Row

Part = Literal["items", "notes", "receipts", "identity"]
Lock = Literal["none", "write", "exclusive"]

NO_TURN: Final = dict.fromkeys(
    (
        "active_run_id",
        "snapshot_messages",
        "snapshot_item_ids",
        "snapshot_note_keys",
        "snapshot_created_at",
        "snapshot_omitted",
    )
)
NO_IDENTITY: Final = dict.fromkeys(IDENTITY_FIELDS, "")
RECEIPT_IDENTITY: Final = ("generation", "id", "run_id", "input_hash", "created_at")


class Survey(NamedTuple):
    """What a new turn needs to know of the current generation, as it would be after the age trim."""

    turn_is_over: bool
    run_exists: bool
    has_aged: bool
    """Whether the age trim has anything to remove."""
    stored_items: int
    sent: list[tuple[int, int]]
    """The `seq` and text bytes of each sent item, newest first."""
    notes: list[tuple[str, int, datetime]]
    """The key, key plus text bytes, and `updated_at` of each live note."""


class NoteState(NamedTuple):
    receipt: Row | None
    live_notes: int
    created_at: datetime | None
    """Of the live note with the key, if there is one."""


class Chat(ABC):
    """Calls work on the current generation unless they say otherwise."""

    def __init__(self, row: Row) -> None:
        self.row = row
        self.id: str = row["id"]
        self.generation: int = row["generation"]
        self.owner: str | None = row["active_run_id"]
        self.erased = not row["agent"]

    @abstractmethod
    def snapshot(self) -> Row:
        """The columns of `NO_TURN`."""

    @abstractmethod
    def survey(self, run_id: str, item_id: str, cutoff: datetime, now: datetime) -> Survey:
        """Also keeps the run from being deleted."""

    @abstractmethod
    def texts(self, seqs: list[int], keys: list[str]) -> tuple[list[tuple[str, str, str]], dict[str, str]]:
        """The (id, role, text) of those items, oldest first, and the texts of those notes."""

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
    ) -> tuple[int, int]:
        """The age trim, then each generation's `excess` oldest items, passing over the run `spare`'s.

        Returns how many items and notes went.
        """

    @abstractmethod
    def begin(self, item: Row, turn: Row) -> None:
        """Adds the input item and sets the columns of `NO_TURN`."""

    @abstractmethod
    def end(self, confirmed: list[str]) -> None:
        """Settles the owner's pending items as sent or unknown, and frees the turn."""

    @abstractmethod
    def add_item(self, item: Row) -> Row | None:
        """Adds the item, or gives the one that has its id."""

    @abstractmethod
    def confirm(self, item_id: str | None) -> bool:
        """Marks the owner's item as sent if it is pending. `False` if the owner has no such item."""

    @abstractmethod
    def note_state(self, operation_id: str, key: str | None, now: datetime) -> NoteState: ...

    @abstractmethod
    def write_note(self, receipt: Row, note: Row | None) -> None:
        """Drops the expired notes, stores `note` or removes the receipt's key, and adds the receipt."""

    @abstractmethod
    def drop_receipts(self, receipts: list[Row]) -> int:
        """Deletes those, of any generation, that are still as given in `RECEIPT_IDENTITY`."""

    @abstractmethod
    def advance(self, now: datetime, drop: Collection[Part]) -> None:
        """Starts the next generation. Live notes move to it, unless dropped with the other parts named."""


class ChatTable(ABC):
    """Locks a conversation. `conversations` and `retention` each hold one."""

    @abstractmethod
    def lock(self, scope_id: str, lock: Lock = "write") -> Chat | None:
        """Call it inside `_atomically`. `exclusive` also keeps runs from being bound to the chat."""
