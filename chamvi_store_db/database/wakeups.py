"""Wake-ups between processes, by LISTEN and NOTIFY. They only save time: a waiter also looks every second.

NOTIFY takes a lock that the whole server shares, and holds it through its commit. So it goes after the write,
in a transaction that has nothing to flush, and at most once in `_QUIET`. In return, a listener looks again
soon after each one that it hears, for the writes that sent none.
"""

import inspect
import logging
import os
import secrets
import time
from typing import Any, Final
from weakref import WeakKeyDictionary, ref

import psycopg
from sqlalchemy import Engine
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.util import await_only

from chamvi_store_db.concurrency import Signal, Waiters
from chamvi_store_db.database.execution.commands import Command
from chamvi_store_db.database.execution.executor import Executor
from chamvi_store_db.repositories.waiting import BACKSTOP, Wakeups

log = logging.getLogger("chamvi_store_db.queue")

POLL_INTERVAL: Final = 0.15
"""The seconds between two looks for all the callers of `queue.wait`, and for those of `steps.follow`."""
_CHANNEL: Final = "chamvi_due"
_QUIET: Final = 0.005
_LINGER: Final = 0.25
"""The seconds between two checks that anyone still waits. They spare a loop of waits its reconnections."""
_ANY_SCHEMA: Final = ""
"""Stands for the schema of a store that names none, and so may be in any."""
_EVERY: Final = "\0"
"""No schema's name: the key under which a listener notes the last news of any."""
_NOTIFY: Final = f"SELECT pg_notify('{_CHANNEL}', $1)".encode()


def _done(result: Any) -> Any:
    return await_only(result) if inspect.isawaitable(result) else result


class _Listener:
    """The one connection, outside the pool, on which an engine's stores listen while anyone waits."""

    def __init__(self, engine: Engine) -> None:
        self._engine = ref(engine)
        self._name = secrets.token_hex(8)
        self.waiters: Waiters[Signal] = Waiters(self._serve)
        self.heard_at: dict[str, float] = {}
        """When each schema was last heard of."""

    @property
    def sender(self) -> str:
        return f"{self._name}.{os.getpid()}"

    def _serve(self) -> None:
        is_pooled = False
        while self.waiters.remain():
            try:
                if not is_pooled and not (is_pooled := self._listen()):
                    return
            except (SQLAlchemyError, psycopg.Error) as error:
                log.info("not listening for due runs, after %s; polling meanwhile", type(error).__name__)
            Signal().wait(BACKSTOP)

    def _listen(self) -> bool:
        """Listens until nobody waits. `True` at once behind a pooler, whose sessions others share."""
        if (engine := self._engine()) is None:
            return True
        connection = engine.pool.recreate().connect()
        try:
            driver: Any = connection.driver_connection
            _done(driver.rollback())  # of whatever a checkout listener began
            _done(driver.set_autocommit(True))
            cursor = _done(driver.execute("SELECT pg_backend_pid()", prepare=False))
            if int(cursor.pgresult.get_value(0, 0)) != driver.info.backend_pid:  # whatever the row factory
                return True
            _done(driver.execute(f"LISTEN {_CHANNEL}", prepare=False))
            self._wake(_ANY_SCHEMA)  # for what came before this
            while self.waiters.remain():
                if isinstance(driver, psycopg.AsyncConnection):
                    await_only(self._hear_on_loop(driver))
                else:
                    for notice in driver.notifies(timeout=_LINGER):
                        self._hear(notice)
            return False
        finally:
            connection.invalidate()

    async def _hear_on_loop(self, driver: psycopg.AsyncConnection[Any]) -> None:
        async for notice in driver.notifies(timeout=_LINGER):
            self._hear(notice)

    def _hear(self, notice: psycopg.Notify) -> None:
        sender, _, schema = notice.payload.partition(" ")
        if sender != self.sender:  # our own writes have woken our waiters
            self._wake(schema)

    def _wake(self, schema: str) -> None:
        self.heard_at[schema] = self.heard_at[_EVERY] = time.monotonic()
        for signal in self.interested(schema):
            signal.set()

    def interested(self, schema: str) -> list[Signal]:
        return (
            self.waiters.all()
            if schema == _ANY_SCHEMA
            else self.waiters.of(schema) + self.waiters.of(_ANY_SCHEMA)
        )


_listeners: WeakKeyDictionary[Engine, _Listener] = WeakKeyDictionary()


class DatabaseWakeups(Wakeups):
    def __init__(self, executor: Executor) -> None:
        self._schema = executor.schema or _ANY_SCHEMA
        self._listener = _listeners.setdefault(executor.engine, _Listener(executor.engine))
        self._waiters, self._topic = self._listener.waiters, self._schema
        self._announced_at = self._sent_at = float("-inf")

    @property
    def news_at(self) -> float:
        """When this process last wrote, or heard of, something that may have made a run due."""
        return max(self._announced_at, self._heard_at())

    def announce(self, *, committed: bool) -> None:
        self._announced_at = time.monotonic()
        for signal in self._listener.interested(self._schema) if committed else ():
            signal.set()

    def notice(self) -> Command | None:
        """What follows the commit of a write that may make a run due, to tell other processes."""
        if (now := time.monotonic()) - self._sent_at < _QUIET:
            return None
        self._sent_at = now
        return Command(_NOTIFY, values=[f"{self._listener.sender} {self._schema}".encode()], may_fail=True)

    def next_look(self) -> float:
        """After a notification, the looks come at growing intervals, from `_QUIET` on."""
        return max(_QUIET, 3 * (time.monotonic() - self._heard_at()))

    def _heard_at(self) -> float:
        schemas = (_EVERY,) if self._schema == _ANY_SCHEMA else (self._schema, _ANY_SCHEMA)
        return max(self._listener.heard_at.get(schema, float("-inf")) for schema in schemas)
