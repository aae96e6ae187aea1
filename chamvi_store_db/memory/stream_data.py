"""One stream of the memory store."""

from bisect import bisect_left, insort
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial

from chamvi_store_db.memory.undo import UndoLog
from chamvi_store_db.records.streams import StreamEntry


@dataclass
class StreamData:
    """A transaction's copy shares `keys` and `entries`, which can be long. `put` logs its own undoing."""

    run_id: str | None
    written_at: datetime
    writer_id: str | None = None
    writes: int = 0
    keys: list[str] = field(default_factory=list)
    entries: dict[str, StreamEntry] = field(default_factory=dict)

    def put(self, key: str, entry: StreamEntry | None, undo: UndoLog | None) -> None:
        """Stores the entry, or with `None` removes what the key has."""
        old = self.entries.pop(key, None)
        if entry:
            self.entries[key] = entry
            if not old:
                insort(self.keys, key)
        elif old:
            del self.keys[bisect_left(self.keys, key)]
        if undo:
            undo.steps.append(partial(self.put, key, old, None))
