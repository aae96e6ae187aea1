"""The statements of `record_progress` and `renew`."""

from typing import Any, Final

from msgspec import Struct
from sqlalchemy import case, false, func, or_, select, true, update

from chamvi_store_db.database.base import scope_gate
from chamvi_store_db.database.calls import locked_runs, number, row_of
from chamvi_store_db.database.checkpoints import SaveShape, bind_checkpoint, save_checkpoint
from chamvi_store_db.database.execution.batches import Call
from chamvi_store_db.database.execution.commands import Tuples
from chamvi_store_db.database.execution.executor import Executor
from chamvi_store_db.database.execution.statements import variants
from chamvi_store_db.database.queue.agent_limits import needs_room
from chamvi_store_db.database.runs.updates import Shape, assignments, guarded, leased
from chamvi_store_db.database.sql import (
    CHECKPOINTS,
    IDS,
    NOW,
    RUNS,
    STEPS,
    Sql,
    among,
    array_of,
    array_param,
    constant,
    found,
    matches,
    param,
    params,
    readable,
    unindexed,
)
from chamvi_store_db.database.steps import insert_steps
from chamvi_store_db.records.runs import Progress
from chamvi_store_db.repositories.queue import transitions
from chamvi_store_db.repositories.queue.backend import ProgressWrite
from chamvi_store_db.repositories.queue.transitions import ADVANCED
from chamvi_store_db.rows.times import utc
from chamvi_store_db.transcripts.deltas import Delta

_STEP_BYTES: Final = 750
"""What a step with the longest name, key and run id takes beside its values."""


class _Progress(Struct, frozen=True):
    """A write without its values."""

    renews: bool
    needs_room: bool
    has_usage: bool
    steps: bool
    has_keys: bool
    checkpoint: SaveShape | None
    advances: bool
    """The checkpoint is known to be of a later step. A replacement finds that out in SQL."""


def record(executor: Executor, write: ProgressWrite, delta: Delta | None) -> Progress | None:
    values: dict[str, object] = {
        "id": write.run_id,
        "if_claim_owner": write.owner,
        "now": write.now,
        "claim_expires_at": write.expires_at,
        "usage": write.usage,
        "steps": write.steps,
    }
    checkpoint, advances = None, False
    if write.checkpoint and delta:
        checkpoint = bind_checkpoint(write.checkpoint, delta, values)
        advances = delta.base is not None and delta.base.step_index < delta.hint.head.step_index
    has_keys = any(step["key"] is not None for step in write.steps)
    renews, has_usage = write.expires_at is not None, write.usage is not None
    shape = _Progress(renews, write.needs_room, has_usage, bool(write.steps), has_keys, checkpoint, advances)

    def alone() -> Tuples:
        return executor.run(_record(shape, False), values)

    call = Call(values, (write.run_id,))
    call.size += write.size + _STEP_BYTES * len(write.steps)
    rows = executor.run_grouped(_record(shape, True), call, alone)
    return Progress(bool(rows[0][0]), utc(rows[0][1])) if rows else None


@variants()
def _record(shape: _Progress, many: bool) -> Any:
    """Every write depends on the run's row, locked where the fence holds.

    A takeover that commits first fails the fence when the lock is granted. One that comes later waits.
    """
    values: dict[str, Sql] = {"updated_at": NOW}
    values |= leased() if shape.renews else {}
    values |= params(RUNS, ["usage"]) if shape.has_usage else {}
    values |= {name: constant(value) for name, value in ADVANCED.items()} if shape.advances else {}
    checkpoint = shape.checkpoint
    fence = guarded(transitions.owned_by("")) + ([~needs_room(RUNS)] if shape.needs_room else [])
    answer = RUNS.c.cancel_requested, readable(RUNS.c.claim_expires_at)
    if not (many or checkpoint or shape.steps):
        return update(RUNS).where(*matches(RUNS, "id"), *fence).values(values).returning(*answer)

    replaces = checkpoint is not None and not checkpoint.appends
    not_earlier = select(true()).where(
        *matches(CHECKPOINTS, "run_id"), CHECKPOINTS.c.step_index >= param(CHECKPOINTS.c.step_index)
    )
    is_later = ~found(not_earlier) if replaces else false()
    bound = scope_gate(checkpoint is not None and checkpoint.bound, many)
    runs = locked_runs(many, [*fence, *bound], is_later.label("is_later"))
    writes: list[Any] = []
    if checkpoint:  # one that does not fit writes nothing at all, and is offered again in another form
        runs, writes = save_checkpoint(runs, checkpoint)
    advanced: Sql = runs.c.is_later
    if shape.has_keys:
        advances = (STEPS.c.key.is_not(None) & STEPS.c.error.is_(None)).label("advances")
        steps = insert_steps(runs, True).returning(STEPS.c.run_id, advances).cte("steps")
        stored = select(steps.c.run_id)
        facts = (
            or_(advanced, runs.c.id.in_(stored.where(steps.c.advances))).label("advanced"),
            runs.c.id.in_(stored).label("is_news"),
        )
        runs = select(runs, *facts).cte("outcome").prefix_with("MATERIALIZED")
        advanced = runs.c.advanced
        if "usage" in values:  # a repeat that arrives late must not take the total back
            values["usage"] = case((runs.c.is_news, values["usage"]), else_=RUNS.c.usage)
    elif shape.steps:
        writes.append(insert_steps(runs, False).cte("steps"))
    for name, value in ADVANCED.items() if replaces or shape.has_keys else ():
        values.setdefault(name, case((advanced, constant(value)), else_=RUNS.c[name]))
    statement = update(RUNS).where(row_of(RUNS, runs)).values(values)
    return statement.returning(*answer, *number(runs)).add_cte(*writes)


@variants()
def renew(lease: Shape) -> Any:
    """Each claim that passes the fence, by its number from 1. One whose row is locked is left as it is.

    The answers are arrays, to keep the result small while the rows are locked.
    """
    arrays = func.unnest(IDS, array_param(RUNS.c.claim_owner, "owners"))
    given, run = (
        arrays.table_valued("id", "owner", with_ordinality="number").render_derived("given"),
        RUNS.alias("run"),
    )
    fenced = run.c.id == given.c.id, unindexed(run.c.status == "running"), run.c.claim_owner == given.c.owner
    facts = run.c.id, run.c.cancel_requested, run.c.claim_expires_at, needs_room(run).label("needs_room")
    seen = select(*facts).where(*fenced).limit(1).lateral("seen")
    locked = (
        select(*facts)
        .where(*fenced)
        .with_for_update(of=run, key_share=True, skip_locked=True)
        .lateral("locked")
    )
    claims = (
        select(
            given.c.number,
            locked.c.id,
            locked.c.needs_room,
            seen.c.claim_expires_at,
            func.coalesce(locked.c.cancel_requested, seen.c.cancel_requested).label("cancel_requested"),
        )
        .select_from(given.join(seen, true()).outerjoin(locked, true()))
        .cte("claims")
    )
    ids = array_of(select(claims.c.id).where(~claims.c.needs_room))
    renewed = update(RUNS).where(among(RUNS.c.id, ids)).values(assignments(lease)).cte("renewed")
    number, was_locked = claims.c.number, claims.c.id.is_(None)
    return select(
        func.array_agg(number).label("fenced"),
        func.array_agg(number).filter(claims.c.cancel_requested).label("cancelled"),
        func.array_agg(number).filter(claims.c.needs_room).label("needs_room"),
        func.array_agg(number).filter(was_locked).label("locked"),
        func.array_agg(func.timezone("UTC", claims.c.claim_expires_at)).filter(was_locked).label("expiries"),
    ).add_cte(renewed)
