"""`queue.submit` and `queue.submit_many`, and finding runs by what they set."""

from datetime import datetime, timedelta
from typing import Any
from uuid import UUID

import pytest
from opentelemetry import trace

from chamvi_store_db import (
    ConversationBinding,
    IdempotencyClaim,
    RepositoryNotFoundError,
    TriggerParent,
    ValidationError,
)
from chamvi_store_db.testing.contract.base import each, ids
from chamvi_store_db.testing.contract.conversations.base import IDENTITY
from chamvi_store_db.testing.contract.queue.base import QueueBase
from chamvi_store_db.testing.contract.samples import AGENT, START, TICK, TTL, at, make_identity, make_trigger

BAD_OPTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "a high priority": ("priority", {"priority": 101}),
    "a low priority": ("priority", {"priority": -101}),
    "a priority in words": ("priority", {"priority": "high"}),
    "too many labels": ("labels", {"labels": {str(n): "" for n in range(33)}}),
    "a long label": ("labels", {"labels": {"a": "x" * 256}}),
    "a long name of a label": ("labels", {"labels": {"x" * 256: "a"}}),
    "a label that is no text": ("labels", {"labels": {"a": None}}),
    "labels in a list": ("labels", {"labels": ["a"]}),
    "both a delay and a time": ("delay", {"delay": TTL, "at": START}),
    "a delay in seconds": ("delay", {"delay": 30}),
    "a time with no zone": ("at", {"at": datetime.fromisoformat("2030-01-01")}),
    "a parent's id": ("parent", {"parent": "run"}),
    "a scope for a binding": ("conversation", {"conversation": "chat"}),
    "no ttl": ("ttl", {"ttl": timedelta(0)}),
}


class SubmitCases(QueueBase):
    def test_submit_builds_a_queued_run_and_its_trigger(self) -> None:
        labels = {"tenant": "é", "a": ""}
        options = {"key": "k", "concurrency_key": 7, "priority": -100, "labels": labels, "address": "room"}
        claim = self.queue.submit(AGENT, {"order": 7}, **options)
        run = self.stored(claim.run_id)
        assert (claim.created, run.status, run.agent, run.created_at) == (True, "queued", AGENT, START)
        assert (run.concurrency_key, run.priority, run.address) == ("7", -100, "room")
        assert repr(run.labels) == repr(labels)
        trigger = run.trigger
        assert (trigger.payload, trigger.received_at, trigger.idempotency_key) == ({"order": 7}, START, "k")
        assert (trigger.parent, trigger.traceparent, run.available_at) == (None, None, None)

    def test_submitted_ids_sort_by_time_and_then_in_order(self) -> None:
        made = []
        for step in (timedelta(0), TICK, TTL) * 4:
            self.time.advance(step)
            made += [
                self.queue.submit(AGENT).run_id,
                *(claim.run_id for claim in self.queue.submit_many(AGENT, [1, 2])),
            ]
        assert made == sorted(set(made)) == ids(self.runs.find().data)
        assert {UUID(id).version for id in made} == {7}

    def test_the_key_of_a_submit_is_scoped_by_agent_and_conversation(self) -> None:
        def submit(agent: str, chat: str | None = None, **options: Any) -> bool:
            binding = chat and ConversationBinding(self.chats.resolve(make_identity(chat)), "hi")
            return bool(self.queue.submit(agent, key=1, ttl=TTL, conversation=binding, **options).created)

        first = self.queue.submit(AGENT, key="1", ttl=TTL).run_id
        assert self.queue.submit(AGENT, "again", key=1) == IdempotencyClaim(False, first)
        assert [submit("other"), submit(AGENT, IDENTITY.chat), submit(AGENT, "second")] == [True] * 3
        self.chats.reset(IDENTITY, keep_notes=True)
        assert submit(AGENT, IDENTITY.chat) is False
        self.time.advance(TTL)
        assert submit(AGENT) is True

    def test_submit_with_a_stored_id_or_an_empty_key_goes_by_the_id(self) -> None:
        claims = [self.queue.submit(AGENT, n, id=id, key="") for n, id in enumerate("aba")]
        assert [claim.created for claim in claims] == [True, True, False]
        assert self.stored("a").trigger.payload == 0

    @each("when", {"delay": {"delay": TTL}, "at": {"at": START + TTL}})
    def test_submit_can_start_a_run_later(self, when: dict[str, Any]) -> None:
        assert self.submit(**when).available_at == START + TTL
        self.time.advance(TTL - TICK)
        assert self.due() == []
        self.time.advance(TICK)
        assert self.due() == ["run"]

    def test_submit_makes_a_child_one_deeper_than_its_parent(self) -> None:
        child = self.submit("child", "helper", parent=self.submit())
        assert child.trigger.parent == TriggerParent(kind="child", run_id="run", agent=AGENT, depth=1)
        parent = TriggerParent(kind="child", run_id="child", agent="helper", depth=2)
        assert self.submit("grandchild", parent=child).trigger.parent == parent

    def test_submit_keeps_the_callers_trace_context(self) -> None:
        context = trace.SpanContext(0xABC, 0xDE, is_remote=False, trace_flags=trace.TraceFlags(1))
        with trace.use_span(trace.NonRecordingSpan(context)):
            claims = [self.queue.submit(AGENT), *self.queue.submit_many(AGENT, [1])]
        assert {self.stored(claim.run_id).trigger.traceparent for claim in claims} == {
            f"00-{0xABC:032x}-{0xDE:016x}-01"
        }

    @pytest.mark.parametrize("name", BAD_OPTIONS)
    def test_submit_names_a_bad_option_and_writes_nothing(self, name: str) -> None:
        field, options = BAD_OPTIONS[name]
        with self.refused(ValidationError, field) as caught:
            self.queue.submit(AGENT, key="key", **options)
        assert caught.value.field == field
        assert (
            self.queue.submit(AGENT, key="key", labels={str(n): "x" * 255 for n in range(32)}).created is True
        )

    def test_submit_many_answers_in_order_and_starts_one_run_for_a_key(self) -> None:
        old = self.queue.submit(AGENT, "old", key="z").run_id
        self.queue.submit(AGENT, "expired", id="expired", key="e", ttl=TICK, priority=-1)
        self.time.advance(TICK)
        keys = ["b", "z", "a", "b", None, "", "z", "e"]
        claims = self.queue.submit_many(AGENT, range(8), keys=keys, priority=5, labels={"a": "b"})
        assert [claim.created for claim in claims] == [True, False, True, False, True, True, False, True]
        assert [claims[n].run_id for n in (1, 3, 6)] == [old, claims[0].run_id, old]
        runs = self.claim_all()
        assert [run.trigger.payload for run in runs] == [0, 2, 4, 5, 7, "old", "expired"]
        assert (runs[0].id, runs[0].priority, runs[0].labels) == (claims[0].run_id, 5, {"a": "b"})
        assert self.queue.submit(AGENT, key="a") == IdempotencyClaim(False, claims[2].run_id)

    def test_submit_many_stores_all_or_nothing(self) -> None:
        bad: list[dict[str, Any]] = [
            {"payloads": [1, object()]},
            {"payloads": "ab"},
            {"payloads": {"a": 1, "b": 2}},
            {"keys": ["a"]},
            {"keys": ["a", "b\0"]},
            {"priority": 101},
        ]
        self.rejects(
            lambda part: self.queue.submit_many(AGENT, **{"payloads": [1, 2], "keys": ["a", "b"]} | part), bad
        )
        assert self.queue.submit_many(AGENT, []) == []
        assert self.queue.submit(AGENT, key="a").created is True

    def _found(self, **filters: Any) -> list[str]:
        find_after, runs = self.extra("runs.find_after"), self.extra("runs")
        page = runs.find(**filters)
        assert find_after(None, limit=99, **filters) == page.data == runs.find(limit=99, **filters).data
        assert find_after(None, limit=1, order="desc", **filters) == page.data[-1:]
        assert page.total == len(page.data)
        return ids(page.data)

    def test_runs_are_found_by_all_the_labels_given(self) -> None:
        self.submit("a", labels={"tenant": "x", "kind": "refund"})
        self.submit("b", labels={"tenant": "x"})
        self.submit("c", "other", labels={"kind": "x"})
        self.submit("d")
        assert self._found(labels={"tenant": "x"}) == ["a", "b"]
        assert self._found(labels={"kind": "refund", "tenant": "x"}) == ["a"]
        assert self._found(labels={"kind": "x"}, agent=AGENT) == self._found(labels={"tenant": "\0"}) == []
        assert self._found(labels={}) == ["a", "b", "c", "d"]
        self.runs.update("a", labels=None)
        self.runs.update("d", labels={"tenant": "x"})
        assert self._found(labels={"tenant": "x"}) == ["b", "d"]
        with pytest.raises(RepositoryNotFoundError):
            self.extra("runs").find_or_fail(labels={"kind": "refund"})

    def test_a_rare_label_is_found_behind_many_other_runs(self) -> None:
        self.queue.submit_many(AGENT, range(200), labels={"tenant": "common"})
        self.submit("zebra", labels={"tenant": "rare"})
        assert ids(self.extra("runs.find_after")(None, limit=1, labels={"tenant": "rare"})) == ["zebra"]

    def test_runs_are_found_by_parent_and_by_time(self) -> None:
        parent = self.submit()
        self.time.advance(at(1) - START)
        self.submit("child", parent=parent)
        handoff = make_trigger(parent=TriggerParent(run_id="run", agent=AGENT, depth=1))
        self.add("handed", trigger=handoff, created_at=at(2))
        assert self._found(parent="run") == self._found(since=at(1)) == ["child", "handed"]
        assert self._found(before=at(2)) == ["run", "child"]
        assert self._found(parent="run", since=at(1), before=at(2), agent=AGENT) == ["child"]
        assert (
            self._found(parent="child")
            == self._found(parent="\0")
            == self._found(since=at(2), before=at(1))
            == []
        )
