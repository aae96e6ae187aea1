"""Finding the connection behind a caller's `Connection` or `Session`."""

from collections.abc import Callable

from sqlalchemy import Connection, Engine
from sqlalchemy.orm import Session, scoped_session

from chamvi_store_db.database.execution.connection import StoreConnection
from chamvi_store_db.errors import invalid

_FIELD = "connection_or_session"


def connection_source(target: object, engine: Engine) -> Callable[[], StoreConnection]:
    if isinstance(target, Connection):
        _join(target, engine)
        return lambda: _join(target, engine)
    if isinstance(target, Session):
        return session_source(lambda: target, engine)
    if isinstance(target, scoped_session):
        return session_source(target, engine)
    raise invalid(_FIELD, f"must be a Connection or a Session, not {type(target).__name__}")


def session_source(current: Callable[[], Session], engine: Engine) -> Callable[[], StoreConnection]:
    """Asks on each call: each scope has its own session, and each transaction its own connection."""

    def joined() -> StoreConnection:
        session = current()
        # A session that picks its engine by model has no default one.
        return _join(session.connection({"bind": engine} if session.bind is None else None), engine)

    return joined


def _join(connection: Connection, engine: Engine) -> StoreConnection:
    dialect = connection.dialect
    if (dialect.name, dialect.driver, dialect.is_async) != ("postgresql", "psycopg", engine.dialect.is_async):
        raise invalid(
            _FIELD, "must come from an engine like the store's: postgresql+psycopg, and sync or async alike"
        )
    if connection.closed:
        raise invalid(_FIELD, "is closed, so its transaction is over")
    joined = StoreConnection(connection)
    if joined.driver.autocommit:
        raise invalid(_FIELD, "is in autocommit, so it has no transaction to join; call the store itself")
    return joined
