"""One connection, and the two ways to send a statement down it."""

import logging
import secrets
import select
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Final

import psycopg
from psycopg import postgres
from psycopg.adapt import AdaptersMap
from psycopg.types.array import register_all_arrays
from sqlalchemy import Connection, Engine, PoolProxiedConnection
from sqlalchemy.util import await_only

from chamvi_store_db.database.execution import driver_errors
from chamvi_store_db.database.execution.statements import Compiled
from chamvi_store_db.errors import invalid

Tuples = list[tuple[Any, ...]]

_MOST_CURSORS: Final = 200
_UNSTREAMED: Final = {"stream_results": False}  # a server-side cursor cannot run a write
# Subclasses that the driver sends as it would their bases, and that SQLAlchemy's log cannot show.
_UNPRINTABLE: Final = {
    kind: type("Hidden", (kind,), {"__repr__": lambda _: "<hidden>"}) for kind in (str, bytes, list)
}


def _default_adapters() -> AdaptersMap:
    """psycopg's own dumpers and loaders, without any that the application has registered."""
    adapters = AdaptersMap()
    postgres.register_default_types(adapters.types)
    postgres.register_default_adapters(adapters)
    register_all_arrays(adapters)
    return adapters


_ADAPTERS: Final = _default_adapters()


def is_observed(engine: Engine) -> bool:
    """Whether echo, event listeners or tracing expect to see statements.

    Otherwise SQLAlchemy's `Connection` would only add its cost, which about equals a small read's.
    """
    return engine._has_events or engine.dialect._has_events or engine.logger.isEnabledFor(logging.INFO)


class DriverState:
    """A psycopg connection, and what the store keeps for it between calls."""

    def __init__(self, driver: Any) -> None:
        if driver.info.encoding != "utf-8":
            raise invalid("engine", 'must talk UTF8: add connect_args={"client_encoding": "utf8"}')
        self.driver = driver
        self.has_unread_input = _poller(driver.pgconn.socket)
        """True of an idle connection that the server has closed. It costs no round trip."""
        self._is_async = isinstance(driver, psycopg.AsyncConnection)
        self._cursors: dict[bytes, Any] = {}
        # psycopg numbers prepared statements from 0 on every connection. Behind a pooler that does not
        # track them, one client would then run another's statement instead of getting an error.
        driver._prepared._prepared_idx += secrets.randbits(62)

    def fetch(self, sql: Compiled, params: Mapping[str, Any]) -> Tuples:
        # A cursor that runs the same statement again keeps its adapters, which saves a third of a read.
        cursor = self._cursors.get(sql.numbered) or self._new_cursor(sql)
        arguments = [params[name] for name in sql.parameters]
        try:
            if self._is_async:
                return await_only(_fetch_async(cursor, sql, arguments))
            cursor.execute(sql.numbered, arguments, binary=True)
            return cursor.fetchall() if sql.columns else []
        finally:  # an idle cursor must not hold on to values, which can be large
            cursor._query = None
            if cursor.pgresult is not None:
                cursor.pgresult.clear()

    def _new_cursor(self, sql: Compiled) -> Any:
        if len(self._cursors) >= _MOST_CURSORS:
            self._cursors.clear()
        kind: Any = psycopg.AsyncRawCursor if self._is_async else psycopg.RawCursor
        with self.default_adapters():
            return self._cursors.setdefault(sql.numbered, kind(self.driver))

    @contextmanager
    def default_adapters(self) -> Iterator[None]:
        """A cursor takes its adapters from the connection when it is made."""
        theirs, self.driver._adapters = self.driver.adapters, _ADAPTERS
        try:
            yield
        finally:
            self.driver._adapters = theirs


class StoreConnection:
    """`handle` is SQLAlchemy's `Connection`, or the pool's bare connection when nothing is listening."""

    __slots__ = ("driver", "handle", "pooled", "state")

    def __init__(self, handle: Connection | PoolProxiedConnection) -> None:
        self.handle = handle
        self.pooled: Any = handle.connection if isinstance(handle, Connection) else handle
        info = self.pooled.info  # which the pool clears when it reconnects
        self.state: DriverState = info.get(DriverState) or info.setdefault(
            DriverState, DriverState(self.pooled.driver_connection)
        )
        self.driver = self.state.driver

    def fetch(self, sql: Compiled, params: Mapping[str, Any]) -> Tuples:
        try:
            if isinstance(self.handle, Connection):
                with self.state.default_adapters():
                    return _through_sqlalchemy(self.handle, sql, params)
            return self.state.fetch(sql, params)
        except driver_errors.DRIVER_ERRORS as error:
            failure = driver_errors.translate(error, sql.schema, lost=self.driver.closed)
        raise failure


def _poller(socket: int) -> Callable[[], object]:
    if not hasattr(select, "poll"):  # Windows; elsewhere, select() fails on high descriptors
        return lambda: select.select([socket], [], [], 0)[0]
    poll = select.poll()
    poll.register(socket, select.POLLIN)
    return partial(poll.poll, 0)


async def _fetch_async(cursor: psycopg.AsyncRawCursor[Any], sql: Compiled, arguments: list[Any]) -> Tuples:
    await cursor.execute(sql.numbered, arguments, binary=True)
    return await cursor.fetchall() if sql.columns else []


def _through_sqlalchemy(connection: Connection, sql: Compiled, params: Mapping[str, Any]) -> Tuples:
    arguments = {name: params[name] for name in sql.parameters}
    if connection.engine.logger.isEnabledFor(logging.INFO):
        for name, value in arguments.items():
            if type(value) in _UNPRINTABLE:
                arguments[name] = _UNPRINTABLE[type(value)](value)
    with connection.exec_driver_sql(sql.named, arguments, _UNSTREAMED) as result:
        # From the cursor, since echo="debug" logs the rows of a result.
        return list(result.cursor.fetchall()) if sql.columns else []
