"""The limits on identifiers, durations and integers."""

from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from random import Random
from typing import Any

import pytest

from chamvi_store_db import Claim, Document, IdempotencyClaim, RunStatus, StateEntry, ValidationError
from chamvi_store_db.testing.contract.base import Cases, each
from chamvi_store_db.testing.contract.ids import IdCases
from chamvi_store_db.testing.contract.samples import (
    AGENT,
    TICK,
    TTL,
    at,
    make_artifact,
    make_checkpoint,
    make_revision,
    make_run,
    make_step,
    make_wait,
)

Write = Callable[[Cases, Any], object]


def _run(field: str, wrap: Callable[[Any], object] = lambda value: value) -> Write:
    return lambda c, v: c.runs.insert(replace(make_run("new"), **{field: wrap(v)}))  # type: ignore[arg-type]


def _update(field: str, wrap: Callable[[Any], Any] = lambda value: value) -> Write:
    return lambda c, v: c.runs.update("run", **{field: wrap(v)})


def _artifact(field: str) -> Write:
    return lambda c, v: c.artifacts.save(make_artifact(**{field: v}), b"")


def _claim(owner: str) -> Claim:
    return Claim(owner=owner, expires_at=at(9))


TEXTS: dict[str, tuple[int, Write]] = {
    "run id": (128, _run("id")),
    "run agent": (64, _run("agent")),
    "run concurrency_key": (255, _run("concurrency_key")),
    "run address": (255, _run("address")),
    "run owner": (255, _run("claim", _claim)),
    "run approval_id": (255, _run("waiting", make_wait)),
    "updated agent": (64, _update("agent")),
    "updated concurrency_key": (255, _update("concurrency_key")),
    "updated address": (255, _update("address")),
    "updated owner": (255, _update("claim", _claim)),
    "updated approval_id": (255, _update("waiting", make_wait)),
    "claim owner": (255, lambda c, v: c.runs.claim("run", v, TTL)),
    "step name": (255, lambda c, v: c.steps.insert(make_step(name=v))),
    "checkpoint finish_reason": (64, lambda c, v: c.checkpoints.save(make_checkpoint(finish_reason=v))),
    "idempotency scope": (1024, lambda c, v: c.idempotency.claim(v, "key", "run", TTL)),
    "idempotency key": (512, lambda c, v: c.idempotency.claim("scope", v, "run", TTL)),
    "idempotency run_id": (128, lambda c, v: c.idempotency.claim("scope", "key", v, TTL)),
    "lock key": (512, lambda c, v: c.locks.acquire(v, "worker", TTL)),
    "lock owner": (255, lambda c, v: c.locks.acquire("key", v, TTL)),
    "effect key": (512, lambda c, v: c.effects.save(v, 1)),
    "inserted effect key": (512, lambda c, v: c.extra("effects.insert")(v, 1)),
    "inserted effect run_id": (128, lambda c, v: c.extra("effects.insert")("key", 1, run_id=v)),
    "state agent": (64, lambda c, v: c.state.set(v, "key", 1)),
    "state key": (512, lambda c, v: c.state.set(AGENT, v, 1)),
    "document agent": (64, lambda c, v: c.state.upsert_document(v, "docs", "id", 1)),
    "document collection": (255, lambda c, v: c.state.upsert_document(AGENT, v, "id", 1)),
    "document id": (255, lambda c, v: c.state.upsert_document(AGENT, "docs", v, 1)),
    "artifact id": (128, _artifact("id")),
    "artifact run_id": (128, _artifact("run_id")),
    "artifact agent": (64, _artifact("agent")),
    "revision agent": (64, lambda c, v: c.revisions.save(make_revision(v))),
    "revision hash": (128, lambda c, v: c.revisions.save(make_revision(hash=v))),
    "queue worker": (200, lambda c, v: c.queue.claim_next(v, TTL)),
    "queue scope": (1024, lambda c, v: c.queue.enqueue(make_run("new"), scope=v, key="key")),
    "queue key": (512, lambda c, v: c.queue.enqueue(make_run("new"), key=v)),
}
DURATIONS: dict[str, Write] = {
    "runs.claim": lambda c, ttl: c.runs.claim("run", "worker", ttl),
    "runs.renew_claim": lambda c, ttl: c.runs.renew_claim("run", "worker", ttl),
    "idempotency.claim": lambda c, ttl: c.idempotency.claim("scope", "key", "run", ttl),
    "locks.acquire": lambda c, ttl: c.locks.acquire("key", "worker", ttl),
    "locks.renew": lambda c, ttl: c.extra("locks.renew")("key", "worker", ttl),
    "queue.enqueue": lambda c, ttl: c.queue.enqueue(make_run("new"), key="key", ttl=ttl),
    "queue.claim_next": lambda c, ttl: c.queue.claim_next("worker", ttl),
}
INTEGERS: dict[str, Write] = {
    "step index": lambda c, n: c.steps.insert(make_step(index=n)),
    "checkpoint step_index": lambda c, n: c.checkpoints.save(make_checkpoint(step_index=n)),
    "artifact size": _artifact("size"),
    "run attempts": _update("attempts"),
    "runs limit": lambda c, n: c.runs.find(limit=n),
    "runs offset": lambda c, n: c.runs.find(limit=1, offset=n),
    "find_after limit": lambda c, n: c.extra("runs.find_after")(None, limit=n),
    "state limit": lambda c, n: c.state.find(AGENT, limit=n),
    "state offset": lambda c, n: c.state.find(AGENT, offset=n),
    "documents limit": lambda c, n: c.state.find_documents(AGENT, "docs", limit=n),
    "queue limit": lambda c, n: c.queue.claim_next("worker", TTL, limit=n),
}
BAD_DURATIONS = [30, 0.5, "30s", -TICK, timedelta(days=36_600), timedelta.max]


def wide(length: int) -> str:
    """Random CJK characters of four bytes each, which no index can compress."""
    random = Random(length)
    return "".join(chr(random.randrange(0x20000, 0x2A6D0)) for _ in range(length))


class LimitCases(IdCases):
    @pytest.mark.parametrize("name", TEXTS)
    def test_an_identifier_is_clean_text_within_its_limit(self, name: str) -> None:
        most, write = TEXTS[name]
        self.add()
        bad = ["private".ljust(most, "x") + " ", "private\0", "private\ud83d", b"private", 1.0, True]
        errors = [str(error) for error in self.rejects(lambda value: write(self, value), bad)]
        assert str(most) in errors[0].replace(",", "")
        assert all(name.split()[-1] in error and "private" not in error for error in errors)
        write(self, wide(most))

    def test_identifiers_of_full_length_work_together(self) -> None:
        agent, id, name, key, scope = map(wide, (64, 128, 255, 512, 1024))
        run = self.add(id, agent=agent, concurrency_key=name, address=name, claim=_claim(name))
        assert self.runs.find(agent=agent, concurrency_key=name).data == [run]
        self.idempotency.claim(scope, key, id, TTL)
        assert self.idempotency.claim(scope, key, "late", TTL) == IdempotencyClaim(False, id)
        assert self.idempotency.claim(scope, key[:-1], id, TTL).created is True
        self.state.set(agent, key, 1)
        assert self.state.find(agent) == [StateEntry(key, 1)]
        self.state.upsert_document(agent, name, name[::-1], {scope: scope})
        found = self.state.find_documents(agent, name, where={scope: scope})
        assert found == [Document(name[::-1], {scope: scope})]

    def test_identifiers_that_look_alike_stay_apart(self) -> None:
        with pytest.raises(ValidationError):
            self.locks.acquire("k\0", "worker", TTL)
        keys = ["k\ufffd", "k", "K", "k ", "k%", "k_", "k\\", "k'; --", "%s", ":k", "é", "e\u0301", "", "\n"]
        for taken in (True, False):
            assert {self.locks.acquire(key, "worker", TTL) for key in keys} == {taken}

    def test_an_enum_member_as_an_identifier_is_its_text(self) -> None:
        self.state.set(AGENT, RunStatus.QUEUED, 1)
        assert repr(self.state.find(AGENT)) == repr([StateEntry("queued", 1)])
        assert self.state.find_one(AGENT, RunStatus.QUEUED) == 1

    @pytest.mark.parametrize("field", ["media_type", "filename"])
    def test_free_text_is_clean_and_may_be_long(self, field: str) -> None:
        self.rejects(lambda value: _artifact(field)(self, value), ["a\0", "a\ud83d", 1])
        _artifact(field)(self, wide(5000))
        assert getattr(self.artifacts.find_one("file"), field) == wide(5000)

    @each("write", DURATIONS)
    def test_a_ttl_is_a_timedelta_above_zero_of_at_most_100_years(self, write: Write) -> None:
        self.add()
        errors = self.rejects(lambda ttl: write(self, ttl), [*BAD_DURATIONS, timedelta(0), None])
        assert "timedelta" in str(errors[0])
        assert all("ttl" in str(error) for error in errors)
        write(self, TICK)
        self.time.advance(TICK)
        write(self, timedelta(days=36_500))

    @pytest.mark.parametrize("name", INTEGERS)
    def test_a_count_is_an_integer_from_zero_within_its_range(self, name: str) -> None:
        write = INTEGERS[name]
        self.add()
        errors = self.rejects(lambda n: write(self, n), [-1, 2**63, 1.0, "1", True])
        assert all(name.split()[-1] in str(error) for error in errors)
        write(self, 0)
        write(self, 2**31 - 1)
