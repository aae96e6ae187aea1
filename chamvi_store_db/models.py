"""The declarative models of the `chamvi_*` tables.

Query them freely. Write through the store, which keeps the derived columns right.
"""

from datetime import datetime
from typing import Annotated, Any, ClassVar

from sqlalchemy import (
    JSON,
    BigInteger,
    DateTime,
    ForeignKey,
    Identity,
    Index,
    LargeBinary,
    MetaData,
    String,
    Text,
    text,
)
from sqlalchemy.dialects.postgresql import ARRAY
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from chamvi_store_db import limits

metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
    }
)

# Identifiers compare and sort by code point, whatever the database's locale.
Agent = Annotated[str, mapped_column(String(limits.AGENT, collation="C"))]
Id = Annotated[str, mapped_column(String(limits.ID, collation="C"))]
Name = Annotated[str, mapped_column(String(limits.NAME, collation="C"))]
Key = Annotated[str, mapped_column(String(limits.KEY, collation="C"))]
ScopeId = Annotated[str, mapped_column(String(64, collation="C"))]
Label = Annotated[str, mapped_column(Text(collation="C"))]
Serial = Annotated[int, mapped_column(BigInteger, Identity(), primary_key=True)]
# `json` keeps key order, NUL and the spelling of numbers, which `jsonb` loses.
Json = Annotated[Any, mapped_column(JSON(none_as_null=True), nullable=False)]
OptionalJson = Annotated[Any, mapped_column(JSON(none_as_null=True), nullable=True)]

# The runs that `claim_next` walks in order: those with no time set, and those with one.
READY = "status IN ('queued', 'running', 'interrupted') AND available_at IS NULL AND NOT in_backlog"
TIMED = (
    "status IN ('queued', 'running', 'waiting', 'interrupted') AND available_at IS NOT NULL"
    " AND NOT in_backlog"
)


def _partial(name: str, *columns: Any, where: str, unique: bool = False) -> Index:
    return Index(f"ix_chamvi_{name}", *columns, postgresql_where=text(where), unique=unique)


def _where_set(table: str, column: str) -> Index:
    return _partial(f"{table}_{column}", column, where=f"{column} IS NOT NULL")


class Base(DeclarativeBase):
    metadata = metadata
    type_annotation_map: ClassVar[dict[Any, Any]] = {
        str: Text,
        bytes: LargeBinary,
        datetime: DateTime(timezone=True),
        list[str]: ARRAY(Text),
        list[bytes]: ARRAY(LargeBinary),
    }


class RunModel(Base):
    __tablename__ = "chamvi_runs"

    id: Mapped[Id] = mapped_column(primary_key=True)
    agent: Mapped[Agent]
    status: Mapped[str] = mapped_column(String(16, collation="C"))
    trigger: Mapped[Json]
    concurrency_key: Mapped[Name | None]
    thread: Mapped[Name | None]
    """`Run.address`."""
    output: Mapped[OptionalJson]
    error: Mapped[OptionalJson]
    usage: Mapped[Json]
    waiting: Mapped[OptionalJson]
    taint: Mapped[OptionalJson]
    claim_owner: Mapped[Name | None]
    claim_expires_at: Mapped[datetime | None]
    cancel_requested: Mapped[bool | None]
    created_at: Mapped[datetime]
    updated_at: Mapped[datetime]
    started_at: Mapped[datetime | None]
    finished_at: Mapped[datetime | None]
    conversation_scope_id: Mapped[ScopeId | None] = mapped_column(ForeignKey("chamvi_conversations.id"))
    conversation_generation: Mapped[int | None]
    conversation_agent: Mapped[str | None]
    conversation_channel: Mapped[str | None]
    conversation_account: Mapped[str | None]
    conversation_chat: Mapped[str | None]
    conversation_audience: Mapped[str | None]
    conversation_text: Mapped[str | None]
    available_at: Mapped[datetime | None]
    answer: Mapped[OptionalJson]
    attempts: Mapped[int]
    approval_id: Mapped[Name | None]
    """A copy of `waiting.approvalId`: no statement looks inside a JSON value."""
    holds_key: Mapped[bool]
    """`claim_next` gave this run its concurrency key, and the run is still active."""
    in_backlog: Mapped[bool]
    """Queued behind an active run or a long line, so `claim_next` finds it by key and not by age."""

    # No index names `updated_at`, the claim or `attempts`, so heartbeats and turns are HOT updates.
    __table_args__ = (
        Index("ix_chamvi_runs_by_status", "status", "created_at", "id"),
        Index("ix_chamvi_runs_by_agent", "agent", "status", "created_at", "id"),
        _partial(
            "runs_by_key",
            "concurrency_key",
            "status",
            "created_at",
            "id",
            where="concurrency_key IS NOT NULL",
        ),
        _partial("runs_ready", "created_at", "id", where=READY),
        _partial("runs_ready_by_agent", "agent", "created_at", "id", where=READY),
        _partial("runs_timed", "available_at", "id", where=TIMED),
        _partial("runs_timed_by_agent", "agent", "available_at", "id", where=TIMED),
        # The line for each key: its active runs, then its queued ones by age.
        _partial(
            "runs_line",
            "agent",
            "concurrency_key",
            text("(status = 'queued')"),
            "created_at",
            "id",
            where="concurrency_key IS NOT NULL AND status IN ('queued', 'running', 'waiting', 'interrupted')",
        ),
        _partial("runs_backlog", "agent", "concurrency_key", where="in_backlog"),
        _partial("runs_key_holder", "agent", "concurrency_key", where="holds_key", unique=True),
        _partial(
            "runs_finished", "finished_at", "id", where="status IN ('completed', 'failed', 'cancelled')"
        ),
        _where_set("runs", "conversation_scope_id"),
    )


class StepModel(Base):
    __tablename__ = "chamvi_steps"

    seq: Mapped[Serial]
    run_id: Mapped[Id] = mapped_column(ForeignKey("chamvi_runs.id", ondelete="CASCADE"))
    step_index: Mapped[int]
    kind: Mapped[str] = mapped_column(String(8))
    name: Mapped[Name | None]
    input: Mapped[OptionalJson]
    output: Mapped[OptionalJson]
    error: Mapped[OptionalJson]
    started_at: Mapped[datetime]
    finished_at: Mapped[datetime]

    __table_args__ = (Index(None, "run_id", "step_index"),)


class CheckpointModel(Base):
    """The head of a transcript. Its messages are the `CheckpointMessagesModel` rows of the same epoch."""

    __tablename__ = "chamvi_checkpoints"

    run_id: Mapped[Id] = mapped_column(ForeignKey("chamvi_runs.id", ondelete="CASCADE"), primary_key=True)
    step_index: Mapped[int]
    finish_reason: Mapped[str | None] = mapped_column(String(limits.FINISH_REASON))
    created_at: Mapped[datetime]
    conversation_scope_id: Mapped[ScopeId | None] = mapped_column(ForeignKey("chamvi_conversations.id"))
    conversation_generation: Mapped[int | None]
    epoch: Mapped[int] = mapped_column(BigInteger)
    """0 at first, plus 1 each time that the messages are replaced and not appended to."""
    message_count: Mapped[int]
    size: Mapped[int]
    """The bytes of the messages as one JSON array, without its closing bracket."""
    digest: Mapped[bytes]
    """The SHA-256 of those bytes. One that matches nothing only makes the next save a replacement."""


class CheckpointMessagesModel(Base):
    """The messages that one save added, as a JSON array. `position` is the index of the first."""

    __tablename__ = "chamvi_checkpoint_messages"

    run_id: Mapped[Id] = mapped_column(
        ForeignKey("chamvi_checkpoints.run_id", ondelete="CASCADE"), primary_key=True
    )
    epoch: Mapped[int] = mapped_column(BigInteger, primary_key=True)
    position: Mapped[int] = mapped_column(primary_key=True)
    messages: Mapped[Json]


class IdempotencyKeyModel(Base):
    __tablename__ = "chamvi_idempotency_keys"

    digest: Mapped[bytes] = mapped_column(primary_key=True)
    """The SHA-256 of the scope, a NUL and the key, which together can outgrow a btree entry."""
    scope: Mapped[str] = mapped_column(String(limits.SCOPE, collation="C"))
    key: Mapped[Key]
    run_id: Mapped[Id] = mapped_column(index=True)
    expires_at: Mapped[datetime] = mapped_column(index=True)


class LockModel(Base):
    __tablename__ = "chamvi_locks"

    key: Mapped[Key] = mapped_column(primary_key=True)
    owner: Mapped[Name]
    expires_at: Mapped[datetime] = mapped_column(index=True)


class EffectModel(Base):
    __tablename__ = "chamvi_effects"

    key: Mapped[Key] = mapped_column(primary_key=True)
    result: Mapped[Json]
    run_id: Mapped[Id | None]

    __table_args__ = (_where_set("effects", "run_id"),)


class StateModel(Base):
    __tablename__ = "chamvi_kv"

    agent: Mapped[Agent] = mapped_column(primary_key=True)
    key: Mapped[Key] = mapped_column(primary_key=True)
    value: Mapped[Json]


class DocumentModel(Base):
    __tablename__ = "chamvi_docs"

    agent: Mapped[Agent] = mapped_column(primary_key=True)
    collection: Mapped[Name] = mapped_column(primary_key=True)
    id: Mapped[Name] = mapped_column(primary_key=True)
    doc: Mapped[Json]
    fields: Mapped[list[bytes]]
    """A digest of each top-level field with its value: what `where` compares."""
    field_names: Mapped[list[bytes] | None]
    """A digest of each top-level field's name. NULL when the document is not an object."""

    __table_args__ = (Index(None, "fields", postgresql_using="gin", postgresql_with={"fastupdate": "off"}),)


class ArtifactModel(Base):
    __tablename__ = "chamvi_artifacts"

    id: Mapped[Id] = mapped_column(primary_key=True)
    run_id: Mapped[Id] = mapped_column(index=True)
    agent: Mapped[Agent]
    media_type: Mapped[str]
    filename: Mapped[str | None]
    size: Mapped[int]
    data: Mapped[bytes] = mapped_column(deferred=True)
    created_at: Mapped[datetime]


class AgentRevisionModel(Base):
    __tablename__ = "chamvi_agent_revisions"

    agent: Mapped[Agent] = mapped_column(primary_key=True)
    hash: Mapped[Id]
    changed_at: Mapped[datetime]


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

    __table_args__ = (_where_set("conversations", "active_run_id"),)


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
        Index(None, "scope_id", "generation", "seq"),
        Index(None, "scope_id", "created_at"),
        _partial("conversation_items_pending", "scope_id", "generation", where="status = 'pending'"),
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

    __table_args__ = (_where_set("conversation_notes", "expires_at"),)


class ConversationOperationModel(Base):
    """The receipt of one note operation. It never holds the note's text."""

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
