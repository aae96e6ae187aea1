"""Priority, arrival, runs for later, `queue.retry`, and the limit on an agent."""

from dataclasses import replace
from datetime import timedelta

import pytest

from chamvi_store_db import InvalidRunStateError, Progress, RunError, RunNotFoundError
from chamvi_store_db.records.runs import UNFINISHED
from chamvi_store_db.testing.contract.base import ids
from chamvi_store_db.testing.contract.queue.base import QueueBase
from chamvi_store_db.testing.contract.samples import (
    AGENT,
    START,
    TICK,
    TTL,
    at,
    make_checkpoint,
    make_step,
    make_wait,
)


class OrderCases(QueueBase):
    @pytest.mark.parametrize("limit", [1, 2, 99])
    @pytest.mark.parametrize("agent", [None, ["x", "y"]], ids=["any agent", "two agents"])
    def test_higher_priorities_go_first_across_agents(self, limit: int, agent: list[str] | None) -> None:
        for id, name, priority in zip("edcbaz", "xyxyyx", [0, 100, -100, 0, 5, 100], strict=True):
            self.submit(id, name, priority=priority, delay=timedelta(0) if id in "dc" else None)
        assert [id for _ in range(6) for id in self.due(limit=limit, agent=agent)] == list("dzaebc")

    def test_a_run_keeps_its_priority_through_a_pause_and_a_backoff(self) -> None:
        run = self.start(priority=1)
        self.submit("older", at=at(-9))
        self.queue.pause(run, make_wait())
        self.queue.resume("run", "approval", "yes")
        self.queue.release(*self.claim_all(limit=1), delay=TICK)
        self.time.advance(TICK)
        assert self.due() == ["run", "older"]

    def test_a_future_created_at_counts_as_the_moment_of_storing(self) -> None:
        self.add("b", created_at=at(999))
        self.add("a")
        self.add("c", created_at=at(-1))
        self.runs.update("c", created_at=at(99))
        assert self.due() == ["b", "a", "c"]

    def test_a_run_with_no_time_set_is_due_to_a_clock_that_is_behind(self) -> None:
        self.submit()
        self.time.advance(-TTL)
        assert self.due() == ["run"]

    def test_a_line_has_the_priority_of_its_first_run(self) -> None:
        self.submit("low", concurrency_key="key", priority=-1)
        self.submit("urgent", concurrency_key="key", priority=9)
        self.submit("plain")
        assert self.drain() == ["plain", "low", "urgent"]

    def test_a_run_for_later_takes_its_place_by_arrival_among_those_not_started(self) -> None:
        self.submit("second reminder", concurrency_key="key", delay=TTL / 2)
        self.submit("first reminder", concurrency_key="key", delay=TTL / 3)
        self.submit("next week", concurrency_key="key", delay=TTL * 99)
        run = self.start("a", concurrency_key="key")
        self.submit("b", concurrency_key="key")
        self.time.advance(TTL / 2)
        assert self.due() == []
        self.queue.finish(run, "completed")
        assert self.drain() == ["second reminder", "first reminder", "b"]

    def test_a_run_that_comes_due_displaces_a_later_arrival_and_its_priority(self) -> None:
        self.submit("reminder", concurrency_key="key", delay=TTL, priority=-1)
        self.submit("urgent", concurrency_key="key", priority=9)
        self.submit("plain")
        self.time.advance(TTL)
        assert self.drain() == ["plain", "reminder", "urgent"]

    def test_an_update_can_put_a_run_off_and_bring_it_back(self) -> None:
        for id in "abc":
            self.submit(id, concurrency_key="key")
        self.runs.update("a", available_at=at(9))
        assert self.queue.finish(*self.claim_all(), "completed").id == "b"
        self.runs.update("a", available_at=None)
        assert self.drain() == ["a", "c"]

    def test_a_run_that_backs_off_keeps_its_key(self) -> None:
        self.queue.release(self.start(concurrency_key="key"), delay=TTL)
        self.submit("next", concurrency_key="key")
        assert self.due() == []
        self.time.advance(TTL)
        assert self.drain() == ["run", "next"]

    def test_a_shorter_renewal_ends_the_lease_sooner(self) -> None:
        self.queue.record_progress(self.start(), renew=TICK)
        self.time.advance(TICK)
        assert self.due() == ["run"]

    def test_a_lease_lasts_to_its_last_renewal_however_small(self) -> None:
        run = self.start()
        self.time.advance(TICK)
        self.queue.renew([run], TTL)
        self.time.advance(TTL - TICK)
        assert self.due() == []
        self.time.advance(TICK)
        assert self.due() == ["run"]

    @pytest.mark.parametrize("status", ["failed", "cancelled"])
    def test_retry_queues_a_run_at_the_end_of_its_line_with_its_work(self, status: str) -> None:
        run = self.start(concurrency_key="key")
        self.queue.record_progress(run, steps=[make_step()], checkpoint=make_checkpoint())
        self.runs.update("run", cancel_requested=True, attempts=3)
        ended = self.queue.finish(run, status, output=1, error=RunError("a", "b"))
        self.submit("next", concurrency_key="key")
        self.time.advance(TTL)
        cleared = dict.fromkeys(("error", "output", "finished_at", "cancel_requested"))
        expected = replace(ended, status="queued", attempts=0, updated_at=START + TTL, **cleared)
        assert self.queue.retry("run") == self.stored() == expected
        assert (self.steps.find("run"), self.checkpoints.find_one("run")) == (
            [make_step()],
            make_checkpoint(),
        )
        assert (self.stored().retries, self.drain()) == (1, ["next", "run"])

    def test_a_run_counts_the_claims_that_died_in_a_row(self) -> None:
        runs = [self.start()]
        for _ in range(2):
            self.queue.record_progress(runs[-1], checkpoint=make_checkpoint(step_index=len(runs)))
            self.time.advance(TTL)
            runs += self.claim_all()
        self.queue.release(runs[-1])
        assert [run.lost_claims for run in runs + self.claim_all()] == [0, 1, 2, 0]

    @pytest.mark.parametrize("status", [*UNFINISHED, "completed"])
    def test_retry_refuses_any_other_status(self, status: str) -> None:
        self.add(status=status)
        with self.refused(InvalidRunStateError, status):
            self.queue.retry("run")
        with self.refused(RunNotFoundError):
            self.queue.retry("unknown")

    def test_limits_are_set_replaced_and_removed(self) -> None:
        for agent, running in [("b", 1), ("a", 0), ("b", 2), ("c", 3), ("c", None), ("d", None)]:
            self.queue.set_limit(agent, running)
        self.rejects(lambda running: self.queue.set_limit("a", running), [-1, 1.5, True, "2", 2**31])
        assert repr(self.queue.limits()) == "{'a': 0, 'b': 2}"

    @pytest.mark.parametrize("agent", [None, [AGENT, "other"]], ids=["any agent", "two agents"])
    def test_a_limit_caps_the_live_claims_of_one_agent(self, agent: list[str] | None) -> None:
        self.queue.set_limit(AGENT, 2)
        for id, priority in zip("abcd", [0, 1, 2, 3], strict=True):
            self.submit(id, priority=priority)
        self.submit("free", "other")
        first, second, free = self.claim_all(limit=3, agent=agent)
        assert (ids([first, second, free]), self.due(agent=agent)) == (["d", "c", "free"], [])
        self.queue.pause(first, make_wait())
        assert self.due(agent=agent) == ["b"]
        self.queue.set_limit(AGENT, None)
        assert self.due(agent=agent) == ["a"]

    def test_lowering_a_limit_stops_no_run_and_zero_holds_the_agent(self) -> None:
        runs = [self.start("a"), self.start("b")]
        self.queue.set_limit(AGENT, 0)
        self.submit("c")
        assert self.queue.renew(runs, TTL) == [Progress(False, START + TTL)] * 2
        for run in runs:
            self.queue.finish(run, "completed")
        assert self.due() == []
        self.queue.set_limit(AGENT, 1)
        assert self.due() == ["c"]

    @pytest.mark.parametrize("clock_is_behind", [False, True])
    def test_an_expired_claim_is_renewed_only_while_there_is_room(self, clock_is_behind: bool) -> None:
        self.queue.set_limit(AGENT, 1)
        stalled = self.start()
        self.time.advance(TTL)
        self.submit("urgent", priority=1)
        [urgent] = self.claim_all()
        self.time.advance(-TICK * clock_is_behind)  # as for a renewal that was already on its way
        assert (urgent.id, self.queue.renew([stalled], TTL)) == ("urgent", [None])
        with self.refused(InvalidRunStateError, "limit"):
            self.queue.record_progress(stalled, steps=[make_step()], checkpoint=make_checkpoint(), renew=TTL)
        self.queue.record_progress(stalled, steps=[make_step()])
        self.queue.finish(urgent, "completed")
        assert self.queue.renew([stalled], TTL) == [Progress(False, self.time.now() + TTL)]
        self.submit("late", priority=1)
        assert self.due() == []
