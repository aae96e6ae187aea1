"""Rows of every kind, and how to read them back. It uses only calls that version 0.1.0 has."""

from dataclasses import fields, is_dataclass, replace
from datetime import UTC, datetime, timedelta

import chamvi_store_db as api

NOW = datetime(2026, 3, 1, tzinfo=UTC)
LATER = datetime(2100, 1, 1, tzinfo=UTC)
SECOND, HOUR = timedelta(seconds=1), timedelta(hours=1)
TEXT = "é 🐈 \\ ' %s :x"
VALUE = {"z": "a\0b", "\0": "\ud83d", "a": [1.0, -0.0, 2**70, 1e100, None, TEXT, "\\u0000"]}
# A later format marks bytes and NaN. Nothing that could be stored before may read as such a mark.
LOOKALIKES = [
    {"$bytes": "AAE="},
    {"$float": "NaN"},
    {"$bytes": {"$bytes": "AAE="}, "\t": 0},
    '{"$bytes":0,\t"$bytes":"AAE="}',
    ["NaN", "Infinity", "-Infinity", "MISSING"],
]
CHATS = {
    name: api.ConversationIdentity(agent="chat", channel="web", account="main", chat=name, audience="direct")
    for name in ("busy", "reset")
}
AGENTS = ["plain", "lines", "held", "crowded", "crashed", "asks", "family", "chat"]


def run(id, agent, age=0, *, status="queued", trigger=None, **others):
    at = NOW - age * SECOND
    given = {"payload": None} | (trigger or {})
    made = api.Trigger(id="t", agent=agent, trigger="message", channel="web", received_at=at, **given)
    return api.Run(id=id, agent=agent, status=status, trigger=made, created_at=at, updated_at=at, **others)


def artifact(id, run_id):
    return api.Artifact(id=id, run_id=run_id, agent="family", media_type="image/png", size=3, created_at=NOW)


def wait(approval_id, **others):
    return api.WaitPoint(
        approval_id=approval_id,
        tool_name="pay",
        tool_call_id="c",
        title=TEXT,
        expires_at=NOW + HOUR,
        **others,
    )


def start(store, new):
    store.queue.enqueue(new)
    [claimed] = store.queue.claim_next("worker", HOUR, agent=new.agent)
    assert claimed.id == new.id
    return claimed


def fill(store):
    for part in (_lines, _work, _family, _chats, _keyed):
        part(store)


def _lines(store):
    """Each is stored in an order that is neither that of `created_at` nor that of the ids."""
    queue = store.queue
    for id, age in [("plain-b", 5), ("plain-c", 9), ("plain-a", 5), ("plain-B", 5), ("plain-d", 1)]:
        queue.enqueue(run(id, "plain", age, trigger={"payload": VALUE}), key=id)
    queue.enqueue(run("plain-overdue", "plain", 20, available_at=NOW - 3 * SECOND))
    queue.enqueue(run("plain-scheduled", "plain", 30, available_at=NOW + HOUR))
    for n in range(14):  # long enough for a backlog
        queue.enqueue(run(f"line-{n:02}", "lines", n * 5 % 7, concurrency_key=TEXT))
    for n in range(2):
        queue.enqueue(run(f"short-{n}", "lines", 10 + n, concurrency_key="short"))
    queue.pause(start(store, run("holder", "held", concurrency_key=TEXT)), wait("holder"))
    for n in range(3):  # older than the run that holds their key
        queue.enqueue(run(f"behind-{n}", "held", 10 + n, concurrency_key=TEXT))
    for id, age, status in [("first", 3, "interrupted"), ("next", 2, "interrupted"), ("idle", 9, "queued")]:
        store.runs.insert(run(f"crowd-{id}", "crowded", age, status=status, concurrency_key="k"))
    asks = {"status": "waiting", "waiting": wait("crowd"), "available_at": NOW + HOUR}
    store.runs.insert(run("crowd-waits", "crowded", 1, concurrency_key="k", **asks))
    queue.enqueue(run("reminder", "reminders", 9, concurrency_key="k", available_at=NOW + HOUR))
    queue.enqueue(run("after-reminder", "reminders", concurrency_key="k"))
    queue.enqueue(replace(run("from-a-fast-clock", "skewed"), created_at=datetime(2999, 1, 1, tzinfo=UTC)))


def _work(store):
    queue = store.queue
    live = start(store, run("live", "crashed", 9, concurrency_key="k"))
    step = api.Step(run_id="live", index=0, kind="tool", started_at=NOW, finished_at=NOW, name=TEXT)
    steps = [
        replace(step, input=VALUE, output=LOOKALIKES),
        replace(step, error=VALUE),
        replace(step, index=7),
    ]
    first = api.Checkpoint(run_id="live", step_index=0, messages=["replaced"], created_at=NOW)
    queue.record_progress(live, steps=steps, checkpoint=first, usage=api.Usage(3, 4))
    for messages in ([VALUE], [VALUE, LOOKALIKES]):
        queue.record_progress(live, checkpoint=replace(first, step_index=len(messages), messages=messages))
    store.checkpoints.save(
        api.CheckpointAppend(run_id="live", step_index=3, after=2, messages=[TEXT], created_at=NOW)
    )
    queue.enqueue(run("behind-live", "crashed", 20, concurrency_key="k"))
    store.runs.insert(run("dead", "crashed", status="running", claim=api.Claim("gone", NOW - SECOND)))
    queue.release(start(store, run("backs-off", "asks", 9)), delay=2 * HOUR)
    queue.cancel(start(store, run("asked-to-cancel", "stopping")).id)
    options = [api.ApprovalOption(id="yes", label=TEXT, detail="\0", artifacts=["in-option"])]
    queue.pause(
        start(store, run("waits", "asks")), wait("q", body="\0", artifacts=["in-wait"], options=options)
    )
    store.runs.insert(run("waits-for-ever", "asks", status="waiting", waiting=wait("never")))
    queue.pause(start(store, run("answered", "asks")), wait("a", multiple=True, notified_at=NOW))
    queue.resume("answered", "a", VALUE)


def _family(store):
    queue = store.queue
    for name in ("attached", "in-wait", "in-option", "unused"):
        queue.finish(start(store, run(f"made-{name}", "family")), "completed", output=VALUE)
        store.artifacts.insert(artifact(name, f"made-{name}"), b"\0\xff\x10")
    queue.finish(start(store, run("parent", "family")), "failed", error=api.RunError("boom", "\0\ud83d"))
    queue.enqueue(run("cancelled", "family", taint=api.Taint(NOW, TEXT), address=TEXT))
    queue.cancel("cancelled")
    for kind, parent in [("handoff", "parent"), ("child", "parent"), ("orphan", "purged"), ("odd", "\0")]:
        trigger = {
            "payload": VALUE,
            "parent": api.TriggerParent(kind=kind, run_id=parent, agent="family", depth=1),
            "attachments": [artifact("attached", "made-attached")],
            "invoker": api.Invoker(id="u", kind="user", permissions=["read"], name="\ud83d"),
        }
        queue.enqueue(run(kind, "family", trigger=trigger))
    decoy = {"parent": {"kind": "child", "run_id": "parent"}, "attachments": [{"id": "unused"}]}
    queue.enqueue(run("decoy", "family", trigger={"payload": decoy}))


def _chats(store):
    chats = store.conversations
    for id, chat in [("turn-1", "reset"), ("turn-2", "busy"), ("turn-3", "busy")]:
        scope = chats.resolve(CHATS[chat])
        key, binding = api.run_concurrency_key(scope), api.ConversationBinding(scope, TEXT)
        claimed = start(store, run(id, "chat", concurrency_key=key, conversation=binding))
        chats.begin_turn(scope, id, TEXT)
        for name in ("sent", "unsent"):
            target = api.EmitTarget("web", TEXT)
            chats.prepare_emit(
                scope, item_id=f"{id}-{name}", run_id=id, text=name, effect_key=id, target=target
            )
        chats.confirm_emit(scope, f"{id}-sent")
        chats.apply_note(scope, note(id))
        source = note(id).source
        chats.apply_note(
            scope, api.RemoveNote(id=f"remove-{id}", input_hash="h", source=source, key="absent")
        )
        if id != "turn-3":
            chats.end_turn(scope, id)
            store.queue.finish(claimed, "completed")
    chats.reset(CHATS["reset"], keep_notes=True)
    chat = api.CheckpointConversation(scope.id, scope.generation)
    store.checkpoints.save(
        api.Checkpoint(run_id=id, step_index=0, messages=[], created_at=NOW, conversation=chat)
    )
    store.queue.enqueue(run("turn-4", "chat", concurrency_key=key, conversation=binding))


def note(run_id):
    source = api.NoteSource(run_id=run_id, tool_call_id="call", step_index=0)
    return api.SetNote(id=api.operation_id(source), input_hash="h", source=source, key=run_id, text=TEXT)


def _keyed(store):
    store.idempotency.claim(TEXT, TEXT, "live", HOUR)
    store.locks.acquire(TEXT, "owner", HOUR)
    store.agent_revisions.save(api.AgentRevision(agent="plain", hash="abc", changed_at=NOW))
    for name, value in [("value", VALUE), ("lookalikes", LOOKALIKES), ("none", None)]:
        store.effects.save(name, value, run_id="live" if value else None)
        store.state.set("plain", name, value)
        store.state.upsert_document("plain", "things", name, {"field": value})


def readings(store):
    """A line of text for all that `fill` stored. This changes nothing."""
    found = []
    for stored in store.runs.find().data:
        found += [stored, *store.steps.find(stored.id), store.checkpoints.find_one(stored.id)]
        found += [(file, store.artifacts.read(file.id)) for file in store.artifacts.find(stored.id)]
    chats = store.conversations
    for identity in CHATS.values():
        scope = chats.find_one(identity)
        found += [scope, chats.active_run(scope), *chats.find_notes(scope, limit=9).data]
        for generation in range(scope.generation + 1):
            found += chats.find_items(replace(scope, generation=generation), limit=9).data
    busy = chats.find_one(CHATS["busy"])
    found += [chats.begin_turn(busy, "turn-3", TEXT), chats.apply_note(busy, note("turn-3"))]
    found += [store.idempotency.claim(TEXT, TEXT, "other", HOUR), store.locks.acquire(TEXT, "other", HOUR)]
    found += [store.queue.enqueue(run("again", "plain"), key="plain-a")]
    found += [*store.agent_revisions.find(), *store.state.find("plain")]
    for entry in store.state.find("plain"):
        found += [store.effects.find_one(entry.key)]
        found += [store.state.find_documents("plain", "things", where={"field": entry.value})]
    return [_describe(each) for each in found if each is not None]


def _describe(value):
    """Like `ascii`, without the fields that have their defaults, as those that later versions add do."""
    if is_dataclass(value):
        parts = [(field, getattr(value, field.name)) for field in fields(value)]
        kept = [
            f"{field.name}={_describe(part)}" for field, part in parts if repr(part) != repr(field.default)
        ]
        return f"{type(value).__name__}({', '.join(kept)})"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_describe, value))}]"
    return value.isoformat() if isinstance(value, datetime) else ascii(value)


def drain(store, agent):
    """The ids of the agent's due runs, in the order in which one worker finishes them."""
    order = []
    while claimed := store.queue.claim_next("successor", HOUR, agent=agent):
        order.append(store.queue.finish(claimed[0], "completed").id)
    return order


def orders(store, clock):
    """A line for each agent's runs that are due at once, and then one for the rest."""
    lines = [f"now {agent}: {drain(store, agent)}" for agent in AGENTS]
    clock.advance(LATER - NOW)
    return lines + [f"later {agent}: {drain(store, agent)}" for agent in AGENTS]
