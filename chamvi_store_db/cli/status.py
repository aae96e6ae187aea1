"""The figures that `chamvi-store status` reports, read through the public models."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import Engine, func, select, text

from chamvi_store_db.migrations import catalog, runner
from chamvi_store_db.models import IdempotencyKeyModel, LockModel, RunModel
from chamvi_store_db.records.runs import RunStatus

_SIZES = text("""
    SELECT relname::text, pg_total_relation_size(c.oid)
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE nspname = :schema AND relname::text = ANY (:tables) ORDER BY 2 DESC, 1
""")


@dataclass(frozen=True)
class Status:
    revision: str | None
    pending: list[str]
    runs: dict[str, int]
    oldest_queued_seconds: float | None
    expired_claims: int
    expired_idempotency_keys: int
    expired_locks: int
    table_bytes: dict[str, int]


def read_status(engine: Engine, schema: str | None, now: datetime) -> Status:
    with catalog.transaction(engine) as connection:
        found = catalog.schema_state(connection, schema)
        runner.enter(connection, found.schema, create=False)

        def count(*conditions: Any) -> int:
            return connection.execute(select(func.count()).where(*conditions)).scalar_one()

        oldest = connection.scalar(select(func.min(RunModel.created_at)).where(RunModel.status == "queued"))
        sizes = connection.execute(_SIZES, {"schema": found.schema, "tables": found.tables})
        return Status(
            revision=found.revision,
            pending=runner.pending(found),
            runs={status.value: count(RunModel.status == status.value) for status in RunStatus},
            oldest_queued_seconds=(now - oldest).total_seconds() if oldest else None,
            expired_claims=count(RunModel.status == "running", RunModel.claim_expires_at <= now),
            expired_idempotency_keys=count(IdempotencyKeyModel.expires_at <= now),
            expired_locks=count(LockModel.expires_at <= now),
            table_bytes={row[0]: row[1] for row in sizes},
        )
