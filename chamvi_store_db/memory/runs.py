"""`runs`, `steps` and `checkpoints` in memory."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import islice
from operator import itemgetter

from chamvi_store_db.memory.base import MemoryRole, locked
from chamvi_store_db.repositories.checkpoints import CheckpointAccess, Checkpoints
from chamvi_store_db.repositories.runs import RunAccess, RunQuery, Runs
from chamvi_store_db.repositories.steps import Steps
from chamvi_store_db.rows.guards import Change, passes
from chamvi_store_db.rows.runs import Row
from chamvi_store_db.transcripts.deltas import Delta, Head


class MemoryRunAccess(MemoryRole, RunAccess):
    @locked
    def _insert(self, row: Row) -> bool | None:
        if self._data.binds_to_unknown_scope(row):
            return None
        if row["id"] in self._data.runs.rows:
            return False
        self._data.runs.put({**row, "holds_key": False})
        return True

    @locked
    def _get(self, id: str | None) -> Row | None:
        return self._data.runs.rows.get(id)

    @locked
    def _change(self, id: str | None, change: Change, *, whole: bool = True) -> Row | None:
        row = self._get(id)
        if row is None or not passes(row, change.guard) or self._data.binds_to_unknown_scope(change.columns):
            return None
        changed = {**row, **change.columns}
        if change.branch:
            changed |= change.branch.then if passes(row, change.branch.when) else change.branch.otherwise
        return self._data.runs.put(changed)


class MemoryRunRepository(MemoryRunAccess, Runs):
    @locked
    def _list(self, query: RunQuery) -> list[Row]:
        return list(islice(self._matches(query), query.limit))

    @locked
    def _page(self, query: RunQuery) -> tuple[list[Row], int]:
        found = list(self._matches(query))
        return found[query.offset :][: query.limit], len(found)

    def _matches(self, query: RunQuery) -> Iterator[Row]:
        rows, order = self._data.runs.rows, self._data.runs.by_age
        if query.descending:
            places = range((bisect_left(order, query.after) if query.after else len(order)) - 1, -1, -1)
        else:
            places = range(bisect_right(order, query.after) if query.after else 0, len(order))
        if None not in query.equal.values():
            wanted = query.equal.items()
            found = (rows[order[place][1]] for place in places)
            yield from (row for row in found if row["status"] in query.statuses and wanted <= row.items())


class MemoryStepRepository(MemoryRole, Steps):
    @locked
    def _insert(self, row: Row) -> bool:
        if known := row["run_id"] in self._data.runs.rows:
            self._data.steps.setdefault(row["run_id"], []).append(row)
        return known

    @locked
    def _list(self, run_id: str | None) -> list[Row]:
        return sorted(self._data.steps.get(run_id, ()), key=itemgetter("step_index"))


class MemoryCheckpointAccess(MemoryRole, CheckpointAccess):
    @locked
    def _knows_scope(self, scope_id: str) -> bool:
        return self._data.live_chat(scope_id) is not None

    @locked
    def _head(self, run_id: str) -> Head | None:
        row = self._data.checkpoints.get(run_id)
        return None if row is None else Head.of(row)

    @locked
    def _write(self, row: Row, delta: Delta) -> Row | None:
        run_id, stored = row["run_id"], self._data.checkpoints.get(row["run_id"])
        if run_id not in self._data.runs.rows or self._data.binds_to_unknown_scope(row):
            return None
        if delta.base and delta.base != self._head(run_id):
            return None
        if stored and stored["step_index"] > row["step_index"]:
            return {"saved": False}
        chunks = [*(stored["chunks"] if stored and delta.base else ()), delta.messages]
        self._data.checkpoints[run_id] = {**row, **delta.hint.head._asdict(), "chunks": chunks}
        return {"saved": True}


class MemoryCheckpointRepository(MemoryCheckpointAccess, Checkpoints):
    @locked
    def _get(self, run_id: str | None) -> Row | None:
        return self._data.checkpoints.get(run_id)
