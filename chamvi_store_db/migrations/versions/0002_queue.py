"""Rebuild the queue: priority, arrival order, lines, limits, children, labels and keyed steps.

Also adds streams, lets a conversation grow without limit, and a retried run have its turn again.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any, Final

from alembic.operations import Operations
from sqlalchemy import Connection, text

from chamvi_store_db.migrations import drop_guard, rights
from chamvi_store_db.migrations.runner import refuse_data_loss

revision = "0002"
down_revision = "0001"

NEW_TABLES: Final = [
    "chamvi_key_lines",
    "chamvi_run_waits",
    "chamvi_agent_limits",
    "chamvi_streams",
    "chamvi_stream_entries",
    "chamvi_stream_receipts",
]
OLD_TABLES: Final = [
    f"chamvi_{name}"
    for name in "runs steps checkpoints checkpoint_messages idempotency_keys locks effects kv docs artifacts"  # noqa: SIM905
    " agent_revisions conversations conversation_items conversation_notes conversation_operations".split()
]
UNFINISHED: Final = "status IN ('queued', 'running', 'waiting', 'interrupted')"
RUN_COLUMNS: Final = {
    "priority": "smallint NOT NULL DEFAULT 0",
    "labels": "json",
    "label_digests": "bytea[]",
    "parent_id": 'varchar(128) COLLATE "C"',
    "is_child": "boolean NOT NULL DEFAULT false",
    "attachment_ids": "text[]",
    "wait_artifact_ids": "text[]",
    "option_digests": "bytea[]",
    "arrival": "bigint",
    "ready_at": "timestamptz",
    "key_place": 'varchar(8) COLLATE "C"',
    "claim_floor": "timestamptz",
    "claim_lapsed": "boolean NOT NULL DEFAULT false",
    "wait_id": "bigint",
    "waits_left": "integer",
    "awaited": "boolean NOT NULL DEFAULT false",
    "retries": "integer NOT NULL DEFAULT 0",
    "lost_claims": "integer NOT NULL DEFAULT 0",
}
DUE_AT: Final = (
    f"CASE WHEN {UNFINISHED} AND (concurrency_key IS NULL OR key_place = 'first')"
    " AND (status <> 'waiting' OR available_at IS NOT NULL)"
    " THEN coalesce(greatest(available_at, least(claim_floor, claim_expires_at)), ready_at) END"
)
_LISTED: Final = 'status, created_at, id COLLATE "POSIX"'
NEW_INDEXES: Final = {
    "runs_due": "chamvi_runs (agent, priority, timed, due_at, arrival) WHERE due_at IS NOT NULL",
    "runs_line": "chamvi_runs (agent, concurrency_key, key_place, (status = 'queued'), arrival)"
    " WHERE key_place IS NOT NULL",
    "runs_key_holder": "chamvi_runs (concurrency_key, agent) WHERE key_place = 'first'",
    "runs_later": "chamvi_runs (available_at) WHERE key_place = 'later'",
    "runs_by_status": f"chamvi_runs ({_LISTED})",
    "runs_by_agent": f"chamvi_runs (agent, {_LISTED})",
    "runs_by_key": f"chamvi_runs (concurrency_key, {_LISTED}) WHERE concurrency_key IS NOT NULL",
    "runs_by_parent": f"chamvi_runs (parent_id, {_LISTED}) WHERE parent_id IS NOT NULL",
    "runs_label_digests": "chamvi_runs USING gin (label_digests) WITH (fastupdate = off)"
    " WHERE label_digests IS NOT NULL",
    "runs_artifacts": "chamvi_runs USING gin ((attachment_ids || wait_artifact_ids)) WITH (fastupdate = off)"
    f" WHERE (attachment_ids || wait_artifact_ids) IS NOT NULL AND {UNFINISHED}",
    "steps_run_id_seq": "chamvi_steps (run_id, seq)",
    "steps_run_id_key": "chamvi_steps (run_id, key) WHERE key IS NOT NULL",
    "run_waits_awaited_id": "chamvi_run_waits (awaited_id)",
    "streams_run_id": "chamvi_streams (run_id) WHERE run_id IS NOT NULL",
    "streams_written_at_id": 'chamvi_streams (written_at, id COLLATE "POSIX")',
    "conversation_items_generation_scope_id_seq": "chamvi_conversation_items (generation, scope_id, seq)",
    "conversation_items_sent": "chamvi_conversation_items (run_id) WHERE status = 'sent'",
    "conversation_items_unknown": "chamvi_conversation_items (scope_id, generation) WHERE status = 'unknown'",
}
_READY: Final = "status IN ('queued', 'running', 'interrupted') AND available_at IS NULL AND NOT in_backlog"
_TIMED: Final = f"{UNFINISHED} AND available_at IS NOT NULL AND NOT in_backlog"
OLD_INDEXES: Final = {
    "runs_by_status": "chamvi_runs (status, created_at, id)",
    "runs_by_agent": "chamvi_runs (agent, status, created_at, id)",
    "runs_by_key": "chamvi_runs (concurrency_key, status, created_at, id) WHERE concurrency_key IS NOT NULL",
    "runs_ready": f"chamvi_runs (created_at, id) WHERE {_READY}",
    "runs_ready_by_agent": f"chamvi_runs (agent, created_at, id) WHERE {_READY}",
    "runs_timed": f"chamvi_runs (available_at, id) WHERE {_TIMED}",
    "runs_timed_by_agent": f"chamvi_runs (agent, available_at, id) WHERE {_TIMED}",
    "runs_line": "chamvi_runs (agent, concurrency_key, (status = 'queued'), created_at, id)"
    f" WHERE concurrency_key IS NOT NULL AND {UNFINISHED}",
    "runs_backlog": "chamvi_runs (agent, concurrency_key) WHERE in_backlog",
    "runs_key_holder": "chamvi_runs (agent, concurrency_key) WHERE holds_key",
    "steps_run_id_step_index": "chamvi_steps (run_id, step_index)",
    "conversation_items_scope_id_generation_seq": "chamvi_conversation_items (scope_id, generation, seq)",
}
# The runs whose JSON may name a parent, an artifact or an option.
REFERS: Final = """(trigger::text ~ '"(parent|attachments)"' OR waiting::text ~ '"(artifacts|options)"')"""
_BATCH_RUNS: Final = 500
_BATCH_BYTES: Final = 8 * 2**20


def upgrade(op: Operations) -> None:
    lock_tables(op)
    drop_indexes(op, OLD_INDEXES)
    create_tables(op)
    create_streams(op)
    added = (f"ADD {name} {kind}" for name, kind in RUN_COLUMNS.items())
    op.execute(f"ALTER TABLE chamvi_runs {', '.join(added)}")
    op.execute('ALTER TABLE chamvi_steps ADD usage json, ADD key varchar(255) COLLATE "C"')
    op.execute(
        "ALTER TABLE chamvi_checkpoints"
        " ADD kept integer NOT NULL DEFAULT 0, ADD skipped integer NOT NULL DEFAULT 0"
    )
    copy_references(op)
    form_lines(op)
    extend_conversations(op)
    # Without `holds_key`, a replica of 0.1.0 can neither queue, claim nor end a run behind the lines' back.
    op.execute(f"""ALTER TABLE chamvi_runs
    DROP holds_key, DROP in_backlog,
    ALTER arrival SET NOT NULL, ALTER ready_at SET NOT NULL,
    ADD timed boolean NOT NULL
        GENERATED ALWAYS AS (available_at IS NOT NULL OR claim_owner IS NOT NULL) STORED,
    ADD due_at timestamptz GENERATED ALWAYS AS ({DUE_AT}) STORED""")
    for change in (  # Citus takes each only by itself
        "ADD CONSTRAINT ck_chamvi_runs_status"
        " CHECK (status = ANY ('{queued,running,waiting,interrupted,completed,failed,cancelled}'::text[]))",
        "ADD CONSTRAINT ck_chamvi_runs_later CHECK (key_place <> 'later' OR available_at IS NOT NULL)",
    ):
        op.execute(f"ALTER TABLE chamvi_runs {change}")
    create_indexes(op, NEW_INDEXES)
    op.execute("ANALYZE chamvi_runs")
    rights.inherit(op, "chamvi_runs", *NEW_TABLES, "chamvi_runs_arrival_seq")
    op.execute("ALTER SEQUENCE chamvi_runs_arrival_seq OWNED BY chamvi_runs.arrival")
    # A grant ON ALL TABLES covers no sequence. This allows only `nextval`, to those who may use the schema.
    op.execute("GRANT USAGE ON SEQUENCE chamvi_runs_arrival_seq TO PUBLIC")
    # Last, since Citus then distributes the sequence, and lets nothing alter it.
    op.execute("ALTER TABLE chamvi_runs ALTER arrival SET DEFAULT nextval('chamvi_runs_arrival_seq')")
    drop_guard.create(op, OLD_TABLES + NEW_TABLES)


def downgrade(op: Operations) -> None:
    refuse_data_loss(op, ["chamvi_runs", "chamvi_steps", *NEW_TABLES])
    drop_guard.drop(op)
    drop_indexes(op, NEW_INDEXES)
    op.execute(f"DROP TABLE {', '.join(NEW_TABLES)}")
    # Format 1 would read the messages that have slid out of a window.
    op.execute("""INSERT INTO chamvi_checkpoint_messages (run_id, epoch, position, messages)
    SELECT run_id, epoch + 1, 0, ('[' || string_agg(message::text, ',' ORDER BY position, n) || ']')::json
    FROM chamvi_checkpoints JOIN chamvi_checkpoint_messages USING (run_id, epoch),
        json_array_elements(messages) WITH ORDINALITY AS each (message, n)
    WHERE skipped > 0 AND (position + n <= kept OR position + n > kept + skipped) GROUP BY run_id, epoch""")
    op.execute("""DELETE FROM chamvi_checkpoint_messages m USING chamvi_checkpoints c
    WHERE c.skipped > 0 AND m.run_id = c.run_id AND m.epoch <= c.epoch""")
    op.execute("UPDATE chamvi_checkpoints SET epoch = epoch + 1 WHERE skipped > 0")
    op.execute("ALTER TABLE chamvi_checkpoints DROP kept, DROP skipped")
    op.execute("ALTER TABLE chamvi_steps DROP usage, DROP key")
    op.execute("ALTER TABLE chamvi_conversations DROP earlier_item_count")
    op.execute("ALTER TABLE chamvi_conversation_operations DROP retries")
    op.execute(
        "ALTER TABLE chamvi_runs DROP timed, DROP due_at, ADD holds_key boolean, ADD in_backlog boolean"
    )
    op.execute(
        "UPDATE chamvi_runs SET holds_key = (key_place = 'first' AND status <> 'queued') IS TRUE,"
        # Format 1 has no other way to wake a run that waits for others.
        " in_backlog = false, status = CASE WHEN status = 'waiting' AND wait_id IS NOT NULL"
        " THEN 'interrupted' ELSE status END"
    )
    op.execute(
        "ALTER TABLE chamvi_runs DROP CONSTRAINT ck_chamvi_runs_status,"
        " ALTER holds_key SET NOT NULL, ALTER in_backlog SET NOT NULL, "
        + ", ".join(f"DROP {name}" for name in RUN_COLUMNS)
    )
    create_indexes(op, OLD_INDEXES)


def lock_tables(op: Operations) -> None:
    """Calls take runs and conversations in either order, so after a deadlock this begins again."""
    op.execute("""DO $$ BEGIN LOOP BEGIN
    LOCK TABLE chamvi_runs, chamvi_steps,
        chamvi_conversations, chamvi_conversation_items, chamvi_conversation_operations;
    RETURN;
    EXCEPTION WHEN deadlock_detected THEN NULL; END; END LOOP; END $$""")


def create_indexes(op: Operations, indexes: dict[str, str]) -> None:
    for name, definition in indexes.items():
        unique = "UNIQUE " if name in ("runs_key_holder", "steps_run_id_key") else ""
        op.execute(f"CREATE {unique}INDEX ix_chamvi_{name} ON {definition}")


def drop_indexes(op: Operations, indexes: dict[str, str]) -> None:
    for name in indexes:
        op.execute(f"DROP INDEX ix_chamvi_{name}")


def create_tables(op: Operations) -> None:
    op.execute("CREATE SEQUENCE chamvi_runs_arrival_seq")
    # These two are small, and each row is written again and again.
    op.execute("""CREATE TABLE chamvi_key_lines (
    agent varchar(64) COLLATE "C", concurrency_key varchar(255) COLLATE "C", locked_by bigint NOT NULL,
    CONSTRAINT pk_chamvi_key_lines PRIMARY KEY (agent, concurrency_key)) WITH (fillfactor = 50)""")
    op.execute("""CREATE TABLE chamvi_agent_limits (
    agent varchar(64) COLLATE "C", running integer NOT NULL, locked_by bigint NOT NULL,
    CONSTRAINT pk_chamvi_agent_limits PRIMARY KEY (agent)) WITH (fillfactor = 50)""")
    op.execute("""CREATE TABLE chamvi_run_waits (
    waiter_id varchar(128) COLLATE "C", awaited_id varchar(128) COLLATE "C",
    wait_id bigint NOT NULL, pending boolean NOT NULL,
    CONSTRAINT pk_chamvi_run_waits PRIMARY KEY (waiter_id, awaited_id),
    CONSTRAINT fk_chamvi_run_waits_waiter_id FOREIGN KEY (waiter_id)
        REFERENCES chamvi_runs ON DELETE CASCADE)""")


def create_streams(op: Operations) -> None:
    op.execute("""CREATE TABLE chamvi_streams (
    id varchar(384) COLLATE "C", run_id varchar(128) COLLATE "C", writer_id varchar(128) COLLATE "C",
    written_at timestamptz NOT NULL, writes bigint NOT NULL,
    CONSTRAINT pk_chamvi_streams PRIMARY KEY (id))""")
    op.execute("""CREATE TABLE chamvi_stream_entries (
    stream_id varchar(384) COLLATE "C", key varchar(255) COLLATE "C", tag text NOT NULL, data bytea NOT NULL,
    CONSTRAINT pk_chamvi_stream_entries PRIMARY KEY (stream_id, key),
    CONSTRAINT fk_chamvi_stream_entries_stream_id FOREIGN KEY (stream_id)
        REFERENCES chamvi_streams ON DELETE CASCADE)""")
    op.execute("""CREATE TABLE chamvi_stream_receipts (
    run_id varchar(128) COLLATE "C", digest bytea, key varchar(255) COLLATE "C", tag text, data bytea,
    CONSTRAINT pk_chamvi_stream_receipts PRIMARY KEY (run_id, digest),
    CONSTRAINT fk_chamvi_stream_receipts_run_id FOREIGN KEY (run_id)
        REFERENCES chamvi_runs ON DELETE CASCADE)""")


def extend_conversations(op: Operations) -> None:
    op.execute("ALTER TABLE chamvi_conversation_operations ADD retries integer")
    op.execute("ALTER TABLE chamvi_conversations ADD earlier_item_count integer NOT NULL DEFAULT 0")
    op.execute("""UPDATE chamvi_conversations AS chat SET earlier_item_count = (
        SELECT count(*) FROM chamvi_conversation_items
        WHERE scope_id = chat.id AND generation < chat.generation)
    WHERE generation > 0""")


def form_lines(op: Operations) -> None:
    """Numbers the runs in their old order, and gives each key to the run that had it or was next."""
    op.execute(f"""UPDATE chamvi_runs SET
        arrival = placed.arrival, ready_at = least(created_at, now()), claim_floor = claim_expires_at,
        key_place = CASE WHEN NOT in_line THEN NULL WHEN later THEN 'later' WHEN place = 1 THEN 'first'
                         ELSE 'behind' END
    FROM (SELECT id, in_line, later, row_number() OVER (ORDER BY created_at, id) AS arrival,
                 row_number() OVER (PARTITION BY agent, concurrency_key, in_line, later
                                    ORDER BY holds_key DESC, status = 'queued', status = 'waiting',
                                             status <> 'running', created_at, id) AS place
          FROM chamvi_runs,
               LATERAL (SELECT concurrency_key IS NOT NULL AND {UNFINISHED} AS in_line,
                               status = 'queued' AND available_at IS NOT NULL AS later) AS facts) AS placed
    WHERE placed.id = chamvi_runs.id""")
    # In two steps, since Citus would set the sequence on the node that has the table.
    op.execute("""DO $$ DECLARE highest bigint := (SELECT max(arrival) FROM chamvi_runs);
    BEGIN PERFORM setval('chamvi_runs_arrival_seq', highest); END $$""")
    op.execute(
        "INSERT INTO chamvi_key_lines"
        " SELECT DISTINCT agent, concurrency_key, 0 FROM chamvi_runs WHERE key_place IS NOT NULL"
    )


def copy_references(op: Operations) -> None:
    """In Python, since the server's JSON operators fail on a value that holds NUL or a lone surrogate."""
    if op.get_context().as_sql:
        op.execute(f"""DO $$ BEGIN IF EXISTS (SELECT FROM chamvi_runs WHERE {REFERS}) THEN
    RAISE 'a script cannot convert the stored runs: run `chamvi-store migrate`'; END IF; END $$""")
        return
    connection = op.get_bind()
    read = text("SELECT id, trigger::text, waiting::text FROM chamvi_runs WHERE id = ANY (:ids)")
    write = text(
        "UPDATE chamvi_runs SET parent_id = :parent_id, is_child = :is_child, attachment_ids = :attachments,"
        " wait_artifact_ids = :artifacts, option_digests = :options WHERE id = :id"
    )
    for ids in batches(connection):
        connection.execute(write, [references(*row) for row in connection.execute(read, {"ids": ids}).all()])


def batches(connection: Connection) -> Iterator[list[str]]:
    """The ids of the runs that `REFERS` matches, in lists whose JSON is of a bounded size."""
    sizes = text(
        "SELECT id, octet_length(trigger::text) + coalesce(octet_length(waiting::text), 0)"
        f" FROM chamvi_runs WHERE {REFERS}"
    )
    ids: list[str] = []
    total = 0
    with connection.execute(sizes, execution_options={"yield_per": _BATCH_RUNS}) as found:
        for id, size in found:
            ids.append(id)
            if (total := total + size) > _BATCH_BYTES or len(ids) == _BATCH_RUNS:
                yield ids
                ids, total = [], 0
    if ids:
        yield ids


def references(id: str, trigger_text: str, waiting_text: str | None) -> dict[str, Any]:
    trigger, waiting = json.loads(trigger_text), json.loads(waiting_text or "{}")
    parent, options = trigger.get("parent") or {}, waiting.get("options") or []
    parent_id = next(iter(storable_ids([parent.get("runId")]) or ()), None)
    texts = (str(option.get("id")).encode("utf-16-le", "surrogatepass") for option in options)
    return {
        "id": id,
        "parent_id": parent_id,
        "is_child": parent_id is not None and parent.get("kind") == "child",
        "attachments": storable_ids([each.get("id") for each in trigger.get("attachments") or []]),
        "artifacts": storable_ids(
            [each for part in (waiting, *options) for each in part.get("artifacts") or []]
        ),
        "options": [hashlib.sha256(each).digest()[:16] for each in texts] or None,
    }


def storable_ids(ids: list[Any]) -> list[str] | None:
    fits = re.compile("[^\0\ud800-\udfff]{0,128}").fullmatch
    return list(dict.fromkeys(id for id in ids if isinstance(id, str) and fits(id))) or None
