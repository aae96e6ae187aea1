"""Lets a task's writes share the commit of the checkpoint that follows them.

LangGraph hands over both in the background, a moment apart. Sent apart, they would take turns at the stream's
lock and each wait for the disk. No call returns before its own entries are committed.
"""

import asyncio
import threading
from collections.abc import Callable, Generator, Hashable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Final

from cachetools import LRUCache

from chamvi_store_db.concurrency import Signal
from chamvi_store_db.integrations.langgraph.draft import Draft

_PATIENCE: Final = 0.003
"""The seconds that writes wait for a checkpoint, in a process that keeps up."""
_TURNS: Final = 10
"""How many turns of a busy event loop a checkpoint may come after its writes."""
_MOST_PATIENCE: Final = 0.5
_MOST_BYTES: Final = 50_000
"""Larger writes gain little, and together could pass the limit of one call."""
_MOST_RIDERS: Final = 100


@dataclass(eq=False, slots=True)
class _Rider:
    draft: Draft
    wake: Callable[[], object]
    is_stored: bool | None = None
    """`None` until a write that held it has ended."""


class Rides:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: dict[Hashable, list[_Rider]] = {}
        self._under_way: set[Hashable] = set()
        self._passed: LRUCache[tuple[str, str], str | None] = LRUCache(1024)
        """For a thread's namespace, the checkpoint whose writes have missed their ride. `None` if all do."""

    def note(self, place: tuple[str, str], parent_id: str | None, *, waits_for_writes: bool) -> None:
        """Says that a checkpoint is leaving. With a `DeltaChannel`, each waits for earlier writes."""
        with self._lock:
            self._passed[place] = None if waits_for_writes else parent_id or ""

    def is_coming(self, place: tuple[str, str], checkpoint_id: str) -> bool:
        with self._lock:
            passed = self._passed.get(place, "")
        return passed is not None and passed < checkpoint_id

    def drive(self, route: Hashable, draft: Draft, store: Callable[[Draft], bool]) -> bool:
        """Stores the draft with those that wait. If that fails, each of them goes by itself."""
        with self._lock:
            riders = self._waiting.pop(route, ())
        self._under_way.add(route)
        is_stored = False
        try:
            is_stored = store(draft.after([rider.draft for rider in riders]) if riders else draft)
        finally:
            self._under_way.discard(route)
            for rider in riders:
                rider.is_stored = is_stored
                with suppress(RuntimeError):  # its loop has closed
                    rider.wake()
        return is_stored

    def ride(self, route: Hashable, draft: Draft) -> bool:
        """Whether a write that came along has stored the draft, which must require nothing."""
        arrived = Signal()
        rider = _Rider(draft, arrived.set)
        with closing(self._waits(route, rider, holds_a_thread=True)) as waits:
            for seconds in waits:
                arrived.wait(seconds)
        return bool(rider.is_stored)

    async def aride(self, route: Hashable, draft: Draft) -> bool:
        loop, woken = asyncio.get_running_loop(), asyncio.Event()
        rider = _Rider(draft, partial(loop.call_soon_threadsafe, woken.set))
        with closing(self._waits(route, rider, holds_a_thread=False)) as waits:
            for seconds in waits:
                woken.clear()
                timer = None if seconds is None else loop.call_later(seconds, woken.set)
                await woken.wait()
                if timer:
                    timer.cancel()
        return bool(rider.is_stored)

    def _waits(
        self, route: Hashable, rider: _Rider, *, holds_a_thread: bool
    ) -> Generator[float | None, None, None]:
        """The longest time of each wait for the rider to be woken.

        A checkpoint is late if this process is, or if the write before it is still under way. A thread does
        not wait for that, since LangGraph may need the thread for a node.
        """
        with self._lock:
            if rider.draft.size > _MOST_BYTES or len(self._waiting.get(route, ())) >= _MOST_RIDERS:
                return
            self._waiting.setdefault(route, []).append(rider)
        try:
            began = monotonic()
            yield _PATIENCE
            waited = monotonic() - began
            is_late = waited > 2 * _PATIENCE or route in self._under_way
            if is_late and rider.is_stored is None and not holds_a_thread:
                yield min(_TURNS * waited, _MOST_PATIENCE)
        finally:
            was_left = rider.is_stored is None and self._withdraw(route, rider)
        while not was_left and rider.is_stored is None:
            yield None

    def _withdraw(self, route: Hashable, rider: _Rider) -> bool:
        with self._lock:
            if rider not in (riders := self._waiting.get(route, [])):
                return False
            riders.remove(rider)
            if not riders:
                del self._waiting[route]
            return True
