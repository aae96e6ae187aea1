"""`begin_turn` as a chat grows, and `prune` over idle chats."""

import random
import statistics
import time
from datetime import UTC, datetime

from sqlalchemy import event

from chamvi_store_db import ConversationLimits
from chamvi_store_db.testing.contract.samples import make_identity
from tests.benchmarks.harness import duration, medians, new_store, table
from tests.benchmarks.workload import new_run, text
from tests.support import bulk, long_chat

RNG = random.Random(4)


def turn(store, scope, limits):
    """The time of `begin_turn`, in a turn with no reply."""
    chats, run = store.conversations, new_run()
    store.runs.insert(run)
    said = text(RNG, RNG.randint(20, 1000))
    start = time.perf_counter()
    assert chats.begin_turn(scope, run.id, said, limits=limits).kind == "ready"
    elapsed = time.perf_counter() - start
    chats.end_turn(scope, run.id)
    return elapsed


def compare(store, engine):
    """A limit keeps a chat at its size, so that each of its turns also trims."""
    chats = {}
    for size, trimmed in ((20, True), (1000, True), (100_000, True), (100_000, False)):
        name = f"{size:,} stored items" + ("" if trimmed else " and no limit")
        scope = store.conversations.resolve(make_identity(name))
        long_chat.fill(engine, scope, size, datetime.now(UTC))
        chats[name] = scope, ConversationLimits(max_stored_items=size if trimmed else None)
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
        yield from compare(store, engine)

        bulk.idle_chats(engine, 50_000, datetime.now(UTC))
        bulk.execute(engine, "VACUUM ANALYZE")
        elapsed = medians({"prune": lambda: store.conversations.prune(is_settled=bool)})["prune"]
        statements = []
        event.listen(engine, "before_cursor_execute", lambda *call: statements.append(call))
        store.conversations.prune(is_settled=bool)
        yield "`prune`, 50,000 idle chats", duration(elapsed), f"{len(statements)} statements"


def main(server):
    table("Conversations", ("Call", "Time", ""), measure(server))
