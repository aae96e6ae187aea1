"""Hands results to parallel branches one at a time, in the order in which they were stored.

Calls are numbered as they are made, so a replay must make them in the same order. Between two results, the
branch that got the first is given time to make its next call, on the first attempt and on each later one.
"""

import bisect
import itertools
import math
import threading
from collections import deque
from typing import Final

from chamvi_store_db.concurrency import Signal
from chamvi_store_db.worker.runtime import Runtime, branch

_PATIENCE: Final = 0.1
"""The seconds to wait for an earlier stored call, which a deploy may have dropped."""


class Turns:
    def __init__(self, runtime: Runtime, expected: deque[int]) -> None:
        self._runtime = runtime
        self._lock = threading.Lock()
        self._expected = expected
        self._arrived: set[float] = set()
        self._line: list[tuple[float, int, Signal]] = []
        self._arrivals = itertools.count()
        self._events = 0
        self._receiver: object = None
        """The thread that got the last result. Never a task, which may start others before its next call."""
        self._is_back = False
        """Whether that thread has made its next call, so that there is nothing to wait for."""
        self._has_paused = False

    def skip(self, index: int) -> None:
        """For a result that needs no turn."""
        if self._expected:
            with self._lock:
                self._pass(index + 1)

    def note_call(self, caller: object) -> None:
        with self._lock:
            self._is_back |= caller is self._receiver
        self._stir()

    async def take(self, index: float, *, is_in_doubt: bool = False) -> None:
        """Returns when the result with that index is next. One in doubt waits for other branches to show."""
        signal = Signal()
        place = index, next(self._arrivals), signal
        with self._lock:
            bisect.insort(self._line, place)
            self._arrived.add(index)
        self._stir()
        try:
            while True:
                if self._line[0] is not place:
                    await self._runtime.wait(signal)
                    continue
                events = self._events
                while events == self._events and self._needs_lull(index) and await self._runtime.lull(signal):
                    pass
                if events == self._events and (is_in_doubt or self._misses_one_before(index)):
                    while events == self._events and await self._runtime.wait(signal, _PATIENCE):
                        pass
                with self._lock:
                    if events == self._events and self._line[0] is place:
                        self._pass(index)
                        self._receiver, self._is_back = None if self._runtime.is_async else branch(), False
                        self._has_paused |= index == math.inf
                        return
        finally:
            with self._lock:
                self._line.remove(place)
            self._stir()

    def _stir(self) -> None:
        """Says that a branch has moved, so that the others may be about to."""
        with self._lock:
            self._events += 1
            if self._line:
                self._line[0][2].set()

    def _needs_lull(self, index: float) -> bool:
        return not self._has_paused and (index == math.inf or not self._is_back)

    def _misses_one_before(self, index: float) -> bool:
        with self._lock:
            while self._expected and self._expected[0] in self._arrived:
                self._expected.popleft()
            return bool(self._expected) and self._expected[0] < index

    def _pass(self, index: float) -> None:
        while self._expected and self._expected[0] < index:
            self._expected.popleft()
