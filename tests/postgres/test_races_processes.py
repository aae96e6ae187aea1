"""Eight processes, each with an engine of its own, start every call together."""

from functools import cache

import pytest

from chamvi_store_db import (
    InvalidRunStateError,
    TurnBusy,
    TurnReady,
    TurnStale,
    create_database_store,
    create_store_engine,
)
from chamvi_store_db.testing.contract import samples
from chamvi_store_db.testing.contract.samples import TTL, make_run
from tests.conftest import clone
from tests.support.processes import context

RACERS = [f"racer-{n}" for n in range(8)]
ROUNDS = [f"round-{n}" for n in range(10)]
barrier = None


def join(shared):
    global barrier
    barrier = shared


@cache
def store_at(url):
    store = create_database_store(create_store_engine(url))
    store.runs.find_one("connect")
    return store


def compete(url, call, round, racer):
    store = store_at(url)
    barrier.wait(60)  # which also keeps one process from taking two racers
    return call(store, round, racer)


@pytest.fixture(scope="module")
def url(postgres):
    with clone(postgres, "migrated") as url:
        yield url


@pytest.fixture(scope="module")
def store(url):
    engine = create_store_engine(url)
    yield create_database_store(engine)
    engine.dispose()


@pytest.fixture(scope="module")
def race(url):
    """Gives each racer's result of `call(store, round, racer)`."""
    with context.Pool(len(RACERS), join, [context.Barrier(len(RACERS))]) as pool:

        def race(call, round):
            results = pool.starmap(compete, [(url, call, round, racer) for racer in RACERS], 1)
            return dict(zip(RACERS, results, strict=True))

        yield race


def claim_run(store, round, racer):
    return store.runs.claim(round, racer, TTL)


def acquire_lock(store, round, racer):
    return store.locks.acquire(round, racer, TTL)


def claim_key(store, round, racer):
    return store.idempotency.claim("scope", round, racer, TTL)


def begin_turn(store, round, racer):
    scope = store.conversations.resolve(samples.make_identity(round))
    store.runs.insert(make_run(racer))
    return store.conversations.begin_turn(scope, racer, "hello")


def talk_or_clear(store, scope, racer):
    """Half of the racers try a whole turn in `scope`, and the others reset or delete the chat."""
    chats, kind = store.conversations, RACERS.index(racer) % 4
    if kind >= 2:
        try:
            chats.delete(scope.identity) if kind == 2 else chats.reset(scope.identity, keep_notes=False)
        except InvalidRunStateError:
            return "refused"
        return "deleted" if kind == 2 else "reset"
    store.runs.insert(make_run(racer))
    turn = chats.begin_turn(scope, racer, "old")
    if isinstance(turn, TurnReady):  # from here, a refusal would fail the test
        chats.prepare_emit(scope, item_id=racer, run_id=racer, text="old")
        chats.apply_note(scope, samples.make_set_note(racer, "old", racer))
        chats.end_turn(scope, racer)
    return type(turn)


def test_one_process_wins_a_runs_claim(store, race):
    for round in ROUNDS:
        store.runs.insert(make_run(round))
        winners = [racer for racer, won in race(claim_run, round).items() if won]
        assert winners == [store.runs.find_one(round).claim.owner]


def test_one_process_wins_a_lock(store, race):
    for round in ROUNDS:
        (winner,) = (racer for racer, won in race(acquire_lock, round).items() if won)
        assert store.locks.renew(round, winner, TTL)


def test_one_process_wins_a_key_and_all_are_told_which(race):
    for round in ROUNDS:
        claims = race(claim_key, round)
        (winner,) = (racer for racer, claim in claims.items() if claim.created)
        assert {claim.run_id for claim in claims.values()} == {winner}


def test_one_process_gets_a_new_chats_turn_and_all_are_told_which(race):
    for round in ROUNDS:
        turns = race(begin_turn, round)
        (owner,) = (racer for racer, turn in turns.items() if isinstance(turn, TurnReady))
        assert [turn for racer, turn in turns.items() if racer != owner] == [TurnBusy(owner)] * 7


def test_no_old_work_reaches_a_chat_that_other_processes_clear(store, race):
    chats = store.conversations
    for round in ROUNDS * 3:
        old = chats.resolve(samples.make_identity(f"cleared {round}"))
        chats.delete(old.identity)
        old = chats.resolve(old.identity)
        outcomes = list(race(talk_or_clear, old).values())
        new, clearings = chats.resolve(old.identity), outcomes.count("reset") + outcomes.count("deleted")
        assert new.generation == old.generation + clearings
        if clearings:
            assert (chats.find_items(new, limit=1).total, chats.find_notes(new, limit=1).total) == (0, 0)
        else:
            assert TurnStale not in outcomes
        if "deleted" in outcomes:
            assert chats.find_items(old, limit=1).total == 0
