"""On large tables, EXPLAIN shows each call reading about what it returns, whenever it was planned."""

import json
import os
import re
from contextlib import contextmanager, suppress
from functools import partial
from unittest.mock import patch

import pytest

from chamvi_store_db import (
    MISSING,
    ConversationBinding,
    KeyRange,
    StreamEntry,
    create_database_store,
    create_store_engine,
    metadata,
)
from chamvi_store_db.database.execution.commands import bind_many
from chamvi_store_db.database.execution.statements import compiled
from chamvi_store_db.database.queue import _run_poll
from chamvi_store_db.database.steps import _step_poll
from chamvi_store_db.repositories.queue.backend import Expectation
from chamvi_store_db.repositories.steps import Cursor
from chamvi_store_db.testing import ManualClock
from chamvi_store_db.testing.contract import samples
from chamvi_store_db.testing.contract.samples import START, TICK, TTL, at, make_run
from tests.conftest import clone
from tests.support import bulk

ROWS = int(os.environ.get("CHAMVI_ROWS", 10_000))
FEW = 150


def nodes(plan):
    yield plan
    for child in plan.get("Plans", ()):
        yield from nodes(child)


@contextmanager
def explained(engine):
    """A store whose writes are rolled back, and a function that gives the plans since it was last called."""
    plans = []

    def collect(notice):
        plans.append(json.loads(notice.message_primary.partition("plan:")[2])["Plan"])

    def taken():
        connection.exec_driver_sql("SHOW ssl")  # a query is explained when the next one closes its portal
        found = [node for plan in plans for node in nodes(plan)]
        plans.clear()
        assert found
        return found

    with engine.connect() as connection:
        connection.exec_driver_sql(
            "LOAD 'auto_explain'; SET auto_explain.log_level = notice;"
            " SET auto_explain.log_analyze = on; SET auto_explain.log_buffers = on;"
            " SET auto_explain.log_format = json; SET auto_explain.log_min_duration = 0"
        )
        connection.connection.driver_connection.add_notice_handler(collect)
        yield create_database_store(engine, clock=ManualClock(START)).using(connection), taken
        connection.invalidate()


FIRST_COLUMNS = {
    str(index.name): next(iter(index.columns)).name
    for table in metadata.tables.values()
    for index in (*table.indexes, table.primary_key)
    if len(index.columns) > 1
}


def costly_nodes(plan):
    def is_costly(node):
        if str(node.get("Relation Name", node.get("Index Name"))).startswith("pg_"):
            return False
        first, condition = FIRST_COLUMNS.get(node.get("Index Name")), node.get("Index Cond")
        if first and condition and not re.search(rf"\b{first}\b", condition):  # it walks the whole index
            return True
        rows = (node["Actual Rows"] + node.get("Rows Removed by Filter", 0)) * node["Actual Loops"]
        is_index = node["Node Type"].endswith(
            ("Index Scan", "Index Only Scan")
        )  # it can skip entries unreported
        return rows >= FEW or (is_index and node["Shared Hit Blocks"] + node["Shared Read Blocks"] >= 2 * FEW)

    return [
        (node["Node Type"], node.get("Index Name"), node.get("Alias")) for node in plan if is_costly(node)
    ]


def assert_reads_little(plan, call=""):
    assert costly_nodes(plan) == [], call


@pytest.mark.parametrize("crowd", bulk.CROWDS)
def test_a_look_at_many_tenants_walks_no_other_agents_crowd(engine, crowd):
    with explained(engine) as (view, taken):
        look = partial(view.queue._queue.any_due, [view.queue._queue] * 2, ["rare"], START)
        look()
        taken()
        bulk.CROWDS[crowd](engine, ROWS)
        assert look() == [False, False]
        assert_reads_little(taken())


@pytest.mark.parametrize("crowd", bulk.CROWDS)
def test_claim_next_walks_no_crowd(engine, store, crowd):
    bulk.CROWDS[crowd](engine, ROWS)
    store.queue.enqueue(make_run("due", agent="rare", concurrency_key="free"))
    for analysed in (False, True):
        if analysed:
            bulk.execute(engine, "ANALYZE")
        for agent in (None, "rare", ["x", "rare", "support", "held"]):
            with explained(engine) as (view, taken):
                assert len(view.queue.claim_next("worker", TTL, agent=agent)) == 1
                plan = taken()
                assert_reads_little(plan, (analysed, agent))
                assert "ix_chamvi_runs_due" in {node.get("Index Name") for node in plan}
                view.queue.enqueue(make_run("joins", concurrency_key="busy-0"))
                view.queue.enqueue(make_run("alone", concurrency_key="new"))
                view.queue.cancel("holder-1" if crowd.startswith("queued behind") else "alone")
                assert_reads_little(taken(), "a line")


def fill(engine):
    bulk.history(engine, ROWS)
    bulk.idle_chats(engine, ROWS, START)
    bulk.blocked(engine, ROWS, ROWS // 2)
    bulk.families(engine, ROWS)
    numbers = f"FROM generate_series(1, {ROWS}) n"
    streams = f"'stream-' || n, 'done-' || n, 'done-' || n, {bulk.LONG_AGO}, 1"
    bulk.execute(engine, f"INSERT INTO chamvi_streams SELECT {streams} {numbers}")
    for stream in ("'stream-' || n, 'key'", "'stream-5000', 'key-' || n"):
        bulk.execute(engine, f"INSERT INTO chamvi_stream_entries SELECT {stream}, '', '' {numbers}")
    bulk.execute(engine, f"INSERT INTO chamvi_stream_receipts SELECT 'done-' || n, '' {numbers}")
    create_database_store(engine).state.upsert_document("support", "tickets", "zebra", {"open": True})


@pytest.fixture(scope="module")
def crowded(postgres):
    with clone(postgres, "migrated") as url:
        engine = create_store_engine(url)
        fill(engine)
        bulk.execute(engine, "VACUUM ANALYZE")
        yield engine
        engine.dispose()


def one_run(store):
    store.queue.enqueue(make_run(agent="rare"), key="delivery")
    (run,) = store.queue.claim_next("worker", TTL)
    for index in range(2):
        checkpoint = samples.make_checkpoint(step_index=index, messages=[1] * (index + 1))
        store.queue.record_progress(run, steps=[samples.make_step()], checkpoint=checkpoint)
    store.runs.update("run", expect_status="running", attempts=3)
    store.queue.finish(run, "completed")
    store.checkpoints.find_one("run"), store.steps.find("run"), store.artifacts.find("run")
    store.runs.find(agent="rare")


def in_batches(store):
    """A view makes no batches, so this sends their statements by hand."""

    def grouped(batch, call, alone, send=None):
        if send:
            return alone()
        statements = batch if isinstance(batch, tuple) else [batch]
        commands = [bind_many(compiled(statement, None), [call.params]) for statement in statements]
        served = [row[:-1] for rows in store._executor._run(commands, False) for row in rows]
        assert served
        return served

    with patch.object(store._executor, "run_grouped", grouped):
        one_run(store)
        one_turn(store, "batched")
        store.queue.submit(
            "rare",
            "x" * 30_000,
            conversation=ConversationBinding(store.conversations.resolve(samples.make_identity()), ""),
        )
        (run,) = store.queue.claim_next("worker", TTL, agent="rare")
        for messages in ([1], [2]):
            checkpoint = samples.make_checkpoint(run.id, messages=messages)
            store.queue.record_progress(
                run, steps=[samples.make_step(run.id, key="a")], checkpoint=checkpoint, renew=TTL
            )
        for fence in (None, run):
            entries, kept = [StreamEntry("a", b"")], [StreamEntry("b", b"")]
            store.streams.write(
                "stream-5000", entries, if_absent=kept, delete=["key-1"], requires={"c": None}, fence=fence
            )
            store.streams.append("stream-5000", [b""], fence=fence)
        for id in ("child", "sibling"):
            store.queue.submit("support", id=id, key=id, parent=run, concurrency_key="children")
        store.queue.pause_for(run, ["child", "sibling"])
        store.queue.finish(*store.queue.claim_next("worker", TTL, agent="support"), "completed")


def one_turn(store, last="run"):
    chats, identity = store.conversations, samples.make_identity()
    scope = chats.resolve(identity)
    for id in ("first", last):
        store.runs.insert(make_run(id, status="completed"))
        chats.begin_turn(scope, id, "hello")
        chats.prepare_emit(scope, item_id=id, run_id=id, text="hi")
        chats.confirm_emit(scope, id)
        chats.apply_note(scope, samples.make_set_note(run_id=id))
        chats.pending_emits(scope, id), chats.find_items(scope, limit=5), chats.end_turn(scope, id)


def one_family(store):
    """The agent is the one that has the crowd, so that no index on agents helps."""
    queue = store.queue
    queue.submit("support", id="parent", key="delivery", concurrency_key="free", labels={"tenant": "rare"})
    (parent,) = queue.claim_next("worker", TTL, agent="support")
    for id in ("child", "sibling"):
        queue.submit(
            "support", id=id, parent=parent, concurrency_key="children", at=START + TICK * (id == "child")
        )
    queue.record_progress(parent, steps=[samples.make_step("parent", key="step")], renew=TTL)
    queue.renew([parent], TTL)
    queue.pause_for(parent, ["child", "sibling"])
    store.clock.advance(TICK)
    queue.finish(*queue.claim_next("worker", TTL), "completed")
    store.clock.advance(-TICK)
    store.runs.update("sibling", concurrency_key="busy-1")
    queue.cancel("parent")
    queue.retry("parent")
    (
        store.runs.find(parent="parent", agent="support"),
        store.runs.find(labels={"tenant": "rare"}, agent="support"),
    )
    queue.submit_many("support", [1, 2], keys=["a", "b"])


def a_long_stream(store):
    streams, id = store.streams, "stream-5000"
    store.queue.submit("rare")
    (run,) = store.queue.claim_next("worker", TTL, agent="rare")
    for keys in (["key-1"], ["key-2", "key-3"], [f"key-{n}" for n in range(4, 10)]):
        entries, kept = ([StreamEntry(key + end, b"") for key in keys] for end in "ab")
        streams.write(id, entries, if_absent=kept, delete=keys, requires=dict.fromkeys(keys, ""), fence=run)
    large = [StreamEntry("large", bytes(100_000))]
    streams.write(id, large, delete=["key-11"], requires={"key-12": ""})
    streams.write(id, delete=["key-10"]), streams.append(id, [b""], fence=run)
    streams.find_ranges(id, [KeyRange("key-777")] * 6)
    streams.append(id, [b"", b""], fence=run, once="append")
    streams.pop(id, fence=run, once="pop")
    streams.lock(id), streams.find(id, order="desc", limit=5), streams.find(id, prefix="key-777")
    streams.find_ranges(id, [KeyRange("key-777"), KeyRange(after="key-5", limit=5)])
    streams.find_streams(after="stream-5", limit=5), streams.delete("stream-7")
    streams.find_items(id, limit=5), streams.find_items("stream-8")


def under_a_limit(store):
    store.queue.set_limit("support", 2)
    store.queue.submit("support")
    (run,) = store.queue.claim_next("worker", TICK)
    store.clock.advance(TICK)
    assert store.queue.renew([run], TTL) != [None]
    store.clock.advance(-TICK)


def what_waiters_ask(store):
    """A view refuses the calls that block, so this sends their statements by hand."""
    store.queue._queue.outlook(None, START), store.queue._queue.outlook(["support"], START)
    store.steps._seek("done-1", 5)
    _run_poll(store._executor).look([Expectation("done-1", ("completed",))])
    _step_poll(store._executor).look([Cursor("done-1", 0)])


def page_after(store, **filters):
    return store.runs.find_after(make_run("x", created_at=at(5 - 30 * 86400)), limit=10, **filters)


CALLS = {
    "a run": one_run,
    "batches": in_batches,
    "a claim of many": lambda store: store.queue.claim_next("worker", TTL, agent=["a", "b"], limit=100),
    "a family": one_family,
    "a stream": a_long_stream,
    "purge_streams": lambda store: store.retention.purge_streams(at(0.03 - 30 * 86400)),
    "a limit": under_a_limit,
    "waiting": what_waiters_ask,
    "a page of a common label": lambda store: page_after(
        store, labels={"tenant": "common"}, status="completed"
    ),
    "a page of a time": lambda store: store.runs.find(since=at(-9), before=at(9)),
    "a turn": one_turn,
    "delete_run": lambda store: (one_run(store), store.retention.delete_run("run")),
    "erasure": lambda store: (one_turn(store), store.retention.erase_conversation(samples.make_identity())),
    "newest runs": lambda store: store.runs.find_after(None, limit=10, order="desc"),
    "a later page": page_after,
    "a page of an agent": lambda store: page_after(store, agent="rare"),
    "a page of a key": lambda store: page_after(store, concurrency_key="key-9000", agent="support"),
    "a page of a status": lambda store: store.runs.find(status="failed", limit=10),
    "a key": lambda store: store.idempotency.claim("scope", "new", "run", TTL),
    "a lock": lambda store: (store.locks.acquire("new", "me", TTL), store.locks.renew("new", "me", TTL)),
    "a page of state": lambda store: store.state.find("support", limit=10),
    "many keys": lambda store: store.state.find_many("support", ["done-1", "done-9"]),
    "a rare document": lambda store: store.state.find_documents(
        "support", "tickets", where={"open": True}, limit=1
    ),
    "rare documents": lambda store: store.state.find_documents("support", "tickets", where={"open": True}),
    "common documents": lambda store: store.state.find_documents(
        "support", "tickets", where={"open": False, "x": MISSING}, limit=10
    ),
    "purge_expired": lambda store: store.purge_expired(),
    "purge_finished": lambda store: store.retention.purge_finished(at(0.01 - 30 * 86400)),
    "prune": lambda store: store.conversations.prune(is_settled=bool),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_call_costs_what_it_returns_or_removes(crowded, call):
    with explained(crowded) as (store, taken):
        CALLS[call](store)
        assert_reads_little(taken())


@pytest.mark.parametrize("analysed", [False, True], ids=["new", "analysed"])
def test_plans_that_were_cached_on_empty_tables_suit_large_ones(engine, analysed):
    """The tables grow behind the session's back, as they do before autovacuum next looks at them."""
    for table in metadata.tables:
        bulk.execute(engine, f"ALTER TABLE {table} SET (autovacuum_enabled = off)")
    if analysed:
        bulk.execute(engine, "VACUUM ANALYZE")
    with explained(engine) as (store, taken):

        def run_each():
            for name, call in CALLS.items():
                with suppress(ZeroDivisionError), store.transaction():
                    call(store)
                    raise ZeroDivisionError
                yield name, taken()

        assert len(list(run_each())) == len(CALLS)
        fill(engine)
        costly = {name: found for name, plan in run_each() if (found := costly_nodes(plan))}
    assert not costly, str(costly)
