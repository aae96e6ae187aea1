"""What `idempotency` and `locks` share. A key or lock is live while `now < expires_at`."""

from abc import abstractmethod
from datetime import datetime

from chamvi_store_db import limits
from chamvi_store_db.repositories.base import Repository


class Expiring(Repository):
    def purge_expired(self, now: datetime | None = None, *, dry_run: bool = False) -> int:
        """Deletes what has expired by `now`, or by the clock, in short batches. Returns how many."""
        return self._purge(self._now() if now is None else limits.moment(now, "now"), dry_run)

    @abstractmethod
    def _purge(self, now: datetime, dry_run: bool) -> int: ...
