"""`idempotency` on PostgreSQL."""

from datetime import datetime
from typing import Any

from sqlalchemy import CTE, false, select, true, union_all

from chamvi_store_db.database.execution.statements import write
from chamvi_store_db.database.expiry import DatabaseExpiring, live_row, take_over
from chamvi_store_db.database.sql import (
    KEYS,
    Sql,
)
from chamvi_store_db.records.data import IdempotencyClaim
from chamvi_store_db.repositories.idempotency import Idempotency
from chamvi_store_db.rows.idempotency import KeyRow


def claim_key(*where: Sql) -> tuple[CTE, CTE]:
    """The run id of the live key, and that of the key just won. A refusal locks and writes nothing.

    Neither has a row if the winner committed after this statement's snapshot. Then run it again: by
    that time the key is visible, or it has been purged and can be won.
    """
    live = select(KEYS.c.run_id).where(*live_row(KEYS, "digest")).cte("live").prefix_with("MATERIALIZED")
    return live, take_over(KEYS, ~select(live).exists(), *where).returning(KEYS.c.run_id).cte("won")


def _claim() -> Any:
    live, won = claim_key()
    return union_all(select(true().label("created"), won.c.run_id), select(false(), live.c.run_id))


_CLAIM = write(_claim)


class DatabaseIdempotencyRepository(DatabaseExpiring, Idempotency):
    _table = KEYS

    def _claim(self, row: KeyRow, now: datetime) -> IdempotencyClaim:
        while not (found := self._executor.run(_CLAIM, {**row, "now": now})):
            pass
        return IdempotencyClaim(*found[0])
