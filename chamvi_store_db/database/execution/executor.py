"""Runs statements. Repositories only say what to run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Final, TypeVar, cast

from psycopg.pq import TransactionStatus
from sqlalchemy import Connection, Engine
from sqlalchemy.exc import DBAPIError, InvalidRequestError

from chamvi_store_db.clock import Clock
from chamvi_store_db.database.execution import driver_errors
from chamvi_store_db.database.execution.checkout import Checkout
from chamvi_store_db.database.execution.connection import StoreConnection, Tuples, is_observed
from chamvi_store_db.database.execution.joining import connection_source
from chamvi_store_db.database.execution.statements import Statement, compiled
from chamvi_store_db.transcripts.hints import Hints

T = TypeVar("T")
R = TypeVar("R")
Params = Mapping[str, object]

_TRIES: Final = 5


class Executor(ABC):
    """Where statements go: to the engine's pool, or into a transaction that is under way."""

    def __init__(self, engine: Engine, schema: str | None, clock: Clock, hints: Hints) -> None:
        self.engine = engine
        self.schema = schema
        self.clock = clock
        self.hints = hints
        self.root = self
        self._kept: dict[object, Any] = {}

    @abstractmethod
    def run(self, statement: Statement[Any], params: Params) -> Tuples:
        """Runs one statement atomically."""

    @abstractmethod
    def transact(self, work: "Callable[[Executor], T]") -> T:
        """Runs the statements of `work` atomically."""

    @abstractmethod
    def transaction(self) -> "AbstractContextManager[Executor]":
        """A transaction for the caller to fill, or a savepoint inside one."""

    def run_together(self, *calls: tuple[Statement[Any], Params]) -> list[Tuples]:
        """Runs statements in order, atomically. Each sees what committed while those before it waited."""
        return self.transact(lambda executor: [executor.run(*call) for call in calls])

    def kept(self, kind: "Callable[[Executor], T]") -> T:
        """The one `kind(root)` that a store and its views share, where `root` is the store's own executor."""
        return self._kept.get(kind) or self._kept.setdefault(kind, kind(self.root))  # type: ignore[no-any-return]

    def rows(self, statement: Statement[R], params: Params) -> list[R]:
        columns = statement.template[1]
        return [cast(R, dict(zip(columns, row, strict=True))) for row in self.run(statement, params)]

    def row(self, statement: Statement[R], params: Params) -> R | None:
        rows = self.rows(statement, params)
        return rows[0] if rows else None

    def value(self, statement: Statement[Any], params: Params) -> Any:
        rows = self.run(statement, params)
        return rows[0][0] if rows else None

    def rows_unless(self, constraint: str, statement: Statement[R], params: Params) -> list[R] | None:
        """`None`, with nothing written, if the statement loses a race for that unique constraint."""
        try:
            with self._recoverable():
                return self.rows(statement, params)
        except DBAPIError as error:
            if not driver_errors.violates(error, constraint):
                raise
        return None

    def joining(self, connection: Callable[[], StoreConnection]) -> "TransactionExecutor":
        return TransactionExecutor(self, connection)

    def _recoverable(self) -> AbstractContextManager[object]:
        return nullcontext()


class TransactionExecutor(Executor):
    """Inside a transaction that someone else commits."""

    def __init__(self, parent: Executor, connection: Callable[[], StoreConnection]) -> None:
        super().__init__(parent.engine, parent.schema, parent.clock, parent.hints)
        self.root, self._kept = parent.root, parent._kept
        self._connection = connection

    def run(self, statement: Statement[Any], params: Params) -> Tuples:
        return self._connection().fetch(compiled(statement, self.schema), params)

    def transact(self, work: Callable[[Executor], T]) -> T:
        return work(self)

    @contextmanager
    def transaction(self) -> Iterator[Executor]:
        handle = self._connection().handle
        assert isinstance(handle, Connection)  # as it is in every view that a caller holds
        with handle.begin_nested():
            yield self

    def _recoverable(self) -> AbstractContextManager[object]:
        return self.transaction()


class PoolExecutor(Executor):
    """Borrows a connection for each call, and hands it back as it was."""

    def run(self, statement: Statement[Any], params: Params) -> Tuples:
        """One round trip: autocommit, with no BEGIN and no ping."""
        sql = compiled(statement, self.schema)
        return self._retrying(
            lambda connection: connection.fetch(sql, params), autocommit=True, reads=statement.reads
        )

    def transact(self, work: Callable[[Executor], T]) -> T:
        return self._retrying(
            lambda connection: work(self.joining(lambda: connection)), autocommit=False, reads=False
        )

    @contextmanager
    def transaction(self) -> Iterator[Executor]:
        with Checkout(self.engine, autocommit=False, observed=True) as connection:
            yield self.joining(connection_source(connection.handle, self.engine))
            if connection.driver.pgconn.transaction_status == TransactionStatus.INERROR:
                # The server would answer COMMIT by rolling back, with no error.
                raise InvalidRequestError("a statement in this transaction failed, so nothing was committed")

    def _retrying(self, work: Callable[[StoreConnection], T], *, autocommit: bool, reads: bool) -> T:
        """Repeats only what is known to have had no effect. A write that got no answer may have committed."""
        tries = 0
        while True:
            tries += 1
            try:
                with Checkout(
                    self.engine, autocommit=autocommit, observed=is_observed(self.engine)
                ) as connection:
                    return work(connection)
            except DBAPIError as error:
                if driver_errors.is_conflict(error) and tries < _TRIES:
                    autocommit = False  # which inherits the server's isolation level, as our BEGIN does not
                elif tries > 1 or not (
                    driver_errors.is_outdated(error) or (reads and error.connection_invalidated)
                ):
                    raise
