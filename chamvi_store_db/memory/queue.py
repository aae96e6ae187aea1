"""`queue` in memory."""

from datetime import datetime
from itertools import islice

from chamvi_store_db import limits
from chamvi_store_db.memory.base import locked
from chamvi_store_db.memory.checkpoints import MemoryCheckpointAccess
from chamvi_store_db.memory.expiry import live
from chamvi_store_db.memory.runs import MemoryRunAccess
from chamvi_store_db.records.data import IdempotencyClaim
from chamvi_store_db.repositories.queue import ADVANCED, STARTED, Queue, Turn
from chamvi_store_db.rows.guards import passes
from chamvi_store_db.rows.runs import Row
from chamvi_store_db.transcripts.deltas import Delta


def _is_due(row: Row, now: datetime) -> bool:
    come = passes(row, (("claim_expires_at", "unset or by", now), ("available_at", "unset or by", now)))
    return come and (row["status"] != "waiting" or row["available_at"] is not None)


class MemoryQueue(MemoryRunAccess, MemoryCheckpointAccess, Queue):
    @locked
    def _enqueue(self, row: Row, key: Row, now: datetime) -> IdempotencyClaim | None:
        if self._data.binds_to_unknown_scope(row):
            return None
        if first := live(self._data.keys, key["digest"], now):
            return IdempotencyClaim(False, first["run_id"])
        if created := bool(self._insert(row)):
            self._data.keys[key["digest"]] = key
        return IdempotencyClaim(created, row["id"])

    @locked
    def _claim_next(
        self, owner: str, now: datetime, expires_at: datetime, agents: list[str] | None, limit: int
    ) -> list[Row]:
        due = (
            row
            for row in self._data.runs.candidates(now)
            if (agents is None or row["agent"] in agents)
            and _is_due(row, now)
            and self._may_take_key(row, now)
        )
        taken = []
        for n, row in enumerate(list(islice(due, limit)), 1):
            started = {
                "claim_owner": f"{owner}{n}",
                "claim_expires_at": expires_at,
                "started_at": row["started_at"] or now,
                "updated_at": now,
                "attempts": min(row["attempts"] + 1, limits.INT32),
                "holds_key": row["concurrency_key"] is not None,
            }
            taken.append(self._data.runs.put({**row, **STARTED, **started}))
        return taken

    def _may_take_key(self, row: Row, now: datetime) -> bool:
        if row["concurrency_key"] is None or row["holds_key"] or row["status"] == "queued":
            return True
        rivals = self._data.runs.active_beside(row)
        held = any(other["holds_key"] for other in rivals)
        return not held and row is next(other for other in rivals if _is_due(other, now))

    @locked
    def _record(self, turn: Turn, delta: Delta | None) -> Row | None:
        row = self._get(turn.run_id)
        if row is None or not passes(row, turn.change.guard):
            return None
        row, outcome = {**row, **turn.change.columns}, {"saved": False}
        if turn.checkpoint and delta:
            before = self._data.checkpoints.get(turn.run_id)
            if (written := self._write(turn.checkpoint, delta)) is None:
                return None
            outcome = written
            if before is None or before["step_index"] < turn.checkpoint["step_index"]:
                row |= ADVANCED
        self._data.steps.setdefault(turn.run_id, []).extend(turn.steps)
        return self._data.runs.put(row) | outcome
