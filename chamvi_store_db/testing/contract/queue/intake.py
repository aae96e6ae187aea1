"""`queue.enqueue` and `queue.claim_next`: how runs enter the queue, and which leave it first."""

from dataclasses import replace
from datetime import timedelta
from typing import Any

import pytest

from chamvi_store_db import Claim, IdempotencyClaim, Invoker, RunStatus
from chamvi_store_db.records.runs import ACTIVE, TERMINAL
from chamvi_store_db.testing.contract.base import SHUFFLED, Cases, each, ids
from chamvi_store_db.testing.contract.samples import (
    AGENT,
    START,
    TICK,
    TTL,
    at,
    make_full_run,
    make_run,
    make_trigger,
    make_wait,
)

SCOPES: dict[str, dict[str, Any]] = {
    "support:chat": {},
    "support:a%3Ab%2Fc%20%25%C3%A9": {"channel": "a:b/c %é"},
    "support:chat:user:u%3A1": {"invoker": Invoker(id="u:1", kind="user", permissions=[])},
}


class IntakeCases(Cases):
    def _next(self, limit: int = 99, **filters: Any) -> list[str]:
        return ids(self.queue.claim_next("worker", TTL, limit=limit, **filters))

    def test_enqueue_stores_the_run_as_given(self) -> None:
        run = make_full_run(status="queued", claim=None)
        assert self.queue.enqueue(run) == IdempotencyClaim(True, "run")
        assert self.stored() == run

    def test_enqueue_takes_only_a_queued_and_unclaimed_run(self) -> None:
        runs = [
            make_run(status="running"),
            make_run(claim=Claim("worker", at(-1))),
            make_run(output=object()),
        ]
        self.rejects(lambda run: self.queue.enqueue(run, scope="scope", key="key"), runs)
        assert self.idempotency.claim("scope", "key", "other", TTL).created is True

    @each("options", {"by default": {}, "as given": {"ttl": TTL}})
    def test_enqueue_answers_a_live_key_with_the_first_run(self, options: dict[str, timedelta]) -> None:
        self.queue.enqueue(make_run("first"), key="key", **options)
        self.time.advance(options.get("ttl", timedelta(days=7)) - TICK)
        assert self.queue.enqueue(make_run("second"), key="key") == IdempotencyClaim(False, "first")
        assert self.runs.find_one("second") is None
        self.time.advance(TICK)
        assert self.queue.enqueue(make_run("second"), key="key") == IdempotencyClaim(True, "second")
        assert self.queue.enqueue(make_run("first"), key="key") == IdempotencyClaim(False, "second")

    def test_enqueue_without_a_key_deduplicates_by_id_alone(self) -> None:
        results = [self.queue.enqueue(make_run(id, output=n)) for n, id in enumerate("aba")]
        assert results == [
            IdempotencyClaim(True, "a"),
            IdempotencyClaim(True, "b"),
            IdempotencyClaim(False, "a"),
        ]
        assert self.stored("a").output == 0

    @pytest.mark.parametrize("key", ["new", "expired"])
    def test_enqueue_of_a_stored_id_leaves_the_key_unclaimed(self, key: str) -> None:
        run = self.add()
        self.idempotency.claim("scope", "expired", "earlier", TTL)
        self.time.advance(TTL)
        assert self.queue.enqueue(make_run(output=1), scope="scope", key=key) == IdempotencyClaim(
            False, "run"
        )
        assert self.stored() == run
        assert self.idempotency.claim("scope", key, "other", TTL).created is True

    def test_enqueue_defaults_to_the_keys_of_the_trigger(self) -> None:
        trigger = make_trigger(idempotency_key="delivery", concurrency_key="ticket")
        assert self.queue.enqueue(make_run("a", trigger=trigger)).created is True
        assert self.queue.enqueue(make_run("b", trigger=trigger)) == IdempotencyClaim(False, "a")
        assert self.queue.enqueue(make_run("c", trigger=trigger, concurrency_key=""), key="").created is True
        assert [run.concurrency_key for run in self.runs.find().data] == ["ticket", ""]

    @pytest.mark.parametrize("scope", SCOPES)
    def test_enqueue_scopes_a_key_by_agent_channel_and_invoker(self, scope: str) -> None:
        self.queue.enqueue(make_run(trigger=make_trigger(**SCOPES[scope])), key="key")
        assert self.idempotency.claim(scope, "key", "other", TTL) == IdempotencyClaim(False, "run")

    def test_claim_next_starts_a_run(self) -> None:
        run = self.add(available_at=START, attempts=2, cancel_requested=True)
        self.time.advance(TTL)
        [taken] = self.queue.claim_next("worker", TTL)
        now, claim = START + TTL, Claim(taken.claim.owner, START + TTL * 2)
        changes: dict[str, Any] = {"started_at": now, "updated_at": now, "available_at": None, "attempts": 3}
        assert taken == self.stored() == replace(run, status="running", claim=claim, **changes)
        assert claim.owner.startswith("worker")

    def test_every_claim_has_an_owner_of_its_own(self) -> None:
        self.add("a")
        self.add("b")
        first = self.queue.claim_next("worker", TTL, limit=2)
        self.time.advance(TTL)
        again = self.queue.claim_next("worker", TTL, limit=2)
        assert len({run.claim.owner for run in first + again}) == 4
        assert [(run.attempts, run.started_at) for run in again] == [(2, START)] * 2

    def test_claim_next_takes_exactly_the_runs_that_are_due(self) -> None:
        times = {"unset": None, "come": START, "ahead": START + TICK}
        claims = {"free": None, "expired": Claim("other", START), "live": Claim("other", START + TICK)}
        due = set()
        for status in RunStatus:
            for time, available_at in times.items():
                for held, claim in claims.items():
                    run = self.add(
                        f"{status} {time} {held}", status=status, available_at=available_at, claim=claim
                    )
                    has_come = time == "come" or (time == "unset" and status != "waiting")
                    if status not in TERMINAL and held != "live" and has_come:
                        due.add(run.id)
        assert sorted(self._next()) == sorted(due)
        assert self._next() == []

    @pytest.mark.parametrize("limit", [1, 3, 99])
    def test_due_runs_go_by_the_time_they_became_due_and_then_by_arrival(self, limit: int) -> None:
        self.time.advance(TTL)
        self.add("old but delayed", created_at=at(-9), available_at=at(1))
        self.add("last", created_at=at(2), status="running")
        for n, id in enumerate(SHUFFLED):
            self.add(id, status="interrupted" if n % 3 else "queued", available_at=START if n % 2 else None)
        self.add("timed out", created_at=at(9), available_at=at(-1), status="waiting")
        expected = ["timed out", *SHUFFLED, "old but delayed", "last"]
        for start in range(0, len(expected), limit):
            assert self._next(limit) == expected[start : start + limit]

    def test_claim_next_takes_one_run_unless_told_otherwise(self) -> None:
        for id in "abc":
            self.add(id)
        assert self._next(0) == []
        assert ids(self.queue.claim_next("worker", TTL)) == ["a"]

    def test_claim_next_filters_by_agent(self) -> None:
        for id, agent in zip("abcde", ["sales", AGENT, "billing", "sales", "s"], strict=True):
            self.add(id, agent=agent)
        assert self._next(agent=[]) == self._next(agent="") == self._next(agent="sales\0") == []
        assert self._next(agent=AGENT) == ["b"]
        assert self._next(agent=["billing", "sales", "sales"]) == ["a", "c", "d"]

    def test_runs_of_one_key_start_one_at_a_time_and_in_order_of_arrival(self) -> None:
        for id, age in [("c", 0), ("b", 0), ("z", -1)]:
            self.queue.enqueue(make_run(id, concurrency_key="key", created_at=at(age), priority=-age))
        for expected in "cbz":
            [run] = self.queue.claim_next("worker", TTL, limit=9)
            assert (run.id, self._next()) == (expected, [])
            self.queue.finish(run, "completed")

    def test_a_key_blocks_only_its_own_agents_runs_of_that_key(self) -> None:
        self.take(concurrency_key="key")
        self.add("a", concurrency_key="key")
        self.add("b", concurrency_key="key", agent="billing")
        self.add("c", concurrency_key="other")
        self.add("d")
        self.add("e")
        assert self._next(3) == ["b", "c", "d"]

    @pytest.mark.parametrize("status", ACTIVE)
    def test_an_active_run_blocks_even_an_older_one_of_its_key(self, status: str) -> None:
        self.add("active", concurrency_key="key", status=status, available_at=at(99))
        self.add("older", concurrency_key="key", created_at=at(-1))
        assert self._next() == []
        self.runs.update("active", status="failed")
        assert self._next() == ["older"]

    def test_a_run_for_later_holds_up_no_run_of_its_key(self) -> None:
        self.add("a", concurrency_key="key", available_at=START + TTL)
        self.queue.finish(self.take("b", concurrency_key="key"), "completed")
        assert self._next() == []
        self.time.advance(TTL)
        assert self._next() == ["a"]

    def test_a_run_keeps_its_key_through_a_crash_a_release_and_a_pause(self) -> None:
        self.take(concurrency_key="key")
        self.add("older", concurrency_key="key", created_at=at(-1))
        self.time.advance(TTL)
        [run] = self.queue.claim_next("worker", TTL, limit=9)
        self.queue.release(run)
        [run] = self.queue.claim_next("worker", TTL, limit=9)
        self.queue.pause(run, make_wait())
        assert self._next() == []
        self.queue.cancel("run")
        assert self._next() == ["older"]

    @each(
        "change",
        {
            "ended": {"status": "failed"},
            "queued again": {"status": "queued", "created_at": at(9), "claim": None},
            "another key": {"concurrency_key": "other"},
            "no key": {"concurrency_key": None},
            "another agent": {"agent": "billing"},
        },
    )
    def test_an_update_can_free_a_key(self, change: dict[str, Any]) -> None:
        self.take(concurrency_key="key")
        self.add("next", concurrency_key="key")
        self.runs.update("run", **change)
        assert self._next() == ["next"]

    def test_an_update_can_move_an_active_run_to_a_key_that_is_held(self) -> None:
        first = self.take("a", concurrency_key="key")
        self.take("b", concurrency_key="other")
        self.add("c", concurrency_key="key")
        self.runs.update("b", concurrency_key="key")
        self.queue.finish(first, "completed")
        assert self._next() == []

    def test_runs_of_one_key_that_are_active_together_all_get_their_turn(self) -> None:
        for id in "abc":
            self.add(id, concurrency_key="key", status="interrupted")
        for _ in range(3):
            for run in self.queue.claim_next("worker", TTL, limit=9):
                self.queue.finish(run, "completed")
        assert self.runs.find(status="completed").total == 3

    def test_a_long_line_behind_one_key_keeps_its_order_and_hides_no_other_run(self) -> None:
        for n in range(40):
            self.queue.enqueue(make_run(f"{n:02}", concurrency_key="key", created_at=at(n - 99)))
        self.add("free")
        self.runs.update("39", concurrency_key=None)
        self.runs.update("38", created_at=at(-999))
        assert [self._next(1) for _ in range(4)] == [["00"], ["39"], ["free"], []]
        self.runs.update("00", status="failed")
        self.add("younger")
        for n in range(1, 39):
            [run] = self.queue.claim_next("worker", TTL)
            assert run.id == f"{n:02}"
            self.queue.finish(run, "completed")
        assert self._next() == ["younger"]
