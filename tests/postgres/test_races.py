"""Interleavings forced on PostgreSQL: one side holds its transaction open while the other runs into it."""

from dataclasses import replace

import pytest
from sqlalchemy.exc import OperationalError

from chamvi_store_db import (
    ChamviError,
    CheckpointConversation,
    ConversationBinding,
    IdempotencyClaim,
    InvalidRunStateError,
    RunNotFoundError,
    TurnBusy,
    TurnReady,
    TurnStale,
    ValidationError,
    create_database_store,
)
from chamvi_store_db.testing import ManualClock
from chamvi_store_db.testing.contract import samples
from chamvi_store_db.testing.contract.samples import START, TTL, at, make_checkpoint, make_run, make_step

pytest_plugins = ["tests.support.clients"]

IDENTITY = samples.make_identity()


def each(argument, **table):
    return pytest.mark.parametrize(argument, table.values(), ids=table)


@pytest.fixture
def clock():
    return ManualClock(START)


@pytest.fixture
def database_url(database_url):
    """A call that waits when it should not fails its test, and does not hang it."""
    return f"{database_url}&options=-c%20lock_timeout%3D30s"


@pytest.fixture
def behind(store, admin, background):
    """The result or refusal of `second(store)`, which waits for a lock of `first(store)` until it commits."""

    def run(first, second):
        with store.transaction() as held:
            first(held)
            call = background(second, store)
            admin.await_waiter()
        try:
            return call.result()
        except ChamviError as error:
            return error

    return run


@pytest.fixture
def run(store):
    """A claimed run with a checkpoint, so that the next one is an append."""
    store.queue.enqueue(make_run())
    (run,) = store.queue.claim_next("first", TTL)
    store.queue.record_progress(run, checkpoint=make_checkpoint(messages=["a"]))
    return run


@pytest.fixture
def scope(store):
    return store.conversations.resolve(IDENTITY)


def take(store):
    return store.queue.claim_next("second", TTL)


def progress(store, run, messages=("a", "b")):
    checkpoint = make_checkpoint(step_index=1, messages=list(messages))
    return store.queue.record_progress(run, steps=[make_step()], checkpoint=checkpoint, renew=TTL)


HANDING_BACK = {
    "release": lambda store, run: store.queue.release(run),
    "pause": lambda store, run: store.queue.pause(run, samples.make_wait()),
}


@each(
    "write",
    append=progress,
    replacement=lambda store, run: progress(store, run, ["other"]),
    steps=lambda store, run: store.queue.record_progress(run, steps=[make_step()]),
    finish=lambda store, run: store.queue.finish(run, "completed"),
    **HANDING_BACK,
)
def test_a_write_that_waited_for_a_takeover_is_refused(store, clock, behind, run, write):
    clock.advance(TTL)
    assert isinstance(behind(take, lambda store: write(store, run)), InvalidRunStateError)
    stored = store.runs.find_one("run")
    assert (stored.status, stored.claim.owner[:6]) == ("running", "second")
    assert (store.steps.find("run"), store.checkpoints.find_one("run").messages) == ([], ["a"])


def test_a_takeover_passes_over_a_run_whose_progress_is_being_stored(store, clock, run):
    clock.advance(TTL)
    with store.transaction() as held:
        progress(held, run)
        assert take(store) == []
    assert take(store) == []
    assert store.queue.finish(run, "completed").status == "completed"


@each("hand_back", **HANDING_BACK)
@pytest.mark.parametrize("cancel_first", [True, False])
def test_a_cancel_is_not_lost_to_a_hand_back(store, behind, run, hand_back, cancel_first):
    calls = [lambda store: hand_back(store, run), lambda store: store.queue.cancel("run")]
    assert behind(*calls[:: -1 if cancel_first else 1]).status == "cancelled"
    assert store.runs.find_one("run").status == "cancelled"


def test_an_answer_that_waited_for_the_timeouts_worker_is_refused(store, engine, clock, behind, run):
    store.queue.pause(run, samples.make_wait())
    early = create_database_store(engine, clock=ManualClock(START))
    clock.advance(at(3600) - START)
    assert isinstance(behind(take, lambda _: early.queue.resume("run", "approval", 1)), InvalidRunStateError)
    assert store.runs.find_one("run").answer is None


@pytest.mark.parametrize("first", [["a", "b"], ["x"]], ids=["append", "replacement"])
@pytest.mark.parametrize("second", [["a", "c"], ["y"]], ids=["append", "replacement"])
@pytest.mark.parametrize("index", [1, 3], ids=["older", "newer"])
def test_of_two_saves_the_higher_is_stored_whole(store, engine, admin, behind, run, first, second, index):
    other = create_database_store(engine)  # as another process, which has read the checkpoint
    other.checkpoints.find_one("run")
    behind(
        lambda store: store.checkpoints.save(make_checkpoint(step_index=2, messages=first)),
        lambda _: other.checkpoints.save(make_checkpoint(step_index=index, messages=second)),
    )
    assert store.checkpoints.find_one("run").messages == (second if index > 2 else first)
    store.checkpoints.save(make_checkpoint(step_index=4, messages=["z"]))
    assert admin.value("SELECT count(*) FROM chamvi_checkpoint_messages") == 1


def test_a_run_that_comes_due_while_a_later_one_is_being_taken_neither_starts_nor_holds_up_a_claim(
    store, clock
):
    store.queue.submit("support", id="earlier", concurrency_key="key", delay=TTL / 2)
    store.queue.submit("support", id="taken", concurrency_key="key")
    with store.transaction() as held:
        (taken,) = take(held)
        clock.advance(TTL / 2)
        store.queue.submit("support", id="free")
        assert [run.id for run in store.queue.claim_next("other", TTL, limit=9)] == ["free"]
    assert take(store) == []
    store.queue.finish(taken, "completed")
    assert [run.id for run in take(store)] == ["earlier"]


def test_a_run_that_was_claimed_while_an_update_waited_to_displace_it_keeps_its_key(store, behind):
    store.queue.submit("support", id="earlier", concurrency_key="key", delay=TTL)
    store.queue.submit("support", id="taken", concurrency_key="key")
    behind(take, lambda store: store.runs.update("earlier", available_at=None))
    assert take(store) == []
    assert [run.id for run in store.runs.find(status="running").data] == ["taken"]


def test_a_claim_passes_over_a_locked_key_and_a_locked_agent(store, clock):
    store.queue.set_limit("limited", 5)
    store.queue.submit_many("limited", [1, 2])
    store.queue.submit("support", id="reminder", concurrency_key="key", delay=TTL / 2)
    with store.transaction() as held:
        assert len(take(held)) == 1
        held.queue.submit("support", id="later", concurrency_key="key")
        clock.advance(TTL / 2)
        store.queue.submit("support", id="free")
        assert [run.id for run in store.queue.claim_next("other", TTL, limit=9)] == ["free"]
    assert [run.agent for run in take(store) + take(store)] == ["limited", "support"]
    assert store.runs.find_one("reminder").status == "running"


@pytest.mark.parametrize("cancel_first", [True, False])
def test_a_child_that_is_submitted_as_its_parent_is_cancelled_is_cancelled(store, behind, run, cancel_first):
    calls = (
        lambda store: store.queue.cancel("run"),
        lambda store: store.queue.submit("x", id="child", parent=run),
    )
    behind(*calls if cancel_first else reversed(calls))
    assert store.runs.find_one("child").status == "cancelled"


def test_an_open_submit_of_a_child_holds_up_no_turn_of_its_parent(store, run):
    with store.transaction() as held:
        held.queue.submit("x", parent=run, concurrency_key="key")
        store.queue.record_progress(run, steps=[make_step()], renew=TTL)
        assert store.queue.release(run).status == "interrupted"


@pytest.mark.parametrize("pause_first", [True, False])
def test_a_run_that_ends_as_another_pauses_for_it_wakes_it(store, behind, run, pause_first):
    store.queue.submit("x", id="other")
    (other,) = take(store)
    calls = (
        lambda store: store.queue.pause_for(run, ["other"]),
        lambda store: store.queue.finish(other, "failed"),
    )
    behind(*calls if pause_first else reversed(calls))
    assert [run.id for run in take(store)] == ["run"]


@pytest.mark.parametrize("submit_first", [True, False])
def test_a_run_that_joins_a_line_as_its_holder_ends_is_not_stranded(store, behind, submit_first):
    store.queue.submit("x", concurrency_key="key")
    (holder,) = take(store)
    calls = (
        lambda store: store.queue.submit("x", id="next", concurrency_key="key"),
        lambda store: store.queue.finish(holder, "failed"),
    )
    behind(*calls if submit_first else reversed(calls))
    assert [run.id for run in take(store)] == ["next"]


def test_an_old_snapshot_cannot_join_a_line_that_has_emptied_since(store, engine):
    store.queue.submit("x", id="holder", concurrency_key="key")
    with engine.connect().execution_options(isolation_level="REPEATABLE READ") as connection:
        store.using(connection).runs.find()
        store.queue.cancel("holder")
        with pytest.raises(OperationalError, match="serialize"):
            store.using(connection).queue.submit("x", concurrency_key="key")


def test_renew_waits_for_no_run_that_a_transaction_holds(store, clock, run):
    store.queue.submit("x")
    (other,) = take(store)
    clock.advance(TTL / 2)
    with store.transaction() as held:
        held.queue.record_progress(run)
        answers = store.queue.renew([run, other], TTL)
    assert [answer.claim_expires_at for answer in answers] == [START + TTL, START + TTL * 1.5]


def test_a_follower_misses_no_step_of_two_that_commit_out_of_order(store, behind, run):
    behind(
        lambda held: held.steps.insert(make_step(index=1)),
        lambda store: store.steps.insert(make_step(index=0)),
    )
    store.queue.finish(run, "completed")
    assert [step.index for step in store.steps.follow("run")] == [1, 0]


def test_a_worker_does_not_start_the_second_run_of_a_key_while_the_first_is_being_taken(store):
    for id in "ab":
        store.queue.enqueue(make_run(id, concurrency_key="key"))
    with store.transaction() as held:
        assert [run.id for run in take(held)] == ["a"]
        assert take(store) == []


def test_one_id_enqueued_under_two_keys_claims_only_the_first(store, behind):
    result = behind(
        *(lambda store, key=key: store.queue.enqueue(make_run(), scope="", key=key) for key in "ab")
    )
    assert result == IdempotencyClaim(False, "run")
    assert [store.idempotency.claim("", key, "other", TTL).created for key in "ab"] == [False, True]


def test_one_key_enqueued_with_two_ids_stores_only_the_first(store, behind):
    result = behind(*(lambda store, id=id: store.queue.enqueue(make_run(id), key="key") for id in "ab"))
    assert (result, store.runs.find().total) == (IdempotencyClaim(False, "a"), 1)


def test_a_claim_that_waited_for_the_purge_of_its_key_wins_it(store, clock, behind):
    store.idempotency.claim("", "key", "old", TTL)
    clock.advance(TTL)
    result = behind(
        lambda store: store.purge_expired(), lambda store: store.idempotency.claim("", "key", "new", TTL)
    )
    assert result == IdempotencyClaim(True, "new")
    assert store.idempotency.claim("", "key", "late", TTL).run_id == "new"


def test_a_refused_claim_whose_winner_is_purged_before_the_second_look_wins(store, behind, monkeypatch):
    run = store._executor.run

    def purging_between_looks(statement, params):
        if not (rows := run(statement, params)):
            assert store.idempotency.purge_expired(at(99)) == 1
        return rows

    monkeypatch.setattr(store._executor, "run", purging_between_looks)
    result = behind(*(lambda store, id=id: store.idempotency.claim("", "key", id, TTL) for id in "ab"))
    assert result == IdempotencyClaim(True, "b")


def test_a_purge_passes_over_leases_that_are_being_taken_over(store, clock):
    def take_both(store):
        return store.locks.acquire("key", "owner", TTL), store.idempotency.claim(
            "", "key", "run", TTL
        ).created

    take_both(store)
    clock.advance(TTL)
    with store.transaction() as held:
        assert take_both(held) == (True, True)
        store.purge_expired()
    assert take_both(store) == (False, False)


DELETIONS = {
    "purge": lambda store: store.retention.purge_finished(at(1)),
    "delete": lambda store: store.retention.delete_run("run"),
}
each_child = each(
    "write",
    step=lambda store: store.steps.insert(make_step()),
    append=lambda store: store.checkpoints.save(make_checkpoint(messages=["a", "b"])),
    replacement=lambda store: store.checkpoints.save(make_checkpoint(messages=["other"])),
)


@each_child
@each("delete", **DELETIONS)
def test_a_write_that_waited_for_its_runs_deletion_leaves_no_orphan(store, admin, behind, run, delete, write):
    store.queue.finish(run, "completed")
    assert isinstance(behind(delete, write), RunNotFoundError)
    assert admin.rows() == []


@each_child
def test_a_deletion_that_waited_for_a_write_removes_it_too(store, admin, behind, run, write):
    store.queue.finish(run, "completed")

    def write_beside_a_purge(held):
        write(held)
        assert DELETIONS["purge"](store) == 0  # and does not wait

    assert behind(write_beside_a_purge, DELETIONS["delete"]) is True
    assert admin.rows() == []


def begin(scope, run_id="run"):
    return lambda store: store.conversations.begin_turn(scope, run_id, "hello")


@each("delete", **DELETIONS)
def test_a_turn_that_waited_for_its_runs_deletion_is_refused(store, behind, scope, delete):
    store.runs.insert(make_run(status="completed"))
    assert isinstance(behind(delete, begin(scope)), RunNotFoundError)
    assert store.conversations.active_run(scope) is None
    assert store.conversations.find_items(scope, limit=1).total == 0


def test_retention_spares_a_run_that_is_beginning_a_turn(store, behind, scope):
    store.runs.insert(make_run(status="completed"))

    def begin_beside_a_purge(held):
        begin(scope)(held)
        assert DELETIONS["purge"](store) == 0

    assert isinstance(behind(begin_beside_a_purge, DELETIONS["delete"]), InvalidRunStateError)
    assert store.conversations.active_run(scope) == "run"


def test_a_turn_that_waited_for_another_is_busy(store, behind, scope):
    for id in "ab":
        store.runs.insert(make_run(id))
    assert behind(begin(scope, "a"), begin(scope, "b")) == TurnBusy("a")


def test_a_turn_that_waited_for_the_last_to_end_recalls_its_reply(store, behind, scope):
    for id in "ab":
        store.runs.insert(make_run(id))

    def whole_turn(held):
        begin(scope, "a")(held)
        held.conversations.prepare_emit(scope, item_id="reply", run_id="a", text="hi")
        held.conversations.end_turn(scope, "a", confirmed_emit_ids=["reply"])

    turn = behind(whole_turn, begin(scope, "b"))
    assert isinstance(turn, TurnReady)
    assert turn.snapshot.item_ids == ["user:a", "reply"]


def erase(store):
    return store.retention.erase_conversation(IDENTITY)


each_clearing = each(
    "clear",
    reset=lambda store: store.conversations.reset(IDENTITY, keep_notes=False),
    delete=lambda store: store.conversations.delete(IDENTITY),
    erase=erase,
)


@each_clearing
def test_a_turn_that_waited_for_a_clearing_is_stale(store, admin, behind, scope, clear):
    store.runs.insert(make_run())
    assert behind(clear, begin(scope)) == TurnStale()
    assert admin.value("SELECT count(*) FROM chamvi_conversation_items") == 0


@each_clearing
def test_a_clearing_that_waited_for_a_turn_is_refused(store, behind, scope, clear):
    store.runs.insert(make_run())
    assert isinstance(behind(begin(scope), clear), InvalidRunStateError)
    assert store.conversations.active_run(scope) == "run"


@each_clearing
@each(
    "write",
    emit=lambda chats, scope: chats.prepare_emit(scope, item_id="late", run_id="run", text="late"),
    note=lambda chats, scope: chats.apply_note(scope, samples.make_set_note(text="late")),
)
def test_late_work_of_an_ended_turn_does_not_reach_the_cleared_chat(
    store, admin, behind, scope, clear, write
):
    store.runs.insert(make_run())
    begin(scope)(store)
    result = behind(
        lambda held: (held.conversations.end_turn(scope, "run"), clear(held)),
        lambda store: write(store.conversations, scope),
    )
    assert isinstance(result, InvalidRunStateError)
    assert "late" not in "".join(admin.rows())


def bound(scope, **fields):
    return make_run("bound", conversation=ConversationBinding(scope, "late"), **fields)


def bound_checkpoint(scope):
    return make_checkpoint(messages=["a", "late"], conversation=CheckpointConversation(scope.id, 0))


@each(
    "bind",
    insert=lambda store, scope, run: store.runs.insert(bound(scope)),
    enqueue=lambda store, scope, run: store.queue.enqueue(bound(scope), key="late"),
    update=lambda store, scope, run: store.runs.update("run", conversation=bound(scope).conversation),
    save=lambda store, scope, run: store.checkpoints.save(bound_checkpoint(scope)),
    progress=lambda store, scope, run: store.queue.record_progress(run, checkpoint=bound_checkpoint(scope)),
)
def test_a_binding_that_waited_for_an_erasure_is_refused(admin, behind, scope, run, bind):
    assert isinstance(behind(erase, lambda store: bind(store, scope, run)), ValidationError)
    assert "late" not in "".join(admin.rows())


def test_an_erasure_that_waited_for_a_binding_sees_that_run(store, admin, behind, scope):
    refusal = behind(lambda held: held.queue.enqueue(bound(scope)), erase)
    assert refusal.run_id == "bound"
    store.queue.cancel("bound")
    finished = replace(bound(scope, status="completed"), id="finished")
    assert behind(lambda held: held.runs.insert(finished), erase) == 2
    assert "late" not in "".join(admin.rows())
