"""What each call costs, counted on the wire. A COMMIT that goes alone counts."""

from collections import defaultdict

import pytest

from chamvi_store_db import InvalidRunStateError
from chamvi_store_db.database import wakeups
from chamvi_store_db.testing.contract.samples import TTL, make_checkpoint, make_run
from tests.support.tour import public_methods, tour

pytest_plugins = ["tests.support.clients"]

# Every other method takes one.
SEVERAL = {
    "purge_expired": 2,
    "conversations.begin_turn": 6,
    "conversations.apply_note": 4,
    "conversations.reset": 4,
    "conversations.delete": 3,
    "retention.delete_run": 4,
    "retention.erase_conversation": 6,
    "retention.purge_finished": 4,
}


def cost(proxy, call):
    before = proxy.round_trips
    return call(), proxy.round_trips - before


def test_each_method_takes_its_round_trips_on_a_warm_connection(proxied, proxy, monkeypatch):
    monkeypatch.setattr(wakeups, "_QUIET", 0)  # so that every write that can send a wake-up does
    most = defaultdict(int)

    def count(name, call):
        result, trips = cost(proxy, call)
        most[name] = max(most[name], trips)
        return result

    for lap in range(7):
        tour(proxied.store, tag=f"lap{lap}")
    tour(proxied.store, count)
    assert most == dict.fromkeys(public_methods(), 1) | SEVERAL
    assert proxy.connections == 1


def test_preparing_a_statement_costs_no_round_trip(proxied, proxy):
    proxied.store.runs.find()
    trips = [cost(proxy, lambda: proxied.store.runs.find_one("run"))[1] for _ in range(8)]
    assert trips == [1] * 8


def test_a_failed_guard_takes_a_second_look_to_say_why(proxied, proxy):
    proxied.store.queue.enqueue(make_run())
    (run,) = proxied.store.queue.claim_next("worker", TTL)
    proxied.store.queue.release(run)
    before = proxy.round_trips
    with pytest.raises(InvalidRunStateError):
        proxied.store.queue.finish(run, "completed")
    assert proxy.round_trips - before == 2


def test_a_long_transcript_that_this_process_has_not_seen_costs_one_look(proxied, proxy, store):
    store.runs.insert(make_run())
    store.checkpoints.save(make_checkpoint(messages=["x" * 1000] * 40))
    proxied.store.runs.find()

    def save(count):
        checkpoint = make_checkpoint(step_index=count, messages=["x" * 1000] * count)
        return cost(proxy, lambda: proxied.store.checkpoints.save(checkpoint))[1]

    assert [save(41), save(42)] == [2, 1]
