"""The tables of runs, their queue, their steps and their checkpoints."""

from datetime import datetime

from sqlalchemy import (
    BigInteger,
    CheckConstraint,
    Computed,
    ForeignKey,
    Index,
    Sequence,
    SmallInteger,
    String,
    text,
)
from sqlalchemy.orm import Mapped, mapped_column

from chamvi_store_db import limits
from chamvi_store_db.models.base import (
    GIN,
    LISTED_ID,
    Agent,
    Base,
    Id,
    Json,
    Name,
    OptionalJson,
    ScopeId,
    Serial,
    metadata,
    partial_index,
    where_set,
)

ARRIVALS = Sequence("chamvi_runs_arrival_seq", metadata=metadata)
_UNFINISHED = "status IN ('queued', 'running', 'waiting', 'interrupted')"
_DUE_AT = (
    f"CASE WHEN {_UNFINISHED} AND (concurrency_key IS NULL OR key_place = 'first')"
    " AND (status <> 'waiting' OR available_at IS NOT NULL)"
    " THEN coalesce(greatest(available_at, least(claim_floor, claim_expires_at)), ready_at) END"
)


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
        Index("ix_chamvi_runs_by_status", "status", "created_at", "id", **LISTED_ID),
        Index("ix_chamvi_runs_by_agent", "agent", "status", "created_at", "id", **LISTED_ID),
        partial_index(
            "runs_by_key",
            "concurrency_key",
            "status",
            "created_at",
            "id",
            where="concurrency_key IS NOT NULL",
            **LISTED_ID,
        ),
        partial_index(
            "runs_by_parent",
            "parent_id",
            "status",
            "created_at",
            "id",
            where="parent_id IS NOT NULL",
            **LISTED_ID,
        ),
        partial_index("runs_label_digests", "label_digests", where="label_digests IS NOT NULL", **GIN),
        partial_index(
            "runs_due", "agent", "priority", "timed", "due_at", "arrival", where="due_at IS NOT NULL"
        ),
        partial_index(
            "runs_line",
            "agent",
            "concurrency_key",
            "key_place",
            text("(status = 'queued')"),
            "arrival",
            where="key_place IS NOT NULL",
        ),
        partial_index(
            "runs_key_holder", "concurrency_key", "agent", where="key_place = 'first'", unique=True
        ),
        partial_index("runs_later", "available_at", where="key_place = 'later'"),
        partial_index(
            "runs_artifacts",
            text("(attachment_ids || wait_artifact_ids)"),
            where=f"(attachment_ids || wait_artifact_ids) IS NOT NULL AND {_UNFINISHED}",
            **GIN,
        ),
        partial_index(
            "runs_finished", "finished_at", "id", where="status IN ('completed', 'failed', 'cancelled')"
        ),
        where_set("runs", "conversation_scope_id"),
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
        partial_index("steps_run_id_key", "run_id", "key", where="key IS NOT NULL", unique=True),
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
