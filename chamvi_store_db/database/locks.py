"""`locks` on PostgreSQL."""

from datetime import datetime

from sqlalchemy import delete, select, update

from chamvi_store_db.database.execution.statements import write
from chamvi_store_db.database.expiry import DatabaseExpiring, live_row, take_over
from chamvi_store_db.database.sql import (
    LOCKS,
    matches,
    params,
)
from chamvi_store_db.repositories.locks import Locks
from chamvi_store_db.rows.locks import LockRow

_ACQUIRE = write(
    lambda: take_over(LOCKS, ~select(LOCKS.c.key).where(*live_row(LOCKS, "key")).exists()).returning(
        LOCKS.c.key
    )
)
_RENEW = write(
    lambda: (
        update(LOCKS)
        .where(*live_row(LOCKS, "key"), *matches(LOCKS, "owner"))
        .values(params(LOCKS, ["expires_at"]))
        .returning(LOCKS.c.key)
    )
)
_RELEASE = write(lambda: delete(LOCKS).where(*matches(LOCKS, "key", "owner")))


class DatabaseLockRepository(DatabaseExpiring, Locks):
    _table = LOCKS

    def _acquire(self, row: LockRow, now: datetime) -> bool:
        return bool(self._executor.run(_ACQUIRE, {**row, "now": now}))

    def _renew(self, row: LockRow, now: datetime) -> bool:
        return bool(self._executor.run(_RENEW, {**row, "now": now}))

    def _release(self, key: str | None, owner: str | None) -> None:
        self._executor.run(_RELEASE, {"key": key, "owner": owner})
