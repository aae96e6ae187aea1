"""`locks`, and the expiry that they share with claims on runs and idempotency keys."""

from collections.abc import Callable
from dataclasses import replace

import pytest

from chamvi_store_db import Claim, PurgeResult
from chamvi_store_db.testing.contract.base import Cases, each
from chamvi_store_db.testing.contract.samples import START, TICK, TTL

Lease = Callable[[Cases, str], bool]
LEASES: dict[str, Lease] = {
    "claim": lambda c, owner: c.runs.claim("run", owner, TTL),
    "lock": lambda c, owner: c.locks.acquire("key", owner, TTL),
    "idempotency key": lambda c, owner: c.idempotency.claim("scope", "key", owner, TTL).created,
}
RENEWALS: dict[str, tuple[Lease, Lease]] = {
    "claim": (LEASES["claim"], lambda c, owner: c.runs.renew_claim("run", owner, TTL)),
    "lock": (LEASES["lock"], lambda c, owner: c.extra("locks.renew")("key", owner, TTL)),
}


class LockCases(Cases):
    def _is_held_for_one_more_ttl(self, take: Lease) -> None:
        self.time.advance(TTL - TICK)
        assert take(self, "rival") is False
        self.time.advance(TICK)
        assert take(self, "rival") is True

    @each("take", LEASES)
    def test_a_lease_is_live_until_the_instant_of_its_expiry(self, take: Lease) -> None:
        self.add()
        assert take(self, "first") is True
        self._is_held_for_one_more_ttl(take)
        self._is_held_for_one_more_ttl(take)

    @each("take", LEASES)
    def test_a_lease_is_not_reentrant(self, take: Lease) -> None:
        self.add()
        assert [take(self, "first"), take(self, "first")] == [True, False]

    @each("calls", RENEWALS)
    def test_a_renewal_runs_from_now(self, calls: tuple[Lease, Lease]) -> None:
        take, renew = calls
        self.add()
        take(self, "first")
        self.time.advance(TTL - TICK)
        assert renew(self, "first") is True
        self._is_held_for_one_more_ttl(take)

    @each("calls", RENEWALS)
    def test_only_the_unexpired_owner_renews(self, calls: tuple[Lease, Lease]) -> None:
        take, renew = calls
        assert renew(self, "first") is False
        self.add()
        assert renew(self, "first") is False
        take(self, "first")
        self.time.advance(TICK)
        assert renew(self, "second") is False
        self.time.advance(TTL - TICK)
        assert renew(self, "first") is False
        assert take(self, "second") is True
        assert [renew(self, "first"), renew(self, "second")] == [False, True]

    def test_claiming_and_renewing_change_only_the_claim(self) -> None:
        run = self.add(status="completed")
        self.time.advance(TTL)
        assert self.runs.claim("run", "worker", TTL * 2) is True
        assert self.stored() == replace(run, claim=Claim(owner="worker", expires_at=START + TTL * 3))
        assert self.runs.renew_claim("run", "worker", TTL) is True
        assert self.stored() == replace(run, claim=Claim(owner="worker", expires_at=START + TTL * 2))

    def test_an_unknown_run_cannot_be_claimed(self) -> None:
        assert self.runs.claim("run", "worker", TTL) is False
        assert self.runs.find_one("run") is None

    def test_only_its_owner_releases_a_lock(self) -> None:
        self.locks.release("key", "first")
        self.locks.acquire("key", "first", TTL)
        self.locks.acquire("other", "first", TTL)
        self.locks.release("key", "second")
        assert self.locks.acquire("key", "second", TTL) is False
        self.locks.release("key", "first")
        assert [self.locks.acquire(key, "second", TTL) for key in ("key", "other")] == [True, False]

    def _hold_for_one_two_and_three_ttls(self) -> None:
        for n in (1, 2, 3):
            self.locks.acquire(str(n), "worker", TTL * n)
            self.idempotency.claim("scope", str(n), "run", TTL * n)

    @pytest.mark.parametrize("role", ["idempotency", "locks"])
    def test_a_purge_deletes_exactly_what_has_expired(self, role: str) -> None:
        purge = self.extra(f"{role}.purge_expired")
        self._hold_for_one_two_and_three_ttls()
        self.time.advance(TTL - TICK)
        assert purge() == 0
        self.time.advance(TICK)
        assert [purge(), purge(), purge(START + TTL * 2)] == [1, 0, 1]
        assert self.locks.acquire("2", "rival", TTL) is (role == "locks")
        assert self.idempotency.claim("scope", "2", "rival", TTL).created is (role == "idempotency")

    def test_the_store_purges_keys_and_locks_together(self) -> None:
        purge = self.extra("purge_expired")
        self._hold_for_one_two_and_three_ttls()
        self.time.advance(TTL)
        self.locks.acquire("1", "taken over", TTL * 9)
        assert purge() == PurgeResult(idempotency_keys=1, locks=0)
        assert purge(now=START + TTL * 3) == PurgeResult(idempotency_keys=2, locks=2)
        assert self.locks.acquire("1", "rival", TTL) is False
