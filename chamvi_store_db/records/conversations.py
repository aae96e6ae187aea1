"""The records of `store.conversations`."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Final, Literal

from chamvi_store_db import limits
from chamvi_store_db.errors import invalid
from chamvi_store_db.limits import Id

MAX_ITEM_BYTES: Final = 65_536
MAX_NOTE_BYTES: Final = 2_048
MAX_NOTES: Final = 100


@dataclass(frozen=True, kw_only=True, slots=True, init=False)
class ConversationIdentity:
    """Names one chat. `agent` is the memory key, by default the agent's name.

    A part that is given as a `UUID` or an `int` is held as its text.
    """

    agent: str
    channel: str
    account: str
    chat: str
    audience: str

    def __init__(self, *, agent: Id, channel: Id, account: Id, chat: Id, audience: Id) -> None:
        parts = {"agent": agent, "channel": channel, "account": account, "chat": chat, "audience": audience}
        for name, part in parts.items():
            object.__setattr__(self, name, limits.spelled(part))


@dataclass(frozen=True, kw_only=True, slots=True)
class ConversationScope:
    """One generation of a chat. It goes stale when the chat is reset or deleted."""

    id: str
    generation: int
    identity: ConversationIdentity


@dataclass(frozen=True, slots=True)
class ConversationBinding:
    """Ties a run to a chat. `text` is the input that the run accepted."""

    scope: ConversationScope
    text: str


@dataclass(frozen=True, slots=True)
class CheckpointConversation:
    scope_id: str
    generation: int


@dataclass(frozen=True, slots=True)
class EmitTarget:
    channel: str
    address: str


@dataclass(frozen=True, kw_only=True, slots=True)
class ConversationItem:
    id: str
    role: Literal["user", "assistant"]
    text: str
    run_id: str
    created_at: datetime
    status: Literal["pending", "sent", "unknown"]
    effect_key: str | None = None
    target: EmitTarget | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class NoteSource:
    run_id: str
    tool_call_id: str
    step_index: int


@dataclass(frozen=True, kw_only=True, slots=True)
class ConversationNote:
    key: str
    text: str
    created_at: datetime
    updated_at: datetime
    source: NoteSource
    expires_at: datetime | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class SetNote:
    kind: Literal["set"] = "set"
    id: str
    input_hash: str
    source: NoteSource
    key: str
    text: str
    expires_at: datetime | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class RemoveNote:
    kind: Literal["remove"] = "remove"
    id: str
    input_hash: str
    source: NoteSource
    key: str


@dataclass(frozen=True, slots=True)
class NoteSet:
    key: str
    updated_at: datetime
    kind: Literal["set"] = "set"


@dataclass(frozen=True, slots=True)
class NoteRemoved:
    key: str
    removed: bool
    kind: Literal["remove"] = "remove"


@dataclass(frozen=True, kw_only=True, slots=True)
class ConversationSnapshot:
    """What a turn recalls. It is frozen on admission, so that a retry sees the same context."""

    scope: ConversationScope
    run_id: str
    messages: list[dict[str, str]]
    item_ids: list[str]
    note_keys: list[str]
    created_at: datetime
    omitted: int


@dataclass(frozen=True, slots=True)
class TurnReady:
    snapshot: ConversationSnapshot
    kind: Literal["ready"] = "ready"


@dataclass(frozen=True, slots=True)
class TurnBusy:
    run_id: str
    kind: Literal["busy"] = "busy"


@dataclass(frozen=True, slots=True)
class TurnStale:
    kind: Literal["stale"] = "stale"


@dataclass(frozen=True, slots=True)
class PruneResult:
    items: int
    notes: int
    receipts: int


_MAXIMA: Final = {
    "max_items": 100,
    "max_history_bytes": 131_072,
    "max_notes_bytes": 32_768,
    "max_item_bytes": MAX_ITEM_BYTES,
}


@dataclass(frozen=True, kw_only=True, slots=True)
class ConversationLimits:
    """How much a turn recalls and a chat keeps. Bytes are UTF-8 bytes, and `None` keeps everything."""

    max_items: int = 20
    max_history_bytes: int = 32_768
    max_notes_bytes: int = 8_192
    max_item_bytes: int = MAX_ITEM_BYTES
    retention: timedelta | None = None
    max_stored_items: int | None = None

    def __post_init__(self) -> None:
        for field, most in _MAXIMA.items():
            limits.integer(getattr(self, field), field, most, least=1)
        if self.max_stored_items is not None:
            limits.integer(self.max_stored_items, "max_stored_items", limits.INT64, least=1)
        if self.retention is not None and limits.duration(self.retention, "retention") < timedelta(
            milliseconds=1
        ):
            raise invalid("retention", "must be from 1 millisecond to 100 years")


DEFAULT_LIMITS: Final = ConversationLimits()
