"""The PostgreSQL store for durable AI agent runs."""

import importlib
from typing import TYPE_CHECKING

from chamvi_store_db.clock import Clock, system_clock
from chamvi_store_db.errors import (
    ArtifactNotFoundError,
    ChamviError,
    FatalError,
    InvalidRunStateError,
    JobStopped,
    NotFoundError,
    RepositoryNotFoundError,
    RunNotFoundError,
    SchemaError,
    StepError,
    ValidationError,
)
from chamvi_store_db.protocols import (
    AgentRevisionRepository,
    ArtifactRepository,
    CheckpointRepository,
    ConversationRepository,
    EffectRepository,
    IdempotencyRepository,
    LockRepository,
    RunRepository,
    StateRepository,
    StepRepository,
    Store,
)
from chamvi_store_db.records.conversations import (
    DEFAULT_LIMITS,
    CheckpointConversation,
    ConversationBinding,
    ConversationIdentity,
    ConversationItem,
    ConversationLimits,
    ConversationNote,
    ConversationScope,
    ConversationSnapshot,
    EmitTarget,
    NoteRemoved,
    NoteSet,
    NoteSource,
    PruneResult,
    RemoveNote,
    SetNote,
    TurnBusy,
    TurnReady,
    TurnStale,
)
from chamvi_store_db.records.data import (
    MISSING,
    AgentRevision,
    Document,
    Effect,
    IdempotencyClaim,
    Page,
    PurgeResult,
    StateEntry,
)
from chamvi_store_db.records.runs import (
    TERMINAL,
    ApprovalOption,
    Artifact,
    Checkpoint,
    CheckpointAppend,
    Claim,
    Invoker,
    Progress,
    Run,
    RunError,
    RunStatus,
    Status,
    Step,
    Taint,
    Trigger,
    TriggerParent,
    Usage,
    WaitPoint,
)
from chamvi_store_db.records.streams import KeyRange, Stream, StreamEntry
from chamvi_store_db.rows.conversation_ids import input_hash, operation_id, reply_item_id, run_concurrency_key

if TYPE_CHECKING:
    from chamvi_store_db.database import DatabaseStore, create_database_store
    from chamvi_store_db.engine import create_store_engine
    from chamvi_store_db.memory import MemoryStore, create_memory_store
    from chamvi_store_db.migrations import MIGRATION_LOCK_NAME, migrate_store, pending_migrations
    from chamvi_store_db.models import metadata
    from chamvi_store_db.repositories.queue import Queue
    from chamvi_store_db.repositories.retention import Retention
    from chamvi_store_db.repositories.store import BuiltInStore
    from chamvi_store_db.repositories.streams import Streams
    from chamvi_store_db.worker import Job, Worker, current_job

# These load the database libraries, which takes most of a second, so each is imported when it is first used.
_HOMES = {
    "DatabaseStore": "database",
    "create_database_store": "database",
    "create_store_engine": "engine",
    "MemoryStore": "memory",
    "create_memory_store": "memory",
    "MIGRATION_LOCK_NAME": "migrations",
    "migrate_store": "migrations",
    "pending_migrations": "migrations",
    "metadata": "models",
    "Queue": "repositories.queue",
    "Retention": "repositories.retention",
    "BuiltInStore": "repositories.store",
    "Streams": "repositories.streams",
    "Job": "worker",
    "Worker": "worker",
    "current_job": "worker",
}
_SUBMODULES = ("database", "engine", "memory", "migrations", "models", "values")

__all__ = [
    "DEFAULT_LIMITS",
    "MIGRATION_LOCK_NAME",
    "MISSING",
    "TERMINAL",
    "AgentRevision",
    "AgentRevisionRepository",
    "ApprovalOption",
    "Artifact",
    "ArtifactNotFoundError",
    "ArtifactRepository",
    "BuiltInStore",
    "ChamviError",
    "Checkpoint",
    "CheckpointAppend",
    "CheckpointConversation",
    "CheckpointRepository",
    "Claim",
    "Clock",
    "ConversationBinding",
    "ConversationIdentity",
    "ConversationItem",
    "ConversationLimits",
    "ConversationNote",
    "ConversationRepository",
    "ConversationScope",
    "ConversationSnapshot",
    "DatabaseStore",
    "Document",
    "Effect",
    "EffectRepository",
    "EmitTarget",
    "FatalError",
    "IdempotencyClaim",
    "IdempotencyRepository",
    "InvalidRunStateError",
    "Invoker",
    "Job",
    "JobStopped",
    "KeyRange",
    "LockRepository",
    "MemoryStore",
    "NotFoundError",
    "NoteRemoved",
    "NoteSet",
    "NoteSource",
    "Page",
    "Progress",
    "PruneResult",
    "PurgeResult",
    "Queue",
    "RemoveNote",
    "RepositoryNotFoundError",
    "Retention",
    "Run",
    "RunError",
    "RunNotFoundError",
    "RunRepository",
    "RunStatus",
    "SchemaError",
    "SetNote",
    "StateEntry",
    "StateRepository",
    "Status",
    "Step",
    "StepError",
    "StepRepository",
    "Store",
    "Stream",
    "StreamEntry",
    "Streams",
    "Taint",
    "Trigger",
    "TriggerParent",
    "TurnBusy",
    "TurnReady",
    "TurnStale",
    "Usage",
    "ValidationError",
    "WaitPoint",
    "Worker",
    "create_database_store",
    "create_memory_store",
    "create_store_engine",
    "current_job",
    "input_hash",
    "metadata",
    "migrate_store",
    "operation_id",
    "pending_migrations",
    "reply_item_id",
    "run_concurrency_key",
    "system_clock",
]

if not TYPE_CHECKING:  # where it would make every misspelt name pass

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        found = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return found

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES, *_SUBMODULES})
