"""The stores for asyncio: the same names and arguments, over `AsyncEngine`, with every method awaitable."""

from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from datetime import datetime, timedelta
from typing import Any, Generic, Self, TypeVar

from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncSession, async_scoped_session

from chamvi_store_db import database, memory, migrations
from chamvi_store_db.asyncio.agent_revisions import AsyncAgentRevisionRepository
from chamvi_store_db.asyncio.artifacts import AsyncArtifactRepository
from chamvi_store_db.asyncio.checkpoints import AsyncCheckpointRepository
from chamvi_store_db.asyncio.conversations import AsyncConversationRepository
from chamvi_store_db.asyncio.effects import AsyncEffectRepository
from chamvi_store_db.asyncio.idempotency import AsyncIdempotencyRepository
from chamvi_store_db.asyncio.locks import AsyncLockRepository
from chamvi_store_db.asyncio.queue import AsyncQueue
from chamvi_store_db.asyncio.retention import AsyncRetention
from chamvi_store_db.asyncio.runs import AsyncRunRepository
from chamvi_store_db.asyncio.state import AsyncStateRepository
from chamvi_store_db.asyncio.steps import AsyncStepRepository
from chamvi_store_db.asyncio.streams import AsyncStreams
from chamvi_store_db.asyncio.worker import Job, Worker
from chamvi_store_db.clock import Clock, system_clock
from chamvi_store_db.engine import check_engine
from chamvi_store_db.engine import create_async_store_engine as create_store_engine
from chamvi_store_db.errors import invalid
from chamvi_store_db.greenlets import bridged
from chamvi_store_db.records.data import PurgeResult
from chamvi_store_db.repositories.store import BuiltInStore

__all__ = [
    "AsyncDatabaseStore",
    "AsyncMemoryStore",
    "AsyncStore",
    "Job",
    "Worker",
    "create_database_store",
    "create_memory_store",
    "create_store_engine",
    "migrate_store",
    "pending_migrations",
]

S = TypeVar("S", bound=BuiltInStore, covariant=True)


class AsyncStore(Generic[S]):
    """What the two awaitable stores share."""

    def __init__(self, store: S) -> None:
        self._sync = store
        self.clock = store.clock
        self.runs = AsyncRunRepository(store.runs)
        self.steps = AsyncStepRepository(store.steps)
        self.checkpoints = AsyncCheckpointRepository(store.checkpoints)
        self.idempotency = AsyncIdempotencyRepository(store.idempotency)
        self.locks = AsyncLockRepository(store.locks)
        self.effects = AsyncEffectRepository(store.effects)
        self.state = AsyncStateRepository(store.state)
        self.artifacts = AsyncArtifactRepository(store.artifacts)
        self.agent_revisions = AsyncAgentRevisionRepository(store.agent_revisions)
        self.conversations = AsyncConversationRepository(store.conversations)
        self.queue = AsyncQueue(store.queue)
        self.retention = AsyncRetention(store.retention)
        self.streams = AsyncStreams(store.streams)

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[Self]:
        """A view whose calls are kept together, or not at all if the block raises."""
        stack = ExitStack()
        view = await bridged(stack.enter_context, self._sync.transaction())
        try:
            yield type(self)(view)
        except BaseException as error:
            await bridged(stack.__exit__, type(error), error, error.__traceback__)
            raise
        await bridged(stack.close)

    async def purge_expired(self, now: datetime | None = None, *, dry_run: bool = False) -> PurgeResult:
        """Deletes the idempotency keys and locks that have expired by `now`, or by the clock."""
        return await bridged(self._sync.purge_expired, now, dry_run=dry_run)


class AsyncMemoryStore(AsyncStore[memory.MemoryStore]):
    """For development and tests."""


class AsyncDatabaseStore(AsyncStore[database.DatabaseStore]):
    def using(
        self, connection_or_session: AsyncConnection | AsyncSession | async_scoped_session[Any]
    ) -> Self:
        """The same store inside the caller's transaction, which it never commits or rolls back."""
        given = connection_or_session
        if isinstance(given, async_scoped_session):
            return type(self)(self._sync._following(lambda: given().sync_session))
        if isinstance(given, AsyncSession):
            return type(self)(self._sync.using(given.sync_session))
        if isinstance(given, AsyncConnection):
            if given.sync_connection is None:
                raise invalid("connection_or_session", "is not open yet: use `async with engine.connect()`")
            return type(self)(self._sync.using(given.sync_connection))
        raise invalid(
            "connection_or_session",
            f"must be an AsyncConnection or an AsyncSession, not {type(given).__name__}",
        )


def create_database_store(
    engine: AsyncEngine,
    *,
    clock: Clock | None = None,
    schema: str | None = None,
    timeout: timedelta | None = database.DEFAULT_TIMEOUT,
) -> AsyncDatabaseStore:
    """The store on a migrated database. Does no I/O, and never disposes or reconfigures the engine.

    With no `clock`, the store keeps the database server's time. `timeout` is how long a call may go without
    progress, and `None` waits for ever.
    """
    return AsyncDatabaseStore(database.assemble(check_engine(engine, is_async=True), clock, schema, timeout))


def create_memory_store(*, clock: Clock = system_clock) -> AsyncMemoryStore:
    """An empty store that lasts as long as the object does."""
    return AsyncMemoryStore(memory.create_memory_store(clock=clock))


async def migrate_store(engine: AsyncEngine, *, schema: str | None = None) -> list[str]:
    """Applies the pending revisions and returns their ids. Safe to call on every boot of every replica."""
    return await bridged(migrations.migrate, check_engine(engine, is_async=True), schema)


async def pending_migrations(engine: AsyncEngine, *, schema: str | None = None) -> list[str]:
    """The ids of the revisions that `migrate_store` would apply. Writes nothing."""
    return await bridged(migrations.pending, check_engine(engine, is_async=True), schema)
