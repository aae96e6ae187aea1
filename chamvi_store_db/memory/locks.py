"""`idempotency` and `locks` in memory."""

from datetime import datetime
from typing import Any

from chamvi_store_db.memory.base import MemoryRole, locked
from chamvi_store_db.records.runs import IdempotencyClaim
from chamvi_store_db.repositories.locks import Idempotency, Locks
from chamvi_store_db.rows.runs import Row


def live(table: dict[Any, Row], key: object, now: datetime) -> Row | None:
    row = table.get(key)
    return row if row and now < row["expires_at"] else None


def _purge(table: dict[Any, Row], now: datetime, dry_run: bool) -> int:
    expired = [key for key in table if not live(table, key, now)]
    for key in () if dry_run else expired:
        del table[key]
    return len(expired)


class MemoryIdempotencyRepository(MemoryRole, Idempotency):
    @locked
    def _claim(self, row: Row, now: datetime) -> IdempotencyClaim:
        if first := live(self._data.keys, row["digest"], now):
            return IdempotencyClaim(False, first["run_id"])
        self._data.keys[row["digest"]] = row
        return IdempotencyClaim(True, row["run_id"])

    @locked
    def _purge(self, now: datetime, dry_run: bool) -> int:
        return _purge(self._data.keys, now, dry_run)


class MemoryLockRepository(MemoryRole, Locks):
    @locked
    def _acquire(self, row: Row, now: datetime) -> bool:
        if free := not live(self._data.locks, row["key"], now):
            self._data.locks[row["key"]] = row
        return free

    @locked
    def _renew(self, row: Row, now: datetime) -> bool:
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
        return _purge(self._data.locks, now, dry_run)
