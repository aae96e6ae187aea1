"""Finding the connection behind a caller's `Connection` or `Session`."""

from collections.abc import Callable

from sqlalchemy import Connection, Engine
from sqlalchemy.orm import Session, scoped_session

from chamvi_store_db.database.link import Link
from chamvi_store_db.errors import invalid

_FIELD = "connection_or_session"


def linker(target: object, engine: Engine) -> Callable[[], Link]:
    """A session is asked on each call, since it takes a new connection for each transaction."""
    if isinstance(target, Connection):
        _link(target, engine)
        return lambda: _link(target, engine)
    if not isinstance(target, Session | scoped_session):
        kinds = "an AsyncConnection or AsyncSession" if engine.dialect.is_async else "a Connection or Session"
        raise invalid(_FIELD, f"must be {kinds}, not {type(target).__name__}")
    # A session that picks its engine by model has no default one.
    bind = {"bind": engine} if target.bind is None else None
    return lambda: _link(target.connection(bind_arguments=bind), engine)


def _link(connection: Connection, engine: Engine) -> Link:
    dialect = connection.dialect
    if (dialect.name, dialect.driver, dialect.is_async) != ("postgresql", "psycopg", engine.dialect.is_async):
        raise invalid(
            _FIELD, "must come from an engine like the store's: postgresql+psycopg, and sync or async alike"
        )
    if connection.closed:
        raise invalid(_FIELD, "is closed, so its transaction is over")
    link = Link(connection)
    if link.driver.autocommit:
        raise invalid(_FIELD, "is in autocommit, so it has no transaction to join; call the store itself")
    return link
