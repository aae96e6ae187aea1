"""What a saver remembers of the threads that it has lately read or written.

It is never trusted: each write requires the stored entries that it builds on.
"""

import threading
from dataclasses import dataclass, field
from typing import Final

from cachetools import LRUCache

from chamvi_store_db.integrations.langgraph.items import Items
from chamvi_store_db.integrations.langgraph.layout import Saved

_MOST_BYTES: Final = 64 * 2**20
_OBJECT_BYTES: Final = 48
_CHANNEL_BYTES: Final = 1000


@dataclass
class Head:
    """A checkpoint, and those of its lists whose items this process holds."""

    saved: Saved
    lists: dict[str, Items] = field(default_factory=dict)

    @property
    def weight(self) -> int:
        saved = self.saved
        own = len(saved.checkpoint[1]) + len(saved.metadata[1]) + _CHANNEL_BYTES * (1 + len(saved.values))
        return own + sum(items.size + _OBJECT_BYTES * items.objects for items in self.lists.values())


class Recent:
    """For each namespace, the last head that was written and the last that was read.

    They are apart, so that a look at a thread does not displace what its running graph holds.
    """

    def __init__(self) -> None:
        self._heads: LRUCache[tuple[str, str, bool], Head] = LRUCache(_MOST_BYTES, lambda head: head.weight)
        self._lock = threading.Lock()

    def keep(self, thread_id: str, head: Head, *, was_read: bool) -> None:
        if head.weight <= _MOST_BYTES:
            with self._lock:
                self._heads[thread_id, head.saved.namespace, was_read] = head

    def last_written(self, thread_id: str, namespace: str) -> Saved | None:
        with self._lock:
            head = self._heads.get((thread_id, namespace, False))
        return head.saved if head else None

    def take(self, thread_id: str, namespace: str) -> list[Head]:
        """They are the caller's alone, who may extend their lists."""
        with self._lock:
            heads = [self._heads.pop((thread_id, namespace, was_read), None) for was_read in (False, True)]
        return [head for head in heads if head]

    def forget(self, thread_id: str) -> None:
        with self._lock:
            for key in [key for key in self._heads if key[0] == thread_id]:
                del self._heads[key]
