"""`idempotency` and `locks` on PostgreSQL."""

from datetime import datetime
from typing import Any, ClassVar, Final

from sqlalchemy import CTE, Table, delete, false, func, select, true, union_all, update

from chamvi_store_db.database.base import DatabaseRole
from chamvi_store_db.database.sql import (
    KEYS,
    LOCKS,
    NOW,
    Sql,
    among,
    array_of,
    matches,
    params,
    unindexed,
    upsert,
    variants,
    write,
)
from chamvi_store_db.records.runs import IdempotencyClaim
from chamvi_store_db.repositories.locks import Expiring, Idempotency, Locks
from chamvi_store_db.rows.runs import Row

_BATCH: Final = 2000


def _take(table: Table, *where: Sql) -> Any:
    """Inserts the row, or takes over an expired one. Racers queue on the row and test what they find."""
    return upsert(
        table, source=select(*params(table).values()).where(*where), where=table.c.expires_at <= NOW
    )


def _live(table: Table, key: str) -> list[Sql]:
    return [*matches(table, key), unindexed(table.c.expires_at > NOW)]


def claim_key(*where: Sql) -> tuple[CTE, CTE]:
    """The run id of the live key, and that of the key just won. A refusal locks and writes nothing.

    Neither has a row if the winner committed after this statement's snapshot. Then run it again: by
    that time the key is visible, or it has been purged and can be won.
    """
    live = select(KEYS.c.run_id).where(*_live(KEYS, "digest")).cte("live")
    return live, _take(KEYS, ~select(live).exists(), *where).returning(KEYS.c.run_id).cte("won")


def _claim() -> Any:
    live, won = claim_key()
    return union_all(select(true().label("created"), won.c.run_id), select(false(), live.c.run_id))


@variants()
def _purge(table: Table, dry_run: bool) -> Any:
    (key,), expired = table.primary_key, table.c.expires_at <= NOW
    if dry_run:
        return select(func.count().label("count")).where(expired)
    # The lock tests the expiry again, and passes over a row that is being taken over.
    batch = (
        select(key)
        .where(expired)
        .order_by(table.c.expires_at)
        .limit(_BATCH)
        .with_for_update(skip_locked=True)
    )
    gone = delete(table).where(among(key, array_of(batch.correlate(None)))).returning(key).cte("gone")
    return select(func.count().label("count")).select_from(gone)


_CLAIM = write(_claim)
_ACQUIRE = write(
    lambda: _take(LOCKS, ~select(LOCKS.c.key).where(*_live(LOCKS, "key")).exists()).returning(LOCKS.c.key)
)
_RENEW = write(
    lambda: (
        update(LOCKS)
        .where(*_live(LOCKS, "key"), *matches(LOCKS, "owner"))
        .values(params(LOCKS, ["expires_at"]))
        .returning(LOCKS.c.key)
    )
)
_RELEASE = write(lambda: delete(LOCKS).where(*matches(LOCKS, "key", "owner")))


class _DatabaseExpiring(DatabaseRole, Expiring):
    _table: ClassVar[Table]

    def _purge(self, now: datetime, dry_run: bool) -> int:
        total = 0
        while True:
            purged: int = self._db.value(_purge(self._table, dry_run), {"now": now})
            total += purged
            if dry_run or purged < _BATCH:
                return total


class DatabaseIdempotencyRepository(_DatabaseExpiring, Idempotency):
    _table = KEYS

    def _claim(self, row: Row, now: datetime) -> IdempotencyClaim:
        while not (found := self._db.run(_CLAIM, {**row, "now": now})):
            pass
        return IdempotencyClaim(*found[0])


class DatabaseLockRepository(_DatabaseExpiring, Locks):
    _table = LOCKS

    def _acquire(self, row: Row, now: datetime) -> bool:
        return bool(self._db.run(_ACQUIRE, {**row, "now": now}))

    def _renew(self, row: Row, now: datetime) -> bool:
        return bool(self._db.run(_RENEW, {**row, "now": now}))

    def _release(self, key: str | None, owner: str | None) -> None:
        self._db.run(_RELEASE, {"key": key, "owner": owner})
