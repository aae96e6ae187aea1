"""The figures that `chamvi-store status` reports, read through the public models."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import Connection, Engine, Numeric, and_, exists, func, or_, select, text
from sqlalchemy.orm import aliased

from chamvi_store_db.migrations import catalog, runner
from chamvi_store_db.models import AgentLimitModel, IdempotencyKeyModel, LockModel, RunModel
from chamvi_store_db.records.runs import ACTIVE, TERMINAL, UNFINISHED, RunStatus

_SIZES = """
    SELECT relname::text, {size}
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE nspname = :schema AND relname::text = ANY (:tables) ORDER BY 2 DESC, 1
"""
_SIZE = "pg_total_relation_size(c.oid)"
# A distributed table is empty on the coordinator.
_SIZE_ON_CITUS = f"""CASE WHEN c.oid IN (SELECT logicalrelid FROM pg_dist_partition)
    THEN citus_total_relation_size(c.oid) ELSE {_SIZE} END"""
_HAS_CITUS = text("SELECT true FROM pg_extension WHERE extname = 'citus'")


# Every role sees each session's xmin, but xact_start only of its own sessions, unless it has pg_monitor.
_OLDEST_SNAPSHOT = """
    SELECT greatest(age(backend_xmin), age(backend_xid)) AS transactions,
           extract(epoch FROM clock_timestamp() - xact_start)::float8 AS seconds
    FROM pg_stat_activity
    WHERE coalesce(backend_xmin, backend_xid) IS NOT NULL AND pid <> pg_backend_pid() AND usesysid IS NOT NULL
    ORDER BY 1 DESC, 2 DESC NULLS LAST LIMIT 1
"""


@dataclass(frozen=True)
class AgentStatus:
    agent: str
    due: int = 0
    running: int = 0
    waiting: int = 0
    limit: int | None = None
    input_tokens: int = 0
    output_tokens: int = 0


@dataclass(frozen=True)
class Status:
    revision: str | None
    pending: list[str]
    runs: dict[str, int]
    oldest_queued_seconds: float | None
    oldest_snapshot_seconds: float | None
    oldest_snapshot_transactions: int | None
    agents: list[AgentStatus]
    expired_claims: int
    expired_idempotency_keys: int
    expired_locks: int
    table_bytes: dict[str, int]


def read_status(engine: Engine, schema: str | None) -> Status:
    with catalog.transaction(engine) as connection:
        found = catalog.schema_state(connection, schema)
        runner.enter(connection, found.schema, create=False)

        def count(*conditions: Any) -> int:
            return connection.execute(select(func.count()).where(*conditions)).scalar_one()

        now, pending = connection.execute(select(func.now())).scalar_one(), runner.pending(found)
        since = func.coalesce(RunModel.available_at, RunModel.created_at)
        # Until the schema is upgraded, it lacks the columns that tell which runs are blocked.
        is_due = since <= now if pending else _is_due(now)
        oldest = connection.scalar(select(func.min(since)).where(RunModel.status == "queued", is_due))
        snapshot = connection.execute(text(_OLDEST_SNAPSHOT)).first()
        measure = text(_SIZES.format(size=_SIZE_ON_CITUS if connection.scalar(_HAS_CITUS) else _SIZE))
        sizes = connection.execute(measure, {"schema": found.schema, "tables": found.tables})
        return Status(
            revision=found.revision,
            pending=pending,
            runs={status.value: count(RunModel.status == status.value) for status in RunStatus},
            oldest_queued_seconds=max((now - oldest).total_seconds(), 0) if oldest else None,
            oldest_snapshot_seconds=snapshot.seconds if snapshot else None,
            oldest_snapshot_transactions=snapshot.transactions if snapshot else None,
            agents=[] if pending else _agents(connection, now),
            expired_claims=count(RunModel.status == "running", RunModel.claim_expires_at <= now),
            expired_idempotency_keys=count(IdempotencyKeyModel.expires_at <= now),
            expired_locks=count(LockModel.expires_at <= now),
            table_bytes={row[0]: row[1] for row in sizes},
        )


def _is_due(now: datetime) -> Any:
    """Whether a worker could take the run now, if its agent's limit allowed."""
    run, holder = RunModel, aliased(RunModel)
    is_blocked = exists().where(
        holder.agent == run.agent, holder.concurrency_key == run.concurrency_key, holder.key_place == "first"
    )
    is_unclaimed = or_(run.claim_expires_at.is_(None), run.claim_expires_at <= now)
    return or_(
        and_(run.due_at.is_not(None), or_(~run.timed, run.due_at <= now), is_unclaimed),
        # Only a claim moves such a run into its key's line, and there may be no worker.
        and_(run.key_place == "later", run.available_at <= now, ~is_blocked),
    )


def _agents(connection: Connection, now: datetime) -> list[AgentStatus]:
    run, yesterday, is_due = RunModel, now - timedelta(days=1), _is_due(now)
    counts = select(
        run.agent,
        func.count().filter(is_due).label("due"),
        func.count().filter(run.status == "running", is_due.is_not(True)).label("running"),
        func.count().filter(run.status == "waiting", is_due.is_not(True)).label("waiting"),
    ).where(run.status.in_(UNFINISHED))
    tokens = select(
        run.agent,
        func.sum(run.usage["inputTokens"].as_string().cast(Numeric)).label("input_tokens"),
        func.sum(run.usage["outputTokens"].as_string().cast(Numeric)).label("output_tokens"),
    ).where(
        or_(
            and_(run.status.in_(TERMINAL), run.finished_at >= yesterday),
            and_(run.status.in_(ACTIVE), run.updated_at >= yesterday),
        )
    )
    limits = select(AgentLimitModel.agent, AgentLimitModel.running.label("limit"))
    figures: dict[str, dict[str, int]] = {}
    for query in counts.group_by(run.agent), tokens.group_by(run.agent), limits:
        for row in map(dict, connection.execute(query).mappings()):
            figures.setdefault(row.pop("agent"), {}).update({name: int(n or 0) for name, n in row.items()})
    return [AgentStatus(agent, **figures[agent]) for agent in sorted(figures)]
