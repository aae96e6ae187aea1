"""The memory store's runs, with the orders that listing and the queue read them in."""

from bisect import bisect_left, insort
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from chamvi_store_db.memory.undo import UndoLog
from chamvi_store_db.records.runs import TERMINAL
from chamvi_store_db.rows.runs import RunRow

Entry = tuple[Any, ...]
"""What a run sorts by, and last of all its id."""


class Lane(NamedTuple):
    agent: str
    priority: int
    timed: bool


def _due_at(row: RunRow) -> datetime | None:
    """As `RunModel.due_at`."""
    blocked = row["concurrency_key"] is not None and row["key_place"] != "first"
    if blocked or row["status"] in TERMINAL or (row["status"] == "waiting" and not row["available_at"]):
        return None
    lease = min(filter(None, (row["claim_floor"], row["claim_expires_at"])), default=None)
    return max(filter(None, (row["available_at"], lease)), default=row["ready_at"])


class RunIndex:
    """Rows are replaced and never changed, so one can be decoded after the lock is gone."""

    def __init__(self) -> None:
        self.rows: dict[str | None, RunRow] = {}
        self.undo: UndoLog | None = None
        self._orders: dict[str, dict[Any, list[Entry]]] = {
            name: {} for name in ("age", "due", "line", "later", "running", "children")
        }

    def put(self, row: RunRow) -> RunRow:
        self._log(row["id"])
        self._set(row["id"], row)
        return row

    def remove(self, id: str) -> None:
        self._log(id)
        self._set(id, None)

    def by_age(self) -> list[Entry]:
        return self._orders["age"].get(None, [])

    def lanes(self) -> dict[Lane, list[Entry]]:
        """The (`due_at`, `arrival`, id) of each run that has a `due_at`."""
        return self._orders["due"]

    def later(self) -> list[Entry]:
        """The (`available_at`, id) of each run whose `key_place` is "later"."""
        return self._orders["later"].get(None, [])

    def front_of_line(self, agent: str, key: str | None, place: str) -> RunRow | None:
        """Of the key's runs in that place, the active one that arrived first, or else the queued one."""
        line = self._orders["line"].get((agent, key, place))
        return self.rows[line[0][-1]] if line else None

    def running(self, agent: str) -> list[RunRow]:
        return [self.rows[id] for (id,) in self._orders["running"].get(agent, ())]

    def descendants(self, ids: list[str]) -> list[str]:
        """Those runs, then all below them of kind "child"."""
        found, seen = list(ids), set(ids)
        for parent in found:  # which grows meanwhile
            new = [id for (id,) in self._orders["children"].get(parent, ()) if id not in seen]
            found += new
            seen.update(new)
        return found

    def _log(self, id: str) -> None:
        if self.undo:
            self.undo.steps.append(partial(self._set, id, self.rows.get(id)))

    def _set(self, id: str, row: RunRow | None) -> None:
        before, after = _entries(self.rows.get(id)), _entries(row)
        for order, group, entry in before - after:
            entries = self._orders[order][group]
            del entries[bisect_left(entries, entry)]
            if not entries:
                del self._orders[order][group]
        for order, group, entry in after - before:
            insort(self._orders[order].setdefault(group, []), entry)
        if row is None:
            del self.rows[id]
        else:
            self.rows[id] = row


def _entries(row: RunRow | None) -> set[tuple[str, Any, Entry]]:
    """Each order that the run is in, its group there, and its entry."""
    if row is None:
        return set()
    id, agent, place = row["id"], row["agent"], row["key_place"]
    entries: set[tuple[str, Any, Entry]] = {("age", None, (row["created_at"], id))}
    if due_at := _due_at(row):
        timed = row["available_at"] is not None or row["claim_owner"] is not None
        entries.add(("due", Lane(agent, row["priority"], timed), (due_at, row["arrival"], id)))
    if place == "later":
        entries.add(("later", None, (row["available_at"], id)))
    elif place:
        entries.add(("line", (agent, row["concurrency_key"], place), (*line_order(row), id)))
    if row["status"] == "running":
        entries.add(("running", agent, (id,)))
    if row["is_child"]:
        entries.add(("children", row["parent_id"], (id,)))
    return entries


def line_order(row: RunRow) -> tuple[bool, int]:
    return row["status"] == "queued", row["arrival"]
