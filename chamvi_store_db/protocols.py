"""The ten repositories of a store. Whoever subclasses a protocol inherits its `*_or_fail` twins."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol, TypeVar, Unpack

from chamvi_store_db.errors import ArtifactNotFoundError, RepositoryNotFoundError, RunNotFoundError
from chamvi_store_db.records.conversations import (
    DEFAULT_LIMITS,
    ConversationIdentity,
    ConversationItem,
    ConversationLimits,
    ConversationNote,
    ConversationScope,
    EmitTarget,
    NoteRemoved,
    NoteSet,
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
    StateEntry,
)
from chamvi_store_db.records.runs import Artifact, Checkpoint, Order, Run, RunChanges, Status, Step

T = TypeVar("T")
Statuses = Status | Collection[Status]
Bytes = bytes | bytearray | memoryview


def _found(result: T | None, resource: str, **ids: object) -> T:
    if result is None or (result.data if isinstance(result, Page) else result) == []:
        raise RepositoryNotFoundError(resource, **ids)
    return result


class RunRepository(Protocol):
    def insert(self, run: Run) -> bool: ...
    def find_one(self, id: str) -> Run | None: ...
    def claim(self, id: str, owner: str, ttl: timedelta) -> bool: ...
    def renew_claim(self, id: str, owner: str, ttl: timedelta) -> bool: ...

    def update(
        self,
        id: str,
        /,
        *,
        expect_status: Statuses | None = None,
        expect_owner: str | None = None,
        **changes: Unpack[RunChanges],
    ) -> Run: ...

    def find(
        self,
        *,
        agent: str | None = None,
        status: Statuses | None = None,
        concurrency_key: str | None = None,
        limit: int | None = None,
        offset: int = 0,
        order: Order = "asc",
    ) -> Page[Run]: ...

    def find_one_or_fail(self, id: str) -> Run:
        if (run := self.find_one(id)) is None:
            raise RunNotFoundError(id)
        return run

    def find_or_fail(
        self,
        *,
        agent: str | None = None,
        status: Statuses | None = None,
        concurrency_key: str | None = None,
        limit: int | None = None,
        offset: int = 0,
        order: Order = "asc",
    ) -> Page[Run]:
        page = self.find(
            agent=agent,
            status=status,
            concurrency_key=concurrency_key,
            limit=limit,
            offset=offset,
            order=order,
        )
        return _found(page, "runs")


class StepRepository(Protocol):
    def insert(self, step: Step) -> None: ...
    def find(self, run_id: str) -> list[Step]: ...

    def find_or_fail(self, run_id: str) -> list[Step]:
        return _found(self.find(run_id), "steps", run_id=run_id)


class CheckpointRepository(Protocol):
    def save(self, checkpoint: Checkpoint) -> None: ...
    def find_one(self, run_id: str) -> Checkpoint | None: ...

    def find_one_or_fail(self, run_id: str) -> Checkpoint:
        return _found(self.find_one(run_id), "checkpoints", run_id=run_id)


class IdempotencyRepository(Protocol):
    def claim(self, scope: str, key: str, run_id: str, ttl: timedelta) -> IdempotencyClaim: ...


class LockRepository(Protocol):
    def acquire(self, key: str, owner: str, ttl: timedelta) -> bool: ...
    def release(self, key: str, owner: str) -> None: ...


class EffectRepository(Protocol):
    def save(self, key: str, result: Any) -> None: ...
    def find_one(self, key: str) -> Effect | None: ...

    def find_one_or_fail(self, key: str) -> Effect:
        return _found(self.find_one(key), "effects", key=key)


class StateRepository(Protocol):
    def set(self, agent: str, key: str, value: Any) -> None: ...
    def delete(self, agent: str, key: str) -> None: ...
    def find_one(self, agent: str, key: str, default: Any = None) -> Any: ...
    def find(self, agent: str, *, limit: int | None = None, offset: int = 0) -> list[StateEntry]: ...
    def upsert_document(self, agent: str, collection: str, id: str, doc: Any) -> None: ...
    def delete_document(self, agent: str, collection: str, id: str) -> None: ...

    def find_documents(
        self, agent: str, collection: str, *, where: Mapping[str, Any] | None = None, limit: int | None = None
    ) -> list[Document]: ...

    def find_one_or_fail(self, agent: str, key: str) -> Any:
        if (value := self.find_one(agent, key, MISSING)) is MISSING:
            raise RepositoryNotFoundError("state", agent=agent, key=key)
        return value

    def find_or_fail(self, agent: str, *, limit: int | None = None, offset: int = 0) -> list[StateEntry]:
        return _found(self.find(agent, limit=limit, offset=offset), "state", agent=agent)

    def find_documents_or_fail(
        self, agent: str, collection: str, *, where: Mapping[str, Any] | None = None, limit: int | None = None
    ) -> list[Document]:
        documents = self.find_documents(agent, collection, where=where, limit=limit)
        return _found(documents, "documents", agent=agent, collection=collection)


class ArtifactRepository(Protocol):
    def insert(self, artifact: Artifact, data: Bytes) -> bool: ...
    def save(self, artifact: Artifact, data: Bytes) -> Artifact: ...
    def find_one(self, id: str) -> Artifact | None: ...
    def find(self, run_id: str) -> list[Artifact]: ...
    def read(self, id: str) -> bytes | None: ...

    def find_one_or_fail(self, id: str) -> Artifact:
        if (artifact := self.find_one(id)) is None:
            raise ArtifactNotFoundError(id)
        return artifact

    def find_or_fail(self, run_id: str) -> list[Artifact]:
        return _found(self.find(run_id), "artifacts", run_id=run_id)


class AgentRevisionRepository(Protocol):
    def save(self, revision: AgentRevision) -> None: ...
    def find_one(self, agent: str) -> AgentRevision | None: ...
    def delete(self, agent: str) -> None: ...
    def find(self) -> list[AgentRevision]: ...

    def find_one_or_fail(self, agent: str) -> AgentRevision:
        return _found(self.find_one(agent), "agent revisions", agent=agent)

    def find_or_fail(self) -> list[AgentRevision]:
        return _found(self.find(), "agent revisions")


class ConversationRepository(Protocol):
    def resolve(self, identity: ConversationIdentity) -> ConversationScope: ...
    def find_one(self, identity: ConversationIdentity) -> ConversationScope | None: ...
    def active_run(self, scope: ConversationScope) -> str | None: ...
    def find_items(
        self, scope: ConversationScope, *, limit: int, offset: int = 0
    ) -> Page[ConversationItem]: ...
    def find_notes(
        self, scope: ConversationScope, *, limit: int, offset: int = 0
    ) -> Page[ConversationNote]: ...
    def find_one_note(self, scope: ConversationScope, key: str) -> ConversationNote | None: ...
    def pending_emits(self, scope: ConversationScope, run_id: str) -> list[ConversationItem]: ...
    def confirm_emit(self, scope: ConversationScope, item_id: str) -> None: ...
    def apply_note(
        self, scope: ConversationScope, operation: SetNote | RemoveNote
    ) -> NoteSet | NoteRemoved: ...
    def reset(self, identity: ConversationIdentity, *, keep_notes: bool) -> ConversationScope: ...
    def delete(self, identity: ConversationIdentity) -> None: ...

    def begin_turn(
        self, scope: ConversationScope, run_id: str, text: str, *, limits: ConversationLimits = DEFAULT_LIMITS
    ) -> TurnReady | TurnBusy | TurnStale: ...

    def end_turn(
        self, scope: ConversationScope, run_id: str, *, confirmed_emit_ids: Collection[str] = ()
    ) -> None: ...

    def prepare_emit(
        self,
        scope: ConversationScope,
        *,
        item_id: str,
        run_id: str,
        text: str,
        effect_key: str | None = None,
        target: EmitTarget | None = None,
    ) -> bool: ...

    def prune(
        self, *, limits: ConversationLimits = DEFAULT_LIMITS, is_settled: Callable[[str], bool] | None = None
    ) -> PruneResult: ...

    def find_one_or_fail(self, identity: ConversationIdentity) -> ConversationScope:
        return _found(self.find_one(identity), "conversations")

    def find_items_or_fail(
        self, scope: ConversationScope, *, limit: int, offset: int = 0
    ) -> Page[ConversationItem]:
        page = self.find_items(scope, limit=limit, offset=offset)
        return _found(page, "conversation items", scope_id=scope.id)

    def find_notes_or_fail(
        self, scope: ConversationScope, *, limit: int, offset: int = 0
    ) -> Page[ConversationNote]:
        page = self.find_notes(scope, limit=limit, offset=offset)
        return _found(page, "conversation notes", scope_id=scope.id)

    def find_one_note_or_fail(self, scope: ConversationScope, key: str) -> ConversationNote:
        return _found(self.find_one_note(scope, key), "conversation notes", scope_id=scope.id, key=key)


@dataclass(frozen=True, kw_only=True)
class Store:
    """The ten repositories. Runs, steps, checkpoints and conversations must share one backend."""

    runs: RunRepository
    steps: StepRepository
    checkpoints: CheckpointRepository
    idempotency: IdempotencyRepository
    locks: LockRepository
    effects: EffectRepository
    state: StateRepository
    artifacts: ArtifactRepository
    agent_revisions: AgentRevisionRepository
    conversations: ConversationRepository | None = None
