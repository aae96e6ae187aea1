"""One connection, and the two ways to send a statement down it."""

import logging
import secrets
import select
from collections.abc import Mapping
from typing import Any, Final, cast

import psycopg
from sqlalchemy import Connection, Engine, PoolProxiedConnection
from sqlalchemy.util import await_only

from chamvi_store_db.database import failures
from chamvi_store_db.database.sql import Compiled

Tuples = list[tuple[Any, ...]]

# Subclasses that the driver sends as it would their bases, and that SQLAlchemy's log cannot show.
_UNPRINTABLE: Final = {
    kind: type("Hidden", (kind,), {"__repr__": lambda _: "<hidden>"}) for kind in (str, bytes, list)
}


class Link:
    """`handle` is SQLAlchemy's `Connection`, or the pool's bare connection when nothing is listening."""

    __slots__ = ("driver", "handle", "pooled")

    def __init__(self, handle: Connection | PoolProxiedConnection) -> None:
        self.handle = handle
        self.pooled: Any = handle.connection if isinstance(handle, Connection) else handle
        self.driver = cast(Any, self.pooled.driver_connection)
        if "chamvi" not in self.pooled.info:
            self.pooled.info["chamvi"] = True
            # psycopg numbers prepared statements from 0 on every connection. Behind a pooler that does
            # not track them, one client would then run another's statement instead of getting an error.
            self.driver._prepared._prepared_idx += secrets.randbits(62)

    def fetch(self, sql: Compiled, params: Mapping[str, Any]) -> Tuples:
        try:
            if isinstance(self.handle, Connection):
                return _through_sqlalchemy(self.handle, sql, params)
            arguments = [params[name] for name in sql.parameters]
            if isinstance(self.driver, psycopg.AsyncConnection):
                return await_only(_fetch_async(self.driver, sql, arguments))
            cursor = psycopg.RawCursor(self.driver).execute(sql.numbered, arguments, binary=True)
            return cursor.fetchall() if sql.columns else []
        except failures.DRIVER_ERRORS as error:
            failure = failures.translate(error, sql.schema, lost=self.driver.closed)
        raise failure

    def has_unread_input(self) -> bool:
        """True of an idle connection that the server has closed. Costs no round trip."""
        socket = self.driver.pgconn.socket
        if not hasattr(select, "poll"):  # Windows; elsewhere, select() fails on high descriptors
            return bool(select.select([socket], [], [], 0)[0])
        poll = select.poll()
        poll.register(socket, select.POLLIN)
        return bool(poll.poll(0))


def is_observed(engine: Engine) -> bool:
    """Whether echo, event listeners or tracing expect to see statements.

    Otherwise SQLAlchemy's `Connection` would only add its cost, which about equals a small read's.
    """
    return engine._has_events or engine.dialect._has_events or engine.logger.isEnabledFor(logging.INFO)


async def _fetch_async(driver: psycopg.AsyncConnection[Any], sql: Compiled, arguments: list[Any]) -> Tuples:
    cursor = await psycopg.AsyncRawCursor(driver).execute(sql.numbered, arguments, binary=True)
    return await cursor.fetchall() if sql.columns else []


def _through_sqlalchemy(connection: Connection, sql: Compiled, params: Mapping[str, Any]) -> Tuples:
    arguments = {name: params[name] for name in sql.parameters}
    if connection.engine.logger.isEnabledFor(logging.INFO):
        for name, value in arguments.items():
            if type(value) in _UNPRINTABLE:
                arguments[name] = _UNPRINTABLE[type(value)](value)
    with connection.exec_driver_sql(sql.named, arguments) as result:
        # From the cursor, since echo="debug" logs the rows of a result.
        return list(result.cursor.fetchall()) if sql.columns else []
