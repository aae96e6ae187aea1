"""The store on PostgreSQL."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from sqlalchemy import Connection, Engine
from sqlalchemy.orm import Session, scoped_session

from chamvi_store_db import limits
from chamvi_store_db.clock import Clock, check_clock, system_clock
from chamvi_store_db.database.agent_revisions import DatabaseAgentRevisionRepository
from chamvi_store_db.database.artifacts import DatabaseArtifactRepository
from chamvi_store_db.database.base import DatabaseRole
from chamvi_store_db.database.checkpoints import DatabaseCheckpointRepository
from chamvi_store_db.database.conversations import DatabaseConversationRepository
from chamvi_store_db.database.effects import DatabaseEffectRepository
from chamvi_store_db.database.execution.executor import Database, Pooled
from chamvi_store_db.database.execution.joining import linker, session_linker
from chamvi_store_db.database.idempotency import DatabaseIdempotencyRepository
from chamvi_store_db.database.locks import DatabaseLockRepository
from chamvi_store_db.database.queue import DatabaseQueue
from chamvi_store_db.database.retention import DatabaseRetention
from chamvi_store_db.database.runs import DatabaseRunRepository
from chamvi_store_db.database.state import DatabaseStateRepository
from chamvi_store_db.database.steps import DatabaseStepRepository
from chamvi_store_db.engine import check_engine
from chamvi_store_db.repositories.store import BuiltInStore
from chamvi_store_db.transcripts.hints import Hints


@dataclass(frozen=True, kw_only=True)
class DatabaseStore(BuiltInStore):
    _db: Database = field(repr=False)

    def using(self, connection_or_session: Connection | Session | scoped_session[Any]) -> Self:
        """The same store inside the caller's transaction, which it never commits or rolls back.

        A `ChamviError` other than `SchemaError` leaves that transaction usable.
        """
        return self._on(self._db.joining(linker(connection_or_session, self._db.engine)))

    @contextmanager
    def transaction(self) -> Iterator[Self]:
        """A view whose calls commit together, or not at all if the block raises. It can be nested."""
        with self._db.transaction() as database:
            yield self._on(database)

    def _following(self, current: Callable[[], Session]) -> Self:
        """`using` whichever session is the current one at each call."""
        return self._on(self._db.joining(session_linker(current, self._db.engine)))

    def _on(self, database: Database) -> Self:
        """A repository of the user's own stays as it is."""
        current = {role.name: getattr(self, role.name) for role in fields(self)}
        moved: dict[str, Any] = {
            name: type(role)(database) for name, role in current.items() if isinstance(role, DatabaseRole)
        }
        return replace(self, **moved, _expiring=_expiring(database), _db=database)


def _expiring(database: Database) -> tuple[DatabaseIdempotencyRepository, DatabaseLockRepository]:
    return DatabaseIdempotencyRepository(database), DatabaseLockRepository(database)


def create_database_store(
    engine: Engine, *, clock: Clock = system_clock, schema: str | None = None
) -> DatabaseStore:
    """The store on a migrated database. Does no I/O, and never disposes or reconfigures the engine."""
    return assemble(check_engine(engine, is_async=False), clock, schema)


def assemble(engine: Engine, clock: Clock, schema: str | None) -> DatabaseStore:
    """`create_database_store` for an engine that is checked, and may be an async one's sync side."""
    database = Pooled(engine, limits.schema_name(schema), check_clock(clock), Hints())
    idempotency, locks = _expiring(database)
    return DatabaseStore(
        runs=DatabaseRunRepository(database),
        steps=DatabaseStepRepository(database),
        checkpoints=DatabaseCheckpointRepository(database),
        idempotency=idempotency,
        locks=locks,
        effects=DatabaseEffectRepository(database),
        state=DatabaseStateRepository(database),
        artifacts=DatabaseArtifactRepository(database),
        agent_revisions=DatabaseAgentRevisionRepository(database),
        conversations=DatabaseConversationRepository(database),
        queue=DatabaseQueue(database),
        retention=DatabaseRetention(database),
        _expiring=(idempotency, locks),
        _db=database,
    )
