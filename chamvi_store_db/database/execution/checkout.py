"""Borrowing a connection from the application's pool, for one transaction of the store's."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Final, Literal, Self

from psycopg import IsolationLevel
from psycopg.pq import TransactionStatus
from sqlalchemy import Connection, Pool, exc
from sqlalchemy.exc import DBAPIError, InvalidRequestError

from chamvi_store_db.database.execution import driver_errors, internals
from chamvi_store_db.database.execution.commands import (
    BEGIN,
    BEGIN_READ_ONLY,
    COMMIT,
    ONE_WRITE,
    ROLLBACK,
    SHOW_ISOLATION,
    Command,
    Tuples,
)
from chamvi_store_db.database.execution.connection import StoreConnection, Terms
from chamvi_store_db.database.execution.gate import Gate
from chamvi_store_db.database.execution.patience import shielded
from chamvi_store_db.database.execution.wire import IDLE, Wire
from chamvi_store_db.errors import invalid

_PING: Final = Command(b"SELECT")
_URGENT_WAIT: Final = 0.1


Span = Literal["statement", "flight", "call", "block"]
"""How much a transaction holds.

- One statement needs no BEGIN, and so runs at the server's default isolation level.
- A flight's statements go out together with their COMMIT.
- A call has only the store's own code between its round trips.
- A block is the caller's, lasts as long as the caller likes, and cannot be repeated.
"""


class Checkout(StoreConnection):
    """A live connection that commits when the block ends, and goes back as it came."""

    def __init__(
        self,
        terms: Terms,
        span: Span,
        *,
        large: bool = False,
        urgent: bool = False,
        then: Command | None = None,
    ) -> None:
        self.terms = terms
        self._span = span
        self._large = large
        self._urgent = urgent
        self._then: Sequence[Command] = () if then is None else (then,)
        self._is_spare = False

    def __enter__(self) -> Self:
        patience = self.terms.patience
        if self._urgent:
            self._jump_line()
        else:
            self._line_up(self.terms.engine.pool, patience.seconds)
        try:
            try:
                patience.over(self._borrow)
            except DBAPIError as error:
                if not error.connection_invalidated or isinstance(error.orig, driver_errors.NoAnswer):
                    raise
                patience.over(self._borrow)  # the server had closed an idle connection; the pool is renewed
        except BaseException:
            self._gate.leave(self._lane, served=False)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None and (self.handle is not None or self.wire.pgconn.transaction_status != IDLE):
                self._translating(self._commit)
        except BaseException as failure:
            error = failure
            raise
        finally:
            try:
                self.terms.patience.over(self._give_back, error)
            finally:
                self._gate.leave(self._lane, served=error is None)
                if self._is_spare:
                    self._pool.dispose()

    def still_open(self) -> Self:
        if self._pooled is None:
            raise invalid("connection_or_session", "is closed, so its transaction is over")
        return self

    def abandon(self) -> None:
        if self._span == "block":  # any other is about to be rolled back
            self.wire.pgconn.finish()

    def _line_up(self, pool: Pool, seconds: float | None) -> None:
        self._pool, self._gate = pool, Gate.before(pool, self.terms.engine)
        self._lane = self._gate.enter(pool, seconds, large=self._large, urgent=self._urgent)

    def _jump_line(self) -> None:
        """Takes the pool's next connection, or a new one if others are holding on to them all."""
        pool = self.terms.engine.pool
        try:
            self._line_up(pool, _URGENT_WAIT)
        except exc.TimeoutError:
            self._is_spare = True
            self._line_up(pool.recreate(), None)

    def _connect(self) -> Connection:
        engine = self.terms.engine
        return Connection(engine, self._pool.connect()) if self._is_spare else engine.connect()

    def _borrow(self) -> None:
        engine = self.terms.engine
        self._before: tuple[Any, ...] | None = None
        self._is_set = False
        self._commits = self._span in ("statement", "flight")
        try:
            self.handle = self._connect() if internals.is_observed(engine) else None
            self._pooled: Any = self._pool.connect() if self.handle is None else self.handle.connection
        except driver_errors.DRIVER_ERRORS as error:
            raise driver_errors.translate(error, None) from getattr(error, "orig", error)
        try:
            self.wire = wire = Wire.of(self._pooled, self.terms.server)
        except BaseException:
            (self.handle or self._pooled).close()
            raise
        try:
            if self.handle is not None or wire.pgconn.transaction_status != IDLE or wire.has_unread_input():
                self._translating(self._make_ready)
        except BaseException as error:
            self._give_back(error)
            raise

    def _make_ready(self) -> None:
        wire, patience = self.wire, self.terms.patience
        if wire.pgconn.transaction_status != IDLE:
            # A listener of the pool has run SQL. What it has set may last only as long as its transaction.
            if wire.rows(wire.control(patience, SHOW_ISOLATION)[0]) != [("read committed",)]:
                wire.control(patience, COMMIT, *self._begin())
                internals.repeat_checkout_event(self._pool, self._pooled)
        elif wire.has_unread_input():
            wire.control(patience, _PING)
        if self.handle is not None:
            self._tell_listeners(self.handle)

    def _tell_listeners(self, handle: Connection) -> None:
        """If one of them runs SQL, psycopg begins the transaction, which must be like one of the store's."""
        driver = self.wire.driver
        if handle.dispatch.commit:
            self._commits = False
        is_stricter = driver.isolation_level not in (None, IsolationLevel.READ_COMMITTED)
        if (handle.dispatch.begin or is_stricter) and self.wire.pgconn.transaction_status == IDLE:
            self._before = driver.autocommit, driver.isolation_level
            self._configure(False, IsolationLevel.READ_COMMITTED)
        if not handle.in_transaction():
            threshold, driver.prepare_threshold = driver.prepare_threshold, None  # for a pooler's sake
            try:
                handle.begin()
            finally:
                driver.prepare_threshold = threshold

    def _configure(self, autocommit: bool, isolation: IsolationLevel | None) -> None:
        self._pooled.dbapi_connection.set_autocommit(autocommit)
        self._pooled.dbapi_connection.set_isolation_level(isolation)

    def _begin(self) -> Sequence[Command]:
        return (BEGIN_READ_ONLY if self.wire.driver.read_only else BEGIN,)

    def _send(self, statements: Sequence[Command]) -> list[Tuples]:
        if self._span == "block":
            return self._exclusively(self._frame, statements)
        if self._span == "call" and self._is_set and sum(each.size for each in statements) > ONE_WRITE:
            return [self.wire.send_under_locks(each, self.terms.patience) for each in statements]
        return self._frame(statements)

    def _frame(self, statements: Sequence[Command]) -> list[Tuples]:
        wire, terms, span = self.wire, self.terms, self._span
        begin: Sequence[Command] = ()
        explicit = wire.pgconn.transaction_status != IDLE
        if not explicit and (span != "statement" or not self._commits or self._then or wire.driver.read_only):
            begin, explicit = self._begin(), True
        before: Sequence[Command] = ()
        if not self._is_set:
            is_quick = self._commits or span == "block"
            before = (terms.settings.plain if is_quick else terms.settings.impatient,)
            self._is_set = True
        after = self._ending() if explicit and self._commits else ()
        return wire.send((begin, before, after), statements, terms.patience, can_repeat=span != "block")

    def _ending(self) -> Sequence[Command]:
        then, self._then = self._then, ()
        return (COMMIT, *then)

    def _control(self, commands: Sequence[Command]) -> None:
        if not self._is_set:  # before any savepoint, which could undo the settings
            self._frame(())
        self.wire.control(self.terms.patience, *commands)

    def _commit(self) -> None:
        status = self.wire.pgconn.transaction_status
        if status not in (IDLE, TransactionStatus.INTRANS):
            # The server would answer COMMIT by rolling back, with no error.
            raise InvalidRequestError("a statement in this transaction failed, so nothing was committed")
        if status != IDLE and not (self.handle is not None and self.handle.dispatch.commit):
            self.wire.control(self.terms.patience, *self._ending())
        if self.handle is not None:
            self.handle.commit()
            if self._then:
                with suppress(*driver_errors.DRIVER_ERRORS):
                    self.wire.control(self.terms.patience, *self._then)

    def _give_back(self, error: BaseException | None) -> None:
        pooled, reusable = self._pooled, False
        try:
            if error is None or self._recover(error):
                if self._before is not None:
                    self._configure(*self._before)
                reusable = True
        finally:
            self._pooled = None
            if not reusable and pooled.is_valid:
                (self.handle or pooled).invalidate()
            if reusable and self.handle is None:
                internals.return_idle(pooled)
            else:
                (self.handle or pooled).close()

    def _recover(self, error: BaseException) -> bool:
        """Rolls back. False if the connection is of no more use."""
        wire = self.wire
        if isinstance(error, DBAPIError) and (
            wire.driver.closed or (driver_errors.is_outdated(error) and not wire.driver.read_only)
        ):
            if self._pooled.is_valid:  # the pool's other connections most likely share this one's fate
                internals.renew(self._pool, self._pooled)
            return False
        if not wire.driver.closed and wire.pgconn.transaction_status != IDLE:
            with suppress(*driver_errors.DRIVER_ERRORS):  # the first error is the one to report
                if isinstance(error, Exception):
                    wire.control(self.terms.patience, ROLLBACK)
                else:
                    shielded(lambda: wire.control(self.terms.patience, ROLLBACK), is_async=wire.is_async)
        return not wire.driver.closed and wire.pgconn.transaction_status == IDLE
