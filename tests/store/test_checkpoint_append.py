"""`CheckpointAppend`: a caller hands over only the new messages."""

from functools import partial

import pytest

from chamvi_store_db import CheckpointAppend, InvalidRunStateError, ValidationError, create_database_store
from chamvi_store_db.testing.contract import races
from chamvi_store_db.testing.contract.samples import (
    START,
    TTL,
    make_checkpoint,
    make_run,
    make_step,
    make_wait,
)


def append(after, *messages, step_index=1, **fields):
    return CheckpointAppend(
        run_id="run", step_index=step_index, after=after, messages=list(messages), created_at=START, **fields
    )


def begun(store):
    store.queue.enqueue(make_run())
    (run,) = store.queue.claim_next("worker", TTL)
    store.queue.record_progress(run, checkpoint=make_checkpoint(messages=["a", "b"]))
    return run


def test_appends_and_whole_saves_mix(any_store):
    run, checkpoints = begun(any_store), any_store.checkpoints
    checkpoints.save(append(2, "c", {"d": 1.0}))
    any_store.queue.record_progress(run, checkpoint=append(4, step_index=2, finish_reason="stop"))
    whole = make_checkpoint(step_index=2, messages=["a", "b", "c", {"d": 1.0}], finish_reason="stop")
    assert checkpoints.find_one("run") == whole
    checkpoints.save(make_checkpoint(step_index=3, messages=["a", "B", "c", {"d": 1.0}, "e"]))
    checkpoints.save(append(5, "f", step_index=3))
    assert checkpoints.find_one("run").messages == ["a", "B", "c", {"d": 1.0}, "e", "f"]


@pytest.mark.parametrize("misfit", [append(2, "c"), append(4, "e"), append(3, "d", step_index=0)])
def test_a_repeat_a_gap_or_an_older_step_writes_nothing(any_store, misfit):
    run = begun(any_store)
    any_store.queue.record_progress(run, steps=[make_step()], checkpoint=append(2, "c"))
    for write in (
        any_store.checkpoints.save,
        lambda c: any_store.queue.record_progress(run, steps=[make_step()], checkpoint=c),
    ):
        with pytest.raises(InvalidRunStateError, match="has 3 messages at step 1"):
            write(misfit)
    assert any_store.checkpoints.find_one("run").messages == ["a", "b", "c"]
    assert len(any_store.steps.find("run")) == 1


def test_an_append_needs_a_checkpoint_to_extend(any_store):
    any_store.runs.insert(make_run())
    with pytest.raises(InvalidRunStateError, match="no checkpoint"):
        any_store.checkpoints.save(append(1, "b"))
    with pytest.raises(ValidationError, match="after"):
        any_store.checkpoints.save(append(0, "a"))


def test_an_append_is_fenced_and_advances_the_run(any_store):
    old, queue = begun(any_store), any_store.queue
    queue.pause(old, make_wait())
    queue.resume("run", "approval", "yes")
    (run,) = queue.claim_next("worker", TTL)
    with pytest.raises(InvalidRunStateError, match="claim owner"):
        queue.record_progress(old, checkpoint=append(2, "stale"))
    queue.record_progress(run, checkpoint=append(2, "same step", step_index=0))
    assert any_store.runs.find_one("run").answer == "yes"
    queue.record_progress(run, checkpoint=append(3, "yes"))
    stored = any_store.runs.find_one("run")
    assert (stored.answer, stored.waiting, stored.attempts) == (None, None, 0)


def test_appends_cannot_pass_the_size_limit(any_store):
    begun(any_store)
    any_store.checkpoints.save(append(2, "x" * 40 * 2**20))
    with pytest.raises(ValidationError, match="64 MiB"):
        any_store.checkpoints.save(append(3, "x" * 30 * 2**20))


def test_a_store_that_has_not_seen_the_run_appends_and_another_rewrites(store, engine):
    begun(store)
    other = create_database_store(engine)
    other.checkpoints.save(append(2, "c"))
    store.checkpoints.save(append(3, "d"))
    other.checkpoints.save(make_checkpoint(step_index=1, messages=["a", "b", "c", "D", "e"]))
    assert store.checkpoints.find_one("run").messages == ["a", "b", "c", "D", "e"]


def test_racing_appends_have_one_winner(any_store):
    def attempt(run, racer):
        try:
            any_store.queue.record_progress(run, steps=[make_step()], checkpoint=append(2, racer))
        except InvalidRunStateError:
            return None
        return racer

    (winner,) = filter(None, races.everyone(partial(attempt, begun(any_store))))
    assert any_store.checkpoints.find_one("run").messages == ["a", "b", winner]
    assert len(any_store.steps.find("run")) == 1
