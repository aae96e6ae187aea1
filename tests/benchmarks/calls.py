"""Every public method on small input, through both faces of both stores."""

import asyncio
import inspect
import statistics
import time
from collections import defaultdict
from datetime import UTC, datetime, timedelta

import chamvi_store_db.asyncio as aio
from chamvi_store_db import create_memory_store
from chamvi_store_db.testing.contract import samples
from tests.benchmarks.harness import new_store, table, unique
from tests.benchmarks.workload import LEASE, flat, new_run, progress, transcript

TURNS = transcript(2)
VALUE = {"plan": "pro", "seats": 3}


def script():
    """Yields each call as (path, arguments, keywords), and is sent its result. It leaves nothing behind."""

    def call(path, *arguments, **keywords):
        return path, arguments, keywords

    id, now = unique("run"), datetime.now(UTC)
    yield call("queue.enqueue", new_run(id=id), key=id)
    (run,) = yield call("queue.claim_next", "worker", LEASE)
    for index, turn in enumerate(TURNS):
        yield call("queue.record_progress", run, **progress(run, index, turn, flat(TURNS[: index + 1])))
    yield call("queue.release", run)
    (run,) = yield call("queue.claim_next", "worker", LEASE)
    yield call("queue.pause", run, samples.make_wait(expires_at=now + LEASE))
    yield call("queue.resume", id, "approval", True)
    (run,) = yield call("queue.claim_next", "worker", LEASE)
    yield call("queue.cancel", id)
    yield call("queue.finish", run, "cancelled")

    other = new_run(agent="rare", status="completed", finished_at=datetime(2000, 1, 1, tzinfo=UTC))
    yield call("runs.insert", other)
    yield call("runs.find_one", id)
    yield call("runs.update", id, output=VALUE)
    yield call("runs.find", agent="rare", limit=20)
    yield call("runs.find_after", None, limit=2, order="desc")
    yield call("runs.claim", id, "me", LEASE)
    yield call("runs.renew_claim", id, "me", LEASE)
    yield call("steps.insert", samples.make_step(id, 9, output=VALUE))
    yield call("steps.find", id)
    yield call("checkpoints.save", samples.make_checkpoint(id, 9, messages=[*flat(TURNS), VALUE]))
    yield call("checkpoints.find_one", id)
    yield call("idempotency.claim", "scope", id, id, LEASE)
    for method in ("acquire", "renew"):
        yield call(f"locks.{method}", id, "me", LEASE)
    yield call("locks.release", id, "me")
    for method in ("insert", "save"):
        yield call(f"effects.{method}", id, VALUE, run_id=id)
        yield call(f"artifacts.{method}", samples.make_artifact(id, id), b"data")
    for path in ("effects.find_one", "artifacts.find_one", "artifacts.find", "artifacts.read"):
        yield call(path, id)
    yield call("state.set", "support", "a", VALUE)
    yield call("state.set_many", "support", dict.fromkeys("abcde", VALUE))
    yield call("state.find_one", "support", "a")
    yield call("state.find_many", "support", list("abcde"))
    yield call("state.find", "support", limit=5)
    yield call("state.delete", "support", "a")
    yield call("state.upsert_document", "support", "tickets", id, {"open": True, "owner": id})
    yield call("state.find_documents", "support", "tickets", where={"owner": id})
    yield call("state.delete_document", "support", "tickets", id)
    yield call("agent_revisions.save", samples.make_revision())
    yield call("agent_revisions.find")
    for method in ("find_one", "delete"):
        yield call(f"agent_revisions.{method}", "support")

    identity = samples.make_identity()
    scope = yield call("conversations.resolve", identity)
    yield call("conversations.find_one", identity)
    yield call("conversations.begin_turn", scope, id, "hello")
    yield call("conversations.active_run", scope)
    yield call("conversations.prepare_emit", scope, item_id="reply", run_id=id, text="hi")
    yield call("conversations.pending_emits", scope, id)
    yield call("conversations.confirm_emit", scope, "reply")
    yield call("conversations.apply_note", scope, samples.make_set_note(run_id=id))
    yield call("conversations.end_turn", scope, id)
    for method in ("find_items", "find_notes"):
        yield call(f"conversations.{method}", scope, limit=20)
    yield call("conversations.find_one_note", scope, "name")
    yield call("conversations.reset", identity, keep_notes=True)
    yield call("conversations.prune")
    yield call("conversations.delete", identity)
    yield call("retention.erase_conversation", identity)
    yield call("retention.delete_run", id)
    yield call("retention.purge_finished", other.finished_at + timedelta(days=1))
    yield call("purge_expired")


async def play(store, times):
    calls, result = script(), None
    while True:
        try:
            path, arguments, keywords = calls.send(result)
        except StopIteration:
            return
        role, _, name = path.rpartition(".")
        method = getattr(getattr(store, role) if role else store, name)
        start = time.perf_counter()
        result = method(*arguments, **keywords)
        if inspect.isawaitable(result):
            result = await result
        times[path].append(time.perf_counter() - start)


async def measure(stores, rounds=100, warm=15):
    """For each call, its median in each store. The stores take turns."""
    times = [defaultdict(list) for _ in stores]
    for _ in range(warm + rounds):
        for store, each in zip(stores, times, strict=True):
            await play(store, each)
    return {path: [statistics.median(each[path][warm:]) for each in times] for path in sorted(times[0])}


async def all_faces(store, url):
    engine = aio.create_store_engine(url)
    faces = [store, aio.create_database_store(engine), create_memory_store(), aio.create_memory_store()]
    found = await measure(faces)
    await engine.dispose()
    return found


def main(server):
    with new_store(server) as (store, engine):
        found = asyncio.run(all_faces(store, engine.url))
    rows = ((f"`{path}`", *(f"{each * 1e6:.0f}" for each in times)) for path, times in found.items())
    table("Every call, µs", ("Call", "Database", "Async", "Memory", "Async memory"), rows)
