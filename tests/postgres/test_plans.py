"""On large tables, EXPLAIN shows each call reading about what it returns, in custom and in cached plans."""

import json
from contextlib import contextmanager

import pytest

from chamvi_store_db import MISSING, create_database_store, create_store_engine
from chamvi_store_db.testing import ManualClock
from chamvi_store_db.testing.contract import samples
from chamvi_store_db.testing.contract.samples import START, TTL, at, make_run
from tests.conftest import clone
from tests.support import bulk

ROWS = 10_000
FEW = 150
MODES = ("force_custom_plan", "force_generic_plan")


def nodes(plan):
    yield plan
    for child in plan.get("Plans", ()):
        yield from nodes(child)


@contextmanager
def explained(engine, mode):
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
            f"LOAD 'auto_explain'; SET plan_cache_mode = {mode}; SET auto_explain.log_level = notice;"
            " SET auto_explain.log_analyze = on; SET auto_explain.log_buffers = on;"
            " SET auto_explain.log_format = json; SET auto_explain.log_min_duration = 0"
        )
        connection.connection.driver_connection.add_notice_handler(collect)
        yield create_database_store(engine, clock=ManualClock(START)).using(connection), taken
        connection.invalidate()


def assert_reads_little(plan, call=""):
    for node in plan:
        rows = (node["Actual Rows"] + node.get("Rows Removed by Filter", 0)) * node["Actual Loops"]
        where = call, node["Node Type"], node.get("Index Name") or node.get("Relation Name")
        assert rows < FEW, where
        if node["Node Type"].endswith(("Index Scan", "Index Only Scan")):  # it can skip entries unreported
            assert node["Shared Hit Blocks"] + node["Shared Read Blocks"] < 2 * FEW, where


@pytest.mark.parametrize("crowd", bulk.CROWDS)
def test_claim_next_walks_no_crowd(engine, store, crowd):
    bulk.CROWDS[crowd](engine, ROWS)
    store.queue.enqueue(make_run("due", agent="rare", concurrency_key="free"))
    for analysed in (False, True):
        if analysed:
            bulk.execute(engine, "ANALYZE")
        for mode in MODES:
            for agent, index in (
                (None, "ready"),
                ("rare", "ready_by_agent"),
                (["x", "rare"], "ready_by_agent"),
            ):
                with explained(engine, mode) as (view, taken):
                    assert len(view.queue.claim_next("worker", TTL, agent=agent)) == 1
                    plan = taken()
                    assert_reads_little(plan, (analysed, mode, agent))
                    assert plan[0]["Total Cost"] < 2000  # far from the cost that starts the JIT compiler
                    assert f"ix_chamvi_runs_{index}" in {node.get("Index Name") for node in plan}
                    view.queue.enqueue(make_run("joins", concurrency_key="busy-0"))
                    view.queue.enqueue(make_run("alone", concurrency_key="new"))
                    assert_reads_little(taken(), "enqueue")


@pytest.fixture(scope="module")
def crowded(postgres):
    with clone(postgres, "migrated") as url:
        engine = create_store_engine(url)
        bulk.history(engine, ROWS)
        bulk.idle_chats(engine, ROWS, START)
        store = create_database_store(engine)
        store.state.upsert_document("support", "tickets", "zebra", {"open": True})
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


def one_turn(store):
    chats, identity = store.conversations, samples.make_identity()
    scope = chats.resolve(identity)
    for id in ("first", "run"):
        store.runs.insert(make_run(id, status="completed"))
        chats.begin_turn(scope, id, "hello")
        chats.prepare_emit(scope, item_id=id, run_id=id, text="hi")
        chats.confirm_emit(scope, id)
        chats.apply_note(scope, samples.make_set_note(run_id=id))
        chats.pending_emits(scope, id), chats.find_items(scope, limit=5), chats.end_turn(scope, id)


def page_after(store, **filters):
    return store.runs.find_after(make_run("x", created_at=at(5 - 30 * 86400)), limit=10, **filters)


CALLS = {
    "a run": one_run,
    "a claim of many": lambda store: store.queue.claim_next("worker", TTL, agent=["a", "b"], limit=100),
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


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("call", CALLS)
def test_a_call_costs_what_it_returns_or_removes(crowded, call, mode):
    with explained(crowded, mode) as (store, taken):
        CALLS[call](store)
        assert_reads_little(taken())


@pytest.mark.parametrize("call", ["a run", "a claim of many", "a turn", "a key", "a lock", "many keys"])
def test_a_plan_that_was_cached_on_a_new_database_scans_no_table(engine, call):
    with explained(engine, "force_generic_plan") as (store, taken):
        CALLS[call](store)
        assert [node["Relation Name"] for node in taken() if node["Node Type"] == "Seq Scan"] == []
