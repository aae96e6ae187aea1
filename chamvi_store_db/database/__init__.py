"""The store on PostgreSQL."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Final, Self

from sqlalchemy import Connection, Engine
from sqlalchemy.orm import Session, scoped_session

from chamvi_store_db import limits
from chamvi_store_db.clock import Clock, check_clock
from chamvi_store_db.database.agent_revisions import DatabaseAgentRevisionRepository
from chamvi_store_db.database.artifacts import DatabaseArtifactRepository
from chamvi_store_db.database.base import DatabaseRepository
from chamvi_store_db.database.checkpoints import DatabaseCheckpointRepository
from chamvi_store_db.database.conversations import DatabaseConversationRepository
from chamvi_store_db.database.effects import DatabaseEffectRepository
from chamvi_store_db.database.execution.connection import Terms
from chamvi_store_db.database.execution.executor import Executor
from chamvi_store_db.database.execution.joining import connection_source, session_source
from chamvi_store_db.database.execution.pooled import PoolExecutor
from chamvi_store_db.database.idempotency import DatabaseIdempotencyRepository
from chamvi_store_db.database.locks import DatabaseLockRepository
from chamvi_store_db.database.queue import DatabaseQueue
from chamvi_store_db.database.retention import DatabaseRetention
from chamvi_store_db.database.runs import DatabaseRunRepository
from chamvi_store_db.database.state import DatabaseStateRepository
from chamvi_store_db.database.steps import DatabaseStepRepository
from chamvi_store_db.database.streams import DatabaseStreams
from chamvi_store_db.engine import check_engine
from chamvi_store_db.repositories.store import BuiltInStore, StoreFields
from chamvi_store_db.transcripts.hints import Hints

__all__ = [
    "DatabaseAgentRevisionRepository",
    "DatabaseArtifactRepository",
    "DatabaseCheckpointRepository",
    "DatabaseConversationRepository",
    "DatabaseEffectRepository",
    "DatabaseIdempotencyRepository",
    "DatabaseLockRepository",
    "DatabaseQueue",
    "DatabaseRetention",
    "DatabaseRunRepository",
    "DatabaseStateRepository",
    "DatabaseStepRepository",
    "DatabaseStore",
    "DatabaseStreams",
    "create_database_store",
]

DEFAULT_TIMEOUT: Final = timedelta(seconds=20)


@dataclass(frozen=True, kw_only=True)
class _DatabaseFields(StoreFields):
    _executor: Executor = field(repr=False)


class DatabaseStore(BuiltInStore, _DatabaseFields):
    def using(self, connection_or_session: Connection | Session | scoped_session[Any]) -> Self:
        """The same store inside the caller's transaction, which it never commits or rolls back.

        A `ChamviError` other than `SchemaError` leaves that transaction usable.
        """
        return self._on(
            self._executor.joining(connection_source(connection_or_session, self._executor.terms))
        )

    @contextmanager
    def transaction(self) -> Iterator[Self]:
        """A view whose calls are kept together, or not at all if the block raises. It can be nested."""
        with self._executor.transaction() as executor:
            yield self._on(executor)

    def _following(self, current: Callable[[], Session]) -> Self:
        """`using` whichever session is the current one at each call."""
        return self._on(self._executor.joining(session_source(current, self._executor.terms)))

    def _on(self, executor: Executor) -> Self:
        return self._moved(DatabaseRepository, executor, _executor=executor)


def create_database_store(
    engine: Engine,
    *,
    clock: Clock | None = None,
    schema: str | None = None,
    timeout: timedelta | None = DEFAULT_TIMEOUT,
) -> DatabaseStore:
    """The store on a migrated database. Does no I/O, and never disposes or reconfigures the engine.

    With no `clock`, the store keeps the database server's time. `timeout` is how long a call may go without
    progress, and `None` waits for ever.
    """
    return assemble(check_engine(engine, is_async=False), clock, schema, timeout)


def assemble(
    engine: Engine, clock: Clock | None, schema: str | None, timeout: timedelta | None
) -> DatabaseStore:
    """`create_database_store` for an engine that is checked, and may be an async one's sync side."""
    seconds = None if timeout is None else limits.duration(timeout, "timeout").total_seconds()
    terms = Terms(engine, limits.schema_name(schema), seconds)
    executor = PoolExecutor(terms, None if clock is None else check_clock(clock), Hints())
    idempotency, locks = DatabaseIdempotencyRepository(executor), DatabaseLockRepository(executor)
    return DatabaseStore(
        runs=DatabaseRunRepository(executor),
        steps=DatabaseStepRepository(executor),
        checkpoints=DatabaseCheckpointRepository(executor),
        idempotency=idempotency,
        locks=locks,
        effects=DatabaseEffectRepository(executor),
        state=DatabaseStateRepository(executor),
        artifacts=DatabaseArtifactRepository(executor),
        agent_revisions=DatabaseAgentRevisionRepository(executor),
        conversations=DatabaseConversationRepository(executor),
        queue=DatabaseQueue(executor),
        retention=DatabaseRetention(executor),
        streams=DatabaseStreams(executor),
        _expiring=(idempotency, locks),
        _executor=executor,
    )
