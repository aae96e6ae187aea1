"""Hands results to parallel branches one at a time, in the order in which they were stored.

Calls are numbered as they are made, so a replay must make them in the same order. Between two results, the
branch that got the first is given time to make its next call, on the first attempt and on each later one.
"""

import bisect
import itertools
import threading
from collections import deque
from collections.abc import Iterable
from typing import Final

from chamvi_store_db.concurrency import Signal
from chamvi_store_db.worker.runtime import Runtime

_PATIENCE: Final = 0.1
"""The seconds to wait for an earlier stored call, which a deploy may have dropped."""


class Turns:
    def __init__(self, runtime: Runtime, stored: Iterable[int]) -> None:
        self._runtime = runtime
        self._lock = threading.Lock()
        self._expected = deque(stored)
        self._arrived: set[float] = set()
        self._line: list[tuple[float, int, Signal]] = []
        self._arrivals = itertools.count()
        self._events = 0

    def skip(self, index: int) -> None:
        """For a result that needs no turn."""
        if self._expected:
            with self._lock:
                self._pass(index + 1)

    def stir(self) -> None:
        """Says that a branch has moved, so that the others may be about to."""
        with self._lock:
            self._events += 1
            if self._line:
                self._line[0][2].set()

    async def take(self, index: float, *, is_in_doubt: bool = False) -> None:
        """Returns when the result with that index is next. One in doubt waits for other branches to show."""
        signal = Signal()
        place = index, next(self._arrivals), signal
        with self._lock:
            bisect.insort(self._line, place)
            self._arrived.add(index)
        self.stir()
        try:
            while True:
                if self._line[0] is not place:
                    await self._runtime.wait(signal)
                    continue
                events = self._events
                await self._runtime.lull()
                if events == self._events and (is_in_doubt or self._misses_one_before(index)):
                    while events == self._events and await self._runtime.wait(signal, _PATIENCE):
                        pass
                with self._lock:
                    if events == self._events and self._line[0] is place:
                        self._pass(index)
                        return
        finally:
            with self._lock:
                self._line.remove(place)
            self.stir()

    def _misses_one_before(self, index: float) -> bool:
        with self._lock:
            while self._expected and self._expected[0] in self._arrived:
                self._expected.popleft()
            return bool(self._expected) and self._expected[0] < index

    def _pass(self, index: float) -> None:
        while self._expected and self._expected[0] < index:
            self._expected.popleft()
