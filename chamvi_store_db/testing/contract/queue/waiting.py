"""The calls that block. Like the races, these need a store that other threads can use, and are named so."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import pytest

from chamvi_store_db import RunNotFoundError, ValidationError
from chamvi_store_db.testing.contract.base import each, ids
from chamvi_store_db.testing.contract.queue.base import QueueBase
from chamvi_store_db.testing.contract.samples import AGENT, TTL, make_step, make_wait

BRIEFLY = timedelta(milliseconds=30)
LONG = timedelta(seconds=60)
CAUSES: dict[str, Callable[[Any, Any], object]] = {
    "a submit": lambda c, run: c.submit("next"),
    "a release": lambda c, run: c.queue.release(run),
    "the end of the run before it": lambda c, run: (
        c.submit("next", concurrency_key="key"),
        c.queue.finish(run, "failed"),
    ),
    "the clock": lambda c, run: c.time.advance(TTL),
}


@contextmanager
def blocked(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[Future[Any]]:
    """The call in a thread, where it is still waiting when the block begins."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(call, *args, **kwargs)
        assert not wait([future], BRIEFLY.total_seconds()).done
        yield future


class WaitingCases(QueueBase):
    @each("cause", CAUSES)
    def test_race_of_a_waiting_claim_with_a_run_that_comes_due(self, cause: Callable[..., object]) -> None:
        run = self.start(concurrency_key="key")
        assert self.claim_all(wait=BRIEFLY) == self.claim_all(wait=timedelta(0)) == []
        with blocked(self.claim_all, wait=LONG) as claim:
            cause(self, run)
        assert len(claim.result()) == 1

    def test_race_of_a_waiting_claim_with_its_being_called_off(self) -> None:
        reasons: list[str] = []
        assert self.claim_all(wait=BRIEFLY, unless=lambda: bool(reasons)) == []
        with blocked(self.claim_all, wait=LONG, unless=lambda: bool(reasons)) as claim:
            reasons.append("a drain")
            assert claim.result() == []

    def test_race_of_a_wait_with_the_end_of_its_run(self) -> None:
        run = self.start()
        for timeout in (timedelta(0), BRIEFLY):
            with pytest.raises(TimeoutError, match="running"):
                self.queue.wait("run", timeout=timeout)
        with blocked(self.queue.wait, "run", until="waiting", timeout=LONG) as waiter:
            finished = self.queue.finish(run, "completed", output=1)
        assert waiter.result() == finished == self.queue.wait("run", timeout=timedelta(0))

    def test_race_of_a_wait_with_a_status_and_with_a_deletion(self) -> None:
        run = self.start()
        with blocked(self.queue.wait, "run", until=["waiting", "queued"], timeout=LONG) as waiter:
            self.runs.update(run.id, status="waiting", waiting=make_wait())
        assert waiter.result() == self.stored()
        with blocked(self.queue.wait, "run", timeout=LONG) as waiter, self.extra("transaction")() as view:
            view.retention.delete_run(view.queue.cancel("run").id)
        assert isinstance(waiter.exception(), RunNotFoundError)
        self.rejects(lambda bad: self.queue.wait("run", **bad), [{"timeout": 5}, {"until": "done"}])

    def test_race_of_a_follower_with_new_steps(self) -> None:
        follow, run = self.extra("steps.follow"), self.start()
        self.queue.record_progress(run, steps=[make_step(index=index) for index in (5, 3, 4)])
        steps, late = follow("run", after=1), follow("run", after=4)
        assert [next(steps).index, next(steps).index] == [3, 4]
        with blocked(next, steps) as step, blocked(list, late) as rest:
            self.steps.insert(make_step(index=0))
            assert step.result().index == 0
            self.queue.record_progress(run, steps=[make_step(index=index) for index in range(450)])
            self.queue.finish(run, "completed")
        assert [step.index for step in rest.result()] == [step.index for step in steps] == list(range(450))
        assert (len(list(follow("run"))), list(follow("run", after=454))) == (454, [])

    def test_race_of_a_follower_with_the_deletion_of_its_run(self) -> None:
        follow = self.extra("steps.follow")
        self.submit()
        with blocked(list, follow("run")) as steps, self.extra("transaction")() as view:
            view.retention.delete_run(view.queue.cancel("run").id)
        assert steps.result() == []
        with pytest.raises(RunNotFoundError):
            list(follow("run"))


class BlockingInTransactionCases(QueueBase):
    def test_no_call_blocks_inside_a_transaction(self) -> None:
        self.submit()
        with self.extra("transaction")() as view:
            for call in (
                lambda: view.queue.wait("run"),
                lambda: list(view.steps.follow("run")),
                lambda: view.queue.claim_next("worker", TTL, wait=LONG),
            ):
                with pytest.raises(ValidationError, match="transaction"):
                    call()
            assert ids(view.queue.claim_next("worker", TTL, agent=AGENT)) == ["run"]
