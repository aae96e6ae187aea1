"""`store.idempotency`."""

from abc import abstractmethod
from datetime import datetime, timedelta

from chamvi_store_db.limits import Id
from chamvi_store_db.protocols import IdempotencyRepository
from chamvi_store_db.records.data import IdempotencyClaim
from chamvi_store_db.repositories.expiry import Expiring
from chamvi_store_db.rows.idempotency import KeyRow, key_row


class Idempotency(Expiring, IdempotencyRepository):
    def claim(self, scope: Id, key: Id, run_id: Id, ttl: timedelta) -> IdempotencyClaim:
        """The first caller creates the key. Until it expires, the others get that caller's run id."""
        now = self._now()
        return self._claim(key_row(scope, key, run_id, now, ttl), now)

    @abstractmethod
    def _claim(self, row: KeyRow, now: datetime) -> IdempotencyClaim: ...
