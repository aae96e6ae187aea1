"""The declarative models of the `chamvi_*` tables.

Query them freely. Write through the store, which keeps the derived columns right.
"""

from datetime import datetime
from typing import Annotated, Any, ClassVar

from sqlalchemy import (
    JSON,
    BigInteger,
    CheckConstraint,
    Computed,
    DateTime,
    ForeignKey,
    Identity,
    Index,
    LargeBinary,
    MetaData,
    Sequence,
    SmallInteger,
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
StreamId = Annotated[str, mapped_column(String(limits.STREAM, collation="C"))]
ScopeId = Annotated[str, mapped_column(String(64, collation="C"))]
Label = Annotated[str, mapped_column(Text(collation="C"))]
Serial = Annotated[int, mapped_column(BigInteger, Identity(), primary_key=True)]
# `json` keeps key order, NUL and the spelling of numbers, which `jsonb` loses.
Json = Annotated[Any, mapped_column(JSON(none_as_null=True), nullable=False)]
OptionalJson = Annotated[Any, mapped_column(JSON(none_as_null=True), nullable=True)]

ARRIVALS = Sequence("chamvi_runs_arrival_seq", metadata=metadata)
_UNFINISHED = "status IN ('queued', 'running', 'waiting', 'interrupted')"
_DUE_AT = (
    f"CASE WHEN {_UNFINISHED} AND (concurrency_key IS NULL OR key_place = 'first')"
    " AND (status <> 'waiting' OR available_at IS NOT NULL)"
    " THEN coalesce(greatest(available_at, least(claim_floor, claim_expires_at)), ready_at) END"
)


def _partial(name: str, *columns: Any, where: str, **options: Any) -> Index:
    return Index(f"ix_chamvi_{name}", *columns, postgresql_where=text(where), **options)


_GIN: dict[str, Any] = {"postgresql_using": "gin", "postgresql_with": {"fastupdate": "off"}}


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
    priority: Mapped[int] = mapped_column(SmallInteger, server_default="0")
    labels: Mapped[OptionalJson]
    label_digests: Mapped[list[bytes] | None]
    """A digest of each label with its value: what `runs.find` compares."""
    parent_id: Mapped[Id | None]
    """A copy of `trigger.parent.runId`."""
    is_child: Mapped[bool] = mapped_column(server_default="false")
    """Whether `trigger.parent.kind` is "child", and not a hand-off."""
    attachment_ids: Mapped[list[str] | None]
    wait_artifact_ids: Mapped[list[str] | None]
    """The artifacts that the trigger, and that the wait or its options, name. Retention spares them."""
    option_digests: Mapped[list[bytes] | None]
    """A digest of the id of each of the wait's options."""
    arrival: Mapped[int] = mapped_column(BigInteger, server_default=ARRIVALS.next_value())
    """The store's own order. A run gets a new number when it goes back to `queued`."""
    ready_at: Mapped[datetime]
    """`created_at`, or the moment of storing if that was earlier."""
    key_place: Mapped[str | None] = mapped_column(String(8, collation="C"))
    """Of an unfinished run with a concurrency key: `first` in line, `behind`, or queued for `later`."""
    claim_floor: Mapped[datetime | None]
    """An earlier end of the lease. It moves up only when less than half a lease is left before it."""
    claim_lapsed: Mapped[bool] = mapped_column(server_default="false")
    """A count for the agent's limit found the claim expired, so it needs room before it is renewed."""
    wait_id: Mapped[int | None] = mapped_column(BigInteger)
    """Tells the present `queue.pause_for` from earlier ones."""
    waits_left: Mapped[int | None]
    """How many of the runs that it named have yet to end."""
    awaited: Mapped[bool] = mapped_column(server_default="false")
    """Some `queue.pause_for` has named this run."""
    retries: Mapped[int] = mapped_column(server_default="0")
    """How often `queue.retry` has queued it again."""
    lost_claims: Mapped[int] = mapped_column(server_default="0")
    timed: Mapped[bool] = mapped_column(
        Computed("available_at IS NOT NULL OR claim_owner IS NOT NULL", persisted=True)
    )
    """Whether `due_at` must come first. Otherwise it is only an order, and no clock holds the run back."""
    due_at: Mapped[datetime | None] = mapped_column(Computed(_DUE_AT, persisted=True))
    """When `claim_next` may first take the run. NULL if it has ended, is blocked, or waits for ever."""

    # No index names `updated_at`, the claim or `attempts`, so most heartbeats and turns are HOT updates.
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
        _partial("runs_by_parent", "parent_id", "status", "created_at", "id", where="parent_id IS NOT NULL"),
        _partial("runs_label_digests", "label_digests", where="label_digests IS NOT NULL", **_GIN),
        _partial("runs_due", "agent", "priority", "timed", "due_at", "arrival", where="due_at IS NOT NULL"),
        _partial(
            "runs_line",
            "agent",
            "concurrency_key",
            "key_place",
            text("(status = 'queued')"),
            "arrival",
            where="key_place IS NOT NULL",
        ),
        _partial("runs_key_holder", "concurrency_key", "agent", where="key_place = 'first'", unique=True),
        _partial("runs_later", "available_at", where="key_place = 'later'"),
        _partial(
            "runs_artifacts",
            text("(attachment_ids || wait_artifact_ids)"),
            where=f"(attachment_ids || wait_artifact_ids) IS NOT NULL AND {_UNFINISHED}",
            **_GIN,
        ),
        _partial(
            "runs_finished", "finished_at", "id", where="status IN ('completed', 'failed', 'cancelled')"
        ),
        _where_set("runs", "conversation_scope_id"),
        CheckConstraint(
            "status = ANY ('{queued,running,waiting,interrupted,completed,failed,cancelled}'::text[])",
            name="ck_chamvi_runs_status",
        ),
        CheckConstraint("key_place <> 'later' OR available_at IS NOT NULL", name="ck_chamvi_runs_later"),
    )


class KeyLineModel(Base):
    """The mutex of a concurrency key that has unfinished runs. Whoever moves its line writes this first."""

    __tablename__ = "chamvi_key_lines"

    agent: Mapped[Agent] = mapped_column(primary_key=True)
    concurrency_key: Mapped[Name] = mapped_column(primary_key=True)
    locked_by: Mapped[int] = mapped_column(BigInteger)
    """A random number, by which a call's later statements know the rows that its first one locked."""


class RunWaitModel(Base):
    """A run that a `queue.pause_for` has named."""

    __tablename__ = "chamvi_run_waits"

    waiter_id: Mapped[Id] = mapped_column(ForeignKey("chamvi_runs.id", ondelete="CASCADE"), primary_key=True)
    awaited_id: Mapped[Id] = mapped_column(primary_key=True, index=True)
    wait_id: Mapped[int] = mapped_column(BigInteger)
    pending: Mapped[bool]
    """It is still counted in the waiter's `waits_left`."""


class AgentLimitModel(Base):
    __tablename__ = "chamvi_agent_limits"

    agent: Mapped[Agent] = mapped_column(primary_key=True)
    running: Mapped[int]
    locked_by: Mapped[int] = mapped_column(BigInteger)
    """As in `KeyLineModel`."""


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
    usage: Mapped[OptionalJson]
    key: Mapped[Name | None]

    __table_args__ = (
        Index(None, "run_id", "seq"),
        _partial("steps_run_id_key", "run_id", "key", where="key IS NOT NULL", unique=True),
    )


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
    kept: Mapped[int] = mapped_column(server_default="0")
    skipped: Mapped[int] = mapped_column(server_default="0")
    """How many of the epoch's messages, after the first `kept`, have slid out of the transcript."""
    message_count: Mapped[int]
    size: Mapped[int]
    """The bytes of the messages as one JSON array, without its closing bracket."""
    digest: Mapped[bytes]
    """The SHA-256 of those bytes. One that matches nothing only makes the next save a replacement."""


class CheckpointMessagesModel(Base):
    """The messages that one save added, as a JSON array. `position` is the first one's index in the epoch."""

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

    __table_args__ = (Index(None, "fields", **_GIN),)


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


class StreamModel(Base):
    """Whoever changes a stream locks this row first."""

    __tablename__ = "chamvi_streams"

    id: Mapped[StreamId] = mapped_column(primary_key=True)
    run_id: Mapped[Id | None]
    """The run that it is deleted with."""
    writer_id: Mapped[Id | None]
    """The last run that changed it behind a fence."""
    written_at: Mapped[datetime]
    writes: Mapped[int] = mapped_column(BigInteger)
    """How often it has been changed. `append` makes its keys from this."""

    __table_args__ = (_where_set("streams", "run_id"), Index(None, "written_at", "id"))


class StreamEntryModel(Base):
    __tablename__ = "chamvi_stream_entries"

    stream_id: Mapped[StreamId] = mapped_column(
        ForeignKey("chamvi_streams.id", ondelete="CASCADE"), primary_key=True
    )
    key: Mapped[Name] = mapped_column(primary_key=True)
    tag: Mapped[str]
    data: Mapped[bytes]


class StreamReceiptModel(Base):
    """A change that a run has made with `once`, and the entry that it popped, if any."""

    __tablename__ = "chamvi_stream_receipts"

    run_id: Mapped[Id] = mapped_column(ForeignKey("chamvi_runs.id", ondelete="CASCADE"), primary_key=True)
    digest: Mapped[bytes] = mapped_column(primary_key=True)
    """The SHA-256 of the stream's id, a NUL and the name."""
    key: Mapped[Name | None]
    tag: Mapped[str | None]
    data: Mapped[bytes | None]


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
    earlier_item_count: Mapped[int] = mapped_column(server_default=text("0"))
    """Those of them that are not of the current generation, so that a turn has no need to count."""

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
        # It begins with a column that no other index does, so none of them can stand in for its order.
        Index(None, "generation", "scope_id", "seq"),
        Index(None, "scope_id", "created_at"),
        _partial("conversation_items_pending", "scope_id", "generation", where="status = 'pending'"),
        _partial("conversation_items_unknown", "scope_id", "generation", where="status = 'unknown'"),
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
