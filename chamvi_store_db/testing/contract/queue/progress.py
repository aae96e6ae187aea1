"""Keyed steps, `CheckpointAppend`, `queue.renew`, the error of a backoff, options, and large values."""

from dataclasses import replace
from typing import Any
from uuid import UUID

import pytest

from chamvi_store_db import (
    ApprovalOption,
    CheckpointAppend,
    ConversationBinding,
    InvalidRunStateError,
    Progress,
    RunError,
    RunNotFoundError,
    Usage,
    ValidationError,
)
from chamvi_store_db.testing.contract.base import each
from chamvi_store_db.testing.contract.queue.base import QueueBase
from chamvi_store_db.testing.contract.samples import (
    AGENT,
    START,
    TICK,
    TTL,
    make_checkpoint,
    make_step,
    make_wait,
)

ERROR = RunError("busy", "try later")
OPTIONS = [ApprovalOption(id=id, label="Label") for id in ("yes", "no\0")]


def _append(step_index: int, after: int, *messages: object) -> CheckpointAppend:
    return CheckpointAppend(
        run_id="run", step_index=step_index, after=after, messages=list(messages), created_at=START
    )


class ProgressCases(QueueBase):
    @pytest.mark.parametrize("count", [1, 12])
    @pytest.mark.parametrize("checkpoint", [None, make_checkpoint()], ids=["alone", "with a checkpoint"])
    def test_a_turn_whose_steps_have_keys_is_safe_to_repeat(self, count: int, checkpoint: Any) -> None:
        run, steps = self.start(), [make_step(index=n, key=str(n), usage=Usage(n, 1)) for n in range(count)]
        self.queue.record_progress(run, steps=[*steps, steps[0]], checkpoint=checkpoint, usage=Usage(1))
        self.queue.record_progress(run, usage=Usage(2))
        again = [replace(step, output="other") for step in steps]
        assert self.queue.record_progress(
            run, steps=again, checkpoint=checkpoint, usage=Usage(1), renew=TTL * 2
        ) == Progress(False, START + TTL * 2)
        assert (self.steps.find("run"), self.stored().usage) == (steps, Usage(2))

    def test_a_steps_key_is_unique_only_in_its_run(self) -> None:
        self.submit("other")
        self.submit()
        for run_id, key in [("run", "k"), ("run", "k"), ("other", "k"), ("run", ""), ("run", "")]:
            self.steps.insert(make_step(run_id, key=key, usage=Usage(5)))
        assert [[step.key for step in self.steps.find(id)] for id in ("run", "other")] == [["k", ""], ["k"]]
        assert self.stored().usage == Usage()
        self.rejects(
            lambda fields: self.steps.insert(make_step(**fields)), [{"key": "k" * 256}, {"usage": 1}]
        )

    @each(
        "case",
        {
            "a new keyed step": ({"key": "new"}, True),
            "one with no key": ({}, False),
            "one that failed": ({"key": "new", "error": "no"}, False),
            "a repeat": ({"key": "old"}, False),
        },
    )
    def test_only_a_new_keyed_step_with_no_error_advances_a_run(
        self, case: tuple[dict[str, Any], bool]
    ) -> None:
        fields, advances = case
        run = self.start()
        self.steps.insert(make_step(key="old"))
        before = self.runs.update("run", waiting=make_wait(), answer="yes", error=ERROR)
        self.queue.record_progress(run, steps=[make_step(**fields)])
        assert self.stored() == (
            replace(before, waiting=None, answer=None, error=None, attempts=0) if advances else before
        )

    def test_an_append_extends_the_transcript_and_advances_the_run(self) -> None:
        run = self.start()
        self.queue.record_progress(run, checkpoint=make_checkpoint(messages=["a"]))
        self.runs.update("run", error=ERROR, attempts=3)
        self.queue.record_progress(run, checkpoint=_append(0, 1, "b"))
        assert (self.stored().error, self.stored().attempts) == (ERROR, 3)
        self.queue.record_progress(run, steps=[make_step()], checkpoint=_append(1, 2, "c"))
        assert (self.stored().error, self.stored().attempts) == (None, 0)
        assert self.checkpoints.find_one("run") == make_checkpoint(step_index=1, messages=["a", "b", "c"])

    @each(
        "misfit",
        {"a repeat": _append(6, 1, "b"), "a gap": _append(6, 3, "d"), "an older step": _append(4, 2, "c")},
    )
    def test_an_append_that_does_not_fit_refuses_the_whole_turn(self, misfit: CheckpointAppend) -> None:
        run = self.start()
        self.queue.record_progress(run, checkpoint=make_checkpoint(step_index=5, messages=["a", "b"]))
        with self.refused(InvalidRunStateError, "2 messages at step 5"):
            self.queue.record_progress(run, steps=[make_step(key="new")], checkpoint=misfit, renew=TTL * 2)

    def test_renew_answers_for_each_claim_in_order(self) -> None:
        lost = self.start("lost")
        self.time.advance(TTL)
        [taken] = self.claim_all()
        live, asked, ended = self.start("live"), self.start("asked"), self.start("ended")
        self.queue.cancel("asked")
        self.queue.finish(ended, "completed")
        self.time.advance(TTL)
        until = START + TTL * 3
        answers = self.queue.renew([live, lost, asked, ended, taken, live], TTL)
        assert answers == [
            Progress(False, until),
            None,
            Progress(True, until),
            None,
            *[Progress(False, until)] * 2,
        ]
        assert live.claim is not None
        assert self.stored("live") == replace(
            live, claim=replace(live.claim, expires_at=until), updated_at=until - TTL
        )
        assert (self.queue.renew([], TTL), self.due()) == ([], [])
        self.rejects(lambda bad: self.queue.renew([live, bad], TTL * 2), [None, replace(live, claim=None)])

    def test_the_error_of_a_backoff_stays_until_the_run_advances_or_ends(self) -> None:
        assert self.queue.release(self.start(), delay=TICK, error=ERROR).error == ERROR
        self.time.advance(TICK)
        assert self.queue.release(*self.claim_all()).error == ERROR
        [run] = self.claim_all()
        assert run.error == ERROR
        self.rejects(lambda error: self.queue.release(run, error=error), ["text"])
        assert self.queue.finish(run, "completed").error is None

    @each(
        "answer",
        {
            "an option": "yes",
            "several": ["no\0", "yes"],
            "none": [],
            "no text": {"other": "maybe"},
            "mixed": ["a", 1],
        },
    )
    def test_resume_holds_texts_to_the_waits_options(self, answer: object) -> None:
        self.queue.pause(self.start(), make_wait(options=OPTIONS))
        for wrong in ("Yes", "Label", "", ["yes", "maybe"], ("maybe",)):
            with self.refused(ValidationError, "'yes', 'no") as caught:
                self.queue.resume("run", "approval", wrong)
            assert caught.value.field == "answer"
        with self.refused(InvalidRunStateError):
            self.queue.resume("run", "another approval", "maybe")
        assert self.queue.resume("run", "approval", answer).answer == answer

    def test_every_call_returns_large_values_whole(self) -> None:
        large = "é" * 40_000
        for id in ("run", "other"):
            self.queue.submit(AGENT, large, id=id, conversation=ConversationBinding(self.scope, large))
        run, other = self.claim_all()
        assert (run, other) == (self.stored(), self.stored("other"))
        assert self.queue.pause(run, make_wait(body=large)) == self.stored()
        assert self.queue.resume("run", "approval", large) == self.stored()
        assert self.claim_all() == [self.stored()]
        assert self.queue.cancel("run") == self.stored()
        assert self.queue.finish(other, "failed", output=large, error=RunError("a", large)) == self.stored(
            "other"
        )
        assert self.stored().trigger.payload == self.stored().answer == self.stored("other").output == large

    def test_a_uuid_or_an_integer_names_a_run_in_every_queue_call(self) -> None:
        id: Any = UUID(int=7)
        assert self.queue.submit(AGENT, id=id).run_id == str(id)
        [run] = self.claim_all()
        self.queue.record_progress(run, steps=[make_step(id, key=1)], checkpoint=make_checkpoint(id))
        self.queue.pause(run, make_wait(id, options=[ApprovalOption(id=id, label="")]))
        assert self.queue.resume(id, id, id).answer == str(id)
        assert self.queue.retry(self.queue.cancel(id).id) == self.runs.find_one(id)
        assert (self.steps.find(id)[0].key, self.checkpoints.find_one_or_fail(id).run_id) == ("1", str(id))
        for call in (self.queue.cancel, self.queue.retry, self.runs.update, self.runs.find_one_or_fail):
            with self.refused(RunNotFoundError, "'8'"):
                call(8)  # type: ignore[arg-type]
