"""Races between threads. The name of every case here starts with `test_race`."""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from threading import Barrier
from typing import Any

import pytest

from chamvi_store_db import (
    Artifact,
    ChamviError,
    ConversationBinding,
    Effect,
    InvalidRunStateError,
    Run,
    RunNotFoundError,
    TurnBusy,
    TurnReady,
    TurnStale,
    ValidationError,
)
from chamvi_store_db.testing.contract.base import each, ids
from chamvi_store_db.testing.contract.conversations.base import IDENTITY, ChatCases
from chamvi_store_db.testing.contract.conversations.scopes import CLEARINGS
from chamvi_store_db.testing.contract.locks import LEASES, Lease
from chamvi_store_db.testing.contract.queue.work import FENCED
from chamvi_store_db.testing.contract.samples import (
    AGENT,
    TTL,
    at,
    make_artifact,
    make_checkpoint,
    make_identity,
    make_run,
    make_step,
    make_wait,
)

RACERS = ["a", "b", "c", "d"]
ROUNDS = [str(n) for n in range(8)]


def race(*calls: Callable[[], object]) -> list[Any]:
    """Starts the calls together, a thread each. Gives each one's result, or the `ChamviError` it raised."""
    barrier = Barrier(len(calls))

    def run(call: Callable[[], object]) -> object:
        barrier.wait()
        try:
            return call()
        except ChamviError as error:
            return error

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)  # else a store in memory finishes each call before the next thread runs
    try:
        with ThreadPoolExecutor(len(calls)) as pool:
            return list(pool.map(run, calls))
    finally:
        sys.setswitchinterval(interval)


def everyone(call: Callable[..., object], *arguments: object) -> list[Any]:
    """Races `call(*arguments, racer)` for every racer."""
    return race(*(partial(call, *arguments, racer) for racer in RACERS))


def winner(results: list[Any], won: Callable[[Any], bool] = lambda result: result is True) -> str:
    winners = [racer for racer, result in zip(RACERS, results, strict=True) if won(result)]
    assert len(winners) == 1, results
    return winners[0]


class RaceCases(ChatCases):
    @each("take", LEASES)
    def test_race_for_a_new_or_expired_lease_has_one_winner(self, take: Lease) -> None:
        self.add()
        for _ in ROUNDS:
            assert sorted(everyone(take, self)) == [False, False, False, True]
            self.time.advance(TTL)

    def test_race_for_a_key_tells_everyone_the_winner(self) -> None:
        for key in ROUNDS[:4] * 2:
            claims = everyone(lambda key, me: self.idempotency.claim("scope", key, me, TTL), key)
            assert {claim.run_id for claim in claims} == {winner(claims, lambda claim: claim.created)}
            self.time.advance(TTL)

    def test_race_of_a_purge_with_a_takeover_keeps_the_new_lease(self) -> None:
        purge = self.extra("purge_expired")
        for _ in ROUNDS:
            takes = [LEASES["lock"], LEASES["idempotency key"]]
            assert race(purge, *(partial(take, self, "new") for take in takes))[1:] == [True, True]
            assert [take(self, "late") for take in takes] == [False, False]
            self.time.advance(TTL)

    def test_race_to_insert_a_run_keeps_the_winners(self) -> None:
        for id in ROUNDS:
            inserted = everyone(lambda id, me: self.runs.insert(make_run(id, output=me)), id)
            assert self.stored(id).output == winner(inserted)

    def test_race_of_guarded_updates_has_one_winner(self) -> None:
        def start(id: str, me: str) -> Run:
            return self.runs.update(id, expect_status="queued", status="running", output=me)

        for id in ROUNDS:
            results = everyone(start, self.add(id).id)
            assert self.stored(id).output == winner(
                results, lambda r: not isinstance(r, InvalidRunStateError)
            )

    def test_race_of_updates_to_different_fields_loses_none(self) -> None:
        for id in ROUNDS:
            run = self.add(id)
            changes: dict[str, Any] = {"output": 1, "answer": 2, "address": "room", "attempts": 3}
            race(*(partial(self.runs.update, id, **{name: value}) for name, value in changes.items()))
            assert self.stored(id) == replace(run, **changes)

    def test_race_of_checkpoints_keeps_the_highest_and_tears_none(self) -> None:
        self.add()
        start = make_checkpoint(messages=[])
        self.checkpoints.save(start)
        for _ in ROUNDS:
            tails = enumerate([["a"], ["b", "b"], ["c"]], start.step_index + 1)
            saves = [make_checkpoint(step_index=n, messages=start.messages + tail) for n, tail in tails]
            read = partial(self.checkpoints.find_one, "run")
            seen = race(read, *(partial(self.checkpoints.save, checkpoint) for checkpoint in saves))[0]
            assert seen in [start, *saves]
            start = saves[-1]
            assert read() == start

    @pytest.mark.parametrize("call", ["insert", "save"])
    def test_race_of_runs_for_an_artifact_id_keeps_the_winners(self, call: str) -> None:
        write = getattr(self.artifacts, call)
        for id in ROUNDS:
            results = everyone(lambda id, me: write(make_artifact(id, me), me.encode()), id)
            me = winner(results, lambda result: result is True or isinstance(result, Artifact))
            assert (self.artifacts.find_one(id), self.artifacts.read(id)) == (
                make_artifact(id, me),
                me.encode(),
            )

    def test_race_to_insert_an_effect_keeps_the_winners(self) -> None:
        for key in ROUNDS:
            me = winner(everyone(self.extra("effects.insert"), key))
            assert self.effects.find_one(key) == Effect(me)

    def test_race_of_set_many_in_opposite_orders_mixes_nothing(self) -> None:
        set_many = self.extra("state.set_many")
        keys = [str(n) for n in range(40)]
        for _ in ROUNDS:
            everyone(lambda me: set_many(AGENT, dict.fromkeys(keys[:: 1 if me in "ac" else -1], me)))
            assert len({entry.value for entry in self.state.find(AGENT)}) == 1

    def test_race_of_deliveries_enqueues_one_run(self) -> None:
        for key in ROUNDS:
            claims = everyone(lambda key, me: self.queue.enqueue(make_run(key + me), key=key), key)
            assert {claim.run_id for claim in claims} == {key + winner(claims, lambda claim: claim.created)}
        assert self.runs.find().total == len(ROUNDS)

    def test_race_to_enqueue_one_id_claims_only_the_winners_key(self) -> None:
        for id in ROUNDS:
            claims = everyone(lambda id, me: self.queue.enqueue(make_run(id), scope=id, key=me), id)
            held = [not self.idempotency.claim(id, key, "late", TTL).created for key in RACERS]
            assert winner(held) == winner(claims, lambda claim: claim.created)

    def test_race_of_workers_takes_each_run_once_and_each_key_in_turn(self) -> None:
        queue = self.queue
        added = [self.add(f"{n:02}", concurrency_key=["x", "y", None][n % 3]) for n in range(30)]
        taken: list[Run] = []

        def work(me: str) -> None:
            while runs := queue.claim_next(me, TTL, limit=2):
                taken.extend(runs)
                for run in runs:
                    if run.concurrency_key:
                        running = self.runs.find(status="running", concurrency_key=run.concurrency_key)
                        assert ids(running.data) == [run.id]
                    queue.finish(run, "completed")

        assert everyone(work) == [None] * len(RACERS)
        assert sorted(ids(taken)) == ids(added)
        for key in "xy":
            line = [run.id for run in taken if run.concurrency_key == key]
            assert line == sorted(line)

    def test_race_of_a_takeover_with_progress_lets_one_through(self) -> None:
        for id in ROUNDS:
            run = self.take(id)
            self.time.advance(TTL)
            write = partial(FENCED["record_progress"], self, run)
            progress, taken = race(write, partial(self.queue.claim_next, "rival", TTL))
            assert isinstance(progress, InvalidRunStateError) is bool(taken)
            assert len(self.steps.find(id)) == bool(self.checkpoints.find_one(id)) == (not taken)
            self.runs.update(id, status="completed")

    @pytest.mark.parametrize("call", ["release", "pause"])
    def test_race_with_a_worker_never_loses_a_cancel(self, call: str) -> None:
        for id in ROUNDS:
            race(partial(FENCED[call], self, self.take(id)), partial(self.queue.cancel, id))
            assert self.stored(id).status == "cancelled"

    def test_race_of_answers_keeps_the_winners(self) -> None:
        for id in ROUNDS:
            self.add(id, status="waiting", waiting=make_wait())
            results = everyone(self.queue.resume, id, "approval")
            assert self.stored(id).answer == winner(results, lambda result: isinstance(result, Run))

    def test_race_of_a_deletion_with_late_progress_leaves_no_orphan(self) -> None:
        for id in ROUNDS:
            self.add(id, status="completed")
            deleted, *late = race(
                partial(self.retention.delete_run, id),
                partial(self.steps.insert, make_step(id)),
                partial(self.checkpoints.save, make_checkpoint(id)),
            )
            assert deleted is True
            assert all(result is None or isinstance(result, RunNotFoundError) for result in late)
            assert (self.steps.find(id), self.checkpoints.find_one(id)) == ([], None)

    def test_race_for_a_new_chat_gives_one_scope_and_one_owner(self) -> None:
        chats = self.chats
        for racer in RACERS:
            self.add(racer)
        for chat in ROUNDS:
            turns = everyone(lambda c, me: chats.begin_turn(chats.resolve(c), me, "hi"), make_identity(chat))
            me = winner(turns, lambda turn: isinstance(turn, TurnReady))
            assert turns.count(TurnBusy(me)) == len(RACERS) - 1
            assert self.item_ids(chats.resolve(make_identity(chat))) == [f"user:{me}"]

    def test_race_of_retries_journals_a_reply_and_applies_a_note_once(self) -> None:
        self.begin()
        for id in ROUNDS:
            assert sorted(everyone(lambda id, me: self.emit(id), id)) == [False, False, False, True]
            results = everyone(lambda id, me: self.note(me, id=id), id)
            assert results == results[:1] * len(RACERS)

    @each("clear", CLEARINGS)
    def test_race_of_clearing_with_a_turn_lets_one_through(
        self, clear: Callable[[ChatCases], object]
    ) -> None:
        for id in ROUNDS:
            begin = partial(self.chats.begin_turn, self.scope, self.add(id).id, "hello")
            turn, cleared = race(begin, partial(clear, self))
            if isinstance(cleared, InvalidRunStateError):
                assert self.chats.active_run(self.scope) == id
                self.end(id)
            else:
                assert (turn, self.item_ids()) == (TurnStale(), [])

    def test_race_of_a_purge_with_a_turn_never_deletes_the_owner(self) -> None:
        for id in ROUNDS:
            self.add(id, status="completed")
            begin = partial(self.chats.begin_turn, self.scope, id, "hello")
            turn, _ = race(begin, partial(self.retention.purge_finished, at(9)))
            assert isinstance(turn, TurnReady if self.runs.find_one(id) else RunNotFoundError)
            self.end(id)

    def test_race_of_an_erasure_with_a_new_run_lets_one_through(self) -> None:
        for id in ROUNDS:
            insert = partial(
                self.runs.insert, make_run(id, conversation=ConversationBinding(self.scope, "hi"))
            )
            inserted, erased = race(insert, partial(self.retention.erase_conversation, IDENTITY))
            if inserted is True:
                assert isinstance(erased, InvalidRunStateError)
                self.runs.update(id, status="cancelled")
            else:
                assert isinstance(inserted, ValidationError)
                assert self.runs.find().total == 0
