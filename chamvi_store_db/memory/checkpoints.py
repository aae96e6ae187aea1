"""`checkpoints` in memory."""

from chamvi_store_db.memory.base import Data, HoldsData, MemoryRepository, locked
from chamvi_store_db.repositories.checkpoints import (
    Checkpoints,
    CheckpointTable,
    CheckpointWriter,
    StoredCheckpoint,
    Written,
)
from chamvi_store_db.rows.checkpoints import CheckpointRow
from chamvi_store_db.transcripts.deltas import Delta, Head


class MemoryCheckpointTable(HoldsData, CheckpointTable):
    @locked
    def get(self, run_id: str | None) -> StoredCheckpoint | None:
        return self._data.checkpoints.get(run_id)

    def head(self, run_id: str) -> Head | None:
        stored = self.get(run_id)
        return None if stored is None else stored.head

    @locked
    def knows_scope(self, scope_id: str) -> bool:
        return self._data.live_chat(scope_id) is not None

    @locked
    def write(self, row: CheckpointRow, delta: Delta) -> Written:
        run_id, stored = row["run_id"], self.get(row["run_id"])
        if run_id not in self._data.runs.rows or self._data.binds_to_unknown_scope(row):
            return Written.REFUSED
        if delta.base and delta.base != self.head(run_id):
            return Written.REFUSED
        if stored and stored.head.step_index > row["step_index"]:
            return Written.IGNORED
        chunks = [*(stored.chunks if stored and delta.base else ()), delta.messages]
        epoch = 0 if stored is None else stored.epoch + (delta.base is None)
        self._data.checkpoints[run_id] = StoredCheckpoint(row, delta.hint.head, chunks, epoch)
        return Written.SAVED


class MemoryCheckpointRepository(MemoryRepository, Checkpoints):
    def __init__(self, data: Data) -> None:
        super().__init__(data)
        self._table = MemoryCheckpointTable(data)
        self._writer = CheckpointWriter(self._table, self._hints)
