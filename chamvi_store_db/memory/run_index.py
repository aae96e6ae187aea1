"""The memory store's runs, with the orders that listing and the queue read them in."""

import heapq
from bisect import bisect_left, insort
from collections.abc import Iterator
from datetime import datetime
from functools import partial
from itertools import takewhile
from operator import itemgetter
from typing import Any

from chamvi_store_db.memory.undo import UndoLog
from chamvi_store_db.records.runs import UNFINISHED
from chamvi_store_db.rows.runs import RunRow

Entry = tuple[Any, ...]
_ordering = itemgetter("agent", "status", "concurrency_key", "created_at", "available_at")


def _due_order(row: RunRow) -> tuple[datetime, str]:
    return row["available_at"] or row["created_at"], row["id"]


def _place(entries: list[Entry], entry: Entry, present: bool) -> None:
    if present:
        insort(entries, entry)
    else:
        del entries[bisect_left(entries, entry)]


class RunIndex:
    """Rows are replaced and never changed, so one can be decoded after the lock is gone."""

    def __init__(self) -> None:
        self.rows: dict[str | None, RunRow] = {}
        self.by_age: list[Entry] = []
        self._ready: list[Entry] = []
        self._timed: list[Entry] = []
        self._lines: dict[tuple[str, str | None], list[Entry]] = {}
        self.undo: UndoLog | None = None

    def put(self, row: RunRow) -> RunRow:
        self._log(row["id"])
        self._set(row["id"], row)
        return row

    def remove(self, id: str) -> None:
        self._log(id)
        self._set(id, None)

    def _log(self, id: str) -> None:
        if self.undo:
            self.undo.steps.append(partial(self._set, id, self.rows.get(id)))

    def _set(self, id: str, row: RunRow | None) -> None:
        old = self.rows.get(id)
        reorder = not (old and row) or _ordering(old) != _ordering(row)
        if old and reorder:
            self._index(old, present=False)
        if row is None:
            del self.rows[id]
            return
        self.rows[id] = row
        if reorder:
            self._index(row, present=True)

    def candidates(self, now: datetime) -> Iterator[RunRow]:
        """The runs whose time has come, longest due first. Of a line, only the first can be queued."""
        timed = takewhile(lambda entry: entry[0] <= now, self._timed)
        return (self.rows[id] for _, id in heapq.merge(self._ready, timed))

    def active_beside(self, row: RunRow) -> list[RunRow]:
        """The active runs with this run's concurrency key, oldest first."""
        line = self._lines[row["agent"], row["concurrency_key"]]
        return [self.rows[id] for _, _, id in takewhile(lambda entry: not entry[0], line)]

    def _index(self, row: RunRow, *, present: bool) -> None:
        _place(self.by_age, (row["created_at"], row["id"]), present)
        if row["status"] not in UNFINISHED:
            return
        queued, key = row["status"] == "queued", (row["agent"], row["concurrency_key"])
        if key[1] is None or not queued:
            self._offer(row, present)
        if key[1] is not None:
            line = self._lines.setdefault(key, [])
            self._offer_first(line, present=False)
            _place(line, (queued, row["created_at"], row["id"]), present)
            self._offer_first(line, present=True)
            if not line:
                del self._lines[key]

    def _offer_first(self, line: list[Entry], *, present: bool) -> None:
        if line and line[0][0]:
            self._offer(self.rows[line[0][2]], present)

    def _offer(self, row: RunRow, present: bool) -> None:
        if row["available_at"] is not None:
            _place(self._timed, _due_order(row), present)
        elif row["status"] != "waiting":
            _place(self._ready, _due_order(row), present)
