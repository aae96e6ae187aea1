"""Random calls of a store, for `test_state_machine.py`. Names and times are few, so that calls collide."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import NamedTuple

from hypothesis import strategies as st

from chamvi_store_db import (
    MISSING,
    ApprovalOption,
    CheckpointAppend,
    CheckpointConversation,
    Claim,
    ConversationBinding,
    ConversationLimits,
    EmitTarget,
    KeyRange,
    RunError,
    RunStatus,
    StreamEntry,
    TriggerParent,
    Usage,
    create_memory_store,
)
from chamvi_store_db.records.runs import TERMINAL
from chamvi_store_db.testing.contract import samples
from chamvi_store_db.testing.contract.samples import at, make_identity, make_run, make_source


class Call(NamedTuple):
    path: str | Callable
    """A method of the store, or a function of the side."""
    args: tuple
    kwargs: dict


@dataclass
class Live:
    """An argument that depends on what a store holds: `function(side, *args)`."""

    function: Callable
    args: tuple

    def make(self, side):
        return self.function(side, *self.args)


def call(path, *args, required=None, **optional):
    return st.builds(
        Call, st.just(path), st.tuples(*args), st.fixed_dictionaries(required or {}, optional=optional)
    )


def live(function, *args):
    return st.builds(Live, st.just(function), st.tuples(*args))


def one(*values):
    return st.sampled_from(values)


RUN_IDS, AGENTS, KEYS = ["a", "B", "c", "é", "e"], ["support", "Billing"], ["k", "K", "", "é"]
IDENTITIES = [make_identity(), make_identity("other")]
SCOPES = [create_memory_store().conversations.resolve(identity) for identity in IDENTITIES]

run_ids, agents, keys = one(*RUN_IDS * 9, "a\0"), one(*AGENTS, AGENTS[0]), one(*KEYS * 9, "k\0")
owners, statuses, small = one("w1", "w2"), one(*RunStatus), st.integers(0, 3)
times = one(0, 1, -1, 3, 5, 8, 13, 21, 60).map(at)
spans = one(*[5, 30, 1, 2] * 5, 0).map(lambda seconds: timedelta(seconds=seconds))
values = one(None, 1, 1.0, True, "a\0", [1], {"a": 1}, {"a": 1.0, "b": None}, {"b": True}, {"a": 1j})
identities = one(*IDENTITIES[:1] * 6, IDENTITIES[1])
concurrency_keys = one(None, "x", "x", "y")
priorities, labels = one(0, 0, 0, 1, -1), one(None, None, {"a": "1"}, {"b": "", "a": "1"})
waits = st.builds(
    samples.make_wait,
    one("p", "p", "q"),
    expires_at=one(600, 600, 21, 5).map(at),
    options=one(None, None, [ApprovalOption(id="yes", label="", artifacts=["K"])]),
    artifacts=one(None, ["k"]),
)
parents = st.builds(
    TriggerParent, kind=one("child", "child", "handoff"), run_id=run_ids, agent=agents, depth=small
)
claims = st.none() | st.builds(Claim, owners, times)
bindings = st.none() | st.builds(ConversationBinding, one(*SCOPES), st.just("hi"))
triggers = st.builds(
    samples.make_trigger,
    idempotency_key=one(None, None, "k"),
    concurrency_key=one(None, "x"),
    parent=st.none() | parents,
    attachments=one(None, [samples.make_artifact("k")]),
)
queued_runs = st.builds(
    make_run,
    run_ids,
    agent=agents,
    trigger=triggers,
    created_at=times,
    concurrency_key=concurrency_keys,
    available_at=st.none() | times,
    conversation=bindings,
    priority=priorities,
    labels=labels,
)
any_runs = st.builds(replace, queued_runs, status=statuses, claim=claims, waiting=st.none() | waits)
steps = st.builds(
    samples.make_step,
    run_ids,
    small,
    output=values,
    key=one(None, "s", "t", "u"),
    error=one(None, None, "no"),
)
checkpoints = st.builds(
    samples.make_checkpoint,
    run_ids,
    small,
    messages=st.lists(one(1, 1, 1.0, "a"), max_size=3),
    conversation=one(None, None, CheckpointConversation(SCOPES[0].id, 0)),
)
appends = st.builds(
    CheckpointAppend,
    run_id=run_ids,
    step_index=small,
    after=one(1, 1, 2, 3),
    messages=st.lists(one(1, "a"), max_size=2),
    created_at=times,
)
artifacts = st.builds(samples.make_artifact, keys, run_ids, agent=agents, size=small, created_at=times)
listing = {"agent": agents, "status": statuses | st.lists(statuses), "order": one("asc", "desc")}
narrowing = {"labels": labels, "parent": run_ids, "since": times, "before": times}
limits = st.builds(
    ConversationLimits,
    max_items=one(1, 3, 20),
    max_history_bytes=one(3, 99),
    max_notes_bytes=one(5, 99),
    retention=st.none() | one(2, 9, 99).map(lambda seconds: timedelta(seconds=seconds)),
    max_stored_items=one(None, 1, 3, 99),
)
texts = one(*["a", "éé", "two\nlines"] * 3, "", "")
recent = one(1, 1, 1, 1, 2, 3)


def claimed(side, age):
    """One of the claims that still stand if there are enough, else one that has been lost."""
    owners = {run.claim.owner for run in side.store.runs.find(status="running").data if run.claim}
    runs = sorted(side.claimed, key=lambda run: run.claim.owner in owners)
    return runs[-age] if len(runs) >= age else make_run(claim=Claim("nobody", at(0)))


def all_claimed(side):
    return side.claimed[-4:]


def undone(side, calls):
    """What the calls give inside a transaction that is then rolled back."""
    store = side.store
    with suppress(ZeroDivisionError), store.transaction() as side.store:
        outcomes = [side.outcome(call) for call in calls]
        raise ZeroDivisionError
    side.store = store
    return outcomes


def followed(side, id, after):
    """The steps of a run that has ended, or whose id is unknown."""
    run = side.store.runs.find_one(id)
    return None if run and run.status not in TERMINAL else list(side.store.steps.follow(id, after=after))


def a_waiting_run(side):
    return next((run.id for run in side.store.runs.find(status="waiting").data), "a")


def of_claimed(side, age, record):
    return replace(record, run_id=claimed(side, age).id)


def scope(side, identity, behind=0):
    current = side.store.conversations.find_one(identity) or SCOPES[IDENTITIES.index(identity)]
    return replace(current, generation=max(current.generation - behind, 0))


def turn_owner(side):
    return side.store.conversations.active_run(scope(side, IDENTITIES[0])) or "a"


def by_turn_owner(side, operation):
    return replace(operation, source=make_source(turn_owner(side)))


def progress(age):
    def own_steps(side, steps):
        return [of_claimed(side, age, step) for step in steps]

    return call(
        "queue.record_progress",
        live(claimed, st.just(age)),
        steps=live(own_steps, st.lists(steps, max_size=2)),
        checkpoint=live(of_claimed, st.just(age), checkpoints | appends),
        usage=st.builds(Usage, small),
        renew=spans,
    )


scopes = live(scope, identities, one(*[0] * 12, 1))
speakers = one(*[Live(turn_owner, ())] * 12, *RUN_IDS[:2])
operation = {"id": one(*"123456"), "input_hash": one("h", "h", "h", "other")}
operations = st.builds(
    samples.make_set_note, one(*"kKé"), texts, expires_at=st.none() | times, **operation
) | st.builds(samples.make_remove_note, one(*"kKé"), **operation)

RUNS = [
    call("runs.insert", any_runs),
    call("runs.update", run_ids, status=statuses, expect_status=listing["status"], claim=claims),
    call("runs.update", run_ids, concurrency_key=concurrency_keys, agent=agents, created_at=times),
    call("runs.update", run_ids, available_at=st.none() | times, waiting=waits, conversation=bindings),
    call("runs.update", run_ids, output=values, expect_owner=owners),
    call("runs.find", limit=small, offset=small, concurrency_key=concurrency_keys, **listing),
    call("runs.find_after", st.none() | queued_runs, required={"limit": small}, **listing),
    call("runs.find", **narrowing),
    call("runs.find_after", st.none() | queued_runs, required={"limit": small}, **narrowing),
    call("runs.update", run_ids, priority=priorities, labels=labels, trigger=triggers),
    call("runs.claim", run_ids, owners, spans),
    call("runs.renew_claim", run_ids, owners, spans),
    call("steps.insert", steps),
    call("checkpoints.save", checkpoints | appends),
    call("checkpoints.find_one_or_fail", run_ids),
]
QUEUE = [
    call("queue.enqueue", queued_runs, scope=keys, key=keys, ttl=spans),
    call("runs.update", run_ids, required={"status": st.just("queued")}),
    *[call("queue.claim_next", owners, spans, agent=agents | st.lists(agents), limit=small)] * 3,
    *[recent.flatmap(progress)] * 2,
    call("queue.release", live(claimed, recent), delay=spans, error=st.just(RunError("a", "b"))),
    call("queue.pause", live(claimed, recent), waits),
    call(
        "queue.finish",
        live(claimed, recent),
        one(*TERMINAL * 3, "queued"),
        output=values,
        error=st.just(RunError("a", "b")),
    ),
    call("queue.resume", live(a_waiting_run), one("p", "p", "q"), one("yes", ["no"], False, 1.0, None)),
    call("queue.cancel", run_ids),
    *[
        call(
            "queue.submit",
            agents,
            required={"id": run_ids | one(*"fghij")},
            key=keys,
            concurrency_key=concurrency_keys,
            priority=priorities,
            delay=spans,
            labels=labels,
            parent=live(claimed, recent),
            conversation=bindings,
        )
    ]
    * 2,
    call("queue.submit_many", agents, st.just([1, 2]), keys=st.tuples(keys, keys), priority=priorities),
    call("queue.renew", live(all_claimed), spans),
    call("queue.pause_for", live(claimed, recent), st.lists(run_ids | one(*"fg"), max_size=2), timeout=spans),
    call("queue.retry", run_ids),
    call("queue.set_limit", agents, one(None, 0, 1, 1, 2)),
    call("queue.limits"),
    call("queue.wait", run_ids, required={"timeout": st.just(timedelta(0))}, until=statuses),
    call(undone, st.lists(st.deferred(lambda: st.one_of(QUEUE[:-1] + DATA + CHATS + RETENTION)), max_size=4)),
]
DATA = [
    call("idempotency.claim", one("", "k"), keys, run_ids, spans),
    *(call(f"locks.{name}", keys, owners, spans) for name in ("acquire", "renew")),
    call("locks.release", keys, owners),
    call("purge_expired", now=times),
    *(call(f"effects.{name}", keys, values, run_id=run_ids) for name in ("save", "insert")),
    call("state.set", agents, keys, values),
    call("state.set_many", agents, st.dictionaries(keys, values, max_size=3)),
    call("state.delete", agents, keys),
    call("state.find_one_or_fail", agents, keys),
    call("state.find_many", agents, st.lists(keys)),
    call("state.find_or_fail", agents, limit=small, offset=small),
    *[call("state.upsert_document", agents, st.just("docs"), keys, values)] * 2,
    call("state.delete_document", agents, st.just("docs"), keys),
    call(
        "state.find_documents",
        agents,
        st.just("docs"),
        where=st.dictionaries(one("a", "b"), one(1, True, None, MISSING)),
        limit=small,
    ),
    *(call(f"artifacts.{name}", artifacts, st.binary(max_size=2)) for name in ("insert", "save")),
    call("agent_revisions.save", st.builds(samples.make_revision, agents, hash=keys)),
    call("agent_revisions.delete", agents),
]
entries = st.lists(st.builds(StreamEntry, keys, st.binary(max_size=2), one("", "t")), max_size=2)
fenced = {"fence": live(claimed, recent), "once": one("1", "2")}
STREAMS = [
    call("streams.write", agents, entries, run_id=run_ids),
    call(
        "streams.write",
        agents,
        entries,
        if_absent=entries,
        delete=st.lists(keys, max_size=2),
        requires=st.dictionaries(keys, one("", "t", None), max_size=2),
        **fenced,
    ),
    call("streams.append", agents, st.lists(st.binary(max_size=2), max_size=2), run_id=run_ids, **fenced),
    call("streams.pop", agents, **fenced),
    call("streams.delete", agents, **fenced),
    call("streams.lock", agents),
    call("streams.find", agents, prefix=keys, after=keys, before=keys, limit=small, order=listing["order"]),
    call("streams.find_ranges", agents, st.lists(st.builds(KeyRange, keys), max_size=3), data=st.booleans()),
    call("streams.find_items", agents, limit=small),
    call("streams.find_streams", after=agents, limit=small),
    call("retention.purge_streams", times, dry_run=st.booleans()),
    call(undone, st.lists(st.deferred(lambda: st.one_of(STREAMS[:-1] + RETENTION)), max_size=4)),
]
CHATS = [
    call("conversations.resolve", identities),
    call("runs.update", run_ids, required={"status": st.just("failed")}),
    call("queue.retry", run_ids),
    *[call("conversations.begin_turn", scopes, run_ids, texts, limits=limits)] * 3,
    call("conversations.end_turn", scopes, speakers, confirmed_emit_ids=st.lists(one(*"xyz"))),
    *[
        call(
            "conversations.prepare_emit",
            scopes,
            required={"item_id": one(*"xyz"), "run_id": speakers, "text": texts},
            target=st.just(EmitTarget("chat", "")),
        ),
        call("conversations.apply_note", scopes, live(by_turn_owner, operations)),
    ]
    * 2,
    call("conversations.confirm_emit", scopes, one(*"xyz")),
    call("conversations.pending_emits", scopes, speakers),
    call("conversations.find_items", scopes, required={"limit": small}, offset=small),
    call("conversations.find_one_note", scopes, keys),
    call("conversations.reset", identities, required={"keep_notes": st.booleans()})
    | call("conversations.delete", identities),
    call("conversations.prune", limits=limits, is_settled=one(bool, str.islower)),
]
RETENTION = [
    call("retention.purge_finished", times, agent=agents),
    call("retention.delete_run", run_ids),
    call("retention.erase_conversation", identities),
]
ENDINGS = [call("queue.cancel", run_ids)] * 3 + [call("runs.insert", any_runs)] * 2

READ_EVERYTHING = [
    *(Call(followed, (id, 1), {}) for id in RUN_IDS),
    *(
        Call(path, (id,), {})
        for id in RUN_IDS
        for path in ("steps.find", "checkpoints.find_one", "artifacts.find")
    ),
    *(Call(path, (key,), {}) for key in KEYS for path in ("effects.find_one", "artifacts.read")),
    *(Call("state.find", (agent,), {}) for agent in AGENTS),
    *(Call("state.find_documents", (agent, "docs"), {}) for agent in AGENTS),
    Call("agent_revisions.find", (), {}),
    Call("streams.find_streams", (), {}),
    *(Call("streams.find", (agent,), {}) for agent in AGENTS),
    *(
        Call(f"conversations.{name}", (Live(scope, (identity, behind)),), {"limit": 99})
        for name in ("find_items", "find_notes")
        for identity in IDENTITIES
        for behind in (0, 1)
    ),
    *(Call("conversations.find_one", (identity,), {}) for identity in IDENTITIES),
    Call("purge_expired", (at(10**7),), {}),
]
