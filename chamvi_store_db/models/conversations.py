"""The tables of conversations."""

from datetime import datetime

from sqlalchemy import (
    ForeignKey,
    Index,
    text,
)
from sqlalchemy.orm import Mapped, mapped_column

from chamvi_store_db.models.base import (
    Base,
    Id,
    Label,
    OptionalJson,
    ScopeId,
    Serial,
    partial_index,
    where_set,
)


class ConversationModel(Base):
    """One chat. The five identity columns are empty after an erasure."""

    __tablename__ = "chamvi_conversations"

    id: Mapped[ScopeId] = mapped_column(primary_key=True)
    agent: Mapped[Label]
    channel: Mapped[Label]
    account: Mapped[Label]
    chat: Mapped[Label]
    audience: Mapped[Label]
    generation: Mapped[int]
    active_run_id: Mapped[Id | None] = mapped_column(ForeignKey("chamvi_runs.id", use_alter=True))
    snapshot_messages: Mapped[OptionalJson]
    snapshot_item_ids: Mapped[list[str] | None]
    snapshot_note_keys: Mapped[list[str] | None]
    snapshot_created_at: Mapped[datetime | None]
    snapshot_omitted: Mapped[int | None]
    item_count: Mapped[int] = mapped_column(index=True)
    """The items of all generations, so that `prune` finds the long chats without counting the others."""
    earlier_item_count: Mapped[int] = mapped_column(server_default=text("0"))
    """Those of them that are not of the current generation, so that a turn has no need to count."""

    __table_args__ = (where_set("conversations", "active_run_id"),)


class ConversationItemModel(Base):
    __tablename__ = "chamvi_conversation_items"

    seq: Mapped[Serial]
    scope_id: Mapped[ScopeId] = mapped_column(ForeignKey("chamvi_conversations.id"))
    generation: Mapped[int]
    id: Mapped[Label]
    run_id: Mapped[Id]
    created_at: Mapped[datetime] = mapped_column(index=True)
    role: Mapped[str]
    text: Mapped[str]
    status: Mapped[str]
    effect_key: Mapped[str | None]
    target_channel: Mapped[str | None]
    target_address: Mapped[str | None]

    __table_args__ = (
        Index(None, "scope_id", "generation", "id", unique=True),
        # It begins with a column that no other index does, so none of them can stand in for its order.
        Index(None, "generation", "scope_id", "seq"),
        Index(None, "scope_id", "created_at"),
        partial_index("conversation_items_pending", "scope_id", "generation", where="status = 'pending'"),
        partial_index("conversation_items_sent", "run_id", where="status = 'sent'"),
        partial_index("conversation_items_unknown", "scope_id", "generation", where="status = 'unknown'"),
    )


class ConversationNoteModel(Base):
    __tablename__ = "chamvi_conversation_notes"

    scope_id: Mapped[ScopeId] = mapped_column(ForeignKey("chamvi_conversations.id"), primary_key=True)
    generation: Mapped[int] = mapped_column(primary_key=True)
    key: Mapped[Label] = mapped_column(primary_key=True)
    text: Mapped[str]
    run_id: Mapped[Id]
    tool_call_id: Mapped[str]
    step_index: Mapped[int]
    created_at: Mapped[datetime]
    updated_at: Mapped[datetime]
    expires_at: Mapped[datetime | None]

    __table_args__ = (where_set("conversation_notes", "expires_at"),)


class ConversationOperationModel(Base):
    """The receipt of one note operation, or of a turn. It never holds a text."""

    __tablename__ = "chamvi_conversation_operations"

    scope_id: Mapped[ScopeId] = mapped_column(ForeignKey("chamvi_conversations.id"), primary_key=True)
    generation: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[Label] = mapped_column(primary_key=True)
    run_id: Mapped[Id]
    input_hash: Mapped[str]
    kind: Mapped[str]
    key: Mapped[Label]
    removed: Mapped[bool | None]
    created_at: Mapped[datetime] = mapped_column(index=True)
    retries: Mapped[int | None]
    """In the receipt of a turn, how often its run had been retried."""
