"""`queue` on PostgreSQL."""

from datetime import datetime
from operator import itemgetter
from typing import Any, Final

from sqlalchemy import case, false, literal, null, select, true, union_all, update

from chamvi_store_db.database.base import DatabaseRepository, scope_gate
from chamvi_store_db.database.checkpoints import (
    DatabaseCheckpointTable,
    SaveShape,
    bind_checkpoint,
    save_checkpoint,
)
from chamvi_store_db.database.execution.executor import Executor
from chamvi_store_db.database.execution.statements import variants
from chamvi_store_db.database.idempotency import claim_key
from chamvi_store_db.database.queue.claim import claim_next
from chamvi_store_db.database.runs import DatabaseRunTable, insert_run, insert_shape
from chamvi_store_db.database.runs.updates import Shape, bind, conditions
from chamvi_store_db.database.sql import CHECKPOINTS, RUNS, Sql, matches, param, params, readable
from chamvi_store_db.database.steps import bind_steps, insert_steps
from chamvi_store_db.records.data import IdempotencyClaim
from chamvi_store_db.repositories.checkpoints import CheckpointWriter
from chamvi_store_db.repositories.queue import ADVANCED, ProgressWrite, Queue, Recorded
from chamvi_store_db.rows.conversation_checks import unknown_scope
from chamvi_store_db.rows.idempotency import KeyRow
from chamvi_store_db.rows.runs import RunRow, to_progress
from chamvi_store_db.transcripts.deltas import Delta

_CLAIM_TRIES: Final = 5


@variants()
def _enqueue(joins_line: bool, bound: bool) -> Any:
    """No row means that the key must be looked at again. A NULL id means an unknown scope."""
    gate = scope_gate(bound)
    stored = select(RUNS.c.id).where(*matches(RUNS, "id")).cte("stored")
    live, won = claim_key(~select(stored).exists(), *gate)
    # If a racer stores this id meanwhile, the primary key fails the statement, and so frees the key.
    inserted = insert_run(joins_line, select(won).exists()).cte("inserted")
    answers = [
        select(true().label("created"), inserted.c.id.label("run_id")),
        select(false(), live.c.run_id).where(*gate),
        select(false(), stored.c.id).where(~select(live).exists(), *gate),
    ]
    return union_all(*answers, *(select(false(), null()).where(~known) for known in gate))


@variants()
def _record(guard: Shape, columns: tuple[str, ...], steps: int, checkpoint: SaveShape | None) -> Any:
    """Every write depends on the run's row, locked where the fence holds.

    A takeover that commits first fails the fence when the lock is granted. One that comes later waits.
    """
    this_run, fence = RUNS.c.id == param(RUNS.c.id), conditions(guard, "if")
    values: dict[str, Sql] = params(RUNS, columns)
    outcome = [RUNS.c.cancel_requested, readable(RUNS.c.claim_expires_at)]
    if not checkpoint:
        statement = update(RUNS).where(this_run, *fence).values(values).returning(*outcome)
        if not steps:
            return statement
        updated = select(statement.cte("updated"))
        return updated.add_cte(insert_steps(steps, updated.exists()).cte("steps"))

    locked = select(RUNS.c.id).where(this_run, *fence, *scope_gate(checkpoint.bound))
    run_is_locked = select(locked.with_for_update(key_share=True).cte("run")).exists()
    saved, writes = save_checkpoint(run_is_locked, checkpoint)
    if checkpoint.appends:
        # One that does not fit writes nothing at all, and is offered again in another form.
        gate, saved = saved, true()
    else:
        gate, not_later = run_is_locked, CHECKPOINTS.c.step_index >= param(CHECKPOINTS.c.step_index)
        stays = select(CHECKPOINTS.c.run_id).where(*matches(CHECKPOINTS, "run_id"), not_later).exists()
        advanced = select(select((saved & ~stays).label("advanced")).cte("outcome")).scalar_subquery()
        for name, value in ADVANCED.items():
            values[name] = case((advanced, null() if value is None else literal(value)), else_=RUNS.c[name])
    if steps:
        writes.append(insert_steps(steps, gate).cte("steps"))
    return (
        update(RUNS)
        .where(this_run, gate)
        .values(values)
        .returning(*outcome, saved.label("saved"))
        .add_cte(*writes)
    )


class DatabaseQueue(DatabaseRepository, Queue):
    def __init__(self, executor: Executor) -> None:
        super().__init__(executor)
        self._runs = DatabaseRunTable(executor)
        self._writer = CheckpointWriter(DatabaseCheckpointTable(executor), self._hints)

    def _enqueue(self, row: RunRow, key: KeyRow, now: datetime) -> IdempotencyClaim:
        statement, values = _enqueue(*insert_shape(row)), {**row, **key, "now": now}
        while (found := self._executor.rows_unless("pk_chamvi_runs", statement, values)) == []:
            pass
        if found is None:
            return IdempotencyClaim(False, row["id"])
        if found[0]["run_id"] is None:
            raise unknown_scope()
        return IdempotencyClaim(**found[0])

    def _claim_next(
        self, owner: str, now: datetime, expires_at: datetime, agents: list[str] | None, limit: int
    ) -> list[RunRow]:
        statement = claim_next(limit, agents is not None)
        values = {
            "claim_owner": owner,
            "now": now,
            "claim_expires_at": expires_at,
            "agents": agents,
            "limit": limit,
        }
        for _ in range(_CLAIM_TRIES):  # bounded, since a caller's REPEATABLE READ snapshot never catches up
            if (
                taken := self._executor.rows_unless("ix_chamvi_runs_key_holder", statement, values)
            ) is not None:
                return sorted(taken, key=itemgetter("n"))
        return []

    def _record(self, write: ProgressWrite, delta: Delta | None) -> Recorded | None:
        columns, checkpoint = write.change.columns, None
        values: dict[str, object] = {"id": write.run_id}
        if write.checkpoint and delta:
            checkpoint = bind_checkpoint(write.checkpoint, delta, values)
            if delta.base and delta.base.step_index < delta.hint.head.step_index:
                columns = {**columns, **ADVANCED}  # an append names the step that it follows
        values |= columns
        guard, steps = bind(write.change.guard, "if", values), bind_steps(write.steps, values)
        row = self._executor.row(_record(guard, tuple(columns), steps, checkpoint), values)
        return None if row is None else Recorded(to_progress(row), bool(row.get("saved")))
