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
from tests.support import bulk

RNG = random.Random(4)


def turn(store, size):
    """The time of `begin_turn` in a chat that its limit keeps at `size` items."""
    chats, run = store.conversations, new_run()
    scope, limits = chats.resolve(make_identity(f"chat-{size}")), ConversationLimits(max_stored_items=size)
    store.runs.insert(run)
    said = text(RNG, RNG.randint(20, 1000))
    start = time.perf_counter()
    assert chats.begin_turn(scope, run.id, said, limits=limits).kind == "ready"
    elapsed = time.perf_counter() - start
    chats.end_turn(scope, run.id)
    return elapsed


def measure(server):
    with new_store(server) as (store, engine):
        times = [(turn(store, 20), turn(store, 1000)) for _ in range(1200)][1000:]
        short, long = map(statistics.median, zip(*times, strict=True))
        yield "`begin_turn`, 20 stored items", duration(short), ""
        yield "`begin_turn`, 1,000 stored items", duration(long), f"{long / short:.2f}x"

        bulk.idle_chats(engine, 50_000, datetime.now(UTC))
        bulk.execute(engine, "VACUUM ANALYZE")
        elapsed = medians({"prune": lambda: store.conversations.prune(is_settled=bool)})["prune"]
        statements = []
        event.listen(engine, "before_cursor_execute", lambda *call: statements.append(call))
        store.conversations.prune(is_settled=bool)
        yield "`prune`, 50,000 idle chats", duration(elapsed), f"{len(statements)} statements"


def main(server):
    table("Conversations", ("Call", "Time", ""), measure(server))
