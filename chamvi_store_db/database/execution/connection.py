"""A connection that a call runs on: what the store's own and a caller's have in common."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from sqlalchemy import Connection, Engine
from sqlalchemy.util import await_only

from chamvi_store_db.database.execution import commands, driver_errors
from chamvi_store_db.database.execution.commands import Command
from chamvi_store_db.database.execution.commands import Tuples as Tuples
from chamvi_store_db.database.execution.listeners import announced
from chamvi_store_db.database.execution.patience import Patience
from chamvi_store_db.database.execution.wire import Server, Wire

T = TypeVar("T")


class Terms:
    """What is the same for every call of one store."""

    def __init__(
        self, engine: Engine, schema: str | None, timeout: float | None, for_lock: float = math.inf
    ) -> None:
        self.engine = engine
        self.schema = schema
        self.server = Server.behind(engine)
        self.patience = Patience(timeout)
        self.settings = commands.settings(self.patience, for_lock)


class StoreConnection(ABC):
    __slots__ = ("handle", "terms", "wire")

    terms: Terms
    wire: Wire
    handle: Connection | None
    """SQLAlchemy's, unless nothing is listening."""

    def run(self, statements: Sequence[Command]) -> list[Tuples]:
        """The rows of each statement, from one round trip."""
        if self.handle is None:
            return self._translating(self._send, statements)
        return self._translating(announced, self.handle, statements, self._send)

    def control(self, *commands: Command) -> None:
        """Sends commands that make, keep or undo a savepoint."""
        self._translating(self._exclusively, self._control, commands)

    @abstractmethod
    def abandon(self) -> None:
        """Makes sure that a caller cannot commit the part of a call that ran before it was interrupted."""

    @abstractmethod
    def _send(self, statements: Sequence[Command]) -> list[Tuples]: ...

    @abstractmethod
    def _control(self, commands: Sequence[Command]) -> None: ...

    def _exclusively(self, work: Callable[[Sequence[Command]], T], commands: Sequence[Command]) -> T:
        """Takes turns with other tasks or threads that use the same transaction."""
        lock = self.wire.driver.lock
        acquired = lock.acquire()
        if self.wire.is_async:
            await_only(acquired)
        try:
            return work(commands)
        finally:
            lock.release()

    def _translating(self, work: Callable[..., T], *args: Any) -> T:
        try:
            return self.terms.patience.over(work, *args)
        except driver_errors.DRIVER_ERRORS as error:
            failure = driver_errors.translate(error, self.terms.schema, lost=self.wire.driver.closed)
        raise failure
