"""Borrowing a connection from the application's pool."""

from contextlib import suppress
from typing import Any, Final

from psycopg import IsolationLevel
from psycopg.pq import TransactionStatus
from sqlalchemy import Engine, literal, select
from sqlalchemy.exc import DBAPIError

from chamvi_store_db.database.execution import driver_errors
from chamvi_store_db.database.execution.connection import StoreConnection
from chamvi_store_db.database.execution.statements import compiled, read

_PING: Final = read(lambda: select(literal(1).label("one")))
_SETTLED: Final = (TransactionStatus.IDLE, TransactionStatus.INTRANS, TransactionStatus.INERROR)


class Checkout:
    """A live connection, in autocommit or in a READ COMMITTED transaction, that goes back as it came."""

    __slots__ = ("_autocommit", "_before", "_connection", "_engine", "_observed")

    def __init__(self, engine: Engine, *, autocommit: bool, observed: bool) -> None:
        self._engine = engine
        self._autocommit = autocommit
        self._observed = observed

    def __enter__(self) -> StoreConnection:
        try:
            return self._borrow()
        except DBAPIError as error:
            if not error.connection_invalidated:
                raise
        return self._borrow()  # the server had closed an idle connection, and the pool is now renewed

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None and (self._observed or not self._autocommit):
            try:
                self._connection.handle.commit()
            except BaseException as failure:
                failure = self._translated(failure)
                self._give_back(failure)
                raise failure from failure.__cause__
        self._give_back(error)

    def _borrow(self) -> StoreConnection:
        try:
            handle = self._engine.connect() if self._observed else self._engine.raw_connection()
        except driver_errors.DRIVER_ERRORS as error:
            raise driver_errors.translate(error, None) from getattr(error, "orig", error)
        try:
            connection = self._connection = StoreConnection(handle)
        except BaseException:
            handle.close()
            raise
        driver, settings = connection.driver, connection.pooled.dbapi_connection
        self._before: tuple[bool, Any] = driver.autocommit, driver.isolation_level
        try:
            if connection.state.has_unread_input():
                settings.set_autocommit(True)
                connection.fetch(compiled(_PING, None), {})
            settings.set_autocommit(self._autocommit)
            if not self._autocommit:
                settings.set_isolation_level(IsolationLevel.READ_COMMITTED)
        except BaseException as error:
            error = self._translated(error)
            self._give_back(error)
            raise error from error.__cause__
        return connection

    def _translated(self, error: BaseException) -> BaseException:
        if isinstance(error, driver_errors.DRIVER_ERRORS):
            return driver_errors.translate(error, None, lost=self._connection.driver.closed)
        return error

    def _give_back(self, error: BaseException | None) -> None:
        connection, reusable = self._connection, False
        try:
            if error is not None:
                if connection.driver.closed or driver_errors.is_outdated(error):
                    # The pool's other connections most likely share this one's fate.
                    if connection.pooled.is_valid:
                        self._engine.pool._invalidate(connection.pooled, _checkin=False)
                    return
                if (
                    connection.driver.pgconn.transaction_status not in _SETTLED
                ):  # interrupted in mid-statement
                    return
                with suppress(*driver_errors.DRIVER_ERRORS):  # the first error is the one to report
                    connection.handle.rollback()
                if connection.driver.closed:
                    return
            settings = connection.pooled.dbapi_connection
            settings.set_autocommit(self._before[0])
            if not self._autocommit:
                settings.set_isolation_level(self._before[1])
            reusable = True
        finally:
            if not reusable and connection.pooled.is_valid:
                connection.handle.invalidate()
            connection.handle.close()
