"""Lets a task's writes share the commit of the checkpoint that follows them.

LangGraph hands over both in the background, a moment apart. Sent apart, they would take turns at the stream's
lock and each wait for the disk. No call returns before its own entries are committed.
"""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Final

from cachetools import LRUCache

from chamvi_store_db.concurrency import Signal
from chamvi_store_db.integrations.langgraph.draft import Draft

_PATIENCE: Final = 0.003
"""The seconds that writes wait for a checkpoint."""
_MOST_BYTES: Final = 50_000
"""Larger writes gain little, and together could pass the limit of one call."""
_MOST_RIDERS: Final = 100

Store = Callable[[Draft], bool]


@dataclass(eq=False)
class _Rider:
    draft: Draft
    arrived: Signal = field(default_factory=Signal)
    is_stored: bool = False


class Rides:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: dict[Hashable, list[_Rider]] = {}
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

    def drive(self, route: Hashable, draft: Draft, store: Store) -> bool:
        """Stores the draft with those that wait. If that fails, each of them goes by itself."""
        with self._lock:
            riders = self._waiting.pop(route, [])
        is_stored = False
        try:
            is_stored = store(draft.after(rider.draft for rider in riders) if riders else draft)
        finally:
            for rider in riders:
                rider.is_stored = is_stored
                rider.arrived.set()
        return is_stored

    def ride(self, route: Hashable, draft: Draft, store: Store) -> None:
        """For a draft that requires nothing."""
        rider = _Rider(draft)
        with self._lock:
            if fits := draft.size <= _MOST_BYTES and len(self._waiting.get(route, ())) < _MOST_RIDERS:
                self._waiting.setdefault(route, []).append(rider)
        if fits:
            try:
                has_arrived = rider.arrived.wait(_PATIENCE)
            finally:
                was_left = self._withdraw(route, rider)
            if was_left:
                self.drive(route, draft, store)
                return
            while not has_arrived:
                has_arrived = rider.arrived.wait()
        if not rider.is_stored:
            store(draft)

    def _withdraw(self, route: Hashable, rider: _Rider) -> bool:
        with self._lock:
            if rider not in (riders := self._waiting.get(route, [])):
                return False
            riders.remove(rider)
            if not riders:
                del self._waiting[route]
            return True
