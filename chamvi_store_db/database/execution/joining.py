"""Running in the transaction of a caller's `Connection` or `Session`."""

from collections.abc import Callable, Sequence

from sqlalchemy import Connection
from sqlalchemy.orm import Session, scoped_session

from chamvi_store_db.database.execution import internals
from chamvi_store_db.database.execution.commands import Command, Tuples, begin_like
from chamvi_store_db.database.execution.connection import StoreConnection, Terms
from chamvi_store_db.database.execution.wire import IDLE, Wire
from chamvi_store_db.errors import invalid

_FIELD = "connection_or_session"


class _Joined(StoreConnection):
    """Leaves the transaction's settings as it found them."""

    __slots__ = ()
    handle: Connection

    def __init__(self, connection: Connection, terms: Terms) -> None:
        self.handle = connection
        self.terms = terms
        self.wire = Wire.of(connection.connection, terms.server)

    def run(self, statements: Sequence[Command]) -> list[Tuples]:
        if self.handle.in_transaction() and not internals.is_observed(self.handle):
            return self._translating(self._send, statements)
        return super().run(statements)

    def abandon(self) -> None:
        self.handle.invalidate()

    def control(self, *commands: Command) -> None:
        if self.handle.get_transaction() is None:  # as SQLAlchemy does by itself for a statement
            self._translating(self.handle.begin)
        super().control(*commands)

    def _begin(self) -> Sequence[Command]:
        return [begin_like(self.wire.driver)] if self.wire.pgconn.transaction_status == IDLE else ()

    def _send(self, statements: Sequence[Command]) -> list[Tuples]:
        return self._exclusively(self._frame, statements)

    def _frame(self, statements: Sequence[Command]) -> list[Tuples]:
        settings = self.terms.settings
        frame = self._begin(), [settings.borrow], [settings.restore]
        return self.wire.send(frame, statements, self.terms.patience, can_repeat=False)

    def _control(self, commands: Sequence[Command]) -> None:
        self.wire.control(self.terms.patience, *self._begin(), *commands)


def connection_source(target: object, terms: Terms) -> Callable[[], StoreConnection]:
    if isinstance(target, Connection):
        _join(target, terms)
        return lambda: _join(target, terms)
    if isinstance(target, Session):
        return session_source(lambda: target, terms)
    if isinstance(target, scoped_session):
        return session_source(target, terms)
    raise invalid(_FIELD, f"must be a Connection or a Session, not {type(target).__name__}")


def session_source(current: Callable[[], Session], terms: Terms) -> Callable[[], StoreConnection]:
    """Asks on each call: each scope has its own session, and each transaction its own connection."""

    def joined() -> StoreConnection:
        session = current()
        # A session that picks its engine by model has no default one.
        return _join(session.connection({"bind": terms.engine} if session.bind is None else None), terms)

    return joined


def _join(connection: Connection, terms: Terms) -> StoreConnection:
    dialect = connection.dialect
    if (dialect.name, dialect.driver, dialect.is_async) != (
        "postgresql",
        "psycopg",
        terms.engine.dialect.is_async,
    ):
        raise invalid(
            _FIELD, "must come from an engine like the store's: postgresql+psycopg, and sync or async alike"
        )
    if connection.closed:
        raise invalid(_FIELD, "is closed, so its transaction is over")
    joined = _Joined(connection, terms)
    if joined.wire.driver.autocommit:
        raise invalid(_FIELD, "is in autocommit, so it has no transaction to join; call the store itself")
    return joined
