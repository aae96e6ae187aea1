"""Children, `queue.pause_for`, and what retention makes of both."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pytest

from chamvi_store_db import (
    ApprovalOption,
    ConversationBinding,
    InvalidRunStateError,
    Run,
    TriggerParent,
)
from chamvi_store_db.testing.contract.base import each, ids
from chamvi_store_db.testing.contract.conversations.base import IDENTITY
from chamvi_store_db.testing.contract.queue.base import QueueBase
from chamvi_store_db.testing.contract.samples import (
    AGENT,
    START,
    TICK,
    TTL,
    at,
    make_artifact,
    make_run,
    make_trigger,
    make_wait,
)

Ending = Callable[[QueueBase, Run], object]
ENDINGS: dict[str, Ending] = {
    "finish": lambda c, run: c.queue.finish(run, "failed"),
    "cancel": lambda c, run: c.queue.cancel(c.queue.release(run).id),
    "a release after a cancel": lambda c, run: (c.queue.cancel(run.id), c.queue.release(run)),
    "a pause after a cancel": lambda c, run: (c.queue.cancel(run.id), c.queue.pause_for(run, ["run"])),
    "update": lambda c, run: c.runs.update(run.id, status="completed"),
    "an update of the key too": lambda c, run: c.runs.update(run.id, status="failed", concurrency_key="new"),
}
HANDOFF = make_trigger(parent=TriggerParent(run_id="run", agent=AGENT, depth=1))
NEEDS: dict[str, dict[str, Any]] = {
    "an attachment": {"trigger": make_trigger(attachments=[make_artifact("file", "any")])},
    "a wait's artifact": {"waiting": make_wait(artifacts=["\0", "file"])},
    "an option's": {"waiting": make_wait(options=[ApprovalOption(id="a", label="A", artifacts=["file"])])},
    "a hand-off's parent": {"trigger": HANDOFF},
}


class FamilyCases(QueueBase):
    @each("end", ENDINGS)
    @pytest.mark.parametrize("key", [None, "key"])
    def test_a_paused_run_is_due_once_all_that_it_named_have_ended(
        self, end: Ending, key: str | None
    ) -> None:
        run = self.start()
        child, stranger = (
            self.start("child", "x", parent=run, concurrency_key=key),
            self.start("stranger", "y"),
        )
        self.add("ended", status="failed")
        self.runs.update("run", waiting=make_wait(), answer="yes")
        paused = self.queue.pause_for(run, ["child", "stranger", "child", "ended", "gone", "\0"])
        assert paused == self.stored() == replace(run, status="waiting", claim=None, attempts=0)
        end(self, child)
        assert (self.statuses("run"), self.due()) == (["waiting"], [])
        end(self, stranger)
        assert (self.statuses("run"), self.due()) == (["interrupted"], ["run"])

    @pytest.mark.parametrize("names", [[], ["ended", "gone"]], ids=["none", "over"])
    def test_a_pause_for_nothing_unfinished_is_due_at_once(self, names: list[str]) -> None:
        self.add("ended", status="completed")
        assert self.queue.pause_for(self.start(), names, timeout=TTL).available_at is None
        assert self.due() == ["run"]

    def test_a_pause_for_other_runs_times_out_and_cannot_be_answered(self) -> None:
        self.submit("slow", "x")
        self.queue.pause_for(self.start(), ["slow"], timeout=TTL)
        with self.refused(InvalidRunStateError):
            self.queue.resume("run", "approval", "yes")
        self.time.advance(TTL - TICK)
        assert self.due(agent=AGENT) == []
        self.time.advance(TICK)
        assert self.due(agent=AGENT) == ["run"]

    @pytest.mark.parametrize("then", ["question", "other run"])
    def test_an_earlier_pause_does_not_end_a_later_one(self, then: str) -> None:
        for id in ("first", "second"):
            self.submit(id, "x")
        self.queue.pause_for(self.start(), ["first"], timeout=TICK)
        self.time.advance(TICK)
        [run] = self.claim_all(agent=AGENT)
        self.queue.pause(run, make_wait()) if then == "question" else self.queue.pause_for(run, ["second"])
        self.queue.cancel("first")
        assert self.due(agent=AGENT) == []

    def test_a_run_that_ends_twice_counts_once_and_wakes_all_its_waiters(self) -> None:
        for id in "ab":
            self.submit(id, "x")
        self.queue.pause_for(self.start("both"), ["a", "b"])
        self.queue.pause_for(self.start("one"), ["a"])
        self.queue.retry(self.queue.cancel("a").id)
        self.queue.cancel("a")
        assert self.due(agent=AGENT) == ["one"]
        self.queue.cancel("b")
        assert self.due(agent=AGENT) == ["both"]

    def test_a_run_cannot_pause_for_itself_or_for_one_behind_it(self) -> None:
        self.add("ended", status="completed", concurrency_key="key")
        run = self.start(concurrency_key="key")
        self.submit("behind", concurrency_key="key")
        self.submit("later", concurrency_key="key", delay=TTL)
        self.submit("other agent", "x", concurrency_key="key")
        self.rejects(
            lambda names: self.queue.pause_for(run, names), [["run"], ["behind"], ["later"], "behind"]
        )
        assert self.queue.pause_for(run, ["ended", "other agent"]).status == "waiting"
        assert self.due() == ["other agent"]

    def test_a_replaced_worker_cannot_pause_for_runs(self) -> None:
        run = self.start()
        self.time.advance(TTL)
        self.due()
        with self.refused(InvalidRunStateError):
            self.queue.pause_for(run, [])

    def test_cancel_reaches_children_through_finished_ones_and_never_through_a_hand_off(self) -> None:
        run = self.start()
        done = self.start("done", parent=run)
        working = self.start("working", parent=done)
        self.queue.finish(done, "completed")
        self.submit("queued", "x", parent=working, concurrency_key="key")
        self.queue.pause_for(self.start("outsider"), ["queued"])
        self.submit("next", "x", concurrency_key="key")
        self.submit("of the hand-off", "y", parent=self.add("handed", agent="y", trigger=HANDOFF))
        assert self.queue.cancel("run").cancel_requested is True
        assert self.statuses("done", "working", "queued") == ["completed", "running", "cancelled"]
        assert self.stored("working").cancel_requested is True
        assert self.due() == ["outsider", "next", "handed", "of the hand-off"]

    def test_cancel_of_a_finished_run_still_reaches_its_children(self) -> None:
        parent = self.add(status="completed")
        self.submit("child", parent=parent)
        assert self.queue.cancel("run") == parent
        assert self.statuses("child") == ["cancelled"]

    def test_cancel_ends_on_runs_that_are_each_others_parent(self) -> None:
        for id, parent in ("ab", "ba"):
            self.add(
                id,
                trigger=make_trigger(parent=TriggerParent(kind="child", run_id=parent, agent=AGENT, depth=1)),
            )
        self.queue.cancel("a")
        assert self.statuses("a", "b") == ["cancelled"] * 2

    @pytest.mark.parametrize("asked_only", [False, True])
    def test_a_child_of_a_cancelled_parent_is_stored_cancelled(self, asked_only: bool) -> None:
        parent = self.start() if asked_only else self.submit()
        self.queue.cancel("run")
        child = self.submit("child", parent=parent, concurrency_key="key", key="key", delay=TTL)
        assert (child.status, child.finished_at, child.available_at) == ("cancelled", START, None)
        self.queue.enqueue(make_run("handed", trigger=HANDOFF, concurrency_key="key"))
        assert self.due() == ["handed"]

    def test_retry_touches_no_other_run(self) -> None:
        self.submit("child", parent=self.submit())
        self.queue.cancel("run")
        self.queue.retry("run")
        assert self.statuses("run", "child") == ["queued", "cancelled"]

    def _purged(self) -> int:
        dry, count = (self.retention.purge_finished(at(999), dry_run=dry_run) for dry_run in (True, False))
        assert dry == count
        return int(count)

    @each("fields", NEEDS)
    @pytest.mark.parametrize("by_update", [False, True])
    def test_a_purge_spares_what_an_unfinished_run_needs(
        self, fields: dict[str, Any], by_update: bool
    ) -> None:
        for id in ("run", "unneeded"):
            self.add(id, status="completed")
        self.artifacts.insert(make_artifact(), b"data")
        self.add("needy", status="waiting", **({} if by_update else fields))
        self.runs.update("needy", **(fields if by_update else {}))
        assert (self._purged(), self.artifacts.read("file")) == (1, b"data")
        self.runs.update("needy", status="failed", finished_at=at(9999))
        assert (self._purged(), self.artifacts.read("file")) == (1, None)

    def test_a_purge_spares_the_runs_that_an_unfinished_run_may_still_wait_for(self) -> None:
        run = self.start()
        self.queue.cancel(self.submit("child", "x", parent=run).id)
        self.add("named", status="completed")
        self.add("handed", status="completed", trigger=HANDOFF)
        self.queue.pause_for(run, ["named"])
        assert (self._purged(), ids(self.runs.find().data)) == (1, ["child", "named", "run"])
        self.queue.cancel("run")
        assert self._purged() == 3

    def test_an_erasure_takes_the_children_of_the_chats_runs(self) -> None:
        run = self.add(status="completed", conversation=ConversationBinding(self.scope, "hi"))
        self.submit("grandchild", parent=self.submit("child", parent=run))
        self.add("handed", status="completed", trigger=HANDOFF)
        self.runs.update("child", status="completed")
        with self.refused(InvalidRunStateError) as caught:
            self.retention.erase_conversation(IDENTITY)
        self.queue.cancel(caught.value.run_id)
        assert (caught.value.run_id, self.retention.erase_conversation(IDENTITY)) == ("grandchild", 3)
        assert ids(self.runs.find().data) == ["handed"]
