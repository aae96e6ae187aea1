"""`queue` in memory."""

from datetime import datetime
from itertools import islice

from chamvi_store_db import limits
from chamvi_store_db.memory.base import Data, MemoryRepository, locked
from chamvi_store_db.memory.checkpoints import MemoryCheckpointTable
from chamvi_store_db.memory.expiry import live
from chamvi_store_db.memory.runs import MemoryRunTable
from chamvi_store_db.records.data import IdempotencyClaim
from chamvi_store_db.repositories.checkpoints import CheckpointWriter, Written
from chamvi_store_db.repositories.queue import ADVANCED, STARTED, ProgressWrite, Queue, Recorded
from chamvi_store_db.rows.conversation_checks import unknown_scope
from chamvi_store_db.rows.guards import passes
from chamvi_store_db.rows.idempotency import KeyRow
from chamvi_store_db.rows.runs import RunColumns, RunRow, to_progress
from chamvi_store_db.transcripts.deltas import Delta


def _is_due(row: RunRow, now: datetime) -> bool:
    come = passes(row, (("claim_expires_at", "unset or by", now), ("available_at", "unset or by", now)))
    return come and (row["status"] != "waiting" or row["available_at"] is not None)


class MemoryQueue(MemoryRepository, Queue):
    def __init__(self, data: Data) -> None:
        super().__init__(data)
        self._runs = MemoryRunTable(data)
        self._checkpoints = MemoryCheckpointTable(data)
        self._writer = CheckpointWriter(self._checkpoints, self._hints)

    @locked
    def _enqueue(self, row: RunRow, key: KeyRow, now: datetime) -> IdempotencyClaim:
        if self._data.binds_to_unknown_scope(row):
            raise unknown_scope()
        if first := live(self._data.keys, key["digest"], now):
            return IdempotencyClaim(False, first["run_id"])
        if created := self._runs.insert(row):
            self._data.keys[key["digest"]] = key
        return IdempotencyClaim(created, row["id"])

    @locked
    def _claim_next(
        self, owner: str, now: datetime, expires_at: datetime, agents: list[str] | None, limit: int
    ) -> list[RunRow]:
        due = (
            row
            for row in self._data.runs.candidates(now)
            if (agents is None or row["agent"] in agents)
            and _is_due(row, now)
            and self._may_take_key(row, now)
        )
        taken = []
        for n, row in enumerate(list(islice(due, limit)), 1):
            started: RunColumns = {
                "claim_owner": f"{owner}{n}",
                "claim_expires_at": expires_at,
                "started_at": row["started_at"] or now,
                "updated_at": now,
                "attempts": min(row["attempts"] + 1, limits.INT32),
                "holds_key": row["concurrency_key"] is not None,
            }
            taken.append(self._data.runs.put({**row, **STARTED, **started}))
        return taken

    def _may_take_key(self, row: RunRow, now: datetime) -> bool:
        if row["concurrency_key"] is None or row["holds_key"] or row["status"] == "queued":
            return True
        rivals = self._data.runs.active_beside(row)
        held = any(other["holds_key"] for other in rivals)
        return not held and row is next(other for other in rivals if _is_due(other, now))

    @locked
    def _record(self, write: ProgressWrite, delta: Delta | None) -> Recorded | None:
        row = self._runs.get(write.run_id)
        if row is None or not passes(row, write.change.guard):
            return None
        row, written = {**row, **write.change.columns}, Written.IGNORED
        if write.checkpoint and delta:
            before = self._checkpoints.head(write.run_id)
            if (written := self._checkpoints.write(write.checkpoint, delta)) is Written.REFUSED:
                return None
            if before is None or before.step_index < write.checkpoint["step_index"]:
                row = {**row, **ADVANCED}
        self._data.steps.setdefault(write.run_id, []).extend(write.steps)
        return Recorded(to_progress(self._data.runs.put(row)), written is Written.SAVED)
