"""The queue's calls on a run that has started, and the fence around them."""

from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import Any

import pytest

from chamvi_store_db import (
    Claim,
    InvalidRunStateError,
    Progress,
    Run,
    RunError,
    RunNotFoundError,
    Usage,
    ValidationError,
)
from chamvi_store_db.records.runs import TERMINAL, UNFINISHED
from chamvi_store_db.testing.contract.base import Cases, each, ids
from chamvi_store_db.testing.contract.limits import BAD_DURATIONS
from chamvi_store_db.testing.contract.samples import (
    START,
    TICK,
    TTL,
    at,
    make_checkpoint,
    make_step,
    make_wait,
)
from chamvi_store_db.testing.contract.values import EXACT

Fenced = Callable[[Cases, Run], Any]
FENCED: dict[str, Fenced] = {
    "record_progress": lambda c, run: c.queue.record_progress(
        run, steps=[make_step(run.id)], checkpoint=make_checkpoint(run.id), usage=Usage(1, 2), renew=TTL
    ),
    "heartbeat": lambda c, run: c.queue.record_progress(run, renew=TTL),
    "release": lambda c, run: c.queue.release(run, delay=TTL),
    "pause": lambda c, run: c.queue.pause(run, make_wait()),
    "finish": lambda c, run: c.queue.finish(run, "completed", output=1),
}
ENDED: dict[str, Any] = {"claim": None, "waiting": None, "answer": None, "available_at": None}
ANSWERED: dict[str, Any] = {"waiting": make_wait("earlier"), "answer": "yes"}
NOW = at(1)


class WorkCases(Cases):
    def _working(self, **fields: Any) -> Run:
        """A run that was claimed a second before `NOW`, to which the clock moves."""
        run = self.take(**fields)
        self.time.advance(NOW - START)
        return run

    def _is_now(self, result: Run, before: Run, **changes: Any) -> None:
        assert result == self.stored() == replace(before, updated_at=NOW, **changes)

    def test_record_progress_writes_a_whole_turn(self) -> None:
        run = self._working(usage=Usage(5, 5))
        steps = [make_step(index=1, name="b", output=EXACT), make_step(index=1, name="a"), make_step(input=0)]
        checkpoint = make_checkpoint(messages=EXACT, finish_reason="stop")
        progress = self.queue.record_progress(
            run, steps=steps, checkpoint=checkpoint, usage=Usage(1), renew=TICK
        )
        assert progress == Progress(False, NOW + TICK)
        assert progress.cancel_requested is False
        assert repr(self.steps.find("run")) == repr([steps[2], *steps[:2]])
        assert repr(self.checkpoints.find_one("run")) == repr(checkpoint)
        assert run.claim
        self._is_now(self.stored(), run, usage=Usage(1), attempts=0, claim=Claim(run.claim.owner, NOW + TICK))

    def test_record_progress_leaves_what_it_is_not_given(self) -> None:
        run = self._working(usage=Usage(5, 5), **ANSWERED)
        assert self.queue.record_progress(run) == Progress(False, START + TTL)
        self._is_now(self.stored(), run)

    def test_a_heartbeat_keeps_the_run_from_other_workers(self) -> None:
        run = self.take()
        self.time.advance(TTL)
        self.queue.record_progress(run, renew=TTL)
        self.time.advance(TTL - TICK)
        assert self.queue.claim_next("rival", TTL) == []

    def test_record_progress_appends_each_step_once_however_the_transcript_changes(self) -> None:
        run = self.take()
        for turn, letters in enumerate(["a", "ab", "xb", "xbc", "", "d"]):
            self.checkpoints.save(make_checkpoint(step_index=turn, messages=["elsewhere"] * (turn == 3)))
            checkpoint = make_checkpoint(step_index=turn, messages=list(letters))
            self.queue.record_progress(run, steps=(make_step(index=turn),), checkpoint=checkpoint)
            assert self.checkpoints.find_one("run") == checkpoint
        assert [step.index for step in self.steps.find("run")] == list(range(6))

    @pytest.mark.parametrize("step_index", [5, 6])
    def test_only_a_higher_checkpoint_advances_a_run(self, step_index: int) -> None:
        run = self._working(**ANSWERED)
        old, new = make_checkpoint(step_index=5), make_checkpoint(step_index=step_index, messages=["new"])
        self.checkpoints.save(old)
        self.queue.record_progress(run, steps=[make_step()], checkpoint=new)
        advanced = {"waiting": None, "answer": None, "attempts": 0} if step_index > 5 else {}
        self._is_now(self.stored(), run, **advanced)
        assert self.checkpoints.find_one("run") == new
        assert self.steps.find("run") == [make_step()]

    def test_a_lower_checkpoint_refuses_the_whole_turn(self) -> None:
        run = self._working(**ANSWERED)
        self.checkpoints.save(make_checkpoint(step_index=5))
        older = make_checkpoint(step_index=4, messages=["new"])
        with self.refused(InvalidRunStateError, "at step 5"):
            self.queue.record_progress(run, steps=[make_step()], checkpoint=older, usage=Usage(1), renew=TTL)

    def test_the_first_checkpoint_advances_a_run(self) -> None:
        run = self._working(**ANSWERED)
        self.queue.record_progress(run, checkpoint=make_checkpoint(step_index=0))
        self._is_now(self.stored(), run, waiting=None, answer=None, attempts=0)

    def test_one_bad_part_refuses_the_whole_turn(self) -> None:
        run = self._working()
        self.add("other")
        turn = {"steps": [make_step()], "checkpoint": make_checkpoint(), "usage": Usage(1), "renew": TTL}
        parts = [
            {"steps": [make_step(), make_step("other")]},
            {"steps": [make_step(), make_step(output=object())]},
            {"checkpoint": make_checkpoint("other")},
            {"checkpoint": make_checkpoint(messages=[object()])},
            {"usage": 1},
            *({"renew": bad} for bad in [*BAD_DURATIONS, timedelta(0)]),
        ]
        self.rejects(lambda part: self.queue.record_progress(run, **turn | part), parts)

    @each("call", FENCED)
    def test_an_expired_owner_passes_the_fence_until_it_is_replaced(self, call: Fenced) -> None:
        run = self.take()
        self.time.advance(TTL * 2)
        call(self, run)
        assert self.stored().updated_at == START + TTL * 2

    @each("call", FENCED)
    def test_a_worker_that_retakes_its_run_fences_its_old_attempt(self, call: Fenced) -> None:
        run = self.take()
        self.time.advance(TTL)
        assert ids(self.queue.claim_next("worker", TTL)) == ["run"]
        with self.refused(InvalidRunStateError) as caught:
            call(self, run)
        assert caught.value.run_id == "run"

    @each("call", FENCED)
    def test_the_fence_stops_the_owner_of_a_run_that_is_not_running_or_is_gone(self, call: Fenced) -> None:
        run = self.take()
        for status in ("queued", "waiting", "interrupted", "cancelled"):
            self.runs.update("run", status=status)
            with self.refused(InvalidRunStateError, status):
                call(self, run)
        self.retention.delete_run("run")
        with self.refused(InvalidRunStateError):
            call(self, run)

    @each("call", FENCED)
    def test_a_run_without_a_claim_is_bad_input_to_a_fenced_call(self, call: Fenced) -> None:
        run = self.take()
        with self.refused(ValidationError, "claim"):
            call(self, replace(run, claim=None))

    def test_a_fenced_call_uses_only_the_id_and_the_owner_of_its_run(self) -> None:
        run = self._working()
        released = self.queue.release(replace(run, status="failed", output=1, cancel_requested=True))
        self._is_now(released, run, status="interrupted", claim=None, attempts=0)

    @pytest.mark.parametrize("delay", [None, timedelta(0), TTL], ids=str)
    def test_release_hands_a_run_back_and_counts_the_attempt_if_delayed(
        self, delay: timedelta | None
    ) -> None:
        run = self._working(**ANSWERED)
        changes = {"attempts": 0} if delay is None else {"available_at": NOW + delay}
        self._is_now(self.queue.release(run, delay=delay), run, status="interrupted", claim=None, **changes)
        assert ids(self.queue.claim_next("worker", TTL)) == ([] if delay else ["run"])

    def test_pause_stores_the_question_and_clears_the_last_answer(self) -> None:
        run, wait = self._working(**ANSWERED), make_wait()
        changes = {"waiting": wait, "available_at": wait.expires_at, "answer": None, "attempts": 0}
        self._is_now(self.queue.pause(run, wait), run, status="waiting", claim=None, **changes)

    @pytest.mark.parametrize("status", TERMINAL)
    def test_finish_ends_a_run_as_told_even_after_a_cancel_request(self, status: str) -> None:
        run = self._working(cancel_requested=True, **ANSWERED)
        self.runs.update("run", available_at=at(9))
        result = {"output": EXACT, "error": RunError("code", "a\0b")}
        finished = self.queue.finish(run, status, **result)
        self._is_now(finished, run, status=status, finished_at=NOW, **result, **ENDED)

    def test_bad_input_leaves_a_run_with_its_worker(self) -> None:
        run = self._working()
        self.rejects(lambda status: self.queue.finish(run, status), [*UNFINISHED, "done", None])
        self.rejects(
            lambda bad: self.queue.finish(run, "failed", **bad), [{"output": object()}, {"error": "text"}]
        )
        self.rejects(lambda delay: self.queue.release(run, delay=delay), BAD_DURATIONS)
        self.rejects(lambda wait: self.queue.pause(run, wait), [None, make_wait("a" * 256), make_wait("\0")])

    @each("answer", {"false": False, "zero": 0, "empty": "", "object": {"chosen": ["a\0"]}})
    def test_the_next_worker_finds_the_question_with_its_answer(self, answer: Any) -> None:
        paused = self.queue.pause(self.take(), make_wait())
        self.time.advance(NOW - START)
        resumed = self.queue.resume("run", "approval", answer)
        self._is_now(resumed, paused, status="interrupted", answer=answer, available_at=None)
        [run] = self.queue.claim_next("worker", TTL)
        assert (run.waiting, repr(run.answer)) == (make_wait(), repr(answer))

    def test_an_answer_releases_only_its_own_approval_and_only_once(self) -> None:
        self.queue.pause(self.take(), make_wait("first"))
        self.queue.resume("run", "first", "yes")
        with self.refused(InvalidRunStateError):
            self.queue.resume("run", "first", "no")
        [run] = self.queue.claim_next("worker", TTL)
        self.queue.pause(run, make_wait("second"))
        for approval_id in ("first", "", "second\0"):
            with self.refused(InvalidRunStateError):
                self.queue.resume("run", approval_id, "yes")
        self.rejects(lambda answer: self.queue.resume("run", "second", answer), [None, object()])

    def test_a_wait_times_out_at_its_expiry_and_comes_back_with_no_answer(self) -> None:
        wait = make_wait(expires_at=START + TTL)
        for id in ("early", "run"):
            self.queue.pause(self.take(id), wait)
        self.time.advance(TTL - TICK)
        self.queue.resume("early", "approval", "yes")
        assert ids(self.queue.claim_next("worker", TTL, limit=9)) == ["early"]
        self.time.advance(TICK)
        with self.refused(InvalidRunStateError):
            self.queue.resume("run", "approval", "yes")
        [run] = self.queue.claim_next("worker", TTL)
        assert (run.id, run.waiting, run.answer) == ("run", wait, None)

    def test_a_wait_that_was_written_outside_the_queue_can_be_answered(self) -> None:
        self.add("inserted", status="waiting", waiting=make_wait())
        self.add("updated", waiting=make_wait("earlier"))
        self.runs.update("updated", status="waiting", waiting=make_wait())
        self.time.advance(timedelta(days=9))
        for id in ("inserted", "updated"):
            assert self.queue.resume(id, "approval", "yes").status == "interrupted"

    @each("id", {"absent": "run", "unstorable": "run\0"})
    def test_resume_and_cancel_report_an_unknown_run(self, id: str) -> None:
        with self.refused(RunNotFoundError):
            self.queue.resume(id, "approval", "yes")
        with self.refused(RunNotFoundError):
            self.queue.cancel(id)

    @pytest.mark.parametrize("status", TERMINAL)
    def test_cancel_leaves_a_terminal_run_as_it_is(self, status: str) -> None:
        run = self.add(status=status, claim=Claim("worker", at(99)), output=1, **ANSWERED)
        self.time.advance(TTL)
        assert self.queue.cancel("run") == self.stored() == run

    @pytest.mark.parametrize("status", UNFINISHED)
    def test_cancel_ends_a_run_that_no_worker_is_running(self, status: str) -> None:
        claim = Claim("worker", NOW if status == "running" else at(99))
        run = self.add(status=status, claim=claim, available_at=at(9), output=1, **ANSWERED)
        self.time.advance(NOW - START)
        self._is_now(self.queue.cancel("run"), run, status="cancelled", finished_at=NOW, output=None, **ENDED)

    def test_cancel_asks_a_live_worker_to_stop(self) -> None:
        run = self._working()
        self._is_now(self.queue.cancel("run"), run, cancel_requested=True)
        assert self.queue.record_progress(run).cancel_requested is True
        self.time.advance(TTL)
        assert self.queue.claim_next("rival", TTL)[0].cancel_requested is True

    @pytest.mark.parametrize("call", ["release", "pause"])
    def test_a_cancel_request_ends_a_run_that_is_handed_back(self, call: str) -> None:
        run = self._working(**ANSWERED)
        self.queue.cancel("run")
        result = FENCED[call](self, run)
        assert result == self.stored()
        assert (result.status, result.finished_at, result.updated_at) == ("cancelled", NOW, NOW)
        assert {field: getattr(result, field) for field in ENDED} == ENDED
