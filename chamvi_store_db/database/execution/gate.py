"""The line for a pool's connections. SQLAlchemy's own lets whoever has just returned one take it again."""

import math
import threading
from collections import deque
from functools import partial
from itertools import count
from time import monotonic
from typing import Final, NamedTuple
from weakref import WeakKeyDictionary

from sqlalchemy import Engine, Pool, QueuePool, StaticPool, exc

from chamvi_store_db.concurrency import Signal
from chamvi_store_db.database.execution import internals
from chamvi_store_db.database.execution.patience import connect_in_time


class Lane:
    """Some of the pool's connections."""

    __slots__ = ("free",)

    def __init__(self, free: float) -> None:
        self.free = free


class _Waiter(NamedTuple):
    number: int
    signal: Signal
    granted: list[Lane]


class Gate:
    """Admits as many calls as the pool has connections, in the order of their arrival."""

    def __init__(self, pool: Pool) -> None:
        capacity = internals.capacity(pool) if isinstance(pool, QueuePool) else None
        self._capacity = 1 if isinstance(pool, StaticPool) else capacity or math.inf
        self._pool_timeout = pool.timeout() if isinstance(pool, QueuePool) else None
        self._last = Lane(1 if self._capacity > 1 else 0)
        self._common = Lane(self._capacity - self._last.free)
        self._small: deque[_Waiter] = deque()
        self._large: deque[_Waiter] = deque()
        self._numbers = count()
        self._moved = 0.0
        self._lock = threading.RLock()  # a finalizer may leave while its thread is in here

    @staticmethod
    def before(pool: Pool, engine: Engine) -> "Gate":
        """The pool's one gate. `dispose`, as after a fork, gives the engine a new pool."""
        if (gate := _gates.get(pool)) is None:
            new = Gate(pool)
            if (gate := _gates.setdefault(pool, new)) is new:
                internals.intercept_connects(pool, partial(connect_in_time, is_async=engine.dialect.is_async))
        return gate

    def enter(self, pool: Pool, seconds: float | None, *, large: bool, urgent: bool = False) -> Lane:
        """Returns when the pool has a connection for the caller. A line that moves is never too long."""
        if seconds is not None and self._pool_timeout is not None:
            seconds = min(seconds, self._pool_timeout)
        lane = self._admit(seconds, large, urgent)
        try:
            # The application may hold the rest.
            if (
                isinstance(pool, QueuePool)
                and internals.is_exhausted(pool)
                and not internals.await_return(pool, seconds)
            ):
                raise self._timed_out(seconds)
        except BaseException:
            self.leave(lane, served=False)
            raise
        return lane

    def leave(self, lane: Lane, *, served: bool) -> None:
        with self._lock:
            line = self._small
            if lane is self._common and self._large and (not line or self._large[0].number < line[0].number):
                line = self._large
            if not line:
                lane.free += 1
                return
            if served:
                self._moved = monotonic()
            waiter = line.popleft()
            waiter.granted.append(lane)
        waiter.signal.set()

    def _admit(self, seconds: float | None, large: bool, urgent: bool) -> Lane:
        with self._lock:
            lane = self._common if self._common.free or large else self._last
            if lane.free:
                lane.free -= 1
                return lane
            line = self._large if large else self._small
            waiter = _Waiter(-1 if urgent else next(self._numbers), Signal(), [])
            line.insert(0 if urgent else len(line), waiter)
        try:
            left = seconds
            while not waiter.signal.wait(left) and not waiter.granted:
                if seconds is not None and (left := self._moved + seconds - monotonic()) <= 0:
                    raise self._timed_out(seconds)
        except BaseException:
            with self._lock:
                if waiter.granted:
                    self.leave(waiter.granted[0], served=False)
                else:
                    line.remove(waiter)
            raise
        return waiter.granted[0]

    def _timed_out(self, seconds: float | None) -> exc.TimeoutError:
        return exc.TimeoutError(
            f"none of the pool's {self._capacity} connections came free within {seconds:g} seconds"
        )


_gates: Final[WeakKeyDictionary[Pool, Gate]] = WeakKeyDictionary()
