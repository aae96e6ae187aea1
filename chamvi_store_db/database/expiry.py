"""The statements that `idempotency` and `locks` share."""

from datetime import datetime
from typing import Any, ClassVar, Final

from sqlalchemy import Table, delete, func, select

from chamvi_store_db.database.base import DatabaseRepository
from chamvi_store_db.database.execution.statements import variants
from chamvi_store_db.database.sql import (
    NOW,
    Sql,
    among,
    array_of,
    matches,
    params,
    unindexed,
    upsert,
)
from chamvi_store_db.repositories.expiry import Expiring

_BATCH: Final = 2000


def take_over(table: Table, *where: Sql) -> Any:
    """Inserts the row, or takes over an expired one. Racers queue on the row and test what they find."""
    return upsert(
        table, source=select(*params(table).values()).where(*where), where=table.c.expires_at <= NOW
    )


def live_row(table: Table, key: str) -> list[Sql]:
    return [*matches(table, key), unindexed(table.c.expires_at > NOW)]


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


class DatabaseExpiring(DatabaseRepository, Expiring):
    _table: ClassVar[Table]

    def _purge(self, now: datetime, dry_run: bool) -> int:
        total = 0
        while True:
            purged: int = self._executor.value(_purge(self._table, dry_run), {"now": now})
            total += purged
            if dry_run or purged < _BATCH:
                return total
