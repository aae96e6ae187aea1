"""Runs statements. Repositories only say what to run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Final, TypeVar

from psycopg.pq import TransactionStatus
from sqlalchemy import Connection, Engine
from sqlalchemy.exc import DBAPIError, InvalidRequestError

from chamvi_store_db.clock import Clock
from chamvi_store_db.database.execution import driver_errors
from chamvi_store_db.database.execution.checkout import Loan
from chamvi_store_db.database.execution.connection import Link, Tuples, is_observed
from chamvi_store_db.database.execution.joining import linker
from chamvi_store_db.database.execution.statements import Statement, compiled
from chamvi_store_db.rows.runs import Row
from chamvi_store_db.transcripts.hints import Hints

T = TypeVar("T")
Params = Mapping[str, Any]

_TRIES: Final = 5


class Database(ABC):
    """Where statements go: to the engine's pool, or into a transaction that is under way."""

    def __init__(self, engine: Engine, schema: str | None, clock: Clock, hints: Hints) -> None:
        self.engine = engine
        self.schema = schema
        self.clock = clock
        self.hints = hints

    @abstractmethod
    def run(self, statement: Statement, params: Params) -> Tuples:
        """Runs one statement atomically."""

    @abstractmethod
    def transact(self, work: "Callable[[Database], T]") -> T:
        """Runs the statements of `work` atomically."""

    @abstractmethod
    def transaction(self) -> "AbstractContextManager[Database]":
        """A transaction for the caller to fill, or a savepoint inside one."""

    def rows(self, statement: Statement, params: Params) -> list[Row]:
        columns = statement.template[1]
        return [dict(zip(columns, row, strict=True)) for row in self.run(statement, params)]

    def row(self, statement: Statement, params: Params) -> Row | None:
        rows = self.rows(statement, params)
        return rows[0] if rows else None

    def value(self, statement: Statement, params: Params) -> Any:
        rows = self.run(statement, params)
        return rows[0][0] if rows else None

    def rows_unless(self, constraint: str, statement: Statement, params: Params) -> list[Row] | None:
        """`None`, with nothing written, if the statement loses a race for that unique constraint."""
        try:
            with self._recoverable():
                return self.rows(statement, params)
        except DBAPIError as error:
            if not driver_errors.violates(error, constraint):
                raise
        return None

    def joining(self, link: Callable[[], Link]) -> "Joined":
        return Joined(self, link)

    def _recoverable(self) -> AbstractContextManager[object]:
        return nullcontext()


class Joined(Database):
    """Inside a transaction that someone else commits."""

    def __init__(self, parent: Database, link: Callable[[], Link]) -> None:
        super().__init__(parent.engine, parent.schema, parent.clock, parent.hints)
        self._link = link

    def run(self, statement: Statement, params: Params) -> Tuples:
        return self._link().fetch(compiled(statement, self.schema), params)

    def transact(self, work: Callable[[Database], T]) -> T:
        return work(self)

    @contextmanager
    def transaction(self) -> Iterator[Database]:
        connection = self._link().handle
        assert isinstance(connection, Connection)  # as it is in every view that a caller holds
        with connection.begin_nested():
            yield self

    def _recoverable(self) -> AbstractContextManager[object]:
        return self.transaction()


class Pooled(Database):
    """Borrows a connection for each call, and hands it back as it was."""

    def run(self, statement: Statement, params: Params) -> Tuples:
        """One round trip: autocommit, with no BEGIN and no ping."""
        sql = compiled(statement, self.schema)
        return self._retrying(lambda link: link.fetch(sql, params), autocommit=True, reads=statement.reads)

    def transact(self, work: Callable[[Database], T]) -> T:
        return self._retrying(lambda link: work(self.joining(lambda: link)), autocommit=False, reads=False)

    @contextmanager
    def transaction(self) -> Iterator[Database]:
        with Loan(self.engine, autocommit=False, observed=True) as link:
            yield self.joining(linker(link.handle, self.engine))
            if link.driver.pgconn.transaction_status == TransactionStatus.INERROR:
                # The server would answer COMMIT by rolling back, with no error.
                raise InvalidRequestError("a statement in this transaction failed, so nothing was committed")

    def _retrying(self, work: Callable[[Link], T], *, autocommit: bool, reads: bool) -> T:
        """Repeats only what is known to have had no effect. A write that got no answer may have committed."""
        tries = 0
        while True:
            tries += 1
            try:
                with Loan(self.engine, autocommit=autocommit, observed=is_observed(self.engine)) as link:
                    return work(link)
            except DBAPIError as error:
                if driver_errors.is_conflict(error) and tries < _TRIES:
                    autocommit = False  # which inherits the server's isolation level, as our BEGIN does not
                elif tries > 1 or not (
                    driver_errors.is_outdated(error) or (reads and error.connection_invalidated)
                ):
                    raise
