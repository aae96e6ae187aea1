"""`idempotency` in memory."""

from datetime import datetime

from chamvi_store_db.memory.base import MemoryRepository, locked
from chamvi_store_db.memory.expiry import live, purge
from chamvi_store_db.records.data import IdempotencyClaim
from chamvi_store_db.repositories.idempotency import Idempotency
from chamvi_store_db.rows.idempotency import KeyRow


class MemoryIdempotencyRepository(MemoryRepository, Idempotency):
    @locked
    def _claim(self, row: KeyRow, now: datetime) -> IdempotencyClaim:
        if first := live(self._data.keys, row["digest"], now):
            return IdempotencyClaim(False, first["run_id"])
        self._data.keys[row["digest"]] = row
        return IdempotencyClaim(True, row["run_id"])

    @locked
    def _purge(self, now: datetime, dry_run: bool) -> int:
        return purge(self._data.keys, now, dry_run)
