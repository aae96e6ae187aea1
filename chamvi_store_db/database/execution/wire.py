"""A psycopg connection as the store drives it, with the statements that it has prepared there."""

import hashlib
import math
import secrets
import select
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from time import monotonic
from typing import Any, Final
from weakref import WeakKeyDictionary

import psycopg
from psycopg import errors
from psycopg.adapt import Transformer
from psycopg.pq import TransactionStatus
from psycopg.pq.abc import PGconn, PGresult
from sqlalchemy import Dialect, Engine

from chamvi_store_db.database.execution import driver_errors, internals
from chamvi_store_db.database.execution.arrays import ADAPTERS
from chamvi_store_db.database.execution.commands import (
    LARGE,
    RELEASE,
    SAVEPOINT,
    UNDO,
    Command,
    Tuples,
    allow_idling,
)
from chamvi_store_db.database.execution.flight import Flight
from chamvi_store_db.database.execution.patience import Patience, watch
from chamvi_store_db.database.execution.server_clock import Offset
from chamvi_store_db.errors import invalid

Frame = tuple[Sequence[Command], Sequence[Command], Sequence[Command]]
"""What begins a transaction, what comes before the statements, and what comes after them."""

MOST_PREPARED: Final = 1000
IDLE: Final = int(TransactionStatus.IDLE)
_PROBE: Final = Command(b"SELECT pg_backend_pid(), clock_timestamp()")
# Prepared before any other statement, and never dropped: while the session knows it, it knows them all.
_WITNESS: Final = Command(b"SELECT", True)


class _WitnessGone(Exception):
    """The application has dropped the session's prepared statements, as `DISCARD ALL` does."""


class Server:
    """What the stores on one engine have learnt about the other end."""

    def __init__(self) -> None:
        self.offset = Offset()
        self.loses_statements = False
        """True once a pooler has handed a client a session without the statements that it prepared."""

    @staticmethod
    def behind(engine: Engine) -> "Server":
        return _servers.get(engine.dialect) or _servers.setdefault(engine.dialect, Server())


_servers: Final[WeakKeyDictionary[Dialect, Server]] = WeakKeyDictionary()


class Wire:
    def __init__(self, driver: Any, server: Server) -> None:
        if driver.info.encoding != "utf-8":
            raise invalid("engine", 'must talk UTF8: add connect_args={"client_encoding": "utf8"}')
        self.driver = driver
        self.pgconn: PGconn = driver.pgconn
        self.is_async = isinstance(driver, psycopg.AsyncConnection)
        self.has_unread_input = _poller(self.pgconn.socket)
        """True of an idle connection that the server has closed. It costs no round trip."""
        self._server = server
        self._loader = Transformer(ADAPTERS)
        self._names: OrderedDict[bytes, bytes] = OrderedDict()
        self._salt = b""
        self._is_direct: bool | None = None
        """Whether no pooler is in between, once that is known."""
        watch(driver)

    @staticmethod
    def of(pooled: Any, server: Server) -> "Wire":
        info = pooled.info  # which the pool clears when it reconnects
        wire: Wire = info.get(Wire) or info.setdefault(Wire, Wire(pooled.driver_connection, server))
        return wire

    def control(self, patience: Patience, *commands: Command) -> list[PGresult]:
        """Sends commands that are never prepared."""
        return self._fly(commands, patience, False)

    def send(
        self, frame: Frame, statements: Sequence[Command], patience: Patience, *, can_repeat: bool
    ) -> list[Tuples]:
        """The rows of each statement, from one round trip.

        If the session has lost a prepared statement, the transaction fails. Unless the sender
        `can_repeat` it, that is first ruled out behind a savepoint.
        """
        begin, before, after = frame
        if len(self._names) >= MOST_PREPARED and self.pgconn.transaction_status == IDLE:
            self._evict(patience)
        prepares = self.driver.prepare_threshold is not None and (
            self._is_direct or (self._is_direct is False and can_repeat and not self._server.loses_statements)
        )
        check = (SAVEPOINT, _WITNESS, RELEASE) if prepares and not can_repeat and self._names else ()
        commands = [*begin, *check, *before, *statements, *after]
        try:
            if self._is_direct is None or self._server.offset.is_due():
                results = self._probing(commands, len(begin), patience, prepares)
            else:
                results = self._fly(commands, patience, prepares)
        except _WitnessGone:
            return self.send((UNDO, before, after), statements, patience, can_repeat=False)
        first = len(commands) - len(after) - len(statements)
        return list(map(self.rows, results[first : first + len(statements)]))

    def send_under_locks(self, statement: Command, patience: Patience) -> Tuples:
        """Sends a long statement so that the server ends the transaction if it stops arriving.

        The server counts a session as idle until a whole message has come, so the values go in the first
        message of their flight. Each megabyte of them gets the whole timeout.
        """
        allowance = allow_idling(patience.for_answer * math.ceil(statement.size / LARGE))
        self.control(patience, allowance, Command(statement.sql, runs=False))
        values = statement._replace(sql=b"")
        return self.rows(self.control(patience, values, allow_idling(patience.for_answer))[0])

    def rows(self, result: PGresult) -> Tuples:
        if not (count := result.ntuples):
            return []
        self._loader.set_pgresult(result)
        try:
            return self._loader.load_rows(0, count, tuple)
        finally:  # an idle connection must not hold on to values, which can be large
            self._loader.set_pgresult(None)

    def _probing(
        self, commands: list[Command], position: int, patience: Patience, prepares: bool
    ) -> list[PGresult]:
        """Also asks the server which session this is, and for the time."""
        asked = monotonic()
        results = self._fly([*commands[:position], _PROBE, *commands[position:]], patience, prepares)
        ((session, time),) = self.rows(results.pop(position))
        self._server.offset.note(asked, time)
        if self._is_direct is None:
            self._is_direct = session == self.pgconn.backend_pid  # a pooler makes up the one that it tells
            if self._is_direct:
                self._forget()
                internals.deallocate_by_name(self.driver)
        return results

    def _fly(self, commands: Sequence[Command], patience: Patience, prepares: bool) -> list[PGresult]:
        flight = Flight(self.driver, self.is_async)
        self.pgconn.enter_pipeline_mode()
        try:
            parsed = self._queue(commands, prepares)
        except BaseException:
            self.pgconn.finish()
            raise
        try:
            flight.fly(patience)
        finally:
            for position, sql in reversed(parsed):
                if position < len(flight.results):
                    del flight.results[position]
                else:
                    del self._names[sql]
        if (error := flight.error) is None:
            return flight.results
        is_refusal = error.sqlstate and not self.driver.closed
        if is_refusal and commands[-1].may_fail and len(flight.results) >= len(commands) - 1:
            return flight.results
        if driver_errors.is_stale_statement(error):
            self._server.loses_statements |= not self._is_direct and driver_errors.is_forgotten(error)
            self._forget()
            if _WITNESS in commands[len(flight.results) :]:
                raise _WitnessGone
        raise error

    def _queue(self, commands: Sequence[Command], prepares: bool) -> list[tuple[int, bytes]]:
        """Returns the statements that are being prepared, each with the position of that step's result."""
        pgconn, names = self.pgconn, self._names
        parsed: list[tuple[int, bytes]] = []
        for position, (sql, repeats, values, formats, _, runs, _) in enumerate(commands):
            name = None
            if repeats and prepares:
                if name := names.get(sql):
                    names.move_to_end(sql)
                elif len(names) < MOST_PREPARED:
                    for new in [sql] if names else [_WITNESS.sql, sql]:
                        name = names[new] = b"chamvi_" + _digest(self._salt + new)
                        pgconn.send_prepare(name, new)
                        parsed.append((position + len(parsed), new))
            if name:
                pgconn.send_query_prepared(name, values, formats, 1)
            elif not runs:
                pgconn.send_prepare(b"", sql)
            elif sql:
                pgconn.send_query_params(sql, values, None, formats, 1)
            else:
                pgconn.send_query_prepared(b"", values, formats, 1)
        pgconn.pipeline_sync()
        return parsed

    def _forget(self) -> None:
        """Behind a pooler, names follow from the text alone, so that clients cannot fill its sessions."""
        self._names.clear()
        self._salt = secrets.token_bytes(8) if self._is_direct else b""

    def _evict(self, patience: Patience) -> None:
        self._names.move_to_end(_WITNESS.sql)
        oldest = [self._names.pop(sql) for sql in list(islice(self._names, MOST_PREPARED // 10))]
        with suppress(errors.InvalidSqlStatementName):  # they were gone already
            self.control(patience, *(Command(b"DEALLOCATE " + name) for name in oldest))


def _digest(text: bytes) -> bytes:
    return hashlib.blake2b(text, digest_size=16).hexdigest().encode()


def _poller(socket: int) -> Callable[[], object]:
    if not hasattr(select, "poll"):  # Windows; elsewhere, select() fails on high descriptors
        return lambda: select.select([socket], [], [], 0)[0]
    poll = select.poll()
    poll.register(socket, select.POLLIN)
    return partial(poll.poll, 0)
