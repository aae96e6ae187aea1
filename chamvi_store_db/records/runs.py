"""The records of a run and its parts. Fields typed `Any` hold a JSON value."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Any, Final, Literal, TypedDict

from chamvi_store_db.records.conversations import CheckpointConversation, ConversationBinding


class RunStatus(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    WAITING = "waiting"
    INTERRUPTED = "interrupted"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


TerminalStatus = Literal["completed", "failed", "cancelled"]
Status = RunStatus | Literal["queued", "running", "waiting", "interrupted"] | TerminalStatus
"""A status as a caller may write it."""

ACTIVE: Final[tuple[Status, ...]] = ("running", "waiting", "interrupted")
"""The statuses in which a run occupies its concurrency key."""
UNFINISHED: Final[tuple[Status, ...]] = ("queued", *ACTIVE)
TERMINAL: Final[tuple[TerminalStatus, ...]] = ("completed", "failed", "cancelled")

StepKind = Literal["llm", "tool", "wait"]
Order = Literal["asc", "desc"]


@dataclass(frozen=True, kw_only=True, slots=True)
class Artifact:
    """A file of a run, without its bytes."""

    id: str
    run_id: str
    agent: str
    media_type: str
    size: int
    created_at: datetime
    filename: str | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Invoker:
    id: str
    kind: str
    permissions: list[str]
    name: str | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class TriggerParent:
    kind: str = "handoff"
    run_id: str
    agent: str
    depth: int


@dataclass(frozen=True, kw_only=True, slots=True)
class Trigger:
    """The event that started a run."""

    id: str
    agent: str
    trigger: str
    channel: str
    payload: Any
    received_at: datetime
    idempotency_key: str | None = None
    concurrency_key: str | None = None
    address: str | None = None
    attachments: list[Artifact] | None = None
    invoker: Invoker | None = None
    parent: TriggerParent | None = None
    traceparent: str | None = None
    """The W3C trace context of whoever submitted the run."""


@dataclass(frozen=True, kw_only=True, slots=True)
class ApprovalOption:
    id: str
    label: str
    detail: str | None = None
    artifacts: list[str] | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class WaitPoint:
    """The question that a waiting run has asked."""

    kind: str = "approval"
    approval_id: str
    tool_name: str
    tool_call_id: str
    title: str
    expires_at: datetime
    body: str | None = None
    notification: str | None = None
    artifacts: list[str] | None = None
    options: list[ApprovalOption] | None = None
    multiple: bool | None = None
    channel: str | None = None
    address: str | None = None
    slot: str | None = None
    notified_at: datetime | None = None


@dataclass(frozen=True, slots=True)
class Usage:
    input_tokens: int = 0
    output_tokens: int = 0


@dataclass(frozen=True, slots=True)
class RunError:
    code: str
    message: str


@dataclass(frozen=True, slots=True)
class Taint:
    at: datetime
    source: str


@dataclass(frozen=True, slots=True)
class Claim:
    """A lease on a run, live while `now < expires_at`."""

    owner: str
    expires_at: datetime


@dataclass(frozen=True, kw_only=True, slots=True)
class Run:
    id: str
    agent: str
    status: Status
    trigger: Trigger
    usage: Usage = Usage()
    created_at: datetime
    updated_at: datetime
    concurrency_key: str | None = None
    address: str | None = None
    output: Any = None
    error: RunError | None = None
    waiting: WaitPoint | None = None
    taint: Taint | None = None
    claim: Claim | None = None
    cancel_requested: bool | None = None
    conversation: ConversationBinding | None = None
    started_at: datetime | None = None
    finished_at: datetime | None = None
    available_at: datetime | None = None
    answer: Any = None
    attempts: int = 0
    priority: int = 0
    labels: Mapping[str, str] | None = None
    retries: int = field(default=0, compare=False)
    """How often `queue.retry` has queued it again. Only the queue sets this and the next."""
    lost_claims: int = field(default=0, compare=False)
    """How many claims in a row ran out just before the present one."""


class RunChanges(TypedDict, total=False):
    """The keywords of `runs.update`: every field of `Run` but `id`."""

    agent: str
    status: Status
    trigger: Trigger
    usage: Usage
    created_at: datetime
    updated_at: datetime
    concurrency_key: str | None
    address: str | None
    output: Any
    error: RunError | None
    waiting: WaitPoint | None
    taint: Taint | None
    claim: Claim | None
    cancel_requested: bool | None
    conversation: ConversationBinding | None
    started_at: datetime | None
    finished_at: datetime | None
    available_at: datetime | None
    answer: Any
    attempts: int
    priority: int
    labels: Mapping[str, str] | None


@dataclass(frozen=True, kw_only=True, slots=True)
class Step:
    run_id: str
    index: int
    kind: StepKind
    started_at: datetime
    finished_at: datetime
    name: str | None = None
    input: Any = None
    output: Any = None
    error: Any = None
    usage: Usage | None = None
    key: str | None = None
    """Unique in its run: a second step with the same key is not stored."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Checkpoint:
    """A run's whole transcript, as of one step."""

    run_id: str
    step_index: int
    messages: list[Any]
    created_at: datetime
    finish_reason: str | None = None
    conversation: CheckpointConversation | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class CheckpointAppend:
    """A checkpoint that hands over only its new `messages`. Exactly `after` must be stored before them."""

    run_id: str
    step_index: int
    after: int
    messages: list[Any]
    created_at: datetime
    finish_reason: str | None = None
    conversation: CheckpointConversation | None = None


@dataclass(frozen=True, slots=True)
class Progress:
    cancel_requested: bool
    claim_expires_at: datetime
