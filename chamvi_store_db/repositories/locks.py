"""`store.idempotency` and `store.locks`. A key or lock is live while `now < expires_at`."""

from abc import abstractmethod
from datetime import datetime, timedelta

from chamvi_store_db import limits
from chamvi_store_db.protocols import IdempotencyRepository, LockRepository
from chamvi_store_db.records.runs import IdempotencyClaim
from chamvi_store_db.repositories.base import Role
from chamvi_store_db.rows import runs as rows
from chamvi_store_db.rows.runs import Row


class Expiring(Role):
    def purge_expired(self, now: datetime | None = None, *, dry_run: bool = False) -> int:
        """Deletes what has expired by `now`, or by the clock, in short batches. Returns how many."""
        return self._purge(self._now() if now is None else limits.moment(now, "now"), dry_run)

    @abstractmethod
    def _purge(self, now: datetime, dry_run: bool) -> int: ...


class Idempotency(Expiring, IdempotencyRepository):
    def claim(self, scope: str, key: str, run_id: str, ttl: timedelta) -> IdempotencyClaim:
        """The first caller creates the key. Until it expires, the others get that caller's run id."""
        now = self._now()
        return self._claim(rows.key_row(scope, key, run_id, now, ttl), now)

    @abstractmethod
    def _claim(self, row: Row, now: datetime) -> IdempotencyClaim: ...


def _lock(key: object, owner: object, now: datetime, ttl: object) -> Row:
    return {
        "key": limits.text(key, "key", limits.KEY),
        "owner": limits.text(owner, "owner", limits.NAME),
        "expires_at": limits.deadline(now, ttl, "ttl"),
    }


class Locks(Expiring, LockRepository):
    def acquire(self, key: str, owner: str, ttl: timedelta) -> bool:
        """Wins if nobody holds the lock, `owner` included."""
        now = self._now()
        return self._acquire(_lock(key, owner, now, ttl), now)

    def renew(self, key: str, owner: str, ttl: timedelta) -> bool:
        """Moves the expiry of `owner`'s live lock to now + `ttl`."""
        now = self._now()
        return self._renew(_lock(key, owner, now, ttl), now)

    def release(self, key: str, owner: str) -> None:
        """Does nothing unless `owner` holds the lock."""
        self._release(limits.lookup(key, "key", limits.KEY), limits.lookup(owner, "owner", limits.NAME))

    @abstractmethod
    def _acquire(self, row: Row, now: datetime) -> bool: ...

    @abstractmethod
    def _renew(self, row: Row, now: datetime) -> bool: ...

    @abstractmethod
    def _release(self, key: str | None, owner: str | None) -> None: ...
