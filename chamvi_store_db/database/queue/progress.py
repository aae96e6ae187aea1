"""The statements of `record_progress` and `renew`."""

from typing import Any, NamedTuple

from sqlalchemy import case, false, func, or_, select, true, update

from chamvi_store_db.database.base import scope_gate
from chamvi_store_db.database.checkpoints import SaveShape, bind_checkpoint, save_checkpoint
from chamvi_store_db.database.execution.executor import Params
from chamvi_store_db.database.execution.statements import Statement, variants
from chamvi_store_db.database.queue.agent_limits import needs_room
from chamvi_store_db.database.runs.updates import Shape, assignments, bind, conditions
from chamvi_store_db.database.sql import (
    CHECKPOINTS,
    IDS,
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
    readable,
    unindexed,
)
from chamvi_store_db.database.steps import bind_steps, insert_steps
from chamvi_store_db.repositories.queue.backend import ProgressWrite
from chamvi_store_db.repositories.queue.transitions import ADVANCED
from chamvi_store_db.transcripts.deltas import Delta


class _Progress(NamedTuple):
    change: Shape
    needs_room: bool
    steps: int
    has_keys: bool
    checkpoint: SaveShape | None


def progress_statement(write: ProgressWrite, delta: Delta | None) -> tuple[Statement[Any], Params]:
    values: dict[str, object] = {"id": write.run_id}
    change, checkpoint = write.change, None
    if write.checkpoint and delta:
        checkpoint = bind_checkpoint(write.checkpoint, delta, values)
        if delta.base and delta.base.step_index < delta.hint.head.step_index:
            change = change._replace(
                columns={**change.columns, **ADVANCED}
            )  # an append names the step that it follows
    has_keys = any(step["key"] is not None for step in write.steps)
    shape = _Progress(
        bind(change, values), write.needs_room, bind_steps(write.steps, values), has_keys, checkpoint
    )
    return _record(shape), values


@variants()
def _record(shape: _Progress) -> Any:
    """Every write depends on the run's row, locked where the fence holds.

    A takeover that commits first fails the fence when the lock is granted. One that comes later waits.
    """
    this_run, values = RUNS.c.id == param(RUNS.c.id), assignments(shape.change)
    fence = [*conditions(shape.change), *([~needs_room(RUNS)] if shape.needs_room else [])]
    answer = RUNS.c.cancel_requested, readable(RUNS.c.claim_expires_at)
    if not shape.checkpoint and not shape.has_keys:
        statement = update(RUNS).where(this_run, *fence).values(values).returning(*answer)
        if not shape.steps:
            return statement
        updated = select(statement.cte("updated"))
        return updated.add_cte(insert_steps(shape.steps, updated.exists(), False).cte("steps"))

    replaces = shape.checkpoint is not None and not shape.checkpoint.appends
    not_earlier = CHECKPOINTS.c.step_index >= param(CHECKPOINTS.c.step_index)
    is_later = (
        ~found(select(true()).where(*matches(CHECKPOINTS, "run_id"), not_earlier)) if replaces else false()
    )
    bound = scope_gate(shape.checkpoint is not None and shape.checkpoint.bound)
    run = (
        select(is_later.label("is_later"))
        .where(this_run, *fence, *bound)
        .with_for_update(key_share=True)
        .cte("run")
    )
    gate: Sql = select(run).exists()
    writes: list[Any] = []
    if shape.checkpoint:  # one that does not fit writes nothing at all, and is offered again in another form
        gate, writes = save_checkpoint(gate, shape.checkpoint)
    advanced: Sql = run.c.is_later
    facts = []
    if shape.has_keys:
        steps = (
            insert_steps(shape.steps, gate, True)
            .returning((STEPS.c.key.is_not(None) & STEPS.c.error.is_(None)).label("advances"))
            .cte("steps")
        )
        advanced = or_(advanced, select(steps).where(steps.c.advances).exists())
        facts.append(select(steps).exists().label("is_news"))
    elif shape.steps:
        writes.append(insert_steps(shape.steps, gate, False).cte("steps"))
    outcome = (
        select(advanced.label("advanced"), *facts)
        .select_from(run)
        .where(gate)
        .cte("outcome")
        .prefix_with("MATERIALIZED")
    )
    for name, value in ADVANCED.items() if replaces or shape.has_keys else ():
        values.setdefault(name, case((outcome.c.advanced, constant(value)), else_=RUNS.c[name]))
    if shape.has_keys and "usage" in values:  # a repeat that arrives late must not take the total back
        values["usage"] = case((outcome.c.is_news, values["usage"]), else_=RUNS.c.usage)
    return (
        update(RUNS)
        .where(this_run, outcome.c.advanced.is_not(None))
        .values(values)
        .returning(*answer)
        .add_cte(*writes)
    )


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
