"""What `idempotency` and `locks` share in memory."""

from datetime import datetime
from typing import Any, TypeVar

from chamvi_store_db.rows.idempotency import KeyRow
from chamvi_store_db.rows.locks import LockRow

R = TypeVar("R", KeyRow, LockRow)


def live(table: dict[Any, R], key: object, now: datetime) -> R | None:
    row = table.get(key)
    return row if row and now < row["expires_at"] else None


def purge(table: dict[Any, R], now: datetime, dry_run: bool) -> int:
    expired = [key for key in table if not live(table, key, now)]
    for key in () if dry_run else expired:
        del table[key]
    return len(expired)
