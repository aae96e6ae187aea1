"""Large tables in seconds, for plans and benchmarks. The rows are those that the store would write."""

from sqlalchemy import text

from chamvi_store_db.rows import document_index, json_records
from chamvi_store_db.rows.run_references import label_digests
from chamvi_store_db.testing.contract.samples import START, make_trigger

LONG_AGO = f"timestamptz '{START}' - interval '30 days' + n * interval '1 ms'"
NEVER = "timestamptz '9000-01-01Z'"


def execute(engine, statement, **values):
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        connection.execute(text(statement), values)


def runs(engine, prefix, count, **columns):
    """`columns` are SQL expressions over the run's number, `n`."""
    columns = {
        "id": f"'{prefix}-' || n",
        "agent": "'support'",
        "status": "'queued'",
        "trigger": "CAST(:trigger AS json)",
        "usage": "CAST(:usage AS json)",
        "created_at": LONG_AGO,
        "updated_at": LONG_AGO,
        "attempts": "0",
        "ready_at": LONG_AGO,
    } | columns
    execute(
        engine,
        f"INSERT INTO chamvi_runs ({', '.join(columns)})"
        f" SELECT {', '.join(columns.values())} FROM generate_series(1, {count}) n",
        trigger=json_records.encode_trigger(make_trigger(), "trigger"),
        usage="{}",
    )
    if "key_place" in columns:
        lines = "SELECT DISTINCT agent, concurrency_key, 0 FROM chamvi_runs WHERE key_place IS NOT NULL"
        execute(engine, f"INSERT INTO chamvi_key_lines {lines} ON CONFLICT DO NOTHING")


def finished(engine, count):
    (label,) = label_digests({"tenant": "common"})
    labels = {"labels": '\'{"tenant": "common"}\'', "label_digests": f"ARRAY[decode('{label.hex()}', 'hex')]"}
    runs(
        engine,
        "done",
        count,
        status="'completed'",
        finished_at=LONG_AGO,
        concurrency_key="'key-' || n",
        **labels,
    )


def families(engine, count):
    """Runs with an attachment that each wait for the next, which is their child."""
    links = {"parent_id": "'kin-' || n - 1", "is_child": "true", "attachment_ids": "ARRAY['file-' || n]"}
    runs(engine, "kin", count, status="'waiting'", awaited="true", wait_id="0", waits_left="1", **links)
    waits = "SELECT parent_id, id, 0, true FROM chamvi_runs WHERE id LIKE 'kin-%' AND id <> 'kin-1'"
    execute(engine, f"INSERT INTO chamvi_run_waits {waits}")


def waiting(engine, count):
    status = "CASE n % 3 WHEN 0 THEN 'waiting' WHEN 1 THEN 'interrupted' ELSE 'queued' END"
    runs(engine, "later", count, status=status, available_at=NEVER)


def blocked(engine, count, keys=1):
    """Queued runs behind keys that are each held by a waiting run."""
    key = f"'busy-' || n % {keys}"
    runs(
        engine,
        "holder",
        keys,
        status="'waiting'",
        available_at=NEVER,
        concurrency_key=key,
        key_place="'first'",
    )
    runs(engine, "behind", count, concurrency_key=key, key_place="'behind'")


def lines(engine, count, keys):
    """Queued runs that arrived for each key in turn, and that nothing blocks."""
    place = f"CASE WHEN n <= {keys} THEN 'first' ELSE 'behind' END"
    runs(engine, "line", count, concurrency_key=f"'key-' || n % {keys}", key_place=place)


def running(engine, count):
    claim = {"claim_owner": "'other'", "claim_expires_at": NEVER, "claim_floor": NEVER}
    runs(engine, "running", count, status="'running'", **claim)


def reminders(engine, count):
    runs(engine, "reminder", count, concurrency_key="'busy-0'", available_at=NEVER, key_place="'later'")


def held(engine, count):
    runs(engine, "held", count, agent="'held'", priority="9")
    execute(engine, "INSERT INTO chamvi_agent_limits VALUES ('held', 0, 0)")


CROWDS = {
    "queued": lambda engine, count: runs(engine, "queued", count),
    "queued, each with its own key": lambda engine, count: lines(engine, count, count),
    "finished": finished,
    "waiting or delayed": waiting,
    "queued behind one blocked key": lambda engine, count: blocked(engine, count * 99 // 100),
    "blocked keys, each with a run behind": lambda engine, count: blocked(engine, count, count),
    "queued in turn for 1,000 keys": lambda engine, count: lines(engine, count, 1000),
    "running": running,
    "scheduled for later on one key": reminders,
    "queued for an agent whose limit is 0": held,
}


def history(engine, count):
    """Finished runs with a step, checkpoint, artifact and effect each, and as many live keys and values."""
    finished(engine, count)
    for statement in (
        "steps (run_id, step_index, kind, started_at, finished_at)"
        " SELECT id, 0, 'llm', created_at, created_at",
        "checkpoints (run_id, step_index, created_at, epoch, message_count, size, digest)"
        " SELECT id, 0, created_at, 0, 1, 2, ''",
        "checkpoint_messages (run_id, epoch, position, messages) SELECT id, 0, 0, '[1]'",
        "artifacts (id, run_id, agent, media_type, size, data, created_at)"
        " SELECT id, id, agent, 'text/plain', 0, '', created_at",
        "effects (key, result, run_id) SELECT id, '1', id",
        "idempotency_keys (digest, scope, key, run_id, expires_at)"
        f" SELECT sha256(id::bytea), 'scope', id, 'other-' || id, {NEVER}",
        f"locks (key, owner, expires_at) SELECT id, 'owner', {NEVER}",
        "kv (agent, key, value) SELECT agent, id, '1'",
    ):
        execute(engine, f"INSERT INTO chamvi_{statement} FROM chamvi_runs WHERE id LIKE 'done-%'")
    fields, names = document_index.index("support", "tickets", '{"open":false}')
    execute(
        engine,
        "INSERT INTO chamvi_docs (agent, collection, id, doc, fields, field_names)"
        " SELECT 'support', 'tickets', 'old-' || n, :doc, :fields, :names"
        f" FROM generate_series(1, {count}) n",
        doc='{"open":false}',
        fields=fields,
        names=names,
    )


def idle_chats(engine, count, now):
    """Chats with two recent items each."""
    execute(
        engine,
        "INSERT INTO chamvi_conversations"
        " (id, agent, channel, account, chat, audience, generation, item_count)"
        " SELECT encode(sha256(n::text::bytea), 'hex'), 'a', 'c', 'a', n, 'a', 0, 2"
        f" FROM generate_series(1, {count}) n",
    )
    execute(
        engine,
        "INSERT INTO chamvi_conversation_items"
        " (scope_id, generation, id, run_id, created_at, role, text, status)"
        " SELECT id, 0, n, 'run', :now, 'user', 'hello', 'sent'"
        " FROM chamvi_conversations, generate_series(1, 2) n WHERE agent = 'a'",
        now=now,
    )
