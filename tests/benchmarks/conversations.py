"""`begin_turn` as a chat grows, `prune` over idle chats, and the turns of many chats at once."""

import asyncio
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial

from sqlalchemy import event

from chamvi_store_db import ConversationLimits
from chamvi_store_db.testing.contract.samples import make_identity
from tests.benchmarks.harness import duration, medians, new_store, table, unique
from tests.benchmarks.loads import some
from tests.benchmarks.peers import Result, Row
from tests.benchmarks.rounds import OURS, Setup, compare
from tests.benchmarks.workload import new_run, text
from tests.support import bulk, long_chat

RNG = random.Random(4)


def turn(store, scope, limits, is_retry=False):
    """The time of `begin_turn`, in a turn with no reply."""
    chats, run = store.conversations, new_run()
    store.runs.insert(run)
    said = text(RNG, RNG.randint(20, 1000))
    if is_retry:
        chats.begin_turn(scope, run.id, said, limits=limits)
        chats.end_turn(scope, run.id)
        store.runs.update(run.id, status="failed")
        store.queue.retry(run.id)
    start = time.perf_counter()
    assert chats.begin_turn(scope, run.id, said, limits=limits).kind == "ready"
    elapsed = time.perf_counter() - start
    chats.end_turn(scope, run.id)
    return elapsed


def by_length(store, engine):
    """A limit keeps a chat at its size, so that each of its turns also trims."""
    chats = {}
    for size, trimmed in ((20, True), (1000, True), (100_000, True), (100_000, False)):
        name = f"{size:,} stored items" + ("" if trimmed else " and no limit")
        scope = store.conversations.resolve(make_identity(name))
        long_chat.fill(engine, scope, size, datetime.now(UTC))
        chats[name] = scope, ConversationLimits(max_stored_items=size if trimmed else None)
    chats["the same, for a retried run"] = (*chats[name], True)
    chats["the same, and no turn fits"] = (
        scope,
        ConversationLimits(max_stored_items=None, max_history_bytes=10),
    )
    bulk.execute(engine, "VACUUM ANALYZE")
    rounds = [[turn(store, *chat) for chat in chats.values()] for _ in range(220)][20:]
    times = [statistics.median(side) for side in zip(*rounds, strict=True)]
    for name, elapsed in zip(chats, times, strict=True):
        yield f"`begin_turn`, {name}", duration(elapsed), f"{elapsed / times[0]:.2f}x"


def measure(server):
    with new_store(server) as (store, engine):
        yield from by_length(store, engine)

        bulk.idle_chats(engine, 50_000, datetime.now(UTC))
        bulk.execute(engine, "VACUUM ANALYZE")
        elapsed = medians({"prune": lambda: store.conversations.prune(is_settled=bool)})["prune"]
        statements = []
        event.listen(engine, "before_cursor_execute", lambda *call: statements.append(call))
        store.conversations.prune(is_settled=bool)
        yield "`prune`, 50,000 idle chats", duration(elapsed), f"{len(statements)} statements"


TURNS = 3
SAID, REPLY = text(RNG, 200), text(RNG, 1000)


def a_turn(chats, identity, run_id):
    """The calls of a turn with one reply. It yields each call's result, and is sent that back, awaited."""
    scope = yield chats.resolve(identity)
    assert (yield chats.begin_turn(scope, run_id, SAID)).kind == "ready"
    assert (yield chats.prepare_emit(scope, item_id=run_id, run_id=run_id, text=REPLY))
    yield chats.confirm_emit(scope, run_id)
    yield chats.end_turn(scope, run_id)


def talks(store, chats):
    """For each chat, its turns one after another. Their runs are stored beforehand."""
    ids = [[unique("run") for _ in range(TURNS)] for _ in range(chats)]
    identities = [make_identity(each[0]) for each in ids]

    def talk(identity, run_ids):
        for id in run_ids:
            yield from a_turn(store.conversations, identity, id)

    return identities, [new_run(id=id) for each in ids for id in each], list(map(talk, identities, ids))


def is_whole(page):
    return [(item.text, item.status) for item in page.data] == [(SAID, "sent"), (REPLY, "sent")] * TURNS


async def in_tasks(setup, meter, *, tasks, chats):
    async def play(each):
        for talk in each:
            result = None
            with suppress(StopIteration):
                while True:
                    result = await talk.send(result)

    async with setup() as (store, _):
        while True:
            identities, runs, work = talks(store, chats)
            await asyncio.gather(*map(store.runs.insert, runs))
            with meter.timing(len(runs)) as sample:
                await asyncio.gather(*(play(work[n::tasks]) for n in range(tasks)))
            for identity in some(identities):
                scope = await store.conversations.resolve(identity)
                assert is_whole(await store.conversations.find_items(scope, limit=100))
            yield sample


async def in_threads(setup, meter, *, threads, chats):
    def play(talk):
        result = None
        with suppress(StopIteration):
            while True:
                result = talk.send(result)

    with setup() as (store, _), ThreadPoolExecutor(threads) as pool:
        while True:
            identities, runs, work = talks(store, chats)
            list(map(store.runs.insert, runs))
            with meter.timing(len(runs)) as sample:
                list(pool.map(play, work))
            for identity in some(identities):
                assert is_whole(
                    store.conversations.find_items(store.conversations.resolve(identity), limit=100)
                )
            yield sample


ASYNC, SYNC = {OURS: Setup("ours:async_store")}, {OURS: Setup("ours:sync_store")}
ROWS = (
    Row("One async chat", None, partial(in_tasks, tasks=1, chats=20), ASYNC),
    Row("200 async chats", None, partial(in_tasks, tasks=200, chats=200), ASYNC),
    Row("One sync chat", None, partial(in_threads, threads=1, chats=20), SYNC),
    Row("200 chats on 200 threads", None, partial(in_threads, threads=200, chats=200), SYNC),
)


def main(server):
    table("Conversations", ("Call", "Time", ""), measure(server))
    results = (Result(row, compare(server, row, loop="uvloop", seconds=3)) for row in ROWS)
    header = "Work", "Side", "Median", "Best", "Client's CPU", "Server's CPU", "Rounds"
    table("The five calls of a turn", header, (line for result in results for line in result.each_side()))
