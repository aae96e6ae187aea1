"""`store.locks`."""

from abc import abstractmethod
from datetime import datetime, timedelta

from chamvi_store_db import limits
from chamvi_store_db.limits import Id
from chamvi_store_db.protocols import LockRepository
from chamvi_store_db.repositories.expiry import Expiring
from chamvi_store_db.rows.locks import LockRow, lock_row


class Locks(Expiring, LockRepository):
    def acquire(self, key: Id, owner: Id, ttl: timedelta) -> bool:
        """Wins if nobody holds the lock, `owner` included."""
        now = self._now()
        return self._acquire(lock_row(key, owner, now, ttl), now)

    def renew(self, key: Id, owner: Id, ttl: timedelta) -> bool:
        """Moves the expiry of `owner`'s live lock to now + `ttl`."""
        now = self._now()
        return self._renew(lock_row(key, owner, now, ttl), now)

    def release(self, key: Id, owner: Id) -> None:
        """Does nothing unless `owner` holds the lock."""
        self._release(limits.lookup(key, "key", limits.KEY), limits.lookup(owner, "owner", limits.NAME))

    @abstractmethod
    def _acquire(self, row: LockRow, now: datetime) -> bool: ...

    @abstractmethod
    def _renew(self, row: LockRow, now: datetime) -> bool: ...

    @abstractmethod
    def _release(self, key: str | None, owner: str | None) -> None: ...
