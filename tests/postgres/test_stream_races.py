"""Changes to one stream, from threads and behind real locks."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from sqlalchemy import text

from chamvi_store_db import InvalidRunStateError, StreamEntry
from chamvi_store_db.testing.contract.samples import TTL, at
from chamvi_store_db.testing.contract.streams import CHANGES
from tests.worker.rig import eventually

BASE, NEW = StreamEntry("base", b"", "tag"), StreamEntry("new", b"")
WAITING = "SELECT FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = current_database()"


def behind(engine, store, first, second):
    """What `second` gives when it has had to wait for a transaction that did `first`."""

    def is_blocked():
        with engine.connect() as connection:
            return connection.execute(text(WAITING)).all()

    with ThreadPoolExecutor(1) as pool:
        with store.transaction() as view:
            first(view)
            result = pool.submit(second)
            eventually(is_blocked)
        return result.result()


def claim(store):
    store.queue.submit("agent", id="run")
    return store.queue.claim_next("worker", TTL)[0]


@pytest.mark.parametrize(
    ("first", "requires", "keys"),
    [
        (lambda streams: streams.write("s", delete=["base"]), {"base": "tag"}, []),
        (lambda streams: streams.delete("s"), {"base": "tag"}, []),
        (
            lambda streams: (streams.delete("s"), streams.write("s", [StreamEntry("x", b"")])),
            {"base": "tag"},
            ["x"],
        ),
        (lambda streams: streams.write("s", [StreamEntry("x", b"")]), {"x": None}, ["base", "x"]),
        (lambda streams: streams.write("s", [StreamEntry("x", b"")]), {"base": "tag"}, ["base", "new", "x"]),
        (lambda streams: streams.delete("s"), {}, ["new"]),
    ],
)
def test_a_write_that_waited_goes_by_what_the_holder_left(engine, store, first, requires, keys):
    store.streams.write("s", [BASE])
    write = partial(store.streams.write, "s", [NEW], requires=requires)
    assert behind(engine, store, lambda view: first(view.streams), write) is ("new" in keys)
    assert [entry.key for entry in store.streams.find("s")] == keys


@pytest.mark.parametrize("name", [*CHANGES, "requires"])
def test_a_change_that_waited_for_a_takeover_is_refused(engine, store, clock, name):
    old = claim(store)
    store.streams.write("s", [BASE])
    clock.advance(TTL)
    change = CHANGES.get(name) or partial(CHANGES["write"], requires={"base": "tag"})
    with pytest.raises(InvalidRunStateError, match="claim owner"):
        behind(
            engine,
            store,
            lambda view: view.queue.claim_next("rival", TTL),
            partial(change, store.streams, fence=old),
        )
    assert store.streams.find("s") == [BASE]


def test_a_repeat_that_overtakes_its_first_try_stores_nothing(engine, store):
    def append(store, run=claim(store)):  # noqa: B008
        return store.streams.append("s", [b"item"], fence=run, once="name")

    assert behind(engine, store, append, partial(append, store)) is False
    assert len(store.streams.find("s")) == 1


def test_a_purge_passes_over_a_stream_that_is_being_written(store):
    store.streams.write("s", [BASE])
    with store.transaction() as view:
        view.streams.write("s", [NEW])
        assert store.retention.purge_streams(at(10**9)) == 0
    assert store.streams.find("s") == [BASE, NEW]


def test_appends_and_pops_at_once_lose_and_repeat_nothing(any_store):
    def work(name):
        popped = []
        for number in range(30):
            any_store.streams.append("s", [f"{name} {number:02} {half}".encode() for half in "ab"])
            popped.append(any_store.streams.pop("s").data)
        return popped

    with ThreadPoolExecutor(4) as pool:
        popped = [data for part in pool.map(work, "wxyz") for data in part]
    left = [entry.data for entry in any_store.streams.find("s")]
    assert len({*popped, *left}) == len(popped) + len(left) == 240
    for name in b"wxyz":
        own = [data for data in left if data[0] == name]
        assert own == sorted(own)
