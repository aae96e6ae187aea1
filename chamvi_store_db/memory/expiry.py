"""What `idempotency` and `locks` share in memory."""

from datetime import datetime
from typing import Any

from chamvi_store_db.rows.runs import Row


def live(table: dict[Any, Row], key: object, now: datetime) -> Row | None:
    row = table.get(key)
    return row if row and now < row["expires_at"] else None


def purge(table: dict[Any, Row], now: datetime, dry_run: bool) -> int:
    expired = [key for key in table if not live(table, key, now)]
    for key in () if dry_run else expired:
        del table[key]
    return len(expired)
