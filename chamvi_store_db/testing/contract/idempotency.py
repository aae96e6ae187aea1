"""`idempotency`. Its expiry is tested beside that of `locks`."""

from chamvi_store_db import IdempotencyClaim
from chamvi_store_db.testing.contract.base import Cases
from chamvi_store_db.testing.contract.samples import TTL


class IdempotencyCases(Cases):
    def test_later_callers_of_a_key_get_the_run_of_whoever_holds_it(self) -> None:
        for holder in ("first", "second"):
            assert self.idempotency.claim("scope", "key", holder, TTL) == IdempotencyClaim(True, holder)
            assert self.idempotency.claim("scope", "key", "late", TTL * 9) == IdempotencyClaim(False, holder)
            self.time.advance(TTL)

    def test_a_scope_and_a_key_never_run_together(self) -> None:
        pairs = [("a", "b"), ("b", "a"), ("ab", ""), ("", "ab"), ("a:", "b"), ("a", ":b"), ("A", "b")]
        assert all(self.idempotency.claim(scope, key, "run", TTL).created for scope, key in pairs)
