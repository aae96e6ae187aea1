"""Runs statements. Repositories only say what to run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, Final, TypeVar, overload

from sqlalchemy import literal, select
from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from chamvi_store_db.clock import Clock
from chamvi_store_db.database.execution import driver_errors
from chamvi_store_db.database.execution.batches import Call, Send
from chamvi_store_db.database.execution.commands import (
    RELEASE,
    SAVEPOINT,
    UNDO,
    Afterwards,
    Command,
    Tuples,
    bind,
)
from chamvi_store_db.database.execution.connection import StoreConnection, Terms
from chamvi_store_db.database.execution.patience import shielded
from chamvi_store_db.database.execution.server_clock import ServerClock
from chamvi_store_db.database.execution.statements import Statement, compiled, read
from chamvi_store_db.transcripts.hints import Hints

T = TypeVar("T")
R = TypeVar("R")
Params = Mapping[str, object]

_NOTHING: Final = read(lambda: select(literal(1).label("one")))


class Executor(ABC):
    """Where statements go: to the engine's pool, or into a transaction that is under way."""

    def __init__(self, terms: Terms, clock: Clock | None, hints: Hints) -> None:
        self.terms = terms
        self.engine = terms.engine
        self.schema = terms.schema
        self._given_clock = clock
        self.clock: Clock = clock if clock is not None else self._server_clock()
        self.hints = hints
        self.root = self
        self._kept: dict[object, Any] = {}

    @abstractmethod
    def _run(
        self, commands: Sequence[Command], reads: bool, then: Afterwards | None = None
    ) -> list[Tuples]: ...

    @abstractmethod
    def transact(
        self, work: "Callable[[Executor], T]", *, size: int = 0, then: Afterwards | None = None
    ) -> T:
        """Runs the statements of `work` atomically. `size` is about how many bytes they send."""

    @abstractmethod
    def transaction(self) -> "AbstractContextManager[Executor]":
        """A transaction for the caller to fill, or a savepoint inside one."""

    def run(self, statement: Statement[Any], params: Params, then: Afterwards | None = None) -> Tuples:
        """Runs one statement atomically. In a caller's transaction, `then` is not sent."""
        return self._run([bind(compiled(statement, self.schema), params)], statement.reads, then)[0]

    def run_urgently(self, statement: Statement[Any], params: Params) -> Tuples:
        """`run`, however long the line for the pool's connections is."""
        return self.run(statement, params)

    def run_grouped(
        self, what: Hashable, call: Call, alone: Callable[[], T], send: Send | None = None
    ) -> T | list[Any]:
        """The call's rows from a batch of those with an equal `what`, or else the result of `alone`.

        `what` is the batch's statement, or a tuple of those that go together, unless `send` serves the calls.
        """
        return alone()

    @overload
    def run_together(
        self, *calls: tuple[Statement[Any], Params], then: Afterwards | None = None
    ) -> list[Tuples]: ...

    @overload
    def run_together(
        self, *calls: tuple[Statement[Any], Params], then: Afterwards | None = None, unless_duplicate: bool
    ) -> list[Tuples] | None: ...

    def run_together(
        self,
        *calls: tuple[Statement[Any], Params],
        then: Afterwards | None = None,
        unless_duplicate: bool = False,
    ) -> list[Tuples] | None:
        """Runs statements in order, atomically. Each sees what committed while those before it waited.

        With `unless_duplicate`, losing a race for a unique key gives `None`, with nothing written.
        """
        commands = [bind(compiled(statement, self.schema), params) for statement, params in calls]
        reads = all(statement.reads for statement, _ in calls)
        if unless_duplicate:
            return self._unless_duplicate(lambda: self._run(commands, reads, then))
        return self._run(commands, reads, then)

    def kept(self, kind: "Callable[[Executor], T]") -> T:
        """The one `kind(root)` that a store and its views share, where `root` is the store's own executor."""
        return self._kept.get(kind) or self._kept.setdefault(kind, kind(self.root))  # type: ignore[no-any-return]

    def rows(self, statement: Statement[R], params: Params) -> list[R]:
        return statement.named(self.run(statement, params))

    def shared_rows(self, statement: Statement[R], batch: Statement[Any], params: Params) -> list[R]:
        """The `rows` of a read, which callers who wait at the same moment get from one `batch`."""
        return statement.named(self.run_grouped(batch, Call(params, ()), lambda: self.run(statement, params)))

    def row(self, statement: Statement[R], params: Params) -> R | None:
        rows = self.rows(statement, params)
        return rows[0] if rows else None

    def value(self, statement: Statement[Any], params: Params) -> Any:
        rows = self.run(statement, params)
        return rows[0][0] if rows else None

    def value_in_each(
        self, schemas: Sequence[str | None], statement: Statement[Any], params: Params
    ) -> list[Any]:
        """The `value` of a read in each of those schemas, from one statement."""
        each = [compiled(statement, schema) for schema in schemas]
        text = b"SELECT " + b", ".join(b"(%b)" % part.text for part in each)
        return list(self._run([bind(each[0]._replace(text=text), params)], True)[0][0])

    def rows_unless(self, constraint: str, statement: Statement[R], params: Params) -> list[R] | None:
        """`None`, with nothing written, if the statement loses a race for that unique constraint.

        It must be the only one that can fail, since Citus does not say which did.
        """
        return self._unless_duplicate(lambda: self.rows(statement, params))

    def joining(self, connection: Callable[[], StoreConnection]) -> "TransactionExecutor":
        return TransactionExecutor(self, connection)

    def _unless_duplicate(self, work: Callable[[], T]) -> T | None:
        try:
            with self._recoverable():
                return work()
        except DBAPIError as error:
            if not driver_errors.is_duplicate(error):
                raise
        return None

    def _recoverable(self) -> AbstractContextManager[object]:
        return nullcontext()

    def _server_clock(self) -> Clock:
        """It asks through this executor, so that a view needs no second connection."""
        return ServerClock(
            self.terms.server.offset, lambda: self.run(_NOTHING, {}), is_async=self.engine.dialect.is_async
        )


class TransactionExecutor(Executor):
    """Inside a transaction that someone else commits."""

    def __init__(self, parent: Executor, connection: Callable[[], StoreConnection]) -> None:
        super().__init__(parent.terms, parent._given_clock, parent.hints)
        self.root, self._kept = parent.root, parent._kept
        self._connection = connection

    def _run(self, commands: Sequence[Command], reads: bool, then: Afterwards | None = None) -> list[Tuples]:
        connection = self._connection()
        try:
            return connection.run(commands)
        except BaseException as error:
            if connection.wire.driver.closed or not isinstance(error, Exception):
                connection.abandon()
            raise

    def transact(self, work: Callable[[Executor], T], *, size: int = 0, then: Afterwards | None = None) -> T:
        return work(self)

    @contextmanager
    def transaction(self) -> Iterator[Executor]:
        connection = self._connection()
        connection.control(SAVEPOINT)
        try:
            yield self
            self._connection().control(RELEASE)
        except BaseException as error:
            with suppress(SQLAlchemyError):  # the first error is the one to report
                if isinstance(error, Exception):
                    connection.control(*UNDO)
                else:
                    shielded(lambda: connection.control(*UNDO), is_async=connection.wire.is_async)
            raise

    def _recoverable(self) -> AbstractContextManager[object]:
        return self.transaction()
