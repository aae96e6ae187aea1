"""`locks` in memory."""

from datetime import datetime

from chamvi_store_db.memory.base import MemoryRepository, locked
from chamvi_store_db.memory.expiry import live, purge
from chamvi_store_db.repositories.locks import Locks
from chamvi_store_db.rows.locks import LockRow


class MemoryLockRepository(MemoryRepository, Locks):
    @locked
    def _acquire(self, row: LockRow, now: datetime) -> bool:
        if free := not live(self._data.locks, row["key"], now):
            self._data.locks[row["key"]] = row
        return free

    @locked
    def _renew(self, row: LockRow, now: datetime) -> bool:
        held = live(self._data.locks, row["key"], now)
        if own := held is not None and held["owner"] == row["owner"]:
            self._data.locks[row["key"]] = row
        return own

    @locked
    def _release(self, key: str | None, owner: str | None) -> None:
        if (held := self._data.locks.get(key)) and held["owner"] == owner:
            del self._data.locks[key]

    @locked
    def _purge(self, now: datetime, dry_run: bool) -> int:
        return purge(self._data.locks, now, dry_run)
