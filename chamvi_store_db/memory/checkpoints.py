"""`checkpoints` in memory."""

from chamvi_store_db.memory.base import MemoryRole, locked
from chamvi_store_db.repositories.checkpoints import CheckpointAccess, Checkpoints
from chamvi_store_db.rows.runs import Row
from chamvi_store_db.transcripts.deltas import Delta, Head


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
