"""The table of locks in docs/transactions.md."""

import pytest
from sqlalchemy.exc import OperationalError

import chamvi_store_db as db
from chamvi_store_db.testing.contract.samples import TTL, make_identity, make_run


def test_what_a_transaction_wrote_stays_locked_until_it_ends(store, database_url, clock):
    engine = db.create_store_engine(database_url, connect_args={"options": "-c lock_timeout=30"})
    other, scope = db.create_database_store(engine, clock=clock), store.conversations.resolve(make_identity())
    store.queue.enqueue(make_run())
    (run,) = store.queue.claim_next("worker", TTL)
    clock.advance(TTL)
    with store.transaction() as view:
        view.queue.enqueue(make_run("new"), key="event")
        view.queue.record_progress(run)
        view.locks.acquire("key", "owner", TTL)
        view.conversations.begin_turn(scope, "run", "hi")
        for blocked in (
            lambda: other.queue.enqueue(make_run("duplicate"), key="event"),
            lambda: other.queue.record_progress(run, renew=TTL),
            lambda: other.queue.cancel("run"),
            lambda: other.locks.acquire("key", "other", TTL),
            lambda: other.conversations.end_turn(scope, "run"),
        ):
            with pytest.raises(OperationalError, match="lock timeout"):
                blocked()
        assert other.queue.claim_next("other", TTL) == []
        assert (other.runs.find().total, other.conversations.active_run(scope)) == (1, None)
    assert len(other.queue.claim_next("other", TTL, limit=2)) == 2
    engine.dispose()


def test_an_open_claim_locks_only_the_backlog_that_it_takes(store):
    for key in "abc":
        store.runs.insert(make_run(f"{key}-first", status="running", concurrency_key=key))
        store.queue.enqueue(make_run(key, concurrency_key=key))
        store.runs.update(f"{key}-first", status="completed")
    with store.transaction() as view:
        assert [run.id for run in view.queue.claim_next("one", TTL)] == ["a"]
        assert [run.id for run in store.queue.claim_next("two", TTL, limit=5)] == ["b", "c"]
