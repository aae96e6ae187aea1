"""Create the store's tables."""

from typing import Any

from alembic.operations import Operations
from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    DateTime,
    Identity,
    Integer,
    LargeBinary,
    PrimaryKeyConstraint,
    String,
    Table,
    Text,
    text,
)
from sqlalchemy.dialects.postgresql import ARRAY

from chamvi_store_db.migrations.runner import refuse_data_loss

revision = "0001"
down_revision = None

AGENT, SCOPE_ID, ID, NAME, KEY = (String(length, collation="C") for length in (64, 64, 128, 255, 512))
LABEL = Text(collation="C")
TIME = DateTime(timezone=True)
UNFINISHED = "status IN ('queued', 'running', 'waiting', 'interrupted')"
READY = "status IN ('queued', 'running', 'interrupted') AND available_at IS NULL AND NOT in_backlog"
TIMED = f"{UNFINISHED} AND available_at IS NOT NULL AND NOT in_backlog"
TABLES = [
    f"chamvi_{name}"
    for name in "runs steps checkpoints checkpoint_messages idempotency_keys locks effects kv docs artifacts"  # noqa: SIM905
    " agent_revisions conversations conversation_items conversation_notes conversation_operations".split()
]


def upgrade(op: Operations) -> None:
    tables = [*run_tables(op), *keyed_tables(op), *conversation_tables(op)]
    add_foreign_keys(op)
    add_indexes(op)
    tune_storage(op, tables)


def downgrade(op: Operations) -> None:
    refuse_data_loss(op, TABLES)
    op.execute(f"DROP TABLE {', '.join(TABLES)}")


def required(**types: Any) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name, kind in types.items()]


def optional(**types: Any) -> list[Column[Any]]:
    return [Column(name, kind) for name, kind in types.items()]


def create(op: Operations, name: str, key: list[Column[Any]], *columns: list[Column[Any]]) -> Table:
    primary = PrimaryKeyConstraint(*(column.name for column in key), name=f"pk_chamvi_{name}")
    return op.create_table(
        f"chamvi_{name}", *key, *(column for group in columns for column in group), primary
    )


def run_tables(op: Operations) -> list[Table]:
    return [
        create(
            op,
            "runs",
            required(id=ID),
            required(agent=AGENT, status=String(16, collation="C"), trigger=JSON),
            optional(concurrency_key=NAME, thread=NAME, output=JSON, error=JSON),
            required(usage=JSON),
            optional(
                waiting=JSON, taint=JSON, claim_owner=NAME, claim_expires_at=TIME, cancel_requested=Boolean
            ),
            required(created_at=TIME, updated_at=TIME),
            optional(started_at=TIME, finished_at=TIME),
            optional(
                conversation_scope_id=SCOPE_ID, conversation_generation=Integer, conversation_agent=Text
            ),
            optional(conversation_channel=Text, conversation_account=Text, conversation_chat=Text),
            optional(conversation_audience=Text, conversation_text=Text, available_at=TIME, answer=JSON),
            required(attempts=Integer),
            optional(approval_id=NAME),
            required(holds_key=Boolean, in_backlog=Boolean),
        ),
        create(
            op,
            "steps",
            [Column("seq", BigInteger, Identity())],
            required(run_id=ID, step_index=Integer, kind=String(8)),
            optional(name=NAME, input=JSON, output=JSON, error=JSON),
            required(started_at=TIME, finished_at=TIME),
        ),
        create(
            op,
            "checkpoints",
            required(run_id=ID),
            required(step_index=Integer),
            optional(finish_reason=String(64)),
            required(created_at=TIME),
            optional(conversation_scope_id=SCOPE_ID, conversation_generation=Integer),
            required(epoch=BigInteger, message_count=Integer, size=Integer, digest=LargeBinary),
        ),
        create(
            op,
            "checkpoint_messages",
            required(run_id=ID, epoch=BigInteger, position=Integer),
            required(messages=JSON),
        ),
        create(
            op,
            "artifacts",
            required(id=ID),
            required(run_id=ID, agent=AGENT, media_type=Text),
            optional(filename=Text),
            required(size=Integer, data=LargeBinary, created_at=TIME),
        ),
    ]


def keyed_tables(op: Operations) -> list[Table]:
    return [
        create(
            op,
            "idempotency_keys",
            required(digest=LargeBinary),
            required(scope=String(1024, collation="C"), key=KEY, run_id=ID, expires_at=TIME),
        ),
        create(op, "locks", required(key=KEY), required(owner=NAME, expires_at=TIME)),
        create(op, "effects", required(key=KEY), required(result=JSON), optional(run_id=ID)),
        create(op, "kv", required(agent=AGENT, key=KEY), required(value=JSON)),
        create(
            op,
            "docs",
            required(agent=AGENT, collection=NAME, id=NAME),
            required(doc=JSON, fields=ARRAY(LargeBinary)),
            optional(field_names=ARRAY(LargeBinary)),
        ),
        create(op, "agent_revisions", required(agent=AGENT), required(hash=ID, changed_at=TIME)),
    ]


def conversation_tables(op: Operations) -> list[Table]:
    return [
        create(
            op,
            "conversations",
            required(id=SCOPE_ID),
            required(
                agent=LABEL, channel=LABEL, account=LABEL, chat=LABEL, audience=LABEL, generation=Integer
            ),
            optional(active_run_id=ID, snapshot_messages=JSON, snapshot_item_ids=ARRAY(Text)),
            optional(snapshot_note_keys=ARRAY(Text), snapshot_created_at=TIME, snapshot_omitted=Integer),
            required(item_count=Integer),
        ),
        create(
            op,
            "conversation_items",
            [Column("seq", BigInteger, Identity())],
            required(scope_id=SCOPE_ID, generation=Integer, id=LABEL, run_id=ID, created_at=TIME),
            required(role=Text, text=Text, status=Text),
            optional(effect_key=Text, target_channel=Text, target_address=Text),
        ),
        create(
            op,
            "conversation_notes",
            required(scope_id=SCOPE_ID, generation=Integer, key=LABEL),
            required(
                text=Text, run_id=ID, tool_call_id=Text, step_index=Integer, created_at=TIME, updated_at=TIME
            ),
            optional(expires_at=TIME),
        ),
        create(
            op,
            "conversation_operations",
            required(scope_id=SCOPE_ID, generation=Integer, id=LABEL),
            required(run_id=ID, input_hash=Text, kind=Text, key=LABEL),
            optional(removed=Boolean),
            required(created_at=TIME),
        ),
    ]


def add_foreign_keys(op: Operations) -> None:
    def refer(table: str, column: str, parent: str, key: str = "id", ondelete: str | None = None) -> None:
        name = f"fk_chamvi_{table}_{column}"
        op.create_foreign_key(name, f"chamvi_{table}", f"chamvi_{parent}", [column], [key], ondelete=ondelete)

    refer("runs", "conversation_scope_id", "conversations")
    refer("steps", "run_id", "runs", ondelete="CASCADE")
    refer("checkpoints", "run_id", "runs", ondelete="CASCADE")
    refer("checkpoints", "conversation_scope_id", "conversations")
    refer("checkpoint_messages", "run_id", "checkpoints", "run_id", ondelete="CASCADE")
    refer("conversations", "active_run_id", "runs")
    refer("conversation_items", "scope_id", "conversations")
    refer("conversation_notes", "scope_id", "conversations")
    refer("conversation_operations", "scope_id", "conversations")


def add_indexes(op: Operations) -> None:
    def index(table: str, *columns: Any, name: str = "", where: str = "", **options: Any) -> None:
        name = f"ix_chamvi_{table}_{name or '_'.join(columns)}"
        op.create_index(
            name, f"chamvi_{table}", columns, postgresql_where=text(where) if where else None, **options
        )

    keyed = "concurrency_key IS NOT NULL"
    line = ("agent", "concurrency_key", text("(status = 'queued')"), "created_at", "id")
    index("runs", "status", "created_at", "id", name="by_status")
    index("runs", "agent", "status", "created_at", "id", name="by_agent")
    index("runs", "concurrency_key", "status", "created_at", "id", name="by_key", where=keyed)
    index("runs", "created_at", "id", name="ready", where=READY)
    index("runs", "agent", "created_at", "id", name="ready_by_agent", where=READY)
    index("runs", "available_at", "id", name="timed", where=TIMED)
    index("runs", "agent", "available_at", "id", name="timed_by_agent", where=TIMED)
    index("runs", *line, name="line", where=f"{keyed} AND {UNFINISHED}")
    index("runs", "agent", "concurrency_key", name="backlog", where="in_backlog")
    index("runs", "agent", "concurrency_key", name="key_holder", where="holds_key", unique=True)
    index(
        "runs", "finished_at", "id", name="finished", where="status IN ('completed', 'failed', 'cancelled')"
    )
    index("runs", "conversation_scope_id", where="conversation_scope_id IS NOT NULL")
    index("steps", "run_id", "step_index")
    index("artifacts", "run_id")
    index("idempotency_keys", "run_id")
    index("idempotency_keys", "expires_at")
    index("locks", "expires_at")
    index("effects", "run_id", where="run_id IS NOT NULL")
    index("docs", "fields", postgresql_using="gin", postgresql_with={"fastupdate": "off"})
    index("conversations", "item_count")
    index("conversations", "active_run_id", where="active_run_id IS NOT NULL")
    index("conversation_items", "created_at")
    index("conversation_items", "scope_id", "generation", "id", unique=True)
    index("conversation_items", "scope_id", "generation", "seq")
    index("conversation_items", "scope_id", "created_at")
    index("conversation_items", "scope_id", "generation", name="pending", where="status = 'pending'")
    index("conversation_notes", "expires_at", where="expires_at IS NOT NULL")
    index("conversation_operations", "created_at")


def tune_storage(op: Operations, tables: list[Table]) -> None:
    # Room on each page keeps heartbeats and turns HOT updates.
    for name in ("runs", "checkpoints", "kv", "locks", "conversations"):
        op.execute(f"ALTER TABLE chamvi_{name} SET (fillfactor = 70)")
    # The queue is a small, busy part of a large table. By default it would wait for a fifth of the whole
    # table to change, and `claim_next` would walk over all those dead index entries.
    op.execute(
        "ALTER TABLE chamvi_runs SET ("
        "autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 1000,"
        " autovacuum_analyze_scale_factor = 0.02, autovacuum_analyze_threshold = 500)"
    )
    # A turn's messages are a few KB. Kept in the row, they need no second table and index.
    for name, value in (("checkpoint_messages", "messages"), ("steps", "input"), ("steps", "output")):
        op.execute(f"ALTER TABLE chamvi_{name} ALTER {value} SET STORAGE MAIN")
    compress = "".join(
        f'    ALTER TABLE {table.name} ALTER "{column.name}" SET COMPRESSION lz4;\n'
        for table in tables
        for column in table.columns
        if isinstance(column.type, JSON) or column.name in ("data", "text", "conversation_text")
    )
    # A server built without lz4 keeps its default.
    op.execute(f"DO $$ BEGIN\n{compress}EXCEPTION WHEN feature_not_supported THEN NULL;\nEND $$")
