"""One pass through every public method of a store, in which each call succeeds."""

from dataclasses import fields
from functools import cache, partial

from chamvi_store_db import (
    ConversationBinding,
    ConversationLimits,
    EmitTarget,
    KeyRange,
    RunError,
    StreamEntry,
    create_memory_store,
)
from chamvi_store_db.testing import ManualClock
from chamvi_store_db.testing.contract import samples
from chamvi_store_db.testing.contract.samples import AGENT, START, TTL, at, make_checkpoint, make_run

SECRET = "hush-hush"
"""Is in all the content that the tour stores, and in none of its ids."""
TEXT = f"{SECRET} é 🐈 \\ ' %s"
VALUE = {"z": TEXT, "a": [1e100, 1.0, -0.0, 2**70, "\0\ud83d"]}
BLOCKING = {"queue.wait", "steps.follow"}
"""The tour leaves these out, since it also runs in transactions."""
_RANDOM = {"queue.claim_next", "queue.submit_many"}  # in their owners and their ids


class Watched:
    """A store whose calls go through `around(name, call)`."""

    def __init__(self, target, around, prefix=""):
        self._target, self._around, self._prefix = target, around, prefix
        self.unwatched = target

    def __getattr__(self, name):
        part, name = getattr(self._target, name), self._prefix + name
        if not callable(part):
            return Watched(part, self._around, f"{name}.")
        return lambda *args, **kwargs: self._around(name, partial(part, *args, **kwargs))


def tour(store, around=lambda name, call: call(), tag="t"):
    """Each call's name and result. Tours with different tags can follow each other on one store."""
    results = []

    def record(name, call):
        result = around(name, call)
        results.append((name, len(result) if name in _RANDOM else result))
        return result

    for part in (_runs, _keyed, _queue, _streams, _conversations):
        part(Watched(store, record), tag)
    return results


@cache
def expected():
    """The tour of the memory store, as text, which also tells 1 from 1.0 and one time zone from another."""
    return repr(tour(create_memory_store(clock=ManualClock(START))))


def public_methods():
    store = create_memory_store()
    roles = [role.name for role in fields(store) if not role.name.startswith("_")]
    names = {f"{role}.{name}" for role in roles for name in dir(getattr(store, role)) if name[0] != "_"}
    return names - BLOCKING | {"purge_expired"}


def _twins(repository, name, *args, **kwargs):
    for suffix in ("", "_or_fail"):
        getattr(repository, name + suffix)(*args, **kwargs)


def _runs(store, id):
    store.runs.insert(samples.make_full_run(id, claim=None, output=VALUE, error=RunError("failed", TEXT)))
    store.runs.update(id, expect_status="waiting", status="completed", output=[VALUE])
    store.runs.claim(id, "owner", TTL)
    store.runs.renew_claim(id, "owner", TTL)
    _twins(store.runs, "find_one", id)
    _twins(store.runs, "find", agent=AGENT, limit=5)
    store.runs.find_after(make_run(""), limit=5)
    store.steps.insert(samples.make_step(id, output=VALUE))
    _twins(store.steps, "find", id)
    for index, messages in enumerate([[VALUE], [VALUE, TEXT], [TEXT]]):  # new, appended and replaced
        store.checkpoints.save(make_checkpoint(id, index, messages=messages))
    _twins(store.checkpoints, "find_one", id)
    for write in (store.artifacts.insert, store.artifacts.save):
        write(samples.make_artifact(id, id, filename=TEXT), TEXT.encode() + b"\0\xff")
    _twins(store.artifacts, "find_one", id)
    _twins(store.artifacts, "find", id)
    store.artifacts.read(id)
    store.retention.delete_run(id)


def _keyed(store, key):
    for _ in ("won", "refused"):
        store.idempotency.claim(TEXT, key, "run", TTL)
        store.locks.acquire(key, "owner", TTL)
        store.effects.insert(key, VALUE)
    store.locks.renew(key, "owner", TTL)
    store.locks.release(key, "owner")
    store.idempotency.purge_expired(at(99))
    store.locks.purge_expired(at(99))
    store.purge_expired()
    store.effects.save(key, [VALUE])
    _twins(store.effects, "find_one", key)
    store.state.set(AGENT, key, VALUE)
    store.state.set_many(AGENT, {TEXT: VALUE, "other": TEXT})
    _twins(store.state, "find_one", AGENT, key)
    _twins(store.state, "find", AGENT)
    store.state.find_many(AGENT, [key, TEXT])
    store.state.delete(AGENT, key)
    store.state.upsert_document(AGENT, "docs", key, VALUE)
    _twins(store.state, "find_documents", AGENT, "docs", where={"z": TEXT})
    store.state.delete_document(AGENT, "docs", key)
    store.agent_revisions.save(samples.make_revision())
    _twins(store.agent_revisions, "find_one", AGENT)
    _twins(store.agent_revisions, "find")
    store.agent_revisions.delete(AGENT)


def _queue(store, id):
    queue, trigger = store.queue, samples.make_trigger(payload=VALUE)
    for delivery in (id, "duplicate"):
        queue.enqueue(make_run(delivery, trigger=trigger, concurrency_key=TEXT), key=id, ttl=TTL)
    (run,) = queue.claim_next("worker", TTL)
    for index in range(2):
        checkpoint = make_checkpoint(id, index, messages=[VALUE] * (index + 1))
        steps = [samples.make_step(id, index, input=VALUE)] * (1 + 9 * index)
        queue.record_progress(run, steps=steps, checkpoint=checkpoint, renew=TTL)
    queue.record_progress(run, renew=TTL)
    queue.renew([run], TTL)
    queue.release(run, error=RunError("busy", TEXT))
    (run,) = queue.claim_next("worker", TTL)
    child = queue.submit("child", VALUE, id=f"{id}-child", key=id, ttl=TTL, parent=run, labels={"for": TEXT})
    queue.pause_for(run, [child.run_id])
    queue.cancel(child.run_id)
    queue.pause(*queue.claim_next("worker", TTL), samples.make_wait(body=TEXT))
    queue.resume(id, "approval", VALUE)
    queue.finish(*queue.claim_next("worker", TTL), "completed", output=VALUE)
    queue.enqueue(make_run(f"{id}-unwanted"))
    queue.cancel(f"{id}-unwanted")
    queue.retry(f"{id}-unwanted")
    queue.set_limit(AGENT, 1)
    queue.limits()
    queue.set_limit(AGENT, None)
    queue.cancel(f"{id}-unwanted")
    for claim in queue.submit_many("bulk", [VALUE, TEXT]):
        store.unwatched.queue.cancel(claim.run_id)
        store.unwatched.retention.delete_run(claim.run_id)
    store.retention.purge_finished(at(99))


def _streams(store, id):
    streams, data = store.streams, TEXT.encode() + b"\0\xff"
    store.queue.submit("streams", id=id + "-writer")
    (run,) = store.queue.claim_next("worker", TTL, agent="streams")
    one, two = StreamEntry("a", data, TEXT), StreamEntry("b", b"")
    streams.write(id, [one, two], run_id=run.id)
    streams.write(id, [one], if_absent=[two], delete=["c"], requires={"a": TEXT}, fence=run)
    for _ in ("stored", "repeated"):
        streams.append(id, [data, data], fence=run, once="append")
        streams.pop(id, fence=run, once="pop")
    streams.lock(id)
    streams.find(id, order="desc", limit=2)
    streams.find_ranges(id, [KeyRange("a"), KeyRange(before="a")])
    streams.find_items(id)
    streams.find_streams(prefix=id)
    store.queue.finish(run, "completed")
    store.retention.purge_streams(at(99))
    streams.delete(id)
    store.retention.delete_run(run.id)


def _conversations(store, tag):
    chats, identity = store.conversations, samples.make_identity(TEXT + tag)
    scope = chats.resolve(identity)
    _twins(chats, "find_one", identity)
    for id in (f"{tag}-1", f"{tag}-2"):  # the second turn recalls and trims the first
        store.runs.insert(make_run(id, status="completed", conversation=ConversationBinding(scope, TEXT)))
        chats.begin_turn(scope, id, TEXT, limits=ConversationLimits(max_stored_items=2))
        chats.active_run(scope)
        chats.prepare_emit(scope, item_id=id, run_id=id, text=TEXT, target=EmitTarget("chat", TEXT))
        chats.pending_emits(scope, id)
        chats.confirm_emit(scope, id)
        chats.apply_note(scope, samples.make_remove_note(run_id=id))
        chats.apply_note(scope, samples.make_set_note("name", TEXT, id))
        chats.end_turn(scope, id, confirmed_emit_ids=[id])
    _twins(chats, "find_items", scope, limit=5)
    _twins(chats, "find_notes", scope, limit=5)
    _twins(chats, "find_one_note", scope, "name")
    chats.prune()
    chats.reset(identity, keep_notes=True)
    chats.delete(identity)
    store.retention.erase_conversation(identity)
