"""The store in memory, for development and tests."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Self

from chamvi_store_db.clock import Clock, check_clock, system_clock
from chamvi_store_db.memory.agent_revisions import MemoryAgentRevisionRepository
from chamvi_store_db.memory.artifacts import MemoryArtifactRepository
from chamvi_store_db.memory.base import Data, MemoryRepository
from chamvi_store_db.memory.checkpoints import MemoryCheckpointRepository
from chamvi_store_db.memory.conversations import MemoryConversationRepository
from chamvi_store_db.memory.effects import MemoryEffectRepository
from chamvi_store_db.memory.idempotency import MemoryIdempotencyRepository
from chamvi_store_db.memory.locks import MemoryLockRepository
from chamvi_store_db.memory.queue import MemoryQueue
from chamvi_store_db.memory.retention import MemoryRetention
from chamvi_store_db.memory.runs import MemoryRunRepository
from chamvi_store_db.memory.state import MemoryStateRepository
from chamvi_store_db.memory.steps import MemoryStepRepository
from chamvi_store_db.memory.streams import MemoryStreams
from chamvi_store_db.repositories.store import BuiltInStore, StoreFields

__all__ = [
    "MemoryAgentRevisionRepository",
    "MemoryArtifactRepository",
    "MemoryCheckpointRepository",
    "MemoryConversationRepository",
    "MemoryEffectRepository",
    "MemoryIdempotencyRepository",
    "MemoryLockRepository",
    "MemoryQueue",
    "MemoryRetention",
    "MemoryRunRepository",
    "MemoryStateRepository",
    "MemoryStepRepository",
    "MemoryStore",
    "MemoryStreams",
    "create_memory_store",
]


@dataclass(frozen=True, kw_only=True)
class _MemoryFields(StoreFields):
    _data: Data = field(repr=False)


class MemoryStore(BuiltInStore, _MemoryFields):
    """Thread-safe, with the same results, refusals and order as the database store."""

    @contextmanager
    def transaction(self) -> Iterator[Self]:
        """A view whose calls are undone if the block raises. It can be nested, and other callers wait."""
        with self._data.transaction() as data:
            yield self._moved(MemoryRepository, data, _data=data)


def create_memory_store(*, clock: Clock = system_clock) -> MemoryStore:
    """An empty store that lasts as long as the object does."""
    data = Data(check_clock(clock))
    idempotency, locks = MemoryIdempotencyRepository(data), MemoryLockRepository(data)
    return MemoryStore(
        runs=MemoryRunRepository(data),
        steps=MemoryStepRepository(data),
        checkpoints=MemoryCheckpointRepository(data),
        idempotency=idempotency,
        locks=locks,
        effects=MemoryEffectRepository(data),
        state=MemoryStateRepository(data),
        artifacts=MemoryArtifactRepository(data),
        agent_revisions=MemoryAgentRevisionRepository(data),
        conversations=MemoryConversationRepository(data),
        queue=MemoryQueue(data),
        retention=MemoryRetention(data),
        streams=MemoryStreams(data),
        _expiring=(idempotency, locks),
        _data=data,
    )
