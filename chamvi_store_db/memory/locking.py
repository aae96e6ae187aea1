"""The memory store's lock: held for one call, or closed to other callers for a whole transaction."""

import asyncio
import threading
import time
from typing import Final

from sqlalchemy import exc
from sqlalchemy.util.concurrency import in_greenlet

from chamvi_store_db.concurrency import Signal
from chamvi_store_db.errors import invalid

_PATIENCE: Final = 20
"""The seconds that a call waits for a transaction, as it does on the database by default."""


def _caller() -> object:
    return asyncio.current_task() if in_greenlet() else threading.current_thread()


class StoreLock:
    """Reentrant. No mutex is held between the calls of a transaction, whose task may yield to the loop."""

    def __init__(self) -> None:
        self.mutex = threading.RLock()
        self._transaction_of: object = None
        self._waiters: set[Signal] = set()

    def __enter__(self) -> None:
        self.mutex.acquire()
        if self._transaction_of is not None:
            self._wait_for_transaction()

    def __exit__(self, *exception: object) -> None:
        self.mutex.release()

    def begin(self) -> None:
        with self:
            self._transaction_of = _caller()

    def end(self) -> None:
        with self.mutex:
            self._transaction_of = None
            while self._waiters:
                self._waiters.pop().set()

    def _wait_for_transaction(self) -> None:
        """Returns with the mutex held, and raises without it."""
        give_up, signal = time.monotonic() + _PATIENCE, Signal()
        while (owner := self._transaction_of) is not None:
            self._waiters.add(signal)
            self.mutex.release()
            if owner is _caller():
                raise invalid("store", "would wait for its own transaction: call the view that it gave")
            if not signal.wait(give_up - time.monotonic()):
                raise exc.TimeoutError(f"a transaction has held the memory store for {_PATIENCE} seconds")
            self.mutex.acquire()


class ViewLock:
    """The lock as the view of an open transaction takes it."""

    def __init__(self, store_lock: StoreLock) -> None:
        self._mutex = store_lock.mutex
        self.is_open = True

    def __enter__(self) -> None:
        if not self.is_open:
            raise invalid("store", "is the view of a transaction that is over")
        self._mutex.acquire()

    def __exit__(self, *exception: object) -> None:
        self._mutex.release()
